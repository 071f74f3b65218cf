"""Pairs the files of each `--field` with the images, by relative name and before anything is decoded."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import PurePath

from imagestore._base.errors import BadTypeError, BadValueError, SourceError
from imagestore._base.text import format_count
from imagestore._format.field import MAIN_FIELD, check_field_name
from imagestore._migrate.common.report import section
from imagestore._migrate.common.types import Companion, Findings, Source
from imagestore._migrate.common.vocabulary import MASK_WORD, TEXT_FILE
from imagestore._migrate.find.sources import WILDCARD, OnUnclaimed, Walk, find_sources, folder_resolver, is_picture_file
from imagestore._migrate.pair.match import RelativeName, Rule, best_rules, match_names, relative_name, suffixes_of

_FILES_SHOWN = 10


@dataclass
class Pairing:
    """The sources with their companions, and what there is to say about the other files. It is a `Walk`."""

    sources: list[Source] = field(default_factory=list)
    keys: dict[str, str] = field(default_factory=dict)  # These fields lie inside the sources, under these names.
    findings: dict[str, Findings] = field(default_factory=dict)  # These are about paths that are no sources.
    unpaired: dict[str, str] = field(default_factory=dict)  # This maps a path to the reason.

    def __call__(
        self, on_unclaimed: OnUnclaimed | None = None, *, is_known: Callable[[str], bool] | None = None
    ) -> Iterator[Source]:
        if on_unclaimed:
            for path, findings in self.findings.items():
                on_unclaimed(path, findings)
        return iter(self.sources)

    @property
    def has_pairs(self) -> bool:
        return any(source.companions for source in self.sources)

    def unpaired_lines(self) -> list[str]:
        return [f"{path}: {reason}" for path, reason in self.unpaired.items()]

    def check_all_paired(self) -> None:
        if not self.unpaired:
            return
        lines = self.unpaired_lines()
        more = [f"... and {len(lines) - _FILES_SHOWN:,} more"] if len(lines) > _FILES_SHOWN else []
        fix = "Partners have the same relative name, apart from the extension and a constant such as _mask or mask_."
        if self.has_pairs:
            fix += " Pass --skip-errors to leave these files out."
        title = f"{format_count(len(lines), 'file')} cannot be paired"
        raise SourceError("\n".join([*section(title, lines[:_FILES_SHOWN] + more), fix]), flag="--field")


def parse_fields(fields: object) -> dict[str, str | PurePath]:
    """Check the `fields` argument. A value becomes a `PurePath` if it cannot be a key."""
    if fields is None:
        return {}
    if not isinstance(fields, Mapping):
        raise BadTypeError(f"fields must be a mapping such as {{'mask': 'masks/'}}, not {fields!r:.60}.")
    parsed: dict[str, str | PurePath] = {}
    for name, value in fields.items():
        check_field_name(name)
        if name == MAIN_FIELD:
            raise BadValueError(f"{name!r} is the main field's name. Give --field another, as in --field mask=masks/.")
        if not isinstance(value, str | int | os.PathLike) or isinstance(value, bool) or value == "":
            raise BadTypeError(
                f"Field {name!r} must be given as a folder, or as a key, column or member of the sources, not "
                f"{value!r:.40}. Put arrays in the sources: "
                f"migrate({{'image': images, {name!r}: arrays}}, path, fields={{{name!r}: {name!r}}})."
            )
        text = str(value) if isinstance(value, int) else os.fspath(value)
        is_path = isinstance(value, os.PathLike) or text.endswith(("/", os.sep)) or text.startswith(("./", "../", "~"))
        parsed[name] = PurePath(text) if is_path else text
    return parsed


def pair_fields(walk: Walk | None, fields: Mapping[str, str | PurePath], store: str, *, skip_errors: bool) -> Pairing:
    """Pair the sources with the fields that are files. The fields of Python objects can only be keys."""
    if walk is None or not fields:
        for name, value in fields.items():
            if isinstance(value, PurePath):
                raise BadValueError(
                    f"Field {name!r} is the path {os.fspath(value)!r}, and the sources are Python objects, which have "
                    "no file names to pair. Give its key or position in them."
                )
        return Pairing(keys={name: str(value) for name, value in fields.items()})
    pairing = pair_sources(walk, fields, store=store)
    if not (skip_errors and pairing.has_pairs):
        pairing.check_all_paired()
    return pairing


def pair_sources(walk: Walk, fields: Mapping[str, str | PurePath], *, store: str) -> Pairing:
    """Give each source its companions. A field whose value names no file is taken to be a key."""
    pairing, resolved_path = Pairing(), folder_resolver()
    sources = list(walk(pairing.findings.__setitem__))
    files_by_field: dict[str, list[Source]] = {}
    for name, value in fields.items():
        if (files := _files_of_field(name, value, sources, pairing.findings, store)) is None:
            pairing.keys[name] = str(value)
        else:
            files_by_field[name] = files
    taken = {resolved_path(file.path) for files in files_by_field.values() for file in files}
    sources = [source for source in sources if resolved_path(source.path) not in taken]
    images = [source for source in sources if not _is_text(source)]
    partners = {name: _pair_field(name, fields[name], images, files, pairing) for name, files in files_by_field.items()}
    for source in sources:
        found = tuple(Companion(name, files[source.path]) for name, files in partners.items() if source.path in files)
        if source.path in pairing.unpaired:
            for _, file in found:
                pairing.unpaired.setdefault(file.path, f"belongs to {source.path}, which cannot be paired.")
        else:
            pairing.sources.append(source._replace(companions=found))
    return pairing


def _files_of_field(
    name: str, value: str | PurePath, sources: list[Source], findings: dict[str, Findings], store: str
) -> list[Source] | None:
    """The files that a field's value names, or None if it is a key. Whatever else it names goes into `findings`."""
    # An image file has no keys, so for such sources a folder that is not there is reported as missing.
    may_have_keys = not all(is_picture_file(source) or _is_text(source) for source in sources)
    if isinstance(value, str) and may_have_keys and not _names_files(value):
        return None
    unclaimed: dict[str, Findings] = {}
    files = list(find_sources([value], store=store)(unclaimed.__setitem__))
    if isinstance(value, str) and _is_key_after_all(value, sources, files):
        return None
    given = {source.path for source in sources}
    if given and given.issubset(file.path for file in files):
        files = _files_among_images(name, value, files)
    else:
        findings |= {os.path.join(value, path): each for path, each in unclaimed.items()}
    for file in files:
        if _is_text(file) and file.path not in given:
            findings[file.path] = Findings(left_out=[f"this text file among the field {name!r}"])
    return [file for file in files if not _is_text(file)]


def _is_text(source: Source) -> bool:
    return bool(TEXT_FILE.search(os.path.basename(source.path)))


def _names_files(value: str) -> bool:
    is_pattern = WILDCARD.search(value) and next(glob.iglob(value, recursive=True), None)
    return bool(os.path.isabs(value) or os.path.lexists(value) or is_pattern)


def _is_key_after_all(value: str, sources: list[Source], files: list[Source]) -> bool:
    """Whether a folder only happens to have the key's name: no source is an image file, and none has a partner."""
    if not (value.isidentifier() and os.path.isdir(value)) or any(map(is_picture_file, sources)):
        return False
    return not best_rules([relative_name(s.name) for s in sources], [relative_name(file.name) for file in files])


def _files_among_images(name: str, value: str | PurePath, files: list[Source]) -> list[Source]:
    """The field's files in a folder that holds the images too, as 1_mask.png lies beside 1.png."""
    names = [relative_name(file.name) for file in files if not _is_text(file)]
    groups = Counter(each.without((), suffix) for each in names for suffix in suffixes_of(each.stem))
    counts = Counter(
        suffix
        for each in names
        for suffix in suffixes_of(each.stem)[1:]
        if groups[each.without((), suffix)] > 1 and re.search(r"[A-Za-z]", suffix)
    )
    common = [suffix for suffix, count in counts.items() if 2 * count >= max(counts.values())]
    chosen = [suffix for suffix in common if suffix.lstrip("-_. ").lower() == name]
    chosen = chosen or [suffix for suffix in common if MASK_WORD.search(suffix)] or common
    if len(chosen) != 1:
        raise BadValueError(
            f"--field {name}={value} names the images too, and no one suffix tells its files from them. "
            f'Name those with a pattern, as in --field "{name}={pattern_under(os.fspath(value), "*_mask.png")}".'
        )
    return [file for file in files if relative_name(file.name).stem.endswith(chosen[0])]


def pattern_under(where: str, file_pattern: str) -> str:
    """A pattern for such files at any depth under `where`, which is a folder or a pattern."""
    return os.path.join(glob.escape(where) if os.path.isdir(where) else where, "**", file_pattern)


def _folders_in_pattern(value: str | PurePath) -> list[str]:
    """The folders from the first wildcard on, as masks/ in data/*/masks. They are no part of a file's relative name."""
    parts = dropwhile(lambda part: not WILDCARD.search(part), PurePath(value).parts)
    return [part.replace(glob.escape("["), "[") for part in parts]


def _dropped_prefix(given: Sequence[RelativeName], compared: Sequence[RelativeName]) -> str:
    return given[0].stem.removesuffix(compared[0].stem) if given and given[0].stem.endswith(compared[0].stem) else ""


def _pair_field(
    name: str, value: str | PurePath, images: list[Source], files: list[Source], pairing: Pairing
) -> dict[str, Source]:
    """Map the path of each image to its file in this field, and tell `pairing` of the others."""
    if not files:
        raise BadValueError(f"--field {name}={value} names no images.")
    if len(images) == len(files) == 1 and os.path.realpath(files[0].path) == os.path.realpath(value):
        return {images[0].path: files[0]}  # The user named both, so their names need not agree.
    spelt_out = _folders_in_pattern(value)
    image_names = [relative_name(image.name) for image in images]
    file_names = [relative_name(file.name) for file in files]
    match = match_names(image_names, [each.without(spelt_out) or each for each in file_names])
    rule, *tied = match.rules or [Rule()]
    if tied:
        suffixes = sorted(each.field_suffix for each in (rule, *tied))
        pattern = pattern_under(os.fspath(value), f"*{suffixes[-1]}.*")
        raise BadValueError(
            f"--field {name}={value} has several files for each image, which end in {', '.join(suffixes)}. "
            f'Choose with a pattern, as in --field "{name}={pattern}".'
        )
    image_name = f"{_dropped_prefix(image_names, match.images)}NAME{rule.image_suffix}"
    file_name = f"{_dropped_prefix(file_names, match.files)}NAME{rule.field_suffix}"
    if {image_name, file_name} != {"NAME"}:
        message = f"{file_name} became the field {name!r} of the image {image_name}"
        pairing.findings[os.fspath(value)] = Findings(notes=[message])
    # A file that the rule gives no key is alone in a group, under its path.
    groups: dict[object, tuple[list[Source], list[Source]]] = defaultdict(lambda: ([], []))
    for image, each in zip(images, match.images, strict=True):
        groups[rule.image_key(each) or image.path][0].append(image)
    for file, each in zip(files, match.files, strict=True):
        groups[rule.field_key(each) or file.path][1].append(file)
    partners = {}
    for group_images, group_files in groups.values():
        group_images = list(filter(is_picture_file, group_images)) or group_images
        if len(group_images) == len(group_files) == 1:
            partners[group_images[0].path] = group_files[0]
        elif group_images and group_files:
            alike = [source.path for source in group_images + group_files]
            reason = f"has no one partner, among {', '.join(map(os.path.basename, alike))}."
            pairing.unpaired |= dict.fromkeys(alike, reason)
        else:
            # Any other file may hold labels. If it holds images, that is found when it is decoded.
            lacking = [image.path for image in group_images if is_picture_file(image)]
            pairing.unpaired |= dict.fromkeys(lacking, f"has no partner in --field {name}={value}.")
            pairing.unpaired |= {file.path: f"is in the field {name!r}, and has no image." for file in group_files}
    return partners
