"""The types that a column may have, how they widen, and how values are cast to them without a change."""

import re

import numpy as np
import pyarrow as pa

from imagestore._base.errors import BadTypeError
from imagestore._index import arrow, lists
from imagestore._index.boxes import check_boxes, is_box_type

# A missing vector takes as much memory as any other, so without a limit a tiny store could ask for any amount.
MAX_VECTOR_LENGTH = 65_536
_MAX_DEPTH = 8


def type_name(data_type: pa.DataType) -> str:
    """A type as people write it. The width of its offsets is our own business."""
    return re.sub(r"\blarge_(?=list<|(string|binary)(>|,|$))", "", str(data_type))


def is_number(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(data_type) or pa.types.is_floating(data_type))


def has_fixed_width(data_type: pa.DataType) -> bool:
    """Whether this is a number, a bool or a time, or a vector of them."""
    while pa.types.is_fixed_size_list(data_type):
        data_type = data_type.value_type
    is_time = pa.types.is_timestamp(data_type) or pa.types.is_duration(data_type)
    return bool(is_number(data_type) or pa.types.is_boolean(data_type) or is_time)


def least_row_bytes(data_type: pa.DataType) -> int:
    """About what a row of this type takes even if it is missing."""
    if pa.types.is_fixed_size_list(data_type):
        return int(data_type.list_size) * least_row_bytes(data_type.value_type)
    return max(int(data_type.bit_width) // 8, 1) if has_fixed_width(data_type) else 8


def is_supported_type(data_type: pa.DataType, depth: int = 0) -> bool:
    """Whether a column may have this type. `depth` counts the lists and structs around it."""
    if depth > _MAX_DEPTH:
        return False
    if lists.is_list_type(data_type):
        return is_supported_type(data_type.value_type, depth + 1)
    if pa.types.is_struct(data_type):
        names = {member.name for member in data_type}
        has_own_names = len(names) == data_type.num_fields and all(name.isprintable() for name in names)
        is_valid = depth > 0 and bool(names) and has_own_names
        return is_valid and all(is_supported_type(member.type, depth + 1) for member in data_type)
    length, axes = 1, 0
    while pa.types.is_fixed_size_list(data_type):
        length, axes, data_type = length * data_type.list_size, axes + 1, data_type.value_type
        if not 0 < length <= MAX_VECTOR_LENGTH or axes > _MAX_DEPTH:
            return False
    return has_fixed_width(data_type) or (not axes and data_type in (pa.null(), pa.large_string(), pa.large_binary()))


def check_lists(values: pa.Array) -> None:
    """Raise ValueError for lists that no store holds. Values of any other type pass."""
    if lists.is_list_type(values.type):
        # Items that take no space in a file could be any number, and later be widened to a type that takes memory.
        if len(values.values) and not _takes_space(values.type.value_type):
            raise ValueError(
                "its lists hold only missing items, whose type is unknown. "
                "Declare it with ImageStore.create(path, columns={name: type})"
            )
        if is_box_type(values.type):
            check_boxes(values)
        check_lists(values.values)
    elif pa.types.is_struct(values.type):
        for number in range(values.type.num_fields):
            check_lists(values.field(number))


def _takes_space(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return any(_takes_space(member.type) for member in data_type)
    return not pa.types.is_null(data_type)


def widen(stored: pa.DataType, given: pa.DataType) -> pa.DataType:
    """`stored`, with what it leaves open taken from `given`: the type of missing values, and new members of structs."""
    if pa.types.is_null(stored):
        return given
    if lists.is_list_type(stored) and lists.has_items(given):
        widened = pa.large_list(widen(stored.value_type, given.value_type))
        # Structs that are stored without a side must not become boxes.
        is_late_box = is_box_type(widened) and not is_box_type(stored) and pa.types.is_struct(stored.value_type)
        return stored if is_late_box else widened
    if pa.types.is_struct(stored) and pa.types.is_struct(given):
        members = {member.name: member.type for member in stored}
        for member in given:
            members[member.name] = widen(members.get(member.name, pa.null()), member.type)
        return pa.struct(members)
    return stored


class _DoesNotFitError(Exception):
    def __init__(self, values: pa.Array) -> None:
        first = values.drop_null()[:1]
        try:
            self.example = first[0].as_py()
        except (OverflowError, ValueError):  # Python has no such time, as for NaT.
            self.example = first.to_numpy(zero_copy_only=False)[0]


def cast_lossless(name: str, values: pa.Array, data_type: pa.DataType) -> pa.Array:
    """`values` as the type that their column already has, if that changes none of them."""
    try:
        return _cast(values, data_type)
    except _DoesNotFitError as error:
        example = error.example
    fix = "Convert them, or use a new column."
    if pa.types.is_fixed_size_list(data_type) and lists.has_items(values.type):
        declared = f"columns={{{name!r}: pa.list_(...)}}"
        fix += f" For lists of any length, declare the column with {declared} in ImageStore.create or in copy."
    raise BadTypeError(
        f"Column {name!r} holds {data_type}, and these {values.type} values, such as {example!r:.60}, "
        f"do not all fit that. {fix}"
    )


def _cast(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    if values.type == data_type:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), data_type)
    if lists.is_list_type(data_type) and lists.has_items(values.type):
        return lists.with_items(values, _cast(values.flatten(), data_type.value_type))
    if pa.types.is_struct(data_type) and pa.types.is_struct(values.type):
        given = lists.members_of(values)
        members = {each.name: _cast(given.pop(each.name, pa.nulls(len(values))), each.type) for each in data_type}
        if not given:
            return lists.from_members(members, arrow.numbers(values.is_null()))
    elif (cast := _cast_fixed_width(as_vectors(values), data_type)) is not None:
        return cast
    raise _DoesNotFitError(values)


def _cast_fixed_width(values: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    given, wanted = values.type, data_type
    while pa.types.is_fixed_size_list(given) and pa.types.is_fixed_size_list(wanted):
        given, wanted = given.value_type, wanted.value_type
    # A time without a zone is no instant, and Arrow would take it for UTC.
    is_same_kind = given.id == wanted.id and bool(getattr(given, "tz", None)) == bool(getattr(wanted, "tz", None))
    if not (is_same_kind or (is_number(given) and is_number(wanted))):
        return None
    try:
        cast = values.cast(data_type)
        back, original = arrow.to_numpy(cast.cast(values.type)), arrow.to_numpy(values)
    except pa.ArrowException:
        return None
    return cast if np.all((back == original) | (original != original)) else None


def as_vectors(values: pa.Array) -> pa.Array:
    """Lists of numbers, bools or times as vectors, if they have one shape. Other values are returned as they are."""
    data_type = _vector_type(values)
    if data_type == values.type or not has_fixed_width(data_type):
        return values
    return values.cast(data_type)


def _vector_type(values: pa.Array) -> pa.DataType:
    if pa.types.is_fixed_size_list(values.type):
        return pa.list_(_vector_type(values.flatten()), values.type.list_size)
    if lists.is_list_type(values.type):
        lengths = values.value_lengths().drop_null().unique().to_pylist()
        if len(lengths) == 1 and lengths[0]:
            return pa.list_(_vector_type(values.flatten()), lengths[0])
    return values.type
