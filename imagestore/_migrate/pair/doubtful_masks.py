"""Notices files that seem to belong to other images, though they cannot be paired.

Each sign counts some files, and they are reported if they make up enough of all the files:

| Sign | Example |
|---|---|
| The file or its folder is named for masks, depths or the like. | depth/7.png |
| The file follows an image of its name in another format. | 7.png or 7_expert.png, after 7.jpg |
| The first name in its folder extends the first in another. | small/0001x2.png, for large/0001.png |
| The first file in its folder has a mask's pixels. | See `mask_pixels.py`. |
"""

import re
from collections import Counter
from collections.abc import Iterator

from imagestore._migrate.common.folder_rule import ARCHIVE_SUFFIX
from imagestore._migrate.common.types import Findings, Source
from imagestore._migrate.common.vocabulary import DERIVED_WORD, TEXT_FILE
from imagestore._migrate.find.sources import OnUnclaimed, is_picture_file
from imagestore._migrate.pair.mask_names import FACE_CLASS, MASK_SUFFIX, has_derived_folder, may_be_mask
from imagestore._migrate.pair.mask_pixels import masks_by_pixels
from imagestore._migrate.pair.match import relative_name, suffixes_of
from imagestore._migrate.pair.obvious_masks import find_masks

MASK_ADVICE = 'in a new store, --field pairs files by name, and --images "*" says that each is an image of its own'

_LOSS = f"which image it and any like it belong to: it may be a mask or a copy of one ({MASK_ADVICE})"
_LEAST_SHARE = 0.05  # Fewer files than this may be one class among many, such as ski_mask/.


class DoubtfulMasks:
    """Weighs the signs in the sources, which it must see in the order of the walk."""

    def __init__(self) -> None:
        self._folder_sizes: Counter[str] = Counter()
        self._first_in_folder: dict[str, Source] = {}
        self._last_stem = self._last_extension = self._example = ""
        self._named = self._following = 0  # These count the files that show the first two signs.
        self._has_faces = False

    def add(self, source: Source) -> None:
        folder, _, file = source.name.rpartition("/")
        if TEXT_FILE.search(file):
            return
        self._folder_sizes[folder] += 1
        self._has_faces = self._has_faces or bool(FACE_CLASS.search(source.name))
        is_picture = is_picture_file(source)
        is_named = DERIVED_WORD.search(file) or (is_picture and MASK_SUFFIX.search(file))
        if is_named or has_derived_folder(source.name if ARCHIVE_SUFFIX.search(file) else folder):
            self._named += 1
            self._example = self._example or source.name
        elif is_picture:
            self._first_in_folder.setdefault(folder, source)
            stem, _, extension = source.name.rpartition(".")
            ending = stem.removeprefix(self._last_stem)
            if not (self._last_stem and stem.startswith(self._last_stem) and ending[:1] in ("", "_", ".", "-")):
                self._last_stem, self._last_extension = stem, extension
            elif extension != self._last_extension and not ending[1:].isdecimal():
                self._following += 1
                self._example = self._example or source.name

    def report(self, on_unclaimed: OnUnclaimed) -> None:
        if example := self.example():
            on_unclaimed(example, Findings(left_out=[_LOSS]))

    def example(self) -> str | None:
        """One doubtful file, if there are enough of them."""
        if self._has_faces:
            return None
        total, doubtful, example = self._folder_sizes.total(), 0, ""
        for name, count in self._signs():
            doubtful, example = doubtful + count, example or name
            if doubtful > _LEAST_SHARE * total:
                return example
        return None

    def _signs(self) -> Iterator[tuple[str, int]]:
        """Doubtful files, and how many each stands for. Those that must be opened come last."""
        # If every file is named for masks, there are no images for them to belong to.
        yield self._example, self._following + (self._named if self._named < self._folder_sizes.total() else 0)
        stems = {folder: relative_name(file.name).stem for folder, file in self._first_in_folder.items()}
        known = set(stems.values())
        for folder, stem in stems.items():
            if any(stem.removesuffix(end) in known for end in suffixes_of(stem) if re.search("[A-Za-z]", end)):
                yield self._first_in_folder[folder].name, self._folder_sizes[folder]
        for file, folders in masks_by_pixels(self._first_in_folder.values()):
            yield file.name, round(folders * self._folder_sizes[file.name.rpartition("/")[0]])


def members_loss(members: list[str]) -> str | None:
    """What is lost if these members of an archive all become images of their own. Even obvious masks do."""
    sources = [Source(path=name, name=name, folders=(), size=0, mtime_ns=0) for name in members]
    if any(map(may_be_mask, members)) and (found := find_masks(sources)):
        mask = found[0].masks[0].name
        suffix = MASK_SUFFIX.search(mask)
        fix = f"pass --field mask={suffix[2]}" if suffix and suffix[1].startswith(".") else "unpack it and use --field"
        return f"which image each mask belongs to, since {mask} and the like became images ({fix}, with a new store)"
    doubtful = DoubtfulMasks()
    for source in sources:
        doubtful.add(source)
    example = doubtful.example()
    return example and f"in {example}, {_LOSS}"
