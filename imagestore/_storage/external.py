"""A user's own HDF5 or .npy file, shown in place as a store of one segment whose ids count up from 0."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from imagestore._base.arrays import Bytes, Ints
from imagestore._base.errors import BadValueError, DamagedStoreError, DiskError, ImageStoreError, UnknownKeyError
from imagestore._base.text import format_command
from imagestore._format.field import DTYPES, LONGEST_SIDE, MAIN_FIELD
from imagestore._format.manifest import INDEX_FOLDER, FieldEntry, Manifest, PartEntry, Segment, TableEntry
from imagestore._storage.folder import Folder
from imagestore._storage.local import LocalFolder

if TYPE_CHECKING:
    import h5py

_USUAL_CHANNELS = (1, 3, 4)
_MAX_LISTED = 20


class _Block(NamedTuple):
    """An array that lies in one piece in a file. Never rename it or its fields: pickles hold a hash of its repr."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    offset: int


class _UnmappableError(Exception):
    """Why a file needs `imagestore migrate`, and the flags to give it."""

    def __init__(self, reason: str, *flags: str) -> None:
        self.reason, self.flags = reason, flags


class ExternalFile(Folder):
    """A `Folder` that has no manifest to read, and so makes one up. The images have no checksums.

    The segment's name is the file's size and time of change, so no snapshot maps a file that has changed since.
    """

    has_checksums = False
    replaced_phrase = "has changed"

    def __init__(self, path: Path, dataset: str | None, *, mapped: bool) -> None:
        self.path, self.dataset, self.mapped = path, dataset, mapped
        self._parent = LocalFolder(path.parent, mapped=mapped)
        self.format = _detect_format(path)

    def manifest(self) -> Manifest:
        """What the file holds now. Its uuid changes when the file does."""
        size_and_mtime = self._size_and_mtime()
        block = self._block()
        count, shape = block.shape[0], block.shape[1:]
        end = block.offset + math.prod(block.shape) * block.dtype.itemsize
        # A copy can keep a file's time, and a clock can be coarse, so some pixels are hashed too.
        length = min(end - block.offset, 4096)
        sample = [self._parent.read_range(self.path.name, start, length) for start in (block.offset, end - length)]
        uuid = hashlib.sha256(repr((size_and_mtime, self.dataset, block, sample)).encode()).hexdigest()[:32]
        segment = Segment(
            name=size_and_mtime,
            start=0,
            rows=count,
            capacity=count,
            stamp="",
            stamp_offset=0,
            header_crc=0,
            offset=block.offset,
            end=end,
            size=end,
        )
        ids = PartEntry(
            name=uuid, count=count, size=0, crc=0, id_range=(0, count - 1), counted=True, first_rows={MAIN_FIELD: 0}
        )
        return Manifest(
            uuid=uuid,
            backend="hdf5",  # Both formats hold raw images back to back, as this backend does.
            next_id=count,
            fields={MAIN_FIELD: FieldEntry(shape, block.dtype.name, tile=None, compression=None, segments=(segment,))},
            index=TableEntry(pa.schema([("id", pa.int64())]).serialize().to_pybytes(), (ids,)),
        )

    def _block(self) -> _Block:
        try:
            block = _npy_block(self.path, self.dataset) if self.format == "npy" else self._hdf5_block()
            _check_pixels(block)
        except _UnmappableError as refusal:
            images = ["--images", self.dataset] if self.dataset and self.format == "hdf5" else []
            raise _needs_migration_error(self.path, refusal.reason, *images, *refusal.flags) from None
        missing = block.offset + math.prod(block.shape) * block.dtype.itemsize - self._parent.size(self.path.name)
        if missing > 0:
            raise _damaged_file_error(self.path, f"it is truncated, and lacks its last {missing:,} bytes")
        return block

    def _hdf5_block(self) -> _Block:
        import h5py

        try:
            with h5py.File(self.path, "r") as file:
                if file.mode != "r":  # HDF5 shares one open file within a process.
                    raise BlockingIOError
                # The name is kept, in case the file gains other datasets.
                self.dataset = self.dataset or _find_image_dataset(self.path, file)
                dataset = file.get(self.dataset)
                if not isinstance(dataset, h5py.Dataset):
                    raise UnknownKeyError(
                        f"{self.path} has no dataset {self.dataset!r}. It has {_format_datasets(_datasets(file))}."
                    )
                _check_storage(file, dataset)
                return _Block(dataset.shape, dataset.dtype, dataset.id.get_offset())
        except ImageStoreError:
            raise
        except BlockingIOError:
            raise DiskError(f"{self.path} is open for writing. Close it there, then open it here.") from None
        except (OSError, RuntimeError, KeyError, TypeError, ValueError) as error:
            raise _damaged_file_error(self.path, f"h5py says: {error}") from None

    def _size_and_mtime(self) -> str:
        status = self._parent.stat(self.path.name)
        return f"{status.st_size}-{status.st_mtime_ns}"

    def _require_unchanged(self, name: str) -> None:
        if name != f"{MAIN_FIELD}/{self._size_and_mtime()}":
            raise DamagedStoreError(f"{self.path} has changed since it was opened. Open it again.")

    def location(self, name: str = "") -> str:
        return str(self.path)

    def to_state(self) -> dict[str, Any]:
        return {"file": str(self.path), "dataset": self.dataset, "mmap": self.mapped}

    def describe(self) -> dict[str, str | None]:
        return {"backend": self.format, "format_version": None, "dataset": self.dataset}

    def size(self, name: str) -> int:
        return self._parent.size(self.path.name)

    def read(self, name: str) -> bytes:
        raise BadValueError(f"{self.path} is a plain file, and has no {name}. Make a store of it with copy(dest).")

    def load(self, name: str) -> pa.Buffer:
        if name.startswith(f"{INDEX_FOLDER}/"):
            return pa.py_buffer(b"")  # The manifest fully describes ids that count up.
        self._require_unchanged(name)
        return self._parent.load(self.path.name)

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        self._require_unchanged(name)
        return self._parent.read_range(self.path.name, offset, length)

    def read_segments(
        self, names: Sequence[str], segments: Sequence[Segment], files: Ints, offsets: Ints, lengths: Ints, out: Bytes
    ) -> None:
        self._parent.read_segments([self.path.name], segments, files, offsets, lengths, out)
        self._require_unchanged(names[0])


def _detect_format(path: Path) -> str:
    folder = LocalFolder(path.parent)
    size = folder.size(path.name)
    if size >= 8 and folder.read_range(path.name, 0, 6) == b"\x93NUMPY":
        return "npy"
    # HDF5 starts at 0, or after a user block whose length is a power of two.
    for start in (0, *(1 << power for power in range(9, size.bit_length()))):
        if start + 8 <= size and folder.read_range(path.name, start, 8) == b"\x89HDF\r\n\x1a\n":
            return "hdf5"
    raise _needs_migration_error(path, "it is neither a store's folder, nor an HDF5 file, nor a .npy file")


def _npy_block(path: Path, dataset: str | None) -> _Block:
    if dataset is not None:
        raise BadValueError(f"{path} is a .npy file, which holds one array. Leave dataset={dataset!r} out.")
    npy = np.lib.format
    try:
        with path.open("rb") as file:
            version = npy.read_magic(file)
            if version[0] > 3:
                raise ValueError(f"it does not know version {version} of the format")
            # Version 3 is version 2 with UTF-8 names for fields, which images do not have.
            header = npy.read_array_header_1_0 if version[0] == 1 else npy.read_array_header_2_0
            (shape, fortran_order, dtype), offset = header(file), file.tell()
    except Exception as error:  # The header is Python source, and NumPy lets its parser's errors through.
        raise _damaged_file_error(path, f"NumPy says: {error}") from None
    if fortran_order:
        raise _UnmappableError("it is in Fortran order, so each image is scattered through the whole file")
    return _Block(shape, dtype, offset)


def _datasets(file: "h5py.File") -> dict[str, tuple[int, ...]]:
    """The shape of every dataset in an HDF5 file."""
    found = {}

    def note(name: str, item: "h5py.HLObject") -> None:
        if hasattr(item, "shape"):
            found[name] = item.shape or ()

    file.visititems(note)
    return found


def _format_datasets(datasets: dict[str, tuple[int, ...]]) -> str:
    named = [f"{name!r} {shape}" for name, shape in list(datasets.items())[:_MAX_LISTED]]
    return (", ".join(named) or "none") + (
        f" and {len(datasets) - _MAX_LISTED:,} more" if len(datasets) > _MAX_LISTED else ""
    )


def _find_image_dataset(path: Path, file: "h5py.File") -> str:
    datasets = _datasets(file)
    stacks = {name: shape for name, shape in datasets.items() if len(shape) >= 3}
    candidates = stacks or [name for name, shape in datasets.items() if len(shape) == 2]
    if len(candidates) == 1:
        return next(iter(candidates))
    if not stacks:
        raise _UnmappableError(f"none of its datasets is a stack of images (it has {_format_datasets(datasets)})")
    raise BadValueError(
        f"{path} has several datasets that may be images: {_format_datasets(stacks)}. "
        f"Choose one, as in ImageStore.open(path, dataset={next(iter(stacks))!r}), "
        "or with the --images of `imagestore migrate`."
    )


def _check_storage(file: "h5py.File", dataset: "h5py.Dataset") -> None:
    """Refuse a dataset unless its bytes in this file are just what h5py would return."""
    from h5py import h5t

    if dataset.id.fileno != file.id.fileno:
        raise _UnmappableError(f"its dataset is a link to another file, {dataset.file.filename}")
    if dataset.is_virtual:
        raise _UnmappableError("its dataset is virtual, so the pixels lie elsewhere")
    if dataset.external:
        raise _UnmappableError("its dataset is external, so the pixels lie in other files")
    if dataset.chunks:
        filtered = dataset.id.get_create_plist().get_nfilters()
        raise _UnmappableError(f"its dataset is {'compressed' if filtered else 'chunked'}")
    if not dataset.size:
        raise _UnmappableError("its dataset is empty")
    if not dataset.id.get_storage_size():
        raise _UnmappableError("its dataset was never written, so no space is allocated for pixels")
    if dataset.id.get_offset() is None:
        raise _UnmappableError("its dataset is compact, and lies within HDF5's own metadata")
    if "MATLAB_class" in dataset.attrs:
        raise _UnmappableError("MATLAB wrote it, so its axes are in reverse order")
    if dataset.dtype.name in DTYPES and dataset.id.get_type() != h5t.py_create(dataset.dtype, logical=True):
        raise _UnmappableError(f"its numbers only become {dataset.dtype} once HDF5 has converted them")


def _check_pixels(block: _Block) -> None:
    shape, dtype = block.shape, block.dtype
    if dtype.name not in DTYPES:
        raise _UnmappableError(f"its dtype is {dtype}, which is not one of plain pixels")
    if dtype.str.startswith(">"):
        raise _UnmappableError(f"its {dtype.name} values are big-endian")
    if len(shape) == 2:
        reason = f"its shape {shape} is one image, or flattened ones whose height and width only you know"
        raise _UnmappableError(reason, "--shape", "HxW")
    if len(shape) not in (3, 4) or min(shape) < 1 or max(shape[1:]) > LONGEST_SIDE:
        raise _UnmappableError(f"its shape {shape} is not (N, H, W) or (N, H, W, C)")
    if len(shape) == 3 and shape[2] in _USUAL_CHANNELS:
        raise _UnmappableError(f"its shape {shape} may be one colour image, or many narrow grey ones", "--layout", "HW")
    if len(shape) == 4 and shape[3] > max(_USUAL_CHANNELS):
        # So many channels are only beyond doubt in images that are larger than that, or square.
        height, width, channels = shape[1:]
        is_square = height == width and height > max(_USUAL_CHANNELS) and height != channels
        if channels >= min(height, width) and not is_square:
            reason = f"its shape {shape} looks planar, with channels first (if they are last, give --layout HWC)"
            raise _UnmappableError(reason, "--layout", "CHW")


def _migrate_command(path: Path, *flags: str) -> str:
    store = path.with_name(path.stem + ("-store.zarr" if path.suffix == ".zarr" else ".zarr"))
    return format_command(["imagestore", "migrate", str(path), str(store), *flags])


def _needs_migration_error(path: Path, reason: str, *flags: str) -> BadValueError:
    return BadValueError(
        f"{path} cannot be read in place: {reason}. Make a store of it with\n  {_migrate_command(path, *flags)}"
    )


def _damaged_file_error(path: Path, reason: str) -> DamagedStoreError:
    return DamagedStoreError(
        f"{path} is damaged: {reason}. Copy it again, whole. For a store, which has checksums, then run\n"
        f"  {_migrate_command(path)}"
    )
