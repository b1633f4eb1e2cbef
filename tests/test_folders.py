"""What a folder holds besides its classes. Nothing is left out or merged without a word."""

import itertools
import os
from collections import Counter

import pytest

import fewvit
from fewvit import FewvitError
from helpers import TINY, load_examples, picture, write_classes
from layouts import table

BINS = [
    "#recycle/a",
    "@Recycle",
    "$Recycle.Bin/S-1-5",
    "a/@eaDir/00.png",
    "a/.@__thumb",
    "#snapshot",
]
BINS += [".Trash-1000/files", "RECYCLER", "@Recently-Snapshot/GMT", "b/.sh_thumbnails/large"]


@pytest.fixture
def data(tmp_path):
    return write_classes(tmp_path / "data", "ab", 3)


def sizes(data, **how):
    return dict(Counter(example.label for example in load_examples(data, **how)))


def rows_for(data, label, above=None):
    paths = sorted(data.glob("*/*.png"))
    return [(path.relative_to(above or data), label(path)) for path in paths]


def deep(data):
    folder = data / "b"
    for _ in range(400):
        (folder := folder / "d").mkdir()
    picture("d").save(folder / "00.png")


ODDITIES = {
    "link.*target is missing.*c": lambda data: (data / "c").symlink_to(data.parent / "unmounted"),
    r"hidden image.*\.22LR": lambda data: write_classes(data, [".22LR"], 1),
    r"hidden image.*a/\.new\.png": lambda data: picture("a", 9).save(data / "a/.new.png"),
    r"extension.*a/x\.jpg_large": lambda data: picture("a", 9).save(data / "a/x.jpg_large", "JPEG"),
    r"extension.*a/x\.CR3": lambda data: (data / "a/x.CR3").write_text("raw"),
    "link to a folder that is read already": lambda data: (data / "0").symlink_to(data / "b"),
    "limit of 64 levels": deep,
    r"other labels than the class folders.*cameras\.csv": lambda data: table(
        data / "cameras.csv", [("file", "camera"), *rows_for(data, lambda path: path.stem)]
    ),
}


@pytest.mark.parametrize("remark", ODDITIES)
def test_what_is_left_out_is_named_and_stops_a_command(remark, data, cli):
    ODDITIES[remark](data)
    (found,) = cli("check", data, "--json").records
    assert found["labels"] == {"a": 3, "b": 3} and len(found["warnings"]) == 1 and not found["ok"]
    cli("check", data, "--strict", ok=False)
    with pytest.raises(FewvitError, match=f"(?s){remark}"):
        load_examples(data)
    assert sizes(data, strict=False) == {"a": 3, "b": 3}


def test_a_pile_to_predict_has_the_same_remarks(index, data, cli):
    write_classes(data, [".22LR"], 1)
    assert ".22LR" in cli("predict", index.path, data, "--skip-bad").stderr
    for command in (["predict", index.path], ["index", "add", index.path, "new"]):
        assert ".22LR" in cli(*command, data, ok=False).stderr


def test_clutter_and_models_are_no_classes_and_need_no_remark(data, photos):
    fewvit.train(photos, data / "model", episodes=1, **TINY)
    fewvit.export(data / "model", data / "exported")
    write_classes(data, ["lost+found", ".git", ".thumbnails", *BINS], 1)
    (data / "~$labels.xlsx").write_text("lock")
    picture("a", 7).save(data / "a/no extension", "PNG")
    (data / "a/README").write_text("00.png is blurred")
    (data / "notes.txt").write_text("a/00.png is blurred\nRetake it soon")
    (data / "labels.txt").write_text("a\nb\n")
    (data / "metadata.json").write_text('{"version": 2, "tags": ["shop"]}')
    (data / "dataset-metadata.json").write_text('{"id": "x/y", "title": "t", "keywords": "k"}')
    (data / "id2label.json").write_text('{"00": "b", "01": "a"}')
    (data / "train_test.json").write_text(
        '{"train": ["a/00.png", "a/01.png"], "test": ["b/00.png"]}'
    )
    table(data / "sums.txt", [row[::-1] for row in rows_for(data, hash)], delimiter=" ")
    (data / "a/00.CR3").write_text("raw")
    table(data / "sources.csv", [("path", "upstream"), *rows_for(data, lambda path: path.name)])
    assert sizes(data) == {"a": 4, "b": 3}


def test_answers_never_pass_for_labels(index, data, cli):
    answers = cli("predict", index.path, data, "--json", "--csv", data / "labels.csv").stdout
    (data.parent / "test.jsonl").write_text(answers.replace('"label": "a"', '"label": "z"'))
    assert sizes(data) == {"a": 3, "b": 3}


def test_folders_that_link_to_each_other_are_read_once(tmp_path):
    data = write_classes(tmp_path / "data", "abcd", 1)
    for one, other in itertools.permutations("abcd", 2):
        (data / one / other).symlink_to(data / other)
    assert sizes(data, strict=False) == dict.fromkeys("abcd", 1)


def test_a_class_may_link_into_a_hidden_store(data):
    (data / "c").symlink_to(write_classes(data / ".store", "c", 2) / "c")
    assert sizes(data) == {"a": 3, "b": 3, "c": 2}


def test_a_closed_folder_is_named_and_a_sync_keeps_its_photos(data, tmp_path, monkeypatch):
    index, scandir = fewvit.Index.build(data, tmp_path / "i.fv", **TINY), os.scandir

    def guarded(path):
        if path == data / "b":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    with pytest.raises(FewvitError, match=r"folder that cannot be read.*\n.*data/b"):
        load_examples(data)
    assert index.sync(data, prune=True, strict=False)["removed"] == 0


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["train", "test"], "a split"),
        (["train/a", "train/b", "val/a"], "a split"),
        (["x/Training", "x/valid_images"], "a split"),
        (["seg_train/a", "seg_test/a"], "a split"),
        (["cat", "dog", "test"], "a split"),
        (["images"], "for a format"),
        (["train/images"], "for a format"),
        (["images", "masks"], "for a format"),
        (["cat/images", "cat/masks", "dog/images"], "for a format"),
        (["JPEGImages", "SegmentationClass"], "for a format"),
    ],
)
def test_splits_and_the_folders_of_a_format_are_no_classes(folders, cause, tmp_path):
    with pytest.raises(FewvitError, match=f"{cause}.*--label-column none"):
        load_examples(write_classes(tmp_path, folders, 1), strict=False)
    assert sizes(tmp_path, label_column="none") == dict.fromkeys(folders, 1)


@pytest.mark.parametrize(
    "classes",
    [
        ["bus", "train"],
        ["photos", "drawings"],
        ["trash", "recycled", "thumbs"],
        ["test tube", "jar"],
    ],
)
def test_a_class_may_have_a_name_that_only_looks_so(classes, tmp_path):
    assert sizes(write_classes(tmp_path, classes, 1)) == dict.fromkeys(classes, 1)


def test_folders_that_merge_are_named(data, caplog):
    assert sizes(write_classes(data, ["a "], 1)) == {"a": 4, "b": 3}
    assert "'a' and 'a '" in caplog.text


def test_a_forgotten_label_is_no_class(index, photos, cli):
    before, a, b = index.list(), photos / "a/00.png", photos / "b/00.png"
    for command, rest in itertools.product(("add", "move"), ([a, b], [a], [a.parent])):
        assert "label is missing" in cli("index", command, index.path, *rest, ok=False).stderr
    assert "photos are missing" in cli("index", "add", index.path, "tea", ok=False).stderr
    assert index.list() == before


def test_a_label_file_that_agrees_with_the_folders_adds_its_groups(data):
    rows = [(*row, row[0].stem) for row in rows_for(data, lambda path: path.parent.name.upper())]
    table(data / "labels.csv", [("file", "label", "group"), *rows[1:], ("a/gone.png", "A", "")])
    examples = load_examples(data)
    assert [(e.label, e.group) for e in examples][:2] == [("a", None), ("a", "01")]


def test_folders_stay_where_a_file_numbers_them_or_one_rival_names_them(data):
    numbered = rows_for(data, lambda path: ord(path.parent.name), above=data.parent)
    table(data.parent / "train.csv", [("file", "label"), *numbered])
    rivals = [(*row, "Aves") for row in rows_for(data, lambda path: path.parent.name)]
    table(data / "metadata.csv", [("file", "species", "class"), *rivals])
    assert sizes(data) == {"a": 3, "b": 3}


def beside(data):
    rows = rows_for(data, lambda path: path.stem, above=data.parent)
    table(data.parent / "export.csv", [("file", "label"), *rows])


def two_files(data):
    for name in ("train.csv", "val.csv"):
        table(data / name, [("file", "label"), *rows_for(data, lambda path: path.stem)])


def captions(data):
    table(data / "metadata.csv", [("file_name", "text"), *rows_for(data, str)])


STOPS = {
    r"export\.csv labels the images": beside,
    r"2 label files.*train\.csv.*val\.csv": two_files,
    "'text' of .*metadata.csv disagrees with the class folders": captions,
    r"'label' of .*guesses\.csv disagrees": lambda data: table(
        data / "guesses.csv", [("file", "label"), *rows_for(data, lambda path: "a")]
    ),
    r"labels\.yaml: it is in no format": lambda data: (data / "labels.yaml").write_text(
        "a/00.png: cat\na/01.png: dog"
    ),
    r"labels\.csv: no column names an image": lambda data: (data / "labels.csv").touch(),
    r"labels\.xlsx: it is damaged": lambda data: (data / "labels.xlsx").touch(),
    r"labels\.xls: .*save it as \.xlsx": lambda data: (data / "labels.xls").touch(),
    r"labels\.csv: line 2 is not UTF-8.*CSV UTF-8.*workbook": lambda data: (
        data / "labels.csv"
    ).write_bytes(b"file,label\na/00.png,caf\xe9"),
}


@pytest.mark.parametrize("message", STOPS)
def test_a_label_file_that_cannot_be_used_stops_it(message, data):
    STOPS[message](data)
    with pytest.raises(FewvitError, match=f"(?s){message}.*--label-column none"):
        load_examples(data)
    assert sizes(data, label_column="none") == {"a": 3, "b": 3}


def test_captions_are_no_labels_but_are_named_if_there_are_no_classes(data):
    for name in ("00", "01"):
        (data / f"a/{name}.txt").write_text("A caption")
        (data / f"b/{name}.png.metadata.json").write_text(f'{{"title": "{name}.png", "a": 1}}')
    assert sizes(data) == {"a": 3, "b": 3}
    for folder in "ab":
        with pytest.raises(FewvitError, match=r"00\..* named after the images.*COCO or CSV"):
            load_examples(data / folder)


@pytest.mark.parametrize("name", ["a.txt", "train_list.txt"])
def test_a_label_file_is_found_in_a_crowd_of_notes(name, tmp_path):
    write_classes(tmp_path, ["images"], 2)
    for number in range(50):
        (tmp_path / f"note{number}.txt").write_text("Overcast")
    (tmp_path / name).write_text("images/00.png cat\nimages/01.png dog")
    assert sizes(tmp_path) == {"cat": 1, "dog": 1}


def test_a_small_label_file_is_named_among_many_larger_tables(data):
    table(data / "mine.csv", [("filename", "label"), ("a/00.png", "cat"), ("a/01.png", "dog")])
    for number in range(50):
        table(data / f"sensor{number}.csv", [("time", "value"), *[(1, 2)] * 100])
    with pytest.raises(FewvitError, match=r"mine\.csv disagrees"):
        load_examples(data)


def test_a_label_file_may_start_with_an_images_name(tmp_path):
    write_classes(tmp_path, ["images"], 2)
    (tmp_path / "00.labels.txt").write_text("images/00.png cat\nimages/01.png dog")
    assert sizes(tmp_path) == {"cat": 1, "dog": 1}


@pytest.mark.parametrize("place", ["csv", "annotations/v1", "day0"])
@pytest.mark.parametrize("start", ["", "day{}/"])
def test_a_label_file_in_any_subfolder_labels_the_whole_tree(place, start, tmp_path):
    lines = ["filename,label"]
    for number, label in enumerate(["cat", "cat", "cat", "dog", "dog", "dog"]):
        day = number % 3
        (tmp_path / f"day{day}").mkdir(exist_ok=True)
        picture(label, number).save(tmp_path / f"day{day}/p{number}.png")
        lines.append(f"{start.format(day)}p{number}.png,{label}")
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    (tmp_path / place / "labels.csv").write_text("\n".join(lines))
    assert sizes(tmp_path) == {"cat": 3, "dog": 3}


def test_an_id_means_the_image_in_the_label_files_own_folder(tmp_path):
    write_classes(tmp_path, ["day0", "day1"], 2)
    (tmp_path / "day0/metadata.csv").write_text("id,label\n00,cat\n01,cat")
    (tmp_path / "day1/metadata.csv").write_text("id,label\n00,dog\n01,dog")
    found = [(example.image.parent.name, example.label) for example in load_examples(tmp_path)]
    assert found == [("day0", "cat")] * 2 + [("day1", "dog")] * 2


def test_a_label_file_two_levels_above_a_split_is_named(tmp_path):
    write_classes(tmp_path, ["train/train", "test/test"], 2)
    table(tmp_path / "trainLabels.csv", [("id", "label"), ("00", "cat"), ("01", "dog")])
    with pytest.raises(FewvitError, match=r"trainLabels\.csv labels the images"):
        load_examples(tmp_path / "train/train")
    assert sizes(tmp_path / "trainLabels.csv") == {"cat": 1, "dog": 1}


def test_images_that_a_label_file_misses_are_named(tmp_path):
    write_classes(tmp_path, ["images"], 3)
    table(tmp_path / "mine.csv", [("file", "plate"), ("00.png", "AB1")])
    assert sizes(tmp_path, strict=False) == sizes(tmp_path / "mine.csv") == {"AB1": 1}
    with pytest.raises(FewvitError, match="2 images that the label file does not list"):
        load_examples(tmp_path)


@pytest.mark.parametrize(
    "text", ["", "filename\n00.png", "filename,plate\n00.png,", "file,label\nx.png,a"]
)
@pytest.mark.parametrize("name", ["sheet.csv", "train.txt"])
def test_a_label_file_with_no_labels_is_named(name, text, tmp_path):
    (write_classes(tmp_path, ["shop"], 1) / "shop" / name).write_text(text)
    with pytest.raises(FewvitError, match=name):
        load_examples(tmp_path / "shop")
