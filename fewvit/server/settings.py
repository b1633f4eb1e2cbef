"""What a server was started with, and the limits that it keeps."""

from dataclasses import dataclass, field
from pathlib import Path

MEGABYTE = 2**20
PAGE = Path(__file__).with_name("page")


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 32 * MEGABYTE  # Of a request with images.
    json_bytes: int = MEGABYTE  # Of any other.
    held_bytes: int = 128 * MEGABYTE  # Of all the bodies in one queue.
    pixels: int = 65_000_000  # Of one JPEG.
    decoded_pixels: int = 25_000_000  # Of any one image, as it is decoded.
    shared_pixels: int = 4_000_000  # Decoded at once in a process. Larger images take turns.
    images: int = 64  # In one request.
    queue: int = 64  # Unfinished predictions, and as many edits.
    reads: int = 256  # Unfinished requests of any other kind.
    body_seconds: float = 60  # For a body to arrive.


@dataclass(frozen=True)
class Settings:
    index: Path
    read_only: bool = False
    collect: bool = False
    head: str | None = None
    device: str = "auto"
    token: str | None = field(default=None, repr=False)
    predict_token: str | None = field(default=None, repr=False)
    limits: Limits = Limits()
    cores: int = 1

    @property
    def needs_token(self) -> bool:
        return bool(self.token or self.predict_token)
