"""Which photos of an unlabelled pile are worth learning from."""

from collections.abc import Sequence

import numpy as np

from fewvit.arrays import in_blocks, unit
from fewvit.calibration.holdout import NEAR_COPY
from fewvit.calibration.single import closest_cosines, reach_of
from fewvit.heads.support import Pile, Support

FEWEST_PHOTOS = 10  # And at least one for each class.
MOST_PHOTOS, MOST_A_CLASS = 3000, 20  # Whichever allows more. Every edit learns from them again.
MOST_SCORES = 2**24  # Photos times classes.
LEEWAY = 0.04  # Beyond the `reach`, since unusual photos of a class teach the most.
AXES, AXES_A_CLASS, MOST_AXES = 96, 2, 384
SAMPLE = 1000  # Photos that the axes are found from.
AT_ONCE = 512


def sifted(
    support: Support, hashes: Sequence[str], vectors: np.ndarray, probes: Sequence[np.ndarray] = ()
) -> Pile | None:
    """Leave out strangers, and near-copies of each other or of any photo that has a label.

    Such a copy would vouch for its original when that is tested. None means too few are left.
    """
    classes = support.photographed
    if classes < 2 or not len(hashes):
        return None
    most = min(max(MOST_PHOTOS, MOST_A_CLASS * classes), MOST_SCORES // classes)
    rows = np.argsort(np.array(hashes))  # A fixed shuffle.
    reach = reach_of(support) or 0.0
    distances = 1 - closest_cosines(vectors, support.vectors)[rows]
    rows = rows[distances <= reach + min(reach, LEEWAY)][: 2 * most]
    rows = rows[~_are_copies(vectors[rows], np.vstack([support.vectors, *probes]))][:most]
    if len(rows) < max(FEWEST_PHOTOS, classes):
        return None
    sample = unit(np.vstack([vectors[rows[:SAMPLE]], support.vectors[:SAMPLE]]))
    count = min(max(AXES, AXES_A_CLASS * classes), MOST_AXES)
    return Pile(vectors[rows], [hashes[row] for row in rows], *_principal_axes(sample, count))


def _are_copies(vectors: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Mark those that repeat a labelled photo, or an earlier one of themselves."""
    centre = np.vstack([vectors, labelled[:SAMPLE]]).mean(0)
    around = unit(vectors - centre)
    closest = closest_cosines(around, labelled - centre)
    for rows in in_blocks(np.arange(len(around)), AT_ONCE):
        cosines = np.tril(around[rows] @ around[: rows[-1] + 1].T, rows[0] - 1)
        closest[rows] = np.maximum(closest[rows], cosines.max(1))
    return closest > NEAR_COPY


def _principal_axes(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the points' centre, and as columns the directions in which they vary most."""
    centred = points - (centre := points.mean(0))
    values, vectors = np.linalg.eigh(centred @ centred.T)
    kept = np.flatnonzero(values >= 1e-6 * values[-1])[-count:]
    return centre, unit(vectors[:, kept].T @ centred).T
