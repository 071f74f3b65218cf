"""`ImageStore`: the public front. Each method checks its arguments and hands the work to a layer below."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeAlias, TypeVar, cast

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, DTypeLike

from imagestore._base import checks
from imagestore._base.arrays import Array, Ints
from imagestore._base.errors import BadTypeError, BadValueError, ImageStoreError, ReadOnlyError
from imagestore._base.interrupts import interrupt_safe_contextmanager
from imagestore._base.tracebacks import methods_clear_frames_on_error
from imagestore._feed.arguments import make_feed
from imagestore._feed.crops import Crop
from imagestore._feed.feed import Feed
from imagestore._feed.options import SampleOptions
from imagestore._format.compression import Compression
from imagestore._format.field import Field
from imagestore._index import arrow
from imagestore._index.ids import check_unique, is_single, parse_ids, to_arrow
from imagestore._index.table import NOT_FOUND
from imagestore._ops.add_field import add_field
from imagestore._ops.boxes import boxes
from imagestore._ops.checked import read_files
from imagestore._ops.classes import classes
from imagestore._ops.copy import copy
from imagestore._ops.describe import one_line
from imagestore._ops.duplicates import duplicates
from imagestore._ops.extend import extend
from imagestore._ops.sample import sample
from imagestore._ops.split import split
from imagestore._ops.stats import Stats, stats
from imagestore._ops.to_dask import LazyCrops, to_dask_array
from imagestore._ops.verify import verify
from imagestore._read.crop import crop_ids
from imagestore._read.region import AnyRegion
from imagestore._read.selection import Selection
from imagestore._read.snapshot import Snapshot
from imagestore._storage.local import LocalFolder
from imagestore._storage.paths import folder_at, local_path, remote_folder
from imagestore._view.style import Style
from imagestore._write import writer
from imagestore._write.attrs import Attrs
from imagestore._write.lock import TIMEOUT
from imagestore._write.names import drop, rename, warn_of_fields
from imagestore._write.transaction import Transaction
from imagestore._write.writer import Commit, StoreWriter

if TYPE_CHECKING:
    from imagestore._view.explorer import Explorer
    from imagestore._view.sheet import ContactSheet

T = TypeVar("T")
ByField: TypeAlias = T | Mapping[str, T] | None


class _Closable(Protocol):
    def close(self) -> None: ...


@methods_clear_frames_on_error
class ImageStore:
    """A folder of images with an index table, or a view of one. Images go by id, never by position.

    Example:
        with ImageStore.create("photos.zarr") as store:
            ids = store.append(images, columns={"label": labels})
            thumbs = store.crop(ids, np.s_[:50, :50])
    """

    _current: Selection | None  # Closing only drops this reference, so it cannot unmap memory under a read.
    _writer: StoreWriter | None
    _dependents: "weakref.WeakValueDictionary[int, _Closable]"  # A store's views and feeds close with it.
    _is_view: bool
    _location: str
    _version: str | None = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise BadValueError("Get a store from ImageStore.open(path) or ImageStore.create(path).")

    # Opening and closing

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        *,
        backend: Literal["zarr", "hdf5"] | None = None,
        shape: tuple[int | None, ...] | None = None,
        dtype: DTypeLike | None = None,
        tile: int | tuple[int, int] | None = None,
        compression: Compression | None = None,
        fields: Mapping[str, Field] | None = None,
        columns: Mapping[str, pa.DataType] | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Make an empty store, and open it for writing.

        Args:
            path: The folder to make. A store is a folder, whatever its name ends in.
            backend: Left out, it is HDF5 for a path that ends in .h5 or .hdf5, and otherwise Zarr.
            shape: The shape of one image, by default the first batch's. `(None, None, 3)` allows any size.
            dtype: The pixels' dtype, by default the first batch's.
            tile: Store each image in tiles of this side, or of this (height, width). It needs Zarr.
            compression: "zstd" compresses tiles without loss, and needs Zarr. "original" keeps JPEG, PNG and WebP files
                byte for byte. "png" encodes arrays without loss, and "jpeg:90", with any quality, is lossy.
            fields: How to store each extra image of a row, such as a mask.
            columns: Declares Arrow types, as in `{"tags": pa.list_(pa.int64())}`. Any other column takes the type of
                its first values.
            overwrite: Replace a store at this path. Any other file or folder is left alone.

        Example:
            store = ImageStore.create("slides.zarr", tile=64, compression="zstd")
        """
        root = local_path(path)
        image = Field(shape=shape, dtype=dtype, tile=tile, compression=compression)
        writer.create(
            LocalFolder(root),
            writer.backend_for(root, backend),
            image,
            fields or {},
            overwrite=checks.is_permitted(overwrite),
            columns=columns,
        )
        return cls.open(root, "a")

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        mode: Literal["r", "a"] = "r",
        *,
        dataset: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        mmap: bool = True,
        timeout: float = TIMEOUT,
        follow_links: bool = False,
        version: str | None = None,
    ) -> Self:
        """Open a store at its latest commit; mode "a" also writes.

        Args:
            path: The store's folder. It may also be a URL, such as "s3://bucket/photos.zarr", or your own HDF5 or
                .npy file, which is read in place with ids from 0. Both of those are read-only.
            mode: "r" to read, or "a" to read and write.
            dataset: The name of the images in your own HDF5 file, if it has several datasets.
            storage_options: fsspec's options for a URL, such as its credentials.
            mmap: Pass False on network and removable drives, where a lost mapping would kill the process.
            timeout: How many seconds a write waits for other writers.
            follow_links: Read a store whose files are links to elsewhere, as with DVC, git-annex or the Hugging Face
                cache. Such a store is read-only.
            version: The name of a `tag`. The store then opens as it was when tagged, and is read-only.

        Example:
            store = ImageStore.open("photos.zarr")
        """
        if mode not in ("r", "a"):
            raise BadValueError(f"mode={mode!r} is not offered. Use 'r', 'a', or ImageStore.create(path).")
        if not (isinstance(timeout, int | float) and timeout >= 0):
            raise BadValueError(f"timeout={timeout!r} is not a number of seconds. Give 0 or more.")
        folder = folder_at(path, dataset, mmap, storage_options, checks.check_bool("follow_links", follow_links))
        if version is not None:
            if mode != "r":
                raise ReadOnlyError(f"The version {version!r} can only be read. Leave out mode, and copy it to go on.")
            store = cls._from_selection(Selection(Snapshot.open_tagged(folder, version)))
            store._version = version
            return store
        if mode == "r":
            return cls._from_selection(Selection(writer.open_latest(folder)))
        if not folder.writable:
            raise ReadOnlyError(
                f"{folder.location()} can only be read. For a store that you can write to, use "
                f"ImageStore.open(path{', follow_links=True' if follow_links else ''}).copy('photos.zarr')."
            )
        return cls._from_selection(
            Selection(writer.open_latest(folder)), StoreWriter(cast(LocalFolder, folder), timeout)
        )

    @classmethod
    def _from_selection(cls, selection: Selection, writer: StoreWriter | None = None, *, is_view: bool = False) -> Self:
        store = cls.__new__(cls)
        store._attach(selection, writer, is_view=is_view)
        return store

    def _attach(self, selection: Selection, writer: StoreWriter | None, *, is_view: bool) -> None:
        self._current, self._writer, self._is_view = selection, writer, is_view
        self._dependents, self._location = weakref.WeakValueDictionary(), selection.snapshot.folder.location()

    def _view(self, selection: Selection) -> Self:
        view = self._from_selection(selection, is_view=True)
        view._dependents = self._dependents
        self._dependents[id(view)] = view
        return view

    @property
    def _selection(self) -> Selection:
        selection = self._current
        if selection is None:
            raise BadValueError(f"{self._location} is closed. Open it again with ImageStore.open(path).")
        return selection

    def refresh(self) -> None:
        """Move on to the latest commit, to see what other handles and processes have written.

        Example:
            store.refresh()
        """
        if self._is_view:
            raise BadValueError(f"A view of {self._location} keeps its snapshot. Refresh the store and select again.")
        if self._version:
            raise BadValueError(f"The version {self._version!r} never changes. Open {self._location} without version=.")
        while True:
            current = self._selection
            latest = Selection(writer.open_latest(current.snapshot.folder, current.snapshot))
            if self._current is current:  # Otherwise another thread has closed or refreshed the store meanwhile.
                self._current = latest
                return

    def close(self) -> None:
        """Unmap every file, and close the store's views too. Arrays already returned stay valid.

        Example:
            with ImageStore.open("photos.zarr") as store:  # closes on leaving
                thumbs = store.crop(store.ids, np.s_[:50, :50])
        """
        selection, self._current = self._current, None
        if self._writer:
            self._writer.open_parts = []
        if selection is not None and not self._is_view:
            for reference in self._dependents.valuerefs():
                if (view := reference()) is not None:
                    view.close()
            selection.snapshot.unmap_pixels()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {"selection": self._selection.to_state(), "is_view": self._is_view, "version": self._version}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._attach(Selection.from_state(state["selection"]), None, is_view=state["is_view"])
        self._version = state.get("version")

    def __copy__(self) -> Self:
        twin = self._from_selection(self._selection, is_view=self._is_view)
        twin._version = self._version
        return twin

    def __repr__(self) -> str:
        return f"<ImageStore '{self._location}', closed>" if self._current is None else one_line(self._current)

    # Reading

    def crop(
        self,
        ids: Any,
        region: AnyRegion,
        *,
        out: Array | None = None,
        pad: Literal["edge", "reflect"] | ArrayLike | None = None,
        size: tuple[int, int] | None = None,
        interpolation: Literal["bilinear", "nearest"] | None = None,
    ) -> Array:
        """A region of each image, as one array of shape (len(ids), height, width[, channels]).

        Args:
            ids: In any order, and they may repeat. One id with one box gives a crop with no batch axis.
            region: Two slices, or a `Region`. With many boxes and one id, all are cut from that image.
            out: A C-contiguous array to write the result into.
            pad: What lies past the edge of an image: a constant, "edge" or "reflect". Without it, a box that reaches
                there is an error.
            size: Resize each box to this (height, width), keeping the dtype. The boxes may then differ in size.
            interpolation: How to resize: "bilinear", which is antialiased as Pillow's is, or "nearest". Left out, it is
                bilinear for "image" and nearest for every other field.

        Example:
            thumbs = store.crop(ids, np.s_[:50, :50])
            store.crop(ids, Region(top=ys, left=xs, height=50, width=50), out=thumbs)
            objects = store.crop(ids, Region.from_xywh(xs, ys, widths, heights), size=(128, 64))
        """
        return crop_ids(self._selection, ids, region, out, pad, size, interpolation)

    def read(self, ids: Any) -> Any:
        """Whole images, as one array. Only if these images differ in size is it a list of arrays.

        Args:
            ids: In any order, and they may repeat. One id gives one image, with no batch axis.

        Example:
            images = store.read([3, 1, 4])
        """
        if is_single(ids):
            return self[ids]
        selection = self._selection
        return selection.read(selection.locate(ids))

    def encoded(self, ids: Any) -> pa.LargeBinaryArray:
        """The file of each image, byte for byte, if the compression is "original", "png" or the lossy "jpeg:Q".

        Args:
            ids: In any order, and they may repeat. One id gives an array of one file.

        Example:
            Path("first.jpg").write_bytes(store.encoded([0])[0].as_py())
        """
        selection = self._selection
        return read_files(selection, selection.locate(ids))

    def __getitem__(self, id_: int | str | np.integer[Any]) -> Array:
        if not is_single(id_) or isinstance(id_, slice):
            raise BadTypeError(
                f"store[id] takes one id, not {id_!r:.60}. Use store.read(ids) or store.crop(ids, region)."
            )
        return self.crop(id_, np.s_[:, :]) if self.shape and self.shape[0] else self.read([id_])[0]

    def __contains__(self, id_: object) -> bool:
        selection = self._selection
        try:
            ids = parse_ids(id_) if is_single(id_) else None
        except ImageStoreError:
            return False
        return ids is not None and bool(selection.find(ids)[0] != NOT_FOUND)

    def __len__(self) -> int:
        return len(self._selection)

    def __iter__(self) -> Iterator[Any]:
        pinned = self._view(self._selection)  # `close` can close a view, but could not take back a selection.
        count, step = len(pinned), 4096
        for first in range(0, count, step):
            ordinals = np.arange(first, min(first + step, count), dtype=np.int64)
            yield from pinned._selection.column("id", pinned._selection.positions_at(ordinals)).to_pylist()

    __reversed__ = None  # Without this, `reversed` would pass positions as ids.

    @property
    def ids(self) -> Array:
        """Every id in order, as int64 or `StringDType` (objects on NumPy 1). Example: `store.read(store.ids[:9])`."""
        return self.column("id")

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """The shape of one image, such as (300, 300), or (None, None, 3) if sizes vary; None until known."""
        return self._selection.entry.shape

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The images' dtype, as in `np.empty(shape, store.dtype)`; None until known."""
        name = self._selection.entry.dtype
        return None if name is None else np.dtype(name)

    @property
    def index(self) -> pa.Table:
        """A copy of the index table: `id`, then your columns. Example: `store.index.to_pandas()`."""
        return self._selection.table()

    def column(self, name: str) -> Array:
        """One column as NumPy, in the order of `ids`. Missing strings are None; other missing values are masked.

        A list column gives an array of Python lists. `index` and `boxes` make no Python objects.

        Args:
            name: The name of a column, or "id".

        Example:
            labels = store.column("label")
        """
        return self._selection.values(name)

    def boxes(self, name: str) -> pa.Table:
        """A table with a row for each box: the image's `id`, then the box's members.

        Args:
            name: The name of a box column.

        Example:
            objects = store.boxes("objects")  # id, top, left, height, width, label
        """
        return boxes(self._selection, name)

    def classes(self, column: str) -> list[Any]:
        """The different values of a column, sorted, without missing ones and NaN.

        Args:
            column: Its name. A column of lists gives their items, and a box column gives its boxes' `label`.

        Example:
            names = store.classes("label")
        """
        return classes(self._selection, column)

    def sizes(self, ids: Any) -> Ints:
        """The height and width of each image, as an array of shape (len(ids), 2).

        Args:
            ids: In any order, and they may repeat. One id gives one pair.

        Example:
            heights, widths = store.sizes(ids).T
        """
        selection = self._selection
        rows, heights, widths = selection.places(selection.locate(ids))
        sizes = np.stack(np.broadcast_arrays(rows, heights, widths)[1:], axis=1)
        return sizes[0, ...] if is_single(ids) else sizes

    def rows(self, ids: Any) -> Ints:
        """Where these images start in the array that stock zarr or h5py sees.

        Args:
            ids: In any order, and they may repeat. One id gives one number.

        Example:
            zarr.open_group("photos.zarr", mode="r")["image"][store.rows(ids)]
        """
        selection = self._selection
        rows = selection.index.rows(selection.field, selection.locate(ids))
        return rows[0] if is_single(ids) else rows

    def select(self, ids: Any) -> Self:
        """A read-only view of these ids, in this order. It keeps its snapshot and copies no pixels.

        Args:
            ids: The ids of the view, each at most once.

        Example:
            first_hundred = store.select(store.ids[:100])
        """
        selection, ids = self._selection, parse_ids(ids)
        check_unique(ids, "A view holds each id once; crop and read take repeats.")
        return self._view(selection.with_positions(selection.locate(ids)))

    def where(self, condition: Any) -> Self:
        """A read-only view of the rows for which a condition is true.

        Args:
            condition: A bool for each row, in the order of `ids`, or an Arrow expression.

        Example:
            cats = store.where(store.column("label") == 3)
            cats = store.where(pyarrow.compute.field("label") == 3)
        """
        return self._view(self._selection.filter(condition))

    def field(self, name: str) -> Self:
        """A read-only view whose images are those of one field, such as the masks.

        Args:
            name: The name of a field. The main one is "image".

        Example:
            masks = store.field("mask").crop(ids, region)
        """
        return self._view(self._selection.with_field(name))

    def to_dask(self, region: AnyRegion | None = None) -> Any:
        """The images, or a region of each, as a lazy Dask array in the order of `ids`. It keeps this snapshot.

        Args:
            region: The part of each image to take, which is needed if their sizes vary.

        Example:
            mean = store.to_dask(np.s_[:50, :50]).mean(axis=0).compute()
        """
        crops = LazyCrops(self._selection, region)
        self._dependents[id(crops)] = crops
        return to_dask_array(crops)

    def verify(self) -> None:
        """Read every image and index file, and raise `DamagedStoreError` if any has changed.

        Example:
            store.verify()  # before deleting the originals
        """
        verify(self._selection)

    # Writing

    def _transaction(self) -> contextlib.AbstractContextManager[Transaction]:
        snapshot = self._selection.snapshot
        if not self._writer:
            if self._is_view:
                fix = "Views are read-only. Write to the store itself: use ImageStore.open(path, 'a')"
            elif self._version:
                fix = f"The version {self._version!r} never changes. To go on from it, use store.copy(dest)"
            elif snapshot.folder.writable:
                fix = "It is open read-only: use ImageStore.open(path, 'a')"
            else:
                fix = "It is read-only. For a store that you can write to, use store.copy('photos.zarr')"
            raise ReadOnlyError(f"Cannot write to {self._location}. {fix}.")
        return self._writer.transaction(snapshot.ref, list(snapshot.index.parts), self._committed)

    def _committed(self, commit: Commit) -> None:
        current = self._current
        if current is not None and self._writer:
            latest = Selection(Snapshot(current.snapshot.folder, commit.manifest, commit.table, current.snapshot))
            if self._current is not None:  # Another thread may have closed the store meanwhile.
                self._current, self._writer.open_parts = latest, commit.parts

    def append(
        self,
        images: Any,
        ids: Any = None,
        *,
        columns: Mapping[str, Any] | None = None,
        fields: Mapping[str, Any] | None = None,
        layout: Literal["HW", "HWC", "CHW"] | None = None,
    ) -> Array:
        """Add a batch, all or nothing, and return its ids. It is on disk for good when this returns.

        Args:
            images: A NumPy or Dask array, a CPU tensor, a sequence of arrays or PIL images, or an {id: image} mapping.
                With `compression="original"` it is the bytes of each file, in a sequence or an Arrow binary array.
            ids: All ints or all strings. Left out, they count up.
            columns: For each column, a value for each image or one for all. A column that is left out is missing in
                these rows.
            fields: For each extra field, an image for each row.
            layout: The axes of one image, where they are ambiguous. "CHW" is converted.

        Example:
            ids = store.append(images, columns={"label": labels}, fields={"mask": masks})
        """
        with self._transaction() as transaction:
            ids = transaction.append(images, ids, columns=columns, fields=fields, layout=layout)
        return arrow.to_numpy(to_arrow(ids))

    @interrupt_safe_contextmanager
    def transaction(self) -> Iterator[None]:
        """Make this thread's writes within the block one commit. An exception rolls all of them back.

        Pixels go to disk as they come. No handle, not even this one, sees them before the block ends.

        Example:
            with store.transaction():
                for batch in batches:
                    store.append(batch)
        """
        with self._transaction():
            yield

    def update(self, ids: Any, columns: Mapping[str, Any]) -> None:
        """Set columns for these ids. A new column is missing in the other rows. No pixel is touched.

        Args:
            ids: The rows to change.
            columns: For each column, a value for each id or one for all.

        Example:
            store.update([7, 9], {"label": [1, 0], "checked": True})
        """
        with self._transaction() as transaction:
            transaction.update(ids, columns)
            warn_of_fields(transaction, columns)

    def delete(self, ids: Any) -> None:
        """Hide these ids, which may then be appended again. Their pixels stay until the store is copied.

        Args:
            ids: The rows to hide.

        Example:
            store.delete([7, 9])
        """
        with self._transaction() as transaction:
            transaction.delete(ids)

    def extend(self, other: "ImageStore", *, renumber: bool = False) -> Array:
        """Append all the rows of another store or a view in one commit, and return their ids.

        Args:
            other: It has the same fields. Its images are checked, and stored in this store's way. A column that only
                one of the two has is missing in the other's rows.
            renumber: Give the rows new ids that count up. Otherwise they keep theirs, which must be free here.

        Example:
            new_ids = store.extend(ImageStore.open("more.zarr"), renumber=True)
        """
        if not isinstance(other, ImageStore):
            raise BadTypeError(
                f"extend takes a store or a view, not {other!r:.60}.", "Open it first; for images, use append."
            )
        with self._transaction() as transaction:
            ids = extend(transaction, other._selection, renumber=checks.check_bool("renumber", renumber))
        return arrow.to_numpy(to_arrow(ids))

    def add_field(
        self,
        name: str,
        fn: Callable[[Any], Any],
        *,
        shape: tuple[int | None, ...] | None = None,
        dtype: DTypeLike | None = None,
        tile: int | tuple[int, int] | None = None,
        compression: Compression | None = None,
    ) -> None:
        """Give every row a further image, in one commit. Later appends must bring one too.

        Args:
            name: The new field's name.
            fn: As in `map`, it takes a batch of images and returns as many. The batches come in the order of `ids`.
            shape: Of one new image; by default the first batch's. `(None, None)` allows masks of any size.
            dtype: Of the new images; by default the first batch's.
            tile: Cut the new images into tiles of this size, as in `create`.
            compression: As in `create`; "zstd" suits masks. With "original", `fn` returns the bytes of files.

        Example:
            store.add_field("prediction", lambda images: model(images) > 0.5, compression="zstd")
        """
        with self._transaction() as transaction:
            add_field(transaction, name, fn, Field(shape=shape, dtype=dtype, tile=tile, compression=compression))

    def rename(self, names: Mapping[str, str]) -> None:
        """Rename columns or extra fields, in one commit.

        Args:
            names: Maps each old name to its new one. A name that a column and a field share means the column.

        Example:
            store.rename({"lable": "label"})
        """
        with self._transaction() as transaction:
            rename(transaction, names)

    def drop(self, names: str | Iterable[str]) -> None:
        """Remove columns or extra fields, in one commit. A field's pixels stay until `prune`.

        Args:
            names: One name, or several. A name that a column and a field share means the column.

        Example:
            store.drop(["score", "prediction"])
        """
        with self._transaction() as transaction:
            drop(transaction, names)

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """JSON values by name. Each change is a commit, and each read is a copy.

        Example:
            store.attrs["classes"] = ["cat", "dog"]
        """
        return Attrs(lambda: self._selection.snapshot.manifest, self._transaction)

    @property
    def tags(self) -> list[str]:
        """The names of the tagged versions, oldest first. Example: `ImageStore.open(path, version=store.tags[-1])`."""
        return list(self._selection.snapshot.manifest.tags)

    def tag(self, name: str) -> None:
        """Name the store's latest state, which `prune` then keeps. In a transaction, that is the state that it commits.

        Args:
            name: Any short text that is not among `tags`.

        Example:
            store.tag("v1")
            first = ImageStore.open("photos.zarr", version="v1")
        """
        with self._transaction() as transaction:
            transaction.tag(name)

    def untag(self, name: str) -> None:
        """Remove a tag. The next `prune` deletes what only that version needed.

        Args:
            name: One of `tags`.

        Example:
            store.untag("v1")
        """
        with self._transaction() as transaction:
            transaction.untag(name)

    def prune(self) -> None:
        """Delete the index files and dropped fields that only earlier snapshots need. Tagged versions are kept.

        Pickles of those snapshots can no longer be loaded. Open handles carry on, except in a dropped field.

        Example:
            store.prune()
        """
        with self._transaction() as transaction:
            transaction.prune()

    def copy(
        self,
        dest: str | os.PathLike[str],
        *,
        region: AnyRegion | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **create_options: Any,
    ) -> Self:
        """Write this store or view as a new store, with its ids, columns, fields and attrs, and open that.

        This compacts, subsets and converts. Images that are kept as files stay the same bytes, unless another
        compression is given. Crops of "original" or "jpeg:Q" images are stored raw unless one is given, so that nothing
        is lost unasked.

        Args:
            dest: The new store's path. A URL such as "s3://bucket/photos.zarr" uploads it, and the result is read-only.
            region: Keep only this part of each image.
            storage_options: fsspec's options, if `dest` is a URL.
            **create_options: Those of `create`. Tiles and compression stay as they are unless they are given.

        Example:
            thumbs = store.copy("thumbs.h5", region=np.s_[:50, :50])
        """
        return self._copy(dest, storage_options, create_options, region=region)

    def map(
        self,
        fn: Callable[[Any], Any],
        dest: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
        **create_options: Any,
    ) -> Self:
        """Like `copy`, but each batch of images passes through a function.

        As with crops in `copy`, what it makes of "original" or "jpeg:Q" images is stored raw unless a compression is
        given.

        Args:
            fn: Takes a batch and returns as many images. A batch is one array, or a list of them if sizes vary.
            dest: As in `copy`.
            storage_options: As in `copy`.
            **create_options: As in `copy`.

        Example:
            halves = store.map(lambda images: images[:, ::2, ::2], "halves.zarr")
        """
        if not callable(fn):
            raise BadTypeError(f"map takes a function and then a path, not {type(fn).__name__} first.")
        return self._copy(dest, storage_options, create_options, transform=fn)

    def _copy(
        self, dest: str | os.PathLike[str], storage_options: Mapping[str, Any] | None, options: Any, **changes: Any
    ) -> Self:
        options["overwrite"] = checks.is_permitted(options.get("overwrite"))
        if remote := remote_folder(dest, storage_options):
            from imagestore._ops.upload import upload

            upload(self._selection, remote, options, **changes)
            return self._from_selection(Selection(Snapshot.open(remote)))
        copy(self._selection, local_path(dest), options, **changes)
        return self.open(dest, "a")

    # Training

    def batches(
        self,
        batch_size: int,
        crop: AnyRegion | Crop | None = None,
        *,
        shuffle: bool = False,
        seed: int = 0,
        epoch: int = 0,
        columns: Iterable[str] = (),
        fields: Iterable[str] = (),
        drop_last: bool = False,
        shuffle_block: int = 1,
        rank: int = 0,
        world_size: int = 1,
        flip: Literal["horizontal", "vertical", "both"] | None = None,
        coordinates: bool = False,
        pad: ByField[Literal["edge", "reflect"] | ArrayLike] = None,
        layout: ByField[Literal["HWC", "CHW"]] = None,
        dtype: ByField[DTypeLike] = None,
        normalize: ByField[tuple[ArrayLike, ArrayLike]] = None,
        size: tuple[int, int] | None = None,
        interpolation: ByField[Literal["bilinear", "nearest"]] = None,
        samples: pa.Table | Mapping[str, ArrayLike] | None = None,
        weights: ArrayLike | None = None,
        classes: Mapping[str, Sequence[object]] | None = None,
        views: int | None = None,
        boxes: str | None = None,
    ) -> Feed:
        """An epoch of batches, read in the background: dicts of "image", "id", `fields` and `columns`.

        Order, boxes and flips follow from `seed` and `epoch` alone, and all fields get the same box and flip. The
        options that are by field also take a dict of field names.

        Args:
            batch_size: The number of samples in a batch.
            crop: A region, `RandomCrop`, `CenterCrop`, `RandomResizedCrop` or `GridCrop`. Without one, whole images.
            shuffle: Whether to take the samples in a random order.
            seed: Decides the order, the boxes and the flips, together with the epoch.
            epoch: The first epoch; see `Feed.set_epoch`.
            columns: The columns to add to each batch. A column of lists comes as an Arrow array.
            fields: The extra fields to add to each batch. One that is a whole multiple of the image's size gets a
                crop that is as many times larger.
            drop_last: Whether to leave out a last batch that is not full.
            shuffle_block: Keep runs of this many samples together, for slow disks.
            rank: Which share of the samples this process gets.
            world_size: The number of processes that share them.
            flip: Mirror half of the samples along one axis, or along each.
            coordinates: Whether to add each sample's box and flips to the batch.
            pad: As in `crop`, by field. A plain value is for every field.
            layout: "CHW" puts channels first, by field. A plain value is for every field.
            dtype: Convert to this, by field. A plain value is for "image".
            normalize: Subtract a mean and divide by a std, given as a pair, by field. A plain value is for "image".
            size: Resize every box, or every whole image, to this (height, width).
            interpolation: As in `crop`, by field. A plain value is for "image".
            samples: A table (Arrow, pandas or a dict) whose rows are the epoch's samples. It has `id`, which may
                repeat. With `top`, `left`, `height` and `width`, that box stands for the image; floats are rounded
                outwards and, without `pad`, clipped. `columns` may name its other columns, ahead of the store's.
            weights: One for each row or sample. An epoch then draws as many samples as there are, with replacement.
            classes: Maps a column, or a member of `boxes`, to a list. Values become int64 positions in that list.
            views: Crop and flip each sample this many times. Fields and coordinates get a first axis of this length.
            boxes: A box column. Its boxes follow the crop, as "boxes" (x0, y0, x1, y1), "boxes_sample" (the place in
                the batch), "boxes_<member>" and, with `views`, "boxes_view".

        Example:
            for batch in store.batches(64, RandomCrop(50, 50), shuffle=True, epoch=epoch, columns=["label"]):
                train(batch["image"], batch["label"])
            objects = store.batches(64, samples=store.boxes("objects"), size=(96, 96), columns=["label"])
        """
        options = SampleOptions(
            crop=crop,
            columns=columns,
            fields=fields,
            flip=flip,
            coordinates=coordinates,
            pad=pad,
            layout=layout,
            dtype=dtype,
            normalize=normalize,
            size=size,
            interpolation=interpolation,
            samples=samples,
            weights=weights,
            classes=classes,
            views=views,
            boxes=boxes,
        )
        feed = make_feed(
            self._selection,
            options,
            batch_size=batch_size,
            shuffle=shuffle,
            shuffle_block=shuffle_block,
            drop_last=drop_last,
            seed=seed,
            epoch=epoch,
            rank=rank,
            world_size=world_size,
        )
        self._dependents[id(feed)] = feed
        return feed

    # Curating

    def split(self, fractions: Sequence[float], *, by: str = "id", seed: int = 0) -> tuple[Self, ...]:
        """A view for each of `fractions`, which add up to 1. Every row is in exactly one.

        A row's part depends only on its value in the column `by` and on `seed`. So it stays put as data is
        added, rows with one value stay together, and the parts' sizes are near the fractions, not exact.

        Args:
            fractions: Each part's share of the rows.
            by: The column whose value decides a row's part.
            seed: Another seed gives another split.

        Example:
            train, val, test = store.split([0.8, 0.1, 0.1], by="patient")
        """
        return tuple(map(self._view, split(self._selection, fractions, by, seed)))

    def stats(self) -> Stats:
        """The `mean`, `std`, `min`, `max` and `count` of each channel's values, read in one pass.

        Each is an array with a value per channel. inf and NaN are left out, and counted in `nonfinite`.

        Example:
            stats = train.stats()
            normalised = (images - stats.mean) / stats.std
        """
        return stats(self._selection)

    def duplicates(self) -> pa.Table:
        """The images whose size and bytes repeat an earlier one's: a table of `id`, and `same_as`, the first.

        Example:
            store.delete(store.duplicates()["id"])  # keeps one of each
        """
        return duplicates(self._selection)

    # Looking

    def _repr_html_(self) -> str:
        from imagestore._view.summary import closed_summary, summary

        selection = self._current
        return closed_summary(self._location) if selection is None else summary(selection)

    def sample(self, n: int, *, seed: int | None = None) -> Self:
        """A read-only view of different images in random order.

        Args:
            n: How many to draw.
            seed: The same seed draws the same ones. Left out, each call draws anew.

        Example:
            store.sample(32, seed=0).show()
        """
        return self._view(sample(self._selection, n, seed))

    def show(
        self,
        ids: Any = None,
        region: AnyRegion | None = None,
        *,
        crop: bool = False,
        caption: str | Sequence[str] | None = None,
        mask: str | None = None,
        boxes: str | None = None,
        channels: int | Sequence[int] | None = None,
        contrast: Literal["auto", "shared", "labels"] | tuple[float, float] = "auto",
        size: int = 128,
        per_row: int | None = None,
    ) -> "ContactSheet":
        """A contact sheet, which a notebook displays and `.save(path)` writes as PNG.

        Args:
            ids: The images, in order. Left out, it is all of up to 100 images, and otherwise the first 32.
            region: A box to draw on each image.
            crop: Whether to show the region alone.
            caption: The columns to write under each id.
            mask: A field to lay over the images.
            boxes: A box column to draw on the images.
            channels: One channel to show as grey, or three as RGB.
            contrast: "auto", "shared" for one range over the sheet, "labels" for a colour for each value, or the values
                for (black, white).
            size: A thumbnail's side in pixels.
            per_row: The number of thumbnails in a row.

        Example:
            store.show([3, 1, 4], np.s_[:50, :50], caption="label").save("sheet.png")
        """
        from imagestore._view.sheet import contact_sheet

        selection = self._selection
        style = Style.from_arguments(
            selection, size=size, caption=caption, mask=mask, boxes=boxes, channels=channels, contrast=contrast
        )
        return contact_sheet(selection, ids, region, style, crop=crop, per_row=per_row)

    def explore(
        self,
        *,
        region: AnyRegion | None = None,
        caption: str | Sequence[str] | None = None,
        mask: str | None = None,
        boxes: str | None = None,
        channels: int | Sequence[int] | None = None,
        contrast: Literal["auto", "shared", "labels"] | tuple[float, float] = "auto",
        size: int = 128,
        page_size: int = 24,
    ) -> "Explorer":
        """A notebook widget to page through, filter, sort, crop and select images. It needs the `notebook` extra.

        The ticked ids come back as `.selected`, and the dragged box as `.region`.

        Args:
            region: The box to start with.
            caption: As in `show`.
            mask: As in `show`.
            boxes: As in `show`.
            channels: As in `show`.
            contrast: As in `show`.
            size: As in `show`.
            page_size: The number of images on a page.

        Example:
            explorer = store.explore(caption="label")
            explorer                                      # tick some images, and in the next cell:
            store.update(explorer.selected, {"label": 3})
        """
        from imagestore._view.explorer import Explorer

        selection = self._selection
        style = Style.from_arguments(
            selection, size=size, caption=caption, mask=mask, boxes=boxes, channels=channels, contrast=contrast
        )
        return Explorer(lambda: self._selection, style, region, checks.check_int("page_size", page_size, 1, 500))


def selection_of(store: ImageStore) -> Selection:
    """What a store shows. With `transaction_on`, this is all that `_migrate` and `_cli` may take from inside one."""
    return store._selection


def transaction_on(store: ImageStore) -> contextlib.AbstractContextManager[Transaction]:
    """This thread's transaction on a store. The outermost block commits it."""
    return store._transaction()
