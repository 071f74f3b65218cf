"""Notices masks and annotations that a run meets unasked, and says how to take them. Obvious ones stop the run."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain, count
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from imagestore._base.errors import ImageStoreError, SourceError
from imagestore._base.text import format_command
from imagestore._index.boxes import is_box_type
from imagestore._migrate.annotations.files import AnnotationFiles, sort_by_format
from imagestore._migrate.annotations.hugging_face import looks_like_objects
from imagestore._migrate.annotations.yolo import starts_with_box
from imagestore._migrate.commit.target import Target, source_table_of
from imagestore._migrate.common.columns import is_text
from imagestore._migrate.common.report import Report
from imagestore._migrate.common.types import Findings, Source
from imagestore._migrate.common.vocabulary import TEXT_FILE
from imagestore._migrate.find.ignored import is_readme
from imagestore._migrate.find.sources import OnUnclaimed, Walk, find_sources, is_picture_file
from imagestore._migrate.pair.doubtful_masks import DoubtfulMasks
from imagestore._migrate.pair.fields import pair_sources
from imagestore._migrate.pair.mask_names import may_be_mask
from imagestore._migrate.pair.obvious_masks import MaskFiles, find_masks
from imagestore._store import selection_of

_ROWS_TO_LOOK_AT = 100


class Command(NamedTuple):
    """The command that the user gave, or that is the same as the call."""

    sources: list[str]
    store: str
    flags: list[str]
    fields: Mapping[str, str | PurePath]

    def format(self, more: list[str]) -> str:
        """The command with these further words, as the system's shell reads it."""
        fields = [word for name, where in self.fields.items() for word in ("--field", f"{name}={where}")]
        return format_command(["imagestore", "migrate", *self.sources, self.store, *self.flags, *fields, *more])


class UnaskedAnnotations:
    """A `SourceCheck` that raises if there are annotations beside the image files.

    Each of them would stop the run later on, as a text file. With `skip_errors` they do not, so this only warns.
    """

    def __init__(self, command: Command, *, skip_errors: bool) -> None:
        self._command, self._skip_errors = command, skip_errors
        self._texts: dict[str, None] = {}
        self._has_pictures = False

    def add(self, source: Source) -> None:
        self._has_pictures = self._has_pictures or is_picture_file(source)
        if source.size >= 0 and TEXT_FILE.search(source.path):
            self._texts[source.path] = None

    def flags(self) -> list[str]:
        """The words that would take the annotations that have been met."""
        return _flags_for(sort_by_format(self._texts, starts_with_box))

    def report(self, on_unclaimed: OnUnclaimed) -> None:
        files = sort_by_format(self._texts, starts_with_box)
        if not self._has_pictures:
            files.yolo = []  # Such lines could be rows of pixels.
        if not files.with_objects:
            return
        path, words = files.with_objects[0], _flags_for(files)
        if self._skip_errors:
            warning = f"looks like annotations, which this takes: {self._command.format(words)}"
            on_unclaimed(path, Findings(warnings=[warning]))
            return
        known = {*files.with_objects, *files.classes}
        others = [text for text in self._texts if text not in known and _stops_a_run(text)]
        remarks = [f"--skip-errors leaves out the other text files, such as {others[0]}."] if others else []
        command = self._command.format(words + ["--skip-errors"] * bool(others))
        raise _annotations_error(path, command, remarks)


def _stops_a_run(text_file: str) -> bool:
    name = os.path.basename(text_file)
    return not is_readme(name) and "metadata." not in name


def check_not_annotations(label_files: Sequence[str], command: Command) -> None:
    """Raise if what --labels was given, and could not read, is annotations."""
    paths = []
    for given in map(os.path.expanduser, label_files):
        paths += [given] if os.path.isfile(given) else []
        paths += [os.path.join(top, name) for top, _, names in os.walk(given) for name in names]
    if (files := sort_by_format(paths, starts_with_box)).with_objects:
        raise _annotations_error(files.with_objects[0], command.format(_flags_for(files)), [])


def advise_on_objects_columns(target: Target, report: Report) -> None:
    """After a run without `--annotations`, say how a column of objects, which is kept as JSON, can become boxes."""
    if target.store is None:
        return
    index = selection_of(target.store).snapshot.index
    if any(is_box_type(column.type) for column in index.schema):
        return
    first_rows = np.arange(min(len(index), _ROWS_TO_LOOK_AT), dtype=np.int64)
    for column in index.schema:
        if is_text(column.type) and looks_like_objects(index.column(column.name, first_rows)):
            note = (
                f"kept as JSON text; to train on its boxes, migrate into a new store with --annotations {column.name}"
            )
            report.add_findings(f"the column {column.name!r}", Findings(notes=[note]))


def _annotations_error(path: str, command: str, remarks: list[str]) -> SourceError:
    lines = [f"{path} holds the boxes of objects. To keep them with their images:", f"  {command}", *remarks]
    return SourceError("\n".join(lines), flag="--annotations")


def _flags_for(files: AnnotationFiles) -> list[str]:
    """The flags for one format, since a data set in several has the same boxes in each."""
    # COCO's own folder also has captions and keypoints for the same images.
    values = [path for path in files.coco if os.path.basename(path).startswith("instances")] or files.coco
    if not values and (paths := files.voc or files.yolo):
        values = [os.path.commonpath({os.path.dirname(path) for path in paths})]
    return [word for value in values for word in ("--annotations", value)]


class UnpairedMasks:
    """A `SourceCheck` that raises if the sources hold obvious masks, and reports those that are in doubt.

    The command that it gives also takes whatever `annotations` has met.
    """

    def __init__(self, walk: Walk, target: Target, command: Command, annotations: UnaskedAnnotations) -> None:
        self._walk, self._target, self._command, self._annotations = walk, target, command, annotations
        self._is_suspect = False
        self._doubtful = DoubtfulMasks()

    def add(self, source: Source) -> None:
        self._is_suspect = self._is_suspect or may_be_mask(source.name)
        self._doubtful.add(source)

    def report(self, on_unclaimed: OnUnclaimed) -> None:
        masks = find_masks(self._walk()) if self._is_suspect else []
        if masks and not self._was_begun_so(masks):
            raise _masks_error(masks, self._command._replace(flags=self._command.flags + self._annotations.flags()))
        self._doubtful.report(on_unclaimed)

    def _was_begun_so(self, masks: list[MaskFiles]) -> bool:
        """Whether an earlier run began on this very tree without --field. It must be able to go on."""
        if self._target.extra_fields:
            return False
        table = source_table_of(self._target.store)
        if any(status.entry for status in table.match(file for each in masks for file in each.masks)):
            return True
        # Under other names, the images came from a run that was given their own folder.
        images = [file for each in masks for file in each.images]
        known = zip(images, table.match(images), strict=True)
        return any(status.entry and status.entry.name == file.name for file, status in known)


def _masks_error(found: list[MaskFiles], given: Command) -> SourceError:
    lines = [f"{found[0].masks[0].path} and files like it are the masks of other images. To keep each with its image:"]
    remarks = []
    for masks in found:
        command = _with_masks(given, masks)
        if [*map(os.path.realpath, command.sources)] != [*map(os.path.realpath, given.sources)]:
            remarks.append("That takes only the folders that it names.")
        must_skip = "--skip-errors" not in command.flags and _has_unpaired(command)
        if must_skip:
            remarks.append("Some files have no partner, and --skip-errors leaves those out.")
        lines.append("  " + command.format(["--skip-errors"] if must_skip else []))
    remarks.append('If they are not masks, pass --images "*" to take each file as an image of its own.')
    return SourceError("\n".join([*lines, *dict.fromkeys(remarks)]), flag="--field")


def _with_masks(given: Command, masks: MaskFiles) -> Command:
    """The command with a further field for each kind of mask. Fields that the user gave need the sources as given."""
    names = (name for name in chain(["mask"], (f"mask_{number}" for number in count(2))) if name not in given.fields)
    return given._replace(
        sources=given.sources if given.fields or not masks.sources else masks.sources,
        fields={**given.fields, **dict(zip(names, masks.fields, strict=False))},
    )


def _has_unpaired(command: Command) -> bool:
    try:
        walk = find_sources(command.sources, store=command.store)
        return bool(pair_sources(walk, command.fields, store=command.store).unpaired)
    except ImageStoreError:  # The command will say what else it needs.
        return False
