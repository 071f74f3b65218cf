"""Tells a record, which is one image with its labels, from a batch of images with columns of labels."""

import re
from typing import Any

from imagestore._migrate.common.columns import text_of
from imagestore._migrate.common.options import Options
from imagestore._migrate.decode.pickles import ColumnDict
from imagestore._migrate.decode.structures.kinds import SINGLE, is_likely_image, is_unlikely_image, kind_of
from imagestore._migrate.decode.structures.normalise import normalise
from imagestore._migrate.decode.structures.splits import SPLIT
from imagestore._migrate.decode.structures.values import MAX_RECORD_ITEMS, length_of, numeric_shape

# A dict with one of these keys is a record or a set of columns, not a mapping from ids to images.
_USUAL_KEY = re.compile(
    r"(image|img|picture|frame|input|target|label|mask|depth|seg|segmentation|feature)s?|x|y|data|rgb|gt|"
)


def is_record(value: Any, options: Options, *, nested: bool = False) -> bool:
    """Whether this is one record. With `nested` it is one of several values, so a pair of images counts too."""
    if not isinstance(value, dict | list | tuple) or isinstance(value, ColumnDict) or numeric_shape(value):
        return False
    is_dict = isinstance(value, dict)
    items = [normalise(item) for item in (value.values() if isinstance(value, dict) else value[: MAX_RECORD_ITEMS + 1])]
    kinds = [kind_of(item, options) for item in items]
    likely = [kind for kind, item in zip(kinds, items, strict=True) if kind and not is_unlikely_image(item, options)]
    if not any(kinds) or any(kind not in SINGLE for kind in likely or filter(None, kinds)):
        return False
    if any(has_rows(item, items, options) for kind, item in zip(kinds, items, strict=True) if kind):
        return False
    if all(kinds):
        return has_usual_keys(value) if isinstance(value, dict) else len(items) <= 2 and nested
    return is_dict or len(items) <= MAX_RECORD_ITEMS


def has_rows(value: Any, around: list[Any], options: Options) -> bool:
    """Whether an array that could be one image lies beside a column as long as its first axis."""
    shape = numeric_shape(value)
    if options.shape or options.layout or not shape or len(shape) not in (2, 3):
        return False
    if shape[0] == shape[1] or (len(shape) == 3 and shape[2] <= 4 and shape[1] != shape[2]):
        return False
    return any(
        item is not value and length_of(item) == shape[0] and not is_likely_image(item, options) for item in around
    )


def has_usual_keys(value: dict[Any, Any]) -> bool:
    """Whether a key is a word such as "image" or "y_train", so that the keys are not the images' ids."""
    if len(value) > 4 * MAX_RECORD_ITEMS:
        return False
    names = (text_of(key) for key in value if isinstance(key, str | bytes))
    return any(_USUAL_KEY.fullmatch(SPLIT.sub("", name).lower()) for name in names)
