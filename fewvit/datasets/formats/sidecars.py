"""A set of label files with one for each image, as Pascal VOC, LabelMe and YOLO write them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from fewvit.datasets.folder_names import LABEL_FOLDERS, Split, is_storage
from fewvit.datasets.formats import class_names, labelme, voc, yolo
from fewvit.datasets.formats.class_names import ClassNames
from fewvit.datasets.formats.locator import Catalogue, Locator, folded, is_within, parent_of
from fewvit.datasets.formats.matching import AMBIGUOUS, Labels, matched
from fewvit.datasets.formats.pairing import Pairing, Pairs
from fewvit.datasets.formats.reading import explaining
from fewvit.datasets.formats.source import (
    MALFORMED,
    YAML_SUFFIXES,
    Listing,
    Request,
    Row,
    Source,
    explained,
    without_tags,
)
from fewvit.datasets.paths import absolute
from fewvit.datasets.problems import Cause, Grade, Problem
from fewvit.datasets.tree import Tree
from fewvit.errors import FewvitError, listing
from fewvit.progress import counted

Read = Callable[[Source], Listing | None]

READERS: dict[str, Read] = {".xml": voc.read, ".json": labelme.read, ".txt": yolo.read}
BAD_FILE = Cause("label file", "that cannot be read", "Correct or remove each", Grade.BAD_LABEL)
NO_NAMES = Cause(
    "folder",
    "of YOLO labels with no class names",
    "Put its data.yaml or classes.txt beside it",
    Grade.BAD_LABEL,
    "Taking numbers for the classes in",
)


class Dialect(NamedTuple):
    """How to read one folder's files. For YOLO, its data.yaml has a say in that."""

    read: Read
    names: ClassNames | None = None
    splits: dict[Path, Split] = {}


class Sidecars:
    def __init__(self, tree: Tree, files: Sequence[Path], request: Request) -> None:
        self._root, self._files, self._request = tree.root, files, request
        self._pairing, self._splits_by = Pairing(tree), cache(self._declared_splits)
        self._images = len(tree.images)
        self._faults: list[str] = []  # Of the sets in which nothing could be read.

    def has(self, file: Path) -> bool:
        return file.suffix.lower() in READERS and self._pairing.is_of_one_image(file)

    def read(self, suffix: str, names: ClassNames | None = None) -> Labels | None:
        """Return None unless a file of this suffix gives an image of the tree a label."""
        whole, owners = Listing("", []), dict[Path, Path]()
        folders = self._pairing.by_folder(f for f in self._files if f.suffix.lower() == suffix)
        for folder, pairs in folders.items():
            if any(_may_be_read(READERS[suffix], file) for file in pairs if pairs[file]):
                is_yolo = READERS[suffix] is yolo.read
                dialect = self._yolo_in(folder, names) if is_yolo else Dialect(READERS[suffix])
                whole.problems += [Problem(NO_NAMES, str(folder))] * (is_yolo and not dialect.names)
                self._add_folder(whole, pairs, dialect, owners)
        if not any(isinstance(row.file, Path) and row.label for row in whole.rows):
            self._faults += [f"{row.where}: {row.problem}" for row in whole.rows if row.problem]
            self._faults += [str(problem) for problem in whole.problems if problem.detail]
            return None
        whole.rows, path = without_tags(whole.rows), self._root / f"*{suffix}"
        locator = Locator(path, Catalogue([]), self._request.fence)
        return matched(path, whole, locator, self._request)

    def why_none(self) -> list[str]:
        """If most images have a file, say why those would give no labels."""
        named = list(filter(self.has, self._files))
        if not named or 2 * len(named) < self._images:
            return []
        return self._faults or [
            f"{named[0]} and others are named after the images, but hold no labels of YOLO, Pascal "
            "VOC or LabelMe. If they hold labels, export those as COCO or CSV."
        ]

    def _add_folder(
        self, whole: Listing, pairs: Pairs, dialect: Dialect, owners: dict[Path, Path]
    ) -> None:
        """`owners` has the file of each image so far."""
        for file, images in counted("Reading labels", list(pairs.items())):
            try:
                if not (found := dialect.read(Source(file))):
                    raise ValueError("it is not in the format of the others")
            except (*MALFORMED, OSError) as error:
                whole.problems += [
                    Problem(BAD_FILE, str(file), explained(error), i) for i in images
                ]
                continue
            # The name inside the file only breaks a tie, since a renaming leaves it stale.
            inside = folded(PureWindowsPath(found.rows[0].file).name)
            images = [image for image in images if folded(image.name) == inside] or images
            if len(images) > 1:
                detail = f"it could be for {listing(images, 3, ' or ')}"
                whole.problems.append(Problem(AMBIGUOUS, str(file), detail))
            elif images and owners.setdefault(images[0], file) != file:
                raise FewvitError(
                    f"{images[0]} has 2 label files: {owners[images[0]]} and {file}. Move one set "
                    "of them away."
                )
            elif images or not class_names.FILE_NAME.fullmatch(file.name):
                whole.layout = found.layout
                whole.rows += self._placed(found.rows, file, images[0] if images else None, dialect)

    def _placed(
        self, rows: list[Row], file: Path, image: Path | None, dialect: Dialect
    ) -> list[Row]:
        place = absolute(image or file)
        declared = (
            dialect.splits[each] for each in (place, *place.parents) if each in dialect.splits
        )
        split = next(declared, self._pairing.split_of(image or file))
        return [
            row._replace(where=f"{file}, {row.where}", file=image or file.stem, split=split)
            for row in (dialect.names.given_to(rows) if dialect.names else rows)
        ]

    def _yolo_in(self, folder: Path, names: ClassNames | None) -> Dialect:
        names = names or class_names.find(self._upwards(folder), firsts=(0,))
        if not names or names.source.suffix not in YAML_SUFFIXES:
            return Dialect(yolo.read, names)
        read = partial(yolo.read, box_only="kpt_shape" in names.source.yaml)
        return Dialect(read, names, self._splits_by(names.source.path))

    def _declared_splits(self, config: Path) -> dict[Path, Split]:
        with explaining(config):
            source, fence = Source(config), self._request.fence
            return yolo.declared_splits(source, yolo.root_of(source), fence)

    def _upwards(self, folder: Path) -> Iterator[Path]:
        """Go to the tree's root, and on past such names as train and labels."""
        while is_within(folder, self._request.fence):
            yield folder
            place = absolute(folder)
            is_part = is_storage(place.name) or place.parent.name.lower() in LABEL_FOLDERS
            if absolute(self._root) not in place.parents and not is_part:
                return
            folder = parent_of(folder)


def _may_be_read(read: Read, file: Path) -> bool:
    """One that is damaged may be in the format too."""
    try:
        return read(Source(file)) is not None
    except (*MALFORMED, OSError):
        return True
