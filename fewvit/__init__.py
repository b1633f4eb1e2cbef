"""Few-shot image recognition: one ViT, pluggable heads, a prototype index.

The names below are the whole public API. Each loads on first use, so that predicting
from an index never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewvit.answers import Prediction as Prediction
    from fewvit.authoring.conformance import check_head as check_head
    from fewvit.backbone.tokens import Tokens as Tokens
    from fewvit.errors import FewvitError as FewvitError
    from fewvit.evaluation.check import check as check
    from fewvit.evaluation.episodes import episode_eval as episode_eval
    from fewvit.evaluation.evaluate import evaluate as evaluate
    from fewvit.evaluation.explain import explain as explain
    from fewvit.evaluation.export import export as export
    from fewvit.head import Episode as Episode
    from fewvit.head import Head as Head
    from fewvit.head import Reading as Reading
    from fewvit.head import Shape as Shape
    from fewvit.head import class_means as class_means
    from fewvit.index.index import Index as Index
    from fewvit.model import Model as Model
    from fewvit.registry import register as register
    from fewvit.scoring import Memory as Memory
    from fewvit.training.train import train as train

__version__ = "0.1.0"

_HOMES = {
    "Episode": "head",
    "FewvitError": "errors",
    "Head": "head",
    "Index": "index.index",
    "Memory": "scoring",
    "Model": "model",
    "Prediction": "answers",
    "Reading": "head",
    "Shape": "head",
    "Tokens": "backbone.tokens",
    "check": "evaluation.check",
    "check_head": "authoring.conformance",
    "class_means": "head",
    "episode_eval": "evaluation.episodes",
    "evaluate": "evaluation.evaluate",
    "explain": "evaluation.explain",
    "export": "evaluation.export",
    "register": "registry",
    "train": "training.train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fewvit' has no attribute {name!r}")
    return getattr(import_module(f"fewvit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
