"""Finds the image of each entry of some annotations, by the same ways of naming as a table of labels has.

The most exact way that matches any image holds for all. So an image without an entry never gets another's.
"""

import os
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imagestore._base.text import format_count
from imagestore._index.table import NOT_FOUND
from imagestore._migrate.annotations.files import SPLIT_FOLDER
from imagestore._migrate.annotations.table import Annotations
from imagestore._migrate.common import columns
from imagestore._migrate.common.types import Array, Findings
from imagestore._migrate.label.name_variants import PATH, SUFFIX, check_folders, name_variants

_ROLE_FOLDER = r"(?i)(^|/)((jpeg|png)?(images?|imgs?)|labels?|annotations?|xmls?)/"


def entries_of_images(annotations: Annotations, images: pa.Table, findings: Findings) -> Array:
    """The entry of each image, or `NOT_FOUND`. `images` is as for `LabelTable.join`."""
    names = pa.array(annotations.names, pa.string())
    if annotations.are_files:
        entries = _match(_without_roles(names), _naming_columns_without_roles(images), [])
        if annotations.stated_names and (entries == NOT_FOUND).all():
            entries = _match(pa.array(annotations.stated_names, pa.string()), images, [])
        _drop_other_splits(entries, annotations.names, images)
    else:
        entries = _match(names, images, _folders_for(annotations.path, images))
        check_folders(names.take(pa.array(entries, mask=entries == NOT_FOUND)), images, "annotation", findings)
    found = np.flatnonzero(entries != NOT_FOUND)
    image_counts = np.bincount(entries[found], minlength=len(names))
    entries[found[image_counts[entries[found]] > 1]] = NOT_FOUND
    is_repeat = np.asarray(pc.index_in(names, value_set=names)) != np.arange(len(names))
    for unused, reason in (
        (is_repeat, "is listed more than once"),
        ((image_counts == 0) & ~is_repeat, "fits no migrated image"),
        (image_counts > 1, "fits several images"),
    ):
        if unused.any():
            count, example = format_count(int(unused.sum())), annotations.names[unused.argmax()]
            findings.leave_out(f"the annotations of {count}, since a name such as {example} {reason}")
    return entries


def _match(names: pa.Array, images: pa.Table, folders: list[str]) -> Array:
    distinct = pc.count_distinct(names).as_py()
    for shortened, wanted in name_variants(names, images, folders, with_keys=True):
        entries = pc.index_in(wanted, value_set=shortened, skip_nulls=True)
        if entries.null_count < len(entries) and pc.count_distinct(shortened).as_py() == distinct:
            return np.array(entries.fill_null(NOT_FOUND), np.int64)
    return np.full(len(images), NOT_FOUND, np.int64)


def _without_roles(paths: pa.Array) -> pa.Array:
    """Make images/train/1.jpg and labels/train/1.txt equal."""
    paths = pc.replace_substring(paths.cast(pa.string()), "\\", "/")
    return pc.replace_substring_regex(pc.replace_substring_regex(paths, _ROLE_FOLDER, r"\1"), SUFFIX, ".file")


def _naming_columns_without_roles(images: pa.Table) -> pa.Table:
    texts = {name: images[name] for name in images.column_names if columns.is_text(images[name].type)}
    texts["source"] = texts.pop(PATH)
    return pa.table({name: _without_roles(values) for name, values in texts.items()})


def _split_of(path: str) -> str | None:
    """The first letters of the split that a file's nearest folders name, so that val and valid are one."""
    found = [match[1] for folder in re.split(r"[/\\]", path)[-3:-1] if (match := SPLIT_FOLDER.fullmatch(folder))]
    return found[-1][:3].lower() if found else None


def _drop_other_splits(entries: Array, names: list[str], images: pa.Table) -> None:
    """Keep labels/train/1.txt from images/val/1.jpg."""
    for image, (entry, path) in enumerate(zip(entries.tolist(), images[PATH].to_pylist(), strict=True)):
        if entry != NOT_FOUND and len({_split_of(names[entry]), _split_of(path)} - {None}) > 1:
            entries[image] = NOT_FOUND


def _folders_for(path: str, images: pa.Table) -> list[str]:
    """The folders that a file's names may be relative to: its own, its parent, and train/ for instances_train.json."""
    folder, name = os.path.split(path)
    words = set(re.split(r"[-_. ]", name.lower()))
    namesakes = [
        each
        for each in sorted(set(map(os.path.dirname, images[PATH].unique().to_pylist())))
        if any(SPLIT_FOLDER.fullmatch(part) and part in words for part in each.lower().split(os.sep)[-2:])
    ]
    return [folder, *namesakes, os.path.dirname(folder)]
