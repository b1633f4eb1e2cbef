"""Folders and label files."""

import csv
import io
import json
import random
import unicodedata

import pytest

from fewvit import FewvitError
from helpers import load_examples, write_classes


def labels_of(data, **how):
    return sorted({example.label for example in load_examples(data, **how)})


def test_class_names_are_paths_in_one_spelling(tmp_path):
    names = [
        "Granny Smith",
        "v1.2",
        "写真",
        "fruit/café",
        unicodedata.normalize("NFD", "fruit/café"),
    ]
    assert labels_of(write_classes(tmp_path, names, 1)) == sorted(names[:4])


def test_symlinks_work_and_loops_end(tmp_path):
    data, outside = (
        write_classes(tmp_path / "data", "a", 2),
        write_classes(tmp_path / "outside", "b", 1),
    )
    (data / "b").symlink_to(outside / "b")
    (data / "a/link.png").symlink_to(outside / "b/00.png")
    for name, target in (
        ("a/up", data),
        ("a/higher", tmp_path),
        ("b/again", data / "b"),
        ("self", data / "self"),
    ):
        (data / name).symlink_to(target)
    assert [example.label for example in load_examples(data, False)] == ["a", "a", "a", "b"]


@pytest.mark.parametrize(
    ("classes", "extra", "message"),
    [
        (["a"], "hollow/", "empty class.*\n.*hollow"),
        (["a"], "stray.png", "1 loose image.*\n.*stray.png"),
    ],
)
def test_odd_folders_get_a_message(classes, extra, message, tmp_path, caplog):
    write_classes(tmp_path, classes, 1)
    (tmp_path / extra).mkdir(exist_ok=True) if extra.endswith("/") else (tmp_path / extra).touch()
    assert labels_of(tmp_path, strict=False) == sorted(classes) and len(caplog.records) == 1
    with pytest.raises(FewvitError, match=message):
        load_examples(tmp_path)


ROWS = [("x/0.png", "007"), ("x/1.png", "NA"), ("x/2.png", "1.50"), ("x/é 3.png", 'a, "b"; 구')]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images/x").mkdir(parents=True)
    for name, _ in ROWS:
        (tmp_path / "images" / name).touch()
    return tmp_path


def rows_of(path):
    return sorted((f"x/{example.image.name}", example.label) for example in load_examples(path))


@pytest.mark.parametrize("seed", range(80))
def test_a_table_reads_the_same_however_it_was_saved(seed, folder):
    pick = random.Random(seed).choice
    pad, slash, order = pick(["", " "]), pick("/\\"), pick([slice(None), slice(None, None, -1)])
    header = [
        pick(["filename", "File Name", "PATH", "image"]),
        "notes",
        pick(["label", "Class", "CATEGORY"]),
    ]
    body = [[pad + name.replace("/", slash), "", pad + label + pad] for name, label in ROWS]
    body.insert(pick(range(5)), pick([[], ["", "", ""], body[0]]))
    stream = io.StringIO()
    writer = csv.writer(
        stream,
        delimiter=pick(",;\t"),
        lineterminator=pick(["\n", "\r\n", "\r"]),
        quoting=pick([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    writer.writerows(pick([[], [["Labels, March"], []]]) + [row[order] for row in (header, *body)])
    text = unicodedata.normalize(pick(["NFC", "NFD"]), stream.getvalue())
    (folder / "labels.csv").write_bytes(text.encode(pick(["utf-8", "utf-8-sig", "utf-16"])))
    assert rows_of(folder / "labels.csv") == ROWS


RECORDS = [{"filename": name, "labels": label} for name, label in ROWS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS, indent=1),
        json.dumps(RECORDS).replace('"1.50"', "1.50"),
        "\r\n\r\n".join(map(json.dumps, RECORDS)),
        json.dumps({"version": 1, "annotations": RECORDS}),
        json.dumps(dict(ROWS), ensure_ascii=False),
    ],
)
def test_json_in_its_usual_shapes(text, encoding, folder):
    (folder / "annotations.json").write_bytes(text.encode(encoding))
    assert rows_of(folder) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"apples,pears\n", "no column names an image"),
        ("a.csv", b"file,label,class\nx/0.png,a,b\n", "line 1: 'label' and 'class'"),
        ("a.csv", b"file,label\nx/0.png,a,b\n", "line 2 has more cells"),
        ("a.csv", b'file,label\nx/0.png,"a\nx/1.png,b\n', "quote"),
        ("a.csv", b"file,label\nx/0.png,caf\xe9\n", "line 2 is not UTF-8"),
        ("a.csv", b"file,label\n", "no labelled images"),
        ("a.json", b'[{"file": "x/0.png", "label": ["a", "b"]}]', "entry 1 holds several"),
        ("a.json", b'{"x/0.png": "a", "x/0.png": "b"}', "given twice"),
        ("a.json", b'[{"file": "x/0.png",\n oops', "line 2"),
        ("a.json", b"[1]", "entry 1 is not like"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_place_and_cause(name, content, message, folder):
    (folder / name).write_bytes(content)
    with pytest.raises(FewvitError, match=message):
        load_examples(folder / name)


def test_all_problems_are_listed_together(folder):
    (folder / "a.csv").write_text(
        "file,label\nx/0.png,a\ngone.png,a\nx/0.png,b\nx/1.png,\nlost.png,c\n"
    )
    with pytest.raises(
        FewvitError, match=r"(?s)gone.png.*lost.png.*'b'.*'a' in .*line 2.*line 5: A label"
    ):
        load_examples(folder / "a.csv")


def test_groups_are_read(folder):
    (folder / "a.tsv").write_text("file\tlabel\tGroup\nx/0.png\ta\t01\nx/1.png\ta\t\n")
    assert [example.group for example in load_examples(folder / "a.tsv")] == ["01", None]
