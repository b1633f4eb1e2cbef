"""Folder and file names that say how data is stored or split, and so name no class."""

import re

SPLITS = {"train": "train", "training": "train", "trainval": "train"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")
SPLITS |= dict.fromkeys(("test", "testing"), "test")
CONTAINERS = {"images", "image", "imgs", "img", "jpegimages", "photos", "pictures", "pics", "jpg"}
CONTAINERS |= {"png", "data", "dataset", "set", "files", "media", "upload", "export"}
LABEL_FOLDERS = {"annotations", "labels", "meta", "metadata"}


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_of(name: str) -> str | None:
    """Return "train" for train.csv, train_images or instances_train2017.json."""
    return next((SPLITS[word] for word in words_of(name) if word in SPLITS), None)


def is_container(name: str) -> bool:
    """Whether a folder is named like images, train2017 or test_data."""
    words = words_of(name)
    return bool(words) and all(word in CONTAINERS or word in SPLITS for word in words)
