"""Labels that lie in a file beside the images: y.pickle by X.pickle, or MNIST's IDX pairs."""

import contextlib
import os
import posixpath
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from imagestore._base.errors import SourceError
from imagestore._migrate.common import columns
from imagestore._migrate.common.errors import prefix_errors
from imagestore._migrate.common.inventory import SERIES_INDEX
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Column, Source
from imagestore._migrate.decode.cifar_meta import account_for_meta, add_class_names
from imagestore._migrate.decode.containers.document import StreamContext
from imagestore._migrate.decode.label_files import has_one_number_a_row, read_label_columns
from imagestore._migrate.decode.structures.table import ImageTable
from imagestore._migrate.decode.structures.values import ARRAYS
from imagestore._migrate.find import names
from imagestore._migrate.label.join import LabelTable
from imagestore._migrate.label.name_variants import ID_HEADER
from imagestore._migrate.label.order import SERIES_NOT_MATCHED
from imagestore._migrate.pair.doubtful_masks import MASK_ADVICE


class UsedLabelFiles:
    """The files of labels that the images beside them were given."""

    def __init__(self) -> None:
        self._paths: set[str] = set()

    def add(self, source: Source, names: Iterable[str]) -> None:
        self._paths.update(_caseless_path(os.path.dirname(source.path), name) for name in names)

    def has(self, folder: str, name: str) -> bool:
        return _caseless_path(folder, name) in self._paths


def _caseless_path(folder: str, name: str) -> str:
    """The name is in lower case if that is the same file, as y.npy is Y.npy on Windows and macOS."""
    path, lower = os.path.join(folder, name), os.path.join(folder, name.lower())
    with contextlib.suppress(OSError):  # The name may be that of an archive's member.
        if path != lower and os.path.samefile(path, lower):
            return lower
    return path


def looks_like_labels(value: object, name: str) -> bool:
    """Whether a file's value is labels that could be mistaken for images: rows of them, or images of one pixel."""
    if all(map(has_one_number_a_row, value.values() if isinstance(value, dict) and value else [value])):
        return True
    if not isinstance(value, ARRAYS) or value.ndim != 2 or value.dtype.kind not in "biuf":
        return False
    with np.errstate(all="ignore"):
        return "labels" in name or np.allclose(value[:64].sum(axis=1, dtype=float), 1, atol=1e-3)


def is_sibling_label_file(value: object, context: StreamContext, options: Options) -> bool:
    """Whether a file without images holds the labels or class names of a file of images beside it."""
    if context.name in names.CIFAR_META and isinstance(value, dict):
        return account_for_meta(value, context)
    for name in names.image_files_for(context.name):
        if context.has_sibling(name):
            if options.sibling_labels:
                context.findings.note(f"holds the labels of {name}")
                context.findings.label_files.append(context.member or context.name)
            else:
                context.findings.leave_out(f"{context.name}, since --labels names another file")
            return True
    return False


def add_labels(table: ImageTable, context: StreamContext, options: Options, *, whole_file: bool) -> None:
    """Give the table the labels in a file beside its own. `whole_file` says that no other table shares them."""
    if not context.name:
        return
    add_class_names(table, context)
    if table.is_cifar:
        return
    if not options.is_field and options.images != "*":
        for name in filter(context.has_sibling, names.image_files_for(context.name)):
            context.findings.leave_out(f"which image of {name} each of its arrays belongs to ({MASK_ADVICE})")
    for name in names.label_files_for(context.name) if options.sibling_labels else ():
        if not context.has_sibling(name):
            continue
        try:
            with prefix_errors(name):
                stream, sibling = context.open_sibling(name)
                labels = read_label_columns(stream, sibling)
        except SourceError:
            return  # It holds no labels. It is a source too, so it is reported on its own.
        count = len(next(iter(labels.values())))
        path = posixpath.join(posixpath.dirname(context.member), name)
        can_match = count == len(table) and whole_file and path not in context.findings.labels_from
        if not can_match or (aligned := _align_labels(labels, table)) is None:
            context.findings.leave_out(f"{name}, whose {count:,} labels do not line up with {len(table):,} images")
            return
        if table.keys is not None and SERIES_INDEX in sibling.findings.excepted:
            context.findings.leave_out(SERIES_NOT_MATCHED)
        for loss in sibling.findings.left_out:
            context.findings.leave_out(f"from {name}, {loss}")
        for column, values in aligned.items():
            table.add(column, values)
        context.findings.labels_from.append(path)
        return


def _align_labels(labels: dict[str, Column], table: ImageTable) -> dict[str, Column] | None:
    """The labels in the images' order, or None if both name the images and the names do not pair up."""
    has_keys = table.keys is not None
    key = "id" if "id" in labels and has_keys else "key"
    own = {name: _as_names(values) for name, values in table.columns.items() if ID_HEADER.fullmatch(name.rstrip("s"))}
    if has_keys or key in labels:
        own["key"] = _as_names(table.keys if has_keys else range(len(table)))
    keyed = labels | {key: _as_names(labels[key])} if key in labels else labels
    try:
        match = LabelTable("", table=keyed).best_match(pa.table(own)) if own else None
    except SourceError:
        match = None
    if match and match.images == len(table) == len(match.rows.unique()):
        return {name: values.take(match.rows) for name, values in labels.items() if name != key}
    if has_keys and key in labels and not keyed[key].equals(own["key"]):
        return None
    return {name: values for name, values in labels.items() if name != key or not has_keys}


def _as_names(column: Column) -> pa.Array:
    return pa.array(columns.texts_of(column), pa.string())
