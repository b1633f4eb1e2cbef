"""Whitened prototypes."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, layer_norm, normalize

from fewvit import FewvitError, Head, Memory, Tokens

# As multiples of the mean eigenvalue. Enrolled photos are more alike than later ones, so their
# own verdict would always go lower than serves; the last candidate is a floor.
SHRINKAGES = (10.0, 3.0, 1.0, 0.3)
ONE_SHOT_SHRINKAGE = 30.0
LEAST_GAIN = 0.005
MOST_TRIALS = 1000
BLOCK = 2**15  # Rows.
TEXTURE_POOL = 6  # Channels averaged into one. It serves as well, and keeps a fit quick.


class Whitened(Head):
    """Class means under a metric that discounts how photos of one class vary.

    Embeddings are normalised, centred and multiplied by (S + shrinkage I)^(-1/2), where S is the
    pooled within-class covariance; a query's score is then its cosine to each class mean.

    shrinkage: a multiple of S's mean eigenvalue. By default leave-one-out on the support set picks
        it, with plain prototypes as one candidate.
    texture: the weight of the mean patch two thirds of the way through a ViT, beside the class
        token. It keeps shapes and surfaces that the last blocks give up for meaning.
    """

    def __init__(self, shrinkage: float | None = None, texture: float = 0.0) -> None:
        super().__init__()
        if shrinkage is not None and shrinkage <= 0:
            raise ValueError("shrinkage must be above 0")
        if texture < 0:
            raise ValueError("texture must be at least 0")
        self.shrinkage, self.texture = shrinkage, texture
        self.log_scale = nn.Parameter(torch.tensor(math.log(20)))

    def embed(self, tokens: Tokens) -> Tensor:
        if not self.texture:
            return tokens.cls
        if not tokens.depth:
            raise FewvitError("Option texture needs a plain ViT. Give -o texture=0.")
        patches = tokens.patches_before(2 * tokens.depth // 3).float()
        mean = layer_norm(patches, [int(patches.shape[2])]).mean(1)
        pooled = avg_pool1d(mean[:, None], TEXTURE_POOL)[:, 0]
        return torch.cat([normalize(tokens.cls.float()), self.texture * normalize(pooled)], dim=1)

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        support, scale = Support(embeddings, labels), self.log_scale.exp()
        means = support.means
        weight = self.whitening(support) if len(means) > 1 else None
        if weight is None:
            return Memory(means, metric="cosine", scale=scale, normalize=True)
        offset = -support.centre @ weight
        for rows in blocks(means):  # In place, since a million means are gigabytes.
            means[rows] = torch.addmm(offset, means[rows], weight)
        return Memory(
            means, metric="cosine", scale=scale, normalize=True, weight=weight, offset=offset
        )

    @torch.no_grad()  # The gradient of an eigendecomposition is unstable.
    def whitening(self, support: "Support") -> Tensor | None:
        """Return the (width, width) map, or None for plain prototypes."""
        values, vectors = support.spectrum()
        unit = values.sum() / len(vectors)
        if unit < 1e-12:
            return None
        shrinkage = self.shrinkage or (ONE_SHOT_SHRINKAGE if support.one_shot else None)
        if shrinkage is None:
            trial = LeaveOneOut(support, values, vectors)
            whitened = {s: trial.whitened(float(s * unit)) for s in SHRINKAGES}
            scores = {None: trial.plain() + LEAST_GAIN} | whitened
            if (shrinkage := max(scores, key=scores.__getitem__)) is None:
                return None
        return factor(values, vectors, shrinkage * unit)


def blocks(rows: Tensor) -> list[slice]:
    return [slice(start, start + BLOCK) for start in range(0, len(rows), BLOCK)]


class Support:
    """The statistics of the normalised embeddings, which are never all held at once."""

    def __init__(self, embeddings: Tensor, labels: Tensor) -> None:
        self.embeddings, self.labels = embeddings, labels
        self.counts = torch.bincount(labels)
        self.one_shot = len(labels) == len(self.counts)
        sums = embeddings.new_zeros(len(self.counts), embeddings.shape[1])
        for rows in blocks(embeddings):
            sums.index_add_(0, labels[rows], normalize(embeddings[rows]))
        self.centre = sums.sum(0) / len(labels)
        self.means = sums.div_(self.counts[:, None])

    def residuals(self, rows: slice | Tensor) -> Tensor:
        """With one shot, only the total covariance is known, and it stands in for the pooled."""
        around = self.centre if self.one_shot else self.means[self.labels[rows]]
        return normalize(self.embeddings[rows]) - around

    def spectrum(self) -> tuple[Tensor, Tensor]:
        """Return the eigenvalues and eigenvectors (as columns) of the residuals' scatter matrix."""
        device = self.embeddings.device
        solver = "cpu" if device.type == "mps" else device
        if len(self.embeddings) < self.embeddings.shape[1]:
            residuals = self.residuals(slice(None)).to(solver).double()
            _, singular, rows = torch.linalg.svd(residuals, full_matrices=False)
            values, vectors = singular**2, rows.T
        else:
            parts = map(self.residuals, blocks(self.embeddings))
            scatter = sum((part.T @ part).to(solver).double() for part in parts)
            values, vectors = torch.linalg.eigh(scatter)
        return values.clamp(min=0).float().to(device), vectors.float().to(device)


def factor(values: Tensor, vectors: Tensor, ridge: Tensor) -> Tensor:
    """Return (I + scatter / ridge)^(-1/2), which leaves unseen directions as they are."""
    change = (1 + values / ridge).rsqrt() - 1
    return torch.eye(len(vectors)).to(vectors) + (vectors * change) @ vectors.T


class LeaveOneOut:
    """How well each support image is named once it has left its class mean and the scatter.

    An image is its class mean m plus a residual r, so the inner products m.m, r.m and r.r say all.
    Along the scatter's eigenvectors, which span the residuals, whitening only reweights them.
    """

    def __init__(self, support: Support, values: Tensor, vectors: Tensor) -> None:
        embeddings, labels = support.embeddings, support.labels
        rows = torch.nonzero(support.counts[labels] > 1)[:, 0]
        rows = sample(rows, (embeddings[:, 0] / embeddings.norm(dim=1).clamp(min=1e-12))[rows])
        classes, self.labels = labels[rows].unique(return_inverse=True)
        others = torch.arange(len(support.means), device=labels.device)
        others = others[~torch.isin(others, classes)]
        means = support.means[torch.cat([classes, sample(others, support.means[others, 0])])]
        self.counts, self.values = support.counts[labels[rows], None], values
        self.residuals = support.residuals(rows) @ vectors
        self.raw = Means(means, vectors, len(classes))
        self.centred = Means(means - support.centre, vectors, len(classes))

    def plain(self) -> float:
        return self.score(self.raw, math.inf)

    def whitened(self, ridge: float) -> float:
        return self.score(self.centred, ridge)

    def score(self, means: "Means", ridge: float) -> float:
        """Return a smooth accuracy: each image's cosine to its own class, less the best rival's.

        Leaving an image out of a class of n moves the mean by -r / (n - 1), and takes
        n / (n - 1) r r' from the scatter. By Sherman-Morrison, the latter adds gain x (a.r)(b.r)
        to each whitened inner product a.b. So no image needs a fit of its own.
        """
        weights = 1 / (1 + self.values / ridge)
        all_mm, lengths = means.products(weights)
        all_rm = self.residuals @ (means.turned * weights).T
        rr = self.residuals.square() @ weights[:, None]
        own = self.labels[:, None]
        mm, rm = lengths[own], all_rm.gather(1, own)
        shift, share = 1 / (self.counts - 1), self.counts / (self.counts - 1) / ridge
        gain = share / (1 - share * rr).clamp(min=1e-6)
        image_along, mean_along = rm + rr, rm - shift * rr  # Each one's product with r.

        rivals = all_mm[self.labels] + (1 + gain * image_along) * all_rm
        rivals /= root(lengths + gain * all_rm**2)
        rival = rivals.scatter(1, own, -math.inf).amax(1, keepdim=True)
        right = mm + rm - shift * image_along + gain * image_along * mean_along
        right /= root(mm - shift * (rm + mean_along) + gain * mean_along**2)
        margins = (right - rival) / root(mm + rm + image_along + gain * image_along**2)
        typical = margins.abs().mean().clamp(min=1e-12)
        return round(float(torch.tanh(3 * margins / typical).mean()), 4)


class Means:
    """Class means, as seen along the eigenvectors. Only the first `tried` have images on trial."""

    def __init__(self, means: Tensor, vectors: Tensor, tried: int) -> None:
        self.turned, self.tried = means @ vectors, tried
        self.plain, self.lengths = means[:tried] @ means.T, means.square().sum(1)

    def products(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tried means' whitened products with all, and every mean's with itself."""
        change = self.turned * (weights - 1)
        return (
            self.plain + change[: self.tried] @ self.turned.T,
            self.lengths + (change * self.turned).sum(1),
        )


def sample(rows: Tensor, values: Tensor) -> Tensor:
    """Pick a bounded number of rows by their values, so that the support's order cannot matter."""
    return rows[values.mul(1e4).frac().argsort()[:MOST_TRIALS]]


def root(squares: Tensor) -> Tensor:
    return squares.clamp(min=1e-24).sqrt()
