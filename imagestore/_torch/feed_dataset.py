"""`FeedDataset`: the batches of a feed, divided among a DataLoader's workers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from imagestore._base.errors import BadValueError
from imagestore._feed.crops import Crop
from imagestore._feed.feed import EpochCursor
from imagestore._feed.frameworks import accelerate, callers, lightning
from imagestore._read.region import AnyRegion
from imagestore._store import ImageStore
from imagestore._torch.wrapper import IS_UNTRACKED, FeedWrapper, Transform, feed_of


@dataclass
class _WorkerLoop:
    """How many `batches` one worker of a StatefulDataLoader has given, in a loop from position `start`."""

    epoch: int
    start: int
    batches: int = 0
    begun: bool = False


class FeedDataset(FeedWrapper, IterableDataset[Any]):
    """`ImageStore.batches` as an iterable dataset of whole batches, the same for any number of workers.

    Args:
        store: The store or view to read.
        batch_size: How many samples make one rank's batch.
        crop: Where to cut each image, as for `ImageStore.batches`.
        transform: A function that turns each batch, a dict of tensors, into what the dataset yields.
        missing: What stands in for each column's missing values, such as `{"label": -100}`.
        **options: Those of `ImageStore.batches`. `rank` and `world_size` default to those of `torch.distributed`,
            if it is initialised, or of the framework that runs the loop.

    Example:
        dataset = FeedDataset(store, 64, RandomCrop(50, 50), shuffle=True, columns=["label"])
        loader = FeedLoader(dataset)  # or DataLoader(dataset, batch_size=None)
    """

    # These are also the values for a pickle of release 0.1.
    _has_given_ranks = True
    _has_row_per_sample = True
    _in_feed_loader = False
    _worker_loop: _WorkerLoop | None = None

    def __init__(
        self,
        store: ImageStore,
        batch_size: int,
        crop: AnyRegion | Crop | None = None,
        *,
        transform: Transform | None = None,
        missing: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._has_given_ranks = bool(options.keys() & {"rank", "world_size"})
        self._has_row_per_sample = options.get("views") is None and options.get("boxes") is None
        if not self._has_given_ranks:
            options |= _distributed_ranks()
        super().__init__(feed_of(store, batch_size, crop, **options), transform, missing)

    def __len__(self) -> int:
        # With workers, this is all that a loader calls in the main process.
        if run := self._join_lightning():
            run.check_workers(self.epoch, is_chosen=self._feed._cursor.is_chosen)
        return self._feed._sampler.batch_count(0)

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        if worker and callers.is_called_by_torchdata():
            return self._stateful_worker_batches(self._begin_worker_loop(), worker.id, worker.num_workers)
        if worker:
            epoch, start, _ = self._shared.tolist()
            self._shared[IS_UNTRACKED] = not self._in_feed_loader
            return map(self._as_output, self._feed._read(epoch, start, worker.id, worker.num_workers))
        if self._in_feed_loader:
            return self._loop()
        if run := self._join_lightning():
            return self._loop_under(run)
        if callers.is_called_by_torchdata():
            if self._feed._cursor.begun:
                self._feed._move_to(self.epoch + 1)
            return self._stateful_batches(self._loop(), self._feed._cursor)
        return self._loop()

    @property
    def epoch(self) -> int:
        """The current epoch. Example: `for epoch in range(dataset.epoch, 10)`."""
        next_epoch_of_workers = int(self._worker_counts[0])
        return next_epoch_of_workers - 1 if next_epoch_of_workers else self._feed.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch, as `Feed.set_epoch` does. It reaches persistent workers too.

        Args:
            epoch: The epoch's number, from 0.

        Example:
            dataset.set_epoch(3)
        """
        feed, sampler = self._feed, self._feed._sampler
        if self._shared[IS_UNTRACKED]:
            feed._cursor.begun, feed._cursor.is_chosen = True, False
        if loader := accelerate.wrapping_loader():
            loader.check_feed(sampler.batch_size, sampler.world_size, has_row_per_sample=self._has_row_per_sample)
            if loader.epoch is None:
                return
            feed._follow(loader.epoch)
        else:
            feed.set_epoch(epoch)
        self._tell_workers(feed._cursor.position)

    def state_dict(self) -> dict[str, int]:
        """As `Feed.state_dict`. With workers it needs a `FeedLoader`. Example: `state = dataset.state_dict()`."""
        if loop := self._worker_loop:
            return self._feed.state_dict() | {"epoch": loop.epoch, "position": loop.start, "batches": loop.batches}
        if get_worker_info() or self._shared[IS_UNTRACKED]:
            raise BadValueError(
                "A DataLoader does not tell a dataset how many of its workers' batches you have received. Use the "
                "state_dict of imagestore.torch.FeedLoader(dataset, num_workers=...), or save after set_epoch."
            )
        return self._feed.state_dict()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Resume as `Feed.load_state_dict` does, in any DataLoader.

        Args:
            state: What `state_dict` returned.

        Example:
            dataset.load_state_dict(state)
        """
        if get_worker_info() and "batches" in state:
            self._feed.load_state_dict({key: value for key, value in state.items() if key != "batches"})
            self._worker_loop = _WorkerLoop(state["epoch"], state["position"], state["batches"])
        else:
            self._feed.load_state_dict(state)
            self._tell_workers(self._feed._cursor.position)

    def _as_output(self, batch: dict[str, Any]) -> Any:
        tensors = self._to_tensors(batch)
        return self._transform(tensors) if self._transform else tensors

    def _tell_workers(self, start: int) -> None:
        """Tell workers where their next loop starts."""
        self._shared.copy_(torch.tensor([self._feed.epoch, start, False], device="cpu"))
        self._worker_counts.zero_()

    def _take_ranks(self, rank: int, world_size: int) -> None:
        if not self._has_given_ranks:
            self._feed._sampler = replace(self._feed._sampler, rank=rank, world_size=world_size)

    def _join_lightning(self) -> lightning.LightningRun | None:
        """Take the ranks of Lightning, which starts them after the user's script may have made its datasets."""
        run = lightning.calling_run()
        if run:
            self._take_ranks(run.rank, run.world_size)
        elif lightning.is_called_by_fabric() and (ranks := _distributed_ranks()):
            self._take_ranks(**ranks)
        return run

    def _loop(self) -> Iterator[Any]:
        cursor = self._feed._begin_loop()
        self._tell_workers(start=0)
        return self._feed._tracked(map(self._as_output, self._feed._read(cursor.epoch, cursor.position)), cursor)

    def _loop_under(self, run: lightning.LightningRun) -> Iterator[Any]:
        if run.is_training:
            self._feed._follow(run.epoch, run.step)
        yield from self._loop()

    def _stateful_batches(self, batches: Iterator[Any], cursor: EpochCursor) -> Iterator[Any]:
        # A StatefulDataLoader begins a loop as soon as it is asked for its state, which may be before `set_epoch`.
        yield from batches if self._feed._cursor is cursor else self._loop()

    def _begin_worker_loop(self) -> _WorkerLoop:
        """The loop that this worker has just loaded, or else the next epoch, or else what the main process chose."""
        loop, counts = self._worker_loop, self._own_counts()
        if loop is None or loop.begun:
            epoch, start, _ = self._shared.tolist()
            next_epoch = int(counts[0])
            loop = self._worker_loop = _WorkerLoop(next_epoch, 0) if next_epoch else _WorkerLoop(epoch, start)
        loop.begun = self._shared[IS_UNTRACKED] = True
        counts.fill_(loop.epoch + 1)
        return loop

    def _stateful_worker_batches(self, loop: _WorkerLoop, worker: int, workers: int) -> Iterator[Any]:
        for batch in self._feed._read(loop.epoch, loop.start, worker + loop.batches * workers, workers):
            loop.batches += 1
            yield self._as_output(batch)


def _distributed_ranks() -> dict[str, int]:
    ranks = torch.distributed
    if ranks.is_available() and ranks.is_initialized():
        return {"rank": ranks.get_rank(), "world_size": ranks.get_world_size()}
    return {}
