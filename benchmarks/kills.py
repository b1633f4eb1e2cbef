"""kill -9 at random moments of writing: python benchmarks/kills.py [KILLS]

Each victim is forked from this process, so that no time goes on imports. It announces each change
before it makes it. After the kill, the files must hold the announced state or the one before it.
"""

import json
import logging
import os
import random
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads do not survive a fork.

import numpy as np

import fewvit
from common import WORK, show
from fewvit.store.connection import reading
from fewvit.store.schema import FORMAT
from fewvit.training import checkpoint, loop

FOLDER = WORK / "kills"
INDEX, MODEL = FOLDER / "index.fv", FOLDER / "model"
JOURNAL = FOLDER / "index.fv-journal"
FORMATS = Path(__file__).parent.parent / "tests/formats"
NAMES = ("1/index.fv", "1/compressed.fv", "2/tuned-shared.fv", "2/private.fv")
RELEASED = [FORMATS / name for name in NAMES]
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # With a GPU in sight, torch cannot train after a fork.
TINY_MODEL: dict[str, Any] = {"backbone": "scratch-vit", "size": 16, "width": 32, "depth": 1}
TINY: dict[str, Any] = TINY_MODEL | {"device": "cpu"}
Changes = Iterator[tuple[Any, Callable[[], object]]]


def images(seed: int, number: int = 3) -> list[np.ndarray]:
    return list(np.random.default_rng(seed).integers(256, size=(number, 16, 16, 3), dtype=np.uint8))


def classes(start: int, number: int) -> dict[str, list[np.ndarray]]:
    return {f"c{i}": images(i) for i in range(start, start + number)}


def labels() -> list[str]:
    index = fewvit.Index(INDEX)
    answered = sorted(dict(index.predict(images(0)[0], top=9999).top))
    assert index.info()["classes"] == dict.fromkeys(answered, 3)
    return answered


def build() -> Changes:
    for step in count():
        data = classes(step, 3)
        yield sorted(data), partial(fewvit.Index.build, data, INDEX, force=True, **TINY)


def add() -> Changes:
    index = fewvit.Index(INDEX)
    for step in count(1000):
        yield sorted([*labels(), f"c{step}"]), partial(index.add, f"c{step}", images(step))


def remove() -> Changes:
    while len(now := labels()) > 1:
        yield now[1:], partial(fewvit.Index(INDEX).remove, now[0])


def migrate() -> Changes:
    """Each round's first edit migrates a fresh copy of an older file, which the state names."""
    for step in count():
        index = fewvit.Index(shutil.copy(RELEASED[step % len(RELEASED)], FOLDER / f"old-{step}.fv"))
        yield step, partial(index.rename, min(index.info()["classes"]), "renamed")


def contents(path: Path) -> tuple[int, Any]:
    """Return the format, and all else that a user sees, with labels left out."""
    index = fewvit.Index(path)
    info = index.info()
    assert ("renamed" in info["classes"]) == (info["format"] == FORMAT)
    answers = [(a.confidence, a.unknown, a.nearest) for a in index.predict_many(images(0))]
    info.pop("estimate")  # It names classes.
    return info.pop("format"), (sorted(info.pop("classes").values()), info, answers)


def kill_a_migration(delay: float, outcomes: Counter[str]) -> None:
    *done, last = kill_during(migrate, delay)
    path = FOLDER / f"old-{last}.fv"
    outcomes["migration left a journal"] += path.with_name(f"{path.name}-journal").exists()
    original = RELEASED[last % len(RELEASED)]
    found, state = contents(path)
    assert state == contents(original)[1]
    assert found == FORMAT or path.read_bytes() == original.read_bytes()
    assert found != FORMAT or b"Exif\0" not in path.read_bytes()
    assert all(contents(FOLDER / f"old-{step}.fv")[0] == FORMAT for step in done[-1:])
    outcomes[f"migration left format {found}"] += 1
    for leftover in FOLDER.glob("old-*"):
        leftover.unlink()


def upload(index: fewvit.Index) -> None:
    batch = index.batch(["c4"])
    for seed, label in enumerate(["c4", "new", "c4"], 100):
        batch.add(label, images(seed))
    batch.finish()


def collect_again(index: fewvit.Index) -> None:
    index.predict(STRANGER, collect=True)


STRANGER = np.zeros((16, 16, 3), np.uint8)
SYNCED = classes(0, 3) | classes(10, 30) | {"moved": images(7)}
UPKEEP: dict[str, Callable[[fewvit.Index], object]] = {
    "drop": lambda index: index.drop(range(10, 40)),
    "move": lambda index: index.move("new", range(10, 40)),
    "add as a move": lambda index: index.add("c4", images(5) + images(100)),
    "upload": upload,
    "collect again": collect_again,
    "accept": lambda index: index.accept("new", index.inbox()[0]["ids"]),
    "rename": lambda index: index.rename("c4", "new"),
    "merge": lambda index: index.merge("c4", "c5"),
    "set": lambda index: index.set("c4", {"sku": "007"}),
    "sync": lambda index: index.sync(SYNCED, prune=True),
    "undo": lambda index: index.undo(),
    "forget": lambda index: index.forget(),
    "rebuild": lambda index: index.rebuild(fit="crop", head="matching", **TINY_MODEL),
}


def all_of(path: Path) -> list[Any]:
    """Return what a user sees, the copies and corrections, and what each undo brings back."""
    index, seen = fewvit.Index(path), []
    while True:
        with reading(path) as reader:
            copies, edits = [reader.copy(photo) for photo in reader.photos()], reader.edit_ids()
            corrections = list(reader.corrections())
        answers = list(index.predict_many(images(0)))
        seen.append([index.list(), index.info(), index.inbox(), answers, copies, corrections])
        if not edits:
            return seen
        index.undo()


def kill_upkeep(name: str, lived_in: Path, kills: int, rng: random.Random) -> None:
    """Half of the kills fall anywhere in the edit, and half just after its journal appears."""

    def once() -> Changes:
        yield None, partial(UPKEEP[name], fewvit.Index(INDEX))

    shutil.copy(lived_in, INDEX)
    before = all_of(INDEX)
    index, began = fewvit.Index(shutil.copy(lived_in, INDEX)), time.monotonic()
    UPKEEP[name](index)
    seconds, after, outcomes = time.monotonic() - began, all_of(INDEX), Counter[str]()
    assert before != after
    for number in range(kills):
        shutil.copy(lived_in, INDEX)
        if number % 2:
            kill_during(once, rng.uniform(0, 0.01), after=JOURNAL)
        else:
            kill_during(once, rng.uniform(0, 1.5 * seconds))
        outcomes["left a journal"] += JOURNAL.exists()
        state = all_of(INDEX)
        assert state in (before, after), f"{name} left neither state"
        outcomes["new state" if state == after else "old state"] += 1
        JOURNAL.unlink(missing_ok=True)
    show(f"kill -9 during {name}, nothing lost", kills=kills, **outcomes)


def keep() -> float:
    labels()
    return fewvit.Index(INDEX).info()["calibration"]["keep"]


def calibrate() -> Changes:
    for step in count():
        share = 0.5 + step % 400 / 1000
        yield share, partial(fewvit.Index(INDEX).calibrate, {"c0": images(9999, 20)}, keep=share)


def weights(model: fewvit.Model) -> list[float]:
    return [value.double().sum().item() for value in model.state_dict().values()]


def train(**how: Any) -> fewvit.Model:
    return fewvit.train(classes(0, 6), episodes=25, validations=1, **TINY, **how)


def training() -> Changes:
    yield None, partial(train, out=MODEL)


def kill_during(
    changes: Callable[[], Changes], delay: float, after: Path | None = None
) -> list[Any]:
    """Return the states that the victim announced. The delay may wait for a file to appear."""
    reader, writer = os.pipe()
    if not (victim := os.fork()):
        try:
            for state, change in changes():
                os.write(writer, json.dumps(state).encode() + b"\n")
                change()
            time.sleep(60)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        first, deadline = pipe.readline(), time.monotonic() + 10
        while after and not after.exists() and time.monotonic() < deadline:
            time.sleep(0.0002)
        time.sleep(delay)
        os.kill(victim, signal.SIGKILL)
        assert os.waitpid(victim, 0)[1] == signal.SIGKILL, "the victim failed by itself"
        return [json.loads(line) for line in (first, *pipe)]


def main(kills: int) -> None:
    logging.getLogger("fewvit").setLevel(logging.ERROR)
    loop.CHECKPOINT_SECONDS = 0  # So that a kill is likely to land in the middle of one.
    shutil.rmtree(FOLDER, ignore_errors=True)
    pristine = fewvit.Index.build(classes(0, 30), FOLDER / "pristine.fv", **TINY).path
    uninterrupted, rng, outcomes = weights(train(out=MODEL)), random.Random(0), Counter[str]()
    for number in range(kills):
        changes = (build, add, remove, calibrate, migrate, training)[number % 6]
        if changes is migrate:
            kill_a_migration(rng.uniform(0, 0.1), outcomes)
            continue
        if changes is training:
            shutil.rmtree(MODEL)
            kill_during(training, rng.uniform(0, 0.6))
            outcomes["resumed from a checkpoint"] += (MODEL / checkpoint.NAME).exists()
            assert weights(train(out=MODEL, resume=True)) == uninterrupted
            continue
        shutil.copy(pristine, INDEX)
        read = keep if changes is calibrate else labels
        states = [read(), *kill_during(changes, rng.uniform(0, 0.3))]
        outcomes["left a journal"] += JOURNAL.exists()
        assert read() in states[-2:], f"{changes.__name__} lost an acknowledged change"
        outcomes["new state" if read() == states[-1] else "old state"] += 1
        JOURNAL.unlink(missing_ok=True)
    show("kill -9, nothing lost", kills=kills, **outcomes)
    lived_in = fewvit.Index.build(classes(0, 30), FOLDER / "lived-in.fv", keep_photos=True, **TINY)
    lived_in.remove("c0")
    lived_in.rename("c1", "renamed")
    lived_in.set("c3", {"sku": "003"})
    lived_in.move("c2", images(3)[0])
    lived_in.predict(STRANGER, collect=True)
    for name in UPKEEP:
        kill_upkeep(name, lived_in.path, kills // 8, rng)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 240)
