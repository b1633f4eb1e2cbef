"""A timm block's self-attention, computed in the ways that its readers need."""

from typing import Any

import torch
from torch import Tensor, nn


def shares(attention: Any, state: Tensor) -> Tensor:
    """Return the post-softmax attention: (images, heads, tokens, tokens)."""
    query = attention.q_norm(_project(attention, state, 0)) * attention.scale
    key = attention.k_norm(_project(attention, state, 1))
    return (query.transpose(1, 2) @ key.permute(0, 2, 3, 1)).softmax(-1)


def for_first_token(attention: Any, state: Tensor) -> Tensor:
    """Return the output for token 0, without projecting any other token."""
    query = attention.q_norm(_project(attention, state[:, :1], 0))[:, 0] * attention.scale
    return attention.proj(attention.norm(_for_one_query(query, attention.qkv, state)[0]))


def pool(layer: Any, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return an attention pool's output, and where it looked: (images, heads, tokens)."""
    query = layer.q(layer.latent).reshape(1, layer.num_heads, layer.head_dim) * layer.scale
    mixed, weights = _for_one_query(query, layer.kv, state)
    token = layer.proj(mixed)
    return (token + layer.mlp(layer.norm(token)))[:, 0], weights


def _for_one_query(query: Tensor, linear: nn.Linear, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mixed values as (images, 1, width), and their weights.

    The layer's last outputs are keys and values. Both are linear, so the key map moves onto the one
    query, and the value map comes after the mixing. The key bias shifts all scores alike, and
    drops out of the softmax.
    """
    _, heads, width = query.shape
    *_, keys, values = linear.weight.reshape(-1, heads, width, linear.in_features)
    weights = (torch.einsum("ihd,hdw->ihw", query, keys) @ state.transpose(1, 2)).softmax(-1)
    mixed = torch.einsum("ihw,hdw->ihd", weights @ state, values).flatten(1)[:, None]
    if linear.bias is not None:
        mixed = mixed + linear.bias[-heads * width :]
    return mixed, weights


def for_one_image(attention: Any, state: Tensor, **_: Any) -> Tensor:
    """Return the whole output. In three dimensions, ONNX Runtime needs no copy to transpose."""
    shape = (-1, attention.num_heads, attention.head_dim)
    query, key, value = (_linear(attention, state, part).reshape(shape) for part in range(3))
    scores = attention.q_norm(query).transpose(0, 1) @ attention.k_norm(key).permute(1, 2, 0)
    mixed = (scores * attention.scale).softmax(-1) @ value.transpose(0, 1)
    joined = mixed.transpose(0, 1).reshape(1, -1, attention.num_heads * attention.head_dim)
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
