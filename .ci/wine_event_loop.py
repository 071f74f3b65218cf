"""A pytest plugin for Wine, where asyncio's default loop misses wake-ups from other threads and stock zarr hangs."""

import asyncio
import selectors


class Restless(selectors.SelectSelector):
    def select(self, timeout=None):
        return super().select(0.05 if timeout is None else min(timeout, 0.05))


asyncio.new_event_loop = lambda: asyncio.SelectorEventLoop(Restless())
