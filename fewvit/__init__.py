"""Few-shot image recognition: one ViT, pluggable heads, a prototype index.

The names below are the whole public API. Each loads on first use, so that predicting
from an index never imports torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fewvit.errors import require_torch

if TYPE_CHECKING:
    from fewvit.errors import FewvitError as FewvitError
    from fewvit.estimator import FewShotClassifier as FewShotClassifier
    from fewvit.evaluation.check import check as check
    from fewvit.evaluation.evaluate import evaluate as evaluate
    from fewvit.evaluation.explain import explain as explain
    from fewvit.evaluation.export import export as export
    from fewvit.heads.contract import Head as Head
    from fewvit.heads.memory import Memory as Memory
    from fewvit.heads.memory import class_means as class_means
    from fewvit.heads.records import Episode as Episode
    from fewvit.heads.records import Reading as Reading
    from fewvit.heads.records import Shape as Shape
    from fewvit.heads.records import Tokens as Tokens
    from fewvit.heads.registry import register as register
    from fewvit.images.decoding import count_pixels as count_pixels
    from fewvit.index import Index as Index
    from fewvit.networks.model import Model as Model
    from fewvit.results import Prediction as Prediction
    from fewvit.training.comparison import episode_eval as episode_eval
    from fewvit.training.conformance.suite import check_head as check_head
    from fewvit.training.train import train as train

__version__ = "0.1.0"

# After a product, NumPy's idle threads spin for 2**28 cycles, on the cores that embed the next
# images. It reads this on import.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")

_HOMES = {
    "Episode": "heads.records",
    "FewShotClassifier": "estimator",
    "FewvitError": "errors",
    "Head": "heads.contract",
    "Index": "index",
    "Memory": "heads.memory",
    "Model": "networks.model",
    "Prediction": "results",
    "Reading": "heads.records",
    "Shape": "heads.records",
    "Tokens": "heads.records",
    "check": "evaluation.check",
    "check_head": "training.conformance.suite",
    "class_means": "heads.memory",
    "count_pixels": "images.decoding",
    "episode_eval": "training.comparison",
    "evaluate": "evaluation.evaluate",
    "explain": "evaluation.explain",
    "export": "evaluation.export",
    "register": "heads.registry",
    "train": "training.train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fewvit' has no attribute {name!r}")
    if name == "Head":
        require_torch()
    return getattr(import_module(f"fewvit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
