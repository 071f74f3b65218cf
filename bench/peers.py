"""Random 50x50 crops of 300x300 images beside the other libraries, cached and from disk. Draws the chart."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

from bench.contenders import Blosc2, H5py, Lmdb, MemoryMap, Ours, Pickle, TensorStore, Zarr
from bench.contest import contest, entered
from bench.data import Images
from bench.harness import CAN_EVICT, Result

PEERS = {
    MemoryMap: "numpy",
    Lmdb: "lmdb",
    H5py: "h5py",
    Blosc2: "blosc2",
    TensorStore: "tensorstore",
    Zarr: "zarr",
    Pickle: "pickle",
}
TITLES = {"cached": "In the page cache", "evicted": "From disk"}


def run(folder: Path, quick: bool) -> Iterator[Result]:
    if missing := [module for module in PEERS.values() if not importlib.util.find_spec(module)]:
        raise SystemExit(f'{missing[0]} is not installed. In the checkout, run: pip install -e ".[bench]"')
    images = Images(100 if quick else 24_000)
    sizes = {"batch": 64, "rounds": 1} if quick else {"batch": 4096, "rounds": 5}
    closest = []
    with entered(Ours, folder, images) as ours:
        # One peer at a time, so that both sides fit in the cache.
        for kind in PEERS:
            with entered(kind, folder, images) as peer:
                for cache in TITLES if CAN_EVICT else ["cached"]:
                    lasting = {"seconds": 0.2, "warm_up": 4} if cache == "cached" and not quick else {}
                    us, them = contest([ours, peer], cache, **sizes, **lasting)
                    detail = {"cache": cache, "peer": kind.name, "ours": us, "theirs": them}
                    yield Result(f"{TITLES[cache]}, against {kind.name}", us.rate / them.rate, detail=detail)
                    if cache == "cached":
                        closest.append((us.rate / them.rate, kind.name))
    ratio, name = min(closest)
    yield Result(f"In the page cache, against the best of them ({name})", ratio, at_least=3)


def draw(results: list[Result], path: Path) -> None:
    """A bar for each contender's median rate, with a line from its slowest round to its fastest.

    imagestore runs once beside each peer, and its bar is the middle one of those runs.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.3), dpi=110, layout="constrained")
    figure.suptitle("Random 50x50 crops of 300x300 images, in crops a second", fontweight="bold")
    for axes, (cache, title) in zip(figure.subplots(1, 2), TITLES.items(), strict=True):
        details = [result.detail for result in results if result.detail.get("cache") == cache]
        if not details:
            axes.set_axis_off()
            continue
        ours = sorted((each["ours"] for each in details), key=lambda score: score.rate)[len(details) // 2]
        scores = {"imagestore": ours} | {each["peer"]: each["theirs"] for each in details}
        fastest = max(score.rates[-1] for score in scores.values())
        for name, score in sorted(scores.items(), key=lambda item: item[1].rate):
            spread = [[score.rate - score.rates[0]], [score.rates[-1] - score.rate]]
            axes.barh(name, score.rate, xerr=spread, color="#1f6feb" if score is ours else "#aeb6c0", ecolor="#57606a")
            axes.text(score.rates[-1] + fastest / 60, name, f"{float(f'{score.rate:.2g}'):,.0f}", va="center")
        axes.set(title=title, xticks=[], xlim=(0, 1.27 * fastest))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)
