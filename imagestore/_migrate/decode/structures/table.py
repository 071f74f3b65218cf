"""Holds the images that were found in a value, with their columns."""

from dataclasses import dataclass, field
from typing import Any

from imagestore._migrate.common import columns
from imagestore._migrate.common.types import Array, Column, DecodedBatch, Origin, Pixels
from imagestore._migrate.decode.structures.axes import Axes


@dataclass(slots=True)
class ImageTable:
    """Images with their columns and keys. `images` is a stack if `axes` is set, or else a sequence in any form."""

    images: Any
    axes: Axes | None = None
    columns: dict[str, Column] = field(default_factory=dict)
    keys: Column = None
    is_single: bool = False  # A single image takes its key and label from its file and folder.
    is_cifar: bool = False
    field_values: dict[str, Any] = field(default_factory=dict)  # Each key that --field names has a sequence of images.

    def __len__(self) -> int:
        return len(self.images)

    def add(self, name: str, values: Column) -> None:
        if name == "id" and self.keys is None:
            self.keys = values
            return
        name = columns.free_name(name, lambda each: each in self.columns or columns.is_reserved(each))
        self.columns[name] = columns.keep_lists(values)

    def add_constant(self, name: str, value: object) -> None:
        self.add(name, [value] * len(self))

    def batch(
        self,
        images: Array | list[Pixels],
        rows: slice | list[int],
        mode: str | None = None,
        origins: list[Origin] | None = None,
    ) -> DecodedBatch:
        keys = None if self.keys is None else columns.rows_of(self.keys, rows)
        values = {name: columns.rows_of(column, rows) for name, column in self.columns.items()}
        fields = {key: _field_rows(items, rows) for key, items in self.field_values.items()}
        return DecodedBatch(images=images, columns=values, keys=keys, mode=mode, origins=origins, field_values=fields)


def _field_rows(items: Any, rows: slice | list[int]) -> list[object]:
    if isinstance(rows, slice):
        return list(items[rows])
    part = items[rows[0] : rows[-1] + 1]
    return [part[row - rows[0]] for row in rows]
