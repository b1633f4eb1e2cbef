"""SigLIP's text tower, which embeds words where its backbone embeds pictures of them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import timm
import tokenizers
import torch
from torch import Tensor, nn

from fewvit.encoders.checkpoint import Checkpoint
from fewvit.networks import siglip_format, transformers_format
from fewvit.progress import progress_bar


def has_text_tower(checkpoint: Checkpoint) -> bool:
    with checkpoint.loading("backbone", "a config.json"):
        return checkpoint.json("config.json").get("model_type") == "siglip"


class TextTower(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        with checkpoint.loading("text tower of", "its weights and its tokenizer's JSON files"):
            config = siglip_format.text_config(checkpoint.json("config.json"))
            stored = checkpoint.tensors(without=("vision_model.", "logit_"))
            weights = transformers_format.renamed(stored, siglip_format.RENAMES)
            self.token_embed, self.pos_embed = weights.pop("token_embed"), weights.pop("pos_embed")
            with torch.device("meta"):
                self._make_layers(config, len(weights["head.bias"]))
            self.load_state_dict(weights, strict=True, assign=True)
            self._token_ids = tokenizer_of(checkpoint, len(self.pos_embed))
        self.eval()

    def _make_layers(self, config: dict[str, Any], gives: int) -> None:
        width, shape = config["hidden_size"], transformers_format.block_arguments(config)
        norm = partial(nn.LayerNorm, eps=config["layer_norm_eps"])
        shape["act_layer"] = timm.layers.get_act_layer(shape["act_layer"])
        block = partial(timm.models.vision_transformer.Block, width, norm_layer=norm, **shape)
        self.blocks = nn.Sequential(*(block() for _ in range(config["num_hidden_layers"])))
        self.norm, self.head = norm(width), nn.Linear(width, gives)

    def forward(self, ids: Tensor) -> Tensor:
        """It was trained to sum a text up in the last token, padding or not."""
        return self.head(self.norm(self.blocks(self.token_embed[ids] + self.pos_embed)[:, -1]))

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Return (texts, width). Each runs alone, so that none depends on its neighbours."""
        bar = progress_bar("Reading names", len(texts), iterable=texts, unit=" names")
        rows = (self._token_ids(text) for text in bar)
        return torch.cat([self(torch.tensor([ids])) for ids in rows]).numpy()


def tokenizer_of(checkpoint: Checkpoint, length: int) -> Callable[[str], list[int]]:
    """Return text -> `length` token ids. A class called "<eos>" is text like any other.

    tokenizers 1.0 has a new interface, and transformers holds any install beside it to the old one.
    """
    tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint.path("tokenizer.json")))
    if hasattr(tokenizer, "compile"):
        tokenizer.truncation = tokenizers.Truncation(length)
        tokenizer = tokenizer.compile()
        encode = partial(tokenizer.encode, encode_special_tokens=True)
    else:
        tokenizer.enable_truncation(length)
        tokenizer.encode_special_tokens, encode = True, tokenizer.encode
    padding = [tokenizer.token_to_id(checkpoint.json("tokenizer_config.json")["pad_token"])]
    return lambda text: (encode(text.lower()).ids + padding * length)[:length]
