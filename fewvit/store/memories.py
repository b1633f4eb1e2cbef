"""A memory and a tuning's trials, to and from their rows and blobs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import count

import numpy as np
import safetensors.numpy

from fewvit.calibration.folds import Exposure, Trial
from fewvit.encoders.encoder import TUNED
from fewvit.heads.memory import Memory, arrays_of, with_arrays
from fewvit.heads.names import Names, NamesAlone
from fewvit.heads.ranking import Gallery
from fewvit.store.manifest import Fit
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow, DamageError, Reference, from_blobs, to_blob
from fewvit.store.writer import Writer

HASH_BYTES = 8


def write_memory(writer: Writer, fit: Fit, gallery: Gallery) -> None:
    memory = gallery.memory
    writer.replace_references(fit, _references(gallery))
    arrays = {"weight": memory.weight, "offset": memory.offset}
    present = {name: np.ascontiguousarray(a) for name, a in arrays.items() if a is not None}
    writer.put_blob("map", safetensors.numpy.save(present))
    writer.put_blob("names", _pack_names(gallery))
    writer.put_blob("names alone", _pack_names_alone(gallery))


def write_whole_memory(writer: Writer, memory: Memory, ids: np.ndarray, graph: bytes) -> None:
    """Store what a head's own `score` needs. `ids` are the classes in the order of its logits."""
    arrays = {name: np.array(values, order="C") for name, values in arrays_of(memory).items()}
    how = {"metric": memory.metric, "normalize": bool(memory.normalize)}
    writer.put_blob("memory", safetensors.numpy.save(arrays))
    writer.put_description("score", {"ids": ids.tolist(), **how})
    writer.put_blob("score", graph)


def read_whole_memory(reader: Reader) -> Memory:
    how = reader.description("score")
    template = replace(read_template(reader), metric=how["metric"], normalize=how["normalize"])
    return with_arrays(template, safetensors.numpy.load(reader.blob("memory")))


def _pack_names(gallery: Gallery) -> bytes:
    if not (names := gallery.names):
        return b""
    by_id = names.references[np.argsort(gallery.ids)]
    return safetensors.numpy.save({"references": by_id, "centre": names.centre})


def _read_names(reader: Reader, ids: np.ndarray) -> Names | None:
    fit = reader.manifest.fit
    if not fit or not fit.names_weight:
        return None
    arrays = safetensors.numpy.load(reader.blob("names"))
    places = np.searchsorted(np.sort(ids), ids)
    return Names(fit.names_weight, arrays["references"][places], arrays["centre"])


def _pack_names_alone(gallery: Gallery) -> bytes:
    if not (alone := gallery.names_alone):
        return b""
    by_id = np.argsort(gallery.ids)
    arrays = asdict(replace(alone, rivals=alone.rivals[by_id], bars=alone.bars[by_id]))
    return safetensors.numpy.save({key: np.array(value) for key, value in arrays.items()})


def _read_names_alone(reader: Reader, ids: np.ndarray) -> NamesAlone | None:
    if not reader.count("names only"):
        return None
    arrays = safetensors.numpy.load(reader.blob("names alone"))
    places = np.searchsorted(np.sort(ids), ids)
    rivals, bars = arrays["rivals"][places], arrays["bars"][places]
    return NamesAlone(arrays["ids"], arrays["words"], rivals, bars, float(arrays["lead"]))


def _references(gallery: Gallery) -> Iterator[Reference]:
    memory, owners = gallery.memory, gallery.owners
    biases = [None] * len(owners)
    if memory.bias is not None:  # Adding to zeros also turns -0.0, which SQLite loses, into 0.0.
        biases = (np.zeros(len(owners)) + memory.bias).ravel().tolist()
    return map(Reference, count(), owners, map(to_blob, memory.references), biases)


def read_template(reader: Reader) -> Memory:
    """Return the memory without its references."""
    fit, arrays = reader.manifest.fit, safetensors.numpy.load(reader.blob("map"))
    assert fit
    takes = len(arrays["weight"]) if "weight" in arrays else fit.width
    gives = arrays["weight"].shape[1] if "weight" in arrays else takes
    if (takes, gives) != (reader.manifest.build.dimensions, fit.width):
        raise DamageError("its widths disagree")
    return Memory(
        np.empty((0, fit.width), np.float32),
        metric=fit.metric,
        scale=fit.scale,
        normalize=fit.normalize,
        weight=arrays.get("weight"),
        offset=arrays.get("offset"),
    )


def read_gallery(reader: Reader) -> tuple[Gallery, dict[int, ClassRow]]:
    """Return the whole memory, and each class by its id."""
    references: Iterable[Reference] = reader.references()
    if reader.manifest.scoring != "memory":
        place = {class_id: n for n, class_id in enumerate(reader.description("score")["ids"])}
        references = sorted(references, key=lambda row: place.get(row.class_id, -1))
    gallery = Gallery.without_photos(reader.manifest.build.dimensions)
    if reader.count("classes"):
        gallery = gallery_of(read_template(reader), references)
    gallery.names_alone = _read_names_alone(reader, gallery.ids)
    classes = {row.id: row for row in reader.answering_classes()}
    if classes.keys() != set(gallery.all_ids.tolist()):
        raise DamageError("its references and its classes disagree")
    gallery.names = _read_names(reader, gallery.ids)
    return gallery, classes


def gallery_of(template: Memory, references: Iterable[Reference]) -> Gallery:
    """The classes stand in the order of their references."""
    rows = list(references)
    ids = list(dict.fromkeys(row.class_id for row in rows))
    biases = [row.bias for row in rows if row.bias is not None]
    if not rows or len(biases) not in (0, len(rows)):
        raise DamageError("references or their biases are missing")
    position = {class_id: number for number, class_id in enumerate(ids)}
    memory = replace(
        template,
        references=from_blobs((row.vector for row in rows), template.references.shape[1]),
        classes=np.array([position[r.class_id] for r in rows]) if len(rows) > len(ids) else None,
        bias=np.array(biases, np.float32) if biases else None,
    )
    return Gallery(memory, np.array(ids))


def write_trials(writer: Writer, trials: Sequence[Trial]) -> None:
    """The trials must be of the same photos."""
    if not trials or not trials[0].photos:
        return writer.put_blob("trials", b"")
    hashes = np.frombuffer(bytes.fromhex("".join(trials[0].photos)), np.uint8)
    arrays = {
        "photos": hashes.reshape(-1, HASH_BYTES),
        "held_out": np.stack([trial.held_out for trial in trials]),
        "tuned": np.stack([trial.tuned for trial in trials]),
    }
    writer.put_blob("trials", safetensors.numpy.save(arrays))


def read_exposure(reader: Reader) -> Exposure:
    trials, columns = [], reader.manifest.build.columns
    if stored := reader.blob("trials"):
        arrays = safetensors.numpy.load(stored)
        photos = [row.tobytes().hex() for row in arrays["photos"]]
        for held_out, tuned in zip(arrays["held_out"], arrays["tuned"], strict=True):
            trials.append(Trial(photos, held_out, tuned, columns[TUNED]))
    seen = (reader.description(encoder)["trained_on"] for encoder in columns)
    return Exposure(frozenset().union(*seen), trials)
