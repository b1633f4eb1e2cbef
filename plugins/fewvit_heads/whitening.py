"""The `whitened` head's fit, on torch tensors and NumPy arrays alike."""

import math
from collections.abc import Mapping
from functools import reduce
from operator import iadd
from typing import Any

from array_api_compat import array_namespace, device, is_torch_array, to_device

from fewvit import Memory, class_means

Array = Any

# As multiples of the mean eigenvalue. Enrolled photos are more alike than later ones, so their
# own verdict would always go lower than serves; the last candidate is a floor.
SHRINKAGES = (10.0, 3.0, 1.0, 0.3)
ONE_SHOT_SHRINKAGE = 30.0
WELL_CONDITIONED = 0.1  # From this shrinkage up, float32 is enough for a Cholesky factor.
FLAT = 1e-12  # A mean eigenvalue that is only rounding.
LEAST_GAIN = 0.005
MOST_TRIALS = 1000
BLOCK = 2**15  # Rows.
SMALL_MATRIX = 64


def fit(
    embeddings: Array, labels: Array, state: Mapping[str, Array], options: Mapping[str, Any]
) -> Memory:
    """What an index calls in place of `Whitened.fit`, so that an edit needs no torch."""
    support = Support(embeddings, labels)
    return support.memory(support.whitening(options["shrinkage"]), math.exp(state["log_scale"]))


class Support:
    """The statistics of the normalised embeddings, which are never all held at once."""

    def __init__(self, embeddings: Array, labels: Array) -> None:
        self.embeddings, self.labels = embeddings, labels
        self.xp = xp = namespace(embeddings)
        self.counts = xp.bincount(labels)
        self.one_shot = len(labels) == len(self.counts)
        sums = xp.zeros_like(embeddings[: len(self.counts)])
        for rows in blocks(embeddings):
            classes, numbers = xp.unique_inverse(labels[rows])
            means = class_means(unit(embeddings[rows]), numbers)
            sums[classes] += means * xp.astype(xp.bincount(numbers), means.dtype)[:, None]
        self.centre = sums.sum(0) / len(labels)
        sums /= self.counts[:, None]
        self.means = sums

    def residuals(self, rows: slice | Array) -> Array:
        """With one shot, only the total covariance is known, and it stands in for the pooled."""
        around = self.centre if self.one_shot else self.means[self.labels[rows]]
        return unit(self.embeddings[rows]) - around

    def scatter(self) -> Array:
        parts = map(self.residuals, blocks(self.embeddings))
        return reduce(iadd, (part.T @ part for part in parts))

    def spectrum(self) -> tuple[Array, Array]:
        """Return the scatter's eigenvalues, and as columns the eigenvectors of those above 0."""
        if len(self.embeddings) >= len(self.centre):
            return eigen(self.scatter())
        residuals = self.residuals(slice(None))
        values, vectors = eigen(residuals @ residuals.T)
        return values, residuals.T @ vectors / values**0.5

    def whitening(self, shrinkage: float | None) -> Array | None:
        """Return W, such that W W' is the inverse of I + scatter / ridge, or None for no map."""
        if len(self.means) < 2:
            return None
        shrinkage = shrinkage or (ONE_SHOT_SHRINKAGE if self.one_shot else None)
        is_tall = 4 * len(self.embeddings) > (width := len(self.centre))
        if is_tall and shrinkage and shrinkage >= WELL_CONDITIONED:
            return self._by_cholesky(shrinkage)
        values, vectors = self.spectrum()
        if (typical := float(values.sum()) / width) < FLAT:
            return None
        if shrinkage is None:
            trial = LeaveOneOut(self, values, vectors)
            whitened = {each: trial.whitened(each * typical) for each in SHRINKAGES}
            scores = {None: trial.plain() + LEAST_GAIN} | whitened
            if (shrinkage := max(scores, key=scores.__getitem__)) is None:
                return None
        change = (1 + values / (shrinkage * typical)) ** -0.5 - 1
        return plus_identity((vectors * change) @ vectors.T)

    def _by_cholesky(self, shrinkage: float) -> Array | None:
        scatter = self.scatter()
        if (typical := float(scatter.diagonal().mean())) < FLAT:
            return None
        scatter /= shrinkage * typical
        return inverse_cholesky(plus_identity(scatter))

    def memory(self, weight: Array | None, scale: Array) -> Memory:
        means, offset = self.means, None
        if weight is not None:
            offset = -self.centre @ weight
            for rows in blocks(means):  # In place, since a million means are gigabytes.
                means[rows] = means[rows] @ weight + offset
        return Memory(means, None, "cosine", scale, normalize=True, weight=weight, offset=offset)


class LeaveOneOut:
    """How well each support image is named once it has left its class mean and the scatter.

    An image is its class mean m plus a residual r, so the inner products m.m, r.m and r.r say all.
    Along the scatter's eigenvectors, which span the residuals, whitening only reweights them.
    """

    def __init__(self, support: Support, values: Array, vectors: Array) -> None:
        xp, labels = support.xp, support.labels
        (rows,) = xp.nonzero(support.counts[labels] > 1)
        rows = sample(rows, (support.embeddings[:, 0] / lengths_of(support.embeddings))[rows])
        classes, self.labels = xp.unique_inverse(labels[rows])
        others = xp.arange(len(support.means), device=device(labels))
        others = others[~xp.isin(others, classes)]
        means = support.means[xp.concat([classes, sample(others, support.means[others, 0])])]
        self.counts = xp.astype(support.counts[labels[rows], None], values.dtype)
        self.is_own = self.labels[:, None] == xp.arange(len(means), device=device(labels))
        self.xp, self.values, self.residuals = xp, values, support.residuals(rows) @ vectors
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
        xp, weights = self.xp, 1 / (1 + self.values / ridge)
        all_mm, lengths = means.products(weights)
        all_rm = self.residuals @ (means.turned * weights).T
        rr = self.residuals**2 @ weights[:, None]
        mm, rm = lengths[self.labels, None], all_rm[self.is_own][:, None]
        shift, share = 1 / (self.counts - 1), self.counts / (self.counts - 1) / ridge
        gain = share / (1 - share * rr).clip(min=1e-6)
        image_along, mean_along = rm + rr, rm - shift * rr  # Each one's product with r.

        rivals = all_mm[self.labels] + (1 + gain * image_along) * all_rm
        rivals /= root(lengths + gain * all_rm**2)
        rivals[self.is_own] = -math.inf
        right = mm + rm - shift * image_along + gain * image_along * mean_along
        right /= root(mm - shift * (rm + mean_along) + gain * mean_along**2)
        margins = right - xp.max(rivals, axis=1, keepdims=True)
        margins /= root(mm + rm + image_along + gain * image_along**2)
        return round(float(xp.tanh(3 * margins / abs(margins).mean().clip(min=1e-12)).mean()), 4)


class Means:
    """Class means, as seen along the eigenvectors. Only the first `tried` have images on trial."""

    def __init__(self, means: Array, vectors: Array, tried: int) -> None:
        self.turned, self.tried = means @ vectors, tried
        self.plain, self.lengths = means[:tried] @ means.T, (means**2).sum(1)

    def products(self, weights: Array) -> tuple[Array, Array]:
        """Return the tried means' whitened products with all, and every mean's with itself."""
        change = self.turned * (weights - 1)
        return (
            self.plain + change[: self.tried] @ self.turned.T,
            self.lengths + (change * self.turned).sum(1),
        )


def eigen(matrix: Array) -> tuple[Array, Array]:
    """Solve on the CPU, since not every GPU has float64. Leave out what is only rounding."""
    xp = namespace(matrix)
    values, vectors = xp.linalg.eigh(xp.astype(to_device(matrix, "cpu"), xp.float64))
    kept = values > 1e-7 * values[-1]
    return tuple(
        to_device(xp.astype(part, matrix.dtype), device(matrix))
        for part in (values[kept], vectors[:, kept])
    )


def plus_identity(matrix: Array) -> Array:
    diagonal = namespace(matrix).arange(len(matrix), device=device(matrix))
    matrix[diagonal, diagonal] += 1
    return matrix


def inverse_cholesky(matrix: Array) -> Array:
    """Overwrite it with the triangular W for which W' matrix W = I. By halves, this is nearly all
    matrix products.
    """
    xp, half = namespace(matrix), len(matrix) // 2
    if len(matrix) <= SMALL_MATRIX:
        matrix[...] = xp.linalg.inv(xp.linalg.cholesky(matrix)).T
        return matrix
    first = inverse_cholesky(matrix[:half, :half])
    coupling = first.T @ matrix[:half, half:]
    matrix[half:, half:] -= coupling.T @ coupling
    second = inverse_cholesky(matrix[half:, half:])
    matrix[:half, half:], matrix[half:, :half] = -first @ (coupling @ second), 0
    return matrix


def namespace(array: Array) -> Any:
    """NumPy keeps the standard by itself, and its wrapper is slow to import."""
    return array_namespace(array, use_compat=is_torch_array(array))


def blocks(rows: Array) -> list[slice]:
    return [slice(start, start + BLOCK) for start in range(0, len(rows), BLOCK)]


def sample(rows: Array, values: Array) -> Array:
    """Pick a bounded number of rows by their values, so that the support's order cannot matter."""
    return rows[(values * 1e4 % 1).argsort()[:MOST_TRIALS]]


def unit(vectors: Array) -> Array:
    return vectors / lengths_of(vectors)[:, None]


def lengths_of(vectors: Array) -> Array:
    return root(namespace(vectors).einsum("ij,ij->i", vectors, vectors))


def root(squares: Array) -> Array:
    return squares.clip(min=1e-24) ** 0.5
