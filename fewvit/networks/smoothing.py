"""Even out the channels that a ViT's linear layers read, so that int8 can hold them all.

A few channels are ten times the rest, and would take nearly all of int8's 255 steps. As in
SmoothQuant (Xiao et al., 2023), each is centred and shrunk where it is made, and the layer that
reads it makes up for that. The network computes what it did before.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

SCENES = 8
SHAPES = (3, 12, 50, 400)  # In a scene.


@torch.no_grad()
def smooth(blocks: nn.Sequential, run: Callable[[Tensor], Any], size: tuple[int, int]) -> None:
    """`run` takes pixels through the blocks. It gets made-up scenes, and no photo of the user's.

    The large channels belong to the weights, and are the same for any picture.
    """
    links = [link for block in blocks for link in _links(block)]
    seen: dict[nn.Module, list[Tensor]] = {reader: [] for _, reader in links}

    def note(reader: nn.Module, inputs: tuple[Tensor]) -> None:
        seen[reader].extend(inputs[0].flatten(0, -2).aminmax(dim=0))

    hooks = [reader.register_forward_pre_hook(note) for reader in seen]
    for number in range(SCENES):
        run(torch.from_numpy(_scene(number, size)[None]))
    for hook in hooks:
        hook.remove()
    for maker, reader in links:
        _balance(maker, reader, *torch.stack(seen[reader]).aminmax(dim=0))


def _links(block: Any) -> list[tuple[Any, nn.Linear]]:
    """Pair layers with the one linear layer that reads their last channels."""
    links = [(block.norm1, block.attn.qkv)]
    if type(block.mlp).__name__ == "Mlp":
        links.append((block.norm2, block.mlp.fc1))
    if isinstance(block.attn.norm, nn.Identity):  # Attention only averages the values.
        links.append((block.attn.qkv, block.attn.proj))
    return [link for link in links if all(getattr(p, "bias", None) is not None for p in link)]


def _balance(maker: Any, reader: nn.Linear, low: Tensor, high: Tensor) -> None:
    """Share each channel's range evenly between the activations and the weights."""
    middle, reach = (high + low) / 2, (high - low) / 2
    relative = reader.weight / reader.weight.abs().amax(1, keepdim=True).clamp(min=1e-20)
    weight_reach = relative.square().mean(0).sqrt()
    factor = (reach.clamp(min=1e-3) / weight_reach.clamp(min=1e-3)).sqrt()
    reader.bias.add_(reader.weight @ middle)
    reader.weight.mul_(factor)
    made = slice(-len(factor), None)
    maker.bias[made] = (maker.bias[made] - middle) / factor
    maker.weight[made] /= factor if maker.weight.ndim == 1 else factor[:, None]


def _scene(number: int, size: tuple[int, int]) -> np.ndarray:
    """Draw shapes and strokes on paper. Every other scene is grainy too."""
    rng, count = np.random.default_rng(number), SHAPES[number // 2 % len(SHAPES)]
    height, width = size

    def colour() -> tuple[int, ...]:
        return tuple(rng.normal(rng.uniform(0, 255), 50, 3).clip(0, 255).astype(int).tolist())

    picture = Image.new("RGB", (width, height), colour() if number else "white")
    pen = ImageDraw.Draw(picture)
    for _ in range(count):
        spread = rng.normal(0, 0.6 / count**0.5, (5, 2))
        corners = ((rng.uniform(size=2) + spread) * (width, height)).ravel().tolist()
        (pen.polygon if rng.integers(3) else pen.line)(corners, colour())
    grain = rng.normal(0, 12 * (number % 2), (height, width, 1))
    return (np.asarray(picture) + grain).clip(0, 255).astype(np.uint8)
