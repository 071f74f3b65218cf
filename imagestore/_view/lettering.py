"""Writing any text on a picture, with the fonts that this machine has."""

import contextlib
from functools import cache, lru_cache

from PIL import ImageDraw, ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_SIZE = 12
# Pillow's own font has little beyond ASCII. It looks for these among those of Linux, Windows and macOS.
_FALLBACKS = ("DejaVuSans.ttf", "segoeui.ttf", "Arial Unicode.ttf", "NotoSansCJK-Regular.ttc", "msyh.ttc", "malgun.ttf")


@cache
def _own_font() -> Font:
    return ImageFont.load_default(_SIZE)


@cache
def _fallback_fonts() -> list[Font]:
    fonts: list[Font] = []
    for name in _FALLBACKS:
        with contextlib.suppress(OSError, ImportError):
            fonts.append(ImageFont.truetype(name, _SIZE))
    return fonts


@lru_cache(4096)
def _has(font: Font, letter: str) -> bool:
    return letter.isascii() or bytes(font.getmask(letter)) != bytes(font.getmask("\U0010ffff"))


def _with_font(text: str) -> tuple[str, Font]:
    """The best font for a text. Letters that it lacks are spelled as escapes, so no two texts look alike."""
    if text.isascii():
        return text, _own_font()
    font = max([*_fallback_fonts(), _own_font()], key=lambda font: sum(_has(font, letter) for letter in text))
    return "".join(letter if _has(font, letter) else ascii(letter)[1:-1] for letter in text), font


def length(text: str) -> float:
    """How many pixels wide a text is."""
    text, font = _with_font(text)
    return float(font.getlength(text))


def write(draw: ImageDraw.ImageDraw, x: float, y: float, text: str, colour: str, room: float) -> float:
    """Write one line and return its width. A long one loses its middle, since ids differ at their ends."""
    text, font = _with_font(text)
    line, kept = text, min(len(text), int(room) // 3)
    while font.getlength(line) > room and kept > 0:
        kept -= 1
        line = f"{text[: kept // 2]}...{text[len(text) - (kept + 1) // 2 :]}"
    draw.text((x, y + _SIZE), line, colour, font, anchor="ls")
    return float(font.getlength(line))
