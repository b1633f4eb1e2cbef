"""`fewvit.Index`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from operator import length_hint
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewvit.answers import Prediction, predict_one
from fewvit.calibration.calibration import DEFAULT_COVERAGE, DEFAULT_KEEP
from fewvit.data.dataset import Data, first_of_each, load_examples, load_strangers
from fewvit.data.example import Example, ImageLike, clean_label
from fewvit.data.folders import gather, stream
from fewvit.errors import FewvitError, log
from fewvit.heads import registry
from fewvit.index import edits, records
from fewvit.index.store import is_index, reading, writing
from fewvit.index.view import View
from fewvit.runtime.embedding import embed, embed_examples
from fewvit.settings.options import share, whole_number
from fewvit.system import ranks as processes
from fewvit.system.devices import choose_device
from fewvit.system.files import PathLike
from fewvit.system.outputs import claim_file

if TYPE_CHECKING:
    from fewvit.heads.contract import Head
    from fewvit.models.model import Model


class Index:
    """Enrolled classes in one file. Threads and processes may share it, and see each other's edits.

    `head` supplies the class of a head that is not installed, which only edits need.
    """

    def __init__(
        self, path: PathLike, *, head: str | type[Head] | None = None, device: str = "auto"
    ) -> None:
        supplied = None if head is None else registry.find(head)
        if device not in ("auto", "cpu"):
            choose_device(device)
        self.path = Path(path)
        self._view = View(self.path.absolute() if self.path.is_file() else self.path, device)
        if supplied:
            names = [
                self._view.get("head")["spec"]["name"],
                self._view.get("model")["head"]["name"],
            ]
            registry.require_among(supplied, names, self.path)

    @classmethod
    def build(
        cls,
        data: Data,
        out: PathLike,
        *,
        model: Model | PathLike | None = None,
        head: str | type[Head] | None = None,
        shots: int | None = None,
        precision: str = "auto",
        thumbnails: bool = True,
        force: bool = False,
        strict: bool = False,
        device: str = "auto",
        **options: Any,
    ) -> Index:
        """Enrol every class of `data`, or the first `shots` images of each. Nothing trains.

        `options` are backbone settings (`backbone`, `size`, ...) and the head's own options.
        """
        shots = None if shots is None else whole_number("shots", shots, 1)
        with claim_file(out, force, is_index) as output:
            examples = load_examples(data, strict)
            examples = first_of_each(examples, shots) if shots else examples
            from fewvit.index.build import build, prepare

            ranks = processes.join(choose_device(device))
            prepared = prepare(examples, model, head, precision, device, options, ranks)
            build(output, examples, prepared, thumbnails, strict, ranks)
        index = cls(output.path, device=device)
        if index._view.calibration().kind == "none":
            log.warning(UNCALIBRATED)
        return index

    def predict(self, image: ImageLike, *, top: int = 5) -> Prediction:
        """Name one image: a path, a PIL image or an array."""
        return predict_one(self.predict_many, image, top)

    def predict_many(
        self, images: ImageLike | Iterable[ImageLike], *, top: int = 5
    ) -> Iterator[Prediction]:
        """Yield an answer for each image or folder's image. An unreadable one has an `error`."""
        top = whole_number("top", top, 1)
        images = stream(images)
        for result in embed(self._view.embedder(length_hint(images)), images, keep=False):
            yield self._view.judge(result, top)[0]

    def add(
        self, label: str, images: ImageLike | Iterable[ImageLike], *, strict: bool = False
    ) -> int:
        """Enrol images in a new or an existing class. Return how many it did not have yet."""
        label = clean_label(str(label))
        if not (examples := [Example(image, label) for image in gather(images)]):
            raise FewvitError(f"There are no images to add to {label!r}.")
        return edits.add(
            self._view, embed_examples(self._view.embedder(len(examples)), examples, strict)
        )

    def remove(self, label: str) -> None:
        edits.remove(self._view, clean_label(str(label)))

    def rename(self, old: str, new: str) -> None:
        old, new = clean_label(str(old)), clean_label(str(new))
        with writing(self._view.path) as store:
            owner = records.require_class(store, old)
            if records.class_id(store, new) not in (None, owner):
                raise FewvitError(
                    f"The index already has a class {new!r}. Choose another name, or remove it."
                )
            store.run("UPDATE classes SET label = ? WHERE id = ?", new, owner)

    def refit(self) -> None:
        """Fit the memory and the calibration afresh. Only a large index ever needs it."""
        edits.refit(self._view)

    def calibrate(
        self,
        data: Data,
        *,
        unknown: Data | None = None,
        keep: float = DEFAULT_KEEP,
        coverage: float = DEFAULT_COVERAGE,
        strict: bool = False,
    ) -> dict[str, Any]:
        """Calibrate on photos that are not enrolled, and start giving shortlists.

        `keep` is the share of known images not to call unknown, and `coverage` the share of
        shortlists that hold the true label. `unknown` strangers help to choose the novelty score.
        """
        keep, coverage = share("keep", keep), share("coverage", coverage)
        parts = load_examples(data, strict), load_strangers(unknown, strict)
        embedder = self._view.embedder(sum(map(len, parts)))
        known, strangers = (embed_examples(embedder, part, strict) for part in parts)
        edits.calibrate(self._view, known, strangers, {"keep": keep, "coverage": coverage}, strict)
        return self._view.get("calibration")

    def info(self) -> dict[str, Any]:
        with reading(self._view.path) as store:
            classes, embedder, search = (
                records.class_sizes(store),
                store.get("embedder"),
                store.get("search"),
            )
            return {
                "classes": classes,
                "images": sum(classes.values()),
                "head": store.get("head")["spec"]["name"],
                "backbone": embedder["backbone"],
                "precision": embedder["precision"],
                "precision_reason": embedder["reason"],
                "approximate": search["approximate"],
                "edits_since_refit": search["edits"],
                "calibration": store.get("calibration"),
                "format": store.one("PRAGMA user_version"),
            }


UNCALIBRATED = (
    'Too few classes have a second image to calibrate on, so this index never says "unknown" and '
    "its confidence is a guess. Add photos, or run `fewvit index calibrate`."
)
