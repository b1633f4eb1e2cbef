"""How well an index finds, names and counts the objects in labelled scenes."""

from collections import Counter
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
from PIL import ImageDraw

from fewvit.calibration.precision import (
    FALSE,
    IGNORED,
    OVERLAPS,
    Attempt,
    Objects,
    average_precision,
    miscount,
)
from fewvit.datasets.examples import Dataset, scenes_of
from fewvit.encoders.finder import LEAST_SCORE
from fewvit.errors import FewvitError
from fewvit.images.boxes import areas, as_array, overlaps
from fewvit.images.decoding import encoded, open_image
from fewvit.images.levels import Scale
from fewvit.index import Index
from fewvit.results import Detection

SHOWN, SHOWN_SIDE = 12, 200
TRUE_COLOUR, FOUND_COLOUR = "#22d060", "#ff3030"


class Searched(NamedTuple):
    """One scene, with every box down to the lowest score."""

    file: Path
    found: Detection
    attempt: Attempt


class Fault(NamedTuple):
    file: Path
    label: str
    why: str
    picture: bytes


class SceneTest:
    def __init__(self, index: Index, dataset: Dataset) -> None:
        self._min_score = index._live.finder()[0].min_score
        self._levels: Scale = index._live.manifest().build.levels
        scenes, crowds = dataset.scenes, {each.file: each for each in scenes_of(dataset.crowds)}
        self._searched = []
        results = index.detect_many([scene.file for scene in scenes], min_score=LEAST_SCORE, top=1)
        for scene, found in zip(scenes, results, strict=True):
            if found.error:
                raise FewvitError(f"Cannot read {found.path}: {found.error}")
            boxes = as_array([each.box for each in found.objects if each.box])
            objects = Objects(boxes, np.array([each.label for each in found.objects], object))
            scores = np.array([each.score for each in found.objects])
            attempt = Attempt.at(scene, objects, scores, crowds.get(scene.file))
            self._searched.append(Searched(scene.file, found, attempt))

    def figures(self) -> dict[str, Any]:
        attempts = [searched.attempt for searched in self._searched]
        true = [Counter(attempt.true.labels) for attempt in attempts]
        counted = list(map(self._counts, self._searched))
        errors = list(map(miscount, counted, true))
        sizes, totals = sum(true, Counter[str]()), sum(counted, Counter[str]())
        classes = {}
        for label in sorted(sizes):
            precisions = [average_precision(attempts, label, overlap) for overlap in OVERLAPS]
            counts = {"objects": sizes[label], "counted": totals[label]}
            classes[label] = {"ap50": precisions[0], "ap": mean(precisions), **counts}
        return {
            "scenes": len(attempts),
            "objects": sizes.total(),
            "map50": mean(each["ap50"] for each in classes.values()),
            "map": mean(each["ap"] for each in classes.values()),
            "any_ap50": average_precision(attempts, None, 0.5),
            "any_ap75": average_precision(attempts, None, 0.75),
            "min_score": self._min_score,
            "count_error": sum(errors) / sizes.total(),
            "exact_counts": errors.count(0) / len(errors),
            "classes": classes,
        }

    def misses(self) -> list[Fault]:
        """Return the largest objects that got no box with their label."""
        missed = []
        for searched in self._searched:
            kept = self._kept(searched.attempt)
            for label in set(kept.true.labels):
                own = kept.of(label)
                boxes = np.delete(own.true.boxes, [n for n in own.matches(0.5) if n >= 0], axis=0)
                missed += [
                    (-areas(box) / np.prod(searched.found.size or 1), searched, label, box)
                    for box in boxes
                ]
        worst = sorted(missed, key=lambda each: (each[0], each[2]))[:SHOWN]
        return [
            self._fault(searched, label, box, is_miss=True) for _, searched, label, box in worst
        ]

    def false_boxes(self) -> list[Fault]:
        """Return those with the highest scores."""
        false = []
        for searched in self._searched:
            kept = self._kept(searched.attempt)
            for label in set(kept.found.labels):
                own = kept.of(label)
                rows = np.flatnonzero(own.matches(0.5) == FALSE)
                false += [(-own.scores[row], searched, label, own.found.boxes[row]) for row in rows]
        worst = sorted(false, key=lambda each: (each[0], each[2]))[:SHOWN]
        return [
            self._fault(searched, label, box, is_miss=False) for _, searched, label, box in worst
        ]

    def _kept(self, attempt: Attempt) -> Attempt:
        count = int((attempt.scores >= self._min_score).sum())
        found = Objects(*(part[:count] for part in attempt.found))
        return attempt._replace(found=found, scores=attempt.scores[:count])

    def _counts(self, searched: Searched) -> Counter[str]:
        """Count as `detect` does, but for what lies in a crowd."""
        matches = self._kept(searched.attempt).matches(0.5)
        kept = zip(searched.found.objects, matches, strict=False)
        return Counter(each.label for each, match in kept if match != IGNORED and not each.unknown)

    def _fault(self, searched: Searched, label: str, box: np.ndarray, is_miss: bool) -> Fault:
        kept = self._kept(searched.attempt)
        others = kept.found if is_miss else kept.true
        (overlap,) = overlaps(box[None], others.boxes)
        why, boxes = "No box" if is_miss else "No object", [box]
        if len(overlap) and overlap.max() > 0.1:
            other, best = others.labels[overlap.argmax()], overlap.max()
            why = f"{'Found as' if is_miss else 'It is'} {other}, with an overlap of {best:.2f}"
            boxes.append(others.boxes[overlap.argmax()])
        middle, reach = (box[:2] + box[2:]) / 2, 0.9 * (box[2:] - box[:2]).max() + 4
        picture = open_image(searched.file, levels=self._levels)
        picture = picture.crop((*(middle - reach), *(middle + reach))).resize((SHOWN_SIDE,) * 2)
        colours = (TRUE_COLOUR, FOUND_COLOUR) if is_miss else (FOUND_COLOUR, TRUE_COLOUR)
        for edges, colour in zip(boxes, colours, strict=False):
            shown = (edges - np.tile(middle - reach, 2)) * SHOWN_SIDE / (2 * reach)
            ImageDraw.Draw(picture).rectangle(tuple(shown), outline=colour, width=2)
        return Fault(searched.file, label, why, encoded(picture, "JPEG", quality=85))
