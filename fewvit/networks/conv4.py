"""Conv-4, the network of the first few-shot papers (Vinyals et al., 2016)."""

from typing import Any

from torch import Tensor, nn

from fewvit.networks.backbone import FeatureMap

BLOCKS = 4
SMALLEST_SIDE = 2**BLOCKS  # Each block halves the sides.


class ConvBlocks(nn.Sequential):
    """At 28 pixels, the last feature map has one cell. The method names are timm's."""

    def __init__(self, width: int) -> None:
        super().__init__(*(_block(width if number else 3, width) for number in range(BLOCKS)))

    def forward_features(self, images: Tensor) -> Tensor:
        return self(images)

    def forward_head(self, features: Tensor, **_: Any) -> Tensor:
        return features.mean((2, 3))

    def group_matcher(self) -> dict[str, str]:
        return {"blocks": r"^(\d+)"}


class Conv4(FeatureMap):
    """It starts from scratch, so the blocks that train must learn their batch statistics too."""

    def train(self, mode: bool = True) -> "Conv4":
        super().train(mode)
        for block in self.network:
            block.train(mode and block[0].weight.requires_grad)
        return self


def _block(before: int, after: int) -> nn.Module:
    """The papers pool after the ReLU. Pooling first gives the same values, for less work."""
    convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.MaxPool2d(2), nn.ReLU())
