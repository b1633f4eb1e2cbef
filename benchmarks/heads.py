"""The heads beside each other and beside easyfsl: python benchmarks/heads.py [PART...]"""

import csv
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fewvit
from common import DATA, DOMAINS, GROCERY, WORK, as_flags, main, show, trained
from fewvit.heads import calls, registry
from fewvit.networks.pairing import pair
from fewvit.training.episodes import draw_episodes, right_answers
from fewvit_episodes import Draw, EpisodeSampler

BASE = GROCERY / "train/base"
INDUCTIVE = (
    "whitened",
    "protonet",
    "simpleshot",
    "matching",
    "metric",
    "ridge",
    "logistic",
    "anil",
)
TRANSDUCTIVE = ("bdcspn", "tim", "tim,alpha=2", "ptmap")
LEARNED = ("relation", "feat", "frn")
BUDGET = ("--episodes", 40, *as_flags("train_blocks=2", "lr=1e-4", "views=2", "val_share=0"))
QUERIES, EPISODES, HEAD_STEPS, WIDTH = 15, 300, 300, 384


def photos_of(domain: str) -> Path:
    """Grocery's novel classes have enough photos for 15 queries only with both of their parts."""
    if domain != "grocery":
        return DATA / domain / "test"
    with (path := WORK / "novel.csv").open("w", newline="") as file:
        rows = ((photo, photo.parent.name) for photo in sorted(GROCERY.glob("*/novel/*/*.jpg")))
        csv.writer(file).writerows([("path", "label"), *rows])
    return path


def table() -> None:
    """Print the table of docs/benchmarks.md."""
    models = [trained(f"heads-{h}", BASE, "--head", h, *BUDGET) for h in ("protonet", *LEARNED)]
    untrained = {"heads": (*INDUCTIVE, *TRANSDUCTIVE, *LEARNED)}
    print("| Head | Grocery | Coffee | Hands | Clothing | Mean | Mean, imbalanced |")
    print("|---|---|---|---|---|---|---|")
    for suffix, entries in (("", untrained), (", trained", {"model": models})):
        columns = [_column(domain, entries) for domain in DOMAINS]
        uneven = [_column(domain, entries, imbalance=2) for domain in DOMAINS]
        for title in columns[0]:
            means = [np.mean([c[title] for c in some], axis=0) for some in (columns, uneven)]
            figures = [*(column[title] for column in columns), *means]
            cells = " | ".join(f"{100 * one:.1f} / {100 * five:.1f}" for one, five in figures)
            print(f"| `{title}`{suffix} | {cells} |", flush=True)


def _column(domain: str, entries: Any, imbalance: float | None = None) -> dict[str, list[float]]:
    """Return each head's accuracy at 1 and at 5 shots."""
    found: dict[str, list[float]] = {}
    for shots in (1, 5):
        for row in fewvit.episode_eval(
            photos_of(domain),
            shots=shots,
            queries=QUERIES,
            episodes=EPISODES,
            imbalance=imbalance,
            **entries,
        ):
            found.setdefault(row["title"], []).append(row["accuracy"])
    return found


def transduction() -> None:
    """Each gain is paired with SimpleShot, which has the base classes' mean."""
    for imbalance in (None, 2):
        plain, *others = fewvit.episode_eval(
            photos_of("grocery"),
            heads=("simpleshot", *TRANSDUCTIVE),
            base=BASE,
            queries=QUERIES,
            imbalance=imbalance,
        )
        show(f"simpleshot, imbalance {imbalance}", accuracy=plain["accuracy"])
        for row in others:
            gains = np.subtract(row["scores"], plain["scores"])
            show(row["title"], gain=gains.mean(), margin=1.96 * gains.std() / len(gains) ** 0.5)


class Features:
    def __init__(self, photos: list[Path]) -> None:
        self.vectors = torch.from_numpy(pair(None, None, {}, "cpu")[0].embed(photos))
        self.labels = [photo.parent.name for photo in photos]

    def draws(self, shots: int, queries: int, count: int) -> list[Draw]:
        return draw_episodes(EpisodeSampler(self.labels, 5, shots, queries), count)

    def episode(self, draw: Draw) -> fewvit.Episode:
        support, query = self.vectors[draw.support], self.vectors[draw.query]
        labels = torch.from_numpy(draw.support_labels), torch.from_numpy(draw.query_labels)
        return fewvit.Episode(support, labels[0], query, labels[1], draw.classes)


def _peers(centre: Tensor) -> Iterator[tuple[str, Any]]:
    """All but the Euclidean ones and the convolution get centred features of unit length."""
    from easyfsl import methods
    from easyfsl.modules import MultiHeadAttention

    tidy = {"feature_centering": centre, "feature_normalization": 2}
    as_map = nn.Unflatten(1, (WIDTH, 1, 1))
    yield "protonet", methods.PrototypicalNetworks()
    yield "simpleshot", methods.SimpleShot(**tidy)
    yield "logistic", methods.Finetune(**tidy)
    yield "bdcspn", methods.BDCSPN(**tidy)
    yield "tim", methods.TIM(**tidy)
    yield "ptmap", methods.PTMAP(**tidy)
    yield "matching", methods.MatchingNetworks(feature_dimension=WIDTH, **tidy)
    yield "feat", methods.FEAT(attention_module=MultiHeadAttention(1, WIDTH, WIDTH, WIDTH))
    yield "relation", methods.RelationNetworks(backbone=as_map, feature_dimension=WIDTH)


def _their_logits(method: Any, episode: fewvit.Episode) -> Tensor:
    method.process_support_set(episode.support, episode.support_labels)
    return method(episode.query)


def _train(module: nn.Module, loss: Callable[[fewvit.Episode], Tensor], base: Features) -> None:
    """Both sides train any layers that they have on the same episodes of frozen features."""
    if any(map(calls.is_layer, module.parameters())):
        optimizer = torch.optim.Adam(module.train().parameters(), lr=1e-4)
        for draw in base.draws(1, 5, HEAD_STEPS):
            optimizer.zero_grad()
            loss(base.episode(draw)).backward()
            optimizer.step()
    module.eval()


def _beside(name: str, method: Any, base: Features, novel: Features) -> None:
    head = registry.HeadSpec.of(registry.find(name), {}).create([], fewvit.Shape(WIDTH, (1, 1)))
    head.prepare(base.vectors, torch.tensor(np.unique(base.labels, return_inverse=True)[1]))

    def their_loss(episode: fewvit.Episode) -> Tensor:
        logits, labels = _their_logits(method, episode), episode.query_labels
        if name == "relation":  # Its scores lie from 0 to 1.
            return nn.functional.mse_loss(logits, nn.functional.one_hot(labels).float())
        return nn.functional.cross_entropy(logits, labels)

    _train(method, their_loss, base)
    _train(head, lambda e: torch.stack(list(calls.loss_terms(head, e).values())).sum(), base)
    for shots in (1, 5):
        draws, theirs = novel.draws(shots, QUERIES, EPISODES), []
        right_answers(head, novel.vectors, draws[:2])  # The first call imports.
        began = time.perf_counter()
        for episode in map(novel.episode, draws):
            with torch.no_grad():
                named = _their_logits(method, episode).argmax(1)
            theirs.append((named == episode.query_labels).float().mean().item())
        between = time.perf_counter()
        ours = np.mean(right_answers(head, novel.vectors, draws))
        ratio = (between - began) / (time.perf_counter() - between)
        show(f"{name}, {shots}-shot", fewvit=ours, easyfsl=mean(theirs), times_as_fast=ratio)


def easyfsl() -> None:
    base = Features(sorted(BASE.glob("*/*.jpg")))
    novel = Features(sorted(GROCERY.glob("*/novel/*/*.jpg")))
    torch.manual_seed(0)
    for name, method in _peers(base.vectors.mean(0)):
        _beside(name, method, base, novel)


if __name__ == "__main__":
    main(table, transduction, easyfsl)
