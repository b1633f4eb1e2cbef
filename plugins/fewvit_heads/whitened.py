"""Whitened prototypes."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fewvit import Head, Memory, class_means

# As multiples of the mean eigenvalue. Enrolled photos are more alike than later ones, so their
# own verdict would always go lower than serves; the last candidate is a floor.
SHRINKAGES = (10.0, 3.0, 1.0, 0.3)
ONE_SHOT_SHRINKAGE = 30.0
LEAST_GAIN = 0.005
MOST_TRIALS = 1000


class Whitened(Head):
    """Class means under a metric that discounts how photos of one class vary.

    Embeddings are normalised, centred and multiplied by (S + shrinkage I)^(-1/2), where S is the
    pooled within-class covariance; a query's score is then its cosine to each class mean.

    shrinkage: a multiple of S's mean eigenvalue. By default leave-one-out on the support set picks
        it, with plain prototypes as one candidate.
    """

    def __init__(self, shrinkage: float | None = None) -> None:
        super().__init__()
        if shrinkage is not None and shrinkage <= 0:
            raise ValueError("shrinkage must be above 0")
        self.shrinkage = shrinkage
        self.log_scale = nn.Parameter(torch.tensor(math.log(20)))

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        features, scale = normalize(embeddings), self.log_scale.exp()
        means, centre = class_means(features, labels), features.mean(0)
        weight = self.whitening(features, labels, means) if len(means) > 1 else None
        if weight is None:
            return Memory(means, metric="cosine", scale=scale, normalize=True)
        offset = -centre @ weight
        return Memory(
            torch.addmm(offset, means, weight), None, "cosine", scale, None, True, weight, offset
        )

    @torch.no_grad()  # The gradient of an eigendecomposition is unstable.
    def whitening(self, features: Tensor, labels: Tensor, means: Tensor) -> Tensor | None:
        """Return the (width, width) map, or None for plain prototypes."""
        one_shot = len(features) == len(means)  # Then only the total covariance is known.
        values, vectors = spectrum(features - (features.mean(0) if one_shot else means[labels]))
        unit = values.sum() / features.shape[1]
        if unit < 1e-12:
            return None
        shrinkage = self.shrinkage or (ONE_SHOT_SHRINKAGE if one_shot else None)
        if shrinkage is None:
            trial = LeaveOneOut(features, labels, means)
            scores = {None: trial.plain() + LEAST_GAIN} | {
                s: trial.whitened(factor(values, vectors, s * unit), s * unit) for s in SHRINKAGES
            }
            if (shrinkage := max(scores, key=scores.__getitem__)) is None:
                return None
        return factor(values, vectors, shrinkage * unit)


def spectrum(residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues and eigenvectors (as columns) of the scatter matrix."""
    device = residuals.device
    residuals = residuals.cpu() if device.type == "mps" else residuals
    if len(residuals) < residuals.shape[1]:
        _, singular, rows = torch.linalg.svd(residuals.double(), full_matrices=False)
        values, vectors = singular**2, rows.T
    else:
        values, vectors = torch.linalg.eigh((residuals.T @ residuals).double())
    return values.clamp(min=0).float().to(device), vectors.float().to(device)


def factor(values: Tensor, vectors: Tensor, ridge: Tensor) -> Tensor:
    """Return (I + scatter / ridge)^(-1/2), which leaves unseen directions as they are."""
    change = (1 + values / ridge).rsqrt() - 1
    return torch.eye(len(vectors)).to(vectors) + (vectors * change) @ vectors.T


class LeaveOneOut:
    """How well each support image is named once it has left its class mean and the scatter."""

    def __init__(self, features: Tensor, labels: Tensor, means: Tensor) -> None:
        counts = torch.bincount(labels)[labels]
        rows = torch.nonzero(counts > 1)[:, 0]
        # A bounded sample, picked by value so that the support's order cannot matter.
        rows = rows[features[rows, 0].mul(1e4).frac().argsort()[:MOST_TRIALS]]
        classes, self.labels = labels[rows].unique(return_inverse=True)
        others = torch.arange(len(means), device=labels.device)
        others = others[~torch.isin(others, classes)]
        others = others[means[others, 0].mul(1e4).frac().argsort()[:MOST_TRIALS]]
        self.queries, self.means = features[rows], means[torch.cat([classes, others])]
        self.centre, self.counts = features.mean(0), counts[rows, None]

    def plain(self) -> float:
        return self.score(self.queries, self.means, math.inf)

    def whitened(self, weight: Tensor, ridge: Tensor) -> float:
        return self.score(
            (self.queries - self.centre) @ weight, (self.means - self.centre) @ weight, float(ridge)
        )

    def score(self, queries: Tensor, means: Tensor, ridge: float) -> float:
        """Return a smooth accuracy. Leaving an image out is a rank-one change of the metric,
        which by Sherman-Morrison adds gain x (a.r)(b.r) to each inner product a.b."""
        residuals = queries - means[self.labels]
        own = means[self.labels] - residuals / (self.counts - 1)
        share = self.counts / (self.counts - 1) / ridge
        gain = share / (1 - share * residuals.square().sum(1, keepdim=True)).clamp(min=1e-6)

        def inner(a: Tensor, b: Tensor) -> Tensor:
            plain, a_along, b_along = (
                (x * y).sum(1, keepdim=True) for x, y in ((a, b), (a, residuals), (b, residuals))
            )
            return plain + gain * a_along * b_along

        along = residuals @ means.T
        products = queries @ means.T + gain * (queries * residuals).sum(1, keepdim=True) * along
        rivals = products / (means.square().sum(1) + gain * along**2).sqrt().clamp(min=1e-12)
        rival = rivals.scatter(1, self.labels[:, None], -math.inf).amax(1, keepdim=True)
        right = inner(queries, own) / inner(own, own).sqrt().clamp(min=1e-12)
        margins = (right - rival) / inner(queries, queries).sqrt().clamp(min=1e-12)
        return round(
            float(torch.tanh(3 * margins / margins.abs().mean().clamp(min=1e-12)).mean()), 4
        )
