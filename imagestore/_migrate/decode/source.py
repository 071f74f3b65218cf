"""Opens a source and decodes it into batches. This knows no store, and its arguments and results can be pickled."""

import copy
import io
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from imagestore._base.errors import ImageStoreError, SourceError
from imagestore._format.manifest import MANIFEST
from imagestore._migrate.common import limits
from imagestore._migrate.common.errors import prefixed_error
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import MEMORY_SOURCE, DecodedBatch, Findings, Source
from imagestore._migrate.common.vocabulary import IMAGE_SUFFIXES
from imagestore._migrate.decode.companions import decode_with_companions
from imagestore._migrate.decode.containers.document import Document, StreamContext
from imagestore._migrate.decode.containers.formats import read_documents
from imagestore._migrate.decode.containers.zarr_folders import read_zarr
from imagestore._migrate.decode.documents import DocumentDecoder, decode_first
from imagestore._migrate.decode.fields import decode_fields
from imagestore._migrate.decode.prefetch import prefetch_map
from imagestore._migrate.find.fingerprint import checksum_of, checksum_of_bytes

_MAX_BUFFERED_BYTES = 4 << 20  # A file up to this size is read whole.
_MAX_PREFETCHED_BYTES = 32 << 20

DecodedSource = tuple[Iterator[DecodedBatch], Findings]


def decode_source(source: Source, options: Options, findings: Findings) -> Iterator[DecodedBatch]:
    """The source's images in file order, with `findings` filled in along the way."""
    if source.companions:
        return decode_with_companions(_decode_file, source, options, findings)
    return _decode_file(source, options, findings)


def _decode_file(source: Source, options: Options, findings: Findings) -> Iterator[DecodedBatch]:
    limit = None if options.trust else limits.expanded_limit(source.size)
    findings.budget.stored_bytes = source.size
    folder, name = os.path.split(source.path)
    context = StreamContext(findings, trust=options.trust, folder=folder, name=name, limit=limit, options=options)
    try:
        batches = DocumentDecoder(source, options, findings).batches(_read(source, context))
        yield from decode_fields(batches, options, findings)
    except Exception as error:
        raise prefixed_error(source.path, error) from error


def decode_objects(objects: Iterable[object], options: Options, findings: Findings) -> Iterator[DecodedBatch]:
    """The images in Python objects. Errors that the iterable itself raises pass through unchanged."""
    decoder = DocumentDecoder(MEMORY_SOURCE, options, findings)
    context = StreamContext(findings)
    for number, value in enumerate(objects):
        try:
            batches = decode_fields(decoder.document(Document(value, context)), options, findings)
            # An iterator may fill the same buffer again before these batches are written.
            yield from batches if isinstance(objects, list) else map(copy.deepcopy, batches)
        except ImageStoreError as error:
            failure = prefixed_error(f"item {number} of the sources", error)
            if not options.skip_errors:
                raise failure from error
            findings.skipped.append(str(failure))


def decode_sources(requests: Iterable[tuple[Source, Options]]) -> Iterator[tuple[Source, Callable[[], DecodedSource]]]:
    """Yield each source with a function that starts its decoding. Image files are prefetched on threads."""

    def is_image(request: tuple[Source, Options]) -> bool:
        return request[0].name.lower().endswith(IMAGE_SUFFIXES) and request[0].size <= _MAX_PREFETCHED_BYTES

    def start(request: tuple[Source, Options]) -> DecodedSource:
        findings = Findings()
        batches = decode_source(*request, findings)
        return decode_first(batches) if is_image(request) else batches, findings

    return ((request[0], result) for request, result in prefetch_map(start, requests, threaded=is_image))


def _read(source: Source, context: StreamContext) -> Iterator[Document]:
    if source.size < 0:
        os.stat(source.path)  # This or the listing raises the system's own reason, if it has one.
        if os.path.isdir(source.path):
            os.listdir(source.path)
        raise SourceError("is not a regular file.")
    if source.is_folder and os.path.isfile(os.path.join(source.path, MANIFEST)):
        raise SourceError("is an imagestore already.", "To convert it, use ImageStore.open(path).copy(new_path).")
    if source.size <= _MAX_BUFFERED_BYTES and not source.is_folder:
        with open(source.path, "rb", buffering=0) as file:
            data = file.read()
        context.findings.checksum = checksum_of_bytes(data)
        yield from read_documents(io.BytesIO(data), context)
        return
    with ThreadPoolExecutor(1) as pool:
        checksum = pool.submit(checksum_of, source)
        for document in _read_large(source, context):
            # The entry of a source that is committed in part needs it too.
            context.findings.checksum = checksum.result()
            yield document
            del document
        context.findings.checksum = checksum.result()


def _read_large(source: Source, context: StreamContext) -> Iterator[Document]:
    if source.is_folder:
        yield Document(read_zarr(source.path, context.findings, all_levels=context.options.images is not None), context)
    else:
        with open(source.path, "rb") as file:
            yield from read_documents(file, context)
