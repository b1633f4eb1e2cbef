import shutil
import sys

import numpy as np
import pytest
import torch

import fewvit
from fewvit.encoders import precision
from fewvit.store.connection import reading, write_lock
from helpers import HEADS, TINY, picture, probabilities, process


@pytest.mark.parametrize("head", HEADS)
def test_the_index_answers_as_the_evaluator_does(head, photos, later, tmp_path):
    model = fewvit.train(photos, head=head, episodes=2, **TINY)
    index = fewvit.Index.build(photos, tmp_path / "i.fv", model=model)
    support, query = (torch.tensor(model.embed(folder)) for folder in (photos, later))
    with torch.no_grad():
        memory = model.head.fit(support, torch.arange(6).repeat_interleave(8))
        logits = (
            memory.logits(query) if model.head.transductive else model.head.score(memory, query)
        )
    expected = (logits / index.info()["calibration"]["temperature"]).softmax(1)
    np.testing.assert_allclose(probabilities(index, later), expected, atol=5e-3)


def test_an_index_stands_alone(model_folder, photos, later, tmp_path):
    model, data = (
        shutil.copytree(model_folder, tmp_path / "m"),
        shutil.copytree(photos, tmp_path / "d"),
    )
    before = probabilities(fewvit.Index.build(data, tmp_path / "i.fv", model=model), later)
    shutil.rmtree(model)
    shutil.rmtree(data)
    moved = fewvit.Index((tmp_path / "i.fv").rename(tmp_path / "写真 #1?.fv"))
    assert np.array_equal(probabilities(moved, later), before)
    assert moved.add("new", picture("new")) == 1 and moved.info()["head"] == "protonet"


def test_one_class_one_image_and_a_large_top(tmp_path, caplog):
    index = fewvit.Index.build({"007": picture("a")}, tmp_path / "i.fv", **TINY)
    answer = index.predict(np.array(picture("b")), top=9)
    assert (answer.label, answer.unknown, len(answer.top)) == ("007", None, 1)
    assert index.info()["calibration"]["kind"] == "none" and "never says" in caplog.text
    index.remove("007")
    with pytest.raises(fewvit.FewvitError, match="has no classes"):
        index.predict(picture("a"))
    index.add("7", picture("b"))
    assert index.predict(picture("a")).label == "7"


def test_shots_take_the_first_by_name_and_nearest_is_an_enrolled_image(photos, tmp_path):
    index = fewvit.Index.build(photos, tmp_path / "i.fv", shots=2, **TINY)
    assert {answer.nearest[-6:] for answer in index.predict_many(photos)} == {"00.png", "01.png"}
    assert index.predict(photos / "c/01.png").nearest == "c/01.png"


def test_mistaken_edits_change_nothing(index, tmp_path):
    before = index.path.read_bytes()
    for edit, message in [
        (lambda: index.remove("aa"), "Did you mean 'a'"),
        (lambda: index.rename("a", "b"), "already has a class 'b'"),
        (lambda: index.rename("a", " "), "empty"),
        (lambda: index.add("x" * 1001, picture("x")), "limit of 1,000"),
        (lambda: index.add("x", tmp_path / "absent.jpg"), "absent.jpg"),
        (
            lambda: index.add("x", [picture("x"), tmp_path / "absent.jpg"], strict=True),
            "absent.jpg",
        ),
    ]:
        with pytest.raises(fewvit.FewvitError, match=message):
            edit()
    assert index.path.read_bytes() == before


@pytest.mark.parametrize(("noise", "expected"), [(0.01, "int8"), (0.2, "bf16"), (0.9, "fp32")])
def test_the_precision_goes_by_the_noise(noise, expected, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("FEWVIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(precision, "SMALL_GRAPH", 0)
    monkeypatch.setattr(precision, "MOST_LEFT", 9)
    monkeypatch.setattr(precision.Compiler, "_try", lambda *_: ((), noise))
    index = fewvit.Index.build(photos, tmp_path / "i.fv", **TINY)
    assert index.info()["precision"] == expected and index.predict(picture("a")).label == "a"


def test_int8_answers_do_not_depend_on_batch_neighbours(index, photos, later, tmp_path):
    small = fewvit.Index.build(photos, tmp_path / "int8.fv", precision="int8", **TINY)
    together = list(small.predict_many(later))
    assert together == [small.predict(answer.path) for answer in together]
    assert 0 < np.abs(probabilities(small, later) - probabilities(index, later)).mean() < 0.02


def test_predicting_imports_no_torch_and_asking_imports_nothing_heavy(index, photos):
    script = """if True:
        import sys
        from fewvit.cli import main
        main(["--help"], standalone_mode=False)
        main(["index", "info", sys.argv[1]], standalone_mode=False)
        assert not {"torch", "faiss", "onnxruntime", "openvino"} & set(sys.modules)
        main(["predict", *sys.argv[1:], "--device", "cpu"], standalone_mode=False)
        assert not {"torch", "timm", "fewvit_heads", "tqdm"} & set(sys.modules)
    """
    assert (
        "00.png  a" in process(sys.executable, "-c", script, index.path, photos / "a/00.png").stdout
    )


@pytest.mark.parametrize("given, expected", [({}, "20"), ({"OPENBLAS_THREAD_TIMEOUT": "7"}, "7")])
def test_idle_threads_are_told_to_sleep_before_numpy_starts_them(given, expected):
    script = "import fewvit, os, sys; print(os.environ['OPENBLAS_THREAD_TIMEOUT'], *sys.modules)"
    timeout, *modules = process(sys.executable, "-c", script, env=given).stdout.split()
    assert timeout == expected and "numpy" not in modules


def test_real_photos_with_the_fast_recipe(real_data, tmp_path):
    novel = real_data / "grocery/train/novel"
    names = ["Banana", "Cabbage", "Oatly-Oat-Milk"]
    data = {name: novel / name for name in names}
    index = fewvit.Index.build(data, tmp_path / "i.fv", shots=3, recipe="fast")
    assert [index.predict(novel / name / "10.jpg").label for name in names] == names
    with reading(index.path) as reader:
        revision, model = reader.revision, reader.description("main")
    with write_lock(index.path) as lock, lock.writing(revision) as writer:
        writer.put_description("main", model | {"pinned": "other"})
    with pytest.raises(fewvit.FewvitError, match=r"pretrained weights .* have changed"):
        fewvit.explain(index.path, novel / "Banana/10.jpg", tmp_path / "x.png")
    assert fewvit.Index(index.path).predict(novel / "Banana/10.jpg").label == "Banana"
