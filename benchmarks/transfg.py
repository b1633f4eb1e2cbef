"""What TransFG's parts are worth: python benchmarks/transfg.py [PART...]"""

from pathlib import Path

import numpy as np

import fewvit
from common import GROCERY, as_flags, main, show, trained
from fewvit.training.validation import gain_interval

STEPS, SEEDS = 250, range(3)
VARIANTS = {"no parts": ["parts=false"], "beside": [], "paper": ["rule=paper", "keep=1"]}


def marks(name: str, seed: int) -> list[float]:
    """Train the recipe for a short time, and mark its answer for each test photo."""
    flags = ["--recipe", "fine-grained", "--episodes", STEPS, "--seed", seed]
    flags += as_flags(*VARIANTS[name], "val_share=0")
    folder = trained(f"transfg, {name}, seed {seed}", GROCERY / "train", *flags)
    answers = fewvit.Model.load(folder).predict_many(sorted(GROCERY.glob("test/*/*/*.jpg")))
    return [float(Path(a.path or "").parent == GROCERY / "test" / a.label) for a in answers]


def rules() -> None:
    """The gain's interval is over the test photos, each with its mean over the seeds."""
    found = {name: np.array([marks(name, seed) for seed in SEEDS]) for name in VARIANTS}
    for name, right in found.items():
        gain = gain_interval(found["no parts"].mean(0).tolist(), right.mean(0).tolist())
        show(name, accuracy=right.mean(), seeds=right.mean(1).tolist(), gain=gain)


if __name__ == "__main__":
    main(rules)
