"""Read ViT, DINOv2 and SigLIP checkpoints that transformers saved, as timm networks."""

import re
from typing import Any

import torch

from fewvit.encoders.checkpoint import SIGLIP_TOWER
from fewvit.errors import FewvitError

Tensors = dict[str, torch.Tensor]

ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
SIGLIP_KINDS = ("siglip", "siglip_vision_model")
KINDS = ("vit", "dinov2", "dinov2_with_registers", *SIGLIP_KINDS)
UNUSED = ("classifier.", "pooler.", "embeddings.mask_token")
RENAMES = [
    (r"^(vit|dinov2|dinov2_with_registers)\.", ""),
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


SIGLIP_RENAMES = [
    (r"^vision_model\.", ""),
    (r"^embeddings\.patch_embedding\.", "patch_embed.proj."),
    (r"^embeddings\.position_embedding\.weight", "pos_embed"),
    (r"^encoder\.layers\.", "blocks."),
    (r"^post_layernorm\.", "norm."),
    (r"\.layer_norm(\d)", r".norm\1"),
    (r"self_attn\.q_proj", "attn.query"),
    (r"self_attn\.k_proj", "attn.key"),
    (r"self_attn\.v_proj", "attn.value"),
    (r"self_attn\.out_proj", "attn.proj"),
    (r"^head\.probe", "attn_pool.latent"),
    (r"^head\.attention\.out_proj", "attn_pool.proj"),
    (r"^head\.attention\.in_proj_", "attn_pool.packed."),
    (r"^head\.layernorm", "attn_pool.norm"),
    (r"^head\.mlp", "attn_pool.mlp"),
]


def architecture(config: dict[str, Any], name: str) -> dict[str, Any]:
    kind = config.get("model_type")
    if kind in SIGLIP_KINDS:
        own = config.get("vision_config", {}) if kind == "siglip" else config
        config = SIGLIP_TOWER | {"image_size": 224, "patch_size": 16} | own
    known = kind in KINDS and config.get("hidden_act", "gelu") in ACTIVATIONS
    if not known or config.get("use_swiglu_ffn"):
        raise FewvitError(
            f"{name} is a {kind!r} checkpoint. In transformers format fewvit reads ViT, DINOv2 and "
            "fixed-size SigLIP with GELU layers; for anything else give its timm name."
        )
    registers = config.get("num_register_tokens", 4) if kind == "dinov2_with_registers" else 0
    arguments = {
        "img_size": config["image_size"],
        "patch_size": config["patch_size"],
        "embed_dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "reg_tokens": registers,
        "no_embed_class": registers > 0,
        "num_heads": config["num_attention_heads"],
        "qkv_bias": config.get("qkv_bias", True),
        "act_layer": ACTIVATIONS[config.get("hidden_act", "gelu")],
        # timm rounds width x ratio down, and the half keeps that from losing one.
        "mlp_ratio": (config.get("intermediate_size", 0) + 0.5) / config["hidden_size"],
    }
    statistics = {"mean": [0.5] * 3, "std": [0.5] * 3}
    if kind in SIGLIP_KINDS:
        arguments |= {"class_token": False, "global_pool": "map"}
    elif kind != "vit":
        arguments |= {"mlp_ratio": config.get("mlp_ratio", 4), "init_values": 1.0}
        statistics = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    return {
        "arguments": arguments,
        "eps": config.get("layer_norm_eps", 1e-12 if kind == "vit" else 1e-6),
        "antialias": kind == "dinov2_with_registers",  # As transformers resamples positions.
        **statistics,
    }


def backbone_weights(config: dict[str, Any], stored: Tensors) -> Tensors:
    if config["model_type"] in SIGLIP_KINDS:
        weights = renamed(stored, SIGLIP_RENAMES)
        weights["pos_embed"] = weights["pos_embed"][None]
        for kind in ("weight", "bias"):  # timm's pool keeps the query's map apart.
            packed = weights.pop(f"attn_pool.packed.{kind}")
            query, keys_and_values = packed.tensor_split([len(packed) // 3])
            weights[f"attn_pool.q.{kind}"] = query.clone()
            weights[f"attn_pool.kv.{kind}"] = keys_and_values.clone()
        return weights
    weights = renamed(stored, RENAMES)
    if "reg_token" in weights:
        # Registers have no position, and timm then keeps none for the class token either.
        weights["cls_token"] = weights["cls_token"] + weights["pos_embed"][:, :1]
        weights["pos_embed"] = weights["pos_embed"][:, 1:]
    return weights


def renamed(stored: Tensors, renames: list[tuple[str, str]]) -> Tensors:
    """Give the tensors timm's names, and join query, key and value."""
    weights = {}
    for key, tensor in stored.items():
        for pattern, replacement in renames:
            key = re.sub(pattern, replacement, key)
        if not key.startswith(UNUSED):
            weights[key] = tensor.float()
    for key in [key for key in weights if ".query." in key]:
        parts = [weights.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        weights[key.replace("query", "qkv")] = torch.cat(parts)
    return weights
