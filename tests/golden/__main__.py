import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np

from imagestore import ImageStore, migrate
from imagestore._manifest import VERSION
from tests.golden import HERE, contents
from tests.kinds import KINDS


def write(folder):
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


with tempfile.TemporaryDirectory() as scratch:
    write(Path(scratch))
    shutil.make_archive(str(HERE / f"format-{VERSION}"), "xztar", scratch, owner="root", group="root")
