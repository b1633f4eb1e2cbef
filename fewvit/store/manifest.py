"""What an index says of itself, as one checksummed JSON value."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal

from fewvit.calibration.calibration import ENGINE_SLACK, Calibration, Rates
from fewvit.calibration.estimate import Estimate
from fewvit.encoders.encoder import Encoder
from fewvit.encoders.finder import Finder
from fewvit.encoders.inspector import Inspector
from fewvit.heads.memory import Scoring
from fewvit.images.levels import Scale
from fewvit.images.views import ANY_ANGLE_VIEWS
from fewvit.store.schema import ClassRow

FINDER_STEPS = 600
Rule = Literal["mean", "each"]  # A class's references: its photos' mean, or one for each photo.


@dataclass(frozen=True)
class Tuning:
    """What `--tune` found. The figures are null if no photo could be held out."""

    photos: int  # That the weights were tuned on, or 0 if tuning was left out.
    share: float  # Of the tuned embedding, beside the untuned one.
    before: float | None  # The accuracy to expect.
    after: float | None
    held_out: int


@dataclass(frozen=True)
class PileUse:
    """What the last fit made of the unlabelled photos."""

    photos: int  # That it learned from, or 0 if the pile was left out.
    did_harm: bool = False  # Whether held-out photos fared worse with it.


@dataclass(frozen=True)
class Build:
    """What `index build` chose. Only a rebuild changes it."""

    id: str  # The same only for builds whose vectors are interchangeable.
    head: str
    encoders: list[Encoder]  # The main one first.
    thumbnails: bool = True
    keep_photos: bool = False
    extra_views: int = 0  # Of each enrolled photo.
    text_tower: str | None = None  # Under `--names`: its hub name or folder.
    tune_backbone: str | None = None  # What the recipe gave, for a later `rebuild --tune`.
    detect: bool = True  # Whether it learns a finder from any scenes.
    finder_steps: int = FINDER_STEPS
    inspector: Inspector | None = None

    @property
    def any_angle(self) -> bool:
        return self.extra_views == ANY_ANGLE_VIEWS

    @property
    def levels(self) -> Scale:
        return self.encoders[0].preprocess.levels

    @property
    def dimensions(self) -> int:
        return sum(encoder.width for encoder in self.encoders)

    @property
    def slack(self) -> float:
        """What "unknown" allows for. Beside an fp32 graph, engines differ only by rounding."""
        return ENGINE_SLACK * any(encoder.precision != "fp32" for encoder in self.encoders)

    @cached_property
    def columns(self) -> dict[str, slice]:
        """Where each encoder's part lies in the ensemble's vector."""
        ends = accumulate(encoder.width for encoder in self.encoders)
        return {
            e.name: slice(end - e.width, end) for e, end in zip(self.encoders, ends, strict=True)
        }


@dataclass(frozen=True)
class Fit:
    """The memory, apart from its arrays."""

    id: str
    metric: Literal["euclidean", "cosine", "dot"]
    scale: float
    normalize: bool
    width: int
    rule: Rule | None = None  # Set when search is compressed.
    edits: int = 0  # Since the fit. Only a compressed index has any.
    names_weight: float = 0.0
    scoring: Scoring = "memory"


@dataclass(frozen=True)
class Ledger:
    """What the file must hold. A checksum shows a changed row, and this shows a lost one."""

    rows: dict[str, int] = field(default_factory=dict)  # By table, and examples by role.
    last_ids: dict[str, int] = field(default_factory=dict)  # So that no id is used twice.
    blobs: dict[str, list[str]] = field(default_factory=dict)  # The SHA-256 of each part.


@dataclass(frozen=True)
class Manifest:
    build: Build
    fit: Fit | None = None  # None while there are no classes.
    calibration: Calibration = Calibration()
    rates: Rates | None = None  # As asked of `index calibrate`.
    ledger: Ledger = field(default_factory=Ledger)
    estimate: Estimate | None = None
    estimated: bool = False  # An older file has no estimate only because none was tried.
    near_copies: int = 0  # The photos that folds took for repeats of another.
    given_away: bool = False  # Whether backgrounds alone tell the classes apart.
    pile: PileUse | None = None  # None without unlabelled photos.
    tuning: Tuning | None = None
    last_built: int = 0  # The id of the last photo that came with the build.
    finder: Finder | None = None
    limits: dict[str, float] = field(default_factory=dict)  # If it inspects, by class id.

    def limit_of(self, class_id: int) -> float | None:
        """Return how far a good part may lie from a class's patches, if that is known."""
        return self.limits.get(str(class_id))

    def threshold_of(self, winner: ClassRow) -> float | None:
        """Return the familiarity below which a photo that this class wins is unknown."""
        if self.build.inspector:
            return self.calibration.threshold if self.limit_of(winner.id) else None
        # Enrolled photos say nothing of a class that has none.
        is_tested = winner.photos or self.calibration.kind == "separate"
        return self.calibration.threshold if is_tested else None

    @property
    def classes(self) -> int:
        """How many can be an answer."""
        return sum(self.ledger.rows.get(kind, 0) for kind in ("classes", "names only"))

    @property
    def rule(self) -> Rule | None:
        return self.fit.rule if self.fit else None

    @property
    def scoring(self) -> Scoring:
        return self.fit.scoring if self.fit else "memory"

    @property
    def names_weight(self) -> float | None:
        """None if the index was built without `--names`."""
        if not self.build.text_tower:
            return None
        return self.fit.names_weight if self.fit else 0.0

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Manifest":
        encoders = list(map(Encoder.from_json, stored["build"]["encoders"]))
        inspector = (found := stored["build"].get("inspector")) and Inspector(**found)
        build = Build(**stored["build"] | {"encoders": encoders, "inspector": inspector})
        parts: dict[str, Any] = {"build": build}
        kinds = {"fit": Fit, "calibration": Calibration, "rates": Rates, "ledger": Ledger}
        kinds |= {"estimate": Estimate, "pile": PileUse, "tuning": Tuning}
        for key, kind in kinds.items():
            parts[key] = stored.get(key) and kind(**stored[key])
        parts["finder"] = stored.get("finder") and Finder.from_json(**stored["finder"])
        return cls(**stored | parts)
