"""Unknowns, calibration, shortlists and engines: python benchmarks/trust.py [PART...]"""

import csv
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import fewvit as api
from common import DATA, DOMAINS, FAST, GROCERY, WORK, fewvit, indexed, main, show
from fewvit.answering.live import Job, LiveIndex
from fewvit.calibration.metrics import auroc
from fewvit.encoders.ensemble import vectors_of
from fewvit.results import Answer


def photos(folder: Path, numbers: range) -> Path:
    """Write a label file of some of each class's photos."""
    path = WORK / f"photos-{numbers.start}.csv"
    images = [image for image in sorted(folder.rglob("*.jpg")) if int(image.stem) in numbers]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [("path", "label"), *((i, i.parent.relative_to(folder)) for i in images)]
        )
    return path


def scores() -> None:
    """Compare the novelty scores on training photos alone, each half of the classes in turn."""
    for enrolled, strangers in (("novel", "base"), ("base", "novel")):
        index = api.Index(indexed(GROCERY / "train" / enrolled, "--shots", 5, *FAST))
        job, sides = Job(index._live, 1), []
        for part in (enrolled, strangers):
            images = [
                p for p in sorted((GROCERY / "train" / part).rglob("*.jpg")) if int(p.stem) > 5
            ]
            vectors = vectors_of(list(job.ensemble.embed(images)))
            sides.append(job.snapshot.outcomes(vectors, [None] * len(vectors)))
        areas = {
            name: auroc(*([row.familiarity[name] for row in side] for side in sides))
            for name in sides[0][0].familiarity
        }
        show(f"validation AUROC, {enrolled} enrolled", **areas)


def strangers() -> None:
    for flags in ((), ("--names",), FAST):
        index = indexed(GROCERY / "train/novel", "--shots", 5, *flags)
        test, others = GROCERY / "test/novel", GROCERY / "test/base"
        figures = fewvit("evaluate", index, test, "--unknown", others)
        show(
            " ".join(["novel enrolled, base as strangers", *flags]),
            **{k: figures[k] for k in ("auroc", "known_kept", "unknown_rejected")},
        )


def calibration() -> None:
    index = indexed(GROCERY / "train", "--shots", 5)
    keys = ("accuracy", "calibration_error", "known_kept", "coverage", "shortlist_size")
    figures = fewvit("evaluate", index, GROCERY / "test")
    show("calibrated on the enrolled photos", **{key: figures[key] for key in keys})
    fewvit("index", "calibrate", index, photos(GROCERY / "test", range(1, 6)))
    figures = fewvit("evaluate", index, photos(GROCERY / "test", range(6, 11)))
    show("calibrated on test photos 01-05, for 0.95 and 0.9", **{key: figures[key] for key in keys})


def engines() -> None:
    """Enrol and ask in `auto` and in fp32, and ask the first index in ONNX Runtime too."""
    for recipe in ("fast", "accurate"):
        rows = [row for domain in DOMAINS for row in _across_engines(domain, recipe)]
        for pairing in dict.fromkeys(name for name, _ in rows):
            own = [figures for name, figures in rows if name == pairing]
            means = {key: np.mean([each[key] for each in own], 0).tolist() for key in own[0]}
            show(f"{recipe}, {pairing}, mean", **means)


def _across_engines(domain: str, recipe: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Both indexes are asked through the cache of embeddings, so the second size costs little."""
    examples = api.load_data(DATA / domain / "test").examples
    photos, truths = [each.image for each in examples], [each.label for each in examples]

    def asked(enrolled: LiveIndex, asking: LiveIndex) -> list[Answer]:
        job, images = Job(enrolled, len(photos)), Job(asking, len(photos)).ensemble.embed(photos)
        return job.answers([replace(each, build=job.ensemble.build) for each in images], 1)

    for shots in (5, 1):
        how: dict[str, Any] = {"recipe": recipe, "shots": shots, "force": True}
        auto, fp32 = (
            api.Index.build(DATA / domain / "train", WORK / f"{p}.fv", precision=p, **how)._live
            for p in ("auto", "fp32")
        )
        own = asked(auto, auto)
        pairs = {"auto against fp32": (asked(fp32, fp32), own)}
        if shots == 5:
            pairs["auto, asked in fp32"] = own, asked(auto, fp32)
            pairs["auto, asked in ONNX Runtime"] = own, asked(auto, auto.as_exported())
        for pairing, (first, second) in pairs.items():
            figures = differences(truths, first, second)
            show(f"{recipe}, {domain} at {shots}, {pairing}", **figures)
            yield pairing, figures


def differences(truths: list[str], own: list[Answer], other: list[Answer]) -> dict[str, Any]:
    def column(key: str) -> np.ndarray:
        return np.array([[getattr(a.prediction, key) for a in side] for side in (own, other)])

    labels, confidences, unknown = map(column, ("label", "confidence", "unknown"))
    familiarity = column("familiarity")
    changed, shift = labels[0] != labels[1], familiarity[1] - familiarity[0]
    return {
        "accuracy": (labels == truths).mean(1).tolist(),
        "labels_changed": changed.mean(),
        "surest_changed": confidences[:, changed].max(initial=0),
        "confidence_change": np.abs(confidences[0] - confidences[1]).mean(),
        "known_kept": (1 - unknown.astype(bool).mean(1)).tolist(),
        "unknown_changed": (unknown[0] != unknown[1]).mean(),
        "familiarity_shift": shift.mean() / familiarity[0].std(),
        "familiarity_noise": shift.std() / familiarity[0].std(),
    }


if __name__ == "__main__":
    main(scores, strangers, calibration, engines)
