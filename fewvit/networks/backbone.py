"""What every backbone offers, and the general kind that works for any timm network."""

from functools import cached_property
from typing import Any

import timm
import torch
from torch import Tensor, nn

from fewvit.errors import FewvitError, first_line
from fewvit.heads.records import Tokens
from fewvit.options import Size
from fewvit.tensors import hash_tensors


class Backbone(nn.Module):
    """A timm network in two halves: `trunk` is frozen and can be cached, `tokens` is the rest."""

    width: int
    grid: tuple[int, int]
    mean: Tensor
    std: Tensor

    def __init__(self, network: Any, architecture: dict[str, Any]) -> None:
        super().__init__()
        self.network, self.architecture = network, architecture
        self.frozen = 0  # How many blocks `trunk` runs.
        self.shared = 0  # How many it has dropped, since another backbone runs them for it.
        self._published = self._untouched = ""  # Hashes: the hub's weights, and these when new.
        for name in ("mean", "std"):
            values = torch.tensor(architecture[name]).view(1, 3, 1, 1) * 255
            self.register_buffer(name, values, persistent=False)

    def pin(self, published: str) -> None:
        """Note that the weights, as they are now, follow from the hub's with this hash."""
        self._published, self._untouched = published, hash_tensors(self.state_dict())

    @property
    def pinned(self) -> str | None:
        """The hash of the hub's weights, if nothing has changed these since they were fetched."""
        if self._published and hash_tensors(self.state_dict()) == self._untouched:
            return self._published
        return None

    def forward(self, pixels: Tensor) -> Tokens:
        """Take (images, height, width, 3) pixels from 0 to 255."""
        raise NotImplementedError

    def trunk(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError

    def after_trunk(self, state: Tensor) -> Tokens:
        raise NotImplementedError

    def unfreeze(self, blocks: int | str) -> None:
        """Train the last so many blocks, or "all" of the network."""
        raise NotImplementedError

    def drop_trunk(self, blocks: int) -> None:
        """Keep only what follows so many blocks, to go on from another backbone's."""
        raise NotImplementedError

    def beside(self, tokens: Tokens, pixels: Tensor) -> Tokens:
        """Go on from another backbone's tokens, as far as the two share their blocks."""
        return self(pixels)

    def streamline(self, size: Size, base: "Backbone | None" = None) -> None:
        """Rearrange, for good, into a network for one image that ONNX Runtime runs faster.

        Without a trunk of its own, it needs the `base` that it goes on from.
        """

    def fuse_attention(self, fused: bool) -> None:
        for module in self.modules():
            if isinstance(module, timm.layers.Attention):
                module.fused_attn = fused

    def normalize(self, pixels: Tensor) -> Tensor:
        return (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std


class FeatureMap(Backbone):
    """A CNN, or any other network whose blocks fewvit does not step through."""

    def __init__(self, network: Any, architecture: dict[str, Any], size: Size) -> None:
        super().__init__(network.eval(), architecture)
        try:
            with torch.no_grad():
                features = network.forward_features(torch.zeros(1, 3, *size))
        except (RuntimeError, AssertionError) as error:
            raise FewvitError(
                f"This backbone cannot take size={size}: {first_line(error)}"
            ) from error
        self.channels_last = features.ndim == 3 or getattr(network, "output_fmt", "") == "NHWC"
        if features.ndim == 4:
            self.grid = tuple(features.shape[1:3] if self.channels_last else features.shape[2:])
        else:
            count = features.shape[1] - getattr(network, "num_prefix_tokens", 0)
            rows = round((count * size.height / size.width) ** 0.5)
            self.grid = (rows, count // rows)
        self.width = network.forward_head(features, pre_logits=True).shape[1]

    def forward(self, pixels: Tensor) -> Tokens:
        return FeatureTokens(self, self.network.forward_features(self.normalize(pixels)))

    def unfreeze(self, blocks: int | str) -> None:
        stages = timm.models.group_parameters(self.network, self.network.group_matcher())
        chosen = sorted(stages)[::-1][: None if blocks == "all" else int(blocks)]
        names = {name for stage in chosen for name in stages[stage]}
        for name, parameter in self.network.named_parameters():
            parameter.requires_grad_(name in names)

    def train(self, mode: bool = True) -> "FeatureMap":
        # Batch statistics of an episode would leak its queries, and wreck the pretrained ones.
        return super().train(False)


class FeatureTokens(Tokens):
    def __init__(self, backbone: FeatureMap, features: Tensor) -> None:
        self.grid, self.depth, self.prefix = backbone.grid, 0, 0
        self._backbone, self._features = backbone, features

    @cached_property
    def cls(self) -> Tensor:
        return self._backbone.network.forward_head(self._features, pre_logits=True)

    @property
    def patches(self) -> Tensor:
        features = self._features if self._backbone.channels_last else self._features.movedim(1, -1)
        return features.flatten(1, -2)[:, -self.grid[0] * self.grid[1] :]
