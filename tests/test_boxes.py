"""The arithmetic of finding, against pycocotools and torchvision."""

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fewvit.building.finder import _folds
from fewvit.calibration import precision
from fewvit.calibration.precision import Attempt, Objects
from fewvit.datasets.examples import Scene
from fewvit.encoders.finder import MOST_PATCHES, Framing, Scanner, tiles
from fewvit.images.boxes import Found, centres, one_per_object, overlaps
from fewvit.images.sources import Box
from fewvit.training.scenes import framing_of, views_of

LABELS = np.array(["a", "b", "c"], object)


def random_objects(rng, count, side=30):
    corners = rng.uniform(0, 100, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(5, side, (count, 2))])
    return Objects(boxes, rng.choice(LABELS, count))


def random_attempt(rng):
    true, false = random_objects(rng, rng.integers(8)), random_objects(rng, rng.integers(6))
    near = np.repeat(np.arange(len(true.boxes)), rng.integers(3, size=len(true.boxes)))
    boxes = np.vstack([true.boxes[near] + rng.uniform(-2, 2, (len(near), 4)), false.boxes])
    order = rng.permutation(len(boxes))
    found = Objects(boxes[order], np.append(true.labels[near], false.labels)[order])
    return Attempt(found, -np.sort(-rng.random(len(boxes))), true, random_objects(rng, 1, 70))


def by_pycocotools(attempts, use_classes):
    def records(image, objects, **rest):
        for row, (box, label) in enumerate(zip(*objects, strict=True)):
            size = box[2:] - box[:2]
            own = {"image_id": image, "category_id": ord(label), "bbox": [*box[:2], *size]}
            yield own | {"area": size.prod()} | {key: value[row] for key, value in rest.items()}

    true, found = [], []
    for image, each in enumerate(attempts):
        true += records(image, each.true, iscrowd=[0] * 99)
        true += records(image, each.crowds, iscrowd=[1] * 99)
        found += records(image, each.found, score=each.scores)
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(attempts))],
        "categories": [{"id": ord(label)} for label in LABELS],
        "annotations": [each | {"id": number} for number, each in enumerate(true, 1)],
    }
    coco.createIndex()
    judge = COCOeval(coco, coco.loadRes(found), "bbox")
    judge.params.useCats = use_classes
    judge.evaluate()
    judge.accumulate()
    return judge.eval["precision"][..., 0, -1].mean(1)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("labels", [LABELS, [None]], ids=["by class", "any object"])
def test_average_precision_is_that_of_pycocotools(seed, labels):
    rng = np.random.default_rng(seed)
    attempts = [random_attempt(rng) for _ in range(12)]
    ours = [
        [precision.average_precision(attempts, k, o) for k in labels] for o in precision.OVERLAPS
    ]
    assert np.max(ours) > 0.2
    np.testing.assert_allclose(ours, by_pycocotools(attempts, len(labels) > 1), atol=1e-9)


def test_the_min_score_lies_between_the_true_boxes_and_the_false():
    objects = Objects(np.zeros((4, 4)), np.array([*"aabb"], object))
    true = Objects(objects.boxes[:3], objects.labels[:3])
    attempt = Attempt(objects, np.array([0.9, 0.8, 0.7, 0.3]), true, true.of("none"))
    assert precision.best_min_score([attempt]) == pytest.approx(0.5, abs=0.02)


def test_the_min_score_is_never_below_that_from_which_boxes_are_tried():
    objects = Objects(np.zeros((2, 4)), np.array([*"ab"], object))
    attempt = Attempt(objects, np.array([0.2, 0.1]), objects, objects.of("none"))
    assert 0.15 <= precision.best_min_score([attempt]) <= 0.2


@pytest.mark.parametrize("seed", range(5))
def test_suppression_keeps_the_scores_that_torchvision_does(seed):
    rng = np.random.default_rng(seed)
    boxes, scores = random_objects(rng, 200, 60).boxes, rng.random(200)
    kept = torchvision.ops.nms(torch.tensor(boxes), torch.tensor(scores), 0.5).numpy()
    ours = one_per_object(Found(boxes, scores), most=1000)
    assert ours.scores.tolist() == scores[kept].tolist()
    assert overlaps(ours.boxes, boxes[kept]).diagonal().min() > 0.6


@pytest.mark.parametrize("seed", range(20))
def test_every_object_lies_whole_in_a_tile_that_owns_it(seed):
    rng = np.random.default_rng(seed)
    grid, longest = rng.integers(8, 300, 2), int(rng.integers(3, 8))
    corners = rng.uniform(0, grid - longest + 1, (200, 2))
    boxes, held = np.hstack([corners, corners + longest - 1]), np.zeros(200, bool)
    for box, own in tiles(*grid, longest):
        assert np.prod(box[2:] - box[:2]) <= MOST_PATCHES and (box[2:] <= grid).all()
        is_own = ((own[:2] <= centres(boxes)) & (centres(boxes) < own[2:])).all(1)
        held |= is_own & ((box[:2] <= boxes[:, :2]) & (boxes[:, 2:] <= box[2:])).all(1)
    assert held.all()


def white_squares(pixels):
    """A stand-in for a finder, which knows squares of 15 to 35 pixels."""
    from scipy import ndimage

    blobs = ndimage.find_objects(ndimage.label(pixels[..., 0] > 127)[0])
    boxes = np.reshape([(x.start, y.start, x.stop, y.stop) for y, x in blobs], (-1, 4))
    sides = boxes[:, 2:] - boxes[:, :2]
    return Found(boxes, np.where((sides.min(1) > 15) & (sides.max(1) < 35), 0.9, 0.0))


@pytest.mark.parametrize("learned_on", [(4000, 3000), (640, 480)])
def test_objects_of_20_pixels_are_each_found_once_in_12_megapixels(learned_on):
    rng, canvas = np.random.default_rng(0), Image.new("RGB", (4000, 3000))
    corners = 50 * np.array(np.divmod(rng.choice(80 * 60, 300, replace=False), 60)).T
    true = np.hstack([corners, corners + 20]) + np.tile(rng.integers(25, size=(300, 2)), 2)
    for box in true.tolist():
        canvas.paste("white", box)
    framing = Framing(14, np.prod(learned_on) ** 0.5, 1.2, 24, 24)
    seen = Scanner(framing, white_squares).sight(canvas, 0.5)
    assert len(seen.boxes) == 300 and overlaps(true, np.array(seen.boxes)).max(1).min() > 0.8


def test_a_larger_photo_of_the_same_view_takes_one_pass_for_each_zoom():
    canvas, passes = Image.new("RGB", (2560, 1920)), []
    canvas.paste("white", (400, 800, 480, 880))
    framing = Framing(14, (640 * 480) ** 0.5, 1, 20, 20)
    seen = Scanner(framing, lambda p: passes.append(p) or white_squares(p)).sight(canvas, 0.5)
    assert len(passes) == 3 and np.abs(np.subtract(seen.boxes, (400, 800, 480, 880))).max() < 5


def test_a_view_s_boxes_follow_its_pixels():
    canvas = Image.new("RGB", (300, 200))
    canvas.paste("white", box := Box(60, 30, 150, 70))
    scenes = [Scene(canvas, [box], ["a"])]
    for view in views_of(scenes, 60, framing_of(scenes, 8), None, lambda pixels: pixels):
        if len(view.boxes) and view.shown[0] > 0.2:
            rows, columns = np.nonzero(view.patches[..., 0] > view.patches.max() / 2)
            lit = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
            np.testing.assert_allclose(8 * view.boxes[0], lit, atol=1.5)


def test_folds_split_no_group_and_leave_boxes_to_learn_from():
    groups = ["x", "x", "y", None, "y", None, None]
    scenes = [Scene(n, [Box(0, 0, 1, 1)] * (n < 5), [], group) for n, group in enumerate(groups)]
    assert _folds(scenes) == [[0, 1, 5], [2, 4, 6], [3]]
    assert _folds([*scenes[:2], scenes[6]]) == []
