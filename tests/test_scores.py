"""The wider contract in an index: `score`, `Memory.extra`, `transductive` and `prepare`."""

import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import torch

import fewvit
from fewvit import FewvitError, Head, Index, Memory, class_means
from fewvit.heads import registry
from helpers import TINY, TINY_FLAGS, picture, probabilities, process
from serving import serving

STRANGER = """\
import torch
from fewvit import Head, Memory, class_means

class Manhattan(Head):
    '''Its references stand in no order, a trace freezes its loop, and its logits are relative.'''

    def fit(self, embeddings, labels):
        extra = {"spread": embeddings.std(0, correction=0) + 1e-3, "count": int(labels.max()) + 1}
        return Memory(embeddings.flip(0), labels.flip(0), extra=extra)

    def score(self, memory, queries):
        gaps = ((queries[:, None] - memory.references) / memory.extra["spread"]).abs().mean(2)
        classes = range(int(memory.extra["count"]))
        nearest = [gaps[:, memory.classes == c].amin(1) for c in classes]
        return (-torch.stack(nearest, 1)).log_softmax(1)
"""


@pytest.fixture
def stranger(tmp_path):
    (tmp_path / "stranger.py").write_text(STRANGER)
    return f"{tmp_path}/stranger.py:Manhattan"


def in_torch(index, head, images, folder):
    """Return the probabilities that the head gives, fitted on a folder of classes."""
    classes = sorted(path for path in folder.iterdir())
    parts = [torch.tensor(index.embed(path)) for path in classes]
    labels = torch.repeat_interleave(torch.tensor([len(part) for part in parts]))
    with torch.no_grad():
        logits = head.score(head.fit(torch.cat(parts), labels), torch.tensor(index.embed(images)))
    return (logits / index.info()["calibration"]["temperature"]).softmax(1).numpy()


def test_a_strangers_score_answers_after_every_edit(stranger, shop, later, strangers, tmp_path):
    index = Index.build(shop, tmp_path / "i.fv", head=stranger, **TINY)
    head = registry.find(stranger).load()()

    def require_same():
        assert index.info()["scoring"] == "graph"
        expected = in_torch(index, head, later, shop)
        np.testing.assert_allclose(probabilities(index, later), expected, atol=1e-3)

    require_same()
    index.add("w", shutil.copytree(strangers / "w", shop / "w"))
    require_same()
    index.drop(shop / "a/00.png")
    (shop / "a/00.png").unlink()
    require_same()
    index.remove("b")
    shutil.move(shop / "b", tmp_path)
    require_same()
    index.undo()
    shutil.move(tmp_path / "b", shop)
    require_same()
    index.rebuild()
    require_same()
    answers = list(index.predict_many(later, neighbours=2))
    assert answers == [index.predict(answer.path, neighbours=2) for answer in answers]
    assert index.review(later)[0]["paths"] and index.suspects() == []


def test_it_predicts_and_exports_without_torch_or_the_plugin(stranger, photos, tmp_path, cli):
    path, image = tmp_path / "i.fv", photos / "c/01.png"
    cli("index", "build", photos, "--out", path, "--head", stranger, *TINY_FLAGS)
    (tmp_path / "stranger.py").unlink()
    registry._registered.clear()
    code = "import sys, fewvit; sys.modules['torch'] = None; "
    code += f"print(fewvit.Index({str(path)!r}).predict({str(image)!r}).label)"
    assert process(sys.executable, "-c", code).stdout == "c\n"

    config = fewvit.export(path, tmp_path / "out")
    pixels = np.asarray(picture("c", 5).resize((16, 16)))
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    (found,) = session.run(["probabilities"], {"pixels": pixels[None]})
    expected = dict(Index(path).predict(pixels, top=9).top)
    assert dict(zip(config["labels"], found.ravel(), strict=True)) == pytest.approx(
        expected, abs=1e-4
    )
    assert config["own_score"] and "extra.spread" in np.load(tmp_path / "out/memory.npz")


def test_unknown_works_though_the_logits_say_only_which_is_closer(
    stranger, photos, later, strangers, tmp_path
):
    index = Index.build(photos, tmp_path / "i.fv", head=stranger, **TINY)
    for _ in range(2):
        figures = fewvit.evaluate(index, later, unknown=strangers)
        assert figures["known_kept"] > 0.85 and figures["auroc"] > 0.9
        assert figures["calibration_error"] < 0.15
        index.calibrate(later)


class Untraceable(Head):
    def score(self, memory, queries):
        return memory.logits(queries) * torch.linalg.svdvals(queries[:1])[0]


class Branching(Head):
    """A trace would keep the class that won for the traced photo."""

    def score(self, memory, queries):
        logits = memory.logits(queries)
        return logits + torch.eye(logits.shape[1])[logits.argmax(1).tolist()]


@pytest.mark.parametrize("kind", [Untraceable, Branching])
def test_where_tracing_fails_it_says_so_and_uses_torch(kind, photos, later, tmp_path, caplog):
    index = Index.build(photos, tmp_path / "i.fv", head=kind, **TINY)
    assert "will need torch" in caplog.text and index.info()["scoring"] == "torch"
    image = later / "d/03.png"
    expected = in_torch(index, kind(), image, photos)
    np.testing.assert_allclose(probabilities(index, [later / "a", image])[-1:], expected, atol=1e-4)
    with pytest.raises(FewvitError, match="does not export"):
        fewvit.export(index, tmp_path / "out")
    registry._registered.clear()
    with pytest.raises(FewvitError, match="Pass it with --head"):
        Index(index.path).predict(image)


class Patchwise(Head):
    """Its references are patches, so they are narrower than its embeddings."""

    def setup(self, labels, shape):
        self.width = shape.width

    def embed(self, tokens):
        return tokens.patches.flatten(1)

    def fit(self, embeddings, labels):
        patches = embeddings.reshape(-1, self.width)
        return Memory(patches, labels.repeat_interleave(len(patches) // len(labels)))

    def score(self, memory, queries):
        logits = memory.logits(queries.reshape(-1, self.width))
        return logits.reshape(len(queries), -1, logits.shape[1]).mean(1)


def test_a_head_that_embeds_and_scores_keeps_its_embedding_on_any_model(
    model_folder, photos, later, tmp_path
):
    built = Index.build(photos, tmp_path / "a.fv", model=model_folder, head=Patchwise)
    rebuilt = Index.build(photos, tmp_path / "b.fv", model=model_folder)
    rebuilt.rebuild(head=Patchwise)
    assert built.embed(picture("a")).shape == (1, 16 * 32)
    np.testing.assert_allclose(
        probabilities(built, later), probabilities(rebuilt, later), atol=1e-4
    )
    assert fewvit.evaluate(built, later)["accuracy"] > 0.8


@pytest.mark.parametrize("head", ["relation", "tim"])
def test_such_an_index_stays_exact(head, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("fewvit.gallery.fitting.LARGE", 2)
    assert not Index.build(photos, tmp_path / "i.fv", head=head, **TINY).info()["approximate"]


def test_an_index_of_a_score_head_may_empty_and_fill_again(photos, tmp_path):
    index = Index.create(tmp_path / "i.fv", head="frn", **TINY)
    index.add("a", photos / "a")
    index.remove("a")
    for label in "bc":
        index.add(label, photos / label)
    assert index.predict(picture("c", 20)).label == "c"


def test_answers_depend_on_each_other_only_together(photos, later, tmp_path, cli):
    index = Index.build(photos, tmp_path / "i.fv", head="ptmap", shots=2, **TINY)
    (tmp_path / "broken.png").write_text("no image")
    alone = list(index.predict_many(later, top=9))
    assert alone == [index.predict(answer.path, top=9) for answer in alone]

    head = registry.find("ptmap").load()()
    for label in "abcdef":
        shutil.copytree(
            photos / label, tmp_path / "two" / label, ignore=lambda _, names: sorted(names)[2:]
        )
    expected = in_torch(index, head, later, tmp_path / "two")
    command = "predict", index.path, tmp_path / "broken.png", later, "--together", "--top", 9
    broken, *joint = cli(*command, "--json", ok=False).records
    found = [[c["probability"] for c in sorted(a["top"], key=lambda c: c["label"])] for a in joint]
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert np.abs(found - probabilities(index, later)).max() > 0.01 and broken["error"]
    assert [answer["unknown"] for answer in joint] == [answer.unknown for answer in alone]

    files = [("images", path.read_bytes()) for path in sorted(later.glob("*/*"))]
    with serving(index.path, "--read-only") as server:
        served = server.post("/v1/predict?together=true", files=files).json()["results"]
    confidences = [answer["confidence"] for answer in joint]
    assert [answer["confidence"] for answer in served] == pytest.approx(confidences, abs=1e-4)


def test_together_says_when_it_changes_nothing(index, later, caplog):
    assert list(index.predict_many(later, together=True)) == list(index.predict_many(later))
    assert "--together changes nothing" in caplog.text
    index.rebuild(head="tim")
    assert next(index.predict_many(later / "c/00.png", together=True)).label == "c"
    assert "1 photo for 6 classes" in caplog.text


class BaseMeans(Head):
    """Its buffer is made in `prepare`, with a row for each base class."""

    def prepare(self, embeddings, labels):
        self.register_buffer("means", class_means(embeddings, labels))

    def fit(self, embeddings, labels):
        centre = self.means.mean(0) if hasattr(self, "means") else torch.zeros(())
        return Memory(class_means(embeddings, labels) - centre, metric="cosine", offset=-centre)


def test_training_prepares_and_the_statistics_reach_an_index(photos, strangers, tmp_path):
    fewvit.train(photos, tmp_path / "m", head=BaseMeans, episodes=2, val_share=0, amp=False, **TINY)
    model = fewvit.Model.load(tmp_path / "m")
    expected = np.stack([model.embed(photos / label).mean(0) for label in "abcdef"])
    np.testing.assert_allclose(model.head.means, expected, atol=1e-4)
    index = Index.build(strangers, tmp_path / "i.fv", model=tmp_path / "m")
    index.refit()
    found = probabilities(Index(index.path), photos)
    np.testing.assert_allclose(found, in_torch(index, model.head, photos, strangers), atol=1e-3)


def test_untrained_layers_are_named_and_cannot_be_widened(photos, tmp_path, caplog):
    with pytest.raises(FewvitError, match="widen the embedding"):
        Index.build(photos, tmp_path / "i.fv", head="relation", tune=True, **TINY)
    assert "never trained" in caplog.text
