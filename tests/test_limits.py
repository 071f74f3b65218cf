"""Very large files and crops, and arguments that no machine could serve."""

import os
import sys

import numpy as np
import pytest

from imagestore import ImageStore, RandomCrop, Region
from imagestore._backends import BACKENDS
from imagestore._format.field import Field
from imagestore._read.reader import FieldReader
from imagestore._write.fields import new_entry
from tests.kinds import assert_same, random_images, refused
from tests.memory import traced

IMAGES = random_images(4)
RAGGED = [[1], [1, 2]]
FAT32_LIMIT = 2**32 - 1


@pytest.fixture
def store(new_store):
    store = new_store()
    store.append(IMAGES)
    return store


@pytest.mark.parametrize(
    "options",
    [
        {"shape": (512, 512)},
        {"shape": (1024, 1024, 4)},
        {"shape": (None, None), "tile": 512},
        {"shape": (2048, 2048), "tile": 512, "compression": "zstd"},
    ],
)
def test_a_full_shard_fits_on_fat32(options):
    field = new_entry("image", Field(dtype="uint8", **options), "zarr")
    geometry = field.stored_geometry
    segment, _ = BACKENDS["zarr"].new_segment(field, geometry, 1)
    # Incompressible pixels cost zstd 3 bytes for each block of 128 KiB, and at most 22 for the frame.
    longest_cell = geometry.cell_bytes + (3 * (geometry.cell_bytes // 2**17 + 1) + 22 if field.compression else 0)
    assert 0.99 * FAT32_LIMIT < segment.offset + segment.capacity * geometry.cells_per_row * longest_cell <= FAT32_LIMIT


@pytest.mark.parametrize("shape", [None, (None, None)])
def test_one_large_append_is_spread_over_hdf5_segments(new_store, tmp_path, monkeypatch, shape):
    monkeypatch.setattr("imagestore._write.pixels.SEGMENT_BYTES", 50_000)
    images = np.random.default_rng(0).integers(256, size=(20, 100, 100), dtype=np.uint8)
    store = new_store(backend="hdf5", shape=shape)
    assert_same(store.read(store.append(images)), images)
    assert [file.stat().st_size <= 50_000 + 8192 for file in (tmp_path / "store/image").iterdir()] == [True] * 4


@pytest.mark.parametrize("mode", ["edge", "reflect"])
@pytest.mark.parametrize("step", [50, 2000])
def test_padding_agrees_with_numpy_wherever_the_box_lies(new_store, monkeypatch, mode, step):
    monkeypatch.setattr("imagestore._read.padding._PIXELS_PER_STEP", step)
    random = np.random.default_rng(0)
    images = [random.integers(999, size=(*size, 3), dtype=np.uint16) for size in [(1, 9), (2, 2), (13, 7), (30, 40)]]
    store = new_store()
    store.append(images, layout="HWC")
    padded = [np.pad(image, [(90, 90), (90, 90), (0, 0)], mode) for image in images]
    for height, width in random.integers(1, 35, (15, 2)).tolist():
        ids, (tops, lefts) = random.integers(4, size=20), random.integers(-40, 45, (2, 20))
        expected = [padded[n][y + 90 :, x + 90 :][:height, :width] for n, y, x in zip(ids, tops, lefts, strict=True)]
        assert_same(store.crop(ids, Region(top=tops, left=lefts, height=height, width=width), pad=mode), expected)


@pytest.mark.parametrize("mode", ["edge", "reflect"])
def test_padding_a_large_crop_takes_little_more_memory_than_the_crop(store, mode):
    with traced() as memory:
        crop = store.crop(0, Region(top=-100, left=-100, height=4000, width=4000), pad=mode)
    assert memory.peak < 1.25 * crop.nbytes


def box(side):
    return Region(top=0, left=0, height=side, width=side)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.crop([0], box(5), pad=RAGGED), "same shape"),
        (lambda store: store.batches(2, pad=RAGGED), "same shape"),
        (lambda store: store.where([[True], [True, False]]), "same shape"),
        (lambda store: store.batches(10**30), "batch_size must be at most"),
        (lambda store: store.batches(2, world_size=10**30), "world_size must be at most"),
        (lambda store: store.batches(2, shuffle=True, shuffle_block=10**30), "shuffle_block must be at most"),
        (lambda store: store.batches(2, RandomCrop(4, 4), views=10**13), "views must be at most"),
        (lambda store: RandomCrop(10**30, 4), "height must be at most"),
    ],
)
def test_ragged_and_absurd_arguments(store, call, message):
    with refused(ValueError, message):
        call(store)


@pytest.mark.parametrize(
    "call",
    [
        lambda store: store.crop(0, box(10**9), pad=0),
        lambda store: store.crop([0, 1], box(2**31 - 1), pad="edge"),
        lambda store: store.crop([0], box(5), size=(10**9, 10**9)),
        lambda store: store.crop([0], box(10**9), pad=0, size=(4, 4)),
        lambda store: next(iter(store.batches(2, size=(10**9, 10**9)))),
    ],
)
def test_a_result_that_no_memory_holds(store, call):
    with refused(MemoryError, r"not enough memory .* (1,000,000,000|2,147,483,647) x"):
        call(store)


def test_a_read_of_more_pixels_than_32_bits_can_count(new_store, monkeypatch):
    store = new_store()
    store.append([np.zeros((300, 300), np.uint8)])
    monkeypatch.setattr(FieldReader, "_fill", lambda *arguments: None)  # The result's memory then stays untouched.
    assert store.read(np.zeros(24_000, np.int64)).shape == (24_000, 300, 300)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such names")
def test_a_path_that_is_not_utf_8(store, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.zarr")
    for make in (ImageStore.create, store.copy):
        with refused(ValueError, "not valid UTF-8"):
            make(path)
        assert not path.exists()
    (tmp_path / "store").rename(path)
    with refused(ValueError, "not valid UTF-8.* mmap=False"):
        ImageStore.open(path)
    with ImageStore.open(path, mmap=False) as moved:
        assert_same(moved.read(moved.ids), IMAGES)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses these only when they are used")
@pytest.mark.parametrize("path", ["a\0b", "\ud800", "~no-such-user/store"], ids=ascii)
def test_text_that_cannot_be_a_path(path):
    for call in (ImageStore.create, ImageStore.open):
        with refused(ValueError, "cannot be used as a path"):
            call(path)
