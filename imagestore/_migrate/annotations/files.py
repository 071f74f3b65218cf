"""Finds the annotation files that an argument of `--annotations` leads to, and tells their formats."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from imagestore._migrate.annotations.coco import looks_like_coco
from imagestore._migrate.annotations.text import read_head
from imagestore._migrate.annotations.voc import looks_like_voc
from imagestore._migrate.annotations.yolo import YAML_SUFFIXES, looks_like_yolo, starts_with_box
from imagestore._migrate.common.vocabulary import ANY_SPLIT, MASK_WORD
from imagestore._migrate.find.ignored import is_readme
from imagestore._migrate.find.names import natural_key

SPLIT_FOLDER = re.compile(rf"({ANY_SPLIT})[-_]?\d*", re.IGNORECASE)

_CLASS_LIST = re.compile(r"(predefined_)?(class(es)?|labels|(class_?)?names)\.txt|.*\.(names|labels)", re.IGNORECASE)
_IMAGE_LIST = re.compile(rf"({ANY_SPLIT}|trainval)[-_]?\d*\.txt", re.IGNORECASE)
_NAMES_KEY = re.compile(r"""(^|\r|[{,] *)["']?names["']? *:""", re.MULTILINE)
_FILES_TO_SNIFF = 50


@dataclass
class AnnotationFiles:
    """Paths by format. `classes` are the files of YOLO's class names."""

    coco: list[str] = field(default_factory=list)
    yolo: list[str] = field(default_factory=list)
    voc: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)

    @property
    def with_objects(self) -> list[str]:
        return self.coco + self.yolo + self.voc


def sort_by_format(paths: Iterable[str], is_yolo: Callable[[str], bool] = looks_like_yolo) -> AnnotationFiles:
    """The annotation files among these. A folder's XML or text files count together, so a broken one is not missed."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    files = AnnotationFiles()
    for path in paths:
        suffix = os.path.splitext(path)[1].lower()
        if is_class_file(path):
            files.classes.append(path)
        elif suffix in (".json", ".xml", ".txt") and not _is_document_or_list(path):
            groups[os.path.dirname(path), suffix].append(path)
    all_empty = []
    for (_, suffix), group in groups.items():
        if suffix == ".json":
            files.coco += [path for path in group if looks_like_coco(read_head(path))]
        elif suffix == ".xml":
            files.voc += group if any(map(looks_like_voc, _heads(group))) else []
        elif heads := _heads(group):
            files.yolo += group if any(map(is_yolo, heads)) else []
        else:
            all_empty += group
    files.yolo += all_empty if files.yolo else []
    return files


def _is_document_or_list(path: str) -> bool:
    """Whether this is a README or a list of images. Its name cannot settle that, since train_1.jpg has train_1.txt."""
    name = os.path.basename(path)
    if not (is_readme(name) or _IMAGE_LIST.fullmatch(name)):
        return False
    head = read_head(path)
    return bool(head.strip()) and not starts_with_box(head)


def _heads(paths: list[str]) -> list[str]:
    """The starts of the first few files that are not blank."""
    heads = []
    for head in filter(str.strip, map(read_head, paths)):
        heads.append(head)
        if len(heads) == _FILES_TO_SNIFF:
            break
    return heads


def is_class_file(path: str) -> bool:
    if path.lower().endswith(YAML_SUFFIXES):
        return bool(_NAMES_KEY.search(read_head(path)))
    return bool(_CLASS_LIST.fullmatch(os.path.basename(path))) and not looks_like_yolo(read_head(path))


def class_files_near(folder: str) -> list[str]:
    """The nearest files of class names: in this folder of YOLO files, or above it as far as the data set's own."""
    for candidate in _folders_up(folder):
        try:
            names = sorted(os.listdir(candidate), key=natural_key)
        except OSError:
            break
        paths = (os.path.join(candidate, name) for name in names if not name.startswith("._"))
        if found := [path for path in paths if is_class_file(path) and os.path.isfile(path)]:
            return found
    return []


def _folders_up(folder: str) -> Iterator[str]:
    """The folder, and its parents for as long as they are reached from a folder such as labels/ or train/."""
    yield folder
    parent, name = os.path.split(folder)
    if MASK_WORD.search(name) or SPLIT_FOLDER.fullmatch(name) or name.startswith("obj"):
        yield from _folders_up(parent)
