"""A bound on the pixels that this process holds decoded, whatever its threads are doing."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fewvit.images.decoding import MAX_PIXELS, count_pixels
from fewvit.images.sources import Crop, ImageLike, path_of
from fewvit.options import whole_number

M_MMAP_THRESHOLD = -3  # As malloc.h numbers it.
RETURNED_FROM = 2**21  # Bytes. A block of this size goes back to the system when it is freed.


class Budget:
    """Images share it. One that is too large for that has a turn of its own, beside them."""

    def __init__(self, pixels: int) -> None:
        self.pixels, self._held = pixels, 0
        self._freed, self._oversized = threading.Condition(), threading.Lock()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        if pixels > self.pixels:
            with self._oversized:
                yield
            return
        with self._freed:
            self._freed.wait_for(lambda: not self._held or self._held + pixels <= self.pixels)
            self._held += pixels
        try:
            yield
        finally:
            with self._freed:
                self._held -= pixels
                self._freed.notify_all()


_budget = Budget(MAX_PIXELS)


def limit_decoding(pixels: int) -> None:
    """Let this process decode only so many pixels at once, and one larger image beside them."""
    _budget.pixels = whole_number("pixels", pixels, 1)
    if platform.libc_ver()[0] == "glibc":  # Each thread would keep the memory of its largest image.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, RETURNED_FROM)


@contextmanager
def room_for(image: ImageLike, at_least: int) -> Iterator[None]:
    """Wait until an image may be decoded. Let go of its pixels before the block ends."""
    if isinstance(image, Crop):  # Its whole scene is decoded, perhaps at full size.
        pixels = count_pixels(image.file, at_least=MAX_PIXELS)
    else:
        is_encoded = isinstance(image, bytes) or path_of(image) is not None
        pixels = count_pixels(image, at_least) if is_encoded else 0
    with _budget.holding(pixels):
        yield
