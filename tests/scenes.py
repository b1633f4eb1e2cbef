"""Made-up scenes and videos."""

import csv

import numpy as np
from PIL import Image

from fewvit.images.boxes import as_array, overlaps
from helpers import TINY, picture

QUICK = TINY | {"finder_steps": 120}
PLACE = 36


def scene(labels, seed, places=(4, 3)):
    """Return a dark picture with one object for each label, and each one's label and box."""
    rng = np.random.default_rng(seed)
    size = places[0] * PLACE, places[1] * PLACE
    canvas = Image.fromarray(rng.integers(8, size=(*size[::-1], 3), dtype=np.uint8))
    objects = []
    for label, place in zip(labels, rng.permutation(np.prod(places)), strict=False):
        side = int(rng.integers(22, 28))
        left, top = PLACE * np.array(divmod(place, places[1])) + rng.integers(2, 8, 2)
        canvas.paste(picture(label, int(place), seed).resize((side, side)), (left, top))
        objects.append((label, (int(left), int(top), int(left + side), int(top + side))))
    return canvas, objects


def loose_crops(labels, seed):
    """Return crops by label. Their edges are a little off, as those of found boxes are."""
    canvas, objects = scene(labels, seed, places=(len(labels), 1))
    errors = np.random.default_rng(seed).integers(-2, 3, (len(labels), 4))
    crops = {label: [] for label in labels}
    for (label, box), error in zip(objects, errors, strict=True):
        crops[label].append(canvas.crop(tuple(box + error)))
    return crops


def write_scenes(folder, contents, seed=0):
    """Each of the `contents` is a scene's labels, as letters."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [("filename", "label", "xmin", "ymin", "xmax", "ymax")]
    for number, labels in enumerate(contents):
        canvas, objects = scene(labels, seed + number)
        canvas.save(folder / f"{number}.png")
        rows += [(f"{number}.png", label, *box) for label, box in objects]
        rows += [] if objects else [(f"{number}.png", "", "", "", "", "")]
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder


def is_right(found, objects, least=0.6):
    """Whether the found boxes and labels are just those of these objects."""
    pairs = sorted((each.label, each.box) for each in found.objects)
    overlap = overlaps(as_array([box for _, box in pairs]), as_array([box for _, box in objects]))
    return len(pairs) == len(objects) and all(
        overlap[:, n].max() > least and pairs[overlap[:, n].argmax()][0] == label
        for n, (label, _) in enumerate(objects)
    )


def write_video(path, pictures, times=None, rotation=0, **options):
    """`times` are in milliseconds. Without them, there are ten frames a second."""
    import av

    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", 1000, options={"crf": "8", "g": "5", "bf": "0"})
        stream.width, stream.height = pictures[0].size
        for each, time in zip(pictures, times or range(0, 10**9, 100), strict=False):
            frame = av.VideoFrame.from_image(each)
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if rotation:  # Clockwise, as the matrix in a phone's track header has it.
        cos, sin = (round(65536 * f(np.radians(rotation))) for f in (np.cos, np.sin))
        data = bytearray(path.read_bytes())
        start = data.index(b"tkhd") + 44
        data[start : start + 20] = np.array([cos, sin, 0, -sin, cos], ">i4").tobytes()
        path.write_bytes(data)
    return path
