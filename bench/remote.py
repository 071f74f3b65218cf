"""50x50 crops over the network: what each costs, and their speed beside stock zarr on the same store and server.

The servers are on loopback, and hold each request for 20 ms. S3 is SeaweedFS, and is left out unless `weed` is
on PATH.
"""

import asyncio
import importlib.util
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.harness import Result, alternate, timed
from bench.slow_server import slow_server
from imagestore import ImageStore, Region
from tests.remote.seaweed import BUCKET, LOOPBACK, seaweed, storage_options

SIDE, CROP = 300, 50
BOX = np.s_[100:150, 100:150]  # one box for all, since zarr can then take a batch in one call
KINDS = {"raw.zarr": {}, "raw.h5": {}, "tiles.zarr": {"tile": 64}, "zstd.zarr": {"compression": "zstd"}}


def costs(url, options, traffic, local, batch, work):
    """Requests and bytes for each crop, from before the store is opened, so that everything is counted."""
    random, before = np.random.default_rng(1), np.array(traffic)
    batches = random.permutation(len(local))[: 4 * batch].reshape(4, batch)
    with ImageStore.open(url, storage_options=options) as store:
        for ids in batches:
            top, left = random.integers(0, SIDE - CROP + 1, (2, batch))
            region = Region(top=top, left=left, height=CROP, width=CROP)
            assert np.array_equal(store.crop(ids, region), local.crop(ids, region))
        requests, received = (np.array(traffic) - before).tolist()
        # Neighbours share requests, and in a far larger store a batch has none.
        alone, before = range(0, len(local), len(local) // 8), traffic[0]
        store.crop(alone, BOX)
    detail = {"crops": f"{batches.size:,} of {len(local):,} images", "far apart": (traffic[0] - before) / len(alone)}
    yield Result(f"{work}: requests a crop", requests / batches.size, "requests", at_most=1, detail=detail)
    yield Result(f"{work}: received a crop, with headers", received / batches.size / 1024, "KiB", at_most=32)


def zarr_set_ups(url, options):
    """Stock zarr's ways to get a batch of crops, each with as many requests at once as it can use."""
    import aiohttp
    import zarr
    from zarr.core.sync import sync

    async def wide_session(**arguments):
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=256), **arguments)

    pool = {"config_kwargs": {"max_pool_connections": 256}} if options else {"get_client": wide_session}
    array = zarr.open_array(f"{url}/image", mode="r", zarr_format=3, storage_options=options | pool)

    async def each_crop(ids, at_once):
        turns = asyncio.Semaphore(at_once)

        async def crop(row):
            async with turns:
                return await array.async_array.getitem((row, *BOX))

        return np.stack(await asyncio.gather(*map(crop, ids.tolist())))

    def one_selection(ids):
        with zarr.config.set({"async.concurrency": 256}):
            return array.oindex[ids, *BOX]

    return {
        "one selection": one_selection,
        "32 tasks": lambda ids: sync(each_crop(ids, 32)),
        "128 tasks": lambda ids: sync(each_crop(ids, 128)),
        "256 tasks": lambda ids: sync(each_crop(ids, 256)),
    }


def speed(url, options, local, batch, rounds, work):
    random, set_ups = np.random.default_rng(2), zarr_set_ups(url, options)

    def some_ids():
        return random.permutation(len(local))[:batch]

    with ImageStore.open(url, storage_options=options) as store:
        ids = some_ids()
        for crop in (set_ups["256 tasks"], lambda ids: store.crop(ids, BOX)):  # also opens their connections
            assert np.array_equal(crop(ids), local.crop(ids, BOX))
        tried = {name: timed(lambda crop=crop: crop(ids)) for name, crop in set_ups.items()}
        best = set_ups[min(tried, key=tried.get)]
        times = alternate({"ours": lambda: store.crop(some_ids(), BOX), "zarr": lambda: best(some_ids())}, rounds)
    detail = {
        f"imagestore, {batch} crops": times["ours"],
        "zarr at its best": times["zarr"],
        "zarr's set-ups": ", ".join(f"{name} {seconds:.2f} s" for name, seconds in tried.items()),
    }
    ratio = times["zarr"].median / times["ours"].median
    yield Result(f"{work}: speed against stock zarr, 20 ms a request", ratio, at_least=5, detail=detail)


def run(folder: Path, quick: bool) -> Iterator[Result]:
    if not importlib.util.find_spec("s3fs"):
        print("Left out: it needs the remote extra.")
        return
    count, batch, rounds = (128, 16, 1) if quick else (4000, 256, 7)
    with ImageStore.create(folder / "raw.zarr") as local:
        for seed in range(8):  # noise of six bits, which compresses about as a photograph does
            local.append(np.random.default_rng(seed).integers(0, 64, (count // 8, SIDE, SIDE), np.uint8))
        for name, settings in list(KINDS.items())[1:]:
            local.copy(folder / name, **settings).close()
        with slow_server(folder) as (port, traffic):
            for name in KINDS:
                yield from costs(f"http://{LOOPBACK}:{port}/{name}", {}, traffic, local, batch, f"HTTP, {name}")
            yield from speed(f"http://{LOOPBACK}:{port}/raw.zarr", {}, local, batch, rounds, "HTTP, raw.zarr")
        if quick or not shutil.which("weed"):
            return
        (folder / "seaweed").mkdir()
        with seaweed(folder / "seaweed") as upstream, slow_server(upstream) as (port, traffic):
            url, options = f"s3://{BUCKET}/raw.zarr", storage_options(port)
            local.copy(url, storage_options=storage_options(upstream)).close()
            yield from costs(url, options, traffic, local, batch, "S3, raw.zarr")
            yield from speed(url, options, local, batch, rounds, "S3, raw.zarr")
