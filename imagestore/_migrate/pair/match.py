"""Finds the one rule by which two lists of file names pair.

Two files are partners if their names agree once the extensions, and a suffix that is constant on each side, are taken
off. One rule holds for the whole list, so a file that breaks it has no partner, and never gets another's.
"""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from imagestore._migrate.common.vocabulary import ANY_SPLIT, IMAGE_WORD, MASK_WORD, SPLIT_NAMES

_EXTENSION = re.compile(r"(?<=.)(\.[a-z0-9]*[a-z][a-z0-9]*)?(\.gz|\.bz2|\.xz)$|(?<=.)\.[a-z0-9]*[a-z][a-z0-9]*$", re.I)
# A suffix starts at a separator, or where a word starts. It never splits a number, so 1.png does not pair with 10.png.
_SUFFIX_START = re.compile(r"(?<=.)(?=[-_. ])|(?<=[0-9])(?=[A-Za-z])|(?<=[a-z])(?=[A-Z])")
_SPLIT_FOLDER = re.compile(rf"({ANY_SPLIT})[-_. ]?(.+)", re.I)
_WORD_BEFORE_NUMBER = re.compile(rf"(?!{ANY_SPLIT})([a-z]+[-_. ]?)([0-9].*)?", re.I)
_FILES_TO_CHOOSE_BY = 1000


class RelativeName(NamedTuple):
    folders: tuple[str, ...]
    stem: str

    def without(self, folders: Sequence[str], suffix: str = "") -> "RelativeName | None":
        """This name without these folders and this suffix, or None if it lacks the suffix."""
        if not self.stem.endswith(suffix):
            return None
        kept = list(self.folders)
        for folder in folders:
            if folder in kept:
                kept.remove(folder)
        return RelativeName(tuple(kept), self.stem.removesuffix(suffix))


class Rule(NamedTuple):
    """What is taken off the names on each side to make those of partners equal."""

    image_folders: tuple[str, ...] = ()
    image_suffix: str = ""
    field_suffix: str = ""

    def image_key(self, name: RelativeName) -> RelativeName | None:
        return name.without(self.image_folders, self.image_suffix)

    def field_key(self, name: RelativeName) -> RelativeName | None:
        return name.without((), self.field_suffix)


class NameMatch(NamedTuple):
    """The names as they were compared, the best rules for them, and how many files the first rule pairs."""

    images: Sequence[RelativeName]
    files: Sequence[RelativeName]
    rules: list[Rule]
    pairs: int


def relative_name(name: str) -> RelativeName:
    """Split a path with forward slashes. macOS and other systems spell an accented letter in different ways."""
    *folders, file = unicodedata.normalize("NFC", name).split("/")
    return RelativeName(tuple(folders), _EXTENSION.sub("", file))


def suffixes_of(stem: str) -> list[str]:
    """The endings that could be a suffix, from the empty one to the longest."""
    return ["", *reversed([stem[match.start() :] for match in _SUFFIX_START.finditer(stem)])]


def best_rules(images: Sequence[RelativeName], files: Sequence[RelativeName]) -> list[Rule]:
    """The rule that pairs the most files. There are several if the files' suffixes tie, and none if nothing pairs."""
    sample = sorted(files)[:: 1 + len(files) // _FILES_TO_CHOOSE_BY]
    best: list[Rule] = []
    most = 0
    for folders in _droppable_folders(images):
        for image_suffix in _image_suffixes(images):
            known = {name.without(folders, image_suffix) for name in images}
            counts = Counter(
                suffix for name in sample for suffix in suffixes_of(name.stem) if name.without((), suffix) in known
            )
            count = max(counts.values(), default=0)
            if count > most:
                # A sample cannot tell a tie from a near one.
                least = count if len(sample) == len(files) else count // 2
                tied = [""] if counts[""] == count else [suffix for suffix in counts if counts[suffix] >= least]
                best, most = [Rule(folders, image_suffix, suffix) for suffix in tied], count
            if most == len(sample):
                return best
    return best


def match_names(images: Sequence[RelativeName], files: Sequence[RelativeName]) -> NameMatch:
    """How the names pair as they are, or in a plainer form if more of them pair so."""
    best = _match_exactly(images, files)
    plainer = _plainer_names(images, files)
    while best.pairs < min(len(images), len(files)) and (names := next(plainer, None)):
        best = max(best, _match_exactly(*names), key=lambda match: match.pairs)
    return best


def _plainer_names(
    images: Sequence[RelativeName], files: Sequence[RelativeName]
) -> Iterator[tuple[Sequence[RelativeName], Sequence[RelativeName]]]:
    """Both lists without the words that vary with the split, and then without a prefix such as mask_."""
    yield _with_plain_splits(images), _with_plain_splits(files)
    # The field's prefix must say what it is, since dog_1 is no partner for cat_1.
    prefix = _common_start(files)
    if word := MASK_WORD.search(prefix):
        bare = _without_prefix(files, len(prefix) - len(prefix[word.end() :].lstrip("-_. ")))
        yield images, bare
        if word := _WORD_BEFORE_NUMBER.fullmatch(_common_start(images)):
            yield _without_prefix(images, len(word[1])), bare


def _common_start(names: Sequence[RelativeName]) -> str:
    return os.path.commonprefix([name.stem for name in names])  # noqa: RUF071


def _without_prefix(names: Sequence[RelativeName], length: int) -> list[RelativeName]:
    return [name._replace(stem=name.stem[length:]) for name in names]


def _match_exactly(images: Sequence[RelativeName], files: Sequence[RelativeName]) -> NameMatch:
    rules = best_rules(images, files)
    rule = rules[0] if rules else Rule()
    known = set(map(rule.image_key, images)) - {None}
    pairs = sum(rule.field_key(name) in known for name in files)
    return NameMatch(images=images, files=files, rules=rules, pairs=pairs)


def _with_plain_splits(names: Sequence[RelativeName]) -> tuple[RelativeName, ...]:
    """Turn trainannot/1 and train/1_train into train/1, since such words differ from one split to the next."""

    @cache
    def plain(folders: tuple[str, ...]) -> tuple[tuple[str, ...], str | None]:
        folders = tuple(map(_plain_split, folders))
        return folders, next((f"_{folder}" for folder in folders if folder.lower() in SPLIT_NAMES), None)

    result = []
    for name in names:
        folders, word = plain(name.folders)
        result.append(RelativeName(folders, re.sub(rf"{word}(?![A-Za-z])", "", name.stem) if word else name.stem))
    return tuple(result)


def _plain_split(folder: str) -> str:
    found = _SPLIT_FOLDER.fullmatch(folder)
    return found[1] if found and (MASK_WORD.fullmatch(found[2]) or IMAGE_WORD.fullmatch(found[2])) else folder


def _droppable_folders(images: Sequence[RelativeName]) -> list[tuple[str, ...]]:
    """The folders that every image lies in, such as images/, need not be in the partners' names. A split must."""
    every = {name.folders for name in images}
    common = [folder for folder in min(every, default=()) if all(folder in folders for folders in every)]
    common = [folder for folder in common if folder.lower().rstrip("0123456789") not in SPLIT_NAMES]
    return list(dict.fromkeys([(), *((folder,) for folder in common), tuple(common)]))


def _image_suffixes(images: Sequence[RelativeName]) -> list[str]:
    """No suffix, and then each word that most images end in, such as _leftImg8bit or _B02. A number is no word."""
    sample = images[:: 1 + len(images) // _FILES_TO_CHOOSE_BY]
    counts = Counter(suffix for name in sample for suffix in suffixes_of(name.stem))
    words = [s for s, count in counts.items() if 2 * count > len(sample) and re.match(r"[-_. ][A-Za-z]\w", s)]
    return ["", *sorted(words, key=len)]
