"""What the name of a file or a folder says about masks."""

import re
from functools import lru_cache

from imagestore._migrate.common.vocabulary import ANY_SPLIT, DERIVED_WORD, MASK_WORD

MASK_SUFFIX = re.compile(r"([-_.](masks?|seg|segmentation|gt|labels?))\.\w+$", re.I)
# Names such as no_mask and with_mask are the classes of photographs of faces.
FACE_CLASS = re.compile(r"(?<![a-z])(no|non|not|with|without)[-_. ]?mask", re.I)

_SPLIT_ANNOTATIONS = re.compile(rf"({ANY_SPLIT})(annot|masks?|labels?)", re.I)  # CamVid has trainannot/.


def is_mask_folder(name: str) -> bool:
    return bool(MASK_WORD.search(name) or _SPLIT_ANNOTATIONS.fullmatch(name)) and not FACE_CLASS.search(name)


def may_be_mask(name: str) -> bool:
    """A quick test of a source's name. Most trees have no such file, and `find_masks` need not hold their names."""
    folder, _, file = name.rpartition("/")
    return _has_mask_folder(folder) or MASK_SUFFIX.search(file) is not None


@lru_cache(maxsize=1024)
def _has_mask_folder(path: str) -> bool:
    return any(map(is_mask_folder, path.split("/")))


@lru_cache(maxsize=1024)
def has_derived_folder(path: str) -> bool:
    """Whether a part of the path is named for masks, depths or the like."""
    return any(is_mask_folder(name) or DERIVED_WORD.search(name) for name in path.split("/"))
