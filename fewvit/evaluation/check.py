"""`fewvit.check`: what is wrong with a data set, before a long job finds out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fewvit.arrays import unit
from fewvit.calibration.bursts import with_bursts_grouped
from fewvit.calibration.suspects import find_suspects
from fewvit.datasets.examples import Example, similar_names
from fewvit.datasets.folders import EMPTY
from fewvit.datasets.problems import UNREADABLE, Grade, refusal, warnings_of, worst
from fewvit.datasets.reading import Data, read
from fewvit.datasets.vetting import FLAT, IN_TWO_CLASSES, examine, name_of, vetted
from fewvit.encoders.ensemble import Embedded, labelled, vectors_of
from fewvit.errors import FewvitError
from fewvit.heads.fitter import Fitter
from fewvit.heads.registry import HeadLike, ModelLike
from fewvit.heads.support import Support
from fewvit_episodes.sampler import positions

SMALL_CLASS = 3  # A default episode takes three images of a class.
IMBALANCE = 5
NEAR_DUPLICATE = 0.98  # Cosine.
LISTED_APART = (UNREADABLE, FLAT, EMPTY, IN_TWO_CLASSES)


class Readable(NamedTuple):
    example: Example
    name: str
    picture: str  # Equal for duplicates.


def check(
    data: Data,
    *,
    label_column: str | None = None,
    embed: bool = False,
    model: ModelLike = None,
    head: HeadLike = None,
    device: str = "auto",
    **options: Any,
) -> dict[str, Any]:
    """Read every image once. With `embed`, also look for near-duplicates and wrong labels."""
    if not embed and (model is not None or head or options):
        raise FewvitError("--model, --backbone, --head and -o apply only with --embed.")
    found = read(data, label_column=label_column)
    findings = examine([example.image for example in found.examples])
    problems = vetted(found, findings).problems
    if worst(problems) >= Grade.BAD_LABEL:
        raise refusal(problems, may_skip=False)
    good = [
        Readable(example, name_of(example.image, number), each.picture or each.hash)
        for number, (example, each) in enumerate(zip(found.examples, findings, strict=True))
        if not each.error
    ]
    sizes = Counter(each.example.label for each in good)
    labels = sorted({example.label for example in found.examples})
    unreadable = dict.fromkeys(each for each in problems if each.cause == UNREADABLE)
    report = {
        "warnings": warnings_of([each for each in problems if each.cause not in LISTED_APART]),
        "unreadable": [{"path": each.name, "error": each.detail} for each in unreadable],
        "flat": [each.name for each in problems if each.cause == FLAT],
        "empty_classes": [each.name for each in problems if each.cause == EMPTY]
        + [label for label in labels if not sizes[label]],
        "small_classes": {label: n for label, n in sorted(sizes.items()) if n < SMALL_CLASS},
        "imbalance": _imbalance(sizes),
        "duplicates_within": list(_duplicates(good, across=False)),
        "duplicates_across": list(_duplicates(good, across=True)),
        "similar_names": similar_names(labels),
    }
    if embed and good:
        from fewvit.building.recipe import Recipe
        from fewvit.building.recogniser import Recogniser

        examples = [each.example for each in good]
        recogniser = Recogniser(Recipe(model, head, options, device=device), examples)
        results = labelled(examples, recogniser.ensemble.embed([e.image for e in examples]))
        images = [replace(r, path=each.name) for each, r in zip(good, results, strict=True)]
        report["near_duplicates"] = list(_near_duplicates(images))
        report["suspect_labels"] = list(_suspect_labels(images, recogniser.fitter))
    return {
        "images": len(good),
        "classes": len(sizes),
        "scenes": len(found.scenes),
        "labels": dict(sorted(sizes.items())),
        "ok": not any(report.values()),
        **report,
    }


def _imbalance(sizes: Counter[str]) -> dict[str, int]:
    ranked = sizes.most_common()
    is_lopsided = ranked and ranked[0][1] >= IMBALANCE * ranked[-1][1]
    return dict([ranked[0], ranked[-1]]) if is_lopsided else {}


def _duplicates(images: list[Readable], across: bool) -> Iterator[list[str]]:
    for rows in positions(image.picture for image in images).values():
        if len(rows) > 1 and across == (len({images[row].example.label for row in rows}) > 1):
            yield [images[row].name for row in rows]


def _near_duplicates(images: list[Embedded]) -> Iterator[list[str | None]]:
    """Pair each image with the most alike earlier one, if they are close but not the same file."""
    distinct = list({image.hash: image for image in images}.values())
    vectors = unit(vectors_of(distinct))
    for start in range(0, len(vectors), 256):
        cosines = np.tril(vectors[start : start + 256] @ vectors[: start + 256].T, start - 1)
        for row in np.flatnonzero(cosines.max(1) >= NEAR_DUPLICATE):
            yield [distinct[cosines[row].argmax()].path, distinct[start + row].path]


def _suspect_labels(images: list[Embedded], fitter: Fitter) -> Iterator[dict[str, Any]]:
    names, classes = np.unique([image.label for image in images], return_inverse=True)
    hashes, groups = [image.hash for image in images], [image.group for image in images]
    support = Support(vectors_of(images), classes, hashes, groups=groups)
    support = with_bursts_grouped(support, lambda row: images[row].thumbnail)
    for row, likely, probability, _ in sorted(find_suspects(fitter, support)):
        yield {
            "path": images[row].path,
            "label": images[row].label,
            "likely": str(names[likely]),
            "probability": probability,
        }
