"""From a stream of images to an index's predictions."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import length_hint

from fewvit.answering.live import Job, LiveIndex
from fewvit.encoders.ensemble import Embedded
from fewvit.errors import log
from fewvit.images.sources import ImageLike
from fewvit.results import Answer, Prediction
from fewvit.threads import gathered

GATHER_SECONDS = 0.05  # Answers are cheaper together, and nobody minds waiting this long.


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
    source = _noting(images, unanswered) if offer else images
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


def _noting(images: Iterable[ImageLike], noted: deque[ImageLike]) -> Iterable[ImageLike]:
    """Pass the images on, and note each. A list stays one, since a stream is read more warily."""
    if isinstance(images, list):
        noted.extend(images)
        return images

    def note(image: ImageLike) -> ImageLike:
        noted.append(image)
        return image

    return map(note, images)
