"""COCO's JSON. Each annotation is a photo: its box, or else its whole image."""

from typing import Any

from fewvit.datasets.formats.boxes import Style, frame_of, numbers_of, region_of, rotation_in
from fewvit.datasets.formats.columns import named_column
from fewvit.datasets.formats.source import NOT_ONE_OBJECT, Listing, Row, Source, attempt, text_of

PARTS = ("images", "annotations", "categories")

Record = dict[str, Any]


def read(source: Source, label_column: str | None) -> Listing | None:
    document = source.document
    if not (isinstance(document, dict) and all(isinstance(document.get(p), list) for p in PARTS)):
        return None
    images, categories = _by_id(document, "images"), _by_id(document, "categories")
    keys = list(dict.fromkeys(key for category in categories.values() for key in category))
    column = named_column(keys, label_column) if label_column else "name"
    labels = {key: text_of(each.get(column), f"category {key}") for key, each in categories.items()}
    files = {key: text_of(image["file_name"], f"image {key}") for key, image in images.items()}
    rows = [
        attempt(f"annotation {number}", files.get(each["image_id"], ""), _row, each, images, labels)
        for number, each in enumerate(document["annotations"], 1)
    ]
    annotated = {annotation["image_id"] for annotation in document["annotations"]}
    rows += [Row(f"image {key}", file) for key, file in files.items() if key not in annotated]
    return Listing(f"COCO, labelled by category {column!r}", rows, label_column)


def _by_id(document: Record, part: str) -> dict[str, Record]:
    found: dict[str, Record] = {}
    for record in document[part]:
        if found.setdefault(record["id"], record) != record:
            raise ValueError(f"two of its {part} have the id {record['id']}.")
    return found


def _row(
    where: str, file: str, annotation: Record, images: dict[str, Record], labels: dict[str, str]
) -> Row:
    for key, listed in (("image_id", images), ("category_id", labels)):
        if annotation[key] not in listed:
            raise ValueError(f"its {key} {annotation[key]} is not listed.")
    remark = NOT_ONE_OBJECT if annotation.get("iscrowd") in ("1", True) else None
    image, region = images[annotation["image_id"]], None
    frame = frame_of(image.get("width"), image.get("height"))
    if box := annotation.get("bbox"):
        region = region_of(numbers_of(box), Style.CORNER_AND_SIZE, frame, rotation_in(annotation))
    elif not remark and (outlines := annotation.get("segmentation")):
        if not isinstance(outlines, list):
            raise ValueError("it has a mask and no bbox. Export it with boxes.")
        points = [number for outline in outlines for number in numbers_of(outline, None)]
        region = region_of(points, Style.CORNERS, frame)
    return Row(where, file, labels[annotation["category_id"]], region=region, remark=remark)
