"""`fewvit.explain`: a picture of where the model looked, and why it answered so."""

import io
import textwrap
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from fewvit.datasets.inputs import only_image
from fewvit.encoders.ensemble import Embedded
from fewvit.errors import FewvitError, printable
from fewvit.evaluation.figures import DPI, as_png, has_mark, plain_text
from fewvit.evaluation.heat import heated
from fewvit.evaluation.subject import IndexSubject, Source, Subject, open_either, subject_of
from fewvit.files import PathLike, write_whole
from fewvit.heads.registry import HeadLike
from fewvit.images.decoding import open_image
from fewvit.images.sources import ImageLike, path_of
from fewvit.outputs import claim_file
from fewvit.results import Prediction

MARK = "fewvit explain"
NEIGHBOURS = 4
LONG, SHORT = 1600, 600  # The most pixels along the sides of a drawn part.


class Panel(NamedTuple):
    title: str
    picture: np.ndarray
    overlay: np.ndarray | None = None  # (rows, columns): weights, or booleans for boxes.


def explain(
    source: Source,
    image: ImageLike,
    out: PathLike,
    *,
    head: HeadLike = None,
    force: bool = False,
    device: str = "auto",
) -> Prediction | None:
    """Draw a PNG for one image. Return the answer, unless the model has no classes to give."""
    with claim_file(out, force, partial(has_mark, MARK)) as output:
        subject = subject_of(open_either(source, head, device), 1)
        prediction, picture = _explain(subject, only_image(image, "explain"))
        output.require_free()
        write_whole(output.path, picture)
    return prediction


def _explain(subject: Subject, image: ImageLike) -> tuple[Prediction | None, bytes]:
    (result,) = subject.ensemble.embed([image], keep=False)
    if result.error:
        raise FewvitError(f"Cannot read {path_of(image) or 'the image'}: {result.error}")
    if result.patches:
        return _explain_part(subject, image, result)
    model, preprocess = subject.model, subject.ensemble.encoders[0].preprocess
    pixels = preprocess.pixels(preprocess.open(image))
    panels = [Panel("Input", pixels)]
    panels += [Panel(title, pixels, values) for title, values in model.maps(pixels).items()]
    for neighbour in subject.neighbours(result, NEIGHBOURS):
        small = Image.open(io.BytesIO(neighbour.thumbnail)) if neighbour.thumbnail else None
        picture = np.asarray(small or Image.new("RGB", (1, 1), "lightgrey"))
        panels.append(Panel(f"Enrolled: {neighbour.label}", picture))
    has_classes = isinstance(subject, IndexSubject) or model.reading() is not None
    prediction = subject.answers([result], 5)[0].prediction if has_classes else None
    title = f"{prediction.words()}, {prediction.figure()}" if prediction else ""
    is_wide = pixels.shape[1] > 2 * pixels.shape[0]
    columns = min(len(panels), 2 if is_wide else 3 if len(panels) in (5, 6) else 4)
    return prediction, _draw(title, panels, columns, 4 if is_wide else 2.4, model.settings.stride)


def _explain_part(subject: Subject, image: ImageLike, result: Embedded) -> tuple[Prediction, bytes]:
    ((answer, _),) = subject.answers([result], 5)
    levels = subject.ensemble.encoders[0].preprocess.levels
    picture = open_image(image, SHORT, levels)
    is_wide = picture.width >= picture.height
    picture = ImageOps.contain(picture, (LONG, SHORT) if is_wide else (SHORT, LONG))
    panels = [
        Panel("Input", np.asarray(picture)),
        Panel("Yellow: at the limit. Red: beyond", np.asarray(heated(picture, answer))),
    ]
    columns = 1 if picture.width > 1.5 * picture.height else 2
    title = f"{answer.words()}, {answer.figure()}"
    return answer, _draw(title, panels, columns, max(2.4, picture.width / DPI))


def _draw(
    title: str, panels: list[Panel], columns: int, cell: float, stride: int | None = None
) -> bytes:
    """Each panel is a `cell` of so many inches wide."""
    from matplotlib.figure import Figure

    height, width = panels[0].picture.shape[:2]
    rows, tallest = -(-len(panels) // columns), LONG / DPI
    size = (columns * cell, rows * (min(cell * height / width, tallest) + 0.4) + 0.4)
    figure = Figure(figsize=size, layout="constrained")
    text = plain_text()
    figure.suptitle(printable(title)[:90], **text)
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.set_axis_off()
        axes.set_title(textwrap.fill(printable(panel.title), 34, max_lines=2), fontsize=9, **text)
        axes.imshow(panel.picture, extent=(0, panel.picture.shape[1], panel.picture.shape[0], 0))
        if panel.overlay is not None:
            _overlay(axes, panel.overlay, (height, width), stride)
    return as_png(figure, MARK)


def _overlay(axes: Any, values: np.ndarray, size: tuple[int, int], stride: int | None) -> None:
    from matplotlib.patches import Rectangle

    if values.dtype != bool:
        # The square root keeps one dominant patch from hiding the rest.
        shades = values.astype(float).clip(min=0) ** 0.5
        extent = (0, size[1], size[0], 0)
        axes.imshow(shades, cmap="inferno", alpha=0.6, extent=extent, interpolation="bicubic")
        return
    steps = np.array([stride] * 2 if stride else np.array(size) // values.shape)
    down, across = size - steps * (np.array(values.shape) - 1)
    for top, left in np.argwhere(values) * steps:
        axes.add_patch(Rectangle((left, top), across, down, fill=False, color="red", linewidth=1.5))
