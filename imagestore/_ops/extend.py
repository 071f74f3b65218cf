"""Appending the rows of another store, or of a view."""

import numpy as np
import pyarrow as pa

from imagestore._base.errors import BadValueError
from imagestore._base.progress import progress_bar
from imagestore._format.field import MAIN_FIELD, Field
from imagestore._index.ids import Ids, id_at, parse_ids
from imagestore._index.table import NOT_FOUND
from imagestore._ops.transfer import batch_positions, fields_of, inherited_options, read_unchanged
from imagestore._read.selection import Selection
from imagestore._write.transaction import Transaction


def extend(transaction: Transaction, source: Selection, *, renumber: bool) -> Ids:
    """See `ImageStore.extend`."""
    if not len(source):
        return np.empty(0, np.int64)
    ids, selections = _ids_to_give(transaction, source, renumber), fields_of(source)
    dests = _match_fields(transaction, selections)
    # A column that is new here keeps its type, whatever the first batch has in it.
    types = transaction.index.types
    transaction.declare_columns(
        pa.schema(types | {name: source.index.types[name] for name in source.index.names if name not in types})
    )
    done = 0
    with progress_bar("Extending", len(source)) as bar:
        for positions in batch_positions(*selections.values()):
            fields = {name: read_unchanged(each, positions, dests[name]) for name, each in selections.items()}
            images, columns = fields.pop(MAIN_FIELD), source.table(positions).drop_columns("id")
            transaction.append(images, ids[done : done + len(positions)], columns=columns, fields=fields)
            done += len(positions)
            bar.update(len(positions))
    return ids


def _ids_to_give(transaction: Transaction, source: Selection, renumber: bool) -> Ids:
    """All the new rows' ids, so that a clash is found before any pixel is copied."""
    index, location = transaction.index, transaction.location
    if renumber:
        if index.has_string_ids:
            raise BadValueError(f"{location} has string ids, which cannot count up.", "Leave renumber out.")
        return transaction.next_ids(len(source))
    if index.types["id"] not in (pa.null(), source.index.types["id"]):
        raise BadValueError(
            f"{location} has {'string' if index.has_string_ids else 'int'} ids, unlike {source.location}.",
            "Extend the other one with this one and renumber=True, or append the images under ids of your own."
            if index.has_string_ids
            else "Pass renumber=True to give the rows new ids.",
        )
    ids = parse_ids(source.column("id"))
    if len(taken := np.flatnonzero(index.find(ids) != NOT_FOUND)):
        raise BadValueError(
            f"The id {id_at(ids, taken[0])!r} of {source.location} is already in {location}"
            + (f", as are {len(taken) - 1:,} more." if len(taken) > 1 else "."),
            "Extend it with a view of the other ids."
            if index.has_string_ids
            else "Pass renumber=True to give the rows new ids.",
        )
    return ids


def _match_fields(transaction: Transaction, selections: dict[str, Selection]) -> dict[str, Field]:
    """The options of each field to write to. A store without images takes those that it lacks from the source."""
    own, is_new = transaction.fields, not transaction.fields[MAIN_FIELD].rows
    if own.keys() - selections.keys() or (selections.keys() - own.keys() and not is_new):
        raise BadValueError(
            f"{transaction.location} has the fields {list(own)}, and {selections[MAIN_FIELD].location} has "
            f"{list(selections)}.",
            "Give both the same ones with add_field, rename or drop.",
        )
    dests = {}
    for name, selection in selections.items():
        theirs = selection.entry
        if entry := own.get(name):
            shape, dtype = entry.shape or theirs.shape, entry.dtype or theirs.dtype
            dests[name] = Field(shape=shape, dtype=dtype, tile=entry.tile, compression=entry.compression)
        else:
            dests[name] = Field(**inherited_options(theirs, transaction.base.backend, cropped=False))
        if not (entry and entry.geometry):
            transaction.declare_field(name, dests[name])
    return dests
