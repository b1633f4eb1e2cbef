"""What `evaluate` found, in words and as one HTML page. Many classes make neither longer.

The charts hold no labels: those stay text, in the page.
"""

import base64
import io
from collections import Counter
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps

from fewvit.calibration import metrics
from fewvit.evaluation.heat import heated
from fewvit.evaluation.subject import Case, IndexSubject, Test
from fewvit.images.decoding import encoded, open_image
from fewvit.outputs import begins_with

OPENING = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<title>fewvit report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
"""
MATRIX_CLASSES = 20
RECALL_CLASSES = 20
MAP_CLASSES = 40
MAP_POINTS = 800
MISTAKES = 16
HEAT_MAP_SIDE = 200
HEADLINE = {
    "balanced_accuracy": ("Balanced accuracy", ".1%"),
    "top5_accuracy": ("Top-5 accuracy", ".1%"),
    "known_kept": ("Known images kept", ".1%"),
    "unknown_rejected": ("Strangers rejected", ".1%"),
    "sure_share": ("Answers that are sure", ".1%"),
    "sure_error": ("Wrong among those", ".1%"),
    "coverage": ("Shortlist coverage", ".1%"),
    "shortlist_size": ("Shortlist size", ".3f"),
    "calibration_error": ("Calibration error", ".3f"),
    "auroc": ("AUROC", ".3f"),
    "pixel_auroc": ("Pixel AUROC", ".3f"),
}
OF_PARTS = {
    "known_kept": ("Good parts kept", ".1%"),
    "unknown_rejected": ("Faulty parts caught", ".1%"),
    "auroc": ("Image AUROC", ".3f"),
}
# With one class, these are perfect whatever the photos show.
OF_NAMING = {
    "balanced_accuracy",
    "top5_accuracy",
    "coverage",
    "shortlist_size",
    "calibration_error",
}
SHOWN_ELSEWHERE = {"images", "accuracy", "interval", "recall", "confused", "warnings"}
SHOWN_ELSEWHERE |= {"missing_labels", "unreadable", "unknown_images", "detection", "only_class"}
MOST_CELLS = 200


def is_report(path: Path) -> bool:
    return begins_with(path, OPENING.encode())


def render(test: Test, figures: dict[str, Any]) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fewvit.evaluation", "."), autoescape=True, trim_blocks=True
    )
    environment.filters["uri"] = _data_uri
    cases, subject = test.cases, test.subject
    pairs = Counter((case.image.label, case.prediction.label) for case in cases)
    names = {name: i for i, name in enumerate(sorted({name for pair in pairs for name in pair}))}
    wrong = sorted((c for c in cases if not c.right), key=lambda c: -c.prediction.confidence)
    trade_off = None
    if isinstance(subject, IndexSubject) and test.strangers and test.known:
        trade_off = _trade_off_chart(test, subject.calibration.threshold)
    return OPENING + environment.get_template("report.html.j2").render(
        test=test,
        figures=figures,
        headline=headline(figures),
        by_class=by_class,
        overview=_confusion_chart(cases, names),
        reliability=_reliability_chart(cases),
        trade_off=trade_off,
        risk=_risk_chart(test, figures),
        classes=len(names),
        matrix=_most_confused(pairs),
        pairs=pairs,
        sizes=Counter(case.image.label for case in cases),
        recall=sorted(figures["recall"].items(), key=lambda item: item[1])[:RECALL_CLASSES],
        points=_map(test, subject.project),
        mistakes=[(c, subject.neighbours(c.image, 3)) for c in wrong[:MISTAKES]],
        alarms=_heat_maps(test.known, unknown=True),
        misses=_heat_maps(test.strangers, unknown=False),
    )


def _heat_maps(cases: list[Case], unknown: bool) -> list[tuple[Case, bytes]]:
    """Draw the inspected parts that got this verdict most clearly."""

    def drawn(case: Case) -> bytes:
        picture = open_image(case.image.thumbnail)
        picture = ImageOps.contain(picture, (HEAT_MAP_SIDE, HEAT_MAP_SIDE))
        return encoded(heated(picture, case.prediction), "JPEG", quality=90)

    chosen = [c for c in cases if c.prediction.heat and c.prediction.unknown is unknown]
    chosen.sort(key=lambda case: -abs(case.familiarity))
    return [(case, drawn(case)) for case in chosen[:MISTAKES]]


def _data_uri(image: bytes) -> str:
    kind = "png" if image.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def _most_confused(pairs: Counter[tuple[str, str]]) -> list[str]:
    worst_first = sorted(pairs, key=lambda pair: (pair[0] == pair[1], -pairs[pair]))
    return sorted(list(dict.fromkeys(chain(*worst_first)))[:MATRIX_CLASSES])


def _map(test: Test, project: Callable[[np.ndarray], np.ndarray]) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)

    def sample(items: list[Any], most: int) -> list[Any]:
        return [items[i] for i in np.sort(rng.permutation(len(items))[:most])]

    labels = sample(sorted({case.image.label for case in test.cases}), MAP_CLASSES)
    hues = {label: round(137.5 * i) % 360 for i, label in enumerate(labels)}
    shown: list[Case] = sample([c for c in test.cases if c.image.label in hues], MAP_POINTS)
    strangers = sample(test.strangers, len(shown) // 4 + 1)
    places = _flatten(project(np.stack([case.image.vectors[0] for case in shown + strangers])))
    return [
        {
            "x": 20 + 860 * x,
            "y": 20 + 440 * y,
            "case": case,
            "hue": hues[case.image.label] if i < len(shown) else None,
        }
        for i, (case, (x, y)) in enumerate(zip(shown + strangers, places.tolist(), strict=True))
    ]


def headline(figures: dict[str, Any]) -> list[tuple[str, str]]:
    (low, high), count = figures["interval"], f"{figures['images']:,}"
    if inspects := "pixel_auroc" in figures:
        count += f" good and {figures.get('unknown_images', 0):,} faulty"
    rows = [
        *(_of_scenes(figures["detection"]) if "detection" in figures else []),
        ("True boxes named" if "detection" in figures else "Images", count),
    ]
    if not (hidden := OF_NAMING if "only_class" in figures else ()):
        rows += [("Accuracy", f"{figures['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})")]
    for key, (name, style) in (HEADLINE | (OF_PARTS if inspects else {})).items():
        if figures.get(key) is not None and key not in hidden:
            rows.append((name, format(figures[key], style)))
    from_head = [key for key in figures if key not in SHOWN_ELSEWHERE | HEADLINE.keys()]
    return rows + [(key.replace("_", " ").capitalize(), _words(figures[key])) for key in from_head]


def _of_scenes(found: dict[str, Any]) -> list[tuple[str, str]]:
    rows = {
        "Scenes": "{scenes:,}, with {objects:,} objects",
        "mAP": "{map50:.1%} at an overlap of 0.5, and {map:.1%} from 0.5 to 0.95",
        "AP of any object": "{any_ap50:.1%} at 0.5, and {any_ap75:.1%} at 0.75",
        "Counts": "off by {count_error:.1%} of the objects, and exact in {exact_counts:.0%} of "
        "the scenes, at --min-score {min_score:g}",
    }
    return [(name, text.format_map(found)) for name, text in rows.items()]


def by_class(found: dict[str, Any]) -> list[tuple[str, ...]]:
    """Return a table of a detection's classes, with a header and then the worst."""
    worst = sorted(found["classes"].items(), key=lambda item: item[1]["ap50"])[:RECALL_CLASSES]
    rows = (
        (
            label,
            f"{each['ap50']:.1%}",
            f"{each['ap']:.1%}",
            f"{each['counted']} of {each['objects']}",
        )
        for label, each in worst
    )
    return [("Class", "AP at 0.5", "AP from 0.5 to 0.95", "Counted"), *rows]


def _words(value: Any) -> str:
    if isinstance(value, dict):
        return "  ".join(f"{key}:{_words(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ("\n" if any(isinstance(v, dict) for v in value) else "  ").join(map(_words, value))
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def _chart(x: str, y: str) -> Any:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(4.2, 3.9), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    return axes


def _png(axes: Any) -> bytes:
    stream = io.BytesIO()
    axes.figure.savefig(stream, format="png", dpi=110)
    return stream.getvalue()


def _confusion_chart(cases: list[Case], names: dict[str, int]) -> bytes:
    """Draw the whole matrix. With many classes, neighbours share a cell."""
    axes = _chart("Predicted class, in name order", "Actual class")
    actual, classes = [names[case.image.label] for case in cases], len(names)
    predicted = [names[case.prediction.label] for case in cases]
    counts = np.histogram2d(actual, predicted, min(classes, MOST_CELLS), [(0, classes)] * 2)[0]
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    axes.imshow(shares**0.5, cmap="Blues", vmin=0, vmax=1, extent=(0, classes, classes, 0))
    axes.locator_params(integer=True)
    return _png(axes)


def _reliability_chart(cases: list[Case]) -> bytes:
    axes = _chart("Confidence", "Accuracy")
    bins = metrics.reliability([c.prediction.confidence for c in cases], [c.right for c in cases])
    claimed, accuracy, counts = np.transpose(bins)
    axes.plot([0, 1], [0, 1], ":", color="grey", label="perfect")
    axes.plot(claimed, accuracy)
    axes.scatter(claimed, accuracy, s=10 + 200 * counts / counts.max(), label="area shows images")
    axes.legend(loc="lower right", markerscale=0.6)
    return _png(axes)


def _trade_off_chart(test: Test, threshold: float | None) -> bytes:
    known, strangers = ([c.familiarity for c in side] for side in (test.known, test.strangers))

    def rates(cuts: Any) -> tuple[np.ndarray, np.ndarray]:
        kept = 1 - np.searchsorted(np.sort(known), cuts) / len(known)
        return kept, np.searchsorted(np.sort(strangers), cuts) / len(strangers)

    axes = _chart("Known images kept", "Strangers rejected")
    axes.plot(*rates(np.sort([*known, *strangers, np.inf])))
    if threshold is not None:
        axes.plot(*rates([threshold]), "o", color="tab:orange", label="threshold in force")
        axes.legend(loc="lower left")
    axes.grid(alpha=0.3)
    return _png(axes)


def _risk_chart(test: Test, figures: dict[str, Any]) -> bytes:
    """Accept the surest answers first."""
    surest_first = sorted(test.marked, key=lambda pair: -pair[0].certainty)
    accepted = np.arange(1, len(surest_first) + 1)
    errors = np.cumsum([is_wrong for _, is_wrong in surest_first]) / accepted
    axes = _chart("Share of answers accepted", "Error among those")
    axes.plot(accepted / len(accepted), errors)
    if isinstance(test.subject, IndexSubject) and (promised := test.subject.calibration.max_error):
        axes.axhline(promised, linestyle=":", color="grey", label="--max-error")
        point = figures["sure_share"], figures["sure_error"] or 0
        axes.plot(*point, "o", color="tab:orange", label="the sure answers", clip_on=False)
        axes.legend(loc="upper left")
    axes.set(xlim=(0, 1), ylim=(0, None))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    axes.grid(alpha=0.3)
    return _png(axes)


def _flatten(vectors: np.ndarray) -> np.ndarray:
    """Place embeddings in the unit square, with t-SNE."""
    if len(vectors) < 4 or vectors.shape[1] < 2 or not np.ptp(vectors, axis=0).any():
        return np.linspace(0, 1, len(vectors))[:, None].repeat(2, 1)
    from sklearn.manifold import TSNE

    perplexity = min(30, (len(vectors) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, metric="cosine", max_iter=500, random_state=0)
    points = tsne.fit_transform(vectors)
    return (points - points.min(0)) / np.ptp(points, axis=0).clip(min=1e-9)
