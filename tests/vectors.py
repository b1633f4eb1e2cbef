"""Indexes of made-up embeddings, for tests that need many or want to choose them."""

import hashlib

import fewvit
from fewvit.building.build import write_index
from fewvit.building.recipe import Choices
from fewvit.building.recogniser import prepare
from fewvit.encoders.embedding import Embedded
from fewvit.outputs import Output
from helpers import TINY


def index_of(path, vectors, labels, head=None):
    """Each photo's path is the number of its row."""
    images = (
        Embedded(str(row), hashlib.sha256(vector.tobytes()).hexdigest(), vector, label=str(label))
        for row, (vector, label) in enumerate(zip(vectors, labels, strict=True))
    )
    prepared = prepare([], None, Choices(head, TINY | {"width": vectors.shape[1]}), "fp32", "cpu")
    write_index(Output(path, False, bool), images, prepared, thumbnails=False)
    return fewvit.Index(path)


def answers(index, vectors, snapshot=None):
    snapshot = snapshot or index._live.snapshot()
    images = [Embedded(None, vector=vector, build=snapshot.manifest.build.id) for vector in vectors]
    return [answer.prediction for answer in snapshot.answers(images, 5)]
