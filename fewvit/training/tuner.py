"""Tuning: runs of the training loop over one pool of photos, each from the untuned weights.

A run trains the last blocks under a cosine classifier that starts at the class means, on a random
half of each image's patches. Whole blocks learn more here than norms or low-rank adapters do.
"""

import copy
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from fewvit.arrays import unit
from fewvit.datasets.examples import Example
from fewvit.errors import FewvitError, log, plural
from fewvit.files import PARTIAL
from fewvit.heads.contract import Head
from fewvit.heads.records import Episode
from fewvit.heads.registry import PLAIN
from fewvit.networks.model import Model
from fewvit.networks.sources import create_backbone
from fewvit.outputs import TUNING, work_beside
from fewvit.ranks import Ranks
from fewvit.settings import SCRATCH_BACKBONES, TRAINING_SETTINGS, Settings, resolve
from fewvit.training import checkpoint
from fewvit.training.augment import without_harm
from fewvit.training.budget import Budget
from fewvit.training.feed import SparseFeed, make_feed
from fewvit.training.loop import Loop, learns_nothing
from fewvit.training.photos import decode
from fewvit.training.plan import Plan
from fewvit.training.step import Step
from fewvit_episodes import BatchSampler

FROM_SCRATCH = {"train_blocks": "all", "lr": 1e-3}
DEFAULTS = {"minutes": 5.0, "train_blocks": 5, "lr": 6e-5, "mirror": False, "sampling": "batches"}
EPISODE_SETTINGS = {
    "ways",
    "shots",
    "queries",
    "turns",
    "test_turns",
    "join",
    "sampling",
    "episodes",
}
TUNING_SETTINGS = TRAINING_SETTINGS - EPISODE_SETTINGS - {"split", "val_share", "validations"}
# Longer runs forget more than they learn.
EPOCHS = 7
FEWEST_STEPS = 60
SCALE = 16.0
SMOOTHING = 0.1
TRAINING_SHARE = 0.85  # Of a run's time. The rest embeds the photos, and saves.
FINAL = "Final run"
SUM = "sum of "  # Before a weight's name.
FINISHED = "finished.safetensors"

Labels = Sequence[str | None]  # One for each photo. None keeps it out of a run.


def tuning_settings(base: Model, backbone: str | None, chosen: Mapping[str, Any]) -> Settings:
    """A network that has learned nothing yet starts from the rates of a scratch network."""
    network = base.settings.for_other(backbone)
    is_blank = network["backbone"] in SCRATCH_BACKBONES and not base.trained_on
    return resolve(DEFAULTS, FROM_SCRATCH if is_blank else {}, network, chosen)


class Tuner:
    """It trains a copy of the model's backbone, or another if the `settings` name one."""

    def __init__(
        self,
        untuned: Model,
        settings: Settings,
        chosen: Collection[str],
        examples: Sequence[Example],
        hashes: Sequence[str],
        folder: Path,
    ) -> None:
        if not (settings.train_blocks and settings.lr):
            raise learns_nothing("the backbone is frozen")
        photos = decode(examples, [], untuned.preprocess, folder)
        if photos.hashes != dict(enumerate(hashes)):
            raise FewvitError("Some photos changed while they were being read. Try again.")
        labelled = [number for number, example in enumerate(examples) if example.label]
        settings = without_harm(settings, chosen, photos, labelled)
        self._is_copy = settings.backbone == untuned.settings.backbone
        backbone = copy.deepcopy(untuned.backbone) if self._is_copy else create_backbone(settings)
        backbone.unfreeze(settings.train_blocks)
        head = Classifier(sorted({e.label for e in examples if e.label}), backbone.width)
        self._model = Model(settings, PLAIN, [], backbone, head).to(untuned.device)
        self._feed = make_feed(self._model, photos.pixels, folder, SparseFeed)
        self._numbers, self._folder = np.arange(len(examples)), folder
        self._step = Step(self._model, self._feed, self._feed.plain(self._numbers[:1]))
        self._start, self._embeddings = self.weights(), self.embed()
        self.width = backbone.width

    def train(self, given: Labels, run: checkpoint.Run, seconds: float, title: str) -> None:
        """Train on the photos that have a label, for as long as it takes or `seconds` allow."""
        model, rows = self._model, np.flatnonzero([label is not None for label in given])
        settings, labels = model.settings, [label for label in given if label is not None]
        self.load(self._start)
        assert isinstance(model.head, Classifier)
        model.head.start_at_means(self._embeddings[rows], labels)
        sampler = BatchSampler(labels, settings.batch, seed=settings.seed)
        plan = Plan(settings, rows, rows[:0], sampler, rows)
        steps = max(FEWEST_STEPS, EPOCHS * len(rows) // settings.batch)
        budget = Budget(time.monotonic(), steps, seconds)
        Loop(run, plan, self._feed, self._step, None, self._folder, Ranks(), budget).train(title)

    def embed(self) -> Tensor:
        return self._step.embed_plain(self._numbers).cpu()

    def weights(self) -> dict[str, Tensor]:
        return checkpoint.changing_state(self._model)

    def load(self, weights: dict[str, Tensor]) -> None:
        self._model.load_state_dict(self._model.state_dict() | weights)

    def into_model(self) -> Model:
        """Give up the backbone as it is now. A copy keeps only the blocks that differ."""
        backbone = self._model.backbone.cpu()
        backbone.fuse_attention(True)
        if self._is_copy and backbone.frozen:
            backbone.drop_trunk(backbone.frozen)
        return Model(self._model.settings, PLAIN, [], backbone)


class Classifier(Head):
    """Cosines between centred embeddings and one vector for each class."""

    centre: Tensor

    def __init__(self, labels: Sequence[str], width: int) -> None:
        super().__init__()
        self._numbers = {label: number for number, label in enumerate(labels)}
        self.weight = nn.Parameter(torch.zeros(len(labels), width))
        self.register_buffer("centre", torch.zeros(width))

    @torch.no_grad()
    def start_at_means(self, embeddings: Tensor, labels: Sequence[str]) -> None:
        """From a random start, the first steps would undo what the backbone knows."""
        self.centre.copy_(embeddings.mean(0))
        sums = torch.zeros_like(self.weight)
        sums.index_add_(0, self._targets(labels), embeddings.to(sums) - self.centre)
        self.weight.copy_(normalize(sums))

    def loss(self, episode: Episode) -> Tensor:
        cosines = normalize(episode.query - self.centre) @ normalize(self.weight).T
        targets = self._targets(episode.classes)[episode.query_labels]
        return cross_entropy(SCALE * cosines, targets, label_smoothing=SMOOTHING)

    def _targets(self, labels: Sequence[str]) -> Tensor:
        numbers = torch.tensor([self._numbers[label] for label in labels])
        return numbers.to(self.weight.device, non_blocking=True)


@contextmanager
def resumable(out: Path) -> Iterator[None]:
    """Keep any tuning's work until the block has ended well."""
    folder = work_beside(out, TUNING)
    try:
        yield
    except KeyboardInterrupt:
        if (folder / FINISHED).exists():
            log.warning("Stopped. Run the same command again to resume the tuning.")
        raise
    with suppress(OSError):
        for path in folder.iterdir():
            if path.name in (FINISHED, checkpoint.NAME) or path.suffix == PARTIAL:
                path.unlink()
        folder.rmdir()


class Workspace:
    """What finished runs gave, and the seconds they took. Only the same `job` finds them again."""

    def __init__(self, folder: Path, job: str, seconds: float) -> None:
        self.folder, self._job, self.seconds = folder, job, seconds
        self.results: dict[str, Tensor] = {}
        if (folder / FINISHED).exists():
            self._resume()
        self._save()

    def record(self, results: dict[str, Tensor], seconds: float) -> None:
        self.results |= results
        self.seconds += seconds
        self._save()

    def run_for(self, stage: str) -> checkpoint.Run:
        """Return the stage's unfinished run, or a new one."""
        asked = checkpoint.Asked({}, {}, [], f"{self._job} {stage}")
        if (self.folder / checkpoint.NAME).exists():
            try:
                if (run := checkpoint.read_run(self.folder)).asked == asked:
                    return run
            except checkpoint.BrokenSealError as error:
                log.warning(f"Starting this run again, since its checkpoint is unusable: {error}.")
        return checkpoint.Run(asked)

    def _resume(self) -> None:
        try:
            record, results = checkpoint.read(self.folder / FINISHED)
        except checkpoint.BrokenSealError as error:
            log.warning(f"Tuning starts again, since its saved work is unusable: {error}.")
            return
        if record["job"] == self._job:
            log.info("Resuming an interrupted tuning.")
            self.results, self.seconds = results, record["seconds"]
        else:
            log.info("An interrupted tuning had other photos or options, so this starts afresh.")

    def _save(self) -> None:
        record = {"job": self._job, "seconds": self.seconds}
        checkpoint.write(self.folder / FINISHED, record, self.results)


class Runs:
    """They share the time evenly. One that has finished is not repeated."""

    def __init__(self, tuner: Tuner, work: Workspace, seconds: float, trials: int) -> None:
        self._tuner, self._work, self._seconds, self._trials = tuner, work, seconds, trials

    def trial(self, number: int, labels: Labels) -> np.ndarray:
        """Return every photo's embedding, of length 1, after training on these labels."""
        title = f"Trial {number + 1} of {self._trials}"
        if title not in self._work.results:
            began = self._train(title, labels, runs_left=self._trials - number + 1)
            self._record(title, self._tuner.embed(), began)
        return unit(self._work.results[title].numpy())

    def final(self, labels: Labels) -> None:
        """Leave the tuner with the mean of every run's weights, which beats any one of them."""
        if FINAL not in self._work.results:
            began = self._train(FINAL, labels, runs_left=1)
            self._record(FINAL, torch.empty(0), began)
        sums, runs = self._work.results, self._trials + 1
        self._tuner.load({name: sums[SUM + name] / runs for name in self._tuner.weights()})

    def _train(self, title: str, labels: Labels, runs_left: int) -> float:
        """Return when the run would have begun, had nothing interrupted it."""
        run = self._work.run_for(title)
        began = time.monotonic() - run.seconds
        log.info(f"{title}, on {plural(sum(map(bool, labels)), 'photo')}.")
        seconds = TRAINING_SHARE * (self._seconds - self._work.seconds) / runs_left
        self._tuner.train(labels, run, seconds, title)
        return began

    def _record(self, title: str, embeddings: torch.Tensor, began: float) -> None:
        sums = {
            SUM + name: weight + self._work.results.get(SUM + name, 0)
            for name, weight in self._tuner.weights().items()
        }
        self._work.record({title: embeddings, **sums}, time.monotonic() - began)
