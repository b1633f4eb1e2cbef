"""The scenes of an index: adding them, editing their boxes, and getting them back."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewvit.answering.live import LiveIndex
from fewvit.answering.snapshot import require_build
from fewvit.datasets.examples import Example, Scene
from fewvit.datasets.inputs import Images, gather
from fewvit.datasets.problems import judge
from fewvit.datasets.vetting import examine, unreadable
from fewvit.encoders.ensemble import all_readable
from fewvit.errors import FewvitError, MissingError, StateError, plural
from fewvit.gallery.batch import Prepared, embed_with_copies
from fewvit.gallery.browsing import record_of
from fewvit.gallery.changes import Change, make
from fewvit.gallery.copies import copying
from fewvit.gallery.draft import Draft
from fewvit.gallery.edits import add_scenes, class_for, enrol
from fewvit.gallery.lookup import stored_label
from fewvit.gallery.naming import Namer
from fewvit.gallery.originals import find_files, kept_copies
from fewvit.images.budget import room_for
from fewvit.images.decoding import crop_hash, encoded, open_image, upright_size
from fewvit.images.sources import Box, Crop, ImageLike
from fewvit.options import coerce
from fewvit.store.connection import reading
from fewvit.store.reader import Page, Reader
from fewvit.store.schema import Photo

LabelledBox = Mapping[str, Any]  # With a `box` and a `label`, as an object's JSON has them.


def add(path: Path, images: Images) -> list[int]:
    """Return each image's id, also if the index has it already."""
    findings = examine(files := gather(images))
    unread = [unreadable(files[n], n, each.error) for n, each in enumerate(findings) if each.error]
    judge(unread, strict=True)
    with copying(path, keep_photos=True) as copier:
        scenes = list(copier.scenes([Scene(file, [], []) for file in files], role="scene"))

        def plan(reader: Reader) -> Change:
            count = add_scenes(reader, draft := Draft(reader), scenes)
            return draft.change(f"add {plural(count, 'scene')}")

        make(path, plan)
    with reading(path) as reader:
        ids = {scene.hash: scene.id for scene in reader.scenes()}
    return [ids[scene.image.hash] for scene in scenes]


def prepare_boxes(index: LiveIndex, scene_id: int, boxes: Iterable[LabelledBox]) -> Prepared:
    if not (boxes := list(boxes)):
        return Prepared([])
    if not all(isinstance(each, Mapping) and each.keys() >= {"box", "label"} for each in boxes):
        raise FewvitError("Give each box as a mapping with a `box` and a `label`.")
    scene, image = image_of(index.path, scene_id)
    size = upright_size(image)
    examples = [
        Example(Crop(image, _box_of(each["box"], size)), stored_label(index, each["label"]))
        for each in boxes
    ]
    copied = embed_with_copies(index, examples)
    for result in all_readable([result for result, _ in copied]):  # It may be cut from a copy.
        result.hash, result.file_hash = crop_hash(scene.hash, Box.parse(result.box)), scene.hash
    return Prepared(copied)


def edit(path: Path, scene_id: int, add: Prepared, drop: Sequence[int], empty: bool | None) -> None:
    namer = Namer(path, {image.label for image, _ in add.copied})

    def plan(reader: Reader) -> Change:
        require_build(path, reader.manifest.build, images)
        draft, scene = Draft(reader), _require_scene(reader, scene_id)
        boxes = {box.id: box for box in reader.boxes_in([scene])[scene]}
        if strays := sorted(set(drop) - boxes.keys()):
            raise MissingError(
                f"Scene {scene_id} has no box {strays[0]}. Someone may have changed it meanwhile. "
                "Nothing was changed."
            )
        new = {image.hash: image for image in images}
        if empty and (new or boxes.keys() - set(drop)):
            raise FewvitError(f"Scene {scene_id} has boxes, so it is not empty. Drop them first.")
        draft.keep_out(boxes[number] for number in set(drop) if boxes[number].hash not in new)
        for label in sorted({image.label for image in new.values()}):
            own = [image for image in new.values() if image.label == label]
            enrol(reader, draft, own, class_for(reader, draft, namer, label), scene)
        if new or empty is not None:
            draft.alter(scene, scene._replace(role="background" if empty else "scene"))
        return draft.change(f"{_summary(len(new), len(set(drop)), empty)} {scene.path}")

    with copying(path, keep_photos=True) as copier:
        images = list(copier.hold((replace(image), copy) for image, copy in add.copied))
        make(path, plan)


def page_of_scenes(reader: Reader, page: Page, scene_id: int | None) -> dict[str, Any]:
    scenes = reader.scenes() if scene_id is None else [_require_scene(reader, scene_id)]
    boxes = reader.boxes_in(scenes[page.offset :][: page.limit])
    owners = reader.classes_numbered({box.class_id or 0 for own in boxes.values() for box in own})
    labels = {row.id: row.label for row in owners}
    records = [
        {"id": scene.id, "path": scene.path, "empty": scene.role == "background"}
        | {"boxes": [record_of(box, labels) for box in own]}
        for scene, own in boxes.items()
    ]
    return {"scenes": records, "total": len(scenes)}


def picture_of(path: Path, scene_id: int, side: int) -> tuple[bytes, tuple[int, int]]:
    """Return a JPEG with sides of up to `side` pixels, and the size that the boxes refer to."""
    _, image = image_of(path, scene_id)
    with reading(path) as reader:
        levels = reader.manifest.build.levels
    with room_for(image, side):
        picture = open_image(image, side, levels)
        picture.thumbnail((side, side))
        return encoded(picture, "JPEG", quality=88), upright_size(image)


def image_of(path: Path, scene_id: int) -> tuple[Photo, ImageLike]:
    with reading(path) as reader:
        scene = _require_scene(reader, scene_id)
    for _, image in images_of(path, [scene]):
        if image:
            return scene, image
    raise StateError(f"The index has no copy of {scene.path}, and that is gone or has changed.")


def images_of(path: Path, scenes: Sequence[Photo]) -> Iterator[tuple[Photo, ImageLike | None]]:
    """Give each scene its original, or else its kept copy."""
    files = find_files(path, scenes)
    for scene in scenes:
        yield scene, files.get(scene.hash) or next(kept_copies(path, [scene]))[1]


def _require_scene(reader: Reader, scene_id: int) -> Photo:
    if not (scene := reader.scene(scene_id)):
        raise MissingError(f"The index has no scene {scene_id}.")
    return scene


def _box_of(edges: Sequence[float], size: tuple[int, int]) -> Box:
    whole = [round(coerce("box", edge, float)) for edge in edges]
    if len(whole) == 4:
        box, (width, height) = Box(*whole), size
        if 0 <= box.left < box.right <= width and 0 <= box.top < box.bottom <= height:
            return box
    raise FewvitError(
        f"The box {whole} is not a left, top, right and bottom within {size[0]} x {size[1]} pixels."
    )


def _summary(added: int, dropped: int, empty: bool | None) -> str:
    if not (added or dropped):
        return "mark as empty" if empty else "mark as not yet boxed"
    verb = "change" if added and dropped else "draw" if added else "delete"
    return f"{verb} {plural(max(added, dropped), 'box')} in"
