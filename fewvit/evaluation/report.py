"""What `evaluate` found, in words and as one HTML page. Many classes make neither longer."""

import base64
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fewvit.evaluation import charts
from fewvit.evaluation.subject import IndexSubject
from fewvit.evaluation.trial import Case, Trial
from fewvit.outputs import begins_with

OPENING = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<title>fewvit report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
"""
MATRIX_CLASSES = 20
RECALL_CLASSES = 20
MAP_CLASSES = 40
MAP_POINTS = 800
MISTAKES = 16
RATES = {
    "balanced_accuracy": "Balanced accuracy",
    "top5_accuracy": "Top-5 accuracy",
    "known_kept": "Known images kept",
    "unknown_rejected": "Strangers rejected",
    "coverage": "Shortlist coverage",
}
NUMBERS = {
    "shortlist_size": "Shortlist size",
    "calibration_error": "Calibration error",
    "auroc": "AUROC",
}
SHOWN_ELSEWHERE = {"images", "accuracy", "interval", "recall", "confused", "warnings"}


def is_report(path: Path) -> bool:
    return begins_with(path, OPENING.encode())


def render(trial: Trial, figures: dict[str, Any]) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fewvit.evaluation", "."), autoescape=True, trim_blocks=True
    )
    environment.filters["uri"] = _data_uri
    cases, subject = trial.cases, trial.subject
    pairs = Counter((case.image.label, case.prediction.label) for case in cases)
    names = {name: i for i, name in enumerate(sorted({name for pair in pairs for name in pair}))}
    wrong = sorted((c for c in cases if not c.right), key=lambda c: -c.prediction.confidence)
    trade_off = None
    if isinstance(subject, IndexSubject) and trial.strangers and trial.known:
        known, strangers = (
            [c.familiarity for c in side] for side in (trial.known, trial.strangers)
        )
        trade_off = charts.trade_off(known, strangers, subject.calibration.threshold)
    return OPENING + environment.get_template("report.html.j2").render(
        figures=figures,
        headline=headline(figures),
        overview=charts.confusion(
            [names[c.image.label] for c in cases],
            [names[c.prediction.label] for c in cases],
            len(names),
        ),
        reliability=charts.reliability(
            [c.prediction.confidence for c in cases], [c.right for c in cases]
        ),
        trade_off=trade_off,
        classes=len(names),
        matrix=_most_confused(pairs),
        pairs=pairs,
        sizes=Counter(case.image.label for case in cases),
        recall=sorted(figures["recall"].items(), key=lambda item: item[1])[:RECALL_CLASSES],
        points=_map(trial, subject.project),
        mistakes=[(c, subject.neighbours(c.image, 3)) for c in wrong[:MISTAKES]],
    )


def _data_uri(image: bytes) -> str:
    kind = "png" if image.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def _most_confused(pairs: Counter[tuple[str, str]]) -> list[str]:
    worst_first = sorted(pairs, key=lambda pair: (pair[0] == pair[1], -pairs[pair]))
    return sorted(
        list(dict.fromkeys(name for pair in worst_first for name in pair))[:MATRIX_CLASSES]
    )


def _map(trial: Trial, project: Callable[[np.ndarray], np.ndarray]) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)

    def sample(items: list[Any], most: int) -> list[Any]:
        return [items[i] for i in np.sort(rng.permutation(len(items))[:most])]

    labels = sample(sorted({case.image.label for case in trial.cases}), MAP_CLASSES)
    hues = {label: round(137.5 * i) % 360 for i, label in enumerate(labels)}
    shown: list[Case] = sample([c for c in trial.cases if c.image.label in hues], MAP_POINTS)
    strangers = sample(trial.strangers, len(shown) // 4 + 1)
    places = charts.flatten(
        project(np.stack([case.image.vectors[0] for case in shown + strangers]))
    )
    return [
        {
            "x": 20 + 860 * x,
            "y": 20 + 440 * y,
            "case": case,
            "hue": hues[case.image.label] if i < len(shown) else None,
        }
        for i, (case, (x, y)) in enumerate(zip(shown + strangers, places.tolist(), strict=True))
    ]


SHOWN_ELSEWHERE |= {"missing_labels", "unreadable", "unknown_images"}


def headline(figures: dict[str, Any]) -> list[tuple[str, str]]:
    low, high = figures["interval"]
    rows = [
        ("Images", f"{figures['images']:,}"),
        ("Accuracy", f"{figures['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})"),
    ]
    for names, style in ((RATES, ".1%"), (NUMBERS, ".3f")):
        rows += [
            (name, format(figures[k], style))
            for k, name in names.items()
            if figures.get(k) is not None
        ]
    from_head = [
        key for key in figures if key not in SHOWN_ELSEWHERE | RATES.keys() | NUMBERS.keys()
    ]
    return rows + [(key.replace("_", " ").capitalize(), _words(figures[key])) for key in from_head]


def _words(value: Any) -> str:
    if isinstance(value, dict):
        return "  ".join(f"{key}:{_words(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ("\n" if any(isinstance(v, dict) for v in value) else "  ").join(map(_words, value))
    return f"{value:.3f}" if isinstance(value, float) else str(value)
