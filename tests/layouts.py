"""Write one data set in every layout that fewvit reads.

A writer takes a folder and (label, picture) pairs, and returns the ways to name it as DATA.
"""

import csv
import json
import shutil
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

import openpyxl
import yaml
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


def by_scene(marks):
    """Return {(name, size): [(label, box), ...]}."""
    scenes = {}
    for name, label, box, size in marks:
        scenes.setdefault((name, size), []).append((label, box))
    return scenes


def corners(box):
    x, y, w, h = box
    return [(x, y), (x + w, y), (x + w, y + h), (x, y + h)]


def text(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def as_yolo(photos, images, labels, classes, polygons=False):
    for (name, size), objects in by_scene(in_scenes(photos, images)).items():
        lines = []
        for label, (x, y, w, h) in objects:
            numbers = fractions((x + w / 2, y + h / 2, w, h), size)
            if polygons:
                numbers = [p[axis] / size[axis] for p in corners((x, y, w, h)) for axis in (0, 1)]
            lines.append(" ".join(map(str, [classes.index(label), *numbers])))
        text((labels / name).with_suffix(".txt"), lines)


@layout
def yolo_of_roboflow(root, photos):
    classes = classes_of(photos)
    for split, part in (("train", photos), ("valid", photos[:1]), ("test", photos[-1:])):
        as_yolo(part, root / split / "images", root / split / "labels", classes)
    config = {"train": "../train/images", "val": "../valid/images", "names": classes}
    text(root / "data.yaml", [yaml.safe_dump(config | {"nc": len(classes)})])
    text(root / "README.roboflow.txt", ["This dataset was exported."])
    return [root, root / "data.yaml", root / "train", root / "train/images"]


@layout
def yolo_polygons_in_folders_that_the_yaml_names(root, photos):
    classes = classes_of(photos)
    for split, part in (("may", photos), ("june", photos[:1])):
        as_yolo(part, root / "images" / split, root / "labels" / split, classes, polygons=True)
    config = {"path": "/gone", "train": "images/may", "val": ["C:\\work\\images\\june"]}
    names = [f"  {number}: {json.dumps(name)}" for number, name in enumerate(classes)]
    text(root / "shop.yml", [yaml.safe_dump(config), "names:", *names])
    apart = {"train": "../shop/images/may", "val": f"{root}/images/june", "names": classes}
    elsewhere = text(root.parent / "configs/shop.yaml", [yaml.safe_dump(apart)])
    return [root, root / "shop.yml", root / "images/may", elsewhere]


@layout
def yolo_beside_its_images(root, photos):
    as_yolo(photos, root, root, classes_of(photos))
    text(root / "classes.txt", classes_of(photos))
    return [root]


@layout
def darknet(root, photos):
    as_yolo(photos, folder := root / "obj_train_data", folder, classes_of(photos))
    text(root / "obj.names", classes_of(photos))
    text(root / "train.txt", [f"data/obj_train_data/{each.name}" for each in folder.glob("*.png")])
    return [root, folder]


def as_voc(photos, images, labels):
    for (name, (width, height)), objects in by_scene(in_scenes(photos, images)).items():
        lines = ["<annotation><filename>before renaming.jpg</filename>"]
        lines.append(f"<size><width>{width}</width><height>{height}</height></size>")
        for label, (x, y, w, h) in objects:
            box = (
                f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
            )
            lines.append(f"<object><name>{escape(label)}</name><bndbox>{box}</bndbox></object>")
        text((labels / name).with_suffix(".xml"), [*lines, "</annotation>"])


@layout
def voc_root(root, photos):
    as_voc(photos, root / "JPEGImages", root / "Annotations")
    shutil.copytree(root / "JPEGImages", root / "SegmentationClass")
    text(root / "ImageSets/Main/trainval.txt", [p.stem for p in root.glob("JPEGImages/*")])
    text(root / "ImageSets/Main/x_train.txt", [f"{p.stem} -1" for p in root.glob("JPEGImages/*")])
    return [root, root / "JPEGImages"]


@layout
def voc_beside_its_images(root, photos):
    for day in range(2):
        as_voc(photos[day::2], root / f"day{day}", root / f"day{day}")
    return [root]


@layout
def voc_in_a_folder_of_any_name(root, photos):
    as_voc(photos, root / "shots", root / "marks")
    return [root]


@layout
def labelme_shapes(root, photos):
    for (name, (width, height)), objects in by_scene(in_scenes(photos, root)).items():
        shapes = [
            {"label": label, "points": corners(box)[::-2] if place else corners(box)}
            | {"shape_type": "rectangle" if place else "polygon", "group_id": None}
            for place, (label, box) in enumerate(objects)
        ]
        whole = {"shapes": shapes, "imagePath": name, "imageWidth": width, "imageHeight": height}
        document((root / name).with_suffix(".json"), whole)
    return [root]


@layout
def labelme_flags(root, photos):
    for name, label in saved(photos, root / "img"):
        flags = {each: each == label for each in ["__ignore__", *classes_of(photos)]}
        whole = {"flags": flags, "shapes": [], "imagePath": f"..\\img\\{name}"}
        document((root / "ann" / name).with_suffix(".json"), whole)
    return [root]


@layout
def cvat_project(root, photos):
    lines = []
    for subset, part in (("Train", photos), ("Test", photos[:1])):
        for (name, size), objects in by_scene(in_scenes(part, root / "images" / subset)).items():
            lines.append(
                f'<image name="{name}" subset="{subset}" width="{size[0]}" height="{size[1]}">'
            )
            for label, (x, y, w, h) in objects:
                box = f'xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"'
                lines.append(f"<box label={quoteattr(label)} {box}/>")
            lines.append("</image>")
    return [root, text(root / "annotations.xml", ["<annotations>", *lines, "</annotations>"])]


@layout
def cvat_tags(root, photos):
    lines = [
        f'<image name="{name}" subset="default"><tag label={quoteattr(label)}/></image>'
        for name, label in saved(photos, root / "images")
    ]
    return [root, text(root / "annotations.xml", ["<annotations>", *lines, "</annotations>"])]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.active.append(["Made by Ann"])
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return [path.parent, path]


@layout
def excel(root, photos):
    rows = [["Stock, March"], [], ["Photo", "Product"], *saved(photos, root / "images")]
    return workbook(root / "Book1.xlsx", stock=rows)


@layout
def numbers_with_their_names(root, photos):
    classes = classes_of(photos)
    lines = [f"{name} {classes.index(label)}" for name, label in saved(photos, root)]
    text(root / "classes.txt", classes)
    return [root, text(root / "train.txt", lines)]


@layout
def numbers_from_one_with_their_names(root, photos):
    classes = classes_of(photos)
    table_rows = [(name, classes.index(label) + 1) for name, label in saved(photos, root)]
    table(root / "classes.csv", [("id", "name"), *enumerate(classes, 1)])
    return table(root / "train.csv", [("file", "label"), *table_rows])


@layout
def folder_and_file_in_two_columns(root, photos):
    rows = [
        (name, folder, label)
        for day, folder in enumerate(["site/day0/", "site\\day1"])
        for name, label in saved(photos[day::2], root / f"site/day{day}")
    ]
    return table(root / "survey.csv", [("File", "Where", "Species"), *rows])


@layout
def zipped(root, photos):
    voc_root(root, photos)
    flat = shutil.make_archive(root.parent / "flat", "zip", root)
    return [flat, shutil.make_archive(root.parent / "wrapped", "zip", root.parent, root.name)]
