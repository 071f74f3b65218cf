"""Answers simple questions about a decoded value, such as its shape, and describes it for messages."""

import math
import sys
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from imagestore._base.errors import SourceError
from imagestore._migrate.common.columns import is_missing, text_of
from imagestore._migrate.common.limits import MAX_PIXELS
from imagestore._migrate.common.signatures import image_format
from imagestore._migrate.common.types import Array, LazyArray, Unusable
from imagestore._migrate.decode.containers.arrays import NPY
from imagestore._migrate.decode.pickles import ColumnDict

MAX_RECORD_ITEMS = 16  # Up to this many items may be one record. More than that are rows.
ARRAYS = (np.ndarray, LazyArray)
NUMBERS = (int, float, np.number, np.bool_)
SCALARS = (*NUMBERS, str, bytes, np.datetime64, type(None))
PLAIN_TYPES = frozenset({int, float, bool, str, bytes, type(None)})


def is_pillow(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def is_image_struct(value: object) -> bool:
    """Whether this is a dict of an image's bytes and its path, as Hugging Face keeps them."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def encoded_bytes(value: Any) -> bytes | None:
    """The value's bytes, if they are an image file's. Python 2 pickles give them as text."""
    if is_image_struct(value):
        value = value["bytes"]
    if isinstance(value, np.void) and not value.dtype.names:
        value = value.tobytes()
    if isinstance(value, bytes):
        return value if _is_image_file(value[:32]) else None
    if isinstance(value, str) and len(value) > 24 and _is_image_file(value[:32].encode("latin1", "replace")):
        return None if value.isascii() else value.encode("latin1")
    if isinstance(value, ARRAYS) and value.ndim == 1 and value.dtype == np.uint8 and len(value) > 24:
        return value[:].tobytes() if _is_image_file(value[:32].tobytes()) else None
    return None


def _is_image_file(head: bytes) -> bool:
    """The bytes of a .npy file count, since `export` writes Parquet so."""
    return head.startswith(NPY) or image_format(head) is not None


def numeric_shape(value: Any) -> tuple[int, ...] | None:
    """The shape of an array of numbers, or of nested lists of numbers."""
    if isinstance(value, ARRAYS):
        return tuple(value.shape) if value.dtype.kind in "biufc" else None
    shape: list[int] = []
    while isinstance(value, list | tuple) and value and len(shape) <= 4:
        shape.append(len(value))
        if all(isinstance(item, NUMBERS) for item in value[:MAX_RECORD_ITEMS]):
            return tuple(shape)
        if not all(type(item) is type(value[0]) for item in value[:MAX_RECORD_ITEMS]):
            return None
        value = value[0]
    return None


def as_array(value: Any) -> Array:
    if isinstance(value, ARRAYS):
        return value[:]
    if math.prod(numeric_shape(value) or ()) > MAX_PIXELS:  # A few shared lists can expand to any size.
        raise SourceError(f"holds nested lists of more than {MAX_PIXELS:,} numbers.")
    try:
        array = np.array(value)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biufc":
        raise SourceError("holds nested lists whose rows differ in length or are not all numbers.")
    return array


def first_items(value: Any) -> list[Any]:
    """The first few items that are not missing."""
    if isinstance(value, dict):
        items: Any = value.values()
    else:
        items = value[:MAX_RECORD_ITEMS] if isinstance(value, LazyArray) else value
    return list(islice((item for item in items if not is_missing(item)), MAX_RECORD_ITEMS))


def with_text_keys(items: dict[Any, Any]) -> dict[str, Any]:
    """The dict with its keys as text. Keys such as 1 and "1" are refused, since one would replace the other."""
    by_name = {text_of(key): item for key, item in items.items()}
    if len(by_name) < len(items):
        raise SourceError(f"has keys that differ only in their type, in {describe_value(items)}.")
    return by_name


def opaque_part(value: object, depth: int = 0) -> object | None:
    """Something inside a value that no column can hold, such as a Pillow image or a part that could not be read."""
    if is_pillow(value) or isinstance(value, Unusable):
        return value
    if not isinstance(value, dict | list | tuple) or depth > 3:
        return None
    items = value.values() if isinstance(value, dict) else value
    if set(map(type, items)) <= PLAIN_TYPES:
        return None
    distinct = {id(item): item for item in items}.values()  # A few shared lists can expand to any size.
    return next((part for item in distinct if (part := opaque_part(item, depth + 1)) is not None), None)


def length_of(value: Any) -> int | None:
    return len(value) if isinstance(value, (list, tuple, pa.Array, *ARRAYS)) else None


def describe_value(value: Any) -> str:
    if isinstance(value, Unusable):
        return value.what
    if isinstance(value, ARRAYS):
        return f"an array of {'text' if value.dtype.kind in 'SUT' else value.dtype.name}, shape {tuple(value.shape)}"
    if isinstance(value, dict):
        shown = [f"{_describe_briefly(key)}{_shape_suffix(item)}" for key, item in islice(value.items(), 8)]
        noun = "a table with the columns" if isinstance(value, ColumnDict) else "a dict with the keys"
        return f"{noun} {', '.join(shown)}{', ...' * (len(value) > 8)}" if value else "an empty dict"
    if isinstance(value, list | tuple):
        inside = f" that starts with {_describe_briefly(value[0])}{_shape_suffix(value[0])}" if value else ""
        return f"a {type(value).__name__} of {len(value):,} items{inside}"
    return _describe_briefly(value)


def _describe_briefly(value: object) -> str:
    if isinstance(value, str | bytes):
        return repr(value[:40])
    if isinstance(value, ARRAYS):
        return "an array"
    is_short = isinstance(value, SCALARS) and not (isinstance(value, int) and value.bit_length() > 128)
    return str(value) if is_short else f"a value of type {type(value).__name__}"


def _shape_suffix(value: object) -> str:
    if isinstance(value, Unusable):
        return f" ({value.what})"
    return f" {tuple(value.shape)}" if isinstance(value, ARRAYS) else ""
