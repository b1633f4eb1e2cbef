import json
import logging
import os
import shutil
from functools import cache
from pathlib import Path

import pytest
from click.testing import CliRunner

import fewvit
from fewvit.cli import main
from helpers import TINY, write_classes


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEWVIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def plain_logging():
    """Undo what the command line does to the logger."""
    logger = logging.getLogger("fewvit")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu(request):
    """Tests compare to the last bit, which a GPU's 16-bit sums cannot. test_gpu.py has its own."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.name != "test_gpu.py":
            patch.setattr("torch.cuda.device_count", lambda: 0)
            patch.setattr("torch.backends.mps.is_available", cache(lambda: False))
        yield


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    monkeypatch.setattr("fewvit.heads.registry._registered", {})


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Six classes of eight images."""
    return write_classes(tmp_path_factory.mktemp("photos"), "abcdef", 8)


@pytest.fixture(scope="session")
def later(tmp_path_factory):
    """Other images of the same six classes."""
    return write_classes(tmp_path_factory.mktemp("later"), "abcdef", 10, seed=1)


@pytest.fixture(scope="session")
def strangers(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("strangers"), "wxyz", 5)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    fewvit.train(
        write_classes(folder / "data", "ghijklmn", 5), folder / "model", episodes=10, **TINY
    )
    return folder / "model"


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    """The options that choose a tiny SigLIP."""
    from siglip import save_siglip

    folder = tmp_path_factory.mktemp("siglip")
    save_siglip(folder)
    return {"backbone": str(folder), "size": 32}


@pytest.fixture
def shop(photos, tmp_path):
    """A copy of the photos, for a test that changes them."""
    return shutil.copytree(photos, tmp_path / "shop")


@pytest.fixture
def index(tmp_path, photos):
    return fewvit.Index.build(photos, tmp_path / "shop.fv", **TINY)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FEWVIT_DATA"):
        pytest.skip("set FEWVIT_DATA to the folder of real images")
    return Path(os.environ["FEWVIT_DATA"])


@pytest.fixture
def cli():
    """Run a command in this process. Any traceback fails the test."""

    def run(*arguments, ok=True):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert (result.exit_code == 0) == ok, result.output
        if "--json" in arguments:
            result.records = [json.loads(line) for line in result.stdout.splitlines()]
        return result

    return run


@pytest.fixture(scope="session")
def saved_index(photos, tmp_path_factory):
    """Copy it before editing it."""
    out = tmp_path_factory.mktemp("saved") / "shop.fv"
    return fewvit.Index.build(photos, out, device="cpu", **TINY).path


@pytest.fixture(scope="session")
def running(saved_index, tmp_path_factory):
    from serving import serving

    path = Path(shutil.copy(saved_index, tmp_path_factory.mktemp("served")))
    with serving(path, "--collect") as server:
        server.index = fewvit.Index(path, device="cpu")
        yield server


@pytest.fixture
def server(running, saved_index):
    """One server with --collect serves most tests. Its `index` is as new for each."""
    from serving import restore

    restore(running.index.path, saved_index)
    return running


@pytest.fixture
def twins_allowed(monkeypatch):
    """An index of an earlier release may hold one photo in two classes."""
    monkeypatch.setattr("fewvit.datasets.vetting._conflicts", lambda *_: {})


@pytest.fixture(scope="session")
def boxed(tmp_path_factory):
    """Six scenes with objects of three classes, and one with none."""
    from scenes import write_scenes

    contents = ["abc", "aabc", "abbcc", "cba", "aabbcc", "bca", ""]
    return write_scenes(tmp_path_factory.mktemp("boxed"), contents)


@pytest.fixture(scope="session")
def saved_finder(boxed, tmp_path_factory):
    """Tests count exactly, so it is calibrated to call next to no known object unknown."""
    from scenes import QUICK, loose_crops

    out = tmp_path_factory.mktemp("finder") / "scenes.fv"
    index = fewvit.Index.build(boxed, out, device="cpu", **QUICK)
    index.calibrate(loose_crops("abc" * 8, seed=20), keep=0.9999)
    return out


@pytest.fixture
def finder(saved_finder, tmp_path):
    """An index of those scenes, which has learned to find their objects."""
    return fewvit.Index(shutil.copy(saved_finder, tmp_path), device="cpu")


@pytest.fixture(scope="session")
def saved_line(tmp_path_factory):
    """An index of twelve good parts, which lie in the folder `good` beside it."""
    from parts import write_parts

    good = write_parts(tmp_path_factory.mktemp("line") / "good", range(12))
    return fewvit.Index.build(good, good.with_name("line.fv"), device="cpu", **TINY).path


@pytest.fixture
def line(saved_line, tmp_path):
    return fewvit.Index(shutil.copy(saved_line, tmp_path))
