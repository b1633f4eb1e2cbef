"""The labelling tools' files, against other readers and against shapes that Pillow draws."""

import json
import math
import random
import shutil
import zipfile

import numpy as np
import openpyxl
import pytest
import supervision
import yaml
from PIL import Image, ImageDraw
from pycocotools.coco import COCO

import fewvit
import layouts
from fewvit import FewvitError
from fewvit.datasets.reading import TESTING, read
from helpers import TINY, load_examples, picture
from layouts import document, table, text

WIDTH, HEIGHT = 200, 120


def boxes(data, **how):
    found = load_examples(data, **how)
    return sorted((e.image.file.name, e.label, *e.image.box) for e in found)


def of_supervision(dataset):
    return sorted(
        (path.rpartition("/")[2], dataset.classes[number], *box)
        for path, found in dataset.annotations.items()
        for box, number in zip(found.xyxy.tolist(), found.class_id, strict=True)
    )


def require_alike(ours, theirs, within):
    assert len(ours) == len(theirs) > 0
    for name, label, *box in theirs:
        own = np.array([each[2:] for each in ours if each[:2] == (name, label)])
        assert np.abs(own - np.maximum(box, 0)).max(1).min() <= within, (name, label, box)


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("name", ["cards", "cells", "chess", "aquarium"])
def test_real_exports_read_as_supervision_reads_them(name, split, real_data):
    part, load = real_data / "scenes" / name / split, supervision.DetectionDataset
    if name in ("chess", "aquarium"):
        theirs = load.from_yolo(f"{part}/images", f"{part}/labels", f"{part.parent}/data.yaml")
    else:
        images, labels = ("", "") if name == "cards" else ("JPEGImages", "Annotations")
        theirs = load.from_pascal_voc(f"{part / images}", f"{part / labels}")
    require_alike(boxes(part), of_supervision(theirs), within=0.51)
    from_root = read(part.parent, splits=(split,))
    assert from_root.examples == [
        type(e)(e.image, e.label, f"{split}/{e.group}") for e in load_examples(part)
    ]
    assert len(from_root.scenes) == len(theirs)


@pytest.mark.parametrize("seed", range(5))
def test_what_supervision_writes_is_read_back(seed, tmp_path):
    rng, classes, annotations = np.random.default_rng(seed), ["no", "007", "a b"], {}
    for number in range(4):
        picture(str(number)).resize((WIDTH, HEIGHT)).save(path := tmp_path / f"{number}.png")
        starts = rng.integers(0, 80, (count := rng.integers(1, 6), 2))
        xyxy = np.hstack([starts, starts + rng.integers(1, 40, (count, 2))]).astype(float)
        annotations[str(path)] = supervision.Detections(xyxy, class_id=rng.integers(0, 3, count))
    made = supervision.DetectionDataset(classes, list(annotations), annotations)
    made.as_yolo(*(str(tmp_path / "yolo" / each) for each in ("images", "labels", "data.yaml")))
    made.as_pascal_voc(str(tmp_path / "voc"), str(tmp_path / "voc"))
    made.as_coco(str(tmp_path / "coco"), str(tmp_path / "coco/all.json"))
    made.as_labelme(str(tmp_path / "labelme"), str(tmp_path / "labelme"))
    for folder in ("yolo", "voc", "coco", "labelme"):
        require_alike(boxes(tmp_path / folder), of_supervision(made), within=0)


@pytest.fixture
def scene(tmp_path):
    picture("a").resize((WIDTH, HEIGHT)).save(tmp_path / "a.png")
    return tmp_path


def coco(*annotations):
    return {
        "images": [{"id": 1, "file_name": "a.png", "width": WIDTH, "height": HEIGHT}],
        "categories": [{"id": 1, "name": "x"}],
        "annotations": [
            {"id": number, "image_id": 1, "category_id": 1, "iscrowd": 0} | each
            for number, each in enumerate(annotations)
        ],
    }


def test_coco_reads_as_pycocotools_draws_it(scene):
    polygon = {"segmentation": [[10, 20, 60, 20, 60, 50, 10, 50], [70, 5, 90, 5, 90, 30, 70, 30]]}
    crowd = {"bbox": [0, 0, 9, 9], "iscrowd": 1}
    theirs = COCO(document(scene / "l.json", coco(polygon | {"bbox": []}, crowd))[1])
    (annotation,) = theirs.loadAnns(theirs.getAnnIds(iscrowd=False))
    assert boxes(scene) == [
        ("a.png", "x", *Image.fromarray(theirs.annToMask(annotation)).getbbox())
    ]


def voc(*objects):
    return [
        "<annotation>",
        *(f"<object><name>x</name>{o}</object>" for o in objects),
        "</annotation>",
    ]


def tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def cvat(shape, **values):
    attributes = " ".join(f'{key}="{value}"' for key, value in values.items())
    return [
        f'<annotations><image name="a.png"><{shape} label="x" {attributes}/></image></annotations>'
    ]


def label_studio(**value):
    percent = {k: 100 / (WIDTH if k in ("x", "width", "radiusX") else HEIGHT) for k in value}
    mark = {k: v if k == "rotation" else v * percent[k] for k, v in value.items()}
    kind = "rectanglelabels" if "width" in value else "ellipselabels"
    return [layouts.task("a.png", [mark | {kind: ["x"]}])]


def turned(x, y, degrees):
    """Turn clockwise on a screen, whose y points down."""
    point = complex(x, y) * complex(
        math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    )
    return point.real, point.imag


def write_turned(form, folder, x, y, w, h, degrees):
    """Write a box, or an ellipse, with its centre at x and y."""
    left, top, right, bottom = x - w / 2, y - h / 2, x + w / 2, y + h / 2
    offsets = [
        turned(a * w / 2, b * h / 2, degrees) for a, b in ((-1, -1), (1, -1), (1, 1), (-1, 1))
    ]
    points = [(x + dx, y + dy) for dx, dy in offsets]
    flat = [value for point in points for value in point]
    rotation = (
        f"<attributes><attribute>{tags(name='rotation', value=degrees)}</attribute></attributes>"
    )
    upright = tags(xmin=left + 1, ymin=top + 1, xmax=right, ymax=bottom)
    in_radians = tags(cx=x, cy=y, w=w, h=h, angle=math.radians(degrees))
    fraction = layouts.fractions((left, top, w, h), (WIDTH, HEIGHT))
    shape = {"label": "x", "shape_type": "oriented_rectangle", "points": points}
    name, content = {
        "coco": ("l.json", coco({"bbox": [left, top, w, h], "attributes": {"rotation": degrees}})),
        "fiftyone": (
            "l.json",
            {"labels": {"a": [{"label": "x", "bounding_box": fraction, "rotation": degrees}]}},
        ),
        "label studio": (
            "l.json",
            label_studio(x=points[0][0], y=points[0][1], width=w, height=h, rotation=degrees),
        ),
        "label studio's ellipse": (
            "l.json",
            label_studio(x=x, y=y, radiusX=w / 2, radiusY=h / 2, rotation=degrees),
        ),
        "labelme": ("a.json", {"imagePath": "a.png", "shapes": [shape]}),
        "cvat": ("l.xml", cvat("box", xtl=left, ytl=top, xbr=right, ybr=bottom, rotation=degrees)),
        "cvat's ellipse": (
            "l.xml",
            cvat("ellipse", cx=x, cy=y, rx=w / 2, ry=h / 2, rotation=degrees),
        ),
        "cvat's voc": ("a.xml", voc(f"<bndbox>{upright}</bndbox>{rotation}")),
        "rolabelimg": ("a.xml", voc(f"<robndbox>{in_radians}</robndbox>")),
        "yolo": ("a.txt", ["0 " + " ".join(f"{a / WIDTH} {b / HEIGHT}" for a, b in points)]),
        "table": (
            "l.csv",
            ["file,label,cx,cy,w,h,angle_deg", f"a.png,x,{x},{y},{w},{h},{degrees}"],
        ),
        "corners": ("l.csv", ["file,label,x1,y1,x2,y2,x3,y3,x4,y4", "a.png,x," + str(flat)[1:-1]]),
    }[form]
    (document if name.endswith("json") else text)(folder / name, content)
    text(folder / "classes.txt", ["x"])


FORMS = ["coco", "fiftyone", "label studio", "label studio's ellipse", "labelme", "cvat"]
FORMS += ["cvat's ellipse", "cvat's voc", "rolabelimg", "yolo", "table", "corners"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("form", FORMS)
def test_a_turned_shape_is_cut_to_what_pillow_draws_of_it(form, seed, scene):
    rng, fine = random.Random(seed), 8
    x, y, w, h = (rng.randint(*ends) for ends in ((60, 140), (50, 70), (40, 80), (6, 30)))
    write_turned(form, scene, x, y, w, h, degrees := rng.randint(1, 359))
    mask = Image.new("L", (WIDTH * fine, HEIGHT * fine))
    draw = getattr(ImageDraw.Draw(mask), "ellipse" if "ellipse" in form else "rectangle")
    draw([fine * edge for edge in (x - w / 2, y - h / 2, x + w / 2, y + h / 2)], fill=255)
    drawn = np.divide(mask.rotate(-degrees, center=(fine * x, fine * y)).getbbox(), fine)
    require_alike(boxes(scene), [("a.png", "x", *drawn)], within=0.75)


def test_voc_counts_from_one_and_leaves_out_parts_and_difficult_objects(scene, caplog):
    box = f"<bndbox>{tags(xmax=10, xmin=1, ymax=5, ymin=5)}</bndbox>"
    hand = f"<part><name>hand</name><bndbox>{tags(xmin=3, ymin=3, xmax=4, ymax=4)}</bndbox></part>"
    text(scene / "a.xml", voc(hand + box, "<difficult>1</difficult>" + box.replace("10", "20")))
    assert boxes(scene) == boxes(scene / "a.xml") == [("a.png", "x", 0, 4, 10, 5)]
    assert "as difficult" in caplog.text


def test_labelme_joins_parts_and_passes_over_points_and_flags(scene):
    shapes = [
        {"label": "disc", "shape_type": "circle", "points": [[50, 50], [56, 58]]},
        {"label": "sofa", "group_id": 0, "points": [[1, 2], [9, 2], [9, 8]]},
        {"label": "sofa", "group_id": 0, "points": [[20, 2], [30, 2], [30, 9]]},
        {"label": "blob", "shape_type": "mask", "points": [[3, 3], [5, 5]]},
        {"label": "eye", "shape_type": "point", "points": [[4, 4]]},
        {"label": "__ignore__", "points": [[0, 0], [9, 9]]},
    ]
    document(scene / "a.json", {"imagePath": "a.png", "shapes": shapes, "flags": {"dark": True}})
    found = [box[1:] for box in boxes(scene)]
    assert found == [("blob", 3, 3, 6, 6), ("disc", 40, 40, 60, 60), ("sofa", 1, 2, 30, 9)]


def test_a_track_is_a_group_and_ends_where_it_is_outside(scene):
    shapes = []
    for number in range(3):
        picture("a", number).save(scene / f"frame_{number:06}.PNG")
        shapes.append(
            f'<box frame="{number}" outside="{number // 2}" xtl="1" ytl="2" xbr="9" ybr="9"/>'
        )
    path = text(
        scene / "l.xml",
        ['<annotations><track id="4" label="x">', *shapes, "</track></annotations>"],
    )
    assert [(e.label, e.group) for e in load_examples(path)] == [("x", "track 4")] * 2


@pytest.mark.parametrize(
    "writer", ["yolo_beside_its_images", "voc_root", "labelme_shapes", "cvat_project"]
)
def test_boxes_are_measured_on_the_upright_photo(writer, tmp_path):
    data = getattr(layouts, writer)(tmp_path / "shop", [(each, picture(each)) for each in "ab"])[0]
    before, exif = [e.image.box for e in load_examples(data)], Image.Exif()
    exif[274] = 6
    for file in data.rglob("*.png"):
        Image.open(file).rotate(90, expand=True).save(file, exif=exif)
    assert [e.image.box for e in load_examples(data)] == before == [(7, 7, 31, 31), (57, 7, 81, 31)]


@pytest.fixture
def chess(tmp_path):
    photos = [(label, picture(label, number)) for number in range(3) for label in "ab"]
    return layouts.yolo_of_roboflow(tmp_path / "chess", photos)[0]


def test_a_scene_keeps_its_boxes_and_they_are_one_group(chess):
    picture("z").save(chess / "train/images/empty.png")
    (chess / "train/labels/empty.txt").touch()
    for number, copy in enumerate(("a" * 32, "b" * 32)):
        for part, suffix in (("images", "png"), ("labels", "txt")):
            old = chess / f"train/{part}/scene{2 * number}.{suffix}"
            old.rename(old.with_stem(f"board_png.rf.{copy}"))
    found = read(chess / "train")
    assert [scene.labels for scene in found.scenes] == [["a", "b"], ["a", "b"], [], ["a", "b"]]
    groups = sorted(example.group for example in found.examples)
    assert groups == ["images/board_png"] * 4 + ["images/scene4.png"] * 2


def test_a_given_group_takes_in_the_rest_of_its_scene(scene):
    shutil.copy(scene / "a.png", scene / "b.png")
    rows = [("a.png", "tom", 9), ("a.png", "", 8), ("b.png", "tom", 9), ("b.png", "ann", 8)]
    header = ("file", "group", "xmax", "label", "xmin", "ymin", "ymax")
    table(scene / "l.csv", [header, *((*row, "cat", 2, 2, 9) for row in rows)])
    assert {example.group for example in load_examples(scene)} == {"ann"}


def test_each_command_takes_its_own_split(chess, tmp_path):
    index = fewvit.Index.build(chess / "data.yaml", tmp_path / "i.fv", finder_steps=30, **TINY)
    assert {photo["path"].partition("/")[0] for photo in index.list()} == {"train"}
    assert fewvit.evaluate(index, chess)["recall"].keys() == {"b"}
    shutil.rmtree(chess / "test")
    assert [example.label for example in read(chess, splits=TESTING).examples] == ["a"]


def test_a_file_above_that_lacks_a_split_does_not_matter_to_class_folders(shop):
    rows = [("shop/a/00.png", "a", "val"), ("shop/b/00.png", "b", "test")]
    table(shop.parent / "labels.csv", [("file", "label", "split"), *rows])
    assert len(load_examples(shop)) == 48
    with pytest.raises(FewvitError, match="splits test, val, and this needs train"):
        load_examples(shop.parent / "labels.csv")


def test_yolo_names_stay_text_and_keypoints_are_no_outline(scene):
    text(scene / "data.yaml", ["names: [no, 007, 1.50]", "kpt_shape: [2, 3]"])
    text(scene / "a.txt", [f"{n} .5 .5 .{n + 1} .5 .1 .1 2 0 0 0" for n in range(3)])
    found = [box[1:3] for box in boxes(scene)]
    assert found == [("007", 80), ("1.50", 70), ("no", 90)]


def rewrite(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


FAULTS = {
    "no name for the class 7": lambda labels: rewrite(labels / "scene0.txt", "0 ", "7 "),
    "5 numbers after the class": lambda labels: rewrite(labels / "scene0.txt", "\n", " .9\n"),
    "not fractions": lambda labels: text(labels / "scene0.txt", ["0 20 20 10 10"]),
    "not in the format of the others": lambda labels: text(labels / "scene0.txt", ["A caption"]),
    "cannot be found.*\n  scene0": lambda labels: (labels.parent / "images/scene0.png").unlink(),
    "scene0.png: it is empty": lambda labels: text(labels.parent / "images/scene0.png", []),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_in_one_file_stops_it_or_is_skipped(message, chess):
    FAULTS[message](chess / "train/labels")
    with pytest.raises(FewvitError, match=message):
        load_examples(chess)
    assert 4 <= len(load_examples(chess, strict=False)) <= 5


def test_class_names_that_are_missing_or_disagree_stop_it(chess):
    text(chess / "classes.txt", ["b", "a"])
    with pytest.raises(FewvitError, match=r"classes\.txt and .*data\.yaml give the classes"):
        load_examples(chess)
    (chess / "classes.txt").unlink()
    text(chess / "data.yaml", [yaml.safe_dump({"nc": 3, "names": ["a", "b"]})])
    with pytest.raises(FewvitError, match="nc is 3"):
        load_examples(chess)
    (chess / "data.yaml").unlink()
    with pytest.raises(FewvitError, match="no class names"):
        load_examples(chess)


def test_two_sets_of_files_for_the_same_images_stop_it(chess):
    shutil.copytree(chess / "train/labels", chess / "train/labels_old")
    with pytest.raises(FewvitError, match=r"2 label files: .*labels/scene0.*labels_old/scene0"):
        load_examples(chess)


def test_boxes_that_say_less_than_the_class_folders_stop_it(tmp_path):
    for breed in ("pug", "collie"):
        layouts.as_voc([("dog", picture(breed))], tmp_path / breed, tmp_path / breed)
    with pytest.raises(FewvitError, match="fewer classes than the folders"):
        load_examples(tmp_path)
    for column, labels in (("name", {"dog"}), ("none", {"pug", "collie"})):
        assert {each.label for each in load_examples(tmp_path, label_column=column)} == labels


def test_two_formats_in_one_folder_stop_it(scene):
    write_turned("yolo", scene, 50, 50, 9, 9, 0)
    write_turned("coco", scene, 50, 50, 9, 9, 0)
    with pytest.raises(FewvitError, match=r"2 label files: .*\*\.txt, .*l\.json"):
        load_examples(scene)


@pytest.mark.parametrize(
    ("name", "names", "labels"),
    [
        ("classes.txt", ["ash", "oak", "elm"], ["oak", "elm"]),
        ("classes.txt", ["ash", "oak"], ["ash", "oak"]),
        ("label_list.txt", ["2 elm", "1 red oak"], ["red oak", "elm"]),
        ("labels.txt", ["2", "1"], ["1", "2"]),
        ("id2label.json", [json.dumps({"1": "ash", "2": "oak"})], ["ash", "oak"]),
    ],
)
def test_numbered_labels_take_their_names(name, names, labels, scene):
    shutil.copy(scene / "a.png", scene / "b.png")
    text(scene / name, names)
    text(scene / "train.txt", ["a.png 1", "b.png 2"])
    assert [e.label for e in sorted(load_examples(scene), key=lambda e: e.image)] == labels


@pytest.mark.parametrize(
    ("value", "shown_as", "result"),
    [
        (4006381333931, "General", "4006381333931"),
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (12345678901234500, "0", FewvitError("has rounded")),
        (45720, "d-mmm", FewvitError("has made a date")),
        ("=1+1", "General", FewvitError("line 2: A label is empty")),
    ],
)
def test_a_cell_is_read_as_excel_shows_it(value, shown_as, result, scene):
    book = openpyxl.Workbook()
    for row in (["file", "label"], ["a.png", value]):
        book.active.append(row)
    book.active["B2"].number_format = shown_as
    book.save(scene / "Book1.xlsx")
    if isinstance(result, str):
        assert load_examples(scene)[0].label == result
    else:
        with pytest.raises(FewvitError, match=str(result)):
            load_examples(scene)


def test_a_merged_cell_holds_for_all_its_rows(scene):
    shutil.copy(scene / "a.png", scene / "b.png")
    book = openpyxl.Workbook()
    for row in (["Stock"], ["file", "label"], ["a.png", "x"], ["b.png"]):
        book.active.append(row)
    for cells in ("A1:B1", "B3:B5"):
        book.active.merge_cells(cells)
    book.save(scene / "l.xlsx")
    assert [example.label for example in load_examples(scene)] == ["x", "x"]


def test_a_folder_that_is_gone_is_not_made_up_for_by_another(scene):
    (scene / "may").mkdir()
    (scene / "a.png").rename(scene / "may/a.png")
    path = text(scene / "l.csv", ["folder,file,label", "june,a.png,x"])
    with pytest.raises(FewvitError, match=r"june/a\.png: missing"):
        load_examples(path)


def test_a_yolo_class_may_begin_with_a_number(scene):
    text(scene / "classes.txt", ["1 euro", "2 francs"])
    text(scene / "a.txt", ["1 .5 .5 .2 .2"])
    assert load_examples(scene)[0].label == "2 francs"


def test_two_sheets_of_labels_stop_it(scene):
    rows = [["file", "label"], ["a.png", "x"]]
    with pytest.raises(FewvitError, match="'may', 'june' each hold labels"):
        load_examples(layouts.workbook(scene / "l.xlsx", may=rows, june=rows)[0])


@pytest.mark.parametrize("suffix", ["zip", "xlsx"])
def test_a_zip_that_swells_is_refused(suffix, tmp_path):
    with zipfile.ZipFile(path := tmp_path / f"a.{suffix}", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", b"")
        archive.infolist()[0].file_size = 2**30
    with pytest.raises(FewvitError, match="would swell to 1,024 MB"):
        load_examples(path)


@pytest.mark.parametrize(
    "name", ["../out.png", "a/../../out.png", "/out.png", "C:\\out.png", "link"]
)
def test_a_zip_that_points_outside_is_refused(name, tmp_path):
    member = zipfile.ZipInfo(name)
    member.external_attr = (0o120777 if name == "link" else 0o644) << 16
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(member, "..")
    with pytest.raises(FewvitError, match=r"a\.zip.*outside"):
        load_examples(tmp_path / "a.zip")


def test_a_label_file_in_a_zip_reaches_nothing_outside(scene):
    with zipfile.ZipFile(scene / "a.zip", "w") as archive:
        archive.write(scene / "a.png", "b.png")
        far = "../" * 20 + str(scene / "a.png")
        archive.writestr("l.csv", f"file,label\nb.png,x\n{scene / 'a.png'},y\n{far},z")
    assert [example.label for example in load_examples(scene / "a.zip", strict=False)] == ["x"]


def test_an_index_from_a_zip_outlives_it(shop, tmp_path, cli):
    archive = shutil.make_archive(tmp_path / "shop", "zip", shop)
    index = fewvit.Index.build(archive, tmp_path / "i.fv", **TINY)
    assert index.list()[0]["path"] == "a/00.png" and index.sync(archive)["plan"] == []
    fewvit.datasets.archives._unzipped.cache_clear()
    assert index.extract(tmp_path / "out") == 48
