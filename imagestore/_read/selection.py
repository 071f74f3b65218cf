"""What a store or a view shows: some rows of a snapshot, and one of its fields.

Everything above the read path takes a `Selection`, and names rows by their *positions* in the snapshot's index.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imagestore._base.arrays import Array, Ints, all_in_range, as_numpy, split_by_size, take_or_scalar
from imagestore._base.errors import BadTypeError, BadValueError, UnknownKeyError
from imagestore._format.field import MAIN_FIELD
from imagestore._format.geometry import Places
from imagestore._format.manifest import FieldEntry
from imagestore._index import arrow
from imagestore._index.ids import Ids, id_at, parse_ids
from imagestore._index.table import NOT_FOUND, require_found
from imagestore._native import search
from imagestore._read.reader import FieldReader
from imagestore._read.region import AnyRegion, Region, box_count, resolve_region
from imagestore._read.snapshot import Snapshot, SnapshotRef
from imagestore._storage.paths import folder_from_state

_ROWS_PER_STEP = 1 << 16


class Selection:
    """The rows at `positions`, in that order, or all of them."""

    def __init__(self, snapshot: Snapshot, positions: Ints | None = None, field: str = MAIN_FIELD) -> None:
        self.snapshot, self.positions, self.field = snapshot, positions, field
        self.index = snapshot.index

    def to_state(self) -> dict[str, Any]:
        """Plain values from which `from_state` opens this selection again. Pickles hold them, so keys never go."""
        folder, snapshot = self.snapshot.folder.to_state(), self.snapshot.ref._asdict()
        return {"storage": folder, "snapshot": snapshot, "positions": self.positions, "field": self.field}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        snapshot = Snapshot.open(folder_from_state(state["storage"]), ref=SnapshotRef(**state["snapshot"]))
        return cls(snapshot, state["positions"], state["field"])

    def __len__(self) -> int:
        return len(self.index if self.positions is None else self.positions)

    @property
    def location(self) -> str:
        """What to call this in a message."""
        return ("" if self.positions is None else "this view of ") + self.snapshot.folder.location()

    @property
    def entry(self) -> FieldEntry:
        """What the manifest says of the field. Unlike `reader`, this is there before the first image is."""
        return self.snapshot.manifest.fields[self.field]

    @property
    def reader(self) -> FieldReader:
        return self.snapshot.reader(self.field)

    def with_field(self, field: str) -> "Selection":
        """The same rows of another field."""
        fields = list(self.snapshot.manifest.fields)
        if field not in fields:
            raise UnknownKeyError(f"{self.location} has no field {field!r}. It has {fields}.")
        return Selection(self.snapshot, self.positions, field)

    def with_positions(self, positions: Ints) -> "Selection":
        """The same field of other rows."""
        return Selection(self.snapshot, positions, self.field)

    def positions_at(self, ordinals: Ints) -> Ints:
        """The positions of the rows that have these ordinals in the selection."""
        return ordinals if self.positions is None else self.positions[ordinals]

    def iter_positions(self, rows: int) -> Iterator[Ints]:
        """All the positions in order, so many at a time."""
        for first in range(0, len(self), rows):
            yield self.positions_at(np.arange(first, min(first + rows, len(self)), dtype=np.int64))

    def iter_batches(self, batch_bytes: int = 16 << 20) -> Iterator[Ints]:
        """All the positions in order, in batches whose whole images take about `batch_bytes`."""
        for positions in self.iter_positions(_ROWS_PER_STEP):
            places = self.places(positions)
            sizes = np.full(len(positions), places.height * places.width * self.reader.geometry.pixel_bytes, np.int64)
            for batch in split_by_size(sizes, batch_bytes):
                yield positions[batch]

    @cached_property
    def _sorted_positions(self) -> Ints:
        assert self.positions is not None
        return np.append(np.sort(self.positions), len(self.index))

    def find(self, ids: Ids) -> Ints:
        """The position of each checked id, or `NOT_FOUND`."""
        positions = self.index.find(ids)
        if self.positions is not None:
            positions[self._sorted_positions[search(self._sorted_positions, positions)] != positions] = NOT_FOUND
        return positions

    def locate(self, ids: Any) -> Ints:
        """The positions of a user's ids, which must all be here."""
        ids = parse_ids(ids)
        positions = self.find(ids)
        if not all_in_range(positions, len(self.index)):
            require_found(self.index, ids, positions, self.location)
        return positions

    def id_of(self, position: int) -> int | str:
        return id_at(self.index.column("id", np.array([position], np.int64)), 0)

    def _has_column(self, name: object) -> bool:
        return isinstance(name, str) and name in self.index.types

    def column(self, name: str, positions: Ints | None = None) -> pa.Array:
        """A copy of `id` or of a user's column, at `positions` or for the whole selection."""
        if not self._has_column(name):
            raise UnknownKeyError(f"{self.location} has no column {name!r}. It has {self.index.schema.names}.")
        values = self.index.column(name, self.positions if positions is None else positions)
        return values.cast(pa.int64()) if name == "id" and pa.types.is_null(values.type) else values

    def values(self, name: str, positions: Ints | None = None) -> Array:
        """`column` as NumPy."""
        if not self._has_column(name) or not len(self.index):
            return arrow.to_numpy(self.column(name, positions))
        return self.index.values(name, self.positions if positions is None else positions)

    def table(self, positions: Ints | None = None) -> pa.Table:
        """A copy of the ids and the user's columns."""
        names = self.index.schema.names
        return pa.Table.from_arrays([self.column(name, positions) for name in names], names)

    def filter(self, condition: Any) -> "Selection":
        """The rows for which a mask or an Arrow expression is true."""
        mask = self._evaluate(condition) if isinstance(condition, pc.Expression) else condition
        if isinstance(mask, pa.Array | pa.ChunkedArray) and pa.types.is_boolean(mask.type):
            mask = arrow.to_numpy(mask.combine_chunks() if isinstance(mask, pa.ChunkedArray) else mask)
        mask = as_numpy(mask.filled(False) if np.ma.isMaskedArray(mask) else mask)
        if mask.dtype != bool and mask.size:
            raise BadTypeError(
                f"where takes a bool mask or an Arrow expression such as pc.field('label') == 3, not "
                f"{condition!r:.60}. To choose by id, use select(ids)."
            )
        if mask.shape != (len(self),):
            raise BadValueError(f"The mask has shape {mask.shape}; give one bool for each of {len(self)} rows.")
        return self.with_positions(self.positions_at(np.flatnonzero(mask)))

    def _evaluate(self, expression: pc.Expression) -> pa.ChunkedArray:
        from pyarrow import acero

        names = _columns_used_by(expression, self.index.names)
        read = self.index.chunks if self.positions is None and len(self) else self.column
        table = pa.Table.from_arrays(list(map(read, names)), names)
        nodes = [
            acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
            acero.Declaration("project", acero.ProjectNodeOptions([expression], ["match"])),
        ]
        try:
            return acero.Declaration.from_sequence(nodes).to_table(use_threads=False)["match"]
        except pa.ArrowException as error:
            why = str(error).split(" in id: ")[0]  # Arrow adds the whole table to its message.
        del table, nodes  # A traceback would keep the index mapped.
        columns = ", ".join(f"{field.name} ({field.type})" for field in self.index.schema)
        raise BadValueError(f"Cannot filter {self.location} by {expression}: {why}. Its columns are {columns}.")

    def places(self, positions: Ints) -> Places:
        """Where these rows' images lie, and their sizes."""
        if size := self.reader.geometry.size:
            return Places(self.index.rows(self.field, positions), *size)
        return Places(*self.index.rows_and_sizes(self.field, positions))

    def require_a_box_each(self, region: AnyRegion, *, is_resized: bool = False) -> None:
        """Refuse a region of many boxes that has not one for each row, or whose crops would differ in size."""
        if box_count(region) not in (None, len(self)):
            raise BadValueError(
                f"The region has {box_count(region)} boxes for the {len(self)} rows of {self.location}. "
                "Give one top and left for each row, or plain ints for all."
            )
        if isinstance(region, Region) and not is_resized:
            resolve_region(region, 0, 0)

    @cached_property
    def numbering(self) -> tuple[int, int, int] | None:
        """The first id, the number of ids and the first row, if an id's row and size follow by arithmetic."""
        first_id, first_row = self.index.first_id, self.index.row_shift(self.field)
        if first_id is None or first_row is None or self.positions is not None:
            return None
        return (first_id, len(self.index), first_row) if self.reader.geometry.is_fixed_size else None

    def read(self, positions: Ints) -> Array | list[Array]:
        """Whole images: one array if they have one size, and otherwise a list of views of one buffer."""
        reader, places = self.reader, self.places(positions)
        pixels, channels = reader.read(places), reader.geometry.channels
        heights, widths = np.atleast_1d(places.height, places.width)
        if not len(heights) or (np.ptp(heights) == 0 and np.ptp(widths) == 0):
            return pixels.reshape(len(positions), heights.max(initial=0), widths.max(initial=0), *channels)
        pieces = zip(np.split(pixels, np.cumsum(heights * widths)[:-1]), heights, widths, strict=True)
        return [piece.reshape(height, width, *channels) for piece, height, width in pieces]


def _columns_used_by(expression: pc.Expression, names: list[str]) -> list[str]:
    """All the columns that an expression uses, and perhaps a few more. Arrow only shows them in its text."""
    text = str(expression)
    if "FieldPath" in text:  # A column is given by its number.
        return names
    return [name for name in names if name in text and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)] or ["id"]


def require_same_sizes(fields: Sequence[Selection], positions: Ints, fix: str) -> None:
    """Refuse to cut one box from fields that differ in size, where it would show different things."""
    main, *others = (field.places(positions) for field in fields)
    for field, places in zip(fields[1:], others, strict=True):
        if np.any(differs := (places.height != main.height) | (places.width != main.width)):
            first = int(np.argmax(differs))
            own, other = ("x".join(str(take_or_scalar(side, first)) for side in each[1:]) for each in (places, main))
            raise BadValueError(
                f"Id {field.id_of(positions[first])!r} of {field.location} has a {own} {field.field!r} for a {other} "
                f"{fields[0].field!r}, so one box cannot cut both. {fix}"
            )
