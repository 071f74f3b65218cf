"""The ways in which a table of labels may name an image."""

import os
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from imagestore._migrate.common import columns
from imagestore._migrate.common.types import Findings
from imagestore._migrate.common.vocabulary import SPLIT_NAMES
from imagestore._migrate.find.sources import escape_path

ID_HEADER = re.compile(r"(.*[ _.-])?(id|key|index|idx|file|filename|name|path|image|img|imageid)|", re.IGNORECASE)
PATH = "imagestore:path"  # This column of the images has the absolute path of each one's file.
SUFFIX = r"\.[A-Za-z][A-Za-z0-9]{1,5}$"


def as_text(values: pa.Array) -> pa.Array | None:
    """Text, bytes or integers as text, and None for any other type."""
    values = columns.unwrap(values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values)
    if columns.is_binary(values.type):
        return columns.try_cast(values, pa.string())
    return values.cast(pa.string()) if columns.is_text(values.type) or pa.types.is_integer(values.type) else None


def name_variants(
    text: pa.Array, images: pa.Table, folders: Sequence[str], *, with_keys: bool
) -> list[tuple[pa.Array, pa.Array]]:
    """Pairs of the table's names and the images' names, shortened alike, from the most exact to the least.

    The most exact are paths relative to one of `folders`.
    """
    names = _normalise_path(text)
    pairs = []
    for folder in folders if PATH in images.column_names else ():
        paths, resolved = _normalise_path(as_text(images[PATH])), _resolve(names, folder)
        pairs.append((resolved, paths))
        stems = pc.replace_substring_regex(paths, SUFFIX, "")
        if pc.count_distinct(stems) == pc.count_distinct(paths):
            pairs.append((resolved, stems))
    if folders and PATH in images.column_names:
        # The names may start with the name of the label file's own folder, as CheXpert's do.
        parent, own = os.path.split(folders[0])
        is_inside = pc.starts_with(names, _normalise_path(pa.array([escape_path(own) + "/"]))[0].as_py())
        pairs.append((pc.if_else(is_inside, _resolve(names, parent), None), _normalise_path(as_text(images[PATH]))))
    for column in images.column_names:
        wanted = None if column == PATH else as_text(images[column])
        if wanted is None or (column == "key" and not with_keys):
            continue
        if column not in ("source", "key") and not ID_HEADER.fullmatch(column.removesuffix("s")):
            continue
        wanted = _normalise_path(wanted)
        if pa.types.is_integer(images[column].type):
            # Numbered keys must be unique and all be listed: 1..N beside 0..N-1 would shift every label.
            if pc.count_distinct(wanted).as_py() == len(wanted) and pc.all(pc.is_in(wanted, names)).as_py():
                pairs.append((names, wanted))
            continue
        distinct = pc.count_distinct(wanted).as_py()
        for shorten in (_whole_path, _folder_and_name, _file_name, _folder_and_stem, _exact_stem, _stem):
            short = shorten(wanted)
            # Short names must stay distinct, or cat/1.png would get dog/1.png's row.
            if pc.count_distinct(short).as_py() == distinct:
                pairs.append((shorten(names), short))
    return pairs


def check_folders(names: pa.Array, images: pa.Table, noun: str, findings: Findings) -> set[str]:
    """Return the folders that `names`, one for each image, put their images in although they lie elsewhere.

    Such a folder is reported if it holds other images or is another split, since the name then means another image.
    """
    if (text := as_text(names)) is None or PATH not in images.column_names:
        return set()
    paths = as_text(images[PATH])
    if columns.is_text(images["key"].type):  # The key of an archive's member has its folders.
        paths = pc.binary_join_element_wise(paths, pc.fill_null(as_text(images["key"]), ""), "/")
    folders = {
        name: pc.replace_substring_regex(pc.utf8_lower(_normalise_path(values)), r"[^/]+$", "")
        for name, values in (("named", text), ("real", paths))
    }
    foreign, real = set(), set()
    for row in pa.table(folders).drop_null().group_by(list(folders)).aggregate([]).to_pylist():
        own = row["real"].split("/")
        real.update(own)
        foreign.update(set(row["named"].split("/")[-2:-1]) - {*own, "..", ""})
    if wrong := foreign & (real | SPLIT_NAMES if real & SPLIT_NAMES else real):
        findings.leave_out(
            f"which image each {noun} is for: {noun}s for the folder {min(wrong)!r} went to images of the same names "
            "in another (give each image's path, relative to this file)"
        )
    return foreign


def _normalise_path(text: pa.Array) -> pa.Array:
    text = pc.replace_substring(pc.utf8_normalize(text, "NFC"), "\\", "/")
    return pc.replace_substring_regex(text, r"^(\./)+", "")


def _resolve(names: pa.Array, folder: str) -> pa.Array:
    prefix = _normalise_path(pa.array([escape_path(os.path.join(folder, ""))]))[0]
    paths = pc.binary_join_element_wise(prefix, names, "")
    while not (shorter := pc.replace_substring_regex(paths, r"/[^/]+/\.\./", "/", max_replacements=1)).equals(paths):
        paths = shorter
    return paths


def _whole_path(text: pa.Array) -> pa.Array:
    return text


def _folder_and_name(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"^.*/([^/]*/[^/]*)$", r"\1")


def _file_name(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"^.*/", "")


def _folder_and_stem(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(_folder_and_name(text), SUFFIX, "")


def _exact_stem(text: pa.Array) -> pa.Array:
    return _file_name(_folder_and_stem(text))


def _stem(text: pa.Array) -> pa.Array:
    """The name without its suffix. Case and leading zeros go too, since spreadsheets change both."""
    return without_leading_zeros(pc.utf8_lower(_exact_stem(text)))


def without_leading_zeros(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"^0+([0-9]+)$", r"\1")
