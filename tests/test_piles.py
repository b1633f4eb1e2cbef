"""`predict --csv`, `--sort-into`, and standard input."""

import csv
import json
import shutil

import pytest

import fewvit
from fewvit.datasets.filing import ClassFolders
from helpers import FEWVIT, TINY, picture, process

LABELS = ["=1+1", "../../up", "_unknown", 'é,"x"\ny', "@SUM(A1)", "＝2", "a/b", "007"]


@pytest.fixture
def pile(tmp_path):
    """An index of awkward labels, and the very photos that it holds, under the names 0.png..."""
    (folder := tmp_path / "pile").mkdir()
    for number, label in enumerate(LABELS):
        picture(label).save(folder / f"{number}.png")
    data = {label: folder / f"{number}.png" for number, label in enumerate(LABELS)}
    return fewvit.Index.build(data, tmp_path / "i.fv", head="protonet", **TINY), folder


def test_the_sheet_holds_text_that_no_spreadsheet_runs(pile, tmp_path, cli, monkeypatch):
    index, folder = pile
    index.set("007", {"sku": "007", "label": "-2+3"})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "=broken.png").write_text("no image")
    cli("predict", index.path, folder, "=broken.png", "--csv", "out.csv", ok=False)
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        *rows, broken = csv.DictReader(file)
    expected = [f"'{label}" if label[0] in "=@＝" else label for label in LABELS]
    assert [row["label"] for row in rows] == expected
    assert (rows[-1]["data.sku"], rows[-1]["data.label"]) == ("007", "'-2+3")
    assert float(rows[0]["confidence"]) == round(index.predict(folder / "0.png").confidence, 4)
    assert (broken["path"], broken["confidence"]) == ("'=broken.png", "") and broken["error"]


def test_a_sheet_replaces_only_a_sheet_and_only_with_force(pile, tmp_path, cli):
    command = ["predict", pile[0].path, pile[1], "--csv"]
    cli(*command, tmp_path / "out.csv")
    assert "--force" in cli(*command, tmp_path / "out.csv", ok=False).stderr
    cli(*command, tmp_path / "out.csv", "--force")
    (mine := tmp_path / "mine.csv").write_text("path,label\n")
    assert not cli(*command, mine, "--force", ok=False).stdout
    assert mine.read_text() == "path,label\n"


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_sorting_copies_inside_its_folder_and_overwrites_nothing(pile, tmp_path, cli):
    index, folder = pile
    out = tmp_path / "a/b/sorted"
    (out / "007").mkdir(parents=True)
    (out / "007/7.png").write_text("mine")
    (tmp_path / "outside").mkdir()
    (out / "=1+1").symlink_to(tmp_path / "outside")
    before = files_in(tmp_path)
    for _ in range(2):
        cli("predict", index.path, folder, "--sort-into", out)
    after = files_in(tmp_path)
    new = after.keys() - before.keys()
    assert before.items() <= after.items() and all(file.is_relative_to(out) for file in new)
    assert sorted(after[file] for file in new) == sorted(files_in(folder).values())
    assert len({file.parent for file in new}) == len(LABELS)
    assert {out / "a/b/6.png", out / "007/7 (2).png", out / "%5Funknown/2.png"} <= new


def test_unknown_photos_are_sorted_apart(index, later, strangers, tmp_path, cli):
    answers = cli(
        "predict", index.path, later, strangers, "--sort-into", tmp_path / "out", "--json"
    ).records
    assert {answer["unknown"] for answer in answers} == {True, False}
    copies = {data: file.parent.name for file, data in files_in(tmp_path / "out").items()}
    pile = files_in(later) | files_in(strangers)
    places = {str(file): copies[data] for file, data in pile.items()}
    assert places == {a["path"]: "_unknown" if a["unknown"] else a["label"] for a in answers}


def test_labels_that_a_disk_cannot_tell_apart_get_their_own_folders(tmp_path):
    folders = ClassFolders(tmp_path)
    labels = ["a", "a/x.png", "a.", "a%2E", "a//b", "a/b", "z" * 300, "z" * 301, "b/" * 400 + "b"]
    files = [folders.put(label, "x.png", label.encode()) for label in labels]
    assert len({file.parent for file in files}) == len(labels)
    assert [file.read_text() for file in files] == labels


def test_an_image_can_come_through_standard_input(index, photos, tmp_path, cli):
    image = shutil.copy(photos / "a/00.png", tmp_path / "a.png")
    with image.open("rb") as file:
        command = [*FEWVIT, "predict", index.path, "-", image, "--sort-into", tmp_path / "out"]
        piped, named = map(json.loads, process(*command, "--json", stdin=file).stdout.splitlines())
    assert piped == named | {"path": "-"}
    assert {file.name for file in files_in(tmp_path / "out")} == {"a.png", "photo.png"}
    assert "standard input, which is empty" in cli("predict", index.path, "-", ok=False).stderr
