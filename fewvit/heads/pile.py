"""Learning from unlabelled photos, for any head: self-training with soft labels.

The head's first answers start it. Each round then fits a small linear discriminant on the surest
answers. No photo is named by a fit that holds its own label, or a wrong one would confirm itself.
"""

import numpy as np

from fewvit.arrays import log_softmax, unit
from fewvit.heads.memory import class_means
from fewvit.heads.support import Pile, Support

SHARES = np.linspace(0.3, 0.9, 8)  # Of each class's photos, that each round learns from.
FOLDS = 3
SHARPNESS = 1.6  # For scores with a deviation of 1.
SHRINKAGE = 0.2  # Of the mean variance within a class.
ANCHOR = 2  # In a class's mean, a labelled photo counts as so many unlabelled ones.


def soft_labels(support: Support, pile: Pile, logits: np.ndarray) -> np.ndarray:
    """Improve on the head's `logits` for the pile. Return probabilities: (photos, classes)."""
    flat, rng = support.flattened(), np.random.default_rng(0)
    known, points = pile.reduce(flat.vectors), pile.reduce(pile.vectors)
    scores = _standardised(logits)
    for share in SHARES:
        probabilities = _probabilities(scores)
        labels, is_taken = probabilities.argmax(1), surest(probabilities, share)
        folds, fresh = rng.permutation(len(points)) % FOLDS, np.empty_like(scores)
        for fold in range(FOLDS):
            rows = is_taken & (folds != fold)
            taught = np.vstack([known, points[rows]]), np.append(flat.classes, labels[rows])
            fresh[folds == fold] = _discriminant(*taught, points[folds == fold])
        scores = (scores + _standardised(fresh)) / 2
    return _probabilities(scores)


def surest(probabilities: np.ndarray, share: float) -> np.ndarray:
    """Mark so much of each class's photos, the likeliest first."""
    labels = probabilities.argmax(1)
    order, sizes = np.lexsort((-probabilities.max(1), labels)), np.bincount(labels)
    places = np.empty(len(labels), int)
    places[order] = np.arange(len(labels)) - (sizes.cumsum() - sizes)[labels[order]]
    return places < share * sizes[labels]


def with_stand_ins(support: Support, pile: Pile, probabilities: np.ndarray) -> Support:
    """Return the flattened support, with embeddings added that stand for the pile.

    A head takes only hard labels, which would lose most of the gain from a lopsided pile. So it gets
    each class's soft mean, plus and minus each photo's residual from the mean that it expects. Those
    have the same means and the same scatter as the soft labels do.
    """
    flat, weights = support.flattened(), probabilities**2
    sizes, masses = np.bincount(support.classes), weights.sum(0)
    labelled = np.stack([flat.vectors_of(number).mean(0) for number in range(len(sizes))])
    sums = ANCHOR * sizes[:, None] * labelled + weights.T @ pile.vectors
    means = (sums / (ANCHOR * sizes + masses)[:, None]).astype(np.float32)
    residuals = pile.vectors - probabilities @ means
    turns = (np.arange(len(residuals)) + 0.5) / len(residuals)
    owners = np.searchsorted(masses.cumsum() / masses.sum(), turns)
    vectors = np.vstack([flat.vectors, means[owners] + residuals, means[owners] - residuals])
    return Support(vectors, np.concatenate([flat.classes, owners, owners]), [])


def _standardised(scores: np.ndarray) -> np.ndarray:
    centred = scores - scores.mean(1, keepdims=True)
    return centred / max(float(centred.std()), 1e-12)


def _probabilities(scores: np.ndarray) -> np.ndarray:
    """Class sizes are evened once. A class with a typical photo would otherwise draw them all."""
    probabilities = np.exp(log_softmax(SHARPNESS * _standardised(scores)))
    probabilities /= probabilities.mean(0)
    return (probabilities / probabilities.sum(1, keepdims=True)).astype(np.float32)


def _discriminant(points: np.ndarray, labels: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return each query's cosine to each class's mean, once the classes' scatter is whitened."""
    means = class_means(points, labels)
    residuals = (points - means[labels]).astype(np.float64)
    scatter = residuals.T @ residuals
    ridge = max(SHRINKAGE * scatter.diagonal().mean(), 1e-12)
    whitening = np.linalg.inv(np.linalg.cholesky(scatter / ridge + np.eye(len(scatter)))).T
    return unit(queries @ whitening) @ unit(means @ whitening).T
