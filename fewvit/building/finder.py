"""Learning a finder from scenes, and judging it on those that it was kept from.

It reads three blocks of a frozen DINOv2-S, or of the index's own ViT if that is not from the hub.
Shorter runs, each without a third of the scenes, give the held-out figures. A group of scenes is
held out whole, and its boxes are named without its own crops.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from fewvit.arrays import log_softmax
from fewvit.calibration.folds import Fold, made_fair
from fewvit.calibration.precision import (
    CUTS,
    Attempt,
    Objects,
    average_precision,
    best_min_score,
    miscount,
)
from fewvit.datasets.examples import Scene
from fewvit.encoders.engine import Graph, Runner
from fewvit.encoders.ensemble import Ensemble, vectors_of
from fewvit.encoders.finder import Finder, Run, Scanner
from fewvit.encoders.graphs import chained
from fewvit.encoders.quantization import SCHEMES
from fewvit.heads.fitter import Fitter
from fewvit.heads.registry import PLAIN
from fewvit.heads.support import Support
from fewvit.images.boxes import Found, as_array
from fewvit.images.decoding import crop_hash
from fewvit.networks.devices import choose_device
from fewvit.networks.finder import BoxHead
from fewvit.networks.model import Model, untrained
from fewvit.networks.patches import patch_compiler, patch_of
from fewvit.networks.vit import ViT
from fewvit.options import Size
from fewvit.progress import progress_bar
from fewvit.settings import DEFAULT_BACKBONE, Settings
from fewvit.training.finder import new_head, train
from fewvit.training.scenes import framing_of, views_of

BACKBONE = Settings(DEFAULT_BACKBONE, Size(518, 518))  # The size that it was trained at.
FOLDS = 3
VIEWS_A_STEP, MOST_VIEWS = 0.4, 800
USUAL_MIN_SCORE = 0.35  # If no scene can be held out.
MOST_TRIED_PATCHES, MOST_NAMED = 10_000, 50  # After these, a fold tries no further scene.


class Try(NamedTuple):
    """What a fold's finder found in a scene that it had not seen."""

    scene: Scene
    found: Found
    vectors: np.ndarray  # Of those boxes.


class Lesson(NamedTuple):
    """A trained finder. Its `record` still lacks what only the fitted index can tell."""

    record: Finder
    graph: bytes
    folds: list[tuple[set[str], list[Try]]]  # With the hashes of the boxes that each held out.

    def judged(
        self, fitter: Fitter, support: Support, labels: Sequence[str], temperature: float
    ) -> Finder:
        """Name the held-out boxes without their own scenes' photos. `labels` are the support's."""
        attempts, unnamed = [], []
        for hashes, tries in self.folds:
            rows = [row for row, content in enumerate(support.hashes) if content in hashes]
            with support.without(made_fair(support, Fold([], rows)).hidden) as rest:
                _, gallery = fitter.gallery(rest)
                for scene, found, vectors in tries:
                    logits = [each.logits for each in gallery.rankings(vectors, in_bulk=True)]
                    logs = log_softmax(
                        np.vstack([*logits, np.empty((0, len(labels)))]) / temperature
                    )
                    names = np.array(labels, object)[logs.argmax(1)]
                    unnamed.append(
                        attempt := Attempt.at(scene, Objects(found.boxes, names), found.scores)
                    )
                    attempts.append(attempt._replace(scores=found.scores * np.exp(logs.max(1))))
        if not (objects := sum(len(attempt.true.labels) for attempt in attempts)):
            return self.record
        least = best_min_score(attempts)
        counts = ((a.found.labels[a.scores >= least], a.true.labels) for a in attempts)
        return replace(
            self.record,
            min_score=least,
            held_out=len(attempts),
            average_precision=average_precision(unnamed, None, 0.5),
            count_error=sum(miscount(*map(Counter, pair)) for pair in counts) / objects,
        )


def learn(
    scenes: Mapping[str, Scene], main: Model, ensemble: Ensemble, steps: int, device: str
) -> Lesson:
    """`scenes` come by hash, and some have boxes. The `ensemble` embeds what held-out ones show."""
    hashes = sorted(scenes)
    ordered, model = [scenes[content] for content in hashes], _backbone_beside(main)
    assert isinstance(model.backbone, ViT)
    precision, levels = ensemble.encoders[0].precision, ensemble.encoders[0].preprocess.levels
    encoder = patch_compiler(model).graph(SCHEMES[1] if precision == "int8" else None)
    runner = Runner(Graph.of(encoder, precision))
    framing = framing_of(ordered, patch_of(model.backbone))

    def encode(pixels: np.ndarray) -> np.ndarray:
        return runner.run(["patches"], pixels[None])[0][0]

    count = min(MOST_VIEWS, round(VIEWS_A_STEP * steps))
    views, folds = views_of(ordered, count, framing, levels, encode), _folds(ordered)
    crop_side = max(each.preprocess.least_side for each in ensemble.encoders)
    head, tried, target = None, [], choose_device(device)
    total = steps + len(folds) * (fold_steps := steps // FOLDS)
    with torch.random.fork_rng([]), progress_bar("Learning to find", total, unit=" steps") as bar:
        torch.manual_seed(main.settings.seed)
        for fold in folds:
            if rest := [view for view in views if view.scene not in fold]:
                train(
                    head := new_head(rest, framing.patch).to(target), rest, fold_steps, bar.update
                )
                scanner = Scanner(framing, _run_of(head, encode), levels, crop_side)
                boxes = {crop_hash(hashes[n], box) for n in fold for box in ordered[n].boxes}
                tried.append((boxes, list(_tries([ordered[n] for n in fold], scanner, ensemble))))
        head = head or new_head(views, framing.patch).to(target)  # The last fold's goes on.
        train(head, views, steps, bar.update)
    graph = chained(encoder, head.graph(), {"patches": "grid"}, "head/", ["boxes", "scores"])
    record = Finder(
        backbone=model.settings.backbone,
        revision=model.encoder().revision,
        precision=precision,
        graph=hashlib.sha256(graph).hexdigest(),
        framing=framing,
        scenes=len(ordered),
        boxes=sum(len(scene.boxes) for scene in ordered),
        min_score=USUAL_MIN_SCORE,
    )
    return Lesson(record, graph, tried)


def _backbone_beside(main: Model) -> Model:
    """An index whose ViT is not from the hub finds with that one, and so downloads nothing."""
    if isinstance(main.backbone, ViT) and main.encoder().revision is None:
        return main
    return untrained(BACKBONE, PLAIN)


def _folds(scenes: Sequence[Scene]) -> list[list[int]]:
    """Deal whole groups of scenes, those with boxes first. Each fold leaves some boxes to learn."""
    keys = [scene.group or number for number, scene in enumerate(scenes)]
    boxed = dict.fromkeys(key for key, scene in zip(keys, scenes, strict=True) if scene.boxes)
    count = min(FOLDS, len(boxed)) if len(boxed) > 1 else 0
    places = {key: place for place, key in enumerate(boxed | dict.fromkeys(keys))}
    dealt = sorted(range(len(scenes)), key=lambda number: places[keys[number]])
    return [[n for n in dealt if places[keys[n]] % count == fold] for fold in range(count)]


def _run_of(head: BoxHead, encode: Callable[[np.ndarray], np.ndarray]) -> Run:
    @torch.no_grad()
    def run(pixels: np.ndarray) -> Found:
        patches = torch.from_numpy(encode(pixels)[None]).to(head.mean.device)
        return Found(*(part.cpu().numpy() for part in head(patches)))

    return run


def _tries(scenes: Sequence[Scene], scanner: Scanner, ensemble: Ensemble) -> Iterator[Try]:
    """It takes at most one scene with no boxes, since those may only be waiting for theirs."""
    framing, named = scanner.framing, 0
    patches = (framing.scene_side * framing.zoom / framing.patch) ** 2
    boxed = sum(bool(scene.boxes) for scene in scenes)
    for scene in scenes[: min(boxed + 1, max(1, int(MOST_TRIED_PATCHES / patches)))]:
        seen = scanner.sight(scene.file, CUTS[0])  # Every box that some cut would count.
        results = list(ensemble.for_naming().embed(seen.crops, keep=False))
        vectors = vectors_of(results) if results else np.empty((0, 0))
        yield Try(scene, Found(as_array(seen.boxes), np.array(seen.scores)), vectors)
        if (named := named + len(results)) >= MOST_NAMED:
            return
