"""CIFAR keeps the names of its classes in a meta file beside its batches."""

import posixpath
from typing import Any

from imagestore._base.errors import SourceError
from imagestore._migrate.common.columns import text_of
from imagestore._migrate.common.errors import prefix_errors
from imagestore._migrate.common.inventory import Inventory
from imagestore._migrate.decode.containers.document import StreamContext
from imagestore._migrate.decode.containers.formats import read_documents
from imagestore._migrate.decode.structures.table import ImageTable
from imagestore._migrate.decode.structures.values import numeric_shape
from imagestore._migrate.find.names import CIFAR_BATCHES, CIFAR_META

# These are the keys of a meta file, each with the column whose numbers it names.
_CLASS_NAMES = {"label_names": "labels", "fine_label_names": "fine_labels", "coarse_label_names": "coarse_labels"}
_UNLABELLED = -1


def account_for_meta(value: dict[Any, Any], context: StreamContext) -> bool:
    """Say what becomes of the keys of a meta file. Return False if this dict has no class names."""
    if _CLASS_NAMES.keys().isdisjoint(map(text_of, value)):
        return False
    with Inventory(context.findings, "keys", map(text_of, value)) as keys:
        keys.claim(*_CLASS_NAMES, "num_cases_per_batch", "num_vis")  # The two counts follow from the batches.
    context.findings.note("holds class names")
    # A batch with a usual name takes the class names or reports them. Of any other, the run must see that it did.
    if not any(map(context.has_sibling, CIFAR_BATCHES)):
        context.findings.label_files.append(context.member or context.name)
    return True


def add_class_names(table: ImageTable, context: StreamContext) -> None:
    """Give a batch a column such as `label_name`, if a meta file lies beside it."""
    if not table.is_cifar and context.name not in CIFAR_BATCHES:
        return
    for name in filter(context.has_sibling, CIFAR_META):
        for key, class_names in _read_meta(name, context).items():
            if (column := _CLASS_NAMES.get(text_of(key))) is None:
                continue
            by_number = dict(enumerate(map(text_of, class_names)))
            labels = table.columns.get(column, [])
            if numeric_shape(labels) == (len(table),) and by_number.keys() >= set(labels[:]) - {_UNLABELLED}:
                table.add(f"{column[:-1]}_name", [by_number.get(label) for label in labels[:]])
                path = posixpath.join(posixpath.dirname(context.member), name)
                if context.name not in CIFAR_BATCHES and path not in context.findings.labels_from:
                    context.findings.labels_from.append(path)
            else:
                context.findings.leave_out(f"the class names in {name}, since no column {column!r} counts them from 0")


def _read_meta(name: str, context: StreamContext) -> dict[Any, Any]:
    try:
        with prefix_errors(name):
            meta = next(read_documents(*context.open_sibling(name))).value
    except SourceError:
        return {}  # It is some other file, or damaged. It is a source too, so it is reported on its own.
    return meta if isinstance(meta, dict) else {}
