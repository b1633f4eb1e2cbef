"""Real servers for tests, each in a process of its own on a free port of this machine."""

import json
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import jsonschema

from fewvit.images.decoding import encoded
from fewvit.server.app import api
from helpers import FEWVIT, picture

SCHEMA = api().openapi()
WITH_LIMITS = """
import json, logging, sys
from pathlib import Path
from fewvit.server import app, settings
logging.basicConfig(level="INFO")
limits = settings.Limits(**json.loads(sys.argv[2]))
app.serve(settings.Settings(Path(sys.argv[1]), limits=limits), "127.0.0.1", 0)
"""


class Server(httpx.Client):
    """A client that also holds each answer against /openapi.json."""

    def __init__(self, process, log, token):
        self.process, self._log = process, log
        until(lambda: "Serving" in self.log or process.poll() is not None)
        assert process.poll() is None, self.log
        self.port = int(re.search(r"http://\S+:(\d+)", self.log)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        super().__init__(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=120,
            trust_env=False,
            event_hooks={"response": [require_as_described]},
        )

    @property
    def log(self):
        return self._log.read_text()

    def ok(self, method, path, **request):
        response = self.request(method, path, **request)
        assert response.is_success, response.text
        return response.json()

    def refusal(self, status, method, path, **request):
        response = self.request(method, path, **request)
        assert response.status_code == status, response.text
        return response.json()["error"]

    def counts(self):
        return {c["label"]: c["images"] for c in self.ok("GET", "/v1/classes")["classes"]}


def require_as_described(response):
    response.read()
    path = re.sub(r"/-?\d+(?=/|$)", "/{id}", response.request.url.path)
    path = re.sub(r"(?<=^/v1/uploads/)[^/]+", "{upload}", path)
    if operation := SCHEMA["paths"].get(path, {}).get(response.request.method.lower()):
        status = "4XX" if response.is_client_error else str(response.status_code)
        kind = response.headers["content-type"].partition(";")[0]
        described = operation["responses"][status]["content"][kind]
        if kind == "application/json":
            schema = described["schema"] | {"components": SCHEMA["components"]}
            jsonschema.Draft202012Validator(schema).validate(response.json())


@contextmanager
def serving(index, *flags, token="", limits=None, program=FEWVIT, **environment):
    command = [*program, "serve", index, "--port", 0, *flags]
    if limits:
        command = [sys.executable, "-c", WITH_LIMITS, index, json.dumps(limits)]
    variables = os.environ | {"FEWVIT_TOKEN": token, "FEWVIT_PREDICT_TOKEN": ""}
    variables |= {"CUDA_VISIBLE_DEVICES": ""} | environment
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=variables, start_new_session=True
        )
        try:
            with closing(Server(process, Path(log.name), token)) as server:
                yield server
        finally:
            process.terminate()
            process.wait(60)
        assert "Traceback" not in Path(log.name).read_text(), Path(log.name).read_text()


def until(holds, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := holds()):
        assert time.monotonic() < deadline, "It never came true."
        time.sleep(0.05)
    return result


def restore(index, saved):
    """Put a saved state back under a server that is running, which is quicker than a new one."""
    with closing(sqlite3.connect(saved)) as source, closing(sqlite3.connect(index)) as target:
        source.backup(target)


def png(label, number=0, seed=9):
    return encoded(picture(label, number, seed), "PNG")


def uploads(label, count=1):
    return [("images", (f"{label}{n}.png", png(label, n))) for n in range(count)]
