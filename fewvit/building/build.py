"""Making a new index."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from fewvit.building.recipe import Recipe
from fewvit.building.recogniser import Recogniser
from fewvit.datasets.examples import Example, Scene
from fewvit.encoders.ensemble import Embedded, Ensemble, labelled
from fewvit.encoders.inspector import Patches
from fewvit.errors import log, plural
from fewvit.gallery import fitting
from fewvit.gallery.copies import copying
from fewvit.gallery.inspecting import Parts
from fewvit.gallery.photos import IN_MEMORY, NewScene, Source, photo_of, store_image
from fewvit.gallery.supports import read_support
from fewvit.networks.devices import choose_device
from fewvit.outputs import Output
from fewvit.ranks import Ranks, join
from fewvit.store.connection import creating
from fewvit.store.manifest import Manifest
from fewvit.store.schema import ClassRow, to_blob
from fewvit.training.tuner import resumable

SHARED_BLOCK = 256  # Images that each process embeds before they compare notes.


class Others(NamedTuple):
    """What a new index holds beside its labelled photos."""

    scenes: Sequence[NewScene] = ()
    names: Sequence[str] = ()
    unlabelled: Iterable[Embedded] = ()


NO_OTHERS = Others()


def build(
    output: Output,
    examples: Sequence[Example],
    recipe: Recipe,
    source: Source = IN_MEMORY,
    thumbnails: bool = True,
    keep_photos: bool = True,
    scenes: Sequence[Scene] = (),
    names: Sequence[str] = (),
    pile: Sequence[Example] = (),
) -> None:
    """`names` are classes with no photos. With neither those nor examples, the index is empty."""
    ranks = join(choose_device(recipe.device))
    recogniser, labels = Recogniser(recipe, examples, ranks), {each.label for each in examples}
    if ranks.leads:
        recogniser.name_vectors([*labels, *names])  # First, since it may fail.
    with resumable(output.path), copying(output.path, keep_photos and ranks.leads) as copier:
        recogniser.tune(output.path, {label: label for label in labels}, aliases={}, pile=pile)
        new = list(copier.scenes(scenes) if recipe.detect else map(NewScene.of, scenes))
        if ranks.leads:
            recogniser.learn_finder({n.image.hash: s for n, s in zip(new, scenes, strict=True)})

        def embedded(some: Sequence[Example], ensemble: Ensemble) -> Iterator[Embedded]:
            results = _embed_shared(ensemble, some, ranks)
            return labelled(some, copier.attach([each.image for each in some], results))

        images = embedded(examples, recogniser.ensemble)
        others = Others(new, names, embedded(pile, recogniser.ensemble.for_naming()))
        if ranks.leads:
            write_index(output, images, recogniser, thumbnails, keep_photos, source, others)
        for _ in chain(images, others.unlabelled):  # The other processes still embed their part.
            pass
        ranks.gather(None)


def write_index(
    output: Output,
    images: Iterable[Embedded],
    recogniser: Recogniser,
    thumbnails: bool,
    keep_photos: bool = False,
    source: Source = IN_MEMORY,
    others: Others = NO_OTHERS,
) -> None:
    ids: dict[str, int] = {}
    sizes, repeated, patches = Counter[str](), 0, dict[int, Patches]()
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
            patches |= {photo.id: image.patches} if image.patches else {}
        if repeated:
            duplicates = plural(repeated, "exact duplicate")
            log.warning(f"Leaving out {duplicates} of another image in the same class.")
        for image, role in {scene.image.hash: scene for scene in others.scenes}.values():
            writer.add_photo(
                photo := photo_of(image, writer.next_id("photos"), None, "build", source, role)
            )
            store_image(writer, photo, image)
        unlabelled = {}
        for image in (i for i in others.unlabelled if not writer.photos_with(i.hash, "unlabelled")):
            photo = photo_of(image, writer.next_id("photos"), None, "hand", role="unlabelled")
            writer.add_photo(photo)
            store_image(writer, photo, image)
            unlabelled[photo] = image.vectors[0]
        for name in others.names:
            ids.setdefault(name, len(ids) + 1)
        names = recogniser.name_vectors(ids)
        for label, class_id in ids.items():
            vector = to_blob(names[label]) if names else b""
            row = ClassRow(class_id, label, sizes[label], name_vector=vector)
            writer.add_class(row._replace(by_name=int(not row.photos)))
        recogniser.store(writer)
        writer.update(last_built=writer.next_id("photos") - 1)
        if ids:
            support, order = read_support(writer)
            fitter, slack = recogniser.fitter, writer.manifest.build.slack
            parts = Parts(list(writer.photos()), patches) if patches else None
            fitted = fitting.fit(
                fitter, support, order, recogniser.exposure, slack, None, None, unlabelled, parts
            )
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
