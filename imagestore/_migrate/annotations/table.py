"""What every reader of annotations gives: a list of images, and a table of the objects in them."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from imagestore._index.boxes import BOX_SIDES, LABEL
from imagestore._migrate.common import columns
from imagestore._migrate.common.types import Array, Findings

BOX_COLUMN = "objects"
UNUSED_CLASSES = "the names of classes without objects"  # The verdict names this as an exception.
NO_SIZE = (0, 0)
SLACK_PIXELS = 2  # Rounding, and counting from 1, put boxes this far outside their images.

_OBJECTS_PER_CHUNK = 1 << 16
_RESERVED_MEMBERS = frozenset({"id", "sample", "", LABEL, *BOX_SIDES})
_SIMPLE_TYPES = frozenset({int, float, bool, str})


class Box(NamedTuple):
    top: float
    left: float
    height: float
    width: float

    @classmethod
    def around(cls, xs: Sequence[float], ys: Sequence[float]) -> "Box":
        """The bounds of some points."""
        return cls(top=min(ys), left=min(xs), height=max(ys) - min(ys), width=max(xs) - min(xs))


NO_BOX = Box(top=np.nan, left=np.nan, height=np.nan, width=np.nan)


@dataclass
class Objects:
    """Some objects. For each, `entries` has the number of its image, and `boxes` has a row in the order of `Box`."""

    entries: Array
    boxes: Array
    members: dict[str, pa.Array]

    def __len__(self) -> int:
        return len(self.entries)

    def take(self, rows: Array) -> "Objects":
        members = {name: values.take(rows) for name, values in self.members.items()}
        return Objects(entries=self.entries[rows], boxes=self.boxes[rows], members=members)


@dataclass
class Annotations:
    """One COCO file, one column, or all the YOLO or VOC files of a folder. An *entry* is what it says of one image."""

    path: str
    names: list[str]  # Each entry's image has this name, or its annotation file does if `are_files`.
    sizes: list[tuple[int, int]]  # Each entry states this height and width, or `NO_SIZE`.
    objects: Objects
    findings: Findings
    are_files: bool = False
    are_fractions: bool = False  # The boxes are in parts of the image's height and width, and not in pixels.
    stated_names: list[str | None] | None = None  # The annotation files give their images these names.
    broken: list[int] = field(default_factory=list)  # --skip-errors passed over these entries.


class ObjectCollector:
    """Collects objects one at a time, and keeps only the latest as Python values."""

    def __init__(self) -> None:
        self._entries, self._sides = array("q"), array("d")
        self._latest: list[Mapping[str, object]] = []
        self._chunks: list[tuple[int, dict[str, pa.Array]]] = []

    def add(self, entry: int, box: Box, members: Mapping[str, object]) -> None:
        self._entries.append(entry)
        self._sides.extend(box)
        self._latest.append(members)
        if len(self._latest) == _OBJECTS_PER_CHUNK:
            self._end_chunk()

    def finish(self) -> Objects:
        self._end_chunk()
        boxes = np.array(self._sides, np.float64).reshape(-1, len(BOX_SIDES))
        return Objects(entries=np.array(self._entries, np.int64), boxes=boxes, members=_concat_members(self._chunks))

    def _end_chunk(self) -> None:
        rows, self._latest = self._latest, []
        names = dict.fromkeys(name for row in rows for name in row)
        members = {name: columns.concat_columns([[row.get(name) for row in rows]]) for name in names}
        self._chunks.append((len(rows), members))


def concat_objects(parts: Sequence[Objects]) -> Objects:
    return Objects(
        entries=np.concatenate([part.entries for part in parts]),
        boxes=np.concatenate([part.boxes for part in parts]),
        members=_concat_members([(len(part), part.members) for part in parts]),
    )


def _concat_members(parts: list[tuple[int, dict[str, pa.Array]]]) -> dict[str, pa.Array]:
    """Join the members of runs of objects, each given with its length. Those without any value are dropped."""
    names = dict.fromkeys(name for _, members in parts for name in members)
    joined = {
        name: columns.concat_columns([members.get(name, pa.nulls(count)) for count, members in parts]) for name in names
    }
    return {name: values for name, values in joined.items() if values.null_count < len(values)}


def add_attributes(members: dict[str, object], attributes: Iterable[tuple[str, object]]) -> list[str]:
    """Add the numbers, booleans and strings to an object's members, and return the names of the other values."""

    def is_taken(name: str) -> bool:
        return name in _RESERVED_MEMBERS or name in members

    others = []
    for name, value in attributes:
        if type(value) in _SIMPLE_TYPES:
            members[columns.free_name(name, is_taken)] = value
        elif has_content(value):
            others.append(name)
    return others


def has_content(value: object) -> bool:
    """Whether a value from JSON or YAML says anything. Many tools write keys that they leave empty."""
    if isinstance(value, dict):
        return any(map(has_content, value.values()))
    if isinstance(value, list):
        return any(map(has_content, value))
    return value is not None and value != ""


def numbers_of(value: object) -> list[float]:
    """A JSON list of numbers as floats, also where they are written as strings. Any other value gives none."""
    try:
        return [*map(float, value)] if isinstance(value, list) else []
    except (TypeError, ValueError, OverflowError):
        return []


def stated_size(height: object, width: object) -> tuple[int, int]:
    """The size that an annotation gives its image. Tools that do not know it write zeros or nothing."""
    size = numbers_of([height, width])
    return (round(size[0]), round(size[1])) if size and all(1 <= side < 2**31 for side in size) else NO_SIZE
