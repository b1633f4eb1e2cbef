"""Unknowns, calibration, shortlists and engines: python benchmarks/trust.py [PART...]"""

import csv
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import fewvit as api
from common import DATA, FAST, GROCERY, WORK, fewvit, indexed, main, show
from fewvit.answering.live import Job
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
    """Enrol in one precision, and ask in either. fp32 stands for a GPU's 16 bits."""
    for domain in ("coffee", "hands", "clothing"):
        photos = sorted((DATA / domain / "test").glob("*/*"))
        jobs, asked = {}, {}
        for precision in ("auto", "fp32"):
            how: dict[str, Any] = {"shots": 5, "precision": precision, "force": True}
            index = api.Index.build(DATA / domain / "train", WORK / f"{precision}.fv", **how)
            jobs[precision] = job = Job(index._live, len(photos))
            asked[precision] = list(job.ensemble.embed(photos))
        for enrolled, job in jobs.items():
            own, other = (
                job.answers([replace(each, build=job.ensemble.build) for each in asked[name]], 1)
                for name in sorted(asked, key=lambda name: name != enrolled)
            )
            show(f"{domain}, enrolled in {enrolled}", **differences(photos, own, other))


def differences(photos: list[Path], own: list[Answer], other: list[Answer]) -> dict[str, Any]:
    def column(key: str) -> np.ndarray:
        return np.array([[getattr(a.prediction, key) for a in side] for side in (own, other)])

    labels, confidences, unknown = map(column, ("label", "confidence", "unknown"))
    familiarity = column("familiarity")
    changed, shift = labels[0] != labels[1], familiarity[1] - familiarity[0]
    return {
        "accuracy": (labels == [photo.parent.name for photo in photos]).mean(1).tolist(),
        "labels_changed": changed.mean(),
        "surest_changed": confidences[:, changed].max(initial=0),
        "confidence_change": np.abs(confidences[0] - confidences[1]).mean(),
        "known_kept": (1 - unknown.mean(1)).tolist(),
        "unknown_changed": (unknown[0] != unknown[1]).mean(),
        "familiarity_shift": shift.mean() / familiarity[0].std(),
        "familiarity_noise": shift.std() / familiarity[0].std(),
    }


if __name__ == "__main__":
    main(scores, strangers, calibration, engines)
