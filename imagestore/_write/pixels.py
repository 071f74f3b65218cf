"""Writing a batch's pixels after the last committed ones. Nothing here commits them."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from imagestore import _memory
from imagestore._arrays import Array, Bytes, as_bytes, divide_up
from imagestore._backends import Backend
from imagestore._backends.zarr import ZSTD_LEVEL
from imagestore._errors import BadValueError
from imagestore._files import Output
from imagestore._index import arrow
from imagestore._index.part import crc_column, row_column, size_column
from imagestore._layout import Layout
from imagestore._manifest import FieldEntry, Segment
from imagestore._read.segments import check_file
from imagestore._write.batch import Batch
from imagestore._write.staging import Staging


def checksums(images: Array | list[Array]) -> Array:
    """The CRC32C of each C-contiguous image."""
    each = as_bytes(images).reshape(len(images), -1) if isinstance(images, np.ndarray) else map(as_bytes, images)
    return np.fromiter(map(google_crc32c.value, each), np.uint32, len(images))


def sizes_column(sizes: Array) -> pa.Array:
    """Heights and widths as the index keeps them."""
    return pa.FixedSizeListArray.from_arrays(arrow.from_numbers(sizes.astype(np.int32).reshape(-1)), 2)


def _as_rows(piece: Array, layout: Layout) -> Bytes:
    """A stack of images as the bytes of its rows: cut into tiles, if there are any, padded with zeros."""
    data: Array = as_bytes(piece)
    if layout.tile:
        (count, height, width), (tile_height, tile_width) = piece.shape[:3], layout.tile
        down, across = divide_up(height, tile_height), divide_up(width, tile_width)
        data = data.reshape(count, height, width, -1)
        if height % tile_height or width % tile_width:
            data = np.pad(data, [(0, 0), (0, -height % tile_height), (0, -width % tile_width), (0, 0)])
        data = np.ascontiguousarray(data.reshape(count, down, tile_height, across, -1).swapaxes(2, 3))
    return data.reshape(-1, layout.row_bytes)


def _compress(tiles: Bytes) -> list[Any]:
    from numcodecs import Zstd

    encode = Zstd(level=ZSTD_LEVEL, checksum=True).encode
    if tiles.nbytes < 1 << 20:
        return list(map(encode, tiles))
    with ThreadPoolExecutor(_memory.cores()) as pool:
        shares = pool.map(lambda share: list(map(encode, share)), np.array_split(tiles, _memory.cores()))
        return [frame for share in shares for frame in share]


class PixelWriter:
    """Adds one batch to one field. `field` is then the entry that a commit would list."""

    def __init__(self, staging: Staging, backend: Backend, name: str, field: FieldEntry) -> None:
        assert field.layout
        self.staging, self.backend, self.name = staging, backend, name
        self.field, self.layout = field, field.layout
        self._rows_to_come = 0

    def write(self, batch: Batch) -> dict[str, pa.Array]:
        """Write the batch, and return the index columns that locate and check its images."""
        sizes = batch.sizes()
        rows = self.layout.rows(sizes[:, 0], sizes[:, 1])
        if not self.layout.tile and 0 < self.field.shard_rows < rows.max():
            raise BadValueError(
                f"An image of size {tuple(sizes[rows.argmax()].tolist())} is too large to store untiled. "
                "Create the store with tile=256."
            )
        self._rows_to_come = int(rows.sum())
        if self.field.segments:  # or a foreign file could pass for ours once it has grown
            last = self.field.segments[-1]
            check_file(self.staging.folder, f"{self.name}/{last.name}", last)
        starts, crcs = [], []
        for piece in batch.pieces():
            crcs.append(checksums(piece))
            starts += self._write_rows(_as_rows(piece, self.layout), self.layout.rows(*piece.shape[1:3]))
        columns = {
            row_column(self.name): arrow.from_numbers(np.concatenate(starts)),
            crc_column(self.name): arrow.from_numbers(np.concatenate(crcs)),
        }
        return columns if self.layout.size else columns | {size_column(self.name): sizes_column(sizes)}

    def _write_rows(self, rows: Bytes, rows_an_image: int) -> list[Array]:
        """Write rows to as many segments as it takes, and return the row at which each image starts."""
        together = 1 if self.layout.tile else rows_an_image  # tiles are found one by one, an image's lines not
        starts, done = [], 0
        while done < len(rows):
            earlier, segment, output = self._segment_with_room(together)
            count = min((segment.capacity - segment.rows) // together * together, len(rows) - done)
            starts.append(segment.start + segment.rows + np.arange(-done % rows_an_image, count, rows_an_image))
            segment = self._extend(segment, output, rows[done : done + count])
            self.field = replace(self.field, segments=(*earlier, segment))
            self._rows_to_come -= count
            done += count
        return starts

    def _segment_with_room(self, rows: int) -> tuple[tuple[Segment, ...], Segment, Output]:
        """The segment to write to, the ones before it, and its file."""
        earlier = self.field.segments
        if earlier:
            last = earlier[-1]
            if last.capacity - last.rows >= rows:
                return earlier[:-1], last, self.staging.reopen(f"{self.name}/{last.name}")
            # Stock zarr also reads the rows at the end of a shard that no image fitted in.
            full = last.end + (last.capacity - last.rows) * self.layout.row_bytes
            if full > last.size:
                earlier = (
                    *earlier[:-1],
                    self._grow(last, self.staging.reopen(f"{self.name}/{last.name}"), full),
                )
        wanted = max(self._rows_to_come, self._step() // self.layout.row_bytes)
        segment, header = self.backend.new_segment(self.field, self.layout, wanted)
        output = self.staging.create(f"{self.name}/{segment.name}")
        output.write(0, header)
        return earlier, segment, output

    def _step(self) -> int:
        """How far to grow at once: doubling while the field is small, then by an eighth, but sparing the disk."""
        used = sum(segment.end - segment.offset for segment in self.field.segments)
        step = max(512 << 10, min(used, 16 << 20), used // 8)
        return min(step, shutil.disk_usage(self.staging.folder.root).free // 4)

    def _grow(self, segment: Segment, output: Output, end: int) -> Segment:
        size = self.backend.file_size(self.field, self.layout, segment, end)
        output.allocate(size)
        return replace(segment, size=size)

    def _extend(self, segment: Segment, output: Output, rows: Bytes) -> Segment:
        data: Any = as_bytes(rows)
        if self.layout.compressed:
            frames = _compress(rows.reshape(-1, self.layout.cell_bytes))
            lengths = np.fromiter(map(len, frames), np.int64)
            entries = np.stack([segment.end + np.cumsum(lengths) - lengths, lengths], axis=1).astype("<i8")
            output.write(16 * segment.rows * self.layout.cells_per_row, as_bytes(entries))
            data = b"".join(frames)
        elif segment.end + len(data) > segment.size:
            ahead = max(self._rows_to_come * self.layout.row_bytes, self._step())
            segment = self._grow(segment, output, segment.end + ahead)
        output.write(segment.end, data)
        end = segment.end + len(data)
        return replace(segment, rows=segment.rows + len(rows), end=end, size=max(segment.size, end))
