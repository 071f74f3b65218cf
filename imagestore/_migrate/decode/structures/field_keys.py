"""Finds the keys, columns and positions that `--field` names, and lines their images up with a table's."""

from typing import Any

import pyarrow as pa

from imagestore._base.errors import SourceError
from imagestore._migrate.common.columns import text_of
from imagestore._migrate.decode.structures.normalise import normalise
from imagestore._migrate.decode.structures.table import ImageTable
from imagestore._migrate.decode.structures.values import describe_value, encoded_bytes, length_of


def split_off_fields(values: dict[str, Any], keys: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values without these keys, and those of the keys that they have. A key such as a/b reaches inside."""
    found: dict[str, Any] = {}
    for key in keys:
        values, taken = _take(values, key)
        if taken:
            found[key] = taken[0]
    return values, found


def _take(values: dict[Any, Any], key: str) -> tuple[dict[Any, Any], list[object]]:
    names = {text_of(name): name for name in values}
    outer, _, inner = key.partition("/")
    if key in names:
        rest = type(values)(values)
        return rest, [normalise(rest.pop(names[key]))]
    if inner and outer in names and isinstance(group := normalise(values[names[outer]]), dict):
        group, taken = _take(group, inner)
        rest = type(values)(values)
        rest[names[outer]] = group
        if taken and not group:
            del rest[names[outer]]
        return rest, taken
    return values, []


def attach_field_values(tables: list[ImageTable], found: dict[str, Any]) -> None:
    """Give the table each field's images, in its own order."""
    for key, value in found.items():
        if len(tables) != 1:
            raise SourceError(
                f"has {len(tables)} sets of images beside {key!r}, so --field cannot tell whose that is.",
                "Choose one with --images.",
                flag="--images",
            )
        tables[0].field_values[key] = _in_order_of(tables[0], key, value)


def _in_order_of(table: ImageTable, key: str, value: Any) -> Any:
    if isinstance(value, dict) and not encoded_bytes(value) and isinstance(table.keys, list):
        known = set(table.keys)
        if orphans := [own for own in value if own not in known]:
            raise SourceError(f"has {orphans[0]!r} under {key!r}, and no image of that key.")
        return [value.get(own) for own in table.keys]
    if table.is_single:
        return [value]
    if length_of(value) != len(table):
        raise SourceError(
            f"has {len(table):,} images, and {key!r} is {describe_value(value)}.", "--field needs one for each image."
        )
    return value.to_pylist() if isinstance(value, pa.Array) else value
