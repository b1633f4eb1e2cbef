import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers

import fewvit
from fewvit.encoders.onnx_runtime import open_session
from fewvit.networks.sources import create_backbone, empty_backbone
from fewvit.settings import Settings, resolve
from fewvit.tensors import trace
from helpers import TINY, picture

SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "image_size": 32,
    "patch_size": 8,
}
PEERS = {
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(intermediate_size=50, **SMALL)
    ),
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**SMALL)),
    "registers": lambda: transformers.Dinov2WithRegistersModel(
        transformers.Dinov2WithRegistersConfig(**SMALL)
    ),
}


def checkpoint(kind, folder):
    torch.manual_seed(0)
    peer = PEERS[kind]().eval()
    for parameter in peer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    peer.save_pretrained(folder)
    return peer.base_model


def pixels(height, width):
    return torch.randint(
        256, (2, height, width, 3), generator=torch.Generator().manual_seed(0)
    ).byte()


@pytest.mark.parametrize("size", [(32, 32), (16, 48)])
@pytest.mark.parametrize("kind", PEERS)
@torch.no_grad()
def test_a_checkpoint_matches_transformers(kind, size, tmp_path):
    peer = checkpoint(kind, tmp_path)
    backbone = create_backbone(Settings.parse({"backbone": str(tmp_path), "size": size}))
    extra = {"interpolate_pos_encoding": True} if kind == "vit" else {}
    expected = peer(backbone.normalize(pixels(*size)), **extra).last_hidden_state
    tokens = backbone(pixels(*size))
    torch.testing.assert_close(tokens.cls, expected[:, 0], atol=1e-4, rtol=0)
    torch.testing.assert_close(tokens.patches, expected[:, tokens.prefix :], atol=1e-4, rtol=0)
    assert tokens.grid == (size[0] // 8, size[1] // 8)


@torch.no_grad()
def test_the_default_backbone_matches_transformers(real_data):
    backbone = create_backbone(Settings())
    peer = transformers.AutoModel.from_pretrained(Settings().backbone)
    images = torch.tensor(np.array(picture("a").resize((224, 224)))[None])
    expected = peer(backbone.normalize(images)).pooler_output
    torch.testing.assert_close(backbone(images).cls, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("damage", ["missing", "extra", "truncated", "other kind"])
def test_loading_is_strict(damage, tmp_path):
    checkpoint("dinov2", tmp_path)
    file = tmp_path / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    if damage == "truncated":
        file.write_bytes(file.read_bytes()[:999])
    elif damage == "other kind":
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    else:
        weights.pop("layernorm.bias") if damage == "missing" else weights.update(odd=torch.ones(1))
        safetensors.torch.save_file(weights, file)
    with pytest.raises(fewvit.FewvitError, match=tmp_path.name):
        create_backbone(Settings(backbone=str(tmp_path)))


def test_stride_overlaps_patches_and_depth_cuts_blocks(tmp_path):
    checkpoint("vit", tmp_path)
    settings = Settings.parse({"backbone": str(tmp_path), "size": "33x50", "stride": 5, "depth": 2})
    tokens = create_backbone(settings)(pixels(33, 50))
    assert tokens.grid == ((33 - 8) // 5 + 1, (50 - 8) // 5 + 1)
    assert tokens.patches.shape == (2, 6 * 9, 32) and tokens.depth == 2


def test_only_the_last_blocks_train_and_the_last_can_start_afresh(tmp_path):
    checkpoint("dinov2", tmp_path)
    backbone = create_backbone(Settings.parse({"backbone": str(tmp_path), "size": 32}))
    backbone.unfreeze(2)
    trained = {
        ".".join(n.split(".")[1:3]) for n, p in backbone.named_parameters() if p.requires_grad
    }
    assert trained == {"blocks.1", "blocks.2", "norm.weight", "norm.bias"}
    fresh = create_backbone(
        Settings.parse({"backbone": str(tmp_path), "size": 32, "last_block": "random"})
    )
    same = [
        torch.equal(a.attn.qkv.weight, b.attn.qkv.weight)
        for a, b in zip(backbone.network.blocks, fresh.network.blocks, strict=True)
    ]
    assert same == [True, True, False]


@pytest.fixture
def offline_timm(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, **how: create(name, **how | {"pretrained": False})
    )


@pytest.mark.parametrize(
    "name", ["test_vit", "test_vit2", "test_vit3", "test_vit4", "test_resnet", "test_convnext"]
)
@torch.no_grad()
def test_timm_networks_embed_as_timm_does(name, offline_timm):
    settings = Settings.parse({"backbone": name, "size": "64x96"})
    backbone = create_backbone(settings)
    tokens = backbone(pixels(64, 96))
    expected = backbone.network(backbone.normalize(pixels(64, 96)))
    torch.testing.assert_close(tokens.cls, expected, atol=1e-4, rtol=0)
    assert tokens.patches.shape[1] == tokens.grid[0] * tokens.grid[1]
    empty_backbone(settings, backbone.architecture).load_state_dict(backbone.state_dict())


@pytest.mark.parametrize(
    "design", [{}, {"init_values": 0.5}, {"qk_norm": True}, {"qkv_bias": False, "reg_tokens": 2}]
)
@torch.no_grad()
def test_the_shortcuts_through_attention_equal_timm(design, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, **how: create(name, **how | design | {"pretrained": False}),
    )
    backbone = create_backbone(Settings.parse({"backbone": "test_vit", "size": 64})).eval()
    torch.manual_seed(0)
    for weight in backbone.parameters():  # timm starts biases at zero, which would hide a slip.
        weight.add_(0.1 * torch.randn_like(weight))
    image = pixels(64, 64)[:1]
    expected = backbone.network(backbone.normalize(image))
    torch.testing.assert_close(backbone(image).cls, expected, atol=1e-4, rtol=0)
    backbone.streamline((64, 64))
    torch.testing.assert_close(backbone(image).cls, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "design", [{"norm_layer": "rmsnorm"}, {"norm_layer": "rmsnorm", "qk_norm": True}]
)
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_vit_with_rms_norm_exports(design, precision, photos, tmp_path, monkeypatch):
    create, made = timm.create_model, design | {"pretrained": False}
    monkeypatch.setattr(timm, "create_model", lambda name, **how: create(name, **how | made))
    how = {"backbone": "test_vit", "size": 32, "precision": precision}
    index = fewvit.Index.build(photos, tmp_path / "i.fv", **how)
    assert fewvit.export(index, tmp_path / "exported")["precision"] == precision
    backbone = create_backbone(Settings.parse({"backbone": "test_vit", "size": 32}))
    image = pixels(32, 32)[:1]
    expected = backbone.network(backbone.normalize(image)).detach()
    assert torch.cosine_similarity(torch.tensor(index.embed(image[0].numpy())), expected) > 0.999


@pytest.mark.parametrize("how", [{}, {"eps": 0.1, "elementwise_affine": False}])
def test_a_traced_rms_norm_equals_torchs(how):
    norm, values = torch.nn.RMSNorm((3, 8), **how), torch.randn(1, 3, 8)
    (found,) = open_session(trace(norm, {"x": values}, ["y"])).run(None, {"x": values.numpy()})
    torch.testing.assert_close(torch.tensor(found), norm(values).detach())


@torch.no_grad()
def test_weights_count_as_the_hubs_only_while_they_are_untouched(offline_timm):
    backbone = create_backbone(Settings.parse({"backbone": "test_vit", "size": 64}))
    published, weight = backbone.pinned, backbone.network.norm.bias
    weight += 1
    assert published and backbone.pinned is None
    weight -= 1
    assert backbone.pinned == published


@pytest.mark.parametrize(
    "option", [{"depth": 2}, {"stride": 4}, {"last_block": "random"}, {"width": 64}, {"patch": 4}]
)
def test_a_setting_that_the_backbone_cannot_take_stops(option, offline_timm, photos, tmp_path):
    for command in (fewvit.train, fewvit.Index.build):
        with pytest.raises(fewvit.FewvitError, match=f"Option {next(iter(option))} "):
            command(photos, tmp_path / "out", backbone="test_resnet", size=32, **option)


def test_a_cnn_serves_heads_that_need_no_attention(offline_timm, photos, tmp_path):
    how = {"backbone": "test_resnet", "size": 32, "episodes": 2, "train_blocks": 1}
    fewvit.train(photos, tmp_path / "model", **how)
    index = fewvit.Index.build(photos, tmp_path / "i.fv", model=tmp_path / "model", shots=1)
    assert index.predict(photos / "c/00.png").label == "c"
    with pytest.raises(fewvit.FewvitError, match="needs a plain ViT"):
        fewvit.train(photos, head="transfg", **how)


@pytest.mark.parametrize("patch", [1, 2, 4, 8])
def test_the_hybrid_stem_gives_the_grid_that_it_promises(patch):
    settings = resolve(TINY, {"backbone": "scratch-hybrid", "size": "18x27", "patch": patch})
    tokens = create_backbone(settings)(pixels(18, 27))
    assert (
        tokens.patches.shape[1] == tokens.grid[0] * tokens.grid[1] == (18 // patch) * (27 // patch)
    )
