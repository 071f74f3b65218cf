"""A remote handle in other processes."""

import multiprocessing

import numpy as np
import pytest

from imagestore import ImageStore
from tests.kinds import random_images

IMAGES = random_images(40)

# Python warns of any fork in a process with threads, and a DataLoader forks all the same.
pytestmark = pytest.mark.parametrize(
    "method",
    [
        pytest.param(method, marks=pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"))
        for method in ("fork", "spawn")
        if method in multiprocessing.get_all_start_methods()
    ],
)


@pytest.fixture(params=["http", "s3"])
def store(request, new_store):
    server, local = request.getfixturevalue(request.param), new_store()
    local.append(IMAGES)
    if request.param == "http":
        remote = ImageStore.open(f"{server.url}/store")
    else:
        remote = local.copy(server.url, storage_options=server.options)
    with remote:
        yield remote


def _crop_and_close(store, results):
    results.put(store.crop(store.ids, np.s_[2:9, 3:11]))
    store.close()


def test_worker_processes(store, method):
    """Children read through a handle that has connections open, which stay good in the parent."""
    context = multiprocessing.get_context(method)
    assert np.array_equal(store.read(store.ids), IMAGES)
    results = context.Queue()
    workers = [context.Process(target=_crop_and_close, args=(store, results)) for _ in range(2)]
    for worker in workers:
        worker.start()
    for _ in workers:
        assert np.array_equal(results.get(timeout=60), IMAGES[:, 2:9, 3:11])
    for worker in workers:
        worker.join()
    assert np.array_equal(store.read(store.ids), IMAGES)


@pytest.mark.slow
def test_data_loader(store, method):
    """Two epochs, with new workers for each, while the parent reads too."""
    torch = pytest.importorskip("torch")
    from imagestore.torch import FeedDataset

    dataset = FeedDataset(store, 5, np.s_[2:9, 3:11], shuffle=True)
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context=method)
    for _ in range(2):
        seen = []
        for batch in loader:
            seen += batch["id"].tolist()
            assert np.array_equal(batch["image"].numpy(), IMAGES[batch["id"].numpy(), 2:9, 3:11])
            assert np.array_equal(store[seen[-1]], IMAGES[seen[-1]])
        assert sorted(seen) == list(range(len(IMAGES)))
