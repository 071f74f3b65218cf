"""Matches labels that name no image by their order, which is refused or reported unless it is certain."""

import os
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imagestore._base.errors import SourceError
from imagestore._migrate.common import columns
from imagestore._migrate.common.folder_rule import split_in
from imagestore._migrate.common.types import IN_MEMORY, Array, Findings
from imagestore._migrate.find.names import image_files_for
from imagestore._migrate.find.sources import escape_path
from imagestore._migrate.label.name_variants import ID_HEADER, PATH, SUFFIX, as_text, without_leading_zeros

SERIES_NOT_MATCHED = (
    "the index of its pandas Series of labels, which were matched by order rather than by key (save series.to_dict())"
)
_IF_IN_ORDER = "if the rows are in the images' order, give the column another name."


def images_meant_by(path: str, folder: str | None, images: pa.Table, counts: tuple[int, int]) -> Array:
    """The images that a file with one of these counts of labels is for: all, or those that its path points to."""
    if folder is not None and len(images) not in counts:
        for candidate in _images_pointed_to(os.path.basename(path), folder, images):
            is_meant: Array = np.asarray(candidate.fill_null(False))
            if is_meant.any() and is_meant.sum() in counts:
                return is_meant
    return np.ones(len(images), bool)


def _images_pointed_to(name: str, folder: str, images: pa.Table) -> Iterator[pa.Array]:
    """For y_train.csv, these are the images of X_train.npy, those of that split, and those in the file's folder."""
    stem = name.partition(".")[0]
    stems = pc.replace_substring_regex(images["source"], r"^.*/|\.[^/]*$", "")
    yield pc.is_in(stems, pa.array([stem, *image_files_for(stem)], stems.type))
    for column in ("split", "source") if (split := split_in(name)) else ():
        if column in images.column_names and columns.is_text(images[column].type):
            yield pc.match_substring_regex(images[column], rf"(^|[^a-z]){split}($|[^a-z])", ignore_case=True)
    yield pc.starts_with(images[PATH], escape_path(os.path.join(folder, "")))


def match_by_order(
    table: dict[str, pa.Array], images: pa.Table, findings: Findings, *, had_index: bool
) -> dict[str, pa.Array]:
    """The table with a row for each image. Only the rows of one array or list have an order that can be relied on.

    `had_index` says that the labels were a pandas Series, whose index may have named the images.
    """
    is_one_row = all(len(values) == 1 and columns.is_list(values.type) for values in table.values())
    if is_one_row and all(1 < len(images) == len(values.flatten()) for values in table.values()):
        table = {name: values.flatten() for name, values in table.items()}  # MATLAB keeps a vector as one row.
    _require_in_order(table, images)
    findings.note("labels were matched to the images by their order")
    if had_index and _example_name(images) is not None:
        findings.leave_out(SERIES_NOT_MATCHED)
    for name, values in table.items():
        if ID_HEADER.fullmatch(name) and _is_shuffled_count(values):
            findings.leave_out(
                f"which image each row is for: its column {name!r} is a shuffled count, which was not followed (sort "
                f"the rows by it; {_IF_IN_ORDER.rstrip('.')})"
            )
    if len(images) > 1 and images["source"][0].as_py() != IN_MEMORY:
        parts = [name for name in ("source", "member", "split", "group") if name in images.column_names]
        has_names = columns.is_text(images["key"].type)
        if has_names or any(len(images[name].unique()) > 1 for name in parts):
            _require_own_names(table, images["key" if has_names else "source"])
            findings.leave_out(
                "which image each row is for: it names none, so the rows were taken to be in the order of the store's "
                "columns `source` and `key`, which cannot be checked (add a column of file names or keys, or give "
                "each file of images its own file of labels)"
            )
    return table


def _require_own_names(table: dict[str, pa.Array], names: pa.Array) -> None:
    """Raise if a column holds one word of each image's name, such as the 200 in patch_x_200.png, in another order."""
    words = pc.split_pattern_regex(pc.utf8_lower(as_text(names)), r"[^\pL\pN]+")
    for position in range(pc.min(pc.list_value_length(words)).as_py() or 0):
        own = without_leading_zeros(pc.list_element(words, position))
        numbers = columns.try_cast(own, pa.int64()) if pc.all(pc.utf8_is_decimal(own)).as_py() else None
        if own.null_count or len(own.unique()) < 2 or (numbers is not None and _counts_up(numbers.sort())):
            continue  # Class numbers fit a few numbered files by chance.
        for name, values in table.items():
            text = None if (text := as_text(values)) is None else without_leading_zeros(pc.utf8_lower(text))
            if text is not None and not text.equals(own) and text.sort().equals(own.sort()):
                row = pc.index(pc.not_equal(text, own), True).as_py()
                raise SourceError(
                    f"names no image, and is in another order than they are: the row that would go to {names[row]} "
                    f"has {values[row].as_py()!r} in its column {name!r}, which is part of another image's name.",
                    "Add a column with each image's file name.",
                )


def _require_in_order(table: dict[str, pa.Array], images: pa.Table) -> None:
    """Raise if the counts differ, or if a column seems meant to name the images by `source` or `key`."""
    count = len(next(iter(table.values())))
    for name, values in table.items():
        if count and columns.is_text(values.type) and re.search(SUFFIX, values[0].as_py() or ""):
            raise SourceError(
                f"names files such as {values[0]} in its column {name!r}, and no image has that name, or several do.",
                "Give each image's path, relative to this file.",
            )
    if count != len(images):
        raise SourceError(
            f"has {count:,} labels for {len(images):,} images, and no column that names the images.",
            "Add a column of file names or keys, or give one label an image. If the labels are for one of the sources, "
            "or for each in turn, migrate that source with a command of its own.",
        )
    for name, values in table.items():
        if name.lower() in ("id", "key") and _are_nearly_keys(values, images["key"]):
            raise SourceError(
                f"has values in its column {name!r} that are neither the images' keys nor a count from 0 or from 1.",
                f"Give each image's key there; {_IF_IN_ORDER}",
            )
        if len(table) > 1 and _are_ids(name, values) and (example := _example_name(images)) is not None:
            raise SourceError(
                f"has ids such as {values[0].as_py()!r} in its column {name!r}, and the images have other names, "
                f"such as {example!r}.",
                f"Give those names there; {_IF_IN_ORDER}",
            )


def are_row_numbers(values: pa.Array, images: pa.Table) -> bool:
    """Whether a column without a header only counts the rows. Raises if it could just as well hold foreign ids."""
    if not _counts_up(values):
        return False
    if len(values) == len(images) > 1 and values[0].as_py() == 1 and (example := _example_name(images)) is not None:
        raise SourceError(
            f"has no header, and numbers from 1 in its first column, while the images have names such as {example!r}.",
            "Put each image's name in place of its number; if the rows are in the images' order, add a header such "
            "as row,label.",
        )
    return True


def _are_whole_numbers(values: pa.Array) -> bool:
    return bool(pa.types.is_integer(values.type) and len(values) and not values.null_count)


def _counts_up(values: pa.Array) -> bool:
    return _are_whole_numbers(values) and bool((np.diff(values.to_numpy()) == 1).all())


def _is_shuffled_count(values: pa.Array) -> bool:
    return _are_whole_numbers(values) and _counts_up(values.sort()) and not _counts_up(values)


def _are_nearly_keys(ids: pa.Array, keys: pa.Array) -> bool:
    """Whether the ids are a shuffled count, or at least half of them are keys of images."""
    if not _are_whole_numbers(ids) or _counts_up(ids) or (numbers := ids.to_pylist()) == (known := keys.to_pylist()):
        return False
    shared = set(numbers) & set(known) if pa.types.is_integer(keys.type) else ()
    return _counts_up(ids.sort()) or 2 * len(shared) >= len(numbers)


def _are_ids(header: str, values: pa.Array) -> bool:
    has_id_header = ID_HEADER.fullmatch(header) or (header == "column_1" and columns.is_text(values.type))
    if not has_id_header or as_text(values) is None or _counts_up(values):
        return False
    return bool(1 < len(values) == pc.count_distinct(values).as_py())


def _example_name(images: pa.Table) -> object:
    """The first image's key or file name, or None if the images are only the rows of arrays and lists."""
    keys = images["key"]
    if not pa.types.is_integer(keys.type):
        return keys[0].as_py()
    if pc.count_distinct(images["source"]).as_py() == len(images):
        return images["source"][0].as_py()
    numbers = keys.fill_null(0).to_numpy()
    return None if ((numbers == 0) | (np.diff(numbers, prepend=-1) == 1)).all() else keys[0].as_py()
