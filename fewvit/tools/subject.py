"""An index or a model, behind the one face that evaluation needs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewvit.answers import Prediction
from fewvit.errors import FewvitError
from fewvit.heads import registry
from fewvit.index.index import Index
from fewvit.index.view import View
from fewvit.runtime.embedder import Embedder
from fewvit.runtime.embedding import Embedded
from fewvit.system.files import PathLike

if TYPE_CHECKING:
    from fewvit.heads.contract import Head
    from fewvit.models.model import Model


def open_either(
    source: Index | Model | PathLike, head: str | type[Head] | None, device: str
) -> Index | Model:
    """Open a path: a file is an index, and a folder is a model."""
    if not isinstance(source, str | os.PathLike):
        if head is not None:
            registry.find(head)
        return source
    if not Path(source).exists():
        raise FewvitError(
            f"There is no index or model {source}. Make one with `fewvit index build`."
        )
    if not Path(source).is_dir():
        return Index(source, head=head, device=device)
    from fewvit.models.model import Model

    return Model.load(source, head=head, device=device)


class Subject:
    """`view` is set for an index. A model has no enrolled images, and no notion of unknown."""

    def __init__(self, source: Index | Model) -> None:
        self.view: View | None = source._view if isinstance(source, Index) else None
        self._source = source

    @property
    def model(self) -> Model:
        return self._source._view.model() if isinstance(self._source, Index) else self._source

    def embedder(self, images: int) -> Embedder:
        if self.view:
            return self.view.embedder(images)
        from fewvit.models.model import embedder_of, require_reader

        require_reader(self.model)
        return embedder_of(self.model)

    def judge(self, result: Embedded, top: int) -> tuple[Prediction, float]:
        """Return the answer, and how familiar the image is."""
        if self.view:
            return self.view.judge(result, top)
        from fewvit.models.model import answer

        prediction = answer(self.model, result, top)
        return prediction, prediction.confidence

    def cannot_answer(self, labels: set[str]) -> list[str]:
        """Return the labels that no answer could ever be."""
        if self.view:
            return sorted(labels - self.view.classes().keys())
        from fewvit.models.model import require_reader

        reading = require_reader(self.model)
        positions, symbols = reading.logits.shape[1], set(reading.symbols)
        if positions == 1:
            return sorted(labels - symbols)
        return sorted(name for name in labels if len(name) > positions or not symbols >= set(name))

    def training(self) -> tuple[list[str], list[str]]:
        """Return the labels that the model trained on, and its images' short hashes."""
        if self.view:
            manifest = self.view.get("model")
            return manifest["labels"], manifest["trained_on"]
        return self.model.labels, self.model.trained_on

    def metrics(self, predicted: Sequence[str], actual: Sequence[str]) -> dict[str, Any]:
        return {} if self.view else self.model.head.metrics(predicted, actual)
