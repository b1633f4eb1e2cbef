"""A coreset: few patches, such that every other lies near one of them.

It is the greedy k-centre choice of PatchCore (Roth et al., 2022), many patches at a step.
"""

import numpy as np

from fewvit.answering.inspecting import patch_distances
from fewvit.encoders.inspector import directions_of

CANDIDATES, STEP = 512, 128


def coreset(
    codes: np.ndarray, most: int, near_enough: float, distances: np.ndarray | None = None
) -> tuple[np.ndarray, float]:
    """Return the chosen rows, and the farthest that any other lies from them.

    `distances` say how far each lies from what has been chosen before.
    """
    directions, chosen = directions_of(codes), list[int]()
    gaps = np.full(len(codes), 2, np.float32) if distances is None else distances
    while len(chosen) < most and gaps.max(initial=0) > near_enough:
        # At the start all are equally far, so these are spread over the photos.
        shuffled = np.random.default_rng(len(chosen)).permutation(len(gaps))
        farthest = shuffled[np.argsort(-gaps[shuffled], kind="stable")[:CANDIDATES]]
        count = min(STEP, most - len(chosen))
        new = farthest[_apart(directions[farthest], gaps[farthest], count, near_enough)]
        gaps = np.minimum(gaps, 1 - (directions @ directions[new].T).max(1))
        chosen += new.tolist()
    return np.array(chosen, int), float(gaps.max(initial=0))


def _apart(directions: np.ndarray, gaps: np.ndarray, most: int, near_enough: float) -> list[int]:
    """Take the farthest in turn, until patches that are no candidates might be farther."""
    between, chosen = 1 - directions @ directions.T, list[int]()
    floor = max(near_enough, 0.9 * min(gaps[-1], np.median(between)))
    while not chosen or (len(chosen) < most and gaps.max() > floor):
        chosen.append(row := int(gaps.argmax()))
        gaps = np.minimum(gaps, between[row])
    return chosen


def novel(codes: np.ndarray, memory: np.ndarray, beyond: float) -> np.ndarray:
    """Return the rows that a memory needs, so that none of these lies `beyond` a distance.

    The farthest is always among them.
    """
    distances = patch_distances(codes, memory)
    return np.union1d(distances.argmax(), coreset(codes, len(codes), beyond, distances)[0])
