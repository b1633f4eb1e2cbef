"""Almost no inner loop."""

import contextlib
import io
import math
from typing import Any

import torch
from torch import Tensor, nn

from fewvit import FewvitError, Head, Memory

INSTALL = """\
The anil head needs learn2learn, which a plain pip install cannot build. With a C compiler, run:
  pip install --no-deps --use-pep517 --config-settings=--build-option=build_ext learn2learn==0.2.0
  pip install gym==0.26.2 requests"""


class Anil(Head):
    """A linear layer adapted to the support set by MAML's gradient steps.

    Raghu et al., Rapid Learning or Feature Reuse? (2020). The layer starts at zero, so it suits any
    number of classes; meta-training shapes the embedding and the scale, through the inner steps.

    steps: inner gradient steps.
    inner_lr: their size, for each class, on centred embeddings of unit length.
    first_order: leave out the second derivatives.
    """

    def __init__(self, steps: int = 10, inner_lr: float = 2.0, first_order: bool = False) -> None:
        super().__init__()
        if steps < 1 or inner_lr <= 0:
            raise ValueError("steps and inner_lr must be above 0")
        self.steps, self.inner_lr, self.first_order = steps, inner_lr, first_order
        self.log_scale = nn.Parameter(torch.tensor(math.log(3)))
        self._maml = _import_maml()

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        features = nn.functional.normalize(embeddings)
        centre, classes = features.mean(0), int(labels.max()) + 1
        layer = nn.Linear(features.shape[1], classes, bias=False).to(features)
        nn.init.zeros_(layer.weight)
        first_order = self.first_order or not torch.is_grad_enabled()
        with torch.enable_grad():
            # The mean loss gives each class a share of the gradient, so the step grows with them.
            learner = self._maml(layer, lr=self.inner_lr * classes).clone(first_order=first_order)
            for _ in range(self.steps):
                learner.adapt(nn.functional.cross_entropy(learner(features - centre), labels))
        weights = learner.module.weight
        weights = weights if torch.is_grad_enabled() else weights.detach()
        return Memory(
            weights, metric="dot", scale=self.log_scale.exp(), normalize=True, offset=-centre
        )


def _import_maml() -> Any:
    try:
        # It imports gym, which prints a notice about itself.
        with contextlib.redirect_stderr(io.StringIO()):
            from learn2learn.algorithms import MAML
    except ImportError as error:
        raise FewvitError(INSTALL) from error
    return MAML
