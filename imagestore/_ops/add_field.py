"""Adding a field to the rows that a store already has."""

import pyarrow as pa

from imagestore._base.errors import BadTypeError, BadValueError
from imagestore._base.progress import progress_bar
from imagestore._format.field import Field, check_field_name
from imagestore._index import edits
from imagestore._ops.transfer import ImageTransform, read_transformed
from imagestore._read.selection import Selection
from imagestore._write.arguments import as_batch
from imagestore._write.transaction import Transaction


def add_field(transaction: Transaction, name: str, transform: ImageTransform, options: Field) -> None:
    """See `ImageStore.add_field`."""
    check_field_name(name)
    if name in transaction.fields or name in transaction.index.types:
        kind = "field" if name in transaction.fields else "column"
        raise BadValueError(
            f"{transaction.location} already has a {kind} {name!r}.", "Use another name, or drop that one first."
        )
    if not callable(transform):
        raise BadTypeError(
            f"add_field takes a function of a batch of images, not {type(transform).__name__}.",
            "For images that you already have, return the next len(batch) of them at each call.",
        )
    source, fields = Selection(transaction.snapshot()), transaction.fields
    entry, written = transaction.new_entry(name, options), []
    with progress_bar(f"Adding {name}", len(source)) as bar:
        for positions in source.iter_batches():
            images, layout = read_transformed(source, positions, transform)
            if transaction.fields != fields or len(transaction.index) != len(source):
                raise BadValueError("add_field's function changed the store's rows or fields.", "Do that afterwards.")
            batch = as_batch(images, name, entry, layout, source.location, len(positions))
            entry, columns = transaction.write_field(name, entry, batch)
            written.append(columns)
            bar.update(len(positions))
    index = transaction.index
    if written:
        index = edits.add_field_columns(
            index, {column: pa.concat_arrays([each[column] for each in written]) for column in written[0]}
        )
    transaction.edit(index, fields=fields | {name: entry})
