"""Indexes of made-up embeddings, for tests that need many or want to choose them."""

import hashlib

import fewvit
from fewvit.building.build import write_index
from fewvit.building.recipe import resolve
from fewvit.building.recogniser import Recogniser
from fewvit.encoders.ensemble import Embedded
from fewvit.outputs import Output
from helpers import TINY


def index_of(path, vectors, labels, head=None):
    """Each photo's path is the number of its row."""
    images = (
        Embedded(str(row), hashlib.sha256(each.tobytes()).hexdigest(), each[None], label=str(label))
        for row, (each, label) in enumerate(zip(vectors, labels, strict=True))
    )
    recipe = resolve(head=head, precision="fp32", **TINY | {"width": vectors.shape[1]})
    write_index(Output(path, False, bool), images, Recogniser(recipe), thumbnails=False)
    return fewvit.Index(path)


def answers(index, vectors, snapshot=None):
    snapshot = snapshot or index._live.snapshot()
    build = snapshot.manifest.build.id
    images = [Embedded(None, vectors=vector[None], build=build) for vector in vectors]
    return [answer.prediction for answer in snapshot.answers(images, 5)]
