"""A batch seen as the samples that a DataLoader collates."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from imagestore._feed.object_boxes import BOX_SAMPLE, BOXES
from imagestore._feed.sample_reader import Batch, BatchKeys
from imagestore._torch.to_tensors import take_rows


class Sample(dict[str, Any]):
    """One sample of a batch. Its type leads PyTorch's default collate to `_collate`."""

    batch_keys = BatchKeys()

    def __getstate__(self) -> dict[str, Any]:
        return {name: keys for name, keys in self.batch_keys._asdict().items() if keys}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.batch_keys = BatchKeys(**state)


class LazySamples(Sequence[Sample]):
    """A batch seen as its samples. They are only made if something other than the default collate asks for them."""

    def __init__(self, batch: Batch, count: int, keys: BatchKeys) -> None:
        self.batch, self._count, self._keys = batch, count, keys
        self.lookups = 0
        self._made: dict[int, Sample] = {}

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        self.lookups += 1
        at = range(self._count)[index]
        if isinstance(at, range):
            return [self[each] for each in at]
        if at not in self._made:
            self._made[at] = self._sample(at)
        return self._made[at]

    @cached_property
    def _box_edges(self) -> list[int]:
        edges: list[int] = self.batch[BOX_SAMPLE].numpy().searchsorted(range(self._count + 1)).tolist()
        return edges

    def _sample(self, at: int) -> Sample:
        sample, keys = Sample(), self._keys
        sample.batch_keys = keys
        for key, values in self.batch.items():
            if key in keys.by_view:
                sample[key] = [view[at] for view in values] if isinstance(values, list) else values[:, at]
            elif key not in keys.by_box:
                sample[key] = values[at]
            elif key != BOX_SAMPLE:
                sample[key] = take_rows(values, slice(*self._box_edges[at : at + 2]))
        return sample


def _collate(samples: Sequence[Sample], *, collate_fn_map: Any = None) -> Batch:
    # PyTorch looks up one sample to learn the type. After any further lookup, a sample may have been changed.
    if isinstance(samples, LazySamples) and samples.lookups == 1:
        return samples.batch
    batch, keys = {}, samples[0].batch_keys
    for key in samples[0]:
        values = [sample[key] for sample in samples]
        if key in keys.by_box:
            batch[key] = _concatenate(values)
            if key == BOXES:
                counts = torch.tensor([len(boxes) for boxes in values], device="cpu")
                batch[BOX_SAMPLE] = torch.repeat_interleave(counts)
        elif key in keys.by_view:
            views = [_stack(list(view), collate_fn_map) for view in zip(*values, strict=True)]
            is_ragged = any(isinstance(view, list) for view in views)
            batch[key] = [list(view) for view in views] if is_ragged else _stack(views, collate_fn_map)
        else:
            batch[key] = values if key in keys.lists else _stack(values, collate_fn_map)
    return batch


def _stack(values: list[Any], collate_fn_map: Any) -> Any:
    """One tensor of all the values, unless they are text or differ in shape."""
    is_text = all(isinstance(value, str | bytes | None) for value in values)
    is_ragged = len({getattr(value, "shape", None) for value in values}) > 1
    return values if is_text or is_ragged else collate(values, collate_fn_map=collate_fn_map)


def _concatenate(parts: list[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {name: _concatenate([part[name] for part in parts]) for name in parts[0]}
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    return torch.cat([torch.as_tensor(part) for part in parts])


# This is how PyTorch's documentation says to extend `default_collate`.
default_collate_fn_map[Sample] = _collate
