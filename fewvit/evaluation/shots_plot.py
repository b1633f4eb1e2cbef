"""A comparison as a plot of accuracy against shots."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from fewvit.errors import FewvitError, printable
from fewvit.evaluation.figures import as_png, has_mark, plain_text
from fewvit.evaluation.tables import Row, by_entry, protocol_of, source_of
from fewvit.files import write_whole
from fewvit.outputs import claim_file

MARK = "fewvit episode-eval"


@contextmanager
def plotting(out: str | None, force: bool) -> Iterator[Callable[[Sequence[Row]], None]]:
    """Claim the file before the work begins, and yield what draws the rows into it."""
    if out is None:
        yield lambda rows: None
        return
    if Path(out).suffix.lower() != ".png":
        raise FewvitError(f"--plot writes a PNG, so end {out} with .png.")
    with claim_file(out, force, partial(has_mark, MARK)) as output:

        def write(rows: Sequence[Row]) -> None:
            picture = _draw(rows)
            output.require_free()
            write_whole(output.path, picture)

        yield write


def _draw(rows: Sequence[Row]) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    entries, text = by_entry(rows), plain_text()
    figure = Figure(figsize=(7, 4.2 + 0.22 * len(entries)), layout="constrained")
    axes, shots = figure.subplots(), [row["shots"] for row in entries[0]]
    places = [np.mean([int(end) for end in span.split("-")]) for span in shots]
    lines: list[Any] = []
    for own, marker in zip(entries, cycle("osD^v<>"), strict=False):
        accuracy = np.array([row["accuracy"] for row in own])
        margins = np.abs(np.array([row["interval"] for row in own]).T - accuracy)
        lines.append(axes.errorbar(places, accuracy, margins, marker=marker, capsize=3))
    axes.set_xticks(places, shots)
    axes.set(xlabel="Shots", ylabel="Accuracy, with its 95% interval")
    axes.set_title(textwrap.fill(protocol_of(rows), 80), fontsize=10)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    titles = [printable(f"{own[0]['title']} on {source_of(own[0])}") for own in entries]
    legend = figure.legend(lines, titles, loc="outside lower center", fontsize=9, frameon=False)
    for title in legend.get_texts():
        title.set(**text)
    return as_png(figure, MARK)
