"""Random 224x224 crops of zstd tiles of photographs, cached, beside the other compressed array stores."""

from collections.abc import Iterator
from pathlib import Path

from bench.contenders import Blosc2Zstd, OursZstd, TensorStoreZstd
from bench.contest import contest, entered
from bench.data import Photographs
from bench.harness import Result


def run(folder: Path, quick: bool) -> Iterator[Result]:
    images = Photographs(4 if quick else 320, (1024, 1024, 3))
    with entered(OursZstd, folder, images) as ours:
        for kind in (Blosc2Zstd, TensorStoreZstd):
            with entered(kind, folder, images) as peer:
                us, them = contest(
                    [ours, peer], "cached", batch=8 if quick else 256, side=224, rounds=1 if quick else 9
                )
                ratios = f"{images.nbytes / ours.size():.2f}x ours, {images.nbytes / peer.size():.2f}x theirs"
            detail = {"ours": us, "theirs": them, "compression": ratios}
            yield Result(f"zstd tiles, against {kind.name}", us.rate / them.rate, at_least=1, detail=detail)
