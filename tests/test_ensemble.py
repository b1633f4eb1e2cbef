"""The default recipe, and an index with several encoders."""

import shutil
import sys

import numpy as np
import pytest

import fewvit
from fewvit.building.recipe import resolve
from helpers import TINY, picture, probabilities, process
from siglip import HUB_NAME, save_siglip


@pytest.fixture(scope="module")
def pair(siglip, tmp_path_factory):
    """The options that choose two tiny networks."""
    save_siglip(folder := tmp_path_factory.mktemp("second"), seed=1)
    return siglip | {"recipe": "accurate", "second_backbone": str(folder)}


@pytest.mark.parametrize(
    ("asked", "backbone", "second", "views"),
    [
        ({}, HUB_NAME, "facebook/dinov2-base", 3),
        ({"recipe": "accurate"}, HUB_NAME, "facebook/dinov2-base", 3),
        ({"second_backbone": "none"}, HUB_NAME, None, 3),
        ({"head": "protonet"}, HUB_NAME, None, 3),
        ({"recipe": "fast"}, None, None, 0),
        ({"backbone": "resnet18"}, "resnet18", None, 0),
        ({"model": "folder"}, None, None, 0),
        ({"recipe": "accurate", "backbone": "folder"}, "folder", None, 3),
    ],
)
def test_the_default_is_accurate_unless_a_network_is_named(asked, backbone, second, views):
    recipe = resolve(**asked)
    assert (recipe.options.get("backbone"), recipe.second_backbone) == (backbone, second)
    assert recipe.extra_views == views


def test_an_empty_index_starts_with_the_default_recipe(tmp_path, monkeypatch):
    recipes = []
    monkeypatch.setattr("fewvit.building.build.build", lambda *given: recipes.append(given[2]))
    with pytest.raises(fewvit.FewvitError, match="no index file"):
        fewvit.Index.create(tmp_path / "i.fv")
    assert recipes == [resolve("accurate")]


def test_its_vector_is_its_encoders_vectors_at_their_weights(pair, siglip, photos, tmp_path):
    def vectors(**how):
        return fewvit.Index.build(photos, tmp_path / "i.fv", force=True, **how).embed(photos / "a")

    main, second = (
        vectors(recipe="accurate", **siglip),
        vectors(backbone=pair["second_backbone"], size=32),
    )
    second *= 0.25 * np.linalg.norm(main[0]) / np.linalg.norm(second, axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(**pair), np.hstack([main, second]), atol=1e-3)


def test_it_is_edited_rebuilt_explained_and_exported(pair, photos, later, tmp_path):
    index = fewvit.Index.build(photos, tmp_path / "i.fv", names=True, **pair)
    expected, encoders = probabilities(index, later), index.info()["encoders"]
    index.remove("c")
    index.add("c", photos / "c")
    np.testing.assert_allclose(probabilities(index, later), expected, atol=1e-5)
    index.rebuild()
    np.testing.assert_allclose(probabilities(index, later), expected, atol=1e-5)
    assert index.info()["encoders"] == encoders and len(encoders) == 2
    assert fewvit.explain(index, picture("a"), tmp_path / "why.png").label == "a"
    assert fewvit.export(index, tmp_path / "exported")["largest_difference"] < 1e-3


@pytest.mark.parametrize("how", ["one encoder", "two, with names"])
def test_no_edit_loads_torch(how, pair, photos, later, strangers, tmp_path):
    options = TINY if how == "one encoder" else pair | {"names": True}
    shop = shutil.copytree(photos, tmp_path / "shop")
    index = fewvit.Index.build(shop, tmp_path / "i.fv", **options)
    shutil.copytree(strangers / "w", shop / "w")
    script = """
import sys, fewvit
path, shop, later, new = sys.argv[1:]
index = fewvit.Index(path)
index.add("x", new), index.sync(shop), index.calibrate(later), index.rename("x", "y")
index.move("a", 9), index.drop(1), index.merge("y", "b"), index.set("a", {"sku": "7"})
index.undo(), index.remove("b"), index.refit(), index.forget(), index.suspects()
print(fewvit.evaluate(index, later)["images"], len(index.info()["classes"]), "torch" in sys.modules)
"""
    printed = process(sys.executable, "-c", script, index.path, shop, later, strangers / "x").stdout
    assert printed.split() == ["60", "6", "False"]
