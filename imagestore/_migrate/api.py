"""Checks the arguments of `migrate`, opens the store and the workers, and starts the run."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeGuard

from imagestore._base.errors import BadTypeError, BadValueError, PathNotFoundError, SourceError
from imagestore._migrate.advice import Command, UnaskedAnnotations, UnpairedMasks, check_not_annotations
from imagestore._migrate.annotate import Annotator
from imagestore._migrate.annotations.read import parse_annotations, read_annotations
from imagestore._migrate.commit.columns import column_losses
from imagestore._migrate.commit.target import Target
from imagestore._migrate.common.options import Options, format_flags, parse_sizes
from imagestore._migrate.common.report import Report
from imagestore._migrate.decode.label_files import labels_from_values, read_label_files
from imagestore._migrate.find.sources import find_sources
from imagestore._migrate.pair.fields import pair_fields, parse_fields
from imagestore._migrate.run import SourceCheck, migrate_files, migrate_objects
from imagestore._storage.paths import local_path
from imagestore._store import ImageStore, selection_of
from imagestore._write.distributed.workers import Workers

if TYPE_CHECKING:
    from distributed import Client


def migrate_and_report(
    sources: Any,
    path: str | os.PathLike[str],
    *,
    labels: object = None,
    label_files: Sequence[str] = (),
    annotations: object = None,
    fields: object = None,
    tile: object = None,
    compression: str | None = None,
    backend: str | None = None,
    dry_run: bool = False,
    workers: int | None = None,
    client: "Client | str | None" = None,
    **decoding: Any,
) -> tuple[ImageStore | None, Report]:
    """Do what `migrate` does, and return the store (None for a dry run) with the report."""
    root, location = local_path(path), os.fspath(path)
    if _is_path(labels):
        label_files = [os.fspath(labels)]
        labels = None
    options = Options(sibling_labels=labels is None and not label_files, **decoding).validate()
    paths, objects = _paths_or_objects(sources)
    field_values, annotation_arguments = parse_fields(fields), parse_annotations(annotations)
    storage = {"tile": tile, "compression": compression, "backend": backend}
    flags = format_flags(**decoding, **storage, dry_run=dry_run, workers=workers)
    flags += [word for argument in annotation_arguments for word in ("--annotations", argument)]
    command = Command(sources=[*map(os.fspath, paths or ["SOURCE"])], store=location, flags=flags, fields=field_values)
    try:
        label_tables = [table for name in label_files for table in read_label_files(os.path.expanduser(name), options)]
    except (SourceError, PathNotFoundError):
        check_not_annotations(label_files, command)
        raise
    command = command._replace(flags=flags + [word for name in label_files for word in ("--labels", name)])
    exclude = [table.path for table in label_tables]
    if labels is not None:
        label_tables.append(labels_from_values(labels))
    given = read_annotations(annotation_arguments, options, store=str(root)) if annotation_arguments else None
    if given:
        exclude += given.taken
        options = replace(options, objects_column=given.column.name if given.column else None)
    walk = None if paths is None else find_sources(paths, store=str(root), exclude=exclude)
    if walk is None and (workers is not None or client is not None):
        raise BadValueError(
            "Workers read files, and these sources are Python objects. Leave workers and client out; "
            "for a Dask array, use store.append(array)."
        )
    pairing = pair_fields(walk, field_values, str(root), skip_errors=options.skip_errors)
    options = replace(options, fields=tuple(pairing.keys.items()))
    if walk is not None and len(pairing.keys) < len(field_values):
        walk = pairing
    unasked = UnaskedAnnotations(command, skip_errors=options.skip_errors)
    # Workers start before the store is locked. Otherwise a script that runs again in each worker would wait for its
    # own lock.
    with _start_workers(workers, client) as running:
        target = Target(
            location,
            backend=backend,
            tile=tile,
            compression=compression,
            is_dry_run=dry_run,
            is_resumable=walk is not None,
            extra_fields=list(field_values),
        )
        try:
            with target.resources:
                annotator = Annotator(given, target, options) if given else None
                if walk is None:
                    report = migrate_objects(objects, target, options, label_tables, annotator)
                else:
                    checks: list[SourceCheck] = [] if given else [unasked]
                    if options.images != "*":  # This goes first, since its command takes the annotations too.
                        checks.insert(0, UnpairedMasks(walk, target, command, unasked))
                    report = migrate_files(walk, paths or [], checks, target, options, label_tables, running, annotator)
                    report.skipped += pairing.unpaired_lines()
            if target.store is not None:
                stored = selection_of(target.store).snapshot.index.schema.names[1:]
                report.columns = list(dict.fromkeys(stored + report.columns))
                report.left_out.add("columns", column_losses(target.store))
        except BaseException:
            if target.store is not None:
                target.store.close()
            raise
    if not dry_run:
        return target.store, report
    if target.store is not None:
        target.store.close()
    return None, report


def _start_workers(
    workers: int | None, client: "Client | str | None"
) -> contextlib.AbstractContextManager[Workers | None]:
    if workers is not None and client is not None:
        raise BadValueError("Give --workers for processes on this machine or --scheduler for a cluster, not both.")
    if client is not None:
        from imagestore._write.distributed.cluster import ClusterWorkers

        return contextlib.closing(ClusterWorkers(client))
    if count := parse_sizes("--workers", workers, (1,), "8"):
        from imagestore._write.distributed.processes import ProcessWorkers

        return contextlib.closing(ProcessWorkers(*count))
    return contextlib.nullcontext()


def _is_path(value: object) -> TypeGuard[str | os.PathLike[str]]:
    """A string with a NUL in it is no path: Python 2 pickles give an image file's bytes as such strings."""
    return isinstance(value, os.PathLike) or (isinstance(value, str) and "\0" not in value)


def _paths_or_objects(sources: Any) -> tuple[list[Any] | None, Iterable[object]]:
    """Return (paths, ()) if the sources name files, and (None, objects) if they are in memory."""
    if _is_path(sources):
        return [sources], ()
    is_one_value = isinstance(sources, Mapping | bytes) or hasattr(sources, "shape") or hasattr(sources, "getbands")
    if is_one_value:
        return None, [sources]
    try:
        items = iter(sorted(sources) if isinstance(sources, set | frozenset) else sources)
    except TypeError:
        raise BadTypeError(f"sources must be paths, images or an iterable of either, not {sources!r:.60}.") from None
    for first in items:
        if _is_path(first) and not (isinstance(sources, tuple) and not all(map(_is_path, sources))):
            paths = [first, *items]
            if not all(map(_is_path, paths)):
                raise BadTypeError("sources mixes paths and other objects. Migrate them in two calls.")
            return paths, ()
        return None, [sources] if isinstance(sources, list | tuple) else chain([first], items)
    return [], ()
