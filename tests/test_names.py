"""`--names`: how its weight is chosen, and that edits keep it true."""

import numpy as np
import pytest
from PIL import Image

import fewvit
from fewvit import FewvitError, Memory
from fewvit.encoders.onnx_runtime import open_session
from fewvit.encoders.text import TextTower, embed_names, prompts
from fewvit.heads.names import weigh_names
from fewvit.heads.ranking import Gallery, lead_of
from fewvit.heads.support import Support
from fewvit.networks.pairing import pair
from helpers import TINY, picture, probabilities
from siglip import save_siglip
from test_export import require_same_answers

WIDTH = 256


class World:
    """Photos scatter around their class. A true name points faintly the same way."""

    def __init__(self, classes, seed=0):
        self.rng = np.random.default_rng(seed)
        self.centres = self.noise(classes)
        self.names = self.centres + 2.5 * self.noise(classes) + 3 * self.noise(1)
        self.common = 3 * self.noise(1)

    def noise(self, count):
        return self.rng.standard_normal((count, WIDTH), dtype=np.float32)

    def photos(self, each):
        classes = np.arange(len(self.centres)).repeat(each)
        return self.common + self.centres[classes] + 2.5 * self.noise(len(classes)), classes

    def gallery(self, photos, names, scale=20.0):
        support = Support(*photos, [], names=names)
        means = np.stack([support.vectors_of(n).mean(0) for n in range(len(self.centres))])
        offset = -means.mean(0)
        memory = Memory(means + offset, metric="cosine", scale=scale, offset=offset)
        gallery = Gallery(memory, np.arange(len(means)))
        gallery.names = weigh_names(support, lead_of(gallery, support))
        return gallery


def accuracy(gallery, queries, truths):
    (ranking,) = gallery.rankings(queries)
    return (ranking.logits.argmax(1) == truths).mean()


def test_true_names_help_and_weigh_less_as_photos_are_added():
    world = World(20)
    later, one = world.photos(30), world.photos(1)
    with_names, without = (accuracy(world.gallery(one, n), *later) for n in (world.names, None))
    assert with_names > without + 0.05
    weights = [world.gallery(world.photos(k), world.names).names.weight for k in (1, 2, 5, 20)]
    assert weights == sorted(weights, reverse=True) and weights[-1] < weights[0] / 10


@pytest.mark.parametrize("classes", [2, 5, 40])
@pytest.mark.parametrize("each", [1, 5])
def test_codes_weigh_nothing(classes, each):
    for seed in range(20):
        world = World(classes, seed)
        assert world.gallery(world.photos(each), world.noise(classes) + 3).names is None


def test_the_heads_scale_does_not_change_the_balance():
    world = World(10)
    photos, (queries, _) = world.photos(2), world.photos(3)
    small, large = (
        next(world.gallery(photos, world.names, scale).rankings(queries)).logits / scale
        for scale in (1.0, 500.0)
    )
    np.testing.assert_allclose(small, large, atol=1e-4)


def test_a_class_with_a_code_keeps_its_photos_from_a_named_look_alike(monkeypatch):
    world = World(20)
    world.centres[1::2] = 0.8 * world.centres[::2] + 0.6 * world.noise(10)
    world.names[1::2] = world.names.mean(0) + world.noise(10)
    photos, (queries, truths) = world.photos(1), world.photos(50)
    coded = queries[truths % 2 == 1], truths[truths % 2 == 1]
    mended, nameless = (world.gallery(photos, names) for names in (world.names, None))
    monkeypatch.setattr("fewvit.heads.names._mended", lambda _, words: words)
    assert accuracy(mended, *coded) > accuracy(world.gallery(photos, world.names), *coded) + 0.15
    assert accuracy(mended, queries, truths) > accuracy(nameless, queries, truths) - 0.02


@pytest.mark.parametrize(
    ("label", "alone", "caption"),
    [
        ("fruit/GrannySmith_apple", "granny smith apple", "a photo of fruit granny smith apple."),
        ("T-Shirt", "t shirt", "a photo of t shirt."),
        ("{0} 100%", "{0} 100%", "a photo of {0} 100%."),
    ],
)
def test_labels_are_read_as_words(label, alone, caption):
    assert prompts(label) == (alone, caption)


@pytest.fixture
def named(siglip, monkeypatch):
    """Options for a build whose text tower knows what each label's pictures look like."""
    model, _ = pair(None, None, siglip, "cpu")

    def embed(_, texts):
        labels = [text.rstrip(".").split()[-1] for text in texts]
        return np.concatenate([model.embed(picture(label, noise=0)) for label in labels])

    monkeypatch.setattr(TextTower, "embed", embed)
    return siglip | {"recipe": "accurate", "names": True}


def some(labels, each=2):
    return {label: [picture(label, number, noise=60) for number in range(each)] for label in labels}


@pytest.mark.parametrize("head", ["whitened", "protonet", "matching", "ridge"])
def test_edits_keep_the_names_true(head, named, later, tmp_path):
    def build(name, data, **how):
        return fewvit.Index.build(data, tmp_path / name, head=head, **named | how)

    data = some("abcde")
    index = build("edited.fv", {"a": data["a"][:1], "x": data["b"], "c": data["c"]} | some("f"))
    for label in "ade":
        index.add(label, data[label])
    index.remove("f")
    misnamed = probabilities(index, later)
    index.rename("x", "b")
    fresh, plain = build("fresh.fv", data), build("plain.fv", data, names=False)
    assert np.array_equal(probabilities(index, later), probabilities(fresh, later))
    assert index.info() == fresh.info() and fresh.info()["names_weight"] > 0
    assert not np.allclose(np.sort(misnamed), np.sort(probabilities(index, later)), atol=1e-3)
    assert not np.allclose(probabilities(plain, later), probabilities(fresh, later), atol=1e-3)
    assert plain.info()["names_weight"] is None
    assert list(index.predict_many(data["a"])) == [index.predict(image) for image in data["a"]]


def test_an_emptied_index_takes_names_again(named, later, tmp_path):
    index = fewvit.Index.build(some("x"), tmp_path / "i.fv", **named)
    index.remove("x")
    assert index.info()["names_weight"] == 0
    for label, images in some("abc").items():
        index.add(label, images)
    fresh = fewvit.Index.build(some("abc"), tmp_path / "fresh.fv", **named)
    assert np.array_equal(probabilities(index, later), probabilities(fresh, later))


def test_an_export_holds_the_names(named, tmp_path):
    index = fewvit.Index.build(some("abcd", 1), tmp_path / "i.fv", **named)
    config, image = fewvit.export(index, tmp_path / "out"), picture("b", 9, noise=90)
    pixels = np.array(image.resize((32, 32), Image.Resampling.BICUBIC))[None]
    session = open_session((tmp_path / "out/model.onnx").read_bytes())
    exported = session.run(["probabilities"], {"pixels": pixels})[0].ravel()
    expected = dict(index.predict(image).top)
    assert dict(zip(config["labels"], exported, strict=True)) == pytest.approx(expected, abs=1e-4)
    assert np.load(tmp_path / "out/memory.npz")["name_references"].shape == (4, 74)


def test_a_changed_text_tower_stops_an_edit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_siglip(tmp_path / "siglip")
    index = fewvit.Index.build(some("ab"), "i.fv", backbone="siglip", size=32, names=True)
    monkeypatch.chdir("/")
    index.rename("b", "<eos> 写真")
    save_siglip(tmp_path / "siglip", seed=1)
    with pytest.raises(FewvitError, match=r"text tower .* has changed"):
        index.add("c", picture("c"))
    assert list(index.info()["classes"]) == ["<eos> 写真", "a"]


def test_names_stop_where_they_cannot_apply(siglip, photos, model_folder, tmp_path):
    for how, why in [
        (TINY, "--recipe accurate"),
        ({"model": model_folder}, "--recipe accurate"),
        (siglip | {"head": "protonet", "patches": True}, "embeds something else"),
    ]:
        with pytest.raises(FewvitError, match=why):
            fewvit.Index.build(photos, tmp_path / "i.fv", names=True, **how)


def labels_given(index, labels):
    return "".join(a.label for a in index.predict_many([picture(k, 9, noise=10) for k in labels]))


def test_a_list_of_names_is_an_index(named, later, tmp_path, cli):
    (tmp_path / "my list.txt").write_bytes("a\r\n b \r\n\r\nc\r\nd\r\na\r\n".encode("utf-8-sig"))
    for label in "abcd":
        (tmp_path / "empty" / label).mkdir(parents=True)
    forms = [list("abcd"), tmp_path / "my list.txt", tmp_path / "empty", {k: [] for k in "abcd"}]
    for data in forms:
        index = fewvit.Index.build(data, tmp_path / "i.fv", force=True, **named)
        assert index.info()["classes"] == dict.fromkeys("abcd", 0)
        assert labels_given(index, "abcd") == "abcd"
    answer = index.predict(picture("a"), neighbours=3)
    assert (answer.unknown, answer.nearest, answer.neighbours) == (None, None, ())
    assert index.status()["classes"] == index.classes()["total"] == 4
    assert "By name alone" in cli("index", "info", index.path).stdout
    assert index.review(later / "a") and index.suspects() == [] and index._repr_html_()
    assert fewvit.explain(index, picture("b", noise=0), tmp_path / "why.png").label == "b"
    require_same_answers(index, tmp_path / "out")
    index.calibrate(some("abcd", 10))
    assert index.predict(picture("a", noise=0)).unknown is False and index.info()["estimate"]
    require_same_answers(index, tmp_path / "calibrated")


def test_names_alone_score_as_the_cosine_to_the_text(named, later, tmp_path):
    index = fewvit.Index.build(list("abcdef"), tmp_path / "i.fv", **named)
    words = embed_names(named["backbone"], None, list("abcdef"))
    cosines = index.embed(later)[:, : words.shape[1]] @ words.T
    assert np.array_equal(probabilities(index, later).argsort(1), cosines.argsort(1))


@pytest.mark.parametrize("head", ["whitened", "protonet", "matching", "tim"])
def test_names_alone_answer_beside_photos(head, named, later, tmp_path):
    data = {k: [picture(k, n, noise=15) for n in range(3)] for k in "abc"} | {"d": [], "e": []}
    index = fewvit.Index.build(data, tmp_path / "i.fv", head=head, unlabelled=later, **named)
    assert labels_given(index, "abcde") == "abcde"
    assert index.predict(picture("a", 9, noise=10)).unknown is False
    assert index.predict(picture("d", 9)).nearest and index.info()["estimate"] is None
    require_same_answers(index, tmp_path / "out")


def test_a_class_with_a_code_keeps_its_photos_from_a_class_with_only_a_name():
    world = World(12)
    world.centres[6:] = 0.6 * world.centres[:6] + 0.8 * world.noise(6)
    names = np.vstack([world.noise(6), world.centres[6:] + 2.5 * world.noise(6)])
    (vectors, classes), (queries, truths) = world.photos(5), world.photos(30)
    support = Support(vectors[classes < 6], classes[classes < 6], [], names=names)
    _, gallery = pair(None, "whitened", TINY, "cpu")[1].gallery(support)
    for side in (truths < 6, truths >= 6):
        assert accuracy(gallery, queries[side], truths[side]) > 0.5


def test_edits_of_classes_that_have_only_a_name(named, later, tmp_path, cli):
    index = fewvit.Index.build(["x"], tmp_path / "i.fv", keep_photos=True, **named)
    cli("index", "add", index.path, "c")
    index.set("SKU-7", {"description": "d"})
    for label, images in some("ab").items():
        index.add(label, images)
    index.rename("x", "e")
    index.add("c", picture("c"))
    index.drop(picture("c"))
    index.rebuild()
    fresh = fewvit.Index.build(some("ab") | {k: [] for k in "cde"}, tmp_path / "f.fv", **named)
    np.testing.assert_allclose(*(np.sort(probabilities(i, later)) for i in (index, fresh)), 1e-3)
    assert labels_given(index, "cde") == "cSKU-7e"
    with pytest.raises(FewvitError, match="names alone"):
        index.rebuild(names=False)
    for label in ("a", "b", "c", "SKU-7"):
        index.remove(label)
    assert labels_given(index, "a") == "e"
    index.remove("e")
    with pytest.raises(FewvitError, match="has no classes"):
        index.predict(picture("a"))
    index.undo()
    assert labels_given(index, "a") == "e"


def test_a_class_that_loses_its_photos_does_not_linger_as_a_name(named, tmp_path):
    index = fewvit.Index.build(some("abc"), tmp_path / "i.fv", **named)
    index.set("c", {"price": "3"})
    index.move("b", [photo["id"] for photo in index.list("c")])
    assert list(index.info()["classes"]) == ["a", "b"] and labels_given(index, "c") != "c"


def test_a_sync_accepts_the_empty_folder_of_a_name(named, shop, tmp_path):
    (shop / "w").mkdir()
    index = fewvit.Index.build(shop, tmp_path / "i.fv", **named)
    assert index.sync(shop, prune=True)["removed"] == 0 == index.info()["classes"]["w"]
    picture("w").save(shop / "w/1.png")
    assert index.sync(shop)["added"] == 1 == index.info()["classes"]["w"]


def test_a_list_of_names_needs_the_flag(tmp_path):
    (tmp_path / "things.txt").write_text("green tea\nmint\n")
    with pytest.raises(FewvitError, match="Add --names"):
        fewvit.Index.build(tmp_path / "things.txt", tmp_path / "i.fv", **TINY)


def test_labels_whose_images_are_missing_are_no_list_of_names(named, tmp_path):
    (file := tmp_path / "things.txt").write_text("img001 cat\nimg002 cat\nimg003 dog\n")
    with pytest.raises(FewvitError, match="no column names an image"):
        fewvit.Index.build(file, tmp_path / "i.fv", **named)
    file.write_text("M8 bolt\nM10 bolt\n")
    assert len(fewvit.Index.build(file, tmp_path / "i.fv", **named).info()["classes"]) == 2


def test_names_that_look_like_labelled_images_can_be_given_as_json(named, tmp_path):
    (lines := tmp_path / "sizes.txt").write_text("100 ml\n250 ml\n")
    with pytest.raises(FewvitError, match="as a JSON list"):
        fewvit.Index.build(lines, tmp_path / "i.fv", **named)
    (listed := tmp_path / "sizes.json").write_text('["100 ml", "250 ml"]')
    index = fewvit.Index.build(listed, tmp_path / "i.fv", **named)
    assert index.info()["classes"] == {"100 ml": 0, "250 ml": 0}


def test_episodes_with_no_shots_score_as_the_index_does(named, later, tmp_path, cli):
    index = fewvit.Index.build(list("abcdef"), tmp_path / "i.fv", **named)
    how = ["--backbone", named["backbone"], "-o", "size=32", "-o", "texture=0.5", "--episodes", 2]
    command = ["episode-eval", later, *how, "--ways", 6, "--shots"]
    (row,) = cli(*command, 0, "--names", "--queries", 10, "--json").records
    assert row["accuracy"] == pytest.approx(fewvit.evaluate(index, later)["accuracy"])
    assert (row["shots"], row["names"]) == ("0", True)
    assert "with class names" in cli(*command, 1, "--names").stdout
    none, one = cli(*command, "0,1", "--queries", 9, "--json").records
    assert none["names"] and not one["names"]
    assert one == cli(*command, 1, "--queries", 9, "--json").records[0]
