"""Splitting rows by a hash of their id or group, so that a row's part never depends on the other rows.

The hash is fixed for good: changing it would move users' test images into their training sets.
"""

import math

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from imagestore._base import checks
from imagestore._base.arrays import Ints
from imagestore._base.errors import BadTypeError, BadValueError
from imagestore._index import arrow
from imagestore._index.ids import keys_of
from imagestore._index.lists import is_list_type
from imagestore._read.selection import Selection

_ROWS_PER_BATCH = 1 << 18
_NEGLIGIBLE_PROBABILITY = 1e-12


def split(selection: Selection, fractions: ArrayLike, by: str, seed: int) -> list[Selection]:
    """A selection for each fraction."""
    edges = _edges(fractions)
    salt = _mix(np.array([checks.check_int("seed", seed, 0, 2**64 - 1)], np.uint64))
    _check_column(selection, by)
    points, done = np.empty(len(selection)), 0  # Each row gets a point between 0 and 1.
    for positions in selection.iter_positions(_ROWS_PER_BATCH):
        hashes = _mix(_keys(selection, by, positions).view(np.uint64) ^ salt)
        points[done : done + len(positions)] = (hashes >> np.uint64(11)) / 2.0**53
        done += len(positions)
    _refuse_same_split_again(selection, points, seed)
    parts = edges.searchsorted(points, "right")
    return [
        selection.with_positions(selection.positions_at(np.flatnonzero(parts == part)))
        for part in range(len(edges) + 1)
    ]


def _edges(fractions: ArrayLike) -> NDArray[np.float64]:
    """Where each part but the last ends."""
    try:
        shares = np.asarray(fractions)
    except ValueError:
        shares = np.empty(0)
    if not (shares.ndim == 1 and shares.dtype.kind in "iuf" and (shares >= 0).all() and abs(shares.sum() - 1) < 1e-6):
        raise BadValueError(
            f"split takes a list of fractions that add up to 1, as in split([0.8, 0.1, 0.1]), not {fractions!r:.60}."
        )
    return np.cumsum(shares, dtype=np.float64)[:-1]


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One round of SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def _check_column(selection: Selection, by: str) -> None:
    data_type = selection.column(by, np.empty(0, np.int64)).type
    if pa.types.is_nested(data_type):
        held = "lists" if is_list_type(data_type) else "vectors"
        raise BadTypeError(f"Column {by!r} of {selection.location} holds {held}. Split by one with a value per row.")


def _keys(selection: Selection, by: str, positions: Ints) -> Ints:
    """64 bits for each value, the same whichever type of number holds it."""
    column = selection.column(by, positions)
    missing = arrow.numbers(column.is_null(nan_is_null=True))
    if missing.any():
        raise BadValueError(
            f"Id {selection.id_of(positions[missing.argmax()])!r} of {selection.location} has no value in "
            f"{by!r}, so its group is unknown. Give it one with update(), or split "
            f"store.where(pc.field({by!r}).is_valid())."
        )
    if column.type in (pa.large_string(), pa.large_binary()):
        return keys_of(column)
    values = arrow.numbers(column)
    if values.dtype.kind != "f":
        return values.astype(np.int64)
    values = values.astype(np.float64)
    whole = (np.abs(values) < 2.0**63) & (values == np.floor(values))
    return np.where(whole, np.where(whole, values, 0).astype(np.int64), values.view(np.int64))


def _refuse_same_split_again(selection: Selection, points: NDArray[np.float64], seed: int) -> None:
    """The rows of one part fill only its stretch of 0 to 1, so the same hash would split them lopsidedly."""
    if len(points) and (spread := float(np.ptp(points))):
        # `n * spread ** (n - 1)` bounds the chance that n random points lie this close together.
        def is_suspect(n: int) -> bool:
            return math.log(n) + (n - 1) * math.log(spread) < math.log(_NEGLIGIBLE_PROBABILITY)

        if is_suspect(len(points)) and is_suspect(len(np.unique(points))):
            raise BadValueError(
                f"The rows of {selection.location} are already one part of a split with seed={seed}, so that seed "
                "would not spread them evenly. Pass another seed, or make all the parts in one call."
            )
