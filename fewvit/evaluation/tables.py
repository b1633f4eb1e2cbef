"""A comparison as a table for a terminal, a page, a spreadsheet or a paper."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

from fewvit.errors import printable
from fewvit.evaluation.piles import inert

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
)


def protocol_of(row: Row) -> str:
    text = "{episodes} episodes, {ways}-way {shots}-shot {queries}-query".format(**row)
    if imbalance := row["imbalance"]:
        text += f", imbalance {imbalance:g} ({row['mean_queries']:.1f} queries per class drawn)"
    text += ", with class names" if row["names"] else ""
    return f"{text}, seed {row['seed']}"


def cells_of(rows: Sequence[Row]) -> list[list[str]]:
    """Return the header, and then each row."""
    best = max(rows, key=lambda row: row["accuracy"])
    lines = [["model", "head", "accuracy", "paired difference from the best"]]
    for row in rows:
        accuracy = f"{row['accuracy']:.1%} ± {_margin(row['accuracy'], row['interval']):.1%}"
        margin = _margin(row["difference"], row["difference_interval"])
        gap = f"{row['difference']:+.1%} ± {margin:.1%}"
        title = row["title"] + (" (transductive)" if row["transductive"] else "")
        lines.append([_source(row), title, accuracy, "best" if row is best else gap])
    return lines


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
    header, *body = (" & ".join(map(_as_tex, line)) + r" \\" for line in cells_of(rows))
    return "\n".join(
        [
            f"% {printable(command)}",
            r"\begin{table}",
            r"\centering",
            r"\begin{tabular}{llrr}",
            *(r"\hline", header, r"\hline", *body, r"\hline"),
            r"\end{tabular}",
            rf"\caption{{{_as_tex(' '.join(_notes(rows)))}}}",
            r"\end{table}",
        ]
    )


WRITERS = {"md": markdown, "csv": spreadsheet, "tex": latex}


def _source(row: Row) -> str:
    return row["model"] or row["backbone"]


def _margin(middle: float, interval: Sequence[float]) -> float:
    """An accuracy's interval is cut off at 0 and 1, so one side may be short."""
    return max(middle - interval[0], interval[1] - middle)


def _notes(rows: Sequence[Row]) -> list[str]:
    first, weights = rows[0], {_source(row): row["weights_hash"] for row in rows}
    hashes = ", ".join(f"{source} {short}" for source, short in weights.items())
    return [
        f"{protocol_of(first)}.",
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
