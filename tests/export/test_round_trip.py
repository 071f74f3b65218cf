import pytest

import imagestore
from tests.export.support import dest_of, run
from tests.kinds import assert_same, random_images


@pytest.mark.parametrize("name", ["hdf5", "zarr", "parquet", "png"])
def test_an_export_migrates_back(new_store, name):
    images = random_images(3, (20, 24, 3))
    new_store().append(images, columns={"label": [5, 6, 7]})
    run("export", "store", *dest_of(name))
    with imagestore.migrate(dest_of(name)[0], "back", labels="out/index.csv" if name == "png" else None) as back:
        assert_same(back.read(back.ids), images)
        assert back.column("label").tolist() == [5, 6, 7]
