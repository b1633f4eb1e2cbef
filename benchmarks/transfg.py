"""What TransFG's parts are worth: python benchmarks/transfg.py [PART...]"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import fewvit
from common import GROCERY, as_flags, main, show, trained
from fewvit.training.validation import gain_interval
from fewvit_heads.transfg import TransFG

STEPS, SEEDS = 250, range(3)
AT_RANDOM = f"{__file__}:AtRandom"


class AtRandom(TransFG):
    """A control, which takes as many patches and pays no heed to attention."""

    def chosen(self, tokens: fewvit.Tokens) -> Tensor:
        return torch.randint_like(super().chosen(tokens), tokens.grid[0] * tokens.grid[1])


def marks(name: str, seed: int, head: str, *options: str) -> list[float]:
    """Train the recipe for a short time, and mark its answer for each test photo."""
    flags = ["--recipe", "fine-grained", "--head", head, "--episodes", STEPS, "--seed", seed]
    flags += as_flags(*options, "val_share=0")
    folder = trained(f"transfg, {name}, seed {seed}", GROCERY / "train", *flags)
    photos = sorted(GROCERY.glob("test/*/*/*.jpg"))
    torch.manual_seed(seed)
    answers = fewvit.Model.load(folder, head=head).predict_many(photos)
    return [float(Path(a.path or "").parent == GROCERY / "test" / a.label) for a in answers]


def against_no_parts(variants: dict[str, tuple[str, ...]]) -> None:
    """The gain's interval is over the test photos, each with its mean over the seeds."""
    plain = None
    for name, how in ({"no parts": ("transfg", "parts=false")} | variants).items():
        right = np.array([marks(name, seed, *how) for seed in SEEDS])
        plain = right if plain is None else plain
        gain = gain_interval(plain.mean(0).tolist(), right.mean(0).tolist())
        show(name, accuracy=right.mean(), seeds=right.mean(1).tolist(), gain=gain)


def rules() -> None:
    against_no_parts({"beside": ("transfg",), "paper": ("transfg", "rule=paper", "keep=1")})


def control() -> None:
    against_no_parts({"beside, at random": (AT_RANDOM,)})


if __name__ == "__main__":
    main(rules, control)
