"""A backbone and a head, and the folder that stores them."""

from __future__ import annotations

import hashlib
import inspect
import json
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from fewvit.datasets.inputs import gather, stream
from fewvit.encoders.cache import digest
from fewvit.encoders.embedding import Embedded, all_readable, embed, vectors_of
from fewvit.encoders.ensemble import Embedder, EmbedderSpec
from fewvit.errors import MALFORMED, FewvitError, first_line, require_format
from fewvit.files import PathLike, open_ordinary, read_up_to, write_whole
from fewvit.heads import calls, registry
from fewvit.heads.contract import Head
from fewvit.heads.records import Reading, Shape
from fewvit.heads.registry import HeadSpec, fault_in_head
from fewvit.images.resizing import Preprocess
from fewvit.images.sources import ImageLike
from fewvit.networks.devices import autocast, choose_device, half_precision
from fewvit.options import whole_number
from fewvit.outputs import claim_folder, is_json_of_kind
from fewvit.results import Prediction, Thumbnails, illustrated, predict_one, read_out
from fewvit.settings import BACKBONE_SETTINGS, Settings
from fewvit.tensors import hash_tensors, pack_tensors

if TYPE_CHECKING:
    from fewvit.networks.backbone import Backbone
    from fewvit.networks.branch import Branch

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
        self._branch: Branch | None = None  # In an index that was tuned.
        self.trained_on: list[str] = []  # The start of each training image's content hash.
        self._tuned_on: list[str] = []  # Those of them that only the branch has seen.
        self._earlier_labels: list[str] = []  # Other labels, of the models that it started from.
        self.summary: dict[str, Any] = {}  # How training went.
        self._asked: dict[str, Any] | None = None  # What training was given, for `--resume`.
        self.eval()

    @classmethod
    def load(
        cls, path: PathLike, *, head: str | type[Head] | None = None, device: str = "auto"
    ) -> Model:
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
                return unpack(manifest, file.read()).to(target)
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
        return vectors_of(all_readable(list(embed(embedder_of(self), gather(images)))))

    def predict(self, image: ImageLike, *, top: int = 5) -> Prediction:
        """Name one image, if the head has classes of its own."""
        return predict_one(self.predict_many, image, top)

    def predict_many(
        self, images: ImageLike | Iterable[ImageLike], *, top: int = 5
    ) -> Iterator[Prediction]:
        """Yield an answer for each image or folder's image. An unreadable one has an `error`."""
        top = whole_number("top", top, 1)
        require_reader(self)
        for result in embed(embedder_of(self, cached=False), stream(images), keep=False):
            yield answer(self, result, top)

    def forward(self, pixels: Tensor) -> Tensor:
        tokens = self.backbone(pixels)
        vectors = calls.embed(self.head, tokens, len(pixels))
        if self._branch is None:
            return vectors
        return torch.cat([vectors.float(), self._branch(pixels, tokens)], dim=1)


def untrained(
    settings: Settings, spec: HeadSpec, labels: Iterable[str] = (), chosen: Collection[str] = ()
) -> Model:
    """Make a model. The settings that the user has `chosen` must apply to its backbone."""
    from fewvit.networks.sources import create_backbone

    return Model(settings, spec, sorted(set(labels)), create_backbone(settings, chosen))


def with_head(model: Model, spec: HeadSpec, head: Head) -> Model:
    """Return a model of the same backbone, which embeds with another head."""
    if model._branch:
        raise FewvitError(
            f"The head {spec.name} embeds in its own way, which a tuned model cannot. Give "
            "--backbone or --recipe too."
        )
    return _relative(model, spec, head).to(device_of(model))


def _relative(model: Model, spec: HeadSpec, head: Head) -> Model:
    """Return a model with the same backbone and the same past, and no branch."""
    other = Model(model.settings, spec, model.labels, model.backbone, head)
    other.trained_on, other._earlier_labels = model.trained_on, model._earlier_labels
    other.summary = model.summary
    return other


def with_branch(model: Model, branch: Branch, trained_on: Iterable[str]) -> Model:
    """Return a model that embeds with a tuned branch too. The given one stays as it is."""
    joined = _relative(model, model.spec, model.head)
    joined._branch = branch.to(device_of(model))
    joined.trained_on = sorted({*model.trained_on, *trained_on})
    joined._tuned_on = sorted(set(joined.trained_on).difference(model.trained_on))
    return joined


def without_branch(model: Model) -> Model:
    bare = _relative(model, model.spec, model.head)
    bare.trained_on = sorted(set(model.trained_on).difference(model._tuned_on))
    return bare


def with_hashes(tuned: Model, aliases: Mapping[str, str]) -> Model:
    """Return a tuned model that names the photos of its tuning by other short hashes."""
    assert tuned._branch
    photos = [aliases.get(content, content) for content in tuned._tuned_on]
    return with_branch(without_branch(tuned), tuned._branch, photos)


def branch_alone(branch: Branch) -> Model:
    """Return a model that gives only a branch's part of the embedding. It must share no blocks."""
    spec = HeadSpec("branch", "fewvit", {"length": branch.weight})
    return Model(branch.settings, spec, [], branch.backbone, branch.head)


def device_of(model: Model) -> torch.device:
    return model.backbone.mean.device


def preprocess_of(model: Model) -> Preprocess:
    return Preprocess(model.settings.size, model.settings.fit)


def blank_pixels(model: Model, count: int = 1) -> Tensor:
    return torch.zeros(count, *model.settings.size, 3, dtype=torch.uint8, device=device_of(model))


def batch_size(model: Model) -> int:
    """Return how many images to embed at once. On a CPU, more would spill its cache."""
    tokens = max(32, model.shape.grid[0] * model.shape.grid[1])
    return max(2, TOKENS_A_BATCH["cpu" if device_of(model).type == "cpu" else "gpu"] // tokens)


def embedder_of(model: Model, cached: bool = True) -> Embedder:
    """Embed in torch. Unless the vectors will be `cached`, the weights need no hashing."""
    device = device_of(model)

    @torch.no_grad()
    def run(pixels: np.ndarray) -> np.ndarray:
        with autocast(device, enabled=device.type != "cpu"):
            return model(torch.from_numpy(pixels).to(device)).float().cpu().numpy().copy()

    precision = "fp32" if device.type == "cpu" else str(half_precision(device))
    weights = fingerprint(model) if cached else ""
    spec = EmbedderSpec(weights, preprocess_of(model), precision, device.type)
    return Embedder(run, spec, batch_size(model))


@torch.no_grad()
def begins_with_pooled_output(model: Model) -> bool:
    """Whether the head's embedding starts with the backbone's own, at any length."""
    tokens = model.backbone(blank_pixels(model))
    start = model.head.embed(tokens)[:, : model.shape.width]
    return (
        start.shape == tokens.cls.shape
        and torch.cosine_similarity(start, tokens.cls).item() > 0.9999
    )


@torch.no_grad()
def embeds_class_token(model: Model, head: Head) -> bool:
    """Whether a head would pass the backbone's own embedding on untouched."""
    tokens = model.backbone(blank_pixels(model))
    return head.embed(tokens) is tokens.cls


@torch.no_grad()
def fingerprint(model: Model) -> str:
    """Hash all that decides an embedding. Heads that embed as the class token share one."""
    settings = model.settings.to_json()
    parts = [
        [settings[name] for name in BACKBONE_SETTINGS],
        model.backbone.architecture,
        hash_tensors(model.backbone.state_dict()),
    ]
    if not embeds_class_token(model, model.head):
        owners = [kind for kind in type(model.head).__mro__ if issubclass(kind, Head)]
        try:
            code = [inspect.getsource(inspect.getmodule(kind) or kind) for kind in owners]
        except (OSError, TypeError):  # Typed at a prompt, so it may change unseen.
            code = [uuid.uuid4().hex]
        parts += [asdict(model.spec), code, hash_tensors(model.head.state_dict())]
    if model._branch:
        parts += [model._branch.describe(), hash_tensors(model._branch.state_dict())]
    return digest(*parts)


@torch.no_grad()
def require_reader(model: Model) -> Reading:
    """Return what the head reads in a blank image, which shows its positions and symbols."""
    if (reading := calls.decode(model.head, model(blank_pixels(model)))) is None:
        raise FewvitError(
            f"A {model.spec.name} model has no classes of its own: it compares photos "
            "with enrolled "
            "ones. Run `fewvit index build DATA --model MODEL --out INDEX`, and use the index."
        )
    return reading


@torch.no_grad()
def answer(model: Model, result: Embedded, top: int) -> Prediction:
    if result.error:
        return Prediction(path=result.path, error=result.error)
    reading = model.head.decode(torch.tensor(result.vector[None], device=device_of(model)))
    assert reading is not None
    logits = reading.logits[0].float().cpu().numpy()
    prediction = read_out(logits, reading.symbols, top, result.path)
    return illustrated(prediction, Thumbnails(result.thumbnail))


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], spec: HeadSpec) -> None:
    for prefix, part in module.named_modules():
        if isinstance(part, Head) and calls.overrides(part, "prepare"):
            _make_room(part, f"{prefix}." if prefix else "", tensors)
    try:
        module.load_state_dict(tensors)
    except RuntimeError as error:
        raise FewvitError(
            f"The saved weights do not fit the head {spec.name!r} as it is now. Use the version of "
            f"{spec.provider} that they were made with. ({' '.join(str(error).split())[:300]})"
        ) from None


def _make_room(head: Head, prefix: str, tensors: Mapping[str, Tensor]) -> None:
    """`prepare` may have added buffers, or sized them by the base classes."""
    for key, saved in tensors.items():
        name = key.removeprefix(prefix)
        if key.startswith(prefix) and "." not in name and name not in dict(head.named_parameters()):
            head.register_buffer(name, torch.empty_like(saved))


def pack(model: Model, whole: bool) -> tuple[dict[str, Any], bytes]:
    """Return a manifest and weights. Unless `whole`, an untouched hub backbone is only named."""
    pinned = None if whole else model.backbone.pinned
    weights = pack_tensors(_stored_part(model, pinned).state_dict())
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
        "tuned_on": model._tuned_on,
        "earlier_labels": model._earlier_labels,
        "asked": model._asked,
        "branch": model._branch.describe() if model._branch else None,
    }
    return manifest, weights


def unpack(manifest: dict[str, Any], weights: bytes) -> Model:
    from fewvit.networks.branch import Branch
    from fewvit.networks.sources import create_backbone, empty_backbone

    if hashlib.sha256(weights).hexdigest() != manifest["sha256"]:
        raise ValueError("its weights do not match their checksum")
    _require_types(manifest)
    settings, spec = Settings.parse(manifest["settings"]), HeadSpec(**manifest["head"])
    spec.plugin()
    if pinned := manifest["pinned"]:
        backbone = create_backbone(settings)
        if backbone.pinned != pinned:
            raise FewvitError(
                f"The pretrained weights of {settings.backbone} have changed since this index was "
                "built. Restore them, or build the index again."
            )
    else:
        backbone = empty_backbone(settings, manifest["architecture"])
    model = Model(settings, spec, manifest["labels"], backbone)
    model._branch = Branch.empty(manifest["branch"]) if manifest.get("branch") else None
    load_weights(_stored_part(model, pinned), safetensors.torch.load(weights), spec)
    model.trained_on, model.summary = manifest["trained_on"], manifest["summary"]
    model._asked, model._tuned_on = manifest.get("asked"), manifest.get("tuned_on", [])
    model._earlier_labels = manifest.get("earlier_labels", [])
    return model


def _require_types(manifest: dict[str, Any]) -> None:
    """The other keys fail as they are read. These would only when they are used."""
    for key in ("labels", "trained_on", "tuned_on", "earlier_labels"):
        texts = manifest.get(key, [])
        if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
            raise TypeError(f"its {key} are not a list of text")
    for key in ("summary", "asked"):
        if not isinstance(manifest.get(key) or {}, dict):
            raise TypeError(f"its {key} is not an object")


def _stored_part(model: Model, pinned: str | None) -> nn.Module:
    if pinned and model._branch:
        return nn.ModuleDict({"head": model.head, "_branch": model._branch})
    return model.head if pinned else model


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
