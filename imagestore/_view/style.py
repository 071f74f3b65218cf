"""The options that `show` and `explore` share, checked once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Self, cast

import numpy as np
from numpy.typing import ArrayLike

from imagestore._base import checks
from imagestore._base.errors import BadValueError, UnknownKeyError
from imagestore._index.boxes import require_box_column
from imagestore._read.selection import Selection
from imagestore._view.colormap import Contrast


def channel_count(selection: Selection) -> int:
    """How many channels the images have. Grey ones have one."""
    return max(selection.reader.geometry.channels, default=1)


@dataclass(frozen=True)
class Style:
    """How images become thumbnails."""

    size: int = 128
    captions: tuple[str, ...] = ()
    mask: str | None = None
    channels: tuple[int, ...] | None = None
    contrast: Contrast = "auto"
    boxes: str | None = None

    @classmethod
    def from_arguments(
        cls,
        selection: Selection,
        *,
        size: object,
        caption: object,
        mask: object,
        boxes: object,
        channels: object,
        contrast: object,
    ) -> Self:
        """The style that a user's arguments mean for these images."""
        if mask is not None:
            if not isinstance(mask, str):
                raise BadValueError(f"mask takes the name of a field, as in mask='mask', not {mask!r:.60}.")
            selection.with_field(mask)
        if boxes is not None:
            if not isinstance(boxes, str):
                raise BadValueError(f"boxes takes the name of a box column, as in boxes='objects', not {boxes!r:.60}.")
            require_box_column(selection.index.schema, boxes, selection.location)
        return cls(
            size=checks.check_int("size", size, 16, 2048),
            captions=_check_captions(selection, caption),
            mask=mask,
            channels=_check_channels(selection, channels),
            contrast=check_contrast(contrast),
            boxes=boxes,
        )

    def channels_of(self, selection: Selection) -> tuple[int, ...]:
        """The channels to show: those that were chosen, or all four of 8-bit RGBA, or else up to the first three.

        Labels are taken from the first of them alone.
        """
        count = channel_count(selection)
        has_alpha = count == 4 and selection.reader.geometry.dtype == np.uint8
        channels = self.channels or tuple(range(4 if has_alpha else min(count, 3)))
        return channels[:1] if self.contrast == "labels" else channels


def _check_captions(selection: Selection, caption: object) -> tuple[str, ...]:
    names = selection.index.schema.names
    if caption is None:
        return ("label",) if "label" in names else tuple(names[1:2])
    captions = []
    for name in caption if isinstance(caption, list | tuple) else [caption]:
        if not isinstance(name, str) or name not in names:
            raise UnknownKeyError(f"{selection.location} has no column {name!r:.60} for a caption. It has {names}.")
        if name != "id":  # Every caption starts with the id anyway.
            captions.append(name)
    return tuple(captions)


def _check_channels(selection: Selection, channels: object) -> tuple[int, ...] | None:
    if channels is None:
        return None
    is_several = isinstance(channels, Sequence) or np.ndim(cast("ArrayLike", channels)) > 0
    wanted = cast("Sequence[object]", channels) if is_several else [channels]
    if not 1 <= len(wanted) <= 3:
        raise BadValueError(f"channels={channels!r:.60} cannot be shown. Give one to three, as in channels=(2, 1, 0).")
    return tuple(checks.check_int("channels", channel, 0, channel_count(selection) - 1) for channel in wanted)


def check_contrast(contrast: object) -> Contrast:
    """The contrast that a user's argument means."""
    if isinstance(contrast, str):
        if contrast in ("auto", "shared", "labels"):
            return cast("Contrast", contrast)
    elif np.iterable(contrast):
        ends = list(contrast)
        if len(ends) == 2 and all(isinstance(end, Real) and math.isfinite(end) for end in ends) and ends[0] != ends[1]:
            return float(ends[0]), float(ends[1])
    raise BadValueError(
        f"contrast={contrast!r:.60} is not offered. Use 'auto', 'shared', 'labels', or the two values that "
        "become black and white, as in contrast=(0, 4095)."
    )
