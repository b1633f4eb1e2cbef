"""SigLIP as a backbone, and the recipe that uses it."""

import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import fewvit
from fewvit import FewvitError
from fewvit.arrays import unit
from fewvit.encoders.checkpoint import Checkpoint
from fewvit.encoders.text import TextTower
from fewvit.networks.sources import create_backbone
from fewvit.settings import Settings
from fewvit_heads.whitened import Whitened
from helpers import HEADS, TINY, picture, probabilities, process
from siglip import HUB_NAME, save_siglip

PIXELS = torch.randint(256, (2, 32, 48, 3), generator=torch.Generator().manual_seed(0)).byte()


@pytest.mark.parametrize("vision_alone", [False, True])
@pytest.mark.parametrize("width", [32, 48])
@torch.no_grad()
def test_the_vision_tower_matches_transformers(width, vision_alone, tmp_path):
    peer = save_siglip(tmp_path).vision_model
    if vision_alone:
        peer = transformers.SiglipVisionModel.from_pretrained(tmp_path)
        peer.save_pretrained(tmp_path := tmp_path / "vision")
    backbone = create_backbone(Settings.parse({"backbone": str(tmp_path), "size": (32, width)}))
    pixels = PIXELS[:, :, :width]
    expected = peer(backbone.normalize(pixels), interpolate_pos_encoding=True)
    tokens = backbone(pixels)
    torch.testing.assert_close(tokens.cls, expected.pooler_output, atol=1e-4, rtol=0)
    torch.testing.assert_close(tokens.patches, expected.last_hidden_state, atol=1e-4, rtol=0)
    assert (tokens.prefix, tokens.grid) == (0, (4, width // 8))


@torch.no_grad()
def test_explain_shows_where_the_pool_looked(tmp_path):
    pool = save_siglip(tmp_path).vision_model.head
    tokens = create_backbone(Settings.parse({"backbone": str(tmp_path), "size": "32x48"}))(PIXELS)
    _, expected = pool.attention(pool.probe.repeat(2, 1, 1), tokens.patches, tokens.patches)
    torch.testing.assert_close(tokens.focus(), expected[:, 0], atol=1e-5, rtol=0)


@torch.no_grad()
def test_the_text_tower_matches_transformers(tmp_path):
    peer = save_siglip(tmp_path)
    ids = torch.tensor([[3, 4, 1] + [0] * 29, [3] * 31 + [1]])
    found = TextTower(Checkpoint.named(str(tmp_path))).embed(["Ab", "a" * 500])
    np.testing.assert_allclose(found, peer.text_model(ids).pooler_output, atol=1e-4)


@torch.no_grad()
def test_siglip_2_matches_transformers(real_data):
    photo = Image.open(next((real_data / "clothing/train/hat").iterdir()))
    texts = ["a photo of hat.", "mjölk 3%"]
    inputs = transformers.AutoProcessor.from_pretrained(HUB_NAME)(
        images=photo, text=texts, padding="max_length", max_length=64, return_tensors="pt"
    )
    expected = transformers.AutoModel.from_pretrained(HUB_NAME)(**inputs)
    pixels = torch.tensor(np.array(photo.resize((224, 224), Image.Resampling.BILINEAR))[None])
    image = create_backbone(Settings(backbone=HUB_NAME))(pixels).cls
    words = torch.tensor(TextTower(Checkpoint.named(HUB_NAME)).embed(texts))
    assert torch.cosine_similarity(image, expected.image_embeds) > 0.9999
    assert torch.cosine_similarity(words, expected.text_embeds).min() > 0.9999


@pytest.mark.parametrize("head", HEADS)
def test_every_head_trains_indexes_explains_and_exports(head, siglip, photos, tmp_path):
    own = {"parts": False} if head == "transfg" else {}
    how = siglip | own | {"head": head, "depth": 3, "episodes": 2, "train_blocks": 1}
    model = fewvit.train(photos, tmp_path / "m", val_share=0, **how)
    start = create_backbone(model.settings).network.attn_pool
    if head not in ("multidigit", "frn"):  # They read the patches.
        assert not torch.equal(start.kv.weight, model.backbone.network.attn_pool.kv.weight)
    index = fewvit.Index.build(photos, tmp_path / "i.fv", model=tmp_path / "m")
    assert fewvit.explain(index, picture("a"), tmp_path / "why.png") == index.predict(picture("a"))
    assert fewvit.export(index, tmp_path / "exported")["largest_difference"] < 1e-3


@torch.no_grad()
def test_texture_is_the_mean_patch_two_thirds_of_the_way_through(tmp_path):
    peer = save_siglip(tmp_path).vision_model
    backbone = create_backbone(Settings.parse({"backbone": str(tmp_path), "size": 32}))
    pixels = PIXELS[:, :, :32]
    output = peer(backbone.normalize(pixels), output_hidden_states=True)
    state = output.hidden_states[2]
    standard = (state - state.mean(2, True)) / state.std(2, correction=0, keepdim=True)
    texture = standard.mean(1)[:, :60].reshape(2, 10, 6).sum(2)
    expected = torch.cat([unit(output.pooler_output), 0.3 * unit(texture)], dim=1)
    torch.testing.assert_close(
        Whitened(texture=0.3).embed(backbone(pixels)), expected, atol=1e-4, rtol=0
    )


def test_heads_are_compared_on_it(siglip, photos):
    rows = fewvit.episode_eval(photos, heads=["protonet", "whitened"], episodes=20, **siglip)
    assert min(row["accuracy"] for row in rows) > 0.5


def test_a_head_that_needs_a_class_token_says_so(siglip, photos, tmp_path):
    with pytest.raises(FewvitError, match=r"no class token.*parts=false"):
        fewvit.Index.build(photos, tmp_path / "i.fv", head="transfg", **siglip)
    with pytest.raises(FewvitError, match="this backbone has none"):
        create_backbone(Settings.parse(siglip))(PIXELS[:, :, :32]).last_block(
            torch.tensor([[0]] * 2)
        )


def test_predicting_needs_no_torch_text_tower_or_checkpoint(photos, tmp_path):
    save_siglip(tmp_path / "siglip")
    how = {"recipe": "accurate", "backbone": tmp_path / "siglip", "size": 32, "names": True}
    index = fewvit.Index.build(photos, tmp_path / "i.fv", **how)
    (tmp_path / "siglip").rename(tmp_path / "gone")
    script = (
        "import sys, fewvit; print(fewvit.Index(sys.argv[1]).predict(sys.argv[2]).label, "
        "{'torch', 'tokenizers', 'huggingface_hub', 'onnx'} & sys.modules.keys())"
    )
    printed = process(sys.executable, "-c", script, index.path, photos / "c/00.png").stdout
    assert printed.split() == ["c", "set()"]
    assert index.add("a", picture("a", 99)) == 1  # Its name is stored.
    with pytest.raises(FewvitError, match=r"siglip, which is gone"):
        index.add("new", picture("new"))


def test_a_recipe_file_builds_what_its_options_would(photos, later, tmp_path):
    keys = TINY | {"head": "protonet", "scale": 2, "extra_views": 2}
    (tmp_path / "mine.toml").write_text("".join(f"{k} = {v!r}\n" for k, v in keys.items()))

    def answers(**how):
        index = fewvit.Index.build(photos, tmp_path / "i.fv", force=True, **how)
        return probabilities(index, later).tolist()

    assert answers(recipe=tmp_path / "mine.toml") == answers(**keys)
    assert answers(recipe=tmp_path / "mine.toml", extra_views=0, head="ridge") == answers(
        head="ridge", **TINY
    )


def test_a_model_trained_by_a_recipe_can_be_indexed_by_it(siglip, photos, tmp_path):
    model = fewvit.train(photos, recipe="accurate", episodes=2, **siglip)
    how = {"recipe": "accurate", "model": model, "backbone": siglip["backbone"]}
    assert fewvit.Index.build(photos, tmp_path / "i.fv", **how).info()["extra_views"] == 3


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("lr = 0.1", "sets lr, which only training reads"),
        ("extra_views = 9", "extra_views must be from 0 to 3"),
        ("extra_views = 'many'", "extra_views must be a whole number"),
        ("names = 'please'", "names must be true or false"),
        ("head = 3", "head must be a name"),
        ("colour = 1", "Unknown option 'colour'"),
    ],
)
def test_a_bad_recipe_stops_the_build(text, why, photos, tmp_path):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(FewvitError, match=why):
        fewvit.Index.build(photos, tmp_path / "i.fv", recipe=tmp_path / "bad.toml", **TINY)
    assert not (tmp_path / "i.fv").exists()
