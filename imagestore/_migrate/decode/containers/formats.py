"""Recognises a file's format by its first bytes, and calls its reader. A new file format goes in `_read_values`."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

from imagestore._base.errors import SourceError
from imagestore._migrate.common import limits
from imagestore._migrate.common.errors import prefixed_error
from imagestore._migrate.common.inventory import ByteInventory, Inventory
from imagestore._migrate.common.signatures import PICKLE_PROTOCOLS, ZIP, image_format
from imagestore._migrate.decode.containers import arrays, compressed, hdf5
from imagestore._migrate.decode.containers.archives import (
    Archive,
    Tar,
    Zip,
    claim_zip_bytes,
    is_tar,
    warn_of_doubtful_names,
    without_ignored,
    zip_files,
)
from imagestore._migrate.decode.containers.document import Document, ImageStream, StreamContext
from imagestore._migrate.decode.containers.field_members import FieldMembers
from imagestore._migrate.decode.containers.parquet import claim_parquet_bytes, read_parquet
from imagestore._migrate.decode.containers.pixel_csv import PixelCsv
from imagestore._migrate.decode.containers.unsupported import (
    HEAD_BYTES,
    check_not_known_unsupported,
    is_text_file,
    unsupported_format_error,
)
from imagestore._migrate.decode.containers.webdataset import attach_member_labels
from imagestore._migrate.decode.pickles import load_pickles, load_torch_zip, looks_like_pickle, torch_folder
from imagestore._migrate.find.ignored import is_ignored, is_readme


def read_documents(stream: BinaryIO, context: StreamContext) -> Iterator[Document]:
    """Yield each dump, array, image or run of table rows in the stream, looking inside compression and archives.

    Once they end, the findings have any bytes that the stream's reader did not claim.
    """
    if context.depth > limits.MAX_CONTAINER_DEPTH:
        raise SourceError(f"nests archives more than {limits.MAX_CONTAINER_DEPTH} deep.", "Unpack it first.")
    head = stream.read(HEAD_BYTES)
    stream.seek(0)
    with ByteInventory(context.findings, stream) as extent:
        if is_tar(head) and not head.startswith(PICKLE_PROTOCOLS):
            extent.claim_all()
            yield from _read_members(Tar(stream), context)
        elif image_format(head):
            extent.claim_all()  # `read_pictures` accounts for it.
            yield Document(ImageStream(stream), context)
        elif compression := compressed.compression_of(head):
            yield from _read_compressed(stream, compression, context, extent)
        elif head.startswith((ZIP, b"PK\x05\x06")):
            yield from _read_zip(stream, context, extent)
        else:
            for value in _read_values(stream, head, context, extent):
                yield Document(value, context)
                del value  # Otherwise this dump would stay in memory while the next one loads.


def _read_values(stream: BinaryIO, head: bytes, context: StreamContext, extent: ByteInventory) -> Iterator[object]:
    """The values in a file that is neither an archive, nor compressed, nor an image. Its reader claims its bytes."""
    has_protocol = head.startswith(PICKLE_PROTOCOLS)
    if has_protocol and looks_like_pickle(head):  # Its pixels could match a signature that lies further in.
        return _read_pickles(stream, context, extent)
    if head.startswith(arrays.NPY):
        extent.content = "array"
        return arrays.read_npy_arrays(stream, context, extent)
    if hdf5.is_hdf5(head):
        return hdf5.read_hdf5(stream, head, context, extent)
    if head.startswith(b"PAR1"):
        claim_parquet_bytes(stream, extent)
        return read_parquet(stream, context)
    if is_readme(context.name) and not arrays.is_idx(head) and not looks_like_pickle(head):
        extent.claim_all()
        context.findings.leave_out(f"the document {context.member or context.name}")
        return iter(())
    check_not_known_unsupported(head)
    if arrays.is_idx(head):
        return iter([arrays.read_idx(stream, extent)])
    if context.options.shape and is_text_file(head) and (csv := PixelCsv(stream, context.options)).has_numbers:
        extent.claim_all()
        return csv.tables(context.findings)
    if has_protocol or looks_like_pickle(head):  # This is a damaged pickle, or one of protocol 0 or 1.
        return _read_pickles(stream, context, extent)
    raise unsupported_format_error(head, is_member=bool(context.member))


def _read_pickles(stream: BinaryIO, context: StreamContext, extent: ByteInventory) -> Iterator[object]:
    extent.claim_all()
    return load_pickles(stream, context)


def _read_compressed(
    stream: BinaryIO, compression: str, context: StreamContext, extent: ByteInventory
) -> Iterator[Document]:
    extent.content = "compressed data"
    with compressed.decompress(stream, compression, context.limit, extent) as inner:
        for document in read_documents(inner, replace(context, depth=context.depth + 1)):
            if isinstance(document.value, ImageStream) and document.value.stream is inner:
                document = document._replace(value=ImageStream(io.BytesIO(inner.read())))
            yield document
            del document
        compressed.drain(inner)


def _read_zip(stream: BinaryIO, context: StreamContext, extent: ByteInventory) -> Iterator[Document]:
    extent.content = "zip archive"
    with zipfile.ZipFile(stream) as archive:
        files = zip_files(archive)
        if context.limit and sum(member.file_size for member in files.values()) > context.limit:
            raise limits.expansion_error(context.limit)
        visible = [name for name, member in files.items() if not is_ignored(member.filename.split("/"))]
        with Inventory(context.findings, "members of the zip archive", files) as members:
            if folder := torch_folder(archive):
                yield Document(load_torch_zip(archive, folder, context, members.claim), context)
            elif visible and all(re.fullmatch(r"[^/]+\.npy", files[name].filename) for name in visible):
                latest = [files[name] for name in visible if name == files[name].filename]
                members.claim(*(member.filename for member in latest))
                yield Document(arrays.read_npz(archive, latest, context), context)
                rest = {name: files[name] for name in files.keys() - visible}  # These are ignored, or reported.
                yield from _read_members(Zip(archive, rest, members), context)
            else:
                warn_of_doubtful_names(archive, context.findings)
                yield from _read_members(Zip(archive, files, members), context)
        claim_zip_bytes(archive, stream, extent)


def _read_members(archive: Archive, outer: StreamContext) -> Iterator[Document]:
    fields = FieldMembers(outer.options.field_keys, outer.options.images, outer.findings)
    members = fields.without_fields(without_ignored(archive.members(), outer.findings))
    for path, content, labels in attach_member_labels(members, outer.findings, outer.options.encoding):
        member = posixpath.join(outer.member, path)
        folder, name = posixpath.split(path)
        context = replace(
            outer, name=name, archive=archive, folder=folder, member=member, depth=outer.depth + 1, labels=labels
        )
        context.field_values = fields.values_of(path)
        try:
            if isinstance(content, str):
                raise SourceError(content)
            yield from read_documents(content, context)
        except Exception as error:
            yield Document(prefixed_error(member, error), context)
