"""TransFG and the multi-digit reader."""

import itertools
import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

import fewvit
from fewvit.networks.vit import ViT
from fewvit.results import read_out
from fewvit.settings import Settings, read_recipe, recipe_files
from fewvit_heads.multidigit import MultiDigit
from fewvit_heads.transfg import TransFG, contrastive_loss, rollout
from helpers import PLAIN_STEPS, TINY


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("registers", [0, 4])
@torch.no_grad()
def test_part_selection_matches_the_full_product(registers, fused):
    torch.manual_seed(0)
    network = timm.models.VisionTransformer(
        32, 8, embed_dim=32, depth=4, num_heads=4, reg_tokens=registers, num_classes=0
    )
    for block in network.blocks:
        block.attn.qkv.weight *= 10
    backbone = ViT(
        network.eval(),
        {"mean": [0.5] * 3, "std": [0.5] * 3},
        Settings.parse({"size": 32, "stride": 6}),
    )
    pixels, matrices, states = torch.randint(256, (3, 32, 32, 3)), [], []
    backbone.fuse_attention(False)  # So that timm itself reports its attention.
    hooks = [
        b.attn.attn_drop.register_forward_hook(lambda *call: matrices.append(call[2]))
        for b in network.blocks
    ]
    hooks += [network.blocks[-2].register_forward_hook(lambda *call: states.append(call[2]))]
    network(backbone.normalize(pixels))
    for hook in hooks:
        hook.remove()
    row = (matrices[2] @ matrices[1] @ matrices[0])[:, :, 0, 1 + registers :]
    parts = row.argmax(-1) + 1 + registers
    seen = torch.stack(
        [state[[0, *chosen]] for state, chosen in zip(states[0], parts.tolist(), strict=True)]
    )
    expected = network.norm(network.blocks[-1](seen))[:, 0]

    backbone.fuse_attention(fused)
    tokens = backbone(pixels)
    torch.testing.assert_close(rollout(tokens), row)
    torch.testing.assert_close(TransFG(rule="paper").embed(tokens), expected, atol=1e-4, rtol=0)
    boxes = TransFG(rule="paper").regions(tokens)["Chosen patches"].flatten(1)
    assert [set(b.nonzero()[:, 0].tolist()) for b in boxes] == [
        set(r.tolist()) for r in row.argmax(-1)
    ]
    torch.testing.assert_close(
        TransFG(parts=False).embed(tokens), network(backbone.normalize(pixels)), atol=1e-4, rtol=0
    )

    first, second = ((each + torch.eye(each.shape[-1])) / 2 for each in matrices[:2])
    parts = (matrices[2] @ second @ first)[:, :, 0, 1 + registers :].topk(4).indices.flatten(1)
    outputs = network.forward_features(backbone.normalize(pixels))
    means = [
        output[own + 1 + registers].mean(0) for output, own in zip(outputs, parts, strict=True)
    ]
    expected = torch.cat([outputs[:, 0], torch.stack(means)], dim=1)
    torch.testing.assert_close(TransFG(keep=4).embed(tokens), expected, atol=1e-4, rtol=0)
    boxes = TransFG(keep=4).regions(tokens)["Chosen patches"].flatten(1)
    assert [set(b.nonzero()[:, 0].tolist()) for b in boxes] == [set(p.tolist()) for p in parts]


@pytest.mark.parametrize("labels", [[0, 0, 1, 1, 2, 2], [0, 1, 2, 0, 0, 0], [1] * 6])
def test_transfg_loss_matches_the_formula(labels):
    torch.manual_seed(0)
    embeddings, targets = torch.randn(6, 4) + 0.7, torch.tensor(labels)
    total = 0
    for i, j in itertools.product(range(6), repeat=2):
        cosine = torch.cosine_similarity(embeddings[i], embeddings[j], dim=0)
        total += 1 - cosine if labels[i] == labels[j] else (cosine - 0.4).clamp(min=0)
    torch.testing.assert_close(contrastive_loss(embeddings, targets, 0.4), total / 36)
    episode = fewvit.Episode(embeddings[:0], targets[:0], embeddings, targets, ("c", "a", "b"))
    for contrastive in (True, False):
        head = TransFG(parts=False, contrastive=contrastive, smoothing=0.1)
        head.setup(["a", "b", "c"], fewvit.Shape(4, (1, 1)))
        torch.nn.init.normal_(head.weight)
        entropy = cross_entropy(
            head.decode(embeddings).logits[:, 0], (targets + 2) % 3, label_smoothing=0.1
        )
        torch.testing.assert_close(head.loss(episode), entropy + contrastive * total / 36)


def test_parts_beside_the_class_token_vote_and_leave_its_training_as_it_was(photos):
    plain, beside = (
        fewvit.train(photos, head="transfg", parts=parts, episodes=3, **PLAIN_STEPS)
        for parts in (False, True)
    )
    torch.testing.assert_close(beside.backbone.state_dict(), plain.backbone.state_dict())
    token, parts = (embeddings := torch.randn(3, 64)).chunk(2, dim=1)
    gained = beside.head.decode(embeddings).logits - plain.head.decode(token).logits
    assert beside.head.part_weight.any()
    torch.testing.assert_close(gained[:, 0], parts @ beside.head.part_weight.T / 2)


def test_transfg_trains_answers_and_enrols_new_classes(photos, later, strangers, tmp_path):
    fewvit.train(photos, tmp_path / "m", head="transfg", episodes=150, crop=1, mirror=False, **TINY)
    assert fewvit.evaluate(tmp_path / "m", later)["accuracy"] > 0.8
    assert fewvit.evaluate(tmp_path / "m", strangers)["missing_labels"].keys() == set("wxyz")
    index = fewvit.Index.build(strangers, tmp_path / "i.fv", model=tmp_path / "m", shots=1)
    assert index.predict(strangers / "x/00.png").label == "x"


def test_a_model_from_before_the_rule_option_keeps_the_papers_rule(photos, later, tmp_path):
    how = TINY | {"head": "transfg", "episodes": 3, "rule": "paper"}
    expected = fewvit.train(photos, folder := tmp_path / "m", **how).embed(later)
    manifest = json.loads((folder / "model.json").read_text())
    del manifest["head"]["options"]["rule"], manifest["asked"]["head"]["options"]["rule"]
    (folder / "model.json").write_text(json.dumps(manifest))
    assert np.array_equal(fewvit.Model.load(folder).embed(later), expected)
    index = fewvit.Index.build(later, tmp_path / "i.fv", model=folder)
    index.rebuild()
    np.testing.assert_allclose(index.embed(later), expected, atol=1e-3)
    assert fewvit.train(photos, model=folder, episodes=1).spec.options["rule"] == "paper"
    assert np.array_equal(fewvit.train(photos, folder, resume=True).embed(later), expected)
    with pytest.raises(fewvit.FewvitError, match="rule was paper"):
        fewvit.train(photos, folder, resume=True, rule="beside")


COLOURS = {"0": "red", "7": "lime", "A": "blue", "구": "yellow"}


@pytest.mark.parametrize("rows", [1, 2])
def test_multidigit_reads_zeros_scripts_mixed_lengths_and_two_rows(rows, tmp_path):
    labels = ["".join(chars) for n in (3, 4) for chars in itertools.product(COLOURS, repeat=n)]
    (tmp_path / "images").mkdir()
    for number, label in enumerate(labels):
        image = Image.new("RGB", (4 // rows, rows))
        for position, character in enumerate(label):
            image.paste(
                Image.new("RGB", (1, 1), COLOURS[character]), divmod(position, 4 // rows)[::-1]
            )
        image.resize((16, 16), Image.Resampling.NEAREST).save(tmp_path / f"images/{number}.png")
    records = [
        {"filename": f"{number}.png", "labels": label} for number, label in enumerate(labels)
    ]
    (tmp_path / "annotations.json").write_text(json.dumps(records))
    how = TINY | {"depth": 1, "lr": 1e-3, "head_lr": 1e-2, "episodes": 200, "amp": False}
    model = fewvit.train(tmp_path, head="multidigit", **how)
    assert model.summary["after"] > 0.9  # On labels that it never saw.
    answer = model.predict(tmp_path / f"images/{labels.index('007')}.png")
    assert answer.label == "007" == "".join(character.label for character in answer.characters)
    figures = fewvit.evaluate(model, tmp_path)
    assert (
        figures["character_accuracy"] >= figures["accuracy"] > 0.9 and not figures["missing_labels"]
    )


@pytest.mark.parametrize("readout", ["slots", "class"])
def test_multidigit_loss_is_the_mean_of_the_positions(readout):
    fewvit.check_head("multidigit", readout=readout)
    head = MultiDigit(readout)
    head.setup(["07", "7"], fewvit.Shape(4, (1, 2)))
    embeddings, none = torch.randn(2, 8 if readout == "slots" else 4), torch.empty(0)
    log = head.decode(embeddings).logits.log_softmax(-1)  # The symbols are "", "0" and "7".
    expected = -(log[0, 0, 2] + log[0, 1, 0] + log[1, 0, 1] + log[1, 1, 2]) / 4
    episode = fewvit.Episode(none, none, embeddings, torch.tensor([1, 0]), ("07", "7"))
    torch.testing.assert_close(head.loss(episode), expected)


def test_multidigit_metrics_count_missing_and_extra_characters():
    assert MultiDigit().metrics(["12", "13", "455"], ["12", "123", "45"]) == {
        "character_accuracy": 5 / 8,
        "position_accuracy": [1, 2 / 3, 0],
        "accuracy_by_character": {"1": 1, "2": 0.5, "3": 0, "4": 1, "5": 1},
        "character_counts": [{"1": 2, "4": 1}, {"2": 2, "5": 1}, {"3": 1}],
    }


def test_a_string_is_as_likely_as_all_its_spellings():
    answer = read_out(np.log([[0.1, 0.6, 0.3], [0.7, 0.2, 0.1]]), ["", "a", "b"], 2, None)
    assert dict(answer.top) == pytest.approx(
        {"a": 0.6 * 0.7 + 0.1 * 0.2, "b": 0.3 * 0.7 + 0.1 * 0.1}
    )


@pytest.mark.parametrize("name", recipe_files())
def test_every_recipe_trains(name, photos):
    shrunk = TINY | {"stride": None, "episodes": 1, "val_share": 0, "ways": 3}
    head = read_recipe(name).get("head", "protonet")
    assert fewvit.train(photos, recipe=name, **shrunk).spec.name == head
