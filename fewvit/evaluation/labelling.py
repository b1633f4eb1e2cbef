"""What `detect` writes for each image: its picture with boxes, or labels for a labelling tool."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from fewvit.datasets.filing import safe_name
from fewvit.errors import FewvitError
from fewvit.evaluation.pictures import LARGEST, drawn
from fewvit.files import PathLike, write_whole
from fewvit.images.copying import FULL_QUALITY, full_size_copy_of
from fewvit.images.decoding import SUFFIXES, content_hash, encoded, open_image, suffix_of
from fewvit.images.levels import Scale
from fewvit.images.sources import ImageLike
from fewvit.outputs import begins_with, claim_folder, is_empty_folder, locked
from fewvit.results import Detection

MARK, MARK_OFFSET = b"Drawn by fewvit", 24  # A JPEG's comment follows its header.
CLASS_LIST = "classes"  # The stem of the file in which LabelImg looks for YOLO's names.

Put = Callable[[Detection, ImageLike], None]


class Stems:
    """It names the file for each image or frame, and no two alike."""

    def __init__(self, *reserved: str) -> None:
        self._taken = set(reserved)

    def of(self, found: Detection) -> str:
        stem = safe_name(Path(found.path or "photo").stem)
        stem += "" if found.frame is None else f"-{found.frame:06}"
        tries = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        free = next(each for each in tries if each.casefold() not in self._taken)
        self._taken.add(free.casefold())
        return free


@contextmanager
def drawing_into(out: PathLike, force: bool, levels: Scale) -> Iterator[Put]:
    with claim_folder(out, force, _holds_only_drawings) as output:
        stems = Stems()

        def put(found: Detection, image: ImageLike) -> None:
            picture = drawn(open_image(image, LARGEST, levels), found)
            content = encoded(picture, "JPEG", quality=90, subsampling=0, comment=MARK)
            write_whole(output.path / f"{stems.of(found)}.jpg", content)

        yield put


def _holds_only_drawings(folder: Path) -> bool:
    images = [file for file in folder.glob("*") if file.suffix.lower() in SUFFIXES]
    return bool(images) and all(begins_with(file, MARK, MARK_OFFSET) for file in images)


@contextmanager
def labelling_into(out: PathLike, format: str, labels: Sequence[str]) -> Iterator[Put]:
    """The folder gets upright copies of the images too. `labels` are listed even if unused."""
    with locked(folder := Path(out)):
        if folder.exists() and not is_empty_folder(folder):
            raise FewvitError(
                f"{folder} exists, and may hold corrected labels, so even --force leaves it alone. "
                "Give --labels a new folder."
            )
        writer, stems = FORMATS[format](folder), Stems(CLASS_LIST)
        numbers = {label: number for number, label in enumerate(labels)}

        def put(found: Detection, image: ImageLike) -> None:
            if found.frame is None:
                copy = full_size_copy_of(image, content_hash(image))
            else:
                copy = encoded(image, "JPEG", quality=FULL_QUALITY)
            write_whole(file := folder / "images" / (stems.of(found) + suffix_of(copy)), copy)
            writer.add(
                file, found, [numbers.setdefault(o.label, len(numbers)) for o in found.objects]
            )

        yield put
        writer.finish(list(numbers))


class Coco:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []

    def add(self, file: Path, found: Detection, classes: Sequence[int]) -> None:
        assert found.size
        (width, height), image = found.size, len(self._images) + 1
        self._images.append({"id": image, "file_name": file.name, "width": width, "height": height})
        for each, number in zip(found.objects, classes, strict=True):
            assert each.box
            across, down = each.box.right - each.box.left, each.box.bottom - each.box.top
            self._annotations.append(
                {"id": len(self._annotations) + 1, "image_id": image, "category_id": number + 1}
                | {"bbox": [*each.box[:2], across, down], "area": across * down}
                | {"segmentation": [], "iscrowd": 0, "score": each.score}
            )

    def finish(self, labels: Sequence[str]) -> None:
        categories = [{"id": number, "name": label} for number, label in enumerate(labels, 1)]
        parts = {"images": self._images, "annotations": self._annotations, "categories": categories}
        text = json.dumps({"info": {}, "licenses": [], **parts})
        write_whole(self._folder / "annotations.json", text.encode())


class Yolo:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, file: Path, found: Detection, classes: Sequence[int]) -> None:
        assert found.size
        (width, height), lines = found.size, []
        for each, number in zip(found.objects, classes, strict=True):
            assert each.box
            left, top, right, bottom = each.box
            middle = (left + right) / 2 / width, (top + bottom) / 2 / height
            size = (right - left) / width, (bottom - top) / height
            lines.append("{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(number, *middle, *size))
        write_whole(self._folder / "labels" / f"{file.stem}.txt", "".join(lines).encode())

    def finish(self, labels: Sequence[str]) -> None:
        import yaml

        config = {"train": "images", "val": "images", "nc": len(labels), "names": list(labels)}
        text = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
        write_whole(self._folder / "data.yaml", text.encode())
        lines = "".join(f"{' '.join(label.splitlines())}\n" for label in labels)
        write_whole(self._folder / "labels" / f"{CLASS_LIST}.txt", lines.encode())


FORMATS: dict[str, Callable[[Path], Coco | Yolo]] = {"coco": Coco, "yolo": Yolo}
