"""Working ahead of the user, and on several cores. No thread outlives its work, so a fork has none to break."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from imagestore import _memory
from imagestore._errors import BadValueError

T = TypeVar("T")

_ITEMS_AHEAD = 2
_MOST_THREADS = 8
_STEPS_A_THREAD = 4  # with fewer, starting a thread costs more than it saves


class Ahead:
    """One background thread that runs an iterator a little ahead of its reader."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._thread = threading.local()
        self._pool = ThreadPoolExecutor(1, "imagestore-feed", setattr, (self._thread, "is_ours", True))

    def of(self, items: Iterator[T]) -> Generator[T, None, None]:
        """The same items, or the same error. Dropping the generator stops the thread."""
        fetch = partial(self._pool.submit, next, items, None)
        try:
            pending = deque(fetch() for _ in range(_ITEMS_AHEAD))
            while (item := pending.popleft().result()) is not None:
                pending.append(fetch())
                yield item
                if os.getpid() != self._process:
                    raise BadValueError("This loop over a feed began before the process forked. Start a new one.")
        finally:
            self.stop()

    def stop(self) -> None:
        """Wait for the item under way, and make no more."""
        if os.getpid() == self._process:
            # The garbage collector can end a loop from any thread, and ours cannot wait for itself.
            self._pool.shutdown(wait=not hasattr(self._thread, "is_ours"), cancel_futures=True)


def on_all_cores(work: Callable[[slice], None], steps: list[slice]) -> None:
    """Run steps that spend their time in NumPy, which lets other threads run meanwhile."""
    threads = min(len(steps) // _STEPS_A_THREAD, _MOST_THREADS, _memory.cores())
    if threads > 1:
        with ThreadPoolExecutor(threads, "imagestore-feed") as pool:
            list(pool.map(work, steps))
    else:
        for step in steps:
            work(step)
