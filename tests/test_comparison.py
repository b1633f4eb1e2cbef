"""`episode-eval` is fair: no figure depends on a rival, or on anything but the head."""

import csv
import io
import random
import shlex
import shutil

import numpy as np
import pytest
import torch

import fewvit
from fewvit import FewvitError, Head, Memory, class_means, episode_eval
from helpers import TINY, TINY_FLAGS, write_classes
from wrong_heads import Misspelt

RELATIVE = {"difference", "difference_interval"}


@pytest.fixture(scope="module")
def hard(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("hard"), "opqrstu", 12, noise=70)


def rows_of(data, *heads, **how):
    rows = episode_eval(data, heads=heads, **{"episodes": 30} | TINY | how)
    return [{key: row[key] for key in row.keys() - RELATIVE} for row in rows]


class Vandal(Head):
    def fit(self, embeddings, labels):
        memory = Memory(class_means(embeddings, labels))
        embeddings.zero_()
        labels.zero_()
        torch.rand(9)
        return memory


class Dice(Head):
    transductive = True

    def score(self, memory, queries):
        noise = torch.rand(len(queries), 5) + torch.tensor(np.random.rand(len(queries), 5))
        return noise + random.random() * torch.arange(5)


class Positions(Head):
    transductive = True

    def score(self, memory, queries):
        return torch.eye(5).repeat_interleave(len(queries) // 5, 0)


def test_a_row_is_the_same_alone_and_among_rivals(hard):
    heads = [Vandal, "protonet,patches=true", "protonet", Dice, "frn", "ridge,alpha=9", "relation"]
    together = rows_of(hard, *heads)
    assert together == [row for head in heads for row in rows_of(hard, head)]
    assert together[1]["scores"] != together[2]["scores"]
    assert together[1]["options"] == {"scale": None, "patches": True}


def test_a_shared_option_reaches_the_heads_that_take_it_unless_they_have_their_own(hard):
    rows = rows_of(hard, "protonet", "ridge", ("ridge", {"alpha": 3}), patches=True, alpha=2)
    assert rows == rows_of(hard, "protonet,patches=true", "ridge,alpha=2", "ridge,alpha=3")


def test_the_seed_reaches_heads(hard, model_folder):
    class Weights(Head):
        seen = []

        def setup(self, labels, shape):
            self.start = float(torch.rand(()))

        def fit(self, embeddings, labels):
            self.seen.append((self.start, random.random(), np.random.rand(), float(torch.rand(()))))
            return super().fit(embeddings, labels)

    firsts = []
    for seed in (0, 1, 0):
        Weights.seen.clear()
        episode_eval(hard, heads=[Weights], model=model_folder, episodes=2, seed=seed)
        firsts.append(Weights.seen[0])
    assert firsts[0] == firsts[2] and not set(firsts[0]) & set(firsts[1])


def test_position_says_nothing_of_a_querys_class(hard):
    assert rows_of(hard, Positions, episodes=100)[0]["accuracy"] == pytest.approx(0.2, abs=0.03)


def test_models_and_backbones_meet_the_same_episodes(hard, model_folder, tmp_path, cli):
    other = shutil.copytree(model_folder, tmp_path / "other")
    sources = ["--model", model_folder, "--model", other]
    sources += ["--backbone", "scratch-vit", "--backbone", "scratch-hybrid"]
    heads = ["--head", "protonet", "--head", "matching"]
    rows = cli("episode-eval", hard, *sources, *heads, "--episodes", 20, "--json").records
    assert [(row["model"], row["backbone"]) for row in rows[::2]] == [
        *((str(folder), "scratch-vit") for folder in (model_folder, other)),
        *((None, name) for name in ("scratch-vit", "scratch-hybrid")),
    ]
    assert rows[0]["scores"] == rows[2]["scores"] != rows[4]["scores"]
    best = max(rows, key=lambda row: row["accuracy"])
    for row in rows:
        gaps = np.subtract(row["scores"], best["scores"])
        margin = 1.96 * gaps.std(ddof=1) / 20**0.5
        assert row["difference_interval"] == pytest.approx(
            [gaps.mean() - margin, gaps.mean() + margin]
        )
        assert row["accuracy"] == pytest.approx(np.mean(row["scores"])) and row["seed"] == 0


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_one_bad_score_in_a_late_episode_stops_it(value, hard):
    class Late(Head):
        calls = 0

        def score(self, memory, queries):
            logits, self.calls = memory.logits(queries), self.calls + int(queries.any())
            logits[0, 0] = value if self.calls == 20 else 0
            return logits

    with pytest.raises(FewvitError, match="Late scores NaN or infinity"):
        rows_of(hard, Late)


def test_a_class_that_is_missing_in_a_late_episode_stops_it(hard):
    class Loses(Head):
        calls = 0

        def fit(self, embeddings, labels):
            self.calls += int(embeddings.any())
            return Memory(class_means(embeddings, labels)[: 4 if self.calls == 9 else 5])

    with pytest.raises(FewvitError, match="each of the classes"):
        rows_of(hard, Loses)


def test_a_head_is_heard_in_every_episode(hard, capsys):
    class Chatty(Head):
        def score(self, memory, queries):
            print("scoring")
            return memory.logits(queries)

    rows_of(hard, Chatty)
    assert capsys.readouterr().out.count("scoring") >= 30


def test_it_warns_of_what_flatters_or_spoils_a_figure(hard, model_folder, tmp_path):
    class Secret(Head):
        def score(self, memory, queries):
            return memory.logits(queries) - memory.logits(queries).mean(0)

    def warnings(data, head, **how):
        return " ".join(episode_eval(data, heads=[head], episodes=2, **how)[0]["warnings"])

    seen = warnings(model_folder.parent / "data", "protonet", model=model_folder)
    assert "trained on 6 classes" in seen and "trained on 30 images" in seen
    assert not warnings(hard, "protonet", model=model_folder)
    assert "never trained" in warnings(hard, "feat", model=model_folder, seed=3)
    assert "own `embed` is not used" in warnings(hard, "multidigit", model=model_folder)
    assert "meant to be `score`" in warnings(hard, Misspelt, **TINY)
    assert "transductive = True" in warnings(hard, Secret, **TINY)
    assert "--base holds 84 images" in warnings(hard, "simpleshot", base=hard, **TINY)
    trained = fewvit.train(
        model_folder.parent / "data", head="feat", episodes=2, val_share=0, **TINY
    )
    assert not warnings(hard, "feat", model=trained)


def test_base_prepares_a_copy_of_each_head(hard, photos, model_folder):
    class Centred(Head):
        def setup(self, labels, shape):
            self.register_buffer("centre", torch.zeros(shape.width))

        def prepare(self, embeddings, labels):
            self.centre += embeddings.mean(0)

        def embed(self, tokens):
            return torch.nn.functional.normalize(tokens.cls - self.centre)

    class FromRaw(Centred):
        def embed(self, tokens):
            return tokens.cls - self.centre

        def fit(self, embeddings, labels):
            return Memory(embeddings, labels, "cosine")

    plain, centred, early = (
        *rows_of(hard, "simpleshot"),
        *rows_of(hard, "simpleshot", FromRaw, base=photos),
    )
    assert plain["scores"] != centred["scores"] == early["scores"]
    assert centred["prepared"] and not plain["prepared"]
    model = fewvit.train(photos, head="simpleshot", episodes=1, **TINY)
    centre = model.head.centre.clone()
    episode_eval(hard, model=model, base=model_folder.parent / "data", episodes=2)
    assert torch.equal(model.head.centre, centre)


def test_imbalance_takes_away_what_balance_gave(tmp_path):
    data = write_classes(tmp_path, "opqrstu", 12, noise=35)
    even, uneven = (
        rows_of(data, "simpleshot", "ptmap", queries=8, imbalance=value, episodes=60)
        for value in (None, 0.5)
    )
    assert uneven[1]["accuracy"] < uneven[0]["accuracy"] - 0.05
    assert even[1]["accuracy"] > even[0]["accuracy"] and uneven[0]["mean_queries"] < 8


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["--shots", 1, "--shots", 5], "--shots is given more than once"),
        (["--head", "ridge", "-o", "alpha=1", "-o", "alpha=2"], "-o alpha is given more than once"),
        (["--head", "ridge,alpha=1,alpha=2"], "an option twice"),
        (["--head", "ridge,protonet"], "repeat --head"),
        (["--head", "ridge", "--head", "protonet,alpha=1"], "Unknown option 'alpha'"),
        (["--imbalance", 0], "--imbalance must be above 0"),
        (["--table", "md", "--json"], "not both"),
    ],
)
def test_a_mistake_is_named(words, why, hard, cli):
    assert why in cli("episode-eval", hard, *TINY_FLAGS, *words, ok=False).stderr


def test_other_commands_keep_the_last_flag_and_say_so(index, photos, cli):
    result = cli("predict", index.path, photos / "a/00.png", "--top", 1, "--top", 2, "--json")
    assert len(result.records[0]["top"]) == 2 and "--top is given more than once" in result.stderr


def test_a_table_keeps_text_as_text_and_makes_itself_again(
    hard, model_folder, tmp_path, monkeypatch, cli
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_folder, name := "=a_b|c & 5%")
    command = ["episode-eval", hard, "--model", name, "--head", "tim,alpha=2", "--head", "ridge"]
    command += ["--episodes", 5, "--imbalance", 2, "--seed", 4, "--table"]
    page, paper, sheet = (cli(*command, form).stdout for form in ("md", "tex", "csv"))
    assert (
        "| =a\\_b\\|c \\& 5% | tim,alpha=2 (transductive) |" in page and "not other photos" in page
    )
    assert "=a\\_b\\textbar{}c \\& 5\\% & ridge & " in paper
    first, _ = csv.DictReader(io.StringIO(sheet))
    assert first["model"] == f"'{name}" and '"alpha": 2.0' in first["options"]
    again = page.splitlines()[-1], paper.splitlines()[0].removeprefix("%"), first["command"]
    for text, line in zip((page, paper, sheet), again, strict=True):
        assert "--ways 5" in line and cli(*shlex.split(line)[1:]).stdout == text
