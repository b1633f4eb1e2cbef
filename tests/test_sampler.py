from collections import Counter

import numpy as np
import pytest

from fewvit_episodes import BatchSampler, EpisodeSampler, PairSampler, SamplingError
from fewvit_episodes.sampler import too_small
from fewvit_episodes.splits import hold_out_images, hold_out_labels


@pytest.mark.parametrize("seed", range(24))
def test_episodes_keep_their_invariants(seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(
        [f"c{c}" for c in range(12) for _ in range(rng.integers(2, 16))]
    ).tolist()
    # No groups; groups within a class; groups that span classes.
    groups = [
        None,
        [f"{c}-{rng.integers(5)}" for c in labels],
        [str(rng.integers(9)) for _ in labels],
    ][seed % 3]
    sampler = EpisodeSampler(labels, (2, 4), (1, 3), 2, groups=groups, seed=seed)
    shapes = set()
    for episode in range(40):
        draw = sampler[episode]
        ways, shots = len(draw.classes), len(draw.support) // len(draw.classes)
        shapes.add((ways, shots))
        assert len(set(draw.classes)) == ways and not set(draw.classes) & set(sampler.skipped)
        assert len({*draw.support, *draw.query}) == ways * (shots + 2)
        for rows, local, count in (
            (draw.support, draw.support_labels, shots),
            (draw.query, draw.query_labels, 2),
        ):
            assert [labels[i] for i in rows] == [draw.classes[c] for c in local]
            assert set(Counter(local.tolist()).values()) == {count}
        if groups:
            assert not {groups[i] for i in draw.support} & {groups[i] for i in draw.query}
    assert {ways for ways, _ in shapes} == {2, 3, 4} and {shots for _, shots in shapes} == {1, 2, 3}


LABELS = [str(i % 7) for i in range(45)]


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: EpisodeSampler(LABELS, 3, 2, 2, seed=seed),
        lambda seed: BatchSampler(LABELS, 8, seed=seed),
        lambda seed: PairSampler(LABELS, 8, seed=seed),
    ],
)
def test_an_episode_depends_on_the_seed_and_its_number_alone(make):
    forwards, backwards = make(1), make(1)
    expected = [forwards[i].query.tolist() for i in range(20)]
    assert [backwards[i].query.tolist() for i in reversed(range(20))] == expected[::-1]
    assert [make(2)[i].query.tolist() for i in range(20)] != expected


def test_classes_and_images_are_drawn_evenly():
    sampler = EpisodeSampler([str(i // 5) for i in range(30)], 2, 1, 1)
    counts = np.bincount(np.concatenate([sampler[i].support for i in range(3000)]))
    assert counts.min() > 150 and counts.max() < 250


def test_small_classes_are_named_at_once():
    labels, groups = list("aaaabbbbcc"), ["1", "1", "2", "2", "3", "3", "3", "4", None, None]
    assert too_small(labels, 2, 2) == ["c"]
    assert too_small(labels, 2, 2, groups) == ["b", "c"]
    with pytest.raises(SamplingError, match="3-way episodes need 3 classes"):
        EpisodeSampler(labels, 3, 2, 2)


def test_batches_cover_an_epoch_without_repeats_and_pairs_are_pairs():
    for kind in (BatchSampler, PairSampler):
        sampler = kind(LABELS, 8)
        assert len({int(i) for batch in range(5) for i in sampler[batch].query}) == 40
    pairs = np.concatenate([sampler[batch].query_labels for batch in range(5)]).reshape(-1, 2)
    assert (
        pairs[:, 0] == pairs[:, 1]
    ).sum() >= 19  # The odd images of two classes make a pair too.


@pytest.mark.parametrize("seed", range(5))
def test_splits_keep_labels_and_groups_on_one_side(seed):
    labels, groups = np.array(LABELS), np.array([f"{i % 7}-{i // 14}" for i in range(45)])
    held = hold_out_labels(LABELS, 2, seed)
    assert len(set(labels[held])) == 2 and not set(labels[held]) & set(labels[~held])
    held = hold_out_images(LABELS, 0.2, seed, groups.tolist())
    assert set(labels[held]) == set(labels[~held]) == set(LABELS)
    assert not set(groups[held]) & set(groups[~held])


def test_imbalanced_queries_follow_a_dirichlet():
    labels = [str(number % 8) for number in range(800)]
    even, uneven = (EpisodeSampler(labels, 5, 1, 15, imbalance=value) for value in (None, 2))
    counts = np.array([np.bincount(uneven[i].query_labels, minlength=5) for i in range(1500)])
    assert (counts.sum(1) == 75).all() and np.array_equal(even[3].support, uneven[3].support)
    np.testing.assert_allclose((counts / 75).var(0), 0.2 * 0.8 / (5 * 2 + 1), rtol=0.15)


@pytest.mark.parametrize("concentration", [0.01, 2])
def test_imbalanced_queries_never_repeat_or_share_a_group_with_the_support(concentration):
    labels, groups = [str(n % 5) for n in range(40)], [str(n // 7) for n in range(40)]
    sampler = EpisodeSampler(labels, 3, 2, 3, groups=groups, imbalance=concentration)
    for draw in map(sampler.__getitem__, range(200)):
        assert 0 < len(set(draw.query)) == len(draw.query) <= 9
        assert not {groups[i] for i in draw.query} & {groups[i] for i in draw.support}
        assert [labels[i] for i in draw.query] == [draw.classes[c] for c in draw.query_labels]
