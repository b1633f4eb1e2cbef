"""`index extract`."""

import json
from pathlib import Path

from fewvit.datasets.filing import ClassFolders, label_of
from fewvit.errors import FewvitError, log
from fewvit.files import write_whole
from fewvit.gallery.originals import Originals
from fewvit.gallery.photos import file_at
from fewvit.images.decoding import suffix_of
from fewvit.outputs import is_empty_folder, locked
from fewvit.progress import counted
from fewvit.store.connection import reading
from fewvit.store.schema import Photo

LABEL_FILE = "annotations.json"


def extract(index: Path, out: Path) -> int:
    with locked(out):
        if out.exists() and not is_empty_folder(out):
            raise FewvitError(f"{out} exists, and is not an empty folder. Choose another name.")
        with reading(index) as reader:
            labels, photos = {row.id: row.label for row in reader.classes()}, list(reader.photos())
        originals = Originals(index)
        originals.find(photos)
        folders, rows = ClassFolders(out, reserved=[LABEL_FILE]), []
        folders_suffice = True
        for photo in counted("Extracting", photos):
            image, label = originals.content_of(photo), labels[photo.class_id or 0]
            file = folders.put(label, _name_for(photo, image), image).relative_to(out)
            rows.append({"file": file.as_posix(), "label": label, "group": photo.group})
            folders_suffice &= label_of(file.parent.as_posix()) == label and not photo.group
        if not folders_suffice:
            write_whole(out / LABEL_FILE, json.dumps(rows, indent=1, ensure_ascii=False).encode())
            log.warning(
                f"Folders alone cannot hold these labels and groups, so {out / LABEL_FILE} lists "
                "them. fewvit reads that file instead of the folders, unless you delete it."
            )
    return len(photos)


def _name_for(photo: Photo, image: bytes) -> str:
    """Keep its own name, with a suffix that fits what was kept."""
    if photo.path.startswith("sha256:"):
        return f"{photo.id}{suffix_of(image)}"
    given = file_at(photo.location) if photo.location else Path(photo.path)
    return given.stem + suffix_of(image, given.suffix)
