"""What a tuning is asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fewvit.settings import BACKBONE_SETTINGS, SCRATCH_BACKBONES, Settings, resolve
from fewvit.settings.fields import TRAINING_SETTINGS

FROM_SCRATCH = {"train_blocks": "all", "lr": 1e-3}
DEFAULTS = {"minutes": 5.0, "train_blocks": 5, "lr": 6e-5, "mirror": False}
EPISODE_SETTINGS = {"ways", "shots", "queries", "turns", "join", "sampling", "episodes"}
TUNING_SETTINGS = TRAINING_SETTINGS - EPISODE_SETTINGS - {"split", "val_share", "validations"}


@dataclass(frozen=True)
class TuneOptions:
    chosen: Mapping[str, Any] = field(default_factory=dict)  # Among the `TUNING_SETTINGS`.
    backbone: str | None = None  # Tuned in place of a copy of the model's own.

    def settings_for(self, untuned: Settings, is_trained: bool) -> Settings:
        """A network that has learned nothing yet starts from the rates of a scratch ViT."""
        own = untuned.to_json()
        kept = ("size", "fit", "seed") if self.backbone else (*BACKBONE_SETTINGS, "seed")
        network = {name: own[name] for name in kept} | {
            "backbone": self.backbone or own["backbone"]
        }
        is_blank = network["backbone"] in SCRATCH_BACKBONES and not is_trained
        return resolve(
            DEFAULTS,
            FROM_SCRATCH if is_blank else {},
            network,
            {"sampling": "batches"},
            self.chosen,
        )
