"""The legend of a picture or a page, which names the ghosts and the colours of its overlays."""

import html
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from batchstudio.overlays.canvas import SceneLabel

_MIN_FONT_PIXELS, _LINES_IN_PICTURE = 10, 30
_STYLE = "position:fixed;left:8px;top:8px;z-index:10;font:13px/1.6 system-ui,sans-serif;color:#000"


def on_picture(picture: np.ndarray, labels: Iterable[SceneLabel]) -> np.ndarray:
    """Returns `[H, W, 3]` bytes with the labels in the upper left corner."""
    if not (entries := _entries(labels)):
        return picture
    image = Image.fromarray(picture)
    size = max(min(image.size) // _LINES_IN_PICTURE, _MIN_FONT_PIXELS)
    draw, font, gap = ImageDraw.Draw(image), ImageFont.load_default(size), size // 3
    for row, (text, rgb) in enumerate(entries):
        top = gap + row * (size + 3 * gap)
        draw.rectangle((gap, top, 3 * gap + font.getlength(text), top + size + 2 * gap), rgb)
        draw.text((2 * gap, top + gap // 2), text, (0, 0, 0), font)
    return np.array(image)


def on_page(page: str, labels: Iterable[SceneLabel]) -> str:
    """Returns an HTML page with the labels in the upper left corner."""
    if not (entries := _entries(labels)):
        return page
    rows = "".join(
        f'<div style="background:rgb{rgb};padding:0 .5em">{html.escape(text)}</div>'
        for text, rgb in entries
    )
    head, _, tail = page.rpartition("</body>")
    return f'{head}<div id="legend" style="{_STYLE}">{rows}</div></body>{tail}'


def _entries(labels: Iterable[SceneLabel]) -> list[tuple[str, tuple[int, ...]]]:
    found = ((each.text, tuple(round(255 * part) for part in each.rgb)) for each in labels)
    return list(dict.fromkeys(found))
