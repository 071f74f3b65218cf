"""Decodes the sources again, as they were migrated, and compares every pixel, or byte, and label."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain

from imagestore._base.errors import MissingExtraError, SourceError
from imagestore._base.progress import progress_bar
from imagestore._base.text import format_count
from imagestore._format.field import MAIN_FIELD
from imagestore._migrate.commit.columns import column_losses
from imagestore._migrate.commit.compare import differing_ids
from imagestore._migrate.commit.folder_labels import folder_rule
from imagestore._migrate.commit.migrated import Difference, MigratedImages
from imagestore._migrate.commit.target import compressions_of, migration_of, source_table_of
from imagestore._migrate.common.folder_rule import FolderRule, Folders
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Findings, Source
from imagestore._migrate.decode.source import DecodedSource, decode_sources
from imagestore._migrate.decode.survey import survey_sources
from imagestore._migrate.find.source_table import SourceStatus, SourceTable
from imagestore._migrate.find.sources import escape_path, find_sources
from imagestore._migrate.pair.doubtful_masks import DoubtfulMasks
from imagestore._migrate.pair.recorded import RecordedPairs
from imagestore._migrate.verify.annotations import AnnotationCheck
from imagestore._migrate.verify.comparison import Comparison
from imagestore._migrate.verify.labels import LabelFiles
from imagestore._store import ImageStore, selection_of


def compare(
    store_path: str | os.PathLike[str],
    sources: Sequence[str | os.PathLike[str]],
    *,
    trust: bool = False,
    follow_links: bool,
) -> Comparison:
    """Compare a store with the files, folders or patterns that it was migrated from."""
    given = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    result = Comparison()
    with ImageStore.open(store_path, follow_links=follow_links) as store, progress_bar("Comparing") as bar:
        location = os.path.expanduser(store_path)
        annotations = AnnotationCheck(store, location, find_sources(given, store=location)())
        walk = find_sources(given, store=location, exclude=annotations.files)
        source_table = source_table_of(store)
        migrated, migration = MigratedImages(store, source_table), migration_of(store)
        last_options = Options.from_json(migration.get("options", "{}"), trust=trust)
        is_known = source_table.has_sources_in
        pairs = RecordedPairs(source_table_of(store), walk(is_known=is_known))
        survey = survey_sources(pairs.pair(walk(is_known=is_known)), given, last_options)
        folder_findings = Findings()
        rule = folder_rule(survey, store, folder_findings, stored_only=True)
        result.add_findings("folders", folder_findings)
        result.left_out.add("columns", column_losses(store))
        label_files = LabelFiles(store, survey.metadata, trust=trust)
        compressions = compressions_of(store)
        result.compression = compressions[MAIN_FIELD]
        doubtful = DoubtfulMasks()
        waiting: deque[SourceStatus] = deque()

        @lru_cache
        def options_of(text: str) -> Options:
            return replace(Options.from_json(text, trust=trust), folders=rule).with_compressions(compressions)

        def sources_to_compare() -> Iterator[tuple[Source, Options]]:
            for status in source_table.match(pairs.pair(walk(result.add_findings, is_known=is_known))):
                if label_files.claim(status):
                    continue
                if status.entry is not None:
                    options = options_of(status.entry.options)
                    if options.images != "*":
                        doubtful.add(status.source)
                    waiting.append(status)
                    yield status.source, options
                else:
                    result.never_migrated.append(status.source.path)

        only_in_folders: dict[str, Difference] = {}  # The folders give these columns, and the store lacks them.
        for _, start in decode_sources(sources_to_compare()):
            status = waiting.popleft()
            try:
                batches, findings = start()
                decoded = annotations.watch(status.source, batches), findings
                count = _compare_source(status, decoded, migrated, result, only_in_folders)
                label_files.add_decoded(status.source, findings, count)
                bar.update(count)
            except (SourceError, MissingExtraError) as error:
                is_done = status.entry is not None and status.entry.is_done
                (result.mismatching if is_done else result.never_migrated).append(str(error))
        _report_folder_columns(only_in_folders, rule, survey.tree, result)
        doubtful.report(result.add_findings)
        result.has_unlisted_fields = pairs.has_unseen_companions
        result.never_migrated = pairs.explain(result.never_migrated)
        for outcome in chain(label_files.compare(), annotations.compare()):
            (result.label_files if outcome.is_compared else result.other_label_files).append(outcome.path)
            result.mismatching += [outcome.mismatch] if outcome.mismatch else []
            result.add_findings(outcome.path, outcome.findings)
        for path in pairs.orphans():
            if path not in result.label_files:
                result.left_out.add(path, ["this file, which lies among a field's files and has no image"])
        _report_unmatched(source_table, given, result)
    return result


def _compare_source(
    status: SourceStatus,
    decoded: DecodedSource,
    migrated: MigratedImages,
    result: Comparison,
    only_in_folders: dict[str, Difference],
) -> int:
    """Compare one source with the store, add the outcome to `result`, and return how many images it gave."""
    source, entry = status.source, status.entry
    assert entry is not None
    batches, findings = decoded
    ids = migrated.ids_of(status.position)
    if len(ids) != entry.images:
        result.mismatching.append(
            f"{source.path}: gave {format_count(entry.images, 'image')}; the store has {len(ids):,}"
        )
        return 0
    count, differing = 0, []
    differences: dict[tuple[str, Difference], None] = {}
    for batch in batches:
        if lacking := batch.fields.keys() - selection_of(migrated.store).snapshot.manifest.fields.keys():
            result.mismatching.append(f"{source.paths}: the field {min(lacking)!r} has been renamed or dropped")
            return count
        batch_ids = ids[count : count + len(batch)]
        differing += differing_ids(migrated.store, batch_ids, batch)
        if len(batch_ids) == len(batch):
            for name, why in migrated.column_differences(status, batch_ids, batch).items():
                if why in (Difference.FOLDER_NOT_NAMED, Difference.FOLDER_NOT_STORED):
                    only_in_folders.setdefault(name, why)
                else:
                    differences[name, why] = None
        count += len(batch)
        del batch
    if differing:
        shown = ", ".join(map(repr, differing[:5])) + (", ..." if len(differing) > 5 else "")
        result.mismatching.append(f"{source.paths}: differs in {format_count(len(differing), 'image')} (id {shown})")
    elif count != len(ids):
        lines = result.mismatching if entry.is_done else result.never_migrated
        lines.append(f"{source.path}: has {format_count(count, 'image')}, and the store has {len(ids):,} from it")
    elif status.has_changed and findings.label_files and not count:
        result.mismatching.append(f"{source.path}: its labels were changed after they were migrated")
    elif relabelled := [name for name, why in differences if why is Difference.UNEXPLAINED]:
        result.mismatching.append(f"{source.path}: differs in the column {', '.join(map(repr, relabelled))}")
    else:
        result.images += count
        result.sources += 1
        for name, why in differences:
            findings.leave_out(why.value.format(name))
        if status.has_changed:
            findings.leave_out("whatever was changed in it, other than pixels and labels, after it was migrated")
    result.never_migrated += [f"{source.path}: {line}" for line in findings.skipped]
    findings.left_out += status.left_out()
    result.add_findings(source.name, findings)
    return count


def _report_folder_columns(
    lacking: dict[str, Difference], rule: FolderRule, tree: Iterable[Folders], result: Comparison
) -> None:
    for name, why in sorted(lacking.items()):
        values = set(map(rule.split if name == "split" else rule.label, tree))
        if len(values - {None}) > 1:  # One folder above all the images says nothing about any of them.
            result.left_out.add("folders", [why.value.format(name)])


def _report_unmatched(source_table: SourceTable, given: Sequence[str | os.PathLike[str]], result: Comparison) -> None:
    """Sort the store's sources that were not compared into those that are missing and those not asked about."""
    paths = (os.path.realpath(os.path.expanduser(path)) for path in given)
    folders = tuple(escape_path(os.path.join(path, "")) for path in paths if os.path.isdir(path))
    for entry in source_table.unmatched_entries():
        if entry.path.startswith(folders):
            result.missing.append(entry.path)
        else:
            result.others += 1
