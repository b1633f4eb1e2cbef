"""`fewvit.evaluate`: how far to trust an index or a model."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from fewvit.calibration import metrics
from fewvit.datasets.examples import leaf, shared_labels
from fewvit.datasets.parts import mask_of
from fewvit.datasets.reading import Data
from fewvit.errors import listing, log, plural
from fewvit.evaluation import report as html
from fewvit.evaluation.heat import pixel_auroc
from fewvit.evaluation.subject import IndexSubject, Source, Test, open_either, run_test
from fewvit.files import PathLike, write_whole
from fewvit.heads.registry import HeadLike
from fewvit.images.decoding import short
from fewvit.outputs import claim_file

RELIABLE_AUROC = 0.9
CONFUSED_PAIRS = 10


def evaluate(
    source: Source,
    data: Data,
    *,
    unknown: Data | None = None,
    label_column: str | None = None,
    report: PathLike | None = None,
    head: HeadLike = None,
    force: bool = False,
    strict: bool = True,
    device: str = "auto",
) -> dict[str, Any]:
    """Score labelled images, and optionally `unknown` strangers. `report` names an HTML page.

    If the data has boxes and the index a finder, `detection` says how well it finds them. For an
    index that inspects, the strangers are faulty parts, and `data` may be MVTec AD's folders.
    """
    with nullcontext() if report is None else claim_file(report, force, html.is_report) as page:
        test = run_test(open_either(source, head, device), data, unknown, strict, label_column)
        figures = _figures(test)
        if page:
            text = html.render(test, figures)
            page.require_free()
            write_whole(page.path, text.encode(errors="backslashreplace"))
    return figures


def _figures(test: Test) -> dict[str, Any]:
    subject = test.subject
    predicted = [case.prediction.label for case in test.cases]
    extra = subject.metrics(predicted, [case.image.label for case in test.cases])
    figures = _accuracy(test) | (_trust(test) if isinstance(subject, IndexSubject) else {})
    figures |= {key: value for key, value in extra.items() if key not in figures}
    if test.inspects:
        figures["pixel_auroc"] = _pixel_auroc(test)
    if any(case.prediction.only_class for case in test.cases):
        figures["only_class"] = True
    if test.scenes:
        figures["detection"] = test.scenes.figures()
    figures["warnings"] = list(_warnings(test, figures))
    for warning in figures["warnings"]:
        log.warning(warning)
    return figures


def _mean(outcomes: Iterable[int | None]) -> float | None:
    values = [outcome for outcome in outcomes if outcome is not None]
    return sum(values) / len(values) if values else None


def _accuracy(test: Test) -> dict[str, Any]:
    cases = test.cases
    sizes = Counter(case.image.label for case in cases)
    hits = Counter(case.image.label for case in cases if case.right)
    recall = {label: hits[label] / sizes[label] for label in sorted(sizes)}
    confused = Counter((c.image.label, c.prediction.label) for c in cases if not c.right)
    return {
        "images": len(cases),
        "accuracy": hits.total() / len(cases),
        "interval": metrics.wilson_interval(hits.total(), len(cases)),
        "balanced_accuracy": sum(recall.values()) / len(recall),
        "top5_accuracy": _mean(c.image.label in dict(c.prediction.top) for c in cases),
        "calibration_error": metrics.calibration_error(
            [case.prediction.confidence for case in cases], [case.right for case in cases]
        ),
        "recall": recall,
        "confused": [
            {"actual": actual, "predicted": predicted, "images": count}
            for (actual, predicted), count in confused.most_common(CONFUSED_PAIRS)
        ],
        "missing_labels": {label: sizes[label] for label in test.missing},
        "unreadable": test.unreadable,
    }


def _trust(test: Test) -> dict[str, Any]:
    known = test.known
    judged = [case for case in known if case.prediction.unknown is not None]
    lists = [(c.image.label, c.prediction.shortlist) for c in known if c.prediction.shortlist]
    figures: dict[str, Any] = {
        "known_kept": _mean(not case.prediction.unknown for case in judged),
        "coverage": _mean(label in shortlist for label, shortlist in lists),
        "shortlist_size": _mean(len(shortlist) for _, shortlist in lists),
    }
    figures |= _sureness(test)
    if test.strangers:
        scores = [[case.familiarity for case in side] for side in (known, test.strangers)]
        figures |= {
            "unknown_images": len(test.strangers),
            "unknown_rejected": _mean(case.prediction.unknown for case in test.strangers),
            "auroc": metrics.auroc(*scores) if known else None,
        }
    return figures


def _masks(test: Test) -> list[Path | None]:
    """Return that of each faulty part."""
    files = (None if case.image.box else case.image.path for case in test.strangers)
    return [mask_of(file) if file else None for file in files]


def _pixel_auroc(test: Test) -> float | None:
    masked = [pair for pair in zip(test.strangers, _masks(test), strict=True) if pair[1]]
    cases = [*masked, *((case, None) for case in test.known if masked)]
    return pixel_auroc((c.prediction.heat, mask) for c, mask in cases if c.prediction.heat)


def _sureness(test: Test) -> dict[str, float | None]:
    """A stranger that is called sure is an error."""
    sure = [(case.prediction.sure, is_wrong) for case, is_wrong in test.marked]
    return {
        "sure_share": _mean(is_sure for is_sure, _ in sure),
        "sure_error": _mean(is_wrong for is_sure, is_wrong in sure if is_sure),
    }


def _warnings(test: Test, figures: dict[str, Any]) -> Iterator[str]:
    subject = test.subject
    is_index = isinstance(subject, IndexSubject)
    if missing := figures["missing_labels"]:
        yield (
            f"{plural(sum(missing.values()), 'test image')} count as wrong, because their labels "
            f"are not in the {'index' if is_index else 'model'}: {listing(list(missing), 50)}."
        )
    trained_labels, trained_hashes = map(set, subject.training())
    if repeats := [test.path_of(c) for c in test.cases if short(c.image.hash) in trained_hashes]:
        yield _repeat_warning(repeats, "training")
    if not isinstance(subject, IndexSubject):
        return
    hashes = subject.repeats({case.image.hash for case in test.cases})
    for kind in ("enrolled", "calibration", "unlabelled"):
        if repeats := [test.path_of(c) for c in test.cases if c.image.hash in hashes[kind]]:
            yield _repeat_warning(repeats, kind)
    if seen := shared_labels((case.image.label for case in test.known), trained_labels):
        yield (
            f"The model was trained on {plural(len(seen), 'class')} of these, so they are not "
            f"new: {listing(seen, 5)}."
        )
    enrolled = subject.labels()
    if both := sorted({c.image.label for c in test.strangers} & {*enrolled, *map(leaf, enrolled)}):
        yield f"These --unknown classes are enrolled, so they are not unknown: {listing(both, 5)}."
    if test.inspects and any(masks := _masks(test)) and not all(masks):
        yield f"Pixel AUROC leaves out {plural(masks.count(None), 'faulty photo')} with no mask."
    calibration = subject.calibration
    if (promised := calibration.max_error) and (error := figures["sure_error"]):
        count = sum(bool(case.prediction.sure) for case, _ in test.marked)
        if metrics.wilson_interval(error * count, count)[0] > promised:
            yield (
                f"{error:.1%} of the sure answers are wrong, and {promised:.1%} was promised. Run "
                "`fewvit index calibrate --max-error` on photos like these."
            )
    if calibration.threshold is None:
        yield 'The index is uncalibrated: it never says "unknown", and its confidence is a guess.'
        return
    auroc, rejected, kept = map(figures.get, ("auroc", "unknown_rejected", "known_kept"))
    if auroc is not None and rejected is not None and (auroc < RELIABLE_AUROC or rejected < 0.5):
        passing = "faulty parts pass as good" if test.inspects else "strangers pass as known"
        remedy = "Enrol" if test.inspects else "Train a model, enrol"
        yield (
            f'"Unknown" is unreliable on this data: {1 - rejected:.0%} of {passing} (AUROC '
            f"{auroc:.2f}). {remedy} more photos, or give `fewvit index calibrate` a lower --keep."
        )
    if kept is not None:
        high = metrics.wilson_interval(round(kept * len(test.known)), len(test.known))[1]
        if high < calibration.keep:
            yield (
                f'"Unknown" is unreliable on this data: it keeps {kept:.0%} of known images, not '
                f"{calibration.keep:.0%}. Run `fewvit index calibrate` on photos like these."
            )


def _repeat_warning(paths: list[str], kind: str) -> str:
    names = listing([path or "(in memory)" for path in paths], 3)
    return (
        f"{plural(len(paths), 'test image')} duplicate {kind} images, which inflates the "
        f"figures: {names}."
    )
