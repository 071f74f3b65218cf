"""Tells masks by their pixels, where the names of their folders say nothing.

A mask has the name and the size of a photograph in another folder, and only a few values.
"""

import random
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator

from imagestore._migrate.common.types import Source
from imagestore._migrate.pair.match import relative_name

_SAMPLES = 32
_MOST_MASK_VALUES = 32
_LEAST_PHOTOGRAPH_VALUES = 64
_MOST_PIXELS = 1 << 25
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "PPM", "WEBP")


def masks_by_pixels(files: Iterable[Source]) -> Iterator[tuple[Source, float]]:
    """The masks in a sample of these files, which are one from each folder, and how many folders each stands for."""
    by_stem: dict[str, list[Source]] = defaultdict(list)
    for file in files:
        if file.size > 0:  # An archive's member has no size, and is not read.
            by_stem[relative_name(file.name.rpartition("/")[2]).stem].append(file)
    candidates = [
        (file, group)
        for group in by_stem.values()
        for file in group
        if len(group) > 1 and not file.name.lower().endswith((".jpg", ".jpeg"))
    ]
    generator = random.Random(0)
    sample = generator.sample(candidates, min(len(candidates), _SAMPLES))
    for file, group in sample:
        size, values = _size_and_values(file)
        if 0 < values <= _MOST_MASK_VALUES:
            others = generator.sample(group, min(len(group), 4))
            if (size, _LEAST_PHOTOGRAPH_VALUES) in map(_size_and_values, others):
                yield file, len(candidates) / len(sample)


def _size_and_values(file: Source) -> tuple[tuple[int, int], int]:
    """An image's size, and its number of different pixels up to a photograph's. That is 0 if it cannot be read."""
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file.path, formats=_FORMATS) as image:
            if image.width * image.height <= _MOST_PIXELS:
                pixels = image.convert("I") if image.mode.startswith("I;") else image
                values = pixels.getcolors(_LEAST_PHOTOGRAPH_VALUES)
                return image.size, _LEAST_PHOTOGRAPH_VALUES if values is None else len(values)
    except Exception:  # Whatever is wrong with the file is reported when it is decoded.
        pass
    return (0, 0), 0
