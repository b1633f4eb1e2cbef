"""Arithmetic that several layers share."""

from typing import Any

import numpy as np

Array = Any  # A torch.Tensor or an np.ndarray. Naming torch here would import it.


def unit(vectors: Array) -> Array:
    return vectors / (vectors * vectors).sum(-1)[..., None].clip(min=1e-24) ** 0.5


def squared_lengths(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", vectors, vectors)


def all_finite(values: np.ndarray) -> bool:
    """The extremes tell, with no second array as large as the first."""
    return bool(np.isfinite([np.min(values), np.max(values)]).all())


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def in_blocks(rows: Array, size: int) -> list[Array]:
    """Cut an array or a list into consecutive parts."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]
