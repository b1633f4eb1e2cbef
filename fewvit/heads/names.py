"""What the class names add to any head's logits, and how much the photos let them.

Photos and names are each centred on their own mean. That removes what all the photos share, and
any name's pull on all of them.

A class whose own name does not describe it borrows the name that does, or a look-alike with a good
name would take its photos. A class with only a name wins if that fits the photo better than the
other classes' names do, and better than it fits their photos.
"""

from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace, is_torch_array

from fewvit.arrays import Array, in_blocks, squared_lengths, unit
from fewvit.heads.support import Support

GAIN = 30.0  # The weight of names that agree perfectly, at one photo per class.
FADE = 1.25  # The weight goes as photos per class to the minus this.
CHANCE_DEVIATIONS = 3.5
POOR_FIT = 0.5  # A name that scores under this share of the best one says nothing of its class.
CLASSES_AT_ONCE = 512
# For classes with a name alone. The first three are in units of the memory's lead.
USUAL_LEAD = 0.4  # How far a later photo puts its class ahead of the average one.
AGAINST_PHOTOS, AMONG_NAMES = 20.0, 8.0  # What a cosine to a name is worth.
CLEARLY_BETTER = 0.01  # A cosine.


@dataclass(frozen=True)
class Names:
    weight: float
    references: Array  # (classes, width), with the weight in them
    centre: Array  # (width,), of the normalised photos

    def logits(self, queries: Array) -> Array:
        """Return what to add to the head's: (queries, width) -> (queries, classes)."""
        return (unit(queries) - self.centre) @ self.references.T


@dataclass(frozen=True)
class NamesAlone:
    """The classes that have no photos, whose logits follow those of the others.

    The best of these names stands where a photo's true class usually would, if it just passes a
    bar. It must fit the photo better than the other classes' names do. It must also fit better than
    these names fit the photos of the likeliest other class, whose own name may be a code.
    """

    ids: np.ndarray
    words: Array  # (these classes, width)
    rivals: Array  # (the other classes, width): their names
    bars: Array  # (the other classes,): the cosine to pass, if that one is the likeliest
    lead: float

    @classmethod
    def of(cls, support: Support, ids: np.ndarray, lead: float) -> "NamesAlone":
        assert support.names is not None
        rivals, words = np.split(unit(support.names), [count := support.photographed])
        bars = [(unit(support.vectors_of(n)).mean(0) @ words.T).max() for n in range(count)]
        return cls(ids, words, rivals, np.array(bars, np.float32) + CLEARLY_BETTER, lead)

    def appended(self, logits: Array, queries: Array) -> Array:
        xp = array_namespace(queries, use_compat=is_torch_array(queries))
        directions = unit(queries)[:, None]  # Each by itself, as in `Gallery.rankings`.
        cosines = (directions @ self.words.T)[:, 0]
        best = xp.max(cosines, axis=1, keepdims=True)
        level = self.lead * AGAINST_PHOTOS * best
        if len(self.rivals):
            named = xp.max(directions @ self.rivals.T, axis=2)
            bar = xp.maximum(named, self.bars[xp.argmax(logits, axis=1)][:, None])
            ahead = USUAL_LEAD * (len(self.rivals) > 1) - AGAINST_PHOTOS * bar
            level = level + xp.mean(logits, axis=1, keepdims=True) + self.lead * ahead
        own = level + self.lead * AMONG_NAMES * (cosines - best)
        return xp.concat([logits, own], axis=1) if len(self.rivals) else own


def weigh_names(support: Support, lead: float) -> Names | None:
    """Return the names' part in the scores, if any. `lead` is how large the head's logits are."""
    counts = np.bincount(support.classes)
    if support.names is None or len(counts) < 2:
        return None
    flat = support.flattened()
    looks = np.stack([unit(flat.vectors_of(number)).mean(0) for number in range(len(counts))])
    # The embedding begins with the pooled output, which is what a name can be compared with.
    rest = looks.shape[1] - support.names.shape[1]
    centre, words = looks.mean(0), np.pad(unit(support.names[: len(counts)]), ((0, 0), (0, rest)))
    looks, words = looks - centre, words - words.mean(0)
    weight = GAIN * agreement(looks, words) * float(np.mean(counts**-FADE))
    if not weight:
        return None
    references = weight * lead * _mended(looks, words)
    return Names(weight, references.astype(np.float32), centre)


def agreement(looks: np.ndarray, words: np.ndarray) -> float:
    """Return the correlation of the classes' photos with their names, or 0 if chance explains it.

    One photo of each class is enough, since the names were not fitted to the photos. Unrelated
    vectors correlate with a deviation of one over the root of their degrees of freedom.
    """
    classes, width = looks.shape
    lengths = np.linalg.norm(looks) * np.linalg.norm(words)
    correlation = float((looks * words).sum() / max(lengths, 1e-12))
    return correlation if correlation > CHANCE_DEVIATIONS / (width * (classes - 1)) ** 0.5 else 0.0


def _mended(looks: np.ndarray, words: np.ndarray) -> np.ndarray:
    """Keep a class with a poor name from losing its photos to a look-alike with a good one.

    It borrows the name that suits its photos best, and then the head decides between the two.
    Every class is then moved towards its photos, until no other name scores them higher.
    """
    blocks = in_blocks(looks, CLASSES_AT_ONCE)
    suited = words[np.concatenate([(block @ words.T).argmax(1) for block in blocks])]
    best = (looks * suited).sum(1)
    is_poor = (looks * words).sum(1) < POOR_FIT * best
    words = np.where(is_poor[:, None], suited, words)
    shortfall = best - (looks * words).sum(1)
    return words + (shortfall / squared_lengths(looks).clip(min=1e-12))[:, None] * looks
