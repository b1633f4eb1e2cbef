"""What `index info` knows, in words."""

from typing import Any

import fewvit
from fewvit.cli.output import pairs, say, say_json, table, wants_json
from fewvit.errors import listing, plural

SCORING = {
    "memory": "",
    "graph": ", with its own score as a graph",
    "torch": ", whose score needs torch and the head to predict",
    "together": ", which is transductive under `predict --together`",
}
ENGINES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "torch": "torch"}
LISTED = 200
CONFUSED_SHOWN = 3


def give(index: "fewvit.Index") -> None:
    if wants_json():  # Only then, since there may be a million labels to read.
        say_json(index.info())


def size_of(index: "fewvit.Index") -> str:
    manifest = index._live.manifest()
    note = " Its answers are approximate at this size." if manifest.rule else ""
    images = manifest.ledger.rows.get("enrolled", 0)
    return f"{index.path} holds {_holds(images, manifest.classes)}.{note}"


def show(facts: dict[str, Any]) -> None:
    missing, labels = facts["why_uncalibrated"], list(facts["classes"])
    stale = f"approximate, with {plural(facts['edits_since_refit'], 'edit')} since `index refit`"
    rows = [
        ("Holds", _holds(facts["images"], len(labels))),
        ("Head", facts["head"] + SCORING[facts["scoring"]]),
        *map(_encoder, facts["encoders"]),
        *_engines(facts["engines"]),
        ("Search", stale if facts["approximate"] else "exact"),
        ("Calibration", f"none. {missing}" if missing else calibration(facts["calibration"])),
        ("Photos", "kept in the index" if facts["keep_photos"] else "not kept"),
        ("Format", facts["format"]),
    ]
    if facts["levels"]:
        rows.append(("Deep images", "black is {:g}, and white is {:g}".format(*facts["levels"])))
    table([*rows, *outlook(facts)])
    say()
    table((facts["classes"][k], k, pairs(facts["data"].get(k, {}))) for k in labels[:LISTED])
    table((0, label, pairs(data)) for label, data in list(facts["empty_classes"].items())[:LISTED])
    if len(labels) > LISTED:
        say("--json lists the rest.")


def outlook(facts: dict[str, Any]) -> list[tuple[str, str]]:
    rows, estimate, names_weight = [], facts["estimate"], facts["names_weight"]
    if inspection := facts["inspection"]:
        rows.append(("Inspects", "a part is unknown if some place on it is unlike the good ones"))
        rows += [("", advice) for advice in inspection["advice"]]
    if facts["any_angle"]:
        rows.append(("Angle", "any"))
    if pile := facts["unlabelled"]:
        learned = f"learned from {pile['used']:,} of {plural(pile['photos'], 'photo')}"
        rows.append(
            ("Unlabelled", learned if pile["used"] else f"left out. {pile['why_left_out']}")
        )
    if facts["calibration"]["max_error"]:
        rows.append(("Sure", facts["why_nothing_is_sure"] or promise(facts["calibration"])))
    if facts["tuning"]:
        rows.append(("Tuning", _tuning(facts["tuning"])))
    if finder := facts["finder"]:
        rows += [("Finder", _finder(finder)), *[("", finder["advice"])] * bool(finder["advice"])]
    if names_weight is not None and sum(map(bool, facts["classes"].values())) > 1:
        unused = "left out, since they do not describe the photos"
        rows.append(("Class names", f"weight {names_weight:.2g}" if names_weight else unused))
    if alone := [label for label, photos in facts["classes"].items() if not photos]:
        rows.append(("By name alone", listing(alone, 5)))
    if estimate is None:
        return [*rows, ("No estimate", facts["why_no_estimate"])]
    low, high = estimate["interval"]
    expected = f"about {estimate['accuracy']:.0%} right on later photos ({low:.0%} to {high:.0%})"
    rows.append(("Expect", expected))
    for number, pair in enumerate(estimate["confused"][:CONFUSED_SHOWN]):
        text = f"{' and '.join(pair['labels'])} ({plural(pair['images'], 'photo')})"
        rows.append(("" if number else "Most confused", text))
    return [*rows, ("Next step", estimate["next_step"])]


def _tuning(found: dict[str, Any]) -> str:
    if found["before"] is None:
        return "left out, since too few photos can be held out to show that it helps"
    if not found["photos"]:
        return f"left out, since it did not help on {plural(found['held_out'], 'held-out photo')}"
    return (
        f"{found['before']:.0%} expected before and {found['after']:.0%} after, from "
        f"{plural(found['photos'], 'photo')}; {found['added_since']:,} added since"
    )


def _finder(found: dict[str, Any]) -> str:
    learned = f"from {plural(found['boxes'], 'box')} in {plural(found['scenes'], 'scene')}"
    if not found["held_out"]:
        return learned
    return (
        f"{learned}; on {plural(found['held_out'], 'held-out scene')}, average precision "
        f"{found['average_precision']:.0%}, and counts off by {found['count_error']:.0%} at "
        f"--min-score {found['min_score']:g}"
    )


def _encoder(encoder: dict[str, Any]) -> tuple[str, str]:
    title = f"{encoder['name'].capitalize()} encoder"
    return title, "{backbone} in {precision} ({reason})".format_map(encoder)


def _engines(engines: dict[str, dict[str, str]]) -> list[tuple[str, str]]:
    """Graphs that run alike share a row."""
    names: dict[str, list[str]] = {}
    for name, each in engines.items():
        how = f"{ENGINES[each['engine']]} in {each['precision']} ({each['reason']})"
        names.setdefault(how, []).append(name)
    return [
        ("Engine", f"{', '.join(own)}: " * (len(names) > 1) + how) for how, own in names.items()
    ]


def _holds(images: int, classes: int) -> str:
    return f"{plural(images, 'image')} in {plural(classes, 'class')}"


def promise(state: dict[str, Any]) -> str:
    return (
        f"About {state['sure_share']:.0%} of answers will be sure. With 90% confidence, at most "
        f"{100 * state['max_error']:g}% of those are wrong, on photos like the calibration's."
    )


def calibration(state: dict[str, Any]) -> str:
    if state["kind"] == "single":
        return "rough, since no photo can be held out (`index calibrate` on others is more exact)"
    text = (
        f"on {plural(state['images'], state['kind'] + ' image')}, to keep {state['keep']:.0%} "
        "of known images"
    )
    inspects = state["score"] == "patches"
    if state["kind"] == "separate" and not inspects:
        text += f" and cover {state['coverage']:.0%}"
    if (rejected := state["unknown_rejected"]) is not None:
        others = "faulty parts that it was given" if inspects else "strangers"
        return f"{text}; that rejects {rejected:.0%} of the {others}"
    return text + " (`index calibrate` on other photos is more exact)" * (
        state["kind"] == "enrolled"
    )
