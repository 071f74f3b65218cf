"""One run of a migration: find the sources, decode the new ones, commit them, apply labels, and report."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Never, Protocol

from imagestore._base.errors import MissingExtraError, SourceError
from imagestore._base.progress import progress_bar
from imagestore._base.text import format_count
from imagestore._migrate.advice import advise_on_objects_columns
from imagestore._migrate.annotate import Annotator
from imagestore._migrate.commit.committer import Committer
from imagestore._migrate.commit.entries import refresh_entry, source_entry, with_findings
from imagestore._migrate.commit.folder_labels import folder_rule
from imagestore._migrate.commit.labels import apply_labels
from imagestore._migrate.commit.migrated import MigratedImages
from imagestore._migrate.commit.palettes import Palettes
from imagestore._migrate.commit.pixel_format import MixedModesError
from imagestore._migrate.commit.resume import ChangedError, Resume
from imagestore._migrate.commit.rows import RunImages
from imagestore._migrate.commit.target import ConcurrentMigrationError, Target, migration_of, source_table_of
from imagestore._migrate.common.errors import NoImagesError
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.report import Report
from imagestore._migrate.common.types import IN_MEMORY, MEMORY_SOURCE, DecodedBatch, Findings, Source
from imagestore._migrate.decode.sibling_labels import UsedLabelFiles
from imagestore._migrate.decode.source import decode_objects
from imagestore._migrate.decode.survey import survey_sources
from imagestore._migrate.decode.tasks import DecodeTask, FileTask, SmallFilesTask, decode_tasks
from imagestore._migrate.find.source_table import SourceEntry, SourceStatus
from imagestore._migrate.find.sources import OnUnclaimed, Walk
from imagestore._migrate.label.join import LabelTable
from imagestore._migrate.parallel import decode_tasks_on_workers
from imagestore._write.distributed.workers import Workers

if TYPE_CHECKING:
    from tqdm import tqdm


class _Decode(Protocol):
    """`decode_tasks`, or its twin that uses workers."""

    def __call__(
        self, files: Iterable[SourceStatus], options: Options, *, one_by_one: bool = False
    ) -> Iterator[DecodeTask]: ...


class SourceCheck(Protocol):
    """Sees each source during the survey. It then reports, or raises while nothing has been written yet."""

    def add(self, source: Source) -> None: ...

    def report(self, on_unclaimed: OnUnclaimed) -> None: ...


def migrate_files(
    walk: Walk,
    given: Sequence[str | os.PathLike[str]],
    checks: Sequence[SourceCheck],
    target: Target,
    options: Options,
    labels: Sequence[LabelTable],
    workers: Workers | None,
    annotator: Annotator | None,
) -> Report:
    if workers and not target.is_dry_run:
        target.open_spool(workers)
    decode: _Decode = partial(decode_tasks_on_workers, workers, target) if workers else decode_tasks
    new_run = partial(_Run, target, options, labels, annotator)
    try:
        return new_run().migrate_files(walk, given, checks, decode)
    except ConcurrentMigrationError:  # This run holds the store's lock by now, so this cannot happen twice.
        return new_run().migrate_files(walk, given, checks, decode)
    finally:
        if workers:
            workers.close()  # Closing them here also ends a commit that is waiting for them.


def migrate_objects(
    objects: Iterable[object],
    target: Target,
    options: Options,
    labels: Sequence[LabelTable],
    annotator: Annotator | None,
) -> Report:
    return _Run(target, options, labels, annotator).migrate_objects(objects)


class _Run:
    def __init__(
        self, target: Target, options: Options, labels: Sequence[LabelTable], annotator: Annotator | None
    ) -> None:
        if earlier := migration_of(target.store).get("options"):
            options = options.inherit(Options.from_json(earlier))
        options = options.with_compressions(target.compressions)
        options.check_compression()
        self._target, self._options = target, options
        self._label_tables, self._annotator = list(labels), annotator
        self._options_json = options.to_json()
        self._report = Report(
            store=target.location,
            is_dry_run=target.is_dry_run,
            is_from_files=target.is_resumable,
            is_compressed=bool(options.compression) and not options.keeps_files,
            keeps_files=options.keeps_files,
        )
        self._committer = Committer(target, options, self._report)
        self._source_table = source_table_of(target.store)
        self._migrated = None if target.store is None else MigratedImages(target.store, self._source_table)
        self._palettes = Palettes(target)
        self._images_before = 0 if target.store is None else len(target.store)
        self._source_paths: dict[str, str] = {}  # The tables of labels apply to these sources, in this order.
        self._used_label_files = UsedLabelFiles()
        if labels or annotator:
            self._committer.dry_run_columns = []

    def migrate_objects(self, objects: Iterable[object]) -> Report:
        findings = Findings()
        with progress_bar("Migrating") as bar:
            batches = _count_images(
                self._palettes.check(decode_objects(objects, self._options, findings), findings), bar
            )
            if self._annotator:
                batches = self._annotator.watch(IN_MEMORY, batches)
            self._committer.add_source(MEMORY_SOURCE, batches, make_entry=None)
        self._report.sources = 1
        self._report_findings(MEMORY_SOURCE, findings)
        self._source_paths[IN_MEMORY] = IN_MEMORY
        return self._finish()

    def migrate_files(
        self, walk: Walk, given: Sequence[str | os.PathLike[str]], checks: Sequence[SourceCheck], decode: _Decode
    ) -> Report:
        is_known = self._source_table.has_sources_in
        with progress_bar("Migrating", unit="B") as bar:
            checked = self._check(walk(is_known=is_known), checks)
            survey = survey_sources(checked, given, self._options, self._is_migrated())
            findings = Findings()
            self._options = replace(self._options, folders=folder_rule(survey, self._target.store, findings))
            self._report.add_findings("folders", findings)
            if survey.metadata:
                self._label_tables[:0] = survey.metadata.values()
                self._committer.dry_run_columns = []
            bar.total = survey.size
            found = walk(self._report.add_findings, is_known=is_known)
            sources = (source for source in found if source.path not in survey.metadata)
            self._add_files(self._files_to_decode(sources, bar), decode, bar)
        return self._finish()

    def _check(self, sources: Iterator[Source], checks: Sequence[SourceCheck]) -> Iterator[Source]:
        for source in sources:
            for check in checks:
                check.add(source)
            yield source
        for check in checks:
            check.report(self._report.add_findings)

    def _is_migrated(self) -> Callable[[Source], bool]:
        table = source_table_of(self._target.store)  # Matching marks the entries, so this needs a table of its own.
        return lambda source: all(status.entry and status.entry.is_done for status in table.match([source]))

    def _files_to_decode(self, sources: Iterator[Source], bar: "tqdm[Never]") -> Iterator[SourceStatus]:
        """The sources that are new or unfinished. The others go straight into the report."""
        for status in self._source_table.match(sources):
            if self._label_tables or self._annotator:
                self._source_paths[status.source.name] = status.source.path
            if self._annotator:
                self._annotator.add_source(status)
            entry = status.entry
            if entry and not _needs_decoding(status, entry):
                self._report_earlier(status, entry)
                bar.update(status.source.size)
            elif entry and entry.images:
                assert self._migrated
                resume = Resume(
                    store=self._migrated.store,
                    ids=self._migrated.ids_of(status.position),
                    committed=entry.images,
                    has_changed=status.has_changed,
                )
                yield status._replace(resume=resume)
            else:
                yield status

    def _add_files(self, files: Iterable[SourceStatus], decode: _Decode, bar: "tqdm[Never]") -> None:
        for task in decode(files, self._options):
            if isinstance(task, FileTask):
                try:
                    self._add_file(task, bar)
                except (SourceError, MissingExtraError, MixedModesError) as error:
                    self._skip_or_stop(error)
                bar.update(max(task.status.source.size, 0))
            elif not self._try_add_small_files(task, bar):
                # Decode them separately, so that each error names its own file.
                self._add_files(task.files, partial(decode, one_by_one=True), bar)

    def _try_add_small_files(self, task: SmallFilesTask, bar: "tqdm[Never]") -> bool:
        sources = [status.source for status in task.files]
        entries = [
            source_entry(source, self._options_json, checksum=checksum, images=1, is_done=True)
            for source, checksum in zip(sources, task.decoded.checksums, strict=True)
        ]
        try:
            self._committer.add_small_files(sources[0], task.decoded.batch, entries)
        except (SourceError, MixedModesError):
            return False
        self._report.sources += len(sources)
        self._report.notes.add(sources[0].name, task.decoded.notes, times=len(sources))
        bar.update(sum(source.size for source in sources))
        return True

    def _add_file(self, task: FileTask, bar: "tqdm[Never]") -> None:
        status, source = task.status, task.status.source
        batches, findings = task.start()
        batches = self._palettes.check(batches, findings)
        if self._annotator:
            batches = self._annotator.watch(source.name, batches)
        committed = status.entry.images if status.entry else 0
        if not bar.disable:
            batches = _show_image_count(batches, bar, self._report)

        def make_entry(added: int, is_done: bool) -> SourceEntry:
            if status.has_changed and findings.label_files and not committed and not added:
                raise ChangedError  # This is a file of labels, and the images beside it keep the old ones.
            self._used_label_files.add(source, findings.labels_from)
            for name in findings.label_files if is_done else ():
                if not self._used_label_files.has(os.path.dirname(source.path), name):
                    findings.leave_out(f"the labels in {name}, which no images were given (see --labels)")
            entry = source_entry(
                source, self._options_json, checksum=findings.checksum, images=committed + added, is_done=is_done
            )
            return with_findings(entry, findings)

        try:
            self._committer.add_source(source, batches, make_entry)
        except ChangedError:
            self._report.changed.append(source.paths)
            return
        self._report.sources += 1
        findings.notes += [f"its labels came from {name}" for name in findings.labels_from]
        self._report_findings(source, findings)

    def _report_earlier(self, status: SourceStatus, entry: SourceEntry) -> None:
        """Report a source that an earlier run finished."""
        source = status.source
        if status.has_changed:
            self._report.changed.append(source.paths)
            return
        self._report.earlier += 1
        self._used_label_files.add(source, entry.labels_from.splitlines())
        if entry.excepted is None:
            self._report.unaccounted += 1
        else:
            self._report.excepted.update(entry.excepted.splitlines())
        if (left_out := status.left_out()) or entry.skipped:
            self._report_findings(source, Findings(left_out=left_out, skipped=entry.skipped.splitlines()))
        if (refreshed := refresh_entry(entry, source)) != entry:
            self._committer.add_entry(refreshed)

    def _report_findings(self, source: Source, findings: Findings) -> None:
        self._report.add_findings(source.name, findings)
        prefix = "" if source is MEMORY_SOURCE else f"{source.path}: "
        self._report.skipped += [prefix + line for line in findings.skipped]

    def _skip_or_stop(self, error: SourceError | MissingExtraError | MixedModesError) -> None:
        """Note the error under --skip-errors. Otherwise commit what came before it, and raise it with advice."""
        can_skip = not isinstance(error, MixedModesError)
        if can_skip and self._options.skip_errors:
            self._report.skipped.append(str(error))
            return
        if can_skip or self._committer.has_images:  # While the store is empty, the user can still choose any --mode.
            self._committer.commit()
        lines = [str(error)]
        store = None if self._target.is_dry_run else self._target.store
        if store is not None:
            kept = format_count(len(store), "image")
            lines.append(f"{self._report.store} keeps its {kept}; the same command resumes.")
        # If the very first source needs a flag, the others probably do too, and skipping them all would not help.
        is_first = store is None and not self._report.images
        needs_flag = isinstance(error, SourceError) and error.flag
        if can_skip and not (is_first and needs_flag):
            lines.append("Pass --skip-errors to carry on past such files.")
        raise type(error)("\n".join(lines)) from error.__cause__

    def _finish(self) -> Report:
        self._committer.commit()
        report = self._report
        if not (report.images or report.earlier or report.changed or self._images_before):
            reasons = [*report.skipped, *report.notes.lines(), *report.left_out.lines()]
            heading = "The sources hold no images that can be read" + (":" if reasons else ".")
            raise NoImagesError("\n  ".join([heading, *reasons]))
        report.total = self._images_before + report.images
        report.image_bytes = self._committer.size.stored
        if not (self._images_before or self._options.resizes):
            report.bytes_as_files = self._committer.size.as_files or 0
        report.shape_and_dtype = self._committer.describe_images()
        images = RunImages(self._source_paths, self._images_before, self._committer.dry_run_columns or [])
        if self._label_tables:
            apply_labels(self._label_tables, images, self._target, report)
        if self._annotator:
            self._annotator.finish(images, report, self._options, [labels.path for labels in self._label_tables])
        elif not self._images_before:
            advise_on_objects_columns(self._target, report)
        return report


def _needs_decoding(status: SourceStatus, entry: SourceEntry) -> bool:
    """A finished source is decoded again only if it has changed and had given no images."""
    return not entry.is_done or (status.has_changed and not entry.images)


def _show_image_count(batches: Iterator[DecodedBatch], bar: "tqdm[Never]", report: Report) -> Iterator[DecodedBatch]:
    """The bar advances only when a file ends, so this count is what shows progress within a large file."""
    for batch in batches:
        bar.set_postfix_str(format_count(report.images, "image"), refresh=False)
        bar.miniters = 0
        bar.update(0)
        yield batch


def _count_images(batches: Iterator[DecodedBatch], bar: "tqdm[Never]") -> Iterator[DecodedBatch]:
    for batch in batches:
        bar.update(len(batch))
        yield batch
