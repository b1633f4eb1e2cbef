"""Unknowns, calibration and shortlists: python benchmarks/trust.py [PART...]"""

import csv
from pathlib import Path

import fewvit as api
from common import FAST, GROCERY, WORK, fewvit, indexed, main, show
from fewvit.answering.live import Job
from fewvit.calibration.metrics import auroc
from fewvit.encoders.ensemble import vectors_of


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


if __name__ == "__main__":
    main(scores, strangers, calibration)
