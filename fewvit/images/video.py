"""A video file -> upright frames with their times, one at a time."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from fewvit.errors import cause_of
from fewvit.files import open_ordinary
from fewvit.images.decoding import UnreadableError
from fewvit.images.sources import Crop, ImageLike, path_of
from fewvit.progress import progress_bar

SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts"}
)
# FFmpeg also reads playlists, which would have it open other files and addresses.
CONTAINERS = "mov,matroska,avi,asf,flv,ogg,mpeg,mpegts"
ROUNDING = 0.002  # Seconds. Matroska keeps times to the millisecond.
MOST_MISSING = 0.25  # Seconds by which a whole file's stated length may exceed its packets.


class Frame(NamedTuple):
    number: int  # Among all the file's frames, from 0.
    time: float  # Seconds since the first.
    picture: Image.Image


def is_video(image: ImageLike) -> bool:
    path = None if isinstance(image, Crop) else path_of(image)
    return path is not None and Path(path).suffix.lower() in SUFFIXES


def frames_of(path: str, every: float) -> Iterator[Frame]:
    """Yield the first frame of each stretch of `every` seconds, or with 0 all of them.

    If the file is damaged, yield the frames that it has, and then raise `UnreadableError`.
    """
    import av

    try:
        with (
            open_ordinary(path) as file,
            av.open(
                file, "r", options={"format_whitelist": CONTAINERS}, metadata_errors="ignore"
            ) as container,
        ):
            if not (stream := container.streams.best("video")):
                raise UnreadableError("it has no video track")
            yield from _Playback(container, stream).frames(Path(path).name, every)
    except av.FFmpegError as error:
        cause = cause_of(error)
        raise UnreadableError(f"it is damaged or cut off, or is no video ({cause})") from None
    except OSError as error:
        raise UnreadableError(cause_of(error)) from None


class _Playback:
    """It goes on past damage, and notes where that began."""

    def __init__(self, container: Any, stream: Any) -> None:
        self._container, self._stream = container, stream
        self._length = (container.duration or 0) / 1e6
        self._time = 0.0  # Of the last frame.
        self._reached = 0.0  # By the packets of any track.
        self._damaged_at: float | None = None

    def frames(self, name: str, every: float) -> Iterator[Frame]:
        first, due, number = None, 0.0, -1
        with progress_bar(name, math.ceil(self._length) or None, unit=" s") as bar:
            for number, frame in enumerate(self._decoded()):
                stamp = number / self._stream.guessed_rate if frame.time is None else frame.time
                first = stamp if first is None else first
                self._time = time = round(float(stamp - first), 6)
                if not every or time + ROUNDING >= due:
                    due = every and every * (1 + (time + ROUNDING) // every)
                    yield Frame(number, time, self._upright(frame))
                bar.update(int(time) - bar.n)
        if self._reached < self._length - MOST_MISSING:
            raise UnreadableError(
                f"it is cut off at {self._time:.1f} of {self._length:.1f} seconds"
            )
        if self._damaged_at is not None:
            raise UnreadableError(f"it is damaged or cut off after {self._damaged_at:.1f} seconds")
        if number < 0:
            raise UnreadableError("it has no frames")

    def _decoded(self) -> Iterator[Any]:
        import av

        for packet in self._container.demux():
            if (start := packet.dts if packet.pts is None else packet.pts) is not None:
                end = (start + (packet.duration or 0)) * packet.time_base
                self._reached = max(self._reached, float(end))
            if packet.stream is not self._stream:
                continue
            try:
                frames = [] if packet.is_corrupt else packet.decode()
                is_damaged = packet.is_corrupt or any(frame.is_corrupt for frame in frames)
            except av.InvalidDataError:
                frames, is_damaged = [], True
            yield from frames
            if is_damaged and self._damaged_at is None:
                self._damaged_at = self._time

    def _upright(self, frame: Any) -> Image.Image:
        """Pixels need not be square, and a phone stores its pictures lying down."""
        width = round(frame.width * (self._stream.sample_aspect_ratio or 1))
        picture = frame.to_image(width=width, height=frame.height)
        return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture
