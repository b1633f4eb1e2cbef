"""Writing a gallery out as class folders."""

import json
from pathlib import Path

from fewvit.datasets.discovery import LABEL_FILE
from fewvit.datasets.filing import Cabinet
from fewvit.errors import FewvitError, log
from fewvit.files import write_whole
from fewvit.gallery.copies import find_originals, kept_copies, require_none_missing
from fewvit.gallery.photos import file_at
from fewvit.images.decoding import UnreadableError, suffix_of, verified_bytes
from fewvit.images.sources import Crop, caption_of
from fewvit.outputs import is_empty_folder, locked
from fewvit.progress import counted
from fewvit.store.connection import reading
from fewvit.store.schema import Photo


def extract(index: Path, out: Path) -> int:
    with locked(out):
        if out.exists() and not is_empty_folder(out):
            raise FewvitError(f"{out} exists, and is not an empty folder. Choose another name.")
        with reading(index) as reader:
            labels, photos = {row.id: row.label for row in reader.classes()}, list(reader.photos())
        originals = find_originals(index, photos)
        copies = kept_copies(index, (photo for photo in photos if photo.hash not in originals))
        require_none_missing(index, [photo for photo, copy in copies if copy is None])
        cabinet, rows = Cabinet(out, reserved=[LABEL_FILE]), []
        folders_suffice = True
        for photo in counted("Extracting", photos):
            image, label = _image_of(index, photo, originals), labels[photo.class_id or 0]
            file = cabinet.put(label, _name_for(photo, image), image).relative_to(out)
            rows.append({"file": file.as_posix(), "label": label, "group": photo.group})
            folders_suffice &= file.parent.as_posix() == label and not photo.group
        if not folders_suffice:
            write_whole(out / LABEL_FILE, json.dumps(rows, indent=1, ensure_ascii=False).encode())
            log.warning(
                f"Folders alone cannot hold these labels and groups, so {out / LABEL_FILE} lists "
                "them. fewvit reads that file instead of the folders, unless you delete it."
            )
    return len(photos)


def _image_of(index: Path, photo: Photo, originals: dict[str, Path | Crop]) -> bytes:
    if place := originals.get(photo.hash):
        try:
            return verified_bytes(place, photo.hash)
        except UnreadableError as error:
            raise FewvitError(f"Cannot read {caption_of(place)}: {error}. Extract again.") from None
    ((_, copy),) = kept_copies(index, [photo])
    if copy is None:
        raise FewvitError(f"Photo {photo.id} was erased from {index} meanwhile. Extract again.")
    return copy


def _name_for(photo: Photo, image: bytes) -> str:
    """Keep its own name, with a suffix that fits what was kept."""
    if photo.path.startswith("sha256:"):
        return f"{photo.id}{suffix_of(image)}"
    given = file_at(photo.location) if photo.location else Path(photo.path)
    return given.stem + suffix_of(image, given.suffix)
