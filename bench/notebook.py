"""Does looking at 2,000,000 images take longer than looking at 2,000?

Times are Python's: from the request to the HTML, or to the message that the browser gets. The browser draws
the same 24 thumbnails whatever the store's size.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness import Result, Timing, alternate, timed
from imagestore import ImageStore

SIDE = 32
BATCH = 50_000
TARGET = 2


def _build(path: Path, count: int, named: bool) -> Path:
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (min(count, BATCH), SIDE, SIDE), np.uint8)
    with ImageStore.create(path) as store, store.transaction():
        for first in range(0, count, len(images)):
            ids = [f"scan/{number:08}.png" for number in range(first, first + len(images))] if named else None
            columns = {"label": random.integers(0, 10, len(images)), "score": random.random(len(images), np.float32)}
            store.append(images, ids, columns=columns)
    return path


def _request(explorer: Any, name: str, *values: Any) -> str:
    """What the explorer does for a click, and the text that it would send."""
    getattr(explorer, f"_on_{name}")(*values)
    return json.dumps(explorer._page)


def _first_page(store: ImageStore) -> None:
    explorer = store.explore()
    json.dumps(explorer._page)
    explorer.close()


def _newly_opened(path: Path, look: Callable[[ImageStore], object]) -> float:
    """The seconds to open a store and look at it. A new handle checks each index file that it uses."""
    stores = []

    def open_and_look() -> None:
        stores.append(ImageStore.open(path))
        look(stores[0])

    seconds = timed(open_and_look)
    stores[0].close()
    return seconds


def _ratio(work: str, timings: dict[str, Timing], at_most: float | None = TARGET) -> Result:
    small, large = timings.values()
    return Result(work, large.median / small.median, at_most=at_most, detail={k: str(v) for k, v in timings.items()})


def _compare(paths: dict[str, Path], ids: str, rounds: int) -> Iterator[Result]:
    random = np.random.default_rng(1)
    stores = {name: ImageStore.open(path) for name, path in paths.items()}
    explorers = {name: store.explore() for name, store in stores.items()}

    def turn(name: str) -> None:
        pages, current = len(stores[name]) // 24, explorers[name]._page["page"]
        _request(explorers[name], "page", (current + int(random.integers(1, pages))) % pages)  # never the same one

    yield _ratio(f"repr, {ids}", alternate({name: store._repr_html_ for name, store in stores.items()}, rounds))
    yield _ratio(f"a random page, {ids}", alternate({name: partial(turn, name) for name in stores}, rounds))
    for work, look in (("open and repr", ImageStore._repr_html_), ("open and first page", _first_page)):
        seconds = [[_newly_opened(path, look) for path in paths.values()] for _ in range(rounds)]
        timings = {name: Timing(list(own)) for name, own in zip(paths, zip(*seconds, strict=True), strict=True)}
        yield _ratio(f"{work}, {ids}", timings)

    name, explorer = list(explorers.items())[-1]
    sorting = timed(partial(_request, explorer, "sort", "score", False))
    yield Result(f"sort {name} by a float column, {ids}", sorting * 1e3, "ms")
    _request(explorer, "sort", None, False)
    filtering = timed(partial(_request, explorer, "filter", [["label", "=", "3"]]))
    yield Result(f"filter {name} by a label, {ids}", filtering * 1e3, "ms")
    for opened in (*explorers.values(), *stores.values()):
        opened.close()


def run(folder: Path, quick: bool) -> Iterator[Result]:
    counts = (2_000, BATCH if quick else 2_000_000)
    for ids, named in (("int ids", False), ("string ids", True)):
        paths = {f"{count:,} images": _build(folder / f"{ids} {count}", count, named) for count in counts}
        yield from _compare(paths, ids, 3 if quick else 31)
