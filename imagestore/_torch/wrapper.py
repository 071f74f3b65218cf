"""What both datasets have: a feed, and the state that they share with their workers."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import get_worker_info

from imagestore._base.errors import BadTypeError, BadValueError
from imagestore._compat import upgrade_dataset_state
from imagestore._feed.feed import Feed
from imagestore._feed.sample_reader import Batch
from imagestore._store import ImageStore
from imagestore._torch.to_tensors import check_missing, to_tensors

Transform = Callable[[dict[str, Any]], Any]

# These index the tensor that a dataset shares with its workers. The last says that workers have handed out batches
# which no `FeedLoader` counted.
EPOCH, START, IS_UNTRACKED = range(3)
MAX_STATEFUL_WORKERS = 128


class FeedWrapper:
    """Workers hold copies of a dataset, so whatever must reach persistent ones lies in shared memory."""

    def __init__(self, feed: Feed, transform: Transform | None, missing: Mapping[str, Any] | None) -> None:
        if not (transform is None or callable(transform)):
            raise BadTypeError(f"transform must be a function of a dict, not {transform!r:.60}.")
        self._feed, self._transform, self._missing = feed, transform, check_missing(feed._reader, missing)
        self.__setstate__({"_shared": torch.tensor([feed.epoch, 0, 0], device="cpu")})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_dataset_state(state))
        # A plain pickle or a deep copy of the tensor is no longer in shared memory.
        self._shared: torch.Tensor = state["_shared"].share_memory_()
        # A StatefulDataLoader tells its dataset of no epoch, so each of its workers keeps a count that outlasts it.
        counts = state.get("_worker_counts", torch.zeros(MAX_STATEFUL_WORKERS, dtype=torch.int64, device="cpu"))
        self._worker_counts: torch.Tensor = counts.share_memory_()

    def _own_counts(self) -> torch.Tensor:
        """This process's count, followed by those of workers that a later loader may add."""
        worker = get_worker_info()
        if worker and worker.num_workers > MAX_STATEFUL_WORKERS:
            raise BadValueError(f"num_workers={worker.num_workers} is too many. Use {MAX_STATEFUL_WORKERS} or fewer.")
        return self._worker_counts[worker.id :: worker.num_workers] if worker else self._worker_counts

    def _to_tensors(self, batch: Batch) -> Batch:
        return to_tensors(batch, self._missing, self._feed._reader.location)


def feed_of(store: ImageStore, *arguments: Any, **options: Any) -> Feed:
    if not isinstance(store, ImageStore):
        raise BadTypeError(f"A dataset is made from a store or a view, not {store!r:.60}. Use ImageStore.open(path).")
    return store.batches(*arguments, **options)
