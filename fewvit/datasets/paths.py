"""How much of a photo's path is shown. The rest would give away its owner's disk."""

import os
from pathlib import Path, PurePath

from fewvit.datasets.archives import unzipped
from fewvit.images.sources import path_of


def root_of(data: object) -> Path | None:
    """Return DATA's folder, or that of its label file. Data in memory has none."""
    if (path := path_of(unzipped(data))) is None:
        return None
    place = absolute(path)
    return place if place.is_dir() else place.parent


def shown_path(path: str, root: Path | None, label: str) -> str:
    """Return the path from the data's root, or for a photo from elsewhere its `shown_name`."""
    file = absolute(path)
    if root and file.is_relative_to(root):
        return file.relative_to(root).as_posix()
    return shown_name(file, label)


def shown_name(file: PurePath, label: str) -> str:
    """Its folder goes along only if that is named after its class."""
    return f"{label}/{file.name}" if label and is_filed_as(file, label) else file.name


def is_filed_as(file: PurePath, label: str) -> bool:
    return file.parent.as_posix().endswith(f"/{label}")


def absolute(path: str | Path) -> Path:
    whole = os.path.abspath(path)  # noqa: PTH100 (`resolve` would follow links)
    return path if isinstance(path, Path) and whole == str(path) else Path(whole)
