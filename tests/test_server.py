"""The routes of a running server. `serving.Server` checks each answer against /openapi.json."""

import ast
import io
import json
import os
import re
import shutil
import signal
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import fewvit
from fewvit.errors import StaleError
from fewvit.images.decoding import encoded
from fewvit.server.folders import Folder
from fewvit.server.settings import Limits
from fewvit.server.uploads import Upload
from fewvit.server.wording import for_client
from fewvit.server.worker import Outcome
from helpers import ROOT
from serving import SCHEMA, png, serving, until, uploads

ODD_LABELS = ["a/b?c=d&e#f", "<b>x</b> 100%", "Größe 茶+'\"", "../..", "/etc/passwd", "007"]


def test_it_gives_the_answers_of_the_command_line(server, later, strangers, cli, monkeypatch):
    server.index.set("a", {"sku": "007"})
    server.index.calibrate(later)
    for folder in (later / "a", strangers / "w"):
        monkeypatch.chdir(folder)
        names = sorted(file.name for file in folder.iterdir())
        printed = cli("predict", server.index.path, *names, "--top", 3, "--json").records
        files = [("images", (name, (folder / name).read_bytes())) for name in names]
        assert server.ok("POST", "/v1/predict?top=3", files=files) == {"results": printed}
        alone = server.ok("POST", "/v1/predict?top=3", content=files[0][1][1])
        assert alone == {"results": [printed[0] | {"path": "-"}]}


def test_a_bad_image_is_named_and_the_rest_are_served(server):
    bad = [("images", ("notes.txt", b"text")), ("images", ("cut.png", png("a")[:200]))]
    results = server.ok("POST", "/v1/predict", files=[bad[0], *uploads("b"), bad[1]])["results"]
    assert [(r["path"], r.get("label"), "error" in r) for r in results] == [
        ("notes.txt", None, True),
        ("b0.png", "b", False),
        ("cut.png", None, True),
    ]
    for route in ("/v1/predict", "/v1/photos?label=new"):
        for file in bad:
            assert file[1][0] in server.refusal(400, "POST", route, files=[file])
    added = server.ok("POST", "/v1/photos?label=new", files=[*bad, *uploads("w")])
    assert added["added"] == 1 and all(name in str(added["warnings"]) for _, (name, _) in bad)


@pytest.mark.parametrize("label", ODD_LABELS)
def test_a_label_is_only_text(server, label):
    query = {"label": label}
    assert server.ok("POST", "/v1/photos", params=query, content=png("w")) == {"added": 1}
    assert server.ok("POST", "/v1/photos", params=query, content=png("w")) == {"added": 0}
    assert server.ok("GET", "/v1/classes", params=query) == {
        "classes": [{"label": label, "images": 1, "data": {}}],
        "total": 1,
    }
    assert [p["label"] for p in server.ok("GET", "/v1/photos", params=query)["photos"]] == [label]


def test_no_route_takes_a_path_on_the_server(server, photos):
    real = str(photos / "a/00.png")
    assert "not an image" in server.refusal(400, "POST", "/v1/predict", content=real)
    server.refusal(400, "POST", "/v1/photos/drop", json={"ids": [real]})
    server.refusal(400, "POST", "/v1/tuning", json={"recipe": real})
    server.ok("PATCH", "/v1/photos/1", json={"label": real})  # It does not tell what exists.
    server.ok("POST", "/v1/photos?label=w", files=[("images", (real, png("w")))])
    assert server.index.list("w")[0]["path"] == "00.png"


def test_each_edit_does_what_the_index_does_and_can_be_undone(server, saved_index, tmp_path):
    twin = fewvit.Index(shutil.copy(saved_index, tmp_path))
    before = twin.list()
    steps = [
        ("PATCH", "/v1/photos/1", {"label": "b"}, "move", "b", 1),
        ("DELETE", "/v1/photos/2", None, "drop", 2),
        ("POST", "/v1/photos/move", {"ids": [3, 4], "label": "n"}, "move", "n", [3, 4]),
        ("POST", "/v1/photos/drop", {"ids": [9, 10]}, "drop", [9, 10]),
        ("PATCH", "/v1/classes?label=c", {"label": "see"}, "rename", "c", "see"),
        ("PATCH", "/v1/classes?label=d", {"data": {"k": "v"}}, "set", "d", {"k": "v"}),
        ("POST", "/v1/classes/merge", {"source": "d", "target": "e"}, "merge", "d", "e"),
        ("DELETE", "/v1/classes?label=f", None, "remove", "f"),
    ]
    for method, path, body, name, *arguments in steps:
        server.ok(method, path, json=body)
        getattr(twin, name)(*arguments)
        assert (server.index.list(), server.index.info()) == (twin.list(), twin.info())
    last = server.ok("GET", "/v1/status")["last_edit"]
    assert "remove 'f'" in server.refusal(409, "POST", "/v1/undo", json={"edit": last["id"] - 1})
    assert server.ok("POST", "/v1/undo", json={"edit": last["id"]}) == {"undone": "remove 'f'"}
    for _ in steps[1:]:
        server.ok("POST", "/v1/undo")
    assert server.index.list() == before
    message = server.refusal(409, "POST", "/v1/undo")
    assert "nothing to undo in shop.fv" in message


@pytest.mark.parametrize(
    ("status", "method", "path", "request_", "words"),
    [
        (400, "POST", "/v1/predict", {}, "no image"),
        (400, "POST", "/v1/predict?top=0", {"content": png("a")}, "`top`"),
        (400, "POST", "/v1/predict", {"files": {"file": png("a")}}, "named `images`"),
        (400, "POST", "/v1/predict", {"headers": {"content-type": "multipart/form-data"}}, "bound"),
        (400, "POST", "/v1/photos", {"content": png("a")}, "`label`"),
        (400, "POST", "/v1/photos?label=%20", {"content": png("a")}, "empty"),
        (400, "POST", "/v1/photos?label=caf%E9", {"content": png("a")}, "UTF-8"),
        (400, "POST", "/v1/photos?label=a&label=b", {"content": png("a")}, "more than once"),
        (400, "POST", "/v1/undo?edit=1", {}, "`edit`"),
        (400, "GET", "/v1/classes?limit=-1", {}, "`limit`"),
        (400, "DELETE", f"/v1/photos/{10**30}", {}, "`id`"),
        (400, "PATCH", "/v1/photos/1", {"content": "{"}, "JSON"),
        (400, "PATCH", "/v1/photos/1", {"json": {"label": 7}}, "`label`"),
        (400, "PATCH", "/v1/classes?label=a", {"json": {}}, "either"),
        (400, "PATCH", "/v1/classes?label=a", {"json": {"label": "b"}}, "already has"),
        (400, "POST", "/v1/photos/drop", {"json": {"ids": [True]}}, "`ids.0`"),
        (404, "POST", "/v1/photos/drop", {"json": {"ids": [1, 999]}}, "no photo 999"),
        (404, "GET", "/v1/photos?label=aa", {}, "Did you mean 'a'"),
        (404, "GET", "/v1/photos/999/thumbnail", {}, "no photo 999"),
        (404, "POST", "/v1/inbox/discard", {"json": {"ids": [1]}}, "no photo 1"),
        (404, "GET", "/docs", {}, "/openapi.json"),
        (404, "GET", "/static/%2e%2e/app.py", {}, "Not Found"),
        (405, "GET", "/v1/predict", {}, "Not Allowed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_explained_and_changes_nothing(server, status, method, path, request_, words):
    before = server.index.status()
    assert words in server.refusal(status, method, path, **request_)
    assert server.index.status() == before


def test_no_message_of_the_library_sends_a_client_to_a_shell():
    packages = ("answering", "building", "encoders", "gallery", "images", "store")
    files = [file for name in packages for file in (ROOT / "fewvit" / name).glob("*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    texts = [node.value for node in nodes if isinstance(node, ast.Constant)]
    commands = [text for text in texts if re.search("`fewvit |pip install", str(text))]
    assert len(commands) > 20
    for text in commands:
        assert not re.search(r"`fewvit|pip install", for_client(text, ROOT / "shop.fv")), text


def test_a_refusal_says_what_to_do_on_the_page(server):
    taken = server.refusal(400, "PATCH", "/v1/classes?label=a", json={"label": "b"})
    assert taken.endswith("use Merge on the class's page.")
    for label in "abcdef":
        server.index.remove(label)
    empty = server.refusal(409, "POST", "/v1/predict", content=png("a"))
    assert empty.endswith("Add photos in the Gallery.") and "/" not in empty


def test_an_upload_shows_only_when_it_is_finished(server):
    before = server.counts()
    kept, cancelled = (server.ok("POST", "/v1/uploads", json={"labels": ["a"]}) for _ in range(2))
    for upload, label in product((kept, cancelled), "aw"):
        server.ok("POST", "/v1/photos", params=upload | {"label": label}, files=uploads(label, 2))
    server.ok("DELETE", f"/v1/uploads/{cancelled['upload']}")
    assert "is over" in server.refusal(404, "POST", f"/v1/uploads/{cancelled['upload']}")
    assert server.counts() == before
    reply = server.post(f"/v1/uploads/{kept['upload']}")
    assert reply.json() == {"added": 4} and server.counts() == before | {"a": 10, "w": 2}
    server.ok("POST", "/v1/undo", json={"edit": int(reply.headers["Fewvit-Edit"])})
    assert server.counts() == before


def test_the_inbox_is_labelled_and_discarded_by_group(server):
    for _ in range(2):
        server.ok("POST", "/v1/predict", files=uploads("w", 4) + uploads("x", 4))
    groups = server.ok("GET", "/v1/inbox")["groups"]
    assert groups == server.index.inbox()
    ids = {p: i for g in groups for p, i in zip(g["paths"], g["ids"], strict=True)}
    assert len(ids) == server.ok("GET", "/v1/status")["inbox"]
    first, *rest = ids.values()
    assert Image.open(io.BytesIO(server.get(f"/v1/photos/{first}/thumbnail").content)).size == (
        24,
        24,
    )
    assert server.ok("POST", "/v1/inbox/accept", json={"ids": [first], "label": "w"}) == {
        "added": 1
    }
    assert server.ok("POST", "/v1/inbox/discard", json={"ids": rest}) == {"dropped": len(rest)}
    assert server.ok("GET", "/v1/inbox") == {"groups": []} and server.counts()["w"] == 1


def test_health_metrics_and_the_schema_are_true(server):
    def metrics():
        families = text_string_to_metric_families(server.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    key = "fewvit_requests_total", "POST", "/v1/predict", "200"
    before = metrics()
    server.ok("POST", "/v1/predict", files=uploads("a", 2))
    server.get("/made/up")
    after = metrics()
    assert after[key] - before.get(key, 0) == 1 and after["fewvit_index_size", "images"] == 48
    assert (
        sum(v - before.get(k, 0) for k, v in after.items() if k[0] == "fewvit_predictions_total")
        == 2
    )
    assert "made" not in str(after)
    assert server.ok("GET", "/openapi.json") == SCHEMA
    health = server.ok("GET", "/v1/health")
    assert "`" not in health.pop("advice") and health.items() <= server.index.info().items()
    server.index.move("b", 1)
    assert server.ok("GET", "/v1/suspects") == {"suspects": server.index.suspects()}


def test_answers_go_on_during_edits_and_follow_those_of_others(server):
    def label_of(image):
        return server.ok("POST", "/v1/predict", content=image)["results"][0]["label"]

    with ThreadPoolExecutor(8) as pool:
        adds = [
            pool.submit(server.ok, "POST", f"/v1/photos?label=n{n}", content=png(f"n{n}"))
            for n in range(4)
        ]
        answers = pool.map(label_of, [png("b"), png("w")] * 20)
        server.index.rename("a", "ay")
        assert list(answers)[::2] == ["b"] * 20 and all(add.result()["added"] for add in adds)
    assert label_of(png("a")) == "ay" and len(server.counts()) == 10
    with closing(sqlite3.connect(server.index.path)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        assert label_of(png("c")) == "c"


def test_tuning_reports_progress_stops_and_loses_no_edit(server):
    def tuning():
        return server.ok("GET", "/v1/tuning")

    before = server.index.status()
    assert server.ok("POST", "/v1/tuning")["state"] == "running"
    server.refusal(409, "POST", "/v1/tuning")
    assert server.ok("DELETE", "/v1/tuning")["state"] == "stopped"
    assert server.index.status() == before
    server.ok("POST", "/v1/tuning", json={"minutes": 0.05})
    until(lambda: tuning()["share"] is not None)
    server.ok("POST", "/v1/photos?label=w", files=uploads("w", 2))
    server.ok("PATCH", "/v1/classes?label=a", json={"label": "ay"})
    until(
        lambda: (
            server.ok("POST", "/v1/predict", content=png("x")) and tuning()["state"] != "running"
        )
    )
    assert tuning()["state"] == "done" and server.index.info()["tuning"]
    assert server.counts() == dict.fromkeys(["ay", *"bcdef"], 8) | {"w": 2}
    assert server.ok("GET", "/v1/inbox")["groups"]


def test_sigterm_finishes_what_is_in_flight_and_a_kill_loses_nothing(saved_index, tmp_path):
    path, image = shutil.copy(saved_index, tmp_path), png("w")
    with serving(path) as server, socket.create_connection(("127.0.0.1", server.port)) as client:
        head = (
            f"POST /v1/photos?label=w HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(image)}"
        )
        client.sendall(f"{head}\r\n\r\n".encode() + image[:9])
        server.ok("GET", "/v1/health")  # So that the worker is there to get the signal too.
        os.killpg(server.process.pid, signal.SIGTERM)
        client.sendall(image[9:])
        assert json.loads(client.makefile("rb").read().partition(b"\r\n\r\n")[2]) == {"added": 1}
        assert server.process.wait(60) == 0
    with serving(path) as server:
        server.ok("PATCH", "/v1/classes?label=w", json={"label": "kept"})
        os.killpg(server.process.pid, signal.SIGKILL)
    assert fewvit.Index(path).info()["classes"]["kept"] == 1


def test_ctrl_c_while_the_workers_start_ends_cleanly(saved_index, tmp_path):
    with serving(shutil.copy(saved_index, tmp_path)) as server, ThreadPoolExecutor(1) as pool:
        renamed = pool.submit(server.ok, "PATCH", "/v1/classes?label=a", json={"label": "ay"})
        until(lambda: renamed.done() or '"edits"} 1.0' in server.get("/metrics").text)
        server.ok("POST", "/v1/tuning")
        os.killpg(server.process.pid, signal.SIGINT)
        assert renamed.result() == {} and server.process.wait(60) == 0


def test_without_torch_or_collect_it_answers_and_stores_nothing(saved_index, tmp_path):
    blocked, empty = tmp_path / "blocked", tmp_path / "empty"
    blocked.mkdir(), empty.mkdir()
    for name in ("torch", "timm", "sklearn", "scipy", "faiss", "onnx", "filelock"):
        (blocked / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    path = shutil.copy(saved_index, tmp_path)
    places = dict.fromkeys(["FEWVIT_CACHE", "TMPDIR"], str(empty))
    with serving(path, PYTHONPATH=str(blocked), **places) as server:
        large = [("images", ("large.png", png("w") + bytes(2**21)))]
        assert server.ok("POST", "/v1/predict?neighbours=2", files=large)["results"][0]["unknown"]
        assert server.ok("GET", "/v1/health")["estimate"]
        assert (tmp_path / "shop.fv").read_bytes() == saved_index.read_bytes()
        assert server.ok("DELETE", "/v1/photos/1")["dropped"] == 1
    assert not list(empty.iterdir())


def test_a_missing_index_starts_empty(real_data, tmp_path):
    with serving(tmp_path / "new.fv") as server:
        assert "Starting an empty index" in server.log and server.counts() == {}
        assert "no classes" in server.refusal(409, "POST", "/v1/predict", content=png("a"))
        hat, *_ = sorted((real_data / "clothing/train/hat").iterdir())
        server.ok("POST", "/v1/photos?label=hat", content=hat.read_bytes())
        assert server.ok("POST", "/v1/predict", content=png("a"))["results"][0]["label"] == "hat"
    facts = fewvit.Index(tmp_path / "new.fv").info()
    assert facts["keep_photos"] and "siglip2" in facts["backbone"]
    assert all("on drawings" in encoder["reason"] for encoder in facts["encoders"])


def send_folder(server, files):
    path = "/v1/uploads/" + server.ok("POST", "/v1/uploads", json={"labels": []})["upload"]
    server.ok("POST", f"{path}/files", files=[("files", each) for each in files])
    return path


def test_a_folder_comes_in_parts_and_its_bad_files_need_consent(server, photos):
    whole, before = png("w"), server.counts()
    rows = f"file,label,group\nx/a b.png,w,g\n{photos / 'a/00.png'},mine,\nhuge.png,w,"
    files = [("x%2Fa%20b.png", whole[:50]), ("x/a b.png", whole[50:]), ("l.csv", rows.encode())]
    path = send_folder(server, [*files, ("huge.png", encoded(Image.new("1", (6000, 6000)), "PNG"))])
    plan = server.ok("POST", f"{path}/plan")
    assert plan["classes"] == {"w": 1} and plan["has_bad"] and "fewvit-" not in str(plan)
    assert "huge.png, which is over the limit" in plan["warnings"][0]
    assert "skip_bad" in server.refusal(400, "POST", f"{path}/next")
    assert server.ok("POST", f"{path}/next", json={"skip_bad": True}) == {"left": 0}
    assert server.counts() == before and server.ok("POST", path) == {"added": 1}
    assert [photo["group"] for photo in server.index.list("w")] == ["g"]
    server.refusal(404, "POST", f"{path}/plan")


def test_an_uploaded_file_stays_in_its_folder_until_the_upload_ends(saved_index, tmp_path):
    (spool := tmp_path / "spool").mkdir()
    with serving(shutil.copy(saved_index, tmp_path), TMPDIR=str(spool)) as server:
        path = send_folder(server, [("train/a.png", png("a")), ("test/b.png", png("b"))])
        for name in ("../a.png", "%2Fa.png", "..%5Ca.png", "train"):
            server.refusal(400, "POST", f"{path}/files", files=[("files", (name, b"x"))])
        error = server.refusal(400, "POST", f"{path}/plan")
        assert "named like a split" in error and "--" not in error and str(spool) not in error
        assert len(list(spool.rglob("*.png"))) == 2
        server.ok("DELETE", path)
        until(lambda: not list(spool.glob("fewvit-*")))


def test_photos_whose_embedding_failed_are_handed_over_again():
    def overtaken(examples, backgrounds):
        raise StaleError("rebuilt")

    taken = []
    with closing(Folder(Limits())) as folder:
        folder.write([Upload("a/0.png", png("a"))])
        folder.plan(None)
        with pytest.raises(StaleError):
            folder.hand_over(False, overtaken)
        left = folder.hand_over(False, lambda some, _: Outcome(taken.extend(some), [])).value
    assert len(taken) == 1 and left == 0
