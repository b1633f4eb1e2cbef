"""A timm ViT, stepped through block by block, with its attention as each reader needs it."""

from functools import cached_property, partial
from typing import Any

import timm
import torch
from torch import Tensor, nn

from fewvit.errors import FewvitError
from fewvit.heads.records import Tokens
from fewvit.networks.backbone import Backbone
from fewvit.networks.smoothing import smooth
from fewvit.options import Size
from fewvit.settings import Settings


def is_plain_vit(network: Any) -> bool:
    return (
        type(network) is timm.models.VisionTransformer
        and not hasattr(network.patch_embed, "backbone")
        and all(
            type(block) is timm.models.vision_transformer.Block
            and type(block.attn) is timm.layers.Attention
            and getattr(block.attn, "gate", None) is None
            for block in network.blocks
        )
    )


class ViT(Backbone):
    def __init__(self, network: Any, architecture: dict[str, Any], settings: Settings) -> None:
        super().__init__(network, architecture)
        if (settings.depth or 0) > len(network.blocks):
            raise FewvitError(
                f"Option depth is {settings.depth}, but {settings.backbone} has only "
                f"{len(network.blocks)} blocks."
            )
        network.blocks = network.blocks[: settings.depth]
        self.width = network.embed_dim
        self.grid = tuple(network.patch_embed.grid_size)
        if isinstance(network.patch_embed, timm.layers.PatchEmbed):
            self._regrid(settings)
        elif settings.stride:
            raise FewvitError("Option stride needs a plain ViT: a conv stem overlaps already.")

    def _regrid(self, settings: Settings) -> None:
        """Set the input size and stride, and resample the position embeddings to match."""
        network, embed = self.network, self.network.patch_embed
        patch = embed.patch_size[0]
        stride = settings.stride or patch
        if stride > patch or min(settings.size) < patch:
            raise FewvitError(
                f"{settings.backbone} has {patch}-pixel patches, so stride must be at most {patch} "
                f"and size at least {patch}."
            )
        settings.require_few_patches(stride)
        rows, columns = ((side - patch) // stride + 1 for side in settings.size)
        if network.pos_embed is not None and (rows, columns) != self.grid:
            resampled = timm.layers.resample_abs_pos_embed(
                network.pos_embed.detach(),
                new_size=[rows, columns],
                old_size=list(self.grid),
                num_prefix_tokens=0 if network.no_embed_class else network.num_prefix_tokens,
                antialias=self.architecture.get("antialias", False),
            )
            network.pos_embed = nn.Parameter(resampled.contiguous())
        embed.proj.stride, embed.img_size, embed.flatten = (stride, stride), None, True
        network.dynamic_img_size = embed.dynamic_img_pad = False
        self.grid = (rows, columns)

    def restart_last_block(self) -> None:
        for module in self.network.blocks[-1].modules():
            if isinstance(module, nn.Linear | nn.LayerNorm):
                module.reset_parameters()

    def unfreeze(self, blocks: int | str) -> None:
        network = self.network.requires_grad_(blocks == "all")
        first = 0 if blocks == "all" else max(0, len(network.blocks) - int(blocks))
        if blocks:
            for part in (network.blocks[first:], network.norm, network.attn_pool, network.fc_norm):
                if part is not None:
                    part.requires_grad_(True)
        # The last block stays out of the trunk, because a head chooses what it sees.
        self.frozen = min(first, len(network.blocks) - 1)

    def drop_trunk(self, blocks: int) -> None:
        network = self.network
        network.blocks = nn.Sequential(*network.blocks[blocks:])
        network.patch_embed = network.pos_embed = None
        self.frozen, self.shared = 0, blocks

    @torch.no_grad()
    def streamline(self, size: Size, base: Backbone | None = None) -> None:
        def run(pixels: Tensor) -> Tensor:
            return (self.beside(base(pixels), pixels) if base else self(pixels)).patches

        smooth(self.network.blocks, run, size)
        for block in self.network.blocks:
            block.attn.forward = partial(for_one_image, block.attn)
            scaled = {"ls1": block.attn.proj, "ls2": getattr(block.mlp, "fc2", None)}
            for name, linear in scaled.items():
                if linear and (gamma := getattr(getattr(block, name), "gamma", None)) is not None:
                    linear.weight.mul_(gamma[:, None])
                    if linear.bias is not None:
                        linear.bias.mul_(gamma)
                    setattr(block, name, nn.Identity())

    def forward(self, pixels: Tensor) -> Tokens:
        return ViTTokens(self, self._patchify(pixels), 0)

    def beside(self, tokens: Tokens, pixels: Tensor) -> Tokens:
        if self.shared and isinstance(tokens, ViTTokens):
            return self.after_trunk(tokens.input_of(self.shared))
        return self(pixels)

    def trunk(self, pixels: Tensor) -> Tensor:
        return self.network.blocks[: self.frozen](self._patchify(pixels))

    def after_trunk(self, state: Tensor) -> Tokens:
        return ViTTokens(self, state.float(), self.frozen)

    def _patchify(self, pixels: Tensor) -> Tensor:
        network = self.network
        return network.norm_pre(network._pos_embed(network.patch_embed(self.normalize(pixels))))


class ViTTokens(Tokens):
    def __init__(self, backbone: ViT, state: Tensor, start: int) -> None:
        network = self._network = backbone.network
        self.grid, self.depth = backbone.grid, len(network.blocks)
        self.prefix = network.num_prefix_tokens
        self._inputs = {start: state}  # What each block is given.
        for block in range(start, self.depth - 1):
            self._inputs[block + 1] = network.blocks[block](self._inputs[block])

    @cached_property
    def _output(self) -> Tensor:
        return self._network.norm(self._network.blocks[-1](self._inputs[self.depth - 1]))

    @property
    def _has_plain_pool(self) -> bool:
        """Whether it ends as SigLIP does, in one learned query over the patches."""
        return self._network.global_pool == "map" and not self.prefix

    @cached_property
    def cls(self) -> Tensor:
        if self._has_plain_pool:
            return self._network.fc_norm(pool(self._network.attn_pool, self._output)[0])
        if self._network.global_pool != "token":
            return self._network.forward_head(self._output, pre_logits=True)
        return self._class_token(self._inputs[self.depth - 1])

    @property
    def patches(self) -> Tensor:
        return self._output[:, self.prefix :]

    def patches_before(self, block: int) -> Tensor:
        return self.input_of(block)[:, self.prefix :]

    @torch.no_grad()
    def attention(self, block: int) -> Tensor:
        layer = self._network.blocks[block]
        return shares(layer.attn, layer.norm1(self.input_of(block)))

    def input_of(self, block: int) -> Tensor:
        if (state := self._inputs.get(range(self.depth)[block])) is None:
            raise FewvitError(
                "This head looks inside frozen blocks, which cached views do not keep. "
                "Set -o views=0, or put that in the head's `suggests`."
            )
        return state

    @torch.no_grad()
    def focus(self) -> Tensor | None:
        if self._has_plain_pool:
            return pool(self._network.attn_pool, self._output)[1].mean(1)
        if self._network.has_class_token:
            return self.attention(-1)[:, :, 0, self.prefix :].mean(1)
        return None

    def last_block(self, patches: Tensor) -> Tensor:
        if not self._network.has_class_token:
            raise FewvitError(
                "This head chooses patches for the class token, and this backbone has none: it "
                "pools all its patches, as SigLIP does. Choose another --backbone, such as "
                "facebook/dinov2-small, or turn that off in the head's options."
            )
        state = self._inputs[self.depth - 1]
        chosen = state.gather(1, (patches + self.prefix)[..., None].expand(-1, -1, state.shape[2]))
        return self._class_token(torch.cat([state[:, :1], chosen], dim=1))

    def _class_token(self, state: Tensor) -> Tensor:
        """Run the last block for the class token alone.

        Without an axis of tokens, its layers export as Gemm, which int8 leaves alone. They take
        next to no time, and would bring a fifth of the noise.
        """
        layer = self._network.blocks[-1]
        if isinstance(layer.attn.k_norm, nn.Identity):
            attended = for_first_token(layer.attn, layer.norm1(state))
        else:
            attended = layer.attn(layer.norm1(state))[:, 0]
        token = state[:, 0] + layer.ls1(attended)
        token = token + layer.ls2(layer.mlp(layer.norm2(token)))
        return self._network.fc_norm(self._network.norm(token))


def shares(attention: Any, state: Tensor) -> Tensor:
    """Return the post-softmax attention: (images, heads, tokens, tokens)."""
    query = attention.q_norm(_project(attention, state, 0)) * attention.scale
    key = attention.k_norm(_project(attention, state, 1))
    return (query.transpose(1, 2) @ key.permute(0, 2, 3, 1)).softmax(-1)


def for_first_token(attention: Any, state: Tensor) -> Tensor:
    """Return the output for token 0, without projecting any other token."""
    shape = (-1, attention.num_heads, attention.head_dim)
    query = attention.q_norm(_linear(attention, state[:, 0], 0).reshape(shape)) * attention.scale
    return attention.proj(attention.norm(_for_one_query(query, attention.qkv, state)[0]))


def pool(layer: Any, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return an attention pool's output, and where it looked: (images, heads, tokens)."""
    query = layer.q(layer.latent).reshape(1, layer.num_heads, layer.head_dim) * layer.scale
    mixed, weights = _for_one_query(query, layer.kv, state)
    token = layer.proj(mixed)
    return token + layer.mlp(layer.norm(token)), weights


def _for_one_query(query: Tensor, linear: nn.Linear, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mixed values as (images, width), and their weights.

    The layer's last outputs are keys and values. Both are linear, so the key map moves onto the one
    query, and the value map comes after the mixing. The key bias shifts all scores alike, and
    drops out of the softmax.
    """
    _, heads, width = query.shape
    *_, keys, values = linear.weight.reshape(-1, heads, width, linear.in_features)
    weights = (torch.einsum("ihd,hdw->ihw", query, keys) @ state.transpose(1, 2)).softmax(-1)
    mixed = torch.einsum("ihw,hdw->ihd", weights @ state, values).flatten(1)
    if linear.bias is not None:
        mixed = mixed + linear.bias[-heads * width :]
    return mixed, weights


def for_one_image(attention: Any, state: Tensor, **_: Any) -> Tensor:
    """Return the whole output, in the pattern that OpenVINO fuses into one kernel."""
    shape = (1, -1, attention.num_heads, attention.head_dim)
    query, key, value = (_linear(attention, state, part).reshape(shape) for part in range(3))
    scores = attention.q_norm(query).transpose(1, 2) @ attention.k_norm(key).permute(0, 2, 3, 1)
    mixed = (scores * attention.scale).softmax(-1) @ value.transpose(1, 2)
    joined = mixed.transpose(1, 2).reshape(1, -1, attention.num_heads * attention.head_dim)
    return attention.proj(attention.norm(joined))


def _linear(attention: Any, state: Tensor, part: int) -> Tensor:
    """Return the queries (part 0), keys (1) or values (2), with their heads side by side."""
    width, bias = attention.num_heads * attention.head_dim, attention.qkv.bias
    rows = slice(part * width, (part + 1) * width)
    return nn.functional.linear(
        state, attention.qkv.weight[rows], None if bias is None else bias[rows]
    )


def _project(attention: Any, state: Tensor, part: int) -> Tensor:
    """Return a part as (images, tokens, heads, width)."""
    shape = (-1, int(state.shape[1]), attention.num_heads, attention.head_dim)
    return _linear(attention, state, part).reshape(shape)
