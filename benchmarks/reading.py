"""How the time and the memory of reading labels grow from 10,000 rows or boxes to 100,000."""

import json
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import openpyxl
from PIL import Image

from common import WORK, run, show
from fewvit.images.decoding import encoded

SIZES = (10_000, 100_000)
BOXES = 10  # In a scene.
IMAGE = encoded(Image.new("RGB", (100, 100)), "PNG")
# It prints the seconds and the megabytes that reading takes, apart from any import.
READ = """
import resource, sys, time
import defusedxml.ElementTree, openpyxl, scipy.cluster.hierarchy, tqdm, yaml
from fewvit.datasets.reading import read
def used(): return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
before, found = used(), read(sys.argv[1])
assert len(found.examples) == int(sys.argv[2]) and not found.problems
print(*(late - early for early, late in zip(before, used())))
"""


def images(folder: Path, count: int) -> Iterator[str]:
    for number in range(count):
        (folder / f"{number}.png").write_bytes(IMAGE)
        yield f"{number}.png"


def table(folder: Path, count: int) -> None:
    lines = (f"{name},class {n % 100}\n" for n, name in enumerate(images(folder, count)))
    (folder / "labels.csv").write_text("file,label\n" + "".join(lines))


def excel(folder: Path, count: int) -> None:
    book = openpyxl.Workbook(write_only=True)
    (sheet := book.create_sheet()).append(["file", "label"])
    for number, name in enumerate(images(folder, count)):
        sheet.append([name, f"class {number % 100}"])
    book.save(folder / "labels.xlsx")


def coco(folder: Path, count: int) -> None:
    names = list(images(folder, count // BOXES))
    whole = {
        "images": [{"id": name, "file_name": name} for name in names],
        "categories": [{"id": n, "name": f"class {n}"} for n in range(BOXES)],
        "annotations": [
            {"image_id": name, "category_id": n, "bbox": [n, n, 9, 9]}
            for name in names
            for n in range(BOXES)
        ],
    }
    (folder / "coco.json").write_text(json.dumps(whole))


def cvat(folder: Path, count: int) -> None:
    boxes = "".join(f'<box label="c{n}" xtl="{n}" ytl="0" xbr="50" ybr="9"/>' for n in range(BOXES))
    scenes = (f'<image name="{name}">{boxes}</image>' for name in images(folder, count // BOXES))
    (folder / "annotations.xml").write_text(f"<annotations>{''.join(scenes)}</annotations>")


def beside_each(folder: Path, count: int, suffix: str, text: str) -> None:
    for name in images(folder, count // BOXES):
        (folder / name).with_suffix(suffix).write_text(text)


def yolo(folder: Path, count: int) -> None:
    (folder / "data.yaml").write_text(f"names: {[f'class {n}' for n in range(BOXES)]}")
    beside_each(folder, count, ".txt", "".join(f"{n} .5 .{n}5 .1 .1\n" for n in range(BOXES)))


def voc(folder: Path, count: int) -> None:
    box = "<xmin>1</xmin><ymin>1</ymin><xmax>2{}</xmax><ymax>9</ymax>".format
    objects = (f"<object><name>c{n}</name><bndbox>{box(n)}</bndbox></object>" for n in range(BOXES))
    beside_each(folder, count, ".xml", f"<annotation>{''.join(objects)}</annotation>")


def labelme(folder: Path, count: int) -> None:
    shapes = [{"label": f"c{n}", "points": [[n, n], [50, 50]]} for n in range(BOXES)]
    beside_each(folder, count, ".json", json.dumps({"imagePath": "", "shapes": shapes}))


def measure(write: Callable[[Path, int], None], count: int) -> list[float]:
    """Return the least of three runs."""
    (folder := WORK / "reading" / "shop").mkdir(parents=True)
    try:
        write(folder, count)
        runs = [run(sys.executable, "-c", READ, folder, count).output.split() for _ in range(3)]
        return [min(map(float, figures)) for figures in zip(*runs, strict=True)]
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    for form in (table, excel, coco, cvat, yolo, voc, labelme):
        (few_seconds, few_megabytes), (seconds, megabytes) = (measure(form, n) for n in SIZES)
        growth = {"time": seconds / few_seconds, "memory": megabytes / few_megabytes}
        show(form.__name__, seconds=seconds, megabytes=megabytes, growth=growth)
