"""Feature map reconstruction networks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fewvit import Head, Memory, Shape, Tokens, class_means


class FRN(Head):
    """Scores a class by how well its photos' patches rebuild the query's, in ridge regression.

    Wertheimer, Tang and Hariharan, Few-Shot Classification with Feature Map Reconstruction
    Networks (2021), without the auxiliary loss. The penalty, the rebuilt patches' gain and the
    temperature are learned. Every patch has unit length.

    cells: the patches are averaged down to so many by so many.
    """

    pooling: Tensor

    def __init__(self, cells: int = 3) -> None:
        super().__init__()
        if cells < 1:
            raise ValueError("cells must be above 0")
        self.cells = cells
        self.log_penalty, self.log_gain = (nn.Parameter(torch.zeros(())) for _ in range(2))
        self.log_scale = nn.Parameter(torch.tensor(math.log(20)))

    def setup(self, labels: Sequence[str], shape: Shape) -> None:
        self.width = shape.width
        # Adaptive pooling as a matrix, since it exports to ONNX only for sizes that divide.
        rows, columns = (
            nn.functional.adaptive_avg_pool1d(torch.eye(side), min(side, self.cells)).T.contiguous()
            for side in shape.grid
        )
        self.register_buffer("pooling", torch.kron(rows, columns), persistent=False)

    def embed(self, tokens: Tokens) -> Tensor:
        return normalize((self.pooling @ tokens.patches).float(), dim=2).flatten(1)

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        """With S a class's patches, a patch q is rebuilt as q S' (S S' + penalty I)^-1 S."""
        pools = [embeddings[labels == c].reshape(-1, self.width) for c in labels.unique()]
        factors = nn.utils.rnn.pad_sequence(list(map(self.factor, pools)), batch_first=True)
        extra = {"factors": factors, "overlaps": factors @ factors.mT}
        means = class_means(embeddings, labels)
        return Memory(means, metric="cosine", scale=self.log_scale.exp(), extra=extra)

    def factor(self, pool: Tensor) -> Tensor:
        """Return F, with no more rows than columns, such that a patch is rebuilt as q F' F."""
        penalty = len(pool) / self.width * self.log_penalty.exp() + 1e-6
        if len(pool) > self.width:  # The rebuilding depends on S' S alone.
            jitter = 1e-4 * penalty * torch.eye(self.width).to(pool)
            pool = torch.linalg.cholesky(pool.T @ pool + jitter).T
        root = torch.linalg.cholesky(pool @ pool.T + penalty * torch.eye(len(pool)).to(pool))
        return torch.linalg.solve_triangular(root, pool, upper=False)

    def score(self, memory: Memory, queries: Tensor) -> Tensor:
        """Expand |q - gain q F' F|^2, so that no rebuilt patch is ever formed."""
        factors, gain = memory.extra["factors"], self.log_gain.exp()
        patches = queries.reshape(-1, self.width)
        codes = (factors.flatten(0, 1) @ patches.T).reshape(*factors.shape[:2], -1)
        explained = (codes * (2 * gain * codes - gain**2 * memory.extra["overlaps"] @ codes)).sum(1)
        errors = patches.square().sum(1) - explained  # (classes, patches)
        return -memory.scale * errors.reshape(len(factors), len(queries), -1).mean(2).T
