"""Looking for damage that no checksum shows.

A format 1 file's rows have none. But its references follow from its photos' embeddings, so each is
a check on the other.
"""

from statistics import median_low

import numpy as np

from fewvit.answering.albums import is_small
from fewvit.errors import FewvitError
from fewvit.gallery.fitting import enrol, rule_of, stored_fitter, support_of
from fewvit.heads.memory import Memory
from fewvit.heads.ranking import Gallery
from fewvit.heads.support import Support
from fewvit.store.memories import read_gallery
from fewvit.store.reader import Reader
from fewvit.store.schema import DamageError
from fewvit_episodes.sampler import positions

TOLERANCE = 1e-4  # Of a vector's length.
GROSS = 100  # Times the tolerance: more than another machine's fit would differ.
ROUNDING = 1e-5  # Of the length of the memory's offset, which may cancel nearly all of a vector.


def audit_for_edit(reader: Reader) -> None:
    """An edit would seal what it finds with new checksums, so it looks harder."""
    if is_small(reader) or not reader.manifest.rule:
        reader.require_intact()
    audit(reader, may_fit=True)


@np.errstate(all="ignore")  # A changed exponent can overflow.
def audit(reader: Reader, may_fit: bool = False) -> None:
    """A large file is left alone: reading all of it would hold up every `predict`."""
    if reader.checksummed or not is_small(reader):
        return
    reader.require_intact()
    if not reader.manifest.fit:
        return
    gallery, _ = read_gallery(reader)
    support, ids = support_of(reader.photos(), reader.manifest.build)
    if set(ids.tolist()) != set(gallery.ids.tolist()):
        raise DamageError("its photos and its classes disagree")
    stored = _by_class(gallery)
    pairs = [(stored[class_id], support.vectors_of(n)) for n, class_id in enumerate(ids.tolist())]
    memory, rule = gallery.memory, rule_of(gallery.memory)
    errors = [_error(own, enrol(memory, photos, rule), memory) for own, photos in pairs]
    if median_low(errors) <= 1:  # The head's references are its photos, or their means.
        # A plugin may treat some classes otherwise on purpose.
        damaged = max(errors) > 1 and max(_errors_of_a_fit(reader, support, ids, stored)) > 1
    elif may_fit:
        errors = _errors_of_a_fit(reader, support, ids, stored)
        damaged = min(errors) <= 1 and max(errors) > GROSS
    else:
        return
    if damaged:
        raise DamageError("a reference does not follow from its photos")


def _errors_of_a_fit(
    reader: Reader, support: Support, ids: np.ndarray, stored: dict[int, np.ndarray]
) -> list[float]:
    try:
        memory = stored_fitter(reader)().fit(support.vectors, support.classes)
    except FewvitError:  # Without the plugin, there is no telling.
        return [0]
    fresh = _by_class(Gallery(memory, ids))
    return [_error(own, fresh[class_id], memory) for class_id, own in stored.items()]


def _by_class(gallery: Gallery) -> dict[int, np.ndarray]:
    references = gallery.memory.references
    return {owner: references[rows] for owner, rows in positions(gallery.owners).items()}


def _error(stored: np.ndarray, derived: np.ndarray, memory: Memory) -> float:
    """Return their difference, as a multiple of what rounding could explain."""
    if stored.shape != derived.shape:
        return np.inf
    length = min(np.linalg.norm(stored), np.linalg.norm(derived))
    shift = 0 if memory.offset is None else np.linalg.norm(memory.offset) * len(stored) ** 0.5
    allowed = max(TOLERANCE * length + ROUNDING * shift, 1e-30)
    return float(np.nan_to_num(np.linalg.norm(stored - derived) / allowed, nan=np.inf))
