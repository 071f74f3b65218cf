"""Turns the values that lie beside the images into their columns, and reports those that fit no image."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from imagestore._migrate.common.columns import text_of
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.text_losses import report_text_losses
from imagestore._migrate.common.types import Findings, Unusable
from imagestore._migrate.decode.structures.classes import class_list, is_label, name_classes
from imagestore._migrate.decode.structures.kinds import is_likely_image, kind_of
from imagestore._migrate.decode.structures.normalise import normalise
from imagestore._migrate.decode.structures.table import ImageTable
from imagestore._migrate.decode.structures.values import (
    ARRAYS,
    MAX_RECORD_ITEMS,
    SCALARS,
    describe_value,
    first_items,
    length_of,
    opaque_part,
)
from imagestore._migrate.find.names import natural_key, without_digits


def attach_columns(
    tables: list[ImageTable], others: dict[str, Any], options: Options, findings: Findings, *, are_columns: bool = False
) -> None:
    """Add `others` to the tables. `are_columns` says that they come from the same table of rows as the images do.

    A scalar goes to every table. A column can be matched to the images only if there is one table.
    """
    table = tables[0] if len(tables) == 1 else None
    is_sorted = bool(table and not are_columns and _are_sorted_names(table.keys))
    column = options.objects_column
    if column and table and table.is_single and isinstance(others.get(column), dict):
        report_text_losses(column, others[column], findings)
        others = others | {column: text_of(others[column])}  # --annotations needs its lists in one column.
    has_order = bool(table and table.keys is None)  # Images that came in a sequence may be labelled by position.
    if has_order and "id" in others:
        others = {"id": others["id"]} | others  # The ids come first, since a dict beside them may be keyed by them.
    class_lists = {} if are_columns else _class_lists(tables, others)
    for name, value in _flatten_dicts(
        {name: value for name, value in others.items() if name not in class_lists}, table, has_order=has_order
    ):
        if isinstance(value, SCALARS) and tables and kind_of(value, options) is None:
            add_constant_column(tables, name, value)
        elif table is None or isinstance(value, Unusable):
            leave_out_entries({name: value}, findings)
        elif (opaque := opaque_part(value)) is not None:
            findings.leave_out(f"{name!r}, which holds {describe_value(opaque)}")
        elif table.is_single and not is_likely_image(value, options):
            report_text_losses(name, value, findings)
            table.add(name, [value[:] if isinstance(value, ARRAYS) else value])
        elif not table.is_single and length_of(value) == len(table) and not _are_images(value, options):
            report_text_losses(name, value, findings)
            table.add(name, value)
            if is_sorted and not isinstance(others.get(name), dict):
                findings.leave_out(f"which image each of {name!r} is for: it was matched to their sorted names")
        else:
            leave_out_entries({name: value}, findings)
    for name, class_names in class_lists.items():
        if not name_classes(tables, class_names):
            leave_out_entries({name: others[name]}, findings)


def add_constant_column(tables: list[ImageTable], name: str, value: object) -> list[ImageTable]:
    for table in tables:
        table.add_constant(name, value)
    return tables


def leave_out_entries(entries: dict[str, Any], findings: Findings) -> None:
    for name, value in entries.items():
        findings.leave_out(f"{name!r}, {describe_value(value)}")


def _class_lists(tables: list[ImageTable], others: dict[str, Any]) -> dict[str, list[str]]:
    """Those of `others` that list the names of the classes, rather than a value for each image."""
    if any(table.is_single for table in tables):
        return {}
    if len(tables) == 1 and not any(map(is_label, [*others, *tables[0].columns])):
        return {}  # Without numbered labels, such names are the labels themselves.
    return {name: found for name, value in others.items() if (found := class_list(name, value))}


def _are_images(column: Any, options: Options) -> bool:
    if isinstance(column, pa.Array):
        return False
    first = first_items(column if isinstance(column, list | tuple) else column[:1])[:1]
    return any(is_likely_image(normalise(item), options) for item in first)


def _are_sorted_names(keys: object) -> bool:
    """Whether these may be in another order than they were written in, as HDF5's are. A numbered series is not."""
    if not (isinstance(keys, list) and all(isinstance(key, str) for key in keys)):
        return False
    return len(set(map(without_digits, keys))) > 1 and keys == sorted(keys, key=natural_key)


def _flatten_dicts(
    others: dict[str, Any], table: ImageTable | None, prefix: str = "", *, has_order: bool
) -> Iterator[tuple[str, Any]]:
    """The entries, with each dict turned into a column by the images' keys, or else into entries such as "a.b"."""
    for name, value in others.items():
        if not isinstance(value, dict) or table is None or prefix.count(".") >= 2:
            yield prefix + name, value
        elif (column := _by_key(name, value, table)) is not None:
            yield prefix + name, column
        elif has_order and is_label(name) and value and value.keys() == set(range(len(table))):
            yield prefix + name, [value[position] for position in range(len(table))]
        elif len(value) <= 4 * MAX_RECORD_ITEMS and len(set(map(text_of, value))) == len(value):
            inner = {text_of(key): normalise(item) for key, item in value.items()}
            yield from _flatten_dicts(inner, table, f"{prefix}{name}.", has_order=has_order)
        else:
            yield prefix + name, value


def _by_key(name: str, value: dict[Any, Any], table: ImageTable) -> list[Any] | None:
    """A column from a dict of the images' keys. The checks keep out a dict of class numbers."""
    keys: Any = table.keys
    if isinstance(keys, np.ndarray) and keys.ndim == 1:
        keys = keys.tolist()
    is_per_image = isinstance(keys, list) and (is_label(name) or 2 * len(value) > len(table))
    return [value.get(key) for key in keys] if is_per_image and value and value.keys() <= set(keys) else None
