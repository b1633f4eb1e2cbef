import shutil
import signal
import subprocess
import time
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import fewvit
from fewvit.building import trials as choosing
from fewvit.building import tuning
from fewvit.calibration import holdout
from fewvit.calibration.folds import Exposure
from fewvit.datasets.examples import Example
from fewvit.encoders import engine
from fewvit.heads.support import Support
from fewvit.images.decoding import content_hash, short
from fewvit.networks.model import unpack
from fewvit.outputs import TUNING, work_beside
from fewvit.store.connection import reading
from fewvit.store.memories import read_exposure
from fewvit.training import loop, tuner
from helpers import FEWVIT, TINY, flags, picture, probabilities

QUICK = TINY | {"crop": 1, "jitter": 0}


def cast(folder, labels, each, seed=0):
    """Each image has a colour cast, which hides its class until the weights learn to ignore it."""
    rng = np.random.default_rng(seed)
    for label in labels:
        (folder / label).mkdir(parents=True)
        for number in range(each):
            pixels = np.asarray(picture(label, number, seed, noise=5)) / 2 + rng.uniform(0, 127, 3)
            Image.fromarray(pixels.astype("uint8")).save(folder / label / f"{number:02}.png")
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cast")
    return cast(folder / "train", "abcd", 10), cast(folder / "test", "abcd", 30, seed=1)


@pytest.fixture(scope="module")
def built(data, tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "shop.fv"
    return fewvit.Index.build(data[0], path, tune=True, **QUICK, head="protonet")


@pytest.fixture
def tuned(built, tmp_path):
    return fewvit.Index(shutil.copy(built.path, tmp_path))


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(tuner, "FEWEST_STEPS", 6)
    monkeypatch.setattr(tuner, "EPOCHS", 1)


@pytest.fixture
def always_helps(short_runs, monkeypatch):
    monkeypatch.setattr(tuning, "best_of", lambda mixes: mixes[-1])


def stored(index, name):
    with reading(index.path) as reader:
        return unpack(reader.saved(name))


def test_it_helps_and_says_how_much(data, built, tmp_path, cli):
    plain = fewvit.Index.build(data[0], tmp_path / "plain.fv", **TINY, head="protonet")
    before, after = (fewvit.evaluate(index, data[1]) for index in (plain, built))
    assert after["accuracy"] > before["accuracy"] + 0.15 and after["known_kept"] > 0.85
    found = built.info()["tuning"]
    assert found.keys() >= {"photos", "share", "before", "after", "held_out", "added_since"}
    assert found["photos"] == found["held_out"] == 40 and plain.info()["tuning"] is None
    assert found["before"] < found["after"] == pytest.approx(after["accuracy"], abs=0.2)
    assert f"{found['before']:.0%} expected before" in cli("index", "info", built.path).stdout
    assert list(built.path.parent.iterdir()) == [built.path]


def test_where_it_does_not_help_the_index_is_the_untuned_one(
    data, short_runs, tmp_path, monkeypatch, cli
):
    monkeypatch.setattr(tuner.Tuner, "embed", lambda self: torch.ones(40, 32).cumsum(0).sin())
    plain = fewvit.Index.build(data[0], tmp_path / "plain.fv", **TINY)
    printed = cli("index", "build", data[0], "--out", tmp_path / "i.fv", "--tune", *flags(QUICK))
    assert "did not help" in printed.stdout and "Final run" not in printed.stderr
    index = fewvit.Index(tmp_path / "i.fv")
    assert np.array_equal(probabilities(index, data[1]), probabilities(plain, data[1]))
    assert index.info()["calibration"] == plain.info()["calibration"]


def test_a_mix_must_be_as_accurate_as_no_tuning():
    mixes = [
        choosing.Mix(0, 0, 0.8, 0.3, 9),
        choosing.Mix(1, 1, 0.7, 0.1, 9),
        choosing.Mix(2, 2, 0.8, 0.2, 9),
    ]
    assert choosing.best_of(mixes) is mixes[2] and choosing.best_of(mixes[:2]) is mixes[0]


@pytest.mark.parametrize(("error", "is_kept"), [(0.294, True), (0.299, False)])
def test_a_small_gain_is_kept_and_a_tiny_one_is_not(error, is_kept):
    mixes = [choosing.Mix(0, 0, 0.8, 0.3, 9), choosing.Mix(1, 1, 0.8, error, 9)]
    assert choosing.best_of(mixes) is mixes[is_kept]


def test_the_final_weights_take_a_larger_share_but_never_over_one():
    assert choosing.raised(choosing.Mix(0.25, 3, 0.8, 0.3, 9)) == choosing.Mix(0.5, 6, 0.8, 0.3, 9)
    assert max(choosing.SHARES) + choosing.RAISE == 1


def test_one_class_or_one_photo_each_still_builds(data, tmp_path, cli):
    for source in ([data[0], "--shots", 1], [cast(tmp_path / "one", "a", 5)]):
        build = ["index", "build", *source, "--out", tmp_path / "i.fv", "--force", "--tune"]
        assert "too few photos can be held out" in cli(*build, *flags(QUICK)).stdout


def test_no_trial_trains_on_what_it_is_judged_by(data, always_helps, tmp_path, monkeypatch):
    drawn, draw, train = [], tuner.Plan.draw, tuner.Tuner.train

    def noting(self, episode):
        drawn[-1].update((result := draw(self, episode)).query.tolist())
        return result

    monkeypatch.setattr(tuner.Plan, "draw", noting)
    monkeypatch.setattr(tuner.Tuner, "train", lambda *given: (drawn.append(set()), train(*given)))
    index = fewvit.Index.build(data[0], tmp_path / "i.fv", tune=True, **QUICK)
    with reading(index.path) as reader:
        trials = read_exposure(reader).trials
        assert all(read_exposure(reader).has_seen(photo.hash) for photo in reader.photos())
    for trial, rows in zip(trials, drawn[:-1], strict=True):
        assert rows == set(np.flatnonzero(~trial.held_out))
    assert sum(trial.held_out for trial in trials).tolist() == [1] * 40 and len(drawn[-1]) == 40


def test_the_index_takes_the_mean_of_the_runs(data, always_helps, tmp_path, monkeypatch):
    name, ends, train = "network.norm.weight", [], tuner.Tuner.train

    def noting(self, *given):
        train(self, *given)
        ends.append(self.weights()[f"backbone.{name}"])

    monkeypatch.setattr(tuner.Tuner, "train", noting)
    index = fewvit.Index.build(data[0], tmp_path / "i.fv", tune=True, **QUICK)
    kept = stored(index, "tuned").backbone.state_dict()[name]
    torch.testing.assert_close(kept, torch.stack(ends).mean(0))
    assert not torch.allclose(kept, ends[-1])


def test_an_edit_judges_no_photo_by_weights_that_saw_it(tuned, tmp_path, monkeypatch):
    queries, judge = [], holdout._judge
    monkeypatch.setattr(
        holdout, "_judge", lambda *given: (queries.extend(given[2]), judge(*given))[1]
    )
    tuned.add("e", cast(tmp_path / "new", "e", 5) / "e")
    judged = {vector.tobytes() for vector in queries}
    with reading(tuned.path) as reader:
        for photo in reader.photos():
            was_judged = reader.vectors([photo.id]).tobytes() in judged
            assert was_judged != read_exposure(reader).has_seen(photo.hash)
    facts = tuned.info()
    assert facts["calibration"]["images"] == 45 and facts["tuning"]["added_since"] == 5


def test_edits_that_cancel_leave_it_as_it_was(data, built, tuned):
    tuned.remove("a")
    assert tuned.info()["calibration"]["images"] == 30
    tuned.add("a", data[0] / "a")
    assert tuned.info()["calibration"] == built.info()["calibration"]
    assert np.array_equal(probabilities(tuned, data[1]), probabilities(built, data[1]))


def test_the_untuned_embedding_stays_and_frozen_blocks_run_once(data, always_helps, tmp_path):
    how, photo = TINY | {"depth": 4}, data[0] / "a/00.png"
    plain = fewvit.Index.build(data[0], tmp_path / "plain.fv", **how)
    index = fewvit.Index.build(data[0], tmp_path / "i.fv", tune=True, train_blocks=2, **how)
    branch = stored(index, "tuned").backbone
    assert len(branch.network.blocks) == branch.shared == 2
    with reading(index.path) as reader:
        nodes, (vector,) = (
            onnx.load_from_string(reader.blob("main/graph")).graph.node,
            reader.vectors([1]),
        )
        assert not reader.blob("tuned/graph")
    assert sum(node.op_type == "Gelu" for node in nodes) == 4 + 2
    np.testing.assert_allclose(vector[:, :32], plain.embed(photo), atol=1e-4)
    np.testing.assert_array_equal(vector, index.embed(photo))


def test_it_goes_with_names_views_and_another_backbone(data, siglip, always_helps, tmp_path):
    how = siglip | {"recipe": "accurate", "names": True, "tune_backbone": "scratch-vit"}
    index = fewvit.Index.build(data[0], tmp_path / "i.fv", tune=True, shots=4, **how)
    index.add("e", picture("e"))
    assert index.predict(picture("e")).label == "e" and index.info()["tuning"]["photos"] == 16
    fewvit.export(index, tmp_path / "onnx")
    assert fewvit.explain(index, picture("e"), tmp_path / "why.png").label == "e"


def test_beside_another_backbone_no_untuned_vector_is_computed_twice(
    siglip, always_helps, tmp_path, monkeypatch
):
    uncached, widths = cast(tmp_path / "photos", "abcd", 4, seed=7), []

    def noting(runner, encoders, make=engine.Runner.engine):
        real = make(runner, encoders)
        return replace(
            real, run=lambda pixels: widths.append(encoders[0].width) or real.run(pixels)
        )

    monkeypatch.setattr(engine.Runner, "engine", noting)
    how = siglip | {"recipe": "accurate", "tune_backbone": "scratch-vit", "precision": "fp32"}
    index = fewvit.Index.build(uncached, tmp_path / "i.fv", tune=True, **how)
    assert sorted(widths) == [74] * 16 * 4 + [128] * 16 * 4
    with reading(index.path) as reader:
        np.testing.assert_array_equal(reader.vectors([1])[0], index.embed(uncached / "a/00.png"))


def test_a_slow_backbone_leaves_time_to_tune(data, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "best_of", lambda mixes: mixes[-1])
    seconds, embed_pool = count_updates(monkeypatch), tuning.embed_pool
    monkeypatch.setattr(time, "monotonic", lambda: float(len(seconds)))
    monkeypatch.setattr(
        tuning, "embed_pool", lambda *given: (seconds.extend(range(100)), embed_pool(*given))[1]
    )
    fewvit.Index.build(data[0], tmp_path / "i.fv", tune=True, minutes=1, **QUICK)
    assert 38 <= len(seconds) - 100 <= 48


@pytest.mark.parametrize("recipe", sorted(fewvit.settings.recipe_files().keys() - {"accurate"}))
def test_any_recipe_tunes(recipe, data, always_helps, tmp_path):
    small = TINY | {"size": 16, "stride": 4, "backbone": "scratch-vit"}
    index = fewvit.Index.build(
        data[0], tmp_path / "i.fv", recipe=recipe, tune=True, shots=2, **small
    )
    assert index.info()["tuning"]["photos"] == 8


def test_a_given_model_is_left_as_it_is(data, model_folder, always_helps, tmp_path):
    model = fewvit.Model.load(model_folder)
    before = model.embed(data[0] / "a"), list(model.trained_on)
    index = fewvit.Index.build(data[0], tmp_path / "i.fv", model=model, tune=True)
    assert np.array_equal(model.embed(data[0] / "a"), before[0]) and model.trained_on == before[1]
    assert index.info()["tuning"]["photos"] == 40


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"minutes": 1}, "Add --tune"),
        ({"tune": True, "minutes": 0}, "minutes must be at least"),
        ({"tune": True, "ways": 5}, "only to episode-train"),
        ({"tune": True, "lr": 0}, "learn nothing"),
        ({"tune": "maybe"}, "true or false"),
    ],
)
def test_a_bad_request_says_why_and_leaves_nothing(how, message, data, tmp_path):
    with pytest.raises(fewvit.FewvitError, match=message):
        fewvit.Index.build(data[0], tmp_path / "i.fv", **TINY | how)
    assert not list(tmp_path.iterdir())


def test_diverging_is_an_error_that_keeps_the_old_index(data, tuned):
    old = tuned.path.read_bytes()
    with pytest.raises(fewvit.FewvitError, match="NaN"):
        fewvit.Index.build(data[0], tuned.path, force=True, tune=True, lr=1e30, **TINY)
    assert tuned.path.read_bytes() == old


def count_updates(monkeypatch, then=lambda count: None):
    updates, update = [], loop.Loop._update

    def counted(self, progress):
        update(self, progress)
        updates.append(progress)
        then(len(updates))

    monkeypatch.setattr(loop.Loop, "_update", counted)
    return updates


@pytest.mark.parametrize(("stop", "damage"), [(9, False), (33, False), (9, True)])
def test_the_same_command_resumes_exactly(stop, damage, data, always_helps, tmp_path, monkeypatch):
    def build(name):
        return fewvit.Index.build(data[0], tmp_path / name, tune=True, force=True, **QUICK)

    whole = build("whole.fv")
    old = fewvit.Index.build(data[1], tmp_path / "i.fv", **TINY).path.read_bytes()
    updates = count_updates(monkeypatch, lambda n: n == stop and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        build("i.fv")
    assert (tmp_path / "i.fv").read_bytes() == old
    for path in work_beside(tmp_path / "i.fv", TUNING).iterdir() if damage else ():
        path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    assert np.array_equal(probabilities(build("i.fv"), data[1]), probabilities(whole, data[1]))
    assert len(updates) == 6 * 6 + stop * damage
    assert sorted(path.name for path in tmp_path.iterdir()) == ["i.fv", "whole.fv"]


def test_other_photos_do_not_resume(data, always_helps, tmp_path, monkeypatch, caplog):
    updates = count_updates(monkeypatch, lambda n: n == 9 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fewvit.Index.build(data[0], tmp_path / "i.fv", tune=True, **QUICK)
    assert "same command again" in caplog.text
    fewvit.Index.build(data[1], tmp_path / "i.fv", tune=True, shots=10, **QUICK)
    assert len(updates) == 9 + 6 * 6


def test_it_resumes_after_a_real_kill(data, built, tmp_path, cli):
    build = ["index", "build", data[0], "--out", tmp_path / "i.fv", "--tune", "--head", "protonet"]
    build += flags(QUICK)
    with subprocess.Popen([*FEWVIT, *build], stderr=subprocess.PIPE, text=True) as running:
        next(line for line in running.stderr if "Trial 3" in line)
        running.kill()
    printed = cli(*build).stderr
    assert "Resuming" in printed and "Trial 2" not in printed
    assert fewvit.Index(tmp_path / "i.fv").info() == built.info()


def test_the_runs_share_the_minutes(data, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "best_of", lambda mixes: mixes[-1])
    seconds = count_updates(monkeypatch)
    monkeypatch.setattr(time, "monotonic", lambda: float(len(seconds)))
    fewvit.Index.build(data[0], tmp_path / "i.fv", tune=True, minutes=1, **QUICK)
    assert 50 <= len(seconds) <= 60


def test_a_large_gallery_is_sampled_evenly_by_class_and_group():
    examples = [Example(n, f"c{n % 20}", f"g{n % 20}-{n < 2000}") for n in range(2200)]
    drawn = choosing.draw_pool(examples, 1, 0)
    assert np.unique([e.group for e in drawn], return_counts=True)[1].tolist() == [3] * 40
    crowded = choosing.draw_pool([Example(n, f"c{n % 200}") for n in range(2000)], 1, 0)
    assert np.unique([e.label for e in crowded], return_counts=True)[1].tolist() == [5] * 24


def test_twins_and_groups_are_held_out_together():
    rng, classes = np.random.default_rng(0), np.arange(3).repeat(6)
    twins = rng.standard_normal((9, 16)).repeat(2, axis=0) + 0.01 * rng.standard_normal((18, 16))
    support = Support(twins, classes, [rng.bytes(32).hex() for _ in classes])
    masks = choosing.held_out_by_trial(support, Exposure())
    assert len(masks) == 3 and all(np.array_equal(mask[::2], mask[1::2]) for mask in masks)
    grouped = replace(support, groups=["monday", "friday"] * 9)
    masks = choosing.held_out_by_trial(grouped, Exposure())
    assert sorted(mask.tolist() for mask in masks) == [[False, True] * 9, [True, False] * 9]


def test_photos_beyond_the_sample_calibrate_it_themselves(
    data, always_helps, tmp_path, monkeypatch
):
    monkeypatch.setattr(choosing, "PHOTOS_A_MINUTE", 0)
    monkeypatch.setattr(choosing, "FEWEST_PHOTOS", 20)
    index = fewvit.Index.build(data[1], tmp_path / "i.fv", tune=True, **QUICK)
    facts = index.info()
    assert (facts["tuning"]["photos"], facts["calibration"]["images"]) == (20, 100)
    with reading(index.path) as reader:
        hashes = {short(content_hash(path)) for path in data[1].rglob("*.png")}
        assert read_exposure(reader).trained_on < hashes


def test_a_rebuild_keeps_the_tuning_or_says_that_it_does_not(tuned, data, model_folder, caplog):
    before = tuned.info(), probabilities(tuned, data[1]).tolist()
    tuned.rebuild()
    assert (tuned.info(), probabilities(tuned, data[1]).tolist()) == before
    tuned.rebuild(model=model_folder)
    assert tuned.info()["tuning"] is None and "Add --tune" in caplog.text


def test_tuning_again_starts_from_the_untuned_weights(tuned, data, always_helps, tmp_path):
    before = tuned.list()
    tuned.drop(data[0] / "a/00.png")
    tuned.add("d", data[1] / "d/00.png")
    tuned.rebuild(tune=True, crop=1, jitter=0)
    photos = [(data[p["id"] > len(before)] / p["path"], p["label"]) for p in tuned.list()]
    fresh = fewvit.Index.build(photos, tmp_path / "f.fv", tune=True, **QUICK, head="protonet")
    assert tuned.info() == fresh.info() and tuned.info()["tuning"]["added_since"] == 0
    assert probabilities(tuned, data[1]) == pytest.approx(probabilities(fresh, data[1]), abs=1e-5)


def test_weights_tuned_on_copies_are_known_to_have_seen_the_photos(always_helps, tmp_path):
    data = {label: [picture(label, n) for n in range(6)] for label in "abc"}
    index = fewvit.Index.build(data, tmp_path / "i.fv", keep_photos=True, **TINY)
    index.rebuild(tune=True)
    with reading(index.path) as reader:
        hashes, exposure = {p.hash[:16] for p in reader.photos()}, read_exposure(reader)
    assert exposure.trained_on == hashes == set(exposure.trials[0].photos)
    assert index.info()["calibration"]["kind"] == "enrolled"


def test_forgetting_takes_a_photo_out_of_the_trials(tuned):
    tuned.drop(1)
    before = tuned.info()
    tuned.forget()
    tuned.refit()
    with reading(tuned.path) as reader:
        assert {len(trial.tuned) for trial in read_exposure(reader).trials} == {39}
    assert tuned.info() == before
