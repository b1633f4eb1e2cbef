"""Which photos the weights have seen. Those look too familiar to say how later ones will fare."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fewvit.data.images import short
from fewvit.heads.support import Support


@dataclass(frozen=True)
class Trial:
    """A tuning that was kept from some photos, so that those can stand for later ones."""

    photos: list[str]  # Short hashes.
    held_out: np.ndarray  # (photos,), booleans
    tuned: np.ndarray  # (photos, width): how each embedding ends under this trial's weights

    def applied_to(self, support: Support) -> tuple[Support, np.ndarray]:
        """Return the support as this trial's weights see it, and a mask of what they have not.

        The weights are gone, so a photo that came later keeps the embedding that it has.
        """
        known = {content: place for place, content in enumerate(self.photos)}
        places = np.array([known.get(short(content), -1) for content in support.hashes])
        rows, end = np.flatnonzero(places >= 0), slice(-self.tuned.shape[1], None)
        change = np.zeros_like(support.vectors)
        change[rows, end] = self.tuned[places[rows]] - support.vectors[rows, end]
        views = None if support.views is None else support.views + change[:, None]
        seen_so = replace(support, vectors=support.vectors + change, views=views)
        return seen_so, (places >= 0) & self.held_out[places]

    def of_only(self, photos: Container[str]) -> "Trial":
        rows = [row for row, content in enumerate(self.photos) if content in photos]
        return Trial([self.photos[row] for row in rows], self.held_out[rows], self.tuned[rows])


@dataclass(frozen=True)
class Exposure:
    trained_on: frozenset[str] = frozenset()  # Short hashes.
    trials: Sequence[Trial] = ()

    def has_seen(self, content: str) -> bool:
        return short(content) in self.trained_on

    def unseen(self, support: Support) -> np.ndarray:
        """Mark the photos that were not trained on, and of whose group none was."""
        if not self.trained_on:
            return np.ones(len(support.classes), bool)
        seen = np.array([self.has_seen(content) for content in support.hashes])
        if support.groups is None:
            return ~seen
        seen_groups = {support.groups[row] for row in np.flatnonzero(seen)} - {None}
        return ~seen & [group not in seen_groups for group in support.groups]
