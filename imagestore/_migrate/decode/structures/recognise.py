"""Searches a decoded value for images, and for the values that go with each.

`_Search.tables` picks a method by the value's structure. A new arrangement of values is a branch there or in one of
those methods. A data set's own convention gets a module, as `cifar` has, which `_from_entries` tries first.
"""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from imagestore._base.errors import SourceError
from imagestore._migrate.common.columns import text_of
from imagestore._migrate.common.errors import NoImagesError
from imagestore._migrate.common.inventory import list_names
from imagestore._migrate.common.limits import MAX_VALUE_DEPTH
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Findings
from imagestore._migrate.decode.pickles import ColumnDict
from imagestore._migrate.decode.structures.advice import no_images_error, several_places_error
from imagestore._migrate.decode.structures.attach import add_constant_column, attach_columns, leave_out_entries
from imagestore._migrate.decode.structures.axes import flat_rows_error, image_axes, is_stack
from imagestore._migrate.decode.structures.cifar import cifar_table
from imagestore._migrate.decode.structures.field_keys import attach_field_values, split_off_fields
from imagestore._migrate.decode.structures.kinds import SINGLE, ValueKind, has_stack, is_unlikely_image, kind_of
from imagestore._migrate.decode.structures.normalise import normalise
from imagestore._migrate.decode.structures.records import has_rows, has_usual_keys, is_record
from imagestore._migrate.decode.structures.splits import SPLIT, SPLITS_BY_COUNT, pair_splits, split_and_rest
from imagestore._migrate.decode.structures.table import ImageTable
from imagestore._migrate.decode.structures.values import (
    ARRAYS,
    MAX_RECORD_ITEMS,
    NUMBERS,
    as_array,
    describe_value,
    first_items,
    is_image_struct,
    numeric_shape,
    with_text_keys,
)
from imagestore._migrate.decode.structures.wide import wide_table


def find_tables(value: object, options: Options, findings: Findings) -> list[ImageTable]:
    value = normalise(value)
    if isinstance(value, dict | list | tuple) and not value:
        return []
    tables = _Search(options, findings, options.images).tables(value)
    for table in tables:
        _add_image_paths(table)
    return tables


def _add_image_paths(table: ImageTable) -> None:
    """Hugging Face gives an image as a dict of its bytes and its path."""
    if isinstance(table.images, list) and any(map(is_image_struct, first_items(table.images))):
        paths = [image.get("path") if isinstance(image, dict) else None for image in table.images]
        if any(path is not None for path in paths):
            table.add("image_path", paths)


@dataclass(slots=True)
class _Search:
    """The search at one depth of a value."""

    options: Options
    findings: Findings
    wanted: str | None  # This part of --images has yet to be matched.
    depth: int = 0

    def below(self, wanted: str | None) -> "_Search":
        if self.depth > 2 * MAX_VALUE_DEPTH:
            raise SourceError(f"nests lists and dicts more than {MAX_VALUE_DEPTH} deep.")
        return replace(self, wanted=wanted, depth=self.depth + 1)

    def kind(self, value: Any) -> ValueKind | None:
        return kind_of(value, self.options)

    def attach(self, tables: list[ImageTable], others: dict[str, Any], *, are_columns: bool = False) -> None:
        attach_columns(tables, others, self.options, self.findings, are_columns=are_columns)

    def tables(self, value: Any) -> list[ImageTable]:
        if isinstance(value, dict) and not is_image_struct(value):
            return self._from_mapping(value)
        kind = self.kind(value)
        if kind is None:
            raise no_images_error(value, self.options)
        if (shape := numeric_shape(value)) is not None and len(shape) > 1:
            return [self._from_array(value, shape, kind)]
        if kind in SINGLE:
            return [ImageTable([value], is_single=True)]
        if kind is ValueKind.MANY and not self._is_picked_by_position(value):
            return [ImageTable(value)]
        return self._from_sequence(value)

    def _is_picked_by_position(self, items: Any) -> bool:
        """Whether this is a tuple, and --images or --field names one of its positions."""
        return isinstance(items, tuple) and any(
            key.isdecimal() for key in (self.wanted or "", *self.options.field_keys)
        )

    def _from_array(
        self, value: Any, shape: tuple[int, ...], kind: ValueKind, *, many: bool | None = None
    ) -> ImageTable:
        """The table of one array. `many` says whether it is a stack, if the values around it decide that."""
        array = value if isinstance(value, ARRAYS) else as_array(value)
        if self.options.shape or self.options.layout or len(shape) > 3:
            is_one_row = bool(many and self.options.shape and shape[0] == 1)
            many = kind is ValueKind.MANY or is_one_row
        elif many is None:
            many = is_stack(shape)
        elif many and len(shape) == 2:
            raise flat_rows_error(shape)
        if many and kind is ValueKind.EITHER and (count := shape[0]) > 1:
            self.findings.note(f"an array of shape {shape} was read as {count} grey images; --layout CHW makes it one")
        return ImageTable(array, image_axes(shape[1:], self.options)) if many else ImageTable([array], is_single=True)

    def _from_sequence(self, value: Any) -> list[ImageTable]:
        items = [normalise(item) for item in value]
        if pairs := pair_splits(items, self.options):
            return self._from_sequence(pairs)
        if is_record(items[0], self.options, nested=True) and all(isinstance(i, dict | list | tuple) for i in items):
            return self._from_records(items, None)
        kinds = [self.kind(item) for item in items]
        if (
            (len(items) <= MAX_RECORD_ITEMS and not all(kinds))
            or self._is_picked_by_position(value)
            or all(kind in SINGLE for kind in kinds)
            or (isinstance(value, tuple) and len(items) == 2 and set(kinds) != {ValueKind.NESTED})
        ):
            return self._from_entries(_by_position(items), positional=True)
        parts = [self.below(self.wanted).tables(item) for item in items]
        if isinstance(value, tuple) and len(items) in (2, 3) and set(kinds) == {ValueKind.NESTED}:
            splits = SPLITS_BY_COUNT[len(items)]
            self.findings.note(f"the {len(items)} parts of a tuple were named {', '.join(splits)}")
            for split, tables in zip(splits, parts, strict=True):
                add_constant_column(tables, "split", split)
        return [table for tables in parts for table in tables]

    def _from_records(self, records: list[Any], keys: list[Any] | None) -> list[ImageTable]:
        positional = not isinstance(records[0], dict)
        rows = [record if isinstance(record, dict) else _by_position(record) for record in records]
        names = dict.fromkeys(name for row in rows for name in row)
        entries = with_text_keys({name: [row.get(name) for row in rows] for name in names})
        return self._from_entries(ColumnDict(entries), positional=positional, keys=keys)

    def _from_mapping(self, value: dict[Any, Any]) -> list[ImageTable]:
        if isinstance(value, ColumnDict) and (names := value.attribute_names):
            self.findings.leave_out(f"the DataFrame's attrs ({list_names(names, len(names))})")
        items = {key: normalise(item) for key, item in value.items()}
        is_columns = isinstance(value, ColumnDict) or has_usual_keys(value)
        is_picked = self.wanted and self._matching_names(map(text_of, items))
        has_field = split_off_fields(items, self.options.field_keys)[1]
        if not (is_columns or is_picked or has_field) and (tables := self._from_id_mapping(items)):
            return tables
        entries = with_text_keys(items)
        tables = self._from_entries(ColumnDict(entries) if isinstance(value, ColumnDict) else entries)
        if len(items) == 1 and not is_columns and tables[0].is_single:
            tables[0].keys = list(items)
        return tables

    def _from_id_mapping(self, items: dict[Any, Any]) -> list[ImageTable]:
        """The tables of a dict from ids to images, records or groups. The list is empty for any other dict."""
        kinds = {key: self.kind(item) for key, item in items.items()}
        with_images = {key: items[key] for key, kind in kinds.items() if kind}
        if not with_images:
            return []
        first = next(iter(with_images.values()))
        named = all(isinstance(key, str | bytes) for key in items)
        # Keys of text are ids only if most of them lead to images, or if the only one that does leads to a record.
        are_few = len(with_images) < 2 or 2 * len(with_images) <= len(items)
        if named and are_few and not (len(with_images) == 1 and is_record(first, self.options)):
            return []
        if all(kinds[key] in SINGLE for key in with_images):
            tables = [ImageTable(list(with_images.values()), keys=list(with_images))]
        elif is_record(first, self.options, nested=True) and all(kinds[k] is ValueKind.NESTED for k in with_images):
            tables = self._from_records(list(with_images.values()), list(with_images))
        elif not named or len(with_images) > MAX_RECORD_ITEMS:
            tables = self._from_groups(with_text_keys(with_images), self.wanted)
        else:
            return []
        leave_out_entries({text_of(key): item for key, item in items.items() if key not in with_images}, self.findings)
        return tables

    def _from_groups(self, groups: dict[str, Any], wanted: str | None) -> list[ImageTable]:
        search = self.below(wanted)
        return [
            table for name, item in groups.items() for table in add_constant_column(search.tables(item), "group", name)
        ]

    def _matching_names(self, names: Any) -> list[str]:
        wanted = str(self.wanted)
        return [name for name in names if name == wanted or fnmatchcase(name, wanted.partition("/")[0])]

    def _from_entries(self, entries: dict[str, Any], *, positional: bool = False, keys: Any = None) -> list[ImageTable]:
        """The tables of named values, of which one holds the images and the others describe them.

        With `positional`, the names are only positions in a tuple or a list. `keys` are the images' ids, if known.
        """
        rest, found = split_off_fields(entries, self.options.field_keys)
        if found:
            tables = self._from_entries(rest, positional=positional, keys=keys)
            attach_field_values(tables, found)
            return tables
        if table := cifar_table(entries, self.options):
            self.attach([table], {name: item for name, item in entries.items() if name != "data"})
            return [table]
        if isinstance(entries, ColumnDict) and (wide := wide_table(entries, self.options)):
            table, others = wide
            table.keys = keys
            self.attach([table], others, are_columns=True)
            return [table]
        chosen, wanted = self._choose(entries)
        if not isinstance(entries, ColumnDict) and all(SPLIT.search(name) for name in chosen):
            return self._from_splits(entries, chosen, wanted)
        others = {name: item for name, item in entries.items() if name not in chosen}
        if positional and len(others) > 1:
            self.findings.note(f"the values beside each image have no names, so they are label to label_{len(others)}")
        others = _as_labels(others) if positional else others
        if len(chosen) == 1:
            tables = self.below(wanted)._from_chosen_entry(chosen[0], entries)
            if keys is not None:
                tables[0].keys = keys
            self.attach(tables, others, are_columns=isinstance(entries, ColumnDict))
        elif wanted != self.wanted or (self.options.images or "").endswith("*"):
            tables = self._from_groups({name: entries[name] for name in chosen}, wanted)
            for table in tables:
                table.keys = table.keys if keys is None else keys
                self.attach([table], others, are_columns=isinstance(entries, ColumnDict))
        else:
            above = (self.options.images or "").removesuffix(self.wanted or "")
            raise several_places_error({name: entries[name] for name in chosen}, others, above, self.options)
        return tables

    def _choose(self, entries: dict[str, Any]) -> tuple[list[str], str | None]:
        """The names of the entries that hold the images, and the part of --images that is left to match inside them."""
        wanted = self.wanted
        if wanted and (chosen := self._matching_names(entries)):
            chosen = [name for name in chosen if self.kind(entries[name])] or chosen
            return chosen, None if wanted in chosen else wanted.partition("/")[2] or None
        chosen = self._candidates(entries)
        if wanted and not all(self.kind(entries[name]) is ValueKind.NESTED or SPLIT.search(name) for name in chosen):
            raise SourceError(
                f"has nothing named {wanted!r} for --images.", f"It holds {describe_value(entries)}.", flag="--images"
            )
        return chosen, wanted

    def _candidates(self, entries: dict[str, Any]) -> list[str]:
        """The names of the entries that could hold the images."""
        kinds = {name: kind for name, item in entries.items() if (kind := self.kind(item))}
        if not kinds:
            raise no_images_error(entries, self.options)
        if len(kinds) > 1:
            kinds = {n: k for n, k in kinds.items() if not is_unlikely_image(entries[n], self.options)} or kinds
        if not any(has_stack(entries[name], self.options) for name in kinds):
            return list(kinds)
        # Beside a stack, a 2-D array is a column of vectors or a mean image, and a small stack is a stack.
        return [name for name, kind in kinds.items() if kind is not ValueKind.ONE]

    def _from_chosen_entry(self, name: str, entries: dict[str, Any]) -> list[ImageTable]:
        value = entries[name]
        shape, kind = numeric_shape(value), self.kind(value)
        if kind is None:
            raise NoImagesError(f"holds no images under {name!r}, only {describe_value(value)}.")
        if isinstance(entries, ColumnDict) and isinstance(value, list) and shape is None:
            return [ImageTable(value)]
        if shape is None or len(shape) == 1:
            return self.tables(value)
        many = None
        if isinstance(entries, ColumnDict) or has_rows(value, list(entries.values()), self.options):
            # A colour image beside three numbers looks the same as three grey images with their labels.
            is_doubtful = name in ("image", "img") and shape[0] == 3 and not isinstance(entries, ColumnDict)
            many = None if is_doubtful else True
        elif kind in SINGLE and not name.endswith(("s", "data")):
            is_sample = name in ("image", "img") or any(isinstance(item, NUMBERS) for item in entries.values())
            many = False if is_sample else None
        return [self._from_array(value, shape, kind, many=many)]

    def _from_splits(self, entries: dict[str, Any], chosen: list[str], wanted: str | None) -> list[ImageTable]:
        """Regroup entries such as x_train and y_train by their split, and search each split by itself."""
        parts: dict[str, dict[str, Any]] = {split_and_rest(name)[0]: {} for name in chosen}
        others = {}
        for name, item in entries.items():
            split, rest = split_and_rest(name)
            part = parts.get(split)
            if part is None or rest in part:
                others[name] = item
            else:
                part[rest] = item
        tables = []
        for split, part in parts.items():
            inner = wanted
            if wanted != self.wanted:  # --images named the entry, which has just lost the split from its name.
                picked = next(rest for own_split, rest in map(split_and_rest, chosen) if own_split == split)
                inner = f"{picked}/{wanted}" if wanted else picked
            tables += add_constant_column(self.below(inner)._from_entries(part), "split", split)
        self.attach(tables, {name: item for name, item in others.items() if not SPLIT.search(name)})
        leave_out_entries({name: item for name, item in others.items() if SPLIT.search(name)}, self.findings)
        return tables


def _by_position(items: Any) -> dict[str, Any]:
    return {str(position): item for position, item in enumerate(items)}


def _as_labels(others: dict[str, Any]) -> dict[str, Any]:
    return {"label" if n == 1 else f"label_{n}": item for n, item in enumerate(others.values(), 1)}
