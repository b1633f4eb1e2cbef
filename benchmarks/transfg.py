"""What TransFG's parts are worth: python benchmarks/transfg.py [PART...]"""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

import fewvit
from common import GROCERY, as_flags, main, show, trained
from fewvit.calibration.metrics import wilson_interval
from fewvit.networks.pairing import pair
from fewvit.training.validation import gain_interval
from fewvit_heads.transfg import rollout

STEPS = 250
WARMING = f"{Path(__file__).with_name('warming.py')}:Warming"
VARIANTS = {
    "contrastive": ("transfg", "parts=false"),
    "plain": ("transfg", "parts=false", "contrastive=false"),
    "parts": ("transfg", "parts=true"),
    "parts after warming up": (WARMING, "parts=true"),
    "parts, 16 for each head": ("transfg", "parts=true", "keep=16"),
    "overlap": ("transfg", "parts=false", "stride=10"),
}


def ablation() -> None:
    """Train each variant for the same steps, and pair it with the first on the test photos."""
    photos, first = sorted(GROCERY.glob("test/*/*/*.jpg")), None
    truths = [photo.parent.relative_to(GROCERY / "test").as_posix() for photo in photos]
    for number, (name, (head, *options)) in enumerate(VARIANTS.items()):
        flags = ["--recipe", "fine-grained", "--head", head, "--episodes", STEPS]
        flags += as_flags(*options, "val_share=0", "views=0")
        folder = trained(f"ablation-{number}", GROCERY / "train", *flags)
        answers = fewvit.Model.load(folder, head=head).predict_many(photos)
        right = [float(a.label == truth) for a, truth in zip(answers, truths, strict=True)]
        first = first or right
        show(
            name,
            accuracy=sum(right) / len(right),
            interval=wilson_interval(sum(right), len(right)),
            gain=gain_interval(first, right),
        )


@torch.no_grad()
def selection() -> None:
    """With no training, name training photos 06 and 07 from 01 and 02, by class means."""
    photos = sorted(GROCERY.glob("train/*/*/0[1267].jpg"))
    torch.manual_seed(0)
    for options in ({}, {"stride": 10}):
        model, _ = pair(None, None, options, "cpu")
        preprocess, rows = model.preprocess, []
        for photo in photos:
            tokens = model.backbone(torch.tensor(preprocess.pixels(preprocess.open(photo)))[None])
            rows.append({"all patches": tokens.cls} if options else _ways_to_select(tokens))
        found = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        figures = {k: _accuracy(v) if v.ndim > 1 else v.mean().item() for k, v in found.items()}
        show(f"selection {options}", **figures)


def _ways_to_select(tokens: fewvit.Tokens) -> dict[str, Tensor]:
    paper = rollout(tokens)
    from_a_corner = tokens.attention(tokens.depth - 2)[:, :, -1:]
    for block in reversed(range(tokens.depth - 2)):
        from_a_corner = from_a_corner @ tokens.attention(block)
    same = from_a_corner[:, :, 0, tokens.prefix :].argmax(-1) == paper.argmax(-1)
    found = {"all patches": tokens.cls, "same from a corner": same.float().mean(1)}
    for name, scores in (("paper", paper), ("random", torch.rand_like(paper))):
        for keep in (1, 16):
            found[f"{name}, {keep}"] = tokens.last_block(scores.topk(keep).indices.flatten(1))
    return found


def _accuracy(embeddings: Tensor) -> float:
    by_class = normalize(embeddings - embeddings.mean(0)).unflatten(0, (-1, 4))
    named = (by_class[:, 2:] @ normalize(by_class[:, :2].mean(1)).T).argmax(-1)
    return (named == torch.arange(len(by_class))[:, None]).float().mean().item()


if __name__ == "__main__":
    main(ablation, selection)
