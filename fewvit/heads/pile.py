"""Learning from unlabelled photos, for any head: self-training with soft labels.

The head's first answers start it. Each round then fits a small linear discriminant on the surest
answers. No photo is named by a fit that holds its own label, or a wrong one would confirm itself.

Class sizes are evened once, since a class with a typical photo would draw too many. A class that
the head first took few photos for gives them up, since the pile probably lacks it. Last, the head
is fitted on made-up embeddings with the means and the scatter of the final probabilities.
"""

import numpy as np

from fewvit.arrays import log_softmax, unit
from fewvit.heads.memory import class_means
from fewvit.heads.support import Pile, Support

SHARES = np.linspace(0.3, 0.9, 8)  # Of each class's photos, that each round learns from.
FOLDS = 3
SHARPENING = 0.3  # Scores with a deviation of 1 grow by this times the log of the classes.
SHRINKAGE = 0.2  # Of the mean variance within a class.
ANCHOR = 2  # A labelled photo counts as so many unlabelled ones.
LEAST_AGREEMENT = 0.3  # Of a well-found class's. With less, a class seems absent from the pile.


def soft_labels(support: Support, pile: Pile, logits: np.ndarray) -> np.ndarray:
    """Improve on the head's `logits` for the pile. Return probabilities: (photos, classes)."""
    flat, rng = support.flattened(), np.random.default_rng(0)
    known, classes = pile.reduce(flat.vectors).repeat(ANCHOR, 0), flat.classes.repeat(ANCHOR)
    points, scores = pile.reduce(pile.vectors), _standardised(logits)
    for share in SHARES:
        probabilities = _probabilities(scores)
        labels, is_taken = probabilities.argmax(1), surest(probabilities, share)
        folds, fresh = rng.permutation(len(points)) % FOLDS, np.empty_like(scores)
        for fold in range(FOLDS):
            rows = is_taken & (folds != fold)
            taught = np.vstack([known, points[rows]]), np.append(classes, labels[rows])
            fresh[folds == fold] = _discriminant(*taught, points[folds == fold])
        scores = (scores + _standardised(fresh)) / 2
    return _without_absent_classes(_probabilities(scores), logits)


def surest(probabilities: np.ndarray, share: float) -> np.ndarray:
    """Mark so much of each class's photos, the likeliest first."""
    labels = probabilities.argmax(1)
    order, sizes = np.lexsort((-probabilities.max(1), labels)), np.bincount(labels)
    places = np.empty(len(labels), int)
    places[order] = np.arange(len(labels)) - (sizes.cumsum() - sizes)[labels[order]]
    return places < share * sizes[labels]


def with_stand_ins(support: Support, pile: Pile, probabilities: np.ndarray) -> Support:
    """Return the flattened support, with embeddings added that stand for the pile.

    A head takes only hard labels, which would lose much of the gain from a lopsided pile. So it
    gets the classes' soft means, plus and minus each photo's residual from its expected mean. Those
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
    sharpness = 1 + SHARPENING * np.log(scores.shape[1])
    probabilities = np.exp(log_softmax(sharpness * _standardised(scores)))
    probabilities /= probabilities.mean(0)
    return probabilities / probabilities.sum(1, keepdims=True)


def _without_absent_classes(probabilities: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Evening also fills a class that the pile lacks, with photos that the head took for others."""
    weights, first = probabilities**2, np.exp(log_softmax(2 * _standardised(logits)))
    agreement = (weights * first).sum(0) / weights.sum(0)
    presence = (agreement / (LEAST_AGREEMENT * np.quantile(agreement, 0.75))).clip(max=1) ** 2
    probabilities = probabilities * presence
    return (probabilities / probabilities.sum(1, keepdims=True)).astype(np.float32)


def _discriminant(points: np.ndarray, labels: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return each query's cosine to each class's mean, once the classes' scatter is whitened."""
    means = class_means(points, labels)
    residuals = (points - means[labels]).astype(np.float64)
    scatter = residuals.T @ residuals
    ridge = max(SHRINKAGE * scatter.diagonal().mean(), 1e-12)
    whitening = np.linalg.inv(np.linalg.cholesky(scatter / ridge + np.eye(len(scatter)))).T
    return unit(queries @ whitening) @ unit(means @ whitening).T
