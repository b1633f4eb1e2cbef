"""SigLIP's text tower, which embeds words where its backbone embeds pictures of them.

It runs on NumPy, so that an edit which brings a new name needs no torch.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial

import ml_dtypes  # noqa: F401 (It lets NumPy read bfloat16 weights.)
import numpy as np
import tokenizers
from safetensors import safe_open

from fewvit.arrays import unit
from fewvit.encoders.checkpoint import SIGLIP_TOWER, Checkpoint
from fewvit.errors import FewvitError
from fewvit.progress import progress_bar


def embed_names(tower: str, revision: str | None, labels: Sequence[str]) -> np.ndarray:
    """Return (labels, width). Each is the mean of its name alone and of a caption."""
    if (checkpoint := Checkpoint.named(tower, revision)) is None:
        raise FewvitError(
            f"This index reads class names with the text tower in {tower}, which is gone. Put "
            "that folder back, or build the index again."
        )
    with checkpoint.loading("text tower of", "its weights and its tokenizer's JSON files"):
        vectors = TextTower(checkpoint).embed([text for label in labels for text in prompts(label)])
    return unit(unit(vectors).reshape(len(labels), -1, vectors.shape[1]).mean(1))


def prompts(label: str) -> tuple[str, str]:
    """`fruit/GrannySmith_apple` gives "granny smith apple" and a caption with "fruit" in it too."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|[-_]", " ", label).lower()
    parts = [" ".join(part.split()) for part in spaced.split("/")]
    return parts[-1], f"a photo of {' '.join(parts)}."


class TextTower:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config = SIGLIP_TOWER | checkpoint.json("config.json").get("text_config", {})
        self._file = safe_open(checkpoint.weights("text"), "np")
        self._weights: dict[str, np.ndarray] = {}
        self._positions = self._weight("embeddings.position_embedding.weight")
        self._token_ids = tokenizer_of(checkpoint, len(self._positions))

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Return (texts, width). Each runs alone, so that none depends on its neighbours."""
        bar = progress_bar("Reading names", len(texts), iterable=texts, unit=" names")
        return np.stack([self._embed(self._token_ids(text)) for text in bar])

    def _embed(self, ids: list[int]) -> np.ndarray:
        """It was trained to sum a text up in the last token, padding or not."""
        table = self._file.get_slice("text_model.embeddings.token_embedding.weight")  # It is huge.
        state = np.concatenate([table[n : n + 1] for n in ids], dtype="f4") + self._positions
        for number in range(self._config["num_hidden_layers"]):
            block = f"encoder.layers.{number}"
            state += self._attend(f"{block}.self_attn", self._norm(f"{block}.layer_norm1", state))
            hidden = self._linear(f"{block}.mlp.fc1", self._norm(f"{block}.layer_norm2", state))
            state += self._linear(f"{block}.mlp.fc2", self._gelu(hidden))
        return self._linear("head", self._norm("final_layer_norm", state[-1]))

    def _attend(self, layer: str, state: np.ndarray) -> np.ndarray:
        shape = (len(state), self._config["num_attention_heads"], -1)
        query, key, value = (
            self._linear(f"{layer}.{part}_proj", state).reshape(shape).swapaxes(0, 1)
            for part in "qkv"
        )
        scores = query @ key.mT / query.shape[-1] ** 0.5
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares @ value / shares.sum(-1, keepdims=True)
        return self._linear(f"{layer}.out_proj", mixed.swapaxes(0, 1).reshape(state.shape))

    def _gelu(self, values: np.ndarray) -> np.ndarray:
        if self._config["hidden_act"] == "gelu":
            from scipy.special import ndtr

            return values * ndtr(values)
        return values * (1 + np.tanh(0.79788456 * values * (1 + 0.044715 * values**2))) / 2

    def _linear(self, layer: str, state: np.ndarray) -> np.ndarray:
        return state @ self._weight(f"{layer}.weight").T + self._weight(f"{layer}.bias")

    def _norm(self, layer: str, state: np.ndarray) -> np.ndarray:
        centred = state - state.mean(-1, keepdims=True)
        spread = np.sqrt(state.var(-1, keepdims=True) + self._config["layer_norm_eps"])
        return centred / spread * self._weight(f"{layer}.weight") + self._weight(f"{layer}.bias")

    def _weight(self, name: str) -> np.ndarray:
        if name not in self._weights:
            self._weights[name] = self._file.get_tensor(f"text_model.{name}").astype(np.float32)
        return self._weights[name]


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
