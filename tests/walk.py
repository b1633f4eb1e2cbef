"""Random steps on an index and its folders, and on a plain model of what the user meant."""

from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

import fewvit
from fewvit.store.history import MOST_EDITS
from helpers import picture

QUERIES = [picture(kind, 99) for kind in "abcdxy"]
SOURCES = ("shop", "other")


@dataclass
class Meant:
    """What an index should hold and remember. A photo goes by its file's name."""

    labels: dict = field(default_factory=dict)  # Of the enrolled photos.
    ids: dict = field(default_factory=dict)
    seen_in: dict = field(default_factory=dict)  # The folder that had a photo at the last sync.
    away: dict = field(default_factory=dict)  # The label that awaits a photo, or None if dropped.
    homes: dict = field(default_factory=dict)  # The class of a folder, if their names differ.
    data: dict = field(default_factory=dict)  # By label.
    probes: dict = field(default_factory=dict)
    keep: float | None = None

    def classes(self):
        return by_label(self.labels)

    def home_of(self, folder):
        return self.homes.get(folder.name, folder.name)

    def relabel(self, old, new):
        self.homes.setdefault(old, old)
        for labels in (self.labels, self.probes, self.away, self.homes):
            labels |= {key: new for key, label in labels.items() if label == old}
        if joined := self.data.pop(old, {}) | self.data.get(new, {}):
            self.data[new] = joined

    def drop(self, names):
        for name in names:
            del self.labels[name], self.ids[name]
            self.away[name] = None

    def remove(self, label):
        self.drop(self.classes()[label])
        self.data.pop(label, None)
        self.away |= {name: None for name, due in self.away.items() if due == label}
        self.probes = {file: own for file, own in self.probes.items() if own != label}
        self.homes = {folder: own for folder, own in self.homes.items() if own != label}

    def follow(self, source, prune):
        """A file that is new, or in another folder than last time, goes to its folder's class."""
        for name, folder in ((file.name, file.parent) for file in source.glob("*/*")):
            if self.seen_in.get(name) != folder:
                self.labels[name], self.seen_in[name] = self.home_of(folder), folder
                self.away.pop(name, None)
            elif self.away.get(name):
                self.labels[name] = self.away.pop(name)
        for name in self.missing_from(source) if prune else []:
            label, _ = self.labels.pop(name), self.ids.pop(name)
            if label == self.home_of(self.seen_in[name]):
                del self.seen_in[name]
            else:
                self.away[name] = label

    def missing_from(self, source):
        own = [n for n in self.labels if n in self.seen_in and self.seen_in[n].parent == source]
        return [name for name in own if not any(source.glob(f"*/{name}"))]


def by_label(files):
    return {label: [f for f in files if files[f] == label] for label in set(files.values())}


class Walk:
    def __init__(self, seed, folder, **how):
        self.rng, self.folder, self.how = np.random.default_rng(seed), folder, how
        self.drawn, self.meant, self.past, self.used_ids = 0, Meant(), [], set()
        self.files, self.deleted = {}, {}  # By name: where each is, and where it was.
        for source, kind in ("shop", "a"), ("shop", "b"), ("shop", "c"), ("other", "c"):
            self.draw(folder / source / kind, kind, 4)
        self.anchors = {name for name in self.files if name.endswith("-0.png")}
        self.meant.follow(folder / "shop", prune=False)
        out = folder / "edited.fv"
        self.index = fewvit.Index.build(folder / "shop", out, keep_photos=True, **how)
        self.onlooker = fewvit.Index(self.index.path)
        self.check()

    def step(self):
        edits = [self.new, self.more, self.upload, self.add_again, self.remove, self.rename]
        edits += [self.drop, self.move, self.merge, self.set, self.calibrate, *[self.sync] * 6]
        on_disk = [self.save_file, self.move_file, self.delete_file, self.restore_file] * 2
        others = [self.reopen, self.rebuild, self.forget, *[self.undo] * 4]
        action = self.rng.choice(edits + on_disk + others)
        if not self.meant.labels and action != self.undo:
            action = self.new
        before = deepcopy(self.meant)
        with self.index.recording() as made:
            action(self.any_label())
        if made:
            assert len(made) == 1 and action in edits
            self.past = [*self.past, before][-MOST_EDITS:]
        else:
            assert action == self.undo or self.meant.labels == before.labels
        return action.__name__

    def any_of(self, things):
        return sorted(things)[self.rng.integers(len(things))]

    def any_label(self):
        return self.any_of(self.meant.classes() or ["none"])

    def fresh_label(self):
        self.drawn += 1
        return f"n{self.drawn}"

    def some_photos(self):
        names = sorted(self.meant.labels)
        return [names[n] for n in self.rng.permutation(len(names))[: self.rng.integers(1, 4)]]

    def named(self, names):
        return [self.meant.ids[n] if self.rng.integers(2) else self.files[n] for n in names]

    def draw(self, folder, kind, count):
        self.drawn += 1
        folder.mkdir(parents=True, exist_ok=True)
        files = [folder / f"{self.drawn}-{n}.png" for n in range(count)]
        for number, file in enumerate(files):
            picture(kind, number, seed=self.drawn).save(file)
            self.files[file.name] = file
        return files

    def put(self, name, folder):
        folder.mkdir(exist_ok=True)
        self.files[name] = self.files[name].rename(folder / name)

    def new(self, _):
        self.more(self.fresh_label())

    def more(self, label):
        files = self.draw(self.folder / "loose", label, self.rng.integers(1, 5))
        assert self.index.add(label, files) == len(files)
        self.meant.labels |= {file.name: label for file in files}

    def upload(self, label):
        batch = self.index.batch(labels := [label, self.fresh_label(), label])
        for each in labels:
            batch.add(each, files := self.draw(self.folder / "loose", each, 1))
            self.meant.labels[files[0].name] = each
        assert batch.finish() == 3

    def add_again(self, label):
        names = self.some_photos()
        moved = self.index.add(label, [self.files[name] for name in names])
        assert moved == sum(self.meant.labels[name] != label for name in names)
        self.meant.labels |= dict.fromkeys(names, label)

    def remove(self, label):
        self.index.remove(label)
        self.meant.remove(label)

    def rename(self, label):
        self.index.rename(label, new := self.fresh_label())
        self.meant.relabel(label, new)

    def drop(self, _):
        names = self.some_photos()
        assert self.index.drop(self.named(names)) == len(names)
        self.meant.drop(names)

    def move(self, label):
        names, label = self.some_photos(), self.any_of([label, label, self.fresh_label()])
        moved = self.index.move(label, self.named(names))
        assert moved == sum(self.meant.labels[name] != label for name in names)
        self.meant.labels |= dict.fromkeys(names, label)

    def merge(self, source):
        if (target := self.any_label()) != source:
            self.index.merge(source, target)
            self.meant.relabel(source, target)

    def set(self, label):
        data = {f"key{self.rng.integers(2)}": f"00{self.fresh_label()}"}
        self.meant.data[label] = self.meant.data.get(label, {}) | data
        assert self.index.set(label, data) == self.meant.data[label]

    def calibrate(self, _):
        labels, apart = sorted(self.meant.classes()), self.folder / "loose"
        self.meant.probes = {file: each for each in labels for file in self.draw(apart, each, 4)}
        self.meant.keep = self.rng.choice([0.6, 0.99])
        self.index.calibrate(by_label(self.meant.probes), keep=self.meant.keep)

    def sync(self, _):
        source, prune = self.folder / self.any_of(["shop", *SOURCES]), bool(self.rng.integers(2))
        before = dict(self.meant.labels)
        self.meant.follow(source, prune)
        result, after = self.index.sync(source, prune=prune, force=True), self.meant.labels
        assert result["added"] == len(after.keys() - before)
        assert result["moved"] == sum(after[n] != before[n] for n in after.keys() & before)
        assert result["removed"] == len(before.keys() - after)

    def save_file(self, _):
        source = self.folder / self.any_of(SOURCES)
        kind = self.any_of([*"abc", self.fresh_label()])
        is_new = not (source / kind).exists()
        first, _ = self.draw(source / kind, kind, 2)
        self.anchors |= {first.name} if is_new else set()

    def movable_files(self):
        """One file stays in each folder, since an emptied one may mean that two were merged."""
        files = [file for source in SOURCES for file in (self.folder / source).glob("*/*")]
        return [file for file in files if file.name not in self.anchors]

    def move_file(self, _):
        if files := self.movable_files():
            file = self.any_of(files)
            self.put(file.name, self.any_of(list(file.parent.parent.iterdir())))

    def delete_file(self, _):
        if files := self.movable_files():
            file = self.any_of(files)
            self.deleted[file.name] = file.parent
            self.put(file.name, self.folder / "bin")

    def restore_file(self, _):
        if self.deleted:
            self.put(name := self.any_of(self.deleted), self.deleted.pop(name))

    def undo(self, _):
        if self.past:
            self.index.undo()
            self.meant = self.past.pop()
        else:
            with pytest.raises(fewvit.FewvitError, match="nothing to undo"):
                self.index.undo()

    def forget(self, _):
        self.index.forget()
        self.past = []

    def rebuild(self, _):
        self.index.rebuild()

    def reopen(self, _):
        self.index = fewvit.Index(self.index.path)

    def check(self):
        meant, info, listed = self.meant, self.onlooker.info(), self.onlooker.list()
        assert sorted((Path(p["path"]).name, p["label"]) for p in listed) == sorted(
            meant.labels.items()
        )
        assert info["classes"] == {label: len(own) for label, own in meant.classes().items()}
        waiting = {label: data for label, data in info.get("empty_classes", {}).items() if data}
        assert info["data"] | waiting == meant.data
        assert info["calibration"]["keep"] == (meant.keep or 0.95)
        for photo in listed:
            if (name := Path(photo["path"]).name) not in meant.ids:
                assert photo["id"] not in self.used_ids
            assert meant.ids.setdefault(name, photo["id"]) == photo["id"]
            self.used_ids.add(photo["id"])
        if meant.labels:
            answer = self.onlooker.predict(QUERIES[0], top=99)
            assert dict(answer.top).keys() == meant.classes().keys()

    def usable_probes(self):
        return {f: label for f, label in self.meant.probes.items() if label in self.meant.classes()}

    def can_be_built(self):
        """No build takes a `keep` alone."""
        return self.meant.labels and (self.usable_probes() or not self.meant.keep)

    def fresh(self):
        meant = self.meant
        data = {label: [self.files[n] for n in own] for label, own in meant.classes().items()}
        built = fewvit.Index.build(data, self.folder / "fresh.fv", force=True, **self.how)
        if probes := self.usable_probes():
            built.calibrate(by_label(probes), keep=meant.keep)
        for label in meant.data.keys() & data.keys():
            built.set(label, meant.data[label])
        return built
