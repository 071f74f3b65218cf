"""Classifies a decoded value: one image, many images, something that holds images, or none of these."""

import math
from enum import Enum
from typing import Any

from imagestore._base.errors import SourceError
from imagestore._migrate.common.limits import MAX_PIXELS, MAX_VALUE_DEPTH
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Unusable
from imagestore._migrate.decode.structures.normalise import normalise
from imagestore._migrate.decode.structures.values import (
    ARRAYS,
    MAX_RECORD_ITEMS,
    NUMBERS,
    encoded_bytes,
    first_items,
    is_pillow,
    numeric_shape,
)


class ValueKind(Enum):
    ONE = "one image"
    EITHER = "one planar image, or a few grey ones"
    MANY = "a stack or a list of images"
    NESTED = "a dict or a sequence with images somewhere inside"


SINGLE = (ValueKind.ONE, ValueKind.EITHER)


def kind_of(value: Any, options: Options, depth: int = 0) -> ValueKind | None:
    """What images the value holds, or None if it holds none. It must have been through `normalise`."""
    if isinstance(value, NUMBERS) or value is None or isinstance(value, Unusable):
        return None
    if (shape := numeric_shape(value)) is not None:
        return ValueKind.ONE if len(shape) == 1 and encoded_bytes(value) else _kind_of_shape(shape, options)
    if is_pillow(value) or encoded_bytes(value):
        return ValueKind.ONE
    if isinstance(value, bytes):
        return ValueKind.ONE if options.shape and len(value) == math.prod(options.shape) else None
    if not isinstance(value, (dict, list, tuple, *ARRAYS)):
        return None
    if depth > MAX_VALUE_DEPTH:
        raise SourceError(f"nests lists and dicts more than {MAX_VALUE_DEPTH} deep.")
    kinds = _kinds_inside(value, options, depth)
    if not any(kinds):
        return None
    # An example is an image with None for its label.
    has_gaps = depth < 3 and len(kinds) < min(len(value), MAX_RECORD_ITEMS)
    is_record = (has_gaps or len(value) == 2) if isinstance(value, tuple) else has_gaps and len(value) == 2
    if isinstance(value, dict) or is_record:
        return ValueKind.NESTED
    # A long list with a few other things in it is a list of images, some of them broken.
    is_images = all(kind in SINGLE or (kind is None and len(value) > MAX_RECORD_ITEMS) for kind in kinds)
    return ValueKind.MANY if is_images else ValueKind.NESTED


def _kinds_inside(value: Any, options: Options, depth: int) -> list[ValueKind | None]:
    """The kinds of the first items. Deep down only two are visited, since shared lists could cost 16 ** 8 visits."""
    kinds, seen = [], {}
    for item in first_items(value):
        if id(item) not in seen:
            seen[id(item)] = (item, kind_of(normalise(item), options, depth + 1))
        kinds.append(seen[id(item)][1])
        if depth >= 3 and len(kinds) == 2:
            break
    return kinds


def _kind_of_shape(shape: tuple[int, ...], options: Options) -> ValueKind | None:
    if options.shape:
        size = math.prod(options.shape)
        if len(shape) > 1 and math.prod(shape[1:]) == size and shape != options.shape:
            return ValueKind.MANY
        return ValueKind.ONE if math.prod(shape) == size else None
    if options.layout:
        return {0: ValueKind.ONE, 1: ValueKind.MANY}.get(len(shape) - len(options.layout))
    if len(shape) < 2:
        return None
    if len(shape) == 2 or (len(shape) == 3 and 0 < shape[2] <= 4):
        return ValueKind.ONE
    return ValueKind.EITHER if len(shape) == 3 and shape[0] in (1, 3, 4) else ValueKind.MANY


def is_unlikely_image(value: Any, options: Options) -> bool:
    """Whether the value looks like boxes or a camera matrix. These count as images only if nothing else does."""
    for _ in range(MAX_VALUE_DEPTH):
        if (shape := numeric_shape(value)) is not None:
            is_thin = len(shape) in (2, 3) and min(shape[-2:] if len(shape) == 2 else shape[:2]) <= 4
            is_thin = is_thin and (len(shape) == 2 or shape[2] <= 4)
            return not options.shape and (is_thin or not isinstance(value, ARRAYS))
        if not isinstance(value, dict | list | tuple) or encoded_bytes(value):
            return False
        holders = [item for item in map(normalise, first_items(value)) if kind_of(item, options)]
        if not holders:
            return False
        value = max(holders, key=lambda item: math.prod(numeric_shape(item) or (MAX_PIXELS,)))
    return False


def is_likely_image(value: Any, options: Options) -> bool:
    return kind_of(value, options) is not None and not is_unlikely_image(value, options)


def has_stack(value: Any, options: Options, levels: int = 2) -> bool:
    """Whether the value is many images, or has many under one key of a dict that is at most `levels` deep."""
    if isinstance(value, dict) and levels:
        return any(has_stack(normalise(item), options, levels - 1) for item in first_items(value))
    return kind_of(value, options) is ValueKind.MANY
