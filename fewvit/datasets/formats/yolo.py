"""YOLO: one text file for each image, with a line for each object, and the classes' names apart."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from fewvit.datasets.folder_names import Split
from fewvit.datasets.formats.boxes import FRACTIONS, LARGEST_FRACTION, Style, numbers_of, region_of
from fewvit.datasets.formats.locator import is_within
from fewvit.datasets.formats.source import Listing, Row, Source, attempt
from fewvit.datasets.paths import absolute

OBJECT = re.compile(r"^\s*\d+(\.0*)?([ \t]+[-+\d.,eE]+){4}", re.MULTILINE)
KEYS: dict[str, Split] = {"train": "train", "val": "val", "valid": "val", "test": "test"}


def read(source: Source, box_only: bool = False) -> Listing | None:
    """The labels are the classes' numbers. `box_only` ignores keypoints or a score."""
    if source.suffix != ".txt" or (source.text.strip() and not OBJECT.search(source.text)):
        return None
    rows = [
        attempt(f"line {number}", source.path.stem, _row, words[: 5 if box_only else None])
        for number, line in enumerate(source.text.splitlines(), 1)
        if (words := line.partition("#")[0].split())
    ]
    return Listing("YOLO", rows or [Row("its image", source.path.stem)])


def _row(where: str, file: str, words: list[str]) -> Row:
    """A turned box lists its four corners, as a polygon does."""
    if not (number := re.fullmatch(r"(\d{1,9})(\.0*)?", words[0])):
        raise ValueError(f"it begins with {words[0][:40]!r}, and not with a class's number.")
    if len(words) < 5 or len(words) % 2 == 0:
        raise ValueError(
            f"it has {len(words) - 1} numbers after the class. A box has 4, and a polygon or a "
            "turned box an x and a y for each corner. Remove any score, angle or track."
        )
    if max(numbers := numbers_of(words[1:], None)) > LARGEST_FRACTION:
        raise ValueError("its numbers are not fractions of the image's size.")
    style = Style.CENTRE_AND_SIZE if len(numbers) == 4 else Style.CORNERS
    return Row(where, file, str(int(number[1])), region=region_of(numbers, style, FRACTIONS))


def root_of(config: Source) -> Path:
    """Return the folder that a data.yaml describes: its `path`, its own, or that of its splits."""
    folder = config.path.parent
    given = {key: folder / text for key, text in config.yaml.items() if isinstance(text, str)}
    here = {key: absolute(place) for key, place in given.items() if os.path.isdir(place)}  # noqa: PTH112
    if "path" in here:
        return given["path"]
    if "train" not in here or any(_places(config.yaml["train"], folder, None)):
        return folder
    root = Path(os.path.commonpath([here[key].parent for key in KEYS if key in here]))
    return root.parent if root.name == "images" else root


def declared_splits(config: Source, root: Path, fence: Path | None) -> dict[Path, Split]:
    """Return the split of each folder or image that a data.yaml names. Training comes first."""
    splits: dict[Path, Split] = {}
    for key, split in KEYS.items():
        for place in _places(config.yaml.get(key), root, fence):
            listed = Source(place).text.splitlines() if place.suffix == ".txt" else None
            for each in [place] if listed is None else _places(listed, root, fence):
                splits.setdefault(absolute(each), split)
    return splits


def _places(written: Any, root: Path, fence: Path | None) -> Iterator[Path]:
    """A path is often another machine's, or begins with a needless "..". Take the end that fits."""
    for text in written if isinstance(written, list) else [written]:
        path = PureWindowsPath(text.strip() if isinstance(text, str) else "")
        parts = [part for part in path.parts[bool(path.anchor) :] if part != ".."]
        ends = (root.joinpath(*parts[start:]) for start in range(len(parts)))
        with suppress(OSError, StopIteration):
            yield next(end for end in ends if is_within(end, fence) and end.exists())
