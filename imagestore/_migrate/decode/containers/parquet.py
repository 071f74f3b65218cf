"""Reads a Parquet file as a series of tables of a few megabytes each."""

import io
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import pyarrow as pa

from imagestore._base.errors import SourceError
from imagestore._migrate.annotations.hugging_face import add_class_names
from imagestore._migrate.common.columns import text_of
from imagestore._migrate.common.inventory import ByteInventory, Inventory
from imagestore._migrate.common.limits import STREAMED_BYTES, expansion_error
from imagestore._migrate.decode.containers.arrow_tables import column_dict_of
from imagestore._migrate.decode.containers.document import StreamContext
from imagestore._migrate.decode.containers.parquet_size import expanded_sizes
from imagestore._migrate.decode.pickles import ColumnDict

if TYPE_CHECKING:
    import pyarrow.parquet as pq

# Libraries describe the columns, or how they wrote them, under these keys. Class names are read from Hugging Face's.
_SCHEMA_KEYS = (
    *("ARROW:schema", "pandas", "huggingface", "content_defined_chunking", "parquet.avro.schema", "writer.model.name"),
    *("org.apache.spark.version", "org.apache.spark.sql.parquet.row.metadata"),
)


def read_parquet(stream: BinaryIO, context: StreamContext) -> Iterator[ColumnDict]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20) as file:
        class_names = _class_names(file.schema_arrow)
        objects_column = context.options.objects_column
        objects_feature = _features(file.schema_arrow).get(objects_column or "")
        with Inventory(context.findings, "Parquet metadata", map(text_of, file.metadata.metadata or ())) as keys:
            keys.claim(*_SCHEMA_KEYS)
        if index := _unstored_index(file):
            context.findings.leave_out(f"its pandas index, {index} (to_parquet(index=True) saves it as a column)")
        with Inventory(
            context.findings, "the class names of the columns", _columns_with_classes(file.schema_arrow)
        ) as named:
            named.claim(*class_names, objects_column)
        sizes = expanded_sizes(file, stream, context.limit)
        uneven = _uneven_lists(file)
        bytes_read = 0
        for number, size in enumerate(sizes):
            rows = STREAMED_BYTES * file.metadata.row_group(number).num_rows // max(1, size)
            for batch in file.iter_batches(max(1, rows), row_groups=[number], use_threads=False):
                bytes_read += batch.nbytes
                if context.limit and bytes_read > 2 * context.limit:  # The metadata understated the size.
                    raise expansion_error(context.limit, can_unpack=False)
                by_name = column_dict_of(batch, class_names)
                for name in uneven & by_name.keys():
                    if isinstance(by_name[name], np.ndarray) and by_name[name].shape[1:] in ((0,), (1,)):
                        by_name[name] = pa.array(map(text_of, by_name[name]), pa.string())
                if objects_feature and objects_column and objects_column in by_name:
                    by_name[objects_column] = add_class_names(batch[objects_column], objects_feature)
                yield by_name


def _unstored_index(file: "pq.ParquetFile") -> range | None:
    """A RangeIndex that is not the row numbers. pandas keeps it in the metadata, and ignores one of another length."""
    try:
        (entry,) = file.schema_arrow.pandas_metadata["index_columns"]
        index = range(entry["start"], entry["stop"], entry["step"])
        return index if len(index) == file.metadata.num_rows and index != range(len(index)) else None
    except (KeyError, TypeError, ValueError):
        return None


def _uneven_lists(file: "pq.ParquetFile") -> set[str]:
    """The columns that have more values than rows. A run of rows with one item each must not pass for numbers."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = ((group, group.column(number)) for group in groups for number in range(group.num_columns))
    return {chunk.path_in_schema.partition(".list.")[0] for group, chunk in chunks if chunk.num_values > group.num_rows}


def claim_parquet_bytes(stream: BinaryIO, extent: ByteInventory) -> None:
    """Claim the file, unless several were joined: the last one's footer would then be applied to the first."""
    import pyarrow.parquet as pq

    metadata = pq.read_metadata(stream)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(number) for group in groups for number in range(group.num_columns))
    ends = ((c.dictionary_page_offset or c.data_page_offset) + c.total_compressed_size for c in chunks)
    footer = stream.seek(0, io.SEEK_END) - metadata.serialized_size - 8
    stream.seek(max(ends, default=4))
    previous = b""
    while (size := min(STREAMED_BYTES, footer - stream.tell())) > 0:  # Page indexes and Bloom filters lie here.
        previous = previous[-7:] + stream.read(size)
        if b"PAR1PAR1" in previous:
            raise SourceError("is several Parquet files joined into one.", "Migrate the separate files.")
    extent.claim_all()


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Hugging Face keeps the names of numbered classes in the schema."""
    numbered = {field.name for field in schema if pa.types.is_integer(field.type)}
    lists = {name: f.get("names") for name, f in _features(schema).items() if isinstance(f, dict) and name in numbered}
    return {name: [*map(str, names)] for name, names in lists.items() if names and isinstance(names, list)}


def _columns_with_classes(schema: pa.Schema) -> list[str]:
    """The columns that have class names at any depth, as a list of objects has for their categories."""
    return [name for name, feature in _features(schema).items() if '"names": ["' in json.dumps(feature)]


def _features(schema: pa.Schema) -> dict[str, object]:
    try:
        return dict(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return {}
