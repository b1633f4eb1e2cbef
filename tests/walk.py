"""Random steps on an index, and on a plain model of what it should hold."""

from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
import pytest

import fewvit
from fewvit.store.history import MOST_EDITS
from helpers import picture

QUERIES = [picture(kind, 99) for kind in "abcdxy"]


@dataclass
class State:
    labels: dict = field(default_factory=dict)  # By file, as are the next three.
    origins: dict = field(default_factory=dict)
    ids: dict = field(default_factory=dict)
    probes: dict = field(default_factory=dict)
    data: dict = field(default_factory=dict)  # By label.
    keep: float | None = None

    def classes(self):
        return by_label(self.labels)

    def relabel(self, old, new):
        for files in (self.labels, self.probes):
            files |= {file: new for file, label in files.items() if label == old}
        self.data[new] = self.data.pop(old, {}) | self.data.get(new, {})

    def tidy(self):
        """What belongs to a class goes with its last photo."""
        alive = set(self.labels.values())
        self.probes = {file: label for file, label in self.probes.items() if label in alive}
        self.data = {label: data for label, data in self.data.items() if data and label in alive}
        self.ids = {file: number for file, number in self.ids.items() if file in self.labels}


def by_label(files):
    return {label: [f for f in files if files[f] == label] for label in set(files.values())}


class Walk:
    def __init__(self, seed, folder, **how):
        self.rng, self.folder, self.how = np.random.default_rng(seed), folder, how
        self.drawn, self.state, self.past, self.used_ids = 0, State(), [], set()
        for kind in "abc":
            self.enrol(kind, self.files(kind, 3), "build")
        self.index = fewvit.Index.build(self.state.classes(), folder / "edited.fv", **how)
        self.onlooker = fewvit.Index(self.index.path)
        self.check()

    def step(self):
        edits = [self.new, self.new, self.more, self.remove, self.rename, self.calibrate]
        edits += [self.drop, self.move, self.move, self.merge, self.set, self.sync, self.sync]
        others = [self.repeat, self.reopen, self.rebuild, self.forget]
        action = self.rng.choice(edits + others + [self.undo] * 6)
        if not self.state.labels and action != self.undo:
            action = self.new
        before = deepcopy(self.state)
        action(self.any_label())
        self.state.tidy()
        if action in edits:
            self.past = [*self.past, before][-MOST_EDITS:]

    def any_label(self):
        return str(self.rng.choice(sorted(self.state.classes()) or ["none"]))

    def some_photos(self):
        files = sorted(self.state.labels)
        return [files[n] for n in self.rng.permutation(len(files))[: self.rng.integers(1, 4)]]

    def named(self, files):
        return [self.state.ids[file] if self.rng.integers(2) else file for file in files]

    def files(self, label, count):
        self.drawn += 1
        files = [str(self.folder / f"{self.drawn}-{n}.png") for n in range(count)]
        for number, file in enumerate(files):
            picture(label, number, seed=self.drawn).save(file)
        return files

    def enrol(self, label, files, origin):
        self.state.labels |= dict.fromkeys(files, label)
        self.state.origins |= dict.fromkeys(files, origin)

    def new(self, _):
        self.more(f"n{self.drawn}")

    def more(self, label):
        files = self.files(label, self.rng.integers(1, 5))
        assert self.index.add(label, files) == len(files)
        self.enrol(label, files, "hand")

    def repeat(self, label):
        assert self.index.add(label, self.state.classes()[label]) == 0

    def remove(self, label):
        self.index.remove(label)
        for file in self.state.classes()[label]:
            del self.state.labels[file]

    def rename(self, label):
        self.drawn += 1
        self.index.rename(label, f"{label}'{self.drawn}")
        self.state.relabel(label, f"{label}'{self.drawn}")

    def drop(self, _):
        files = self.some_photos()
        assert self.index.drop(self.named(files)) == len(files)
        for file in files:
            del self.state.labels[file]

    def move(self, label):
        files, self.drawn = self.some_photos(), self.drawn + 1
        if all(self.state.labels[file] == label for file in files) or not self.rng.integers(3):
            label = f"m{self.drawn}"
        moved = self.index.move(label, self.named(files))
        assert moved == sum(self.state.labels[file] != label for file in files)
        self.state.labels |= dict.fromkeys(files, label)

    def merge(self, source):
        if (target := self.any_label()) == source:
            return self.new(source)
        self.index.merge(source, target)
        self.state.relabel(source, target)

    def set(self, label):
        self.drawn += 1
        data = {f"key{self.rng.integers(2)}": f"00{self.drawn}"}
        self.state.data[label] = self.state.data.get(label, {}) | data
        assert self.index.set(label, data) == self.state.data[label]

    def sync(self, label):
        state, prune, self.drawn = self.state, bool(self.rng.integers(2)), self.drawn + 1
        absent, fresh = self.some_photos(), self.rng.choice([label, f"s{self.drawn}"]).item()
        data = state.labels | dict.fromkeys(self.some_photos(), label)
        data = {file: name for file, name in data.items() if file not in absent}
        new = self.files(fresh, 2)
        gone = [file for file in absent if prune and state.origins[file] in ("build", "sync")]
        moved = sum(state.labels[file] != name for file, name in data.items())
        result = self.index.sync(by_label(data | dict.fromkeys(new, fresh)), prune=prune)
        assert (result["added"], result["moved"], result["removed"]) == (2, moved, len(gone))
        state.labels = {f: name for f, name in (state.labels | data).items() if f not in gone}
        state.origins |= {file: state.origins[file] or "sync" for file in data}
        self.enrol(fresh, new, "sync")

    def calibrate(self, _):
        labels = sorted(self.state.classes())
        self.state.probes = {file: label for label in labels for file in self.files(label, 4)}
        self.state.keep = self.rng.choice([0.6, 0.99])
        self.index.calibrate(by_label(self.state.probes), keep=self.state.keep)

    def undo(self, _):
        if self.past:
            self.index.undo()
            self.state = self.past.pop()
        else:
            with pytest.raises(fewvit.FewvitError, match="nothing to undo"):
                self.index.undo()

    def forget(self, _):
        self.index.forget()
        self.past = []

    def rebuild(self, _):
        self.index.rebuild()
        self.past = []

    def reopen(self, _):
        self.index = fewvit.Index(self.index.path)

    def check(self):
        state, info, listed = self.state, self.onlooker.info(), self.onlooker.list()
        assert {photo["path"]: photo["label"] for photo in listed} == state.labels
        assert info["classes"] == {name: len(files) for name, files in state.classes().items()}
        assert info["data"] == state.data
        assert info["calibration"]["keep"] == (state.keep or 0.95)
        for photo in listed:
            if photo["path"] not in state.ids:
                assert photo["id"] not in self.used_ids
            assert state.ids.setdefault(photo["path"], photo["id"]) == photo["id"]
            self.used_ids.add(photo["id"])
        if state.labels:
            answer = self.onlooker.predict(QUERIES[0], top=99)
            assert dict(answer.top).keys() == state.classes().keys()

    def can_be_built(self):
        """No build takes a `keep` alone."""
        return self.state.labels and (self.state.probes or not self.state.keep)

    def fresh(self):
        state = self.state
        built = fewvit.Index.build(
            state.classes(), self.folder / "fresh.fv", force=True, **self.how
        )
        if state.probes:
            built.calibrate(by_label(state.probes), keep=state.keep)
        for label, data in state.data.items():
            built.set(label, data)
        return built
