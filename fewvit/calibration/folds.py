"""Which photos may be held out, and dealing them into folds that split no group."""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fewvit.arrays import unit
from fewvit.heads.support import Support
from fewvit.images.decoding import short
from fewvit_episodes.sampler import group_keys, positions

FOLDS = 5
FEWEST_MATES = 2


class Fold(NamedTuple):
    """Rows of a support. Those that are `judged` are among those `hidden` from the head."""

    judged: list[int]
    hidden: list[int]


def deal_folds(
    support: Support, most: int, enough: int, among: np.ndarray | None = None
) -> list[Fold]:
    """Deal up to `most` rows, or of those `among` a mask. Keep folds until they judge `enough`."""
    folds = [Fold([], []) for _ in range(FOLDS)]
    dealt: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(FOLDS, int))  # By class.
    for rows in _groups(support, among):
        classes = support.classes[rows].tolist()
        emptiest = np.sum([dealt[number] for number in set(classes)], axis=0).argmin()
        for number in classes:
            dealt[number][emptiest] += 1
        folds[emptiest].judged.extend(rows[:most])
        folds[emptiest].hidden.extend(rows)
        if (most := most - len(rows)) <= 0:
            break
    kept: list[Fold] = []
    for fold in (made_fair(support, fold) for fold in folds):
        if fold.judged and sum(len(earlier.judged) for earlier in kept) < enough:
            kept.append(fold)
    return kept


def made_fair(support: Support, fold: Fold) -> Fold:
    """Hide whole groups, but give back the photos of any class that would be left with none."""
    if support.groups is not None:
        keys = group_keys(len(support.classes), support.groups)
        hidden = {keys[row] for row in fold.hidden}
        fold = Fold(fold.judged, [row for row, key in enumerate(keys) if key in hidden])
    taken = Counter(support.classes[fold.hidden].tolist())
    emptied = {number for number, count in taken.items() if count == len(support.rows_of(number))}
    return Fold(*([row for row in rows if support.classes[row] not in emptied] for rows in fold))


def without_closest_mates(support: Support, fold: Fold) -> Fold:
    """Hide each judged photo's closest classmate too, if its class keeps two others."""
    hidden = list(fold.hidden)
    for number, places in positions(support.classes[fold.judged].tolist()).items():
        own = [fold.judged[place] for place in places]
        mates = sorted(set(support.rows_of(number).tolist()).difference(fold.hidden))
        directions, taken = unit(support.vectors[mates]), np.zeros(len(mates), bool)
        for row in own[: max(0, len(mates) - FEWEST_MATES)]:
            closest = np.where(taken, -np.inf, directions @ support.vectors[row]).argmax()
            taken[closest] = True
            hidden.append(mates[closest])
    return Fold(fold.judged, hidden)


def can_be_held_out(support: Support) -> np.ndarray:
    """Mark the photos whose class has another outside their group."""
    if support.groups is None:
        return np.bincount(support.classes)[support.classes] > 1
    keys = group_keys(len(support.classes), support.groups)
    pairs = set(zip(support.classes.tolist(), keys, strict=True))
    return np.bincount([number for number, _ in pairs])[support.classes] > 1


def dealing_order(support: Support) -> list[int]:
    """Read backwards, hashes are a fixed shuffle that is unrelated to the support's order."""
    return sorted(range(len(support.classes)), key=lambda row: support.hashes[row][::-1])


def _groups(support: Support, among: np.ndarray | None) -> Iterable[list[int]]:
    eligible = can_be_held_out(support) & (True if among is None else among)
    rows = [row for row in dealing_order(support) if eligible[row]]
    if support.groups is None:
        return ([row] for row in rows)
    keys: Sequence[Hashable] = group_keys(len(eligible), support.groups)
    return ([rows[i] for i in places] for places in positions(keys[row] for row in rows).values())


@dataclass(frozen=True)
class Trial:
    """A tuning that was kept from some photos, so that those can stand for later ones."""

    photos: list[str]  # Short hashes.
    held_out: np.ndarray  # (photos,), booleans
    tuned: np.ndarray  # (photos, width): the tuned encoder's vectors under this trial's weights
    columns: slice  # Where those lie in the ensemble's.

    def applied_to(self, support: Support) -> tuple[Support, np.ndarray]:
        """Return the support as this trial's weights see it, and a mask of what they have not.

        The weights are gone, so a photo that came later keeps the embedding that it has.
        """
        change, places = self._change(support.hashes, support.vectors)
        views = None if support.views is None else support.views + change[:, None]
        if pile := support.pile:
            pile = replace(pile, vectors=pile.vectors + self._change(pile.hashes, pile.vectors)[0])
        seen_so = replace(support, vectors=support.vectors + change, views=views, pile=pile)
        return seen_so, (places >= 0) & self.held_out[places]

    def _change(self, hashes: Sequence[str], vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what to add to some photos' vectors, and their places in this trial, or -1."""
        known = {content: place for place, content in enumerate(self.photos)}
        places = np.array([known.get(short(content), -1) for content in hashes])
        rows, change = np.flatnonzero(places >= 0), np.zeros_like(vectors)
        change[rows, self.columns] = self.tuned[places[rows]] - vectors[rows, self.columns]
        return change, places

    def of_only(self, photos: Container[str]) -> "Trial":
        rows = [row for row, content in enumerate(self.photos) if content in photos]
        kept = [self.photos[row] for row in rows]
        return Trial(kept, self.held_out[rows], self.tuned[rows], self.columns)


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
