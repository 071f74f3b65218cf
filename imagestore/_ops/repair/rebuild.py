"""A manifest made from a store's other files, for one that has no spare, as release 0.1 leaves it.

The stock library's metadata gives the fields and how many rows were committed, and the index files give the rest.
Whatever cannot be worked out is a ValueError.
"""

import contextlib
import io
import json
import os
import re
import secrets
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict, replace

from imagestore._backends import BACKENDS, hdf5, zarr
from imagestore._base.arrays import ceil_div
from imagestore._base.checksum import crc32c
from imagestore._base.errors import DamagedStoreError
from imagestore._codecs import codec_for
from imagestore._codecs.framing import shard_index_bytes
from imagestore._codecs.records import HEADER, header_checksums
from imagestore._format.field import MAIN_FIELD
from imagestore._format.internal import PART_ROW, is_internal, row_column, size_column
from imagestore._format.manifest import (
    INDEX_FOLDER,
    INDEX_NAME,
    STAMP_BYTES,
    BackendName,
    FieldEntry,
    FileEntry,
    Manifest,
    Segment,
    TableEntry,
    encode_manifest,
)
from imagestore._index import ipc
from imagestore._index.file import IndexFile
from imagestore._index.part import Part
from imagestore._index.table import Index
from imagestore._index.types import widen
from imagestore._storage.local import LocalFolder
from imagestore._storage.manifests import decode_manifest
from imagestore._write.features import with_features


class _Candidate(NamedTuple):
    """A part that the last commit may have listed, and the first and last rows of its images."""

    part: Part
    generation: int
    first: int
    last: int


def index_names(root: Path) -> list[str]:
    """The names of our own files in a store's index folder."""
    names = os.listdir(root / INDEX_FOLDER) if os.path.isdir(root / INDEX_FOLDER) else []
    return sorted(name for name in names if re.fullmatch(INDEX_NAME, name))


def rebuild_manifest(folder: LocalFolder) -> Manifest:
    """The last commit as far as the files show it, under a new uuid with the same start."""
    names = [match for name in index_names(folder.root) if (match := re.fullmatch(INDEX_NAME, name))]
    if len(stores := {name["store"] for name in names}) != 1:
        raise ValueError(f"{INDEX_FOLDER} has the files of {len(stores)} stores")
    # An edit's own files have its generation, and the manifest that it keeps has the one before.
    generations = {name[0]: int(name["generation"]) for name in names if name["generation"].isdigit()}
    generation = max((number + name.endswith(".json") for name, number in generations.items()), default=0)
    store, earlier = stores.pop(), None
    with contextlib.suppress(DamagedStoreError):
        earlier = decode_manifest(folder.read(f"{INDEX_FOLDER}/{store}-{generation - 1}.json"), "")
    kept = {file.name for file in earlier.index.files} if earlier else generations
    candidates = [
        _candidate(_open_part(folder, name), number)
        for name, number in generations.items()
        if name.endswith(".arrow") and (number == generation or name in kept)
    ]
    columns = {name for candidate in candidates for name in candidate.part.file.types}
    backend, fields = _read_fields(folder, columns)
    sized = {size_column(name) for name in fields} & columns
    index = _table(_latest([c for c in candidates if sized <= c.part.file.types.keys()], fields[MAIN_FIELD].rows))
    if not all(row_column(name) in part.file.types for part in index.parts for name in fields):
        raise ValueError("its fields were added or renamed, which only a manifest records")
    sources = _table([_open_part(folder, name[0]) for name in names if name["generation"] == "sources"])
    highest_ids = (part.entry.id_range[1] for part in index.parts if part.entry.id_range)
    manifest = Manifest(
        uuid=store + secrets.token_hex(12),
        backend=backend,
        generation=generation,
        oldest_generation=generation,
        next_id=max(max(highest_ids, default=-1) + 1, earlier.next_id if earlier else 0),
        fields=fields,
        index=index.entry() if index.parts else TableEntry(),
        sources=sources.entry(),
        migration=earlier.migration if earlier else {},
    )
    return decode_manifest(encode_manifest(with_features(manifest, index.features)), "that was rebuilt")


def _open_part(folder: LocalFolder, name: str) -> Part:
    data = folder.load(f"{INDEX_FOLDER}/{name}")
    try:
        entry = FileEntry(name, len(ipc.read_first_batch(data)), len(data), crc32c(np.frombuffer(data, np.uint8)))
    except (pa.ArrowException, OSError, ValueError):
        raise ValueError(f"{INDEX_FOLDER}/{name} is damaged too (move it away to do without its rows)") from None
    file = IndexFile(entry, folder, data)
    if PART_ROW in file.types or "id" not in file.types or not len(file):
        raise ValueError("its edits are kept as deltas, whose order only a manifest records")
    described = Part.from_columns({name: file.column(name) for name in file.types}).entry
    return Part(replace(described, **asdict(entry)), file, (), {})


def _candidate(part: Part, generation: int) -> _Candidate:
    rows = part.numbers(row_column(MAIN_FIELD), part.stored_rows())
    return _Candidate(part, generation, int(rows.min()), int(rows.max()))


def _latest(candidates: list[_Candidate], committed_rows: int) -> list[Part]:
    """The parts in order. Where several share images, the latest generation's wins, and then the longest."""
    chosen: list[_Candidate] = []
    for new in sorted(candidates, key=lambda c: (c.last < committed_rows, c.generation, len(c.part)), reverse=True):
        if new.first < committed_rows and all(new.last < old.first or old.last < new.first for old in chosen):
            chosen.append(new)
    return [candidate.part for candidate in sorted(chosen, key=lambda candidate: candidate.first)]


def _table(parts: list[Part]) -> Index:
    types = {"id": pa.null()}
    for part in parts:
        for name, data_type in part.file.types.items():
            if not is_internal(name):
                types[name] = widen(types.get(name, pa.null()), data_type)
    return Index(pa.schema(types), parts)


def _read_fields(folder: LocalFolder, columns: set[str]) -> tuple[BackendName, dict[str, FieldEntry]]:
    """The backend and the fields. `columns` are those of the index, which show whose sizes vary."""
    names = sorted({name.split(":")[1] for name in columns if is_internal(name) and name.endswith(":row")})
    names.sort(key=lambda name: name != MAIN_FIELD)
    is_hdf5 = folder.probe(hdf5.VIRTUAL_FILE) is not None
    read_field = _hdf5_field if is_hdf5 else _zarr_field
    try:
        fields = {name: read_field(folder, name, size_column(name) in columns) for name in names or [MAIN_FIELD]}
    except (DamagedStoreError, LookupError, TypeError, ZeroDivisionError, json.JSONDecodeError):
        raise ValueError(f"its {zarr.METADATA} or {hdf5.VIRTUAL_FILE} is missing or damaged too") from None
    if any(_starts_with_record(folder, name, field) for name, field in fields.items()):
        raise ValueError("its images are kept as files, whose channels and compression only a manifest records")
    return "hdf5" if is_hdf5 else "zarr", fields


def _starts_with_record(folder: LocalFolder, name: str, field: FieldEntry) -> bool:
    """Whether a field holds files, which the stock library's metadata shows only as an array of bytes."""
    if not field.segments:
        return False
    first = field.segments[0]
    with contextlib.suppress(DamagedStoreError):
        header = np.frombuffer(folder.read_range(f"{name}/{first.name}", first.offset, HEADER.itemsize), HEADER)
        return bool(header_checksums(header) == header["header_crc"])
    return False


def _image_shape(row_shape: tuple[int, ...], sizes_vary: bool) -> tuple[int | None, ...]:
    return (None, None, *row_shape[2:]) if sizes_vary else row_shape


def _zarr_field(folder: LocalFolder, name: str, sizes_vary: bool) -> FieldEntry:
    array = json.loads(folder.read(f"{name}/{zarr.METADATA}"))
    sharding = array["codecs"][0]["configuration"]
    (rows, *row_shape), (chunk_rows, height, width, *_) = array["shape"], sharding["chunk_shape"]
    is_compressed = len(sharding["codecs"]) > 1
    is_tiled = is_compressed or [height, width] != ([1, 1] if sizes_vary else row_shape[:2])
    field = FieldEntry(
        shape=_image_shape(tuple(row_shape), sizes_vary),
        dtype=array["data_type"],
        tile=(height, width) if is_tiled else None,
        compression="zstd" if is_compressed else None,
        chunk_rows=chunk_rows,
        shard_rows=array["chunk_grid"]["configuration"]["chunk_shape"][0],
    )
    for number in range(ceil_div(rows, field.shard_rows)):
        shard = _shard(folder, name, field, min(field.shard_rows, rows - number * field.shard_rows))
        field = replace(field, segments=(*field.segments, shard))
    return field


def _shard(folder: LocalFolder, name: str, field: FieldEntry, rows: int) -> Segment:
    """The entry of a field's next shard. If the file cannot be read, the entry has a stamp that no file has."""
    geometry, backend, framing = field.geometry, BACKENDS["zarr"], codec_for(field).framing
    assert geometry
    shard, header = backend.new_segment(field, geometry, rows)
    end = shard.offset + rows * geometry.row_bytes
    with contextlib.suppress(DamagedStoreError):
        header = folder.read_range(f"{name}/{shard.name}", 0, shard.offset)
        if not framing.has_fixed_cells:
            last_entry = header[shard_index_bytes(rows * geometry.cells_per_row - 1) :][: shard_index_bytes(1)]
            end = sum(np.frombuffer(last_entry, "<u8").tolist())
    return replace(
        shard,
        rows=rows,
        stamp=header[shard.stamp_offset :][:STAMP_BYTES].hex(),
        header_crc=crc32c(header[framing.constant_header_start(shard.stamp_offset) :]),
        end=end,
        size=backend.file_size(field, geometry, shard, end),
    )


def _hdf5_field(folder: LocalFolder, name: str, sizes_vary: bool) -> FieldEntry:
    import h5py

    try:
        with h5py.File(io.BytesIO(folder.read(hdf5.VIRTUAL_FILE))) as file:
            field = FieldEntry(_image_shape(file[name].shape[1:], sizes_vary), file[name].dtype.name, None, None)
            sources = [(each.file_name, *each.vspace.get_select_bounds()) for each in file[name].virtual_sources()]
        segments = [_hdf5_segment(folder, field, path, low[0], high[0] + 1 - low[0]) for path, low, high in sources]
    except (OSError, RuntimeError):
        raise ValueError(f"{hdf5.VIRTUAL_FILE} or a file in {name} is missing or damaged too") from None
    return replace(field, segments=tuple(segments))


def _hdf5_segment(folder: LocalFolder, field: FieldEntry, name: str, start: int, rows: int) -> Segment:
    import h5py

    assert field.geometry
    with open(folder.path(name), "rb") as stream, h5py.File(stream) as file:
        (capacity, *row_shape), offset = file[hdf5.DATASET].shape, file[hdf5.DATASET].id.get_offset()
        size = offset + file[hdf5.DATASET].nbytes
    header, has_own_shape = folder.read_range(name, 0, offset), tuple(row_shape) != field.geometry.row_shape
    return Segment(
        name=name.partition("/")[2],
        start=start,
        rows=rows,
        capacity=rows if has_own_shape else capacity,
        stamp=header[:STAMP_BYTES].hex(),
        stamp_offset=0,
        header_crc=crc32c(header),
        offset=offset,
        end=offset + rows * field.geometry.row_bytes,
        size=size,
        row_shape=tuple(row_shape) if has_own_shape else None,
    )
