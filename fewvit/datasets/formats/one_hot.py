"""Tables with one column of 0 and 1 for each class, as Roboflow writes them."""

from collections.abc import Iterator

from fewvit.datasets.formats import columns as names
from fewvit.datasets.formats.columns import key_of
from fewvit.datasets.formats.table import Table, flag_of
from fewvit.errors import listing


def class_columns(table: Table, rest: list[str]) -> list[str]:
    """A class may have any name, so columns that mark each row once are taken at their word."""
    binary, likely = list(filter(table.holds_flags, rest)), names.likely_labels(rest)
    for name in likely:
        is_other_label = names.is_label_name(name) and name not in binary
        if is_other_label or key_of(name) in names.PLAINLY_LABEL:
            return []
    if len(binary) > 1 and not any(problem for _, problem in labels_of(table, binary)):
        return binary
    possible = [name for name in binary if names.likely_labels([name])]  # Not such as `fold`.
    return possible if len(possible) > 1 and set(likely) <= set(binary) else []


def labels_of(table: Table, flags: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each row's label and its problem."""
    for cells in zip(*(table.columns[name] for name in flags), strict=True):
        marked = [name for name, cell in zip(flags, cells, strict=True) if flag_of(cell)]
        if len(marked) == 1:
            yield marked[0], ""
        else:
            classes = listing(marked, 5, " and ") or "no class"
            yield "", f"it marks {classes}. Mark one, or choose a column with --label-column."
