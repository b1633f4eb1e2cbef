"""The files of a transformers checkpoint, in a folder or on the hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fewvit.errors import MALFORMED, FewvitError, first_line, log
from fewvit.files import read_up_to

LARGE = 10**7  # Bytes. A download of this size is announced.


@dataclass(frozen=True)
class Checkpoint:
    name: str
    on_hub: bool

    @classmethod
    def named(cls, name: str) -> "Checkpoint | None":
        """Return None if the name can be neither a folder nor a repository."""
        if Path(name).is_dir():
            return cls(name, on_hub=False)
        is_repository = name.count("/") == 1 and not name.startswith((".", "/", "timm/"))
        return cls(name, on_hub=True) if is_repository else None

    def path(self, file: str) -> Path:
        return _download(self.name, file) if self.on_hub else Path(self.name, file)

    def json(self, file: str) -> dict[str, Any]:
        return json.loads(read_up_to(self.path(file), megabytes=16))

    def optional_json(self, file: str) -> dict[str, Any]:
        is_there = _hub_has(self.name, file) if self.on_hub else Path(self.name, file).exists()
        return self.json(file) if is_there else {}

    def tensors(self, without: tuple[str, ...] = ()) -> dict[str, Any]:
        """Read the weights, apart from those whose names begin so."""
        with safe_open(self.path("model.safetensors"), "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names if not name.startswith(without)}

    @contextmanager
    def loading(self, part: str, needs: str) -> Iterator[None]:
        try:
            yield
        except (*MALFORMED, SafetensorError) as error:
            raise FewvitError(
                f"Cannot load the {part} {self.name}, which needs {needs}: "
                f"{' '.join(str(error).split())[:300]}"
            ) from error


def _hub_has(repository: str, file: str) -> bool:
    """The cache remembers a missing file too. Offline, one that was never asked for is unknown."""
    import huggingface_hub as hub

    if (cached := hub.try_to_load_from_cache(repository, file)) is not None:
        return isinstance(cached, str)
    try:
        hub.hf_hub_download(repository, file)
    except hub.errors.LocalEntryNotFoundError:
        log.warning(
            f"The hub is out of reach, and {file} of {repository} is not in the cache. Taking the "
            f"usual values, which may be wrong. Run `hf download {repository}` to be sure."
        )
        return False
    except hub.errors.EntryNotFoundError:
        return False
    return True


def _download(repository: str, file: str) -> Path:
    """Return a hub file. A cached copy wins, so that nothing waits on the network."""
    import huggingface_hub as hub

    try:
        if isinstance(cached := hub.try_to_load_from_cache(repository, file), str):
            return Path(cached)
        if not hub.constants.HF_HUB_OFFLINE:
            size = hub.get_hf_file_metadata(hub.hf_hub_url(repository, file)).size or 0
            if size >= LARGE:
                log.info(f"Downloading {file} of {repository}, once: {size / 1e6:,.0f} MB.")
        return Path(hub.hf_hub_download(repository, file))
    except Exception as error:
        raise FewvitError(
            f"Cannot download the backbone {repository!r}: its {file} ({first_line(error)}). Check "
            f"the name and the network. To work offline, run `hf download {repository}` where "
            "there is a network, and copy that machine's Hugging Face cache ($HF_HOME) here. A new "
            "build also takes a downloaded folder as --backbone."
        ) from error
