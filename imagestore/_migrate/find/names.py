"""What the names of files and folders say: their order, and whether they are clutter or hold labels."""

import re

_DIGITS = re.compile(r"[0-9]+")
_CLUTTER = frozenset(
    {
        *(".ds_store", "__macosx", ".spotlight-v100", ".trashes", ".fseventsd", ".localized"),
        *("thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
        *(".directory", "lost+found", "@eadir", ".ipynb_checkpoints", "__pycache__", ".cache"),
        *(".git", ".gitignore", ".gitattributes", ".gitkeep", ".svn", ".hg", ".imagestore-export"),
        *("readme.html", "file.txt~"),  # CIFAR's downloads hold these.
    }
)

# A file of images and the file of its labels are named in these pairs, as X.pickle and y.pickle are.
_PAIRS = [("images-idx3", "labels-idx1"), ("images.idx3", "labels.idx1"), ("X", "y"), ("x", "y"), ("X", "Y")]
_PAIRS += [("images-idx3-ubyte", "labels-idx2-int")]
_PAIRS += [(images, "labels") for images in ("images", "imgs", "data", "features")] + [("image", "label")]
CIFAR_BATCHES = (*(f"data_batch_{number}" for number in range(6)), "train_batch", "test_batch", "train", "test")
CIFAR_META = ("batches.meta", "meta")


def natural_key(name: str) -> tuple[str, str]:
    """A sort key that puts batch_2 before batch_10."""
    return _DIGITS.sub(lambda number: number[0].zfill(24), name.lower()), name


def without_digits(name: str) -> str:
    return _DIGITS.sub("", name)


def is_clutter(name: str) -> bool:
    return name.lower() in _CLUTTER or name.startswith("._") or name.endswith(":Zone.Identifier")


def label_files_for(name: str) -> list[str]:
    """The names that a file of labels beside this file of images could have."""
    return _swap_words(name, _PAIRS)


def image_files_for(name: str) -> list[str]:
    """The names that a file of images beside this file of labels could have."""
    return _swap_words(name, [(labels, images) for images, labels in _PAIRS])


def _swap_words(name: str, pairs: list[tuple[str, str]]) -> list[str]:
    renamed = (re.sub(rf"(?<![A-Za-z]){re.escape(old)}(?![A-Za-z])", new, name) for old, new in pairs if old in name)
    return [other for other in dict.fromkeys(renamed) if other != name]
