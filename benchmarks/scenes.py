"""Finding, naming and counting objects in real scenes: python benchmarks/scenes.py [PART...]"""

import json
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import av
import numpy as np
import yaml
from PIL import Image, ImageDraw

import fewvit as api
from common import DATA, FAST, FEWVIT, GROCERY, WORK, fewvit, main, run, show
from fewvit.building.finder import BACKBONE
from fewvit.encoders.engine import Graph, Runner
from fewvit.encoders.finder import Run
from fewvit.encoders.quantization import SCHEMES
from fewvit.heads.registry import PLAIN
from fewvit.images.boxes import Found
from fewvit.images.decoding import open_image
from fewvit.networks.model import untrained
from fewvit.networks.patches import patch_compiler

SCENES = DATA / "scenes"
LEFT_OUT = "white-knight"
CARD_PHOTOS = sorted(p for p in (SCENES / "cards/test").glob("*") if p.suffix != ".xml")


def built(name: str, data: Path, *arguments: object) -> Path:
    """Build into the work folder, unless the index is there. Delete it to build afresh."""
    index = WORK / f"scenes-{name}.fv"
    if not index.exists():
        finished = run(*FEWVIT, "index", "build", data, "--out", index, "--json", *arguments)
        finder = json.loads(finished.output)["finder"]
        show(
            f"{name}, build", seconds=finished.seconds, megabytes=finished.megabytes, finder=finder
        )
    return index


def accuracy() -> None:
    found: dict[str, Any] = {}
    for name in ("cards", "aquarium", "cells", "chess"):
        index, report = built(name, SCENES / name / "train"), WORK / f"scenes-{name}.html"
        figures = fewvit("evaluate", index, SCENES / name / "test", "--report", report, "--force")
        found[name] = figures["detection"]
        show(name, true_boxes_named=figures["accuracy"], kept=figures["known_kept"], **found[name])
    show(
        "means",
        map50_of_three=mean(found[name]["map50"] for name in ("cards", "cells", "chess")),
        any_ap75=mean(each["any_ap75"] for each in found.values()),
    )


def added() -> None:
    """One class's boxes are taken out of the scenes, though its pieces stay. Five crops add it."""
    data = shutil.copytree(SCENES / "chess", WORK / "chess-without", dirs_exist_ok=True)
    whole = api.load_data(SCENES / "chess/train")
    crops = {each.image.file: each.image for each in whole.examples if each.label == LEFT_OUT}
    number = str(yaml.safe_load((data / "data.yaml").read_text())["names"].index(LEFT_OUT))
    for file in (data / "train/labels").iterdir():
        lines = file.read_text().splitlines()
        file.write_text("\n".join(line for line in lines if line.split()[0] != number))
    index = api.Index(built("chess-without", data / "train"))
    index.add(LEFT_OUT, list(map(open_image, list(crops.values())[:5])))
    found = api.evaluate(index, SCENES / "chess/test")["detection"]
    show(f"{LEFT_OUT}, added from five crops", **found["classes"][LEFT_OUT])


def cost() -> None:
    """What a finder and a tuning each add to a build of the same crops, once those are cached."""
    data, out = SCENES / "cards/train", WORK / "scratch.fv"
    build = [*FEWVIT, "index", "build", data, "--out", out, "--force"]
    run(*build, "--no-detect")
    plain = run(*build, "--no-detect").seconds
    finding, tuning = (run(*build, *flags).seconds for flags in ([], ["--no-detect", "--tune"]))
    show("seconds added to a build", finder=finding - plain, tune=tuning - plain)


def speed() -> None:
    """From a decoded picture to its boxes, against the encoder's pass on the same pixels."""
    for name in ("cards", "chess"):
        finder, scanner = api.Index(built(name, SCENES / name / "train"))._live.finder()
        scheme = SCHEMES[1] if finder.precision == "int8" else None
        graph = patch_compiler(untrained(BACKBONE, PLAIN)).graph(scheme)
        encoder = Runner(Graph.of(graph, finder.precision))
        finding, encoding = [], []
        for scene in api.load_data(SCENES / name / "train").scenes:
            picture, given = open_image(scene.file), list[np.ndarray]()
            began = time.perf_counter()
            noting = replace(scanner, run=partial(_noted, given, scanner.run))
            noting.find(picture, picture.size)
            finding.append(time.perf_counter() - began)
            began = time.perf_counter()
            for pixels in given:
                encoder.run(["patches"], pixels[None])
            encoding.append(time.perf_counter() - began)
        ratio = median(np.divide(finding, encoding))
        show(f"{name}, finding", seconds=median(finding), against_the_encoder=ratio)


def _noted(given: list[np.ndarray], find: Run, pixels: np.ndarray) -> Found:
    given.append(pixels)
    return find(pixels)


def video() -> None:
    index, peaks = built("cards", SCENES / "cards/train"), []
    pictures = [open_image(photo).resize((960, 720)) for photo in CARD_PHOTOS[:5]]
    for seconds in (10, 100):
        clip, sheet = WORK / f"cards-{seconds}.mp4", WORK / "counts.csv"
        with av.open(clip, "w") as container:
            stream = container.add_stream("mpeg4", rate=10, width=960, height=720)
            for number in range(10 * seconds):
                picture = pictures[number // 10 % len(pictures)]
                container.mux(stream.encode(av.VideoFrame.from_image(picture)))
            container.mux(stream.encode())
        finished = run(*FEWVIT, "detect", index, clip, "--every", 1, "--csv", sheet, "--force")
        peaks.append(finished.megabytes)
        show(f"a video of {seconds} s", seconds=finished.seconds, megabytes=finished.megabytes)
    show("memory for ten times the length", ratio=peaks[1] / peaks[0])


def small() -> None:
    """Drawn shapes of 20 pixels, on grocery photos that are enlarged to 12 megapixels."""
    rng, photos = np.random.default_rng(0), iter(sorted(GROCERY.rglob("*.jpg"))[::29])
    for part, count in (("train", 10), ("test", 2)):
        (folder := WORK / "small" / part).mkdir(parents=True, exist_ok=True)
        lines = ["filename,label,xmin,ymin,xmax,ymax"]
        for name in (f"{number}.jpg" for number in range(count)):
            scene = open_image(next(photos)).resize((4000, 3000), Image.Resampling.BICUBIC)
            for x, y in rng.integers(0, [3980, 2980], (30, 2)).tolist():
                corners, fill = int(rng.choice([3, 4, 8])), tuple(rng.integers(256, size=3))
                ImageDraw.Draw(scene).regular_polygon(
                    (x + 10, y + 10, 10), corners, 0, fill, "black"
                )
                lines.append(f"{name},{corners} corners,{x},{y},{x + 20},{y + 20}")
            scene.save(folder / name, quality=90)
        (folder / "labels.csv").write_text("\n".join(lines))
    index = built("small", WORK / "small/train", *FAST)
    seconds = run(*FEWVIT, "detect", index, WORK / "small/test/0.jpg").seconds
    show(
        "20 pixels", seconds=seconds, **fewvit("evaluate", index, WORK / "small/test")["detection"]
    )


if __name__ == "__main__":
    main(accuracy, added, cost, speed, video, small)
