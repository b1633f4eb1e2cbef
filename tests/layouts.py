"""Write one data set in every layout that fewvit reads.

A writer takes a folder and (label, picture) pairs, and returns the ways to name it as DATA.
"""

import csv
import json
from urllib.parse import quote

from PIL import Image

WRITERS = []
MARGIN = 7  # Around each picture in a scene.


def layout(writer):
    WRITERS.append(writer)
    return writer


def saved(photos, folder, prefix=""):
    """Return (name, label) pairs, with names that say nothing of the labels."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, (_, picture) in enumerate(photos):
        picture.save(folder / f"photo {number}.png")
    return [(f"{prefix}photo {number}.png", label) for number, (label, _) in enumerate(photos)]


def in_scenes(photos, folder):
    """Paste two pictures into each scene. Return (name, label, (x, y, w, h), scene's size)."""
    folder.mkdir(parents=True, exist_ok=True)
    marks = []
    for number in range(0, len(photos), 2):
        scene, name = Image.new("RGB", (100, 50), "grey"), f"scene{number}.png"
        for place, (label, picture) in enumerate(photos[number : number + 2]):
            scene.paste(picture, corner := (MARGIN + 50 * place, MARGIN))
            marks.append((name, label, (*corner, *picture.size), scene.size))
        scene.save(folder / name)
    return marks


def table(path, rows, **how):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **how).writerows(rows)
    return [path.parent, path]


def document(path, value, lines=False):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(map(json.dumps, value)) if lines else json.dumps(value))
    return [path.parent, path]


def classes_of(photos):
    return sorted({label for label, _ in photos})


@layout
def class_folders(root, photos):
    for label in classes_of(photos):
        saved([photo for photo in photos if photo[0] == label], root / label)
    return [root]


@layout
def table_beside_images(root, photos):
    return table(root / "labels.csv", [("filename", "label"), *saved(photos, root / "images")])


@layout
def unknown_header(root, photos):
    rows = [(label, name) for name, label in saved(photos, root / "crops", "crops/")]
    return table(root / "sheet 1.csv", [("what", "shot"), *rows], delimiter=";")


@layout
def paths_of_another_machine(root, photos):
    rows = saved(photos, root / "may", "C:\\Users\\ann\\may\\")
    return table(root / "export.csv", [("path", "class"), *rows])


@layout
def hugging_face(root, photos):
    rows = saved(photos[::2], root / "day0", "day0/") + saved(photos[1::2], root / "day1", "day1/")
    records = [{"file_name": name, "label": label} for name, label in rows]
    return document(root / "metadata.jsonl", records, lines=True)


@layout
def one_metadata_file_in_each_folder(root, photos):
    for day in range(2):
        rows = saved(photos[day::2], root / f"day{day}")
        table(root / f"day{day}/metadata.csv", [("file_name", "label"), *rows])
    return [root]


@layout
def competition(root, photos):
    rows = [
        (name.removesuffix(".png"), label) for name, label in saved(photos, root / "train_images")
    ]
    tests = [name for name, _ in saved(photos[::-1], root / "test_images")]
    table(root / "test.csv", [["id"], *([name] for name in tests)])
    table(root / "sample_submission.csv", [("id", "target"), *((name, 0) for name in tests)])
    return table(root / "train.csv", [("id", "target"), *rows])


@layout
def one_hot(root, photos):
    classes = classes_of(photos)
    rows = [(name, *(int(c == label) for c in classes)) for name, label in saved(photos, root)]
    return table(root / "_classes.csv", [("filename", *classes), *rows])


@layout
def tabs_with_no_header(root, photos):
    return table(root / "gallery.txt", saved(photos, root), delimiter="\t")


@layout
def spaces_with_no_header(root, photos):
    lines = [f"{name} {label}\n" for name, label in saved(photos, root)]
    (root / "train.txt").write_text("".join(lines), encoding="utf-8")
    return [root, root / "train.txt"]


@layout
def mapping_of_files(root, photos):
    return document(root / "annotations.json", dict(saved(photos, root / "images")))


@layout
def mapping_of_labels(root, photos):
    rows = saved(photos, root)
    files = {each: [name for name, label in rows if label == each] for each in classes_of(photos)}
    return document(root / "mine.json", files)


@layout
def fiftyone(root, photos):
    classes, rows = classes_of(photos), saved(photos, root / "data")
    labels = {name.removesuffix(".png"): classes.index(label) for name, label in rows}
    return document(root / "labels.json", {"classes": classes, "labels": labels})


def task(name, results):
    image = f"/data/upload/3/0a1b2c3d-{quote(name)}"
    marks = [{"from_name": "kind", "value": value} for value in results]
    return {"id": 1, "data": {"image": image}, "annotations": [{"result": marks}]}


@layout
def label_studio(root, photos):
    tasks = [task(name, [{"choices": [label]}]) for name, label in saved(photos, root / "images")]
    return document(root / "project-3.json", tasks)


@layout
def label_studio_in_short(root, photos):
    extras = {"id": 1, "annotator": 2, "created_at": "2026-01-01", "lead_time": 1.5}
    rows = saved(photos, root / "shots", "/data/local-files/?d=shots/")
    return document(root / "min.json", [{"image": n, "kind": label} | extras for n, label in rows])


def fractions(box, size, whole=1):
    return [whole * value / side for value, side in zip(box, size * 2, strict=True)]


@layout
def coco(root, photos):
    marks, classes = in_scenes(photos, root / "train2017"), classes_of(photos)
    sizes = {name: size for name, _, _, size in marks}
    # Its coordinates are for scenes twice as large, which were shrunk afterwards.
    images = [
        {"id": name, "file_name": name, "width": 2 * width, "height": 2 * height}
        for name, (width, height) in sizes.items()
    ]
    annotations = [
        {"image_id": name, "category_id": classes.index(label), "bbox": [2 * n for n in box]}
        for name, label, box, _ in marks
    ]
    categories = [{"id": number, "name": name} for number, name in enumerate(classes)]
    whole = {"images": images, "annotations": annotations, "categories": categories}
    return [root, document(root / "annotations/instances_train2017.json", whole)[1]]


@layout
def box_corners(root, photos):
    rows = [
        (name, *size, label, x, y, x + w, y + h)
        for name, label, (x, y, w, h), size in in_scenes(photos, root)
    ]
    header = ["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]
    return table(root / "_annotations.csv", [header, *rows])


@layout
def box_centres_as_fractions(root, photos):
    rows = [
        (name, label, *fractions((x + w / 2, y + h / 2, w, h), size))
        for name, label, (x, y, w, h), size in in_scenes(photos, root)
    ]
    return table(root / "boxes.csv", [("image", "label", "cx", "cy", "w", "h"), *rows])


@layout
def hugging_face_objects(root, photos):
    records = [
        {"file_name": name, "objects": {"bbox": [box], "categories": [label]}}
        for name, label, box, _ in in_scenes(photos, root)
    ]
    return document(root / "metadata.jsonl", records, lines=True)


@layout
def fiftyone_detections(root, photos):
    labels = {}
    for name, label, box, size in in_scenes(photos, root / "data"):
        mark = {"label": label, "bounding_box": fractions(box, size)}
        labels.setdefault(name.removesuffix(".png"), []).append(mark)
    return document(root / "labels.json", {"classes": None, "labels": labels})


@layout
def label_studio_rectangles(root, photos):
    tasks = []
    for name, label, box, size in in_scenes(photos, root):
        place = dict(zip(("x", "y", "width", "height"), fractions(box, size, 100), strict=True))
        tasks.append(task(name, [place | {"rotation": 0, "rectanglelabels": [label]}]))
    return document(root / "project-3.json", tasks)
