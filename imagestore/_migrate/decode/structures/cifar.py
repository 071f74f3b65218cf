"""Recognises CIFAR-10, CIFAR-100 and downsampled ImageNet. Each row is an image: all its red, green, then blue."""

import math
from typing import Any

import numpy as np

from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Array
from imagestore._migrate.decode.structures.axes import Axes
from imagestore._migrate.decode.structures.table import ImageTable
from imagestore._migrate.decode.structures.values import numeric_shape

_LABELS = frozenset({"labels", "fine_labels", "coarse_labels"})
_CIFAR_ONLY_KEYS = frozenset({"batch_label", "fine_labels", "coarse_labels", "mean"})


def cifar_table(entries: dict[str, Any], options: Options) -> ImageTable | None:
    """The images under "data", if the dict has the structure of these data sets."""
    if "data" not in entries or _LABELS.isdisjoint(entries) or options.images not in (None, "data"):
        return None
    if options.layout not in (None, "CHW"):
        return None
    data = entries["data"]
    if "image_sizes" in entries and isinstance(data, list):
        return _variable_size_table(data, entries["image_sizes"])
    shape = numeric_shape(data)
    if not shape or len(shape) != 2 or not isinstance(data, np.ndarray):
        return None
    side = math.isqrt(shape[1] // 3)
    if side < 8 or 3 * side * side != shape[1] or options.shape not in (None, (side, side, 3), (3, side, side)):
        return None
    is_certain = not _CIFAR_ONLY_KEYS.isdisjoint(entries)
    if is_certain and data.dtype == np.int_ and "batch_label" in entries and _are_bytes(data):
        data = data.astype(np.uint8)  # They were Python ints, which have no dtype of their own.
    if not is_certain and not options.layout and (options.shape or data.dtype != np.uint8 or _is_interleaved(data)):
        return None
    return ImageTable(data, Axes((3, side, side), planar=True), is_cifar=True)


def _variable_size_table(rows: list[Any], sizes: Any) -> ImageTable | None:
    if len(rows) != len(sizes) or not all(isinstance(row, np.ndarray) and row.ndim == 1 for row in rows):
        return None
    if any(row.size != 3 * math.prod(size) for row, size in zip(rows, sizes, strict=True)):
        return None
    from_planes = [Axes((3, *size), planar=True).channels_last_view(row) for row, size in zip(rows, sizes, strict=True)]
    return ImageTable(from_planes, is_cifar=True)


def _are_bytes(data: Array) -> bool:
    return bool(data.size and data.min() >= 0 and data.max() <= 255)


def _is_interleaved(data: Array) -> bool:
    """Whether the rows are RGBRGB. There, a value is clearly closer to the third one after it than to the next."""
    rows = data[:64].astype(np.int16)
    return bool(rows.size and np.abs(rows[:, 3:] - rows[:, :-3]).mean() < 0.9 * np.abs(np.diff(rows)).mean())
