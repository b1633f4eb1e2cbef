"""Looking for damage in a format 1 file, whose rows have no checksums.

Most heads' references follow from the photos' embeddings, so each is a check on the other.
"""

import numpy as np

from fewvit.calibration.holdout import Support
from fewvit.errors import FewvitError
from fewvit.heads.memory import Memory
from fewvit.heads.ranking import Gallery
from fewvit.index.albums import is_small
from fewvit.index.fitting import enrol, rule_of, stored_fitter, support_of
from fewvit.index.storage.memories import read_gallery
from fewvit.index.storage.reader import Reader
from fewvit.index.storage.records import DamageError
from fewvit_episodes.sampler import positions

TOLERANCE = 1e-4  # Of a vector's length.
ROUNDING = 1e-5  # Of the length of the memory's offset, which may cancel nearly all of a vector.


@np.errstate(all="ignore")  # A changed exponent can overflow.
def audit(reader: Reader) -> None:
    """A large file is left alone: reading all of it would hold up every `predict`."""
    if reader.checksummed or not is_small(reader):
        return
    reader.require_intact()
    if not reader.manifest.fit:
        return
    gallery, _ = read_gallery(reader)
    support, ids = support_of(reader.photos(), reader.manifest.build.dimensions)
    if set(ids.tolist()) != set(gallery.ids.tolist()):
        raise DamageError("its photos and its classes disagree")
    stored = _by_class(gallery)
    pairs = [(stored[class_id], support.vectors_of(n)) for n, class_id in enumerate(ids.tolist())]
    memory, rule = gallery.memory, rule_of(gallery.memory)
    agreeing = sum(_close(own, enrol(memory, photos, rule), memory) for own, photos in pairs)
    if agreeing < len(pairs) <= 2 * agreeing and not _refits_alike(reader, support, ids, stored):
        raise DamageError("a reference does not follow from its photos")


def _refits_alike(
    reader: Reader, support: Support, ids: np.ndarray, stored: dict[int, np.ndarray]
) -> bool:
    """A plugin may treat some classes otherwise on purpose. Without it, there is no telling."""
    try:
        fitter = stored_fitter(reader)()
    except FewvitError:
        return True
    memory = fitter.fit(support.vectors, support.classes)
    fresh = _by_class(Gallery(memory, ids))
    return all(_close(own, fresh[class_id], memory) for class_id, own in stored.items())


def _by_class(gallery: Gallery) -> dict[int, np.ndarray]:
    memory = gallery.memory
    owners = gallery.ids if memory.classes is None else gallery.ids[memory.classes]
    return {owner: memory.references[rows] for owner, rows in positions(owners.tolist()).items()}


def _close(stored: np.ndarray, derived: np.ndarray, memory: Memory) -> bool:
    if stored.shape != derived.shape:
        return False
    length = min(np.linalg.norm(stored), np.linalg.norm(derived))
    shift = 0 if memory.offset is None else np.linalg.norm(memory.offset) * len(stored) ** 0.5
    return bool(np.linalg.norm(stored - derived) <= TOLERANCE * length + ROUNDING * shift)
