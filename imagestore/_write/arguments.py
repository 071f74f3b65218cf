"""Checking the arguments of an append against one another, and against the store at `location`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from imagestore._base.errors import BadTypeError, BadValueError
from imagestore._codecs import codec_for
from imagestore._codecs.base import Codec
from imagestore._format.compression import ORIGINAL
from imagestore._format.field import MAIN_FIELD
from imagestore._format.manifest import FieldEntry
from imagestore._index.ids import Ids, check_unique, id_at, parse_ids, to_arrow
from imagestore._index.table import NOT_FOUND, Index
from imagestore._write.batch import Appendable, ImageBatch, is_dask_array, is_from_dask
from imagestore._write.distributed.spooled import SpooledBatch
from imagestore._write.fields import check_extra_fields
from imagestore._write.files import FileBatch, parse_files

if TYPE_CHECKING:
    import dask.array

_CHECKED = (ImageBatch, FileBatch, SpooledBatch)  # A migration or a copy passes these in place of images.
IDS = object()  # This key stands for the ids in a dict of columns.


def lazy_values(ids: object, columns: object) -> dict[object, "dask.array.Array"]:
    """Those of the ids and the columns that are Dask arrays. They must be computed together with the images."""
    named = {IDS: ids, **(columns if isinstance(columns, Mapping) else {})}
    lazy = {name: values for name, values in named.items() if is_from_dask(values)}
    for name, values in lazy.items():
        if not is_dask_array(values):
            raise BadTypeError(
                f"{'ids' if name is IDS else f'Column {name!r}'} is a Dask {type(values).__name__}, which would be "
                "computed apart from the images. Pass a Dask array, or if nothing in it is random, its .compute()."
            )
    return lazy


def lazy_images(
    batches: dict[str, Appendable], entries: dict[str, FieldEntry]
) -> dict[str, tuple["dask.array.Array", Codec]]:
    """Those of the fields' images that are Dask arrays, each with the codec that workers must give it."""
    return {
        name: (batch.images, codec_for(entries[name]))
        for name, batch in batches.items()
        if isinstance(batch, ImageBatch) and is_dask_array(batch.images)
    }


def batches_by_field(
    images: object,
    extra_fields: Mapping[str, object],
    ids: Ids | None,
    layout: str | None,
    fields: dict[str, FieldEntry],
    location: str,
) -> dict[str, Appendable]:
    """A batch of the same length for each field."""
    check_extra_fields(extra_fields, "masks")
    main = as_batch(images, MAIN_FIELD, fields[MAIN_FIELD], layout, location)
    batches: dict[str, Appendable] = {MAIN_FIELD: main}
    for name, given in extra_fields.items():
        given = _in_order_of_ids(ids, name, given) if isinstance(given, Mapping) else given
        batches[name] = as_batch(given, name, fields.get(name), layout, location, count=len(main))
        if len(batches[name]) != len(main):
            raise BadValueError(f"Field {name!r} has {len(batches[name])} images for {len(main)}. Give one each.")
    unknown = batches.keys() - fields.keys() if fields[MAIN_FIELD].rows else set()
    if len(main) and (unknown or fields.keys() - batches.keys()):
        raise BadValueError(
            f"Each row of {location} has the fields {list(fields)}, and this batch has {list(batches)}. "
            "Pass the same ones, as in fields={'mask': masks}."
        )
    return batches


def as_batch(
    given: object, name: str, entry: FieldEntry | None, layout: str | None, location: str, count: int | None = None
) -> Appendable:
    """One field's images, checked. An extra field passes the `count` of the main one's."""
    if isinstance(given, _CHECKED):
        return given
    if entry and entry.compression == ORIGINAL:
        return parse_files(given, name, entry, location)
    return ImageBatch(given, layout, entry.shape if entry else None, count)


def _in_order_of_ids(ids: Ids | None, name: str, images: Mapping[object, object]) -> list[object]:
    if is_dask_array(ids):
        raise BadTypeError(f"Field {name!r} is a mapping, so the ids cannot be a Dask array. Pass ids.compute().")
    ordered_ids = [] if ids is None else to_arrow(parse_ids(ids)).to_pylist()
    if unmatched := images.keys() ^ set(ordered_ids):
        raise BadValueError(
            f"Field {name!r} is a mapping, so its keys must be the batch's ids, unlike {unmatched.pop()!r}."
        )
    return [images[id_] for id_ in ordered_ids]


def new_ids(ids: Ids | None, count: int, index: Index, next_id: int, location: str) -> Ids:
    """The ids of a batch of `count`: those given, if they are free, or else the next ones."""
    if ids is None:
        if index.has_string_ids and count:
            raise BadValueError(f"{location} has string ids, which cannot count up. Pass ids.")
        if next_id + count > 2**63:
            raise BadValueError(f"Ids of {location} cannot count up past int64. Pass ids.")
        return np.arange(count, dtype=np.int64) + min(next_id, 2**63 - 1)
    if len(ids) != count:
        raise BadValueError(f"There are {len(ids)} ids for {count} images. Give one for each.")
    if count and index.schema.types[0] not in (pa.null(), to_arrow(ids).type):
        kind = "string" if index.has_string_ids else "int"
        raise BadValueError(f"{location} has {kind} ids, unlike {id_at(ids, 0)!r}.", "Convert the new ones.")
    check_unique(ids, "Give each image its own, or leave ids out.")
    taken = np.flatnonzero(index.find(ids) != NOT_FOUND)
    if len(taken):
        raise BadValueError(
            f"The id {id_at(ids, taken[0])!r} is already in {location}.", "Use another, or delete it first."
        )
    return ids
