"""Checks that the HTTP and S3 tests share."""

import multiprocessing
import traceback

import numpy as np
import pytest

# Python warns of any fork in a process with threads, and a DataLoader forks all the same.
each_start_method = pytest.mark.parametrize(
    "method",
    [
        pytest.param(method, marks=pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"))
        for method in ("fork", "spawn")
        if method in multiprocessing.get_all_start_methods()
    ],
)


def everything_shown(error):
    """An error's traceback, and every error chained to it, even those that Python would not print."""
    if error is None:
        return ""
    lines = [*traceback.format_exception_only(error), repr(error), repr(vars(error))]
    return "".join([*lines, everything_shown(error.__cause__), everything_shown(error.__context__)])


def _crop_and_close(store, results):
    results.put(store.crop(store.ids, np.s_[2:9, 3:11]))
    store.close()


def check_workers(store, images, method):
    """Children read through a handle that has connections open, which stay good in the parent."""
    context = multiprocessing.get_context(method)
    assert np.array_equal(store.read(store.ids), images)
    results = context.Queue()
    workers = [context.Process(target=_crop_and_close, args=(store, results)) for _ in range(2)]
    for worker in workers:
        worker.start()
    for _ in workers:
        assert np.array_equal(results.get(timeout=60), images[:, 2:9, 3:11])
    for worker in workers:
        worker.join()
    assert np.array_equal(store.read(store.ids), images)


def check_data_loader(store, images, method):
    """Two epochs, with new workers for each, while the parent reads too."""
    torch = pytest.importorskip("torch")
    from imagestore.torch import FeedDataset

    dataset = FeedDataset(store, 5, np.s_[2:9, 3:11], shuffle=True)
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context=method)
    for _ in range(2):
        seen = []
        for batch in loader:
            seen += batch["id"].tolist()
            assert np.array_equal(batch["image"].numpy(), images[batch["id"].numpy(), 2:9, 3:11])
            assert np.array_equal(store[seen[-1]], images[seen[-1]])
        assert sorted(seen) == list(range(len(images)))
