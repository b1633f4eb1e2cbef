"""N-way K-shot Q-query episodes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

ATTEMPTS = 30
Key = TypeVar("Key", bound=Hashable)


class SamplingError(ValueError):
    """The labels cannot supply what was asked for."""


class Draw(NamedTuple):
    """One episode. `support` and `query` index the sampler's labels; `*_labels` index `classes`."""

    classes: tuple[str, ...]
    support: np.ndarray
    support_labels: np.ndarray
    query: np.ndarray
    query_labels: np.ndarray


def positions(keys: Iterable[Key]) -> dict[Key, list[int]]:
    """Return where each key occurs."""
    found = defaultdict(list)
    for position, key in enumerate(keys):
        found[key].append(position)
    return dict(found)


def group_keys(count: int, groups: Sequence[str | None] | None) -> list[Hashable]:
    """Return a group for each image. One that has none is a group by itself."""
    return [i if groups is None or groups[i] is None else groups[i] for i in range(count)]


def too_small(
    labels: Sequence[str],
    shots: int,
    queries: int,
    groups: Sequence[str | None] | None = None,
    is_query: Sequence[bool] | None = None,
) -> list[str]:
    """Name the classes that cannot fill both the support and the query from separate groups."""
    if is_query is not None:
        sizes = Counter(zip(labels, is_query, strict=True))
        return sorted({c for c in labels if sizes[c, False] < shots or sizes[c, True] < queries})
    keys = group_keys(len(labels), groups)
    names = []
    for name, members in sorted(positions(labels).items()):
        reachable = 1  # Bit n is set when some groups hold n images between them.
        for size in Counter(keys[i] for i in members).values():
            reachable |= reachable << size
        if not any(reachable >> n & 1 for n in range(shots, len(members) - queries + 1)):
            names.append(name)
    return names


def _apportion(total: int, shares: np.ndarray) -> np.ndarray:
    """Round the shares of a total to whole numbers, by largest remainder."""
    counts, remainders = np.divmod(total * shares, 1)
    counts[np.argsort(-remainders)[: total - int(counts.sum())]] += 1
    return counts.astype(int)


class EpisodeSampler:
    """`sampler[i]` is episode i. It depends on the seed and i alone, so any worker can draw it.

    `ways` and `shots` are a number or an inclusive (low, high) range, drawn once an episode.
    Support and query share no image and no group. `skipped` names the classes that are too small.

    With `imbalance`, the classes' shares of the queries follow a Dirichlet of that concentration:
    lower is more uneven. An episode has fewer queries where a class cannot fill its share.

    `is_query` says for each image which side it always takes. That leaves `groups` nothing to do.
    """

    def __init__(
        self,
        labels: Sequence[str],
        ways: int | tuple[int, int],
        shots: int | tuple[int, int],
        queries: int,
        *,
        groups: Sequence[str | None] | None = None,
        seed: int = 0,
        imbalance: float | None = None,
        is_query: Sequence[bool] | None = None,
    ) -> None:
        self._ways = (ways, ways) if isinstance(ways, int) else ways
        self._shots = (shots, shots) if isinstance(shots, int) else shots
        self._queries, self._seed, self._imbalance = queries, seed, imbalance
        if imbalance is not None and not 0 < imbalance < np.inf:
            raise SamplingError("imbalance must be a number above 0")
        is_sound = 1 <= self._ways[0] <= self._ways[1] and 0 <= self._shots[0] <= self._shots[1]
        if queries < 1 or not is_sound:
            raise SamplingError("ways and queries must each be at least 1, and shots at least 0")
        self.skipped = too_small(labels, self._shots[1], queries, groups, is_query)
        members = positions(labels)
        self.classes = sorted(members.keys() - set(self.skipped))
        if len(self.classes) < self._ways[1]:
            raise SamplingError(
                f"{self._ways[1]}-way episodes need {self._ways[1]} classes of at least "
                f"{self._shots[1] + queries} images, but there are {len(self.classes)}"
            )
        self._members = [np.array(members[name]) for name in self.classes]
        keys, self._images = group_keys(len(labels), groups), len(labels)
        self._groups = keys if len(set(keys)) < len(keys) else None
        self._fixed_sides: dict[Hashable, bool] = {}  # Whether a group is in the support.
        if is_query is not None:
            self._groups = ["query" if each else "support" for each in is_query]
            self._fixed_sides = {"support": True, "query": False}

    def __getitem__(self, episode: int) -> Draw:
        rng = np.random.default_rng([self._seed, episode])
        ways, shots = (
            low if low == high else int(rng.integers(low, high + 1))
            for low, high in (self._ways, self._shots)
        )
        if self._groups is None:
            chosen = rng.choice(len(self.classes), ways, replace=False).tolist()
            need = shots + self._queries
            rows = [rng.permutation(self._members[c])[:need] for c in chosen]
        else:
            chosen, rows = self._draw_grouped(rng, self._groups, ways, shots)
        table, local = np.array(rows), np.arange(ways)
        draw = Draw(
            tuple(self.classes[c] for c in chosen),
            table[:, :shots].ravel(),
            local.repeat(shots),
            table[:, shots:].ravel(),
            local.repeat(self._queries),
        )
        return self._unbalanced(rng, draw, chosen, self._imbalance) if self._imbalance else draw

    def _unbalanced(
        self, rng: np.random.Generator, draw: Draw, chosen: list[int], concentration: float
    ) -> Draw:
        """Draw the queries again, from all the images that the support leaves free."""
        groups = self._groups or range(self._images)
        taken = {groups[i] for i in draw.support}
        taken |= {group for group, in_support in self._fixed_sides.items() if in_support}
        pools = [[i for i in self._members[c] if groups[i] not in taken] for c in chosen]
        shares = rng.dirichlet(np.full(len(chosen), concentration))
        room = np.array([len(pool) for pool in pools]) / shares.clip(min=1e-9)
        counts = _apportion(min(len(draw.query), int(room.min() + 1e-9)), shares)
        queries = [rng.permutation(pool)[:n] for pool, n in zip(pools, counts, strict=True)]
        labels = np.arange(len(chosen)).repeat([len(own) for own in queries])
        return draw._replace(query=np.concatenate(queries), query_labels=labels)

    def _draw_grouped(
        self, rng: np.random.Generator, groups: list[Hashable], ways: int, shots: int
    ) -> tuple[list[int], list[np.ndarray]]:
        for _ in range(ATTEMPTS):
            # A group may span classes, so it keeps its side for the whole episode.
            in_support = dict(self._fixed_sides)
            rows = {}
            for c in rng.permutation(len(self.classes)).tolist():
                row = self._divide(rng, self._members[c], groups, in_support, shots)
                if row is not None:
                    rows[c] = row
                if len(rows) == ways:
                    return list(rows), list(rows.values())
        raise SamplingError(
            f"the groups leave no {ways}-way {shots}-shot episode with separate support and query"
        )

    def _divide(
        self,
        rng: np.random.Generator,
        members: np.ndarray,
        groups: list[Hashable],
        in_support: dict[Hashable, bool],
        shots: int,
    ) -> np.ndarray | None:
        """Return one class's support images and then its queries, and record their sides."""
        for _ in range(ATTEMPTS):
            order = rng.permutation(members)
            support: list[int] = []
            query: list[int] = []
            by_group = positions(groups[i] for i in order)
            for group in sorted(by_group, key=lambda group: group not in in_support):
                side = support if in_support.get(group, len(support) < shots) else query
                side.extend(order[by_group[group]])
            if len(support) >= shots and len(query) >= self._queries:
                support, query = support[:shots], rng.permutation(query)[: self._queries].tolist()
                in_support.update({groups[i]: True for i in support})
                in_support.update({groups[i]: False for i in query})
                return np.array(support + query)
        return None
