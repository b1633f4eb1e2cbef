"""`review`."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import fewvit
from fewvit.encoders.ensemble import Embedded
from fewvit.gallery import fitting, review
from fewvit.gallery.review import groups_of
from helpers import TINY, picture
from vectors import answers, index_of

CENTRES = np.random.default_rng(0).normal(size=(16, 64))


def around(centres, seed):
    return (centres + np.random.default_rng(seed).normal(0, 0.3, centres.shape)).astype("float32")


def reviewed(index, vectors):
    snapshot = index._live.snapshot()
    build = snapshot.manifest.build.id
    return groups_of(snapshot, [Embedded(None, vectors=v[None], build=build) for v in vectors])


@pytest.mark.parametrize("how", ["plain", "compressed", "in parts"])
def test_new_classes_come_first_and_the_largest_of_them_first(how, tmp_path, monkeypatch):
    if how == "compressed":
        monkeypatch.setattr(fitting, "LARGE", 1)
    if how == "in parts":
        monkeypatch.setattr(review, "MOST_AT_ONCE", 30)
    enrolled = np.arange(12).repeat(8)
    index = index_of(tmp_path / "i.fv", around(CENTRES[enrolled], 1), enrolled, "protonet")
    truth = np.repeat([0, 1, 2, 12, 13, 14], [8, 8, 8, 3, 9, 6])
    groups = reviewed(index, around(CENTRES[truth], 2))
    found = [(truth[group.rows].tolist(), group.suggestion) for group in groups]
    assert found[:3] == [([13] * 9, None), ([14] * 6, None), ([12] * 3, None)]
    assert sorted(found[3:]) == [([n] * 8, str(n)) for n in range(3)]


def test_a_doubtful_answer_comes_before_sure_ones_and_strays_stay_apart(tmp_path):
    enrolled = np.arange(12)
    index = index_of(tmp_path / "i.fv", around(CENTRES[enrolled], 1), enrolled, "protonet")
    torn = (CENTRES[4] + CENTRES[5]) / 2
    groups = reviewed(index, around(np.vstack([CENTRES[:3], torn]), 2))
    assert groups[0].rows == [3] and groups[0].suggestion in ("4", "5") and len(groups) == 4


def test_strangers_that_pass_one_by_one_are_new_together(tmp_path):
    enrolled, rng = np.arange(12).repeat(8), np.random.default_rng(1)
    varied = (CENTRES[enrolled] + rng.normal(0, 1.5, (96, 64))).astype("float32")
    index = index_of(tmp_path / "i.fv", varied, enrolled, "protonet")
    strangers = around(CENTRES[[4, 5]].mean(0, keepdims=True).repeat(6, 0), 2)
    burst = around(CENTRES[[0] * 6], 3)
    assert not any(answer.unknown for answer in answers(index, strangers))
    groups = reviewed(index, np.vstack([burst, strangers]))
    assert [(len(group.rows), group.suggestion) for group in groups] == [(6, None), (6, "0")]


@pytest.mark.parametrize("seed", range(5))
def test_the_order_is_that_of_the_plain_greedy_rule(seed):
    rng = np.random.default_rng(seed)
    points, gaps, doubts = rng.normal(size=(40, 3)), rng.uniform(1, 3, 40), rng.uniform(size=40)
    tiers, expected = [list(range(10)), list(range(10, 25))], []
    squares, remaining = cdist(points, points, "sqeuclidean"), gaps**2
    for tier in map(set, tiers):
        while tier:
            row = min(tier, key=lambda row: np.minimum(remaining, squares[row]) @ doubts)
            remaining = np.minimum(remaining, squares[row])
            expected.append(row), tier.remove(row)
    assert list(review.most_useful_first(points, gaps, doubts, tiers)) == expected


def test_the_command_lists_every_readable_photo_once(
    index, photos, later, strangers, tmp_path, cli
):
    (broken := tmp_path / "broken.png").write_text("no image")
    pile = [broken, photos / "a/00.png", later, strangers]
    result = cli("review", index.path, *pile, "--json", "--skip-bad")
    paths = [path for group in result.records for path in group["paths"]]
    files = [pile[1], *later.glob("*/*"), *strangers.glob("*/*")]
    assert sorted(paths) == sorted(map(str, files)) and "broken.png" in result.stderr
    is_new = [group["suggestion"] is None for group in result.records]
    assert is_new == sorted(is_new, reverse=True) and str(strangers) in paths[0]
    assert result.records[-1] == {
        "paths": [str(pile[1])],
        "suggestion": "a",
        "confidence": 1,
        "positions": [1],
    }
    assert [g["paths"] for g in index.review(pile[:0:-1])] == [g["paths"] for g in result.records]
    assert "likely a new class" in cli("review", index.path, strangers).stdout
    cli("review", index.path, *pile, ok=False)


@pytest.mark.parametrize("labels", ["a", "ab"])
@pytest.mark.parametrize("count", [0, 1, 3])
def test_the_smallest_indexes_and_piles(labels, count, tmp_path):
    index = fewvit.Index.build({k: picture(k) for k in labels}, tmp_path / "i.fv", **TINY)
    groups = index.review([picture("a", 5)] * count)
    assert [group["positions"] for group in groups] == [list(range(count))][:count]
