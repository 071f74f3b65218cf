"""Stores of each released format, which every later version must open whole and append to.

`python -m tests.golden` writes those of the current format. Once a format is released, its file is never
written again, and `contents` never changes. They are compressed because shards are mostly empty space.
"""

import pickle
from pathlib import Path

import numpy as np

from imagestore import ImageStore, migrate
from tests.kinds import KINDS

HERE = Path(__file__).parent


def contents(variable, string_ids):
    """Ids, images, masks and columns of nine rows, by arithmetic that no library version can change."""
    ids = [f"é-{number}" if string_ids else number for number in range(9)]
    sizes = [(10 + number % 3, 12 - number % 4) if variable else (10, 12) for number in range(9)]
    images = [
        (np.arange(height * width * 3) * 263 + number).astype("uint16").reshape(height, width, 3)
        for number, (height, width) in enumerate(sizes)
    ]
    columns = {
        "label": [None if number == 4 else number % 3 for number in range(9)],
        "name": [f"image {number}" for number in range(9)],
        "box": [[number / 2, 1.0] for number in range(9)],
    }
    return ids, images, [image[..., 0] % 3 == 0 for image in images], columns


def write_stores(folder):
    for kind in KINDS:
        ids, images, masks, columns = contents(kind.variable, string_ids=kind.tile is not None)
        with ImageStore.create(folder / kind.name, **kind.options((3,))) as store:
            for rows in (slice(0, 7), slice(7, 9)):
                some = {name: values[rows] for name, values in columns.items()}
                store.append(images[rows], ids[rows], columns=some, fields={"mask": masks[rows]})
            store.update(ids[0], {"name": "renamed"})
            store.delete(ids[2])

    # Migrated, with the first odd size in the second file.
    sources, images = folder / "sources", contents(variable=True, string_ids=False)[1]
    sources.mkdir()
    for number, batch in enumerate([np.stack([images[0]] * 2), images[1:3]]):
        (sources / f"{number}.pkl").write_bytes(pickle.dumps(dict(enumerate(batch)), 4))
        for backend in ("zarr", "hdf5"):
            migrate(sources, folder / f"migrated-{backend}", backend=backend).close()
