"""A damaged index gives the same answers or a refusal that names it, and never other answers."""

import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import fewvit
from fewvit.gallery import fitting
from helpers import ROOT, TINY, picture

TRIALS = int(os.environ.get("FEWVIT_TRIALS", 250))
QUERIES = [picture(label, 99) for label in "abcdefx"]
PAGE = 8192
FORMATS = ROOT / "tests/formats"


@pytest.fixture(params=["whitened", "matching", "ridge", "compressed"])
def sound(request, photos, later, tmp_path, monkeypatch):
    """An index that has been edited and calibrated, so that it has free pages and old rows."""
    if request.param == "compressed":
        monkeypatch.setattr(fitting, "LARGE", 1)
    head = "matching" if request.param == "compressed" else request.param
    index = fewvit.Index.build(photos, tmp_path / "sound.fv", head=head, thumbnails=False, **TINY)
    index.calibrate(later)
    index.add("x", [picture("x", n) for n in range(3)])
    index.remove("f")
    return index.path


def behaviour(path):
    index = fewvit.Index(path)
    return index.predict(QUERIES[0]), list(index.predict_many(QUERIES)), index.info()


def after_an_edit(path):
    fewvit.Index(path).refit()
    return behaviour(path)


def refused(act, path, expected):
    try:
        assert act(path) == expected
    except fewvit.FewvitError as error:
        assert path.name in str(error)
        return True
    return False


def outside_blobs(path):
    """Return the offsets that no blob takes. Blobs fill most of a file, and have SHA-256s."""
    with closing(sqlite3.connect(path)) as database:
        blobs = b"".join(data for (data,) in database.execute("SELECT data FROM blobs"))
    data = path.read_bytes()
    pages = [p for p in range(0, len(data), PAGE) if data[p + 4 : p + PAGE] not in blobs]
    offsets = np.add.outer(pages, np.arange(PAGE)).ravel()
    return offsets[(np.frombuffer(data, "uint8")[offsets] != 0) | (offsets % PAGE < 100)]


def changed(data, offsets, rng):
    data, start = bytearray(data), rng.choice(offsets)
    end, page = min(len(data), start + rng.choice([4, 64, 512])), start // PAGE * PAGE
    match rng.integers(6):
        case 0:
            data[start:end] = bytes(end - start)
        case 1:
            data[start:end] = rng.bytes(end - start)
        case 2:
            other = rng.choice(offsets) // PAGE * PAGE
            data[page : page + PAGE] = data[other : other + PAGE]
        case 3:  # The page's header, and its pointers to rows.
            data[page + rng.integers(24)] ^= 1 << rng.integers(8)
        case _:
            data[start] ^= 1 << rng.integers(8)
    return data


@pytest.mark.parametrize("act", [behaviour, after_an_edit])
def test_changed_bytes_never_change_an_answer(act, sound, tmp_path):
    data, offsets, path = sound.read_bytes(), outside_blobs(sound), tmp_path / "damaged.fv"
    expected, refusals, trials = act(sound), 0, TRIALS if act is behaviour else TRIALS // 4
    for seed in range(trials):
        rng = np.random.default_rng(seed)
        path.write_bytes(changed(data, offsets if seed % 10 else np.arange(len(data)), rng))
        refusals += refused(act, path, expected)
    assert refusals > trials / 4


@pytest.mark.parametrize("name", [None, "1/index.fv", "2/index.fv"])
def test_a_file_that_is_cut_short_is_refused(name, saved_index, tmp_path):
    sound = FORMATS / name if name else saved_index
    data, path, rng = sound.read_bytes(), tmp_path / "cut.fv", np.random.default_rng(0)
    for lost in [1, 100, 3000, PAGE, 2 * PAGE, len(data) - 50, *rng.integers(1, len(data), 20)]:
        path.write_bytes(data[:-lost])
        assert refused(behaviour, path, None)


def run(path, sql, *values):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(sql, values).fetchall()


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM refs WHERE id = 2",
        "DELETE FROM classes WHERE label = 'b'",
        "DELETE FROM examples WHERE id = 3",
        "DELETE FROM images WHERE image = 3",
        "DELETE FROM vectors WHERE example = 3",
        "UPDATE vectors SET data = (SELECT data FROM vectors WHERE example = 1)",
        "DELETE FROM blobs WHERE name = 'map'",
        "UPDATE refs SET class = 7 - class",
        "UPDATE classes SET label = 'z' WHERE label = 'a'",
        "UPDATE images SET path = 'elsewhere'",
        "UPDATE meta SET value = json_set(value, '$.calibration.threshold', 9) "
        "WHERE key = 'manifest'",
    ],
)
def test_a_lost_or_altered_row_is_noticed(sql, index):
    run(index.path, sql)
    with pytest.raises(fewvit.FewvitError, match=r"shop\.fv is damaged"):
        behaviour(index.path)


@pytest.mark.parametrize("name", ["1/index.fv", "1/compressed.fv"])
@pytest.mark.parametrize("act", [behaviour, after_an_edit])
def test_changed_bytes_in_format_1_never_end_in_a_traceback(act, name, tmp_path):
    data, offsets = (FORMATS / name).read_bytes(), outside_blobs(FORMATS / name)
    refusals, trials, path = 0, TRIALS // (1 if act is behaviour else 4), tmp_path / "damaged.fv"
    for seed in range(trials):
        path.write_bytes(changed(data, offsets, np.random.default_rng(seed)))
        try:
            with np.errstate(all="ignore"):
                act(path)
        except fewvit.FewvitError:
            refusals += 1
    assert refusals > trials / 5


@pytest.mark.parametrize("name", ["2/lived-in.fv", "2/tuned-shared.fv"])
@pytest.mark.parametrize("act", [behaviour, after_an_edit])
def test_a_migration_never_vouches_for_changed_bytes(act, name, tmp_path):
    data, offsets = (FORMATS / name).read_bytes(), outside_blobs(FORMATS / name)
    path = shutil.copy(FORMATS / name, tmp_path / "damaged.fv")
    expected, refusals, trials = act(path), 0, TRIALS // 4
    for seed in range(trials):
        path.write_bytes(changed(data, offsets, np.random.default_rng(seed)))
        refusals += refused(act, path, expected)
    assert refusals > trials / 4


@pytest.mark.parametrize("tree", ["sqlite_autoindex_classes_1", "examples_by_hash"])
def test_an_edit_does_not_trust_a_damaged_lookup(tree, index, photos):
    ((page,),) = run(index.path, "SELECT rootpage FROM sqlite_schema WHERE name = ?", tree)
    data, part = bytearray(index.path.read_bytes()), slice((page - 1) * PAGE, page * PAGE)
    data[part] = data[part].replace(b"b", b"B")
    index.path.write_bytes(data)
    with pytest.raises(fewvit.FewvitError, match="is damaged"):
        index.add("b", photos / "b")
    assert index.path.read_bytes() == data
