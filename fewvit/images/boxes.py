"""Boxes as arrays: each row is a left, a top, a right and a bottom."""

from typing import NamedTuple

import numpy as np

from fewvit.images.sources import Box

SAME_OBJECT = 0.5  # Two boxes that overlap by more are taken for one object.
VOTING = 0.6  # A box has a say in the edges of those that it overlaps by more.


class Found(NamedTuple):
    """Boxes, and how likely each is to hold an object."""

    boxes: np.ndarray
    scores: np.ndarray

    def where(self, rows: np.ndarray) -> "Found":
        return Found(self.boxes[rows], self.scores[rows])

    @classmethod
    def joined(cls, parts: list["Found"]) -> "Found":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def as_array(boxes: list[Box]) -> np.ndarray:
    return np.array(boxes, float).reshape(-1, 4)


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(-1)


def centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def shared_areas(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    starts = np.maximum(some[:, None, :2], others[:, :2])
    ends = np.minimum(some[:, None, 2:], others[:, 2:])
    return (ends - starts).clip(min=0).prod(-1)


def overlaps(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the intersection over the union of every pair: (some, others)."""
    shared = shared_areas(some, others)
    return shared / (areas(some)[:, None] + areas(others) - shared).clip(min=1e-9)


def one_per_object(found: Found, most: int) -> Found:
    """Suppress all but the best box of each object, whose edges the others vote on.

    This is the box voting of Gidaris and Komodakis (2015). The best come first.
    """
    boxes, scores = found.where(np.argsort(-found.scores, kind="stable"))
    is_open, kept, voted = np.ones(len(boxes), bool), list[int](), []
    while is_open.any() and len(kept) < most:
        kept.append(best := int(is_open.argmax()))
        (overlap,) = overlaps(boxes[[best]], boxes)
        overlap[best] = 1  # Even if it has no area.
        voters = is_open & (overlap > VOTING)
        voted.append(np.average(boxes[voters], axis=0, weights=scores[voters]))
        is_open &= overlap <= SAME_OBJECT
    return Found(np.reshape(voted, (-1, 4)), scores[kept])
