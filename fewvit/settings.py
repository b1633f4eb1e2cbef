"""Every setting of a model and of its training, and the recipe files that bundle them."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from importlib import resources
from pathlib import Path
from typing import Any, Literal, Self

from fewvit.errors import FewvitError, cause_of, suggest
from fewvit.files import PathLike, read_up_to
from fewvit.options import Size, Span, coerce

DEFAULT_BACKBONE = "facebook/dinov2-small"
MAX_PATCHES = 16_384  # Attention takes their square in memory, for each head.
FROM_SCRATCH = {"size": 32, "train_blocks": "all", "lr": 1e-3, "episodes": 2000}
SCRATCH_BACKBONES = {  # With the settings that each starts from.
    "scratch-vit": FROM_SCRATCH,
    "scratch-hybrid": FROM_SCRATCH,
    "conv4": FROM_SCRATCH | {"size": 28, "width": 64},
}
# Only `index build` reads these.
INDEX_KEYS = (
    "any_angle",
    "extra_views",
    "inspect",
    "names",
    "second_backbone",
    "second_weight",
    "tune_backbone",
    "finder_steps",
)


def setting(default: Any, text: str, low: float | None = None, high: float | None = None) -> Any:
    return field(default=default, metadata={"help": text, "low": low, "high": high})


@dataclass(frozen=True)
class Settings:
    """Resolved settings. The reference page is generated from these fields."""

    backbone: str = setting(
        DEFAULT_BACKBONE, "A Hugging Face name, folder, timm name or scratch network"
    )
    size: Size = setting(Size(224, 224), "Input height x width", 1, 4096)
    fit: Literal["stretch", "pad", "crop", "ink"] = setting(
        "stretch", "How a photo fills the input"
    )
    depth: int | None = setting(None, "How many of the first blocks to keep", 1, 128)
    stride: int | None = setting(None, "Patch stride; below the patch size, patches overlap", 1)
    train_blocks: int | Literal["all"] = setting(4, "How many of the last blocks train", 0)
    last_block: Literal["pretrained", "random"] = setting(
        "pretrained", "How the last block's weights start"
    )
    width: int = setting(128, "Channels of a scratch network; a multiple of 32 in a ViT", 32, 4096)
    patch: int = setting(8, "Patch size of a scratch ViT", 1, 256)

    sampling: Literal["episodes", "pairs", "batches"] = setting(
        "episodes", "What each training step samples"
    )
    split: Literal["classes", "images", "labels"] = setting("classes", "What validation holds out")
    val_share: float = setting(0.15, "The share held out; 0 turns validation off", 0, 0.9)
    ways: Span = setting(Span(20, 20), "Classes per episode")
    shots: Span = setting(Span(1, 1), "Support images per class")
    queries: int = setting(2, "Query images per class", 1)
    batch: int = setting(16, "Images per step, for pairs and batches", 1, 100_000)

    crop: float = setting(0.4, "The smallest share of the area that a random crop keeps", 0.01, 1)
    rotate: float = setting(0.0, "The largest random rotation, in degrees", 0, 180)
    shift: float = setting(0.0, "The largest random shift, as a share of each side", 0, 0.5)
    skew: float = setting(0.0, "The largest random shear and stretch", 0, 0.5)
    warp: float = setting(0.0, "Strength of a smooth random distortion", 0, 0.5)
    jitter: float = setting(0.3, "The largest random change of brightness and contrast", 0, 1)
    recolor: float = setting(0.0, "The chance of shuffled colours, and of a negative", 0, 1)
    blur: float = setting(0.0, "The chance of a random blur", 0, 1)
    mirror: bool = setting(True, "Mirror half of the images")
    turns: bool = setting(
        False, "Treat quarter turns as new classes, and with mirror, mirror images too"
    )
    test_turns: bool = setting(False, "Have episode-eval treat quarter turns as new classes too")
    join: float = setting(0.0, "The chance that two classes are joined into a new one", 0, 1)
    views: int = setting(
        8, "Augmented views to cache per image for the frozen blocks; 0 caches none", 0, 1000
    )

    episodes: int = setting(120, "The budget in episodes (or batches)", 1)
    minutes: float | None = setting(None, "The budget in minutes, instead", 0.001)
    optimizer: Literal["adamw", "sgd"] = setting("adamw", "The optimiser")
    lr: float = setting(4e-5, "Peak learning rate of the backbone", 0)
    head_lr: float = setting(1e-3, "Peak learning rate of the head", 0)
    weight_decay: float = setting(0.05, "Weight decay, on matrices only", 0)
    momentum: float = setting(0.9, "SGD's momentum, or AdamW's first beta", 0, 0.999)
    warmup: float = setting(0.08, "The share of the run that warms up, before the decay", 0, 1)
    halve_every: int | None = setting(
        None, "Episodes between halvings of the rate; none is a cosine decay", 1
    )
    clip: float = setting(1.0, "The largest gradient norm; 0 for none", 0)
    accumulate: int = setting(1, "Episodes per update, in each process", 1)
    validations: int = setting(5, "Validations during the run", 1)
    seed: int = setting(
        0, "The seed of the split, episodes, augmentation and new weights", 0, 2**32 - 1
    )
    chunk: int | None = setting(None, "Images embedded at once; none picks what fits in memory", 1)
    amp: bool = setting(True, "Mixed precision, on a GPU or a CPU with bfloat16 units")
    compile: bool = setting(False, "Use torch.compile")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        known = {entry.name: entry for entry in fields(cls)}
        parsed = {}
        for name, raw in values.items():
            if name not in known:
                raise FewvitError(f"Unknown option {name!r}. {suggest(name, known)}")
            value = parsed[name] = coerce(name, raw, known[name].type)
            low, high = known[name].metadata["low"], known[name].metadata["high"]
            number = max(value) if isinstance(value, Size) else value
            if isinstance(number, int | float) and low is not None and number < low:
                raise FewvitError(f"Option {name} must be at least {low}, not {value}.")
            if isinstance(number, int | float) and high is not None and number > high:
                raise FewvitError(f"Option {name} must be at most {high}, not {value}.")
        return cls(**parsed)

    def require_few_patches(self, stride: int) -> None:
        if (count := (self.size.height // stride) * (self.size.width // stride)) > MAX_PATCHES:
            raise FewvitError(
                f"Option size={self.size} makes {count:,} patches at a stride of {stride}, over "
                f"the limit of {MAX_PATCHES:,}. Lower size, or raise patch or stride."
            )

    def require_square(self) -> None:
        if self.size.height != self.size.width:
            raise FewvitError(f"Quarter turns need a square size, not {self.size}.")

    def for_other(self, backbone: str | None) -> dict[str, Any]:
        """Return the settings of a copy of this backbone, or of another with the same input."""
        backbone = backbone or self.backbone
        shared = BACKBONE_SETTINGS if backbone == self.backbone else ("size", "fit")
        return {name: getattr(self, name) for name in (*shared, "seed")} | {"backbone": backbone}

    def to_json(self) -> dict[str, Any]:
        return {k: str(v) if isinstance(v, Size | Span) else v for k, v in vars(self).items()}


SETTING_NAMES = frozenset(entry.name for entry in fields(Settings))
BACKBONE_SETTINGS = ("backbone", "size", "fit", "depth", "stride", "last_block", "width", "patch")
TRAINING_SETTINGS = SETTING_NAMES - {*BACKBONE_SETTINGS, "seed"}  # Nothing else reads these.


def resolve(suggested: Mapping[str, Any], *chosen: Mapping[str, Any]) -> Settings:
    """Lay the user's choices, in order, over a head's suggestions."""
    merged: dict[str, Any] = {}
    for layer in (suggested, *chosen):
        if "episodes" in layer and layer.get("minutes") is not None:
            raise FewvitError("Give the budget as --episodes or as --minutes, not both.")
        merged |= {"minutes": None, **layer} if "episodes" in layer else layer
    return Settings.parse(SCRATCH_BACKBONES.get(str(merged.get("backbone")), {}) | merged)


def recipe_files() -> dict[str, Path]:
    folder = Path(str(resources.files("fewvit_episodes"))) / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_recipe(recipe: PathLike) -> dict[str, Any]:
    """Return a recipe's keys: `description`, `head`, and any settings and head options."""
    built_in = recipe_files()
    path = built_in.get(str(recipe), Path(recipe))
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a long name)
        raise FewvitError(f"No recipe or file {str(recipe)!r}. {suggest(str(recipe), built_in)}")
    try:
        return tomllib.loads(read_up_to(path, megabytes=1).decode("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise FewvitError(f"Cannot read the recipe {path}: {cause_of(error)}") from None
