"""Reading every image once before any work, to find those that no recogniser should get."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fewvit.datasets.examples import Dataset, Example
from fewvit.datasets.problems import UNREADABLE, Cause, Grade, Problem
from fewvit.errors import listing
from fewvit.images.budget import room_for
from fewvit.images.decoding import (
    UnreadableError,
    content_hash,
    crop_hash,
    extent_of,
    open_image,
)
from fewvit.images.levels import Extent, Scale, widened
from fewvit.images.sources import Crop, ImageLike, caption_of, path_of
from fewvit.progress import counted
from fewvit.threads import in_threads

GLANCE = 32  # Pixels. A JPEG that is decoded so small still shows any damage.
CLOSER_LOOK = 768  # For one that then seems flat.
IN_TWO_CLASSES = Cause("image", "with the same picture in another class", "Remove the wrong copy")
FLAT = Cause("image", "of one flat colour", "Check how it was saved", Grade.REMARK, "Keeping")


class Finding(NamedTuple):
    """What reading an example's image showed."""

    hash: str = ""
    error: str = ""
    colour: str = ""  # If the whole image has only one.


def vetted(dataset: Dataset, findings: Sequence[Finding], has_classes: bool = True) -> Dataset:
    """Keep the sound examples, with their hashes. The others become problems."""
    examples, problems, bad = dataset.examples, list(dataset.problems), set[int]()
    for number, (example, found) in enumerate(zip(examples, findings, strict=True)):
        if found.error:
            problems.append(unreadable(_whole(example.image), number, found.error))
            bad.add(number)
    for numbers in _conflicts(examples, findings) if has_classes else ():
        for number in numbers:
            image, label = examples[number].image, examples[number].label
            others = sorted({examples[other].label for other in numbers[:100]} - {label})
            detail = f"as {label!r}, and also in {listing(list(map(repr, others)), 3)}"
            problems.append(Problem(IN_TWO_CLASSES, name_of(image, number), detail, _file(image)))
        bad.update(numbers)
    kept = [number for number in range(len(examples)) if number not in bad]
    problems += [Problem(FLAT, name_of(examples[n].image, n)) for n in kept if findings[n].colour]
    sound = [replace(examples[number], hash=findings[number].hash) for number in kept]
    return replace(dataset, examples=sound, problems=problems)


def examine(images: Sequence[ImageLike], known: Container[str] = ()) -> list[Finding]:
    """A scene is read once for all its boxes. A photo whose hash is `known` is not decoded."""
    wholes = _wholes(images)
    hashed = dict(
        zip(wholes, in_threads(_hashed, counted("Reading", [*wholes.values()])), strict=True)
    )

    def finding_for(image: ImageLike) -> Finding:
        found = hashed[_key(image)]
        if isinstance(image, Crop) and not found.error:
            return Finding(crop_hash(found.hash, image.box))
        return found

    findings = list(map(finding_for, images))
    new = [i for i, found in zip(images, findings, strict=True) if found.hash not in known]
    wholes = {key: whole for key, whole in _wholes(new).items() if not hashed[key].error}
    decode = partial(_decoded, levels=widened(None, extents_of(wholes.values())))
    looks = in_threads(decode, counted("Checking", [*wholes.values()]))
    seen = dict(zip(wholes, looks, strict=True))

    def with_look(image: ImageLike, found: Finding) -> Finding:
        look = seen.get(_key(image), found)
        return Finding(found.hash, look.error, "" if isinstance(image, Crop) else look.colour)

    return list(map(with_look, images, findings))


def extents_of(images: Iterable[ImageLike]) -> list[Extent]:
    """Return the values that each deep image holds. Only those are decoded."""
    return list(filter(None, in_threads(_extent, _each_file_once(images))))


def unreadable(image: ImageLike, number: int, error: str) -> Problem:
    return Problem(UNREADABLE, name_of(image, number), error, _file(image))


def name_of(image: ImageLike, number: int) -> str:
    return caption_of(image) or f"image {number}"


def _conflicts(examples: Sequence[Example], findings: Sequence[Finding]) -> Iterator[list[int]]:
    """Yield the places of each picture that has two labels, under any file names."""
    by_picture = defaultdict(list)
    for number, found in enumerate(findings):
        if not found.error:
            by_picture[found.colour or found.hash].append(number)
    return (same for same in by_picture.values() if len({examples[n].label for n in same}) > 1)


def _hashed(image: ImageLike) -> Finding:
    try:
        return Finding(content_hash(image))
    except UnreadableError as error:
        return Finding(error=str(error))


def _decoded(image: ImageLike, levels: Scale) -> Finding:
    try:
        colour = _only_colour(image, GLANCE, levels) and _only_colour(image, CLOSER_LOOK, levels)
    except UnreadableError as error:
        return Finding(error=str(error))
    return Finding(colour=colour)


def _only_colour(image: ImageLike, side: int, levels: Scale) -> str:
    with room_for(image, side):
        colours = open_image(image, side, levels).getcolors(1)
    return str(colours[0][1]) if colours else ""


def _extent(image: ImageLike) -> Extent | None:
    with suppress(UnreadableError), room_for(image, GLANCE):
        return extent_of(image)
    return None


def _each_file_once(images: Iterable[ImageLike]) -> Iterator[ImageLike]:
    """Unlike `_wholes`, it holds on to no image."""
    seen = set()
    for image in images:
        if not (path := path_of(image)) or path not in seen:
            seen.add(path)
            yield _whole(image)


def _wholes(images: Iterable[ImageLike]) -> dict[Hashable, ImageLike]:
    return {_key(image): _whole(image) for image in images}


def _whole(image: ImageLike) -> ImageLike:
    return image.file if isinstance(image, Crop) else image


def _key(image: ImageLike) -> Hashable:
    return path_of(image) or id(image)


def _file(image: ImageLike) -> Path | None:
    return Path(path) if (path := path_of(image)) else None
