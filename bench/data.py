"""Images to measure with. Any of them can be made again cheaply, so every contender's pixels get checked."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Request(NamedTuple):
    """A batch of square boxes, one in each id."""

    ids: np.ndarray
    tops: np.ndarray
    lefts: np.ndarray
    side: int

    def boxes(self) -> Iterator[tuple[int, int, int]]:
        """Python ints, which are what a loop is fastest with."""
        return zip(self.ids.tolist(), self.tops.tolist(), self.lefts.tolist(), strict=True)


@dataclass(frozen=True)
class Images:
    """`count` uint8 images of noise, each a different window on one larger picture."""

    count: int
    shape: tuple[int, ...] = (300, 300)

    @cached_property
    def picture(self) -> np.ndarray:
        size = (self.shape[0] + 257, self.shape[1] + 251, *self.shape[2:])
        return np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)

    @property
    def nbytes(self) -> int:
        return self.count * int(np.prod(self.shape))

    def __getitem__(self, id_: int) -> np.ndarray:
        return self.picture[id_ % 257 :, id_ % 251 :][: self.shape[0], : self.shape[1]]

    def batches(self) -> Iterator[np.ndarray]:
        """All the images, in stacks of 360 MB: 4,000 of 300x300."""
        step = max(360_000_000 * self.count // self.nbytes, 1)
        for first in range(0, self.count, step):
            yield np.stack([self[id_] for id_ in range(first, min(first + step, self.count))])

    def request(self, seed: int, batch: int, side: int = 50) -> Request:
        """Random ids with a random box each."""
        limits = [[self.count], [self.shape[0] - side + 1], [self.shape[1] - side + 1]]
        return Request(*np.random.default_rng(seed).integers(limits, size=(3, batch)), side)

    def check(self, request: Request, crops: np.ndarray) -> None:
        """Stop unless every pixel is right. This also touches them, so no contender gets by with a lazy view."""
        wanted = np.stack([self[id_][y : y + request.side, x : x + request.side] for id_, y, x in request.boxes()])
        if not (type(crops) is np.ndarray and crops.flags.writeable and np.array_equal(crops, wanted)):
            raise AssertionError("a contender returned the wrong pixels")


class Photographs(Images):
    """Windows on a mosaic of the colour photographs that scikit-image ships."""

    @cached_property
    def picture(self) -> np.ndarray:
        from skimage import data

        photographs = [data.astronaut(), data.coffee(), data.chelsea(), data.rocket(), data.immunohistochemistry()]
        squares = [photograph[:300, :450] for photograph in photographs]
        down, across = (self.shape[0] + 257) // 300 + 1, (self.shape[1] + 251) // 450 + 1
        return np.vstack([np.hstack([squares[(2 * y + x) % 5] for x in range(across)]) for y in range(down)])
