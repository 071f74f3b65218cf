"""Reads a table of labels: CSV, JSON Lines, or a list, an array, a dict or a table in memory or in any container."""

import glob
import io
import json
import os
import re
from collections.abc import Iterable
from typing import Any, BinaryIO

from imagestore._base.errors import PathNotFoundError, SourceError
from imagestore._migrate.common import columns
from imagestore._migrate.common.errors import prefix_errors
from imagestore._migrate.common.limits import expanded_limit
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.text import ENCODING_ADVICE, decode_text
from imagestore._migrate.common.text_losses import report_text_losses
from imagestore._migrate.common.types import Column, Findings
from imagestore._migrate.common.vocabulary import IMAGE_SUFFIXES
from imagestore._migrate.decode.containers import compressed
from imagestore._migrate.decode.containers.document import ImageStream, StreamContext
from imagestore._migrate.decode.containers.formats import read_documents
from imagestore._migrate.decode.containers.unsupported import is_text_file
from imagestore._migrate.decode.pickles import ColumnDict
from imagestore._migrate.decode.structures.normalise import normalise
from imagestore._migrate.decode.structures.values import ARRAYS, describe_value, with_text_keys
from imagestore._migrate.find.fingerprint import checksum_of_bytes
from imagestore._migrate.find.names import natural_key
from imagestore._migrate.find.sources import listed_path
from imagestore._migrate.label.join import LabelTable
from imagestore._migrate.label.name_variants import SUFFIX
from imagestore._migrate.label.spreadsheet import read_rows

_MAX_COLUMNS = 256  # A dict with more keys than this has one for each image.
_JSON_START = re.compile(r'\s*(\{\s*"|\[)|(.*\n){1,3}\{"')
_ONE_JSON_VALUE = re.compile(r"\s*(\[|\{\s*\n)")  # JSON Lines of rows does not start so.
_TABLE_NAME = re.compile(r"\.([ct]sv|jsonl?)(\.\w+)?$", re.IGNORECASE)
_CONTROL_BYTES = re.compile(rb"[\0-\x08\x0e-\x19\x1c-\x1f]")


def labels_from_values(values: object) -> LabelTable:
    """Labels that are given in Python, as a list, an array, a dict or a DataFrame."""
    findings = Findings()
    with prefix_errors("labels"):
        return LabelTable("labels", table=label_columns([values], findings), findings=findings)


def read_label_files(path: str, options: Options) -> list[LabelTable]:
    """The file at this path or, if there is none, the files that it matches as a pattern."""
    matches = [] if os.path.lexists(path) else filter(os.path.isfile, glob.glob(path, recursive=True))
    return [read_label_file(listed_path(match), options) for match in sorted(matches, key=natural_key) or [path]]


def read_label_file(path: str, options: Options) -> LabelTable:
    if not os.path.isfile(path):
        raise PathNotFoundError(f"There is no file {path!r} for --labels (looking from {os.getcwd()}).")
    labels = LabelTable(path, folder=os.path.realpath(os.path.dirname(path)), encoding=options.encoding)
    with prefix_errors(path), open(path, "rb") as file:
        data = file.read()
        labels.checksum = checksum_of_bytes(data)
        limit = None if options.trust else expanded_limit(len(data))
        if not is_text_file(data) and (compression := compressed.compression_of(data)):
            with compressed.decompress(io.BytesIO(data), compression, limit) as inner:
                data = inner.read()
        if data.startswith(b"PK") and b"xl/workbook" in data:
            raise SourceError("is an Excel workbook.", "Save the sheet as CSV.")
        if not is_text_file(data):
            try:
                context = StreamContext(labels.findings, trust=options.trust, limit=limit)
                labels.table = read_label_columns(io.BytesIO(data), context)
                return labels
            except SourceError as error:
                if not data or _CONTROL_BYTES.search(data) or data.isascii():
                    raise
                if not options.encoding:
                    raise SourceError("is text that is not UTF-8.", ENCODING_ADVICE, flag="--encoding") from error
        text = decode_text(data, options.encoding, labels.findings)
        labels.text = None if _TABLE_NAME.search(path) else text
        if _JSON_START.match(text):
            labels.table = label_columns([_parse_json(text)], labels.findings)
        else:
            labels.cells = read_rows(text, labels.findings if labels.text is None else labels.row_findings)
    return labels


def _parse_json(text: str) -> object:
    """The rows of JSON Lines or of a JSON list, or an object that maps file names to labels."""
    try:
        value = json.loads(text, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and _ONE_JSON_VALUE.match(text):
            raise SourceError(f"is not valid JSON in line {error.lineno}: {error.msg}.") from None
        return [
            _parse_json_line(line, number) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()
        ]
    if isinstance(value, list):
        return value
    if all(re.search(SUFFIX, name) for name in value):
        rows = ({"label": labels} if not isinstance(labels, dict) else labels for labels in value.values())
        return [
            {"key": name, **{"original_key" if k == "key" else k: v for k, v in row.items()}}
            for name, row in zip(value, rows, strict=True)
        ]
    if any(isinstance(item, str) and re.search(SUFFIX, item) for item in value.values()):
        return [value]  # This is JSON Lines with one line.
    raise SourceError(
        "is JSON, but not a list of rows.", "Save the labels as CSV or JSON Lines, with a column of file names or keys."
    )


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if (earlier := found.setdefault(key, value)) is not value and earlier != value:
            raise SourceError(f"has two different values for {key!r}.", "Keep one of them.")
    return found


def _parse_json_line(line: str, number: int) -> object:
    try:
        return json.loads(line, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        raise SourceError(
            f"is not valid JSON Lines in line {number}: {error.msg}.", "Give one object a line."
        ) from None


def read_label_columns(stream: BinaryIO, context: StreamContext) -> dict[str, Column]:
    """The columns in any container: one list or array, or a dict or table of them."""
    return label_columns((document.value for document in read_documents(stream, context)), context.findings)


def label_columns(values: Iterable[object], findings: Findings) -> dict[str, Column]:
    parts: dict[str, list[Column]] = {}
    for value in values:
        if isinstance(value, Exception):
            raise value
        for name, column in _as_columns(normalise(value)).items():
            report_text_losses(name, column, findings)
            parts.setdefault(name, []).append(columns.rows_of(column, slice(None)))
    table = {name: columns.concat_columns(chunks) for name, chunks in parts.items()}
    table |= {name: columns.unwrap(table[name]) for name in ("id", "key") if name in table}
    if len({len(column) for column in table.values()}) != 1:
        lengths = ", ".join(f"{name} has {len(column):,}" for name, column in table.items())
        raise SourceError(f"is not one label a row: {lengths or 'it is empty'}.")
    return table


def has_one_number_a_row(value: object) -> bool:
    """Whether the value is an array such as (N, 1, 1, 1), which is how Caffe's data sets keep labels."""
    return isinstance(value, ARRAYS) and value.ndim > 2 and set(value.shape[1:]) == {1}


def _flatten(value: Any) -> Any:
    return value[:].reshape(-1) if has_one_number_a_row(value) else value


def _as_columns(value: Any) -> dict[str, Column]:
    value = _flatten(value)
    if isinstance(value, dict):
        items = {name: _flatten(normalise(item)) for name, item in with_text_keys(value).items()}
        names_images = len(items) > _MAX_COLUMNS or any(name.lower().endswith(IMAGE_SUFFIXES) for name in items)
        if (isinstance(value, ColumnDict) or not names_images) and all(map(_is_column, items.values())):
            return items
        return {"key": list(value), "label": list(items.values())}
    if not _is_column(value):
        raise SourceError(f"holds no labels, only {describe_value(value)}.")
    if isinstance(value, list | tuple) and value:
        if all(isinstance(row, dict) for row in value):
            names = dict.fromkeys(name for row in value for name in row)
            return with_text_keys({name: [row.get(name) for row in value] for name in names})
        is_pairs = all(isinstance(row, tuple) and len(row) == 2 and isinstance(row[0], str) for row in value)
        if is_pairs and len(by_name := dict(value)) == len(value):
            return {"key": list(by_name), "label": list(by_name.values())}
    return {"label": value}


def _is_column(value: Any) -> bool:
    if isinstance(value, ARRAYS):
        return value.ndim <= 2
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | dict | ImageStream)
