"""Reads CSV files as spreadsheets and people save them, with titles, odd delimiters and decimal commas."""

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Sequence

import pyarrow as pa

from imagestore._base.errors import SourceError
from imagestore._migrate.common.types import Findings
from imagestore._migrate.label.name_variants import ID_HEADER

_DELIMITERS = ",;\t|"
_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]{0,18})")  # 007 is a name, not a number.
_DECIMAL = re.compile(r"[+-]?((0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+|0|[1-9][0-9]{0,14})([eE][+-]?[0-9]+)?|[+-]?[Ii]nf")
_DECIMAL_COMMA = re.compile(r"[+-]?(0|[1-9][0-9]*)(,[0-9]+)?")
_LONG_INTEGER = re.compile(r"[+-]?[0-9]{16,}")
_HEXADECIMAL = re.compile(r"[0-9]{2,}[eE][0-9]+")  # No program writes a float as 12e45.
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[,.][0-9]{3}")
_FILE_NAME = re.compile(r"\S\.[A-Za-z]{3,4}$")
_COMMENTS = re.compile(r"(#([-# ][^\r\n]*)?(\r\n?|\n)){2,}")
_NAME_AND_REST = re.compile(r'\s*(?:"[^"]*"|\S+)\s+(.*?)\s*')
_NO_DELIMITER = "\0"  # No text that is read has one.
_KEEP_TEXT = " (JSON Lines keeps text as it is)"
_MINUS = "\u2212"
_MISSING_VALUES = frozenset({"", "na", "n/a", "nan", "null", "none", "#n/a", "-"})


def read_rows(text: str, findings: Findings | None = None) -> list[list[str]]:
    """Rows of equal length, without blank rows, blank columns, titles or space around cells.

    `findings` is told of whatever the rows, or the numbers that `parse_column` makes of them, do not keep.
    """
    findings = findings or Findings()
    text = text.rstrip("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise SourceError(f"is text with a NUL byte in line {line}, so it may be damaged.", "Remove that byte.")
    if comments := _COMMENTS.match(text):
        findings.leave_out(f"the text above its rows, {' '.join(comments[0].split())[:60]!r}")
        text = "\n" * len(comments[0].splitlines()) + text[comments.end() :]
    delimiter, start = find_delimiter(text[:65536])
    text = text[start:]
    delimiter = delimiter or _fallback_delimiter(text[:65536])
    quoted, stray = _find_quotes(text, delimiter)
    ends = re.escape(delimiter) + r"\r\n"
    if delimiter != " " and re.search(rf"(?<![^{ends}]) | (?![^{ends}])", re.sub(r'"[^"]*"', "_", text)):
        findings.excepted.add("spaces around CSV cells")
    lines = io.StringIO(text, newline="").readlines() if delimiter == " " else []
    # Most files with tabs are written without any quoting, and between spaces a lone quote is a word.
    is_literal = (stray is not None and delimiter == "\t") or any(line.count('"') % 2 for line in lines)
    if stray and not is_literal:
        findings.leave_out(
            f"the quotes in cells such as {stray[:40]!r}; put the whole cell in quotes, and double these"
        )
    try:
        numbered = _parse_rows(text, delimiter, is_literal=is_literal)
    except csv.Error as error:
        raise SourceError(f"is not valid CSV ({error}).", "Look for a quote that is never closed.") from error
    if not numbered:
        raise SourceError("holds no labels: it is empty.")
    if delimiter == " " and _has_phrases([row for _, row in numbered]):
        numbered = [(line, _as_phrase(row, lines[line - 1])) for line, row in numbered]
    width = _usual_width([row for _, row in numbered])
    titles = []
    while len(numbered) > 1 and _is_title(numbered[0][1], width):
        titles += numbered.pop(0)[1]
    if len(numbered) > 2 and _is_above_the_header(numbered[0][1], numbered[1][1], width):
        titles += numbered.pop(0)[1]
    if (title := " ".join(filter(None, titles))) not in ("", str(len(numbered)), str(len(numbered) - 1)):
        findings.leave_out(f"the text above its rows, {title[:60]!r}")  # A count of the rows says nothing more.
    if delimiter in " \t" and len(numbered) > 1 and _lacks_first_header(numbered[0][1], numbered[1][1], width):
        numbered[0][1].insert(0, "file")
    width = max(width, len(numbered[0][1]))
    for line, row in numbered:
        if len(row) > width:
            raise SourceError(
                f"has {len(row)} cells in line {line}, where other lines have {width}: {delimiter.join(row)!r}.",
                f"Put quotes around a cell that contains {delimiter!r}.",
            )
    rows = [row + [""] * (width - len(row)) for _, row in numbered]
    for cells in zip(*rows, strict=True):
        check_thousands(cells, delimiter)
    _report_altered(rows, set() if is_literal else quoted, delimiter, findings)
    filled = [column for column in range(width) if any(row[column] for row in rows)]
    return rows if len(filled) == width else [[row[column] for column in filled] for row in rows]


def find_delimiter(head: str) -> tuple[str | None, int]:
    """The delimiter in the start of a file, or None if none splits its lines; and where the rows begin."""
    if declared := re.match(r'"?sep=(.)"?[ \t,;]*(\r\n?|\n)', head):
        return declared[1], declared.end()
    delimiter = max(_DELIMITERS, key=lambda candidate: _delimiter_score(head, candidate))
    return delimiter if _delimiter_score(head, delimiter)[0] else None, 0


def _fallback_delimiter(head: str) -> str:
    """The delimiter of a file whose lines none of the usual ones splits. Among words, a comma is punctuation."""
    if _is_spaced_list(head):
        return " "
    has_words = all(" " in line.strip() for line in head.splitlines()[:50] if line.strip())
    return _NO_DELIMITER if has_words else ","


def _as_phrase(row: list[str], line: str) -> list[str]:
    """A name and one value. A value of several words is the rest of the line, with its quotes and spaces."""
    rest = _NAME_AND_REST.fullmatch(line) if len(row) > 2 else None
    return [row[0], rest[1] if rest else " ".join(row[1:])]


def check_thousands(cells: Sequence[str], delimiter: str) -> None:
    """Raise if a column, whose first cell may be its header, could hold either decimals or thousands."""
    marks = ",." if delimiter == ";" else ","  # Semicolons come from the countries that write a thousand as 1.000.
    cells = [cell.replace(_MINUS, "-") for cell in cells]
    if not all(is_number(cell) or cell.lower() in _MISSING_VALUES for cell in cells[1:]):
        return
    for mark in marks:
        marked = [cell for cell in cells if mark in cell and is_number(cell)]
        if marked and all(map(_THOUSANDS.fullmatch, marked)):
            raise SourceError(
                f"has {marked[0]!r} under {cells[0]!r}, which could be a decimal or a thousand.",
                "Save it with commas between cells, decimal points and no thousands separator.",
            )


def _find_quotes(text: str, delimiter: str) -> tuple[set[str], str | None]:
    """The contents of the quoted cells, and a cell that goes on after its closing quote. `csv` tells neither."""
    ends = re.escape(delimiter) + r"\r\n"
    cells = re.findall(rf'(?<![^{ends}]) *"((?:[^"]++|"")*+)"([^{ends}]*)', text) if '"' in text else []
    strays = (f'"{inside}"{rest}' for inside, rest in cells if rest.strip())
    return {inside for inside, _ in cells}, next(strays, None)


def _report_altered(rows: list[list[str]], quoted: set[str], delimiter: str, findings: Findings) -> None:
    if padded := min((cell for cell in quoted if cell.strip() not in ("", cell)), default=None):
        findings.leave_out(f"the spaces around quoted cells such as {padded[:40]!r}{_KEEP_TEXT}")
    # Where only some numbers or names are quoted, the quotes mark text.
    marks_text = any(cell not in quoted and '"' not in cell for row in rows[1:2] for cell in row if cell)
    for cells in zip(*rows, strict=True):
        report_spellings(cells, quoted if marks_text else set(), delimiter, findings)


def report_spellings(cells: Sequence[str], texts: set[str], delimiter: str, findings: Findings) -> None:
    """Report what `parse_column` does not keep of a column. `texts` are the cells that quotes mark as text."""
    spellings = set(filter(is_number, set(cells)))
    if not (spellings and all(is_number(cell) or is_missing_cell(cell) for cell in set(cells[1:]))):
        return
    decimals = Counter(float(cell) for cell in spellings if "." in cell)
    altered = [cell for cell in spellings if "." in cell and decimals[float(cell)] > 1]
    if delimiter != ";":  # Elsewhere, "3,5" is as likely a list of two classes.
        altered += [cell for cell in spellings if "," in cell]
    altered += [cell for cell in spellings if _HEXADECIMAL.fullmatch(cell)]
    if len(missing := set(filter(is_missing_cell, set(cells[1:])))) > 1:
        altered += missing
    findings.excepted.update(f"{cell!r} among numbers, which became null" for cell in missing if cell)
    altered += [cell for cell in spellings & texts if not _keeps_its_spelling(cell)]
    if altered and not pa.types.is_string(parse_column(sorted(spellings)).type):
        examples = " and ".join(map(repr, sorted(set(altered))[:2]))
        findings.leave_out(f"the spelling of cells such as {examples}, which became numbers or nulls{_KEEP_TEXT}")


def _keeps_its_spelling(number: str) -> bool:
    """A number with a decimal comma counts, since it may need its quotes."""
    return "," in number or str(float(number)) in (number, f"{number}.0") or number.isdecimal()


def _parse_rows(text: str, delimiter: str, *, is_literal: bool) -> list[tuple[int, list[str]]]:
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, quotechar=None if is_literal else '"')
    rows = []
    for cells in reader:
        row = [cell.strip().replace("\r\n", "\n") for cell in cells]
        while row and not row[-1]:
            row.pop()
        if row:
            rows.append((reader.line_num, row))
    # An unclosed quote swallows the rest of the file into one cell.
    if rows and "\n" in rows[-1][1][-1] and not text.rstrip(f"{delimiter} \r\n").endswith('"'):
        raise csv.Error("the file ends inside a quoted cell")
    return rows


def _usual_width(rows: Sequence[Sequence[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width))


def _delimiter_score(text: str, delimiter: str) -> tuple[float, bool]:
    """Score a delimiter by the share of lines that it splits evenly. A comma loses a tie, as it may be decimal."""
    try:
        rows = [row for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter) if "".join(row).strip()]
    except csv.Error:
        return 0, False
    if not rows or (width := _usual_width(rows)) < 2:
        return 0, delimiter == ","
    return sum(len(row) == width for row in rows) / len(rows), delimiter != ","


def _is_spaced_list(text: str) -> bool:
    """Whether the lines are a name or a number and then values, with spaces between, such as "n01/a.jpg 17".

    A count of the rows and a header may come first, as in CelebA.
    """
    lines = [line for line in text.splitlines()[:50] if line.strip()]
    if all(re.fullmatch(r"\s*[-+]?[0-9.]+( +[-+.0-9eE]+)+\s*", line) for line in lines):
        return True
    numbered = [line for line in lines if re.fullmatch(r"\s*[0-9]+( +\S+)+\s*", line)]
    if len(numbered) > 1 and numbered in (lines, lines[1:]) and len(lines[0].split()) > 1:
        return len({line.split()[0] for line in numbered}) == len(numbered)
    if len(lines) > 1 and lines[0].strip().isdecimal():
        del lines[0]
    is_row = re.compile(r"\S+\.\w{3,4}( +\S+)+\s*|-?[0-9.]+ +\S+\.[A-Za-z]{3,4}\s*").fullmatch
    return all(map(is_row, lines)) or (len(lines) > 1 and all(map(is_row, lines[1:])))


def _has_phrases(rows: list[list[str]]) -> bool:
    """Whether each row is a name and then one value with spaces in it, as "2 Laysan albatross" is."""
    if all(len(row) > 1 and row[0].isdecimal() and not any(map(is_number, row[1:])) for row in rows):
        return True
    widths = {len(row) for row in rows if len(row) > 1}
    return len(widths) > 1 and len(rows[0]) > 1 and all(row[0].isdecimal() or _FILE_NAME.search(row[0]) for row in rows)


def _lacks_first_header(row: list[str], below: list[str], width: int) -> bool:
    """Whether the header names every column but the file names in the first, as CelebA's and R's do."""
    is_header = not any(is_number(cell) or _FILE_NAME.search(cell) for cell in row)
    names_the_first = bool(ID_HEADER.fullmatch(row[0]))
    return is_header and not names_the_first and len(row) == width - 1 and bool(_FILE_NAME.search(below[0]))


def _is_title(row: list[str], width: int) -> bool:
    looks_like_a_file = _FILE_NAME.search(row[0]) and " " not in row[0]
    if len(row) == width == 2 and not row[0]:
        return False  # pandas leaves the header of its row numbers empty.
    return width > 1 and (row[0].startswith("# ") or (sum(map(bool, row)) == 1 and not looks_like_a_file))


def _is_above_the_header(row: list[str], below: list[str], width: int) -> bool:
    """Whether the row is merged cells that group the columns: it has gaps, over a full row of words."""
    is_data = any(is_number(cell) or "." in cell for cell in (*row, *below))
    return not is_data and sum(map(bool, row[1:])) < width - 1 and sum(map(bool, below)) == width > 2


def first_non_number(cells: Sequence[str]) -> str | None:
    """The first cell that keeps a column of mostly numbers from being read as numbers."""
    present = [cell for cell in cells if cell.lower() not in _MISSING_VALUES]
    odd = [cell for cell in present if not is_number(cell)]
    return odd[0] if 0 < 2 * len(odd) < len(present) else None


def is_missing_cell(cell: str) -> bool:
    return cell.lower() in _MISSING_VALUES


def is_number(cell: str) -> bool:
    return bool(_DECIMAL.fullmatch(cell) or _DECIMAL_COMMA.fullmatch(cell))


def parse_column(cells: Sequence[str]) -> pa.Array:
    """Numbers if every cell is one, and otherwise the text as it stands. An empty cell is missing."""
    numbers = [None if cell.lower() in _MISSING_VALUES else cell.replace(_MINUS, "-") for cell in cells]
    present = [cell for cell in numbers if cell is not None]
    if present and all(map(_INTEGER.fullmatch, present)):
        with contextlib.suppress(OverflowError):
            return pa.array([None if cell is None else int(cell) for cell in numbers], pa.int64())
    if any(map(_LONG_INTEGER.fullmatch, present)):
        present = []  # A float would round it, so the column stays text.
    if present and (all(map(_DECIMAL.fullmatch, present)) or all(map(_DECIMAL_COMMA.fullmatch, present))):
        return pa.array([None if cell is None else float(cell.replace(",", ".")) for cell in numbers], pa.float64())
    if present and all(cell.lower() in ("true", "false") for cell in present):
        return pa.array([None if cell is None else cell.lower() == "true" for cell in numbers])
    return pa.array([cell or None for cell in cells], pa.string())
