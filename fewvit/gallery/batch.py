"""Photos that arrive a few at a time, and are enrolled together as one edit."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from fewvit.answering.live import LiveIndex
from fewvit.datasets.examples import Example, scenes_of
from fewvit.datasets.inputs import WARN, Images, gather
from fewvit.datasets.reading import require_small_pile
from fewvit.encoders.ensemble import Embedded, all_readable, labelled
from fewvit.errors import listing, log
from fewvit.gallery import edits
from fewvit.gallery.copies import (
    copying,
    embed_copies,
    ensemble_of,
    scenes_with_copies,
    with_copies,
)
from fewvit.gallery.levelling import make_room
from fewvit.gallery.lookup import stored_label
from fewvit.gallery.photos import NewScene
from fewvit.store.connection import reading
from fewvit.store.reader import Reader
from fewvit.store.schema import Role, fingerprint


@dataclass(frozen=True)
class Prepared:
    """Images, each embedded and with its copy. Another process can enrol them without a model."""

    copied: list[tuple[Embedded, bytes]]
    scenes: Sequence[tuple[NewScene, bytes]] = ()  # That any boxes among them lie in.


def prepare(
    index: LiveIndex,
    images: Images | Iterable[Example],
    backgrounds: Iterable[Path] = (),
    role: Role = "enrolled",
) -> Prepared:
    examples = [each if isinstance(each, Example) else Example(each, "") for each in gather(images)]
    scenes = scenes_of(examples, backgrounds) if index.manifest().build.detect else []
    return Prepared(embed_with_copies(index, examples, role), list(scenes_with_copies(scenes)))


def embed_with_copies(
    index: LiveIndex, examples: Sequence[Example], role: Role = "enrolled"
) -> list[tuple[Embedded, bytes]]:
    """An example keeps its label and its group."""
    images = [each.image for each in examples]
    make_room(index, images if role == "enrolled" else ())
    copied = list(with_copies(images, ensemble_of(index, role).embed(images)))
    for example, (result, _) in zip(examples, copied, strict=True):
        result.label, result.group = example.label, example.group
    return copied


class Batch:
    """Nothing shows in the index before `finish`. Every photo's copy is kept.

    Each of the `labels` means the class that has it now, whatever becomes of its name meanwhile.
    """

    def __init__(self, index: LiveIndex, labels: Iterable[str]) -> None:
        self._index, self._images = index, list[Embedded]()
        self._unlabelled: list[Embedded] = []
        self._scenes: dict[str, NewScene] = {}  # By hash.
        self._classes: dict[str, int] = {}
        self.follow(labels)
        with reading(index.path) as reader:
            self._first_correction = reader.next_id("corrections")
        self._stack = ExitStack()
        self._copier = self._stack.enter_context(copying(index.path, keep_photos=True))

    def follow(self, labels: Iterable[str]) -> None:
        """Take more `labels`."""
        stored = [stored_label(self._index, label) for label in labels]
        with reading(self._index.path) as reader:
            rows = filter(None, map(reader.class_named, stored))
            self._classes = {row.label: row.id for row in rows} | self._classes

    def add(self, label: str | None, images: Prepared | Images) -> None:
        """Without a `label`, they are examples with their own."""
        prepared = images if isinstance(images, Prepared) else prepare(self._index, images)
        copied = prepared.copied
        named = [
            Example(each.caption or b"", stored_label(self._index, label or each.label), each.group)
            for each, _ in copied
        ]
        if not any(result.error is None for result, _ in copied):
            all_readable([result for result, _ in copied])
        self._images += labelled(named, self._copier.hold(copied), WARN)
        new = (each for each in prepared.scenes if each[0].image.hash not in self._scenes)
        self._scenes |= {scene.image.hash: scene for scene in self._copier.hold_scenes(new)}

    def add_unlabelled(self, images: Prepared | Images) -> None:
        """They join the pile, as an edit of their own."""
        if not isinstance(images, Prepared):
            images = prepare(self._index, images, role="unlabelled")
        require_small_pile(len(self._unlabelled) + len(images.copied))
        examples = [Example(each.caption or b"", "") for each, _ in images.copied]
        self._unlabelled += labelled(examples, self._copier.hold(images.copied), WARN)

    def finish(self) -> int:
        """Return how many photos their classes, or the pile, did not have yet."""
        build, removed = self._index.manifest().build, list[str]()
        held: dict[Role, list[Embedded]] = {
            "enrolled": self._images,
            "unlabelled": self._unlabelled,
        }
        for role, images in held.items():
            if stale := [image for image in images if image.build != build.id]:  # A rebuild came.
                copies = (image.copy() for image in stale if image.copy)
                fresh = embed_copies(self._index, copies, role)
                for image, new in zip(stale, fresh, strict=True):
                    image.vectors, image.patches, image.build = new.vectors, new.patches, new.build

        def sort(reader: Reader) -> Sequence[Embedded]:
            now = self._labels_now(reader)
            removed[:] = sorted({image.label for image in self._images} - now.keys())
            return [replace(i, label=now[i.label]) for i in self._images if i.label in now]

        added = edits.add(self._index.path, self._images, sort, [*self._scenes.values()])
        if self._unlabelled:
            added += edits.add_unlabelled(self._index.path, self._unlabelled)
        if removed:
            names = listing(list(map(repr, removed)))
            log.warning(f"Left out the photos for {names}, since that was removed meanwhile.")
        self.close()
        return added

    def close(self) -> None:
        self._images, self._unlabelled, self._scenes = [], [], {}
        self._stack.close()

    def _labels_now(self, reader: Reader) -> dict[str, str]:
        """A class that was merged has left a correction, and one that was removed has not."""
        labels = {row.id: row.label for row in (*reader.classes(), *reader.empty_classes())}
        since = [c for c in reader.corrections() if c.id >= self._first_correction and not c.hash]
        heirs = {each.filed_as: each.class_id or 0 for each in reversed(since)}
        now = {image.label: image.label for image in self._images}
        for label, class_id in self._classes.items():
            now[label] = labels.get(class_id) or labels.get(heirs.get(fingerprint(label), 0), "")
        return {label: current for label, current in now.items() if current}
