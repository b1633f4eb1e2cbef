"""How a label file's labels compare with the folders that its images lie in."""

from pathlib import Path

from fewvit.data.example import Dataset, box_of, path_of
from fewvit.data.folders import names_classes
from fewvit.data.layouts.columns import is_image_name, key_of
from fewvit.data.layouts.finder import absolute
from fewvit.data.layouts.reading import Labels
from fewvit.data.splits import SPLITS


class Filing:
    """The class that each image would have by its folder."""

    def __init__(self, folders: Dataset) -> None:
        self.has_classes = names_classes(folders)
        self._classes = {absolute(example.image): example.label for example in folders.examples}

    def coverage(self, labels: Labels) -> float:
        """Return the share of the folders' images that the file labels."""
        return len(self._shared(labels)) / max(1, len(self._classes))

    def is_named_by(self, labels: Labels, wholly: bool) -> bool:
        """Unless `wholly`, the label apple names the folder fruit/apple too."""
        pairs = self._pairs(labels)
        names = (
            (label, [folder] if wholly else [folder, folder.rpartition("/")[2]])
            for label, folder in pairs
        )
        return bool(pairs) and all(key_of(label) in map(key_of, own) for label, own in names)

    def is_numbered_by(self, labels: Labels) -> bool:
        pairs = self._pairs(labels)
        numbers, folders = {label for label, _ in pairs}, {folder for _, folder in pairs}
        is_one_to_one = len(numbers) == len(folders) == len(pairs) > 0
        return self.has_classes and is_one_to_one and all(map(str.isdigit, numbers))

    def is_other_table(self, labels: Labels, is_named: bool) -> bool:
        """Whether it lists splits, checksums, ids, or the names of numbered classes.

        `is_named` says that its name is that of a label file.
        """
        rows, has_no_header = labels.listing.rows, (labels.listing.column or "").isdigit()
        if all(row.label.strip().lower() in SPLITS for row in rows):
            return True
        are_unique = len({row.label for row in rows}) == len(rows)
        if any(is_image_name(row.file) for row in rows):
            return are_unique and has_no_header and not is_named
        return not labels.examples or (are_unique and len(rows) < len(self._classes))

    def _shared(self, labels: Labels) -> dict[Path, tuple[str, str]]:
        """Return the label and the folder's class of each image that both have."""
        given = {absolute(Path(path_of(e.image) or "")): e.label for e in labels.examples}
        shared = [image for image in given if image in self._classes]
        return {image: (given[image], self._classes[image]) for image in shared}

    def _pairs(self, labels: Labels) -> set[tuple[str, str]]:
        """Boxes are other photos than the folders hold, so they pair with none."""
        has_boxes = any(box_of(example.image) for example in labels.examples)
        return set() if has_boxes else set(self._shared(labels).values())
