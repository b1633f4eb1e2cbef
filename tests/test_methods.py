"""The field's methods, against easyfsl on the same features or else against their formulas."""

import numpy as np
import pytest
import torch
from easyfsl import methods as peer
from easyfsl.modules import MultiHeadAttention
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close

import fewvit
from fewvit.training.episodes import draw_episodes, right_answers
from fewvit_episodes import EpisodeSampler
from fewvit_heads.bdcspn import BDCSPN
from fewvit_heads.feat import FEAT
from fewvit_heads.frn import FRN
from fewvit_heads.logistic import Logistic
from fewvit_heads.ptmap import PTMAP
from fewvit_heads.relation import Relation
from fewvit_heads.simpleshot import SimpleShot
from fewvit_heads.tim import TIM

WIDTH = 12
SHAPE = fewvit.Shape(WIDTH, (4, 4))
LABELS = torch.tensor([0, 1, 2, 3] * 2 + [0, 0, 2])
TRUTHS = torch.arange(4).repeat(5)


@pytest.fixture(params=range(3))
def task(request):
    """A support and its queries, with signed values and a part that all share."""
    torch.manual_seed(request.param)
    centres = torch.randn(4, WIDTH) + torch.randn(WIDTH)
    return [centres[labels] + torch.randn(len(labels), WIDTH) for labels in (LABELS, TRUTHS)]


def ours(head, support, queries):
    return head.score(head.fit(support, LABELS), queries).detach()


def theirs(method, support, queries):
    method.eval().process_support_set(support, LABELS)
    return method(queries).detach()


def test_simpleshot_matches_easyfsl(task):
    head, base = SimpleShot(scale=1), torch.randn(30, WIDTH) + 1
    assert_close(ours(head, *task), theirs(peer.SimpleShot(feature_normalization=2), *task))
    head.prepare(base, torch.arange(30) % 3)
    method = peer.SimpleShot(feature_centering=base.mean(0), feature_normalization=2)
    assert_close(ours(head, *task), theirs(method, *task))


def test_logistic_matches_scikit_learn(task):
    support, queries = task
    method = LogisticRegression(C=1 / 0.2, class_weight="balanced", tol=1e-9, max_iter=999)
    expected = method.fit(normalize(support).double(), LABELS).predict_proba(normalize(queries))
    np.testing.assert_allclose(ours(Logistic(alpha=0.2), *task).softmax(1), expected, atol=1e-3)


def test_bdcspn_matches_easyfsl(task):
    """easyfsl moves the queries to rectify but not to answer, so it gets them moved."""
    middle = torch.cat(task).mean(0)
    support, queries = (normalize(side - middle) for side in task)
    moved = queries + support.mean(0) - queries.mean(0)
    assert_close(ours(BDCSPN(scale=1), *task), theirs(peer.BDCSPN(), support, moved))


def test_tim_matches_easyfsl(task):
    method = peer.TIM(fine_tuning_lr=0.01, feature_normalization=2)
    found = ours(TIM(step_size=0.01, centre=False), *task)
    assert_close(found / 10, theirs(method, *task), atol=1e-4, rtol=0)
    assert (found - TIM().fit(task[0], LABELS).logits(task[1])).abs().max() > 1


def test_alpha_tim_follows_its_formula(task):
    def entropy(probabilities, alpha=3):
        return (1 - (probabilities**alpha).sum(-1)) / (alpha - 1)

    support, queries = (normalize(side - torch.cat(task).mean(0)) for side in task)
    vectors = fewvit.class_means(support, LABELS).requires_grad_()
    optimizer = torch.optim.Adam([vectors], lr=0.01)
    for _ in range(20):
        optimizer.zero_grad()
        answers = (10 * queries @ normalize(vectors).T).softmax(1)
        loss = cross_entropy(10 * support @ normalize(vectors).T, LABELS)
        (loss + entropy(answers).mean() - entropy(answers.mean(0))).backward()
        optimizer.step()
    found = ours(TIM(alpha=3, steps=20, step_size=0.01), *task)
    assert_close(found, 10 * queries @ normalize(vectors).T, atol=1e-3, rtol=0)


def test_ptmap_matches_easyfsl_on_positive_features(task):
    task = [normalize(side.abs()) / 4 for side in task]
    found = ours(PTMAP(power=0.5, centre=False, rounds=200), *task).softmax(1)
    assert_close(found, theirs(peer.PTMAP(), *task), atol=1e-3, rtol=0)


def test_ptmap_keeps_the_sign_of_signed_features(task):
    head = PTMAP(power=0.5)
    assert_close(ours(head, *task), ours(head, *(-side for side in task)))


def test_relation_matches_easyfsl_with_the_same_network(task):
    head = Relation(hidden=7, shortcut=False)
    head.setup([], SHAPE)
    nn.init.normal_(head.output.weight)
    parts = head.of_class, head.of_query, head.of_product

    class Joined(nn.Module):
        def forward(self, pairs):
            prototypes, queries = (WIDTH**0.5 * normalize(x) for x in pairs.flatten(1).chunk(2, 1))
            joined = torch.cat([prototypes, queries, prototypes * queries], dim=1)
            hidden = joined @ torch.cat([part.weight for part in parts], dim=1).T
            return head.output((hidden + sum(part.bias for part in parts)).relu())

    method = peer.RelationNetworks(feature_dimension=WIDTH, relation_module=Joined())
    maps = (normalize(side)[..., None, None] for side in task)
    assert_close(ours(head, *task), theirs(method, *maps))


def test_feat_matches_easyfsl_with_the_same_weights(task):
    head, attention = FEAT().eval(), MultiHeadAttention(1, WIDTH, WIDTH, WIDTH)
    head.setup([], SHAPE)
    projections = attention.w_qs, attention.w_ks, attention.w_vs
    head.project.weight.data = torch.cat([layer.weight for layer in projections])
    head.output, method = attention.fc, peer.FEAT(attention_module=attention)
    theirs(method, *task)
    assert_close(ours(head, *task) / 20, method.cosine_distance_to_prototypes(task[1]).detach())

    photos, labels = torch.cat(task), torch.cat([LABELS, TRUTHS])
    for number in range(4):  # The second loss adapts each class by itself.
        own = photos[labels == number][None]
        photos[labels == number] = attention(own, own, own)[0][0].detach()
    logits = 20 * normalize(photos) @ normalize(fewvit.class_means(photos, labels)).T
    terms = head.loss(fewvit.Episode(task[0], LABELS, task[1], TRUTHS, tuple("abcd")))
    assert_close(terms["contrastive"], 0.1 * cross_entropy(logits, labels))


@pytest.mark.parametrize("patches", [2, 9], ids=["fewer than the width", "more"])
def test_frn_follows_its_formula(patches):
    torch.manual_seed(0)
    support, queries = (normalize(torch.randn(n, patches, WIDTH), dim=2) for n in (len(LABELS), 6))
    head, errors = FRN(), []
    head.setup([], SHAPE)
    head.log_penalty.data.fill_(-0.5)
    head.log_gain.data.fill_(0.3)
    for number in range(4):
        pool = support[number == LABELS].flatten(0, 1)
        penalty = len(pool) / WIDTH * np.exp(-0.5) * torch.eye(len(pool))
        rebuilt = np.exp(0.3) * queries @ pool.T @ torch.linalg.inv(pool @ pool.T + penalty) @ pool
        errors.append((queries - rebuilt).square().sum(2).mean(1))
    found = ours(head, support.flatten(1), queries.flatten(1))
    assert_close(found, -20 * torch.stack(errors, dim=1), atol=0.01, rtol=0)


@pytest.mark.parametrize("kind", [BDCSPN, TIM, PTMAP])
def test_a_transductive_head_gains_from_many_queries_and_ignores_too_few(kind):
    torch.manual_seed(0)
    labels = torch.arange(10).repeat(16)
    embeddings = torch.randn(10, 64)[labels] + 1.3 * torch.randn(160, 64) + 2 * torch.randn(64)
    draws = draw_episodes(EpisodeSampler(list(map(str, labels.tolist())), 5, 1, 15), 30)
    plain, found = (np.mean(right_answers(h, embeddings, draws)) for h in (SimpleShot(), kind()))
    assert found > plain + 0.05
    memory = kind().fit(embeddings[:10], labels[:10])
    assert_close(kind().score(memory, embeddings[10:13]), memory.logits(embeddings[10:13]))
