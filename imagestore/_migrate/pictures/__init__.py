"""Encoded and Pillow images as arrays: upright, at full depth, with palettes and CMYK as RGB."""

import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from imagestore._errors import SourceError
from imagestore._migrate.pictures.convert import Picture, converted, mode_of
from imagestore._migrate.pictures.pillow import from_pillow, read_with_pillow
from imagestore._migrate.pictures.pnm import read_pnm
from imagestore._migrate.pictures.tiff import read_tiff

__all__ = ["Picture", "converted", "from_pillow", "image_format", "mode_of", "read_pictures"]

_SIGNATURES = re.compile(
    rb"(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<JPEG>\xff\xd8\xff)|(?P<GIF>GIF8[79]a)|(?P<WEBP>RIFF....WEBP)"
    rb"|(?P<NPY>\x93NUMPY)"  # as the value of a column, which is how `export` writes Parquet
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])|(?P<BMP>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)"
    rb"|(?P<PNM>P[1-6][ \t\r]*\n\s*(?:#|\d+\s+\d)|P[1-6] \d+ \d+\s)",
    re.DOTALL,
)


def image_format(head: bytes) -> str | None:
    """The image format that these first bytes announce."""
    match = _SIGNATURES.match(head)
    return match.lastgroup if match else None


def read_pictures(stream: BinaryIO, *, keep_alpha: bool = False) -> Iterator[Picture]:
    """Every page or frame of an encoded image. `keep_alpha` turns a transparent colour into alpha."""
    kind = image_format(stream.read(32))
    stream.seek(0)
    if kind == "TIFF":
        return read_tiff(stream)
    if kind == "NPY":
        return iter([_from_npy(stream)])
    if kind == "PNM":
        return read_pnm(stream)
    return read_with_pillow(stream, kind or "PNG", keep_alpha=keep_alpha)


def _from_npy(stream: BinaryIO) -> Picture:
    # Not `np.load`, which would set aside whatever memory the header asks for.
    try:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
        pixels = np.frombuffer(stream.read(), dtype).reshape(shape, order="F" if is_fortran else "C")
    except ValueError as error:
        raise SourceError(f"holds .npy bytes that cannot be read: {error}.") from None
    if pixels.ndim not in (2, 3):
        raise SourceError(f"holds .npy bytes of shape {pixels.shape}, which is not one image.")
    return Picture(pixels)
