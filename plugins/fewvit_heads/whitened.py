"""Whitened prototypes."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, layer_norm, normalize

from fewvit import FewvitError, Head, Memory, Tokens
from fewvit_heads.whitening import Support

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
        support = Support(embeddings, labels)
        with torch.no_grad():  # The gradient of an eigendecomposition is unstable.
            weight = support.whitening(self.shrinkage)
        return support.memory(weight, self.log_scale.exp())
