"""Migrating folders of JPEGs on two workers against one, and the client's memory as the input grows."""

import contextlib
import io
import logging
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from PIL import Image

import imagestore
from bench.data import Photographs
from bench.harness import Result, Timing, in_new_process, peak_private_bytes, settle, timed

FOLDERS = 100
WAYS = {
    "--workers 1": partial(contextlib.nullcontext, {"workers": 1}),
    "--workers 2": partial(contextlib.nullcontext, {"workers": 2}),
    "Dask, 1 worker": lambda: _cluster(1),
    "Dask, 2 workers": lambda: _cluster(2),
    "no workers": partial(contextlib.nullcontext, {}),
}


def run(folder: Path, quick: bool) -> Iterator[Result]:
    files, store = 200 if quick else 10_000, folder / "store.zarr"
    classes = _write_jpegs(folder / "in", files)
    timings = {name: Timing([]) for name in WAYS}
    for _ in range(1 if quick else 3):
        for name, way in WAYS.items():
            with way() as options:  # an idle cluster takes some of a core, so each runs only for its own turn
                timings[name].rounds.append(timed(partial(_migrate, classes, store, files, options)))
            shutil.rmtree(store)
            settle()
    for fewer, more, target in (
        ("--workers 1", "--workers 2", 1.6),
        ("Dask, 1 worker", "Dask, 2 workers", 1.6),
        ("no workers", "--workers 2", None),
    ):
        yield Result(
            f"Migrating {files:,} JPEGs of about 375x500: {more} against {fewer}",
            timings[fewer].median / timings[more].median,
            at_least=target,
            detail={name: str(timings[name]) for name in (fewer, more)},
        )
    for name in ("--workers 2", "Dask, 2 workers"):
        peaks = []
        with WAYS[name]() as options:
            for share in (10, 1):
                migrate = partial(_migrate, classes[: FOLDERS // share], store, files // share, options)
                peaks.append(in_new_process(peak_private_bytes, migrate) / 1e6)
                shutil.rmtree(store)
        yield Result(
            f"The client's peak private memory with {name}, {files:,} JPEGs over {files // 10:,}",
            peaks[1] / peaks[0],
            at_most=1.2,
            detail={"a tenth": f"{peaks[0]:.0f} MB", "all": f"{peaks[1]:.0f} MB"},
        )


def _write_jpegs(folder: Path, files: int) -> list[Path]:
    """Class folders of photographs that vary in size, as ImageNet's do."""
    photographs, jpegs = Photographs(200, (375, 500, 3)), []
    for number in range(photographs.count):
        Image.fromarray(photographs[number][number % 40 :]).save(jpeg := io.BytesIO(), "JPEG", quality=90)
        jpegs.append(jpeg.getvalue())
    classes = [folder / f"class_{number}" for number in range(FOLDERS)]
    for number in range(files):
        classes[number % FOLDERS].mkdir(parents=True, exist_ok=True)
        (classes[number % FOLDERS] / f"{number}.jpg").write_bytes(jpegs[number % 199])
    settle()
    return classes


@contextlib.contextmanager
def _cluster(workers: int) -> Iterator[dict[str, Any]]:
    from distributed import LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    quiet = {"silence_logs": logging.ERROR, "scheduler_kwargs": {"dashboard": False}}
    # Dask puts its workers' settings for malloc and threads in our environment, where they would slow all later runs.
    with patch.dict(os.environ):
        cluster = LocalCluster(n_workers=workers, threads_per_worker=1, processes=True, **loopback, **quiet)
    with cluster:
        yield {"client": cluster.scheduler_address}


def _migrate(sources: list[Path], store: Path, count: int, options: dict[str, Any]) -> None:
    with imagestore.migrate(sources, store, **options) as migrated:
        assert len(migrated) == count
