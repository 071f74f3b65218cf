"""A decoded image, with what its file says about it: its depth, its orientation and its palette."""

from typing import NamedTuple

import numpy as np

from imagestore._codecs.modes import apply_orientation
from imagestore._migrate.common.types import Array, Origin

MODE_NAMES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


class Picture(NamedTuple):
    pixels: Array
    bits: int | None = None  # It is 1, 2 or 4 if the file has fewer bits than the dtype.
    origin: Origin = Origin()
    has_alpha: bool | None = True  # Whether the last of two or four channels is alpha, or None if nothing says.


def mode_of(picture: Picture) -> str:
    """A name for the channels and the depth: "RGB", "L16", "L1", "L float32"."""
    pixels = picture.pixels
    channels = 1 if pixels.ndim == 2 else pixels.shape[2]
    name = MODE_NAMES.get(channels, f"{channels}-channel")
    name = "P" if picture.origin.colours else name
    if pixels.dtype == np.uint8:
        return f"{name}{picture.bits or ''}"
    return f"{name}16" if pixels.dtype.kind == "u" and pixels.itemsize == 2 else f"{name} {pixels.dtype.name}"


def upright(picture: Picture, orientation: object) -> Picture:
    """The picture with its file's EXIF orientation applied and recorded."""
    number = next((number for number in range(2, 9) if number == orientation), 1)
    origin = picture.origin._replace(orientation=number)
    return picture._replace(pixels=apply_orientation(picture.pixels, number), origin=origin)


def indexed_picture(indices: Array, used: list[int], colours: Array) -> Picture:
    """A picture of palette indices. `colours` has a row for each of those that are used."""
    return Picture(indices, origin=indexed_origin(used, colours))


def indexed_origin(used: list[int], colours: Array) -> Origin:
    return Origin(colours=tuple(zip(used, map(tuple, colours.tolist()), strict=True)))
