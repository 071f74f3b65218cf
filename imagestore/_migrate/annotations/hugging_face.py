"""Reads a column of objects, as Hugging Face's data sets have: a dict of lists, or a list of dicts, for each image.

The column reaches the store as JSON text, like any other such value, and is read from there.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imagestore._base.errors import SourceError
from imagestore._index.boxes import LABEL
from imagestore._migrate.annotations.table import (
    NO_BOX,
    NO_SIZE,
    SLACK_PIXELS,
    Annotations,
    Box,
    ObjectCollector,
    add_attributes,
    numbers_of,
)
from imagestore._migrate.common.columns import text_of
from imagestore._migrate.common.errors import prefix_errors
from imagestore._migrate.common.inventory import list_names
from imagestore._migrate.common.types import Array, Findings

_CONVENTIONS = {
    "xywh": "x, y, width and height",
    "xyxy": "x0, y0, x1 and y1",
    "yxyx": "y0, x0, y1 and x1",
    "cxcywh": "the centre's x and y, width and height",
}
_WITH_CONVENTION = re.compile(rf"(.+):({'|'.join(_CONVENTIONS)})(n?)")
_BOX_KEYS = ("bbox", "bboxes", "box", "boxes")
_CLASS_KEYS = ("label", "labels", "category", "categories", "class", "classes", "name", "category_id", "class_id")
_LABEL_KEYS = (*(f"{key}_name" for key in _CLASS_KEYS), *_CLASS_KEYS)


class ObjectsColumn(NamedTuple):
    """A column that the user named, as in `objects` or `objects:xyxy`."""

    name: str
    convention: str | None = None
    are_fractions: bool = False

    @classmethod
    def parse(cls, text: str) -> "ObjectsColumn":
        match = _WITH_CONVENTION.fullmatch(text)
        return cls(name=match[1], convention=match[2], are_fractions=bool(match[3])) if match else cls(text)


def looks_like_objects(texts: pa.Array) -> bool:
    """Whether any of these texts is JSON with boxes in it."""
    pattern = rf'^[\[{{].*"({"|".join(_BOX_KEYS)})": ?\['
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())


def read_column(column: ObjectsColumn, texts: pa.Array, names: list[str], sizes: Array) -> Annotations:
    """Read each image's value. `sizes` has the height and width that each had in its source, or zeros."""
    path, findings, collector = f"the column {column.name!r}", Findings(), ObjectCollector()
    with prefix_errors(path):
        for entry, text in enumerate(texts):
            for item in _objects_in(text.as_py(), names[entry]):
                numbers = numbers_of(_pop_first(item, _BOX_KEYS))
                members = {LABEL: _pop_first(item, _LABEL_KEYS)}
                add_attributes(members, item.items())
                collector.add(entry, Box._make(numbers) if len(numbers) == 4 else NO_BOX, members)
        objects = collector.finish()
        if column.convention is None and len(objects):
            _check_is_xywh(column.name, objects.boxes, sizes[objects.entries])
            findings.warn(
                f"each box was taken to be {_CONVENTIONS['xywh']} in pixels; confirm that with --annotations "
                f"{column.name}:xywh, or run again with another order, such as {column.name}:xyxy"
            )
        elif column.convention:
            unit = "fractions of the image" if column.are_fractions else "pixels"
            findings.note(f"each box was read as {_CONVENTIONS[column.convention]}, in {unit}")
    objects.boxes = _as_sides(objects.boxes, column.convention or "xywh")
    return Annotations(
        path=path,
        names=names,
        sizes=[NO_SIZE] * len(names),
        objects=objects,
        findings=findings,
        are_fractions=column.are_fractions,
    )


def _objects_in(text: str | None, image: str) -> list[dict[str, Any]]:
    try:
        value = json.loads(text or "[]")
    except json.JSONDecodeError:
        value = None
    if isinstance(value, dict):
        lists = {key: items for key, items in value.items() if isinstance(items, list)}
        if len(set(map(len, lists.values()))) > 1:
            lengths = ", ".join(f"{len(items)} under {key!r}" for key, items in lists.items())
            raise SourceError(f"has lists of different lengths for {image}: {lengths}.")
        if lists or not any(value.values()):
            value = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise SourceError(
            f"has {text!r:.60} for {image}, which is no list of objects.",
            'A value is like {"bbox": [[10, 20, 30, 40]], "category": [3]}, or a list of a dict for each object.',
        )
    for item in value:
        if item.keys().isdisjoint(_BOX_KEYS):
            raise SourceError(f'has no "bbox" for an object of {image}, only {list_names(item, len(item))}.')
    return value


def _pop_first(item: dict[str, Any], keys: tuple[str, ...]) -> object:
    return next((item.pop(key) for key in keys if key in item), None)


def _check_is_xywh(name: str, numbers: Array, sizes: Array) -> None:
    """Raise if the numbers speak against the usual order. Nothing in a data set says which it has."""
    is_known = np.isfinite(numbers).all(axis=1) & sizes.all(axis=1)
    starts, rests, limits = numbers[is_known, :2], numbers[is_known, 2:], sizes[is_known, ::-1] + SLACK_PIXELS
    if len(rests) and rests.max() <= 1 and rests.min() < 1:
        raise SourceError(
            "has boxes that are fractions of the image's size, in an order that it does not state.",
            f"Pass --annotations {name}:xywhn, {name}:xyxyn, {name}:yxyxn or, for YOLO's, {name}:cxcywhn.",
        )
    misfits_as_sizes = (starts + rests > limits).any(axis=1).sum()
    misfits_as_corners = ((rests < starts) | (rests > limits)).any(axis=1).sum()
    if misfits_as_corners < misfits_as_sizes:
        raise SourceError(
            f"has boxes that fit their images better as {_CONVENTIONS['xyxy']} than as {_CONVENTIONS['xywh']}.",
            f"Say which they are, with --annotations {name}:xyxy or {name}:xywh.",
        )


def _as_sides(numbers: Array, convention: str) -> Array:
    """Each row of four numbers as top, left, height and width."""
    first, second = numbers[:, :2], numbers[:, 2:]
    if convention != "yxyx":
        first, second = first[:, ::-1], second[:, ::-1]
    if convention == "cxcywh":
        first = first - second / 2
    return np.hstack([first, second if convention.endswith("wh") else second - first])


def add_class_names(values: pa.Array, feature: object) -> pa.Array:
    """The values as JSON text, with `category_name` beside each `category` whose classes the feature names."""
    classes = dict(_class_lists(feature))

    def name(number: object, names: list[object]) -> object:
        if isinstance(number, list):
            return [name(item, names) for item in number]
        return names[number] if isinstance(number, int) and 0 <= number < len(names) else None

    def with_names(value: object) -> object:
        if isinstance(value, dict):
            return {f"{key}_name": name(value[key], names) for key, names in classes.items() if key in value} | value
        return [*map(with_names, value)] if isinstance(value, list) else value

    return pa.array([None if row is None else text_of(with_names(row)) for row in values.to_pylist()], pa.string())


def _class_lists(feature: object, member: str | None = None) -> Iterator[tuple[str, list[object]]]:
    """Each member of the objects that has class names, with those. Lists are written in several ways."""
    if isinstance(feature, list):
        for inner in feature:
            yield from _class_lists(inner, member)
    elif isinstance(feature, dict) and member and isinstance(feature.get("names"), list):
        yield member, feature["names"]
    elif isinstance(feature, dict) and "feature" in feature:
        yield from _class_lists(feature["feature"], member)
    elif isinstance(feature, dict) and member is None:
        for key, inner in feature.items():
            yield from _class_lists(inner, key)
