"""The types that the stages hand to one another. `Source`, `DecodedBatch` and `Findings` can be pickled."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from imagestore._base.arrays import Array as Array
from imagestore._codecs.encoded import EncodedCodec
from imagestore._codecs.records import HEADER, ImageFile
from imagestore._format.field import MAIN_FIELD
from imagestore._migrate.common.limits import PixelBudget
from imagestore._write.distributed.spooled import SpooledImages

Column = Any  # It has one value for each row, as a list, a range, a NumPy array or an Arrow array.

_MAX_LINES_LEFT_OUT = 100


class Source(NamedTuple):
    """A file, or a Zarr folder."""

    path: str  # The path is absolute.
    name: str  # This goes into the `source` column.
    folders: tuple[str, ...]  # These lie between the folder that the user named and the file.
    size: int  # It is -1 if the path cannot be read as a regular file.
    mtime_ns: int
    is_folder: bool = False
    companions: tuple["Companion", ...] = ()

    @property
    def paths(self) -> str:
        """Its path and its companions', for a message that could be about any of them."""
        return " or ".join([self.path, *(file.path for _, file in self.companions)])


class Companion(NamedTuple):
    """The file that holds one extra field of a source's images."""

    field: str
    file: Source


IN_MEMORY = "<memory>"  # Images that came from Python objects have this as their `source`.
MEMORY_SOURCE = Source(path=IN_MEMORY, name=IN_MEMORY, folders=(), size=0, mtime_ns=0)


class Origin(NamedTuple):
    """What decoding did to an image. Its fields must follow it."""

    orientation: int = 1  # This EXIF orientation was applied.
    size: tuple[int, ...] | None = None  # It was resized from this height and width.
    colours: tuple[tuple[int, tuple[int, ...]], ...] = ()  # Its values are palette indices of these colours.
    file_bytes: int = 0  # It came from a file of this size, which `--compression original` can keep.


@dataclass(frozen=True, slots=True)
class KeptFile:
    """An image file that is stored as it is. It stands for its upright pixels, and has their shape and dtype."""

    file: ImageFile
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_original: bool = True  # Otherwise it is a PNG file that was made for the pixels of a field.

    @property
    def nbytes(self) -> int:
        """The size of its record."""
        return HEADER.itemsize + len(self.file.seek_index) + len(self.file.data)


Pixels = Array | KeptFile


@dataclass(slots=True)
class DecodedBatch:
    """Images of one dtype and mode, each (H, W) or (H, W, C), and what is known about each."""

    images: Array | list[Pixels] | SpooledImages  # Workers send `SpooledImages`. No list mixes arrays and files.
    columns: dict[str, Column]
    keys: Column = None
    mode: str | None = None  # Only images decoded from an image format have a mode, such as "RGB" or "L16".
    origins: list[Origin] | None = None
    fields: dict[str, "DecodedBatch"] = field(default_factory=dict)  # These extra fields have no columns or keys.
    field_values: dict[str, list[object]] = field(default_factory=dict)  # These are by key, and not yet decoded.

    def __len__(self) -> int:
        return len(self.images)

    def by_field(self) -> dict[str, "DecodedBatch"]:
        return {MAIN_FIELD: self, **self.fields}

    @property
    def arrays(self) -> Array | list[Pixels]:
        """The images of a batch that has not been spooled."""
        assert not isinstance(self.images, SpooledImages)
        return self.images

    @property
    def holds_files(self) -> bool:
        """Whether the images are files that are stored as they are."""
        images = self.images
        if isinstance(images, SpooledImages):
            return images.codec == EncodedCodec()
        return isinstance(images[0], KeptFile)

    @property
    def nbytes(self) -> int:
        images = self.images
        size: int = sum([image.nbytes for image in images]) if isinstance(images, list) else images.nbytes
        return size

    @property
    def dtype_and_channels(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """The dtype, and the shape of one pixel: () or (channels,)."""
        images = self.images
        if isinstance(images, SpooledImages):
            return images.dtype, images.channels
        return images[0].dtype, images[0].shape[2:]

    @property
    def sizes(self) -> dict[tuple[int, ...], int]:
        """How many images have each height and width."""
        images = self.images
        if isinstance(images, np.ndarray):
            return {images.shape[1:3]: len(images)}
        if isinstance(images, SpooledImages):
            return Counter(map(tuple, images.encoded.sizes.tolist()))
        return Counter([image.shape[:2] for image in images])

    def slice(self, start: int, stop: int) -> "DecodedBatch":
        """These rows of the batch and of its fields."""
        if (start, stop) == (0, len(self)):
            return self
        return replace(
            self,
            images=self.arrays[start:stop],
            columns={name: values[start:stop] for name, values in self.columns.items()},
            keys=None if self.keys is None else self.keys[start:stop],
            origins=self.origins and self.origins[start:stop],
            fields={name: batch.slice(start, stop) for name, batch in self.fields.items()},
        )


@dataclass(slots=True)
class Findings:
    """What decoding one source found besides its images. It is complete once the last batch has been read.

    `notes` say how the source was understood, and `warnings` what had to be assumed. `left_out` is what it holds that
    is not migrated, most of which comes from an `Inventory`; `excepted` is what the verdict names as an exception; and
    `skipped` are the broken parts that --skip-errors passed over.

    `labels_from` names the sibling files that gave it labels. `label_files` names the source itself, or its members,
    if they hold nothing but labels.
    """

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    excepted: set[str] = field(default_factory=set)
    skipped: list[str] = field(default_factory=list)
    labels_from: list[str] = field(default_factory=list)
    label_files: list[str] = field(default_factory=list)
    assumed_encodings: set[str] = field(default_factory=set)
    checksum: int = 0
    budget: PixelBudget = field(default_factory=PixelBudget)
    companions: str = ""  # This is what the table of sources records of them.

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def include(self, other: "Findings", prefix: str = "") -> None:
        """Add what was found in another file that belongs to this source, with `prefix` before each message."""
        for own, others in (
            (self.notes, other.notes),
            (self.warnings, other.warnings),
            (self.left_out, other.left_out),
        ):
            own += [prefix + text for text in others if prefix + text not in own]
        self.excepted |= other.excepted

    def leave_out(self, text: str) -> None:
        text = text if len(self.left_out) < _MAX_LINES_LEFT_OUT or text in self.left_out else "further contents"
        if text not in self.left_out:
            self.left_out.append(text)


@dataclass(slots=True)
class LazyArray:
    """An array that stays in its file; `read(start, stop)` fetches part of its first axis."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]
    chunk_rows: int = 1  # Reading fewer rows than this at a time decodes the same chunk twice.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        return self.read(start, stop)


@dataclass(frozen=True)
class Unusable:
    """A placeholder for something in a container that cannot be read. `what` describes it."""

    what: str
