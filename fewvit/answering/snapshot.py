"""One revision of an index: vectors in, answers out. It needs no torch."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewvit.answering.nearest import ExemplarCache, closest_among, distances
from fewvit.answering.search import (
    CompressedSearch,
    ExactSearch,
    read_scoring_gallery,
    stored_scorer,
)
from fewvit.arrays import log_softmax, unit
from fewvit.calibration.calibration import RIVALS, Outcome, familiarity, outcomes
from fewvit.encoders.ensemble import Embedded, vectors_of
from fewvit.errors import FewvitError, StaleError, StateError, log, plural
from fewvit.heads.ranking import Ranking, locate
from fewvit.images.sources import Box
from fewvit.results import (
    Answer,
    Candidate,
    EnrolledPhoto,
    Prediction,
    Thumbnails,
    altered,
    illustrated,
)
from fewvit.store.connection import LazyReader, reading, reading_if_needed
from fewvit.store.manifest import Build, Manifest
from fewvit.store.reader import Reader
from fewvit.store.schema import Photo
from fewvit_episodes.sampler import positions

NEIGHBOUR_CLASSES = 5


class Neighbour(NamedTuple):
    photo: Photo
    label: str


@dataclass(frozen=True)
class Snapshot:
    """It never changes and takes no lock, so any thread may use it.

    What it does not hold, it reads when a batch needs it. That raises `MovedError` if the file
    has left this revision by then.
    """

    path: Path
    revision: str
    manifest: Manifest
    search: ExactSearch | CompressedSearch
    exemplars: ExemplarCache

    @classmethod
    def load(cls, path: Path, reader: Reader, previous: "Snapshot | None" = None) -> "Snapshot":
        if reader.manifest.fit is None:
            raise StateError(f"{path} has no classes. Add one with `fewvit index add`.")
        search: ExactSearch | CompressedSearch
        if reader.manifest.rule:
            search = CompressedSearch(reader, previous.search if previous else None)
        else:
            search = ExactSearch(*read_scoring_gallery(reader))
        return cls(path, reader.revision, reader.manifest, search, ExemplarCache(search.memory))

    def answers(
        self, images: Sequence[Embedded], top: int, neighbours: int = 0, together: bool = False
    ) -> list[Answer]:
        """Answer for each image exactly as if it were alone, unless they come `together`."""
        require_build(self.path, self.manifest.build, images)
        readable = [image for image in images if not image.error]
        found: list[Answer] = []
        if readable:
            vectors = vectors_of(readable)
            joint = self._joint_logits(vectors) if together else None
            with reading_if_needed(self.path, self.revision) as read:
                for ranking in self.search.rankings(read, vectors, max(top, 1 + RIVALS)):
                    rows = ranking.rows
                    # "Unknown" was calibrated on single photos, so it always goes by those.
                    known = self._familiarity(read, ranking, vectors[rows]).tolist()
                    if joint is not None:
                        ranking = replace(ranking, logits=joint[rows])
                    found += self._answers(read, ranking, readable[rows], vectors[rows], known, top)
        if neighbours:
            found = list(map(partial(self._with_neighbours, neighbours), found, readable))
        each = iter(found)
        return [Answer.unreadable(i.path, i.error) if i.error else next(each) for i in images]

    def neighbours(self, image: Embedded, count: int) -> list[Neighbour]:
        """Return the closest photos of the likeliest classes, closest first."""
        require_build(self.path, self.manifest.build, [image])
        with reading_if_needed(self.path, self.revision) as read:
            (ranking,) = self.search.rankings(read, image.vectors[:1], NEIGHBOUR_CLASSES)
            (ids,) = ranking.ids[ranking.best(NEIGHBOUR_CLASSES)].tolist()
            groups, classes = self.exemplars.of(read, ids), self.search.classes(read, ids)
        everyone = [
            Neighbour(photo, classes[class_id].label)
            for class_id, group in zip(ids, groups, strict=True)
            for photo in group.photos
        ]
        points = np.concatenate([group.located.points for group in groups])
        gaps = distances(points, locate(self.search.memory, image.vectors[:1]))
        return [everyone[row] for row in np.argsort(gaps, kind="stable")[:count]]

    def gaps(self, vectors: np.ndarray) -> np.ndarray:
        """Return how far each embedding lies from its `nearest` photo."""
        nearest: list[Photo] = []
        with reading_if_needed(self.path, self.revision) as read:
            for ranking in self.search.rankings(read, vectors, NEIGHBOUR_CLASSES):
                likeliest = ranking.ids[ranking.best(NEIGHBOUR_CLASSES)]
                nearest += self._nearest(read, likeliest, vectors[ranking.rows])
            groups = self.exemplars.of(read, [photo.class_id or 0 for photo in nearest])
        others = [g.located.points[g.photos.index(p)] for g, p in zip(groups, nearest, strict=True)]
        return distances(np.stack(others), locate(self.search.memory, vectors))

    def outcomes(self, vectors: np.ndarray, truths: Sequence[int | None]) -> list[Outcome]:
        """Judge embeddings whose true classes are known, for calibration."""
        with reading_if_needed(self.path, self.revision) as read:

            def enrolled(class_id: int) -> np.ndarray:
                return self.exemplars.of(read, [class_id])[0].embeddings

            rankings = self.search.rankings(read, vectors, 1 + RIVALS)
            return list(outcomes(rankings, truths, vectors, enrolled))

    def _joint_logits(self, vectors: np.ndarray) -> np.ndarray | None:
        if self.manifest.scoring != "together":
            return None
        assert isinstance(self.search, ExactSearch)
        if len(vectors) < (classes := len(self.search.gallery.ids)):
            log.warning(
                f"--together needs a batch with several photos of every class, and this one has "
                f"{plural(len(vectors), 'photo')} for {classes:,} classes."
            )
        with reading(self.path, self.revision) as reader:
            scorer = stored_scorer(reader)
        return self.search.gallery.with_names(scorer().together(vectors), vectors)

    def _answers(
        self,
        read: LazyReader,
        ranking: Ranking,
        images: Sequence[Embedded],
        vectors: np.ndarray,
        known: Sequence[float],
        top: int,
    ) -> Iterator[Answer]:
        calibration = self.manifest.calibration
        logs = log_softmax(ranking.logits / calibration.temperature)
        listed = np.ones(len(images), int)  # The length of each shortlist.
        if calibration.cutoff is not None:
            listed = np.maximum(1, (np.exp(logs) >= calibration.cutoff).sum(1))
        best = ranking.best(max(top, NEIGHBOUR_CLASSES, listed.max()))
        probabilities = np.exp(np.take_along_axis(logs, best[:, :top], 1)).tolist()
        ids, threshold = ranking.ids[best], calibration.threshold
        nearest = self._nearest(read, ids[:, :NEIGHBOUR_CLASSES], vectors)
        classes = self.search.classes(read, ids.ravel().tolist())
        for row, class_ids in enumerate(ids.tolist()):
            labels = [classes[class_id].label for class_id in class_ids]
            unknown = None if threshold is None else known[row] < threshold
            prediction = Prediction(
                path=images[row].path,
                box=Box.parse(images[row].box) if images[row].box else None,
                label=labels[0],
                confidence=probabilities[row][0],
                top=tuple(map(Candidate, labels, probabilities[row])),
                unknown=unknown,
                nearest=nearest[row].path,
                shortlist=None if calibration.cutoff is None else tuple(labels[: listed[row]]),
                data=None if unknown else classes[class_ids[0]].mapping or None,
            )
            read_nearest = partial(_thumbnail_of, self.path, nearest[row])
            owner = classes[nearest[row].class_id or 0].label
            thumbnails = Thumbnails(images[row].thumbnail, read_nearest, owner)
            yield Answer(illustrated(prediction, thumbnails), known[row])

    def _with_neighbours(self, count: int, answer: Answer, image: Embedded) -> Answer:
        near = tuple(
            EnrolledPhoto(p.id, label, p.path) for p, label in self.neighbours(image, count)
        )
        return answer._replace(prediction=altered(answer.prediction, neighbours=near))

    def _familiarity(self, read: LazyReader, ranking: Ranking, vectors: np.ndarray) -> np.ndarray:
        score, best = self.manifest.calibration.score, ranking.best(1 + RIVALS)
        if score != "image":
            return familiarity(np.take_along_axis(ranking.logits, best, 1) / ranking.scale)[score]
        cosines, winners = np.empty(len(vectors)), positions(ranking.ids[best[:, 0]].tolist())
        for group, rows in zip(self.exemplars.of(read, winners), winners.values(), strict=True):
            own, queries = group.directions, unit(vectors[rows])
            cosines[rows] = (own.points[own.closest(queries)] * queries).sum(1)
        return cosines

    def _nearest(self, read: LazyReader, likeliest: np.ndarray, vectors: np.ndarray) -> list[Photo]:
        class_ids, choices = np.unique(likeliest, return_inverse=True)
        groups = self.exemplars.of(read, class_ids.tolist())
        sets, queries = [group.located for group in groups], locate(self.search.memory, vectors)
        found = closest_among(sets, choices.reshape(likeliest.shape), queries)
        return [groups[number].photos[row] for number, row in found]


def _thumbnail_of(path: Path, photo: Photo) -> bytes | None:
    """An answer may outlive its index."""
    with suppress(FewvitError), reading(path) as reader:
        return reader.thumbnail(photo)
    return None


def require_build(path: Path, build: Build, images: Sequence[Embedded]) -> None:
    """Vectors from the model of another build would be nonsense in this one."""
    if any(image.build != build.id for image in images):
        raise rebuilt(path)


def rebuilt(path: Path) -> FewvitError:
    return StaleError(f"{path} was rebuilt with another model meanwhile. Try again.")
