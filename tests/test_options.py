"""Every option and every memory is valid and takes effect, or stops the command."""

import numpy as np
import pytest
import torch

import fewvit
from fewvit import FewvitError, Head, Memory, class_means
from helpers import TINY, needs_learn2learn, picture, probabilities


@pytest.mark.parametrize("head", ["protonet", "matching"])
@pytest.mark.parametrize("scale", [-1, 0, "nan", "inf", 1e38])
def test_a_scale_that_would_spoil_the_answers_stops_every_command(head, scale, photos, tmp_path):
    how = TINY | {"scale": scale}
    for command in (
        lambda: fewvit.Index.build(photos, tmp_path / "i.fv", head=head, **how),
        lambda: fewvit.episode_eval(photos, heads=[head], episodes=2, **how),
        lambda: fewvit.train(photos, head=head, episodes=1, **how),
    ):
        with pytest.raises(FewvitError, match="scale"):
            command()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("head", "option", "value"),
    [
        ("transfg", "margin", 2),
        ("transfg", "smoothing", -0.1),
        ("multidigit", "smoothing", -0.1),
        ("multidigit", "smoothing", 2),
        ("ridge", "alpha", 0),
        ("whitened", "shrinkage", -1),
    ],
)
def test_a_heads_numbers_have_ranges(head, option, value, photos):
    with pytest.raises(FewvitError, match=option):
        fewvit.train(photos, head=head, episodes=1, **TINY, **{option: value})


def test_numbers_from_python_are_checked_as_flags_are(index, photos, later, tmp_path):
    for name, command in [
        ("top", lambda: index.predict(picture("a"), top=2.5)),
        ("top", lambda: index.predict(picture("a"), top=0)),
        ("shots", lambda: fewvit.Index.build(photos, tmp_path / "new.fv", shots=1.5, **TINY)),
        ("keep", lambda: index.calibrate(later, keep=float("nan"))),
        ("coverage", lambda: index.calibrate(later, coverage="most")),
        ("episodes", lambda: fewvit.episode_eval(photos, episodes=2.5, **TINY)),
        ("queries", lambda: fewvit.episode_eval(photos, queries=-1, **TINY)),
        ("seed", lambda: fewvit.episode_eval(photos, seed=-1, **TINY)),
    ]:
        with pytest.raises(FewvitError, match=name):
            command()


FLAWS = {
    "above 0": lambda means: Memory(means, scale=torch.tensor(-1.0)),
    "one number": lambda means: Memory(means, scale=torch.ones(len(means))),
    "in its references": lambda means: Memory(means * torch.nan),
    "in its bias": lambda means: Memory(means, bias=torch.full((len(means),), torch.inf)),
    "each of the classes": lambda means: Memory(means[1:]),
    "for no other": lambda means: Memory(means, torch.arange(len(means)) + 1),
    "classes must be": lambda means: Memory(means, torch.arange(len(means) + 1)),
    "bias must be": lambda means: Memory(means, bias=torch.ones(len(means), 1)),
    "offset must be": lambda means: Memory(means, offset=torch.ones(3)),
    "weight must be": lambda means: Memory(means, weight=torch.ones(32, 3)),
    "references must be": lambda means: Memory(means[None]),
    "of width 3": lambda means: Memory(means[:, :3]),
    "must return a Memory": lambda means: means,
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flawed_memory_is_named_and_never_answers(flaw, photos, tmp_path):
    class Flawed(Head):
        def fit(self, embeddings, labels):
            return FLAWS[flaw](class_means(embeddings, labels))

    with pytest.raises(FewvitError, match=f"Flawed.*{flaw}"):
        fewvit.Index.build(photos, tmp_path / "i.fv", head=Flawed, **TINY)
    with pytest.raises(FewvitError, match=f"Flawed.*{flaw}"):
        fewvit.episode_eval(photos, heads=[Flawed], episodes=2, **TINY)


@pytest.mark.parametrize(
    ("trained", "head", "options", "why"),
    [
        ("protonet", None, {"patches": True}, "how the head embeds"),
        ("ridge", "protonet", {"patches": True}, "how the head embeds"),
        ("transfg", None, {"keep": 2}, "how the head embeds"),
        ("transfg", None, {"parts": False}, "changes the layers"),
        ("multidigit", None, {"readout": "class"}, "the layers"),
        pytest.param("anil", None, {"first_order": True}, "only to", marks=needs_learn2learn),
        ("matching", None, {"scale": 5}, "only to training"),
        ("transfg", None, {"margin": 0.1}, "only to training"),
        ("protonet", "metric", {"loss": "TripletMarginLoss"}, "only to training"),
        ("protonet", None, {"size": 32}, "The model fixes"),
        ("protonet", None, {"lr": 0.1}, "only to training"),
    ],
)
def test_an_option_that_a_model_would_swallow_stops(trained, head, options, why, photos, tmp_path):
    model = fewvit.train(photos, head=trained, episodes=1, **TINY)
    for command in (
        lambda: fewvit.Index.build(photos, tmp_path / "i.fv", model=model, head=head, **options),
        lambda: fewvit.episode_eval(photos, model=model, heads=[head] * bool(head), **options),
        lambda: fewvit.check(photos, embed=True, model=model, head=head, **options),
    ):
        with pytest.raises(FewvitError, match=why) as stop:
            command()
        assert next(iter(options)) in str(stop.value)


class Thinning(Head):
    """Its option shows only in classes of more than six images."""

    def __init__(self, most: int = 99):
        super().__init__()
        self.most = most

    def kept(self, rows):
        return rows[: self.most]

    def fit(self, embeddings, labels):
        return Memory(
            torch.stack([self.kept(embeddings[labels == c]).mean(0) for c in labels.unique()])
        )


@pytest.mark.parametrize(
    ("with_model", "head", "options"),
    [
        (True, "protonet", {"scale": 0.01}),
        (True, "ridge", {"alpha": 5}),
        (True, "whitened", {"shrinkage": 0.01}),
        (True, "matching", {"scale": 2}),
        (True, Thinning, {"most": 6}),
        (False, "matching", {"scale": 2}),
        (False, "protonet", {"patches": True}),
    ],
)
def test_an_option_that_can_apply_does(with_model, head, options, model_folder, photos, tmp_path):
    how = {"head": head, "force": True} | ({"model": model_folder} if with_model else TINY)

    def outcome(**more):
        index = fewvit.Index.build(photos, tmp_path / "i.fv", **how, **more)
        return [index.info()["calibration"]["temperature"], *probabilities(index, picture("x"))[0]]

    assert not np.allclose(outcome(), outcome(**options), rtol=1e-4)


def test_a_head_given_to_a_file_must_be_its_own(index, model_folder, photos, cli):
    for command in (
        ["predict", index.path, photos / "a"],
        ["evaluate", index.path, photos],
        ["index", "add", index.path, "x", photos / "a"],
        ["export", model_folder, "--out", index.path.with_name("exported")],
    ):
        assert "would change nothing" in cli(*command, "--head", "ridge", ok=False).stderr
    cli("predict", index.path, photos / "a", "--head", "whitened")


class Nth(Head):
    def __init__(self, place: int = 0):
        super().__init__()
        self.place = place

    def fit(self, embeddings, labels):
        return Memory(torch.stack([embeddings[labels == c][self.place] for c in labels.unique()]))


def test_an_option_may_need_more_images_than_it_is_tried_on(tmp_path):
    data = {label: [picture(label, n) for n in range(12)] for label in "ab"}
    index = fewvit.Index.build(data, tmp_path / "i.fv", head=Nth, place=5, **TINY)
    assert index.predict(picture("b", 99)).label == "b"


@pytest.mark.parametrize(
    ("head", "options"), [("matching", {"scale": 1e-9}), ("ridge", {"alpha": 1e12})]
)
def test_an_option_that_blinds_a_head_is_remarked(head, options, photos, tmp_path, caplog):
    fewvit.Index.build(photos, tmp_path / "usual.fv", head=head, **TINY)
    assert "same label" not in caplog.text
    fewvit.Index.build(photos, tmp_path / "i.fv", head=head, **TINY, **options)
    assert "all the same label" in caplog.text
