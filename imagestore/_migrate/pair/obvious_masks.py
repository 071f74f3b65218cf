"""Finds the masks that names leave no doubt about, and the arguments that pair them with their images.

Equal names alone prove nothing, since cat/1.png and dog/1.png are two classes, and so are mask/1.png and no_mask/1.png.
The one side must be named for masks, and the other for images or for a split.
"""

import contextlib
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from imagestore._migrate.common.folder_rule import Folders
from imagestore._migrate.common.types import Source
from imagestore._migrate.common.vocabulary import ANY_SPLIT, IMAGE_WORD, MAYBE_IMAGE_WORD
from imagestore._migrate.find.sources import is_picture_file
from imagestore._migrate.pair.fields import pattern_under
from imagestore._migrate.pair.mask_names import FACE_CLASS, MASK_SUFFIX, is_mask_folder
from imagestore._migrate.pair.match import RelativeName, match_names, relative_name, suffixes_of

_SPLIT = re.compile(ANY_SPLIT, re.I)
_UNDER_TWO_AXES = re.compile(rb"'shape': \((\d+,)?\)")


class MaskFiles(NamedTuple):
    """Masks among the sources, and the arguments that pair them with their images."""

    masks: list[Source]
    images: list[Source]
    sources: list[str]  # These folders or patterns name the images. With none, the sources stay as they were given.
    fields: list[str]  # Each is a folder or a pattern.


class _Match(NamedTuple):
    images: Folders
    masks: Folders
    suffixes: tuple[str, ...]  # These tell several masks of one image apart.
    pairs: int


def find_masks(sources: Iterable[Source]) -> list[MaskFiles]:
    """The obvious masks among the sources, once for each kind of image folder."""
    if not (files := list(filter(_is_one_image, sources))):
        return []
    return list(_in_folders(files)) or list(_beside_images(files))


def _is_one_image(source: Source) -> bool:
    is_array = source.name.endswith(".npy") and "label" not in source.name.lower()
    return is_picture_file(source) or (is_array and not _is_number_or_vector(source))


def _is_number_or_vector(source: Source) -> bool:
    """Whether the header of a .npy file shows fewer than two axes. An archive's member has no size, and is not read."""
    with contextlib.suppress(OSError):
        if source.size > 0:
            with open(source.path, "rb") as file:
                return bool(_UNDER_TWO_AXES.search(file.read(128)))
    return False


def _deepest(folders: Folders, is_wanted: Callable[[str], object]) -> Folders:
    """The path to the last of these folders that is wanted."""
    return next((folders[:end] for end in range(len(folders), 0, -1) if is_wanted(folders[end - 1])), ())


def _sort_into_folders(files: list[Source]) -> tuple[dict[Folders, list[Source]], dict[Folders, list[Source]]]:
    """The files under each folder that is named for images, and under each that is named for masks."""
    by_folder: dict[Folders, list[Source]] = defaultdict(list)
    for file in files:
        by_folder[tuple(file.name.split("/")[:-1])].append(file)
    images: dict[Folders, list[Source]] = defaultdict(list)
    maybe_images: dict[Folders, list[Source]] = defaultdict(list)
    masks: dict[Folders, list[Source]] = defaultdict(list)
    parents_of_classes = set()
    for folders, inside in by_folder.items():
        if path := _deepest(folders, lambda name: is_mask_folder(name) or IMAGE_WORD.search(name)):
            (masks if is_mask_folder(path[-1]) else images)[path] += inside
        elif not folders or _SPLIT.fullmatch(folders[-1]) or MAYBE_IMAGE_WORD.search(folders[-1]):
            maybe_images[folders] += inside
        else:
            parents_of_classes.add(folders[:-1])
    parents_of_faces = {path[:-1] for folders in by_folder if (path := _deepest(folders, FACE_CLASS.search))}
    masks = {path: each for path, each in masks.items() if path[:-1] not in parents_of_faces}
    # Beside cat/ and dog/, the folders photo/, train/ and mask/ are classes too.
    return images | {path: each for path, each in maybe_images.items() if path[:-1] not in parents_of_classes}, masks


def _in_folders(files: list[Source]) -> Iterator[MaskFiles]:
    """Masks in folders of their own. Each such folder is matched with the nearest folders of images."""
    images, masks = _sort_into_folders(files)
    below: dict[Folders, list[Folders]] = defaultdict(list)  # These folders of images lie under each folder.
    for path in images:
        for end in range(len(path) + 1):
            below[path[:end]].append(path)
    # Folders such as train/masks/ and val/masks/ share a pattern, and masks of the same images share a command.
    commands: dict[object, dict[object, list[_Match]]] = defaultdict(lambda: defaultdict(list))
    for path in masks:
        nearest = next((below[path[:end]] for end in range(len(path) - 1, -1, -1) if path[:end] in below), [])
        candidates = [_match(each, images[each], path, masks[path]) for each in _of_same_split(nearest, path)]
        if best := max(filter(None, candidates), key=lambda match: match.pairs, default=None):
            commands[_kind_of(best.images)][_kind_of(path)].append(best)
    root = _root_of(files[0])
    for kinds in commands.values():
        image_paths = list(dict.fromkeys(match.images for matches in kinds.values() for match in matches))
        # A pattern for train/ and val/ would match their masks too.
        is_one_name = len({path[-1:] for path in image_paths}) == 1
        groups = [image_paths] if is_one_name else [[path] for path in image_paths]
        fields = []
        for matches in kinds.values():
            folder = _pattern(root, [match.masks for match in matches])
            fields += [pattern_under(folder, f"*{suffix}.*") for suffix in matches[0].suffixes] or [folder]
        yield MaskFiles(
            masks=[file for matches in kinds.values() for match in matches for file in masks[match.masks]],
            images=[file for path in image_paths for file in images[path]],
            sources=[_pattern(root, paths) for paths in groups],
            fields=fields,
        )


def _kind_of(path: Folders) -> tuple[int, Folders]:
    """What a folder has in common with its like in other splits."""
    return len(path), tuple(_SPLIT.sub("*", name) for name in path[-1:])


def _of_same_split(image_paths: list[Folders], mask_path: Folders) -> list[Folders]:
    """The image folders that these masks could be for. Those in masks/ are never for test_images/."""

    def split_of(path: Folders) -> str | None:
        match = _SPLIT.search("".join(path[-1:]))
        return match[0].lower().removesuffix("ing") if match else None

    split = split_of(mask_path)
    same = [path for path in image_paths if split_of(path) == split]
    return same or [path for path in image_paths if {split, split_of(path)} == {None, "train"}]


def _match(image_path: Folders, images: list[Source], mask_path: Folders, masks: list[Source]) -> _Match | None:
    """How the two folders pair, if most of the files in one of them do."""
    *_, rules, pairs = match_names(_names_below(image_path, images), _names_below(mask_path, masks))
    # With images/cat/ and images/mask/, the names agree only once a class's folder is dropped.
    if not rules or (rules[0].image_folders and mask_path[: len(image_path)] == image_path):
        return None
    if 2 * pairs < min(len(images), len(masks)):
        return None
    suffixes = sorted((rule.field_suffix for rule in rules), key=lambda suffix: ("label" not in suffix, suffix))
    return _Match(images=image_path, masks=mask_path, suffixes=tuple(suffixes) if rules[1:] else (), pairs=pairs)


def _names_below(path: Folders, files: list[Source]) -> list[RelativeName]:
    return [relative_name(file.name.split("/", len(path))[-1]) for file in files]


def _root_of(file: Source) -> str:
    """The folder that the file's name starts from."""
    return os.sep.join(file.path.split(os.sep)[: -len(file.name.split("/"))]) + os.sep


def _pattern(root: str, paths: Sequence[Folders]) -> str:
    """The one folder, or a pattern that matches them all."""
    if len(paths) == 1:
        return os.path.normpath(os.path.join(root, *paths[0]))
    return os.path.join(glob.escape(root), *map(_name_pattern, zip(*paths, strict=True)))


def _name_pattern(names: Sequence[str]) -> str:
    exact = set(map(glob.escape, names))
    patterns = exact if len(exact) == 1 else {_SPLIT.sub("*", name) for name in exact}
    return patterns.pop() if len(patterns) == 1 else "*"


def _beside_images(files: list[Source]) -> Iterator[MaskFiles]:
    """Masks such as 1_mask.png, beside 1.png or 1_sat.jpg."""
    if any(FACE_CLASS.search(os.path.basename(file.path)) for file in files):
        return  # These are photographs of faces.
    masks = [(file, found[1]) for file in files if (found := MASK_SUFFIX.search(file.name))]
    images = [file for file in files if not MASK_SUFFIX.search(file.name)]
    names = _names_below((), images)
    known = {name.without((), suffix) for name in names for suffix in suffixes_of(name.stem)[:2]}
    paired = [suffix for file, suffix in masks if relative_name(file.name).without((), suffix) in known]
    if paired and 2 * len(paired) >= max(len(masks), len(images) // 2):
        fields = [pattern_under(_root_of(masks[0][0]), f"*{suffix}.*") for suffix in dict.fromkeys(paired)]
        yield MaskFiles(masks=[file for file, _ in masks], images=images, sources=[], fields=fields)
