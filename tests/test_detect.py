"""Learning a finder, and all that uses one."""

import csv
import json
import sys
from collections import Counter

import numpy as np
import pytest
import supervision
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import fewvit
from fewvit.encoders.onnx_runtime import open_session
from fewvit.evaluation import pictures
from fewvit.images.boxes import overlaps
from fewvit.images.sources import Box
from helpers import TINY, picture, process
from scenes import is_right, scene, write_scenes, write_video

FORMULA = "=1+1 <b>кот</b>"


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("unseen"), ["abcc", "b", "", "aabbc"], seed=50)


def test_new_scenes_are_found_named_and_counted(finder):
    facts = finder.info()["finder"]
    assert (facts["scenes"], facts["boxes"], facts["held_out"]) == (7, 24, 7)
    assert facts["average_precision"] > 0.7 and facts["advice"] is None
    for seed, labels in enumerate(["a", "abcc", "", "aabbccabc"], 100):
        canvas, objects = scene(labels, seed)
        assert is_right(found := finder.detect(canvas), objects)
        assert found.counts == Counter(each.label for each in found.objects if not each.unknown)


def test_a_box_gets_the_answer_that_its_crop_does(finder):
    finder.set("a", {"sku": "007"})
    canvas, _ = scene("abc", 7)
    for each in finder.detect(canvas).objects:
        told = each.to_json()
        assert 0 < told.pop("score") < each.confidence
        assert finder.predict(canvas.crop(told.pop("box"))).to_json() == told


def test_three_hundred_objects_in_a_larger_picture(finder):
    canvas, objects = scene("abc" * 100, 3, places=(24, 18))
    found = finder.detect(canvas)
    overlap = overlaps(
        np.array([box for _, box in objects]), np.array([o.box for o in found.objects])
    )
    assert (overlap.max(1) > 0.5).sum() > 290 and len(found.objects) < 310


def test_a_class_that_is_added_later_is_found_at_once(finder):
    before = finder.info()["finder"]
    finder.add("e", [picture("e", number) for number in range(5)])
    canvas, objects = scene("aeeb", 11)
    assert is_right(finder.detect(canvas), objects) and finder.info()["finder"] == before


def test_a_stranger_is_listed_as_unknown_and_not_counted(finder):
    finder.undo()  # Back to the build's own calibration: the fixture's lets strangers pass.
    found = finder.detect(scene("ae", 11)[0])
    assert found.counts == {"a": 1} and found.words() == "a: 1, 1 unknown"
    canvas, objects = scene("eaaaaaa", 11)
    found = finder.detect(canvas)
    (overlap,) = overlaps(np.array([objects[0][1]]), np.array([o.box for o in found.objects]))
    assert overlap.max() > 0.6 and found.objects[overlap.argmax()].unknown
    known = sum(not each.unknown for each in found.objects)
    assert known > 3 and found.counts == {"a": known}
    assert found.words() == f"a: {known}, {7 - known} unknown"


def test_boxes_are_in_the_upright_picture_and_labels_read_back(finder, tmp_path, cli):
    canvas, objects = scene("abc", 5)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "Ann Example"
    canvas.rotate(90, expand=True).save(file := tmp_path / "turned.jpg", quality=98, exif=exif)
    assert is_right(found := finder.detect(file), objects) and found.size == canvas.size
    cli("detect", finder.path, file, "--labels", tmp_path / "out")
    (read,) = fewvit.load_data(tmp_path / "out").scenes
    assert sorted(read.boxes) == sorted(each.box for each in found.objects)
    assert Image.open(read.file).size == canvas.size and b"Ann" not in read.file.read_bytes()


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_labels_open_in_another_tool_and_build_again(format, finder, unseen, tmp_path, cli):
    finder.rename("a", FORMULA)
    (twin := tmp_path / "0.png").write_bytes((unseen / "1.png").read_bytes() + b"\0")
    out, files = tmp_path / "out", [*sorted(unseen.glob("*.png")), twin]
    records = cli(
        "detect", finder.path, *files, "--labels", out, "--format", format, "--json"
    ).records
    told = sorted((o["label"], tuple(o["box"])) for each in records for o in each["objects"])
    if format == "coco":
        theirs = supervision.DetectionDataset.from_coco(out / "images", out / "annotations.json")
    else:
        places = (str(out / name) for name in ("images", "labels", "data.yaml"))
        theirs = supervision.DetectionDataset.from_yolo(*places)
    boxes = (
        pair
        for each in theirs.annotations.values()
        for pair in zip(each.class_id, each.xyxy, strict=True)
    )
    assert sorted((theirs.classes[k], tuple(box.round())) for k, box in boxes) == told
    again = fewvit.load_data(out)
    assert sorted((each.label, each.image.box) for each in again.examples) == told
    assert len(again.scenes) == 5 and not again.is_wrong
    refused = cli("detect", finder.path, twin, "--labels", out, "--force", ok=False)
    assert "corrected labels" in refused.stderr


def test_a_video_is_counted_and_drawn_beside_images(finder, unseen, tmp_path, cli):
    finder.rename("c", FORMULA)
    finder.rename("b", "time")
    frames = [scene(labels, 60)[0] for labels in ("a", "ab", "abc") for _ in range(5)]
    clip, bad = write_video(tmp_path / "clip.mp4", frames), tmp_path / "bad.png"
    bad.write_bytes(b"text")
    outputs = "--draw", tmp_path / "out", "--csv", tmp_path / "counts.csv", "--json"
    command = "detect", finder.path, unseen / "2.png", bad, clip, "--every", 0.5, *outputs
    empty, error, *records = cli(*command, ok=False).records
    assert empty == {"path": str(unseen / "2.png"), "size": [144, 108], "objects": [], "counts": {}}
    assert error.keys() == {"path", "error"}
    assert [(r["frame"], r["time"], len(r["objects"])) for r in records] == [
        (0, 0, 1),
        (5, 0.5, 2),
        (10, 1, 3),
    ]
    header, *rows = csv.reader((tmp_path / "counts.csv").read_text("utf-8-sig").splitlines())
    assert header == [
        "path",
        "objects",
        "unknown",
        "frame",
        "time",
        "error",
        f"'{FORMULA}",
        "a",
        "time ",
    ]
    assert rows[0][1:] == ["0", "0", "", "", "", "0", "0", "0"] and rows[1][6:] == [""] * 3
    assert rows[4][1:] == ["3", "0", "10", "1.0", "", "1", "1", "1"]
    names = ["2.jpg", "clip-000000.jpg", "clip-000005.jpg", "clip-000010.jpg"]
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == names
    assert "--force" in cli(*command, "--skip-bad", ok=False).stderr
    cli(*command, "--skip-bad", "--force")
    own = cli("detect", finder.path, unseen, "--draw", unseen, "--force", ok=False)
    assert "leaves it alone" in own.stderr


def drawn(labels, side):
    corners = [(side * (n % 10), 20 + side * (n // 10)) for n in range(len(labels))]
    boxes = (Box(x, y, x + side - 2, y + side - 2) for x, y in corners)
    objects = tuple(
        fewvit.Prediction(path=None, label=k, box=b) for k, b in zip(labels, boxes, strict=True)
    )
    found = fewvit.Detection(path=None, objects=objects, size=(1000, 600))
    return pictures.drawn(Image.new("RGB", found.size), found)


def test_crowded_boxes_get_numbers_and_a_legend():
    assert drawn(["green tea", "black tea"], 100).size == (1000, 600)
    assert drawn(["green tea", "black tea"] * 50, 20).height > 600
    assert drawn(["\U0010fffd"], 100).height > 600  # No font has it.


@pytest.mark.parametrize("label", ["чай", "τσάι", "תה"])
def test_a_label_is_drawn_in_its_own_script(label):
    shapes = {bytes(pictures._font(label, 20).getmask(letter)) for letter in label + "\U0010fffd"}
    assert len(shapes) == len(label) + 1 and drawn([label], 100).size == (1000, 600)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("0.txt", "7 {x} {y} {w} {h} 0.9\n"),
        ("found.csv", "image,xmin,ymin,xmax,ymax,score\n0.png,{box},0.9\nother.png,1,1,5,5,0.2\n"),
    ],
)
def test_predict_names_another_detector_s_boxes(name, text, finder, unseen, tmp_path, cli):
    label, (left, top, right, bottom) = scene("abcc", 50)[1][1]
    box, middle = (
        Box(left, top, right, bottom),
        {"x": (left + right) / 288, "y": (top + bottom) / 216},
    )
    size = {"w": (right - left) / 144, "h": (bottom - top) / 108}
    (tmp_path / name).write_text(text.format(box=box, **middle, **size))
    result = cli("predict", finder.path, unseen, "--boxes", tmp_path / name, "--json")
    assert [(each["label"], each["box"]) for each in result.records] == [(label, list(box))]
    assert "no box in 3 images" in result.stderr
    other = cli("predict", finder.path, unseen / "1.png", "--boxes", tmp_path / name, ok=False)
    assert name in other.stderr


def test_evaluate_agrees_with_pycocotools_and_shows_the_faults(finder, unseen, tmp_path, cli):
    cli("detect", finder.path, unseen, "--labels", out := tmp_path / "out")
    document = json.loads((out / "annotations.json").read_text())
    first, second, third, fourth = sorted(
        document["annotations"][:4], key=lambda each: each["category_id"]
    )
    first["category_id"] = second["category_id"]
    second["iscrowd"], third["bbox"][2] = 1, third["bbox"][2] - 6
    document["annotations"].remove(fourth)
    (out / "annotations.json").write_text(json.dumps(document))
    figures = fewvit.evaluate(finder, out, report=tmp_path / "r.html")
    found = [
        {"image_id": image, "category_id": "abc".index(o.label) + 1, "score": o.score}
        | {"bbox": [*o.box[:2], o.box.right - o.box.left, o.box.bottom - o.box.top]}
        for image, each in enumerate(finder.detect_many(out / "images", min_score=0.05), 1)
        for o in each.objects
    ]
    coco = COCO(out / "annotations.json")
    judge = COCOeval(coco, coco.loadRes(found), "bbox")
    judge.evaluate(), judge.accumulate(), judge.summarize()
    ours = figures["detection"]
    assert [ours["map"], ours["map50"]] == pytest.approx(judge.stats[:2]) and ours["map50"] < 1
    assert (ours["objects"], ours["count_error"], ours["exact_counts"]) == (8, 3 / 8, 0.75)
    report = (tmp_path / "r.html").read_text()
    assert (
        report.count("A part of the scene") == 3 and "Found as" in report and "No object" in report
    )
    assert str(tmp_path) not in report and "mAP" in cli("evaluate", finder.path, out).stdout


def test_an_export_has_the_finder(finder, tmp_path):
    config = fewvit.export(finder, tmp_path / "out")["finder"]
    canvas, objects = scene("abc", 5)
    size = [
        round(side * config["zoom"] / config["patch"]) * config["patch"] for side in canvas.size
    ]
    session = open_session((tmp_path / "out/finder.onnx").read_bytes())
    boxes, scores = session.run(
        ["boxes", "scores"], {"pixels": np.array(canvas.resize(size))[None]}
    )
    boxes = boxes[scores > config["min_score"]] * np.tile(np.divide(canvas.size, size), 2)
    overlap = overlaps(boxes, np.array([box for _, box in objects]))
    assert overlap.max(0).min() > 0.6 and overlap.max(1).min() > 0.5


def test_detecting_loads_no_torch(finder, unseen, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from fewvit.cli import main; main()"
    outputs = "--draw", tmp_path / "drawn", "--labels", tmp_path / "labels"
    assert (
        "c: 2"
        in process(sys.executable, "-c", script, "detect", finder.path, unseen, *outputs).stdout
    )


def test_without_a_finder_it_says_how_to_get_one(boxed, saved_index, tmp_path, cli):
    assert "scenes with boxes" in cli("detect", saved_index, boxed, ok=False).stderr
    plain = fewvit.Index.build(boxed, tmp_path / "plain.fv", detect=False, **TINY)
    plain.rebuild()
    assert "rebuild --detect" in cli("detect", plain.path, boxed, ok=False).stderr
    assert "detection" not in fewvit.evaluate(plain, boxed)


def test_a_finder_that_has_learned_nothing_says_so(tmp_path, cli, caplog):
    data = write_scenes(tmp_path / "data", ["ab"] * 4)
    for number in range(4):
        noise = np.random.default_rng(number).integers(256, size=(108, 144, 3), dtype=np.uint8)
        Image.fromarray(noise).save(data / f"{number}.png")
    index = fewvit.Index.build(data, tmp_path / "i.fv", finder_steps=30, **TINY)
    assert "learned next to nothing" in caplog.text
    assert "learned next to nothing" in cli("detect", index.path, data / "0.png").stderr
