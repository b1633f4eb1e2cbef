"""`fewvit.check`: what is wrong with a data set, before a long job finds out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fewvit.arrays import unit
from fewvit.calibration.bursts import with_bursts_grouped
from fewvit.calibration.suspects import find_suspects
from fewvit.datasets.examples import similar_names
from fewvit.datasets.folders import EMPTY
from fewvit.datasets.problems import UNREADABLE, Grade, refusal, warnings_of, worst
from fewvit.datasets.reading import Data, read
from fewvit.datasets.vetting import examine, name_of, vetted
from fewvit.encoders.ensemble import Embedded, labelled, vectors_of
from fewvit.errors import FewvitError
from fewvit.heads.fitter import Fitter
from fewvit.heads.registry import HeadLike, ModelLike
from fewvit.heads.support import Support
from fewvit_episodes.sampler import positions

SMALL_CLASS = 3  # A default episode takes three images of a class.
IMBALANCE = 5
NEAR_DUPLICATE = 0.98  # Cosine.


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
    examples, findings = found.examples, examine([example.image for example in found.examples])
    if worst(found.problems) >= Grade.BAD_LABEL:
        raise refusal(vetted(found, findings).problems, may_skip=False)
    results = [
        Embedded(
            name_of(example.image, number),
            each.hash,
            error=each.error or None,
            label=example.label,
            group=example.group,
        )
        for number, (example, each) in enumerate(zip(examples, findings, strict=True))
    ]
    good = [result for result in results if not result.error]
    sizes = Counter(result.label for result in good)
    labels = sorted({example.label for example in examples})
    within: list[list[str | None]] = []
    across: list[list[str | None]] = []
    pictures = (each.picture or each.hash for each in findings if not each.error)
    for rows in positions(pictures).values():
        if len(rows) > 1:
            is_across = len({good[row].label for row in rows}) > 1
            (across if is_across else within).append([good[row].path for row in rows])
    ranked = sizes.most_common()
    is_lopsided = good and ranked[0][1] >= IMBALANCE * ranked[-1][1]
    listed = {
        cause: [p for p in found.problems if p.cause == cause] for cause in (UNREADABLE, EMPTY)
    }
    problems = {
        "warnings": warnings_of([each for each in found.problems if each.cause not in listed]),
        "unreadable": [{"path": r.path, "error": r.error} for r in results if r.error]
        + [{"path": each.name, "error": each.detail} for each in dict.fromkeys(listed[UNREADABLE])],
        "flat": [
            result.path for result, each in zip(results, findings, strict=True) if each.is_flat
        ],
        "empty_classes": [each.name for each in listed[EMPTY]]
        + [label for label in labels if not sizes[label]],
        "small_classes": {label: n for label, n in sorted(sizes.items()) if n < SMALL_CLASS},
        "imbalance": dict([ranked[0], ranked[-1]]) if is_lopsided else {},
        "duplicates_within": within,
        "duplicates_across": across,
        "similar_names": similar_names(labels),
    }
    if embed and good:
        from fewvit.building.recipe import Recipe
        from fewvit.building.recogniser import Recogniser

        readable = [e for e, result in zip(examples, results, strict=True) if not result.error]
        recogniser = Recogniser(Recipe(model, head, options, device=device), readable)
        embedded = labelled(readable, recogniser.ensemble.embed([e.image for e in readable]))
        good = [replace(new, path=old.path) for old, new in zip(good, embedded, strict=True)]
        problems["near_duplicates"] = list(_near_duplicates(good))
        problems["suspect_labels"] = list(_suspect_labels(good, recogniser.fitter))
    return {
        "images": len(good),
        "classes": len(sizes),
        "scenes": len(found.scenes),
        "labels": dict(sorted(sizes.items())),
        "ok": not any(problems.values()),
        **problems,
    }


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
