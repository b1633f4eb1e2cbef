"""Accuracy on real images: python benchmarks/accuracy.py [PART...]"""

import csv
import random
from pathlib import Path
from statistics import mean
from typing import Any

import fewvit as api
from common import DATA, DOMAINS, FAST, GROCERY, WORK, fewvit, indexed, main, show, trained
from fewvit.calibration.metrics import wilson_interval


def score(source: Path, test: Path, *keys: str) -> dict[str, Any]:
    figures = fewvit("evaluate", source, test)
    return {key: figures[key] for key in ("accuracy", "interval", *keys)}


def novel(*arguments: object) -> dict[str, Any]:
    return score(indexed(GROCERY / "train/novel", *arguments), GROCERY / "test/novel")


def untrained() -> None:
    for shots in (1, 5, 10):
        index = indexed(GROCERY / "train", "--shots", shots, *FAST)
        precision = fewvit("index", "info", index)["precision"]
        show(
            f"untrained, 81 classes, {shots} photos",
            precision=precision,
            **score(index, GROCERY / "test"),
        )
    for shots in (1, 5):
        show(
            f"untrained protonet, novel, {shots} photos",
            **novel("--head", "protonet", "--shots", shots, *FAST),
        )


def coded(domain: str, part: str) -> Path:
    """Write a label file in which every class has a made-up stock code for a name."""
    folder, path = DATA / domain / part, WORK / f"coded-{domain}-{part}.csv"
    images = sorted(image for image in folder.rglob("*.*") if image.parent != folder)
    classes = sorted({image.parent for image in images})
    codes = dict(zip(classes, random.Random(0).sample(range(10**5), len(classes)), strict=True))
    with path.open("w", newline="") as file:
        rows = ((image, f"SKU-{codes[image.parent]:05}") for image in images)
        csv.writer(file).writerows([("path", "label"), *rows])
    return path


def on_domain(domain: str, with_codes: bool, *arguments: object) -> dict[str, Any]:
    train, test = (
        coded(domain, part) if with_codes else DATA / domain / part for part in ("train", "test")
    )
    index = indexed(train, *arguments)
    facts = fewvit("index", "info", index)
    figures = score(index, test, "calibration_error", "known_kept")
    if estimate := facts["estimate"]:
        figures["estimate"] = estimate["accuracy"]
        figures["estimate_interval"] = estimate["interval"]
        figures["estimate_error"] = abs(estimate["accuracy"] - figures["accuracy"])
    return figures | {key: facts[key] for key in ("names_weight", "precision", "precision_reason")}


def domains() -> None:
    builds = {
        "default": (False, ()),
        "names": (False, ("--names",)),
        "codes for names": (True, ("--names",)),
        "SigLIP alone": (False, ("-o", "second_backbone=none")),
        "fast": (False, FAST),
    }
    for name, (with_codes, flags) in builds.items():
        for shots in (1, 5):
            found = [on_domain(d, with_codes, *flags, "--shots", shots) for d in DOMAINS]
            for domain, figures in zip(DOMAINS, found, strict=True):
                show(f"{name}, {shots} photos, {domain}", **figures)
            keys = [k for k in ("accuracy", "calibration_error", "estimate_error") if k in found[0]]
            show(f"{name}, {shots} photos, mean", **{k: mean(f[k] for f in found) for k in keys})


def protonet() -> None:
    model = trained("protonet", GROCERY / "train/base", "--minutes", 3)
    for shots in (1, 5):
        show(f"protonet, novel, {shots} photos", **novel("--model", model, "--shots", shots))


def omniglot() -> None:
    model = trained(
        "background", DATA / "omniglot/background", "--recipe", "omniglot", "--minutes", 4
    )
    right = total = 0
    for run in sorted((DATA / "omniglot/runs").iterdir()):
        index = api.Index.build(run / "support", WORK / "scratch.fv", model=model, force=True)
        figures = api.evaluate(index, run / "query")
        right, total = (
            right + round(figures["accuracy"] * figures["images"]),
            total + figures["images"],
        )
    show("omniglot, 20 runs", accuracy=right / total, interval=wilson_interval(right, total))


def plates() -> None:
    model = trained("plates", DATA / "plates/train", "--recipe", "plates", "--minutes", 4)
    show("plates", **score(model, DATA / "plates/test", "character_accuracy", "position_accuracy"))


if __name__ == "__main__":
    main(domains, untrained, protonet, omniglot, plates)
