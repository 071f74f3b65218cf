"""The state of one load, which the machine and the constructors share."""

import itertools
from collections.abc import Callable, Iterable
from typing import Protocol

from imagestore._base.errors import SourceError
from imagestore._migrate.common.inventory import TIME_ZONES
from imagestore._migrate.common.types import Findings
from imagestore._migrate.decode.pickles.errors import too_large_error
from imagestore._migrate.decode.pickles.limits import BASE_EXPANSION_BYTES, BYTES_PER_ITEM, MAX_EXPANSION, MAX_KEY_ITEMS
from imagestore._migrate.decode.pickles.reader import ByteReader
from imagestore._migrate.decode.pickles.standins import Intermediate

RELEASED = Intermediate()  # This takes the place of a temporary value in the memo. No Pickler refers to one twice.


class Caller(Protocol):
    """What a load needs from whoever asks for it. A container's `StreamContext` is one."""

    trust: bool  # If this is set, classes that are not on the allowlist are imported and run.
    findings: Findings  # These are told of whatever the loaded values do not keep.


class LoadContext:
    """One file being loaded: its reader, what it may import, and how far it has expanded."""

    __slots__ = (
        "depth",
        "find_global",
        "findings",
        "load_persistent",
        "memo",
        "other_input_bytes",
        "reader",
        "reserved_bytes",
        "trust",
    )

    def __init__(self, reader: ByteReader, find_global: Callable[[str, str, bool], object], caller: Caller) -> None:
        self.reader = reader
        self.find_global = find_global  # It is passed in, because the allowlist's modules import this one.
        self.trust, self.findings = caller.trust, caller.findings
        self.load_persistent: Callable[[object], object] | None = None
        self.memo: dict[int, object] = {}  # This belongs to the dump that is being run.
        self.depth = 0  # This counts pickles within pickles.
        self.reserved_bytes = 0
        self.other_input_bytes = 0  # These bytes of the file did not pass through `reader`.

    def reserve(self, size: int) -> None:
        """Count `size` bytes against the limit on expansion, and refuse the file if it is exceeded.

        Call this before any work or allocation that a small file could ask for many times.
        """
        self.reserved_bytes += size
        input_bytes = self.reader.tell() + self.other_input_bytes
        if self.reserved_bytes > BASE_EXPANSION_BYTES + MAX_EXPANSION * input_bytes:
            raise too_large_error()

    def drop_zone(self, zone: object) -> None:
        """pandas and Arrow keep a time in UTC and its zone apart, and only the time is loaded."""
        if zone is not None:
            self.findings.excepted.add(TIME_ZONES)

    def release_from_memo(self, data: object) -> None:
        """Drop bytes that were just copied from the memo's last entries, so that memory does not hold them twice."""
        for index in list(itertools.islice(reversed(self.memo), 16)):
            value = self.memo[index]
            if value is data or (type(value) is tuple and len(value) == 1 and value[0] is data):
                self.memo[index] = RELEASED


def check_keys(context: LoadContext, keys: Iterable[object]) -> None:
    """Refuse huge or deep keys, because Python hashes a tuple with no limit on depth or time."""
    for key in keys:
        if isinstance(key, tuple | frozenset):
            items: list[object] = [key]
            for item in items:
                if isinstance(item, tuple | frozenset):
                    if len(items) + len(item) > MAX_KEY_ITEMS:
                        raise SourceError(f"the pickle has a key of over {MAX_KEY_ITEMS:,} items; use shorter keys")
                    items.extend(item)
            context.reserve(BYTES_PER_ITEM * len(items))
