"""Turns the arguments of `--annotations` into annotations, before any image is decoded."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from imagestore._base.errors import BadTypeError, BadValueError, PathNotFoundError, SourceError
from imagestore._migrate.annotations.coco import read_coco
from imagestore._migrate.annotations.files import AnnotationFiles, class_files_near, is_class_file, sort_by_format
from imagestore._migrate.annotations.hugging_face import ObjectsColumn
from imagestore._migrate.annotations.table import Annotations
from imagestore._migrate.annotations.voc import read_voc
from imagestore._migrate.annotations.yolo import YAML_SUFFIXES, Classes, read_classes, read_yolo
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Findings
from imagestore._migrate.find.sources import WILDCARD, absolute_path, find_sources, listed_path

_FILE_SUFFIXES = (".json", ".xml", ".txt", ".names", *YAML_SUFFIXES)
_FORMATS = "It takes COCO's JSON, a folder of YOLO's text or VOC's XML files, or the name of a column of objects."


@dataclass
class GivenAnnotations:
    """All that `--annotations` was given."""

    arguments: list[str]  # Paths are absolute here.
    locations: list[str]  # These are the arguments without the files of class names, or else the column's name.
    column: ObjectsColumn | None = None
    from_files: list[Annotations] = field(default_factory=list)
    taken: set[str] = field(default_factory=set)  # These files were read, so they are no sources.
    others: set[str] = field(default_factory=set)  # These lie in the folders that were given, and were not read.
    ignored: dict[str, Findings] = field(default_factory=dict)  # The walk passed over these paths there.


def parse_annotations(value: object) -> list[str]:
    """Check the `annotations` argument. Each path becomes absolute, and anything else is a column."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    arguments = []
    for item in [] if value is None else items:
        if not isinstance(item, str | os.PathLike) or item == "":
            raise BadTypeError(f"annotations is a path, a column's name or a list of paths, not {item!r:.60}.")
        path = os.path.expanduser(item)
        is_column = isinstance(item, str) and not (os.path.lexists(path) or _reads_as_path(path))
        if not (is_column or os.path.exists(path) or glob.glob(path, recursive=True)):
            raise PathNotFoundError(
                f"There is no file or folder {os.fspath(item)!r} for --annotations (looking from {os.getcwd()})."
            )
        arguments.append(path if is_column else listed_path(absolute_path(path)))
    if len(arguments) > 1 and not all(map(os.path.isabs, arguments)):
        column = next(argument for argument in arguments if not os.path.isabs(argument))
        raise BadValueError(f"There is no file or folder {column!r}, and a column must be the only --annotations.")
    return list(dict.fromkeys(arguments))


def _reads_as_path(text: str) -> bool:
    return "/" in text or os.sep in text or bool(WILDCARD.search(text)) or text.lower().endswith(_FILE_SUFFIXES)


def read_annotations(arguments: Sequence[str], options: Options, *, store: str) -> GivenAnnotations:
    """Read what `parse_annotations` returned."""
    if not os.path.isabs(arguments[0]):
        column = ObjectsColumn.parse(arguments[0])
        return GivenAnnotations(arguments=list(arguments), locations=[column.name], column=column)
    named_classes = [path for path in arguments if os.path.isfile(path) and _names_classes(path)]
    # A data set's YAML alone stands for its folder.
    locations = [path for path in arguments if path not in named_classes] or [*map(os.path.dirname, named_classes)]
    given = GivenAnnotations(arguments=list(arguments), locations=list(dict.fromkeys(locations)))
    for location in given.locations:
        files = _find_files(location, given, store)
        given.from_files += [read_coco(path, options.encoding) for path in files.coco]
        if files.voc:
            given.from_files.append(read_voc(location, files.voc, options))
        if files.yolo:
            classes = _read_class_files(named_classes or files.classes or _class_files_above(files), options, given)
            given.from_files.append(read_yolo(location, files.yolo, classes, options))
        given.taken.update(files.with_objects)
    given.others = given.others.union(named_classes) - given.taken
    return given


def _names_classes(path: str) -> bool:
    return path.lower().endswith(YAML_SUFFIXES) or is_class_file(path)


def _find_files(location: str, given: GivenAnnotations, store: str) -> AnnotationFiles:
    if os.path.isfile(location) and location.lower().endswith(".json"):
        return AnnotationFiles(coco=[location])
    paths = [source.path for source in find_sources([location], store=store)(given.ignored.__setitem__)]
    files = sort_by_format(path for path in paths if path not in given.taken)
    if not files.with_objects and given.taken.isdisjoint(paths):
        raise SourceError(f"{location}: holds no annotations that --annotations reads.", _FORMATS, flag="--annotations")
    given.others.update(paths)
    return files


def _class_files_above(files: AnnotationFiles) -> list[str]:
    return class_files_near(os.path.commonpath({os.path.dirname(path) for path in files.yolo}))


def _read_class_files(paths: list[str], options: Options, given: GivenAnnotations) -> Classes | None:
    """Read the files, which must agree. A YAML file comes first, since only that can describe keypoints."""
    paths = sorted(paths, key=lambda path: not path.lower().endswith(YAML_SUFFIXES))
    if not paths:
        return None
    first, *others = (read_classes(path, options.encoding) for path in paths)
    for other in others:
        if other.names != first.names:
            raise SourceError(
                f"{first.path} and {other.path} give the classes different names.",
                "Name the right one, as a further --annotations.",
                flag="--annotations",
            )
        first.findings.include(other.findings)
    given.taken.update(paths)
    return first
