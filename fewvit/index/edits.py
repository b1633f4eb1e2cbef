"""Changes to an index. Each is one transaction, which starts after all the slow work."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fewvit.calibration.calibration import FEWEST_IMAGES, MOST_IMAGES
from fewvit.errors import FewvitError, complain, listing, log, plural
from fewvit.index import fitting, records
from fewvit.index.store import Store, reading, to_blob, writing
from fewvit.index.view import View
from fewvit.runtime.embedding import Embedded

if TYPE_CHECKING:
    from fewvit.models.fitter import Fitter


def add(view: View, images: list[Embedded]) -> int:
    with _editing(view) as store:
        view.require_same_build(store)
        added, _ = records.insert_images(store, images, store.get("embedder")["thumbnails"])
        owner = records.require_class(store, images[0].label)
        rivals = (
            "SELECT label FROM images JOIN classes ON classes.id = class WHERE hash = ? "
            "AND class != ?"
        )
        for image in images:
            if other := store.one(rivals, image.hash, owner):
                log.warning(f"{image.path or 'An image'} is also enrolled as {other!r}.")
        if added:
            _update(store, owner)
    return added


def remove(view: View, label: str) -> None:
    with reading(view.path) as store:
        records.require_class(store, label)
    with _editing(view) as store:
        owner = records.require_class(store, label)
        store.run("DELETE FROM classes WHERE id = ?", owner)
        _update(store, owner)


def refit(view: View) -> None:
    with _editing(view) as store:
        fitting.refit(store, _fitter(store))


def calibrate(
    view: View,
    known: list[Embedded],
    strangers: list[Embedded],
    request: dict[str, float],
    strict: bool,
) -> None:
    """Keep the images' embeddings as probes, so that later edits can calibrate on them again."""
    with writing(view.path) as store:
        view.require_same_build(store)
        owners = {
            label: records.class_id(store, label) for label in {image.label for image in known}
        }
        if absent := sorted(label for label, owner in owners.items() if owner is None):
            complain(
                f"Leaving out classes that are not enrolled: {listing(absent)}. Strangers "
                "go in --unknown.",
                strict,
            )
        enrolled = {
            i.hash for i in known if store.one("SELECT 1 FROM images WHERE hash = ?", i.hash)
        }
        if enrolled:
            complain(
                f"Leaving out {plural(len(enrolled), 'enrolled image')}, which would flatter.",
                strict,
            )
        usable = {i.hash: i for i in known if owners[i.label] and i.hash not in enrolled}
        if len(usable) < FEWEST_IMAGES:
            raise FewvitError(
                f"Calibration needs at least {FEWEST_IMAGES} images of enrolled "
                "classes that are not "
                f"themselves enrolled, and found {len(usable)}."
            )
        if len(usable) + 1 < (needed := round(1 / (1 - max(request.values())))):
            log.warning(
                f"{plural(len(usable), 'image')} cannot vouch for these rates, so the "
                "shortlists may "
                f"be long and the threshold rough. Give at least {needed - 1}."
            )
        if both := sorted({i.label for i in strangers if records.class_id(store, i.label)}):
            complain(f"Leaving out --unknown classes that are enrolled: {listing(both)}.", strict)
        others = {i.hash: i for i in strangers if i.label not in both and i.hash not in usable}
        store.run("DELETE FROM probes")
        for images in (usable, others):
            for content in sorted(images)[:MOST_IMAGES]:
                owner = owners[images[content].label] if images is usable else None
                store.run(
                    "INSERT INTO probes VALUES (?, ?, ?)",
                    owner,
                    content,
                    to_blob(images[content].vector),
                )
        store.set("request", request)
        fitting.calibrate_on_probes(store)


@contextmanager
def _editing(view: View) -> Iterator[Store]:
    with reading(view.path) as store:
        head = (
            None if store.get("search")["approximate"] else (store.get("head"), store.blob("head"))
        )
    if head:
        from fewvit.models.fitter import Fitter

        Fitter.unpack(*head)  # Import torch and the plugin now, not while other writers wait.
    with writing(view.path) as store:
        yield store


def _fitter(store: Store) -> Fitter:
    from fewvit.models.fitter import Fitter

    return Fitter.unpack(store.get("head"), store.blob("head"))


def _update(store: Store, owner: int) -> None:
    if store.get("search")["approximate"] and store.one("SELECT 1 FROM classes"):
        fitting.update_class(store, owner)
    else:
        fitting.refit(store, _fitter(store))
