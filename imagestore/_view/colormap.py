"""Turning pixels of any dtype into colours, with a legend that says how that was done."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from imagestore._base.arrays import Array, Bytes
from imagestore._view import masks
from imagestore._view.legend import LegendEntry, parse_colour

Contrast: TypeAlias = Literal["auto", "shared", "labels"] | tuple[float, float]
ValueRange: TypeAlias = tuple[float, float]
"""The values that become black and white."""

_NOT_FINITE_COLOURS = {"NaN": "#e040c0", "+inf": "#e8833a", "-inf": "#3a7be8"}
_CLIPPED_FRACTION = 0.002  # This is clipped at each end, so that a hot pixel cannot darken the rest.


def apply_colormap(
    images: Sequence[Array], holds_labels: Sequence[bool], contrast: Contrast, *, is_sampled: bool
) -> tuple[list[Bytes], list[LegendEntry]]:
    """RGB or RGBA bytes for images of shape (H, W, 1 to 4), and their legend. A fourth channel is uint8 alpha.

    `holds_labels` says of each image whether it gets a colour for each value. `is_sampled` says that pixels were
    skipped in reading, so that the legend does not claim to know them all.
    """
    pairs = list(zip(images, holds_labels, strict=True))
    with np.errstate(all="ignore"):  # The pixels may hold any bit pattern, including signalling NaNs.
        labels = [image[..., :1] for image, is_labels in pairs if is_labels]
        others = [image for image, is_labels in pairs if not is_labels]
        painted, label_legend = _paint_labels(labels) if labels else ([], [])
        shaded, legend = _shade(others, contrast, is_sampled) if others else ([], [])
    if labels and legend:
        legend.insert(0, LegendEntry("other images:"))
    coloured = {True: iter(painted), False: iter(shaded)}
    return [next(coloured[is_labels]) for is_labels in holds_labels], label_legend + legend


def _paint_labels(images: Sequence[Array]) -> tuple[list[Bytes], list[LegendEntry]]:
    """Give each value of one channel a colour."""
    values = [_magnitude_if_complex(image) for image in images]
    coloured = [masks.label_colours(masks.to_labels(image[..., 0])) for image in values]
    legend = masks.label_legend([masks.to_labels(image[np.isfinite(image)]) for image in values])
    return coloured, legend + _mark_not_finite(values, coloured)


def _shade(images: Sequence[Array], contrast: Contrast, is_sampled: bool) -> tuple[list[Bytes], list[LegendEntry]]:
    """Show each value as a brightness."""
    values = [_magnitude_if_complex(image[..., :3]) for image in images]
    ranges, legend = _value_ranges(values, contrast, is_sampled)
    coloured = [_to_rgb(_scale_to_bytes(image, *range_)) for image, range_ in zip(values, ranges, strict=True)]
    if images[0].dtype.kind == "c":
        legend.insert(0, LegendEntry("magnitude"))
    legend += _mark_not_finite(values, coloured)
    if images[0].shape[2] == 4:
        coloured = [np.dstack([rgb, image[..., 3]]) for rgb, image in zip(coloured, images, strict=True)]
    return coloured, legend


def _magnitude_if_complex(pixels: Array) -> Array:
    return np.abs(pixels) if pixels.dtype.kind == "c" else pixels


def _value_ranges(
    images: Sequence[Array], contrast: Contrast, is_sampled: bool
) -> tuple[list[ValueRange], list[LegendEntry]]:
    """The values that become black and white in each image."""
    if isinstance(contrast, tuple):
        return [contrast] * len(images), [_range_entry(contrast)]
    if images[0].dtype == bool:
        return [(0, 1)] * len(images), []
    if contrast == "auto" and images[0].dtype == np.uint8 and any(image.max(initial=0) >= 32 for image in images):
        return [(0, 255)] * len(images), []
    finite = [image[np.isfinite(image)] if image.dtype.kind == "f" else image.reshape(-1) for image in images]
    ends = np.array([(values.min(), values.max()) for values in finite if values.size], np.float64)
    if not ends.size:
        return [(0, 1)] * len(images), []
    low, high = float(ends.min()), float(ends.max())
    noun = "sampled values" if is_sampled else "values"
    if low == high:
        is_all_finite = all(values.size == image.size for values, image in zip(finite, images, strict=True))
        text = f"all {noun} are {low:.6g}" if is_all_finite else f"all finite {noun} are {low:.6g}"
        return [(min(low, 0), high if high > 0 else low + 1)] * len(images), [LegendEntry(text)]
    if contrast == "shared":
        shared = _robust_range(np.concatenate([_thin_out(values, 4096) for values in finite])) or (low, high)
        return [shared] * len(images), [_range_entry(shared)]
    for white in (1, 255):
        if low >= 0 and white / 2 <= high <= white:
            return [(0, white)] * len(images), [_range_entry((0, white))]
    if images[0].dtype == np.uint8:
        return [(0, high)] * len(images), [_range_entry((0, high))]
    ranges = [_robust_range(values) or (low, high) for values in finite]
    return ranges, [LegendEntry(f"{noun} {low:.6g} to {high:.6g}, each image stretched")]


def _range_entry(range_: ValueRange) -> LegendEntry:
    return LegendEntry("black {:.6g}, white {:.6g}".format(*range_))


def _thin_out(values: Array, count: int) -> Array:
    """Roughly `count` of the values. The stride is odd, so that it rarely falls in line with an image's width."""
    return values[:: values.size // count | 1]


def _robust_range(values: Array) -> ValueRange | None:
    """The range of the values without their outliers, or with them if nothing else varies. None if all are equal."""
    if not values.size:
        return None
    ordered = np.sort(_thin_out(values, 16384))
    clipped = int(len(ordered) * _CLIPPED_FRACTION)
    for low, high in ((ordered[clipped], ordered[-1 - clipped]), (values.min(), values.max())):
        if float(low) < float(high):
            return float(low), float(high)
    return None


def _scale_to_bytes(image: Array, black: float, white: float) -> Bytes:
    if image.dtype == np.uint8 and (black, white) == (0, 255):
        return image
    halves = np.multiply(image, 0.5, dtype=np.float64)  # Halving keeps the difference of two float64 values finite.
    fraction = (halves - black / 2) / (white / 2 - black / 2)
    scaled: Bytes = (np.nan_to_num(fraction.clip(0, 1)) * 255 + 0.5).astype(np.uint8)
    return scaled


def _to_rgb(image: Bytes) -> Bytes:
    """Three channels. One channel becomes grey, and two become magenta and green, which add up to white."""
    return image if image.shape[2] == 3 else image.take([0, image.shape[2] - 1, 0], 2)


def _mark_not_finite(images: Sequence[Array], coloured: list[Bytes]) -> list[LegendEntry]:
    """Give NaN and infinite pixels their own colours in `coloured`, and return the legend of those found."""
    found = set()
    for image, rgb in zip(images, coloured, strict=True):
        if image.dtype.kind == "f" and not np.isfinite(image).all():
            matches = np.isnan(image), image == np.inf, image == -np.inf
            for (name, colour), match in zip(_NOT_FINITE_COLOURS.items(), matches, strict=True):
                if (marked := match.any(axis=2)).any():
                    rgb[marked] = parse_colour(colour)
                    found.add(name)
    return [LegendEntry(name, colour) for name, colour in _NOT_FINITE_COLOURS.items() if name in found]
