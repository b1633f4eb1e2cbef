"""`index build --tune` on real images: python benchmarks/tuning.py [PART...]"""

import json
from pathlib import Path
from statistics import mean, median
from typing import Any

from PIL import Image

import fewvit as api
from accuracy import DOMAINS, score
from common import DATA, FAST, FEWVIT, GROCERY, WORK, indexed, main, run, show


def tuned(name: str, data: Path, *arguments: object) -> tuple[Path, dict[str, Any]]:
    index = WORK / f"tuned-{name}.fv"
    build = ["index", "build", data, "--out", index, "--force", "--tune", "--json"]
    finished = run(*FEWVIT, *build, *arguments)
    facts = json.loads(finished.output)
    costs = {"seconds": finished.seconds, "megabytes": finished.megabytes}
    return index, costs | {"tuning": facts["tuning"], "precision": facts["precision"]}


def on_domains(name: str, shots: int, *arguments: object) -> None:
    found = []
    for domain in DOMAINS:
        train, test = (DATA / domain / part for part in ("train", "test"))
        index, facts = tuned(f"{name}-{domain}", train, "--shots", shots, *arguments)
        found.append(score(index, test, "calibration_error", "known_kept"))
        show(f"{name}, {shots} photos, {domain}", **found[-1], **facts)
    means = {key: mean(each[key] for each in found) for key in ("accuracy", "calibration_error")}
    show(f"{name}, {shots} photos, mean", **means)


def default() -> None:
    on_domains("default", 5)


def fast() -> None:
    on_domains("fast", 5, *FAST)


def ten_photos() -> None:
    for domain in DOMAINS:
        index = indexed(DATA / domain / "train", *FAST)
        show(f"untuned, 10 photos, {domain}", **score(index, DATA / domain / "test"))
    on_domains("fast", 10, *FAST)


def new_classes() -> None:
    """Enrol grocery's base classes, add the novel ones, and name and time the novel test photos."""
    base, novel = GROCERY / "train/base", GROCERY / "test/novel"
    flags = ("--shots", 5, *FAST)
    paths = {"untuned": indexed(base, *flags), "tuned": tuned("base", base, *flags)[0]}
    for name, path in paths.items():
        index = api.Index(path)
        for folder in sorted((GROCERY / "train/novel").iterdir()):
            index.add(folder.name, sorted(folder.iterdir())[:5])
        show(f"{name}, novel classes", **score(path, novel, "known_kept"))
    pairs = [
        [run(*FEWVIT, "predict", path, novel).seconds for path in paths.values()] for _ in range(3)
    ]
    show("predict, tuned over untuned", ratio=median(after / before for before, after in pairs))


def memory() -> None:
    """Ten times the photos: each of grocery's training photos at five JPEG qualities."""
    for photo in GROCERY.glob("train/*/*/*.jpg"):
        folder = WORK / "many" / photo.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        with Image.open(photo) as picture:
            for quality in range(70, 95, 5):
                picture.save(folder / f"{photo.stem}-{quality}.jpg", quality=quality)
    show("4,050 photos", **tuned("many", WORK / "many", *FAST)[1])


if __name__ == "__main__":
    main(default, fast, ten_photos, new_classes, memory)
