"""What `predict` and `detect` return, and how a notebook shows it. Captions stay text."""

import base64
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from html import escape
from itertools import chain, groupby
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from fewvit.arrays import log_softmax
from fewvit.datasets.inputs import only_image
from fewvit.errors import FewvitError, printable
from fewvit.images.decoding import THUMBNAIL, UnreadableError, open_image, thumbnail
from fewvit.images.sources import Box, ImageLike
from fewvit.images.video import Frame, frames_of, is_video
from fewvit.options import coerce
from fewvit.threads import noting

ROW = "display:flex;flex-wrap:wrap;gap:12px;align-items:flex-start;margin:6px 0"
FRAME = f"width:{THUMBNAIL}px;height:{THUMBNAIL}px;object-fit:contain;background:#8882;margin:0"
CAPTION = f"width:{THUMBNAIL}px;font-size:12px;line-height:1.3;overflow-wrap:anywhere"
NOT_MATHS = "tex2jax_ignore mathjax_ignore"  # Or two prices in dollars would be typeset.


class Candidate(NamedTuple):
    label: str
    probability: float


class EnrolledPhoto(NamedTuple):
    id: int
    label: str
    path: str


class Heat(NamedTuple):
    """How unlike the good parts each place of an image is."""

    grid: np.ndarray  # (rows, columns), over the whole image. Near 1 lies the class's limit.
    size: tuple[int, int]  # The upright image's width and height.


class Thumbnails(NamedTuple):
    """What a notebook needs to show an answer. Nothing is read until it does."""

    own: bytes = b""  # Of an image in memory.
    read_nearest: Callable[[], bytes | None] | None = None
    nearest_label: str = ""


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The answer for one image. `label` is the best class even when `unknown` is true."""

    path: str | None  # None for an image in memory.
    label: str = ""
    confidence: float = 0.0
    top: tuple[Candidate, ...] = ()
    unknown: bool | None = None  # None unless an index is calibrated.
    familiarity: float | None = None  # From an index. `unknown` is a threshold on it.
    sure: bool | None = None  # Whether to accept it unseen. None unless an error rate was promised.
    nearest: str | None = None  # The most alike enrolled image.
    shortlist: tuple[str, ...] | None = None  # After `Index.calibrate`.
    characters: tuple[Candidate, ...] | None = None  # From a head that reads strings.
    error: str | None = None  # Why the image could not be read. Nothing else is set then.
    data: dict[str, str] | None = field(default=None, hash=False)  # Of the class, unless `unknown`.
    neighbours: tuple[EnrolledPhoto, ...] | None = None  # The most alike, if they were asked for.
    box: Box | None = None  # If the answer is for a part of the image.
    score: float | None = None  # From `detect`: that the box holds an object with this label.
    frame: int | None = None  # Of a video, as is the next.
    time: float | None = None  # Seconds.
    only_class: bool = False  # The index has no other, so `confidence` says nothing.
    worst_box: Box | None = None  # From an index that inspects: the place least like the good ones.
    heat: Heat | None = field(default=None, compare=False, repr=False)  # From one too.
    _thumbnails: ClassVar[Thumbnails] = Thumbnails()  # No field, so that it is in no table.

    def at(self, path: str | None, **place: Any) -> "Prediction":
        """Return it for this path, and perhaps a box or a frame there."""
        return altered(self, path=path, **place)

    def words(self) -> str:
        """The answer as `fewvit predict` prints it."""
        if self.unknown:
            return f"unknown ({'not like' if self.heat else 'closest:'} {self.label})"
        if self.heat and self.unknown is None:
            return f"{self.label} (not inspected)"
        return f"{self.label} (not sure)" if self.sure is False else self.label

    def figure(self) -> str:
        """The number to show beside the words. A confidence would pass for a part's being good."""
        if self.heat or self.only_class:
            return f"familiarity {self.familiarity:.2f}"
        return f"{self.confidence:.1%}"

    def to_json(self, heat: bool = False) -> dict[str, Any]:
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        keep = ("path", "unknown", "sure") if self.familiarity is not None else ("path",)
        fields = asdict(replace(self, heat=None))
        fields["only_class"] = self.only_class or None
        record = {k: v for k, v in fields.items() if v is not None or k in keep}
        for key in record.keys() & {"top", "characters", "neighbours"}:
            record[key] = [item._asdict() for item in record[key]]
        for key in record.keys() & {"shortlist", "box", "worst_box"}:
            record[key] = list(record[key])
        if heat and self.heat:
            grid, size = self.heat
            record |= {"heat": grid.astype(float).round(2).tolist(), "size": list(size)}
        return record

    def _repr_html_(self) -> str:
        if self.error:
            return card(f"Cannot read {self.path or 'the image'}: {self.error}", [], [])
        own, read_nearest, nearest_label = self._thumbnails
        tiles = [Tile(own or _thumbnail_at(self.path), Path(self.path or "This photo").name)]
        if read_nearest:
            tiles.append(Tile(read_nearest(), f"Nearest: {nearest_label}"))
        top = ", ".join(f"{label} {probability:.0%}" for label, probability in self.top)
        lines = [] if self.only_class else [top]
        lines += [f"{key}: {value}" for key, value in (self.data or {}).items()]
        return card(f"{self.words()}, {self.figure()}", tiles, lines)


@dataclass(frozen=True, kw_only=True)
class Detection:
    """The objects in one image or frame, with the highest `score` first."""

    path: str | None  # None for an image in memory.
    objects: tuple[Prediction, ...] = ()
    size: tuple[int, int] | None = None  # The upright image's width and height.
    frame: int | None = None
    time: float | None = None
    error: str | None = None  # Why the image could not be read. Nothing else is set then.

    @property
    def counts(self) -> dict[str, int]:
        """How many objects each class has. An unknown one is of no class."""
        return dict(Counter(sorted(each.label for each in self.objects if not each.unknown)))

    @property
    def unknown(self) -> int:
        return sum(bool(each.unknown) for each in self.objects)

    def at(self, path: str | None, **place: Any) -> Self:
        """Return it for this path, and perhaps a frame there."""
        objects = tuple(each.at(path) for each in self.objects)
        return replace(self, path=path, objects=objects, **place)

    def words(self) -> str:
        """The counts as `fewvit detect` prints them."""
        parts = [f"{label}: {count}" for label, count in self.counts.items()]
        return ", ".join(parts + [f"{self.unknown} unknown"] * bool(self.unknown)) or "nothing"

    def to_json(self) -> dict[str, Any]:
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        moment = {} if self.frame is None else {"frame": self.frame, "time": self.time}
        found = {"objects": [each.to_json() for each in self.objects], "counts": self.counts}
        return {"path": self.path, **moment, "size": list(self.size or ()), **found}

    def _repr_html_(self) -> str:
        if self.error:
            return card(f"Cannot read {self.path or 'the image'}: {self.error}", [], [])
        tiles = [Tile(each._thumbnails.own, each.words()) for each in self.objects]
        return card(self.words(), tiles, [])


Result = TypeVar("Result", Prediction, Detection)


def altered(prediction: Prediction, **changes: Any) -> Prediction:
    """As `dataclasses.replace`, but it keeps the thumbnails."""
    return illustrated(replace(prediction, **changes), prediction._thumbnails)


def of_each_frame(
    answer: Callable[[Iterable[ImageLike]], Iterable[Result]],
    images: Iterable[ImageLike],
    every: float | None,
    kind: type[Result],
) -> Iterator[Result]:
    """Answer for the images, and for a video's frames in its place. Damage is a last answer."""
    if (seconds := coerce("every", every or 0, float)) < 0:
        raise FewvitError(f"--every must be 0 seconds or more, not {seconds:g}.")

    def of_video(path: str) -> Iterator[Result]:
        frames = deque[Frame]()
        try:
            for result in answer(each.picture for each in noting(frames_of(path, seconds), frames)):
                number, time, _ = frames.popleft()
                yield result.at(path, frame=number, time=time)
        except UnreadableError as error:
            yield kind(path=path, error=str(error))

    for are_videos, some in groupby(images, is_video):
        part = (list if isinstance(images, list) else iter)(some)  # A list is read less warily.
        yield from (
            chain.from_iterable(map(of_video, map(os.fspath, part))) if are_videos else answer(part)
        )


def illustrated(prediction: Prediction, thumbnails: Thumbnails) -> Prediction:
    object.__setattr__(prediction, "_thumbnails", thumbnails)
    return prediction


def _thumbnail_at(path: str | None) -> bytes | None:
    with suppress(UnreadableError):
        return thumbnail(open_image(path, at_least=THUMBNAIL)) if path else None
    return None


class Answer(NamedTuple):
    prediction: Prediction
    certainty: float  # The score that `sure` is a threshold on.

    @classmethod
    def unreadable(cls, path: str | None, error: str) -> "Answer":
        return cls(Prediction(path=path, error=error), -np.inf)


def only_answer(
    many: Callable[..., Iterable[Result]], image: ImageLike, verb: str, **options: Any
) -> Result:
    if is_video(image):
        raise FewvitError(f"{verb} takes one image. For the video {image}, use {verb}_many.")
    (result,) = many([only_image(image, verb, f" For several, use {verb}_many.")], **options)
    if result.error:
        raise FewvitError(f"Cannot read {result.path or 'the image'}: {result.error}")
    return result


def read_out(logits: np.ndarray, symbols: Sequence[str], top: int, path: str | None) -> Prediction:
    """Turn (positions, symbols) logits into the most probable labels."""
    positions = np.exp(log_softmax(logits))
    width = max(top, 16)  # A fixed floor keeps the best answer the same whatever `top` is.
    beam = {"": 1.0}
    for row in positions:
        grown: dict[str, float] = {}
        for symbol in np.argsort(-row, kind="stable")[:width]:
            for text, probability in beam.items():
                longer = text + symbols[symbol]
                grown[longer] = grown.get(longer, 0.0) + probability * float(row[symbol])
        beam = dict(sorted(grown.items(), key=lambda item: -item[1])[:width])
    best = tuple(Candidate(*item) for item in beam.items())[:top]
    picks = (Candidate(symbols[row.argmax()], float(row.max())) for row in positions)
    return Prediction(
        path=path,
        label=best[0].label,
        confidence=best[0].probability,
        top=best,
        characters=tuple(pick for pick in picks if pick.label) if len(positions) > 1 else None,
    )


class Tile(NamedTuple):
    thumbnail: bytes | None
    caption: str


def card(title: str, tiles: Iterable[Tile], lines: Iterable[str]) -> str:
    pictures = "".join(map(_figure, tiles))
    notes = "".join(f"<div>{_text(line)}</div>" for line in lines)
    body = f'<b>{_text(title)}</b><div style="{ROW}">{pictures}</div>{notes}'
    return f'<div class="{NOT_MATHS}">{body}</div>'


def _figure(tile: Tile) -> str:
    picture = f'<div style="{FRAME}"></div>'
    if tile.thumbnail:
        source = f"data:image/jpeg;base64,{base64.b64encode(tile.thumbnail).decode()}"
        picture = f'<img src="{source}" alt="" style="{FRAME}">'
    return f'<div>{picture}<div style="{CAPTION}">{_text(tile.caption)}</div></div>'


def _text(text: str) -> str:
    return escape(printable(text))
