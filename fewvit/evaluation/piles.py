"""What can be made of a pile of photos' answers: a spreadsheet, and folders."""

import codecs
import csv
import io
import json
import tempfile
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from fewvit.datasets.filing import ClassFolders
from fewvit.errors import FewvitError
from fewvit.files import PathLike, write_whole
from fewvit.images.decoding import SUFFIXES, suffix_of
from fewvit.outputs import begins_with, claim_file
from fewvit.results import Detection, Prediction

ANSWER_COLUMNS = ("path", "label", "confidence", "unknown", "shortlist", "nearest", "error")
COUNT_COLUMNS = ("path", "objects", "unknown", "frame", "time", "error")
FORMULA_SIGNS = ("=", "+", "-", "@")

Cell = str | float
Row = Mapping[str, Cell]


@contextmanager
def sheet_at(
    out: PathLike, force: bool, columns: Sequence[str], blank: Cell = ""
) -> Iterator[Callable[[Row], object]]:
    """Yield what takes a row. The sheet is written once the block has ended well.

    Any other columns that rows have follow these, and are `blank` in the rest. Excel takes a file
    for UTF-8 only if it begins with a byte order mark.
    """
    if out == "-":
        raise FewvitError("--csv takes the name of a file. For standard output, use --json.")
    header = codecs.BOM_UTF8 + ",".join(f'"{name}"' for name in columns).encode()
    with (
        claim_file(out, force, lambda path: begins_with(path, header)) as output,
        tempfile.TemporaryFile("w+") as spool,  # A video may have a million rows.
    ):
        yield lambda row: print(json.dumps(row), file=spool)
        spool.seek(0)
        others = sorted({key for line in spool for key in json.loads(line)}.difference(columns))
        spool.seek(0)
        writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(inert, [*columns, *others]))
        for row in map(json.loads, spool):
            usual = "" if row["error"] else blank
            writer.writerow(inert(row.get(key, usual)) for key in [*columns, *others])
        output.require_free()
        write_whole(output.path, text.getvalue().encode("utf-8-sig", errors="backslashreplace"))


def answer_row(answer: Prediction) -> Row:
    if_any = {"box": answer.box and str(answer.box), "frame": answer.frame, "time": answer.time}
    if_any["sure"] = None if answer.sure is None else str(answer.sure).lower()
    if answer.worst_box:
        if_any |= {
            "familiarity": round(answer.familiarity or 0, 4),
            "worst_box": str(answer.worst_box),
        }
    return {
        "path": answer.path or "",
        "label": answer.label,
        "confidence": "" if answer.error or answer.only_class else round(answer.confidence, 4),
        "unknown": "" if answer.unknown is None else str(answer.unknown).lower(),
        "shortlist": " | ".join(answer.shortlist or ()),
        "nearest": answer.nearest or "",
        "error": answer.error or "",
        **{key: value for key, value in if_any.items() if value is not None},
        **{f"data.{key}": value for key, value in (answer.data or {}).items()},
    }


def count_row(found: Detection, labels: Sequence[str]) -> Row:
    """Each of the `labels` gets a column, even if nothing has it."""
    if found.error:
        return {"path": found.path or "", "error": found.error}
    counts = dict.fromkeys(labels, 0) | found.counts
    return {
        "path": found.path or "",
        "objects": len(found.objects),
        "unknown": found.unknown,
        "frame": "" if found.frame is None else found.frame,
        "time": "" if found.time is None else found.time,
        "error": "",
        **{f"{label} " if label in COUNT_COLUMNS else label: n for label, n in counts.items()},
    }


def inert(cell: Cell) -> Cell:
    """An apostrophe in front keeps a spreadsheet from running text as a formula."""
    if not isinstance(cell, str):
        return cell
    plain = unicodedata.normalize("NFKC", cell)  # Full-width signs start a formula too.
    is_live = plain.lstrip().startswith(FORMULA_SIGNS) or plain.startswith(("\t", "\r"))
    return f"'{cell}" if is_live else cell


class Sorter:
    """It copies each photo into its label's folder, but keeps the unknown and the unsure apart."""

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
        elif answer.sure is False:
            self._folders.put_unsure(answer.label, name, image)
        else:
            self._folders.put(answer.label, name, image)
