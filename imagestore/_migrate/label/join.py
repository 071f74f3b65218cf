"""Joins the rows of a table of labels to the images, by name or by order. Every kind of label file comes here."""

import os
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from imagestore._base.errors import SourceError
from imagestore._base.text import format_count
from imagestore._migrate.common import columns
from imagestore._migrate.common.errors import prefix_errors
from imagestore._migrate.common.folder_rule import split_in
from imagestore._migrate.common.inventory import SERIES_INDEX
from imagestore._migrate.common.types import Array, Findings
from imagestore._migrate.label.captions import as_one_value, namesake_of
from imagestore._migrate.label.name_variants import ID_HEADER, SUFFIX, as_text, check_folders, name_variants
from imagestore._migrate.label.order import are_row_numbers, images_meant_by, match_by_order
from imagestore._migrate.label.spreadsheet import first_non_number, is_number, parse_column

FILE_NAME = "file_name"  # A metadata file names its images in this column.

_USUAL_HEADER = re.compile(r"(label|class|target|category|y)s?", re.IGNORECASE)
_IMAGE_HEADER = re.compile(r"image|img|file|photo|^(id|key)$", re.IGNORECASE)
_ROW_NUMBERS = ("", "index")  # pandas gives its row numbers these headers.


class Match(NamedTuple):
    """A column that names the images. `rows` has each image's row or null, and `images` counts those with one."""

    images: int
    column: int
    rows: pa.Array


class JoinedLabels(NamedTuple):
    """Columns with a value or a null for each image, and whether the table has a row for each."""

    values: dict[str, pa.Array]
    is_listed: Array


@dataclass
class LabelTable:
    """Rows of labels: `cells` for a CSV, whose first row may be a header, or else `table`."""

    path: str
    cells: list[list[str]] | None = None
    table: dict[str, pa.Array] | None = None
    checksum: int | None = None  # Only a file has a checksum and a folder.
    folder: str | None = None  # File names in the table are first looked for relative to this.
    encoding: str | None = None  # This is the encoding that the user named.
    is_metadata: bool = False  # It was found among the sources, and labels only the images under its folder.
    last_is_label: bool = False  # Release 0.1 called the last column `label` if there was no header.
    findings: Findings = field(default_factory=Findings)  # These come from reading the file.
    text: str | None = None  # This is all of a text file whose name does not say that it is a table.
    row_findings: Findings = field(default_factory=Findings)  # These hold only if `text` turns out to be a table.

    def join(self, images: pa.Table, findings: Findings) -> JoinedLabels:
        """The labels for each row of `images`, a table of `source`, `key`, `PATH` and the sources' columns."""
        with prefix_errors(self.path):
            if caption := self._as_caption(images):
                findings.note("its whole text became the label of the image of the same name")
                return caption
            findings.include(self.row_findings)
            match = self._split_at_spaces(images) or self.best_match(images)
            if match is None:  # No column names the images, so the rows go by order.
                length = len(self.cells or next(iter(self._table(0).values())))
                is_meant = images_meant_by(self.path, self.folder, images, (length, length - bool(self.cells)))
                images = images.filter(is_meant)
            first_row = 0 if self.cells is None else int(self._has_header(match, len(images)))
            table = self._table(first_row)
            if self.cells is not None and not first_row:
                label = list(table)[-1] if self.last_is_label else _only_value_column(table, match, images, findings)
                table = {"label" if name == label else name: values for name, values in table.items()}
            for name, values in table.items() if self.cells else ():
                if columns.is_text(values.type) and (odd := first_non_number(values.drop_null().to_pylist())):
                    findings.note(f"the column {name!r} was kept as text, since {odd!r} is not a plain number")
            if match is None:
                table = match_by_order(table, images, findings, had_index=SERIES_INDEX in self.findings.excepted)
                rows = pa.array(is_meant.cumsum() - 1, mask=~is_meant)
            else:
                rows = pc.subtract(match.rows, first_row)
                table = self._without_names(table, match.column, rows, images, findings)
            for name, values in table.items():
                if values.null_count == len(values):
                    findings.excepted.add(f"the empty column {name!r}")
            taken = {name: values.take(rows) for name, values in table.items()}
            return JoinedLabels(values=_rename_reserved(taken), is_listed=rows.is_valid().to_numpy(False))

    def _as_caption(self, images: pa.Table) -> JoinedLabels | None:
        """The text as one image's label, unless it lists images, as labels.txt may beside labels.png."""
        if self.text is None or self.folder is None or (is_own := namesake_of(self.path, self.folder, images)) is None:
            return None
        table = replace(self)
        match = table._split_at_spaces(images) or table.best_match(images)
        if match and (match.images > 1 or (len(table.headers) > 1 and _are_file_names(table.texts()[match.column]))):
            return None
        rows = pa.array(is_own.cumsum() - 1, mask=~is_own)
        return JoinedLabels(values={"label": as_one_value(self.text).take(rows)}, is_listed=is_own)

    def _without_names(
        self, table: dict[str, pa.Array], column: int, rows: pa.Array, images: pa.Table, findings: Findings
    ) -> dict[str, pa.Array]:
        """Account for the rows that name no image, and drop the names unless they say more than the images' own."""
        name, names = list(table.items())[column]
        is_row_number = self.headers[column] in _ROW_NUMBERS and pa.types.is_integer(names.type)
        if is_row_number and len(names) == len(images) and rows.to_pylist() != list(range(len(names))):
            raise SourceError(
                f"has shuffled row numbers in its column {name!r}.",
                "If they say which image a row is for, name that column 'key'; if the rows are in the "
                "images' order, remove it.",
            )
        findings.note(f"labels were matched to the images by the column {name!r}")
        if unused := len(names) - pc.count_distinct(rows).as_py():
            findings.leave_out(f"{format_count(unused, 'row')} naming no migrated image")
        if len(table) == 1 and not rows.null_count:
            findings.warn("it only lists all the images, so it gave no column")
        if len(check_folders(names.take(rows), images, "row", findings)) > 1:
            return table
        return {other: values for other, values in table.items() if other != name}

    @property
    def headers(self) -> list[str]:
        """The columns' names. For a CSV this is the first row, which may turn out to be data."""
        return list(self.table or ()) if self.cells is None else self.cells[0]

    def texts(self) -> list[pa.Array | None]:
        """Each column as text, or None for one that cannot name an image."""
        if self.cells is not None:
            return [
                pa.array([cell or None for cell in column], pa.string()) for column in zip(*self.cells, strict=True)
            ]
        return [as_text(values) for values in (self.table or {}).values()]

    def best_match(self, images: pa.Table) -> Match | None:
        """The column that names the most images, if any does."""
        texts = self.texts()
        best, best_rank = None, (0, True, True, True)
        has_id = any(ID_HEADER.fullmatch(header) for header in self.headers if header not in _ROW_NUMBERS)
        for column, (header, text) in enumerate(zip(self.headers, texts, strict=True)):
            is_id = bool(ID_HEADER.fullmatch(header)) or (column == 0 and is_number(header))
            if text is None or (column and not is_id and _are_numbers(text[1:])):
                continue
            if self.is_metadata and header != FILE_NAME:
                continue
            # Beside an id column, only file names count. Otherwise the class "cat" would match the file cat.npy.
            if not is_id and has_id and not _are_file_names(text):
                continue
            for names, wanted in name_variants(
                text, images, self._folders(), with_keys=is_id or not _are_numbers(text[1:])
            ):
                rows = pc.index_in(wanted, value_set=names, skip_nulls=True)
                found = len(rows) - rows.null_count
                # Other numbers may fit numbered files by chance, so they lose a tie.
                rank = found, _are_file_names(text), bool(_IMAGE_HEADER.search(header)), header not in _ROW_NUMBERS
                if rank > best_rank:
                    best, best_rank, best_names = Match(images=found, column=column, rows=rows), rank, names
        if best and len(texts) == 1 and not self.is_metadata and not self._is_list_of_names(texts[0], best):
            return None
        if best:
            self._check_unique(best_names, texts if self.table is None else [*self.table.values()])
        return best

    def _folders(self) -> list[str]:
        """The folders that names may be relative to: the file's own, and train/ or train_images/ for train.csv."""
        if self.folder is None:
            return []
        namesake = os.path.join(self.folder, os.path.basename(self.path).partition(".")[0])
        return [self.folder, *filter(os.path.isdir, () if self.is_metadata else (namesake, f"{namesake}_images"))]

    def _split_at_spaces(self, images: pa.Table) -> Match | None:
        """Split the only column if its first words name the images. Nothing else tells "a7 cat" from "sea lion"."""
        if self.cells is None or len(self.cells[0]) > 1:
            return None
        rows = [cell.split() for (cell,) in self.cells]
        if min(map(len, rows)) < 2 or len({row[0] for row in rows}) < len(rows):
            return None
        if len(set(map(len, rows))) > 1 or not any(map(is_number, rows[-1][1:])):
            rows = [cell.split(maxsplit=1) for (cell,) in self.cells]
        match = replace(self, cells=rows).best_match(images)
        if match is None or match.column or 2 * match.images < min(len(rows), len(images)):
            return None
        self.cells = rows
        return match

    def _is_list_of_names(self, text: pa.Array, match: Match) -> bool:
        """Whether the only column lists images, as train.txt does, rather than labels that happen to be their names."""
        if 2 * pc.count_distinct(match.rows).as_py() < min(len(text), len(match.rows)):
            return False
        if ID_HEADER.fullmatch(self.headers[0]) or _are_file_names(text):
            return True
        if pc.count_distinct(text).as_py() < len(text):
            return False
        is_plain_number = is_number(text[-1].as_py() or "")
        if len(text) - pc.min(match.rows).as_py() != len(match.rows):
            return not is_plain_number or split_in(os.path.basename(self.path)) is not None
        return not is_plain_number and not match.rows.equals(match.rows.take(pc.sort_indices(match.rows)))

    def _check_unique(self, names: pa.Array, table: list[pa.Array]) -> None:
        first = pc.index_in(names, value_set=names, skip_nulls=True).to_pylist()
        for row, earlier in enumerate(first):
            if earlier not in (None, row) and any(str(values[row]) != str(values[earlier]) for values in table):
                raise SourceError(f"has two different rows for {names[row]}.", "Keep one row an image.")

    def _has_header(self, match: Match | None, images: int) -> bool:
        """Whether a CSV's first row names its columns. `images` counts the images that it labels."""
        assert self.cells is not None
        first, *rest = self.cells[:50]
        if match is not None and pc.min(match.rows).as_py() == 0:
            return False
        if any(map(is_number, first)) and not any(ID_HEADER.fullmatch(cell) for cell in first):
            return False
        repeats = any(cell == row[i] for row in rest for i, cell in enumerate(first))
        is_usual = any(_USUAL_HEADER.fullmatch(cell) or ID_HEADER.fullmatch(cell) for cell in first)
        if match is not None:  # The first row matches no image, so it is a header unless it looks like the others.
            return not re.search(SUFFIX, first[match.column]) and (is_usual or (len(first) > 1 and not repeats))
        above_numbers = any(all(is_number(row[i]) for row in rest) for i in range(len(first))) and bool(rest)
        return above_numbers or is_usual or (len(self.cells) == images + 1 and not repeats)

    def _table(self, first_row: int) -> dict[str, pa.Array]:
        if self.cells is None:
            return self.table or {}
        width = len(self.cells[0])
        headers = self.cells[0] if first_row else [""] * width
        table: dict[str, pa.Array] = {}
        for column, header in enumerate(headers):
            name = header or f"column_{column + 1}"
            name = f"{name}_{column + 1}" if name in table else name
            table[name] = parse_column([row[column] for row in self.cells[first_row:]])
        return table


def _only_value_column(
    table: dict[str, pa.Array], match: Match | None, images: pa.Table, findings: Findings
) -> str | None:
    """The column of a table without a header that can be called `label`, since no other could be meant."""
    names = list(table)
    if match is not None:
        del names[match.column]
    elif len(names) > 1 and are_row_numbers(table[names[0]], images):
        del names[0]
    if len(names) < 2:
        return next(iter(names), None)
    findings.warn(f"it has no header, so its columns are called {names[0]} to {names[-1]}; add one to name them")
    return None


def _rename_reserved(table: dict[str, pa.Array]) -> dict[str, pa.Array]:
    renamed: dict[str, pa.Array] = {}

    def is_taken(name: str) -> bool:
        return columns.is_reserved(name) or name in table or name in renamed

    for header, values in table.items():
        is_usable = header.isprintable() and not columns.is_reserved(header)
        renamed[header if is_usable else columns.free_name(header, is_taken)] = values
    return renamed


def _are_file_names(text: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(text[:100], SUFFIX)).as_py())


def _are_numbers(text: pa.Array) -> bool:
    return bool(pc.all(pc.match_substring_regex(text, r"^[-+.,0-9]+$")).as_py())
