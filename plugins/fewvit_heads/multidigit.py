"""Reading a string of characters."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fewvit import Episode, FewvitError, Head, Reading, Shape, Tokens

MOST_POSITIONS = 64
PLACE_GAIN = 20  # Lets a slot move across the image in tens of steps, not thousands.


class MultiDigit(Head):
    """Reads a short string, such as a plate or a meter, with one softmax per position.

    After Goodfellow et al., Multi-digit Number Recognition from Street View Imagery (2014). The
    alphabet and the length come from the labels, and a blank symbol fills out shorter ones.

    readout: `slots` learns for each position where to look among the patches, on any row;
        `class` is the classic linear layer a position on the class token.
    smoothing: label smoothing.
    """

    suggests = {
        "sampling": "batches",
        "split": "labels",
        "val_share": 0.1,
        "size": "56x224",
        "depth": 4,
        "train_blocks": "all",
        "mirror": False,
        "crop": 1,
        "rotate": 3,
        "shift": 0.03,
        "skew": 0.05,
        "blur": 0.3,
        "jitter": 0.4,
        "lr": 1e-4,
        "head_lr": 3e-3,
        "episodes": 1000,
    }

    def __init__(
        self, readout: Literal["slots", "class"] = "slots", smoothing: float = 0.0
    ) -> None:
        super().__init__()
        self.slots, self.smoothing = readout == "slots", smoothing

    def setup(self, labels: Sequence[str], shape: Shape) -> None:
        self.symbols = ["", *sorted(set("".join(labels)))]
        self.length = max(map(len, labels), default=1)
        if self.length > MOST_POSITIONS:
            longest = max(labels, key=len)
            raise FewvitError(
                f"multidigit reads up to {MOST_POSITIONS} characters, not {longest!r}."
            )
        if self.slots:
            self.queries = nn.Parameter(torch.zeros(self.length, shape.width))
            # Slots start spread from left to right, loosely, and on every row.
            across = (torch.arange(shape.grid[1]) + 0.5) / shape.grid[1]
            centres = (torch.arange(self.length)[:, None] + 0.5) / self.length
            self.places = nn.Parameter(-(across - centres).square().repeat(1, shape.grid[0]) / 4)
        # Slots share one classifier, so a character learned in one place is known in all.
        outputs = len(self.symbols) * (1 if self.slots else self.length)
        self.classifier = nn.Linear(shape.width, outputs)
        self.prior = nn.Parameter(torch.zeros(self.length, len(self.symbols)))

    def look(self, patches: Tensor) -> Tensor:
        """Return each slot's attention: (images, positions, patches)."""
        by_content = self.queries @ patches.transpose(1, 2) / patches.shape[2] ** 0.5
        return (by_content + PLACE_GAIN * self.places).softmax(-1)

    def embed(self, tokens: Tokens) -> Tensor:
        if not self.slots:
            return tokens.cls
        patches = standardize(tokens.patches)
        return (self.look(patches) @ patches).flatten(1)

    def decode(self, embeddings: Tensor) -> Reading:
        features = embeddings.unflatten(1, (self.length if self.slots else 1, -1))
        logits = self.classifier(features).reshape(-1, self.length, len(self.symbols))
        return Reading(logits + self.prior, self.symbols)

    def loss(self, episode: Episode) -> Tensor:
        if not 0 <= self.smoothing <= 1:
            raise FewvitError(f"Option smoothing must be from 0 to 1, not {self.smoothing}.")
        rows = [
            [self.symbols.index(name[i : i + 1]) for i in range(self.length)]
            for name in episode.classes
        ]
        targets = torch.tensor(rows).to(episode.query.device, non_blocking=True)[
            episode.query_labels
        ]
        logits = self.decode(episode.query).logits
        return nn.functional.cross_entropy(
            logits.transpose(1, 2), targets, label_smoothing=self.smoothing
        )

    def metrics(self, predicted: Sequence[str], actual: Sequence[str]) -> dict[str, Any]:
        """Count by position. A missing character is wrong, and so is an extra one."""
        pairs = [
            (position, read, true)
            for strings in zip(predicted, actual, strict=True)
            for position, (read, true) in enumerate(zip_longest(*strings))
        ]
        seen = Counter(position for position, _, _ in pairs)
        right = Counter(position for position, read, true in pairs if read == true)
        occurs = Counter(true for _, _, true in pairs if true)
        found = Counter(true for _, read, true in pairs if read == true)
        return {
            "character_accuracy": right.total() / seen.total(),
            "position_accuracy": [right[position] / seen[position] for position in sorted(seen)],
            "accuracy_by_character": {c: found[c] / occurs[c] for c in sorted(occurs)},
            "character_counts": [
                dict(sorted(Counter(label[i] for label in actual if i < len(label)).items()))
                for i in range(max(map(len, actual)))
            ],
        }

    def regions(self, tokens: Tokens) -> dict[str, Tensor]:
        if not self.slots:
            return {}
        maps = self.look(standardize(tokens.patches)).unflatten(2, tokens.grid)
        return {f"Position {i + 1}": maps[:, i] for i in range(self.length)}


def standardize(patches: Tensor) -> Tensor:
    """Remove what all of an image's patches share, which would drown the characters."""
    centred = patches.float() - patches.float().mean(1, keepdim=True)
    return centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt()
