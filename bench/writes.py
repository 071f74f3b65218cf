"""Appending, against a plain write and fsync of the same bytes, and over a long life."""

import importlib.util
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.data import Images
from bench.harness import Result, alternate, timed, write_and_sync
from imagestore import ImageStore


def run(folder: Path, quick: bool) -> Iterator[Result]:
    for backend in ("zarr", "hdf5"):
        for part in (_batches, _large_images, _single_images):
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                yield from part(Path(scratch), backend, quick)


def _new_paths(folder: Path) -> Iterator[Path]:
    return (folder / str(number) for number in itertools.count())


def _batches(folder: Path, backend: str, quick: bool) -> Iterator[Result]:
    batch, paths = next(Images(100 if quick else 4000).batches()), _new_paths(folder)
    with ImageStore.create(folder / "store", backend=backend) as store:
        contenders = {"ours": lambda: store.append(batch), "plain": lambda: write_and_sync(next(paths), batch)}
        times = alternate(contenders, 2 if quick else 9)
    ratio = times["plain"].median / times["ours"].median
    yield Result(
        f"{backend}: appending {len(batch):,} images, against a plain write", ratio, at_least=0.8, detail=times
    )


def _large_images(folder: Path, backend: str, quick: bool) -> Iterator[Result]:
    image, paths = next(Images(1, (2048, 2048, 3)).batches()), _new_paths(folder)
    with (
        ImageStore.create(folder / "store", backend=backend) as store,
        ImageStore.create(folder / "one", backend=backend) as one,
    ):

        def mapped() -> None:
            with one.map(lambda batch: batch, next(paths), backend=backend) as result:
                assert result.dtype == np.uint8

        one.append(image)
        contenders = {"append of an array": lambda: store.append(image), "map of it alone to a new store": mapped}
        if importlib.util.find_spec("torch") and not quick:
            import torch

            contenders["append of a tensor"] = lambda: store.append(torch.from_numpy(image))
        times = alternate(contenders | {"plain": lambda: write_and_sync(next(paths), image)}, 2 if quick else 31)
        # A new store's folders and first commit cost the same for any number of images.
        count = 2 if quick else 16
        several = image.repeat(count, axis=0)
        one.append(several[1:])
        in_bulk = alternate({"ours": mapped, "plain": lambda: write_and_sync(next(paths), several)}, 1 if quick else 5)
    ratio = in_bulk["ours"].median / in_bulk["plain"].median
    yield Result(f"{backend}: time for map of {count} images of 2048x2048x3", ratio, at_most=2, detail=in_bulk)
    for name in contenders:
        detail = {"ours": times[name], "plain": times["plain"]}
        ratio = times[name].median / times["plain"].median
        yield Result(f"{backend}: time for one 2048x2048x3 image, {name}", ratio, at_most=2, detail=detail)


def _single_images(folder: Path, backend: str, quick: bool) -> Iterator[Result]:
    """The last appends take turns with a new store's first, so that the disk's mood is the same for both."""
    image, count = next(Images(1).batches()), 100 if quick else 20_000
    compared = count // 20
    with (
        ImageStore.create(folder / "old", backend=backend) as old,
        ImageStore.create(folder / "new", backend=backend) as new,
    ):
        before = [timed(lambda: old.append(image)) for _ in range(count - compared)]
        times = alternate({"first": lambda: new.append(image), "last": lambda: old.append(image)}, compared)
    detail = times | {"mean of all": f"{statistics.mean(before) * 1e3:.3f} ms"}
    ratio, work = times["last"].median / times["first"].median, f"{backend}: {count:,} appends of one image"
    yield Result(f"{work}, time of the last against the first", ratio, at_most=1, detail=detail)
    yield Result(work, sum(path.is_file() for path in (folder / "old").rglob("*")), "files", at_most=99)
