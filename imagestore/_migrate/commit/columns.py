"""Fits new values to the store's columns, and remembers where that changed their form."""

import re

import pyarrow as pa

from imagestore._index.boxes import is_box_type
from imagestore._migrate.common import columns
from imagestore._store import ImageStore, selection_of
from imagestore._write.transaction import Transaction

# These are keys of the manifest's `migration`. A column's name follows those that end in a colon.
_EXACT_BYTES = "exact_bytes"
_UNWRAPPED = "unwrapped:"
_BYTES_AS_TEXT = "bytes_as_text:"

_OVERFLOW_SUFFIXES = re.compile("(_float|_int|_text|_bytes)*")

BYTES_AS_TEXT_LOSS = "the exact bytes of the column {!r}, which the store has as text (a new store would keep them)"


def fit_columns(transaction: Transaction, values: dict[str, pa.Array]) -> tuple[dict[str, pa.Array], list[str]]:
    """The values under the names and types that the store will have for them, and notes on what was changed."""
    migration, notes = transaction.migration, []
    if "options" not in migration:
        migration[_EXACT_BYTES] = "yes"
    # Release 0.1 stored bytes as Latin-1 text, which cannot be turned back, so a store that it began goes on so.
    for name, column in values.items() if _EXACT_BYTES in migration else ():
        if columns.is_binary(column.type) and columns.is_text(transaction.index.types.get(name, pa.null())):
            transaction.cast_column(name, pa.large_binary())
            notes.append(f"the column {name!r} now holds bytes, since some of its values are not UTF-8")
    schema = transaction.index.schema
    assigned = _assign_columns(values, schema)
    for (name, given), (stored_name, stored) in zip(values.items(), assigned.items(), strict=True):
        if stored_name != name and name in schema.names and is_box_type(schema.field(name).type):
            notes.append(f"its own column {name!r} was renamed {stored_name!r}, since the boxes take that name")
        elif stored_name != name:
            notes.append(f"values that do not fit the column {name!r} went into {stored_name!r}")
        if columns.is_list(given.type) and pa.types.is_primitive(stored.type):
            migration[_UNWRAPPED + name] = "yes"
            notes.append(f"lists of one item were unwrapped in the column {name!r}")
        if columns.is_binary(given.type) and columns.is_text(stored.type):
            migration[_BYTES_AS_TEXT + name] = "yes"
    return assigned, notes


def _assign_columns(values: dict[str, pa.Array], schema: pa.Schema) -> dict[str, pa.Array]:
    """Cast each column to the type that the store has for it, and return the columns under their stored names.

    A stored column keeps its first type. Values that cannot be cast to it go unchanged into an overflow column, whose
    name ends in _float, _int, _text or _bytes. Vectors of one number become numbers, unless the store has lists or
    text in that column.
    """
    result: dict[str, pa.Array] = {}
    for name, column in values.items():
        if columns.has_one_item(column.type) and _takes_numbers(schema, name):
            column = columns.unwrap(column)
        if pa.types.is_floating(column.type):
            suffix, overflow_type = "_float", column.type
        elif pa.types.is_integer(column.type):
            suffix, overflow_type = "_int", column.type
        elif columns.is_binary(column.type):
            suffix, overflow_type = "_bytes", column.type
        else:
            suffix, overflow_type = "_text", pa.string()
        other, wanted = name, column.type
        while True:
            if other in schema.names and not pa.types.is_null(schema.field(other).type):
                converted = columns.try_cast(column, schema.field(other).type)
            else:
                converted = columns.try_cast(column, wanted)
            if converted is not None and (other == name or other not in values):
                break
            other, wanted = other + suffix, overflow_type
        result[other] = converted
    return result


def _takes_numbers(schema: pa.Schema, name: str) -> bool:
    kind = schema.field(name).type if name in schema.names else pa.null()
    return bool(pa.types.is_null(kind) or pa.types.is_primitive(kind))


def overflow_columns(name: str, names: list[str]) -> list[str]:
    """Those of `names` that may hold values of the column `name`: itself and its overflow columns."""
    return [other for other in names if other.startswith(name) and _OVERFLOW_SUFFIXES.fullmatch(other, len(name))]


def column_losses(store: ImageStore) -> list[str]:
    """What the store's columns do not keep of the values that any run gave them."""
    snapshot = selection_of(store).snapshot
    migration, names = snapshot.manifest.migration, snapshot.index.schema.names
    losses = []
    for name in names:
        if _BYTES_AS_TEXT + name in migration:
            losses.append(BYTES_AS_TEXT_LOSS.format(name))
        if _UNWRAPPED + name in migration and f"{name}_text" in names:
            losses.append(
                f"the column {name!r} as one column of lists: its first lists, of one item each, were unwrapped, "
                f"and later values are in {name + '_text'!r}"
            )
    return losses
