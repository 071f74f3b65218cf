"""A file for each image: the one that the store holds, or a PNG, TIFF or .npy file of its pixels."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from imagestore._base.arrays import Array
from imagestore._base.errors import BadValueError
from imagestore._base.text import format_count
from imagestore._index import arrow
from imagestore._native.threads import parallel_map
from imagestore._ops.export.csv_index import write_csv
from imagestore._ops.export.file_names import name_files
from imagestore._ops.export.input import ExportField, ExportInput
from imagestore._ops.export.names import Names

_INDEX_FILE = "index.csv"


class FileType(NamedTuple):
    """A type of image file. A destination with one of `single_file_suffixes` is one such file, not a folder."""

    name: str
    suffix: str
    single_file_suffixes: tuple[str, ...]
    can_hold: Callable[[str, int], bool]  # It takes a dtype's name and a number of channels.
    save: Callable[[IO[bytes], Array], None]

    def check(self, export_input: ExportInput, *, as_stored: bool = False) -> None:
        for field in export_input.fields:
            dtype, channels = field.dtype.name, field.channel_count
            if not (self.can_hold(dtype, channels) or (as_stored and field.holds_files)):
                capable = [name for name, other in FILE_TYPES.items() if other.can_hold(dtype, channels)]
                alternatives = " or ".join(f"--format {name}" for name in capable)
                raise BadValueError(
                    f"{self.name} cannot hold {field.name!r} of {export_input.location} without loss, as it is {dtype} "
                    f"with {format_count(channels, 'channel')}. Write a folder with {alternatives}, "
                    "or a .parquet file."
                )

    def check_single_file(self, export_input: ExportInput) -> None:
        if (count := len(export_input) * len(export_input.fields)) > 1:
            raise BadValueError(
                f"A {self.name} file holds one image, not {count:,}. Give a folder instead, or choose one image "
                "with --ids and --field."
            )
        self.check(export_input)

    def save_as(self, path: Path, image: Array | bytes) -> None:
        with open(path, "xb") as file:  # With "x", this fails if the file system treats two of our names as one.
            if isinstance(image, bytes):
                file.write(image)
            else:
                self.save(file, image)

    def encode(self, image: Array | bytes) -> bytes:
        """What `save_as` would write."""
        if isinstance(image, bytes):
            return image
        self.save(file := io.BytesIO(), image)
        return file.getvalue()


def _drop_single_channel(image: Array) -> Array:
    return image[:, :, 0] if image.shape[2:] == (1,) else image


def _png_can_hold(dtype: str, channels: int) -> bool:
    return channels <= {"uint8": 4, "uint16": 1, "bool": 1}.get(dtype, 0)


def _tiff_can_hold(dtype: str, channels: int) -> bool:
    return channels <= (1 if dtype == "bool" else 65535)


def _save_png(file: IO[bytes], image: Array) -> None:
    from PIL import Image

    Image.fromarray(_drop_single_channel(image)).save(file, "PNG", compress_level=3)


def _save_tiff(file: IO[bytes], image: Array) -> None:
    import tifffile

    image = _drop_single_channel(image)
    tifffile.imwrite(
        file,
        image,
        photometric="rgb" if image.shape[2:] in ((3,), (4,)) else "minisblack",
        planarconfig="contig" if image.ndim == 3 else None,
    )


FILE_TYPES = {
    "png": FileType("PNG", ".png", single_file_suffixes=(".png",), can_hold=_png_can_hold, save=_save_png),
    "tiff": FileType("TIFF", ".tif", single_file_suffixes=(".tif", ".tiff"), can_hold=_tiff_can_hold, save=_save_tiff),
    "npy-files": FileType(".npy", ".npy", single_file_suffixes=(), can_hold=lambda *_: True, save=np.save),
}


def write_single_file(file_type: FileType, export_input: ExportInput, path: Path) -> None:
    for _, _, (images,) in export_input.batches(ExportField.read):
        file_type.save_as(path, images[0])


def write_folder(file_type: FileType, export_input: ExportInput, path: Path, *, as_stored: bool = False) -> None:
    """Write the files, in a subfolder for each field if there are several, and an index that names them.

    With `as_stored`, `file_type` is only for the fields that do not hold files.
    """
    path.mkdir()
    write_csv(path / _INDEX_FILE, _save_batches(file_type, export_input, path, as_stored))


def _save_batches(file_type: FileType, export_input: ExportInput, path: Path, as_stored: bool) -> Iterator[pa.Table]:
    """Save each batch's files, and yield its rows of the index with their names."""
    fields, taken = export_input.fields, Names(export_input.schema.names)
    folders = [f"{field.name}/" for field in fields] if len(fields) > 1 else [""]
    columns = [taken.reserve(folder.replace("/", "_") + "file") for folder in folders]
    names = [name_files(export_input, field, file_type.suffix, as_stored=as_stored) for field in fields]
    read = ExportField.read_as_stored if as_stored else ExportField.read
    for ordinals, positions, batch in export_input.batches(read):
        table = index = export_input.selection.table(positions)
        for number, images in enumerate(batch):
            files = [folders[number] + name for name in names[number].for_rows(index, ordinals.start, images)]
            for folder in {file.rpartition("/")[0] for file in files}:
                (path / folder).mkdir(parents=True, exist_ok=True)
            work: list[tuple[Path, Array | bytes]] = [(path / file, images[row]) for row, file in enumerate(files)]
            parallel_map(lambda each: file_type.save_as(*each), work)
            table = table.add_column(number + 1, columns[number], arrow.from_strings(files))
        yield table
