"""Batches as tensors over the same memory."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from imagestore._base.arrays import Array
from imagestore._base.errors import BadTypeError, BadValueError, UnknownKeyError
from imagestore._feed.object_boxes import BOX_SAMPLE, BOXES
from imagestore._feed.sample_reader import Batch, SampleReader
from imagestore._index import arrow
from imagestore._index.columns import parse_columns
from imagestore._index.lists import flatten, is_list_type, members_of
from imagestore._index.types import cast_lossless


def check_missing(reader: SampleReader, missing: Mapping[str, Any] | None) -> dict[str, Any]:
    """The value that stands in for each column's missing values, once it is clear that the column can hold it."""
    if not isinstance(missing, Mapping | None):
        raise BadTypeError(f"missing must map columns to values, as in {{'label': -100}}, not {missing!r:.60}.")
    missing, types = dict(missing or {}), reader.value_types()
    for name, value in missing.items():
        if name not in types:
            raise UnknownKeyError(f"missing names {name!r}, which is not in columns={list(types)}.")
        if value is None:
            raise BadValueError(f"missing={{{name!r}: None}} stands in for nothing. Give a value, such as -100.")
        kind = types[name]
        while pa.types.is_fixed_size_list(kind) or is_list_type(kind):
            kind = kind.value_type
        if pa.types.is_struct(kind):
            raise BadTypeError(
                f"One value cannot stand in for all the members of {name!r}. For a box column, use boxes={name!r} "
                "and name the member, as in missing={'boxes_label': -100}."
            )
        if not pa.types.is_null(kind):
            cast_lossless(name, parse_columns({name: [value]}, 1)[name], kind)
    for name in sorted(reader.missing_classes - missing.keys()):
        raise _missing_error(f"Some of {reader.location}", name, np.dtype(np.int64))
    return missing


def to_tensors(batch: Batch, missing: Mapping[str, Any], location: str) -> Batch:
    """The batch with a tensor for each array. Text stays in lists, as PyTorch keeps it, and so do lists."""

    def name_sample(sample: int) -> str:
        return f"Id {batch['id'].item(sample)!r} of {location}"

    def name_box(box: int) -> str:
        return name_sample(batch[BOX_SAMPLE][box])

    has_boxes = BOX_SAMPLE in batch
    return {
        key: _convert(key, values, missing, name_box if has_boxes and key.startswith(BOXES) else name_sample)
        for key, values in batch.items()
    }


# As a recursive closure, this would hold the batch in a reference cycle, and its memory would not be reused.
def _convert(key: str, values: Any, missing: Mapping[str, Any], name_owner: Callable[[int], str]) -> Any:
    if isinstance(values, list):
        return [_convert(key, each, missing, name_owner) for each in values]
    if isinstance(values, pa.Array):
        if pa.types.is_struct(values.type):
            return {name: _convert(key, member, missing, name_owner) for name, member in members_of(values).items()}
        if is_list_type(values.type):
            owners, items = flatten(values)
            return _split_lists(values, owners, _convert(key, items, missing, lambda item: name_owner(owners[item])))
        values = arrow.to_numpy(values)
    if values.dtype.kind in "TO":
        texts = values.tolist()
        return [missing[key] if text is None else text for text in texts] if key in missing else texts
    if isinstance(values, np.ma.MaskedArray):
        if key not in missing and values.dtype.kind != "f":
            raise _missing_error(name_owner(np.argwhere(values.mask)[0, 0]), key, values.dtype)
        values.data[values.mask] = missing.get(key, np.nan)
        values = values.data
    return torch.from_numpy(values.view(np.int64) if values.dtype.kind in "mM" else values)


def _missing_error(whose: str, key: str, dtype: np.dtype[Any]) -> BadValueError:
    return BadValueError(
        f"{whose} has no {key!r}, and a tensor of {dtype} cannot show that. Say what stands in, as in "
        f"missing={{{key!r}: -100}}, or leave such rows out with store.where."
    )


def _split_lists(lists: pa.Array, owners: Array, items: Any) -> list[Any]:
    """Each list's part of the converted `items` of all of them, or None for a missing list."""
    edges = owners.searchsorted(np.arange(len(lists) + 1)).tolist()
    is_missing = arrow.numbers(lists.is_null()).tolist()
    return [
        None if is_missing[row] else take_rows(items, slice(start, stop))
        for row, (start, stop) in enumerate(pairwise(edges))
    ]


def take_rows(values: Any, rows: slice) -> Any:
    """Some rows of a converted column, which is a dict of columns if it holds structs."""
    if isinstance(values, dict):
        return {name: take_rows(member, rows) for name, member in values.items()}
    return values[rows]
