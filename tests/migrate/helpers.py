"""Fixtures that the migration tests make for themselves."""

import io
import pickle
import struct
import tarfile
import zipfile
import zlib

import numpy as np
from click.testing import CliRunner
from PIL import Image

from imagestore import ImageStoreError
from imagestore._cli import commands


def pixels(*shape, dtype="u1", seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


A = pixels(6, 10, 12, 3)
Y = [3, 1, 4, 1, 5, 9]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def dump(path, *values):
    return write(path, b"".join(map(pickle.dumps, values)))


def encode(image, format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, format, **options)
    return buffer.getvalue()


def png(rows, width, bits, colour_type, height=None):
    """A PNG of any depth, which Pillow cannot write."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height or len(rows), bits, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def tar(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def zip_(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def assert_holds(store, images):
    assert len(store) == len(images)
    for id_, image in zip(store.ids.tolist(), images, strict=True):
        np.testing.assert_array_equal(store[id_], image.astype(image.dtype.newbyteorder("=")), strict=True)


def column(store, name):
    return store.index[name].to_pylist()


def run(*arguments):
    """The command's exit code and all that it printed."""
    result = CliRunner().invoke(commands, [str(argument) for argument in arguments], catch_exceptions=False)
    return result.exit_code, result.output


def succeeds(*arguments):
    code, output = run(*arguments)
    assert code == 0, output
    return output


def fails(*arguments):
    try:
        code, output = run(*arguments)
    except ImageStoreError as error:
        return str(error)
    assert code == 1, output
    return output
