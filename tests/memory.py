"""Measuring what Python and NumPy allocate."""

import contextlib
import sys
import tracemalloc
from types import SimpleNamespace


@contextlib.contextmanager
def traced():
    """Gives an object whose `peak`, after the block, is the most bytes that the block held."""
    memory = SimpleNamespace()
    tracemalloc.start()
    try:
        _renew_interned_strings()
        yield memory
        memory.peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _renew_interned_strings():
    """Paths and Dask's messages are interned, and every so many Python spends megabytes on a new table of them."""
    for number in range(1_000_000):
        tracemalloc.clear_traces()
        sys.intern(f"filler {number}")
        if tracemalloc.get_traced_memory()[0] > 100_000:
            break
    tracemalloc.clear_traces()
