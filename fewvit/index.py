"""`fewvit.Index`."""

import builtins
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from fewvit.answering.detecting import detections
from fewvit.answering.live import LiveIndex, predictions
from fewvit.calibration.calibration import DEFAULT_COVERAGE, DEFAULT_KEEP, Rates
from fewvit.datasets.archives import is_zip
from fewvit.datasets.examples import Example, clean_data
from fewvit.datasets.inputs import Images, gather, stream
from fewvit.datasets.problems import Problem, judge
from fewvit.datasets.reading import (
    Data,
    accepted,
    first_of_each,
    load_class,
    load_classes,
    load_data,
    load_unlabelled,
)
from fewvit.encoders.encoder import MAIN
from fewvit.encoders.engine import Engine
from fewvit.encoders.ensemble import all_readable, labelled, vectors_of
from fewvit.errors import log, require_torch
from fewvit.files import PathLike
from fewvit.gallery import browsing, calibrating, changes, edits, health, inbox, scenes, sync
from fewvit.gallery.batch import Batch, Prepared, prepare
from fewvit.gallery.copies import intake
from fewvit.gallery.extracting import extract
from fewvit.gallery.forgetting import forget
from fewvit.gallery.lookup import PhotoLike, stored_label, wanted_photos
from fewvit.gallery.originals import Originals
from fewvit.gallery.photos import Source, storable
from fewvit.gallery.scenes import LabelledBox
from fewvit.heads import registry
from fewvit.heads.fitter import Saved
from fewvit.heads.registry import HeadLike, ModelLike
from fewvit.images.decoding import THUMBNAIL
from fewvit.images.sources import ImageLike
from fewvit.options import share, whole_number
from fewvit.outputs import claim_file
from fewvit.results import Detection, Prediction, of_each_frame, only_answer
from fewvit.store.connection import is_index, reading
from fewvit.store.reader import Page


class Index:
    """Enrolled classes in one file. Threads and processes may share it, and see each other's edits.

    `head` supplies the class of a head that is not installed, which only edits need.
    """

    def __init__(self, path: PathLike, *, head: HeadLike = None, device: str = "auto") -> None:
        supplied = None if head is None else registry.find(head)
        if device not in ("auto", "cpu"):
            from fewvit.networks.devices import choose_device

            choose_device(device)
        self.path = Path(path)
        with reading(self.path) as reader:
            names = [reader.manifest.build.head]
            if supplied:
                names.append(reader.description(MAIN)["head"]["name"])
        registry.require_among(supplied, names, self.path)
        self._live = LiveIndex(self.path.absolute(), device, _engine_in_torch)
        self._collector = inbox.Collector(self._live.path)

    @classmethod
    def build(
        cls,
        data: Data,
        out: PathLike,
        *,
        label_column: str | None = None,
        recipe: PathLike | None = None,
        names: bool = False,
        unlabelled: Images | None = None,
        any_angle: bool = False,
        tune: bool = False,
        minutes: float | None = None,
        model: ModelLike = None,
        head: HeadLike = None,
        shots: int | None = None,
        detect: bool = True,
        precision: str = "auto",
        thumbnails: bool = True,
        keep_photos: bool = False,
        force: bool = False,
        strict: bool = True,
        device: str = "auto",
        **options: Any,
    ) -> Self:
        """Enrol every class of `data`, or the first `shots` images of each.

        `recipe="inspect"` finds faulty parts from good ones, and is the default for one class.
        `recipe="fast"` gives up accuracy for speed, and `names` adds what the labels say: a class
        then needs no photos, and `data` may be a list of names. The index also learns from a pile
        of `unlabelled` photos. `any_angle` is for things that may lie turned any way.
        `tune` learns from the photos too, within `minutes` (5), and keeps that only if it helps.
        If the data has boxes, it learns to `detect` such objects too.
        `keep_photos` stores a copy of each photo, so that `rebuild` needs no originals.
        Wrong data stops it, and `strict=False` leaves the bad files out instead.
        `options` are backbone settings (`backbone`, `size`, ...), `extra_views` and the head's own.
        """
        shots = None if shots is None else whole_number("shots", shots, 1)
        with claim_file(out, force, is_index) as output:
            require_torch("Building an index")
            dataset = load_classes(data, label_column, names)
            pile, source = (
                load_unlabelled(() if unlabelled is None else unlabelled),
                Source.of(data),
            )
            judge(dataset.problems + pile.problems, strict)
            examples = first_of_each(dataset.examples, shots) if shots else dataset.examples
            from fewvit.building.build import build
            from fewvit.building.recipe import recipe_for, resolve

            options |= {"names": names, "tune": tune, "minutes": minutes, "detect": detect}
            recipe = recipe or recipe_for(dataset, pile, head, options)
            resolved = resolve(
                recipe, model, head, precision, device, any_angle=any_angle, **options
            )
            keep_photos = keep_photos or source.is_zip or is_zip(unlabelled)
            others = dataset.scenes, dataset.names, pile.examples
            build(output, examples, resolved, source, thumbnails, keep_photos, *others)
        index = cls(output.path, device=device)
        health.warn_of_weaknesses(index.path)
        return index

    @classmethod
    def create(
        cls,
        out: PathLike,
        *,
        recipe: PathLike | None = None,
        model: ModelLike = None,
        head: HeadLike = None,
        precision: str = "auto",
        device: str = "auto",
        **options: Any,
    ) -> Self:
        """Start an index with no classes, which keeps its photos. The arguments are `build`'s."""
        from fewvit.building.build import build
        from fewvit.building.recipe import resolve

        with claim_file(out, False, is_index) as output:
            build(output, [], resolve(recipe, model, head, precision, device, **options))
        return cls(output.path, device=device)

    def predict(
        self, image: ImageLike, *, top: int = 5, neighbours: int = 0, collect: bool = False
    ) -> Prediction:
        """Name one image: a path, an open file, a PIL image or an array."""
        many = partial(self.predict_many, neighbours=neighbours, collect=collect)
        return only_answer(many, image, "predict", top=top)

    def predict_many(
        self,
        images: Images,
        *,
        top: int = 5,
        neighbours: int = 0,
        collect: bool = False,
        together: bool = False,
        every: float | None = None,
    ) -> Iterator[Prediction]:
        """Yield an answer for each image, folder's image or video's frame. One may be an `error`.

        A generator is read only a few images ahead of the answers. Each answer lists so many
        `neighbours` among the enrolled photos. `collect` keeps doubtful photos in the inbox.
        `together` lets a transductive head see all the images before it answers for any.
        Of a video it takes one frame `every` so many seconds, or else all.
        """
        top, neighbours = whole_number("top", top, 1), whole_number("neighbours", neighbours, 0)
        offer = self._collector.offer if collect else None
        answer = partial(
            predictions, self._live, top=top, neighbours=neighbours, together=together, offer=offer
        )
        yield from of_each_frame(answer, stream(images), every, Prediction)

    def detect(
        self, image: ImageLike, *, min_score: float | None = None, top: int = 5
    ) -> Detection:
        """Find, name and count the objects in one image. The index has a `min_score` of its own."""
        return only_answer(self.detect_many, image, "detect", min_score=min_score, top=top)

    def detect_many(
        self,
        images: Images,
        *,
        min_score: float | None = None,
        top: int = 5,
        every: float | None = None,
    ) -> Iterator[Detection]:
        """As `detect`, for all that `predict_many` takes."""
        top = whole_number("top", top, 1)
        answer = partial(detections, self._live, top=top, min_score=min_score)
        yield from of_each_frame(answer, stream(images), every, Detection)

    def embed(self, images: Images) -> np.ndarray:
        """Return one vector for each image, as the head receives them: (images, width)."""
        build = self._live.manifest().build
        if results := list(
            self._live.ensemble(build).for_naming().embed(gather(images), keep=False)
        ):
            return vectors_of(all_readable(results))
        return np.empty((0, build.dimensions), np.float32)

    def review(self, images: Images, *, strict: bool = True) -> builtins.list[dict[str, Any]]:
        """Group a pile's look-alikes, with the most useful to label first.

        A group has its `paths`, their `positions` in the pile, and a `suggestion`: a label, or
        None for a likely new class. Its most typical photo comes first.
        """
        from fewvit.gallery.review import review

        found: builtins.list[Problem] = []
        pile = gather(images, found.extend)
        return review(self._live, pile, lambda unread: judge([*found, *unread], strict))

    def inbox(self) -> builtins.list[dict[str, Any]]:
        """Group the collected photos as `review` does, with their `ids` in place of positions."""
        return inbox.groups(self._live)

    def accept(self, label: str, ids: Iterable[int]) -> int:
        """Enrol photos of the inbox in a new or an existing class. Return how many were new."""
        return inbox.accept(self._live, self._label(label), builtins.list(ids))

    def learn_from_inbox(self) -> int:
        """As `add_unlabelled`, with the collected photos. They stay in the inbox too."""
        return inbox.learn_from(self._live)

    def discard(self, ids: Iterable[int]) -> int:
        """Take photos out of the inbox. Return how many."""
        return inbox.discard(self._live.path, builtins.list(ids))

    def add(
        self,
        label: str,
        images: Images = (),
        *,
        keep_photos: bool = False,
        strict: bool = True,
    ) -> int:
        """Enrol images in a new or an existing class. Return how many it did not have yet.

        One that another class has is moved. `keep_photos` stores copies even if the index usually
        keeps none. Under `names`, a class that is given no images is recognised by its name.
        """
        if (
            isinstance(images, list | tuple)
            and not images
            and self._live.manifest().build.text_tower
        ):
            edits.add_name(self._live.path, self._label(label))
            return 0
        examples = accepted(load_class(self._label(label), images), strict)
        with intake(self._live, "enrolled", keep_photos) as take_in:
            return edits.add(self._live.path, list(labelled(examples, take_in(examples))))

    def add_unlabelled(self, images: Images, *, strict: bool = True) -> int:
        """Add to the pile of photos that the index learns from. Return how many were new to it."""
        examples = accepted(load_unlabelled(images), strict)
        with intake(self._live, "unlabelled", keep_photos=is_zip(images)) as take_in:
            return edits.add_unlabelled(self._live.path, [*labelled(examples, take_in(examples))])

    def drop_unlabelled(self) -> int:
        """Take out the whole pile. Return how many photos it had."""
        return edits.drop_unlabelled(self._live.path)

    def batch(self, labels: Iterable[str] = ()) -> Batch:
        """Start one edit that takes photos a few at a time: `add` them, then `finish` or `close`.

        The classes that have these `labels` now get their photos, even if they are renamed.
        """
        return Batch(self._live, labels)

    def prepare(
        self,
        images: ImageLike | Iterable[ImageLike | Example],
        *,
        backgrounds: Iterable[Path] = (),
        unlabelled: bool = False,
    ) -> Prepared:
        """Embed images for a batch's `add`. Pickle the result, and that process needs no model.

        Boxes bring their scenes along, and `backgrounds` are scenes with no object. Images for
        its `add_unlabelled` need less work.
        """
        return prepare(self._live, images, backgrounds, "unlabelled" if unlabelled else "enrolled")

    def add_scenes(self, images: Images) -> builtins.list[int]:
        """Keep images to draw boxes on, and return their ids. Until then, they teach nothing."""
        return scenes.add(self._live.path, images)

    def edit_scene(
        self,
        scene: int,
        *,
        add: Iterable[LabelledBox] | Prepared = (),
        drop: Iterable[int] = (),
        empty: bool | None = None,
    ) -> None:
        """As one edit, `add` boxes, each with its `box` and `label`, and `drop` others by id.

        An `empty` scene shows the finder what is no object. `rebuild` learns the finder again.
        """
        prepared = add if isinstance(add, Prepared) else self.prepare_boxes(scene, add)
        scenes.edit(self._live.path, scene, prepared, builtins.list(drop), empty)

    def prepare_boxes(self, scene: int, boxes: Iterable[LabelledBox]) -> Prepared:
        """As `prepare`, for `edit_scene`."""
        return scenes.prepare_boxes(self._live, scene, boxes)

    def scenes(
        self, *, scene: int | None = None, limit: int = 100, offset: int = 0
    ) -> dict[str, Any]:
        """Return a page of `scenes` with their `boxes`, or just one `scene`, and the `total`."""
        with reading(self._live.path) as reader:
            return scenes.page_of_scenes(reader, _page("", limit, offset), scene)

    def scene_picture(self, scene: int, *, size: int = 1600) -> tuple[bytes, tuple[int, int]]:
        """Return a JPEG with sides of up to `size`, and the scene's own width and height."""
        return scenes.picture_of(self._live.path, scene, whole_number("size", size, 1))

    def propose(self, scene: int) -> Detection:
        """Detect in one of the index's own scenes."""
        _, image = scenes.image_of(self._live.path, scene)
        return self.detect(image.read_bytes() if isinstance(image, Path) else image)

    def list(self, label: str | None = None) -> builtins.list[dict[str, Any]]:
        """Return the `id`, `label`, `path` and `group` of every photo, or of one class's."""
        with reading(self._live.path) as reader:
            return browsing.list_photos(reader, None if label is None else self._label(label))

    def classes(
        self,
        *,
        search: str = "",
        label: str | None = None,
        fewer_than: int | None = None,
        samples: int = 0,
        limit: int = 100,
        offset: int = 0,
    ) -> dict[str, Any]:
        """Return a page of `classes` in order of label, and the `total` that match.

        `search` looks in labels and data, and `fewer_than` counts photos. Each class lists the ids
        of its first `samples` photos.
        """
        page, samples = _page(search, limit, offset), whole_number("samples", samples, 0)
        label = None if label is None else self._label(label)
        with reading(self._live.path) as reader:
            return browsing.page_of_classes(reader, page, label, fewer_than, samples)

    def photos(
        self, *, search: str = "", label: str | None = None, limit: int = 100, offset: int = 0
    ) -> dict[str, Any]:
        """Return a page of `photos` in order of id, and the `total`. `search` looks in paths."""
        label = None if label is None else self._label(label)
        with reading(self._live.path) as reader:
            return browsing.page_of_photos(reader, _page(search, limit, offset), label)

    def thumbnail(self, photo: int, *, size: int = THUMBNAIL) -> bytes:
        """Return a JPEG of an enrolled or a collected photo, with sides of up to `size` pixels."""
        return browsing.thumbnail_of(self._live.path, int(photo), whole_number("size", size, 1))

    def suspects(self) -> builtins.list[dict[str, Any]]:
        """List the photos that the others take for another class, the likeliest mistake first."""
        return health.suspects(self._live.path)

    def drop(self, photos: PhotoLike | Iterable[PhotoLike]) -> int:
        """Take out photos, each given by its id or its image. Return how many."""
        return edits.drop(self._live.path, wanted_photos(photos))

    def move(self, label: str, photos: PhotoLike | Iterable[PhotoLike]) -> int:
        """Move photos to a new or an existing class. Return how many were in another."""
        return edits.move(self._live.path, self._label(label), wanted_photos(photos))

    def merge(self, source: str, target: str) -> None:
        """Move a whole class into another. Where their data disagree, the target's stays."""
        edits.merge(self._live.path, self._label(source), self._label(target))

    def set(self, label: str, data: Mapping[str, str]) -> dict[str, str]:
        """Add text to a class's data, and return all of it. An empty value takes its key away."""
        return edits.set_data(self._live.path, self._label(label), clean_data(data))

    def sync(
        self,
        data: Data,
        *,
        label_column: str | None = None,
        prune: bool = False,
        force: bool = False,
        dry_run: bool = False,
        strict: bool = True,
    ) -> dict[str, Any]:
        """Add the new photos of `data`, and follow those that it has relabelled. Hand edits stay.

        `prune` also drops those that came from it and are gone. If most are, that takes `force`.
        """
        found = load_data(data, label_column, known=sync.enrolled_hashes(self._live))
        judge(sync.problems_of(self._live, found), strict)
        asked = sync.Asked(Source.of(data), prune, force)
        return sync.sync(self._live, found, asked, dry_run)

    def undo(self, *, edit: int | None = None) -> str:
        """Take back the last edit that still stands, and say what it was.

        Given the id of an `edit` from `status`, it refuses to take back any other.
        """
        return edits.undo(self._live.path, edit)

    def recording(self) -> AbstractContextManager[builtins.list[int]]:
        """In a `with` block, list the ids of the edits that this thread makes, for `undo`."""
        return changes.recording()

    def forget(self) -> int:
        """Erase the history, and with it the dropped photos. Return how many those were."""
        return forget(self._live.path)

    def rebuild(
        self,
        *,
        recipe: PathLike | None = None,
        names: bool | None = None,
        unlabelled: Images | None = None,
        any_angle: bool | None = None,
        tune: bool = False,
        minutes: float | None = None,
        model: ModelLike = None,
        head: HeadLike = None,
        detect: bool | None = None,
        precision: str | None = None,
        keep_photos: bool = False,
        strict: bool = True,
        **options: Any,
    ) -> None:
        """Embed the photos again, from their originals or copies, and learn the finder again.

        The arguments are those of `build`. Without a `recipe`, `model` or `backbone`, the index
        keeps its own model and whatever else is not given. Earlier edits can still be undone.
        `unlabelled` photos take the place of its pile.
        """
        pile = None if unlabelled is None else accepted(load_unlabelled(unlabelled), strict)
        from fewvit.building.rebuild import rebuild
        from fewvit.building.recipe import resolve_for

        options |= {"recipe": recipe, "model": model, "head": head, "tune": tune, "detect": detect}
        path, options["minutes"], options["device"] = self._live.path, minutes, self._live.device
        resolve = partial(resolve_for, path, names, precision, any_angle=any_angle, **options)
        rebuild(path, resolve, keep_photos, strict, pile, keep_pile=is_zip(unlabelled))
        health.warn_of_weaknesses(path)

    def check_rebuild(self) -> None:
        """Raise what would stop a change of model, and warn of what would not carry over."""
        judge(Originals(self._live.path).losses(), strict=False)

    def extract(self, out: PathLike) -> int:
        """Write the photos into a new folder, with one folder per class. Return how many."""
        return extract(self._live.path, Path(out))

    def remove(self, label: str) -> None:
        edits.remove(self._live.path, self._label(label))

    def rename(self, old: str, new: str) -> None:
        edits.rename(self._live.path, self._label(old), self._label(new))

    def refit(self) -> None:
        """Fit the memory and the calibration afresh. Only a large index ever needs it."""
        edits.refit(self._live.path)

    def calibrate(
        self,
        data: Data | None = None,
        *,
        unknown: Data | None = None,
        label_column: str | None = None,
        keep: float = DEFAULT_KEEP,
        coverage: float = DEFAULT_COVERAGE,
        max_error: float | None = None,
        strict: bool = True,
    ) -> dict[str, Any]:
        """Calibrate on photos that are not enrolled, and start giving shortlists.

        `keep` is the share of known images not to call unknown, and `coverage` the share of
        shortlists that hold the true label. `unknown` strangers help to choose the novelty score.
        With `max_error`, answers say if they are `sure`, and at most that share of those is wrong.
        For an index that inspects, the strangers are faulty parts, and may come without `data`.
        """
        max_error = None if max_error is None else share("max-error", max_error)
        rates = Rates(share("keep", keep), share("coverage", coverage), max_error)
        calibrating.calibrate(self._live, data, unknown, label_column, rates, strict)
        if reason := health.why_nothing_is_sure(calibration := self._live.manifest().calibration):
            log.warning(reason)
        return asdict(calibration)

    def info(self) -> dict[str, Any]:
        with reading(self._live.path) as reader:
            facts = browsing.facts(reader)
        engines = {name: choice._asdict() for name, choice in self._live.choices().items()}
        main = {"engine": engines[MAIN]["engine"], "engine_reason": engines[MAIN]["reason"]}
        return facts | main | {"engines": engines}

    def status(self) -> dict[str, Any]:
        """Return the counts, the revision and the last edit. Unlike `info`, it is always quick."""
        with reading(self._live.path) as reader:
            return browsing.status(reader)

    def _label(self, label: str) -> str:
        return stored_label(self._live, label)

    def __repr__(self) -> str:
        return f"Index({str(self.path)!r})"

    def _repr_html_(self) -> str:
        with reading(self._live.path) as reader:
            return browsing.index_card(self.path, reader)


def _page(search: str, limit: int, offset: int) -> Page:
    limit, offset = whole_number("limit", limit, 0), whole_number("offset", offset, 0)
    return Page(storable(str(search).strip()), limit, offset)


def _engine_in_torch(saved: Sequence[Saved], precision: str, device: str) -> Engine:
    require_torch("This index, or this --device,")
    from fewvit.building.recogniser import engine_in_torch

    return engine_in_torch(saved, precision, device)
