"""What training gives a head, starting from a model, and the verdict."""

import json

import numpy as np
import pytest
import torch
from scipy import stats

import fewvit
from fewvit import FewvitError, Head
from fewvit.training import loop
from fewvit.training.validation import gain_interval
from helpers import PLAIN_STEPS, TINY, TINY_FLAGS, weights
from wrong_heads import WrongSign


class TwoTerms(Head):
    episodes = []

    def loss(self, episode):
        self.episodes.append(episode)
        return {"fit": super().loss(episode), "$size": 0.01 * episode.query.square().mean()}


class Summed(TwoTerms):
    def loss(self, episode):
        return sum(super().loss(episode).values())


def test_named_terms_are_summed_and_logged_and_episodes_know_their_progress(photos, tmp_path):
    TwoTerms.episodes.clear()
    named = fewvit.train(photos, tmp_path, head=TwoTerms, episodes=4, force=True, **PLAIN_STEPS)
    assert [episode.progress for episode in TwoTerms.episodes] == [0, 0.25, 0.5, 0.75]
    assert not any((episode.query_labels.diff() >= 0).all() for episode in TwoTerms.episodes)
    summed = fewvit.train(photos, head=Summed, episodes=4, **PLAIN_STEPS)
    assert torch.equal(weights(named), weights(summed))
    for line in map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()):
        assert line["loss"] == pytest.approx(line["terms"]["fit"] + line["terms"]["$size"])


def test_pretraining_and_then_meta_training_take_two_commands(photos, strangers, tmp_path, cli):
    first, second = tmp_path / "first", tmp_path / "second"
    short = ["--episodes", 2, "-o", "val_share=0"]
    cli("episode-train", photos, "--out", first, "--head", "transfg", *short, *TINY_FLAGS)
    command = ["episode-train", strangers, "--out", second, "--model", first, "--head", "feat"]
    assert "fixes size" in cli(*command, "-o", "size=32", ok=False).stderr
    assert "takes only the backbone" in cli(*command, *short, "-o", "lr=1e-12").stderr
    before, after = fewvit.Model.load(first), fewvit.Model.load(second)
    torch.testing.assert_close(weights(before.backbone), weights(after.backbone))
    assert after.spec.name == "feat" and after.settings.sampling == "episodes"
    warnings = cli("episode-eval", photos, "--model", second, "--episodes", 2).stderr
    assert "trained on 6 classes" in warnings and "trained on 48 images" in warnings


def test_a_head_goes_on_from_its_weights_where_they_fit(photos, strangers, caplog):
    parent = fewvit.train(photos, head="relation", hidden=5, episodes=3, **PLAIN_STEPS)
    was, still = weights(parent), {"head_lr": 1e-12, "episodes": 1, "val_share": 0}
    child = fewvit.train(strangers, model=parent, **still)
    torch.testing.assert_close(weights(child.head), weights(parent.head))
    assert torch.equal(weights(parent), was) and "afresh" not in caplog.text

    classifier = fewvit.train(photos, head="transfg", episodes=3, **PLAIN_STEPS)
    renamed = {f"new {label}": photos / label for label in "abcdef"}
    assert fewvit.train(renamed, model=classifier, **still).head.weight.abs().max() < 1e-9
    assert "starts afresh" in caplog.text


def test_a_run_from_a_model_resumes_without_the_flag(photos, model_folder, tmp_path, monkeypatch):
    whole = fewvit.train(photos, model=model_folder, episodes=6)
    update = loop.Loop._update

    def interrupted(self, progress):
        update(self, progress)
        self._signalled = self.run.episode == 3

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Loop, "_update", interrupted)
        fewvit.train(photos, tmp_path / "m", model=model_folder, episodes=6)
    other = fewvit.train(photos, model=model_folder, episodes=1, val_share=0)
    with pytest.raises(FewvitError, match="--model have changed"):
        fewvit.train(photos, tmp_path / "m", model=other, resume=True)
    resumed = fewvit.train(photos, tmp_path / "m", resume=True)
    assert torch.equal(weights(resumed), weights(whole))
    assert resumed.summary["gain_interval"] == whole.summary["gain_interval"]
    assert str(model_folder) not in (tmp_path / "m/model.json").read_text()


def test_the_verdicts_interval_is_the_paired_t_interval_when_images_are_many():
    rng = np.random.default_rng(0)
    before, after = rng.integers(2, size=(2, 500)).tolist()
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert gain_interval(before, after) == pytest.approx(expected, abs=1e-3)
    assert gain_interval([0, 0, 0], [1, 1, 1])[0] < 0


def test_a_gain_within_the_noise_is_not_called_help(photos, monkeypatch):
    scores = iter([[1.0] * 51 + [0.0] * 49, [0.0] * 46 + [1.0] * 54])
    monkeypatch.setattr(loop.Validator, "__call__", lambda _: next(scores))
    summary = fewvit.train(photos, head=WrongSign, episodes=2, validations=1, **TINY).summary
    assert "51.0% before, 54.0% after" in summary["verdict"]
    assert "no measurable difference" in summary["verdict"] and summary["gain_interval"][0] < 0
