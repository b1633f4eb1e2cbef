"""Training a finder's head on cached views of scenes.

Its first stage proposes centres and boxes, and its second moves each box's edges. A place outside
the boxes that looks like a boxed object counts neither way, so partly labelled scenes do little
harm.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou, generalized_box_iou_loss

from fewvit.arrays import unit
from fewvit.images.boxes import centres
from fewvit.networks.finder import CELLS, BoxHead, Proposals, cell_centres
from fewvit.training.scenes import View

BATCH, RATE, WEIGHT_DECAY, MOST_GRADIENT = 4, 4e-3, 0.05, 2.0
SPREAD = 0.125  # Of a centre's heat, as a share of the box.
WARM = 0.05  # A cell with more heat learns its object's box.
LEAST_SHOWN = 0.4  # An object of which a view shows less is neither to be found nor missed.
# A patch looks like an object from this share of the objects' own likeness to their class.
LOOK_ALIKE, LEAST_LIKENESS = 0.6, 0.2
TRUE_BOXES, PROPOSED_BOXES = 6, 3  # That the second stage gets from each view.
JITTER = 0.28  # The largest deviation of their edges, as a share of the box.
NEAR = 0.35  # A box that overlaps an object by more learns to move onto it.


class Targets(NamedTuple):
    """For each cell of a view."""

    heat: Tensor
    counts: Tensor  # 0 where it is unclear whether there is an object, and else 1.
    box: Tensor
    weight: Tensor  # Of its box. An object's cells share its class's weight.


def new_head(views: Sequence[View], patch: int) -> BoxHead:
    sample = np.concatenate(
        [view.patches[::3, ::3].reshape(-1, view.patches.shape[2]) for view in views]
    )
    return BoxHead(torch.from_numpy(sample).float(), patch)


def train(head: BoxHead, views: Sequence[View], steps: int, on_step: Callable[[], object]) -> None:
    """It draws on torch's global generator."""
    device = head.mean.device
    head.train().to(memory_format=torch.channels_last)
    patches = [torch.from_numpy(view.patches).to(device) for view in views]
    objects = [_tensor(view.boxes[view.shown > LEAST_SHOWN]).to(device) for view in views]
    targets = [Targets(*(part.to(device) for part in each)) for each in _targets(head, views)]
    optimizer = torch.optim.AdamW(head.parameters(), RATE, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, steps + 1, pct_start=0.1)
    for _ in range(steps):
        rows = torch.randperm(len(views))[:BATCH].tolist()
        proposals = head.proposals(torch.stack([patches[row] for row in rows]))
        wanted = Targets(*map(torch.stack, zip(*(targets[row] for row in rows), strict=True)))
        loss = _proposing_loss(proposals, wanted)
        loss = loss + _refining_loss(head, proposals, wanted, [objects[row] for row in rows])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), MOST_GRADIENT)
        optimizer.step()
        schedule.step()
        on_step()
    head.eval()


def _proposing_loss(proposals: Proposals, targets: Targets) -> Tensor:
    """The quality focal loss (Li et al., 2020) of the heat, and the GIoU loss of the boxes.

    Small and rare objects get part of the weight that their few cells would lose them.
    """
    logits, (heat, counts, boxes, weight) = proposals.logits, targets
    warm, objects = weight > 0, weight.sum().clamp(min=1)
    mass = heat[warm].sum().clamp(min=1)
    evened = torch.where(warm, (weight / heat.clamp(min=WARM) * mass / objects).sqrt(), counts)
    errors = functional.binary_cross_entropy_with_logits(logits, heat, reduction="none")
    of_heat = (errors * (logits.sigmoid() - heat).abs() * evened).sum() / mass
    of_boxes = generalized_box_iou_loss(proposals.boxes[warm], boxes[warm]) @ weight[warm]
    return of_heat + 2 * of_boxes / objects


def _refining_loss(
    head: BoxHead, proposals: Proposals, targets: Targets, objects: Sequence[Tensor]
) -> Tensor:
    heats = (proposals.logits.detach().sigmoid() + 1e-4) * (targets.counts + 1e-4)
    each = zip(proposals.boxes.detach(), heats, objects, strict=True)
    drawn = zip(*(_to_refine(*parts) for parts in each), strict=True)
    boxes, overlap, nearest = map(torch.stack, drawn)
    better, fit = head.refine(proposals.cells, boxes)
    near = overlap > NEAR
    of_boxes = generalized_box_iou_loss(better[near], nearest[near]).sum() / near.sum().clamp(min=1)
    of_fit = functional.binary_cross_entropy_with_logits(fit, ((overlap - 0.25) / 0.7).clamp(0, 1))
    return 2 * (of_boxes + of_fit)


def _to_refine(proposed: Tensor, heat: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Draw and shake boxes. Return them, each one's overlap with its nearest object, and that."""
    rows = torch.multinomial(heat.flatten(), TRUE_BOXES + PROPOSED_BOXES)
    boxes = proposed.flatten(0, 1)[rows]
    if len(objects):
        boxes[:TRUE_BOXES] = objects[torch.randint(len(objects), [TRUE_BOXES])]
    sizes = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    boxes += torch.randn_like(boxes).clamp(-2, 2) * JITTER * torch.rand_like(boxes[:, :1]) * sizes
    boxes[:, 2:] = boxes[:, 2:].maximum(boxes[:, :2] + 0.25)
    if not len(objects):
        return boxes, torch.zeros_like(boxes[:, 0]), boxes
    overlap, nearest = box_iou(boxes, objects).max(1)
    return boxes, overlap, objects[nearest]


def _targets(head: BoxHead, views: Sequence[View]) -> list[Targets]:
    sizes = Counter(label for view in views for label in view.labels)
    mean_weight = sum(size**0.5 for size in sizes.values()) / max(1, sizes.total())
    weights = {label: size**-0.5 / mean_weight for label, size in sizes.items()}
    looks_alike = _likeness_test(head, views)
    return [_targets_of(view, weights, looks_alike(view)) for view in views]


def _targets_of(view: View, weights: dict[str, float], looks_alike: Tensor) -> Targets:
    """Outside the boxes, what `looks_alike` may be an unboxed object, and does not count."""
    alike = looks_alike.repeat_interleave(CELLS, 0).repeat_interleave(CELLS, 1)
    cells = cell_centres(alike[None, ..., None].float())[:, :, None]
    if not len(view.boxes):
        cold = torch.zeros(alike.shape)
        return Targets(cold, (~alike).float(), torch.zeros(*alike.shape, 4), cold)
    boxes, is_shown = _tensor(view.boxes), torch.from_numpy(view.shown > LEAST_SHOWN)
    spread = ((boxes[:, 2:] - boxes[:, :2]) * SPREAD).clamp(min=0.4 / CELLS)
    heats = (-0.5 * ((cells - _tensor(centres(view.boxes))) / spread).square().sum(-1)).exp()
    heats /= heats.amax((0, 1)).clamp(min=1e-6)
    heat, owner = (heats * is_shown).max(-1)
    is_boxed = ((boxes[:, :2] < cells) & (cells < boxes[:, 2:])).all(-1).any(-1)
    is_unclear = ((heats * ~is_shown).amax(-1) > WARM) | (alike & ~is_boxed)
    own = functional.one_hot(owner, len(boxes)) * (heat * (heat > WARM))[..., None]
    weight = own / own.sum((0, 1)).clamp(min=1e-6) @ _tensor([weights[n] for n in view.labels])
    return Targets(heat, (~is_unclear | (heat > WARM)).float(), boxes[owner], weight)


def _likeness_test(head: BoxHead, views: Sequence[View]) -> Callable[[View], Tensor]:
    """Return what marks the patches that resemble the middle of some class's objects."""

    def directions(patches: np.ndarray) -> Tensor:
        standard = head.standardised(torch.from_numpy(patches).to(head.mean.device)).cpu()
        return unit(standard[..., standard.shape[-1] // 3 :])  # The early block says little.

    middles = defaultdict(list)
    for view in views:
        is_whole = view.shown > LEAST_SHOWN
        for (x, y), label in zip(centres(view.boxes[is_whole]), view.labels[is_whole], strict=True):
            middles[label].append(view.patches[int(y), int(x)])
    if not (by_class := [directions(np.stack(own)) for own in middles.values()]):
        return lambda view: torch.zeros(view.patches.shape[:2], dtype=torch.bool)
    classes = unit(torch.stack([own.mean(0) for own in by_class])).T
    least = max(
        LEAST_LIKENESS, LOOK_ALIKE * float((torch.cat(by_class) @ classes).amax(1).median())
    )
    return lambda view: (directions(view.patches) @ classes).amax(-1) > least


def _tensor(values: Sequence[float] | np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)
