"""From class labels to the vectors that `--names` scores with. Only this loads the text tower."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fewvit.errors import FewvitError
from fewvit.index.snapshot import rebuilt
from fewvit.index.storage.connection import reading
from fewvit.index.storage.reader import Reader
from fewvit.index.storage.records import from_blobs, to_blob
from fewvit.system.arrays import unit

if TYPE_CHECKING:
    from fewvit.models.model import Model

SAME_TOWER = 0.999  # The least cosine between a name's vector then and now.


def find_text_tower(model: "Model") -> str:
    """Return where the model's text tower is, in a form that holds from any folder."""
    from fewvit.backbone.checkpoint import Checkpoint
    from fewvit.backbone.text import has_text_tower
    from fewvit.models.model import begins_with_pooled_output

    backbone = model.settings.backbone
    checkpoint = Checkpoint.named(backbone)
    if checkpoint is None or not has_text_tower(checkpoint):
        raise FewvitError(
            f"--names needs a backbone with a text tower, and {backbone} has none. "
            "Use --recipe accurate with no other --backbone or --model, or drop --names."
        )
    if not begins_with_pooled_output(model):
        raise FewvitError(
            f"--names compares words with the backbone's pooled output, and the head "
            f"{model.spec.name} embeds something else here. Choose another head, or drop --names."
        )
    return backbone if checkpoint.on_hub else str(Path(backbone).absolute())


def embed_names(tower: str, labels: Sequence[str], width: int) -> np.ndarray:
    """Return (labels, width). Each is the mean of its name alone and of a caption.

    Zeros stand opposite whatever a head joins to the pooled output.
    """
    from fewvit.backbone.checkpoint import Checkpoint
    from fewvit.backbone.text import TextTower

    if (checkpoint := Checkpoint.named(tower)) is None:
        raise FewvitError(
            f"This index reads class names with the text tower in {tower}, which is gone. Put "
            "that folder back, or build the index again."
        )
    texts = [text for label in labels for text in prompts(label)]
    vectors = unit(TextTower(checkpoint).embed(texts))
    means = unit(vectors.reshape(len(labels), -1, vectors.shape[1]).mean(1))
    return np.pad(means, ((0, 0), (0, max(0, width - means.shape[1]))))


def prompts(label: str) -> tuple[str, str]:
    """`fruit/GrannySmith_apple` gives "granny smith apple" and a caption with "fruit" in it too."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|[-_]", " ", label).lower()
    parts = [" ".join(part.split()) for part in spaced.split("/")]
    return parts[-1], f"a photo of {' '.join(parts)}."


class Name(NamedTuple):
    """A label's vector as a class's row holds it, which is empty without `--names`."""

    path: Path
    build: str
    vector: bytes

    def vector_in(self, reader: Reader) -> bytes:
        if reader.manifest.build.id != self.build:
            raise rebuilt(self.path)
        return self.vector


def embed_name(path: Path, label: str) -> Name:
    """Embed a label for an edit. An enrolled one goes along, to show that the tower is the same."""
    with reading(path) as reader:
        build = reader.manifest.build
        if not build.text_tower:
            return Name(path, build.id, b"")
        if known := reader.class_named(label):
            return Name(path, build.id, known.extra)
        witnesses = list(reader.classes())[:1]
    labels = [label, *(row.label for row in witnesses)]
    new, *again = embed_names(build.text_tower, labels, build.dimensions)
    stored = from_blobs((row.extra for row in witnesses), build.dimensions)
    if len(new) != build.dimensions or (witnesses and again[0] @ stored[0] < SAME_TOWER):
        raise FewvitError(
            f"The text tower of {build.text_tower} has changed since {path} was built. Restore it, "
            "or build the index again."
        )
    return Name(path, build.id, to_blob(new))
