"""Calling a head's methods, and saying what is wrong with what they return."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from fewvit.errors import FewvitError
from fewvit.heads.memory import InvalidMemoryError, Memory, class_count, require_sound
from fewvit.heads.records import Episode, Reading, Tokens
from fewvit.heads.registry import HeadSpec

if TYPE_CHECKING:
    from fewvit.heads.contract import Head


class WrongReturnError(FewvitError):
    """A head's method returned something other than the contract asks for."""

    def __init__(self, head: Head, method: str, wanted: str, found: object) -> None:
        super().__init__(
            f"The head {type(head).__name__} cannot answer. `{method}` must return {wanted}, not "
            f"{_describe(found)}."
        )


def overrides(head: Head | type[Head], method: str) -> bool:
    """A head may also set a method on itself, where that depends on its options."""
    owners = head.__mro__ if isinstance(head, type) else (head, *type(head).__mro__)
    return sum(method in vars(owner) for owner in owners) > 1


def scores_each_photo(head: Head) -> bool:
    """Whether a single photo's answer comes from `score`, and not from the memory's own rule."""
    return overrides(head, "score") and not head.transductive


def is_layer(parameter: Tensor) -> bool:
    """Whether a parameter is more than a temperature, which works without training too."""
    return parameter.requires_grad and parameter.numel() > 1


def embed(head: Head, tokens: Tokens, images: int) -> Tensor:
    vectors = head.embed(tokens)
    if not (_is_float(vectors) and vectors.ndim == 2 and len(vectors) == images):
        raise WrongReturnError(head, "embed", f"floats of shape ({images} images, width)", vectors)
    return vectors


def fit(head: Head, embeddings: Tensor, labels: Tensor) -> Memory:
    memory = head.fit(embeddings, labels)
    if not isinstance(memory, Memory):
        raise WrongReturnError(head, "fit", "a Memory", memory)
    return memory


def fit_soundly(head: Head, embeddings: Tensor, labels: Tensor) -> Memory:
    """Return the head's memory as NumPy arrays, or say what is wrong with it."""
    classes, width = class_count(labels), None if scores_each_photo(head) else embeddings.shape[1]
    try:
        memory = fit(head, embeddings, labels).numpy()
        require_sound(memory, classes, width)
    except InvalidMemoryError as error:
        raise InvalidMemoryError(
            f"The head {type(head).__name__} cannot answer. {error} Check its `fit` and its "
            "options, or try `fewvit heads check`."
        ) from None
    return memory


def score(head: Head, memory: Memory, queries: Tensor, classes: int) -> Tensor:
    logits = head.score(memory, queries)
    if _is_float(logits) and logits.shape == (len(queries), classes):
        return logits
    if overrides(head, "score"):
        wanted = f"floats of shape ({len(queries)} queries, {classes} classes)"
        raise WrongReturnError(head, "score", wanted, logits)
    raise InvalidMemoryError(
        f"The head {type(head).__name__} cannot answer. `fit` must return a Memory with a "
        f"reference for each of the classes 0 to {classes - 1}, and for no other."
    )


def require_finite(head: Head, logits: Tensor) -> Tensor:
    """This waits for the device, so training does not call it."""
    if not logits.isfinite().all():
        raise InvalidMemoryError(
            f"The head {type(head).__name__} scores NaN or infinity. Look for a class with no "
            "reference or a division by zero, or try `fewvit heads check`."
        )
    return logits


def loss_terms(head: Head, episode: Episode) -> dict[str, Tensor]:
    """Return the loss by name. A plain scalar is one term, named ""."""
    loss: Any = head.loss(episode)
    terms = dict(loss) if isinstance(loss, Mapping) else {"": loss}
    for name, term in terms.items() or [("", loss)]:
        if not (isinstance(name, str) and _is_float(term) and term.numel() == 1):
            wanted = "a scalar tensor, or a mapping of names to such"
            raise WrongReturnError(head, "loss", wanted, term if isinstance(name, str) else loss)
    return {name: term.reshape(()) for name, term in terms.items()}


def decode(head: Head, embeddings: Tensor) -> Reading | None:
    reading = head.decode(embeddings)
    if reading is None:
        return None
    if not isinstance(reading, Reading):
        raise WrongReturnError(head, "decode", "a Reading or None", reading)
    logits, images, symbols = reading.logits, len(embeddings), len(reading.symbols)
    if not (_is_float(logits) and logits.ndim == 3 and logits.shape[::2] == (images, symbols)):
        wanted = f"a Reading with logits of shape ({images} images, positions, {symbols} symbols)"
        raise WrongReturnError(head, "decode", wanted, logits)
    return reading


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed every generator that a head might draw from on the CPU, and restore them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    return "None" if value is None else type(value).__name__


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], spec: HeadSpec) -> None:
    for prefix, part in module.named_modules():
        if overrides(part, "prepare"):
            _make_room(part, f"{prefix}." if prefix else "", tensors)
    try:
        module.load_state_dict(tensors)
    except RuntimeError as error:
        raise FewvitError(
            f"The saved weights do not fit the head {spec.name!r} as it is now. Use the version of "
            f"{spec.provider} that they were made with. ({' '.join(str(error).split())[:300]})"
        ) from None


def _make_room(head: Head, prefix: str, tensors: Mapping[str, Tensor]) -> None:
    """`prepare` may have added buffers, or sized them by the base classes."""
    for key, saved in tensors.items():
        name = key.removeprefix(prefix)
        if key.startswith(prefix) and "." not in name and name not in dict(head.named_parameters()):
            head.register_buffer(name, torch.empty_like(saved, device="cpu"))
