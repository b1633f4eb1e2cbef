"""A comparison as a table for a terminal, a page, a spreadsheet or a paper."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

from fewvit.arrays import in_blocks
from fewvit.errors import printable
from fewvit.evaluation.piles import inert
from fewvit_episodes.sampler import positions

Row = dict[str, Any]  # As `episode_eval` returns it.

CAVEAT = "The 95% intervals cover the choice of episodes from these photos, not other photos."
TEX_SIGNS = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After a line break it would open an argument.
    "*": "{*}",
    "±": r"$\pm$",
}
IN_CSV = (
    *("head", "options", "transductive", "model", "backbone", "settings", "accuracy", "interval"),
    *("difference", "difference_interval", "ways", "shots", "queries", "imbalance", "episodes"),
    *("seed", "names", "data_hash", "weights_hash", "version", "warnings"),
    *("seeds", "seed_accuracies", "turns", "test"),
)


def protocol_of(rows: Sequence[Row]) -> str:
    row, shots = rows[-1], "/".join(positions(row["shots"] for row in rows))
    text = f"{row['episodes']} episodes, {row['ways']}-way {shots}-shot {row['queries']}-query"
    if imbalance := row["imbalance"]:
        text += f", imbalance {imbalance:g} ({row['mean_queries']:.1f} queries per class drawn)"
    if named := positions(row["shots"] for row in rows if row["names"]):
        text += ", with class names" + (" at 0 shots" if "/".join(named) != shots else "")
    text += ", with quarter turns as classes" * row["turns"]
    text += ", queries from the test data" * row["test"]
    first, last = row["seed"], row["seed"] + row["seeds"] - 1
    return f"{text}, seed {first}" if first == last else f"{text}, for each seed {first} to {last}"


def by_entry(rows: Sequence[Row]) -> list[Sequence[Row]]:
    """Group each entry's rows, which follow each other: one for each number of shots."""
    return list(in_blocks(rows, len({row["shots"] for row in rows})))


def cells_of(rows: Sequence[Row]) -> list[list[str]]:
    """Return the header, and then a line for each entry."""
    entries, header = by_entry(rows), ["accuracy", "paired difference from the best"]
    if len(entries) < len(rows):
        header = [cell for row in entries[0] for cell in (f"{row['shots']}-shot", "from the best")]
    bests = [max(rivals, key=lambda row: row["accuracy"]) for rivals in zip(*entries, strict=True)]
    lines = [["model", "head", *header]]
    for own in entries:
        title = own[0]["title"] + " (transductive)" * any(row["transductive"] for row in own)
        figures = [cell for pair in zip(own, bests, strict=True) for cell in _figures(*pair)]
        lines.append([source_of(own[0]), title, *figures])
    return lines


def _figures(row: Row, best: Row) -> tuple[str, str]:
    accuracy = f"{row['accuracy']:.1%} ± {_margin(row['accuracy'], row['interval']):.1%}"
    margin = _margin(row["difference"], row["difference_interval"])
    return accuracy, "best" if row is best else f"{row['difference']:+.1%} ± {margin:.1%}"


def markdown(rows: Sequence[Row], command: str) -> str:
    header, *body = ([_as_markdown(cell) for cell in line] for line in cells_of(rows))
    lines = [f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *body]]
    notes = " ".join(map(_as_markdown, _notes(rows)))
    return "\n".join([*lines, "", notes, "", f"    {printable(command)}"])


def spreadsheet(rows: Sequence[Row], command: str) -> str:
    text = io.StringIO()
    records = [_flattened(row) | {"command": command} for row in rows]
    writer = csv.DictWriter(text, records[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: inert(value) for key, value in record.items()} for record in records)
    return text.getvalue().removesuffix("\n")


def latex(rows: Sequence[Row], command: str) -> str:
    cells = cells_of(rows)
    header, *body = (" & ".join(map(_as_tex, line)) + r" \\" for line in cells)
    return "\n".join(
        [
            f"% {printable(command)}",
            r"\begin{table}",
            r"\centering",
            rf"\begin{{tabular}}{{{'ll'.ljust(len(cells[0]), 'r')}}}",
            *(r"\hline", header, r"\hline", *body, r"\hline"),
            r"\end{tabular}",
            rf"\caption{{{_as_tex(' '.join(_notes(rows)))}}}",
            r"\end{table}",
        ]
    )


WRITERS = {"md": markdown, "csv": spreadsheet, "tex": latex}


def source_of(row: Row) -> str:
    return row["model"] or row["backbone"]


def _margin(middle: float, interval: Sequence[float]) -> float:
    """An accuracy's interval is cut off at 0 and 1, so one side may be short."""
    return max(middle - interval[0], interval[1] - middle)


def _notes(rows: Sequence[Row]) -> list[str]:
    first, weights = rows[0], {source_of(row): row["weights_hash"] for row in rows}
    hashes = ", ".join(f"{source} {short}" for source, short in weights.items())
    return [
        f"{protocol_of(rows)}.",
        CAVEAT,
        *dict.fromkeys(warning for row in rows for warning in row["warnings"]),
        f"Made by fewvit {first['version']}. Hashes: the data {first['data_hash']}, {hashes}.",
    ]


def _flattened(row: Row) -> dict[str, Any]:
    record = {}
    for key in IN_CSV:
        if key.endswith("interval"):
            record[f"{key}_low"], record[f"{key}_high"] = row[key]
        else:
            record[key] = json.dumps(row[key]) if isinstance(row[key], dict | list) else row[key]
    return record


def _as_markdown(text: str) -> str:
    return re.sub(r"[\\|`*_\[\]<>&$~]", r"\\\g<0>", printable(text))


def _as_tex(text: str) -> str:
    return printable(text).translate(str.maketrans(TEX_SIGNS))
