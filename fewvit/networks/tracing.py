"""A model as an ONNX graph from pixels to embeddings."""

import copy
from functools import partial

import numpy as np
import torch

from fewvit.encoders.engine import graph_runner
from fewvit.encoders.precision import Compiler, Exportable, NotExportableError
from fewvit.errors import FewvitError, first_line
from fewvit.networks.model import Model, blank_pixels, fingerprint, preprocess_of
from fewvit.tensors import trace


def compiler_for(model: Model) -> Compiler:
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return Compiler(
        Exportable(fingerprint(model), preprocess_of(model), parameters, partial(_export, model))
    )


def _export(model: Model) -> bytes:
    """Trace on one image and check on another, since tracing freezes any Python branch."""
    try:
        model = copy.deepcopy(model).cpu()
        generator = torch.Generator().manual_seed(0)
        first, second = (blank_pixels(model).random_(top, generator=generator) for top in (256, 99))
        with torch.no_grad():
            expected = model(second).numpy()
        _streamline(model)
        graph = trace(model, {"pixels": first}, ["embedding"])
        exported = graph_runner(graph)(second.numpy())
        if np.linalg.norm(exported - expected) > 1e-2 * np.linalg.norm(expected):
            raise ValueError("the graph gives other embeddings")
    except FewvitError:
        raise
    except Exception as error:
        raise NotExportableError(
            f"The model does not export to ONNX: {first_line(error)}."
        ) from error
    return graph


def _streamline(model: Model) -> None:
    size = model.settings.size
    if branch := model._branch:
        branch.backbone.streamline(
            size, lambda pixels: branch.tokens(pixels, model.backbone(pixels))
        )
    model.backbone.streamline(size)
