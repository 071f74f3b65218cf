"""The different values of a column."""

import pyarrow as pa
import pyarrow.compute as pc

from imagestore._base.errors import BadTypeError, UnknownKeyError
from imagestore._index.boxes import LABEL, is_box_type
from imagestore._index.lists import is_list_type, members_of
from imagestore._index.types import type_name
from imagestore._read.selection import Selection


def classes(selection: Selection, column: str) -> list[object]:
    """The sorted values of a column, of its lists' items or of its boxes' labels, without missing ones and NaN."""
    _refuse_box_member(selection, column)
    values = selection.column(column)
    data_type = values.type
    while is_list_type(values.type) or pa.types.is_fixed_size_list(values.type):
        values = values.flatten()
    if pa.types.is_struct(values.type):
        values = members_of(values).get(LABEL, values)
    if pa.types.is_nested(values.type):
        raise BadTypeError(
            f"Column {column!r} of {selection.location} holds {type_name(data_type)}, which has no single {LABEL!r} "
            "to list. Use pyarrow.compute.unique on the member that you mean."
        )
    if pa.types.is_floating(values.type):
        values = pc.add(values.cast(pa.float64()), 0.0)  # This turns -0.0 into 0.0, which it equals.
        values = values.filter(pc.invert(pc.is_nan(values)))
    return sorted(values.drop_null().unique().to_pylist())


def _refuse_box_member(selection: Selection, name: str) -> None:
    """If this is no column's name but that of a member of some boxes, say how to list its values."""
    if name in selection.index.schema.names:
        return
    for column, data_type in selection.index.types.items():
        if is_box_type(data_type) and name in (member.name for member in data_type.value_type):
            call = f"store.classes({column!r})" if name == LABEL else f"store.boxes({column!r})[{name!r}].unique()"
            raise UnknownKeyError(
                f"{selection.location} has no column {name!r}, but the boxes in {column!r} have that member. "
                f"Use {call}."
            )
