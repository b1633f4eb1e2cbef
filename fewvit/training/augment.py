"""Random changes to a batch of pixels, on whatever device holds it."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fewvit.settings import Settings

TURNS = 8  # Four quarter turns, each also mirrored.


def turn(pixels: Tensor, turns: list[int]) -> Tensor:
    turned = [image.rot90(k % 4) for image, k in zip(pixels, turns, strict=True)]
    return torch.stack([im.flip(1) if k >= 4 else im for im, k in zip(turned, turns, strict=True)])


def join(pixels: Tensor, labels: np.ndarray, chance: float, seed: int) -> Tensor:
    """Make up classes: put each image of some classes beside, above or over one of the next class.

    Classes must have equally many images. It suits characters, where more classes is what helps.
    """
    rng = np.random.default_rng(seed)
    table = np.argsort(labels, kind="stable").reshape(labels.max() + 1, -1)
    partners = np.empty_like(labels)
    partners[table] = np.roll(table, 1, axis=0)
    first = pixels.permute(0, 3, 1, 2).float()
    second, paper = first[partners], first[..., :1, :1]
    layouts = [
        functional.avg_pool2d(torch.cat([first, second], 2), (2, 1)),
        functional.avg_pool2d(torch.cat([first, second], 3), (1, 2)),
        torch.where((first - paper).abs() > (second - paper).abs(), first, second),
        first,
    ]
    chosen = rng.choice(4, len(table), p=[chance / 4, chance / 4, chance / 2, 1 - chance])
    return torch.stack(layouts)[chosen[labels], np.arange(len(labels))].permute(0, 2, 3, 1)


def augment(pixels: Tensor, settings: Settings, seed: int) -> Tensor:
    """Take (images, height, width, 3) bytes, and return floats on the same scale."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape: int) -> Tensor:
        """From -1 to 1, one set an image."""
        values = torch.rand(len(pixels), *shape, generator=generator) * 2 - 1
        return values.to(pixels.device, non_blocking=True)

    def chance(probability: float) -> Tensor:
        return uniform(1, 1, 1) < 2 * probability - 1

    images = pixels.permute(0, 3, 1, 2).float()
    height, width = images.shape[2:]
    zoom = (1 - (1 - settings.crop) * uniform(1).abs()).sqrt()
    angle = uniform() * math.radians(settings.rotate)
    # The grid runs from -1 to 1 on both sides, so a true rotation must undo the aspect ratio.
    cos, sin, aspect = angle.cos(), angle.sin(), width / height
    linear = torch.stack([cos, -sin / aspect, sin * aspect, cos], dim=1).view(-1, 2, 2)
    linear = (linear + uniform(2, 2) * settings.skew) * zoom[..., None]
    if settings.mirror and not settings.turns:
        linear[:, :, 0] *= uniform(1).sign()
    shift = uniform(2) * (1 - zoom + 2 * settings.shift)
    matrix = torch.cat([linear, shift[..., None]], dim=2)
    grid = functional.affine_grid(matrix, list(images.shape), align_corners=False)
    if settings.warp:
        field = functional.interpolate(uniform(2, 4, 4), (height, width), mode="bicubic")
        grid = grid + field.permute(0, 2, 3, 1) * settings.warp
    images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)

    if settings.blur:
        reach = max(1, min(height, width) // 24)
        soft = images
        for _ in range(2):
            soft = functional.avg_pool2d(soft, 2 * reach + 1, 1, reach, count_include_pad=False)
        images = images.lerp(soft, chance(settings.blur) * uniform(1, 1, 1).abs())
    if settings.recolor:
        shuffled = images.gather(1, uniform(3, 1, 1).argsort(1).expand_as(images))
        images = torch.where(chance(settings.recolor), shuffled, images)
        images = torch.where(chance(settings.recolor), 255 - images, images)
    if settings.jitter:
        mean = images.mean((1, 2, 3), keepdim=True)
        contrast, brightness = (1 + uniform(1, 1, 1) * settings.jitter for _ in range(2))
        images = (images * (contrast * brightness) + mean * (1 - contrast) * brightness).clamp(
            0, 255
        )
    return images.permute(0, 2, 3, 1)
