"""From class labels to the vectors that `--names` scores with. Only this loads the text tower."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fewvit.answering.snapshot import rebuilt
from fewvit.arrays import unit
from fewvit.errors import FewvitError
from fewvit.store.connection import reading
from fewvit.store.reader import Reader
from fewvit.store.schema import ClassRow, from_blobs, to_blob

if TYPE_CHECKING:
    from fewvit.networks.model import Model

SAME_TOWER = 0.999  # The least cosine between a name's vector then and now.


def find_text_tower(model: "Model") -> str:
    """Return where the model's text tower is, in a form that holds from any folder."""
    from fewvit.encoders.checkpoint import Checkpoint
    from fewvit.encoders.text import has_text_tower
    from fewvit.networks.model import begins_with_pooled_output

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
    from fewvit.encoders.checkpoint import Checkpoint
    from fewvit.encoders.text import TextTower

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


def name_of(row: ClassRow) -> str:
    """Return the words that stand for a class."""
    return row.mapping.get("description", row.label)


class Namer:
    """The vectors of names, as a class's row holds them. They are empty without `--names`."""

    def __init__(self, path: Path, labels: Iterable[str] = (), names: Iterable[str] = ()) -> None:
        """Embed the `names` now, and those of the `labels` that no class has yet."""
        self._path = path
        self._vectors: dict[str, bytes] = {}
        with reading(path) as reader:
            self._build = reader.manifest.build
            if not self._build.text_tower:
                return
            wanted = {*names, *(label for label in labels if not reader.class_named(label))}
            self._witnesses = list(islice(reader.classes(), 1))
        if wanted:
            self._embed(sorted(wanted))

    def vector(self, reader: Reader, name: str) -> bytes:
        if reader.manifest.build.id != self._build.id:
            raise rebuilt(self._path)
        if not self._build.text_tower:
            return b""
        if name not in self._vectors:  # Another edit came first.
            self._embed([name])
        return self._vectors[name]

    def named(self, reader: Reader, old: ClassRow, new: ClassRow) -> ClassRow:
        """Return the `new` row of a class, with the vector that goes with it."""
        if name_of(new) == name_of(old):
            return new
        return new._replace(extra=self.vector(reader, name_of(new)))

    def _embed(self, names: Sequence[str]) -> None:
        """An enrolled name goes along, to show that the tower is the same."""
        tower, width = self._build.text_tower, self._build.dimensions
        assert tower
        vectors = embed_names(tower, [*names, *map(name_of, self._witnesses)], width)
        stored = from_blobs((row.extra for row in self._witnesses), width)
        if vectors.shape[1] != width or (len(stored) and vectors[-1] @ stored[0] < SAME_TOWER):
            raise FewvitError(
                f"The text tower of {tower} has changed since {self._path} was built. Restore it, "
                "or build the index again."
            )
        self._vectors.update(zip(names, map(to_blob, vectors), strict=False))
