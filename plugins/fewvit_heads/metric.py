"""Deep metric learning."""

import ast
import difflib
import inspect
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fewvit import Episode, FewvitError, Head, Memory, Shape, class_means


class Metric(Head):
    """Trains the embedding with any pytorch-metric-learning loss; answers by cosine to class means.

    loss: a class of pytorch_metric_learning.losses.
    miner: a class of pytorch_metric_learning.miners, or none.
    loss_args, miner_args: their arguments, such as "margin=0.2, scale=30".
    """

    def __init__(
        self,
        loss: str = "MultiSimilarityLoss",
        miner: str | None = None,
        loss_args: str = "",
        miner_args: str = "",
    ) -> None:
        super().__init__()
        from pytorch_metric_learning import losses, miners

        self.loss_class, self.loss_args = _find(losses, loss), _parse(loss_args)
        self.miner = _find(miners, miner)(**_parse(miner_args)) if miner else None

    def setup(self, labels: Sequence[str], shape: Shape) -> None:
        self.numbers = {label: number for number, label in enumerate(labels)}
        # ArcFace and its kin keep a weight a class. As a submodule it trains and is saved.
        sizes = {"num_classes": max(len(labels), 2), "embedding_size": shape.width}
        ancestors: Sequence[Any] = self.loss_class.__mro__
        wanted = {
            name for kind in ancestors for name in inspect.signature(kind.__init__).parameters
        }
        self.criterion = self.loss_class(
            **{k: v for k, v in sizes.items() if k in wanted} | self.loss_args
        )

    def fit(self, embeddings: Tensor, labels: Tensor) -> Memory:
        prototypes = class_means(torch.nn.functional.normalize(embeddings), labels)
        return Memory(prototypes, metric="cosine", scale=20.0, normalize=True)

    def loss(self, episode: Episode) -> Tensor:
        embeddings = torch.cat([episode.support, episode.query])
        labels = torch.cat([episode.support_labels, episode.query_labels])
        if self.numbers.keys() >= set(episode.classes):
            labels = labels.new_tensor([self.numbers[name] for name in episode.classes])[labels]
        elif any(True for _ in self.criterion.parameters()):
            raise FewvitError("A loss with a weight for each class cannot train with turns=true.")
        return self.criterion(
            embeddings, labels, self.miner(embeddings, labels) if self.miner else None
        )


def _find(module: ModuleType, name: str) -> type:
    classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
    if name not in classes:
        close = difflib.get_close_matches(name, classes, n=1, cutoff=0)[0]
        raise FewvitError(f"{module.__name__} has no {name!r}. Did you mean {close!r}?")
    return classes[name]


def _parse(arguments: str) -> dict[str, Any]:
    """Read "a=1, b='x'" as literals. Nothing is evaluated: saved models carry this text."""
    try:
        call = ast.parse(f"f({arguments})", mode="eval").body
        if not isinstance(call, ast.Call) or call.args:
            raise ValueError
        return {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}
    except (SyntaxError, ValueError):
        raise FewvitError(
            f"Cannot read {arguments!r}. Write it like margin=0.2,scale=30."
        ) from None
