"""A ViT as a finder's or an inspector's encoder: pixels of any size to a grid of patch features."""

import copy
import math

import torch
from torch import Tensor, nn

from fewvit.encoders.cache import digest
from fewvit.encoders.precision import Compiler
from fewvit.networks.model import Model
from fewvit.networks.vit import ViT
from fewvit.options import Size
from fewvit.tensors import trace

GRID_AXES = {1: "rows", 2: "columns"}


class PatchEncoder(nn.Module):
    """It joins the normalised outputs of three blocks: (1, rows, columns, channels)."""

    depths = (0.25, 0.5, 0.75)  # The last quarter of the blocks adds nothing to finding.

    def __init__(self, backbone: ViT, size: Size) -> None:
        super().__init__()
        self.backbone = backbone = copy.deepcopy(backbone).cpu()
        network, self.patch = backbone.network, patch_of(backbone)
        self.taken = {math.ceil(share * len(network.blocks)) for share in self.depths}
        network.blocks = network.blocks[: max(self.taken)]
        backbone.streamline(size)
        if convolution := getattr(network.patch_embed, "proj", None):
            convolution.stride = convolution.kernel_size
        with torch.no_grad():
            added = network._pos_embed(torch.zeros(1, math.prod(backbone.grid), backbone.width))
        self.prefix, places = added.tensor_split([network.num_prefix_tokens], dim=1)
        self.places = places.mT.unflatten(2, backbone.grid)

    def forward(self, pixels: Tensor) -> Tensor:
        network, (_, height, width, _) = self.backbone.network, pixels.shape
        grid = height // self.patch, width // self.patch
        places = nn.functional.interpolate(self.places, grid, mode="bicubic").flatten(2)
        patches = network.patch_embed(self.backbone.normalize(pixels)) + places.transpose(1, 2)
        state, outputs = network.norm_pre(torch.cat([self.prefix, patches], 1)), []
        for depth, block in enumerate(network.blocks, 1):
            state = block(state)
            if depth in self.taken:
                outputs.append(nn.functional.layer_norm(state, [self.backbone.width]))
        joined = torch.cat(outputs, 2)[:, network.num_prefix_tokens :]
        return joined.reshape(1, *grid, len(outputs) * self.backbone.width)


class PatchCoder(PatchEncoder):
    """It adds those outputs up, and gives each patch's direction as signed bytes."""

    depths = (0.41, 0.58, 0.75)  # Blocks 5, 7 and 9 of 12. Later ones overlook a surface's faults.

    def forward(self, pixels: Tensor) -> Tensor:
        parts = super().forward(pixels).chunk(len(self.taken), -1)
        total = torch.stack(parts).sum(0)
        return (127 * total / total.abs().amax(-1, keepdim=True)).round().to(torch.int8)


def patch_of(backbone: ViT) -> int:
    return backbone.network.patch_embed.patch_size[0]


def patch_compiler(model: Model, kind: type[PatchEncoder] = PatchEncoder) -> Compiler:
    """Its graphs go from `pixels`, whose sides are whole patches, to `patches`."""
    backbone = model.backbone
    assert isinstance(backbone, ViT)

    def export() -> bytes:
        encoder = kind(backbone, model.settings.size)
        pixels = torch.zeros(1, 2 * encoder.patch, 3 * encoder.patch, 3, dtype=torch.uint8)
        free = {"pixels": {1: "height", 2: "width"}, "patches": GRID_AXES}
        return trace(encoder, {"pixels": pixels}, ["patches"], free)

    size = sum(parameter.numel() for parameter in backbone.parameters())
    return Compiler(digest(model.fingerprint(), kind.depths), model.preprocess, size, export)
