"""`FeedLoader`: a DataLoader that counts the batches and epochs of a `FeedDataset`."""

from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from imagestore._base.errors import BadTypeError, BadValueError
from imagestore._feed.frameworks import accelerate, lightning
from imagestore._torch.feed_dataset import FeedDataset


class FeedLoader(DataLoader[Any]):
    """A DataLoader for a `FeedDataset` that keeps its state exact with workers, and its epochs counting.

    A loop that takes the last batch moves the dataset on to the next epoch. Under Lightning, the epoch is the
    trainer's.

    Args:
        dataset: The batches to load.
        **options: Those of `DataLoader`, such as `num_workers` and `pin_memory`, except for `batch_size`.

    Example:
        loader = FeedLoader(dataset, num_workers=4, persistent_workers=True, pin_memory=True)
        for batch in loader:
            state = loader.state_dict()
    """

    dataset: FeedDataset
    _prepared: accelerate.PreparedLoader | None = None

    def __init__(self, dataset: FeedDataset, **options: Any) -> None:
        if not isinstance(dataset, FeedDataset):
            raise BadTypeError(f"FeedLoader takes a FeedDataset, not {dataset!r:.60}. Others go in a DataLoader.")
        if options.pop("batch_size", None) is not None:
            raise BadValueError("FeedLoader takes no batch_size, since its dataset yields batches. Give it there.")
        if not options.get("in_order", True):
            raise BadValueError("FeedLoader cannot count batches that come out of order. Leave in_order=False out.")
        super().__init__(dataset, batch_size=None, **options)

    def __iter__(self) -> Iterator[Any]:
        return self._loop(self.dataset._join_lightning())

    def set_epoch(self, epoch: int) -> None:
        """Set the dataset's epoch.

        Args:
            epoch: The epoch's number, from 0.

        Example:
            loader.set_epoch(3)
        """
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """The dataset's state. Example: `state = loader.state_dict()`."""
        return self.dataset.state_dict()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Load the dataset's state.

        Args:
            state: What `state_dict` returned.

        Example:
            loader.load_state_dict(state)
        """
        self.dataset.load_state_dict(state)
        if self._prepared and not self.dataset._feed._batches_left():
            self._finish_epoch()  # accelerate's own loaders do the same with a state from the last batch.

    def _loop(self, run: lightning.LightningRun | None) -> Iterator[Any]:
        feed = self.dataset._feed
        if run and run.is_training:
            feed._follow(run.epoch, run.step)
        elif not run and feed._cursor.begun and not feed._batches_left():
            self._finish_epoch()  # The last loop took every batch, but never asked for one more.
        batches, cursor = self._begin_loop(), feed._cursor
        yield from self._prepared.batches(batches, feed._batches_left()) if self._prepared else batches
        if feed._cursor is cursor and not run:  # Otherwise the user or Lightning chooses the next epoch.
            self._finish_epoch()

    def _begin_loop(self) -> Iterator[Any]:
        dataset, feed = self.dataset, self.dataset._feed
        dataset._in_feed_loader = True  # Workers get their copies of the dataset while this is set.
        try:
            if not self.num_workers:
                batches: Iterator[Any] = super().__iter__()
                return batches
            cursor = feed._begin_loop()
            dataset._tell_workers(cursor.position)
            return feed._tracked(super().__iter__(), cursor)
        finally:
            dataset._in_feed_loader = False

    def _finish_epoch(self) -> None:
        self.dataset._feed._move_to(self.dataset.epoch + 1)
        self.dataset._tell_workers(start=0)

    def __getattribute__(self, name: str) -> Any:
        # accelerate offers a loader no hooks. It only reads attributes, and these answers make it leave this one whole.
        if name == accelerate.IS_PREPARED and (prepared := accelerate.preparation()):
            return self._prepare(prepared)
        if (count := accelerate.batches_to_skip()) is not None:
            return getattr(DataLoader(_ResumedBatches(self, count), batch_size=None, collate_fn=_unchanged), name)
        return super().__getattribute__(name)

    def _prepare(self, prepared: accelerate.PreparedLoader) -> bool:
        if not self.dataset._has_given_ranks:
            prepared.require_data_parallelism()
            self.dataset._take_ranks(prepared.rank, prepared.world_size)
        elif self.dataset._feed._sampler.world_size == 1 and prepared.world_size > 1:
            return False  # The user wants one process to read for all, which accelerate's own loader does.
        self._prepared = prepared
        self.__dict__.update(prepared.loader_attributes(self.dataset._feed._sampler.batch_size))
        return True


class _ResumedBatches(IterableDataset[Any]):
    """What `skip_first_batches` is given: `count` placeholders to drop, and then the rest of a loader's epoch."""

    def __init__(self, loader: FeedLoader, count: int) -> None:
        self._loader, self._count = loader, count
        self._trainer_epoch = accelerate.trainer_epoch()

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if self._count >= len(self):
            return
        if self._trainer_epoch is not None:
            self._loader.set_epoch(self._trainer_epoch)
        if self._count:
            self._loader.dataset._feed._skip(self._count, self._loader.dataset.epoch)
        yield from repeat(None, self._count)
        yield from self._loader


def _unchanged(batch: Any) -> Any:
    return batch
