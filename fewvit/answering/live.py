"""An open index file, and a stream of images through its newest snapshot and ensemble."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from operator import length_hint
from pathlib import Path
from typing import TypeVar

from fewvit.answering.snapshot import Snapshot, rebuilt
from fewvit.encoders.encoder import Encoder, by_graph
from fewvit.encoders.engine import TORCH, Choice, Engine, Graph, Runner
from fewvit.encoders.ensemble import Embedded, Ensemble
from fewvit.encoders.finder import Finder, Scanner, graph_run
from fewvit.encoders.inspector import Inspector, PatchEngine, patch_threads
from fewvit.errors import StateError, log
from fewvit.heads.fitter import Saved
from fewvit.images.sources import ImageLike
from fewvit.results import Answer, Prediction
from fewvit.store.connection import BUSY_SECONDS, BusyError, MovedError, WriteLock, reading
from fewvit.store.manifest import Build, Manifest
from fewvit.store.reader import Reader
from fewvit.threads import gathered, noting

PATIENCE = 1.0  # Seconds to wait for a writer's commit, before answering from the last snapshot.

Result = TypeVar("Result")
TorchEngine = Callable[[Sequence[Saved], str, str], Engine]  # Given a precision and a device.
GATHER_SECONDS = 0.05  # Answers are cheaper together, and nobody minds waiting this long.


class LiveIndex:
    """Threads may share it. Its locks only keep two of them from loading the same thing."""

    def __init__(
        self, path: Path, device: str, in_torch: TorchEngine, portable: bool = False
    ) -> None:
        self.path, self.device, self._in_torch, self._portable = path, device, in_torch, portable
        self._snapshot: Snapshot | None = None
        self._ensemble: Ensemble | None = None
        self._running: tuple[str, dict[str, Runner]] | None = None  # With its build's id.
        self._finding: tuple[str, Runner] | None = None  # With its graph's hash.
        self._commits_seen = 0  # When the snapshot was last known to be the newest.
        self._is_locked_out = False  # Since the last try. Another wait would be in vain too.
        self._loading_snapshot, self._loading_ensemble = threading.Lock(), threading.Lock()
        self._loading_runners, self._loading_finder = threading.Lock(), threading.Lock()

    def as_exported(self) -> "LiveIndex":
        """Return the same file, with its graphs run as their export would be."""
        return LiveIndex(self.path, "cpu", self._in_torch, portable=True)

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
        patience = 0 if self._is_locked_out else patience
        try:
            with (
                reading(self.path, patience=patience if last else BUSY_SECONDS) as reader,
                self._loading_snapshot,
            ):
                if not self._snapshot or self._snapshot.revision != reader.revision:
                    self._snapshot = Snapshot.load(self.path, reader, self._snapshot)
                self._commits_seen, self._is_locked_out = commits, False
                if read_ahead:
                    self._snapshot.exemplars.read_ahead(reader)
                return self._snapshot
        except BusyError:
            self._is_locked_out |= patience > 0
            if last:
                return last
            raise

    def ensemble(self, build: Build) -> Ensemble:
        """The engine goes by the device alone, so that no answer depends on the size of its job."""
        with self._loading_ensemble:
            if self._ensemble is None or self._ensemble.build != build.id:
                groups, inspector = by_graph(build.encoders), build.inspector
                engines = {name: self._engine(build, group) for name, group in groups.items()}
                runner = self.runners(build).get("inspector")
                patches = PatchEngine(inspector, runner) if inspector and runner else None
                self._ensemble = Ensemble(
                    build.encoders, engines, build.id, 0, build.any_angle, patches
                )
            return self._ensemble

    def runners(self, build: Build) -> dict[str, Runner]:
        """Return one for each of the build's graphs that torch does not stand in for."""
        with self._loading_runners:
            if self._running is None or self._running[0] != build.id:
                firsts = (group[0] for group in by_graph(build.encoders).values())
                runners = {
                    e.name: self._runner(build, e.name, e) for e in firsts if not self._why_torch(e)
                }
                if inspector := build.inspector:
                    runners["inspector"] = self._runner(
                        build, "inspector", inspector, patch_threads()
                    )
                self._running = build.id, runners
            return self._running[1]

    def finder(self) -> tuple[Finder, Scanner]:
        """Return the newest finder's record, and what runs it."""
        with reading(self.path) as reader:
            build, finder = reader.manifest.build, reader.manifest.finder
            if finder is None:
                raise StateError(f"{self.path} cannot find objects. {why_no_finder(reader)}")
            run = graph_run(self._finder_runner(reader, finder))
        side = max(encoder.preprocess.least_side for encoder in build.encoders)
        side *= not build.inspector  # It needs a crop's every pixel.
        return finder, Scanner(finder.framing, run, build.levels, side)

    def choices(self) -> dict[str, Choice]:
        """Say what runs each graph here, and why. To know that, it compiles any that are new."""
        with reading(self.path) as reader:
            build, finder = reader.manifest.build, reader.manifest.finder
            finding = {"finder": self._finder_runner(reader, finder)} if finder else {}
        in_torch = {
            name: Choice(TORCH, "fp32" if first.precision == "fp32" else "16 bits", why)
            for name, (first, *_) in by_graph(build.encoders).items()
            if (why := self._why_torch(first))
        }
        runners = self.runners(build) | finding
        return in_torch | {name: runner.choice() for name, runner in runners.items()}

    def _why_torch(self, encoder: Encoder) -> str:
        if not encoder.graph:
            return "the model is not an ONNX graph"
        return "" if self.device in ("auto", "cpu") else f"the device is {self.device}"

    def _engine(self, build: Build, encoders: list[Encoder]) -> Engine:
        if runner := self.runners(build).get(encoders[0].name):
            return runner.engine(encoders)
        with self.reading(build) as reader:
            saved = [reader.saved(encoder.name) for encoder in encoders]
        return self._in_torch(saved, encoders[0].precision, self.device)

    def _runner(
        self, build: Build, name: str, record: Encoder | Inspector, threads: int = 1
    ) -> Runner:
        with self.reading(build) as reader:
            size = reader.blob_size(f"{name}/graph")
        graph = Graph(record.graph, record.precision, size, partial(self._graph, build, name))
        return Runner(graph, threads, self._portable)

    def _finder_runner(self, reader: Reader, finder: Finder) -> Runner:
        """Its graph is read at once, since an edit may replace it."""
        with self._loading_finder:
            if self._finding is None or self._finding[0] != finder.graph:
                graph = Graph.of(reader.blob("finder/graph"), finder.precision)
                self._finding = finder.graph, Runner(graph)
            return self._finding[1]

    def _graph(self, build: Build, name: str) -> bytes:
        with self.reading(build) as reader:
            return reader.blob(f"{name}/graph")

    @contextmanager
    def reading(self, build: Build) -> Iterator[Reader]:
        """Read the newest revision, unless it belongs to another build."""
        with reading(self.path) as reader:
            if reader.manifest.build.id != build.id:
                raise rebuilt(self.path)
            yield reader


def why_no_finder(reader: Reader) -> str:
    if reader.count("scene"):
        return "Learn that from its boxed scenes with `fewvit index rebuild --detect`."
    return "That takes scenes with boxes, such as COCO or YOLO data, for `fewvit index build DATA`."


class Job:
    """One stream of images. It keeps its ensemble, and follows edits for as long as that fits.

    After a rebuild with another model it goes on with its last snapshot, or stops if that needs
    the file.
    """

    def __init__(self, index: LiveIndex, images: int) -> None:
        # One image needs few classes' photos, but a second job is seldom the last.
        self._index, self._read_ahead = index, images != 1 or bool(index._snapshot)
        self._began: tuple[int, int] | None = index.stamp()
        self.snapshot = index.snapshot(read_ahead=self._read_ahead)
        self.ensemble = index.ensemble(self.snapshot.manifest.build)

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
            same_build = newest.manifest.build.id == self.ensemble.build
            if same_build:
                self.snapshot = newest
            try:
                return question(self.snapshot)
            except MovedError:
                if not same_build:
                    raise rebuilt(self._index.path) from None


def predictions(
    index: LiveIndex,
    images: Iterable[ImageLike],
    top: int,
    neighbours: int,
    together: bool,
    offer: Callable[[ImageLike, Embedded, Prediction], None] | None,
) -> Iterator[Prediction]:
    """`offer` is shown each image with its answer."""
    job, unanswered = Job(index, length_hint(images)), deque[ImageLike]()
    source = noting(images, unanswered) if offer else images
    batches = job.ensemble.batches(source, keep=False)
    answer_all: Callable[..., Iterable[Answer]] = job.one_by_one
    if together and _is_transductive(job):
        batches, answer_all = iter([list(chain.from_iterable(batches))]), job.together
    elif isinstance(images, list):  # Unlike a camera, it never keeps the next one waiting.
        batches = gathered(batches, GATHER_SECONDS)
    for batch in batches:
        for result, answer in zip(batch, answer_all(batch, top, neighbours), strict=True):
            if offer:
                offer(unanswered.popleft(), result, answer.prediction)
            yield answer.prediction


def _is_transductive(job: Job) -> bool:
    manifest = job.snapshot.manifest
    if manifest.scoring != "together":
        log.warning(
            f"--together changes nothing here: the head {manifest.build.head} answers each photo "
            "by itself. Build the index with a transductive head, such as --head tim."
        )
    return manifest.scoring == "together"
