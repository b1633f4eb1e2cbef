"""Who a server turns away, and what: the token, other sites, --read-only and the limits."""

import re
import shutil
import socket
import struct
import sys
import urllib.error
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from fewvit.store.connection import write_lock
from helpers import FEWVIT
from serving import SCHEMA, png, serving, until, uploads

TOKEN, TILL = "a-long-token-for-tests", "another-for-a-till"
ROUTES = [
    (method.upper(), path.replace("{id}", "1"))
    for path, methods in SCHEMA["paths"].items()
    for method in methods
    if path not in ("/", "/healthz")
] + [("GET", "/openapi.json")]
ANSWERING = {("POST", "/v1/predict"), ("POST", "/v1/detect")}
LIMITS = {"body_bytes": 2**18, "held_bytes": 2**19, "images": 3, "queue": 3, "body_seconds": 4}


@pytest.fixture(scope="module")
def guarded(saved_index):
    with serving(saved_index, "--read-only", token=TOKEN, FEWVIT_PREDICT_TOKEN=TILL) as server:
        yield server


@pytest.fixture(scope="module")
def limited_index(saved_index, tmp_path_factory):
    return Path(shutil.copy(saved_index, tmp_path_factory.mktemp("limited")))


@pytest.fixture(scope="module")
def limited(limited_index):
    with serving(limited_index, limits=LIMITS) as own:
        yield own


def test_every_route_but_the_shell_needs_the_token(guarded):
    for given in ["", "Bearer", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer é".encode()]:
        headers = {"Authorization": given}
        for method, path in ROUTES:
            guarded.refusal(401, method, path, params={"token": TOKEN}, headers=headers)
    for path in ("/", "/healthz", "/static/app.js"):
        response = guarded.get(path, headers={"Authorization": ""})
        assert response.is_success and "shop" not in response.text
    assert guarded.ok("GET", "/openapi.json")["security"] == [{"token": []}]
    assert guarded.get("/v1/photos/1/thumbnail").is_success and TOKEN not in guarded.log


def test_the_predict_token_gets_answers_and_no_enrolled_photo(guarded):
    till = {"Authorization": f"Bearer {TILL}"}
    for method, path in set(ROUTES) - ANSWERING:
        assert "only gets answers" in guarded.refusal(403, method, path, headers=till)
    ask = {"method": "POST", "path": "/v1/predict?neighbours=3", "content": png("a")}
    (whole,), (answer,) = (guarded.ok(**ask, headers=given)["results"] for given in ({}, till))
    assert whole.pop("nearest") and whole.pop("neighbours") and answer == whole


def test_behind_a_proxy_it_takes_its_public_name(guarded):
    public = {"Host": "shop.example", "Origin": "https://shop.example"}
    assert guarded.ok("POST", "/v1/predict", content=png("a"), headers=public)
    guarded.refusal(403, "GET", "/v1/classes", headers=public | {"Origin": "https://other.example"})


def test_read_only_refuses_every_edit(guarded, saved_index):
    before = saved_index.read_bytes()
    for method, path in set(ROUTES) - ANSWERING:
        if method != "GET":
            assert "read-only" in guarded.refusal(403, method, path, params={"label": "a"})
    assert (
        guarded.ok("POST", "/v1/predict", content=png("w")) and saved_index.read_bytes() == before
    )


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.example", "Origin": "http://other.example"},
        {"Host": "localhost.other.example"},
        {"Host": "[broken"},
    ],
    ids=str,
)
def test_another_site_can_neither_read_nor_edit(server, headers):
    for method, path in ROUTES:
        server.refusal(403, method, path, headers=headers)


def test_its_own_page_may_use_any_loopback_name(server):
    for host in ("localhost:8000", "127.0.0.1:9", "[::1]:8000"):
        assert server.ok("GET", "/v1/status", headers={"Host": host, "Origin": f"http://{host}"})
    assert server.get("/", headers={"Sec-Fetch-Site": "cross-site"}).is_success  # A link to it.


@pytest.mark.parametrize(
    ("flags", "token", "words"),
    [
        (["--host", "0.0.0.0"], "", "FEWVIT_TOKEN"),
        (["--host", "::"], " ", "FEWVIT_TOKEN"),
        (["--read-only"], "", "no index file"),
        (["--read-only", "--collect"], "", "cannot go with"),
        ([], "two words", "ASCII"),
        ([], TILL, "are the same"),
    ],
)
def test_it_refuses_to_start_unsafely(flags, token, words, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("FEWVIT_TOKEN", token)
    monkeypatch.setenv("FEWVIT_PREDICT_TOKEN", TILL if token == TILL else "")
    assert words in cli("serve", tmp_path / "new.fv", "--port", 0, *flags, ok=False).output
    assert not list(tmp_path.iterdir())


def test_a_taken_port_is_named(server, cli):
    assert "--port" in cli("serve", server.index.path, "--port", server.port, ok=False).output


def begun(server, length):
    """Send the head of a request, and no body."""
    client = socket.create_connection(("127.0.0.1", server.port))
    client.sendall(
        f"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()
    )
    return client


def claiming(side):
    """A PNG whose header says that it is so wide and high."""
    header = b"IHDR" + struct.pack(">II", side, side) + png("a")[24:29]
    return png("a")[:12] + header + struct.pack(">I", zlib.crc32(header)) + png("a")[33:]


def test_too_much_gets_413(limited):
    with begun(limited, 10**12) as client:
        assert b" 413 " in client.recv(100)
    assert "0.25 MB" in limited.refusal(
        413, "POST", "/v1/predict", content=iter([bytes(2**16)] * 9)
    )
    assert "1 MB" in limited.refusal(413, "POST", "/v1/photos/drop", json={"ids": [1] * 10**6})
    assert "3 images" in limited.refusal(413, "POST", "/v1/predict", files=uploads("a", 4))
    for side in (5001, 9000, 20_000, 100_000):
        large = [("images", ("large.png", claiming(side)))]
        for route in ("/v1/predict", "/v1/photos?label=a"):
            assert "large.png" in limited.refusal(413, "POST", route, files=large)
        first, second = limited.ok("POST", "/v1/predict", files=large + uploads("a"))["results"]
        assert "megapixels" in first["error"] and second["label"] == "a"


def test_a_client_that_sends_everything_first_still_sees_the_refusal(limited):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="413") as refusal:
        direct.open(f"{limited.url}/v1/predict", bytes(2**25))
    refusal.value.close()


def test_stalled_clients_hold_up_nobody(limited):
    with ExitStack() as stack:
        silent = [stack.enter_context(begun(limited, 2**18)) for _ in range(20)]
        assert limited.ok("POST", "/v1/predict", content=png("a"))
        for client in silent[:2]:  # These take all the room, and must give it up.
            client.sendall(bytes(2**18 - 1))
        until(lambda: limited.post("/v1/predict", content=png("a")).is_success, seconds=60)
        assert all(b" 408 " in client.recv(100) for client in silent[2:])


def test_a_backlog_of_edits_gets_429_and_holds_up_no_answer(limited, limited_index):
    def edit(number):
        return limited.patch("/v1/classes?label=a", json={"data": {"n": str(number)}})

    with ThreadPoolExecutor(3) as pool, write_lock(limited_index):
        waiting = pool.map(edit, range(3))
        until(lambda: '"edits"} 3.0' in limited.get("/metrics").text)
        refused = edit(3)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert limited.ok("POST", "/v1/predict", content=png("a"))
    assert all(response.is_success for response in waiting)


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the size of files with ulimit")
def test_with_a_full_disk_answers_go_on_and_an_edit_says_why_not(saved_index, tmp_path):
    capped = ["sh", "-c", 'ulimit -f 8 && exec "$@"', "sh", *FEWVIT]
    path = Path(shutil.copy(saved_index, tmp_path))
    with serving(path, "--collect", program=capped) as server:
        for _ in range(2):
            assert server.ok("POST", "/v1/predict", content=png("w"))["results"][0]["unknown"]
            added = server.post("/v1/photos?label=w", files=uploads("w", 9))
            for edit in (added, server.delete("/v1/photos/1")):
                assert edit.is_client_error and re.search("full|space", edit.text), edit.text
    assert path.read_bytes() == saved_index.read_bytes()
