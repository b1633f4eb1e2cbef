"""`fewvit.Index`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from operator import length_hint
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewvit.answers import Prediction, predict_one
from fewvit.calibration.calibration import DEFAULT_COVERAGE, DEFAULT_KEEP, Rates
from fewvit.data.dataset import Data, first_of_each, load_examples, load_strangers
from fewvit.data.example import Example, ImageLike, clean_label
from fewvit.data.folders import gather, stream
from fewvit.errors import FewvitError, log
from fewvit.heads import registry
from fewvit.index import edits
from fewvit.index.advice import (
    describe_estimate,
    describe_tuning,
    why_no_estimate,
    why_uncalibrated,
)
from fewvit.index.audit import audit
from fewvit.index.live import Job, LiveIndex
from fewvit.index.storage.connection import is_index, reading
from fewvit.runtime.embedding import embed_examples, embed_in_batches
from fewvit.settings.options import share, whole_number
from fewvit.system import ranks as processes
from fewvit.system.devices import choose_device
from fewvit.system.files import PathLike
from fewvit.system.outputs import claim_file
from fewvit.system.threads import gathered

if TYPE_CHECKING:
    from fewvit.heads.contract import Head
    from fewvit.models.model import Model

GATHER_SECONDS = 0.05  # Answers are cheaper together, and nobody minds waiting this long.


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
        with reading(self.path) as reader:
            names = [reader.manifest.build.head]
            if supplied:
                names.append(reader.description("model")["head"]["name"])
        registry.require_among(supplied, names, self.path)
        self._live = LiveIndex(self.path.absolute(), device)

    @classmethod
    def build(
        cls,
        data: Data,
        out: PathLike,
        *,
        recipe: PathLike | None = None,
        names: bool = False,
        tune: bool = False,
        minutes: float | None = None,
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
        """Enrol every class of `data`, or the first `shots` images of each.

        `recipe="accurate"` gives the best answers, and with it `names` adds what the labels say.
        `tune` learns from the photos too, within `minutes` (5), and keeps that only if it helps.
        `options` are backbone settings (`backbone`, `size`, ...), `extra_views` and the head's own.
        """
        shots = None if shots is None else whole_number("shots", shots, 1)
        budget = {} if minutes is None else {"minutes": minutes}
        with claim_file(out, force, is_index) as output:
            examples = load_examples(data, strict)
            examples = first_of_each(examples, shots) if shots else examples
            from fewvit.index.build import build, prepare, tuned
            from fewvit.index.choices import choose
            from fewvit.training.tuning.workspace import offering_to_resume

            choices = choose(recipe, head, names, options | budget, tune)
            ranks = processes.join(choose_device(device))
            prepared = prepare(examples, model, choices, precision, device, ranks)
            with offering_to_resume(output.path):
                if how := choices.tune:
                    prepared = tuned(prepared, examples, how, precision, output.path, ranks)
                build(output, examples, prepared, thumbnails, strict, ranks)
        index = cls(output.path, device=device)
        with reading(index.path) as reader:
            if reason := why_uncalibrated(reader):
                log.warning(
                    f'This index never says "unknown", and its confidence is a guess. {reason}'
                )
        return index

    def predict(self, image: ImageLike, *, top: int = 5) -> Prediction:
        """Name one image: a path, a PIL image or an array."""
        return predict_one(self.predict_many, image, top)

    def predict_many(
        self, images: ImageLike | Iterable[ImageLike], *, top: int = 5
    ) -> Iterator[Prediction]:
        """Yield an answer for each image or folder's image. An unreadable one has an `error`.

        A generator is read only a few images ahead of the answers.
        """
        top, images = whole_number("top", top, 1), stream(images)
        job = Job(self._live, length_hint(images))
        batches = embed_in_batches(job.embedder, images, keep=False)
        if isinstance(images, list):  # Unlike a camera, it never keeps the next one waiting.
            batches = gathered(batches, GATHER_SECONDS)
        for batch in batches:
            yield from (answer.prediction for answer in job.one_by_one(batch, top))

    def add(
        self, label: str, images: ImageLike | Iterable[ImageLike], *, strict: bool = False
    ) -> int:
        """Enrol images in a new or an existing class. Return how many it did not have yet."""
        label = clean_label(str(label))
        if not (examples := [Example(image, label) for image in gather(images)]):
            raise FewvitError(f"There are no images to add to {label!r}.")
        build = self._live.manifest().build
        embedder = self._live.embedder(build, len(examples)).with_views(build.extra_views)
        embedded = embed_examples(embedder, examples, strict)
        return edits.add(self._live.path, label, embedded)

    def remove(self, label: str) -> None:
        edits.remove(self._live.path, clean_label(str(label)))

    def rename(self, old: str, new: str) -> None:
        edits.rename(self._live.path, clean_label(str(old)), clean_label(str(new)))

    def refit(self) -> None:
        """Fit the memory and the calibration afresh. Only a large index ever needs it."""
        edits.refit(self._live.path)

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
        rates = Rates(share("keep", keep), share("coverage", coverage))
        parts = load_examples(data, strict), load_strangers(unknown, strict)
        embedder = self._live.embedder(self._live.manifest().build, sum(map(len, parts)))
        known, strangers = (embed_examples(embedder, part, strict) for part in parts)
        edits.calibrate(self._live.path, known, strangers, rates, strict)
        return asdict(self._live.manifest().calibration)

    def info(self) -> dict[str, Any]:
        with reading(self._live.path) as reader:
            audit(reader)
            manifest = reader.manifest
            return {
                "classes": dict(sorted((row.label, row.photos) for row in reader.classes())),
                "images": reader.count("photos"),
                "head": manifest.build.head,
                "backbone": manifest.build.backbone,
                "precision": manifest.build.precision,
                "precision_reason": manifest.build.reason,
                "approximate": manifest.rule is not None,
                "edits_since_refit": manifest.fit.edits if manifest.fit else 0,
                "calibration": asdict(manifest.calibration),
                "estimate": describe_estimate(reader),
                "why_no_estimate": why_no_estimate(reader),
                "extra_views": manifest.build.extra_views,
                "names_weight": manifest.names_weight,
                "tuning": describe_tuning(reader),
                "why_uncalibrated": why_uncalibrated(reader),
                "format": reader.format,
            }
