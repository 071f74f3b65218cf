"""Joins decoded batches into appends, and makes each append."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from imagestore._base.errors import BadTypeError, BadValueError, SourceError
from imagestore._format.field import MAIN_FIELD
from imagestore._index.edits import append_rows
from imagestore._index.ids import parse_ids, to_arrow
from imagestore._index.table import Index
from imagestore._migrate.commit.columns import fit_columns
from imagestore._migrate.commit.pixel_format import PixelFormat
from imagestore._migrate.commit.target import Target
from imagestore._migrate.common import columns
from imagestore._migrate.common.types import DecodedBatch
from imagestore._store import selection_of
from imagestore._write.arguments import new_ids
from imagestore._write.batch import Appendable, ImageBatch
from imagestore._write.distributed.spool import Spool
from imagestore._write.distributed.spooled import SpooledBatch
from imagestore._write.files import FileBatch
from imagestore._write.transaction import Transaction

_MIN_IMAGES_PER_APPEND = 256  # Shorter batches are joined, since each append has a fixed cost.


class QueuedBatch(NamedTuple):
    """A batch that waits to be written, with the name of its one source or of each image's source."""

    source_names: list[str]
    batch: DecodedBatch


def split_into_appends(batches: list[QueuedBatch]) -> Iterator[list[QueuedBatch]]:
    """Give each long batch an append of its own, and each run of short ones a shared append."""
    short: list[QueuedBatch] = []
    for item in batches:
        if len(item.batch) < _MIN_IMAGES_PER_APPEND:
            short.append(item)
            continue
        yield from [short, [item]] if short else [[item]]
        short = []
    if short:
        yield short


def _describe_sources(queued: list[QueuedBatch]) -> str:
    return " to ".join(dict.fromkeys((queued[0].source_names[0], queued[-1].source_names[-1])))


@contextmanager
def errors_stop_the_run(queued: list[QueuedBatch]) -> Iterator[None]:
    """A failed append loses a whole commit, so its error must not pass for that of one file, which can be skipped."""
    try:
        yield
    except SourceError as error:
        raise BadValueError(f"Cannot migrate {_describe_sources(queued)}, where a source {error}") from error


def index_columns(queued: list[QueuedBatch]) -> dict[str, pa.Array]:
    batches = [batch for _, batch in queued]
    lengths = list(map(len, batches))
    names = chain.from_iterable(names * (len(batch) // len(names)) for names, batch in queued)
    values = {
        "source": pa.array(list(names), pa.large_string()),
        "key": columns.unwrap(columns.concat_columns([batch.keys for batch in batches])),
    }
    for name in dict.fromkeys(chain.from_iterable(batch.columns for batch in batches)):
        parts = [batch.columns.get(name, [None] * length) for batch, length in zip(batches, lengths, strict=True)]
        values[name] = columns.concat_columns(parts)
    return values


def _join_field(
    transaction: Transaction, name: str, batches: list[DecodedBatch], pixel_format: PixelFormat, spool: Spool | None
) -> Appendable:
    """One field's images for one append. A field of fixed size is opened to any size if they need that."""
    shape = transaction.fields[name].shape if name in transaction.fields else None
    if shape and shape[0] and any(size != shape[:2] for batch in batches for size in batch.sizes):
        transaction.allow_variable_size(name)
    parts: list[Any] = [batch.images for batch in batches]
    if spool:
        for part in parts:
            part.channels = pixel_format.channels  # Grey files may lie among those in colour.
        return SpooledBatch(spool, parts)
    if batches[0].holds_files:
        files = [kept.file for kept in chain.from_iterable(parts)]
        return FileBatch(files, pixel_format.channels, pixel_format.dtype.name)
    images = parts[0] if len(parts) == 1 else list(chain.from_iterable(parts))
    return ImageBatch(images, "HWC" if batches[0].dtype_and_channels[1] else "HW", shape)


def append_batches(
    transaction: Transaction,
    queued: list[QueuedBatch],
    formats: Mapping[str, PixelFormat],
    spool: Spool | None,
    *,
    keys_are_ids: bool,
) -> list[str]:
    """Append the batches as one, and return notes on the values whose form or column was changed."""
    fields = {
        name: _join_field(transaction, name, [batch.by_field()[name] for _, batch in queued], formats[name], spool)
        for name in queued[0].batch.by_field()
    }
    images = fields.pop(MAIN_FIELD)
    values = index_columns(queued)
    assigned, notes = fit_columns(transaction, values)
    if not keys_are_ids:
        transaction.append(images, columns=assigned, fields=fields)
        return notes
    with _errors_blame_the_keys(queued):
        ids = _as_ids(values["key"], as_strings=transaction.index.has_string_ids)
        transaction.append(images, ids, columns=assigned, fields=fields)
    return notes


class DryRunIds:
    """The ids that --ids keys would give. They are checked as an append would check them."""

    def __init__(self, target: Target) -> None:
        self._location, self._added = str(target.path), Index.empty({})
        self._stored = self._added if target.store is None else selection_of(target.store).snapshot.index

    def add(self, queued: list[QueuedBatch], keys: pa.Array) -> None:
        indexes = self._stored, self._added
        with _errors_blame_the_keys(queued):
            ids = parse_ids(_as_ids(keys, as_strings=any(index.has_string_ids for index in indexes)))
            for index in indexes:
                new_ids(ids, len(ids), index, 0, self._location)
        self._added = append_rows(self._added, {"id": to_arrow(ids)})


def _as_ids(keys: pa.Array, *, as_strings: bool) -> pa.Array:
    if columns.is_binary(keys.type):
        return columns.try_cast(keys, pa.string())
    return keys.cast(pa.string()) if as_strings else keys


@contextmanager
def _errors_blame_the_keys(queued: list[QueuedBatch]) -> Iterator[None]:
    try:
        yield
    except (BadValueError, BadTypeError, pa.ArrowException) as error:
        names = _describe_sources(queued)
        problem = error.problem if isinstance(error, BadValueError | BadTypeError) else str(error)
        raise BadValueError(
            f"--ids keys cannot use the keys of {names}: {problem.removesuffix('.')}. Migrate into a new "
            "store without --ids keys: ids then count up, and the columns source and key say which is which."
        ) from error
