"""An export answers a batch as its index does."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import fewvit
from fewvit.encoders.onnx_runtime import open_session
from helpers import TINY, picture

QUERIES = [picture(label, 30 + n, noise=20 * n) for label in "abcwxy" for n in range(4)]
QUERIES += [Image.new("RGB", (24, 24), colour) for colour in ("black", "white", "lime", "magenta")]


def require_same_answers(index, folder):
    config = fewvit.export(index, folder)
    size = config["width"], config["height"]
    pixels = np.stack([image.resize(size, Image.Resampling.BICUBIC) for image in QUERIES])
    session = open_session((folder / "model.onnx").read_bytes())
    names = ["probabilities", "familiarity", "unknown", "sure", "embedding"]
    probabilities, familiarity, unknown, sure, _ = found = session.run(names, {"pixels": pixels})
    answers = list(index.predict_many(QUERIES, top=99))
    expected = [[dict(answer.top)[label] for label in config["labels"]] for answer in answers]
    np.testing.assert_allclose(probabilities[:, 0], expected, atol=1e-3)
    np.testing.assert_allclose(familiarity, [a.familiarity for a in answers], 1e-3, 1e-4)
    assert unknown.tolist() == [bool(answer.unknown) for answer in answers]
    assert sure.tolist() == [bool(answer.sure) for answer in answers]
    for together, alone in zip(found, session.run(names, {"pixels": pixels[5:6]}), strict=True):
        assert np.array_equal(together[5:6], alone)
    return answers


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"precision": "int8"},
        {"shots": 1},
        {"any_angle": True},
        {"head": "matching"},
        {"head": "protonet"},
        {"head": "frn"},
    ],
    ids=json.dumps,
)
def test_an_export_gives_the_same_verdicts(how, photos, later, tmp_path):
    index = fewvit.Index.build(photos, tmp_path / "i.fv", **TINY | how)
    first = require_same_answers(index, tmp_path / "first")
    onnx.checker.check_model(tmp_path / "first/model.onnx")
    index.calibrate(later, keep=0.7, max_error=0.2)
    second = require_same_answers(index, tmp_path / "second")
    assert {a.unknown for a in first + second} == {a.sure for a in second} == {True, False}


def test_an_uncalibrated_export_calls_nothing_unknown(tmp_path):
    index = fewvit.Index.build({"a": picture("a")}, tmp_path / "i.fv", **TINY)
    assert {answer.unknown for answer in require_same_answers(index, tmp_path / "out")} == {None}
