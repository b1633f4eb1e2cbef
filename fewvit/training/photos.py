"""The photos of a run, each decoded once."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fewvit.data.dataset import Data, load_examples
from fewvit.data.example import Example
from fewvit.data.faults import report_conflicts, report_unreadable
from fewvit.data.images import UnreadableError, content_hash
from fewvit.data.pixels import Preprocess
from fewvit.runtime.cache import digest
from fewvit.settings import Settings
from fewvit.system.progress import counted
from fewvit.system.threads import in_threads
from fewvit.training.rows import Rows


@dataclass(frozen=True)
class Photos:
    """Everything here goes by the example's number."""

    examples: Sequence[Example]
    pixels: Rows
    hashes: dict[int, str]  # Of the readable ones.
    errors: dict[int, str]  # Of the others.
    first_held: int  # Those from here on came as `--val`.

    @property
    def own(self) -> list[int]:
        return [number for number in self.hashes if number < self.first_held]

    @property
    def held(self) -> list[int]:
        return [number for number in self.hashes if number >= self.first_held]

    @property
    def identity(self) -> str:
        return digest(
            [
                (content, self.examples[i].label, self.examples[i].group, i < self.first_held)
                for i, content in self.hashes.items()
            ]
        )


def read_photos(
    data: Data,
    val: Data | None,
    settings: Settings,
    strict: bool,
    folder: Path | None,
    label_column: str | None = None,
) -> Photos:
    own = load_examples(data, strict, label_column)
    held = [] if val is None else load_examples(val, strict, label_column)
    photos = decode(own, held, Preprocess(settings.size, settings.fit), folder)
    report_unreadable(photos.examples, photos.errors, strict)
    report_conflicts(photos.examples, photos.hashes, strict)
    return photos


def decode(
    own: Sequence[Example], held: Sequence[Example], preprocess: Preprocess, folder: Path | None
) -> Photos:
    def read(example: Example) -> tuple[str, np.ndarray] | UnreadableError:
        try:
            return content_hash(example.image), preprocess.pixels(preprocess.open(example.image))
        except UnreadableError as error:
            return error

    examples = [*own, *held]
    table = Rows(len(examples), (*preprocess.size, 3), np.uint8, folder)
    hashes, errors = {}, {}
    for number, result in enumerate(in_threads(read, counted("Reading", examples))):
        if isinstance(result, UnreadableError):
            errors[number] = str(result)
        else:
            hashes[number], pixels = result
            table.put(number, pixels)
    return Photos(examples, table, hashes, errors, len(own))
