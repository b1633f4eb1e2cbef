"""Small pictures with captions, as HTML for a notebook. Every caption stays text."""

import base64
from collections.abc import Iterable
from html import escape
from typing import NamedTuple

from fewvit.data.example import printable
from fewvit.data.images import THUMBNAIL

ROW = "display:flex;flex-wrap:wrap;gap:12px;align-items:flex-start;margin:6px 0"
FRAME = f"width:{THUMBNAIL}px;height:{THUMBNAIL}px;object-fit:contain;background:#8882;margin:0"
CAPTION = f"width:{THUMBNAIL}px;font-size:12px;line-height:1.3;overflow-wrap:anywhere"
NOT_MATHS = "tex2jax_ignore mathjax_ignore"  # Or two prices in dollars would be typeset.


class Tile(NamedTuple):
    thumbnail: bytes | None
    caption: str


def card(title: str, tiles: Iterable[Tile], lines: Iterable[str]) -> str:
    pictures = "".join(map(_figure, tiles))
    notes = "".join(f"<div>{_text(line)}</div>" for line in lines)
    body = f'<b>{_text(title)}</b><div style="{ROW}">{pictures}</div>{notes}'
    return f'<div class="{NOT_MATHS}">{body}</div>'


def _figure(tile: Tile) -> str:
    picture = f'<div style="{FRAME}"></div>'
    if tile.thumbnail:
        source = f"data:image/jpeg;base64,{base64.b64encode(tile.thumbnail).decode()}"
        picture = f'<img src="{source}" alt="" style="{FRAME}">'
    return f'<div>{picture}<div style="{CAPTION}">{_text(tile.caption)}</div></div>'


def _text(text: str) -> str:
    return escape(printable(text))
