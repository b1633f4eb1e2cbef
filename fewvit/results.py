"""What `predict` returns, and how a notebook shows it. Every caption there stays text."""

import base64
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fewvit.arrays import log_softmax
from fewvit.datasets.inputs import only_image
from fewvit.errors import FewvitError, printable
from fewvit.images.decoding import THUMBNAIL, UnreadableError, open_image, thumbnail
from fewvit.images.sources import ImageLike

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
    nearest: str | None = None  # The most alike enrolled image.
    shortlist: tuple[str, ...] | None = None  # After `Index.calibrate`.
    characters: tuple[Candidate, ...] | None = None  # From a head that reads strings.
    error: str | None = None  # Why the image could not be read. Nothing else is set then.
    data: dict[str, str] | None = field(default=None, hash=False)  # Of the class, unless `unknown`.
    neighbours: tuple[EnrolledPhoto, ...] | None = None  # The most alike, if they were asked for.
    _thumbnails: ClassVar[Thumbnails] = Thumbnails()  # No field, so that it is in no table.

    def words(self) -> str:
        """The answer as `fewvit predict` prints it."""
        return f"unknown (closest: {self.label})" if self.unknown else self.label

    def to_json(self) -> dict[str, Any]:
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        keep = ("path", "unknown") if self.nearest is not None else ("path",)
        record = {k: v for k, v in asdict(self).items() if v is not None or k in keep}
        for key in record.keys() & {"top", "characters", "neighbours"}:
            record[key] = [item._asdict() for item in record[key]]
        if self.shortlist is not None:
            record["shortlist"] = list(self.shortlist)
        return record

    def _repr_html_(self) -> str:
        if self.error:
            return card(f"Cannot read {self.path or 'the image'}: {self.error}", [], [])
        own, read_nearest, nearest_label = self._thumbnails
        tiles = [Tile(own or _thumbnail_at(self.path), Path(self.path or "This photo").name)]
        if read_nearest:
            tiles.append(Tile(read_nearest(), f"Nearest: {nearest_label}"))
        lines = [", ".join(f"{label} {probability:.0%}" for label, probability in self.top)]
        lines += [f"{key}: {value}" for key, value in (self.data or {}).items()]
        return card(f"{self.words()}, {self.confidence:.0%}", tiles, lines)


def illustrated(prediction: Prediction, thumbnails: Thumbnails) -> Prediction:
    object.__setattr__(prediction, "_thumbnails", thumbnails)
    return prediction


def _thumbnail_at(path: str | None) -> bytes | None:
    with suppress(UnreadableError):
        return thumbnail(open_image(path, at_least=THUMBNAIL)) if path else None
    return None


class Answer(NamedTuple):
    prediction: Prediction
    familiarity: float  # The score that "unknown" is a threshold on.

    @classmethod
    def unreadable(cls, path: str | None, error: str) -> "Answer":
        return cls(Prediction(path=path, error=error), -np.inf)


def predict_one(
    many: Callable[..., Iterable[Prediction]], image: ImageLike, top: int
) -> Prediction:
    (prediction,) = many([only_image(image, "predict", " For several, use predict_many.")], top=top)
    if prediction.error:
        raise FewvitError(f"Cannot read {prediction.path or 'the image'}: {prediction.error}")
    return prediction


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
