"""The names that only say how data is stored or split, and so name no class."""

import re
from functools import lru_cache
from typing import Literal

Split = Literal["train", "val", "test"]

SPLITS: dict[str, Split] = {"train": "train", "training": "train", "trainval": "train"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")
SPLITS |= dict.fromkeys(("test", "testing"), "test")
IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages", "pngimages"}
CONTAINERS = IMAGE_FOLDERS | {"photos", "pictures", "pics", "jpg", "png", "data", "dataset", "obj"}
CONTAINERS |= {"set", "files", "media", "upload", "export"}
LABEL_FOLDERS = {"annotations", "annotation", "ann", "labels", "label", "meta", "metadata"}
MASK_FOLDERS = re.compile(r"(?i)Segmentation(Class|Object).*|AnnotationsVisualization")


@lru_cache(4096)
def words_of(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def split_of(name: str) -> Split | None:
    """Return "train" for train.csv, train_images or instances_train2017.json."""
    return next((SPLITS[word] for word in words_of(name) if word in SPLITS), None)


def split_of_folders(names: tuple[str, ...]) -> Split | None:
    return next(filter(None, map(split_of, filter(is_container, names))), None)


def is_container(name: str) -> bool:
    """Whether a folder is named like images, train2017 or test_data."""
    words = words_of(name)
    return bool(words) and all(word in CONTAINERS or word in SPLITS for word in words)


def is_storage(name: str) -> bool:
    return is_container(name) or name.lower() in LABEL_FOLDERS


def is_of_a_format(name: str) -> bool:
    """Whether a format keeps its images, masks or splits in a folder of this name."""
    return is_container(name) or bool(MASK_FOLDERS.fullmatch(name))
