"""`fewvit.FewShotClassifier`: an index behind scikit-learn's interface."""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

from fewvit.datasets.examples import clean_label
from fewvit.errors import FewvitError
from fewvit.files import PathLike
from fewvit.heads.registry import HeadLike, ModelLike
from fewvit.images.decoding import settled
from fewvit.images.sources import ImageLike, path_of
from fewvit.index import Index


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """`X` holds one image for each sample: a path, a PIL image or an array.

    The arguments are those of `Index.build`, with its keyword `options` as one mapping. `fit` sets
    `classes_`, and `index_`, whose file lasts as long as that object does.
    """

    def __init__(
        self,
        *,
        recipe: PathLike | None = None,
        model: ModelLike = None,
        head: HeadLike = None,
        names: bool = False,
        tune: bool = False,
        options: Mapping[str, Any] | None = None,
        device: str = "auto",
    ) -> None:
        self.recipe, self.model, self.head = recipe, model, head
        self.names, self.tune, self.options, self.device = names, tune, options, device

    def fit(self, X: Iterable[ImageLike], y: Any) -> Self:
        images, targets = _samples(X), column_or_1d(y, warn=True)
        if len(images) != len(targets):
            raise FewvitError(f"X has {len(images):,} images, and y {len(targets):,} labels.")
        if not images:
            raise FewvitError("X has no images.")
        classes = _classes_of(targets)
        if len(set(_labels(classes))) < len(classes):
            raise FewvitError("Two labels of y differ only in spaces or accents. Spell them alike.")
        chosen = self.get_params(deep=False)
        options = chosen.pop("options") or {}
        for name in options.keys() & chosen.keys():
            raise FewvitError(f"{name} cannot be among the options. Give it as an argument.")
        data = list(zip(images, _labels(targets), strict=True))
        self.index_ = _temporary(lambda file: Index.build(data, file, **chosen, **options))
        self.classes_ = classes
        return self

    def predict_proba(self, X: Iterable[ImageLike]) -> np.ndarray:
        """Return (samples, classes), in the order of `classes_`."""
        check_is_fitted(self)
        labels, rows = _labels(self.classes_), []
        for number, answer in enumerate(self.index_.predict_many(_samples(X), top=len(labels))):
            if answer.error:
                raise FewvitError(f"Cannot read {answer.path or f'image {number}'}: {answer.error}")
            probabilities = dict(answer.top)
            rows.append([probabilities.get(label, 0.0) for label in labels])
        return np.array(rows).reshape(-1, len(labels))

    def predict(self, X: Iterable[ImageLike]) -> np.ndarray:
        """Return the best class, even for an image that the index would call unknown."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def __getstate__(self) -> dict[str, Any]:
        """Other processes, as under `n_jobs`, get the index as its bytes."""
        state = dict(super().__getstate__())
        if "index_" in state:
            state["index_"] = self.index_.path.read_bytes()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)

        def restore(file: Path) -> Index:
            file.write_bytes(state["index_"])
            return Index(file, head=self.head, device=self.device)

        if "index_" in state:
            self.index_ = _temporary(restore)


def _temporary(make: Callable[[Path], Index]) -> Index:
    """Make an index in a folder that lasts as long as it does."""
    with ExitStack() as stack:
        index = make(Path(stack.enter_context(tempfile.TemporaryDirectory()), "index.fv"))
        weakref.finalize(index, stack.pop_all().close)
    return index


def _classes_of(targets: np.ndarray) -> np.ndarray:
    try:
        if not any(target is None or target != target for target in targets):
            return np.unique(targets)
    except TypeError:  # Values that cannot be compared, such as pandas.NA.
        pass
    raise FewvitError("y has a missing label, or labels of several types. Make them all alike.")


def _labels(targets: np.ndarray) -> list[str]:
    return [clean_label(target) for target in targets]


def _samples(X: Any) -> list[ImageLike]:
    shape: tuple[int, ...] = getattr(X, "shape", ())
    is_pixels = len(shape) == 3 and shape[2] in (1, 3, 4)
    if is_pixels or isinstance(X, str | bytes) or not isinstance(X, Iterable):
        raise FewvitError("X is a single image. Put it in a list.")
    if len(shape) == 2:
        if shape[1] != 1:
            raise FewvitError(f"X has {shape[1]:,} columns. Give images, or one column of paths.")
        X = np.asarray(X)[:, 0]
    images = [settled(image, copy=isinstance(X, Iterator)) for image in X]
    for path in map(path_of, images):
        if path and Path(path).is_dir():
            raise FewvitError(f"X holds the folder {path}. Give one image for each sample.")
    return images
