"""The trials and the final run of a tuning, and the mean of their weights."""

import time

import numpy as np
import torch

from fewvit.errors import log, plural
from fewvit.system.arrays import unit
from fewvit.training.tuning.tuner import Tuner
from fewvit.training.tuning.workspace import Workspace

TRAINING_SHARE = 0.85  # Of a run's time. The rest embeds the photos, and saves.
FINAL = "Final run"
SUM = "sum of "  # Before a weight's name.


class Runs:
    """They share the time evenly. One that has finished is not repeated."""

    def __init__(self, tuner: Tuner, work: Workspace, seconds: float, trials: int) -> None:
        self._tuner, self._work, self._seconds, self._trials = tuner, work, seconds, trials

    def trial(self, number: int, among: np.ndarray) -> np.ndarray:
        """Return every photo's embedding, of length 1, after training on those `among` a mask."""
        title = f"Trial {number + 1} of {self._trials}"
        if title not in self._work.results:
            began = self._train(title, among, runs_left=self._trials - number + 1)
            self._record(title, self._tuner.embed(), began)
        return unit(self._work.results[title].numpy())

    def final(self, among: np.ndarray) -> None:
        """Leave the tuner with the mean of every run's weights, which beats any one of them."""
        if FINAL not in self._work.results:
            began = self._train(FINAL, among, runs_left=1)
            self._record(FINAL, torch.empty(0), began)
        sums, runs = self._work.results, self._trials + 1
        self._tuner.load({name: sums[SUM + name] / runs for name in self._tuner.weights()})

    def _train(self, title: str, among: np.ndarray, runs_left: int) -> float:
        """Return when the run would have begun, had nothing interrupted it."""
        run = self._work.run_for(title)
        began = time.monotonic() - run.seconds
        log.info(f"{title}, on {plural(int(among.sum()), 'photo')}.")
        seconds = TRAINING_SHARE * (self._seconds - self._work.seconds) / runs_left
        self._tuner.train(among, run, seconds, title)
        return began

    def _record(self, title: str, embeddings: torch.Tensor, began: float) -> None:
        sums = {
            SUM + name: weight + self._work.results.get(SUM + name, 0)
            for name, weight in self._tuner.weights().items()
        }
        self._work.record({title: embeddings, **sums}, time.monotonic() - began)
