"""Brings other people's files into a store, in four stages: `find`, `decode`, `label` and `commit`.

This module has the two entry points, which import the rest on use. docs/architecture.md describes the stages.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, cast

from imagestore._base.checks import is_permitted
from imagestore._format.compression import Compression

if TYPE_CHECKING:
    from distributed import Client

    from imagestore._migrate.verify.comparison import Comparison
    from imagestore._store import ImageStore


def migrate(
    sources: object,
    path: str | os.PathLike[str],
    *,
    ids: Literal["count", "keys"] | None = None,
    images: str | int | None = None,
    shape: Sequence[int] | str | None = None,
    layout: Literal["HW", "HWC", "CHW"] | None = None,
    labels: object = None,
    annotations: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    encoding: str | None = None,
    fields: Mapping[str, str | int | os.PathLike[str]] | None = None,
    mode: str | None = None,
    resize: int | tuple[int, int] | str | None = None,
    max_side: int | None = None,
    min_side: int | None = None,
    tile: int | tuple[int, int] | str | None = None,
    compression: Compression | None = None,
    backend: Literal["zarr", "hdf5"] | None = None,
    trust: bool = False,
    skip_errors: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
    client: "Client | str | None" = None,
) -> "ImageStore":
    """Bring images into the store at `path`, creating it if necessary, and return it open for writing.

    A second call resumes the first, and adds only the files that are new. Whatever is skipped, left out or
    assumed is logged as a warning, so read those before you delete the sources.

    Args:
        sources: Files, folders or patterns; or Python objects, such as an array, a dict, a list, or any
            iterable of samples or batches. They are never modified.
        path: The store to write.
        ids: "keys" makes the sources' keys or file names the ids. Otherwise ids count up.
        images: The key, column or tuple position that holds the images, where several could.
        shape: The shape of one image, for sources that keep each as a flat row or with a column for each pixel.
        layout: The axes of one image in the source.
        labels: A CSV, JSON Lines or other file of labels, a pattern for several, or the labels themselves.
        annotations: Objects' boxes, which become the box column "objects": COCO's JSON, a folder of YOLO or VOC
            files, a pattern or a list of those; or a column such as Hugging Face's "objects" or "objects:xyxy".
        encoding: The encoding of text files that are not UTF-8, such as "cp1251".
        fields: Further images of each sample, as in `{"mask": "masks/"}`. A value is a folder or a pattern, whose
            files are paired with the sources by relative name, or a key, column or member of the sources.
        mode: Convert to "L", "LA", "RGB" or "RGBA". With 8 or 16 after it, also to that depth. "P" keeps palette
            indices.
        resize: Scale every image to this (height, width).
        max_side: Shrink larger images to this longest side.
        min_side: Shrink larger images to this shortest side.
        tile: As for `ImageStore.create`. The default is 64x64 for images of a megapixel or more.
        compression: "original" keeps JPEG, PNG and WebP files byte for byte. "zstd" and "png" compress the pixels
            without loss, and "jpeg:90", with any quality, is lossy. The default is raw pixels.
        backend: As for `ImageStore.create`.
        trust: Let pickles run code, and lift the limit on expanded size. Use it only for your own files.
        skip_errors: Carry on past files that cannot be read.
        dry_run: Print what would happen, write nothing, and return None.
        workers: Decode and write in this many processes, which a script starts under `if __name__ == "__main__":`.
        client: A Dask `Client` or a scheduler's address, to use instead of `workers`. Its workers must see the
            same files.

    Example:
        with imagestore.migrate("batches/*.pkl", "photos.zarr") as store:
            thumbs = store.crop(store.ids, np.s_[:50, :50])
    """
    from imagestore._migrate.api import migrate_and_report
    from imagestore._migrate.commit.target import log

    store, report = migrate_and_report(
        sources,
        path,
        ids=ids,
        images=images,
        shape=shape,
        layout=layout,
        labels=labels,
        annotations=annotations,
        encoding=encoding,
        fields=fields,
        mode=mode,
        resize=resize,
        max_side=max_side,
        min_side=min_side,
        tile=tile,
        compression=compression,
        backend=backend,
        trust=is_permitted(trust),
        skip_errors=is_permitted(skip_errors),
        dry_run=dry_run,
        workers=workers,
        client=client,
    )
    if dry_run:
        print(report)
    elif report.is_complete and not report.warnings:
        log.info("%s", report)
    else:
        log.warning("%s", report)
    return cast("ImageStore", store)  # Only a dry run gives None, and its result is not used.


def compare_with_sources(
    store_path: str | os.PathLike[str],
    sources: Sequence[str | os.PathLike[str]],
    *,
    trust: bool = False,
    follow_links: bool = False,
) -> "Comparison":
    """Decode the sources again as they were migrated, and compare every pixel with the store's."""
    from imagestore._migrate.verify.sources import compare

    return compare(store_path, sources, trust=trust, follow_links=follow_links)
