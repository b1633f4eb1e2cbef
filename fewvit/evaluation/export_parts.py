"""The export of an index that inspects: one graph that takes a picture of any size."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from fewvit.calibration.limits import WEIGHTS
from fewvit.encoders.graphs import chained, image_by_image, taking_any_size
from fewvit.encoders.inspector import TILE, Inspector
from fewvit.encoders.onnx_runtime import open_session
from fewvit.encoders.quantization import with_unsigned_weights
from fewvit.errors import FewvitError
from fewvit.networks.exporting import VERDICTS, GoodPatches, MemoryScorer, PartScorer, Tiler, traced
from fewvit.options import Size
from fewvit.store.patches import read_patch_memory
from fewvit.store.reader import Reader

SAMPLED_PHOTOS = 100
LAYOUT = ("rows", "columns", "lefts")


class PartsExport(NamedTuple):
    inspector: Inspector
    graph: bytes
    good: GoodPatches
    size: Size  # At which the index sees its usual photo.
    naming_size: Size

    @classmethod
    def read(cls, reader: Reader, ids: Sequence[int]) -> "PartsExport | None":
        """`ids` are the classes in the order of the logits."""
        manifest = reader.manifest
        if (inspector := manifest.build.inspector) is None:
            return None
        if (preprocess := manifest.build.encoders[0].preprocess).fit != "stretch":
            raise FewvitError("An index that inspects exports only with the option fit=stretch.")
        codes = [read_patch_memory(reader, class_id).codes for class_id in ids]
        good = GoodPatches(codes, [manifest.limit_of(each) or 1.0 for each in ids], WEIGHTS)
        some = filter(None, map(reader.patches, islice(reader.photos(), SAMPLED_PHOTOS)))
        grids = sorted((each.grid for each in some), key=math.prod)
        columns, rows = grids[len(grids) // 2]
        size = Size(rows * inspector.patch, columns * inspector.patch)
        return cls(inspector, reader.blob("inspector/graph"), good, size, preprocess.size)

    def around(self, naming: bytes, scorer: MemoryScorer, named: Mapping[str, np.ndarray]) -> bytes:
        """Return the whole graph, given the one whose outputs are like those `named`."""
        pixels = np.zeros(
            (1, self.inspector.patch * 2 * TILE, self.inspector.patch * 5, 3), np.uint8
        )
        cut = ["picture", "tiles", *LAYOUT]
        free = {name: {0: f"{name} count"} for name in LAYOUT} | {"lefts": {0: "across", 1: "side"}}
        free |= {name: {1: "height", 2: "width"} for name in ("pixels", "picture")}
        free["tiles"] = {0: "tiles count", 1: "tile height", 2: "tile width"}
        graph = traced(Tiler(self.inspector.patch), {"pixels": pixels}, cut, **free)
        each_tile = image_by_image(with_unsigned_weights(self.graph), {"patches": 4})
        patching = taking_any_size(each_tile, "tiles_in")
        given = ["patches", *LAYOUT]
        graph = chained(graph, patching, {"tiles": "tiles_in"}, "tiles/", [*given, "picture"])
        values = dict(zip(given, open_session(graph).run(given, {"pixels": pixels}), strict=True))
        values |= named
        naming = taking_any_size(naming, "picture_in", self.naming_size)
        graph = chained(graph, naming, {"picture": "picture_in"}, "naming/", [*values])
        links, gives = {name: f"{name}_in" for name in values}, ["probabilities", *VERDICTS, "heat"]
        free = {links[name]: axes for name, axes in free.items() if name in LAYOUT}
        free |= {
            "patches_in": {0: "tiles", 1: "down", 2: "along"},
            "heat": {1: "rows", 2: "columns"},
        }
        inputs = {links[name]: value for name, value in values.items()}
        scoring = traced(PartScorer(scorer, self.good), inputs, gives, **free)
        return chained(graph, scoring, links, "scoring/", ["embedding", *gives])
