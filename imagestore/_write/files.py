"""Image files as users give them to `append`, checked and handed on as records."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from imagestore._base.arrays import Bytes, Ints, split_by_size
from imagestore._base.errors import BadTypeError, BadValueError
from imagestore._base.warn import warn
from imagestore._codecs.base import Codec, EncodedImages
from imagestore._codecs.decoding import BadFileError, check_file
from imagestore._codecs.records import ImageFile, pack_records
from imagestore._format.field import MAIN_FIELD, Field
from imagestore._format.manifest import FieldEntry
from imagestore._native.threads import parallel_map

_MODES = {1: "grey", 2: "grey with alpha", 3: "RGB", 4: "RGBA"}
_BYTES_PER_WRITE = 4 << 20


class FileBatch:
    """Checked files, for a field that shows them with these channels and this dtype. See `Appendable`."""

    def __init__(self, files: Sequence[ImageFile], channels: tuple[int, ...], dtype: str) -> None:
        self.files = files
        self.shapes = list(dict.fromkeys((file.height, file.width, *channels) for file in files))
        self.dtypes = [dtype]

    def __len__(self) -> int:
        return len(self.files)

    def sizes(self) -> Ints:
        return np.array([(file.height, file.width) for file in self.files], np.int64)

    def encoded(self, codec: Codec) -> Iterator[EncodedImages[Bytes]]:
        assert codec.holds_files
        lengths = np.array([len(file.data) for file in self.files], np.int64)
        return (pack_records(self.files[some]) for some in split_by_size(lengths, _BYTES_PER_WRITE))


def natural_format(files: Sequence[ImageFile]) -> tuple[tuple[int, ...], str]:
    """The channels and the dtype of the smallest field that has room for every one of these files."""
    has_colour = any(file.channels >= 3 for file in files)
    has_alpha = any(file.has_transparency for file in files)
    count = (3 if has_colour else 1) + has_alpha
    dtype = "uint16" if any(file.dtype == "uint16" for file in files) else "uint8"
    return () if count == 1 else (count,), dtype


def hidden_by(file: ImageFile, channels: tuple[int, ...], dtype: str) -> list[str]:
    """What the file has, and a field with these channels and this dtype would not show."""
    count = math.prod(channels)
    is_hidden = {
        "colour": file.has_colour and count < 3,
        "transparency": file.has_transparency and count in (1, 3),
        "16 bits": file.dtype == "uint16" and dtype == "uint8",
    }
    return [what for what, hidden in is_hidden.items() if hidden]


def parse_files(given: object, name: str, entry: FieldEntry, location: str) -> FileBatch:
    """Check what a user gave for a field that keeps original files."""
    subject = location if name == MAIN_FIELD else f"the field {name!r} of {location}"
    # An extra field of one channel is taken for a mask, whose numbers must stay as they are.
    as_indices = name != MAIN_FIELD and (entry.shape or ())[2:] in ((), (1,))
    check = partial(_check_numbered_file, subject=subject, as_indices=as_indices)
    files = parallel_map(check, list(enumerate(_items(given, subject))))
    if as_indices and entry.shape is None and natural_format(files)[0]:  # These are pictures after all.
        files = parallel_map(partial(check, as_indices=False), list(enumerate(file.data for file in files)))
    return fit_files(files, entry, lambda number: f"File {number} of the batch", subject)


def fit_files(
    files: Sequence[ImageFile], field: Field | FieldEntry, name_of: Callable[[int], str], subject: str
) -> FileBatch:
    """The files as `field` shows them, with a warning for each thing that it hides. `subject` names the field."""
    channels, dtype = natural_format(files)
    if field.shape:
        channels = tuple(side for side in field.shape[2:] if side)
    dtype = field.dtype or dtype
    first_with: dict[str, int] = {}
    for number, file in enumerate(files):
        for what in hidden_by(file, channels, dtype):
            if file.as_indices and what == "16 bits":
                raise BadTypeError(
                    f"{name_of(number)} has 16-bit values, and {subject} holds uint8.", "Give it dtype='uint16'."
                )
            first_with.setdefault(what, number)
    for what, number in first_with.items():
        warn(
            f"{name_of(number)} has {what}, which {subject} does not show: it reads as {dtype} "
            f"{_MODES[math.prod(channels)]}. The file is kept whole, and a copy with another shape or dtype "
            "would show all of it."
        )
    return FileBatch(files, channels, dtype)


def _items(given: object, subject: str) -> list[object]:
    if isinstance(given, pa.Array | pa.ChunkedArray):
        return list(given.to_pylist())
    if isinstance(given, bytes | bytearray | memoryview):
        raise BadValueError("These bytes are a single file, and append takes a batch. For one image, pass [data].")
    is_pixels = getattr(given, "ndim", 1) > 1 or hasattr(given, "getbands")
    if is_pixels or isinstance(given, str | set | Mapping) or not isinstance(given, Iterable):
        raise _not_bytes_error(given, subject)
    return list(given)


def _not_bytes_error(given: object, subject: str) -> BadTypeError:
    return BadTypeError(
        f"With compression='original', {subject} takes the bytes of image files, not {type(given).__name__}.",
        "Pass [path.read_bytes() for path in files]. For pixels, use compression='png', 'zstd' or the lossy 'jpeg:90'.",
    )


def _check_numbered_file(numbered: tuple[int, object], *, subject: str, as_indices: bool) -> ImageFile:
    number, data = numbered
    if not isinstance(data, bytes | bytearray | memoryview):
        raise _not_bytes_error(data, subject)
    try:
        return check_file(bytes(data), as_indices=as_indices)
    except BadFileError as error:
        raise BadValueError(f"File {number} of the batch for {subject} {error.problem}", error.fix) from None
