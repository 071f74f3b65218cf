"""The errors for a value that holds no images, or images in several places. Each names the flag that may help."""

import posixpath
from itertools import islice, pairwise, product
from typing import Any

from imagestore._base.errors import SourceError
from imagestore._migrate.common.errors import NoImagesError
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.vocabulary import IMAGE_WORD, MASK_WORD
from imagestore._migrate.decode.pickles import ColumnDict
from imagestore._migrate.decode.structures.kinds import has_stack, kind_of
from imagestore._migrate.decode.structures.normalise import normalise
from imagestore._migrate.decode.structures.values import (
    ARRAYS,
    MAX_RECORD_ITEMS,
    describe_value,
    first_items,
    numeric_shape,
)
from imagestore._migrate.decode.structures.wide import numeric_columns


def no_images_error(value: Any, options: Options) -> SourceError:
    if options.shape or options.layout:
        return NoImagesError(
            f"holds no images that fit --shape and --layout, only {describe_value(value)}.", flag="--shape"
        )
    problem = f"holds no images, only {describe_value(value)}."
    if isinstance(value, ColumnDict) and len(numeric_columns(value)) > MAX_RECORD_ITEMS:
        fix = "If each row is an image, with a column for each pixel, give the shape with --shape."
        return NoImagesError(problem, fix, flag="--shape")
    if _has_flat_images(value):
        fix = "If it keeps each image as a flat row, give the shape with --shape."
        return NoImagesError(problem, fix, flag="--shape")
    return NoImagesError(problem)


def _has_flat_images(value: Any, depth: int = 0) -> bool:
    """Whether something without images has items that are long enough to be flattened ones."""
    if (shape := numeric_shape(value)) is not None:
        return depth > 1 and shape[0] >= 64
    items = first_items(value)[:4] if isinstance(value, dict | list | tuple) and depth < 3 else []
    is_rows = depth == 0 and (len(items) > 3 or isinstance(value, list))
    return any(_has_flat_images(normalise(item), depth + 1 + is_rows) for item in items)


def several_places_error(places: dict[str, Any], others: dict[str, Any], above: str, options: Options) -> SourceError:
    """The error for a dict whose entries `places` all hold images. `above` is the part of --images that led to it."""
    shown = "; ".join(f"{name!r} is {describe_value(item)}" for name, item in islice(places.items(), 8))
    main = min(places, key=lambda name: (bool(MASK_WORD.search(name)), not IMAGE_WORD.search(name)))
    partners = [name for name in places if name != main and _may_line_up(places[main], places[name])]
    mask = min(partners, key=lambda name: not MASK_WORD.search(name), default=None)
    one, every = (posixpath.join(above, name) for name in (main, "*"))
    one = f'"{one}"' if "*" in one else one
    # A star would also take any other array, such as boxes, for an image.
    dtypes = {item.dtype.name for item in places.values() if isinstance(item, ARRAYS) and numeric_shape(item)}
    takes_all = len(dtypes) < 2 and not any(kind_of(item, options) for item in others.values())
    or_all = f', or take them all with --images "{every}"' if takes_all else ""
    fix = f"Choose one, as with --images {one}{or_all}."
    if mask is not None and not (isinstance(places[main], dict) and has_stack(places[main], options)):
        fix += f" To keep pairs, such as images and masks, pass --images {one} --field mask={mask}."
    return SourceError(f"holds images in more than one place: {shown}.", fix, flag="--images")


def _may_line_up(images: Any, masks: Any) -> bool:
    """Whether any two neighbouring axes have the same proportions in both. What is no array may have any size."""
    first, second = numeric_shape(images) or (), numeric_shape(masks) or ()
    if min(len(first), len(second)) < 3:  # These may be flat rows.
        return True
    return any(a * d == b * c for (a, b), (c, d) in product(pairwise(first[-3:]), pairwise(second[-3:])))
