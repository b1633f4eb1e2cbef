"""Finding the enrolled photos that a user means, by id or by content."""

import difflib
import unicodedata
from collections.abc import Iterable, Sequence
from io import IOBase
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from fewvit.answering.live import LiveIndex
from fewvit.datasets.examples import clean_label
from fewvit.datasets.inputs import gather
from fewvit.encoders.ensemble import hash_of
from fewvit.errors import FewvitError, MissingError, listing
from fewvit.gallery.photos import storable
from fewvit.images.sources import ImageLike
from fewvit.store.connection import reading
from fewvit.store.reader import Reader
from fewvit.store.schema import SCENES, Photo, Role

PhotoLike = int | ImageLike  # An id, or the image itself.
LONGEST_ID = 18  # Digits.
MOST_EXPLAINED = 5  # Looking for the nearest match reads every photo.
PATHS_COMPARED = 2000


class Wanted(NamedTuple):
    name: str  # As the user gave it.
    id: int | None = None
    hash: str | None = None
    error: str | None = None  # Why the image cannot be read.


def wanted_photos(photos: PhotoLike | Iterable[PhotoLike]) -> list[Wanted]:
    """Hash the images now, so that the file is not held open meanwhile."""
    is_one = isinstance(photos, str | bytes | IOBase) or getattr(photos, "ndim", 1) != 1
    items: Iterable[Any] = photos if isinstance(photos, Iterable) and not is_one else [photos]
    wanted: list[Wanted] = []
    for item in items:
        wanted += [_by_id(item)] if _is_id(item) else map(_by_content, gather(item))
    if not wanted:
        raise FewvitError("No photo was named. Give its id from `fewvit index list`, or its file.")
    return wanted


def find_photos(reader: Reader, wanted: Sequence[Wanted], also: Sequence[Role] = ()) -> list[Photo]:
    """Return each photo once, or stop if any name means none or several.

    A file that is not enrolled may `also` have one of these roles.
    """
    matches = {each: _matching(reader, each, also) for each in wanted}
    if unclear := [each for each, photos in matches.items() if len(photos) != 1]:
        lines = [_why_not(reader, each, matches[each]) for each in unclear[:MOST_EXPLAINED]]
        if rest := [each.name for each in unclear[MOST_EXPLAINED:]]:
            lines.append(f"These do not name exactly one photo either: {listing(rest)}.")
        kind = FewvitError if any(matches[each] for each in unclear) else MissingError
        raise kind("\n".join([*lines, "Nothing was changed."]))
    return list({photo.id: photo for (photo,) in matches.values()}.values())


def _is_id(item: PhotoLike) -> bool:
    if isinstance(item, str):
        return item.isascii() and item.isdigit() and len(item) <= LONGEST_ID
    return isinstance(item, Integral) and not isinstance(item, bool)


def _by_id(item: int | str) -> Wanted:
    if isinstance(item, str) and Path(item).is_file():
        raise FewvitError(
            f"{item} is both an id and a file here. Write ./{item} for the file, or 0{item} for "
            "the id."
        )
    return Wanted(str(item), id=int(item))


def _by_content(image: ImageLike) -> Wanted:
    found = hash_of(image)
    return Wanted(found.path or "an image in memory", hash=found.hash or None, error=found.error)


def _matching(reader: Reader, wanted: Wanted, also: Sequence[Role]) -> list[Photo]:
    if wanted.id is not None:
        roles: list[Role] = ["enrolled", *(role for role in also if role in SCENES)]
        found = (reader.photo(wanted.id, role) for role in roles)
        return [photo] if (photo := next(filter(None, found), None)) else []
    if wanted.hash is None:
        return []
    others = (photo for role in also for photo in reader.photos_with(wanted.hash or "", role))
    return reader.photos_with(wanted.hash) or list(islice(others, 1))


def _why_not(reader: Reader, wanted: Wanted, matches: Sequence[Photo]) -> str:
    if matches:
        each = listing([_describe(reader, photo) for photo in matches], separator=" and ")
        return f"{wanted.name} is enrolled more than once, as {each}. Give the id that you mean."
    if (photo_id := wanted.id) is not None:
        cause = f"The index has no photo {photo_id}."
        if reader.photo(photo_id, "dropped"):
            cause = f"Photo {photo_id} has been dropped."
        nearest = min(reader.photos(), key=lambda photo: abs(photo.id - photo_id), default=None)
    elif wanted.error and reader.class_named(storable(wanted.name)):
        return f"{wanted.name!r} is a class, not a photo. See `fewvit index remove` and `merge`."
    else:
        cause = f"No enrolled photo has the content of {wanted.name}."
        if wanted.error:
            cause = f"{wanted.name} is not an id, and cannot be read as a file: {wanted.error}."
        nearest = _nearest_by_path(reader, wanted.name)
    by = "path" if wanted.id is None else "id"
    return f"{cause} The nearest by {by} is {_describe(reader, nearest)}." if nearest else cause


def _nearest_by_path(reader: Reader, name: str) -> Photo | None:
    ids = {photo.path: photo.id for photo in reader.photos()}
    namesakes = [path for path in ids if path.endswith(Path(name).name)]
    candidates, ending = (namesakes or list(ids))[:PATHS_COMPARED], "/".join(Path(name).parts[-2:])
    for path in difflib.get_close_matches(ending, candidates, n=1, cutoff=0):
        return reader.photo(ids[path])
    return None


def _describe(reader: Reader, photo: Photo) -> str:
    (owner,) = reader.classes_numbered([photo.class_id or 0])
    return f"photo {photo.id} ({photo.path}, in {owner.label!r})"


def stored_label(index: LiveIndex, label: object) -> str:
    """Clean a label, unless the index has a class with just its unseen characters."""
    clean, exact = clean_label(label), unicodedata.normalize("NFC", str(label)).strip()
    if clean == exact or not isinstance(label, str):
        return clean
    with reading(index.path) as reader:
        return exact if reader.class_named(exact) else clean
