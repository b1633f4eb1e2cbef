"""Making a new index."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from fewvit.building.recipe import Recipe
from fewvit.building.recogniser import Recogniser
from fewvit.datasets.examples import Example, Scene
from fewvit.encoders.ensemble import Embedded, Ensemble, labelled
from fewvit.errors import log, plural
from fewvit.gallery import fitting
from fewvit.gallery.copies import copying
from fewvit.gallery.photos import IN_MEMORY, NewScene, Source, photo_of, store_image
from fewvit.networks.devices import choose_device
from fewvit.outputs import Output
from fewvit.ranks import Ranks, join
from fewvit.store.connection import creating
from fewvit.store.manifest import Manifest
from fewvit.store.schema import ClassRow, to_blob
from fewvit.training.tuner import resumable

SHARED_BLOCK = 256  # Images that each process embeds before they compare notes.


def build(
    output: Output,
    examples: Sequence[Example],
    recipe: Recipe,
    source: Source = IN_MEMORY,
    thumbnails: bool = True,
    keep_photos: bool = True,
    scenes: Sequence[Scene] = (),
) -> None:
    """With no examples, the index starts empty."""
    ranks = join(choose_device(recipe.device))
    recogniser, labels = Recogniser(recipe, examples, ranks), {each.label for each in examples}
    if ranks.leads:
        recogniser.name_vectors(labels)  # First, since it may fail.
    with resumable(output.path), copying(output.path, keep_photos and ranks.leads) as copier:
        recogniser.tune(output.path, {label: label for label in labels}, aliases={})
        new = list(copier.scenes(scenes) if recipe.detect else map(NewScene.of, scenes))
        if ranks.leads:
            recogniser.learn_finder({n.image.hash: s for n, s in zip(new, scenes, strict=True)})
        results = _embed_shared(recogniser.ensemble, examples, ranks)
        images = labelled(examples, copier.attach([e.image for e in examples], results))
        if ranks.leads:
            write_index(output, images, recogniser, thumbnails, keep_photos, source, new)
        for _ in images:  # The other processes still embed their part.
            pass
        ranks.gather(None)


def write_index(
    output: Output,
    images: Iterable[Embedded],
    recogniser: Recogniser,
    thumbnails: bool,
    keep_photos: bool = False,
    source: Source = IN_MEMORY,
    scenes: Sequence[NewScene] = (),
) -> None:
    ids: dict[str, int] = {}
    sizes, repeated = Counter[str](), 0
    with creating(output, Manifest(recogniser.describe(thumbnails, keep_photos))) as writer:
        for image in images:
            class_id = ids.setdefault(image.label, len(ids) + 1)
            if any(photo.class_id == class_id for photo in writer.photos_with(image.hash)):
                repeated += 1
                continue
            photo = photo_of(image, writer.next_id("photos"), class_id, "build", source)
            writer.add_photo(photo)
            store_image(writer, photo, image)
            sizes[image.label] += 1
        if repeated:
            duplicates = plural(repeated, "exact duplicate")
            log.warning(f"Leaving out {duplicates} of another image in the same class.")
        for image, role in {scene.image.hash: scene for scene in scenes}.values():
            writer.add_photo(
                photo := photo_of(image, writer.next_id("photos"), None, "build", source, role)
            )
            store_image(writer, photo, image)
        names = recogniser.name_vectors(ids)
        for label, class_id in ids.items():
            vector = to_blob(names[label]) if names else b""
            writer.add_class(ClassRow(class_id, label, sizes[label], name_vector=vector))
        recogniser.store(writer)
        writer.update(last_built=writer.next_id("photos") - 1)
        if ids:
            support, order = fitting.read_support(writer)
            slack = writer.manifest.build.slack
            fitted = fitting.fit(recogniser.fitter, support, order, recogniser.exposure, slack)
            fitted.write(writer)
            labels = {class_id: label for label, class_id in ids.items()}
            recogniser.judge_finder(support, [labels[n] for n in order], fitted)(writer)


def _embed_shared(
    ensemble: Ensemble, examples: Sequence[Example], ranks: Ranks
) -> Iterator[Embedded]:
    """Embed in order. Under torchrun, each process takes its part of every block."""
    images = [example.image for example in examples]
    if ranks.count == 1:
        yield from ensemble.embed(images)
        return
    for start in range(0, len(images), SHARED_BLOCK * ranks.count):
        mine = images[start + ranks.rank * SHARED_BLOCK :][:SHARED_BLOCK]
        for part in ranks.gather(list(ensemble.embed(mine))):
            yield from part
