"""The limits hold for a whole file, are applied before decoding, and are lifted by the flag that they name."""

import bz2
import pickle
import struct
import zlib

import h5py
import numpy as np
import pytest
import tifffile

from imagestore import ImageStoreError
from imagestore._migrate.common import limits
from tests.migrate.helpers import encode, png, write, zip_
from tests.migrate.test_accounting import run
from tests.migrate.test_containers import parquet, saved


def gif(frames, side):
    """Frames of one pixel on a large canvas."""
    frame = b"," + struct.pack("<4HB", 0, 0, 1, 1, 0) + b"\2\2\x44\1\0"
    return b"GIF89a" + struct.pack("<HHBBB", side, side, 0x80, 0, 0) + b"\0\0\0\xff\xff\xff" + frame * frames + b";"


def blank_tiff(pages, side):
    strip = zlib.compress(bytes(side * side))

    def save(file):
        with tifffile.TiffWriter(file) as writer:
            for _ in range(pages):
                options = {"compression": "zlib", "rowsperstrip": side, "metadata": None}
                writer.write(iter([strip]), shape=(side, side), dtype="u1", **options)

    return saved(save)


def unwritten_hdf5(datasets, shape):
    def save(file):
        with h5py.File(file, "w") as opened:
            for number in range(datasets):
                opened.create_dataset(str(number), shape, "u1")

    return saved(save)


BOMBS = {
    "gif": lambda: gif(1000, 4000),
    "tiff": lambda: blank_tiff(100, 4096),
    "hdf5": lambda: unwritten_hdf5(100, (10, 9000, 9000)),
    "hdf5 of single images": lambda: unwritten_hdf5(100, (20000, 20000)),
    "png": lambda: png([bytes(40000)], 40000, 8, 0, height=40000),
}


@pytest.mark.parametrize("name", BOMBS)
@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_small_file_of_many_pixels_is_refused(name, flags, tmp_path):
    code, said = run("migrate", write(tmp_path / "bomb", BOMBS[name]()), tmp_path / "store", *flags)
    assert (code, "past the limit" in said, "--trust" in said) == (1, True, True), said
    assert not (tmp_path / "store").exists()


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(limits, "_MIN_EXPANDED_BYTES", 4 << 20)
    monkeypatch.setattr(limits, "_FREE_BYTES_PER_FILE", 1 << 16)
    monkeypatch.setattr(limits, "MAX_PIXELS", 2_000_000)


BLANK = encode(np.zeros((1000, 1000), "u1"))


@pytest.mark.usefixtures("low_limits")
@pytest.mark.parametrize(
    ("data", "count"),
    [
        (gif(30, 300), 30),
        (blank_tiff(8, 1000), 8),
        (encode(np.zeros((1500, 1500), "u1")), 1),
        (zip_({f"{n}.gif": gif(10, 300) for n in range(3)}), 30),
        (parquet({"image": [BLANK] * 8}), 8),
        (zip_({str(n): bz2.compress(pickle.dumps(np.zeros((2, 900, 900), "u1"))) for n in range(4)}), 8),
    ],
    ids=["gif", "tiff", "png", "members", "rows", "pickles"],
)
@pytest.mark.slow
def test_trust_lifts_each_limit(data, count, migrate, tmp_path):
    path = write(tmp_path / "bomb", data)
    with pytest.raises(ImageStoreError, match=r"past the limit.*--trust"):
        migrate(path, "refused")
    assert len(migrate(path, trust=True)) == count
    assert run("verify", tmp_path / "store.zarr", "--against", path, "--trust")[0] == 0


@pytest.mark.usefixtures("low_limits")
@pytest.mark.slow
def test_long_stacks_and_many_blank_masks_pass(migrate, tmp_path):
    y, x = np.mgrid[:256, :256]
    masks = np.array([(y - n) ** 2 + (x - 99) ** 2 < 900 for n in range(200)], "u1")
    tifffile.imwrite(tmp_path / "stack.tif", masks, compression="zlib")
    assert len(migrate(tmp_path / "stack.tif")) == 200
    blank = encode(np.zeros((256, 256), bool))
    assert len(migrate(write(tmp_path / "a.zip", zip_({f"{n}.png": blank for n in range(200)})), "blank")) == 200


@pytest.mark.parametrize("trust", [False, True])
def test_the_limit_holds_for_a_file_of_labels_that_is_found_by_name(trust, migrate, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_MIN_EXPANDED_BYTES", 1000)
    write(tmp_path / "y", bz2.compress(pickle.dumps(["a" * 100_000, "b"])))
    store = migrate(write(tmp_path / "X", pickle.dumps(np.zeros((2, 5, 5, 3), "u1"))), trust=trust)
    assert ("label" in store.index.column_names) == trust
