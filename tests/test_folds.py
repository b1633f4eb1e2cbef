import numpy as np
import pytest

import fewvit
from fewvit.calibration.calibration import Outcome, threshold_for
from fewvit.calibration.folds import Exposure, deal_folds
from fewvit.calibration.metrics import wilson_interval
from fewvit.heads.support import Support
from fewvit.images.decoding import short
from helpers import TINY, TINY_FLAGS, picture


@pytest.mark.parametrize("seed", range(30))
def test_no_group_stands_on_both_sides_and_no_class_is_emptied(seed):
    rng = np.random.default_rng(seed)
    classes = np.append(np.arange(6), rng.integers(6, size=30))
    groups = [f"g{n}" if n else None for n in rng.integers(2 + seed, size=36)]
    hashes = [rng.bytes(32).hex() for _ in classes]
    support = Support(np.eye(36), classes, hashes, groups=groups)
    trained = {row for row in range(36) if rng.uniform() < 0.05}
    unseen = Exposure(frozenset(short(hashes[row]) for row in trained)).unseen(support)
    folds = deal_folds(support, 20, 99, unseen)
    everyone = [row for fold in folds for row in fold.judged]
    assert len(set(everyone)) == len(everyone) <= 20
    for judged, hidden in folds:
        rest = set(range(36)) - set(hidden)
        assert set(judged) <= set(hidden) - trained and len(set(classes[list(rest)])) == 6
        for row in (row for row in judged if groups[row]):
            assert groups[row] not in {groups[r] for r in trained}
            assert groups[row] not in {groups[r] for r in rest if classes[r] == classes[row]}


def bursts(folder, sittings):
    lines = ["filename,label,group"]
    for label in "abcdef":
        for sitting in range(sittings):
            for frame in range(5):
                image = picture(label, sitting)
                image.putpixel((frame, 0), (0, 0, 0))
                image.save(folder / f"{label}{sitting}{frame}.png")
                lines.append(f"{label}{sitting}{frame}.png,{label},{label}{sitting}")
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder / "labels.csv"


def test_bursts_do_not_flatter_the_threshold(later, tmp_path):
    index = fewvit.Index.build(bursts(tmp_path, 4), tmp_path / "i.fv", **TINY)
    assert fewvit.evaluate(index, later)["known_kept"] > 0.85


def test_a_burst_is_worth_no_more_than_one_photo(tmp_path):
    path = bursts(tmp_path, 3)
    header, *rows = path.read_text().splitlines()
    firsts = {row.split(",")[2]: row for row in rows}
    (tmp_path / "one.csv").write_text("\n".join([header, *firsts.values()]))
    many, one = (
        fewvit.Index.build(source, source.with_suffix(".fv"), **TINY, head="protonet").info()
        for source in (path, tmp_path / "one.csv")
    )
    assert many["estimate"]["interval"][0] <= wilson_interval(len(firsts), len(firsts))[0]
    assert many["calibration"]["threshold"] <= one["calibration"]["threshold"]


@pytest.mark.parametrize("photos", [3, 8, 18])
def test_copies_of_a_few_photos_leave_the_threshold_where_it_was(photos):
    scores = np.random.default_rng(photos).uniform(size=photos)
    known = [Outcome(np.zeros(2), 0, 0, {"image": score}) for score in scores]
    alone = threshold_for(known, "image", 0.95, photos, slack=0)
    assert threshold_for(known * 5, "image", 0.95, photos, slack=0) == pytest.approx(alone)


def test_one_burst_for_each_class_calibrates_only_roughly(tmp_path):
    facts = fewvit.Index.build(bursts(tmp_path, 1), tmp_path / "i.fv", **TINY).info()
    assert facts["calibration"]["kind"] == "single" and facts["estimate"] is None
    assert "from different groups" in facts["why_no_estimate"]


def test_photos_that_the_model_trained_on_tell_nothing(photos, later, tmp_path, cli):
    cli(
        "episode-train",
        photos,
        "--out",
        tmp_path / "m",
        "--episodes",
        2,
        "-o",
        "val_share=0",
        *TINY_FLAGS,
    )
    printed = cli("index", "build", photos, "--model", tmp_path / "m", "--out", tmp_path / "i.fv")
    assert "trained on these photos. Run `fewvit index calibrate`" in printed.stderr
    index = fewvit.Index(tmp_path / "i.fv")
    assert index.info()["estimate"] is None and index.predict(picture("a")).unknown is None
    index.add("a", later / "a")
    assert index.info()["calibration"]["images"] == 10 and index.info()["estimate"] is None

    index = fewvit.Index.build(later, tmp_path / "i.fv", model=tmp_path / "m", force=True)
    assert index.info()["estimate"]["images"] == 60
    with pytest.raises(fewvit.FewvitError, match="nor trained on, and found 0"):
        index.calibrate(photos)
