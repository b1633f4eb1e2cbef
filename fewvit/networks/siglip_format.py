"""Read the two towers of a SigLIP checkpoint that transformers saved, for timm's layers."""

from typing import Any

from torch import Tensor

KINDS = ("siglip", "siglip_vision_model")
TEXT_TENSORS = ("text_model.", "logit_")

# A SigLIP config.json leaves out whatever equals these defaults of transformers.
TOWER = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
VISION = TOWER | {"image_size": 224, "patch_size": 16}

RENAMES = [
    (r"^(vision|text)_model\.", ""),
    (r"^embeddings\.patch_embedding\.", "patch_embed.proj."),
    (r"^embeddings\.position_embedding\.weight", "pos_embed"),
    (r"^embeddings\.token_embedding\.weight", "token_embed"),
    (r"^encoder\.layers\.", "blocks."),
    (r"^(post_layernorm|final_layer_norm)\.", "norm."),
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


def vision_config(config: dict[str, Any]) -> dict[str, Any]:
    has_both_towers = config["model_type"] == "siglip"
    return VISION | (config.get("vision_config", {}) if has_both_towers else config)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    return TOWER | config.get("text_config", {})


def arrange_vision(weights: dict[str, Tensor]) -> None:
    """Give the renamed tensors timm's shapes. Its pool keeps the query's map apart."""
    weights["pos_embed"] = weights["pos_embed"][None]
    for kind in ("weight", "bias"):
        packed = weights.pop(f"attn_pool.packed.{kind}")
        query, keys_and_values = packed.tensor_split([len(packed) // 3])
        weights[f"attn_pool.q.{kind}"] = query.clone()
        weights[f"attn_pool.kv.{kind}"] = keys_and_values.clone()
