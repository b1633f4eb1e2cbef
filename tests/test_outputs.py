"""export and explain."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import fewvit
from fewvit.encoders.onnx_runtime import load_onnxruntime, open_session
from helpers import HEADS, TINY


@pytest.mark.parametrize("head", HEADS)
def test_an_export_answers_as_fewvit_does(head, photos, later, tmp_path):
    model = fewvit.train(photos, head=head, episodes=3, **TINY)
    index = fewvit.Index.build(photos, tmp_path / "i.fv", model=model)
    index.remove("b")
    index.add("b", photos / "b/00.png")  # Classes of uneven size.
    image = Image.open(later / "c/00.png")
    for source in (index, model):
        fewvit.export(source, tmp_path / "out", force=True)
        config = json.loads((tmp_path / "out/config.json").read_text())
        pixels = np.array(image.resize((config["width"], config["height"])))[None]
        outputs = open_session((tmp_path / "out/model.onnx").read_bytes()).run(
            None, {"pixels": pixels}
        )
        np.testing.assert_allclose(outputs[0], model.embed(image), atol=1e-4)
        assert (tmp_path / "out/memory.npz").exists() == (source is index)
        if source is index or head in ("transfg", "multidigit"):
            found = dict(zip(config["labels"], outputs[1][0, 0].tolist(), strict=True))
            assert found == pytest.approx(dict(source.predict(image, top=99).top), abs=1e-3)


def test_an_int8_export_needs_no_session_option_on_any_cpu(photos, later, tmp_path):
    """Products of unsigned with signed bytes are the ones that overflow without VNNI."""
    index = fewvit.Index.build(photos, tmp_path / "i.fv", precision="int8", **TINY)
    config, image = fewvit.export(index, tmp_path / "out"), Image.open(later / "c/00.png")
    (scan,) = onnx.load(path := tmp_path / "out/model.onnx").graph.node
    graph = onnx.helper.get_node_attr_value(scan, "body")
    kinds = {tensor.data_type for tensor in graph.initializer}
    assert onnx.TensorProto.UINT8 in kinds and onnx.TensorProto.INT8 not in kinds
    pixels = np.array(image.resize((config["width"], config["height"])))[None]
    (found,) = load_onnxruntime().InferenceSession(path).run(["probabilities"], {"pixels": pixels})
    expected = dict(index.predict(image, top=99).top)
    assert found[0, 0] == pytest.approx([expected[label] for label in config["labels"]], abs=1e-3)


@pytest.mark.parametrize(
    ("head", "indexed", "titles"),
    [
        ("protonet", False, []),
        ("protonet", True, ["Enrolled: a"]),
        ("transfg", False, ["Chosen patches"]),
        ("multidigit", False, ["Position 1"]),
    ],
)
def test_explain_draws_the_panels_of_each_head(
    head, indexed, titles, photos, tmp_path, monkeypatch
):
    from fewvit.evaluation import explain

    draw, drawn = explain._draw, []
    monkeypatch.setattr(
        explain,
        "_draw",
        lambda title, panels, *rest: drawn.extend(panels) or draw(title, panels, *rest),
    )
    source = fewvit.train(photos, head=head, episodes=1, stride=3, **TINY)
    source = fewvit.Index.build(photos, tmp_path / "i.fv", model=source) if indexed else source
    fewvit.explain(source, photos / "a/00.png", tmp_path / "why.png")
    assert [panel.title for panel in drawn][:3] == ["Input", "Attention", *titles]
    assert drawn[1].overlay.shape == (5, 5) and Image.open(tmp_path / "why.png").width > 300
