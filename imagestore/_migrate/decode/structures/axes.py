"""Decides which axis of an array is which. If two readings are plausible, the error names the flag that decides."""

import math
import operator
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from imagestore._base.errors import SourceError
from imagestore._migrate.common.errors import NoImagesError
from imagestore._migrate.common.options import Options, format_option
from imagestore._migrate.common.types import Array, Findings

_USUAL_SIDES = (28, 32, 48, 64, 96, 128, 224, 256)
_MAX_ASPECT_RATIO = 8  # A 2-D array whose sides differ by more than this factor is probably a table.

_COUNT_LAST_ADVICE = (
    "If its last axis counts the images, as in MATLAB, give imagestore.migrate np.moveaxis(array, -1, 0)."
)


class Axes(NamedTuple):
    """The shape of one image as the source stores it. `planar` means that the channels come first."""

    shape: tuple[int, ...]
    planar: bool = False

    def channels_last_view(self, array: Array, *count: int) -> Array:
        """A view with the channels last. Give `count` for a stack of images."""
        array = array.reshape(*count, *self.shape)
        return array.transpose(*range(len(count)), -2, -1, -3) if self.planar else array


def image_axes(stored: tuple[int, ...], options: Options) -> Axes:
    """The axes of something that is known to be one image."""
    shape = options.shape or stored
    if math.prod(shape) != math.prod(stored):
        raise SourceError(
            f"has an image of shape {stored}, which does not fit --shape {format_option(shape)}.", flag="--shape"
        )
    if 0 in shape:
        raise SourceError(f"has an image of shape {shape}, which holds no pixels.")
    if len(shape) not in (2, 3) or len(shape) != len(options.layout or shape):
        raise SourceError(
            f"has items of shape {shape}, which are not {options.layout or 'HW, HWC or CHW'} images.",
            "Give the shape of one image with --shape.",
            flag="--shape",
        )
    if options.layout == "CHW":
        # With --shape, both 3x32x32 and 32x32x3 are fair ways to say it.
        channels_last = options.shape and shape != stored and shape[2] <= 4 < shape[0]
        return Axes((shape[2], *shape[:2]) if channels_last else shape, planar=True)
    if options.layout or len(shape) == 2:
        return Axes(shape)
    first, _, last = shape
    if last <= 4 and (first not in (1, 3) or first == last == 1):
        return Axes(shape)
    if first in (1, 3, 4) and last > 4:
        return Axes(shape, planar=True)
    if options.shape:
        return Axes(shape)
    raise _ambiguous_channels_error(shape)


def report_axes(stored: tuple[int, ...], axes: Axes, findings: Findings) -> None:
    """Say what these axes do to an image that the source keeps in the shape `stored`."""
    if axes.planar:
        findings.note("channels were moved from the first axis to the last")
    if stored != axes.shape and not _only_splits_or_joins(stored, axes.shape):
        findings.warn(
            f"--shape was applied to images of shape {stored}, by reshaping them and not by moving their axes; "
            "if they look scrambled, migrate them into a new store without --shape"
        )


def _only_splits_or_joins(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """Whether a reshape does no more than split axes or join them, as from (1024, 3) to (32, 32, 3)."""
    before, after = ({1, *accumulate(shape, operator.mul)} for shape in (old, new))
    return before <= after or after <= before


def npy_axes(stored: tuple[int, ...], options: Options) -> Axes:
    """The axes of an image held as .npy bytes, in which `export` writes any number of channels last."""
    if options.layout or options.shape or len(stored) != 3:
        return image_axes(stored, options)
    if stored[0] in (1, 3, 4) and stored[2] > 4:
        raise _ambiguous_channels_error(stored)
    return image_axes(stored, replace(options, layout="HWC"))


def _ambiguous_channels_error(shape: tuple[int, ...]) -> SourceError:
    fix = "Pass --layout CHW or --layout HWC."
    if shape[1] in (1, 3) and shape[2] > 4:
        fix += f" {_COUNT_LAST_ADVICE}"
    return SourceError(f"has images of shape {shape}, whose channels could come first or last.", fix, flag="--layout")


def is_stack(shape: tuple[int, ...]) -> bool:
    """Whether a 2-D or 3-D array is many images rather than one, judging by its shape alone."""
    if len(shape) == 2:
        _check_not_rows(shape)
        return False
    first, middle, last = shape
    if first == 3 and last > 4:
        raise SourceError(
            f"holds an array of shape {shape}: one colour image (pass --layout CHW) "
            "or three grey ones (pass --layout HW).",
            flag="--layout",
        )
    if (first == middle >= 16 and 4 < last != first) or (middle == last <= 4 and first != last):
        raise SourceError(
            f"holds an array of shape {shape}: one image of {last} channels (pass --layout HWC) "
            f"or {first:,} grey ones (pass --layout HW).",
            _COUNT_LAST_ADVICE if last > 4 else "",
            flag="--layout",
        )
    return last > 4


def flat_rows_error(shape: tuple[int, ...]) -> SourceError:
    """The error for a 2-D array whose rows may be flattened images."""
    count, width = shape
    if guess := _guess_square_shape(width, range(5, math.isqrt(width) + 1)):
        planar = " (and --layout CHW if each row holds all its red first)" if len(guess) == 3 else ""
        return SourceError(
            f"holds {count:,} rows of {width:,} values.",
            f"If each row is an image, pass --shape {format_option(guess)}{planar}; if the whole is one image, pass "
            "--layout HW.",
            flag="--shape",
        )
    return NoImagesError(
        f"holds a table of {count:,} rows and {width:,} columns, not images.",
        "If each row is an image, give its size with --shape; if the whole is one image, pass --layout HW.",
        flag="--shape",
    )


def _check_not_rows(shape: tuple[int, ...]) -> None:
    short, long = sorted(shape)
    if (
        long > _MAX_ASPECT_RATIO * short
        or short <= 4 < long / 4
        or (short < long and _guess_square_shape(shape[1], _USUAL_SIDES))
    ):
        raise flat_rows_error(shape)


def _guess_square_shape(width: int, sides: range | tuple[int, ...]) -> tuple[int, ...] | None:
    for channels in (1, 3):
        side = math.isqrt(width // channels)
        if side in sides and side * side * channels == width:
            return (side, side) if channels == 1 else (side, side, 3)
    return None
