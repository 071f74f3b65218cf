"""Migrate pickled batches once, and from then on crop them with one call."""

import pickle
import tempfile
from pathlib import Path

import numpy as np

import imagestore
from imagestore import Region


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    for number in range(3):
        batch = dict(enumerate(random.integers(256, size=(100, 300, 300), dtype=np.uint8)))
        (folder / f"batch_{number}.pkl").write_bytes(pickle.dumps(batch))

    with imagestore.migrate(folder / "batch_*.pkl", folder / "photos.zarr") as store:
        store.verify()
        thumbs = store.crop(store.ids, np.s_[:50, :50])
        print("The same corner of every image:", thumbs.shape)

        # The index remembers where each image came from.
        found = store.where((store.column("source") == "batch_2.pkl") & (store.column("key") == 7))
        assert np.array_equal(store[found.ids[0]], batch[7])
        print("Key 7 of batch_2.pkl is id", found.ids[0])

        ids = random.choice(store.ids, 64)
        tops, lefts = random.integers(251, size=(2, 64))
        patches = store.crop(ids, Region(top=tops, left=lefts, height=50, width=50))
        print("A box of its own in each:", patches.shape)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
