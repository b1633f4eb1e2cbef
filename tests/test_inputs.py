"""Images and labels as Python programs hold them."""

import io
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, random_split
from torchvision.datasets import ImageFolder

import fewvit
from fewvit import FewvitError
from fewvit.images.decoding import open_image
from helpers import TINY, load_examples, picture


def camera(kind):
    """Yield (frame, label), always in the same buffer."""
    frame = {
        "array": np.zeros((24, 24, 3), "uint8"),
        "tensor": torch.zeros(3, 24, 24),
        "pil": Image.new("RGB", (24, 24)),
        "file": io.BytesIO(),
    }[kind]
    for label in "abcabc":
        if kind == "pil":
            frame.paste(picture(label))
        elif kind == "file":
            frame.seek(0)
            picture(label).save(frame, "BMP")
            frame.seek(0)
        else:
            pixels = np.array(picture(label))
            frame[:] = pixels if kind == "array" else torch.tensor(pixels).permute(2, 0, 1)
        yield frame, label


@pytest.mark.parametrize("kind", ["array", "tensor", "pil", "file"])
def test_a_reused_buffer_gives_each_frame(kind, index):
    def frames():
        return (frame for frame, _ in camera(kind))

    assert [answer.label for answer in index.predict_many(frames())] == list("abcabc")
    for example in load_examples(camera(kind)):
        assert np.array_equal(open_image(example.image), picture(example.label))
    classifier = fewvit.FewShotClassifier(options=TINY).fit(frames(), list("abcabc"))
    assert classifier.predict(frames()).tolist() == list("abcabc")


def test_bytes_files_and_arrays_of_paths_are_images(index, photos, tmp_path):
    paths = [photos / "a/00.png", photos / "b/00.png"]
    encoded = [path.read_bytes() for path in paths]
    for make in (
        lambda: encoded,
        lambda: [bytearray(each) for each in encoded],
        lambda: [np.frombuffer(each, "uint8") for each in encoded],
        lambda: [io.BytesIO(each) for each in encoded],
        lambda: np.array(paths),
        lambda: np.array(paths, str),
        lambda: pd.Series(paths),
    ):
        assert [answer.label for answer in index.predict_many(make())] == ["a", "b"]
        assert np.array_equal(index.embed(make()), index.embed(paths))
        assert fewvit.check(list(zip(make(), "ab", strict=True)))["labels"] == {"a": 1, "b": 1}
        assert fewvit.check({"a": make()})["labels"] == {"a": 2}
        assert fewvit.count_pixels(make()[0]) == 24 * 24
    assert fewvit.explain(index, io.BytesIO(encoded[1]), tmp_path / "why.png").label == "b"


def test_parts_of_an_image_folder_keep_their_class_names(photos, strangers):
    whole = ConcatDataset([ImageFolder(photos), ImageFolder(strangers)])
    part, _ = random_split(whole, [0.5, 0.5], torch.Generator().manual_seed(0))
    examples = load_examples(Subset(part, range(30)))
    assert {"a", "z"} <= {example.label for example in examples}
    for example in examples:
        assert any(example.image == picture(example.label, n) for n in range(8))


def test_hugging_face_data_sets_keep_their_class_names():
    import datasets

    features = {"img": datasets.Image(), "kind": datasets.ClassLabel(names=["cat", "dog"])}
    columns = {"img": [picture("dog"), picture("cat")], "kind": [1, 0]}
    data = datasets.Dataset.from_dict(columns, datasets.Features(features))
    undecoded = data.cast_column("img", datasets.Image(decode=False))
    for form in (data, undecoded, data.with_format("torch"), data.to_iterable_dataset()):
        for example, label in zip(load_examples(form), ("dog", "cat"), strict=True):
            assert example.label == label and np.array_equal(
                open_image(example.image), picture(label)
            )
    assert load_examples(Subset(data, [1]))[0].label == "cat"
    two = data.add_column("size", [0, 0], feature=datasets.ClassLabel(names=["small"]))
    with pytest.raises(FewvitError, match="'kind' and 'size' could each be the label"):
        load_examples(two)
    assert load_examples(two, label_column="size")[0].label == "small"
    with pytest.raises(FewvitError, match="splits train"):
        load_examples(datasets.DatasetDict(train=data))
    with pytest.raises(FewvitError, match="label -1 is not the number"):
        load_examples(data.map(lambda _: {"kind": -1}))


def test_a_data_frame_is_a_table(photos):
    frame = pd.DataFrame({"path": sorted(photos.glob("a/*")), "breed": "pug", "notes": ""})
    assert Counter(example.label for example in load_examples(frame)) == {"pug": 8}


class Numbered(list):
    classes = ("cat", "dog")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", None], "item 1.*is None"),
        ([1.0, float("nan")], "is nan"),
        (torch.tensor([1, torch.nan]), "is nan"),
        (["a", pd.NA], "is <NA>"),
        ([1, 1.0], "1 and 1.0 are equal"),
        ([np.int8(1), True], "1 and True are equal"),
        (np.eye(2), "one-hot"),
        (torch.eye(2), "one-hot"),
        ([[0, 1], [1, 0]], "one-hot"),
        ([(0, 1), (1, 0)], "one-hot"),
        (Numbered([0, -1]), "label -1 is not the number"),
        (Numbered([0, 2]), "label 2 is not the number"),
        ([], "no labelled images"),
    ],
)
def test_a_label_that_names_no_class_is_refused(labels, message):
    pairs = [(picture("a", number), label) for number, label in enumerate(labels)]
    with pytest.raises(FewvitError, match=message):
        fewvit.check(Numbered(pairs) if isinstance(labels, Numbered) else pairs)


def test_labels_of_other_types_keep_their_names():
    labels = [-1, np.int64(7), torch.tensor(3), 2.5, b"cat", np.str_("dog")]
    examples = load_examples([(picture("a"), label) for label in labels])
    assert [example.label for example in examples] == ["-1", "7", "3", "2.5", "cat", "dog"]


def test_mistakes_raise_fewvit_errors(index, model_folder, tmp_path):
    model, image = fewvit.Model.load(model_folder), picture("a")
    for message, call in (
        ("top must be a whole number", lambda: index.predict(image, top=2.5)),
        ("no pixels", lambda: index.predict(Image.new("RGB", (0, 0)))),
        ("no pixels", lambda: model.embed(Image.new("L", (0, 5)))),
        ("not an image", lambda: index.predict(np.zeros((0, 0, 3)))),
        ("it is empty", lambda: index.predict(b"")),
        ("one image, not 0", lambda: index.predict([])),
        ("one image, not 0", lambda: fewvit.explain(index, [], tmp_path / "why.png")),
        ("no images", lambda: model.embed([])),
        ("no images", lambda: index.add("a", [])),
        ("no images", lambda: fewvit.FewShotClassifier().fit([], [])),
        ("is None", lambda: index.add(None, image)),
        ('mode "rb"', lambda: index.predict(io.StringIO("text"))),
        ("pairs", lambda: fewvit.check(None)),
        ("pairs", lambda: fewvit.check(["a.png", "b.png"])),
    ):
        with pytest.raises(FewvitError, match=message):
            call()
    assert index.review([]) == list(index.predict_many([])) == []
