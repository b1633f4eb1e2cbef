"""Read ViT and DINOv2 checkpoints that transformers saved, as timm networks."""

import re
from typing import Any

import torch

from fewvit.errors import FewvitError

ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
UNUSED = re.compile(r"classifier\.|pooler\.|embeddings\.mask_token")
RENAMES = [
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^layernorm\.", "norm."),
    (r"^encoder\.layer\.", "blocks."),
    (r"attention\.attention\.", "attn."),
    (r"attention\.output\.dense", "attn.proj"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
]


def architecture(config: dict[str, Any], name: str) -> dict[str, Any]:
    kind = config.get("model_type")
    activation = ACTIVATIONS.get(config.get("hidden_act", "gelu"))
    known = kind in ("vit", "dinov2", "dinov2_with_registers")
    if not known or not activation or config.get("use_swiglu_ffn"):
        raise FewvitError(
            f"{name} is a {kind!r} checkpoint. In transformers format fewvit reads ViT and DINOv2 "
            "with GELU layers; for anything else give its timm name."
        )
    width = config["hidden_size"]
    arguments = {
        "img_size": config["image_size"],
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "qkv_bias": config.get("qkv_bias", True),
        "act_layer": activation,
    }
    if kind == "vit":
        # timm rounds width x ratio down, and the half keeps that from losing one.
        arguments["mlp_ratio"] = (config["intermediate_size"] + 0.5) / width
        statistics = {"mean": [0.5] * 3, "std": [0.5] * 3}
    else:
        arguments |= {"mlp_ratio": config.get("mlp_ratio", 4), "init_values": 1.0}
        statistics = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    registers = config.get("num_register_tokens", 4) if kind == "dinov2_with_registers" else 0
    arguments |= {"reg_tokens": registers, "no_embed_class": registers > 0}
    return {
        "arguments": arguments,
        "eps": config.get("layer_norm_eps", 1e-12 if kind == "vit" else 1e-6),
        "antialias": kind == "dinov2_with_registers",  # As transformers resamples positions.
        **statistics,
    }


def rename(checkpoint: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Give the tensors timm's names, and join query, key and value."""
    weights = {}
    for key, tensor in checkpoint.items():
        key = re.sub(r"^(vit|dinov2|dinov2_with_registers)\.", "", key)
        if not UNUSED.match(key):
            for pattern, replacement in RENAMES:
                key = re.sub(pattern, replacement, key)
            weights[key] = tensor.float()
    for key in [key for key in weights if ".query." in key]:
        parts = [weights.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        weights[key.replace("query", "qkv")] = torch.cat(parts)
    if "reg_token" in weights:
        # Registers have no position, and timm then keeps none for the class token either.
        weights["cls_token"] = weights["cls_token"] + weights["pos_embed"][:, :1]
        weights["pos_embed"] = weights["pos_embed"][:, 1:]
    return weights
