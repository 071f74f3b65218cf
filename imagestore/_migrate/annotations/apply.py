"""Gives some images their boxes. `migrate` writes the result, and `verify --against` compares it with the store."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imagestore._base.errors import SourceError
from imagestore._index.table import NOT_FOUND
from imagestore._migrate.annotations.boxes import BoxColumn, Joined, box_column
from imagestore._migrate.annotations.hugging_face import ObjectsColumn, read_column
from imagestore._migrate.annotations.join import entries_of_images
from imagestore._migrate.annotations.read import GivenAnnotations
from imagestore._migrate.annotations.sizes import ImageSizes
from imagestore._migrate.annotations.table import BOX_COLUMN, stated_size
from imagestore._migrate.common import columns
from imagestore._migrate.common.inventory import list_names
from imagestore._migrate.common.types import Findings
from imagestore._migrate.label.name_variants import PATH


def boxes_of_images(
    given: GivenAnnotations, images: pa.Table, sizes_of: Callable[[list[str]], ImageSizes]
) -> tuple[BoxColumn, list[Joined]]:
    """The box column for `images`, which is as for `LabelTable.join`; and how each input was joined."""
    images = images.drop_columns([name for name in ["id"] if name in images.column_names])
    names, sizes = _image_names(images), sizes_of(images["source"].to_pylist())
    joins = []
    if given.column:
        texts = _column_texts(given.column, images)
        annotations = read_column(given.column, texts, names, sizes.original)
        if all(name in images.column_names for name in ("height", "width")):
            annotations.sizes = [*map(stated_size, images["height"].to_pylist(), images["width"].to_pylist())]
        entries = np.where(texts.is_valid(), np.arange(len(images), dtype=np.int64), NOT_FOUND)
        joins.append(Joined(annotations, entries, Findings()))
    for annotations in given.from_files:
        findings = Findings()
        joins.append(Joined(annotations, entries_of_images(annotations, images, findings), findings))
    for join in joins:
        join.findings.include(join.annotations.findings)
    return box_column(joins, sizes, names), joins


def _image_names(images: pa.Table) -> list[str]:
    """What messages call each image: its file, with its key if the file holds several."""
    sources, keys = images["source"].to_pylist(), images["key"].to_pylist()
    has_one_each = len(set(sources)) == len(sources)
    return sources if has_one_each else [f"image {key} of {source}" for source, key in zip(sources, keys, strict=True)]


def stored_name_of(column: ObjectsColumn) -> str:
    """The store's name for the source's column. Text does not fit the box column, so it overflows."""
    return f"{column.name}_text" if column.name == BOX_COLUMN else column.name


def _column_texts(column: ObjectsColumn, images: pa.Table) -> pa.Array:
    name = stored_name_of(column)
    if name not in images.column_names or not columns.is_text(images[name].type):
        texts = [each.name for each in images.schema if columns.is_text(each.type) and each.name != PATH]
        raise SourceError(
            f"--annotations {column.name}: there is no such file or folder, and no such column of objects. "
            f"The columns that could be one are {list_names(texts, len(texts))}.",
            flag="--annotations",
        )
    return pc.cast(images[name].combine_chunks(), pa.large_string())
