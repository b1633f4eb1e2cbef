"""Plain batches, which are episodes with no support."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fewvit_episodes.sampler import Draw, SamplingError, positions


class BatchSampler:
    """`sampler[i]` is batch i. Each epoch is a fresh seeded shuffle, and drops its remainder."""

    def __init__(self, labels: Sequence[str], size: int, *, seed: int = 0) -> None:
        if size < 1 or not len(labels):
            raise SamplingError("a batch needs at least one image")
        self._labels, self._seed = labels, seed
        self._size = min(size, len(labels))
        self._epoch, self._order = -1, np.empty(0, dtype=int)

    def __getitem__(self, batch: int) -> Draw:
        epoch, step = divmod(batch, len(self._labels) // self._size)
        if epoch != self._epoch:
            self._order = self._shuffle(np.random.default_rng([self._seed, epoch]))
            self._epoch = epoch
        query = self._order[step * self._size : (step + 1) * self._size]
        classes, local = np.unique([self._labels[i] for i in query], return_inverse=True)
        return Draw(tuple(classes.tolist()), query[:0], local[:0], query, local)

    def _shuffle(self, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(len(self._labels))


class PairSampler(BatchSampler):
    """Batches made of same-label pairs, for losses that compare images. No image repeats."""

    def __init__(self, labels: Sequence[str], size: int, *, seed: int = 0) -> None:
        if size < 4 or len(set(labels)) == len(labels):
            raise SamplingError("pairs need a batch of 4 or more, and a class with two images")
        super().__init__(labels, size - size % 2, seed=seed)
        self._members = list(positions(labels).values())

    def _shuffle(self, rng: np.random.Generator) -> np.ndarray:
        shuffled = [rng.permutation(members) for members in self._members]
        spare = rng.permutation(np.array([row[-1] for row in shuffled if len(row) % 2], dtype=int))
        even = len(spare) // 2 * 2
        pairs = np.concatenate([row[: len(row) // 2 * 2] for row in shuffled] + [spare[:even]])
        return np.append(rng.permutation(pairs.reshape(-1, 2)), spare[even:])
