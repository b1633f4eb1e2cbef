"""The conformance suite fails wrong heads, passes right ones, and says why."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import fewvit
import wrong_heads as wrong
from fewvit import Head, Memory, Reading, class_means
from fewvit.evaluation.conformance import suite
from fewvit.evaluation.conformance.suite import broken_rules, run_rules
from helpers import TINY_FLAGS

WRONG = [
    (wrong.Misspelt, "declarations", "meant to be `score`"),
    (wrong.OnlyForward, "declarations", "never calls `forward`"),
    (wrong.LayersInAList, "declarations", "ModuleList"),
    (wrong.FourWays, "many classes", "16 classes"),
    (wrong.EmptyAlone, "right before training", "single photo"),
    (wrong.NanLoss, "finite loss", "nan"),
    (wrong.Detached, "gradients reach the backbone", "detach"),
    (wrong.Uphill, "loss falls", "reverses the gradient"),
    (wrong.Nosy, "independent of batch neighbours", "`embed`"),
    (wrong.SecretlyTransductive, "independent of batch neighbours", "transductive = True"),
    (wrong.FirstOnly, "independent of support order", "not by position"),
    (wrong.ReadsPositions, "independent of query order", "no order"),
    (wrong.EvenShots, "uneven shots", "wrong_heads.py:"),
    (wrong.NeedsRivals, "one class", "division by zero"),
    (wrong.NanAtOneShot, "one shot", "variance of one value"),
    (wrong.ReadsTheTrunk, "cached = live", "views=0"),
    (wrong.ScoresItself, "index = evaluator", "`score`"),
    (wrong.Forgetful, "save and load", "buffers"),
    (wrong.PreparesNoBuffer, "save and load", "buffers"),
    (wrong.NeighboursMean, "right before training", "its own number"),
    (wrong.LastClassLost, "right before training", "its own number"),
    (wrong.Farthest, "right before training", "minus sign"),
    (wrong.IgnoresSupport, "right before training", "ignores the support"),
    (wrong.ConstantInEval, "right before training", "same vector in eval mode"),
    (wrong.LearnsOneNumbering, "right after training", "ignores the support"),
    (wrong.WrongSign, "right after training", "sign"),
    (wrong.WrongSignWithLayers, "right after training", "sign"),
    (wrong.TargetsByNumber, "right after training", "episode.classes"),
    (wrong.RunningMean, "no state between fits", "an earlier fit"),
    (wrong.KeepsSupportOnSelf, "no state between fits", "a later fit"),
    (wrong.ChangesSupport, "inputs unchanged", "`fit` changes its input"),
    (wrong.ChangesMemory, "inputs unchanged", "`score` changes the memory"),
    (wrong.ForgetsOffset, "centred alike", "`offset`"),
    (wrong.ForgetsBaseMean, "centred alike", "`offset`"),
    (wrong.ForgetsOffsetOfUnits, "centred alike", "`offset`"),
    (wrong.ForgetsOffsetInScore, "centred alike", "`offset`"),
    (wrong.AddsOffset, "centred alike", "`offset`"),
    (wrong.CentresQueriesAlone, "centred alike", "`offset`"),
    (wrong.AlwaysDropsOut, "steady score", "nn.Dropout"),
    (wrong.ScaleAsNumber, "gradients reach the head", "`log_scale` changes the loss"),
    (wrong.ScaleAsPlainTensor, "declarations", "nn.Parameter"),
]


@pytest.mark.parametrize(("head", "rule", "cause"), WRONG, ids=[case[0].__name__ for case in WRONG])
def test_a_wrong_head_fails_with_its_rule_and_cause(head, rule, cause, monkeypatch):
    monkeypatch.setattr(suite, "RULES", {rule: suite.RULES[rule]})
    with pytest.raises(AssertionError, match=f"\n{rule}: .*{cause}"):
        fewvit.check_head(head)


class RandomProbe(Head):
    """It draws from all three generators, and stops before it has forgotten its start."""

    def fit(self, embeddings, labels):
        features = nn.functional.normalize(embeddings.detach())
        targets = nn.functional.one_hot(labels).float()
        weights = torch.randn(targets.shape[1], features.shape[1]) * random.uniform(0.05, 0.1)
        weights += np.random.normal(0, 0.05)
        for _ in range(30):
            weights = weights - ((features @ weights.T).softmax(1) - targets).T @ features
        return Memory(weights, metric="dot", normalize=True)


class PlainComparator(Head):
    """It starts at chance, and learns slowly."""

    def setup(self, labels, shape):
        self.net = nn.Sequential(nn.Linear(2 * shape.width, 32), nn.ReLU(), nn.Linear(32, 1))

    def score(self, memory, queries):
        pairs = torch.broadcast_tensors(queries[:, None], memory.references[None])
        return self.net(torch.cat(pairs, dim=2))[..., 0]

    def loss(self, episode):
        logits = self.score(self.fit(episode.support, episode.support_labels), episode.query)
        targets = nn.functional.one_hot(episode.query_labels, len(episode.classes)).float()
        return nn.functional.mse_loss(logits.sigmoid(), targets)


class Careful(Head):
    """It centres both sides, shrinks its means, drops out in training, and has an idle weight."""

    def setup(self, labels, shape):
        self.dropout, self.idle = nn.Dropout(0.1), nn.Parameter(torch.ones(()))

    def prepare(self, embeddings, labels):
        self.register_buffer("largest", embeddings.topk(9, dim=0).values)

    def fit(self, embeddings, labels):
        centre = embeddings.mean(0)
        return Memory(0.8 * class_means(embeddings - centre, labels), offset=-centre)

    def score(self, memory, queries):
        return memory.logits(self.dropout(queries))


@pytest.mark.parametrize(
    ("head", "options"),
    [
        (type("Plain", (Head,), {}), {}),
        ("protonet", {"patches": True, "scale": 1}),
        ("protonet", {"fit": "ink"}),
        ("tim", {"alpha": 2}),
        ("matching", {"context": True}),
        (Careful, {}),
        (RandomProbe, {}),
        (PlainComparator, {}),
    ],
)
def test_a_right_head_passes(head, options):
    assert not any(run_rules(head, **options).values())


BUGGY = """\
import fewvit

class Buggy(fewvit.Head):
    def fit(self, embeddings, labels):
        print("fitting", len(labels))
        return self.helper(embeddings)

    def helper(self, embeddings):
        return embeddings @ embeddings
"""


def test_a_bug_is_reported_once_with_its_line_and_prints_are_heard(photos, tmp_path, cli):
    (file := tmp_path / "buggy.py").write_text(BUGGY)
    result = cli("heads", "check", f"{file}:Buggy", ok=False)
    assert result.output.count(f"fails in `fit`, at {file}:9: RuntimeError") == 1
    assert result.stdout.count("FAIL") == 1 and "breaks 1 rule:" in result.stderr
    assert "fitting 32" in result.stdout and "skip  one class" in result.stdout
    for command in (["episode-eval"], ["index", "build", "--out", tmp_path / "i.fv"]):
        result = cli(*command, photos, "--head", f"{file}:Buggy", *TINY_FLAGS, ok=False)
        assert f"{file}:9: RuntimeError" in result.stderr


def test_a_bug_on_import_or_in_setup_has_its_line_too(tmp_path, cli):
    (tmp_path / "early.py").write_text("import fewvit\nfewvit.Haed\n")
    assert "early.py:2: Attr" in cli("heads", "check", f"{tmp_path}/early.py:A", ok=False).stderr
    with pytest.raises(fewvit.FewvitError, match="must call super"):
        fewvit.check_head(type("Orphan", (Head,), {"__init__": lambda self: None}))
    text = "import fewvit\nclass A(fewvit.Head):\n    def setup(self, *_):\n        len(1)\n"
    (tmp_path / "late.py").write_text(text)
    assert "late.py:4: TypeError" in cli("heads", "check", f"{tmp_path}/late.py:A", ok=False).stderr


@pytest.mark.parametrize(
    ("method", "function", "wanted"),
    [
        ("embed", lambda self, tokens: tokens.patches, "images, width), not a float32 tensor"),
        ("embed", lambda self, tokens: None, "images, width), not None"),
        ("fit", lambda self, x, labels: class_means(x, labels), "a Memory, not a float32 tensor"),
        ("score", lambda self, m, q: m.logits(q).T, "(16 queries, 4 classes), not a"),
        ("score", lambda self, m, q: m.logits(q).argmax(1), "not a int64 tensor"),
        ("loss", lambda self, episode: episode.query.sum(1), "a scalar tensor, or a mapping"),
        ("loss", lambda self, episode: {"a": 1.0}, "not float"),
        ("loss", lambda self, episode: {}, "not dict"),
        ("decode", lambda self, x: x, "a Reading or None"),
        ("decode", lambda self, x: Reading(x, "ab"), "positions, 2 symbols)"),
    ],
)
def test_a_wrong_return_names_the_method_once(method, function, wanted):
    results = run_rules(type("Odd", (Head,), {method: function}))
    (problem,) = broken_rules(results).values()
    assert f"`{method}` must return" in problem and wanted in problem
