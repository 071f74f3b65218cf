"""A fast path that decodes many small files of one image each as one batch.

Recognising a file's structure costs several times as much as unpickling it, and depends only on the types, shapes and
keys in it. So it is done for the first file, and the others need only have the same signature. Any file that differs
or fails is left to `decode_source`, which gives the same images or the right error.
"""

import io
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from imagestore._migrate.common.limits import STREAMED_BYTES, expanded_limit
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.signatures import PICKLE_PROTOCOLS
from imagestore._migrate.common.types import DecodedBatch, Findings, Source
from imagestore._migrate.common.vocabulary import IMAGE_SUFFIXES
from imagestore._migrate.decode.containers.document import StreamContext
from imagestore._migrate.decode.containers.formats import read_documents
from imagestore._migrate.decode.documents import folder_columns
from imagestore._migrate.decode.pickles import load_pickles
from imagestore._migrate.decode.structures.axes import image_axes
from imagestore._migrate.decode.structures.batches import batches_of
from imagestore._migrate.decode.structures.recognise import find_tables
from imagestore._migrate.decode.structures.table import ImageTable
from imagestore._migrate.find.fingerprint import checksum_of_bytes
from imagestore._migrate.find.names import image_files_for

_MAX_FILE_BYTES = 1 << 20
_NUMBERS = frozenset({int, float, bool, type(None), *np.sctypeDict.values()}) - {np.void, np.bytes_, np.str_}
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class DecodedSmallFiles(NamedTuple):
    """One image and one checksum for each of the files that were decoded."""

    batch: DecodedBatch
    checksums: list[int]
    notes: list[str]


def is_small_file(source: Source) -> bool:
    is_plain_file = not source.is_folder and not source.companions
    return is_plain_file and 0 < source.size <= _MAX_FILE_BYTES and not source.name.lower().endswith(IMAGE_SUFFIXES)


def decode_small_files(sources: Sequence[Source], options: Options) -> DecodedSmallFiles | None:
    """Decode these files of one folder up to the first that differs. Return None if the fast path does not apply."""
    if not options.takes_arrays_whole or options.trust or options.fields:
        return None
    rows: list[Any] = []
    checksums: list[int] = []
    context = StreamContext(Findings(), limit=expanded_limit(_MAX_FILE_BYTES))
    try:
        data = _read(sources[0])
        first = _load_value(data, context)
        signature, items = _signature_and_items(first)
        findings = Findings()
        (table,) = find_tables(first, options, findings)
        image = next(number for number, item in enumerate(items) if item is table.images[0])
        axes = image_axes(items[image].shape, options)
    except Exception:
        return None
    # Every item but the image must have become a column, so that these names line up with the items.
    names = [*table.columns]
    if isinstance(first, dict) and "id" in first:
        column_items = [number for number in range(len(items)) if number != image]
        names.insert(column_items.index(list(first).index("id")), "id")
    is_plain = table.is_single and len(names) == len(items) - 1 and (table.keys is None or "id" in names)
    if not is_plain or findings.left_out or any(np.ndim(item) > 1 for item in items if item is not items[image]):
        return None
    could_be_labels = first is items[image] and items[image].ndim == 2
    try:
        for source in sources[: max(1, STREAMED_BYTES // items[image].nbytes)]:
            if could_be_labels and image_files_for(os.path.basename(source.path)):
                break
            data = _read(source)
            other_signature, items = _signature_and_items(_load_value(data, context))
            if other_signature != signature:
                break
            rows.append(items)
            checksums.append(checksum_of_bytes(data))
    except Exception:
        pass  # The files before this one are still good.
    if not rows:
        return None
    values: list[Any] = [*map(list, zip(*rows, strict=True))]
    table = ImageTable(np.array(values.pop(image)), axes, dict(zip(names, values, strict=True)))
    default_keys = [source.name for source in sources[: len(rows)]] if options.ids == "keys" else [0] * len(rows)
    table.keys = table.columns.pop("id", default_keys)
    for name, value in folder_columns(sources[0].folders, options, numbered_classes=False).items():
        table.columns.setdefault(name, value * len(rows))
    try:
        (batch,) = batches_of(table, options, findings)
    except Exception:
        return None
    if findings.warnings:
        return None
    return DecodedSmallFiles(batch=batch, checksums=checksums, notes=findings.notes)


def _read(source: Source) -> bytes:
    descriptor = os.open(source.path, _OPEN_FLAGS)
    try:
        data = os.read(descriptor, source.size + 1)
    finally:
        os.close(descriptor)
    if len(data) != source.size:
        raise OSError("the file is being written")
    return data


def _load_value(data: bytes, context: StreamContext) -> object:
    """The file's only value. Raises if it has several, or if reading it found anything to report."""
    findings, member = context.findings, ""
    if data.startswith(PICKLE_PROTOCOLS):
        (value,) = load_pickles(io.BytesIO(data), context)
    else:
        (document,) = read_documents(io.BytesIO(data), context)
        value, member = document.value, document.context.member
    if member or findings.notes or findings.left_out or findings.excepted:
        raise ValueError("there is more to say about this file")
    return value


def _signature_and_items(value: Any) -> tuple[list[object], Sequence[Any]]:
    """Everything that the value's structure depends on, and its items. Raises if an item's content could matter."""
    kind = type(value)
    if kind is dict:
        items = list(value.values())
    elif kind is tuple or kind is list:
        items = value
    else:
        items = [value]
    signature: list[object] = [kind, [*value] if kind is dict else None]
    for item in items:
        kind = type(item)
        # A row of bytes could be an image file.
        if kind is np.ndarray and item.dtype.kind in "biufc" and (item.ndim > 1 or item.dtype != np.uint8):
            signature += item.shape, item.dtype
        elif kind in _NUMBERS or (kind is str and item.isascii()):
            signature.append(kind)
        else:
            raise ValueError("not a plain sample")
    return signature, items
