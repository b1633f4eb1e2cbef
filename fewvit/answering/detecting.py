"""Detecting: the finder gives boxes, and the index names each as it would a photo."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import length_hint

from fewvit.answering.live import Job, LiveIndex
from fewvit.encoders.finder import Sighting
from fewvit.errors import FewvitError
from fewvit.images.decoding import UnreadableError
from fewvit.images.sources import ImageLike, path_of
from fewvit.options import coerce
from fewvit.progress import counted
from fewvit.results import Detection, Prediction, altered
from fewvit.threads import batches_in_threads, noting

Watch = Callable[[ImageLike], None]  # It is shown each image, just before its answer comes.


def detections(
    index: LiveIndex,
    images: Iterable[ImageLike],
    top: int,
    min_score: float | None,
    watch: Watch | None = None,
) -> Iterator[Detection]:
    """An object's score is the finder's, times the confidence in its label."""
    finder, scanner = index.finder()
    least = finder.min_score if min_score is None else coerce("min-score", min_score, float)
    if not 0 <= least <= 1:
        raise FewvitError(f"--min-score must be from 0 to 1, not {least:g}.")
    job, unanswered = Job(index, images=0), deque[ImageLike]()

    def sight(image: ImageLike) -> Sighting | UnreadableError:
        try:
            return scanner.sight(image, least)
        except UnreadableError as error:
            return error

    source = counted("Finding", noting(images, unanswered))
    for batch in batches_in_threads(sight, source, live=not length_hint(images), ahead=1):
        for seen in batch:
            path = path_of(image := unanswered.popleft())
            if watch:
                watch(image)
            if isinstance(seen, UnreadableError):
                yield Detection(path=path, error=str(seen))
                continue
            answers = job.answers(list(job.ensemble.embed(seen.crops, keep=False)), top)
            objects = _objects(path, seen, [answer.prediction for answer in answers], least)
            yield Detection(path=path, objects=objects, size=seen.size)


def _objects(
    path: str | None, seen: Sighting, answers: Sequence[Prediction], least: float
) -> tuple[Prediction, ...]:
    scores = [score * answer.confidence for score, answer in zip(seen.scores, answers, strict=True)]

    def in_the_scene(row: int) -> Prediction:
        box, worst = seen.boxes[row], answers[row].worst_box
        worst = worst and worst.placed(seen.crops[row].size, box)
        return altered(answers[row], path=path, box=box, worst_box=worst, score=scores[row])

    return tuple(
        in_the_scene(row)
        for row in sorted(range(len(scores)), key=lambda row: -scores[row])
        if scores[row] >= least and not answers[row].error
    )
