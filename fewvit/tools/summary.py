"""`evaluate`'s figures in words, for the terminal and the report alike."""

from typing import Any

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
