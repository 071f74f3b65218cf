"""Chooses the columns of a wide table that hold an image's pixels, one in each."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

from imagestore._migrate.common.errors import NoImagesError
from imagestore._migrate.common.options import Options, format_option

_MAX_SERIES_SHOWN = 4
_NUMBER = re.compile(r"[0-9]+")
_NOT_PIXELS = re.compile(r"(.*[ _.-])?(label|class|target|id|index|split|fold)s?_*|y|__index_level_\d+__|", re.I)


def pixel_columns(numeric: Sequence[str], options: Options) -> list[str]:
    """Those of a table's numeric columns that fill `--shape`, in the order of the pixels.

    They are those that `--images` names, or a series such as pixel0 to pixel783, or all, or all but ids and labels.
    """
    assert options.shape is not None
    size, shape = math.prod(options.shape), format_option(options.shape)
    if options.images is not None:
        chosen = named_columns(numeric, options.images)
        if len(chosen) != size:
            raise NoImagesError(
                f"has {len(chosen):,} numeric columns for --images {options.images}, "
                f"and --shape {shape} needs {size:,}.",
                flag="--shape",
            )
        return _in_order(chosen)
    series: dict[str, list[str]] = defaultdict(list)
    for name in numeric:
        series[_NUMBER.sub("#", name)].append(name)
    fitting = [names for pattern, names in series.items() if len(names) == size and "#" in pattern]
    unnamed = [name for name in numeric if not _NOT_PIXELS.fullmatch(name)]
    if len(numeric) == size > len(unnamed) > 1 and unnamed in series.values():  # A label must not fill the gap.
        raise NoImagesError(
            f"has {len(unnamed):,} numeric columns from {unnamed[0]!r} to {unnamed[-1]!r}, and --shape {shape} needs "
            f"{size:,}.",
            "Look for one that is missing or empty. If every numeric column holds pixels, pass "
            f'--images "{numeric[0]}:{numeric[-1]}".',
            flag="--shape",
        )
    for chosen in (*(fitting if len(fitting) == 1 else ()), list(numeric), unnamed):
        if len(chosen) == size:
            return _in_order(chosen)
    if len(numeric) < size:
        fix = f"Give a shape that they fill, such as --shape 1x{len(unnamed or numeric)}."
    elif fitting:
        ranges = " or ".join(f'--images "{names[0]}:{names[-1]}"' for names in fitting[:_MAX_SERIES_SHOWN])
        fix = f"Several series of columns fit. Choose the one that holds the pixels: {ranges}."
    else:
        # Either range gives images without an error, so neither may look like the answer.
        fix = (
            "Look at the table to see which columns are not pixels, since a wrong choice shifts every image. "
            f'If the pixels follow {numeric[-size - 1]!r}, pass --images "{numeric[-size]}:{numeric[-1]}". '
            f'If they come before {numeric[size]!r}, pass --images "{numeric[0]}:{numeric[size - 1]}".'
        )
    raise NoImagesError(
        f"has {len(numeric):,} numeric columns, and --shape {shape} needs {size:,}.", fix, flag="--shape"
    )


def named_columns(names: Sequence[str], wanted: str) -> list[str]:
    """The columns that a name, a pattern such as "pixel*" or a range such as "first:last" stands for."""
    first, _, last = wanted.partition(":")
    if wanted not in names and first in names and last in names:
        return list(names[names.index(first) : names.index(last) + 1])
    return [name for name in names if name == wanted or fnmatchcase(name, wanted)]


def _in_order(names: list[str]) -> list[str]:
    """A series with one number in each name goes by that number, since sorting puts pixel10 before pixel2."""
    patterns = {_NUMBER.sub("#", name) for name in names}
    if len(patterns) > 1 or len(_NUMBER.findall(names[0])) != 1:
        return names
    return sorted(names, key=lambda name: int(_NUMBER.findall(name)[0]))
