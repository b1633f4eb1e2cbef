"""Downloading a checkpoint, from a stand-in for the hub on this machine."""

import hashlib
import json
import os
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors.numpy
import transformers

from fewvit.encoders.checkpoint import Checkpoint
from fewvit.encoders.text import TextTower, tokenizer_of
from fewvit.settings import read_recipe, recipe_files
from helpers import FEWVIT, process
from siglip import HUB_NAME, save_siglip

PIECE = 2**15
FETCH = f"""
import sys
from fewvit import FewvitError
from fewvit.encoders import checkpoint
checkpoint.PIECE, checkpoint.RETRIES = {PIECE}, 0
try:
    print(checkpoint.Checkpoint.named("tiny/siglip").weights(sys.argv[1]))
except FewvitError as error:
    sys.exit(str(error))
"""


class Hub(BaseHTTPRequestHandler):
    """It serves one folder as every repository. Past its `allowance`, it sends no more weights."""

    def do_GET(self):
        hub, path = self.server, self.server.folder / self.path.rpartition("/")[2]
        hub.asked.append(self.path)
        data, headers = path.read_bytes() if path.is_file() else b"", {}
        status = 200 if data else 404
        if not data:
            headers["X-Error-Code"] = "EntryNotFound"
        elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            status, data = 206, data[int(span[1]) : int(span[2]) + 1]
        etag = hashlib.sha1(data).hexdigest()
        headers |= {"X-Repo-Commit": hub.revision, "ETag": etag, "Content-Length": len(data)}
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET" and path.suffix == ".safetensors":
            data = data[: max(0, hub.allowance - hub.sent)]
            hub.sent += len(data)
        self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    save_siglip(tmp_path / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.revision = tmp_path / "served", "a" * 40
        server.asked, server.sent, server.allowance = [], 0, 2**30
        server.whole = safetensors.numpy.load_file(server.folder / "model.safetensors")
        own = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        own |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        server.env = own | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def fetch(hub, tower, ok=True, **more):
    return process(sys.executable, "-c", FETCH, tower, ok=ok, env=hub.env | more)


def require_tower(hub, tower, result):
    """Return its size."""
    expected = {k: v for k, v in hub.whole.items() if k.startswith(f"{tower}_model.")}
    np.testing.assert_equal(safetensors.numpy.load_file(result.stdout.strip()), expected)
    return sum(tensor.nbytes for tensor in expected.values())


@pytest.mark.parametrize("tower", ["vision", "text"])
def test_only_the_tower_that_is_used_comes_down_and_only_once(tower, hub):
    size = require_tower(hub, tower, fetch(hub, tower))
    assert size <= hub.sent < size + PIECE
    hub.asked.clear()
    for offline in "01":
        require_tower(hub, tower, fetch(hub, tower, HF_HUB_OFFLINE=offline))
    assert not hub.asked


def test_a_download_that_was_cut_off_goes_on_where_it_ended(hub, tmp_path):
    hub.allowance = 8 * PIECE
    assert "run this again to go on" in fetch(hub, "vision", ok=False).stderr
    (partial,) = tmp_path.rglob("*.partial")
    with partial.open("ab") as file:
        file.write(b"a piece that a kill tore")
    kept, hub.sent, hub.allowance = partial.stat().st_size, 0, 2**30
    size = require_tower(hub, "vision", fetch(hub, "vision"))
    assert kept > PIECE and hub.sent < size - kept + 2 * PIECE and not partial.exists()


def test_with_no_network_and_no_copy_it_says_how_to_work_offline(hub):
    assert "hf download tiny/siglip" in fetch(hub, "vision", ok=False, HF_HUB_OFFLINE="1").stderr
    assert not hub.asked


def test_an_index_records_its_revision_and_keeps_to_it(hub, photos, tmp_path):
    def run(*arguments):
        return json.loads(process(*FEWVIT, "index", *arguments, "--json", env=hub.env).stdout)

    index = tmp_path / "i.fv"
    built = run("build", photos, "--out", index, "--backbone", "tiny/siglip", "-o", "size=32")
    assert built["encoders"][0]["revision"] == "a" * 40
    (main,) = tmp_path.rglob("refs/main")
    main.write_text(later := "b" * 40)  # As after `hf download`, once the model has changed.
    hub.revision = later
    hub.asked.clear()
    assert run("rebuild", index, "--names")["encoders"][0]["revision"] == "a" * 40
    assert hub.asked and all("a" * 40 in path for path in hub.asked)


def test_the_built_in_recipes_name_only_pinned_models(monkeypatch):
    monkeypatch.setattr(Checkpoint, "path", None)  # Asking the hub would fail.
    named = {
        value
        for recipe in map(read_recipe, recipe_files())
        for key, value in recipe.items()
        if key.endswith("backbone") and "/" in value
    }
    assert HUB_NAME in named and all(len(Checkpoint.named(name).revision) == 40 for name in named)


def test_a_text_tower_in_bfloat16_is_read(tmp_path):
    peer, texts = save_siglip(tmp_path / "exact"), ["ab", "a cab"]
    save_siglip(tmp_path / "half")
    peer.bfloat16().save_pretrained(tmp_path / "half")
    exact, half = (
        TextTower(Checkpoint.named(str(tmp_path / n))).embed(texts) for n in ("exact", "half")
    )
    assert 0 < np.abs(exact - half).max() < 0.1


def test_token_ids_equal_transformers(real_data):
    texts = ["a photo of hat.", "mjölk 3%", "绿茶", "", "  two  spaces", "<eos>", "long " * 99]
    peer = transformers.AutoTokenizer.from_pretrained(HUB_NAME, split_special_tokens=True)
    expected = peer(texts, padding="max_length", max_length=64, truncation=True).input_ids
    assert list(map(tokenizer_of(Checkpoint.named(HUB_NAME), 64), texts)) == expected
