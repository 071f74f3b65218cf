"""Recognises the train, validation and test splits in one value, by the names of its parts or by their order."""

import re
from typing import Any

from imagestore._migrate.common.options import Options
from imagestore._migrate.common.vocabulary import ANY_SPLIT
from imagestore._migrate.decode.structures.kinds import ValueKind, kind_of
from imagestore._migrate.decode.structures.values import length_of

# This matches x_train, train_set_x, trainX, trainImages and Xtrain.
SPLIT = re.compile(
    rf"(?:^|[_ .-])((?i:{ANY_SPLIT}))(?i:[_ .-]set)?(?:$|[_ .-]|(?=[A-Z][a-z]|[XYxy]$))|(?<=^[XYxy])((?i:{ANY_SPLIT}))$"
)
SPLITS_BY_COUNT = {2: ("train", "test"), 3: ("train", "val", "test")}


def split_and_rest(name: str) -> tuple[str, str]:
    """Split a name such as "train_images" into ("train", "images")."""
    match = SPLIT.search(name)
    if match is None:
        return "", name
    return match[1] or match[2], "_".join(filter(None, (name[: match.start()], name[match.end() :]))) or "images"


def pair_splits(items: list[Any], options: Options) -> tuple[Any, ...] | None:
    """Regroup (X, y, X, y), or scikit-learn's (X, X, y, y), as ((X, y), (X, y))."""
    if len(items) not in (4, 6) or options.images:
        return None
    half = len(items) // 2
    for stacks, labels in ((items[::2], items[1::2]), (items[:half], items[half:])):
        pairs = tuple(zip(stacks, labels, strict=True))
        if all(
            kind_of(stack, options) is ValueKind.MANY
            and kind_of(column, options) is None
            and length_of(column) == len(stack)
            for stack, column in pairs
        ):
            return pairs
    return None
