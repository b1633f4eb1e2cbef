"""The rules that every head must keep, tried on a tiny ViT and made-up images."""

import copy
import logging
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewvit.errors import FewvitError, first_line, log
from fewvit.heads import registry
from fewvit.heads.contract import Episode, Head
from fewvit.index.index import Index
from fewvit.models.model import Model, untrained
from fewvit.settings import resolve

TINY = {"backbone": "scratch-vit", "size": 32, "patch": 8, "width": 64, "depth": 3, "stride": None}
NAMES = ("01", "12", "20", "22")
EACH = 6
STEPS = 25


class BrokenRuleError(Exception):
    pass


class Bench:
    """A head on the tiny backbone, with four classes of noisy patterns."""

    def __init__(self, head: str | type[Head], options: Mapping[str, Any]) -> None:
        plugin = registry.find(head)
        settings, own = plugin.separate(options)
        spec = registry.HeadSpec.of(plugin, own)
        self.model = untrained(resolve(plugin.load().suggests, TINY, settings), spec, NAMES)
        generator = torch.Generator().manual_seed(0)
        self.labels = torch.arange(len(NAMES)).repeat(EACH)
        patterns = torch.rand(len(NAMES), *self.model.settings.size, 3, generator=generator)[
            self.labels
        ]
        self.pixels = (
            patterns * 128 + torch.rand(patterns.shape, generator=generator) * 127
        ).byte()
        with torch.no_grad():  # Layers that start at zero would hide faults behind them.
            for parameter in self.model.head.parameters():
                parameter.add_(0.02 * torch.randn(parameter.shape, generator=generator))

    def loss(self) -> Tensor:
        embeddings = self.model.train()(self.pixels)
        cut = 2 * len(NAMES) if self.model.settings.sampling == "episodes" else 0
        episode = Episode(
            embeddings[:cut], self.labels[:cut], embeddings[cut:], self.labels[cut:], NAMES
        )
        return self.model.head.loss(episode)

    @torch.no_grad()
    def logits(self, support: list[int], model: Model | None = None) -> Tensor:
        model = model or self.model
        embeddings = model(self.pixels)
        return model.head.fit(embeddings[support], self.labels[support]).logits(embeddings)


def require(holds: Any, problem: str) -> None:
    if not holds:
        raise BrokenRuleError(problem)


def require_close(first: Tensor, second: Tensor, problem: str, tolerance: float = 1e-3) -> None:
    limit = tolerance * first.abs().max() + 1e-6
    require(first.shape == second.shape and (first - second).abs().max() <= limit, problem)


def finite_loss(bench: Bench) -> None:
    loss = bench.loss()
    require(loss.ndim == 0 and loss.isfinite(), f"`loss` must give one finite number, not {loss}")


def gradients_reach_backbone(bench: Bench) -> None:
    loss = bench.loss()
    require(loss.requires_grad, "the loss has no gradient; look for detach, no_grad or NumPy")
    loss.backward()
    gradients = [p.grad for p in bench.model.backbone.parameters() if p.grad is not None]
    require(any(g.any() for g in gradients), "no gradient arrives; look for detach or no_grad")
    require(all(g.isfinite().all() for g in gradients), "a gradient is NaN or infinite")


def loss_falls(bench: Bench) -> None:
    optimizer, losses = torch.optim.Adam(bench.model.parameters(), lr=1e-3), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = bench.loss()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    fell = min(losses[-5:]) < losses[0] - 0.01 * abs(losses[0]) or losses[0] == max(losses) == 0
    require(
        fell, f"{STEPS} steps on one episode took the loss from {losses[0]:.3g} to {losses[-1]:.3g}"
    )


@torch.no_grad()
def batch_neighbours(bench: Bench) -> None:
    together, alone = bench.model(bench.pixels), bench.model(bench.pixels[:1])
    require(
        together.ndim == 2 and len(together) == len(bench.pixels),
        "`embed` must give (images, width)",
    )
    require_close(
        together[:1], alone, "`embed` gives an image another vector in a batch than alone"
    )
    many, one = bench.model.head.decode(together), bench.model.head.decode(together[:1])
    if many and one:
        require_close(many.logits[:1], one.logits, "`decode` depends on the rest of the batch")


def support_order(bench: Bench) -> None:
    rows = list(range(4 * len(NAMES)))
    shuffled = np.random.default_rng(0).permutation(rows).tolist()
    require_close(
        bench.logits(rows), bench.logits(shuffled), "shuffling the support changes the scores"
    )


def uneven_shots(bench: Bench) -> None:
    logits = bench.logits([0, 1, 2, 3, 5, 6, 7, 10, 11, 15, 19])
    whole = logits.shape == (len(bench.pixels), len(NAMES)) and logits.isfinite().all()
    require(whole, "with 1, 2, 3 and 5 shots, each class must get one finite score")


def one_class(bench: Bench) -> None:
    for rows in ([0], [0, 4, 8]):
        logits = bench.logits(rows)
        whole = logits.shape == (len(bench.pixels), 1) and logits.isfinite().all()
        require(whole, f"a single class of {len(rows)} must get one finite score")


@torch.no_grad()
def cached_equals_live(bench: Bench) -> None:
    model = bench.model
    model.backbone.unfreeze(1)
    if model.settings.views:  # A head that suggests views=0 is never given a cached trunk.
        cached = model.head.embed(model.backbone.after_trunk(model.backbone.trunk(bench.pixels)))
        require_close(model(bench.pixels), cached, "`embed` differs over a cached trunk")


def index_equals_evaluator(bench: Bench) -> None:
    rows, images = list(range(3 * len(NAMES))), bench.pixels.numpy()
    with tempfile.TemporaryDirectory() as folder:
        pairs = [(images[row], NAMES[bench.labels[row]]) for row in rows]
        index = Index.build(
            pairs, Path(folder, "index.fv"), model=bench.model, precision="fp32", device="cpu"
        )
        temperature = index.info()["calibration"]["temperature"]
        found = torch.tensor(
            [[dict(p.top)[name] for name in NAMES] for p in index.predict_many(images)]
        )
    expected = (bench.logits(rows) / temperature).softmax(1)
    require_close(expected, found, "an index gives other probabilities than `fit` in torch", 0.02)


def save_and_load(bench: Bench) -> None:
    bench.loss()  # Anything that a training step leaves behind must be saved too.
    rows = list(range(2 * len(NAMES)))
    with tempfile.TemporaryDirectory() as folder:
        bench.model.eval().save(folder)
        loaded = Model.load(folder, device="cpu")
    problem = "a loaded model scores differently; keep state in parameters or buffers"
    require_close(bench.logits(rows), bench.logits(rows, loaded), problem)


RULES: dict[str, Callable[[Bench], None]] = {
    "finite loss": finite_loss,
    "gradients reach the backbone": gradients_reach_backbone,
    "loss falls": loss_falls,
    "independent of batch neighbours": batch_neighbours,
    "independent of support order": support_order,
    "uneven shots": uneven_shots,
    "one class": one_class,
    "cached = live": cached_equals_live,
    "index = evaluator": index_equals_evaluator,
    "save and load": save_and_load,
}


def run_rules(head: str | type[Head], **options: Any) -> dict[str, str | None]:
    """Return each rule's problem, or None where it holds."""
    bench, results, level = Bench(head, options), dict[str, str | None](), log.level
    log.setLevel(logging.ERROR)
    try:
        for name, rule in RULES.items():
            try:
                with torch.random.fork_rng(devices=[]):
                    torch.manual_seed(0)
                    rule(copy.deepcopy(bench))
                results[name] = None
            except (BrokenRuleError, FewvitError) as error:
                results[name] = str(error)
            except Exception as error:  # A head may fail in any way.
                results[name] = f"{type(error).__name__}: {first_line(error)}"
    finally:
        log.setLevel(level)
    return results


def check_head(head: str | type[Head], **options: Any) -> None:
    """Raise an AssertionError that names each rule that the head breaks. Call it from pytest."""
    if broken := [
        f"{rule}: {problem}" for rule, problem in run_rules(head, **options).items() if problem
    ]:
        raise AssertionError("\n".join(["The head breaks the contract.", *broken]))
