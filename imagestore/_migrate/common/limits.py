"""Limits on the memory and work that one source may need. All are higher than real data sets require."""

from dataclasses import dataclass

from imagestore._base.errors import SourceError

MAX_PIXELS = 500_000_000  # This applies to one encoded image.
MAX_CONTAINER_DEPTH = 4  # This allows a pickle in a gzip in a tar in a zip.
MAX_VALUE_DEPTH = 8  # Lists, dicts and tuples may nest this deep around the images.
STREAMED_BYTES = 16 << 20  # A streamed source is read this much at a time.

_MIN_EXPANDED_BYTES = 1 << 30
_MAX_RATIO = 200
_MAX_DECODED_RATIO = 500  # Masks compress far better than other data.
_FREE_BYTES_PER_FILE = 64 << 20  # An archive may hold any number of ordinary images, even blank ones.


def expanded_limit(stored_bytes: int) -> int:
    """How many bytes a compressed file of this size may become."""
    return max(_MIN_EXPANDED_BYTES, _MAX_RATIO * stored_bytes)


def expansion_error(limit: int, other_cause: str = "", *, can_unpack: bool = True) -> SourceError:
    """The error for a file that passes `expanded_limit`. `other_cause` starts the message."""
    return SourceError(
        f"{other_cause}expands to more than {limit / 1e9:,.1f} GB, over {_MAX_RATIO} times its size.",
        "Unpack it first, or pass --trust if you made it." if can_unpack else "Pass --trust if you made it.",
        flag="--trust",
    )


def check_group_depth(depth: int) -> None:
    if depth > MAX_VALUE_DEPTH:
        raise SourceError(f"nests groups more than {MAX_VALUE_DEPTH} deep, or links a group into itself.")


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise SourceError(
            f"is an image of {height:,} x {width:,} pixels, past the limit of {MAX_PIXELS:,}.",
            "Pass --trust if you made it.",
            flag="--trust",
        )


@dataclass(slots=True)
class PixelBudget:
    """Limits the bytes of pixels that a whole source decodes to, over all its members, pages and frames.

    The largest image is not counted, since `check_pixels` limits it.
    """

    stored_bytes: int = 0
    _spent: int = 0
    _largest: int = 0

    def spend(self, total: int, largest: int = 0, *, earlier: int = 0) -> None:
        """Count the pixels of one file or member, of which `earlier` bytes have been counted before."""
        added = max(total, _FREE_BYTES_PER_FILE) - max(earlier, _FREE_BYTES_PER_FILE)
        spent, largest = self._spent + added, max(self._largest, largest)
        if added and spent - largest > max(_MIN_EXPANDED_BYTES, _MAX_DECODED_RATIO * self.stored_bytes):
            raise SourceError(
                f"expands to more than {spent / 1e9:,.1f} GB of pixels, which is past the limit of "
                f"{_MAX_DECODED_RATIO} times the size of the whole file.",
                "Pass --trust if you made it.",
                flag="--trust",
            )
        self._spent, self._largest = spent, largest
