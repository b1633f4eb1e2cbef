"""The scikit-learn estimator, `Index.embed`, tables and pictures."""

import gc
import pickle
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score

import fewvit
from helpers import TINY, picture, probabilities


@pytest.fixture
def samples(photos):
    paths = sorted(map(str, photos.glob("*/*.png")))
    return paths, [path.split("/")[-2] for path in paths]


def test_the_estimator_answers_as_an_index_does(samples, index, later):
    queries = sorted(later.glob("*/00.png"))
    fitted = clone(fewvit.FewShotClassifier(options=TINY)).fit(*samples)
    assert np.array_equal(fitted.predict_proba(queries), probabilities(index, queries))
    labels = [answer.label for answer in index.predict_many(queries)]
    assert fitted.predict(queries).tolist() == labels
    assert fitted.score(queries, list("abcdef")) == np.mean(np.array(labels) == list("abcdef"))
    copy, file = pickle.loads(pickle.dumps(fitted)), fitted.index_.path
    del fitted
    gc.collect()
    assert not file.exists() and copy.predict(queries).tolist() == labels


def test_every_form_of_samples_cross_validates_alike(samples):
    paths, labels = samples
    images = [Image.open(path) for path in paths]
    numbers = [5 * "abcdef".index(label) for label in labels]  # As text, 10 would precede 5.
    forms = [
        np.array(paths),
        pd.Series(paths),
        pd.DataFrame({"p": paths}),
        images,
        np.stack(images),
    ]
    estimator = fewvit.FewShotClassifier(options=TINY)
    expected = cross_val_score(estimator, paths, labels, cv=2, scoring="neg_log_loss")
    assert expected.min() > -np.log(6)
    for X in forms:
        scores = cross_val_score(estimator, X, numbers, cv=2, scoring="neg_log_loss")
        assert scores == pytest.approx(expected, abs=0.02)  # Pixels hash into other folds.


def test_a_grid_search_tries_heads(samples):
    grid = {"head": ["protonet", "matching"]}
    search = GridSearchCV(fewvit.FewShotClassifier(options=TINY), grid, cv=2).fit(*samples)
    assert search.best_estimator_.index_.info()["head"] == search.best_params_["head"]


def test_the_estimator_leaves_no_sample_out(samples, photos):
    (paths, labels), estimator = samples, fewvit.FewShotClassifier(options=TINY)
    with pytest.raises(NotFittedError):
        estimator.predict(paths)
    for X, y, message in [
        (paths, labels[1:], "48 images, and y 47"),
        (["absent.png", *paths[1:]], labels, r"absent\.png"),
        ([photos, *paths[1:]], labels, "holds the folder"),
        (paths, [None, *labels[1:]], "missing label"),
        (paths, [pd.NA, *labels[1:]], "missing label"),
        (np.asarray(picture("a")), labels[:24], "single image"),
        (picture("a"), ["a"], "single image"),
        (paths, ["a ", *labels[1:]], "differ only"),
    ]:
        with pytest.raises(fewvit.FewvitError, match=message):
            estimator.fit(X, y)
    with pytest.raises(fewvit.FewvitError, match=r"absent\.png"):
        estimator.fit(paths, labels).predict(["absent.png"])


def test_an_index_embeds_as_its_model_does(photos, model_folder, tmp_path):
    index = fewvit.Index.build(photos, tmp_path / "i.fv", model=model_folder)
    expected = fewvit.Model.load(model_folder).embed(photos / "a")
    assert index.embed(photos / "a") == pytest.approx(expected, abs=1e-4)
    assert index.embed([]).shape == (0, expected.shape[1])


def test_answers_and_photos_go_into_a_table(index, photos):
    table = pd.DataFrame(index.predict_many(photos))
    assert table.label.tolist() == [answer.label for answer in index.predict_many(photos)]
    assert table.confidence.dtype == float and not any(name[0] == "_" for name in table)
    assert pd.DataFrame(index.list()).groupby("label").size().to_dict() == index.info()["classes"]


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_they_show_as_pictures_and_their_words_stay_text(tmp_path):
    label = '<script>"x"</script>'
    picture("a").save(file := tmp_path / "<i>.png")
    index = fewvit.Index.build({label: file, "b": picture("b")}, tmp_path / "<u>.fv", **TINY)
    index.set(label, {"<k>": "<v>"})
    answers = [index.predict(file), index.predict(picture("a"))]
    for page in map(Page, [index, *answers, pickle.loads(pickle.dumps(answers[1]))]):
        assert page.tags.count("img") == 2 and set(page.tags) == {"div", "b", "img"}
        assert label in page.text
    index.path.unlink(), file.unlink()
    assert "<k>: <v>" in Page(answers[0]).text
