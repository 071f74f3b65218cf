"""What a pickle may ask for, and the ways in which it is refused."""

from imagestore._errors import SourceError

MAX_DEPTH = 100  # containers within containers
MAX_KEY_ITEMS = 1_000  # in one tuple that is a dict key or a set member
MAX_INTEGER_BYTES = 4_096  # Mersenne Twister states and hashes fit
MAX_LINE_BYTES = 4 << 30  # protocol 0 writes a whole array as one line

# A pickle can mention one object many times. Written out in full, a dump may come to
# FREE_BYTES plus MAX_EXPANSION times the bytes read, where each item counts as ITEM_BYTES.
FREE_BYTES = 1 << 30
MAX_EXPANSION = 256
ITEM_BYTES = 64


class Refusal(SourceError):
    """A failure that no other reading of the memo could cure."""


def truncated() -> Refusal:
    return Refusal(
        "the pickle is truncated: it ends in the middle of its data; copy, download or save it again"
    )


def damaged(cause: str) -> SourceError:
    return SourceError(f"the pickle is damaged: {cause}; copy, download or save it again")


def too_deep() -> SourceError:
    return SourceError(
        f"the pickle contains itself or nests more than {MAX_DEPTH} levels deep; "
        "save the images in a plain list, dict or array"
    )


def too_large() -> Refusal:
    return Refusal(
        f"the pickle would expand to more than {FREE_BYTES >> 30} GiB plus {MAX_EXPANSION} times its own "
        "size by repeating its contents; save each image once"
    )
