"""COCO's JSON. Each annotation is a photo: its box, or else its whole image."""

from typing import Any

from fewvit.datasets.formats.boxes import Style, frame_of, numbers_of, region_of
from fewvit.datasets.formats.columns import named_column
from fewvit.datasets.formats.source import Listing, Row, Source, left_out, text_of

PARTS = ("images", "annotations", "categories")


def read(source: Source, label_column: str | None) -> Listing | None:
    document = source.document
    if not (isinstance(document, dict) and all(isinstance(document.get(p), list) for p in PARTS)):
        return None
    images, categories = _by_id(document, "images"), _by_id(document, "categories")
    keys = list(dict.fromkeys(key for category in categories.values() for key in category))
    column = named_column(keys, label_column) if label_column else "name"
    rows, crowds = [], []
    for number, annotation in enumerate(document["annotations"], 1):
        where = f"annotation {number}"
        image = images.get(annotation["image_id"])
        category = categories.get(annotation["category_id"])
        if image is None or category is None:
            key = "image_id" if image is None else "category_id"
            rows.append(Row(where, "", "", problem=f"its {key} {annotation[key]} is not listed."))
        elif annotation.get("iscrowd") in ("1", True):
            crowds.append(where)
        else:
            rows.append(_row(where, image, text_of(category.get(column), where), annotation))
    annotated = {annotation["image_id"] for annotation in document["annotations"]}
    bare = [image["file_name"] for key, image in images.items() if key not in annotated]
    remarks = left_out(bare, "image", "with no annotation")
    remarks += left_out(crowds, "annotation", "marked as a crowd")
    cut = ", cut to its boxes" if any(row.region for row in rows) else ""
    layout = f"COCO, labelled by category {column!r}{cut}"
    return Listing(layout, rows, label_column, remarks=remarks)


def _by_id(document: dict[str, Any], part: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for record in document[part]:
        if found.setdefault(record["id"], record) != record:
            raise ValueError(f"two of its {part} have the id {record['id']}.")
    return found


def _row(where: str, image: dict[str, Any], label: str, annotation: dict[str, Any]) -> Row:
    region = None
    if box := annotation.get("bbox"):
        frame = frame_of(image.get("width"), image.get("height"))
        region = region_of(numbers_of(box, where), Style.CORNER_AND_SIZE, frame)
    return Row(where, text_of(image["file_name"], where), label, region=region)
