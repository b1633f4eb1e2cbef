"""Even out the channels that a ViT's linear layers read, so that int8 can hold them all.

A few channels are ten times the rest, and would take nearly all of int8's 255 steps. As in
SmoothQuant (Xiao et al., 2023), each is centred and shrunk where it is made, and the layer that
reads it makes up for that. The network computes what it did before.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fewvit.images.drawings import drawing

DRAWINGS = 8


@torch.no_grad()
def smooth(blocks: nn.Sequential, run: Callable[[Tensor], Any], size: tuple[int, int]) -> None:
    """`run` takes pixels through the blocks. It gets made-up drawings, and no photo of the user's.

    The large channels belong to the weights, and are the same for any picture.
    """
    links = [link for block in blocks for link in _links(block)]
    seen: dict[nn.Module, list[Tensor]] = {reader: [] for _, reader in links}

    def note(reader: nn.Module, inputs: tuple[Tensor]) -> None:
        seen[reader].extend(inputs[0].flatten(0, -2).aminmax(dim=0))

    hooks = [reader.register_forward_pre_hook(note) for reader in seen]
    for number in range(DRAWINGS):
        run(torch.from_numpy(drawing(number, size)[None]))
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
