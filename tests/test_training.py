import json
import signal
import subprocess
import time

import numpy as np
import pytest
import torch
from PIL import Image

import fewvit
from fewvit.networks.vit import ViT
from fewvit.settings import Settings, resolve
from fewvit.training import loop, train
from fewvit.training.augment import augment
from fewvit.training.loop import rate_at
from helpers import (
    FEWVIT,
    PLAIN_STEPS,
    TINY,
    TINY_FLAGS,
    needs_learn2learn,
    picture,
    weights,
    write_classes,
)


def test_training_helps_on_held_out_classes_and_leaves_a_record(tmp_path):
    data = write_classes(tmp_path / "data", [f"c{i}" for i in range(30)], 6, noise=5)
    rng = np.random.default_rng(0)
    for path in sorted(data.rglob("*.png")):  # A colour cast, which training can learn to ignore.
        cast = np.asarray(Image.open(path)) / 2 + rng.uniform(0, 127, 3)
        Image.fromarray(cast.astype("uint8")).save(path)
    model = fewvit.train(
        data, tmp_path / "m", episodes=150, crop=1, mirror=False, jitter=0, val_share=0.3, **TINY
    )
    assert model.summary["after"] > model.summary["before"] and "helped" in model.summary["verdict"]
    assert len(model.labels) == 21
    log = [json.loads(line) for line in (tmp_path / "m/metrics.jsonl").read_text().splitlines()]
    assert model.summary["after"] == pytest.approx(
        max(line.get("accuracy", 0) for line in log), abs=0.07
    )
    assert sorted(path.suffix for path in (tmp_path / "m").iterdir()) == [
        ".json",
        ".jsonl",
        ".png",
        ".safetensors",
    ]
    assert torch.equal(weights(fewvit.Model.load(tmp_path / "m")), weights(model))


def test_the_best_checkpoint_is_kept_even_if_it_is_the_untrained_one(photos, monkeypatch):
    seen = []

    def falling(validator):
        seen.append(weights(validator._step.model))
        return [1 / len(seen)]

    monkeypatch.setattr(loop.Validator, "__call__", falling)
    model = fewvit.train(photos, episodes=5, **TINY)
    assert torch.equal(weights(model), seen[0]) and not torch.equal(seen[0], seen[-1])
    assert "did not help" in model.summary["verdict"]


@pytest.mark.parametrize(("last", "kept"), [(0.85, 0.85), (0.7, 0.9)])
def test_a_later_checkpoint_wins_within_the_standard_error(last, kept, photos, monkeypatch):
    accuracies = iter([0.5, 0.9, last])  # On 16 images, whose standard error at 0.9 is 0.075.
    monkeypatch.setattr(loop.Validator, "__call__", lambda _: [next(accuracies)])
    assert fewvit.train(photos, episodes=4, validations=2, **TINY).summary["after"] == kept


def interrupt_at(monkeypatch, episode):
    update = loop.Loop._update

    def interrupted(self, progress):
        update(self, progress)
        if self.run.episode == episode:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(loop.Loop, "_update", interrupted)


@pytest.mark.parametrize(
    "how",
    [
        {"backbone": "scratch-hybrid", "turns": True},
        {"train_blocks": 1, "optimizer": "sgd"},
        {"head": "metric", "loss": "ArcFaceLoss", "val_share": 0},
        {"head": "transfg"},
    ],
)
def test_resuming_after_ctrl_c_is_exact(how, photos, tmp_path, monkeypatch):
    how = TINY | {"episodes": 14} | how
    whole = fewvit.train(photos, **how)
    interrupt_at(monkeypatch, 9)
    with pytest.raises(KeyboardInterrupt):
        fewvit.train(photos, tmp_path, **how)
    with pytest.raises(fewvit.FewvitError, match="Add --resume"):
        fewvit.train(photos, tmp_path, **how)
    with pytest.raises(fewvit.FewvitError, match="seed was 0"):
        fewvit.train(photos, tmp_path, resume=True, seed=1)
    assert torch.equal(weights(fewvit.train(photos, tmp_path, resume=True)), weights(whole))


def test_resuming_refuses_other_images(photos, later, tmp_path, monkeypatch):
    interrupt_at(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        fewvit.train(photos, tmp_path, **TINY)
    with pytest.raises(fewvit.FewvitError, match="have changed"):
        fewvit.train(later, tmp_path, resume=True)


def test_minutes_are_one_budget_across_a_resume(photos, tmp_path, monkeypatch):
    now, update = [0.0], loop.Loop._update
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def one_second(self, progress):
        update(self, progress)
        now[0] += 1

    monkeypatch.setattr(loop.Loop, "_update", one_second)
    interrupt_at(monkeypatch, 12)
    with pytest.raises(KeyboardInterrupt):
        fewvit.train(photos, tmp_path, minutes=0.5, **TINY)
    now[0] += 1000
    summary = fewvit.train(photos, tmp_path, minutes=0.5, resume=True, **TINY).summary
    assert summary["episodes"] == summary["seconds"] == 30 - train.CLOSING_SECONDS


def test_resuming_after_a_real_kill_is_exact(photos, tmp_path):
    command = [*FEWVIT, "episode-train", photos, "--out", tmp_path, "--episodes", "80", *TINY_FLAGS]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as running:
        while not (tmp_path / "checkpoint.safetensors").exists() and running.poll() is None:
            time.sleep(0.01)
        running.kill()
    resumed = fewvit.train(photos, tmp_path, resume=True)
    assert torch.equal(weights(resumed), weights(fewvit.train(photos, episodes=80, **TINY)))


@pytest.mark.parametrize("head", ["protonet", "matching", "transfg"])
def test_chunks_give_the_gradients_of_the_whole_episode(head, photos):
    start, whole, chunked = (
        weights(fewvit.train(photos, head=head, episodes=2, **PLAIN_STEPS | how))
        for how in ({"lr": 1e-12}, {"chunk": 1000}, {"chunk": 5})
    )
    assert (whole - start).abs().max() > 2e-4
    torch.testing.assert_close(chunked, whole, atol=2e-6, rtol=0)


def test_a_frozen_trunk_runs_once_a_view_and_may_spill_to_disk(photos, monkeypatch):
    trunk, images = ViT.trunk, []
    monkeypatch.setattr(
        ViT, "trunk", lambda self, pixels: images.append(len(pixels)) or trunk(self, pixels)
    )
    how = TINY | {"train_blocks": 1, "views": 2, "episodes": 40, "val_share": 0}
    in_memory = fewvit.train(photos, **how)
    assert 48 < sum(images) <= 2 * 48 + 1  # One more finds the trunk's shape.
    monkeypatch.setattr("fewvit.training.photos.IN_MEMORY_BYTES", 0)
    assert torch.equal(weights(fewvit.train(photos, **how)), weights(in_memory))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"train_blocks": 0}, "would learn nothing"),
        ({"lr": 0}, "would learn nothing"),
        ({"ways": 1}, "teach nothing"),
        ({"lr": 1e30, "clip": 0, "optimizer": "sgd"}, "turned NaN"),
        ({"head": "whitened", "lr": 1e30, "episodes": 500}, "turned NaN"),
        ({"ways": 7}, "7-way episodes need 7 classes"),
        ({"shots": 8}, "Too small: a, b, c"),
        ({"lrr": 1}, "Did you mean 'lr'"),
        ({"fit": "squash"}, "stretch or pad or crop"),
        ({"minutes": 1}, "not both"),
        ({"recipe": "plate"}, "Did you mean 'plates'"),
        ({"device": "cuda:99"}, "no GPU 'cuda:99'"),
    ],
)
def test_a_hopeless_run_stops_and_says_why(how, message, photos, tmp_path):
    with pytest.raises(fewvit.FewvitError, match=message):
        fewvit.train(photos, tmp_path / "m", **TINY | {"episodes": 6} | how)
    assert not (tmp_path / "m/model.json").exists()


def test_defaults_shrink_to_small_data_and_name_what_is_left_out(tmp_path, caplog):
    write_classes(write_classes(tmp_path, "abc", 2), ["lonely"], 1)
    model = fewvit.train(tmp_path, episodes=2, strict=False, **TINY)
    assert model.labels == ["a", "b", "c"] and "lonely" in caplog.text
    with pytest.raises(fewvit.FewvitError, match="lonely"):
        fewvit.train(tmp_path, episodes=2, **TINY)


def test_flags_beat_the_recipe_which_beats_the_head():
    settings = resolve(
        {"lr": 1, "clip": 1, "seed": 1},
        {"clip": 2, "seed": 2, "minutes": 5},
        {"seed": 3, "episodes": 9},
    )
    assert (settings.lr, settings.clip, settings.seed, settings.minutes) == (1, 2, 3, None)


def test_the_rate_warms_up_and_then_follows_a_cosine():
    rates = [rate_at(progress, 0, Settings(warmup=0.2)) for progress in (0.1, 0.2, 0.6, 1)]
    assert rates == pytest.approx([0.5, 1, 0.5, 0], abs=1e-6)


def test_augmentation_is_seeded_and_can_be_switched_off():
    pixels = torch.tensor(np.stack([picture("a")] * 8))
    torch.testing.assert_close(
        augment(pixels, Settings(crop=1, jitter=0, mirror=False), 0),
        pixels.float(),
        atol=0.01,
        rtol=0,
    )
    wild = Settings(rotate=10, shift=0.1, skew=0.1, warp=0.1, blur=0.5, recolor=0.5)
    assert torch.equal(augment(pixels, wild, 1), augment(pixels, wild, 1))
    assert not torch.equal(augment(pixels, wild, 1), augment(pixels, wild, 2))


def tensor_dataset():
    images = np.stack([picture(str(i % 8), i) for i in range(40)])
    return torch.utils.data.TensorDataset(
        torch.tensor(images).permute(0, 3, 1, 2) / 255, torch.arange(40) % 8
    )


def test_a_torch_dataset_feeds_training():
    assert fewvit.train(tensor_dataset(), episodes=1, val_share=0, **TINY).labels == list(
        "01234567"
    )


@needs_learn2learn
def test_a_taskset_feeds_training_with_only_the_labels_that_it_allows():
    from learn2learn.data import MetaDataset, Taskset, transforms

    data = MetaDataset(tensor_dataset())
    draw = transforms.FusedNWaysKShots(data, 2, 2, filter_labels=[1, 3, 4, 6])
    tasks = Taskset(data, [draw, transforms.LoadData(data), transforms.RemapLabels(data)])
    model = fewvit.train(tasks, episodes=1, val_share=0, **TINY)
    assert model.labels == list("1346") and len(model.trained_on) == 20


def stopped_run(data, folder, monkeypatch, **how):
    with monkeypatch.context() as patch:
        interrupt_at(patch, 3)
        with pytest.raises(KeyboardInterrupt):
            fewvit.train(data, folder, **TINY | {"episodes": 6} | how)


@pytest.mark.parametrize(("first", "then"), [({"ways": 5}, {}), ({}, {"ways": 20, "queries": 2})])
def test_resuming_keeps_the_split_whichever_flags_are_repeated(
    first, then, photos, tmp_path, monkeypatch
):
    whole = fewvit.train(photos, episodes=6, **TINY | first)
    stopped_run(photos, tmp_path, monkeypatch, **first)
    resumed = fewvit.train(photos, tmp_path, resume=True, **then)
    assert (resumed.labels, resumed.trained_on) == (whole.labels, whole.trained_on)
    assert resumed.summary["verdict"] == whole.summary["verdict"]
    assert torch.equal(weights(resumed), weights(whole))


def test_a_finished_run_checks_what_it_is_resumed_with(photos, later, tmp_path):
    how = TINY | {"episodes": 2, "recipe": "demo", "turns": False}
    model = fewvit.train(photos, tmp_path, **how)
    assert torch.equal(weights(fewvit.train(photos, tmp_path, resume=True, **how)), weights(model))
    for data, options, message in [
        (later, {}, "have changed"),
        (tmp_path / "absent", {}, "absent"),
        (photos, {"lrr": 1}, "Did you mean 'lr'"),
        (photos, {"episodes": 9}, "episodes was 2"),
        (photos, {"head": "matching"}, "matching"),
    ]:
        with pytest.raises(fewvit.FewvitError, match=message):
            fewvit.train(data, tmp_path, resume=True, **options)
    manifest = json.loads((tmp_path / "model.json").read_text())
    del manifest["asked"]  # As the first release wrote it.
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    assert torch.equal(weights(fewvit.train(photos, tmp_path, resume=True, **how)), weights(model))


def test_a_damaged_checkpoint_never_resumes(photos, tmp_path, monkeypatch):
    stopped_run(photos, tmp_path, monkeypatch)
    path = tmp_path / "checkpoint.safetensors"
    sound = path.read_bytes()
    zeroed = [
        sound[:start] + bytes(64) + sound[start + 64 :]
        for start in np.linspace(0, len(sound) - 64, 12).astype(int)
    ]
    miscounted = sound.replace(b'episode\\": 3', b'episode\\": 5', 1)
    assert miscounted != sound
    for damaged in {*zeroed, miscounted, sound[:-9], bytes(len(sound))} - {sound}:
        path.write_bytes(damaged)
        with pytest.raises(fewvit.FewvitError, match="damaged"):
            fewvit.train(photos, tmp_path, resume=True)


def test_a_failed_run_leaves_the_old_model_and_its_log(photos, tmp_path):
    fewvit.train(photos, tmp_path, episodes=2, **TINY)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(fewvit.FewvitError, match="NaN"):
        fewvit.train(photos, tmp_path, force=True, **TINY, lr=1e30, clip=0, optimizer="sgd")
    assert all(path.read_bytes() == content for path, content in before.items())
    fewvit.train(photos, tmp_path, force=True, episodes=3, **TINY)
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["episode"] == 3


def after_each_episode(monkeypatch, action):
    loss = loop.Loop._loss
    monkeypatch.setattr(loop.Loop, "_loss", lambda self, n, at: (loss(self, n, at), action(n))[0])


def test_accumulating_keeps_to_either_budget(photos, monkeypatch, caplog):
    assert fewvit.train(photos, episodes=7, accumulate=5, **TINY).summary["episodes"] == 7
    seconds = []
    monkeypatch.setattr(time, "monotonic", lambda: float(len(seconds)))
    after_each_episode(monkeypatch, seconds.append)
    fewvit.train(photos, minutes=0.25, accumulate=1000, **TINY)
    assert len(seconds) <= 15 and "Lower -o accumulate" in caplog.text


@pytest.mark.parametrize("stop", [1, 6])
def test_a_signal_does_not_wait_for_the_update(stop, photos, tmp_path, monkeypatch):
    how, done = TINY | {"backbone": "scratch-hybrid", "episodes": 10, "accumulate": 5}, []
    with monkeypatch.context() as patch:
        after_each_episode(
            patch, lambda n: (done.append(n), n == stop and signal.raise_signal(signal.SIGTERM))
        )
        with pytest.raises(KeyboardInterrupt):
            fewvit.train(photos, tmp_path, **how)
    assert done[-1] == stop
    resumed = fewvit.train(photos, tmp_path, resume=True)
    assert torch.equal(weights(resumed), weights(fewvit.train(photos, **how)))
