"""The part of a finder that learns: patch features to boxes, in two stages. Lengths are in patches.

The first stage is a heat map of centres with a box at each cell, as in TTFNet (Liu et al., 2020).
The second resamples each box with its surroundings, and says where each edge lies and how well the
box fits. It sees every object at one size, so a few boxes teach it a lot.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fewvit.networks.patches import GRID_AXES
from fewvit.tensors import trace

CELLS = 2  # Along a patch's side.
COARSE, FINE = 64, 32  # Channels, of a patch and of a cell.
DILATIONS = (1, 2, 4, 1)
DROPOUT = 0.2
SAMPLES = 12  # Along the side of a resampled box,
SURROUNDINGS = 1.6  # which spans so many times its size.
LEAST_HEAT, MOST_PEAKS = 0.02, 800
UNREFINED = 0.7  # Times its heat: what a box as first proposed keeps of the score.


class Proposals(NamedTuple):
    """The first stage's output, for each cell of each image."""

    logits: Tensor  # (images, rows, columns)
    boxes: Tensor  # (images, rows, columns, 4)
    cells: Tensor  # (images, FINE, rows, columns): what the second stage looks at.


class Residual(nn.Sequential):
    def __init__(self, channels: int, dilation: int = 1) -> None:
        convolution = nn.Conv2d(channels, channels, 3, 1, dilation, dilation, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(channels), nn.ReLU())

    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


class BoxHead(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, sample: Tensor, patch: int) -> None:
        """`sample` has some patches' features, by which it standardises all."""
        super().__init__()
        self.patch = patch
        self.register_buffer("mean", sample.mean(0))
        self.register_buffer("deviation", sample.std(0) + 0.05)
        self.project = nn.Linear(sample.shape[1], COARSE + CELLS**2 * FINE, bias=False)
        self.norm = nn.BatchNorm2d(self.project.out_features)
        self.context = nn.Sequential(
            nn.ReLU(),
            *(Residual(COARSE, dilation) for dilation in DILATIONS),
            nn.Conv2d(COARSE, CELLS**2 * FINE, 1),
        )
        self.mix, self.propose = Residual(FINE), nn.Conv2d(FINE, 5, 1)
        self.propose.weight.data *= 0.1
        self.propose.bias = nn.Parameter(torch.tensor([-3.0, 0, 0, 0, 0]))  # Objects are rare.
        self.refine = Refiner()

    def standardised(self, patches: Tensor) -> Tensor:
        return (patches.float() - self.mean) / self.deviation

    def proposals(self, patches: Tensor) -> Proposals:
        features = self.standardised(patches)
        if self.training:  # Whole channels drop out.
            features *= functional.dropout(torch.ones_like(features[:, :1, :1]), DROPOUT)
        maps = self.norm(self.project(features).permute(0, 3, 1, 2))
        cells = functional.pixel_shuffle(self.context(maps[:, :COARSE]) + maps[:, COARSE:], CELLS)
        cells = cells.contiguous(memory_format=torch.channels_last)
        raw = self.propose(self.mix(cells)).permute(0, 2, 3, 1)
        reach, centres = 2 * raw[..., 1:].clamp(max=4).exp(), cell_centres(raw)
        boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1)
        return Proposals(raw[..., 0], boxes, cells)

    def forward(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Return one image's boxes in pixels, with their scores. An object may have several.

        Among objects that overlap, refining can move a box onto its neighbour. So each is also
        given as it was proposed, with a lower score.
        """
        logits, boxes, cells = self.proposals(patches)
        heat = logits.sigmoid()[:, None]
        weighted = functional.avg_pool2d(boxes.permute(0, 3, 1, 2) * heat, 3, 1, 1)
        boxes = (weighted / functional.avg_pool2d(heat, 3, 1, 1))[0].flatten(1).T
        peaks = (heat * (functional.max_pool2d(heat, 3, 1, 1) == heat)).flatten()
        count = (peaks > LEAST_HEAT).sum().clamp(1, MOST_PEAKS)
        heat, rows = peaks.topk(count)  # type: ignore[arg-type]
        once, _ = self.refine(cells, boxes[rows][None])
        twice, fit = self.refine(cells, once)
        scores = (heat * fit[0].sigmoid()).sqrt()
        boxes = torch.cat([(once[0] + twice[0]) / 2, boxes[rows]])
        return boxes * self.patch, torch.cat([scores, scores * heat * UNREFINED])

    def graph(self) -> bytes:
        """Return it in ONNX, from `grid` to `boxes` and `scores`."""
        free = {"grid": GRID_AXES, "boxes": {0: "found"}, "scores": {0: "found"}}
        return trace(self.cpu(), {"grid": self.mean.expand(1, 3, 4, -1)}, ["boxes", "scores"], free)


class Refiner(nn.Module):
    steps: Tensor
    grid: Tensor
    prior: Tensor

    def __init__(self) -> None:
        super().__init__()
        steps = ((torch.arange(SAMPLES) + 0.5) / SAMPLES * 2 - 1) * SURROUNDINGS
        self.register_buffer("steps", steps)  # From the box's centre. Its edges are at -1 and 1.
        self.register_buffer("grid", torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1))
        self.register_buffer("prior", -2 * (steps - torch.tensor([-1, -1, 1, 1])[:, None]) ** 2)
        self.body = nn.Sequential(
            nn.Conv2d(FINE + 2, FINE, 1), Residual(FINE), Residual(FINE, 2), Residual(FINE)
        )
        self.edges = nn.Conv2d(FINE, 4, 1)
        self.fit = nn.Sequential(
            nn.AvgPool2d(SAMPLES // 4),
            nn.Flatten(),
            nn.Linear(16 * FINE, 64),
            nn.ReLU(),
            nn.Linear(64, 1),
        )

    def forward(self, cells: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Take (images, boxes, 4). Return better boxes, and a logit of how well these fit."""
        images = cells.shape[0]
        middle, half = (boxes[..., 2:] + boxes[..., :2]) / 2, (boxes[..., 2:] - boxes[..., :2]) / 2
        points = middle[:, :, None, None] + half[:, :, None, None] * self.grid
        across, down = points[..., 0] / cells.shape[3], points[..., 1] / cells.shape[2]
        places = torch.stack([across, down], -1).flatten(1, 2) * 2 * CELLS - 1
        sampled = functional.grid_sample(cells, places, align_corners=False)
        sampled = sampled.permute(0, 2, 3, 1).reshape(-1, SAMPLES, SAMPLES, FINE)
        located = torch.cat([sampled, self.grid.expand(sampled.shape[0], -1, -1, -1)], -1)
        maps = self.body(located.permute(0, 3, 1, 2))
        votes = self.edges(maps)  # For the left, top, right and bottom edge.
        lines = torch.stack([votes[:, edge].logsumexp(1 + edge % 2) for edge in range(4)], 1)
        edges = ((lines + self.prior).softmax(-1) * self.steps).sum(-1).reshape(images, -1, 4)
        better = middle.repeat(1, 1, 2) + half.repeat(1, 1, 2) * edges
        return better, self.fit(maps).reshape(images, -1)


def cell_centres(maps: Tensor) -> Tensor:
    """Take (images, rows, columns, channels), and return each cell's x and y."""
    ones = torch.ones_like(maps[0, ..., 0])
    return (torch.stack([ones.cumsum(1), ones.cumsum(0)], -1) - 0.5) / CELLS
