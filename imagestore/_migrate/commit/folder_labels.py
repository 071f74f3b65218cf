"""Fits the rule for a tree of folders to the labels that the store has, so that a class never gets a second label."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from imagestore._index.table import Index
from imagestore._migrate.common import columns
from imagestore._migrate.common.folder_rule import (
    FolderRule,
    Folders,
    Role,
    is_from_folders,
    member_folders,
    rule_for_tree,
)
from imagestore._migrate.common.inventory import list_names
from imagestore._migrate.common.types import Findings
from imagestore._migrate.decode.survey import Survey
from imagestore._store import ImageStore, selection_of
from imagestore._write.transaction import Transaction

_ROWS_PER_PASS = 1 << 16


class _Stored(NamedTuple):
    """The label and the split that the images of one folder got from its path."""

    label: str | None
    split: str | None
    has_other_label: bool  # Some have a label that did not come from the path.


def folder_rule(
    survey: Survey, store: ImageStore | None, findings: Findings, *, stored_only: bool = False
) -> FolderRule:
    """The rule that labels the surveyed sources. What the store has for a folder or a class stays as it is.

    With `stored_only`, folders that the store has no images from, such as those of masks, are not part of the tree.
    """
    column = "folder" if any("label" in table.headers for table in survey.metadata.values()) else "label"
    if not any(survey.tree):
        return FolderRule(column=column)
    stored = {} if store is None else _stored_folders(selection_of(store).snapshot.index)
    matches = _match_folders(survey.tree, stored)
    if stored_only:
        survey = replace(survey, tree={folders: survey.tree[folders] for folders in matches})
    # The store's other folders belong to the tree too, though their files may have been deleted since.
    others = {
        folders: folders
        for folders in stored.keys() - matches.values()
        if stored[folders].label or stored[folders].split
    }
    rule = best = rule_for_tree([*survey.tree, *others], survey.roots, survey.image_folders or ())
    if any(_was_judged_by_name(folders, stored[folders], best) for folders in stored.keys() & survey.tree.keys()):
        rule = FolderRule()
    kept: dict[Folders, str] = {}
    for folders, known in (others | matches).items():
        label, classes = stored[known].label, rule.named(folders, Role.CLASS)
        if label and classes and label != rule.label(folders):
            kept[classes] = label
    rule = replace(rule, kept_labels=kept, column=column)
    _report_merged(
        [folders for folders in survey.tree if matches.get(folders, folders) == folders], rule, best, findings
    )
    _note_decisions(survey, rule, findings)
    return rule


def move_folder_labels(transaction: Transaction, new_labels: list[tuple[pa.Array, pa.DataType]]) -> None:
    """Put into `folder` the classes that a run without --labels put into `label`, as a run with it would have.

    `new_labels` has the ids and the type of each table that is about to write the column `label`.
    """
    index = transaction.index
    texts = {field.name for field in index.schema if columns.is_text(field.type)}
    if "label" not in texts or ("folder" in index.schema.names) != ("folder" in texts):
        return
    if not (new_labels or "folder" in texts):
        return
    stored = _stored_folders(index).values()
    if any(folder.has_other_label for folder in stored) or not any(folder.label for folder in stored):
        return
    ids, labels = (index.chunks(name).combine_chunks() for name in ("id", "label"))
    folders = index.chunks("folder").combine_chunks() if "folder" in texts else pa.nulls(len(ids), labels.type)
    if not (merged := pc.coalesce(folders, labels)).equals(folders):
        transaction.update(ids, {"folder": merged}, avoid_deltas=True)
    if not new_labels:  # Programs that read the classes from `label` still find them there.
        if not (merged := pc.coalesce(labels, folders)).equals(labels):
            transaction.update(ids, {"label": merged}, avoid_deltas=True)
    elif not columns.is_text(data_type := new_labels[0][1]):
        relabelled = pa.concat_arrays([each.cast(ids.type) for each, _ in new_labels])
        # A table that gives only some images another numbered class corrects the labels, so the others stay.
        is_correction = pc.all(pc.utf8_is_decimal(labels)).as_py() and len(relabelled.unique()) < len(ids)
        if not is_correction and pa.types.is_primitive(data_type):
            transaction.update(ids, {"label": pa.nulls(len(ids), labels.type)}, avoid_deltas=True)
            transaction.cast_column("label", data_type)


def _stored_folders(index: Index) -> dict[Folders, _Stored]:
    """The folders that the store has images from, as the columns `source` and `key` name them."""
    texts = {field.name for field in index.schema if columns.is_text(field.type)}
    names = [name for name in ("source", "key", "folder", "label", "split") if name in texts]
    stored: dict[Folders, _Stored] = {}
    for start in range(0, len(index) if "source" in names else 0, _ROWS_PER_PASS):
        part = {name: index.chunks(name).slice(start, _ROWS_PER_PASS) for name in names}
        for name in {"source", "key"} & part.keys():
            part[name] = pc.replace_substring_regex(part[name], "[^/]+$", "")
        for row in pa.table(part).group_by(names, use_threads=False).aggregate([]).to_pylist():
            member = row.get("key") if row.get("key") != row["source"] else None  # A key may repeat the file's name.
            folders = (*(row["source"] or "").split("/")[:-1], *member_folders(member or ""))
            folder, label, split = (
                value if value and is_from_folders(value, folders) else None
                for value in map(row.get, ("folder", "label", "split"))
            )
            earlier = stored.get(folders, _Stored(label=None, split=None, has_other_label=False))
            stored[folders] = _Stored(
                label=earlier.label or folder or label,
                split=earlier.split or split,
                has_other_label=earlier.has_other_label or (bool(row.get("label")) and not label),
            )
    return stored


def _match_folders(tree: dict[Folders, Folders], stored: dict[Folders, _Stored]) -> dict[Folders, Folders]:
    """The store's path for each folder that it knows. An earlier run may have been given a higher or a lower folder."""
    matches = {}
    for folders, absolute in tree.items():
        for tail in (absolute[start:] for start in range(len(absolute))):
            if tail in stored and (tail == folders or tail not in tree):
                matches[folders] = tail
                break
    return matches


def _was_judged_by_name(folders: Folders, stored: _Stored, best: FolderRule) -> bool:
    """Whether the store took these folders by their names alone, as release 0.1 did, and the tree says otherwise."""
    by_name = FolderRule()
    if stored.split != by_name.split(folders) or stored.label not in (None, by_name.label(folders)):
        return False
    is_missing_for_a_reason = stored.label is None and (stored.has_other_label or by_name.label(folders) is not None)
    has_best_label = is_missing_for_a_reason or stored.label == replace(best, depth=1).label(folders)
    return stored.split != best.split(folders) or not has_best_label


def _report_merged(tree: list[Folders], rule: FolderRule, best: FolderRule, findings: Findings) -> None:
    """Report the classes that `best`, the rule for a new store, tells apart and that `rule` does not."""
    classes: dict[str | None, dict[str, None]] = defaultdict(dict)
    for folders in tree:
        if label := best.label(folders):
            classes[rule.label(folders)][label] = None
    unlabelled = classes.pop(None, {})
    merged = [name for names in classes.values() if len(names) > 1 for name in names]
    for names, given in ((list(unlabelled), "no label"), (merged, "the same label as another class")):
        if names:
            findings.leave_out(
                f"the class of the images in {list_names(names, len(names))}, to which the store began by giving "
                f"{given} (a new store would tell them apart)"
            )


def _note_decisions(survey: Survey, rule: FolderRule, findings: Findings) -> None:
    for role, meaning in ((Role.CLASS, "classes, not splits"), (Role.SPLIT, "splits, not classes")):
        if names := sorted({folders[-1] for folders, its_role in rule.roles.items() if its_role is role}):
            findings.note(f"by what lies beside them, these were taken for {meaning}: {list_names(names, len(names))}")
    if example := next((label for label in map(rule.label, survey.tree) if label and "/" in label), None):
        findings.note(f"class folders in different places share a name, so labels are paths, such as {example!r}")
    first_with_label: dict[str, Folders] = {}
    for folders in survey.tree:
        if (label := rule.label(folders)) and not rule.split(folders):
            first = first_with_label.setdefault(label, folders)
            if first != folders:
                merged = f"folders of one name were taken for one class, as {'/'.join(first)} and {'/'.join(folders)}"
                if survey.roots:
                    findings.warn(f"{merged}; if they are two classes, migrate their common folder into a new store")
                else:
                    findings.note(merged)
                return
