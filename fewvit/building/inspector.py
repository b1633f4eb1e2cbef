"""Making an index's inspector."""

import hashlib

from fewvit.encoders.engine import SMALL_GRAPH
from fewvit.encoders.inspector import Inspector
from fewvit.encoders.quantization import SCHEMES
from fewvit.heads.registry import PLAIN
from fewvit.networks.model import Model, untrained
from fewvit.networks.patches import PatchCoder, patch_compiler, patch_of
from fewvit.networks.vit import ViT
from fewvit.settings import Settings


def make_inspector(main: Model, precision: str) -> tuple[Inspector, bytes]:
    """Return its record and its graph. It has the main encoder's ViT, if that is one."""
    model = main if isinstance(main.backbone, ViT) else untrained(Settings(), PLAIN)
    assert isinstance(model.backbone, ViT)
    compiler = patch_compiler(model, PatchCoder)
    if precision == "auto":
        precision = "int8" if 4 * compiler.parameters >= SMALL_GRAPH else "fp32"
    graph = compiler.graph(SCHEMES[1] if precision == "int8" else None)
    backbone, key = model.settings.backbone, hashlib.sha256(graph).hexdigest()
    revision, patch = model.encoder().revision, patch_of(model.backbone)
    return Inspector(backbone, revision, precision, key, patch), graph
