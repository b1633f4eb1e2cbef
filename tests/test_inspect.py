"""An index that inspects, as its user meets it."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image, ImageDraw
from sklearn.metrics import roc_auc_score

import fewvit
from fewvit.encoders.onnx_runtime import open_session
from fewvit.gallery import inspecting
from fewvit.images.sources import Box, Crop
from helpers import TINY, TINY_FLAGS
from parts import SPOT, overlaps, part, write_parts
from scenes import QUICK, scene

LATER, FAULTY = [part(n) for n in range(100, 106)], [part(n, spot=SPOT) for n in range(200, 204)]
OTHER_FAULT = part(300, spot=SPOT, colour="lime")


def familiarities(index, images=(*LATER[:2], FAULTY[0], OTHER_FAULT)):
    return [answer.familiarity for answer in index.predict_many(list(images))]


def alarms(index, images):
    return [answer.unknown for answer in index.predict_many(list(images))]


def stored_bytes(index):
    with closing(sqlite3.connect(index.path)) as connection:
        return connection.execute("SELECT total(length(data)) FROM patches").fetchone()[0]


def test_a_flat_folder_inspects_and_shows_where(line):
    assert line.info()["classes"] == {"good": 12} and line.status()["inspects"]
    assert sum(alarms(line, LATER)) <= 1
    for answer in line.predict_many(FAULTY):
        assert answer.unknown and answer.familiarity < 0 and overlaps(answer.worst_box, SPOT)


def test_it_agrees_with_a_plain_search_of_all_the_patches(tmp_path):
    """With three photos, the coreset leaves out next to nothing."""
    goods = [part(n) for n in range(3)]
    index = fewvit.Index.build({"good": goods}, tmp_path / "i.fv", **TINY)
    with closing(sqlite3.connect(index.path)) as connection:
        query = "SELECT data FROM blobs WHERE name = 'inspector/graph'"
        session = open_session(connection.execute(query).fetchone()[0])
    grids = [session.run(None, {"pixels": np.array([each])})[0] for each in (*goods, FAULTY[0])]
    *memory, own = [
        flat / np.linalg.norm(flat, axis=1, keepdims=True)
        for flat in (grid.reshape(24 * 24, -1).astype(float) for grid in grids)
    ]
    distances, answer = 1 - (own @ np.vstack(memory).T).max(1), index.predict(FAULTY[0])
    limit = index.info()["inspection"]["limits"]["good"]
    np.testing.assert_allclose(answer.heat.grid.ravel() * limit, distances, atol=0.02)
    worst = np.average(np.sort(distances)[::-1][:16], weights=[1 / n for n in range(1, 17)])
    assert (1 - answer.familiarity) * limit == pytest.approx(worst, abs=0.02)


@pytest.mark.parametrize("how", [{"recipe": "fast"}, {"head": "protonet"}, {"inspect": False}])
def test_one_class_need_not_inspect_and_still_prints_no_confidence(how, saved_line, tmp_path, cli):
    good = saved_line.with_name("good")
    index = fewvit.Index.build(good, tmp_path / "i.fv", **TINY, **how)
    assert index.info()["inspection"] is None and index.predict(LATER[0]).worst_box is None
    assert "%" not in cli("predict", index.path, good / "000.png", "--top", 3).stdout


def test_nothing_that_it_prints_is_false_comfort(line, tmp_path, cli):
    faulty = write_parts(tmp_path / "faulty", [200], spot=SPOT)
    said = cli("predict", line.path, faulty, "--top", 2, "--csv", tmp_path / "o.csv").stdout
    assert "unknown (not like good)" in said and "worst at" in said and "%" not in said
    (row,) = csv.DictReader((tmp_path / "o.csv").read_text("utf-8-sig").splitlines())
    assert (row["confidence"], row["unknown"]) == ("", "true") and float(row["familiarity"]) < 0
    assert overlaps(Box.parse(row["worst_box"]), SPOT)
    good = write_parts(tmp_path / "later", [100, 101])
    assert "%" not in cli("review", line.path, good, faulty).stdout
    assert "ccuracy" not in cli("evaluate", line.path, good).stdout
    assert "100%" not in line.predict(FAULTY[0])._repr_html_()


def test_too_few_photos_are_not_passed_as_good(tmp_path, cli):
    good, out = write_parts(tmp_path / "good", range(2)), tmp_path / "i.fv"
    assert "at least 3 good photos" in cli("index", "build", good, "--out", out, *TINY_FLAGS).stderr
    answer = (index := fewvit.Index(out)).predict(FAULTY[0])
    assert answer.unknown is None and answer.words() == "good (not inspected)"
    index.add("good", part(2))
    assert index.predict(FAULTY[0]).unknown


def test_adding_a_photo_mends_its_alarm_and_undo_brings_that_back(line):
    before = familiarities(line)
    line.add("good", FAULTY[0])
    assert alarms(line, [FAULTY[0], OTHER_FAULT]) == [False, True]
    (odd,) = line.info()["inspection"]["odd"]
    after = familiarities(line)
    line.drop(odd["id"])
    assert familiarities(line) == before
    line.undo()
    assert familiarities(line) == after
    line.undo()
    assert familiarities(line) == before


def test_edits_give_what_a_build_gives(line, saved_line, tmp_path):
    files = sorted(saved_line.with_name("good").iterdir())
    grown = fewvit.Index.create(tmp_path / "new.fv", recipe="inspect", **TINY)
    grown.add("other", files[:7:-1])
    grown.add("good", [*files[:8], FAULTY[0]])
    grown.drop(FAULTY[0])
    grown.merge("other", "good")
    assert familiarities(grown) == familiarities(line)
    grown.rebuild()
    assert familiarities(grown) == familiarities(line)
    grown.remove("good")
    grown.forget()
    assert stored_bytes(grown) == 0
    with closing(sqlite3.connect(grown.path)) as connection:
        assert not connection.execute("SELECT 1 FROM blobs WHERE name GLOB 'good*'").fetchall()


def test_a_rebuild_stops_and_starts_it_and_an_undo_still_works(line, saved_line, caplog):
    shutil.copytree(saved_line.with_name("good"), line.path.with_name("good"))
    before = familiarities(line)
    line.drop(1)
    line.rebuild(recipe="fast", **TINY)
    assert "no longer inspects" in caplog.text and stored_bytes(line) == 0
    line.rebuild(inspect=True)
    line.undo()
    assert familiarities(line) == before


def test_each_product_is_named_and_then_held_against_its_own_patches(tmp_path):
    data = {name: [part(n, name) for n in range(6)] for name in ("good", "brass")}
    index = fewvit.Index.build(data, tmp_path / "i.fv", recipe="inspect", **TINY)
    swapped = part(100, "good")
    swapped.paste(part(100, "brass").crop(SPOT), SPOT)
    index.add("rubber", part(0, "rubber"))
    answers = list(index.predict_many([part(1, "brass"), swapped, part(9, "rubber")]))
    verdicts = [(answer.label, answer.unknown) for answer in answers]
    assert verdicts == [("brass", False), ("good", True), ("rubber", None)]
    assert "'rubber' are not inspected" in index.info()["inspection"]["advice"][0]
    require_same_export(index, tmp_path / "out", [part(1, "brass"), swapped, part(9, "rubber")])


def test_many_photos_cost_little_more_and_alarms_are_still_mended(tmp_path, monkeypatch):
    monkeypatch.setattr(inspecting, "WHOLE_PATCHES", 0)
    index = fewvit.Index.build({"good": list(map(part, range(12)))}, tmp_path / "i.fv", **TINY)
    size, before = stored_bytes(index), familiarities(index)
    index.add("good", list(map(part, range(12, 60))))
    assert stored_bytes(index) < 1.2 * size and index.info()["inspection"]["patches"] <= 6 * 576
    index.add("good", FAULTY[0])
    assert alarms(index, [*FAULTY[:1], OTHER_FAULT, part(59)]) == [False, True, False]
    index.undo(), index.undo()
    assert familiarities(index) == before


def test_a_class_that_has_lost_its_whole_photos_asks_for_a_rebuild(tmp_path, monkeypatch):
    monkeypatch.setattr(inspecting, "WHOLE_PATCHES", 0)
    first, rest = (write_parts(tmp_path / "good", numbers) for numbers in (range(12), ()))
    index = fewvit.Index.build(first, tmp_path / "i.fv", **TINY)
    index.sync(write_parts(rest, range(12, 17)))
    index.drop(range(1, 13))
    assert index.predict(LATER[0]).unknown is None
    assert "rebuild" in index.info()["inspection"]["advice"][0]
    index.rebuild()
    assert alarms(index, [part(12), FAULTY[0]]) == [False, True]


@pytest.mark.parametrize(
    ("size", "spot"), [((1600, 64), (1400, 20, 1408, 28)), ((700, 600), (40, 560, 52, 572))]
)
def test_a_small_fault_shows_in_a_strip_and_in_a_large_photo(size, spot, tmp_path):
    goods, faulty = [part(n, size=size) for n in range(3)], part(9, spot=spot, size=size)
    index = fewvit.Index.build({"good": goods}, tmp_path / "i.fv", keep_photos=True, **TINY)
    answer = index.predict(faulty)
    assert answer.unknown and overlaps(answer.worst_box, spot)
    index.rebuild()  # From the kept copies.
    assert index.predict(faulty).familiarity == answer.familiarity


def test_the_box_is_in_the_pixels_of_the_upright_file(line, tmp_path):
    tags = Image.Exif()
    tags[0x0112] = 6
    FAULTY[0].transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=tags)
    assert overlaps(line.predict(tmp_path / "turned.png").worst_box, SPOT)
    (tray := Image.new("RGB", (400, 300))).paste(FAULTY[0], (200, 100))
    tray.save(tmp_path / "tray.png")
    (answer,) = line.predict_many([Crop(tmp_path / "tray.png", Box(200, 100, 296, 196))])
    assert overlaps(answer.worst_box, np.add(SPOT, (200, 100) * 2))


def test_found_objects_are_inspected_in_their_boxes(boxed, tmp_path):
    how = QUICK | {"finder_steps": 30, "shots": 3}
    index = fewvit.Index.build(boxed, tmp_path / "i.fv", recipe="inspect", **how)
    objects = index.detect(scene("abc", 101)[0], min_score=0.02).objects
    assert objects
    for box, worst in ((each.box, each.worst_box) for each in objects):
        assert box.left <= worst.left < worst.right <= box.right
        assert box.top <= worst.top < worst.bottom <= box.bottom


def test_any_angle_keeps_turned_patches(tmp_path):
    goods, turned = {"good": [part(n) for n in range(3)]}, part(9).rotate(90)
    plain = fewvit.Index.build(goods, tmp_path / "plain.fv", **TINY)
    free = fewvit.Index.build(goods, tmp_path / "free.fv", any_angle=True, **TINY)
    assert stored_bytes(free) > 7 * stored_bytes(plain)
    assert alarms(free, [turned, FAULTY[0]]) == [False, True]


def test_faulty_photos_alone_calibrate_it_and_outlast_edits(line, tmp_path, cli):
    faulty, before = write_parts(tmp_path / "good", range(5), spot=SPOT), familiarities(line)
    limit = line.info()["inspection"]["limits"]["good"]
    assert "100% of the faulty" in cli("index", "calibrate", line.path, "--unknown", faulty).stdout
    assert line.info()["inspection"]["limits"]["good"] > limit  # They leave room for fewer alarms.
    line.add("good", LATER[5])
    assert line.info()["calibration"]["unknown_rejected"] == 1
    line.undo(), line.undo()
    assert familiarities(line) == before


def test_calibration_never_takes_faulty_parts_for_good_ones(line, tmp_path):
    with pytest.raises(fewvit.FewvitError, match="--unknown"):
        line.calibrate(write_parts(tmp_path / "rejects", range(200, 204), spot=SPOT))


def test_a_promise_needs_faulty_parts_and_keeps_them_from_being_sure(line, tmp_path):
    later = {"good": list(map(part, range(400, 425)))}
    with pytest.raises(fewvit.FewvitError, match="needs faulty parts"):
        line.calibrate(later, max_error=0.2)
    assert line.calibrate(later, unknown=FAULTY[1:], max_error=0.2)["kind"] == "separate"
    answers = require_same_export(line, tmp_path / "out", [*LATER, FAULTY[0]])
    assert sum(answer.sure for answer in answers) >= 4 and answers[-1].sure is False


def require_same_export(index, folder, images):
    config = fewvit.export(index, folder)
    assert (config["height"], config["width"], config["patch"]) == (96, 96, 4)
    session, answers = open_session((folder / "model.onnx").read_bytes()), []
    names = ["probabilities", "familiarity", "unknown", "sure", "heat"]
    for batch in ([part(7, spot=SPOT, size=(400, 64))], images):  # The first is cut into tiles.
        probabilities, known, unknown, sure, heat = session.run(names, {"pixels": np.array(batch)})
        answers = list(index.predict_many(batch))
        labels = [config["labels"][best] for best in probabilities[:, 0].argmax(1)]
        assert labels == [answer.label for answer in answers]
        np.testing.assert_allclose(known, [answer.familiarity for answer in answers], atol=1e-3)
        np.testing.assert_allclose(heat, [answer.heat.grid for answer in answers], atol=1e-3)
        assert unknown.tolist() == [bool(answer.unknown) for answer in answers]
        assert sure.tolist() == [bool(answer.sure) for answer in answers]
    return answers


@pytest.fixture
def mvtec(tmp_path):
    write_parts(tmp_path / "tile/test/good", range(100, 103))
    for kind, number in (("spot", 200), ("stain", 201)):
        write_parts(tmp_path / "tile/test" / kind, [number], spot=SPOT)
        ImageDraw.Draw(mask := Image.new("L", (96, 96))).rectangle((62, 20, 78, 30), 255)
        (tmp_path / "tile/ground_truth" / kind).mkdir(parents=True)
        mask.save(tmp_path / f"tile/ground_truth/{kind}/{number}_mask.png")
    return tmp_path / "tile"


def test_it_is_evaluated_on_mvtec_folders_as_scikit_learn_would(line, mvtec, tmp_path):
    line.rename("good", "<tile>")
    figures = fewvit.evaluate(line, mvtec, report=tmp_path / "report.html")
    assert (figures["images"], figures["unknown_images"], figures["auroc"]) == (3, 2, 1)
    files = sorted(mvtec.glob("test/*/*"))
    grids = (Image.fromarray(answer.heat.grid) for answer in line.predict_many(files))
    heat = [np.asarray(grid.resize((96, 96), Image.Resampling.BILINEAR)) for grid in grids]
    masks = [np.zeros((96, 96))] * 3 + list(map(Image.open, sorted(mvtec.glob("gr*/*/*"))))
    expected = roc_auc_score(np.ravel(masks) > 0, np.ravel(heat))
    assert figures["pixel_auroc"] == pytest.approx(expected, abs=2e-3)
    assert fewvit.evaluate(line, mvtec / "test") == figures
    assert "Confusion" not in (tmp_path / "report.html").read_text()
    apart = fewvit.evaluate(line, mvtec / "test/good", unknown=mvtec / "test/spot")
    assert apart["unknown_images"] == 1 and apart["pixel_auroc"] > 0.5


def test_a_missing_or_wrong_mask_is_named(line, mvtec):
    (mask := mvtec / "ground_truth/spot/200_mask.png").unlink()
    assert "1 faulty photo with no mask" in " ".join(fewvit.evaluate(line, mvtec)["warnings"])
    Image.new("L", (9, 9)).save(mask)
    with pytest.raises(fewvit.FewvitError, match=r"200_mask\.png has 9 x 9"):
        fewvit.evaluate(line, mvtec)


def test_the_heat_map_of_a_good_part_is_calm(line, tmp_path):
    def red(image):
        fewvit.explain(line, image, tmp_path / "where.png", force=True)
        colours = np.asarray(Image.open(tmp_path / "where.png").convert("RGB")).astype(int)
        half = colours[:, colours.shape[1] // 2 :]
        return (half[..., 0] - half[..., 1] > 100).sum()

    assert red(LATER[0]) == 0 < red(FAULTY[0])


def test_the_inbox_keeps_faults_apart_and_accepting_one_mends_it(line):
    specks = [part(200, spot=(60, 20, 63, 23), colour=colour) for colour in ("#f4f", "#4f4")]
    assert all(line.predict(each, collect=True).unknown for each in specks)
    groups = line.inbox()
    assert {group["suggestion"] for group in groups} == {None}
    first, _ = sorted(number for group in groups for number in group["ids"])
    line.accept("good", [first])
    assert alarms(line, specks) == [False, True]


def test_damaged_patches_are_noticed(line):
    with closing(sqlite3.connect(line.path)) as connection, connection:
        connection.execute("DELETE FROM patches WHERE example = 3")
    with pytest.raises(fewvit.FewvitError, match="patches are missing"):
        line.add("good", LATER[0])


def test_the_json_is_pinned(line):
    record = json.loads(json.dumps(line.predict(FAULTY[0]).to_json(heat=True)))
    assert record.keys() >= {"only_class", "worst_box", "heat", "size"}
    assert np.shape(record["heat"]) == (24, 24) and "heat" not in line.predict(LATER[0]).to_json()


def test_it_finds_drawn_cracks_in_real_solar_cells(real_data, tmp_path):
    *enrolled, held_out = sorted((real_data / "solar/train/good").iterdir())[3:12]
    index = fewvit.Index.build({"good": enrolled}, tmp_path / "i.fv")
    ImageDraw.Draw(cracked := Image.open(held_out)).line((60, 70, 130, 130), 60, 2)
    good, faulty = index.predict_many([held_out, cracked])
    assert not good.unknown and faulty.unknown and overlaps(faulty.worst_box, (60, 70, 130, 130))
