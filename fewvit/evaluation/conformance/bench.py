"""A head on a tiny ViT, with a task that any working method solves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fewvit.heads import calls, registry
from fewvit.heads.contract import Head
from fewvit.heads.memory import Memory
from fewvit.heads.records import Episode
from fewvit.networks.model import Model, untrained
from fewvit.networks.vit import ViT
from fewvit.settings import SCRATCH_BACKBONES, resolve

TINY = {"backbone": "scratch-vit", "size": 32, "patch": 8, "width": 64, "depth": 3, "stride": None}
NAMES = ("01", "12", "20", "22")
CLASSES, EACH = len(NAMES), 8
NOISE = 24  # Of 255.
NO_GRADIENT = (
    "no gradient reaches the backbone; look for detach, no_grad or NumPy. A head that has no "
    "gradient by nature, such as a vote, needs a `loss` of its own"
)

Rows = Sequence[int]  # Image i is of class i modulo 4.
SUPPORT: Rows = range(3 * CLASSES)
QUERIES: Rows = np.random.default_rng(0).permutation(range(4 * CLASSES, EACH * CLASSES)).tolist()


class BrokenRuleError(Exception):
    pass


def require(holds: Any, problem: str) -> None:
    if not holds:
        raise BrokenRuleError(problem)


def require_close(first: Tensor, second: Tensor, problem: str, slack: float = 0.0) -> None:
    limit = 1e-3 * first.abs().max() + 1e-6 + slack
    require(first.shape == second.shape and (first - second).abs().max() <= limit, problem)


class Bench:
    def __init__(self, head: str | type[Head], options: Mapping[str, Any]) -> None:
        plugin = registry.find(head)
        settings, own = plugin.separate(options)
        spec = registry.HeadSpec.of(plugin, own)
        self.model: Model = untrained(resolve(plugin.load().suggests, TINY, settings), spec, NAMES)
        self.labels = torch.arange(CLASSES).repeat(EACH)
        self.images, preprocess = _images(self.labels.tolist()), self.model.preprocess
        self.pixels = torch.from_numpy(np.stack(list(map(preprocess.pixels, self.images))))
        if self.model.settings.backbone in SCRATCH_BACKBONES and isinstance(
            self.model.backbone, ViT
        ):
            self._spread_out()
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():  # Layers that start at zero would hide faults behind them.
            for parameter in self.head.parameters():
                parameter.add_(0.02 * torch.randn(parameter.shape, generator=generator))

    @torch.no_grad()
    def _spread_out(self) -> None:
        """A random ViT gives all images nearly one vector, which stalls many a sound method.

        As in a pretrained one, let what they share be about as large as what sets them apart.
        """
        vectors, norm = self.model.backbone(self.pixels).cls, self.model.backbone.network.norm
        shared = vectors.mean(0)
        gain = 1 / (2**0.5 * (vectors - shared).std())
        norm.weight.mul_(gain)
        norm.bias.copy_(shared / 2**0.5 - gain * shared)

    @property
    def head(self) -> Head:
        return self.model.head

    @torch.no_grad()
    def embeddings(self) -> Tensor:
        with calls.seeded(0):
            return self.model.eval()(self.pixels).float()

    @torch.no_grad()
    def memory(self, support: Rows, turn: int = 0, seed: int = 0) -> Memory:
        """Fit on some images, with the labels moved on by `turn` places."""
        rows, embeddings = list(support), self.embeddings()
        labels = (self.labels[rows] + turn) % CLASSES
        with calls.seeded(seed):
            return calls.fit(self.head, embeddings[rows], labels)

    @torch.no_grad()
    def score(
        self, memory: Memory, queries: Rows = QUERIES, classes: int = CLASSES, seed: int = 0
    ) -> Tensor:
        embeddings = self.embeddings()[list(queries)]
        with calls.seeded(seed):
            return calls.score(self.head, memory, embeddings, classes)

    def logits(self, support: Rows = SUPPORT, seed: int = 0) -> Tensor:
        classes = len(self.labels[list(support)].unique())
        return self.score(self.memory(support, seed=seed), classes=classes, seed=seed)

    def randomness(self) -> float:
        """Return how far logits may differ only because the head draws random numbers."""
        return 3 * max(float((self.logits() - self.logits(seed=n)).abs().max()) for n in (1, 2))

    def loss(self, number: int = 0, mislabelled: bool = False, progress: float = 0.5) -> Tensor:
        """Return the loss of an episode. Each has other images, and the classes in a new order."""
        rng, cut = np.random.default_rng(number), 0
        shots = rng.permutation(EACH)[:6, None] * CLASSES + np.arange(CLASSES)
        if self.model.settings.sampling == "episodes":
            cut = 2 * CLASSES
        rows = np.append(shots.ravel()[:cut], rng.permutation(shots.ravel()[cut:]))
        order = rng.permutation(CLASSES)
        labels = torch.from_numpy(order.argsort())[self.labels[rows]]
        if mislabelled:
            labels[cut:] = labels[cut:][rng.permutation(len(rows) - cut)]
        embeddings, names = self.model.train()(self.pixels[rows]), tuple(NAMES[c] for c in order)
        episode = Episode(
            embeddings[:cut], labels[:cut], embeddings[cut:], labels[cut:], names, progress
        )
        return torch.stack(list(calls.loss_terms(self.head, episode).values())).sum()

    def step(self, optimizer: torch.optim.Optimizer, **episode: Any) -> float:
        optimizer.zero_grad()
        loss = self.loss(**episode)
        require(loss.requires_grad, NO_GRADIENT)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    def optimizer(self) -> torch.optim.Optimizer:
        rates = {self.model.backbone: 3e-4, self.head: 3e-3}
        return torch.optim.Adam([{"params": p.parameters(), "lr": lr} for p, lr in rates.items()])

    @torch.no_grad()
    def prepare(self) -> None:
        self.head.prepare(self.embeddings(), self.labels.clone())


def _images(labels: list[int]) -> list[Image.Image]:
    """Each class has its own colour and its own shape, since a backbone may see only one."""
    rng = np.random.default_rng(0)
    rows, columns = np.indices((32, 32)) // 8
    shapes = [
        rows % 2 == 0,
        columns % 2 == 0,
        rows == columns,
        (rows % 3 == 0) | (columns % 3 == 0),
    ]
    inks = [(170, 30, 30), (30, 130, 30), (30, 30, 170), (90, 90, 90)]
    images = []
    for label in labels:
        clean = np.where(shapes[label][..., None], inks[label], 225)
        noise = rng.uniform(-NOISE, NOISE, (8, 8, 3)).repeat(4, 0).repeat(4, 1)
        images.append(Image.fromarray((clean + noise).astype(np.uint8)))
    return images
