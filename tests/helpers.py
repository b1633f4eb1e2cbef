"""Made-up images and other things that tests share."""

import importlib.util
import os
import sqlite3
import subprocess
import sys
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fewvit.datasets.reading import accepted, read


def flags(settings):
    return [word for key, value in settings.items() for word in ("-o", f"{key}={value}")]


ROOT = Path(__file__).parent.parent
FEWVIT = [sys.executable, "-m", "fewvit"]
TINY = {"backbone": "scratch-vit", "size": 16, "patch": 4, "width": 32, "depth": 2}
TINY_FLAGS = [*flags(TINY)[2:], "--backbone", "scratch-vit"]
PLAIN_STEPS = TINY | {"optimizer": "sgd", "lr": 0.1, "amp": False, "val_share": 0, "clip": 0}

needs_learn2learn = pytest.mark.skipif(
    not os.environ.get("CI") and importlib.util.find_spec("learn2learn") is None,
    reason="learn2learn is not installed; `make test` installs it",
)
HEADS = ["protonet", "matching", "whitened", "ridge", "metric", "transfg", "multidigit"]
HEADS += ["simpleshot", "logistic", "bdcspn", "tim", "ptmap", "relation", "feat", "frn"]
HEADS += [pytest.param("anil", marks=needs_learn2learn)]


def picture(label, number=0, seed=0, noise=25):
    """A blotchy pattern that belongs to the label, with noise that belongs to the image."""
    code = zlib.crc32(label.encode())
    pattern = np.random.default_rng(code).uniform(0, 255, (2, 2, 3))
    noisy = pattern + np.random.default_rng([code, number, seed]).normal(0, noise, pattern.shape)
    return Image.fromarray(noisy.clip(0, 255).astype("uint8")).resize((24, 24))


def write_classes(folder, labels, each, **how):
    for label in labels:
        (folder / label).mkdir(parents=True, exist_ok=True)
        for number in range(each):
            picture(label, number, **how).save(folder / label / f"{number:02}.png")
    return folder


def probabilities(source, images):
    """Return each image's probabilities, in label order."""
    return np.array([[p for _, p in sorted(a.top)] for a in source.predict_many(images, top=99)])


def weights(model):
    return torch.cat([value.flatten().float() for value in model.state_dict().values()])


def process(*command, ok=True, **how):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=600, **how
    )
    assert (result.returncode == 0) == ok, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def state_of(index, queries):
    """Return all that a user can see of an index."""
    return index.list(), index.info(), list(index.predict_many(queries, top=99))


def cells(path, query):
    with closing(sqlite3.connect(path)) as database:
        return [value for (value,) in database.execute(query)]


def capped(*arguments, ok, megabytes=900, seconds=120):
    """Run a command under caps on its memory and its CPU time."""
    limits = f"ulimit -v {megabytes * 1000} && ulimit -t {seconds}"
    script = f'{limits} && OPENBLAS_NUM_THREADS=1 MALLOC_ARENA_MAX=1 exec "$@"'
    return process("sh", "-c", script, "sh", *FEWVIT, *arguments, ok=ok)


def load_examples(data, strict=True, label_column=None):
    """Read labels as a command would, without decoding the images."""
    return accepted(read(data, label_column), strict)
