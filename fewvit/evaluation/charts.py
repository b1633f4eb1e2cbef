"""The report's charts, as PNG. They hold no labels: those stay text, in the page."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from fewvit.calibration import metrics

MOST_CELLS = 200


def _chart(x: str, y: str) -> Any:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(4.2, 3.9), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    return axes


def _png(axes: Any) -> bytes:
    stream = io.BytesIO()
    axes.figure.savefig(stream, format="png", dpi=110)
    return stream.getvalue()


def confusion(actual: Sequence[int], predicted: Sequence[int], classes: int) -> bytes:
    """Draw the whole matrix. With many classes, neighbours share a cell."""
    axes = _chart("Predicted class, in name order", "Actual class")
    counts = np.histogram2d(actual, predicted, min(classes, MOST_CELLS), [(0, classes)] * 2)[0]
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    axes.imshow(shares**0.5, cmap="Blues", vmin=0, vmax=1, extent=(0, classes, classes, 0))
    axes.locator_params(integer=True)
    return _png(axes)


def reliability(confidences: Sequence[float], right: Sequence[bool]) -> bytes:
    axes = _chart("Confidence", "Accuracy")
    claimed, accuracy, counts = np.array(metrics.reliability(confidences, right)).T
    axes.plot([0, 1], [0, 1], ":", color="grey", label="perfect")
    axes.plot(claimed, accuracy)
    axes.scatter(claimed, accuracy, s=10 + 200 * counts / counts.max(), label="area shows images")
    axes.legend(loc="lower right", markerscale=0.6)
    return _png(axes)


def trade_off(known: Sequence[float], strangers: Sequence[float], threshold: float | None) -> bytes:
    def rates(cuts: Any) -> tuple[np.ndarray, np.ndarray]:
        kept = 1 - np.searchsorted(np.sort(known), cuts) / len(known)
        return kept, np.searchsorted(np.sort(strangers), cuts) / len(strangers)

    axes = _chart("Known images kept", "Strangers rejected")
    axes.plot(*rates(np.sort([*known, *strangers, np.inf])))
    if threshold is not None:
        axes.plot(*rates([threshold]), "o", color="tab:orange", label="threshold in force")
        axes.legend(loc="lower left")
    axes.grid(alpha=0.3)
    return _png(axes)


def flatten(vectors: np.ndarray) -> np.ndarray:
    """Place embeddings in the unit square, with t-SNE."""
    if len(vectors) < 4 or vectors.shape[1] < 2 or not np.ptp(vectors, axis=0).any():
        return np.linspace(0, 1, len(vectors))[:, None].repeat(2, 1)
    from sklearn.manifold import TSNE

    perplexity = min(30, (len(vectors) - 1) / 3)
    points = TSNE(
        perplexity=perplexity, metric="cosine", max_iter=500, random_state=0
    ).fit_transform(vectors)
    return (points - points.min(0)) / np.ptp(points, axis=0).clip(min=1e-9)
