"""Classes that data names, but gives no image."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewvit.datasets.examples import Dataset, clean_label
from fewvit.datasets.filing import label_of
from fewvit.datasets.folders import EMPTY
from fewvit.datasets.formats import class_names
from fewvit.datasets.formats.columns import is_image_name
from fewvit.errors import FewvitError
from fewvit.images.sources import path_of

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".names", ".labels")
STEM_AND_LABEL = re.compile(r"\S*\d{3}[\s,;]+(.+)")


def listed_names(data: Any) -> list[str]:
    """Return the names if the data is a list of them, in Python or in a file, and else none."""
    if (path := path_of(data)) and path.lower().endswith(LIST_SUFFIXES) and Path(path).is_file():
        with suppress(FewvitError):
            found = class_names.read_any(Path(path))
            data = list(found.names.values()) if found else []
    if not isinstance(data, list | tuple) or not all(isinstance(each, str) for each in data):
        return []
    names = [name for name in data if name.strip()]
    return [] if any(map(is_image_name, names)) else list(dict.fromkeys(map(clean_label, names)))


def may_label_images(data: Any, names: list[str]) -> bool:
    """Whether they are a file's lines such as "img001 cat", whose images may have gone missing."""
    labels = [found[1] for name in names if (found := STEM_AND_LABEL.fullmatch(name))]
    has_lines = (path := path_of(data)) and not path.lower().endswith(".json")
    return bool(has_lines) and len(set(labels)) < len(labels) == len(names)


def with_empty_classes(found: Dataset, data: Any) -> Dataset:
    """Take empty class folders, or a mapping's empty entries, for `names`."""
    given = [label_of(problem.name) for problem in found.problems if problem.cause == EMPTY]
    given += list(data) if isinstance(data, Mapping) else []
    names = set(map(clean_label, given)) - {example.label for example in found.examples}
    problems = [problem for problem in found.problems if problem.cause != EMPTY]
    return replace(found, problems=problems, names=sorted(names))
