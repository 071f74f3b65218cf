"""Which samples make up each batch of each rank.

All ranks walk one order together. A *step* is the next stretch of it, which they share out, a batch each. So a single
number, the *position* reached in the order, says how far a job has come, whatever its batch size and number of ranks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from imagestore._arrays import Ints, PerItem, divide_up, spread
from imagestore._feed.chance import Chance

_SAMPLES_PLANNED = 1 << 13  # at once: enough to hide the cost of NumPy's calls, and still in cache


class Group(NamedTuple):
    """Batches that are read together: their samples back to back, and where each batch starts and ends."""

    samples: Ints
    edges: list[int]


@dataclass(frozen=True)
class Schedule:
    """The steps of an epoch of `samples`. Every method takes the position to `start` from."""

    samples: int
    batch_size: int
    drop_last: bool
    shuffle_block: int  # 0 keeps the stored order
    rank: int
    world_size: int

    def position(self, start: int, steps: PerItem) -> PerItem:
        """Where the job stands after this many steps."""
        stride = self.batch_size * self.world_size
        position = np.minimum(start + steps * stride, self.samples)
        full_steps, rest = divmod(self.samples - start, stride)
        if 0 < rest < self.world_size and full_steps and self.batch_size > 1 and not self.drop_last:
            # The last step borrows from the one before, because a rank left without a batch would hang the others.
            position -= (steps == full_steps) * (self.world_size - rest)
        return position

    def _share(self, start: int, steps: PerItem) -> tuple[PerItem, PerItem]:
        """The first position and the size of this rank's batch in these steps."""
        first = self.position(start, steps)
        size = self.position(start, steps + 1) - first
        before, after = (divide_up(size * rank, self.world_size) for rank in (self.rank, self.rank + 1))
        return first + before, after - before

    def batches(self, start: int) -> int:
        """How many batches this rank has still to come."""
        full_steps = (self.samples - start) // (self.batch_size * self.world_size)
        return full_steps + int(not self.drop_last and self._share(start, full_steps)[1] > 0)

    def groups(self, chance: Chance, start: int, steps: range, group_size: int) -> Iterator[Group]:
        """This rank's batches in these steps, `group_size` of them at a time."""
        planned = divide_up(_SAMPLES_PLANNED, group_size * self.batch_size) * group_size
        for done in range(0, len(steps), planned):
            some = steps[done : done + planned]
            firsts, sizes = self._share(start, np.arange(some.start, some.stop, some.step))
            batch, within = spread(sizes)
            samples = firsts[batch] + within
            if self.shuffle_block:
                samples = chance.permute_blocks(samples, self.samples, self.shuffle_block)
            edges = [0, *np.cumsum(sizes).tolist()]
            for first in range(0, len(some), group_size):
                ends = edges[first : first + group_size + 1]
                yield Group(samples[ends[0] : ends[-1]], [end - ends[0] for end in ends])
