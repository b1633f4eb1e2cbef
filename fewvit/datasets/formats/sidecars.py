"""Formats with one label file for each image: Pascal VOC, LabelMe and YOLO."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path, PureWindowsPath

from fewvit.datasets.folder_names import (
    LABEL_FOLDERS,
    MASK_FOLDERS,
    Split,
    is_container,
    split_of,
    split_of_folders,
)
from fewvit.datasets.formats import class_names, labelme, voc, yolo
from fewvit.datasets.formats.class_names import ClassNames
from fewvit.datasets.formats.finder import Finder, folded, is_within, parent_of
from fewvit.datasets.formats.matching import AMBIGUOUS, MISSING, Labels, matched
from fewvit.datasets.formats.reading import LabelFileError, explaining
from fewvit.datasets.formats.source import (
    YAML_SUFFIXES,
    Listing,
    Request,
    Row,
    Source,
    without_tags,
)
from fewvit.datasets.paths import absolute
from fewvit.datasets.problems import Cause, Grade, Problem
from fewvit.datasets.tree import Tree
from fewvit.errors import listing
from fewvit.progress import counted

SUFFIXES = (".xml", ".json", ".txt")
BAD_FILE = Cause("label file", "that cannot be read", "Correct or remove each", Grade.BAD_LABEL)
NO_NAMES = Cause(
    "folder",
    "of YOLO labels with no class names",
    "Put its data.yaml or classes.txt beside it",
    Grade.BAD_LABEL,
    "Taking numbers for the classes in",
)

Read = Callable[[Source], Listing | None]


class Sidecars:
    """The files that are named after the images of a tree."""

    def __init__(self, tree: Tree, files: Sequence[Path], request: Request) -> None:
        self._root, self._files, self._request = tree.root, files, request
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for image in tree.images:
            if not any(map(MASK_FOLDERS.fullmatch, image.parent.parts[len(tree.root.parts) :])):
                self._by_name[folded(image.stem)].append(image)
                self._by_name[folded(image.name)].append(image)
        self._place_of = cache(_place_of)

    def has(self, file: Path) -> bool:
        """Whether it is about one image, as a.txt or a.jpg.metadata.json is."""
        stems = (file.stem, Path(file.stem).stem if Path(file.stem).stem.count(".") else "")
        return file.suffix.lower() in SUFFIXES and any(folded(s) in self._by_name for s in stems)

    def read(self, suffix: str, names: ClassNames | None = None) -> Labels | None:
        """Return None unless a file of this suffix gives an image of the tree a label."""
        pairs = self._paired([file for file in self._files if file.suffix.lower() == suffix])
        if not pairs:
            return None
        if suffix != ".txt":
            reader = partial(voc.read if suffix == ".xml" else labelme.read, label_column=None)
            found = self._joined(pairs, reader, {})
        elif found := self._joined(dict(list(pairs.items())[:1000]), yolo.read, {}):
            found = self._as_yolo(pairs, names)
        if not found:
            return None
        place = min(pairs).parent / f"*{suffix}"
        labels = matched(self._root / place.name, found, Finder(place), self._request)
        labels.path = place
        return labels

    def why_unread(self, file: Path) -> str:
        try:
            with explaining(file):
                source = Source(file)
                _ = source.xml, source.document
        except LabelFileError as error:
            return str(error)
        return (
            f"{file} and others are named after the images, but hold no labels of YOLO, Pascal VOC "
            "or LabelMe. If they hold labels, export those as COCO or CSV."
        )

    def _as_yolo(self, pairs: dict[Path, list[Path]], names: ClassNames | None) -> Listing | None:
        """Each folder of labels has the names that are nearest to it."""
        fence, by_folder = self._request.fence, defaultdict[Path, dict[Path, list[Path]]](dict)
        for file, images in pairs.items():
            by_folder[file.parent][file] = images
        whole, splits_by = Listing("YOLO", []), cache(self._declared_splits)
        for folder, own_pairs in by_folder.items():
            own = names or class_names.find(self._upwards(folder, fence))
            config = own.source if own and own.source.suffix in YAML_SUFFIXES else None
            read = partial(yolo.read, has_keypoints=bool(config and "kpt_shape" in config.yaml))
            splits = splits_by(config.path) if config else {}
            if part := self._joined(own_pairs, read, splits, needs_proof=False):
                whole.rows += own.given_to(part.rows) if own else part.rows
                whole.problems += part.problems + [Problem(NO_NAMES, str(folder))] * (not own)
        return whole

    def _declared_splits(self, config: Path) -> dict[Path, Split]:
        with explaining(config):
            source = Source(config)
            return yolo.declared_splits(source, yolo.root_of(source), self._request.fence)

    def _upwards(self, folder: Path, fence: Path | None) -> Iterator[Path]:
        """Go to the tree's root, and on past such names as train and labels."""
        root = absolute(self._root)
        while is_within(folder, fence):
            yield folder
            place = absolute(folder)
            is_part = _is_storage(place.name) or place.parent.name.lower() in LABEL_FOLDERS
            if root not in place.parents and not is_part:
                return
            folder = parent_of(folder)

    def _paired(self, files: list[Path]) -> dict[Path, list[Path]]:
        """Give each file of a folder of labels the images that it could mean.

        Those lie beside it or at the same place under images/. Or else they are anywhere in its
        split, if that holds for no file of its folder.
        """
        pairs = {file: self._images_for(file, nearby=True) for file in files}
        mirrored = {file.parent for file, images in pairs.items() if images}
        root = absolute(self._root)
        for file in files:
            if file.parent not in mirrored and absolute(file).is_relative_to(root):
                pairs[file] = self._images_for(file, nearby=False)
        folders = {file.parent for file, images in pairs.items() if images}
        return {file: images for file, images in pairs.items() if file.parent in folders}

    def _images_for(self, file: Path, nearby: bool) -> list[Path]:
        images, place = self._by_name.get(folded(file.stem), []), self._place_of(file.parent)
        if nearby:
            beside = [image for image in images if image.parent == file.parent]
            return beside or [each for each in images if self._place_of(each.parent) == place]
        split = self._split_of(file)
        return [image for image in images if not split or self._split_of(image) in (split, None)]

    def _split_of(self, file: Path) -> Split | None:
        return split_of_folders(file.parent.parts[len(self._root.parts) :])

    def _joined(
        self,
        pairs: dict[Path, list[Path]],
        read: Read,
        splits: dict[Path, Split],
        needs_proof: bool = True,
    ) -> Listing | None:
        """With `needs_proof`, return None unless one of the files has a label in this format."""
        whole, is_proven = Listing("", []), not needs_proof
        for file, images in counted("Reading labels", list(pairs.items())):
            try:
                with explaining(file):
                    found = read(Source(file))
            except LabelFileError as error:
                cause = str(error).partition(f"{file}: ")[2]
                whole.problems += [Problem(BAD_FILE, str(file), cause, image) for image in images]
                continue
            if found and (images or not class_names.FILE_NAME.fullmatch(file.name)):
                whole.layout = found.layout
                is_proven |= bool(images) and any(row.label is not None for row in found.rows)
                self._add(whole, file, found.rows, images, splits)
            elif images:
                detail = "it is not in the format of the others"
                whole.problems.append(Problem(BAD_FILE, str(file), detail, images[0]))
        whole.rows = without_tags(whole.rows)
        return whole if is_proven else None

    def _add(
        self,
        whole: Listing,
        file: Path,
        rows: list[Row],
        images: list[Path],
        splits: dict[Path, Split],
    ) -> None:
        """The file's own name counts for more than the one in it, which a renaming leaves stale."""
        named = folded(PureWindowsPath(rows[0].file).name)
        images = [image for image in images if folded(image.name) == named] or images
        if len(images) > 1:
            detail = f"it could be for {listing(images, 3, ' or ')}"
            whole.problems.append(Problem(AMBIGUOUS, str(file), detail))
        elif images:
            image = absolute(images[0])
            declared = (splits[each] for each in (image, *image.parents) if each in splits)
            split = next(declared if splits else iter(()), self._split_of(images[0]))
            whole.rows += [
                row._replace(where=f"{file}, {row.where}", file=images[0], split=split)
                for row in rows
            ]
        elif self._split_of(file) in (None, *self._request.splits):
            whole.problems.append(Problem(MISSING, str(rows[0].file), f"missing, but has {file}"))


def _place_of(folder: Path) -> tuple[str, ...]:
    """images/train, labels/train and train/labels are one place."""
    names = map(folded, absolute(folder).parts)
    return tuple(name for name in names if split_of(name) or not _is_storage(name))


def _is_storage(name: str) -> bool:
    return is_container(name) or name.lower() in LABEL_FOLDERS
