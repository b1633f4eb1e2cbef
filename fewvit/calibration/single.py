"""A rough calibration where no photo can be held out, as with one photo per class.

A later photo lies at least as close to its own class as the classes' photos lie to each other. So
those distances bound what is known. Extra views show how far the same photo can move.
"""

import numpy as np

from fewvit.arrays import in_blocks, unit
from fewvit.calibration.calibration import MOST_IMAGES, Calibration
from fewvit.heads.support import Support
from fewvit.images.views import USUAL_VIEWS

DEVIATIONS = 1.3  # Nine in ten photos of a missing class would lie within so many.
LEAST_SPREAD = 0.2  # Of the mean distance. Two or three classes show too little of it.
VIEW_REACH = 5  # No later photo is expected to lie farther than so many times a view does.
# The temperature, as a share of the memory's lead. With views, it is so much of the share that
# their distance is of that between classes.
USUAL_SOFTNESS, VIEW_SOFTNESS, SOFTNESS_RANGE = 0.12, 0.25, (0.06, 0.25)
WITH_PILE = 0.7  # Later photos lie closer to class means that a pile has shaped.
SCORES_AT_ONCE = 2**23


def calibrate_on_singles(support: Support, lead: float, keep: float) -> Calibration:
    """`lead` is how large the memory's logits are: see `lead_of`."""
    if not (reach := reach_of(support)):
        return Calibration(keep=keep)
    softness = USUAL_SOFTNESS
    if lead and (moved := _to_own_views(support)):
        directions = unit(support.vectors[:MOST_IMAGES])
        classes = support.classes[:MOST_IMAGES]
        apart = 1 - (directions @ directions.T)[classes[:, None] != classes]
        softness = float(np.clip(VIEW_SOFTNESS * moved / apart.mean(), *SOFTNESS_RANGE))
    temperature = softness * lead * (WITH_PILE if support.pile else 1) or 1.0
    return Calibration("single", len(support.classes), temperature, "image", keep, 1 - reach)


def reach_of(support: Support) -> float | None:
    """Return the cosine distance from the nearest enrolled photo, within which one seems known."""
    bounds = [VIEW_REACH * _to_own_views(support)]
    if support.photographed > 1:
        some = slice(MOST_IMAGES)
        sides = support.classes[some], support.classes
        distances = 1 - closest_cosines(support.vectors[some], support.vectors, sides)
        spread = max(distances.std(ddof=1), LEAST_SPREAD * distances.mean())
        bounds.append(float(distances.mean() + DEVIATIONS * spread))
    return min((bound for bound in bounds if bound > 0), default=None)


def closest_cosines(
    queries: np.ndarray, points: np.ndarray, classes: tuple[np.ndarray, np.ndarray] | None = None
) -> np.ndarray:
    """Return each query's highest. Given both sides' `classes`, it skips the query's own."""
    directions, closest = unit(points), np.empty(len(queries))
    for rows in in_blocks(np.arange(len(queries)), max(1, SCORES_AT_ONCE // len(points))):
        cosines = unit(queries[rows]) @ directions.T
        if classes:
            cosines[classes[0][rows, None] == classes[1]] = -1
        closest[rows] = cosines.max(1)
    return closest


def _to_own_views(support: Support) -> float:
    """Return the mean cosine distance, or 0 without views. Those of `--any-angle` do not count."""
    if support.views is None:
        return 0.0
    views = unit(support.views[:MOST_IMAGES, :USUAL_VIEWS])
    return float(1 - np.einsum("pvw,pw->pv", views, unit(support.vectors[:MOST_IMAGES])).mean())
