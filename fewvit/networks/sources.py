"""Making a backbone from a timm name, a transformers checkpoint, or scratch.

An *architecture* is a JSON value from which `assemble` makes the same empty network again.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import timm
import torch
from safetensors import safe_open
from torch import nn

from fewvit.encoders.checkpoint import TOWERS, Checkpoint
from fewvit.errors import FewvitError, first_line, listing, log
from fewvit.networks import transformers_format
from fewvit.networks.backbone import Backbone, FeatureMap
from fewvit.networks.conv4 import SMALLEST_SIDE, Conv4, ConvBlocks
from fewvit.networks.vit import ViT, is_plain_vit
from fewvit.settings import SCRATCH_BACKBONES, Settings
from fewvit.tensors import hash_tensors

VIT_SETTINGS = ("depth", "stride", "last_block", "patch")
PROCESSOR = "preprocessor_config.json"
HALF = [0.5, 0.5, 0.5]


def create_backbone(
    settings: Settings, chosen: Collection[str] = (), revision: str | None = None
) -> Backbone:
    """Return the backbone as training starts from it. The `chosen` settings must apply to it."""
    if settings.backbone not in SCRATCH_BACKBONES:
        _refuse({"width", "patch"}, chosen, f"shapes a scratch network, not {settings.backbone}")
    restart = settings.last_block == "random"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        source = fetch(settings, revision)
        backbone = _wrap(source.network, source.architecture, settings)
        if not isinstance(backbone, ViT):
            _leave_out_vit_settings(settings, chosen)
        elif restart:
            backbone.restart_last_block()
    if source.pinned and not restart:
        backbone.pin(source.pinned)
    return backbone


def empty_backbone(settings: Settings, architecture: dict[str, Any]) -> Backbone:
    """Return a backbone to load saved weights into. Nothing is downloaded."""
    with torch.random.fork_rng(devices=[]):
        return _wrap(assemble(architecture), architecture, settings)


def _wrap(network: Any, architecture: dict[str, Any], settings: Settings) -> Backbone:
    if is_plain_vit(network):
        return ViT(network, architecture, settings).eval()
    kind = Conv4 if isinstance(network, ConvBlocks) else FeatureMap
    return kind(network, architecture, settings.size).eval()


def _leave_out_vit_settings(settings: Settings, chosen: Collection[str]) -> None:
    """A recipe or a head may suggest them for any backbone, so those get only a warning."""
    usual = Settings()
    idle = {name for name in VIT_SETTINGS if getattr(settings, name) != getattr(usual, name)}
    _refuse(idle, chosen, f"needs a plain ViT, which {settings.backbone} is not")
    if idle:
        log.warning(f"{settings.backbone} is not a plain ViT: ignoring {listing(sorted(idle))}.")


def _refuse(idle: set[str], chosen: Collection[str], why: str) -> None:
    if both := sorted(idle.intersection(chosen)):
        raise FewvitError(f"Option {both[0]} {why}. Drop it, or choose another --backbone.")


@dataclass
class Source:
    network: Any
    architecture: dict[str, Any]
    pinned: str | None = None  # A hash of the weights, if they can be fetched again by name.


class ConvStem(nn.Module):
    """Convolutions in place of a patch projection. From scratch, they need far less data."""

    def __init__(
        self, img_size: tuple[int, int], patch_size: int, embed_dim: int, **_: Any
    ) -> None:
        super().__init__()
        self.patch_size = (patch_size, patch_size)
        self.grid_size = (img_size[0] // patch_size, img_size[1] // patch_size)
        self.num_patches = self.grid_size[0] * self.grid_size[1]
        halvings = patch_size.bit_length() - 1
        layers: list[nn.Module] = []
        before = 3
        for stage in range(halvings + 1):
            after = min(embed_dim, 32 << stage)
            layers.append(nn.Conv2d(before, after, 3, padding=1, bias=False))
            if stage < halvings - 1 or stage == halvings > 0:
                layers.append(nn.MaxPool2d(2))
            layers += [nn.BatchNorm2d(after), nn.ReLU()]
            before = after
        self.layers = nn.Sequential(*layers, nn.Conv2d(before, embed_dim, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.layers(images).flatten(2).transpose(1, 2)


def assemble(architecture: dict[str, Any]) -> Any:
    """Make the network with fresh weights."""
    if "conv4" in architecture:
        return ConvBlocks(architecture["conv4"])
    if "timm" in architecture:
        return timm.create_model(architecture["timm"], num_classes=0, **architecture["arguments"])
    return timm.models.VisionTransformer(
        num_classes=0,
        norm_layer=partial(nn.LayerNorm, eps=float(architecture["eps"])),
        embed_layer=ConvStem if architecture.get("hybrid") else timm.layers.PatchEmbed,
        **architecture["arguments"],
    )


def fetch(settings: Settings, revision: str | None) -> Source:
    """Make the network that the settings name, with its published weights if it has any."""
    name = settings.backbone
    if name in SCRATCH_BACKBONES:
        return _conv4(settings) if name == "conv4" else _scratch_vit(settings)
    if checkpoint := Checkpoint.named(name, revision):
        return _from_transformers(checkpoint)
    if timm.is_model(name.removeprefix("timm/")):
        return _from_timm(name.removeprefix("timm/"), settings)
    raise FewvitError(
        f"Unknown backbone {name!r}. Give a hub name such as facebook/dinov2-small, a checkpoint "
        f"folder, a timm name such as resnet18, or one of {listing(list(SCRATCH_BACKBONES))}."
    )


def _conv4(settings: Settings) -> Source:
    if min(settings.size) < SMALLEST_SIDE:
        raise FewvitError(f"Option size must be at least {SMALLEST_SIDE} for conv4.")
    settings.require_few_patches(SMALLEST_SIDE)
    architecture = {"conv4": settings.width, "mean": HALF, "std": HALF}
    return Source(assemble(architecture), architecture)


def _scratch_vit(settings: Settings) -> Source:
    hybrid = settings.backbone == "scratch-hybrid"
    if settings.width % 32:
        raise FewvitError(f"Option width must be a multiple of 32, not {settings.width}.")
    if hybrid and settings.patch.bit_count() != 1:
        raise FewvitError(f"Option patch must be a power of 2 here, not {settings.patch}.")
    if min(settings.size) < settings.patch:
        raise FewvitError(f"Option size must be at least one patch ({settings.patch} pixels).")
    settings.require_few_patches(settings.patch)
    arguments = {
        "img_size": list(settings.size),
        "patch_size": settings.patch,
        "embed_dim": settings.width,
        "depth": settings.depth or (2 if hybrid else 4),
        "num_heads": settings.width // 32,
        "mlp_ratio": 2.0,
    }
    architecture = {"arguments": arguments, "eps": 1e-6, "hybrid": hybrid}
    network = assemble(architecture)
    # At timm's 0.02, a short run spends most of its time learning where patches are.
    nn.init.normal_(network.pos_embed, std=0.2)
    return Source(network, architecture | {"mean": HALF, "std": HALF})


def _from_timm(name: str, settings: Settings) -> Source:
    try:
        config = timm.get_pretrained_cfg(name, allow_unregistered=False)
        # timm resamples the position tables of networks with a fixed input size.
        arguments = {"img_size": list(settings.size)} if config.fixed_input_size else {}
        network = timm.create_model(name, pretrained=True, num_classes=0, **arguments)
    except Exception as error:
        raise FewvitError(
            f"Cannot download the backbone {name!r} ({first_line(error)}). Check the name and the "
            "network, or pass a local checkpoint folder as --backbone."
        ) from error
    architecture = {"timm": name, "arguments": arguments}
    statistics = {"mean": list(config.mean), "std": list(config.std)}
    # Resampled tables differ in their last bits from one machine to the next.
    stable = {key: value for key, value in network.state_dict().items() if "pos" not in key}
    return Source(network, architecture | statistics, hash_tensors(stable))


def _from_transformers(checkpoint: Checkpoint) -> Source:
    with checkpoint.loading("backbone", "a config.json and a matching model.safetensors"):
        config = checkpoint.json("config.json")
        architecture = transformers_format.architecture(config, checkpoint.name)
        architecture |= _statistics(checkpoint.optional_json(PROCESSOR), architecture)
        with safe_open(checkpoint.weights("vision"), "pt") as file:
            names = [name for name in file.keys() if not name.startswith(TOWERS["vision"])]  # noqa: SIM118
            stored = {name: file.get_tensor(name) for name in names}
        with torch.device("meta"):
            network = assemble(architecture)
        weights = transformers_format.backbone_weights(config, stored)
        network.load_state_dict(weights, strict=True, assign=True)
    pinned = hash_tensors(network.state_dict()) if checkpoint.revision else None
    return Source(network, architecture | {"revision": checkpoint.revision}, pinned)


def _statistics(processor: dict[str, Any], usual: dict[str, Any]) -> dict[str, list[float]]:
    """Return the mean and deviation, for pixels from 0 to 1, that do as the processor does."""
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    white = round(255 * factor, 9)
    stated = {key: processor.get(f"image_{key}") or usual[key] for key in ("mean", "std")}
    if not processor.get("do_normalize", True):
        stated = {"mean": 0.0, "std": 1.0}
    return {key: (np.broadcast_to(value, 3) / white).tolist() for key, value in stated.items()}
