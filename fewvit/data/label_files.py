"""Label files -> examples, with every problem reported at once."""

import os
import unicodedata
from pathlib import Path

from fewvit.data.example import Example, clean_label
from fewvit.data.tables import Row, read_rows
from fewvit.errors import FewvitError, listing, plural

SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")


def read_label_file(path: Path) -> list[Example]:
    examples: dict[Path, tuple[Row, Example]] = {}
    problems = []
    for row in read_rows(path):
        try:
            image = _locate(row.file, path.parent)
            example = Example(image, clean_label(row.label), row.group or None)
        except FewvitError as error:
            problems.append(f"{row.where}: {error}")
            continue
        first, kept = examples.setdefault(image.resolve(), (row, example))
        for column in ("label", "group"):
            if (here := getattr(example, column)) != (there := getattr(kept, column)):
                problems.append(
                    f"{row.where}: {row.file} has the {column} {here!r}, "
                    f"which conflicts with {there!r} on {first.where}."
                )
    if problems:
        lines = listing(problems, 100, "\n  ")
        raise FewvitError(f"{path} has {plural(len(problems), 'problem')} to correct:\n  {lines}")
    return sorted((example for _, example in examples.values()), key=lambda e: (e.label, e.image))


def _locate(name: str, folder: Path) -> Path:
    """Find an image in `images/` or beside the label file, however its accents are stored."""
    if not name:
        raise FewvitError("the file name is empty.")
    slashed = name.replace("\\", "/")
    for spelling in (slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))):
        for candidate in (folder / "images" / spelling, folder / spelling):
            if os.path.isfile(candidate):  # noqa: PTH113 (Path.is_file raises on a long name)
                return candidate
    raise FewvitError(f"the image {name[:200]} is missing.")
