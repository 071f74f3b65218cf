"""The boxes of a box column, placed on thumbnails, for the contact sheet and the explorer alike."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from imagestore._format.field import MAIN_FIELD
from imagestore._index import arrow
from imagestore._index.boxes import BOX_SIDES, LABEL, box_members
from imagestore._read.selection import Selection
from imagestore._view.legend import LegendEntry
from imagestore._view.masks import DISTINCT_COLOURS
from imagestore._view.text import format_values
from imagestore._view.thumbnails import Excerpt, make_excerpts

_MAX_OUTLINES = 300  # This is for each thumbnail, which more would cover.
_MAX_LEGEND_LABELS = 100


class Outline(NamedTuple):
    """One box with its label. The sides are fractions of the thumbnail, and may reach a little outside it."""

    top: float
    left: float
    height: float
    width: float
    label: str
    colour: str


def make_outlines(
    selection: Selection, excerpts: Sequence[Excerpt], column: str | None
) -> tuple[list[list[Outline]], list[LegendEntry]]:
    """The outlines of the boxes in `column` that touch each excerpt's window, and their legend."""
    if column is None:
        return [[] for _ in excerpts], []
    positions = np.array([excerpt.position for excerpt in excerpts], np.int64)
    rows, members = box_members(selection.column(column, positions))
    top, left, height, width = (arrow.numbers(members[side]).astype(np.float64) for side in BOX_SIDES)
    corners = np.stack([top, left, top + height, left + width], axis=1).reshape(-1, 2, 2)
    # The boxes are in the pixels of the image, and the field that is shown may have another size.
    images = make_excerpts(selection.with_field(MAIN_FIELD), positions)
    shown, left_out = [], 0
    for number, (excerpt, image) in enumerate(zip(excerpts, images, strict=True)):
        numbers, window = np.flatnonzero(rows == number), excerpt.window
        in_field = corners[numbers] * (excerpt.height / image.height, excerpt.width / image.width)
        fractions = (in_field - (window.top, window.left)) / (window.height, window.width)
        visible = np.flatnonzero((fractions[:, 0] < 1).all(axis=1) & (fractions[:, 1] > 0).all(axis=1))
        left_out += len(visible[_MAX_OUTLINES:])
        visible = visible[:_MAX_OUTLINES]
        labels = [""] * len(visible)
        if LABEL in members:
            labels = format_values(members[LABEL].take(arrow.from_numbers(numbers[visible])))
        shown.append(list(zip(fractions[visible].clip(-0.1, 1.1).tolist(), labels, strict=True)))
    colours = _choose_colours(label for boxes in shown for _, label in boxes)
    outlines = [[_outline(box, label, colours[label]) for box, label in boxes] for boxes in shown]
    return outlines, _legend(column, outlines, left_out)


def _outline(corners: list[list[float]], label: str, colour: str) -> Outline:
    (top, left), (bottom, right) = corners
    return Outline(top, left, max(bottom - top, 0), max(right - left, 0), label, colour)


def _choose_colours(labels: Iterable[str]) -> dict[str, str]:
    """A label's text picks its colour, so that it lasts from page to page, unless a commoner label has taken that."""
    colours: dict[str, str] = {}
    taken: set[str] = set()
    for label, _ in Counter(sorted(labels)).most_common():
        if len(taken) == len(DISTINCT_COLOURS):
            taken.clear()
        first = zlib.crc32(label.encode()) % len(DISTINCT_COLOURS)
        colours[label] = next(each for each in DISTINCT_COLOURS[first:] + DISTINCT_COLOURS if each not in taken)
        taken.add(colours[label])
    return colours


def _legend(column: str, outlines: list[list[Outline]], left_out: int) -> list[LegendEntry]:
    keys = sorted({LegendEntry(box.label, box.colour) for boxes in outlines for box in boxes if box.label})
    legend = [LegendEntry(f"{column}:"), *keys[:_MAX_LEGEND_LABELS]] if keys else []
    if len(keys) > _MAX_LEGEND_LABELS:
        legend.append(LegendEntry(f"and {len(keys) - _MAX_LEGEND_LABELS:,} more"))
    if left_out:
        legend.append(LegendEntry(f"boxes not drawn: {left_out:,}"))
    return legend
