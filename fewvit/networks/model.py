"""A backbone and a head, and the folder that stores them."""

from __future__ import annotations

import copy
import hashlib
import inspect
import json
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from fewvit.arrays import unit
from fewvit.datasets.inputs import gather, stream
from fewvit.encoders.cache import digest
from fewvit.encoders.encoder import MAIN, Encoder
from fewvit.encoders.ensemble import Embedded, Ensemble, all_readable, vectors_of
from fewvit.errors import MALFORMED, FewvitError, first_line, require_format
from fewvit.files import PathLike, open_ordinary, read_up_to, write_whole
from fewvit.heads import calls, registry
from fewvit.heads.contract import Head
from fewvit.heads.fitter import Saved
from fewvit.heads.records import Reading, Shape
from fewvit.heads.registry import HeadLike, HeadSpec, fault_in_head
from fewvit.images.levels import EACH, Levels, Scale, scale_from_json
from fewvit.images.resizing import Preprocess
from fewvit.images.sources import Box, ImageLike
from fewvit.networks.devices import choose_device, torch_engine
from fewvit.options import whole_number
from fewvit.outputs import claim_folder, is_json_of_kind
from fewvit.results import (
    Prediction,
    Thumbnails,
    altered,
    illustrated,
    of_each_frame,
    only_answer,
    read_out,
)
from fewvit.settings import BACKBONE_SETTINGS, Settings
from fewvit.tensors import hash_tensors, pack_tensors

if TYPE_CHECKING:
    from fewvit.networks.backbone import Backbone

FORMAT = 1
MANIFEST = "model.json"
MANIFEST_MEGABYTES = 256
MARK = "fewvit model"
TOKENS_A_BATCH = {"cpu": 2048, "gpu": 32768}


class Model(nn.Module):
    """What `fewvit.train` returns and `Model.load` opens."""

    def __init__(
        self,
        settings: Settings,
        spec: HeadSpec,
        labels: list[str],
        backbone: Backbone,
        head: Head | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.spec, self.labels = settings, spec, labels
        self.backbone = backbone
        self.shape = Shape(backbone.width, backbone.grid)
        self.head: Head = spec.create(labels, self.shape, settings.seed) if head is None else head
        self.levels: Scale = None  # Of the deep images that it is for.
        self.trained_on: list[str] = []  # The start of each training image's content hash.
        self.earlier_labels: list[str] = []  # Other labels, of the models that it started from.
        self.summary: dict[str, Any] = {}  # How training went.
        self.asked: dict[str, Any] | None = None  # What training was given, for `--resume`.
        self.eval()

    @classmethod
    def load(cls, path: PathLike, *, head: HeadLike = None, device: str = "auto") -> Model:
        """Open a model folder. `head` supplies the class of a head that is not installed."""
        supplied = None if head is None else registry.find(head)
        folder, target = Path(path), choose_device(device)
        if not is_model(folder):
            raise FewvitError(
                f"{folder} is not a finished fewvit model: it has no {MANIFEST} of fewvit's. "
                "Make one with episode-train, adding --resume if that was interrupted."
            )
        try:
            manifest = json.loads(read_up_to(folder / MANIFEST, MANIFEST_MEGABYTES))
            require_format(manifest.get("format"), FORMAT, folder)
            registry.require_among(supplied, [manifest["head"]["name"]], folder)
            with open_ordinary(folder / _weights_name(manifest["sha256"])) as file:
                return unpack(Saved(manifest, file.read())).to(target)
        except MALFORMED as error:
            if fault_in_head(error):
                raise
            raise FewvitError(
                f"The model {folder} is damaged ({first_line(error)}). Restore it or train again."
            ) from error

    def save(self, path: PathLike, *, force: bool = False) -> None:
        with claim_folder(path, force, is_model) as output:
            write_model(self, output.path)

    def embed(self, images: ImageLike | Iterable[ImageLike]) -> np.ndarray:
        """Return one vector an image: (images, width)."""
        return vectors_of(all_readable(list(self.ensemble().embed(gather(images)))))

    def predict(self, image: ImageLike, *, top: int = 5) -> Prediction:
        """Name one image, if the head has classes of its own."""
        return only_answer(self.predict_many, image, "predict", top=top)

    def predict_many(
        self, images: ImageLike | Iterable[ImageLike], *, top: int = 5, every: float | None = None
    ) -> Iterator[Prediction]:
        """Yield an answer for each image, folder's image or video's frame, as an index does."""
        top = whole_number("top", top, 1)
        self.require_reader()
        ensemble = self.ensemble(cached=False)

        def answers(some: Iterable[ImageLike]) -> Iterator[Prediction]:
            return (self.answer(result, top) for result in ensemble.embed(some, keep=False))

        yield from of_each_frame(answers, stream(images), every, Prediction)

    def forward(self, pixels: Tensor) -> Tensor:
        return calls.embed(self.head, self.backbone(pixels), len(pixels))

    @property
    def preprocess(self) -> Preprocess:
        return Preprocess(self.settings.size, self.settings.fit, self.levels)

    @property
    def learned_levels(self) -> Levels | None:
        """Those that its training used, which later photos should keep to."""
        return self.levels if self.trained_on and isinstance(self.levels, Levels) else None

    @property
    def device(self) -> torch.device:
        return self.backbone.mean.device

    @property
    def batch_size(self) -> int:
        """How many images to embed at once. On a CPU, more would spill its cache."""
        tokens = max(32, self.shape.grid[0] * self.shape.grid[1])
        return max(2, TOKENS_A_BATCH["cpu" if self.device.type == "cpu" else "gpu"] // tokens)

    def blank_pixels(self) -> Tensor:
        return torch.zeros(1, *self.settings.size, 3, dtype=torch.uint8, device=self.device)

    @torch.no_grad()
    def blank_vector(self) -> Tensor:
        return self(self.blank_pixels())[0]

    def with_head(self, spec: HeadSpec, head: Head) -> Model:
        """Return a model with the same backbone and past, which embeds with another head."""
        other = Model(self.settings, spec, self.labels, self.backbone, head)
        other.trained_on, other.earlier_labels = self.trained_on, self.earlier_labels
        other.summary, other.levels = self.summary, self.levels
        return other.to(self.device)

    def with_levels(self, levels: Scale) -> Model:
        """Return a model that shares all else with this one."""
        other = copy.copy(self)
        other.levels = levels
        return other

    def encoder(self, name: str = MAIN, **rest: Any) -> Encoder:
        revision = self.backbone.architecture.get("revision")
        return Encoder(name, self.settings.backbone, revision, self.preprocess, **rest)

    def ensemble(self, cached: bool = True, turns: int = 1) -> Ensemble:
        """Embed in torch. Unless the vectors will be `cached`, the weights need no hashing.

        With more `turns`, an image's vector is followed by those of its quarter turns.
        """

        def embed(images: Tensor) -> list[Tensor]:
            return [torch.cat([self(images.rot90(k, (1, 2))) for k in range(turns)], dim=1)]

        key = digest(self.fingerprint(), turns) if cached else ""
        engine = torch_engine(embed, self.device, self.device.type != "cpu", key, self.batch_size)
        return Ensemble([self.encoder()], {MAIN: engine})

    @torch.no_grad()
    def embeds_class_token(self, head: Head) -> bool:
        """Whether a head would pass the backbone's own embedding on untouched."""
        tokens = self.backbone(self.blank_pixels())
        return head.embed(tokens) is tokens.cls

    @torch.no_grad()
    def begins_with_pooled_output(self) -> bool:
        """Whether the head's embedding starts with the backbone's own, at any length."""
        pooled = self.backbone(self.blank_pixels()).cls[0]
        start = self.blank_vector()[: len(pooled)]
        return len(start) == len(pooled) and bool(unit(start) @ unit(pooled) > 0.9999)

    def fingerprint(self) -> str:
        """Hash all that decides an embedding. Heads that embed as the class token share one."""
        settings = self.settings.to_json()
        parts = [
            [settings[name] for name in BACKBONE_SETTINGS],
            self.backbone.architecture,
            hash_tensors(self.backbone.state_dict()),
        ]
        if calls.overrides(self.head, "embed") and not self.embeds_class_token(self.head):
            owners = [kind for kind in type(self.head).__mro__ if issubclass(kind, Head)]
            try:
                code = [inspect.getsource(inspect.getmodule(kind) or kind) for kind in owners]
            except (OSError, TypeError):  # Typed at a prompt, so it may change unseen.
                code = [uuid.uuid4().hex]
            parts += [asdict(self.spec), code, hash_tensors(self.head.state_dict())]
        return digest(*parts)

    @torch.no_grad()
    def reading(self) -> Reading | None:
        """Return what the head reads in a blank image, which shows its positions and symbols."""
        return calls.decode(self.head, self.blank_vector()[None])

    def require_reader(self) -> Reading:
        if (reading := self.reading()) is None:
            raise FewvitError(
                f"A {self.spec.name} model has no classes of its own: it compares photos with "
                "enrolled ones. Run `fewvit index build DATA --model MODEL --out INDEX`, and use "
                "the index."
            )
        return reading

    @torch.no_grad()
    def maps(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        """Show where the backbone and the head look in one image: titled (rows, columns) maps."""
        tokens = self.backbone(torch.from_numpy(pixels[None]).to(self.device))
        focus = tokens.focus()
        maps = {} if focus is None else {"Attention": focus.unflatten(1, tokens.grid)}
        return {k: v[0].cpu().numpy() for k, v in (maps | self.head.regions(tokens)).items()}

    @torch.no_grad()
    def answer(self, result: Embedded, top: int) -> Prediction:
        if result.error:
            return Prediction(path=result.path, error=result.error)
        reading = self.head.decode(torch.tensor(result.vectors, device=self.device))
        assert reading is not None
        logits = reading.logits[0].float().cpu().numpy()
        prediction = read_out(logits, reading.symbols, top, result.path)
        box = Box.parse(result.box) if result.box else None
        return illustrated(altered(prediction, box=box), Thumbnails(result.thumbnail))


def untrained(
    settings: Settings, spec: HeadSpec, labels: Iterable[str] = (), chosen: Collection[str] = ()
) -> Model:
    """Make a model. The settings that the user has `chosen` must apply to its backbone."""
    from fewvit.networks.sources import create_backbone

    return Model(settings, spec, sorted(set(labels)), create_backbone(settings, chosen))


def pack(model: Model, whole: bool) -> Saved:
    """Unless `whole`, an untouched hub backbone is only named."""
    pinned = None if whole else model.backbone.pinned
    weights = pack_tensors((model.head if pinned else model).state_dict())
    manifest = {
        "kind": MARK,
        "format": FORMAT,
        "sha256": hashlib.sha256(weights).hexdigest(),
        "pinned": pinned,
        "head": asdict(model.spec),
        "settings": model.settings.to_json(),
        "architecture": model.backbone.architecture,
        "summary": model.summary,
        "labels": model.labels,
        "trained_on": model.trained_on,
        "earlier_labels": model.earlier_labels,
        "asked": model.asked,
        "levels": model.levels,
        "shared": model.backbone.shared,
    }
    return Saved(manifest, weights)


def unpack(saved: Saved) -> Model:
    from fewvit.networks.sources import create_backbone, empty_backbone

    manifest, weights = saved
    if hashlib.sha256(weights).hexdigest() != manifest["sha256"]:
        raise ValueError("its weights do not match their checksum")
    _require_types(manifest)
    settings, spec = Settings.parse(manifest["settings"]), HeadSpec(**manifest["head"])
    spec.plugin()
    if pinned := manifest["pinned"]:
        backbone = create_backbone(settings, revision=manifest["architecture"].get("revision"))
        if backbone.pinned != pinned:
            raise FewvitError(
                f"The pretrained weights of {settings.backbone} have changed since this index was "
                "built. Restore them, or build the index again."
            )
    else:
        backbone = empty_backbone(settings, manifest["architecture"])
    if manifest.get("shared"):
        backbone.drop_trunk(manifest["shared"])
    model = Model(settings, spec, manifest["labels"], backbone)
    calls.load_weights(model.head if pinned else model, safetensors.torch.load(weights), spec)
    model.trained_on, model.summary = manifest["trained_on"], manifest["summary"]
    model.asked, model.earlier_labels = manifest.get("asked"), manifest.get("earlier_labels", [])
    model.levels = scale_from_json(manifest.get("levels", EACH))
    return model


def _require_types(manifest: dict[str, Any]) -> None:
    """The other keys fail as they are read. These would only when they are used."""
    for key in ("labels", "trained_on", "earlier_labels"):
        texts = manifest.get(key, [])
        if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
            raise TypeError(f"its {key} are not a list of text")
    for key in ("summary", "asked"):
        if not isinstance(manifest.get(key) or {}, dict):
            raise TypeError(f"its {key} is not an object")


def is_model(folder: Path) -> bool:
    return is_json_of_kind(folder / MANIFEST, MARK)


def write_model(model: Model, folder: Path) -> None:
    """Write weights under a new name and then the manifest, so that the change is one step."""
    manifest, weights = pack(model, whole=True)
    name = _weights_name(manifest["sha256"])
    write_whole(folder / name, weights)
    write_whole(folder / MANIFEST, json.dumps(manifest, indent=1, ensure_ascii=False).encode())
    for old in folder.glob(f"weights-{'[0-9a-f]' * 12}.safetensors"):
        if old.name != name:
            with suppress(PermissionError):  # On Windows it may be open. The next save takes it.
                old.unlink()


def _weights_name(sha256: str) -> str:
    return f"weights-{sha256[:12]}.safetensors"
