"""Reads a CSV file whose rows are images, with a column for each pixel or with all the pixels in one cell.

Text has no types, so the file is read twice: first to find those of its pixels and columns, then for the images.
"""

import csv
import io
import math
import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from operator import itemgetter
from typing import BinaryIO, NamedTuple

import numpy as np

from imagestore._base.errors import SourceError
from imagestore._migrate.common.options import Options, format_option
from imagestore._migrate.common.pixel_columns import named_columns, pixel_columns
from imagestore._migrate.common.text import ENCODING_ADVICE, unicode_encoding
from imagestore._migrate.common.types import Array, Findings
from imagestore._migrate.decode.pickles import ColumnDict
from imagestore._migrate.label.spreadsheet import (
    check_thousands,
    find_delimiter,
    is_missing_cell,
    parse_column,
    report_spellings,
)

_CHARACTERS_PER_READ = 4 << 20
_MAX_LINE_CHARACTERS = 1 << 27
_HEAD_LINES = 16
_MANY_NUMBERS = 16
_NUMBER = r"[-+\u2212]?(?:[0-9]+(?:[.,][0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_is_number = re.compile(rf"{_NUMBER}|[-+]?(?i:inf|nan)").fullmatch
_is_number_list = re.compile(r"[\[(\s]*[-+.0-9][-+.0-9eE]*[,\s][-+.0-9eE,\s\[\]()]*").fullmatch
_opens_a_list = re.compile(r"[^\[{]*[\[{][^\]}]*[0-9]").fullmatch
_NOT_INTEGER = re.compile(r"[.eEnN]")
_LIST_MARKS = str.maketrans("[](),\r\n\u2212", "       -")
_DECIMAL_MARKS = str.maketrans(",\u2212", ".-")


class _Row(NamedTuple):
    line: int
    cells: list[str]


class PixelCsv:
    """A text file that `--shape` says is a table of pixels."""

    def __init__(self, stream: BinaryIO, options: Options) -> None:
        assert options.shape is not None
        self._stream, self._options, self._size = stream, options, math.prod(options.shape)
        self._encoding = options.encoding or unicode_encoding(stream.read(4))
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE_CHARACTERS))
        head = "".join(islice(self._lines(), _HEAD_LINES))
        delimiter, start = find_delimiter(head)
        is_one_column = delimiter is None and options.images is not None and ":" not in options.images
        self._delimiter = delimiter or ("\t" if is_one_column else " ")
        self._first_line = 2 if start else 1
        self._header: list[str] = []
        self._names: list[str] = []
        self._sample: list[_Row] = []
        self._read_header()

    @property
    def has_numbers(self) -> bool:
        """Whether the file is a table with enough numbers in a row to be meant, rather than a document or labels."""
        return bool(self._rows_of_numbers())

    def _rows_of_numbers(self) -> list[_Row]:
        return [row for row in self._sample if _count_numbers(row.cells) >= min(self._size, _MANY_NUMBERS)]

    def tables(self, findings: Findings) -> Iterator[ColumnDict]:
        """Yield runs of rows, with the images as one column of flat rows."""
        if cut := next(filter(_opens_a_list, self._rows_of_numbers()[0].cells), None):
            raise SourceError(
                f"is not CSV: as in JSON, a list of numbers runs on from {cut[-40:]!r}.",
                "Load it, as with json.load, and pass the values to imagestore.migrate with their shape.",
            )
        is_surely_header = _counts_up(self._header) and not all(map(_is_number, self._header))
        if _count_numbers(self._header) >= self._size and not is_surely_header:
            findings.leave_out("its first line, whose numbers were taken for a header rather than an image")
        pixels = self._pixel_positions()
        taken = set(pixels)
        others: dict[int, list[str]] = {column: [] for column in range(len(self._names)) if column not in taken}
        dtype: np.dtype[np.generic] = np.dtype(np.uint8)
        name = self._options.images or "pixels"
        for rows in self._runs():
            values = self._parse_pixels(rows, pixels)
            if values.dtype.kind == "f" and dtype.kind != "f":  # These are the file's first decimals.
                check_thousands([name, *(row.cells[at].strip() for row in rows for at in pixels)], self._delimiter)
            dtype = _widen(dtype, values)
            for column, cells in others.items():
                cells += [row.cells[column].strip() for row in rows]
        columns = {}
        for column, cells in others.items():
            check_thousands([self._names[column], *cells], self._delimiter)
            report_spellings([self._names[column], *cells], set(), self._delimiter, findings)
            if any(cells):
                columns[self._names[column] or f"column_{column + 1}"] = parse_column(cells)
        while name in columns:
            name = f"_{name}"
        start = 0
        for rows in self._runs():
            images = self._parse_pixels(rows, pixels).astype(dtype)
            yield ColumnDict(
                {name: images, **{other: values.slice(start, len(rows)) for other, values in columns.items()}}
            )
            start += len(rows)

    def _lines(self) -> Iterator[str]:
        self._stream.seek(0)
        text = io.TextIOWrapper(self._stream, self._encoding, newline="")
        try:
            while line := text.readline(_MAX_LINE_CHARACTERS):
                yield line.removeprefix("\ufeff").rstrip("\x1a")
        except UnicodeError:
            problem = f"is not {self._options.encoding or 'UTF-8'} text."
            raise SourceError(problem, ENCODING_ADVICE, flag="--encoding") from None
        finally:
            if not text.closed:
                text.detach()  # Otherwise the wrapper would close the stream.

    def _rows(self) -> Iterator[_Row]:
        reader = csv.reader(self._lines(), delimiter=self._delimiter, skipinitialspace=True)
        for cells in reader:
            if reader.line_num >= self._first_line and any(map(str.strip, cells)):
                yield _Row(reader.line_num, cells)

    def _read_header(self) -> None:
        """Find the columns' names and the first row of data. A title above the header is passed over."""
        untrimmed = dict(islice(self._rows(), _HEAD_LINES))
        rows = [_Row(line, _trim(cells)) for line, cells in untrimmed.items()]
        while len(rows) > 2 and len(rows[0].cells) == 1 < len(rows[-1].cells) and not _is_numeric(rows[0].cells[0]):
            del rows[0]
        if not rows:
            return
        line, first = rows[0]
        if _is_header(first, rows[1].cells if len(rows) > 1 else None, self._size):
            self._header, self._first_line, self._sample = first, line + 1, rows[1:]
            seen: set[str] = set()
            for number, name in enumerate(map(str.strip, untrimmed[line]), 1):
                self._names.append(f"{name}_{number}" if name in seen else name)
                seen.add(name)
        else:
            self._first_line, self._sample = line, rows
            self._names = [f"column_{number + 1}" for number in range(len(untrimmed[line]))]

    def _pixel_positions(self) -> list[int]:
        """The positions of the columns of pixels, or of the one column that has them all."""
        position_of = {name: position for position, name in enumerate(self._names)}
        first = dict(zip(self._names, self._rows_of_numbers()[0].cells, strict=False))
        lists = [name for name, cell in first.items() if _is_number_list(cell) and not _is_number(cell)]
        wanted = self._options.images
        whole = [name for name in lists if len(_split_list(first[name])) == self._size]
        chosen = whole if wanted is None else named_columns(lists, wanted)
        if len(chosen) > 1:
            raise SourceError(
                f"holds images in more than one column: {', '.join(chosen[:8])}.",
                f"Choose one, as with --images {chosen[0]}.",
                flag="--images",
            )
        if not chosen and wanted is None and len(lists) == 1 and len(self._names) < self._size:
            chosen = lists  # Parsing it says how many values it has.
        if not chosen:
            numeric = [name for name, cell in first.items() if _is_number(cell) or (name and is_missing_cell(cell))]
            chosen = pixel_columns([name for name in numeric if self._has_a_number(position_of[name])], self._options)
        return [position_of[name] for name in chosen]

    def _has_a_number(self, position: int) -> bool:
        return any(_is_number(cell) for row in self._sample for cell in row.cells[position : position + 1])

    def _runs(self) -> Iterator[list[_Row]]:
        width, run, size = len(self._names), [], 0
        for row in self._rows():
            if any(map(str.strip, row.cells[width:])):
                raise SourceError(
                    f"has {len(_trim(row.cells)):,} cells in line {row.line}, where others have {width:,}."
                )
            row.cells.extend([""] * (width - len(row.cells)))
            run.append(row)
            size += max(4 * width, 2 * self._size, 64)  # This estimates the line's length without measuring each cell.
            if size >= _CHARACTERS_PER_READ:
                yield run
                run, size = [], 0
        if run:
            yield run

    def _parse_pixels(self, rows: list[_Row], positions: list[int]) -> Array:
        """The rows' pixels as int64, or as float64 if any is written as a decimal."""
        pick = itemgetter(*positions)
        if len(positions) == 1 < self._size:
            lines = [pick(row.cells).translate(_LIST_MARKS) for row in rows]
        else:
            cells = (pick(row.cells) if len(positions) > 1 else [pick(row.cells)] for row in rows)
            lines = [" ".join(each).translate(_DECIMAL_MARKS) for each in cells]
        dtype = np.float64 if any(map(_NOT_INTEGER.search, lines)) else np.int64
        try:  # The extra line keeps NumPy from warning if all the others are blank.
            images = np.loadtxt(chain(lines, ["0 " * self._size]), dtype, comments=None, ndmin=2)[:-1]
        except ValueError:
            images = np.empty((0, 0))
        if images.shape != (len(rows), self._size):
            raise self._bad_row_error(rows, lines)
        return images

    def _bad_row_error(self, rows: list[_Row], lines: list[str]) -> SourceError:
        for row, line in zip(rows, lines, strict=True):
            values = line.split()
            if odd := next((value for value in values if not _is_number(value)), None):
                return SourceError(f"has {odd[:40]!r} in line {row.line}, where a pixel belongs.")
            if len(values) != self._size:
                return SourceError(
                    f"has {len(values):,} pixel values in line {row.line}, and "
                    f"--shape {format_option(self._options.shape)} needs {self._size:,}.",
                    flag="--shape",
                )
        return SourceError(f"has a number that is too large for a pixel in lines {rows[0].line} to {rows[-1].line}.")


def _count_numbers(cells: list[str]) -> int:
    return sum(1 if _is_number(cell) else len(_split_list(cell)) for cell in cells)


def _split_list(cell: str) -> list[str]:
    """The numbers in a cell such as "1 2 3" or "[1, 2, 3]"."""
    return cell.translate(_LIST_MARKS).split() if _is_number_list(cell) else []


def _trim(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while not cells[-1]:
        cells.pop()
    return cells


def _is_numeric(cell: str) -> bool:
    return bool(_is_number(cell) or _is_number_list(cell))


def _counts_up(row: list[str]) -> bool:
    """Whether the row's numbers count the columns: from 0, as pandas does, or from 1 if there are many."""
    numbers = [cell for cell in row if _is_number(cell)]
    start = 1 if len(numbers) >= _MANY_NUMBERS and numbers[0] == "1" else 0
    return len(numbers) > 3 and numbers == [str(start + number) for number in range(len(numbers))]


def _is_surely_image(row: list[str], size: int) -> bool:
    """Whether the row has `size` numbers that cannot be names, because they lie in one cell or some are alike."""
    numbers = [cell for cell in row if _is_number(cell)]
    # Tables that were put side by side, such as one for each channel, each count their own columns.
    steps = sum(first.isdecimal() and second == str(int(first) + 1) for first, second in pairwise(numbers))
    has_repeats = len(numbers) >= size and len(set(numbers)) < len(numbers) and 2 * steps < len(numbers)
    return has_repeats or any(len(_split_list(cell)) == size for cell in row)


def _is_header(row: list[str], below: list[str] | None, size: int) -> bool:
    """Whether the row counts the columns, or has a word above a number."""
    if below is None:
        return not any(map(_is_numeric, row))
    if _counts_up(row):
        return True
    if _is_surely_image(row, size):  # Its word is then a label, in a column that has both "A" and "7".
        return False
    return any(
        _is_numeric(lower) and not _is_numeric(upper) and not is_missing_cell(upper)
        for upper, lower in zip(row, below, strict=False)
    )


def _widen(dtype: np.dtype[np.generic], values: Array) -> np.dtype[np.generic]:
    """The first of uint8, uint16, int64 and float64 that holds `dtype` and the values."""
    if values.dtype.kind == "f" or dtype.kind == "f":
        return np.dtype(np.float64)
    for kind in (np.uint8, np.uint16):
        if np.can_cast(dtype, kind) and values.min() >= 0 and values.max() <= np.iinfo(kind).max:
            return np.dtype(kind)
    return np.dtype(np.int64)
