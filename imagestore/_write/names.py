"""Renaming and dropping columns and fields. No pixel moves: a field keeps its folder under any name."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from imagestore._base.errors import BadTypeError, BadValueError, UnknownKeyError
from imagestore._base.progress import progress_bar
from imagestore._base.warn import warn
from imagestore._format.field import MAIN_FIELD, check_field_name
from imagestore._index import edits
from imagestore._index.columns import check_column_name
from imagestore._write.transaction import Transaction

_MIGRATION_COLUMNS = ("source", "key")


def rename(transaction: Transaction, names: object) -> None:
    """See `ImageStore.rename`."""
    if not isinstance(names, Mapping):
        raise BadTypeError(f"rename takes a mapping such as {{'lable': 'label'}}, not {names!r:.60}.")
    columns, fields = _columns_and_fields(transaction, names)
    columns, fields = ([old for old in each if names[old] != old] for each in (columns, fields))
    for old in columns:
        check_column_name(names[old])
    for old in fields:
        check_field_name(names[old])
    kept = (transaction.index.types.keys() - columns) | (transaction.fields.keys() - fields)
    for new, uses in Counter(names[old] for old in (*columns, *fields)).items():
        if uses > 1 or new in kept:
            raise BadValueError(
                f"{transaction.location} would have two columns or fields called {new!r}.",
                "Use another name, or drop the other one first.",
            )
    _apply(transaction, {old: names[old] for old in columns}, {old: names[old] for old in fields})


def drop(transaction: Transaction, names: object) -> None:
    """See `ImageStore.drop`."""
    if not isinstance(names, Iterable):
        raise BadTypeError(f"drop takes the names of columns or fields, not {names!r:.60}.", "For rows, use delete.")
    columns, fields = _columns_and_fields(transaction, [names] if isinstance(names, str) else names)
    _apply(transaction, dict.fromkeys(columns), dict.fromkeys(fields))


def warn_of_fields(transaction: Transaction, columns: Any) -> None:
    """Warn the caller of `ImageStore.update` of each column that it has written under a field's name."""
    for name in transaction.fields:
        if columns is not None and name in getattr(columns, "column_names", columns):
            warn(
                f"update writes a column called {name!r}, and leaves the field {name!r} of {transaction.location} "
                f"alone. store.drop({name!r}) removes the column, and store.add_field makes a field of new images."
            )


def _columns_and_fields(transaction: Transaction, names: Iterable[object]) -> tuple[list[str], list[str]]:
    """Sort names that may be changed. One that is both a column's and a field's means the column."""
    location, columns, fields = transaction.location, [], []
    for name in names:
        if not isinstance(name, str):
            raise BadTypeError(f"{name!r:.60} is not the name of a column or a field.", "For rows, use delete.")
        if name in _MIGRATION_COLUMNS and name in transaction.index.types and transaction.base.sources.parts:
            raise BadValueError(
                f"The column {name!r} of {location} must stay, since migrate and verify --against find images by it.",
                "store.select(store.ids).copy(dest) makes a store that has no record of its sources, and can lose it.",
            )
        if name in transaction.index.names[1:]:
            columns.append(name)
        elif name in ("id", MAIN_FIELD):
            raise BadValueError(f"Every store has {name!r}, so it cannot be renamed or dropped.")
        elif name in transaction.fields:
            fields.append(name)
        else:
            raise UnknownKeyError(
                f"{location} has no column or field {name!r}. It has the columns {transaction.index.names} "
                f"and the fields {list(transaction.fields)}."
            )
    return columns, fields


def _apply(transaction: Transaction, columns: Mapping[str, str | None], fields: Mapping[str, str | None]) -> None:
    """Give columns and fields their new names, or drop them for None."""
    if not (columns or fields):
        return
    entries, dropped = {}, transaction.dropped
    for name, entry in transaction.fields.items():
        new, folder = fields.get(name, name), entry.folder or name
        if new is None:
            dropped += (folder,)
        else:
            entries[new] = replace(entry, folder="" if folder == new else folder)
    index = edits.rename_fields(edits.rename_columns(transaction.index, columns), fields)
    transaction.edit(index, fields=entries, dropped=dropped)
    with progress_bar("Rewriting the index", len(index), "rows") as bar:
        for number, part in enumerate(index.parts):
            transaction.edit(edits.apply_renames(transaction.index, number))
            bar.update(len(part))
