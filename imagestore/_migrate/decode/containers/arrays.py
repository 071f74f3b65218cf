"""Reads .npy, .npz and IDX files. Each has a header and then raw values, which are read a few rows at a time."""

import io
import math
import struct
import zipfile
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from imagestore._base.errors import SourceError
from imagestore._migrate.common.inventory import ByteInventory
from imagestore._migrate.common.types import Array, LazyArray
from imagestore._migrate.decode.containers.document import StreamContext
from imagestore._migrate.decode.pickles import load_one_pickle

NPY = npy.MAGIC_PREFIX
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_EAGER_BYTES = 1 << 20  # Arrays up to this size are read at once.
_BLOCK_BYTES = 32 << 20
_MAX_HEADER_BYTES = 1 << 18  # A header is parsed as Python, which takes hundreds of times its size in memory.


def is_idx(head: bytes) -> bool:
    return len(head) >= 8 and head[:2] == b"\0\0" and head[2] in _IDX_DTYPES and 1 <= head[3] <= 4


def read_idx(stream: BinaryIO, extent: ByteInventory) -> LazyArray:
    _, _, code, axes = stream.read(4)
    shape = struct.unpack(f">{axes}I", stream.read(4 * axes))
    array = _lazy_array(lambda: stream, stream.tell(), shape, np.dtype(_IDX_DTYPES[code]))
    extent.claim(0, _end_of(array, stream))
    return array


def read_npy_arrays(stream: BinaryIO, context: StreamContext, extent: ByteInventory) -> Iterator[object]:
    """Every array in the file. Calling `np.save` again on an open file puts another array after the first."""
    while True:
        array = read_npy(lambda: stream, context)
        end = _end_of(array, stream)
        extent.claim(0, end)
        yield array
        stream.seek(end)
        if stream.read(len(NPY)) != NPY:
            return
        stream.seek(end)


def _end_of(array: object, stream: BinaryIO) -> int:
    """Where an array that was just opened ends in its stream."""
    return stream.tell() + (array.nbytes if isinstance(array, LazyArray) else 0)


def read_npy(open_stream: Callable[[], BinaryIO], context: StreamContext, eager_bytes: int = _EAGER_BYTES) -> object:
    """The array that starts at the stream's position."""
    stream = open_stream()
    shape, fortran_order, dtype = _read_npy_header(stream)
    if dtype.hasobject:
        return load_one_pickle(stream, context)
    if min(shape, default=0) < 0:
        raise SourceError(f"is a damaged .npy file: its shape is {shape}.")
    count = math.prod(shape)
    if fortran_order or not shape or count * dtype.itemsize <= eager_bytes:
        return _read_items(stream, count, dtype).reshape(shape, order="F" if fortran_order else "C")
    return _lazy_array(open_stream, stream.tell(), shape, dtype)


def _read_npy_header(stream: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    version = npy.read_magic(stream)
    size = int.from_bytes(stream.read(2 if version == (1, 0) else 4), "little")
    if size > _MAX_HEADER_BYTES:
        raise SourceError(
            f"has too many fields, or is damaged: its .npy header has {size:,} bytes, and the limit is "
            f"{_MAX_HEADER_BYTES:,}.",
            "Save the images as one plain array.",
        )
    header = stream.read(size)
    if version == (3, 0):  # This is version 2 in UTF-8, for which NumPy has no public reader.
        header = header.decode().encode("latin1", "backslashreplace")
        size = len(header)
    return npy.read_array_header_2_0(io.BytesIO(size.to_bytes(4, "little") + header), max_header_size=size)


def read_npz(archive: zipfile.ZipFile, members: list[zipfile.ZipInfo], context: StreamContext) -> dict[str, object]:
    # A member stays open while it is read in order, so it is inflated once and its checksum is checked.
    member_stream: Any = lru_cache(maxsize=4)(archive.open)

    def array(member: zipfile.ZipInfo) -> object:
        value = read_npy(lambda: member_stream(member), context, eager_bytes=_EAGER_BYTES // len(members))
        end = _end_of(value, member_stream(member))
        if end < member.file_size:  # Asking about any other member would inflate it twice.
            with ByteInventory(context.findings, member_stream(member), "array") as extent:
                extent.claim(0, end)
        return value

    return {member.filename.removesuffix(".npy"): array(member) for member in members}


def _lazy_array(
    open_stream: Callable[[], BinaryIO], offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> LazyArray:
    row = math.prod(shape[1:])

    def read(start: int, stop: int) -> Array:
        stream = open_stream()
        position = offset + start * row * dtype.itemsize
        if stream.tell() != position:
            stream.seek(position)
        return _read_items(stream, (stop - start) * row, dtype).reshape(stop - start, *shape[1:])

    return LazyArray(shape, dtype, read)


def _read_items(stream: BinaryIO, count: int, dtype: np.dtype[Any]) -> Array:
    """Read `count` items. Memory grows only with the bytes that are really there, whatever a header claims."""
    wanted = count * dtype.itemsize
    data: Any = stream.read(min(wanted, _BLOCK_BYTES))
    if len(data) == _BLOCK_BYTES < wanted:
        grown = io.BytesIO()
        while data:
            grown.write(data)
            data = stream.read(min(wanted - grown.tell(), _BLOCK_BYTES))
        data = grown.getbuffer()
    if len(data) < wanted:
        raise SourceError("is truncated: it ends before the last value that its header announces.")
    return np.frombuffer(data, dtype, count) if wanted else np.empty(count, dtype)
