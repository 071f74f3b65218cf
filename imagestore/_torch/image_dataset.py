"""`ImageDataset`: samples by index, in the order that a DataLoader chooses."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from imagestore._base import checks
from imagestore._base.arrays import Ints
from imagestore._base.errors import BadTypeError, BadValueError, OutsideImageError
from imagestore._feed.crops import Crop
from imagestore._feed.frameworks import accelerate, callers
from imagestore._feed.rng import EpochRng
from imagestore._native import all_between
from imagestore._read.region import AnyRegion
from imagestore._store import ImageStore
from imagestore._torch.collate import LazySamples
from imagestore._torch.wrapper import EPOCH, MAX_STATEFUL_WORKERS, FeedWrapper, Transform, feed_of

_NO_EPOCH = -1
_RANDOM_EPOCHS = 2**62


class ImageDataset(FeedWrapper, Dataset[Any]):
    """A map-style dataset that fetches a whole batch in one call. Indices count from 0; they are not ids.

    A sample is a dict of tensors. Until an epoch is set, random crops and flips differ on every pass, and between
    the repeats of an index.

    Args:
        store: The store or view to read.
        crop: Where to cut each image, as for `ImageStore.batches`.
        transform: A function that turns each sample into what the dataset returns.
        missing: What stands in for each column's missing values, such as `{"label": -100}`.
        **options: Those of `ImageStore.batches` that do not concern order.

    Example:
        dataset = ImageDataset(store, RandomCrop(50, 50), columns=["label"], layout="CHW", dtype="float32")
        loader = DataLoader(dataset, batch_size=64, shuffle=True)
    """

    def __init__(
        self,
        store: ImageStore,
        crop: AnyRegion | Crop | None = None,
        *,
        transform: Transform | None = None,
        missing: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        for name in options.keys() & {"batch_size", "shuffle", "shuffle_block", "drop_last", "rank", "world_size"}:
            raise BadTypeError(f"ImageDataset takes no {name}: order is up to the DataLoader. Or use FeedDataset.")
        if options.get("weights") is not None:
            raise BadTypeError(
                "ImageDataset takes no weights: order is up to the DataLoader. Give that "
                "sampler=WeightedRandomSampler(weights, len(dataset)), or use FeedDataset."
            )
        super().__init__(feed_of(store, 1, crop, **options), transform, missing)
        if "epoch" not in options:
            self._shared[EPOCH] = _NO_EPOCH

    def __len__(self) -> int:
        # accelerate calls `set_epoch` in some epochs and not in others, but its samplers ask for the length in each.
        if loader := accelerate.wrapping_loader():
            self._follow(loader)
        return self._feed._sampler.samples

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        feed, samples, count = self._feed, np.asarray(indices), self._feed._sampler.samples
        if not samples.size:
            return []
        if samples.dtype.kind not in "iu" or samples.ndim != 1:
            raise BadTypeError(f"A dataset's indices are ints, not {indices[0]!r:.60}. For ids, use store.select(ids).")
        if samples.dtype != np.int64 or not all_between(samples, 0, count - 1):
            if samples.min() < -count or samples.max() >= count:
                worst = samples.max() if samples.max() >= count else samples.min()
                raise OutsideImageError(f"Index {worst} is outside the {count} samples of {feed._reader.location}.")
            samples = samples.astype(np.int64) % count
        epoch, draws = self._shared.tolist()[EPOCH], samples
        if epoch == _NO_EPOCH and feed._reader.is_random:
            epoch, draws = self._epoch_for_one_batch(), samples + count * _count_earlier_repeats(samples)
        plan = feed._reader.plan(EpochRng(feed._seed, epoch), samples, draws)
        batch = LazySamples(self._to_tensors(feed._reader.read(plan)), len(samples), feed._reader.keys)
        return [self._transform(sample) for sample in batch] if self._transform else batch

    def set_epoch(self, epoch: int) -> None:
        """Make crops and flips follow from the seed, this epoch and the index alone, also in running workers.

        Args:
            epoch: The epoch's number, from 0.

        Example:
            dataset.set_epoch(3)
        """
        if loader := accelerate.wrapping_loader():
            self._follow(loader)
        else:
            self._feed.set_epoch(epoch)
            self._shared[EPOCH] = self._feed.epoch

    def state_dict(self) -> dict[str, int]:
        """What a `StatefulDataLoader` saves to resume the same crops. Example: `state = loader.state_dict()`."""
        return {"batches": int(self._own_counts()[0])}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """A `StatefulDataLoader` calls this as it resumes.

        Args:
            state: What `state_dict` returned.

        Example:
            loader.load_state_dict(state)
        """
        if not (isinstance(state, Mapping) and state.keys() == {"batches"}):
            raise BadValueError(f"{state!r:.100} is not an ImageDataset's state. Pass what state_dict() returned.")
        self._own_counts().fill_(checks.check_int("The state's batches", state["batches"], 0))

    def _follow(self, loader: accelerate.WrappingLoader) -> None:
        # Within one epoch an index has one crop, which would make oversampling pointless.
        if loader.epoch is not None and not loader.repeats_samples:
            self._feed._follow(loader.epoch)
            self._shared[EPOCH] = self._feed.epoch

    def _epoch_for_one_batch(self) -> int:
        if not callers.is_called_by_torchdata():
            return int(torch.randint(_RANDOM_EPOCHS, (), device="cpu"))
        # A StatefulDataLoader does not restore PyTorch's generator, but it does restore this count.
        worker, counts = get_worker_info(), self._own_counts()
        counts += 1
        return _RANDOM_EPOCHS + int(counts[0]) * MAX_STATEFUL_WORKERS + (worker.id if worker else 0)


def _count_earlier_repeats(samples: Ints) -> Ints:
    """For each sample, how often it has come before."""
    order = samples.argsort(kind="stable")
    ordered, repeats = samples[order], np.empty_like(samples)
    repeats[order] = np.arange(len(samples), dtype=np.int64) - ordered.searchsorted(ordered)
    return repeats
