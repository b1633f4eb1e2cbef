"""Conv-4, the papers' Omniglot recipes, and full context embeddings."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from easyfsl.methods import MatchingNetworks
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close

import fewvit
from fewvit.networks.sources import create_backbone
from fewvit.settings import resolve
from fewvit.training.augment import turn
from fewvit_heads.matching import Matching, reading_order
from helpers import TINY

WIDTH = 6
LABELS = torch.tensor([0, 1, 2, 1, 0, 0, 2])
SMALL = {"ways": 4, "queries": 2, "width": 32, "amp": False}


def papers_network(backbone):
    """The four blocks as the papers order them, with the backbone's weights."""
    blocks = [(block[0], block[1], nn.ReLU(), nn.MaxPool2d(2)) for block in backbone.network]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten())


@pytest.mark.parametrize(("size", "width"), [(28, 64), (84, 1600)])
def test_conv4_has_the_papers_shape_and_values(size, width):
    backbone = create_backbone(resolve({}, {"backbone": "conv4", "size": size})).train()
    pixels = torch.randint(256, (3, size, size, 3), generator=torch.Generator().manual_seed(0))
    tokens, expected = backbone(pixels), papers_network(backbone)(backbone.normalize(pixels))
    assert expected.shape == (3, width) and backbone.width == 64
    assert sum(p.numel() for p in backbone.parameters()) == (3 + 3 * 64) * 9 * 64 + 4 * 2 * 64
    assert_close(tokens.patches.mT.flatten(1), expected)
    assert_close(tokens.cls, expected.view(3, 64, -1).mean(2))


def test_only_the_blocks_that_train_learn_batch_statistics():
    backbone = create_backbone(resolve({}, {"backbone": "conv4"}))
    backbone.unfreeze(1)
    backbone.train()(torch.randint(256, (4, 28, 28, 3)))
    assert [bool(block[1].running_mean.any()) for block in backbone.network] == [0, 0, 0, 1]
    assert not any(part.training for part in backbone.eval().modules())


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"size": 15}, "at least 16"),
        ({"patch": 4}, "patch needs a plain ViT"),
        ({"depth": 2}, "ViT"),
    ],
)
def test_conv4_names_a_setting_that_it_cannot_take(options, why, photos):
    with pytest.raises(fewvit.FewvitError, match=why):
        fewvit.train(photos, backbone="conv4", episodes=1, **options)


def test_protonet_paper_is_plain_adam_on_the_papers_loss(photos, monkeypatch):
    """Replay its episodes in a loop that follows the paper."""
    from fewvit.training.step import Step

    seen, forward = [], Step.forward

    def noting(step, inputs, draw, progress):
        seen.append((inputs, draw))
        return forward(step, inputs, draw, progress)

    monkeypatch.setattr(Step, "forward", noting)
    model = fewvit.train(photos, recipe="protonet-paper", episodes=4, halve_every=2, **SMALL)
    start = create_backbone(model.settings).train()
    network = papers_network(start)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for inputs, draw in seen:
        assert_close(inputs, inputs.round(), atol=0.01, rtol=0)  # Turned, and not augmented.
        prototypes, queries = network(start.normalize(inputs)).split([4, 8])
        distances = (queries[:, None] - prototypes).square().sum(2)
        optimizer.zero_grad()
        cross_entropy(-distances, torch.tensor(draw.query_labels)).backward()
        optimizer.step()
        schedule.step()
    for trained, replayed in zip(model.backbone.network, start.network, strict=True):
        assert (trained[0].weight - replayed[0].weight).abs().mean() < 1e-5  # A step is 1e-3.
    turns = {name.partition(" ")[2] for _, draw in seen for name in draw.classes}
    assert turns == {"", "(turn 1)", "(turn 2)", "(turn 3)"}


def test_turns_are_those_of_pillow():
    pixels = torch.randint(256, (8, 5, 5, 3), dtype=torch.uint8)
    for count, found in enumerate(turn(pixels, np.arange(8))):
        image = Image.fromarray(pixels[count].numpy()).rotate(90 * count)
        expected = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if count >= 4 else image
        assert np.array_equal(found, expected)


@pytest.mark.parametrize(
    ("recipe", "options"), [("protonet-paper", {}), ("matching-paper", {"context": True})]
)
def test_a_papers_model_indexes_and_exports(recipe, options, photos, later, tmp_path):
    fewvit.train(photos, tmp_path / "m", recipe=recipe, episodes=40, **SMALL | options)
    index = fewvit.Index.build(photos, tmp_path / "i.fv", model=tmp_path / "m")
    assert index.info()["scoring"] == ("graph" if options else "memory")
    assert fewvit.evaluate(index, later)["accuracy"] > 0.6
    fewvit.export(index, tmp_path / "out")
    labels = json.loads((tmp_path / "out/config.json").read_text())["labels"]
    pixels = np.array(Image.open(later / "a/00.png").resize((28, 28), Image.Resampling.BICUBIC))
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    (found,) = session.run(["probabilities"], {"pixels": pixels[None]})
    expected = dict(index.predict(later / "a/00.png", top=99).top)
    assert found[0, 0] == pytest.approx([expected[label] for label in labels], abs=1e-3)


def test_a_model_is_tested_on_the_turns_that_it_asks_for(photos, strangers, tmp_path, caplog):
    for path in strangers.glob("*/*.png"):
        for count in range(4):
            name = f"{path.parent.name} (turn {count})" if count else path.parent.name
            (folder := tmp_path / "turned" / name).mkdir(parents=True, exist_ok=True)
            Image.open(path).rotate(90 * count).save(folder / path.name)
    model = fewvit.train(photos, recipe="protonet-paper", episodes=1, size=24, **SMALL)
    model.save(tmp_path / "m")
    how = {"model": tmp_path / "m", "episodes": 20, "queries": 2}
    (asked,) = fewvit.episode_eval(strangers, ways=9, **how)
    (by_hand,) = fewvit.episode_eval(tmp_path / "turned", ways=9, turns=False, **how)
    assert asked["scores"] == by_hand["scores"] and asked["turns"] and not by_hand["turns"]
    rows = fewvit.episode_eval(strangers, backbone="conv4", **how)
    assert all(row["turns"] for row in rows) and "--no-turns" in caplog.text
    with pytest.raises(fewvit.FewvitError, match="square size"):
        fewvit.episode_eval(strangers, turns=True, **TINY | {"size": "16x32"})


@pytest.fixture(params=range(3))
def task(request):
    torch.manual_seed(request.param)
    head = Matching(scale=7, context=True, reads=len(LABELS))
    head.setup([], fewvit.Shape(WIDTH, (1, 1)))
    support = torch.randn(len(LABELS), WIDTH)
    with torch.no_grad():
        yield head, support[reading_order(support)], torch.randn(5, WIDTH)


def lstm(weights, suffix, value, hidden, cell):
    gates = sum(
        getattr(weights, f"weight_{name}{suffix}") @ x + getattr(weights, f"bias_{name}{suffix}")
        for name, x in (("ih", value), ("hh", hidden))
    )
    enter, forget, candidate, leave = gates.chunk(4)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def test_full_context_follows_the_papers_equations(task):
    head, support, queries = task
    g = support.clone()
    for suffix, rows in (("_l0", range(7)), ("_l0_reverse", range(6, -1, -1))):
        state = torch.zeros(WIDTH), torch.zeros(WIDTH)
        for i in rows:
            state = lstm(head.support_lstm, suffix, support[i], *state)
            g[i] += state[0]
    found = head.score(head.fit(support, LABELS), queries).softmax(1)
    for f, probabilities in zip(queries, found, strict=True):
        h, c = f, torch.zeros(WIDTH)
        for _ in range(7):
            r = sum(a * each for a, each in zip((g @ h).softmax(0), g, strict=True))
            output, c = lstm(head.query_lstm, "", torch.cat([f, r]), h, c)
            h = output + f
        attention = (7 * torch.cosine_similarity(h[None], g)).softmax(0)
        assert_close(probabilities, torch.zeros(3).index_add(0, LABELS, attention))


def test_full_context_matches_easyfsl_with_the_same_weights(task):
    """easyfsl reads once for each support image, and its scale is the query's length."""
    head, support, queries = task
    peer = MatchingNetworks(feature_dimension=WIDTH)
    peer.support_features_encoder.load_state_dict(head.support_lstm.state_dict())
    peer.query_features_encoding_cell.load_state_dict(head.query_lstm.state_dict())
    peer.process_support_set(support, LABELS)
    memory, refined = head.fit(support, LABELS), peer.encode_query_features(queries)
    assert_close(memory.references, peer.contextualized_support_features)
    assert_close(normalize(head.queries_in_context(queries, memory.references)), normalize(refined))
    for query, length, expected in zip(queries, refined.norm(dim=1), peer(queries), strict=True):
        head.log_scale.copy_(length.log())
        found = head.score(head.fit(support, LABELS), query[None]).softmax(1)
        assert_close(found[0], expected.exp(), atol=1e-5, rtol=0)
