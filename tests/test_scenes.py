"""The scenes that an index holds, through edits, syncs and rebuilds."""

import shutil

import pytest

import fewvit
from fewvit.images.decoding import encoded
from helpers import TINY, cells, picture
from scenes import scene, write_scenes
from serving import png, serving

BRIEF = {"finder_steps": 30}


def held(index):
    return {each["path"]: len(each["boxes"]) for each in index.scenes()["scenes"]}


def as_boxes(objects):
    return [{"box": list(box), "label": label} for label, box in objects]


def test_each_edit_of_a_scene_is_undone(finder):
    canvas, objects = scene("ad", 20)
    states = [finder.scenes()]

    def edited(**change):
        finder.edit_scene(number, **change)
        states.append(fewvit.Index(finder.path).scenes())
        return states[-1]["scenes"][-1]

    (number,) = finder.add_scenes(canvas)
    assert finder.add_scenes([canvas]) == [number]
    states.append(finder.scenes())
    assert edited(empty=True)["empty"]
    first, second = edited(add=as_boxes(objects))["boxes"]
    assert not states[-1]["scenes"][-1]["empty"] and first["group"] == second["group"]
    assert finder.predict(picture("d")).label == "d"
    relabelled = edited(add=[second | {"label": "e"}], drop=[second["id"]])["boxes"]
    assert relabelled == [first, second | {"label": "e"}]
    moved = edited(add=[first | {"box": [0, 0, 9, 9]}], drop=[first["id"]])["boxes"]
    assert [each["box"] for each in moved] == [second["box"], [0, 0, 9, 9]]
    assert edited(drop=[each["id"] for each in moved])["boxes"] == []
    for state in reversed(states[:-1]):
        finder.undo()
        assert finder.scenes() == state
    assert cells(finder.path, "SELECT count(*) FROM pictures WHERE kind = 'scene'") == [0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"add": [{"box": [0, 0, 145, 9], "label": "a"}]}, "within 144 x 108"),
        ({"add": [{"box": [9, 9, 9, 20], "label": "a"}]}, "within 144 x 108"),
        ({"add": [{"box": [0, 0, 9, 9], "label": " "}]}, "label is empty"),
        ({"add": [{"box": [0, 0, 9, 9]}]}, "a `box` and a `label`"),
        ({"drop": [999]}, "has no box 999"),
        ({"empty": True}, "has boxes"),
    ],
)
def test_a_wrong_edit_changes_nothing(change, cause, finder):
    before = finder.scenes()
    with pytest.raises(fewvit.FewvitError, match=cause):
        finder.edit_scene(before["scenes"][0]["id"], **change)
    assert finder.scenes() == before


def test_a_scene_goes_with_its_last_box_and_is_then_forgotten(boxed, tmp_path, caplog):
    index = fewvit.Index.build(boxed, tmp_path / "i.fv", keep_photos=True, **TINY, **BRIEF)
    before, copies = index.scenes(), "SELECT count(*) FROM pictures WHERE kind = 'scene'"
    first, _, third, *_ = before["scenes"]
    index.drop([each["id"] for each in first["boxes"]])
    assert index.drop(boxed / "1.png") == 4 and index.drop(third["id"]) == 5
    index.rebuild()
    assert index.info()["finder"]["scenes"] == 4
    index.undo()
    assert index.scene_picture(third["id"])[1] == (144, 108)
    index.drop(third["boxes"][0]["id"])
    index.forget()
    assert cells(index.path, copies) == [5] and "still in the kept scenes 2.png" in caplog.text
    index.sync(boxed)
    assert list(held(index)) == [f"{number}.png" for number in range(2, 7)]


def test_a_sync_follows_the_scenes(tmp_path):
    data = write_scenes(tmp_path / "data", ["ab", "abc", "c", ""])
    index = fewvit.Index.build(data, tmp_path / "i.fv", detect=False, **TINY)
    index.edit_scene(index.scenes()["scenes"][0]["id"], add=as_boxes([("d", (0, 0, 9, 9))]))
    revision = index.status()["revision"]
    index.sync(data, prune=True)
    assert index.status()["revision"] == revision
    shutil.rmtree(data)
    write_scenes(data, ["ab", "abc", "aa", "b", ""])
    index.sync(data, prune=True)
    assert held(index) == {"0.png": 3, "1.png": 3, "2.png": 2, "3.png": 1, "4.png": 0}
    assert index.status()["scenes"] == 5
    index.undo()
    assert held(index) == {"0.png": 3, "1.png": 3, "2.png": 1, "3.png": 0}


def test_a_rebuild_needs_the_scenes_or_their_copies(boxed, tmp_path):
    data = shutil.copytree(boxed, tmp_path / "data")
    index = fewvit.Index.build(data, tmp_path / "i.fv", detect=False, **TINY)
    (data / "6.png").unlink()
    with pytest.raises(fewvit.FewvitError, match=r"1 scene with no copy(.|\n)*6.png"):
        index.rebuild(detect=True)
    index.drop(index.scenes()["scenes"][-1]["id"])
    index.rebuild(detect=True, keep_photos=True, **BRIEF)
    shutil.rmtree(data)
    (number,) = index.add_scenes(scene("a", 9)[0])
    index.edit_scene(number, add=as_boxes(scene("a", 9)[1]))
    index.add_scenes(scene("b", 10)[0])  # It has no boxes yet, so it is no background.
    index.rebuild()
    assert [index.info()["finder"][key] for key in ("scenes", "boxes")] == [7, 25]
    index.rebuild(detect=False)
    assert index.info()["finder"] is None


def test_an_unreadable_scene_with_no_object_stops_a_build(tmp_path):
    data = write_scenes(tmp_path / "data", ["ab", ""])
    (data / "1.png").write_bytes(b"text")
    with pytest.raises(fewvit.FewvitError, match=r"1\.png"):
        fewvit.Index.build(data, tmp_path / "i.fv", **TINY)
    index = fewvit.Index.build(data, tmp_path / "i.fv", strict=False, **TINY, **BRIEF)
    assert "No scene could be held out" in index.info()["finder"]["advice"]


def test_the_routes(finder, boxed):
    canvas, objects = scene("abc", 30)
    photo, guest = encoded(canvas, "PNG"), {"Authorization": "Bearer guest"}
    with serving(finder.path, token="owner", FEWVIT_PREDICT_TOKEN="guest") as server:
        files = [("images", ("a.png", photo)), ("images", ("bad.png", b"text"))]
        good, bad = server.ok("POST", "/v1/detect", files=files)["results"]
        assert good == finder.detect(photo).at("a.png").to_json() and "error" in bad
        (answer,) = server.ok("POST", "/v1/detect", content=photo, headers=guest)["results"]
        assert answer["counts"] == good["counts"] != {} and "nearest" not in answer["objects"][0]
        assert not server.ok("POST", "/v1/detect?min_score=1", content=photo)["results"][0][
            "counts"
        ]
        server.refusal(400, "POST", "/v1/detect", content=b"text")
        server.refusal(403, "GET", "/v1/scenes", headers=guest)
        added = server.post("/v1/scenes", files=files)
        assert "bad.png" in added.json()["warnings"][0] and added.headers["Fewvit-Edit"]
        path = f"/v1/scenes/{added.json()['ids'][0]}"
        assert server.get(f"{path}/picture?size=50").headers["Fewvit-Size"] == "144x108"
        assert server.ok("GET", f"{path}/proposals")["counts"] == good["counts"]
        server.ok("PATCH", path, json={"add": as_boxes(objects)})
        assert [each["box"] for each in server.ok("GET", path)["boxes"]] == [
            [*b] for _, b in objects
        ]
        server.refusal(404, "PATCH", "/v1/scenes/1", json={"empty": True})
        own = server.ok("GET", "/v1/scenes?limit=1")["scenes"][0]["id"]
        assert str(boxed) not in server.get(f"/v1/scenes/{own}/proposals").text


def test_an_uploaded_export_brings_its_scenes(server, boxed):
    upload = f"/v1/uploads/{server.ok('POST', '/v1/uploads', json={'labels': []})['upload']}"
    files = [("files", (file.name, file.read_bytes())) for file in boxed.iterdir()]
    server.ok("POST", f"{upload}/files", files=files)
    server.ok("POST", f"{upload}/plan")
    while server.ok("POST", f"{upload}/next")["left"]:
        pass
    server.ok("POST", upload)
    assert sorted(held(server.index).values()) == [0, 3, 3, 3, 4, 5, 6]
    assert all(server.index.scene_picture(each["id"]) for each in server.index.scenes()["scenes"])
    assert "under Scenes" in server.refusal(409, "POST", "/v1/detect", content=png("a"))
