"""Keeping a gallery: python benchmarks/gallery.py [sync] [edits] [discovery] [labelling]"""

import json
import random
import shutil
from collections import Counter
from pathlib import Path
from statistics import mean, median

import numpy as np
from PIL import Image

import synthetic
from common import FAST, FEWVIT, GROCERY, WORK, fewvit, indexed, main, run, show

PHOTOS, A_CLASS = 20_000, 20
LABELLED = 100


def crop_of(source: Image.Image, rng: random.Random) -> Image.Image:
    left, top, right, bottom = (rng.randrange(side // 6) for side in source.size * 2)
    return source.crop((left, top, source.width - right, source.height - bottom))


def sync() -> None:
    """Each class is crops of one grocery photo. Of ten changes, four add, three move, three go."""
    folder, index, cache = WORK / "shop", WORK / "shop.fv", WORK / "empty-cache"
    for old in (folder, cache):
        shutil.rmtree(old, ignore_errors=True)
    rng, sources = random.Random(0), sorted(GROCERY.glob("*/*/*/*.jpg"))
    for number, source in enumerate(sources[: PHOTOS // A_CLASS]):
        (folder / str(number)).mkdir(parents=True)
        with Image.open(source) as picture:
            for each in range(A_CLASS):
                crop_of(picture, rng).save(folder / f"{number}/{each}.jpg", quality=90)
    build = ["index", "build", folder, "--out", index, "--force", *FAST]
    built = run(*FEWVIT, *build, FEWVIT_CACHE=cache)
    for number in range(4):
        shutil.copy(sources[-1 - number], folder / f"{number}/new.jpg")
    for number in range(4, 7):
        (folder / f"{number}/0.jpg").rename(folder / f"{number + 10}/moved.jpg")
        (folder / f"{number}/1.jpg").unlink()
    synced = run(*FEWVIT, "index", "sync", index, folder, "--prune", "--json", FEWVIT_CACHE=cache)
    done = json.loads(synced.output)
    assert (done["added"], done["moved"], done["removed"]) == (4, 3, 3), done
    ratio = synced.seconds / built.seconds
    show("sync", build_seconds=built.seconds, sync_seconds=synced.seconds, ratio=ratio)


def edits() -> None:
    """Time whole commands on made-up embeddings, and take the median of three."""
    commands = {"list": [], "drop": ["1"], "move": ["class 3", "2"], "undo": []}
    figures: dict[str, list[list[float]]] = {name: [] for name in commands}
    for photos in (PHOTOS // 10, PHOTOS):
        rng, pristine = np.random.default_rng(0), WORK / "pristine.fv"
        centres = rng.standard_normal((photos // A_CLASS, synthetic.WIDTH), np.float32)
        made_up = (
            synthetic.photo(f"class {number}", centre, rng)
            for number, centre in enumerate(centres)
            for _ in range(A_CLASS)
        )
        synthetic.write(pristine, made_up)
        rounds = []
        for _ in range(3):
            index = shutil.copy(pristine, WORK / "scratch.fv")
            rounds.append([run(*FEWVIT, "index", k, index, *v) for k, v in commands.items()])
        for name, runs in zip(commands, zip(*rounds, strict=True), strict=True):
            figures[name].append(
                [median(r.seconds for r in runs), median(r.megabytes for r in runs)]
            )
    for name, (small, large) in figures.items():
        ratios = (np.array(large) / small).tolist()
        show(f"{name}: seconds and MiB", small=small, large=large, ratios=ratios)


def class_of(path: str | Path) -> str:
    return Path(path).parent.name


def discovery() -> None:
    """A group counts for the class that most of its photos have."""
    novel = {folder.name for folder in (GROCERY / "test/novel").iterdir()}
    for recipe in ((), FAST):
        groups = fewvit("review", indexed(GROCERY / "train/base", *recipe), GROCERY / "test")
        usual = [Counter(map(class_of, group["paths"])).most_common(1)[0] for group in groups]
        show(
            f"review {' '.join(recipe)}",
            novel_classes=len({label for label, _ in usual[: len(novel)]} & novel),
            of=len(novel),
            groups=len(groups),
            taken_for_new=sum(group["suggestion"] is None for group in groups),
            purity=sum(count for _, count in usual) / sum(len(group["paths"]) for group in groups),
        )


def label_file(name: str, photos: list[str]) -> Path:
    rows = [{"file": photo, "label": class_of(photo)} for photo in photos]
    (WORK / name).write_text(json.dumps(rows))
    return WORK / name


def labelling() -> None:
    """Enrol one training photo per class, and label the first photo of each of the first groups."""
    test = label_file("test.json", sorted(map(str, GROCERY.glob("test/*/*/*.jpg"))))
    classes = [sorted(map(str, folder.iterdir())) for folder in sorted(GROCERY.glob("train/*/*"))]
    accuracies: dict[str, list[float]] = {"before": [], "random": [], "review": []}
    for seed in range(3):
        rng = random.Random(seed)
        first = [rng.choice(photos) for photos in classes]
        pile = [photo for photos in classes for photo in photos if photo not in first]
        groups = fewvit("review", indexed(label_file("enrolled.json", first), *FAST), *pile)
        chosen = [group["paths"][0] for group in groups[:LABELLED]]
        assert len(chosen) == LABELLED
        for name, more in zip(accuracies, ([], rng.sample(pile, LABELLED), chosen), strict=True):
            index = indexed(label_file("enrolled.json", first + more), *FAST)
            accuracies[name].append(fewvit("evaluate", index, test)["accuracy"])
    for name, values in accuracies.items():
        show(f"labelling: {name}", accuracy=mean(values), seeds=values)


if __name__ == "__main__":
    main(sync, edits, discovery, labelling)
