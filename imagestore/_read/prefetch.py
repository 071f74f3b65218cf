"""Telling the system what a batch will touch, so that the disk fetches all of it at once.

On cached data a hint costs more than the crop does, so hints stop once the disk has been idle for a while.
"""

import time
from collections.abc import Sequence

import numpy as np

from imagestore import _memory
from imagestore._arrays import Bytes, Ints, divide_up, spread, stretches
from imagestore._read.gather import Copies, gather
from imagestore._read.ranges import coalesce, without_long_gaps

_HINTED_AHEAD = 32 << 20  # with more, a small cache evicts pages before they are used
_LONGEST_HINT = 256 << 10  # Linux silently cuts a hint to the size of one disk request
_LONGEST_GAP = 16 << 10  # reading this much in between is cheaper than another request
_CALM_AFTER = 256  # copies that needed no disk
_PROBE = 16  # copies that try the water before a large batch goes in unhinted

# Where disk reads are not counted, time tells: no disk is this fast, and a cached page is no slower.
_SECONDS_A_CACHED_PAGE = 1.5e-6
_SECONDS_A_CALL = 200e-6


class Prefetcher:
    """Runs copies from mapped files, with hints while they come from disk. Threads may share one."""

    def __init__(self) -> None:
        self.calm_copies = 0
        self._last_end = -1

    @property
    def hinting(self) -> bool:
        return self.calm_copies < _CALM_AFTER

    def gather(self, out: Bytes, sources: Sequence[Bytes | None], addresses: Ints, copies: Copies) -> None:
        """Run the copies. `addresses` says where each source is mapped."""
        if not self.hinting and len(copies.offset) > 32 * _PROBE:
            self._watch(out, sources, copies.take(slice(_PROBE)))
            copies = copies.take(slice(_PROBE, None))
        if not self.hinting:
            self._watch(out, sources, copies)
            return
        for step in stretches(copies.spans() + _memory.PAGE, _HINTED_AHEAD):
            self._watch(out, sources, copies.take(step), addresses if self.hinting else None)

    def hint_one(self, address: int, length: int) -> None:
        """Before one small copy, for which finding out would cost as much as the hint."""
        if address != self._last_end and length <= _LONGEST_HINT:
            _memory.will_need_one(address, length)
        self._last_end = address + length

    def _watch(
        self, out: Bytes, sources: Sequence[Bytes | None], copies: Copies, addresses: Ints | None = None
    ) -> None:
        blocks, started = _memory.blocks_read(), time.perf_counter()
        scanning = addresses is not None and not self._hint(addresses, copies)
        gather(out, sources, copies, threaded=not scanning)  # a second thread would confuse read-ahead
        if blocks is None:
            pages = np.minimum(copies.spans(), copies.rows * (copies.width + _memory.PAGE)) // _memory.PAGE + 1
            from_disk = time.perf_counter() - started > _SECONDS_A_CALL + _SECONDS_A_CACHED_PAGE * pages.sum()
        else:
            from_disk = _memory.blocks_read() != blocks
        self.calm_copies = 0 if from_disk else self.calm_copies + len(copies.offset)

    def _hint(self, addresses: Ints, copies: Copies) -> bool:
        """Hint what the copies touch, unless they are a scan, which the system's read-ahead serves better."""
        ranges = coalesce(without_long_gaps(copies, _LONGEST_GAP), _memory.PAGE)
        starts = addresses[ranges.source] + ranges.offset
        follows = 0 <= starts[0] - self._last_end <= _memory.PAGE
        self._last_end = int(starts[-1] + ranges.length[-1])
        one_run = ranges.source[-1] - ranges.source[0] == len(starts) - 1 and len(starts) <= 2
        if one_run and (follows or ranges.length.sum() >= _HINTED_AHEAD // 8):
            return False
        owner, piece = spread(divide_up(ranges.length, _LONGEST_HINT))
        done = piece * _LONGEST_HINT
        _memory.will_need(starts[owner] + done, np.minimum(ranges.length[owner] - done, _LONGEST_HINT))
        return True
