"""`ImageStore`: a thin front over the reader and the writer."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from numpy.typing import DTypeLike

from imagestore._copy import copy
from imagestore._errors import BadTypeError, BadValueError, ReadOnlyError
from imagestore._folder import Folder, LocalFolder
from imagestore._foreign import ForeignFile
from imagestore._layout import Field
from imagestore._manifest import INDEX_NAME, MANIFEST, SEGMENT_NAME
from imagestore._region import AnyRegion
from imagestore._selection import Selection
from imagestore._snapshot import Snapshot
from imagestore._store.curating import Curating
from imagestore._store.looking import Looking
from imagestore._store.reading import Reading
from imagestore._store.training import Training
from imagestore._store.writing import Writing
from imagestore._tracebacks import releasing_methods
from imagestore._write import writer


def local_path(path: str | os.PathLike[str]) -> Path:
    """A user's path, made absolute so that a handle outlives a change of working directory."""
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"{path!r:.60} is not a path. Give a string or a pathlib.Path.")
    if "://" in os.fspath(path) or not os.fspath(path):
        raise BadValueError(f"{path!r} is not a path on this machine. Give a folder, such as 'photos.zarr'.")
    return Path(path).expanduser().resolve()


def _folder_at(path: str | os.PathLike[str], dataset: str | None, mmap: bool) -> Folder:
    if not isinstance(dataset, str | None):
        raise BadTypeError(f"dataset={dataset!r:.60} is not a name. Give a string, such as 'train/images'.")
    root = local_path(path)
    if os.path.isfile(root):
        _refuse_part_of_store(root)
        return ForeignFile(root, dataset, mapped=mmap)
    if dataset is not None and os.path.isdir(root):
        raise BadValueError(
            f"dataset={dataset!r} is for a single HDF5 file, and {root} is a folder. For a store's further "
            "images, use ImageStore.open(path).field(name)."
        )
    return LocalFolder(root, mapped=mmap)


def _refuse_part_of_store(file: Path) -> None:
    """One of our own files shows neither the ids nor which rows are committed."""
    if re.fullmatch(rf"{MANIFEST}|store\.h5|zarr\.json|{SEGMENT_NAME}|{INDEX_NAME}", file.name):
        for root in file.parents[:2]:
            if os.path.isfile(root / MANIFEST):
                raise BadValueError(f"{file} is one file of a store. Open its folder: ImageStore.open({str(root)!r}).")


@releasing_methods
class ImageStore(Reading, Writing, Looking, Training, Curating):
    """A folder of images with an index table, or a view of one. Images go by id, never by position.

    Example:
        with ImageStore.create("photos.zarr") as store:
            ids = store.append(images, columns={"label": labels})
            thumbs = store.crop(ids, np.s_[:50, :50])
    """

    __module__ = "imagestore"

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        *,
        backend: Literal["zarr", "hdf5"] | None = None,
        shape: tuple[int | None, ...] | None = None,
        dtype: DTypeLike | None = None,
        tile: int | tuple[int, int] | None = None,
        compression: Literal["zstd"] | None = None,
        fields: Mapping[str, Field] | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Make an empty store, and open it for writing.

        `backend` defaults to HDF5 for a path ending in .h5 or .hdf5, and otherwise to Zarr. `shape` and
        `dtype` default to the first batch's; `shape=(None, None, 3)` allows any size. `tile` and
        `compression` need Zarr. `overwrite` replaces a store, and never any other folder.

        Example:
            store = ImageStore.create("slides.zarr", tile=64, compression="zstd")
        """
        root = local_path(path)
        image = Field(shape=shape, dtype=dtype, tile=tile, compression=compression)
        writer.create(LocalFolder(root), writer.backend_for(root, backend), image, fields or {}, overwrite=overwrite)
        return cls.open(root, "a")

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        mode: Literal["r", "a"] = "r",
        *,
        dataset: str | None = None,
        mmap: bool = True,
        timeout: float = writer.TIMEOUT,
    ) -> Self:
        """Open a store at its latest commit; mode "a" also writes.

        `path` may also be your own HDF5 or .npy file, which is read in place, with ids from 0. `dataset` names
        the images in an HDF5 file that has several.
        Use `mmap=False` on network and removable drives, where a lost mapping would kill the process.
        `timeout` is how many seconds a write waits for other writers.

        Example:
            store = ImageStore.open("photos.zarr")
        """
        if mode not in ("r", "a"):
            raise BadValueError(f"mode={mode!r} is not offered. Use 'r', 'a', or ImageStore.create(path).")
        if not (isinstance(timeout, int | float) and timeout >= 0):
            raise BadValueError(f"timeout={timeout!r} is not a number of seconds. Give 0 or more.")
        folder = _folder_at(path, dataset, mmap)
        if mode == "r":
            return cls._showing(Selection(Snapshot.open(folder)))
        if not isinstance(folder, LocalFolder):
            raise ReadOnlyError(
                f"{folder.where()} can only be read. For a store that you can write to, use "
                "ImageStore.open(path).copy('photos.zarr')."
            )
        return cls._showing(Selection(Snapshot.open(folder)), writer.Writer(folder, timeout))

    def copy(self, dest: str | os.PathLike[str], *, region: AnyRegion | None = None, **create_options: Any) -> Self:
        """Write this store or view as a new store, with its ids, columns and fields, and open that.

        This compacts, subsets and converts. With `region`, the new store holds those crops. The options
        are those of `create`; tiles and compression stay as they are unless given.

        Example:
            thumbs = store.copy("thumbs.h5", region=np.s_[:50, :50])
        """
        copy(self._selection, local_path(dest), create_options, region=region)
        return self.open(dest, "a")

    def map(self, fn: Callable[[Any], Any], dest: str | os.PathLike[str], **create_options: Any) -> Self:
        """Like `copy`, but each batch of images passes through `fn`, which returns as many.

        A batch is one array, or a list of arrays if the store's sizes vary.

        Example:
            halves = store.map(lambda images: images[:, ::2, ::2], "halves.zarr")
        """
        if not callable(fn):
            raise BadTypeError(f"map takes a function and then a path, not {fn!r:.60} first.")
        copy(self._selection, local_path(dest), create_options, transform=fn)
        return self.open(dest, "a")
