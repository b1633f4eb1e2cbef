"""The names and JSON keys that the manual shows."""

import re
import tomllib

import fewvit
from helpers import ROOT, TINY_FLAGS


def test_the_json_keys_are_pinned(index, photos, later, strangers, tmp_path, cli):
    def keys(*command):
        return cli(*command, "--json").records[0].keys()

    def these(text):
        return set(text.split())

    model, image = tmp_path / "reader", later / "a/00.png"
    training = [
        "episode-train",
        photos,
        "--out",
        model,
        "--head",
        "multidigit",
        "--episodes",
        1,
        *TINY_FLAGS,
    ]
    assert keys(*training) >= these("model episodes seconds before after verdict gain_interval")
    assert keys("predict", model, image) == these("path label confidence top")
    assert keys("predict", index.path, image) == these(
        "path label confidence top unknown familiarity sure nearest"
    )
    assert keys("index", "calibrate", index.path, later) >= these(
        "kind images keep coverage threshold"
    )
    assert "shortlist" in keys("predict", index.path, image)
    assert index.predict(image).to_json()["top"][0].keys() == {"label", "probability"}
    common = these(
        "images accuracy interval balanced_accuracy top5_accuracy calibration_error recall"
    )
    common |= these("confused missing_labels unreadable warnings")
    assert keys("evaluate", model, later) >= common | these(
        "character_accuracy position_accuracy accuracy_by_character character_counts"
    )
    assert keys("evaluate", index.path, later, "--unknown", strangers) >= common | these(
        "known_kept coverage shortlist_size unknown_images unknown_rejected auroc"
    )
    assert keys("episode-eval", photos, "--episodes", 2, *TINY_FLAGS) >= these(
        "head accuracy interval difference difference_interval title options transductive prepared "
        "model backbone settings weights_hash scores warnings ways shots queries episodes seed "
        "imbalance mean_queries data_hash version"
    )
    assert keys("index", "info", index.path) >= these(
        "classes images head backbone precision precision_reason approximate edits_since_refit "
        "calibration format estimate why_no_estimate extra_views names_weight tuning "
        "why_uncalibrated keep_photos data scoring encoders any_angle unlabelled "
        "why_nothing_is_sure inspection"
    )
    assert keys("index", "list", index.path) >= these("id label path group")
    assert keys("index", "sync", index.path, photos) >= these(
        "added moved removed updated stale renamed plan"
    )
    assert keys("index", "extract", index.path, "--out", tmp_path / "out") >= these("images out")
    assert keys("review", index.path, image) >= these("paths positions suggestion confidence")
    assert keys("heads", "list") >= these("name provider summary options error")
    assert keys("check", photos) >= these("images classes labels ok unreadable warnings")
    assert keys("recipes") >= these("name head description")


def test_the_manual_shows_every_public_name():
    manual = " ".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    methods = [name for name in vars(fewvit.Index) if not name.startswith("_")]
    assert not [name for name in (*fewvit.__all__, *methods) if name not in manual]


def test_the_lite_install_differs_only_by_torch():
    full, lite = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        for folder in (".", "lite")
    )
    assert lite["dependencies"] == [
        d for d in full["dependencies"] if not re.search("torch|timm", d)
    ]
    assert lite["version"] == f"{full['version']}+lite" and lite["scripts"] == full["scripts"]
    assert lite["entry-points"] == {"fewvit.fits": full["entry-points"]["fewvit.fits"]}
