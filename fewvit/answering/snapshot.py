"""One revision of an index: vectors in, answers out. It needs no torch."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewvit.answering.inspecting import Finding, PatchMemories
from fewvit.answering.nearest import ExemplarCache, closest_among, distances
from fewvit.answering.search import (
    CompressedSearch,
    ExactSearch,
    read_scoring_gallery,
    stored_scorer,
)
from fewvit.arrays import unit
from fewvit.calibration.calibration import Outcome, outcomes
from fewvit.encoders.ensemble import Embedded, vectors_of
from fewvit.errors import FewvitError, StaleError, StateError, log, plural
from fewvit.heads.ranking import PATCHES, RIVALS, Ranking, certainty, familiarity, locate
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
from fewvit.store.schema import ClassRow, Photo
from fewvit_episodes.sampler import positions

NEIGHBOUR_CLASSES = 5


class Neighbour(NamedTuple):
    photo: Photo
    label: str


class Trust(NamedTuple):
    """How far to trust the answer for one image alone."""

    class_id: int
    finding: Finding
    certainty: float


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
    patches: PatchMemories

    @classmethod
    def load(cls, path: Path, reader: Reader, previous: "Snapshot | None" = None) -> "Snapshot":
        if reader.manifest.fit is None:
            raise StateError(f"{path} has no classes. Add one with `fewvit index add`.")
        search: ExactSearch | CompressedSearch
        if reader.manifest.rule:
            search = CompressedSearch(reader, previous.search if previous else None)
        else:
            search = ExactSearch(*read_scoring_gallery(reader))
        manifest, exemplars = reader.manifest, ExemplarCache(search.memory)
        return cls(path, reader.revision, manifest, search, exemplars, PatchMemories(manifest))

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
                    # "Unknown" and `sure` were calibrated on single photos, so they go by those.
                    trust = self._trust(read, ranking, readable[rows])
                    if joint is not None:
                        ranking = replace(ranking, logits=joint[rows])
                    found += self._answers(read, ranking, readable[rows], vectors[rows], trust, top)
        if neighbours:
            found = list(map(partial(self._with_neighbours, neighbours), found, readable))
        each = iter(found)
        return [Answer.unreadable(i.path, i.error) if i.error else next(each) for i in images]

    def neighbours(self, image: Embedded, count: int) -> list[Neighbour]:
        """Return the closest photos of the likeliest classes, closest first."""
        require_build(self.path, self.manifest.build, [image])
        with reading_if_needed(self.path, self.revision) as read:
            (ranking,) = self.search.rankings(read, image.vectors[:1], NEIGHBOUR_CLASSES)
            if not (ids := _likeliest(ranking)[0].tolist()):
                return []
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
        """Return how far each embedding lies from its `nearest` photo, or 1 if there is none."""
        if not self.manifest.ledger.rows.get("enrolled"):
            return np.ones(len(vectors))
        nearest: list[Photo] = []
        with reading_if_needed(self.path, self.revision) as read:
            for ranking in self.search.rankings(read, vectors, NEIGHBOUR_CLASSES):
                nearest += self._nearest(read, _likeliest(ranking), vectors[ranking.rows])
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
        trusts: Sequence[Trust],
        top: int,
    ) -> Iterator[Answer]:
        calibration = self.manifest.calibration
        logs = ranking.log_probabilities(calibration.temperature)
        listed = np.ones(len(images), int)  # The length of each shortlist.
        if calibration.cutoff is not None:
            listed = np.maximum(1, (np.exp(logs) >= calibration.cutoff).sum(1))
        best = ranking.best(max(top, listed.max()))
        probabilities = np.exp(np.take_along_axis(logs, best[:, :top], 1)).tolist()
        ids, likeliest = ranking.ids[best], _likeliest(ranking)
        nearest = self._nearest(read, likeliest, vectors)
        classes = self.search.classes(read, np.append(ids, likeliest).tolist())
        for row, (class_ids, trust) in enumerate(zip(ids.tolist(), trusts, strict=True)):
            labels, winner = [classes[each].label for each in class_ids], classes[class_ids[0]]
            unknown, sure = self._verdict(trust, winner)
            prediction = Prediction(
                path=images[row].path,
                box=Box.parse(images[row].box) if images[row].box else None,
                label=labels[0],
                confidence=probabilities[row][0],
                top=tuple(map(Candidate, labels, probabilities[row])),
                unknown=unknown,
                only_class=self.manifest.classes == 1,
                sure=sure,
                nearest=nearest[row].path if nearest else None,
                shortlist=None if calibration.cutoff is None else tuple(labels[: listed[row]]),
                data=None if unknown else winner.mapping or None,
                **trust.finding._asdict(),
            )
            thumbnails = Thumbnails(images[row].thumbnail)
            if nearest:
                read_nearest = partial(_thumbnail_of, self.path, nearest[row])
                owner = classes[nearest[row].class_id or 0].label
                thumbnails = Thumbnails(images[row].thumbnail, read_nearest, owner)
            yield Answer(illustrated(prediction, thumbnails), trust.certainty)

    def _verdict(self, trust: Trust, winner: ClassRow) -> tuple[bool | None, bool | None]:
        """Return `unknown` and `sure`."""
        calibration = self.manifest.calibration
        threshold = self.manifest.threshold_of(winner)
        unknown = None if threshold is None else trust.finding.familiarity < threshold
        if calibration.max_error is None:
            return unknown, None
        is_alone_too = trust.class_id == winner.id
        is_certain = trust.certainty > calibration.certainty_needed(winner.id)
        return unknown, is_certain and is_alone_too and unknown is False

    def _with_neighbours(self, count: int, answer: Answer, image: Embedded) -> Answer:
        near = tuple(
            EnrolledPhoto(p.id, label, p.path) for p, label in self.neighbours(image, count)
        )
        return answer._replace(prediction=altered(answer.prediction, neighbours=near))

    def _trust(self, read: LazyReader, ranking: Ranking, images: Sequence[Embedded]) -> list[Trust]:
        score, best = self.manifest.calibration.score, ranking.best(1 + RIVALS)
        ranked = np.take_along_axis(ranking.logits, best, 1).astype(float) / ranking.scale
        winners = ranking.ids[best[:, 0]].tolist()
        if score == PATCHES:
            findings = list(map(partial(self.patches.inspect, read), winners, images))
        elif score == "image":
            cosines = self._closest_cosines(read, _likeliest(ranking)[:, 0], vectors_of(images))
            findings = list(map(Finding, cosines.tolist()))
        else:
            findings = list(map(Finding, familiarity(ranked)[score].tolist()))
        known = np.array([finding.familiarity for finding in findings])
        return list(map(Trust, winners, findings, certainty(ranked, known, score).tolist()))

    def _closest_cosines(
        self, read: LazyReader, class_ids: np.ndarray, vectors: np.ndarray
    ) -> np.ndarray:
        cosines, winners = np.empty(len(vectors)), positions(class_ids.tolist())
        for group, rows in zip(self.exemplars.of(read, winners), winners.values(), strict=True):
            own, queries = group.directions, unit(vectors[rows])
            cosines[rows] = (own.points[own.closest(queries)] * queries).sum(1)
        return cosines

    def _nearest(self, read: LazyReader, likeliest: np.ndarray, vectors: np.ndarray) -> list[Photo]:
        if not likeliest.size:
            return []
        class_ids, choices = np.unique(likeliest, return_inverse=True)
        groups = self.exemplars.of(read, class_ids.tolist())
        sets, queries = [group.located for group in groups], locate(self.search.memory, vectors)
        found = closest_among(sets, choices.reshape(likeliest.shape), queries)
        return [groups[number].photos[row] for number, row in found]


def _likeliest(ranking: Ranking) -> np.ndarray:
    """Return the ids of each query's best classes that have photos."""
    shown = ranking.of_photos()
    return shown.ids[shown.best(NEIGHBOUR_CLASSES)]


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
