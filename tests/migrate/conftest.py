import pytest

import imagestore


@pytest.fixture
def migrate(tmp_path):
    """`imagestore.migrate` into tmp_path/store.zarr, or a store of another name, closed afterwards."""
    stores = []

    def call(sources, name="store.zarr", **options):
        stores.append(imagestore.migrate(sources, tmp_path / name, **options))
        return stores[-1]

    yield call
    for store in stores:
        if store is not None:
            store.close()
