"""From a recipe to all that an index needs beside its photos: encoders, a head, and any tuning."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fewvit.building.inspector import make_inspector
from fewvit.building.recipe import Recipe
from fewvit.building.tuning import Untuned, require_any_width, tune
from fewvit.calibration.folds import Exposure
from fewvit.datasets.examples import Example, Scene
from fewvit.datasets.vetting import extents_of
from fewvit.encoders.cache import digest
from fewvit.encoders.encoder import MAIN, SECOND, TUNED, Encoder, by_graph
from fewvit.encoders.engine import Engine, Graph, Runner
from fewvit.encoders.ensemble import Ensemble
from fewvit.encoders.inspector import PatchEngine, patch_threads
from fewvit.encoders.text import embed_names
from fewvit.errors import FewvitError, log
from fewvit.gallery.changes import Write
from fewvit.gallery.fitting import Fitted
from fewvit.heads.fitter import Fitter, Saved
from fewvit.heads.registry import PLAIN
from fewvit.heads.support import Support
from fewvit.images.levels import widened
from fewvit.images.views import ANY_ANGLE_VIEWS
from fewvit.networks.devices import choose_device
from fewvit.networks.model import Model, pack, unpack, untrained
from fewvit.networks.network import Network
from fewvit.networks.pairing import doubts_about, pair, text_tower_of
from fewvit.ranks import ALONE, Ranks
from fewvit.settings import resolve
from fewvit.store.manifest import Build
from fewvit.store.memories import write_trials
from fewvit.store.writer import Writer

if TYPE_CHECKING:
    from fewvit.building.finder import Lesson


class Recogniser:
    """Build, rebuild and create all start here. The `examples` decide the precision."""

    def __init__(
        self, recipe: Recipe, examples: Sequence[Example] = (), ranks: Ranks = ALONE
    ) -> None:
        self._recipe, self._examples, self._ranks = recipe, examples, ranks
        self._encoders: dict[str, Encoder] = {}  # By name, as are the next three.
        self._models: dict[str, Model] = {}
        self._graphs: dict[str, bytes] = {}
        self._engines: dict[str, Engine] = {}
        self._names: dict[str, np.ndarray] = {}
        self._lesson: Lesson | None = None
        self.tuning, self.trials = recipe.tuning, recipe.trials
        self._load()
        self.text_tower = self._find_text_tower()
        for name in by_graph(self._encoders.values()):
            self._compile(name)
        self._patches: PatchEngine | None = None
        self._patch_graph = b""
        if recipe.inspect:
            inspector, self._patch_graph = make_inspector(self._models[MAIN], recipe.precision)
            graph = Graph.of(self._patch_graph, inspector.precision)
            self._patches = PatchEngine(inspector, Runner(graph, patch_threads()))

    @property
    def ensemble(self) -> Ensemble:
        encoders, views = [*self._encoders.values()], self._recipe.extra_views
        any_angle = views == ANY_ANGLE_VIEWS
        return Ensemble(encoders, {**self._engines}, "", views, any_angle, self._patches)

    @property
    def exposure(self) -> Exposure:
        seen = (model.trained_on for model in self._models.values())
        return Exposure(frozenset().union(*seen), self.trials)

    def name_vectors(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Return the vectors of at least these names, or of none without `--names`."""
        if self.text_tower and (new := sorted(set(names) - self._names.keys())):
            vectors = embed_names(self.text_tower, self._encoders[MAIN].revision, new)
            self._names.update(zip(new, vectors, strict=True))
        return self._names

    def tune(
        self,
        out: Path,
        names: Mapping[str, str],
        aliases: Mapping[str, str],
        pile: Sequence[Example],
    ) -> None:
        """Tune in the leading process if the recipe says so, and add an encoder if that helps.

        `names` has the words for each label, and `aliases` the photo that each file is a copy of.
        """
        recipe, result = self._recipe, None
        if recipe.tune is None:
            return
        alike = (name for name, e in self._encoders.items() if e.backbone == recipe.tune_backbone)
        base = next(alike, MAIN)
        if self._ranks.leads:
            vectors = self.name_vectors(names.values())
            by_label = {label: vectors[name] for label, name in names.items() if vectors}
            ensemble = replace(self.ensemble, patch_engine=None)
            untuned = Untuned(self._models[base], ensemble, self.fitter, self.exposure, by_label)
            result = tune(untuned, self._examples, pile, recipe, out, aliases)
        result = self._ranks.gather(result)[0]
        assert result
        self.tuning, self.trials, model = result.found, result.trials, result.model
        if model:
            shared = base if model.backbone.shared else None
            self._add(model.encoder(TUNED, weight=result.weight, base=shared), model)
            self._compile(shared or TUNED)

    def learn_finder(self, scenes: Mapping[str, Scene]) -> None:
        """Learn one if the recipe says so, and if any of these scenes, given by hash, has boxes."""
        recipe = self._recipe
        if recipe.detect and any(scene.boxes for scene in scenes.values()):
            from fewvit.building.finder import learn

            main = self._models[MAIN]
            self._lesson = learn(scenes, main, self.ensemble, recipe.finder_steps, recipe.device)

    def judge_finder(self, support: Support, labels: Sequence[str], fitted: Fitted) -> Write:
        """Return what stores the finder, or takes away an earlier one if there is none."""
        if not (lesson := self._lesson):
            return lambda writer: writer.replace_finder(None, b"")
        finder = lesson.judged(self.fitter, support, labels, fitted.calibration.temperature)
        return lambda writer: writer.replace_finder(finder, lesson.graph)

    def describe(self, thumbnails: bool, keep_photos: bool) -> Build:
        recipe, encoders = self._recipe, list(self._encoders.values())
        records = [asdict(replace(encoder, reason="")) for encoder in encoders]
        in_torch = [self._engines[name].key for name, graph in self._graphs.items() if not graph]
        inspector = self._patches.inspector if self._patches else None
        records += [asdict(inspector)] if inspector else []
        return Build(
            digest(records, in_torch, recipe.extra_views, self.text_tower),
            self.fitter.spec.name,
            encoders,
            thumbnails,
            keep_photos,
            recipe.extra_views,
            self.text_tower,
            recipe.tune_backbone,
            recipe.detect,
            recipe.finder_steps,
            inspector,
        )

    def store(self, writer: Writer) -> None:
        for name, model in self._models.items():
            writer.put_saved(name, pack(model, whole=False))
        for name, graph in self._graphs.items():
            writer.put_blob(f"{name}/graph", graph)
        writer.put_blob("inspector/graph", self._patch_graph)
        writer.put_saved("head", self.fitter.saved())
        write_trials(writer, self.trials)
        writer.update(tuning=self.tuning)

    def _load(self) -> None:
        recipe = self._recipe
        joined = sum(encoder.width for encoder in recipe.others)
        main, fitter = pair(
            recipe.model, recipe.head, recipe.options, recipe.device, recipe.may_idle, joined=joined
        )
        for doubt in doubts_about(main, fitter):
            log.warning(doubt)
        self.fitter = Fitter.load(fitter.saved()) if fitter.array_fit else fitter
        images = (example.image for example in self._examples)
        self._levels = widened(main.learned_levels, extents_of(images))
        self._add(main.encoder(), main)
        for encoder, model in recipe.others.items():
            self._add(encoder, model)
        if recipe.second_backbone:
            second = untrained(resolve({}, main.settings.for_other(recipe.second_backbone)), PLAIN)
            weight = round(recipe.second_weight * float(main.blank_vector().norm()), 3)
            self._add(second.encoder(SECOND, weight=weight), second)
        if len(self._encoders) > 1:
            require_any_width(self.fitter, sum(each.width for each in self._encoders.values()))

    def _add(self, encoder: Encoder, model: Model) -> None:
        down, across = encoder.preprocess.size
        if self._recipe.extra_views == ANY_ANGLE_VIEWS and down != across:
            raise FewvitError(f"--any-angle needs a square size, and not {down}x{across}.")
        width = model.backbone.width if encoder.name != MAIN else len(model.blank_vector())
        self._encoders[encoder.name] = replace(encoder, width=width).with_levels(self._levels)
        model = model.to(choose_device(self._recipe.device))
        self._models[encoder.name] = model.with_levels(self._levels)

    def _compile(self, name: str) -> None:
        """Trace the graph in the leading process. Embed with it, unless there is a GPU."""
        group, compiled = by_graph(self._encoders.values())[name], None
        network = Network(*(self._models[encoder.name] for encoder in group))
        if self._ranks.leads:
            images = [example.image for example in self._examples]
            compiler = network.compiler([encoder.output for encoder in group])
            compiled = compiler.choose(self._recipe.precision, images)
        compiled = self._ranks.gather(compiled)[0]
        assert compiled
        graph, precision, reason = compiled
        runnable = Graph.of(graph, precision)
        key = runnable.sha256 if graph else ""
        group = [replace(each, graph=key, precision=precision, reason=reason) for each in group]
        self._encoders |= {encoder.name: encoder for encoder in group}
        self._graphs[name] = graph
        if graph and network.model.device.type == "cpu":
            self._engines[name] = Runner(runnable).engine(group)
        else:
            self._engines[name] = network.engine(precision)

    def _find_text_tower(self) -> str | None:
        recipe = self._recipe
        if recipe.names is False:
            return None
        try:
            return text_tower_of(self._models[MAIN], recipe.text_tower)
        except FewvitError:
            if recipe.names:
                raise
        log.warning("The new model cannot read class names, so --names does not carry over.")
        return None


def engine_in_torch(saved: Sequence[Saved], precision: str, device: str) -> Engine:
    """Run the stored models of one graph in torch instead."""
    return Network(*map(unpack, saved)).to(choose_device(device)).engine(precision)
