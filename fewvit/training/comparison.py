"""`fewvit.episode_eval`: heads, models and backbones on the same episodes."""

import copy
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fewvit
from fewvit.datasets.examples import Dataset, Example, shared_labels
from fewvit.datasets.problems import Cause, Problem, judge, problems_of
from fewvit.datasets.reading import TESTING, Data, load_data
from fewvit.datasets.vetting import extents_of
from fewvit.encoders.cache import digest
from fewvit.encoders.encoder import MAIN
from fewvit.encoders.ensemble import vectors_of
from fewvit.encoders.text import embed_names
from fewvit.errors import FewvitError, listing, log, plural
from fewvit.files import PathLike
from fewvit.heads import registry
from fewvit.heads.calls import overrides, scores_each_photo, seeded
from fewvit.heads.contract import Head
from fewvit.heads.scoring import TorchFitter
from fewvit.images.decoding import short
from fewvit.images.levels import Extent, widened
from fewvit.images.sources import caption_of
from fewvit.networks.model import Model
from fewvit.networks.pairing import DEFAULT_HEAD, doubts_about, pair, text_tower_of
from fewvit.options import Span, coerce, parse_pairs, whole_number
from fewvit.settings import BACKBONE_SETTINGS
from fewvit.tensors import hash_tensors
from fewvit.training.episodes import (
    draw_episodes,
    right_answers,
    right_with_names,
    sees_other_queries,
)
from fewvit_episodes import Draw, EpisodeSampler, SamplingError
from fewvit_episodes.sampler import too_small

HeadChoice = str | type[Head] | tuple[str | type[Head], Mapping[str, Any]]
ModelChoice = Model | PathLike
USUAL_WAYS = USUAL_QUERIES = 5
HASH_DIGITS = 12


@dataclass(frozen=True)
class Entry:
    """One row of a comparison. Nothing in it depends on the other rows."""

    plugin: registry.Plugin
    options: dict[str, Any]  # The head's own, and backbone settings.
    model: Model | None
    model_name: str | None

    @property
    def title(self) -> str:
        """The head and its options, as `--head` takes them."""
        shown = {k: str(v).lower() if isinstance(v, bool) else v for k, v in self.options.items()}
        shown.pop("backbone", None)
        return ",".join([self.plugin.name, *(f"{key}={value}" for key, value in shown.items())])


def list_entries(
    heads: Sequence[HeadChoice],
    models: ModelChoice | Sequence[ModelChoice] | None,
    options: Mapping[str, Any],
    device: str,
) -> list[Entry]:
    """A shared option goes to each head that takes it, unless the head has its own value."""
    named = [_parse(head) for head in _listed(heads)]  # First, since a model may need their code.
    shared = {name: value for name, value in options.items() if name != "backbone"}
    entries = []
    for number, choice in enumerate(_listed(models), 1):
        model = choice if isinstance(choice, Model) else Model.load(choice, device=device)
        name = f"model {number}" if isinstance(choice, Model) else os.fspath(choice)
        for plugin, own in named or [(model.spec.plugin(), {})]:
            entries.append(Entry(plugin, own, model, name))
    backbones = [{"backbone": os.fspath(name)} for name in _listed(options.get("backbone"))]
    for backbone in backbones if backbones or entries else [{}]:
        for plugin, own in named or [(registry.find(DEFAULT_HEAD), {})]:
            entries.append(Entry(plugin, backbone | own, None, None))
    return _with_shared(entries, shared)


def _with_shared(entries: list[Entry], shared: Mapping[str, Any]) -> list[Entry]:
    of_heads = {name for entry in entries for name in entry.plugin.options()}
    completed = []
    for entry in entries:
        others = of_heads - entry.plugin.options().keys()
        options = {k: v for k, v in shared.items() if k not in others} | entry.options
        entry.plugin.separate(options)  # So that a mistake stops it before any work.
        completed.append(Entry(entry.plugin, options, entry.model, entry.model_name))
    return completed


def _listed(choices: Any) -> list[Any]:
    if isinstance(choices, str) or not isinstance(choices, Iterable):
        return [] if choices is None else [choices]
    return list(choices)


def _parse(choice: HeadChoice) -> tuple[registry.Plugin, dict[str, Any]]:
    if isinstance(choice, tuple):
        return registry.find(choice[0]), dict(choice[1])
    if not isinstance(choice, str):
        return registry.find(choice), {}
    head, *pairs = re.split(r",(?=\s*[\w-]+\s*=)", choice)  # A path or a value may hold commas.
    if "," in head.rpartition(":")[2]:
        raise FewvitError(
            f"Cannot read --head {choice}. Write options as --head NAME,KEY=VALUE, and repeat "
            "--head for another head."
        )
    options = parse_pairs(pairs)
    if len(options) < len(pairs):
        raise FewvitError(f"--head {choice} gives an option twice. Repeat --head to compare both.")
    if "seed" in options:
        raise FewvitError(f"Every head gets the same seed. Give --seed, and not --head {choice}.")
    return registry.find(head), options


@dataclass(frozen=True)
class Protocol:
    """With the data, it decides the episodes."""

    ways: str
    shots: str
    queries: int
    episodes: int
    seed: int
    imbalance: float | None
    names: bool


@dataclass
class Field:
    """Readable images. Which those are does not depend on any model."""

    examples: list[Example]
    extents: list[Extent]  # Of the deep images here and in any other field of the comparison.
    _last: tuple[object, Tensor] | None = None  # Rivals often embed alike, and follow each other.

    @property
    def hashes(self) -> list[str]:
        return [example.hash for example in self.examples]

    @property
    def labels(self) -> list[str]:
        return [example.label for example in self.examples]

    def embedded_by(self, model: Model) -> Tensor:
        """The result may serve the next caller too, so it must not be changed."""
        ensemble = model.ensemble().with_levels(levels := widened(model.levels, self.extents))
        key = ensemble.engines[MAIN].key, levels
        if self._last is None or self._last[0] != key:
            results = list(ensemble.embed([example.image for example in self.examples]))
            for example, result in zip(self.examples, results, strict=True):
                if result.error:
                    name = caption_of(example.image) or "an image"
                    raise FewvitError(
                        f"Cannot evaluate {model.spec.name} on {name}: {result.error}."
                    )
            self._last = key, torch.from_numpy(vectors_of(results))
        return self._last[1]

    def names_by(self, model: Model) -> dict[str, np.ndarray]:
        tower, labels = text_tower_of(model), sorted(set(self.labels))
        return dict(zip(labels, embed_names(tower, model.encoder().revision, labels), strict=True))

    def overlap(self, subject: str, labels: Sequence[str], hashes: Sequence[str]) -> Iterator[str]:
        """Say which of these classes and images something else has seen, given its short hashes."""
        if classes := shared_labels(self.labels, labels):
            yield (
                f"{subject} {plural(len(classes), 'class')} of these, so they are not new: "
                f"{listing(classes, 5)}."
            )
        if images := set(map(short, self.hashes)).intersection(hashes):
            yield f"{subject} {plural(len(images), 'image')} of these, which inflates the figures."


def episode_eval(
    data: Data,
    *,
    heads: Sequence[HeadChoice] = (),
    model: ModelChoice | Sequence[ModelChoice] | None = None,
    base: Data | None = None,
    label_column: str | None = None,
    ways: int | str | None = None,
    shots: int | str = 1,
    queries: int | None = None,
    imbalance: float | None = None,
    names: bool = False,
    episodes: int = 600,
    seed: int = 0,
    strict: bool = True,
    device: str = "auto",
    **options: Any,
) -> list[dict[str, Any]]:
    """Score each head on each `model` and `backbone`, on the same seeded episodes.

    A head may carry its options, as "tim,alpha=2" or (TIM, {"alpha": 2}). Heads `prepare` on
    `base`. `ways` and `queries` default to 5, or to as many as the data allows, and `imbalance`
    draws each class's share of the queries from a Dirichlet. Each row holds a 95% `interval`, and
    the paired `difference` from the best row with its own interval. With `names`, the labels'
    meaning counts as it does in an index, and `shots` may be 0.
    """
    episodes, seed = whole_number("episodes", episodes, 2), whole_number("seed", seed, 0)
    queries = None if queries is None else whole_number("queries", queries, 1)
    if (imbalance := coerce("imbalance", imbalance, float | None)) is not None and imbalance <= 0:
        raise FewvitError(f"--imbalance must be above 0, not {imbalance}. The usual value is 2.")
    if str(shots) == "0" and not names:
        raise FewvitError("--shots 0 leaves only the class names to go by. Add --names.")
    if names and not (model or options.get("backbone")):
        options["backbone"] = registry.load_recipe("accurate", None).options["backbone"]
    novel = load_data(data, label_column, TESTING)
    known = Dataset([], "nothing") if base is None else load_data(base, label_column)
    extents = extents_of(example.image for example in novel.examples + known.examples)
    field = Field(novel.examples, extents)
    base_field = None if base is None else Field(known.examples, extents)
    span, support, queries, small = _fitted_to(field, ways, shots, queries)
    judge(novel.problems + known.problems + small, strict)
    entries = list_entries(heads, model, options, device)
    protocol = Protocol(str(span), str(support), queries, episodes, seed, imbalance, bool(names))
    try:
        groups = [example.group for example in field.examples]
        sampler = EpisodeSampler(
            field.labels, span, support, queries, groups=groups, seed=seed, imbalance=imbalance
        )
        draws = draw_episodes(sampler, episodes, seed)
    except SamplingError as error:
        raise FewvitError(
            f"Cannot evaluate: {error}. Lower --ways, --shots or --queries."
        ) from None
    rows = [_row(entry, field, base_field, draws, protocol, device) for entry in entries]
    if base_field and not any(row["prepared"] for row in rows):
        log.warning("--base changes nothing here: none of these heads has a `prepare`.")
    for warning in dict.fromkeys(warning for row in rows for warning in row["warnings"]):
        log.warning(warning)
    common = asdict(protocol) | {
        "mean_queries": float(np.mean([len(draw.query) / len(draw.classes) for draw in draws])),
        "data_hash": digest(field.labels, groups, field.hashes)[:HASH_DIGITS],
        "version": fewvit.__version__,
    }
    best = np.array(max(rows, key=lambda row: row["accuracy"])["scores"])
    return [row | _against(best, np.array(row["scores"])) | common for row in rows]


def _fitted_to(
    field: Field, ways: int | str | None, shots: int | str, queries: int | None
) -> tuple[Span, Span, int, list[Problem]]:
    """Fit the ways, shots and queries that were not given to the data, and name small classes."""
    labels, support = (
        field.labels,
        Span(0, 0) if str(shots) == "0" else coerce("shots", shots, Span),
    )
    if queries is None:
        median = int(np.median(np.unique(labels, return_counts=True)[1]))
        queries = max(1, min(USUAL_QUERIES, median - support.high))
    small = too_small(labels, support.high, queries, [e.group for e in field.examples])
    why = f"with fewer than {support.high + queries} images"
    cause = Cause("class", why, "Add photos, or lower --shots and --queries")
    if ways is None:
        ways = max(2, min(USUAL_WAYS, len(set(labels)) - len(small)))
    return coerce("ways", ways, Span), support, queries, problems_of(cause, small)


@torch.no_grad()
def _row(
    entry: Entry,
    field: Field,
    base: Field | None,
    draws: list[Draw],
    protocol: Protocol,
    device: str,
) -> dict[str, Any]:
    seed = protocol.seed
    model, fitter = pair(entry.model, entry.plugin.name, entry.options, device, seed=seed)
    head, warnings = fitter.head, list(doubts_about(model, fitter, seed))
    trained_labels = [*model.labels, *model.earlier_labels]
    warnings += field.overlap(
        f"{entry.model_name} was trained on", trained_labels, model.trained_on
    )
    prepared = bool(base) and overrides(head, "prepare")
    if base and prepared:
        warnings += field.overlap("--base holds", base.labels, list(map(short, base.hashes)))
        model = _prepare(model, fitter, base, seed)
    embeddings = field.embedded_by(model)
    if protocol.names:
        marks = right_with_names(fitter, embeddings.numpy(), draws, field.names_by(model))
    else:
        marks = right_answers(head, embeddings, draws, seed)
    scores = [float(right.mean()) for right in marks]
    if (
        len(draws[0].support)
        and scores_each_photo(head)
        and sees_other_queries(head, embeddings, draws[0])
    ):
        warnings.append(
            f"The head {fitter.spec.name} scores a query differently when it is alone, so an "
            "index would not reach this figure. If that is meant, set `transductive = True`."
        )
    settings = model.settings.to_json()
    return {
        "head": fitter.spec.name,
        "title": entry.title,
        "options": fitter.spec.options,
        "transductive": bool(head.transductive) and not protocol.names,
        "prepared": prepared,
        "model": entry.model_name,
        "backbone": model.settings.backbone,
        "settings": {name: settings[name] for name in BACKBONE_SETTINGS},
        "weights_hash": hash_tensors(model.backbone.state_dict())[:HASH_DIGITS],
        "accuracy": float(np.mean(scores)),
        "interval": np.clip(_interval(np.array(scores)), 0, 1).tolist(),
        "scores": scores,
        "warnings": warnings,
    }


def _prepare(model: Model, fitter: TorchFitter, base: Field, seed: int) -> Model:
    """Return the model that embeds from now on, since `embed` may read what `prepare` keeps."""
    labels = torch.from_numpy(np.unique(base.labels, return_inverse=True)[1])
    embeddings = base.embedded_by(model).clone()
    with seeded(seed):
        fitter.head.prepare(embeddings, labels)
    if fitter.spec.name != model.spec.name:
        return model
    return model.with_head(fitter.spec, copy.deepcopy(fitter.head))


def _against(best: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
    return {
        "difference": float((scores - best).mean()),
        "difference_interval": _interval(scores - best),
    }


def _interval(values: np.ndarray) -> list[float]:
    margin = 1.96 * values.std(ddof=1) / len(values) ** 0.5
    return [float(values.mean() - margin), float(values.mean() + margin)]
