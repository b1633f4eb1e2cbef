"""What `predict` can make of a pile of photos: a spreadsheet, and folders."""

import codecs
import csv
import io
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fewvit.datasets.filing import ClassFolders
from fewvit.errors import FewvitError
from fewvit.files import PathLike, write_whole
from fewvit.images.decoding import SUFFIXES, suffix_of
from fewvit.outputs import begins_with, claim_file
from fewvit.results import Prediction

COLUMNS = ("path", "label", "confidence", "unknown", "shortlist", "nearest", "error")
FORMULA_SIGNS = ("=", "+", "-", "@")

Cell = str | float


@contextmanager
def sheet_at(out: PathLike, force: bool) -> Iterator[list[Prediction]]:
    """Yield a list, whose answers are written once the block has ended well."""
    if out == "-":
        raise FewvitError("--csv takes the name of a file. For standard output, use --json.")
    header = codecs.BOM_UTF8 + ",".join(f'"{name}"' for name in COLUMNS).encode()
    with claim_file(out, force, lambda path: begins_with(path, header)) as output:
        answers: list[Prediction] = []
        yield answers
        output.require_free()
        write_whole(output.path, _sheet(answers))


def _sheet(answers: Sequence[Prediction]) -> bytes:
    """Excel takes a file for UTF-8 only if it begins with a byte order mark."""
    keys = sorted({key for answer in answers for key in answer.data or {}})
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*COLUMNS, *(f"data.{key}" for key in keys)])
    for answer in answers:
        data = answer.data or {}
        writer.writerow(map(inert, [*_cells(answer), *(data.get(key, "") for key in keys)]))
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")


def _cells(answer: Prediction) -> list[Cell]:
    return [
        answer.path or "",
        answer.label,
        "" if answer.error else round(answer.confidence, 4),
        "" if answer.unknown is None else str(answer.unknown).lower(),
        " | ".join(answer.shortlist or ()),
        answer.nearest or "",
        answer.error or "",
    ]


def inert(cell: Cell) -> Cell:
    """An apostrophe in front keeps a spreadsheet from running text as a formula."""
    if not isinstance(cell, str):
        return cell
    plain = unicodedata.normalize("NFKC", cell)  # Full-width signs start a formula too.
    is_live = plain.lstrip().startswith(FORMULA_SIGNS) or plain.startswith(("\t", "\r"))
    return f"'{cell}" if is_live else cell


class Sorter:
    """It copies each photo into its label's folder, and the unknown ones into one of their own."""

    def __init__(self, out: PathLike) -> None:
        self._folders = ClassFolders(Path(out))

    def put(self, answer: Prediction, image: bytes | None = None) -> None:
        """`image` stands in for a file, if the photo came from none."""
        if answer.error:
            return
        name = Path(answer.path or "-").name
        image = image or Path(answer.path or "-").read_bytes()
        if Path(name).suffix.lower() not in SUFFIXES:  # Or the folder would be read without it.
            name = ("photo" if name == "-" else name) + suffix_of(image)
        if answer.unknown:
            self._folders.put_unknown(name, image)
        else:
            self._folders.put(answer.label, name, image)
