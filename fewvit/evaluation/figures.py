"""Charts as PNG files, which hold users' text and say which command drew them."""

import io
import warnings
from pathlib import Path
from typing import Any

from PIL import Image

DPI = 90
WIDE_FONTS = ("Noto Sans CJK", "Arial Unicode", "Malgun Gothic", "Microsoft YaHei", "PingFang")


def plain_text() -> dict[str, Any]:
    """Return matplotlib's properties for text in any script, in which a dollar is a dollar."""
    from matplotlib import font_manager

    installed = sorted(font_manager.get_font_names())
    fonts = ["DejaVu Sans", *(name for name in installed if name.startswith(WIDE_FONTS))]
    return {"parse_math": False, "family": fonts}


def as_png(figure: Any, mark: str) -> bytes:
    stream = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A script that no installed font has.
        figure.savefig(stream, format="png", dpi=DPI, metadata={"Software": mark})
    return stream.getvalue()


def has_mark(mark: str, path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            return picture.info.get("Software") == mark
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
