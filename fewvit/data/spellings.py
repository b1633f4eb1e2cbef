"""Labels that are written differently, and may yet mean one class."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from fewvit.data.example import clean_label


def merged_spellings(spellings: Iterable[str]) -> list[str]:
    """Remark on the names that differ as they are written, and are one label once cleaned."""
    by_label = defaultdict(list)
    for spelling in sorted(set(spellings)):
        by_label[clean_label(spelling)].append(ascii(spelling))
    return [
        f"Reading {' and '.join(written)} as one class, since they differ only in outer spaces or "
        "in how accents are stored. Spell them alike, or rename one."
        for written in by_label.values()
        if len(written) > 1
    ]


def similar_names(labels: Iterable[str]) -> list[list[str]]:
    """Group the labels that differ only by case, spacing, width or invisible characters."""
    by_look = defaultdict(list)
    for label in labels:
        plain = re.sub(r"[\s_-]|\.\Z", "", unicodedata.normalize("NFKC", label))
        by_look["".join(filter(str.isprintable, plain)).casefold()].append(label)
    return [alike for alike in by_look.values() if len(alike) > 1]
