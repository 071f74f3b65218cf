"""imagestore and its peers, each set up for reading small random boxes.

`write` makes a contender's files from `Images`; an instance is those files opened; `crop` returns one array.
"""

import asyncio
import os
import pickle
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from bench.data import Images, Request
from imagestore import ImageStore, Region


class Contender:
    name: str

    @classmethod
    def write(cls, path: Path, images: Images) -> None:
        raise NotImplementedError

    def __init__(self, path: Path, images: Images) -> None:
        raise NotImplementedError

    def prepare(self, request: Request) -> Request:
        """The request as this contender's caller would already have it."""
        return request

    def crop(self, request: Request) -> np.ndarray:
        raise NotImplementedError


class Ours(Contender):
    name = "imagestore (Zarr)"
    options: ClassVar[dict[str, Any]] = {"backend": "zarr"}

    @classmethod
    def write(cls, path: Path, images: Images) -> None:
        with ImageStore.create(path / "store", **cls.options) as store:
            for batch in images.batches():
                store.append(batch)

    def __init__(self, path: Path, images: Images) -> None:
        self.store = ImageStore.open(path / "store")

    def crop(self, request: Request) -> np.ndarray:
        ids, tops, lefts, side = request
        return self.store.crop(ids, Region(top=tops, left=lefts, height=side, width=side))


class OursHdf5(Ours):
    name = "imagestore (HDF5)"
    options: ClassVar = {"backend": "hdf5"}


class OursTiled(Ours):
    name = "imagestore (tiles)"
    options: ClassVar = {"tile": 64}


class OursZstd(Ours):
    name = "imagestore (zstd)"
    options: ClassVar = {"tile": 64, "compression": "zstd"}


class MemoryMap(Contender):
    name = "memory map"

    @classmethod
    def write(cls, path: Path, images: Images) -> None:
        with (path / "pixels").open("wb") as file:
            for batch in images.batches():
                file.write(batch)

    def __init__(self, path: Path, images: Images) -> None:
        # As a plain ndarray, since slicing the `memmap` subclass is several times slower.
        self.array: Any = np.asarray(np.memmap(path / "pixels", np.uint8, "r", shape=(images.count, *images.shape)))

    def crop(self, request: Request) -> np.ndarray:
        array, side = self.array, request.side
        return np.stack([array[id_, y : y + side, x : x + side] for id_, y, x in request.boxes()])


class Pread(MemoryMap):
    """One read for each crop, from its first byte to its last, with read-ahead off."""

    name = "pread loop"

    def __init__(self, path: Path, images: Images) -> None:
        self.file, self.shape = (path / "pixels").open("rb", buffering=0), images.shape
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)

    def crop(self, request: Request) -> np.ndarray:
        (height, width), side = self.shape, request.side
        out, lines = np.empty((len(request.ids), side, side), np.uint8), np.empty((side, width), np.uint8)
        span, box = lines.reshape(-1)[: (side - 1) * width + side], lines[:, :side]
        for number, (id_, y, x) in enumerate(request.boxes()):
            if hasattr(os, "preadv"):
                os.preadv(self.file.fileno(), [span], (id_ * height + y) * width + x)
            else:
                self.file.seek((id_ * height + y) * width + x)
                self.file.readinto(span)
            out[number] = box
        return out


class H5py(MemoryMap):
    """A contiguous dataset, with a sieve buffer just large enough for one crop's rows."""

    name = "h5py"

    @classmethod
    def write(cls, path: Path, images: Images) -> None:
        import h5py

        with h5py.File(path / "pixels.h5", "w") as file:
            _fill(file.create_dataset("image", (images.count, *images.shape), np.uint8), images)

    def __init__(self, path: Path, images: Images) -> None:
        import h5py

        access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
        access.set_sieve_buf_size(50 * images.shape[1])
        self.array = h5py.File(h5py.h5f.open(os.fsencode(path / "pixels.h5"), h5py.h5f.ACC_RDONLY, access))["image"]


def _fill(array: Any, images: Images) -> None:
    done = 0
    for batch in images.batches():
        array[done : done + len(batch)] = batch
        done += len(batch)


class Zarr(Contender):
    """An uncompressed chunk for each image, read concurrently. With shards, each read also fetches an index."""

    name = "zarr"

    @classmethod
    def write(cls, path: Path, images: Images) -> None:
        import zarr

        shape, keys = (images.count, *images.shape), {"name": "default", "separator": "."}
        options = {"chunks": (1, *images.shape), "compressors": None, "chunk_key_encoding": keys}
        _fill(zarr.create_array(path, shape=shape, dtype="uint8", **options), images)

    def __init__(self, path: Path, images: Images) -> None:
        import zarr.api.asynchronous

        self.array = asyncio.run(zarr.api.asynchronous.open_array(store=path, mode="r"))

    def crop(self, request: Request) -> np.ndarray:
        async def read() -> list[Any]:
            boxes, crops = [np.s_[id_, y : y + request.side, x : x + request.side] for id_, y, x in request.boxes()], []
            for first in range(0, len(boxes), 64):
                crops += await asyncio.gather(*map(self.array.getitem, boxes[first : first + 64]))
            return crops

        return np.stack(asyncio.run(read()))


class TensorStore(Contender):
    """Zarr v3 shards whose indexes stay cached, with all of a batch's reads in flight at once."""

    name = "TensorStore"
    codecs: ClassVar[list[Any]] = [{"name": "bytes"}]

    @staticmethod
    def chunk(images: Images) -> list[int]:
        return [1, 50, *images.shape[1:]]

    @classmethod
    def write(cls, path: Path, images: Images) -> None:
        import tensorstore

        sharding = {
            "name": "sharding_indexed",
            "configuration": {"chunk_shape": cls.chunk(images), "codecs": cls.codecs},
        }
        shard = [len(next(images.batches())), *images.shape]
        metadata = {
            "shape": [images.count, *images.shape],
            "data_type": "uint8",
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard}},
            "codecs": [sharding],
        }
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}, "metadata": metadata}
        _fill(tensorstore.open(spec, create=True).result(), images)

    def __init__(self, path: Path, images: Images) -> None:
        import tensorstore

        spec = {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": str(path)},
            "recheck_cached_data": False,
            "context": {"cache_pool": {"total_bytes_limit": 64 << 20}, "file_io_concurrency": {"limit": 16}},
        }
        self.array, self.batch = tensorstore.open(spec, read=True).result(), tensorstore.Batch

    def crop(self, request: Request) -> np.ndarray:
        side = request.side
        with self.batch() as batch:
            reads = [self.array[id_, y : y + side, x : x + side].read(batch=batch) for id_, y, x in request.boxes()]
        return np.stack([read.result() for read in reads])


class TensorStoreZstd(TensorStore):
    codecs: ClassVar = [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1}}]

    @staticmethod
    def chunk(images: Images) -> list[int]:
        return [1, 64, 64, *images.shape[2:]]


class Blosc2(Contender):
    """A memory-mapped, uncompressed NDArray with small blocks, read straight into the result."""

    name = "Blosc2"
    level, threads = 0, 1

    @staticmethod
    def block(images: Images) -> tuple[int, ...]:
        return (1, 50, 50)

    @classmethod
    def write(cls, path: Path, images: Images) -> None:
        import blosc2

        cparams = blosc2.CParams(codec=blosc2.Codec.ZSTD, clevel=cls.level, filters=[blosc2.Filter.NOFILTER])
        shapes = {
            "chunks": (max(2_000_000 * images.count // images.nbytes, 1), *images.shape),
            "blocks": cls.block(images),
        }
        file = str(path / "pixels.b2nd")
        _fill(blosc2.empty((images.count, *images.shape), np.uint8, urlpath=file, cparams=cparams, **shapes), images)

    def __init__(self, path: Path, images: Images) -> None:
        import blosc2

        dparams = blosc2.DParams(nthreads=self.threads)
        self.array = blosc2.open(str(path / "pixels.b2nd"), mode="r", mmap_mode="r", dparams=dparams)

    def crop(self, request: Request) -> np.ndarray:
        side, channels = request.side, self.array.shape[3:]
        out, first = np.empty((len(request.ids), 1, side, side, *channels), np.uint8), (0,) * len(channels)
        for number, (id_, y, x) in enumerate(request.boxes()):
            self.array.get_slice_numpy(out[number], ((id_, y, x, *first), (id_ + 1, y + side, x + side, *channels)))
        return out[:, 0]


class Blosc2Zstd(Blosc2):
    level, threads = 1, os.cpu_count() or 1

    @staticmethod
    def block(images: Images) -> tuple[int, ...]:
        return (1, 64, 64, *images.shape[2:])


class Lmdb(Contender):
    """Raw pixels as values, sliced in place without a copy, with read-ahead off."""

    name = "LMDB"

    @classmethod
    def write(cls, path: Path, images: Images) -> None:
        import lmdb

        with lmdb.open(str(path), map_size=images.nbytes * 5 // 4 + (1 << 24)) as database:
            for first in range(0, images.count, 1000):
                with database.begin(write=True) as transaction:
                    for id_ in range(first, min(first + 1000, images.count)):
                        transaction.put(id_.to_bytes(8), images[id_].tobytes(), append=True)

    def __init__(self, path: Path, images: Images) -> None:
        import lmdb

        self.database, self.shape = lmdb.open(str(path), readonly=True, lock=False, readahead=False), images.shape

    def crop(self, request: Request) -> np.ndarray:
        side, width = request.side, self.shape[1]
        out = np.empty((len(request.ids), side, side), np.uint8)
        with self.database.begin(buffers=True) as transaction:
            for number, (id_, y, x) in enumerate(request.boxes()):
                out[number] = np.ndarray(
                    (side, side), "u1", transaction.get(id_.to_bytes(8)), y * width + x, (width, 1)
                )
        return out


class Pickle(Contender):
    """Dicts of 4,000 arrays at the newest protocol. A batch of crops loads each file that it needs once."""

    name = "pickle"

    @classmethod
    def write(cls, path: Path, images: Images) -> None:
        for number, batch in enumerate(images.batches()):
            with (path / f"{number}.pkl").open("wb") as file:
                pickle.dump(dict(enumerate(batch)), file, pickle.HIGHEST_PROTOCOL)

    def __init__(self, path: Path, images: Images) -> None:
        self.path = path

    def load(self, number: int) -> dict[int, np.ndarray]:
        with (self.path / f"{number}.pkl").open("rb") as file:
            return pickle.load(file)

    def crop(self, request: Request) -> np.ndarray:
        ids, tops, lefts, side = request
        out = np.empty((len(ids), side, side), np.uint8)
        for number in np.unique(ids // 4000):
            batch = self.load(number)
            for at in np.flatnonzero(ids // 4000 == number):
                out[at] = batch[ids[at] % 4000][tops[at] :, lefts[at] :][:side, :side]
        return out
