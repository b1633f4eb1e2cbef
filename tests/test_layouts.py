"""Label files: every layout, the choice of columns, and boxes."""

import json
import random
import shutil

import numpy as np
import pytest
from PIL import Image

import fewvit
import layouts
from fewvit import FewvitError
from fewvit.images.decoding import open_image
from helpers import TINY, TINY_FLAGS, load_examples, picture

LABELS = ["007", "NA", "1.50", "green tea", "绿茶", "Parus major", "a&b", "it's", "x", "y", "date"]


def contents(pairs):
    return sorted((label, image.size, image.tobytes()) for label, image in pairs)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("writer", layouts.WRITERS, ids=lambda writer: writer.__name__)
def test_one_data_set_reads_the_same_in_every_layout(writer, seed, tmp_path):
    rng = random.Random(seed)
    photos = [
        (label, picture(label, number).resize((rng.randint(9, 36), rng.randint(9, 36))))
        for label in rng.sample(LABELS, rng.randint(2, 5))
        for number in range(rng.randint(1, 3))
    ]
    rng.shuffle(photos)
    for data in writer(tmp_path / "shop", photos):
        examples = load_examples(data)
        assert contents((e.label, open_image(e.image)) for e in examples) == contents(photos), data


@pytest.fixture
def read(tmp_path):
    """Write a label file beside a.png, b.png and c.png, and return their labels."""
    for name in "abc":
        picture(name).save(tmp_path / f"{name}.png")

    def run(text, name="l.csv", **how):
        (tmp_path / name).write_text(text.replace(" / ", "\n"))
        examples = sorted(load_examples(tmp_path / name, **how), key=lambda e: str(e.image))
        return " ".join(example.label for example in examples)

    return run


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("filename,breed,x,y / a.png,pug,1,2 / b.png,collie,3,4", "pug collie"),
        ("filename,kind,x,y / a.png,pug,1,2 / b.png,collie,3,4", "pug collie"),
        ("filename,y / a.png,1 / b.png,2", "1 2"),
        (",id,frame,plate,notes / 0,7,a.png,AB1, / 1,8,b.png,AB2,dirty", "AB1 AB2"),
        ("Image,Id / a.png,w1 / b.png,w2", "w1 w2"),
        ("filename,label,species / a.png,1,x / b.png,2,x", "1 2"),
        ("file,class_id,class_name / a.png,0,cat / b.png,1,dog", "cat dog"),
        ("file,label,is_valid / a.png,1,0 / b.png,0,1", "1 0"),
        ("file,label,upstream / a.png,cat,b.png / b.png,dog,c.png", "cat dog"),
        ("filename,cat,dog,fold / a.png,1.0,0.0,1 / b.png,0.0,1.0,1", "cat dog"),
        ("file,left,top,right,bottom / a.png,1,0,0,0 / b.png,0,0,0,1", "left bottom"),
        ("filename,cat,dog,camera / a.png,1,,north / b.png,,1,south", "cat dog"),
        ("# c.png was blurred / file,label / a.png,cat / b.png,dog", "cat dog"),
        ("a.png 0 / b.png 1", "0 1"),
        ("filename, ash, label, oak / a.png, 1, 0, 0 / b.png, 0, 1, 0", "ash label"),
        ("filename,digit / a.png,3 / b.png,4", "3 4"),
        ("file,label / a.png,4006381333931 / b.png,1E5", "4006381333931 1E5"),
        ("file,label / a.png,green tea / b.png,green\xa0tea\u200b", "green tea green tea"),
        ("file,label,split / a.png,x,train / b.png,y,test", "x"),
        ("cat a.png / dog b.png", "cat dog"),
        ("a,pug / b,collie", "pug collie"),
        ("A.PNG,pug / B.PNG,collie", "pug collie"),
        ('file,label,notes / a.png,cat,"one, / and two" / b.png,5" nail,', 'cat 5" nail'),
    ],
)
def test_the_label_column_is_found(text, labels, read):
    assert read(text) == labels


@pytest.mark.parametrize(
    ("text", "column", "rivals", "labels"),
    [
        (
            "file,class,species / a.png,Aves,tit / b.png,Aves,owl",
            "Species",
            "'class' and",
            "tit owl",
        ),
        ("file,class,bird / a.png,Aves,tit / b.png,Aves,owl", "bird", "'class' and", "tit owl"),
        ("file,colour,shape / a.png,red,disc / b.png,tan,bar", "shape", "'colour' and", "disc bar"),
        ("file,text,breed / a.png,a dog,pug / b.png,a pup,pug", "breed", "'text' and", "pug pug"),
        ("a.png 3 101 / b.png 4 102", "2", "'2' and '3'", "3 4"),
    ],
)
def test_rival_columns_stop_it_until_one_is_named(text, column, rivals, labels, read):
    with pytest.raises(FewvitError, match=f"{rivals}.*--label-column"):
        read(text)
    assert read(text, label_column=column) == labels
    with pytest.raises(FewvitError, match="'other' names none of its columns"):
        read(text, label_column="other")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('file,label,notes / a.png,cat,"big / b.png,dog,ok / c.png,fox,ok', "line 2: a quote"),
        ('file,label,notes / a.png,cat,ok / b.png,dog,"x / c.png,fox,5"', "line 3: a quote"),
        ('id,label,notes / a,cat,"big / b,dog,ok / c,fox,ok', "line 2: a quote"),
        ('a.png,cat,"big / b.png,dog,ok', "line 1: a quote"),
        ("gone,pug / a,collie / b,pug", "cannot be found.*\n  gone: missing"),
        ("file,label,camera / a.png,,x / b.png,,y", "line 2: A label is empty"),
        ("file,cat,dog / a.png,1,1 / b.png,0,0", r"(?s)line 2: it marks cat and dog.*no class"),
        ("file,label / a.png,cat / b.png,cat / old/c.png,dog", "old/c.png: missing"),
        ("a.png 1,1,9,9,0 / b.png 2,2,8,8,1", "line 1: its label holds boxes"),
        ("file,label,box_x,box_y,box_w,box_h / a.png,cat,30,2,9,9", "its box holds no pixel"),
        ("file,product,cat,dog / a.png,1,0,0 / b.png,0,1,1", "line 3: it marks cat and dog"),
        ("file,notes / a.png,blurred", "no column looks like a label.*--label-column"),
        ("file,date,weight / a.png,2025-03-13,12.5 / b.png,2025-03-14,7", "no column looks like"),
        ("file,wingspan / a.png,12.5 cm / b.png,7.25 cm", "no column looks like a label"),
        ("file,notes,grams / a.png,x,1200 / b.png,y,1201", "no column looks like a label"),
        ("file,taken / a.png,13.03.2025 / b.png,14.03.2025", "no column looks like a label"),
        ("mediaID,filePath / m1,a.png / m2,b.png", "no column looks like a label"),
        ("mediaID,scientificName / m1,Vulpes vulpes", "no column names an image"),
        ("file,label / a.png,cat / b.png,#N/A", "means that it has no label"),
        ("file,sku / a.png,4.00638E+12 / b.png,12", "spreadsheet has rounded"),
        ("file;sku / a.png;4,00638E+12 / b.png;12", "spreadsheet has rounded"),
        ("file,sku / a.png,4006380000000 / b.png,12", "spreadsheet has rounded"),
        ("file,label,x,y,w,h,angle / a.png,cat,2,2,9,9,30", "about their corner or their centre"),
        ("file,label,cx,cy,w,h,angle / a.png,cat,9,9,9,9,1.5", "degrees or in radians"),
        ("file,label,xmin,ymin,xmax / a.png,cat,1,1,9", "a box cannot be made"),
        ("file,label,x1,y1,x2,y2 / a.png,cat,2,2,nan,9", "line 2: its box has"),
        ("file,label,x1,y1,x2,y2 / a.png,cat,30,2,40,9", "line 2: its box holds no pixel"),
        ("file,label,x,y,w,h / a.png,cat,.5,.5,.2,.2", "corner or at the centre"),
        ("file,label,width,height,x1,y1,x2,y2 / a.png,cat,96,48,2,2,9,9", "96 x 48.*24 x 24"),
    ],
)
def test_no_row_vanishes_or_is_misread(text, message, read):
    with pytest.raises(FewvitError, match=message):
        read(text)


def test_fiftyone_numbers_classes_only_by_integers(read):
    assert read('{"classes": ["1", "2"], "labels": {"a": "1", "b": 1}}', "l.json") == "1 2"


def test_nan_is_an_empty_cell_and_infinity_no_label(read):
    record = '[{{"file": "a.png", "label": {}, "group": NaN}}]'.format
    assert read(record('"cat"'), "l.json") == "cat"
    for label, message in (("NaN", "empty"), ("Infinity", "entry 1 holds Infinity")):
        with pytest.raises(FewvitError, match=message):
            read(record(label), "l.json")


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        ("file,label / a.png,cat / b.png,cat ", "'cat' and 'cat '"),
        ("file,label / a.png,1 / b.png,1.0", "another class than '1'"),
        ("file,label / a.png,cat / b.png,null", "if it means no label"),
    ],
)
def test_doubtful_rows_are_remarked_on(text, remark, read, caplog):
    assert read(text) and remark in caplog.text


@pytest.mark.parametrize("other", ["PUG", "pug.", "ｐｕｇ", "p u g"])
def test_nearly_equal_labels_get_a_warning(other, read, caplog):
    assert read(f"file,label / a.png,pug / b.png,{other}") == f"pug {other}"
    assert "nearly the same" in caplog.text


def test_a_name_that_matches_two_files(read, tmp_path):
    (tmp_path / "images").mkdir()
    shutil.copy(tmp_path / "a.png", tmp_path / "images")
    assert read("file,label / a.png,cat") == "cat"
    shutil.copy(tmp_path / "b.png", tmp_path / "images/a.png")
    with pytest.raises(FewvitError, match=r"two different files.*\n.*images/a\.png"):
        read("file,label / a.png,cat")
    picture("z").save(tmp_path / "c.jpg")
    with pytest.raises(FewvitError, match=r"c: it could be .*c\.jpg or .*c\.png"):
        read("id,label / c,cat")


def places_in(value):
    if isinstance(value, list | dict):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("writer", ["coco", "fiftyone_detections", "label_studio_rectangles"])
def test_json_of_the_wrong_shape_is_never_a_traceback(writer, seed, tmp_path):
    rng, photos = random.Random(seed), [(label, picture(label)) for label in "ab"]
    path = getattr(layouts, writer)(tmp_path / "shop", photos)[1]
    text, refused = path.read_text(), 0
    for _ in range(25):
        whole = json.loads(text)
        holder, key = rng.choice(list(places_in(whole)))
        holder[key] = rng.choice([None, [], {}, "x", -1, 1e999, True, [[]], {"a": {}}])
        path.write_text(json.dumps(whole))
        try:
            assert load_examples(path)
        except FewvitError as error:
            refused += path.name in str(error)
    assert refused


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_a_box_is_measured_on_the_upright_photo(suffix, tmp_path):
    upright = Image.new("RGB", (1600, 800), "blue")
    upright.paste("red", (1200, 80, 1520, 400))
    exif = Image.Exif()
    exif[274] = 6
    upright.rotate(90, expand=True).save(tmp_path / f"a.{suffix}", exif=exif.tobytes())
    (tmp_path / "l.csv").write_text(f"file,label,x,y,w,h\na.{suffix},red,1200,80,320,320")
    (example,) = load_examples(tmp_path)
    assert open_image(example.image).size == (320, 320)
    small = open_image(example.image, at_least=32)
    assert min(small.size) >= 32 and np.abs(np.asarray(small, int) - (255, 0, 0)).mean() < 10


@pytest.mark.parametrize("keep_photos", [False, True])
def test_boxes_live_in_an_index_as_their_pictures_would(keep_photos, later, tmp_path):
    photos = [(label, picture(label, number)) for label in "abc" for number in range(4)]
    data = layouts.box_corners(tmp_path / "scenes", photos)[0]
    how = TINY | {"keep_photos": keep_photos, "finder_steps": 30}
    index = fewvit.Index.build(data, tmp_path / "i.fv", **how)
    plain = fewvit.Index.build([(p, label) for label, p in photos], tmp_path / "p.fv", **TINY)

    def require_same():
        for ours, theirs in zip(
            *(i.predict_many(later / "b") for i in (index, plain)), strict=True
        ):
            assert [label for label, _ in ours.top] == [label for label, _ in theirs.top]

    require_same()
    assert index.list()[0]["box"] == [7, 7, 31, 31] and index.thumbnail(1) == plain.thumbnail(1)
    assert index.sync(data, prune=True)["plan"] == []
    assert index.drop(2) == 1 and index.sync(data)["added"] == 0
    index.undo()
    if keep_photos:
        shutil.rmtree(data)
    index.rebuild()
    require_same()
    index.extract(tmp_path / "out")
    extracted = [(e.label, open_image(e.image)) for e in load_examples(tmp_path / "out")]
    assert contents(extracted) == contents(photos)


def test_every_command_takes_a_label_column_and_says_how_it_read(index, later, tmp_path, cli):
    rows = [(path, "Aves", path.parent.name) for path in sorted(later.glob("*/*"))]
    data = layouts.table(tmp_path / "birds.csv", [("file", "class", "species"), *rows])[1]
    commands = [
        ["check", data],
        ["evaluate", index.path, data],
        ["index", "calibrate", index.path, data],
        ["index", "sync", index.path, data],
        ["index", "build", data, "--out", tmp_path / "new.fv", *TINY_FLAGS],
        ["episode-train", data, "--out", tmp_path / "model", "--episodes", 1, *TINY_FLAGS],
        ["episode-eval", data, "--episodes", 2, "--table", "md", *TINY_FLAGS],
    ]
    for command in commands:
        assert "--label-column" in cli(*command, ok=False).stderr
        result = cli(*command, "--label-column", "species")
        assert "as a table, labelled by column 'species': 60 images in 6 classes" in result.stderr
    assert "--label-column species" in result.stdout
    (found,) = cli("check", data, "--label-column", "species", "--json").records
    assert found["labels"] == dict.fromkeys("abcdef", 10)
