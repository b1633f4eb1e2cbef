"""`fewvit.episode_eval`: heads, models and backbones on the same episodes."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit

import fewvit
from fewvit.datasets.examples import Dataset
from fewvit.datasets.problems import judge
from fewvit.datasets.reading import TESTING, TRAINING, Data, load_data
from fewvit.datasets.vetting import extents_of
from fewvit.errors import FewvitError, log
from fewvit.heads import registry
from fewvit.heads.calls import overrides, scores_each_photo, seeded
from fewvit.heads.scoring import TorchFitter
from fewvit.images.decoding import short
from fewvit.networks.model import Model
from fewvit.networks.pairing import doubts_about, pair
from fewvit.options import Span, coerce, whole_number
from fewvit.settings import BACKBONE_SETTINGS
from fewvit.tensors import hash_tensors
from fewvit.training.augment import TURNS
from fewvit.training.entries import Entry, HeadChoice, ModelChoice, list_entries
from fewvit.training.episodes import right_answers, right_with_names, sees_other_queries
from fewvit.training.protocol import (
    NO_SHOTS,
    Pool,
    Protocol,
    Shots,
    fitted_to,
    parse_shots,
    two_sided,
)
from fewvit_episodes import Draw

HASH_DIGITS = 12


def episode_eval(
    data: Data,
    *,
    heads: Sequence[HeadChoice] = (),
    model: ModelChoice | Sequence[ModelChoice] | None = None,
    test: Data | None = None,
    base: Data | None = None,
    label_column: str | None = None,
    ways: int | str | None = None,
    shots: Shots = 1,
    queries: int | None = None,
    imbalance: float | None = None,
    names: bool = False,
    turns: bool | None = None,
    episodes: int = 600,
    seed: int = 0,
    seeds: int = 1,
    strict: bool = True,
    device: str = "auto",
    **options: Any,
) -> list[dict[str, Any]]:
    """Score each head on each `model` and `backbone`, on the same seeded episodes.

    A head may carry its options, as "tim,alpha=2" or (TIM, {"alpha": 2}). It gets a row for each
    of the `shots`, such as "0,1,5", with a 95% `interval` and the paired `difference` from the best
    head. The other arguments are the flags of `fewvit episode-eval`.
    """
    episodes, seed = whole_number("episodes", episodes, 2), whole_number("seed", seed, 0)
    seeds, spans = whole_number("seeds", seeds, 1), parse_shots(shots)
    queries = None if queries is None else whole_number("queries", queries, 1)
    if (imbalance := coerce("imbalance", imbalance, float | None)) is not None and imbalance <= 0:
        raise FewvitError(f"--imbalance must be above 0, not {imbalance}. The usual value is 2.")
    named = [span for span in spans if names or span == NO_SHOTS]
    if named and not (model or options.get("backbone")):
        options["backbone"] = registry.load_recipe("accurate", None).options["backbone"]

    nothing = Dataset([], "nothing")
    novel = load_data(data, label_column, TESTING if test is None else TRAINING)
    asked = nothing if test is None else load_data(test, label_column, TESTING)
    known = nothing if base is None else load_data(base, label_column)
    extents = extents_of(each.image for each in novel.examples + asked.examples + known.examples)
    pool, problems = Pool(novel.examples, extents), novel.problems + asked.problems + known.problems
    if test is not None:
        pool, shared = two_sided(novel.examples, asked.examples, extents)
        problems += shared
    span, queries, small = fitted_to(pool, ways, max(each.high for each in spans), queries)
    judge(problems + small, strict)

    entries = list_entries(heads, model, options, device)
    turns = _models_ask_for_turns(entries) if turns is None else coerce("turns", turns, bool)
    if turns and named:
        raise FewvitError("Turned classes have no names. Give --no-turns, or use no names.")
    pool = replace(pool.without([each.name for each in small]), turns=TURNS if turns else 1)
    protocol = Protocol(span, spans, queries, episodes, range(seed, seed + seeds), imbalance)
    base_pool = None if base is None else Pool(known.examples, extents)
    return Comparison(protocol, pool, base_pool, named, device).rows(entries)


def _models_ask_for_turns(entries: list[Entry]) -> bool:
    asks = [bool(entry.model and entry.model.settings.test_turns) for entry in entries]
    if any(asks) and not all(asks):
        log.warning(
            f"{entries[asks.index(True)].model_name} is meant to be tested on quarter turns too, "
            "so every row is. To leave them out, give --no-turns."
        )
    return any(asks)


@dataclass(frozen=True)
class Outcome:
    """An entry's, under one seed."""

    facts: dict[str, Any]
    scores: dict[Span, list[float]]  # Each episode's accuracy, by its shots.
    weights: tuple[str, bytes]  # Of the backbone, and of the head.
    warnings: list[str]


@dataclass(frozen=True)
class Scores:
    values: np.ndarray  # (seeds, episodes)
    seed_sets_weights: bool

    def __sub__(self, other: "Scores") -> "Scores":
        either = self.seed_sets_weights or other.seed_sets_weights
        return Scores(self.values - other.values, either)

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    @property
    def interval(self) -> list[float]:
        """Episodes are independent, unless they share weights that their seed drew."""
        samples, quantile = self.values.ravel(), 1.96
        if self.seed_sets_weights:
            samples, quantile = self.values.mean(1), stdtrit(len(self.values) - 1, 0.975)
        margin = float(quantile * samples.std(ddof=1) / len(samples) ** 0.5)
        return [self.mean - margin, self.mean + margin]


class Comparison:
    """At the `named` numbers of shots, what the class names mean counts too."""

    def __init__(
        self, protocol: Protocol, pool: Pool, base: Pool | None, named: list[Span], device: str
    ) -> None:
        self.protocol, self.pool, self.base = protocol, pool, base
        self.named, self.device = named, device
        self.draws: dict[int, dict[Span, list[Draw]]] = {
            seed: {shots: protocol.draws(pool, shots, seed) for shots in protocol.shots}
            for seed in protocol.seeds
        }

    def rows(self, entries: list[Entry]) -> list[dict[str, Any]]:
        """Return the first entry's row for each number of shots, then the next entry's."""
        outcomes = [[self._outcome(entry, seed) for seed in self.draws] for entry in entries]
        if self.base and not any(own[0].facts["prepared"] for own in outcomes):
            log.warning("--base changes nothing here: none of these heads has a `prepare`.")
        for warning in _warnings_of(list(chain.from_iterable(outcomes))):
            log.warning(warning)
        columns = [self._column(outcomes, shots) for shots in self.protocol.shots]
        return list(chain.from_iterable(zip(*columns, strict=True)))

    def _column(self, outcomes: list[list[Outcome]], shots: Span) -> list[dict[str, Any]]:
        rivals = [
            Scores(np.array([o.scores[shots] for o in own]), len({o.weights for o in own}) > 1)
            for own in outcomes
        ]
        best, common = max(rivals, key=lambda scores: scores.mean), self._facts(shots)
        return [
            own[0].facts
            | {
                "transductive": own[0].facts["transductive"] and shots not in self.named,
                "accuracy": scores.mean,
                "interval": np.clip(scores.interval, 0, 1).tolist(),
                "scores": scores.values.ravel().tolist(),
                "seed_accuracies": scores.values.mean(1).tolist(),
                "warnings": _warnings_of(own),
                "difference": (scores - best).mean,
                "difference_interval": (scores - best).interval,
            }
            | common
            for own, scores in zip(outcomes, rivals, strict=True)
        ]

    def _facts(self, shots: Span) -> dict[str, Any]:
        protocol, pool = self.protocol, self.pool
        draws = [draw for by_shots in self.draws.values() for draw in by_shots[shots]]
        return {
            "ways": str(protocol.ways),
            "shots": str(shots),
            "queries": protocol.queries,
            "episodes": protocol.episodes,
            "seed": protocol.seeds.start,
            "seeds": len(protocol.seeds),
            "imbalance": protocol.imbalance,
            "names": shots in self.named,
            "turns": pool.turns > 1,
            "test": pool.is_query is not None,
            "mean_queries": float(np.mean([len(draw.query) / len(draw.classes) for draw in draws])),
            "data_hash": pool.identity[:HASH_DIGITS],
            "version": fewvit.__version__,
        }

    @torch.no_grad()
    def _outcome(self, entry: Entry, seed: int) -> Outcome:
        pool, base = self.pool, self.base
        model, fitter = pair(entry.model, entry.plugin.name, entry.options, self.device, seed=seed)
        head, warnings = fitter.head, list(doubts_about(model, fitter, seed))
        trained_labels = [*model.labels, *model.earlier_labels]
        warnings += pool.overlap(
            f"{entry.model_name} was trained on", trained_labels, model.trained_on
        )
        prepared = bool(base) and overrides(head, "prepare")
        if base and prepared:
            warnings += pool.overlap("--base holds", base.labels, list(map(short, base.hashes)))
            model = _prepare(model, fitter, base, seed)
        names = pool.names_by(model) if self.named else {}
        embeddings, scores = pool.embedded_by(model), {}
        for shots, draws in self.draws[seed].items():
            if shots in self.named:
                marks = right_with_names(fitter, embeddings.numpy(), draws, names)
            else:
                marks = right_answers(head, embeddings, draws, seed)
            scores[shots] = [float(right.mean()) for right in marks]
        draw = self.draws[seed][self.protocol.shots[-1]][0]
        if (
            len(draw.support)
            and scores_each_photo(head)
            and sees_other_queries(head, embeddings, draw)
        ):
            warnings.append(
                f"The head {fitter.spec.name} scores a query differently when it is alone, so an "
                "index would not reach this figure. If that is meant, set `transductive = True`."
            )
        settings, weights_hash = model.settings.to_json(), hash_tensors(model.backbone.state_dict())
        facts = {
            "head": fitter.spec.name,
            "title": entry.title,
            "options": fitter.spec.options,
            "transductive": bool(head.transductive),
            "prepared": prepared,
            "model": entry.model_name,
            "backbone": model.settings.backbone,
            "settings": {name: settings[name] for name in BACKBONE_SETTINGS},
            "weights_hash": weights_hash[:HASH_DIGITS],
        }
        return Outcome(facts, scores, (weights_hash, fitter.weights), warnings)


def _warnings_of(outcomes: list[Outcome]) -> list[str]:
    return list(dict.fromkeys(warning for each in outcomes for warning in each.warnings))


def _prepare(model: Model, fitter: TorchFitter, base: Pool, seed: int) -> Model:
    """Return the model that embeds from now on, since `embed` may read what `prepare` keeps."""
    labels = torch.from_numpy(np.unique(base.labels, return_inverse=True)[1])
    embeddings = base.embedded_by(model).clone()
    with seeded(seed):
        fitter.head.prepare(embeddings, labels)
    if fitter.spec.name != model.spec.name:
        return model
    return model.with_head(fitter.spec, copy.deepcopy(fitter.head))
