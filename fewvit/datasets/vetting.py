"""Reading every image once before any work, to find those that no recogniser should get."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from fewvit.datasets.examples import Dataset, Example
from fewvit.datasets.problems import UNREADABLE, Cause, Grade, Problem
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
FLAT = Cause("image", "of one flat colour", "Check how each was saved", Grade.REMARK, "Found")


class Finding(NamedTuple):
    """What reading an example's image showed."""

    hash: str = ""  # Of its bytes.
    error: str = ""
    picture: str = ""  # The hash of its pixels, which a change of tags leaves as it is.
    is_flat: bool = False


def vetted(dataset: Dataset, findings: Sequence[Finding], has_classes: bool = True) -> Dataset:
    """Keep the sound examples, with their hashes. The others become problems."""
    examples, problems, sound = dataset.examples, list(dataset.problems), []
    conflicts = _conflicts(examples, findings) if has_classes else {}
    for number, (example, found) in enumerate(zip(examples, findings, strict=True)):
        image = example.image
        problems += [Problem(FLAT, name_of(image, number))] if found.is_flat else []
        if found.error:
            problems.append(unreadable(_whole(image), number, found.error))
        elif number in conflicts:
            detail = f"as {example.label!r}, and also in {conflicts[number]!r}"
            problems.append(Problem(IN_TWO_CLASSES, name_of(image, number), detail, _file(image)))
        else:
            sound.append(replace(example, hash=found.hash, pixels=found.picture))
    return replace(dataset, examples=sound, problems=problems)


def with_sound_backgrounds(dataset: Dataset, known: Container[str]) -> Dataset:
    findings = dict(zip(dataset.backgrounds, examine(dataset.backgrounds, known), strict=True))
    problems = [unreadable(file, 0, found.error) for file, found in findings.items() if found.error]
    sound = [file for file, found in findings.items() if not found.error]
    return replace(dataset, backgrounds=sound, problems=dataset.problems + problems)


def examine(images: Sequence[ImageLike], known: Container[str] = ()) -> list[Finding]:
    """A scene is read once for all its boxes. A photo whose hash is `known` is not decoded."""
    found = _each_whole(_hashed, images, "Reading")
    hashed = [(image, _part_of(image, found[_key(image)])) for image in images]
    new = [image for image, each in hashed if not each.error and each.hash not in known]
    decode = partial(_decoded, levels=widened(None, extents_of(new)))
    for key, seen in _each_whole(decode, new, "Checking").items():
        found[key] = seen._replace(hash=found[key].hash)
    return [_part_of(image, found[_key(image)]) for image in images]


def extents_of(images: Iterable[ImageLike]) -> list[Extent]:
    """Return the values that each deep image holds. Only those are decoded."""
    return list(filter(None, in_threads(deep_extent, _each_file_once(images))))


def unreadable(image: ImageLike, number: int, error: str) -> Problem:
    return Problem(UNREADABLE, name_of(image, number), error, _file(image))


def name_of(image: ImageLike, number: int) -> str:
    return caption_of(image) or f"image {number}"


def _conflicts(examples: Sequence[Example], findings: Sequence[Finding]) -> dict[int, str]:
    """Return another label for each example whose picture has one, under any file name."""
    labels: dict[str, dict[str, None]] = defaultdict(dict)  # In order, by either hash.
    for example, found in zip(examples, findings, strict=True):
        for key in filter(None, (found.hash, found.picture)):
            labels[key][example.label] = None
    return {
        number: other
        for number, (example, found) in enumerate(zip(examples, findings, strict=True))
        for other in chain(islice(labels[found.hash], 2), islice(labels[found.picture], 2))
        if other != example.label
    }


def _each_whole(
    work: Callable[[ImageLike], Finding], images: Iterable[ImageLike], title: str
) -> dict[Hashable, Finding]:
    wholes = {_key(image): _whole(image) for image in images}
    return dict(zip(wholes, in_threads(work, counted(title, [*wholes.values()])), strict=True))


def _part_of(image: ImageLike, whole: Finding) -> Finding:
    if not isinstance(image, Crop) or whole.error:
        return whole
    picture = whole.picture and crop_hash(whole.picture, image.box)
    return Finding(crop_hash(whole.hash, image.box), picture=picture)


def _hashed(image: ImageLike) -> Finding:
    try:
        return Finding(content_hash(image))
    except UnreadableError as error:
        return Finding(error=str(error))


def _decoded(image: ImageLike, levels: Scale) -> Finding:
    try:
        found = _seen(image, GLANCE, levels)
        return _seen(image, CLOSER_LOOK, levels) if found.is_flat else found
    except UnreadableError as error:
        return Finding(error=str(error))


def _seen(image: ImageLike, side: int, levels: Scale) -> Finding:
    """Flat images of one colour are the same picture, whatever their sizes."""
    with room_for(image, side):
        picture = open_image(image, side, levels)
        if colours := picture.getcolors(1):
            return Finding(picture=str(colours[0][1]), is_flat=True)
        return Finding(picture=f"{picture.size} {content_hash(picture.tobytes())}")


def deep_extent(image: ImageLike) -> Extent | None:
    """Return None for an image of 8 bits, or one that cannot be read."""
    with suppress(UnreadableError), room_for(image, GLANCE):
        return extent_of(image)
    return None


def _each_file_once(images: Iterable[ImageLike]) -> Iterator[ImageLike]:
    seen = set()
    for image in images:
        if not (path := path_of(image)) or path not in seen:
            seen.add(path)
            yield _whole(image)


def _whole(image: ImageLike) -> ImageLike:
    return image.file if isinstance(image, Crop) else image


def _key(image: ImageLike) -> Hashable:
    return path_of(image) or id(image)


def _file(image: ImageLike) -> Path | None:
    return Path(path) if (path := path_of(image)) else None
