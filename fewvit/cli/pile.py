"""The images and videos that a command answers for, and the bad files among them."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewvit.cli.output import say_json
from fewvit.errors import FewvitError, listing, log, plural

if TYPE_CHECKING:
    from fewvit.results import Detection, Prediction, Result

MOST_PIPED = 256 * 2**20  # Bytes.


class Pile:
    """Its imports wait, so that `fewvit --help` need not load NumPy."""

    def __init__(self, arguments: Sequence[str], every: float | None) -> None:
        from fewvit.datasets.inputs import gather
        from fewvit.datasets.problems import Problem
        from fewvit.images.video import is_video

        self._problems: list[Problem] = []
        self.piped = _piped() if "-" in arguments else None
        inside = (
            file for each in arguments if Path(each).is_dir() for file in Path(each).glob("*")
        )
        if videos := sorted(filter(is_video, inside)):
            log.warning(f"A video is read only if it is given by name: {listing(videos, 3)}.")
        given = [self.piped if each == "-" else each for each in arguments]
        self.images = gather(given, self._problems.extend)
        self.has_video = any(map(is_video, self.images))
        if every is not None and not self.has_video:
            log.warning("--every applies only to videos, and there is none.")

    def cut_by(self, label_file: str) -> list[Any]:
        from fewvit.datasets.formats.detections import boxes_in

        if self.piped or self.has_video:
            raise FewvitError("--boxes goes by the names of image files, and takes no video or -.")
        return boxes_in(list(map(Path, self.images)), Path(label_file))

    def reported(self, result: "Result") -> "Result":
        """Print its JSON, and note any error. Standard input gets the path -."""
        from fewvit.datasets.problems import DAMAGED_VIDEO, UNREADABLE, Problem
        from fewvit.images.video import is_video

        result = result.at(result.path or "-")
        say_json(result.to_json())
        if result.error:
            cause = DAMAGED_VIDEO if is_video(result.path) else UNREADABLE
            self._problems.append(Problem(cause, result.path or "-", result.error))
        return result

    def finish(self, strict: bool) -> None:
        from fewvit.datasets.problems import judge

        judge(self._problems, strict=False)
        if strict and self._problems:
            raise FewvitError(f"Skipped {plural(len(self._problems), 'bad file')}.")


def place_of(result: "Prediction | Detection") -> str:
    moment = "" if result.time is None else f" at {result.time:.2f} s"
    box = getattr(result, "box", None)
    return f"{result.path}{moment}" + (f" (box {box})" if box else "")


def _piped() -> bytes:
    stream = sys.stdin.buffer
    if stream.isatty() or not (image := stream.read(MOST_PIPED + 1)):
        raise FewvitError("An IMAGE of - is standard input, which is empty. Pipe one image in.")
    if len(image) > MOST_PIPED:
        raise FewvitError(
            f"Standard input is over the limit of {MOST_PIPED >> 20} MB for an image."
        )
    return image
