"""Runs of the training loop over one pool of photos. Each starts from the untuned weights."""

import copy
import time
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fewvit.backbone.create import create_backbone
from fewvit.errors import FewvitError
from fewvit.heads.registry import HeadSpec
from fewvit.models.branch import Branch
from fewvit.models.model import Model, device_of, preprocess_of
from fewvit.settings import Settings
from fewvit.system.ranks import Ranks
from fewvit.training import checkpoint
from fewvit.training.budget import Budget
from fewvit.training.feed import SparseFeed, make_feed
from fewvit.training.harm import without_harm
from fewvit.training.loop import Loop, learns_nothing
from fewvit.training.photos import decode
from fewvit.training.plan import Plan
from fewvit.training.step import Step
from fewvit.training.tuning.classifier import Classifier
from fewvit.training.tuning.pool import Pool
from fewvit_episodes import BatchSampler

# Longer runs forget more than they learn.
EPOCHS = 7
FEWEST_STEPS = 60


class Tuner:
    """It trains a copy of the model's backbone, or another if the `settings` name one."""

    def __init__(
        self, untuned: Model, settings: Settings, chosen: Collection[str], pool: Pool, folder: Path
    ) -> None:
        if not (settings.train_blocks and settings.lr):
            raise learns_nothing("the backbone is frozen")
        photos = decode(pool.examples, [], preprocess_of(untuned), folder)
        if photos.hashes != dict(enumerate(pool.support.hashes)):
            raise FewvitError("Some photos changed while they were being read. Try again.")
        settings = without_harm(settings, chosen, photos, photos.own)
        self._is_copy = settings.backbone == untuned.settings.backbone
        backbone = copy.deepcopy(untuned.backbone) if self._is_copy else create_backbone(settings)
        backbone.unfreeze(settings.train_blocks)
        head, spec = Classifier(pool.labels, backbone.width), HeadSpec("classifier", "fewvit", {})
        self._model = Model(settings, spec, pool.labels, backbone, head).to(device_of(untuned))
        self._feed = make_feed(self._model, photos.pixels, folder, SparseFeed)
        self._numbers, self._folder = np.arange(len(pool.examples)), folder
        self._step = Step(self._model, self._feed, self._feed.plain(self._numbers[:1]))
        self._labels = [example.label for example in pool.examples]
        self._start, self._embeddings = self.weights(), self.embed()
        self.width = backbone.width

    def train(self, among: np.ndarray, run: checkpoint.Run, seconds: float, title: str) -> None:
        """Train on the photos of a mask, for as long as it takes or as `seconds` allow."""
        model, rows = self._model, self._numbers[among]
        settings, labels = model.settings, [self._labels[row] for row in rows]
        self.load(self._start)
        assert isinstance(model.head, Classifier)
        model.head.start_at_means(self._embeddings[rows], labels)
        sampler = BatchSampler(labels, settings.batch, seed=settings.seed)
        plan = Plan(settings, rows, rows[:0], sampler, rows)
        steps = max(FEWEST_STEPS, EPOCHS * len(rows) // settings.batch)
        budget = Budget(time.monotonic(), steps, seconds)
        with torch.random.fork_rng(devices=[]):
            Loop(run, plan, self._feed, self._step, None, self._folder, Ranks(), budget).train(
                title
            )

    def embed(self) -> Tensor:
        return self._step.embed_plain(self._numbers).cpu()

    def weights(self) -> dict[str, Tensor]:
        return checkpoint.changing_state(self._model)

    def load(self, weights: dict[str, Tensor]) -> None:
        self._model.load_state_dict(self._model.state_dict() | weights)

    def into_branch(self, weight: float) -> Branch:
        """Give up the backbone as it is now."""
        backbone = self._model.backbone.cpu()
        backbone.fuse_attention(True)
        return Branch(backbone, self._model.settings, backbone.frozen * self._is_copy, weight)
