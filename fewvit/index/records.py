"""Reading and writing the parts of an index that are more than a row."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy

from fewvit.errors import FewvitError, suggest
from fewvit.heads.memory import Memory
from fewvit.heads.ranking import Gallery
from fewvit.index.store import Store, from_blobs, to_blob
from fewvit.runtime.embedding import Embedded

ROWS = "SELECT class, label, vector, bias, refs.id FROM refs JOIN classes ON classes.id = class"
IN_LIST = "IN (SELECT value FROM json_each(?))"


def class_id(store: Store, label: str) -> int | None:
    return store.one("SELECT id FROM classes WHERE label = ?", label)


def require_class(store: Store, label: str) -> int:
    if (found := class_id(store, label)) is None:
        labels = [row[0] for row in store.run("SELECT label FROM classes LIMIT 10000")]
        raise FewvitError(f"The index has no class {label!r}. {suggest(label, labels)}")
    return found


def insert_images(store: Store, images: Iterable[Embedded], thumbnails: bool) -> tuple[int, int]:
    """Enrol images. Return how many were new, and how many their class already had."""
    added = repeated = 0
    label, owner = None, None
    for image in images:
        if image.label != label:
            label = image.label
            owner = (
                class_id(store, label)
                or store.run("INSERT INTO classes (label) VALUES (?)", label).lastrowid
            )
        path = (
            (image.path or f"sha256:{image.hash[:16]}").encode(errors="backslashreplace").decode()
        )
        new = store.run(
            "INSERT OR IGNORE INTO images (class, hash, path, embedding, thumbnail) VALUES "
            "(?, ?, ?, ?, ?)",
            *(
                owner,
                image.hash,
                path,
                to_blob(image.vector),
                image.thumbnail if thumbnails else None,
            ),
        ).rowcount
        added, repeated = added + new, repeated + 1 - new
    return added, repeated


def embeddings_of(store: Store, owner: int, width: int) -> np.ndarray:
    rows = store.run("SELECT embedding FROM images WHERE class = ? ORDER BY hash", owner)
    return from_blobs((row[0] for row in rows), width)


def write_memory(store: Store, memory: Memory, ids: np.ndarray) -> None:
    """Store reference i as row i, and the rest of the memory beside the rows."""
    owners = (ids if memory.classes is None else ids[memory.classes]).tolist()
    biases = [None] * len(owners) if memory.bias is None else memory.bias.tolist()
    rows = zip(range(len(owners)), owners, map(to_blob, memory.references), biases, strict=True)
    store.run("DELETE FROM refs")
    store.run_many("INSERT INTO refs VALUES (?, ?, ?, ?)", rows)
    settings = {name: getattr(memory, name) for name in ("metric", "scale", "normalize")}
    store.set("memory", settings | {"width": memory.references.shape[1]})
    arrays = {name: getattr(memory, name) for name in ("weight", "offset")}
    store.set_blob(
        "map",
        safetensors.numpy.save(
            {k: np.ascontiguousarray(v) for k, v in arrays.items() if v is not None}
        ),
    )


def read_template(store: Store) -> Memory:
    """Return the memory without its references."""
    settings = store.get("memory")
    empty = Memory(np.empty((0, settings.pop("width")), np.float32), **settings)
    arrays = safetensors.numpy.load(store.blob("map"))
    return replace(empty, weight=arrays.get("weight"), offset=arrays.get("offset"))


def as_list(numbers: Iterable[int]) -> str:
    """Pass many numbers as one value, for `IN_LIST`."""
    return json.dumps([int(number) for number in numbers])


def class_sizes(store: Store) -> dict[str, int]:
    query = (
        "SELECT label, (SELECT count(*) FROM images WHERE class = classes.id) FROM classes "
        "ORDER BY label"
    )
    return dict(store.run(query))


def gallery_of(template: Memory, rows: Iterable[tuple[Any, ...]]) -> Gallery:
    """Make a gallery from rows of `ROWS`, and the rest of a memory."""
    owners, labels, blobs, biases, _ = zip(*rows, strict=True)
    names = dict(zip(owners, labels, strict=True))
    position = {owner: i for i, owner in enumerate(names)}
    memory = replace(
        template,
        references=from_blobs(blobs, template.references.shape[1]),
        classes=np.array([position[o] for o in owners]) if len(owners) > len(names) else None,
        bias=None if biases[0] is None else np.array(biases, np.float32),
    )
    return Gallery(memory, np.array(list(names)), list(names.values()))


def whole_gallery(store: Store, template: Memory) -> Gallery:
    return gallery_of(template, store.run(f"{ROWS} ORDER BY refs.id"))
