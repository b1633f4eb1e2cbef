"""`--unlabelled`: what a pile teaches, what it may not vouch for, and how it is kept."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import fewvit
from fewvit import FewvitError
from fewvit.building import tuning
from fewvit.calibration.folds import Exposure
from fewvit.calibration.holdout import hold_out
from fewvit.calibration.sifting import sifted
from fewvit.heads import pile as teaching
from fewvit.heads.support import Support
from fewvit.networks.pairing import pair
from fewvit.training import tuner
from helpers import HEADS, TINY, TINY_FLAGS, cells, picture, probabilities, write_classes
from serving import uploads

WIDTH = 128


class World:
    """Photos vary most along a few directions that say nothing of their class."""

    def __init__(self, seed, classes=8):
        self.rng = np.random.default_rng(seed)
        self.centres, self.nuisance = self.noise(classes), self.noise(3)
        self.common = 4 * self.noise(1)

    def noise(self, count):
        return self.rng.standard_normal((count, WIDTH), dtype=np.float32)

    def photos(self, sizes):
        classes = np.arange(len(self.centres)).repeat(sizes)
        drift = 0.5 * self.noise(len(classes))[:, :3] @ self.nuisance
        return self.common + self.centres[classes] + drift + 1.8 * self.noise(len(classes)), classes

    def support(self, each):
        vectors, classes = self.photos(each)
        return Support(vectors, classes, self.hashes(vectors))

    def hashes(self, vectors):
        return [self.rng.bytes(16).hex() for _ in vectors]

    def taught(self, support, vectors):
        return replace(support, pile=sifted(support, self.hashes(vectors), vectors))


@pytest.fixture(scope="module")
def fitter():
    return pair(None, "whitened", TINY | {"shrinkage": 3}, "cpu")[1]


def accuracy(fitter, support, queries, truths):
    (ranking,) = fitter.gallery(support)[1].rankings(queries, in_bulk=True)
    return (ranking.logits.argmax(1) == truths).mean()


PILES = {
    "balanced": lambda world: world.photos(20)[0],
    "lopsided": lambda world: world.photos([40, 28, 20, 14, 10, 7, 5, 4])[0],
    "with strangers": lambda world: np.vstack([world.photos(20)[0], World(99).photos(9)[0]]),
    "lacking classes": lambda world: world.photos([25] * 6 + [0] * 2)[0],
    "with copies": lambda world: np.vstack([own := world.photos(20)[0], own[:2].repeat(200, 0)]),
}


@pytest.mark.parametrize("kind", PILES)
def test_a_pile_helps_at_one_photo_per_class(kind, fitter):
    gains = []
    for world in map(World, range(6)):
        support, later = world.support(1), world.photos(40)
        taught = world.taught(support, PILES[kind](world))
        gains.append(accuracy(fitter, taught, *later) - accuracy(fitter, support, *later))
    assert np.mean(gains) > 0.05 and min(gains) > -0.02


def test_strangers_and_near_copies_are_sifted_out():
    world = World(0)
    support, own, probe = world.support(2), world.photos(10)[0], world.photos(1)[0][0]
    copies = np.vstack([own[:5], support.vectors[:5], probe]) + 0.05 * world.noise(11)
    vectors = np.vstack([own, copies, World(1).photos(5)[0]])
    pile = sifted(support, [f"{row:03}" for row in range(len(vectors))], vectors, [probe])
    assert len(pile.hashes) > 75 and max(pile.hashes) < "080"


def test_stand_ins_have_the_soft_labels_means_and_scatter():
    world = World(0, classes=3)
    support = world.support(1)
    pile = world.taught(support, world.photos(12)[0]).pile
    soft = world.rng.dirichlet([0.5] * 3, len(pile.hashes)).astype("f4")
    flat = teaching.with_stand_ins(support, pile, soft)
    vectors, classes = flat.vectors[3:], flat.classes[3:]
    for number in range(3):
        weights = np.append(teaching.ANCHOR, soft[:, number] ** 2)
        expected = np.average([support.vectors[number], *pile.vectors], 0, weights)
        np.testing.assert_allclose(vectors[classes == number].mean(0), expected, atol=1e-4)
    means = np.stack([vectors[classes == number].mean(0) for number in range(3)])
    hard, wanted = vectors - means[classes], pile.vectors - soft @ means
    np.testing.assert_allclose(hard.T @ hard / 2, wanted.T @ wanted, atol=0.02)


def test_a_pile_does_not_pass_on_a_held_out_photos_label(fitter):
    """The labels are random, so only a leak could name held-out photos above chance."""
    world, right = World(0, classes=1), []
    for _ in range(5):
        vectors = world.photos(24)[0]
        support = Support(vectors, np.arange(24) % 4, world.hashes(vectors))
        alike = vectors.repeat(6, 0) + 1.5 * world.noise(144)
        taught = world.taught(support, alike)
        assert len(taught.pile.hashes) > 100
        held_out = hold_out(fitter, taught, Exposure()).runs[0]
        assert sorted(held_out) == list(range(24))
        right += [held.outcome.rank == 0 for held in held_out.values()]
    assert np.mean(right) < 0.4


@pytest.fixture(scope="module")
def pile(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("pile"), "abcdef", 10, seed=7, noise=70)


def built(photos, out, **how):
    return fewvit.Index.build(photos, out, **{"shots": 2} | TINY | how)


def test_pile_photos_are_never_enrolled_shown_or_counted(photos, pile, tmp_path, cli):
    out = tmp_path / "i.fv"
    command = ["index", "build", photos, "--out", out, "--shots", 2, *TINY_FLAGS]
    assert "of 60 photos" in cli(*command, "--unlabelled", pile).stdout
    index, plain = fewvit.Index(out), built(photos, tmp_path / "plain.fv")
    info = index.info()
    assert index.list() == plain.list() and info["images"] == 12
    assert info["estimate"]["images"] == info["calibration"]["images"] == 12
    paths = {photo["path"] for photo in index.list()}
    for answer in index.predict_many(pile, neighbours=20):
        assert {answer.nearest, *(each.path for each in answer.neighbours)} <= paths
    assert not np.allclose(probabilities(index, pile), probabilities(plain, pile), atol=0.01)
    assert "duplicate unlabelled images" in " ".join(fewvit.evaluate(index, pile)["warnings"])


@pytest.mark.parametrize("head", HEADS)
def test_any_head_learns_from_a_pile(head, photos, pile, later, tmp_path):
    index = built(photos, tmp_path / "i.fv", head=head, shots=1, unlabelled=pile)
    assert index.info()["unlabelled"]["used"] >= 10
    assert np.isfinite(probabilities(index, later)).all()


def test_every_way_in_gives_the_same_index(photos, pile, later, tmp_path):
    whole = built(photos, tmp_path / "whole.fv", unlabelled=pile)
    rebuilt, edited = (built(photos, tmp_path / name) for name in ("rebuilt.fv", "edited.fv"))
    plain = probabilities(edited, later)
    rebuilt.rebuild(unlabelled=later)
    rebuilt.rebuild(unlabelled=pile)
    rebuilt.rebuild()
    edited.remove("f")
    assert [edited.add_unlabelled(part) for part in (pile / "a", pile)] == [10, 50]
    edited.add("f", sorted((photos / "f").iterdir())[:2])
    for index in (rebuilt, edited):
        assert index.info()["unlabelled"] == whole.info()["unlabelled"]
        np.testing.assert_array_equal(probabilities(index, later), probabilities(whole, later))
    assert rebuilt.undo() == rebuilt.undo() == "take 60 unlabelled photos"
    assert edited.drop_unlabelled() == 60
    for index in (rebuilt, edited):
        assert index.info()["unlabelled"] is None
        np.testing.assert_array_equal(probabilities(index, later), plain)


def test_a_photo_that_gets_a_label_leaves_the_pile(photos, pile, tmp_path):
    index, plain = (
        built(photos, tmp_path / "i.fv", unlabelled=pile),
        built(photos, tmp_path / "p.fv"),
    )
    for each in (index, plain):
        each.calibrate(pile)
    np.testing.assert_allclose(probabilities(index, pile), probabilities(plain, pile), atol=1e-4)
    assert index.info()["unlabelled"]["used"] == 0


def test_a_useless_pile_is_left_out_and_the_build_says_so(photos, later, tmp_path, caplog):
    few = [picture("a", number, 9) for number in range(4)]
    index, plain = (
        built(photos, tmp_path / "i.fv", unlabelled=few),
        built(photos, tmp_path / "p.fv"),
    )
    assert "The pile of unlabelled photos is left out" in caplog.text
    np.testing.assert_array_equal(probabilities(index, later), probabilities(plain, later))


def test_a_harmful_pile_is_left_out(photos, pile, later, tmp_path, monkeypatch):
    def always_wrong(support, pile, logits):
        return np.eye(6, dtype="f4")[logits.argmax(1) - 1]

    monkeypatch.setattr("fewvit.heads.fitter.soft_labels", always_wrong)
    index = built(photos, tmp_path / "i.fv", head="protonet", unlabelled=pile)
    plain = built(photos, tmp_path / "p.fv", head="protonet")
    assert "named worse" in index.info()["unlabelled"]["why_left_out"]
    assert index.info()["estimate"] == plain.info()["estimate"]
    np.testing.assert_array_equal(probabilities(index, later), probabilities(plain, later))


def test_bad_piles_stop_before_any_work(photos, pile, tmp_path, monkeypatch):
    own = shutil.copytree(pile, tmp_path / "pile")
    (own / "broken.png").write_bytes(b"text")
    for given, why in ((own, "broken.png"), (tmp_path / "nowhere", "no folder of unlabelled")):
        with pytest.raises(FewvitError, match=why):
            built(photos, tmp_path / "i.fv", unlabelled=given)
    index = built(photos, tmp_path / "i.fv", unlabelled=own, strict=False)
    assert index.info()["unlabelled"]["photos"] == 60
    monkeypatch.setattr("fewvit.datasets.reading.MOST_UNLABELLED", 61)
    with pytest.raises(FewvitError, match="up to 61 unlabelled photos, not 68"):
        index.add_unlabelled(photos / "a")


def test_a_lost_pile_lasts_until_the_model_changes(photos, pile, tmp_path, caplog):
    own = shutil.copytree(pile, tmp_path / "gone")
    index = built(photos, tmp_path / "i.fv", unlabelled=own)
    zipped = shutil.make_archive(tmp_path / "pile", "zip", pile)
    kept, before = (
        built(photos, tmp_path / "kept.fv", unlabelled=zipped),
        index.info()["unlabelled"],
    )
    shutil.rmtree(own)
    index.rebuild()
    assert index.info()["unlabelled"] == before == kept.info()["unlabelled"]
    for each in (index, kept):
        each.rebuild(**TINY | {"depth": 1})
    assert "must do without 60 unlabelled photos" in caplog.text
    assert index.info()["unlabelled"]["used"] == 0 < kept.info()["unlabelled"]["used"]


def test_drop_and_forget_erase_a_pile_photo(photos, pile, tmp_path):
    index = built(photos, tmp_path / "i.fv", unlabelled=pile, keep_photos=True)
    assert index.drop(pile / "a/00.png") == index.forget() == 1
    assert cells(index.path, "SELECT count(*) FROM pictures WHERE kind = 'copy'") == [12 + 59]
    assert cells(index.path, "SELECT count(DISTINCT example) FROM vectors") == [12 + 59]


def test_tuning_learns_from_the_pile_too(photos, pile, later, tmp_path, monkeypatch):
    monkeypatch.setattr(tuner, "FEWEST_STEPS", 6)
    monkeypatch.setattr(tuning, "best_of", lambda mixes: mixes[-1])
    runs, train = [], tuner.Tuner.train
    monkeypatch.setattr(tuner.Tuner, "train", lambda *a: (runs.append(a[1]), train(*a)))
    index = built(photos, tmp_path / "i.fv", shots=4, tune=True, unlabelled=pile)
    assert all(sum(map(bool, labels[24:])) > 12 for labels in runs)
    assert None in runs[0][:24] and None not in runs[-1][:24]
    assert index.info()["tuning"]["photos"] > 36 and index.info()["estimate"]["images"] <= 24
    index.rebuild(**TINY)
    index.calibrate(pile / "a", label_column="none")
    index.rebuild(tune=True)
    assert index.info()["calibration"]["images"] == 10  # They were not trained on.
    index.add("a", later / "a")
    assert fewvit.evaluate(index, later)["accuracy"] > 0.8


def test_the_server_takes_a_pile_and_its_inbox(server):
    files = [each for label in "abcdef" for each in uploads(label, 4)]
    assert server.ok("POST", "/v1/unlabelled", files=files)["added"] == 24
    server.ok("POST", "/v1/predict", files=uploads("w", 3))
    assert server.ok("POST", "/v1/inbox/learn")["added"] == server.index.status()["inbox"] == 3
    assert server.ok("GET", "/v1/health")["unlabelled"]["photos"] == 27
    assert server.counts() == dict.fromkeys("abcdef", 8)
    assert server.ok("DELETE", "/v1/unlabelled")["dropped"] == 27
