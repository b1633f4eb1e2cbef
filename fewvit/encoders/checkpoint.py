"""The files of a transformers checkpoint, in a folder or at one revision of the hub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff
from safetensors import SafetensorError

from fewvit.errors import MALFORMED, FewvitError, first_line, log
from fewvit.files import explaining_writes, put_in_place, read_up_to
from fewvit.progress import progress_bar
from fewvit.threads import in_threads

# The models that the built-in recipes name. Any other is taken as it is when first used.
REVISIONS = {
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
}
WEIGHTS = "model.safetensors"
# How the names of the tensors begin that each tower does without.
TOWERS = {"vision": ("text_model.", "logit_"), "text": ("vision_model.", "logit_")}
PIECE = 2**23  # Bytes in one request, and the most that a cut costs.
RETRIES = 3


# A SigLIP config.json leaves out whatever equals these defaults of transformers.
SIGLIP_TOWER: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None  # None for a folder.

    @classmethod
    def named(cls, name: str, revision: str | None = None) -> "Checkpoint | None":
        """Return None if the name can be neither a folder nor a repository."""
        if Path(name).is_dir():
            return cls(name, None)
        if name.count("/") != 1 or name.startswith((".", "/", "timm/")):
            return None
        revision = revision or REVISIONS.get(name)
        return cls(name, revision or cls(name, "main").path("config.json").parent.name)

    def path(self, file: str) -> Path:
        """A cached copy wins, so that nothing waits on the network."""
        if self.revision is None:
            return Path(self.name, file)
        with self._downloading(file):
            cached = self._cached(file)
            return cached or Path(hub.hf_hub_download(self.name, file, revision=self.revision))

    def json(self, file: str) -> dict[str, Any]:
        return json.loads(read_up_to(self.path(file), megabytes=16))

    def optional_json(self, file: str) -> dict[str, Any]:
        """The cache remembers a missing file too. Offline, one that it never saw is unknown."""
        if self.revision is None:
            return self.json(file) if self.path(file).exists() else {}
        if hub.try_to_load_from_cache(self.name, file, revision=self.revision) is None:
            try:
                hub.hf_hub_download(self.name, file, revision=self.revision)
            except errors.LocalEntryNotFoundError:
                log.warning(
                    f"The hub is out of reach, and {file} of {self.name} is not in the cache. "
                    f"Taking the usual values. Run `{self._command}` to be sure."
                )
            except errors.EntryNotFoundError:
                pass
        return self.json(file) if self._cached(file) else {}

    def has_text_tower(self) -> bool:
        with self.loading("backbone", "a config.json"):
            return self.json("config.json").get("model_type") == "siglip"

    def weights(self, tower: str) -> Path:
        """Return a safetensors file with one tower's tensors. Only those are downloaded."""
        if self.revision is None or self._cached(WEIGHTS):
            return self.path(WEIGHTS)
        with self._downloading(WEIGHTS):
            folder = Path(constants.HF_ASSETS_CACHE, "fewvit", self.name, self.revision)
            if not (path := folder / f"{tower}.safetensors").exists():
                with explaining_writes(path):
                    folder.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(path.with_suffix(".lock")):
                    if not path.exists():  # Or another process has fetched it meanwhile.
                        self._download(tower, path)
        return path

    @contextmanager
    def loading(self, part: str, needs: str) -> Iterator[None]:
        try:
            yield
        except (*MALFORMED, SafetensorError) as error:
            raise FewvitError(
                f"Cannot load the {part} {self.name}, which needs {needs}: "
                f"{' '.join(str(error).split())[:300]}"
            ) from error

    @property
    def _command(self) -> str:
        return f"hf download {self.name} --revision {self.revision}"

    def _cached(self, file: str) -> Path | None:
        found = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def _download(self, tower: str, path: Path) -> None:
        """Copy the stretch that holds the tower, under a new header. It goes on where it ended."""
        base = 8 + int.from_bytes(self._bytes(0, 8), "little")
        header, start, end = _header_of(tower, json.loads(self._bytes(8, base)))
        partial, size = path.with_suffix(".partial"), end - start
        done = max(0, partial.stat().st_size - len(header)) if partial.exists() else 0
        done -= done % PIECE  # A kill may have torn the last one.
        log.info(f"Downloading the {tower} weights of {self.name}: {(size - done) / 1e6:,.0f} MB.")
        pieces = in_threads(
            lambda first: self._bytes(base + first, base + min(first + PIECE, end)),
            range(start + done, end, PIECE),
        )
        with progress_bar("Downloading", size, initial=done, unit="B", unit_scale=True) as bar:
            for piece in pieces:
                with explaining_writes(partial), partial.open("r+b" if done else "wb") as file:
                    file.write(header)
                    file.seek(len(header) + done)
                    done += file.write(piece)
                    file.flush()
                    os.fsync(file.fileno())
                bar.update(len(piece))
        put_in_place(partial, path)

    def _bytes(self, start: int, end: int) -> bytes:
        response = http_backoff(
            "GET",
            hub.hf_hub_url(self.name, WEIGHTS, revision=self.revision),
            headers=build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            max_retries=RETRIES,
        )
        hf_raise_for_status(response)
        if len(response.content) != end - start:
            raise OSError("the server did not send the part that was asked for")
        return response.content

    @contextmanager
    def _downloading(self, file: str) -> Iterator[None]:
        try:
            yield
        except FewvitError:
            raise
        except Exception as error:  # Each release of the hub's client has other kinds.
            raise FewvitError(
                f"Cannot download the backbone {self.name!r}: its {file} ({first_line(error)}). "
                "Check the name and the network, and run this again to go on. To work offline, "
                f"run `{self._command}` where there is a network, and copy that machine's "
                "Hugging Face cache ($HF_HOME) here. A new build also takes a downloaded folder as "
                "--backbone."
            ) from error


def _header_of(tower: str, header: dict[str, Any]) -> tuple[bytes, int, int]:
    """Return a header for the stretch of data that holds the tower, and where that lies."""
    spans = {name: entry["data_offsets"] for name, entry in header.items() if "dtype" in entry}
    wanted = [span for name, span in spans.items() if not name.startswith(TOWERS[tower])]
    start, end = min(wanted)[0], max(wanted)[1]
    inside = {
        name: header[name] | {"data_offsets": [first - start, last - start]}
        for name, (first, last) in spans.items()
        if start <= first and last <= end
    }
    text = json.dumps(inside).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, start, end
