"""What a store remembers of the files of labels that it was given."""

import json
import os
from typing import NamedTuple

from imagestore._migrate.find.sources import absolute_path, escape_path

# These start keys of the manifest's `migration`.
_NAME = "labels:"  # The file's checksum follows, and the value is its name.
_RECORD = "labels_file:"  # The file's absolute path follows, and the value is its `LabelRecord`.


class LabelRecord(NamedTuple):
    """What a store remembers of a file of labels. The names of its fields are written into stores."""

    checksum: int
    encoding: str | None
    columns: list[str]
    is_metadata: bool
    last_is_label: bool
    replaced: list[str] | None  # In these columns, its values took the place of some that it had not given.


def label_records(migration: dict[str, str]) -> dict[str, LabelRecord]:
    """The files of labels that a store was given, by their absolute paths."""
    records = {
        key.removeprefix(_RECORD): json.loads(text) for key, text in migration.items() if key.startswith(_RECORD)
    }
    return {path: LabelRecord(*map(record.get, LabelRecord._fields)) for path, record in records.items()}


def label_file_names(migration: dict[str, str]) -> set[str]:
    """The names of the files of labels that a store was given. Release 0.1 recorded these, and no paths."""
    return {name for key, name in migration.items() if key.startswith(_NAME)}


def record_for(path: str, records: dict[str, LabelRecord]) -> LabelRecord | None:
    """The record of the file at this path, or else of a file of its name, since it may have been moved."""
    path = recorded_path(path)
    alike = (record for other, record in records.items() if os.path.basename(other) == os.path.basename(path))
    return records.get(path) or next(alike, None)


def labels_key(checksum: int) -> str:
    """The key that the manifest's `migration` has if the store was given a file of labels with this checksum."""
    return f"{_NAME}{checksum:x}"


def save_record(migration: dict[str, str], path: str, record: LabelRecord) -> None:
    migration[labels_key(record.checksum)] = recorded_name(path)
    migration[_RECORD + recorded_path(path)] = json.dumps(record._asdict())


def recorded_name(path: str) -> str:
    return escape_path(os.path.basename(path))


def recorded_path(path: str) -> str:
    return escape_path(absolute_path(path))
