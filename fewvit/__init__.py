"""Few-shot image recognition: one ViT, pluggable heads, a prototype index.

The names below are the whole public API. Each loads on first use, so that predicting
from an index never imports torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewvit.answers import Prediction as Prediction
    from fewvit.authoring.conformance import check_head as check_head
    from fewvit.backbone.tokens import Tokens as Tokens
    from fewvit.data.images import count_pixels as count_pixels
    from fewvit.errors import FewvitError as FewvitError
    from fewvit.estimator import FewShotClassifier as FewShotClassifier
    from fewvit.heads.contract import Head as Head
    from fewvit.heads.contract import class_means as class_means
    from fewvit.heads.memory import Memory as Memory
    from fewvit.heads.records import Episode as Episode
    from fewvit.heads.records import Reading as Reading
    from fewvit.heads.records import Shape as Shape
    from fewvit.heads.registry import register as register
    from fewvit.index.index import Index as Index
    from fewvit.models.model import Model as Model
    from fewvit.tools.check import check as check
    from fewvit.tools.comparison.compare import episode_eval as episode_eval
    from fewvit.tools.evaluate import evaluate as evaluate
    from fewvit.tools.explain import explain as explain
    from fewvit.tools.export import export as export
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
    "Index": "index.index",
    "Memory": "heads.memory",
    "Model": "models.model",
    "Prediction": "answers",
    "Reading": "heads.records",
    "Shape": "heads.records",
    "Tokens": "backbone.tokens",
    "check": "tools.check",
    "check_head": "authoring.conformance",
    "class_means": "heads.contract",
    "count_pixels": "data.images",
    "episode_eval": "tools.comparison.compare",
    "evaluate": "tools.evaluate",
    "explain": "tools.explain",
    "export": "tools.export",
    "register": "heads.registry",
    "train": "training.train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fewvit' has no attribute {name!r}")
    return getattr(import_module(f"fewvit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
