"""What the index offers a program such as the server: the inbox, pages, pictures and suspects."""

import io
import random
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fewvit
from fewvit.gallery import changes
from fewvit.gallery.photos import file_at
from fewvit.images.decoding import encoded
from fewvit.store.connection import reading, write_lock
from helpers import ROOT, TINY, cells, picture, probabilities


@pytest.fixture
def index(saved_index, tmp_path):
    return fewvit.Index(shutil.copy(saved_index, tmp_path))


def collect(index, images):
    return list(index.predict_many(images, collect=True))


def waiting(index):
    """Return the id of each collected photo, by its file."""
    with reading(index.path) as reader:
        files = {photo.id: file_at(photo.location or "") for photo in reader.photos("inbox")}
    return {files[number]: number for group in index.inbox() for number in group["ids"]}


def shown(groups):
    return [([Path(p).name for p in g["paths"]], g["suggestion"], g["confidence"]) for g in groups]


def test_it_collects_just_the_doubtful_once_and_groups_them_as_review(index, later, strangers):
    before = index.status()
    answers = collect(index, [later, strangers])
    assert (
        answers
        == list(index.predict_many([later, strangers]))
        == collect(index, [later, strangers])
    )
    doubtful = [a.path for a in answers if a.unknown or a.confidence < 0.7]
    assert 0 < len(doubtful) < len(answers)
    assert index.status() == before | {"inbox": len(doubtful)}

    assert shown(index.inbox()) == shown(index.review(doubtful))


def test_a_stream_that_reuses_its_buffer_is_collected_frame_by_frame(index):
    frames, buffer = [picture("w", n) for n in range(4)], np.zeros((24, 24, 3), "uint8")

    def camera():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    assert all(answer.unknown for answer in collect(index, camera()))
    copies = cells(index.path, "SELECT data FROM pictures WHERE kind = 'copy'")
    assert {Image.open(io.BytesIO(c)).tobytes() for c in copies} == {f.tobytes() for f in frames}


def test_a_full_or_locked_inbox_costs_no_answer(index, strangers, monkeypatch, caplog):
    monkeypatch.setattr("fewvit.gallery.inbox.PATIENCE", 0.01)
    with write_lock(index.path):
        assert index.predict(picture("w"), collect=True).unknown
    assert "was not collected" in caplog.text
    monkeypatch.setattr("fewvit.gallery.inbox.INBOX_LIMIT", 3)
    assert len(collect(index, strangers)) == 20 and index.status()["inbox"] == 3


@pytest.mark.parametrize("views", [0, 2])
def test_accepting_is_adding_and_can_be_undone(views, photos, strangers, tmp_path):
    index = fewvit.Index.build(photos, tmp_path / "one.fv", extra_views=views, **TINY)
    twin = fewvit.Index(shutil.copy(index.path, tmp_path / "twin.fv"))
    collect(index, strangers / "w")
    before = waiting(index)
    assert index.accept("w", before.values()) == twin.add("w", list(before)) > 0
    assert np.array_equal(probabilities(index, strangers), probabilities(twin, strangers))
    assert not index.inbox() and index.thumbnail(index.list("w")[0]["id"])
    index.undo()
    assert waiting(index) == before and "w" not in index.info()["classes"]


def test_a_discarded_photo_stays_out_until_it_is_undone_or_forgotten(index, strangers):
    collect(index, strangers / "w")
    before = waiting(index)
    assert index.discard(before.values()) == len(before)
    collect(index, strangers / "w")
    with pytest.raises(fewvit.FewvitError, match="inbox has no photo") as error:
        index.accept("w", before.values())
    assert error.value.kind == "missing" and not index.inbox()
    index.undo()
    assert waiting(index) == before
    index.discard(before.values())
    index.forget()
    assert not cells(index.path, "SELECT data FROM pictures WHERE kind = 'copy'")


def test_adding_a_collected_photo_takes_it_from_the_inbox(index):
    collect(index, [picture("w"), picture("w", 1)])
    index.add("w", picture("w"))
    assert index.status()["inbox"] == 1


def test_collecting_during_an_edit_does_not_restart_it(index, monkeypatch):
    refit, fits = changes.refit, []

    def interrupted(*arguments):
        fits.append(collect(index, picture("x")))
        return refit(*arguments)

    monkeypatch.setattr(changes, "refit", interrupted)
    monkeypatch.setattr("fewvit.gallery.inbox.DOUBTFUL_BELOW", 2)  # Whatever its answer.
    index.add("w", picture("w"))
    assert len(fits) == 1 and len(waiting(index)) == len(index.list("w")) == 1


@pytest.mark.parametrize("late", [False, True])
def test_the_inbox_outlives_a_change_of_model(late, index, strangers):
    """A stream that began before the rebuild goes on with the old model's vectors."""
    stream = index.predict_many(iter(sorted(strangers.glob("*/*"))), collect=True)
    list(islice(stream, 3 if late else None))
    before = waiting(index)
    index.rebuild(**TINY | {"width": 64})
    list(stream)
    paths = list(waiting(index))
    assert before.items() <= waiting(index).items() and (len(paths) > len(before)) == late
    assert [names for names, *_ in shown(index.inbox())] == [
        names for names, *_ in shown(index.review(paths))
    ]
    assert cells(index.path, "SELECT DISTINCT length(data) / 4 FROM vectors") == [64]
    index.accept("w", [waiting(index)[paths[0]]])
    assert index.predict(paths[0]).nearest == paths[0].name


@pytest.mark.parametrize("name", ["index.fv", "compressed.fv"])
def test_a_format_1_index_is_browsed_unchanged_and_collects(name, tmp_path, monkeypatch):
    old = ROOT / "tests/formats/1" / name
    index = fewvit.Index(shutil.copy(old, tmp_path))
    classes, photos = index.classes(samples=1, fewer_than=99), index.photos(limit=999, search=".")
    assert {c["label"]: c["images"] for c in classes["classes"]} == index.info()["classes"]
    assert sorted(photos["photos"], key=lambda p: (p["label"], p["id"])) == [
        p for p in index.list() if "." in p["path"]
    ]
    assert name == "compressed.fv" or index.thumbnail(classes["classes"][0]["samples"][0])
    assert index.status()["last_edit"] is None and index.path.read_bytes() == old.read_bytes()
    monkeypatch.setattr("fewvit.gallery.inbox.DOUBTFUL_BELOW", 2)
    assert index.predict(picture("w"), collect=True) == index.predict(picture("w"))
    assert len(waiting(index)) == 1 and index.classes(samples=1) == classes


def test_pages_are_slices_of_the_whole_list(index):
    index.rename("a", "Größe 100%")
    index.rename("b", "a_b")
    index.set("c", {"note": "GRÖSSE"})
    index.drop([1, 2, 20])
    info, draw = index.info(), random.Random(0)
    photos = sorted(index.list(), key=lambda photo: photo["id"])
    for _ in range(60):
        search = draw.choice(["", "größe", "%", "_", "'", "note", "03.PNG", "c"])
        offset, limit, under = draw.choice([0, 1, 5, 10**30]), draw.randrange(9), draw.randint(6, 9)
        wanted = [
            label
            for label, count in info["classes"].items()
            if count < under
            and search.casefold()
            in " ".join([label, *info["data"].get(label, {}).values()]).casefold()
        ]
        page = index.classes(search=search, fewer_than=under, limit=limit, offset=offset)
        assert [c["label"] for c in page["classes"]] == wanted[offset : offset + limit]
        assert page["total"] == len(wanted)
        wanted = [photo for photo in photos if search.casefold() in photo["path"].casefold()]
        page = index.photos(search=search, limit=limit, offset=offset)
        assert page == {"photos": wanted[offset : offset + limit], "total": len(wanted)}


def test_an_open_file_gives_its_name_but_no_place_on_the_disk(index):
    file = io.BytesIO(encoded(picture("w").resize((600, 300)), "PNG"))
    file.name = "mug.png"
    index.add("w", file, keep_photos=True)
    (photo,) = index.list("w")
    with reading(index.path) as reader:
        assert reader.photo(photo["id"]).location is None
    sizes = [
        Image.open(io.BytesIO(index.thumbnail(photo["id"], size=n))).size for n in (32, 96, 400)
    ]
    assert photo["path"] == "mug.png" and sizes == [(32, 16), (96, 48), (400, 200)]
    index.rebuild()
    with pytest.raises(fewvit.FewvitError, match='mode "rb"'):
        index.predict(io.StringIO("text"))


def test_neighbours_start_with_the_nearest_and_change_nothing_else(index, later):
    fuller = index.predict(later / "a/00.png", neighbours=3).to_json()
    neighbours = fuller.pop("neighbours")
    assert fuller == index.predict(later / "a/00.png").to_json() and len(neighbours) == 3
    assert (
        neighbours[0] | {"group": None} in index.list()
        and neighbours[0]["path"] == fuller["nearest"]
    )


def test_a_moved_photo_is_the_first_suspect(index):
    photo = index.list("a")[0]
    index.move("b", photo["id"])
    first = index.suspects()[0]
    assert (first["id"], first["label"], first["likely"]) == (photo["id"], "b", "a")


@pytest.mark.parametrize("seed", range(5))
def test_a_wrong_label_is_found_among_two_classes_of_five(seed, tmp_path):
    data = {label: [picture(label, n, seed) for n in range(5)] for label in "ab"}
    index = fewvit.Index.build(data, tmp_path / "i.fv", **TINY)
    assert index.suspects() == []
    index.drop(data["b"][0])
    index.add("b", picture("a", 5, seed))
    assert [(each["id"], each["likely"]) for each in index.suspects()][:1] == [(11, "a")]


def test_an_empty_index_grows_into_what_a_build_makes(index, photos, later, tmp_path):
    grown = fewvit.Index.create(tmp_path / "new.fv", **TINY)
    assert grown.info()["keep_photos"] and grown.classes() == {"classes": [], "total": 0}
    assert grown.suspects() == grown.inbox() == []
    for label in "abcdef":
        grown.add(label, photos / label)
    assert list(grown.predict_many(later)) == list(index.predict_many(later))
    with pytest.raises(fewvit.FewvitError, match="exists"):
        fewvit.Index.create(grown.path, **TINY)
