"""Which classes two data sets share."""

from collections.abc import Iterable


def leaf(label: str) -> str:
    return label.rpartition("/")[2]


def shared_labels(labels: Iterable[str], others: Iterable[str]) -> list[str]:
    """Match `Avocado` with `base/Avocado`, but not `Greek/01` with `Latin/01`."""
    whole = set(others)
    either = whole | set(map(leaf, whole))
    return sorted({label for label in labels if label in either or leaf(label) in whole})
