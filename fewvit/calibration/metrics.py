"""The statistics that calibration and evaluation share."""

from collections.abc import Sequence

import numpy as np

BINS = 10
Values = Sequence[float] | np.ndarray


def wilson_interval(right: float, total: float) -> list[float]:
    """Return the 95% interval of a rate. Unlike the normal one, it holds near 0 and 1."""
    z2, rate = 1.959964**2, right / total
    centre = (rate + z2 / (2 * total)) / (1 + z2 / total)
    margin = (z2 * (rate * (1 - rate) / total + z2 / (4 * total**2))) ** 0.5 / (1 + z2 / total)
    return [min(rate, max(0.0, centre - margin)), max(rate, min(1.0, centre + margin))]


def reliability(confidences: Values, right: Values) -> list[tuple[float, float, int]]:
    """Return the mean confidence, the accuracy and the count of each filled bin."""
    claimed, correct = np.asarray(confidences), np.asarray(right, dtype=float)
    bins = np.minimum((claimed * BINS).astype(int), BINS - 1)
    return [
        (float(claimed[bins == b].mean()), float(correct[bins == b].mean()), int((bins == b).sum()))
        for b in np.unique(bins)
    ]


def calibration_error(confidences: Values, right: Values) -> float:
    """Return the expected gap between confidence and accuracy."""
    bins = reliability(confidences, right)
    return sum(abs(claimed - accuracy) * count for claimed, accuracy, count in bins) / len(right)


def auroc(known: Values, strangers: Values) -> float:
    """Return the chance that a known image scores above a stranger, ties counting half."""
    ordered = np.sort(strangers)
    below = np.searchsorted(ordered, known, "left") + np.searchsorted(ordered, known, "right")
    return float(below.mean() / (2 * len(ordered)))
