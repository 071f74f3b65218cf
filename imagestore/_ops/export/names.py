"""File and dataset names made from users' text. They are safe, and distinct, on every file system."""

import re
import unicodedata
from collections.abc import Iterable

_UNSAFE = re.compile(r"[^\w.\-\x80-\U0010ffff]|^[.\-]|\.$")
_FORBIDDEN = re.compile(r'[<>:"/\\|?*]|^\.|[. ]$')
_WINDOWS_DEVICE = re.compile(r"(?:con|prn|aux|nul|(?:com|lpt)[\d¹²³]) *(?:\.|$)", re.IGNORECASE)
_MAX_NAME_BYTES = 100  # This leaves room for the folder within the 260 characters of a Windows path.
_MAX_KEPT_NAME_BYTES = 220  # File systems allow 255, and a name may still get an ordinal and a suffix.


def safe_name(text: str) -> str:
    """`text` with '_' for whatever some system forbids, hides, or takes for a path or an option."""
    if not text.isascii():
        text = "".join(letter if letter.isprintable() else "_" for letter in unicodedata.normalize("NFKC", text))
    return _replace(_UNSAFE, _shorten(text, _MAX_NAME_BYTES))


def legal_name(text: str, suffix: str = "") -> str:
    """The name of a file or folder that once existed, changed only where some system forbids or hides it."""
    printable = "".join(letter if letter.isprintable() else "_" for letter in text)
    return _replace(_FORBIDDEN, _shorten(printable, _MAX_KEPT_NAME_BYTES) + suffix)


def _shorten(text: str, max_bytes: int) -> str:
    return text.encode()[:max_bytes].decode(errors="ignore")


def _replace(unwanted: re.Pattern[str], text: str) -> str:
    name = unwanted.sub("_", text)
    return "_" + name if not name or _WINDOWS_DEVICE.match(name) else name


def fold_case(name: str) -> str:
    """A key that is equal for all names that Windows or macOS treats as the same name."""
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", name).upper().casefold())


class Names:
    """Hands out distinct names, by adding '_' to one that is taken."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(map(fold_case, taken))

    def reserve(self, name: str) -> str:
        while fold_case(name) in self._taken:
            name += "_"
        self._taken.add(fold_case(name))
        return name
