"""Labels that lie in a file beside the images: y.pickle by X.pickle, MNIST's IDX pairs, CIFAR's meta."""

import io
import posixpath
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from imagestore._errors import SourceError
from imagestore._migrate import columns, names
from imagestore._migrate.containers import ImageFile, Place, documents
from imagestore._migrate.layouts import Table
from imagestore._migrate.layouts.values import ARRAYS, described, plain
from imagestore._migrate.model import Column, Findings, blaming
from imagestore._migrate.options import Options

_CLASS_NAMES = {"label_names": "labels", "fine_label_names": "fine_labels", "coarse_label_names": "coarse_labels"}


def read_label_columns(stream: BinaryIO, *, trust: bool) -> dict[str, Column]:
    """The columns in any container: one list or array, or a dict or table of them."""
    return label_columns(document.value for document in documents(stream, Place(Findings(), trust)))


def label_columns(values: Iterable[object]) -> dict[str, Column]:
    parts: dict[str, list[Column]] = {}
    for value in values:
        if isinstance(value, Exception):
            raise value
        for name, column in _as_columns(plain(value)).items():
            parts.setdefault(name, []).append(columns.rows_of(column, slice(None)))
    table = {name: columns.joined(chunks) for name, chunks in parts.items()}
    if len({len(column) for column in table.values()}) != 1:
        lengths = ", ".join(f"{name} has {len(column):,}" for name, column in table.items())
        raise SourceError(f"is not one label a row: {lengths or 'it is empty'}.")
    return table


def _as_columns(value: Any) -> dict[str, Column]:
    if isinstance(value, dict):
        items = {columns.text_of(key): plain(item) for key, item in value.items()}
        if all(map(_is_column, items.values())) and len(items) <= 256:
            return items
        return {"key": list(value), "label": list(items.values())}
    if not _is_column(value):
        raise SourceError(f"holds no labels, only {described(value)}.")
    return {"label": value}


def _is_column(value: Any) -> bool:
    if isinstance(value, ARRAYS):
        return value.ndim <= 2
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | dict | ImageFile)


def is_one_hot(value: object) -> bool:
    """Such labels would pass for an image."""
    if not isinstance(value, ARRAYS) or value.ndim != 2 or value.dtype.kind not in "biuf":
        return False
    with np.errstate(all="ignore"):
        return np.allclose(value[:64].sum(axis=1, dtype=float), 1, atol=1e-3)


def is_companion(value: object, place: Place, options: Options) -> bool:
    """Whether a file without images is taken in with the file of images beside it."""
    if place.name in names.CIFAR_META and isinstance(value, dict):
        is_meta = not _CLASS_NAMES.keys().isdisjoint(map(columns.text_of, value))
        if is_meta:
            place.findings.note("holds class names for the batches beside it")
        return is_meta
    for name in names.image_files_for(place.name):
        if place.has_sibling(name):
            if options.sibling_labels:
                place.findings.note(f"holds the labels of {name}")
                place.findings.label_files.append(place.member or place.name)
            else:
                place.findings.leave_out(f"{place.name}, since --labels names another file")
            return True
    return False


def add_labels(table: Table, place: Place, options: Options, *, whole_file: bool) -> None:
    if not place.name:
        return
    if table.is_cifar:
        _add_class_names(table, place)
        return
    for name in names.label_files_for(place.name) if options.sibling_labels else ():
        if not place.has_sibling(name):
            continue
        try:
            with blaming(name):
                labels = read_label_columns(io.BytesIO(place.sibling(name)), trust=place.trust)
        except SourceError:
            return  # not labels, then; as a source it gives its own account
        count = len(next(iter(labels.values())))
        if count != len(table) or not whole_file:
            place.findings.leave_out(f"{name}, whose {count:,} labels do not line up with {len(table):,} images")
            return
        for column, values in labels.items():
            table.add(column, values)
        place.findings.labels_from.append(posixpath.join(posixpath.dirname(place.member), name))
        return


def _add_class_names(table: Table, place: Place) -> None:
    for name in filter(place.has_sibling, names.CIFAR_META):
        with blaming(name):
            stream = io.BytesIO(place.sibling(name))
            meta = next(documents(stream, Place(Findings(), place.trust))).value
        for key, class_names in meta.items() if isinstance(meta, dict) else ():
            column = _CLASS_NAMES.get(columns.text_of(key))
            if column in table.columns:
                by_number = dict(enumerate(map(columns.text_of, class_names)))
                table.add(f"{column[:-1]}_name", [by_number.get(label) for label in table.columns[column]])
