"""Tuned blocks that run beside a model's own, and add to its embedding."""

from typing import Any, Self

from torch import Tensor, nn

from fewvit.heads.contract import Head
from fewvit.heads.records import Tokens
from fewvit.networks.backbone import Backbone
from fewvit.networks.vit import ViTTokens
from fewvit.settings import Settings


class FixedLength(Head):
    def __init__(self, length: float) -> None:
        super().__init__()
        self.length = length

    def embed(self, tokens: Tokens) -> Tensor:
        return self.length * nn.functional.normalize(tokens.cls.float())


class Branch(nn.Module):
    """It goes on from the model's first `shared` blocks, or with none of those from the pixels.

    Its output has the length `weight`.
    """

    def __init__(self, backbone: Backbone, settings: Settings, shared: int, weight: float) -> None:
        super().__init__()
        if shared:
            backbone.drop_trunk(shared)
        self.backbone, self.settings, self.shared, self.weight = backbone, settings, shared, weight
        self.head = FixedLength(weight)
        self.eval()

    def forward(self, pixels: Tensor, untuned: Tokens) -> Tensor:
        return self.head.embed(self.tokens(pixels, untuned))

    def tokens(self, pixels: Tensor, untuned: Tokens) -> Tokens:
        if not self.shared:
            return self.backbone(pixels)
        assert isinstance(untuned, ViTTokens)
        return self.backbone.after_trunk(untuned.input_of(self.shared))

    def describe(self) -> dict[str, Any]:
        return {
            "settings": self.settings.to_json(),
            "architecture": self.backbone.architecture,
            "shared": self.shared,
            "weight": self.weight,
        }

    @classmethod
    def empty(cls, described: dict[str, Any]) -> Self:
        """Return a branch to load saved weights into."""
        from fewvit.networks.sources import empty_backbone

        settings = Settings.parse(described["settings"])
        backbone = empty_backbone(settings, described["architecture"])
        return cls(backbone, settings, described["shared"], described["weight"])
