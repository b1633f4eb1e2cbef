"""Whether training helped, from the same held-out images before and after."""

from typing import Any

import numpy as np
from scipy.special import stdtrit

from fewvit.training.checkpoint import Run


def summarise(run: Run, validation: str | None) -> dict[str, Any]:
    interval = gain_interval(run.before_scores, run.best_scores) if run.before_scores else None
    return {
        "episodes": run.episode,
        "seconds": round(run.seconds, 1),
        "before": run.before,
        "after": run.best,
        "gain_interval": interval,
        "verdict": _verdict(run, validation, interval),
    }


def gain_interval(before: list[float], after: list[float]) -> list[float]:
    """Return the paired 95% interval of the gain, from each image's two scores.

    The spread counts one more image that changed, or a few that all improved would prove a gain.
    """
    gains = np.subtract(after, before)
    count, mean = len(gains), gains.mean()
    freedom = max(count - 1, 1)
    margin = stdtrit(freedom, 0.975) * np.sqrt(
        (np.square(gains - mean).sum() + 1) / freedom / count
    )
    return np.clip([mean - margin, mean + margin], -1, 1).tolist()


def _verdict(run: Run, validation: str | None, interval: list[float] | None) -> str:
    if run.before is None or run.best is None:
        return "Nothing was held out, so there is no verdict. The last weights are kept."
    figures = f"Accuracy on {validation}: {run.before:.1%} before, {run.best:.1%} after"
    if not run.best_episode:
        return f"{figures}. Training did not help, so the starting weights are kept."
    outcome = "helped" if interval and interval[0] > 0 else "made no measurable difference"
    if interval:
        low, high = (f"{100 * end:+.1f}" for end in interval)
        figures += f" (a gain of {low} to {high} points, at 95%)"
    return f"{figures}. Training {outcome}; the weights of episode {run.best_episode} are kept."
