"""The training loop: update, log, validate, checkpoint."""

import math
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from fewvit.errors import FewvitError, log
from fewvit.networks.devices import half_precision
from fewvit.networks.model import Model
from fewvit.progress import progress_bar
from fewvit.ranks import Ranks
from fewvit.settings import Settings
from fewvit.training import checkpoint
from fewvit.training.budget import Budget
from fewvit.training.feed import LiveFeed, seed_from
from fewvit.training.plan import Plan
from fewvit.training.step import Step
from fewvit.training.validation import Validator

LOG_LINES = 50
CHECKPOINT_SECONDS = 20.0
SAVING_SHARE = 0.05  # Of the time. Large checkpoints are saved less often.

Terms = dict[str, Tensor]  # One episode's loss, by name.


class Loop:
    """`out` takes its checkpoints, and `on_log` hears of each new line in the run's log."""

    def __init__(
        self,
        run: checkpoint.Run,
        plan: Plan,
        feed: LiveFeed,
        step: Step,
        validator: Validator | None,
        out: Path | None,
        ranks: Ranks,
        budget: Budget,
        on_log: Callable[[], None] | None = None,
    ) -> None:
        self.run, self.plan, self.feed, self.validator = run, plan, feed, validator
        self.model, self.settings, self.ranks = step.model, plan.settings, ranks
        self.out = out if ranks.leads else None
        self.budget, self.on_log = budget, on_log
        self.zero = budget.started - run.seconds
        device = self.model.device
        self.optimizer = make_optimizer(self.model)
        half = self.settings.amp and half_precision(device) == torch.float16
        self.scaler = torch.amp.GradScaler(device.type, enabled=half)
        self.best: dict[str, Tensor] = {}
        if run.episode and out:
            self.best = checkpoint.restore(out, self.model, self.optimizer)
            if run.scaler:
                self.scaler.load_state_dict(run.scaler)
        self.step: Any = step
        if ranks.count > 1:
            self.step = torch.nn.parallel.DistributedDataParallel(step, find_unused_parameters=True)
        self.losses: list[Terms] = []
        self.next_save = -math.inf
        self._signalled = self.interrupted = False

    def train(self, title: str = "Training") -> None:
        """Spend the budget, and leave the best weights in the model."""
        run, settings = self.run, self.settings
        if not run.episode:
            self._validate()
            run.before, run.before_scores = run.best, run.best_scores
            run.training_began = self._seconds()
        style = {"bar_format": "{l_bar}{bar}| {elapsed}, ETA {remaining}{postfix}"}
        progress = self._agree()
        with (
            torch.random.fork_rng(devices=[]),
            self._deferring_signals(),
            progress_bar(title, 1, initial=progress, **style) as bar,
        ):
            while progress < 1 or not run.episode:
                before = progress
                try:
                    self._update(progress)
                except torch.linalg.LinAlgError:  # NaN reached a head's solver before the log.
                    self._require_finite(math.nan)
                progress = self._agree()
                if self.losses and int(progress * LOG_LINES) > int(before * LOG_LINES):
                    self._log_loss()
                    latest = f"episode {run.episode}, loss {run.log[-1]['loss']:.3f}"
                    bar.set_postfix_str(latest, refresh=False)
                bar.update(progress - bar.n)
                if run.episode and int(progress * settings.validations) > run.validated:
                    run.validated = int(progress * settings.validations)
                    self._validate()
                if self.interrupted or time.monotonic() > self.next_save:
                    self._save()
                if self.interrupted:
                    raise KeyboardInterrupt
        run.seconds = self._seconds()
        self.model.eval().load_state_dict(self.model.state_dict() | self.best)

    def _seconds(self) -> float:
        return time.monotonic() - self.zero

    def _agree(self) -> float:
        """Return the share of the budget that is spent, the same in every process."""
        run, budget = self.run, self.budget
        end = budget.seconds - min(run.validation_seconds, 60)
        by_time = (self._seconds() - run.training_began) / max(end - run.training_began, 1e-9)
        progress = max(run.episode / budget.episodes, by_time)
        votes = self.ranks.gather((progress, self._signalled))
        self.interrupted = any(signalled for _, signalled in votes)
        return min(votes[0][0], 1.0)

    def _update(self, progress: float) -> None:
        run, settings, budget = self.run, self.settings, self.budget
        episodes = min(settings.accumulate * self.ranks.count, budget.episodes - run.episode)
        middle = (run.episode + episodes / 2) / budget.episodes  # So that no rate is zero.
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * rate_at(max(progress, middle), run.episode, settings)
        self.model.train()
        if not (losses := self._accumulate(math.ceil(episodes / self.ranks.count), progress)):
            return
        self.scaler.unscale_(self.optimizer)
        weights = [p for group in self.optimizer.param_groups for p in group["params"]]
        norm = torch.nn.utils.clip_grad_norm_(weights, settings.clip or math.inf)
        if not run.episode and norm == 0 and _total(losses[-1]) != 0:
            raise learns_nothing("every gradient is zero")
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.losses += losses
        run.episode += len(losses) * self.ranks.count

    def _accumulate(self, count: int, progress: float) -> list[Terms]:
        """Sum the gradients of this process's next episodes, and return their losses.

        It takes fewer if time runs out. A signal voids them all, so that resuming is exact.
        """
        buffers = {buffer: buffer.clone() for buffer in self.model.buffers() if count > 1}
        losses: list[Terms] = []
        is_last = False
        while not is_last:
            episode = self.run.episode + len(losses) * self.ranks.count + self.ranks.rank
            is_last = len(losses) + 1 == count or self._agree() == 1
            if self.interrupted:
                for buffer, was in buffers.items():
                    buffer.copy_(was)
                return []
            with self.step.no_sync() if self.ranks.count > 1 and not is_last else nullcontext():
                terms = self._loss(episode, progress)
                self.scaler.scale(_total(terms) / count).backward()
            losses.append({name: term.detach() for name, term in terms.items()})
        if len(losses) < count and not self.run.episode:
            log.warning("Time ran out within the first update. Lower -o accumulate.")
        return losses

    def _loss(self, episode: int, progress: float) -> Terms:
        torch.manual_seed(seed_from(self.settings.seed, 0, episode))
        draw = self.plan.draw(episode)
        terms = self.step(self.feed.augmented(draw, episode), draw, progress)
        if not any(term.requires_grad for term in terms.values()):
            raise learns_nothing("no trainable weight affects the loss")
        if not self.run.episode and not _total(terms).isfinite():
            remedy = "Check the head's options, or try -o amp=false."
            if not len(draw.support):
                remedy = "If the head needs a support set, give -o sampling=episodes."
            raise FewvitError(f"Training stopped: the loss is NaN before any update. {remedy}")
        return terms

    def _log_loss(self) -> None:
        """Read the losses. This waits for the device, so it happens only now and then."""
        mine = [{name: term.item() for name, term in terms.items()} for terms in self.losses]
        self.losses.clear()
        episodes = list(chain.from_iterable(self.ranks.gather(mine)))
        means = defaultdict[str, float](float)
        for terms in episodes:
            for name, value in terms.items():
                means[name] += value / len(episodes)
        self._require_finite(loss := sum(means.values()))
        named = {"terms": dict(means)} if any(means) else {}
        self._log(loss=loss, lr=self.optimizer.param_groups[0]["lr"], **named)

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise FewvitError(
                f"Training stopped: the loss turned NaN by episode {self.run.episode}. Lower -o lr "
                f"(now {self.settings.lr}) or -o head_lr, or try -o amp=false."
            )

    def _log(self, **figures: Any) -> None:
        when = {"episode": self.run.episode, "seconds": round(self._seconds(), 1)}
        self.run.log.append(when | figures)
        if self.on_log:
            self.on_log()

    def _validate(self) -> None:
        if self.validator is None:
            return
        run, began = self.run, time.monotonic()
        scores = self.ranks.gather(self.validator())[0]
        accuracy = fmean(scores)
        self._require_finite(accuracy)
        run.validation_seconds = time.monotonic() - began
        # A small validation set peaks by chance, so a later checkpoint wins unless it is worse by
        # more than the standard error. It must still equal the untrained model.
        peak = max(line.get("accuracy", 0) for line in [*run.log, {}])
        error = math.sqrt(max(peak * (1 - peak), 1 / self.validator.images) / self.validator.images)
        if run.before is None or accuracy >= max(peak - error, run.before):
            run.best, run.best_scores, run.best_episode = accuracy, scores, run.episode
            self.best = checkpoint.changing_state(self.model)
        self._log(accuracy=accuracy)

    def _save(self) -> None:
        if not self.out:
            return
        began = time.monotonic()
        # The loss is computed before the update, so only the weights show a last bad step.
        total = torch.stack([p.detach().sum() for p in self.model.parameters() if p.requires_grad])
        self._require_finite(total.sum().item())
        self.run.seconds, self.run.scaler = self._seconds(), self.scaler.state_dict()
        checkpoint.save(self.out, self.run, self.model, self.optimizer, self.best)
        self.next_save = began + max(CHECKPOINT_SECONDS, (time.monotonic() - began) / SAVING_SHARE)

    @contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """Let the first Ctrl-C or SIGTERM finish the episode and save. A second stops at once."""

        def note(number: int, frame: object) -> None:
            if self._signalled and self.ranks.count == 1:
                raise KeyboardInterrupt
            self._signalled = True

        main = threading.current_thread() is threading.main_thread()
        old = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if main}
        try:
            yield
        finally:
            for number, handler in old.items():
                signal.signal(number, handler)


def _total(terms: Terms) -> Tensor:
    return torch.stack(list(terms.values())).sum()


def learns_nothing(reason: str) -> FewvitError:
    return FewvitError(
        f"Training would learn nothing: {reason}. Raise -o train_blocks or -o lr, or go straight "
        "to `index build`, which needs no training."
    )


def make_optimizer(model: Model) -> torch.optim.Optimizer:
    settings = model.settings
    groups = []
    for part, peak in ((model.backbone, settings.lr), (model.head, settings.head_lr)):
        for decays in (True, False):
            chosen = [p for p in part.parameters() if p.requires_grad and (p.ndim > 1) == decays]
            if chosen:
                decay = settings.weight_decay * decays
                groups.append({"params": chosen, "lr": peak, "peak": peak, "weight_decay": decay})
    fused = model.device.type != "mps"
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=(settings.momentum, 0.999), fused=fused)
    optimizer = torch.optim.SGD(groups, momentum=settings.momentum, fused=fused)
    # Fused SGD leaves its first step to fill the buffers, and a gradient scaler may skip that.
    for group in optimizer.param_groups:
        for weight in group["params"] if group["momentum"] else []:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer


def rate_at(progress: float, episode: int, settings: Settings) -> float:
    """Return the share of the peak rate: linear warm-up, then halvings or a cosine to zero."""
    if progress < settings.warmup:
        return progress / settings.warmup
    if settings.halve_every:
        return 0.5 ** (episode // settings.halve_every)
    return (1 + math.cos(math.pi * (progress - settings.warmup) / (1 - settings.warmup + 1e-9))) / 2
