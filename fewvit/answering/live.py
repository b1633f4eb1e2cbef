"""An open index file: its newest snapshot, and the embedder that goes with it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from fewvit.answering.snapshot import Snapshot, rebuilt
from fewvit.encoders.embedding import Embedded
from fewvit.encoders.engine import graph_runner
from fewvit.encoders.ensemble import Embedder
from fewvit.networks.devices import choose_device, gpu_likely
from fewvit.results import Answer
from fewvit.store.connection import BUSY_SECONDS, BusyError, MovedError, WriteLock, reading
from fewvit.store.manifest import Build, Manifest
from fewvit.store.reader import Reader

if TYPE_CHECKING:
    from fewvit.networks.model import Model

GPU_JOB = 500  # Images. For fewer, importing torch costs more than a GPU saves.
PATIENCE = 1.0  # Seconds to wait for a writer's commit, before answering from the last snapshot.

Result = TypeVar("Result")


class LiveIndex:
    """Threads may share it. Its locks only keep two of them from loading the same thing."""

    def __init__(self, path: Path, device: str) -> None:
        self.path, self.device = path, device
        self._snapshot: Snapshot | None = None
        self._embedders: dict[tuple[str, bool], Embedder] = {}  # By build, and whether on a GPU.
        self._models: dict[str, Model] = {}  # By build.
        self._commits_seen = 0  # When the snapshot was last known to be the newest.
        self._loading_snapshot, self._loading_model = threading.Lock(), threading.RLock()

    @property
    def has_answered(self) -> bool:
        return self._snapshot is not None

    def manifest(self) -> Manifest:
        with reading(self.path) as reader:
            return reader.manifest

    def stamp(self) -> tuple[int, int]:
        """Return what changes with an edit, and is far quicker to ask for than the revision."""
        with suppress(OSError):
            return WriteLock.commits, self.path.stat().st_mtime_ns
        return WriteLock.commits, 0

    def snapshot(self, patience: float = PATIENCE, read_ahead: bool = True) -> Snapshot:
        """If the file is busy, the last one serves, unless this process has edited since."""
        commits = WriteLock.commits
        last = self._snapshot if commits == self._commits_seen else None
        try:
            with (
                reading(self.path, patience=patience if last else BUSY_SECONDS) as reader,
                self._loading_snapshot,
            ):
                if not self._snapshot or self._snapshot.revision != reader.revision:
                    self._snapshot = Snapshot.load(self.path, reader, self._snapshot)
                self._commits_seen = commits
                if read_ahead:
                    self._snapshot.albums.read_ahead(reader)
                return self._snapshot
        except BusyError:
            if last:
                return last
            raise

    def embedder(self, build: Build, images: int) -> Embedder:
        """Return the stored graph on a CPU, and the torch model on a GPU."""
        key = build.id, self._wants_gpu(images)
        if embedder := self._embedders.get(key):
            return embedder
        with self._loading_model:
            if key not in self._embedders:
                current = {k: v for k, v in self._embedders.items() if k[0] == build.id}
                self._embedders = current | {key: self._load_embedder(build, on_gpu=key[1])}
            return self._embedders[key]

    def model(self, build: Build) -> Model:
        from fewvit.networks.model import unpack

        with self._loading_model:
            if build.id not in self._models:
                with self.reading(build) as reader:
                    stored = reader.description("model"), reader.blob("weights")
                self._models = {build.id: unpack(*stored).to(choose_device(self.device))}
            return self._models[build.id]

    def _wants_gpu(self, images: int) -> bool:
        if self.device == "cpu" or (
            self.device == "auto" and not (images >= GPU_JOB and gpu_likely())
        ):
            return False
        return choose_device(self.device).type != "cpu"

    def _load_embedder(self, build: Build, on_gpu: bool) -> Embedder:
        with self.reading(build) as reader:
            graph = b"" if on_gpu else reader.blob("graph")
        if graph:
            return Embedder(graph_runner(graph), build.graph_spec, build=build.id)
        from fewvit.networks.model import embedder_of

        return replace(embedder_of(self.model(build)), build=build.id)

    @contextmanager
    def reading(self, build: Build) -> Iterator[Reader]:
        """Read the newest revision, unless it belongs to another build."""
        with reading(self.path) as reader:
            if reader.manifest.build.id != build.id:
                raise rebuilt(self.path)
            yield reader


class Job:
    """One stream of images. It keeps its embedder, and follows edits for as long as that fits.

    After a rebuild with another model it goes on with its last snapshot, or stops if that needs
    the file.
    """

    def __init__(self, index: LiveIndex, images: int) -> None:
        # One image needs few classes' photos, but a second job is seldom the last.
        self._index, self._read_ahead = index, images != 1 or index.has_answered
        self._began: tuple[int, int] | None = index.stamp()
        self.snapshot = index.snapshot(read_ahead=self._read_ahead)
        self.embedder = index.embedder(self.snapshot.manifest.build, images)

    def answers(self, images: Sequence[Embedded], top: int, neighbours: int = 0) -> list[Answer]:
        return self.ask(lambda snapshot: snapshot.answers(images, top, neighbours))

    def together(self, images: Sequence[Embedded], top: int, neighbours: int) -> list[Answer]:
        return self.ask(lambda snapshot: snapshot.answers(images, top, neighbours, together=True))

    def one_by_one(self, images: Sequence[Embedded], top: int, neighbours: int) -> Iterator[Answer]:
        """Answer as a batch. If the caller edits the index between two, answer the rest again."""
        while images:
            stamp = self._index.stamp()
            for answer in self.answers(images, top, neighbours):
                images = images[1:]
                yield answer
                if self._index.stamp() != stamp:
                    break

    def ask(self, question: Callable[[Snapshot], Result]) -> Result:
        began, self._began = self._began, None
        if began == self._index.stamp():  # So a job of one batch opens the file only once.
            with suppress(MovedError):
                return question(self.snapshot)
        while True:
            newest = self._index.snapshot(patience=0, read_ahead=self._read_ahead)
            same_build = newest.manifest.build.id == self.embedder.build
            if same_build:
                self.snapshot = newest
            try:
                return question(self.snapshot)
            except MovedError:
                if not same_build:
                    raise rebuilt(self._index.path) from None
