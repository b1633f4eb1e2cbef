"""`episode-eval` over several numbers of shots and seeds, and with queries from other photos."""

import csv
import io
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from fewvit import FewvitError, Model, episode_eval
from fewvit_episodes import EpisodeSampler
from helpers import TINY, TINY_FLAGS, write_classes

HEADS = ["protonet", "matching"]


@pytest.fixture(scope="module")
def hard(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("hard"), "opqrstu", 8, noise=70)


def test_a_sweep_gives_the_rows_of_single_runs_and_embeds_once(
    hard, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("FEWVIT_CACHE", str(tmp_path))
    embedded, forward = [], Model.forward

    def counting(model, pixels):
        embedded.append(int(pixels.flatten(1).any(1).sum()))  # Not the blank probes.
        return forward(model, pixels)

    monkeypatch.setattr(Model, "forward", counting)
    how = {"model": model_folder, "heads": HEADS, "episodes": 10, "queries": 2}
    rows = episode_eval(hard, shots="3, 1", seed=4, seeds=2, **how)
    assert sum(embedded) == 7 * 8
    assert [(row["head"], row["shots"]) for row in rows] == [(h, k) for h in HEADS for k in "13"]
    for shots, own in ((1, rows[::2]), (3, rows[1::2])):
        singles = [episode_eval(hard, shots=shots, seed=seed, **how) for seed in (4, 5)]
        best = max(own, key=lambda row: row["accuracy"])
        for row, first, second in zip(own, *singles, strict=True):
            assert row["scores"] == first["scores"] + second["scores"]
            assert row["seed_accuracies"] == pytest.approx([first["accuracy"], second["accuracy"]])
            gaps = np.subtract(row["scores"], best["scores"])
            margins = 1.96 * stats.sem(gaps) * np.array([-1, 1])
            assert row["difference_interval"] == pytest.approx(gaps.mean() + margins)


def test_seeds_that_draw_weights_are_the_samples_of_the_interval(hard):
    (row,) = episode_eval(hard, episodes=20, seeds=3, **TINY)
    means = row["seed_accuracies"]
    expected = stats.t.interval(0.95, 2, np.mean(means), stats.sem(means))
    assert row["interval"] == pytest.approx(np.clip(expected, 0, 1))


def test_every_number_of_shots_meets_the_same_classes(hard, tmp_path):
    data = write_classes(shutil.copytree(hard, tmp_path / "data"), "z", 3)
    how = TINY | {"episodes": 10, "queries": 2, "shots": [1, 5]}
    with pytest.raises(FewvitError, match=r"fewer than 7 images.*\n  z"):
        episode_eval(data, **how)
    assert episode_eval(data, strict=False, **how) == episode_eval(hard, **how)


@pytest.mark.parametrize("imbalance", [None, 1])
@pytest.mark.parametrize("shots", [0, 1, 3])
def test_each_image_keeps_to_its_side(shots, imbalance):
    rng = np.random.default_rng(shots)
    labels, is_query = rng.choice(list("abcdef"), 120).tolist(), rng.random(120) < 0.5
    how = {"is_query": [*is_query.tolist(), False], "imbalance": imbalance}
    sampler = EpisodeSampler([*labels, "g"], 4, shots, 3, **how)
    draws = [sampler[number] for number in range(150)]
    assert sampler.skipped == ["g"]
    assert {row for draw in draws for row in draw.query} == set(np.flatnonzero(is_query))
    for draw in draws:
        assert len(draw.support) == 4 * shots and not is_query[draw.support].any()
        assert [labels[row] for row in draw.query] == [draw.classes[c] for c in draw.query_labels]


def test_another_sitting_takes_away_what_one_sitting_gave(tmp_path):
    """Within a sitting each class has a tint of its own, and nothing else tells them apart."""
    rng = np.random.default_rng(0)
    tints = rng.uniform(30, 220, (5, 3))
    for sitting, shift in (("monday", 0), ("tuesday", 1)):
        for label, tint in zip("abcde", np.roll(tints, shift, 0), strict=True):
            (folder := tmp_path / sitting / label).mkdir(parents=True)
            for number in range(4):
                pixels = tint + rng.normal(0, 3, (16, 16, 3))
                Image.fromarray(pixels.astype("uint8")).save(folder / f"{number}.png")
    how = TINY | {"heads": ["protonet"], "episodes": 10}
    (same,) = episode_eval(tmp_path / "monday", **how)
    (other,) = episode_eval(tmp_path / "monday", test=tmp_path / "tuesday", **how)
    assert (same["accuracy"], other["accuracy"], other["queries"]) == (1, 0, 4)
    assert other["test"] and other["data_hash"] != same["data_hash"]


def test_test_data_may_share_no_photo_and_lack_no_class(hard, tmp_path):
    test = write_classes(tmp_path / "test", "opqrstu", 3, seed=1)
    how = TINY | {"test": test, "episodes": 5}
    clean = episode_eval(hard, **how)
    shutil.copy(hard / "o/00.png", test / "o/copy.png")
    with pytest.raises(FewvitError, match=r"is in DATA too.*\n.*copy\.png"):
        episode_eval(hard, **how)
    assert episode_eval(hard, strict=False, **how) == clean
    shutil.rmtree(test / "o")
    with pytest.raises(FewvitError, match=r"1 image in DATA, or 3 in --test.*\n  o"):
        episode_eval(hard, **how)


def test_a_group_keeps_to_one_side_whatever_its_classes(hard, tmp_path):
    for side, name, grouped in (("support", "00", "o"), ("test", "01", "p")):
        rows = [f"{hard}/{c}/{name}.png,{c},{'monday' * (c == grouped)}" for c in "opq"]
        (tmp_path / f"{side}.csv").write_text("\n".join(["path,label,group", *rows]))
    with pytest.raises(FewvitError, match=r"is in DATA too.*\n.*p/01\.png"):
        episode_eval(tmp_path / "support.csv", test=tmp_path / "test.csv", **TINY)


def test_boxes_keep_their_given_group_to_one_side_but_may_share_a_file_name(tmp_path):
    def labelled(side, group):
        folder = write_classes(tmp_path / side, "op", 1, seed=len(side))
        rows = [f"{c}/00.png,{c},2,2,20,20,{group * (c == 'p')}" for c in "op"]
        header = "path,label,left,top,right,bottom,group"
        (folder / "labels.csv").write_text("\n".join([header, *rows]))
        return folder / "labels.csv"

    how = TINY | {"test": labelled("test", "monday"), "episodes": 2}
    assert episode_eval(labelled("support", "sunday"), **how)[0]["test"]
    with pytest.raises(FewvitError, match=r"1 image .* is in DATA too.*\n.*p/00\.png"):
        episode_eval(labelled("support", "monday"), **how)


def test_a_sweep_is_one_table_that_makes_itself_again(hard, tmp_path, cli):
    test = write_classes(tmp_path / "test", "opqrstu", 3, seed=1)
    command = ["episode-eval", hard, *TINY_FLAGS, "--head", "protonet", "--head", "tim"]
    command += ["--shots", "1,2-3", "--seeds", 2, "--episodes", 4, "--test", test, "--turns"]
    page = cli(*command, "--table", "md").stdout
    header, _, *body = (line for line in page.splitlines() if line.startswith("|"))
    assert header == "| model | head | 1-shot | from the best | 2-3-shot | from the best |"
    assert len(body) == 2 and "".join(body).count("| best") == 2
    assert cli(*shlex.split(page.splitlines()[-1])[1:]).stdout == page
    assert "{llrrrr}" in cli(*command, "--table", "tex").stdout
    sheet = csv.DictReader(io.StringIO(cli(*command, "--table", "csv").stdout))
    assert [row["shots"] for row in sheet] == ["1", "2-3"] * 2


def test_the_plot_replaces_only_a_plot(hard, model_folder, tmp_path, cli):
    model, plot = shutil.copytree(model_folder, tmp_path / "_a $\\b$"), tmp_path / "plot.png"
    command = ["episode-eval", hard, "--model", model, "--shots", "1,3", "--episodes", 4, "--plot"]
    cli(*command, plot)
    assert len(Image.open(plot).convert("RGB").getcolors(10**6)) > 100
    assert "Add --force" in cli(*command, plot, ok=False).stderr
    cli(*command, plot, "--force")
    assert "leaves it alone" in cli(*command, hard / "o/00.png", "--force", ok=False).stderr
    assert "with .png" in cli(*command, tmp_path / "plot.pdf", ok=False).stderr


@pytest.mark.parametrize("shots", ["", "1,,5", "1,-2", "one", []])
def test_wrong_shots_are_named(shots, hard):
    with pytest.raises(FewvitError, match="shots must be"):
        episode_eval(hard, shots=shots, **TINY)
