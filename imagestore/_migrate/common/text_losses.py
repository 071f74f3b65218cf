"""Finds what labels lose when `columns.text_of` turns them into text.

The text itself must not change, since the stores of release 0.1 have to go on matching their sources.
"""

import datetime
from collections.abc import Collection
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from imagestore._migrate.common.columns import SCALAR_TYPES, state_in_place_of, text_of
from imagestore._migrate.common.types import Findings, LazyArray

_COLLECTIONS = (list, tuple, set, frozenset)
_PLAIN_TYPES = SCALAR_TYPES | {np.dtype(code).type for code in "?bBhHiIlLqQefdSU"}
# The text of such a value says all that it holds.
_EXACT_AS_TEXT = (
    *(str, bytes, bytearray, memoryview, Number, range, Enum, PurePath, UUID, type(None)),
    *(datetime.date, datetime.time, datetime.timedelta),
)


def report_text_losses(name: str, values: object, findings: Findings) -> None:
    """Report what the column `name` cannot keep of these values, at any depth."""
    waiting = [] if isinstance(values, pa.Array) else [values]
    seen: dict[int, object] = {}  # Values may be shared, or contain themselves.
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        parts, loss = _parts_and_loss(value)
        if loss:
            findings.leave_out(f"in the column {name!r}, {loss}")
        if not _are_plain(parts):
            seen[id(value)] = value
            waiting += parts


def _are_plain(values: Collection[Any]) -> bool:
    """Whether these are only scalars, or only arrays of numbers, as most labels are. They need no closer look."""
    kinds = set(map(type, values))
    if kinds == {np.ndarray}:
        return all(value.dtype.kind in "biuf" for value in values)
    return kinds <= _PLAIN_TYPES


def _parts_and_loss(value: Any) -> tuple[Collection[object], str | None]:
    """The values inside this one, and what its own text loses."""
    if isinstance(value, _COLLECTIONS):
        return value, "the field names of a named tuple" if hasattr(value, "_fields") else None
    if isinstance(value, dict):
        merges_keys = not set(map(type, value)) <= {str} and len(set(map(text_of, value))) < len(value)
        return value.values(), "all but one value of keys such as 1 and '1' in a dict" if merges_keys else None
    if isinstance(value, np.ndarray | np.generic | LazyArray):
        objects = list(value.flat) if isinstance(value, np.ndarray) and value.dtype.kind == "O" else []
        return objects, "the field names of a structured array" if value.dtype.names else None
    if isinstance(value, _EXACT_AS_TEXT) or hasattr(value, "detach"):
        return (), None
    if state := state_in_place_of(str(value), value):
        return [state], None
    return (), f"whatever a {type(value).__name__} holds that str() does not show"
