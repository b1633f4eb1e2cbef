"""The few-shot heads, against their formulas and against other libraries."""

import sys

import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeClassifier
from torch.nn.functional import cross_entropy, normalize, one_hot

import fewvit
from fewvit.training.episodes import draw_episodes, right_answers
from fewvit_episodes import EpisodeSampler
from fewvit_heads import whitening
from fewvit_heads.anil import Anil
from fewvit_heads.matching import Matching
from fewvit_heads.metric import Metric
from fewvit_heads.protonet import ProtoNet
from fewvit_heads.ridge import Ridge
from fewvit_heads.whitened import Whitened
from helpers import HEADS, TINY, needs_learn2learn


def task(width=12, seed=0):
    torch.manual_seed(seed)
    labels = torch.tensor([0, 1, 2, 3] * 3 + [0, 0, 2])
    return torch.randn(4, width)[labels] + torch.randn(15, width), labels, torch.randn(7, width)


@pytest.mark.parametrize(
    "kind", [ProtoNet, Matching, Ridge, Whitened, pytest.param(Anil, marks=needs_learn2learn)]
)
@torch.no_grad()
def test_stacked_episodes_score_as_single_ones_do(kind, monkeypatch, capsys):
    monkeypatch.setattr("fewvit.training.episodes.VALUES_AT_ONCE", 1500)
    torch.manual_seed(0)
    labels, head = torch.arange(6).repeat(8), kind()
    embeddings = torch.randn(6, 10)[labels] + torch.randn(48, 10)
    sampler, expected = EpisodeSampler(list(map(str, labels.tolist())), (2, 4), (1, 2), 3), []
    for draw in (draws := draw_episodes(sampler, 40)):
        memory = head.fit(embeddings[draw.support], torch.tensor(draw.support_labels))
        named = memory.logits(embeddings[draw.query]).argmax(1).numpy()
        expected.append(np.mean(named == draw.query_labels))
    assert [right.mean() for right in right_answers(head, embeddings, draws)] == expected
    assert len(set(expected)) > 3 and capsys.readouterr() == ("", "")


@pytest.mark.parametrize("head", HEADS)
def test_every_built_in_head_keeps_the_contract(head):
    fewvit.check_head(head)


def test_protonet_matches_the_formula_and_easyfsl():
    from easyfsl.methods import PrototypicalNetworks

    support, labels, query = task()
    means = torch.stack([support[labels == c].mean(0) for c in range(4)])
    distances = (query[:, None] - means).square().sum(-1)
    head, answers = ProtoNet(scale=1), torch.arange(7) % 4
    torch.testing.assert_close(head.fit(support, labels).logits(query), -distances)
    loss = head.loss(fewvit.Episode(support, labels, query, answers, tuple("abcd")))
    torch.testing.assert_close(
        loss, (distances[range(7), answers] + (-distances).logsumexp(1)).mean()
    )
    peer = PrototypicalNetworks()
    peer.process_support_set(support, labels)
    torch.testing.assert_close(-peer(query).square(), -distances)  # easyfsl does not square them.
    assert torch.equal(
        ProtoNet().fit(support, labels).logits(query).argmax(1), peer(query).argmax(1)
    )


@needs_learn2learn
def test_protonet_matches_learn2learn():
    from learn2learn.nn import PrototypicalClassifier

    support, labels, query = task()
    expected = PrototypicalClassifier(support, labels)(query)
    torch.testing.assert_close(ProtoNet(scale=1).fit(support, labels).logits(query), expected)


def test_matching_sums_cosine_attention_by_class():
    support, labels, query = task()
    attention = (7 * torch.cosine_similarity(query[:, None], support[None], dim=-1)).softmax(1)
    logits = Matching(scale=7).fit(support, labels).logits(query * 30)
    torch.testing.assert_close(logits.softmax(1), attention @ one_hot(labels).float())


@pytest.mark.parametrize("width", [6, 40])
def test_ridge_matches_scikit_learn(width):
    support, labels, query = task(width)
    peer = RidgeClassifier(alpha=0.3).fit(normalize(support), labels)
    memory = Ridge(alpha=0.3).fit(support, labels)
    found = (memory.logits(query) / memory.scale).detach()
    np.testing.assert_allclose(found, peer.decision_function(normalize(query)), atol=1e-4)


def whitened_by_formula(support, labels, query, ridge, centre):
    means = fewvit.class_means(support, labels)
    residuals = support - means[labels]
    inverse = torch.linalg.inv(residuals.T @ residuals + ridge * torch.eye(support.shape[1]))
    root = torch.linalg.cholesky(inverse)
    return normalize((query - centre) @ root) @ normalize((means - centre) @ root).T


@pytest.mark.parametrize("block", [4, 999])
@pytest.mark.parametrize("width", [6, 40])
def test_whitened_matches_the_formula(width, block, monkeypatch):
    monkeypatch.setattr(whitening, "BLOCK", block)
    support, labels, query = task(width)
    features = normalize(support)
    mean_eigenvalue = (
        features - fewvit.class_means(features, labels)[labels]
    ).square().sum() / width
    expected = whitened_by_formula(
        features, labels, normalize(query), 0.5 * mean_eigenvalue, features.mean(0)
    )
    memory = Whitened(shrinkage=0.5).fit(support, labels)
    torch.testing.assert_close(memory.logits(query) / memory.scale, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("width", [6, 64], ids=["full rank", "wider than its images"])
def test_closed_form_leave_one_out_equals_refitting(width):
    support, labels, _ = task(width=width)
    features, ridge, margins = normalize(support), torch.tensor(0.2), []
    for row in range(len(labels)):
        rest = torch.arange(len(labels)) != row
        cosines = whitened_by_formula(
            features[rest], labels[rest], features[[row]], ridge, features.mean(0)
        )[0]
        margins.append(cosines[labels[row]] - cosines[torch.arange(4) != labels[row]].max())
    margins = torch.stack(margins)
    statistics = whitening.Support(support, labels)
    found = whitening.LeaveOneOut(statistics, *statistics.spectrum()).whitened(0.2)
    assert found == pytest.approx(
        torch.tanh(3 * margins / margins.abs().mean()).mean().item(), abs=1e-3
    )


def test_whitened_whitens_only_where_it_helps():
    torch.manual_seed(0)
    labels = torch.arange(10).repeat(8)
    clean = torch.randn(10, 64)[labels]
    nuisance = 3 * torch.randn(80, 3) @ torch.randn(3, 64)
    support = clean + nuisance + 0.3 * torch.randn(80, 64)
    accuracy = {
        kind: (kind().fit(support[:50], labels[:50]).logits(support[50:]).argmax(1) == labels[50:])
        .float()
        .mean()
        for kind in (ProtoNet, Whitened)
    }
    assert accuracy[Whitened] > 0.9 > 0.6 > accuracy[ProtoNet]
    assert Whitened().fit(clean + 0.01 * torch.randn(80, 64), labels).weight is None


@needs_learn2learn
def test_anil_takes_plain_gradient_steps_and_differentiates_through_them():
    support, labels, query = task()
    support.requires_grad_()
    centre = normalize(support).mean(0)
    weights = torch.zeros(4, 12, requires_grad=True)
    for _ in range(3):
        loss = cross_entropy((normalize(support) - centre) @ weights.T, labels)
        weights = weights - 0.5 * 4 * torch.autograd.grad(loss, weights, create_graph=True)[0]
    expected = (normalize(query) - centre) @ weights.T
    memory = Anil(steps=3, inner_lr=0.5).fit(support, labels)
    found = memory.logits(query) / memory.scale
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), support) for x in (found, expected))
    )


def test_anil_without_learn2learn_prints_the_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "learn2learn.algorithms", None)
    with pytest.raises(fewvit.FewvitError, match=r"--build-option=build_ext learn2learn==0\.2\.0"):
        Anil()


def test_metric_uses_the_named_loss_and_miner():
    from pytorch_metric_learning import losses, miners

    support, labels, _ = task()
    head = Metric("TripletMarginLoss", "BatchHardMiner", loss_args="margin=0.3")
    head.setup(list("abcd"), fewvit.Shape(12, (1, 1)))
    expected = losses.TripletMarginLoss(margin=0.3)(
        support, labels, miners.BatchHardMiner()(support, labels)
    )
    episode = fewvit.Episode(support[:4], labels[:4], support[4:], labels[4:], tuple("abcd"))
    torch.testing.assert_close(head.loss(episode), expected)
    with pytest.raises(fewvit.FewvitError, match="Did you mean 'ArcFaceLoss'"):
        Metric("ArcfaceLos")
    with pytest.raises(fewvit.FewvitError, match="Cannot read"):
        Metric(loss_args="margin=print(1)")


@pytest.mark.parametrize("loss", ["ArcFaceLoss", "ProxyAnchorLoss"])
def test_a_loss_with_weights_is_optimised(loss, photos):
    one, more = (
        fewvit.train(photos, head="metric", loss=loss, episodes=n, val_share=0, **TINY)
        for n in (1, 3)
    )
    (first,), (second,) = one.head.parameters(), more.head.parameters()
    assert 6 in first.shape and not torch.equal(first, second)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dot"])
def test_numpy_and_torch_score_alike_even_at_a_large_scale(metric):
    support, labels, query = task()
    memory = fewvit.Memory(
        support, labels, metric, 300.0, torch.randn(15), True, torch.randn(12, 12), torch.randn(12)
    )
    expected = memory.logits(query)
    assert expected.isfinite().all()
    np.testing.assert_allclose(memory.numpy().logits(query.numpy()), expected, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("seed", range(12))
def test_whitened_fits_arrays_as_it_fits_tensors(seed):
    rng = np.random.default_rng(seed)
    shrinkage, width = [None, 1.0, 0.01][seed % 3], rng.choice([8, 70, 200])
    labels = rng.permutation(np.arange(4).repeat(rng.integers(1, [2, 4, 40, 90][seed % 4], 4)))
    centres, spread = rng.standard_normal((4, width)), np.geomspace(3, 0.1, width)
    support, queries = (
        (centres[own] + spread * rng.standard_normal((len(own), width))).astype("f4")
        for own in (labels, np.arange(4))
    )
    head = Whitened(shrinkage)
    state = {name: value.numpy() for name, value in head.state_dict().items()}
    ours = whitening.fit(support, labels, state, {"shrinkage": shrinkage}).logits(queries)
    theirs = head.fit(torch.tensor(support), torch.tensor(labels)).logits(torch.tensor(queries))
    assert ours.dtype == np.float32
    np.testing.assert_allclose(ours, theirs.detach(), atol=0.01)


@pytest.mark.parametrize("size", [1, 64, 65, 301])
def test_the_inverse_cholesky_factor_is_numpys(size):
    rows = np.random.default_rng(0).standard_normal((2 * size, size))
    matrix = rows.T @ rows + np.eye(size)
    expected = np.linalg.inv(np.linalg.cholesky(matrix)).T
    np.testing.assert_allclose(whitening.inverse_cholesky(matrix), expected, atol=1e-10)
