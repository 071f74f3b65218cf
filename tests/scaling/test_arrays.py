"""`to_dask`, and appending Dask arrays."""

import os
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import psutil
import pytest

from imagestore import ImageStore, Region
from imagestore._read import crop
from tests.kinds import assert_same, random_images, refused, with_file_kinds
from tests.scaling.support import ON_LOOPBACK, assert_equal_stores, die, holding_less_than, leftovers, on_workers, until

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")


@pytest.fixture
def small_chunks():
    with dask.config.set({"array.chunk-size": "2kB"}):
        yield


@pytest.mark.usefixtures("small_chunks")
def test_to_dask_gives_what_crop_gives(new_store, kind):
    store = new_store(**kind.options((3,)))
    store.append(kind.images(30, (3,)), [f"id {n}" for n in range(30)], fields={"mask": kind.images(30, (), "i2")})
    store.delete(["id 4"])
    view = store.select(store.ids[::-2])
    boxes = Region(top=np.arange(15), left=3, height=5, width=9)
    for source, region in [(store, np.s_[2:12, -8:]), (view, boxes), (view.field("mask"), boxes)]:
        array, wanted = source.to_dask(region), source.crop(source.ids, region)
        assert (array.shape, array.dtype) == (wanted.shape, wanted.dtype)
        keys = np.s_[:, 3, -1, 2:0, ::-3, [7, 1], (1, 2, 3), (..., None, 1), (..., [2, 0])]
        for key in (*keys, np.s_[4:9, 1:3, ::2], np.s_[:, -2:, 4:1:-2], np.s_[2:, [4, 1], 3:3]):
            np.testing.assert_array_equal(array[key].compute(), wanted[key], strict=True)
    assert store.to_dask(np.s_[:20, :20]).npartitions > 5


def test_slicing_the_array_reads_only_those_pixels(new_store, monkeypatch):
    store, images, shapes = new_store(), random_images(5), []
    store.append(images)
    array, read_boxes = store.to_dask(), crop.read_boxes

    def note_shape(*arguments):
        crops = read_boxes(*arguments)
        shapes.append(crops.shape)
        return crops

    monkeypatch.setattr(crop, "read_boxes", note_shape)
    np.testing.assert_array_equal(array[1:, 2:5, :4].compute(), images[1:, 2:5, :4])
    np.testing.assert_array_equal(array[::4].compute(), images[::4])
    new_store("corners").append(array[:, :6, :7])
    assert shapes == [(4, 3, 4), (2, 20, 24), (5, 6, 7)]


def test_tasks_carry_a_small_handle_on_one_snapshot(new_store, client):
    store, images = new_store(), random_images(2000, (8, 8))
    store.append(images, [f"id {n}" for n in range(2000)])
    with dask.config.set({"array.chunk-size": "32kB"}):
        array = store.to_dask()
    store.append(images[:1], ["later"])
    store.delete(["id 0"])
    assert len(pickle.dumps(array)) < 4096
    np.testing.assert_array_equal(array.compute(), images)
    assert array.sum().compute() == images.sum()


@pytest.mark.skipif(sys.platform == "darwin", reason="it does not list mappings")
def test_the_array_outlives_the_store_and_keeps_no_file_mapped_meanwhile(new_store):
    store, images = new_store(), random_images(5)
    store.append(images)
    array = store.to_dask()
    store.close()
    assert not [mapped for mapped in psutil.Process().memory_maps() if store._location in mapped.path]
    np.testing.assert_array_equal(array.compute(), images)


def test_a_remote_store_is_a_dask_array_too(new_store, tmp_path, backend):
    store, images = new_store(backend=backend), random_images(5)
    store.append(images)
    with store.copy(f"memory://{tmp_path.name}/store", backend=backend) as remote:
        array = pickle.loads(pickle.dumps(remote.to_dask(np.s_[2:9, 3:])))
    np.testing.assert_array_equal(array.compute(), images[:, 2:9, 3:])


def test_map_uploads_dask_arrays_segment_by_segment(new_store, tmp_path, small_shards, monkeypatch):
    monkeypatch.setattr("imagestore._read.selection._ROWS_PER_STEP", 25)
    store, images = new_store(), random_images(30, (60, 60))
    store.append(images)
    with store.map(da.from_array, f"memory://{tmp_path.name}/store") as remote:
        assert_same(remote.read(remote.ids), images)


def test_to_dask_refuses_what_is_not_one_array(new_store):
    store = new_store()
    with refused(ValueError, "has no images yet"):
        store.to_dask()
    store.append([np.ones((8, 9), "u1"), np.ones((6, 9), "u1")])
    with refused(ValueError, "vary in size.*Pass a region"):
        store.to_dask()
    with refused(ValueError, "3 boxes for the 2 rows"):
        store.to_dask(Region(top=[0, 0, 0], left=0, height=2, width=2))
    with refused(IndexError, "outside id 0"):
        store.to_dask(np.s_[:9, :9])
    with refused(IndexError, "outside id 1"):
        store.to_dask(np.s_[:7, :7]).compute()
    with refused(ValueError, "both ends"), dask.config.set({"array.chunk-size": "72B"}):
        store.to_dask(np.s_[:, :]).compute()
    assert store.select([]).to_dask(np.s_[:2, :3]).compute().shape == (0, 2, 3)


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
@with_file_kinds
def test_appending_gives_what_numpy_gives(new_store, kind, scheduler, request):
    if scheduler == "cluster":
        request.getfixturevalue("client")
    images, masks = random_images(60, (20, 24, 3), kind.dtype_near("u2")), random_images(60, (20, 24), "bool")
    stores = new_store("dask", **kind.options((3,))), new_store("numpy", **kind.options((3,)))
    for store, given in zip(stores, (da.from_array, lambda array, _: array), strict=True):
        store.append(images[:2], fields={"mask": masks[:2]})
        planar = given(images[2:50].transpose(0, 3, 1, 2).astype(images.dtype.newbyteorder(">")), (7, 1, 11, 24))
        labels = {"label": given(np.arange(48), 5)}
        ids = store.append(planar, columns=labels, fields={"mask": given(masks[2:50], 13)}, layout="CHW")
        np.testing.assert_array_equal(ids, np.arange(2, 50))
        with store.transaction():
            store.append(given(images[50:55], ((2, 0, 3), 20, 24, 3)), fields={"mask": masks[50:55]})
            store.append(images[55:], fields={"mask": given(masks[55:], 2)})
    assert_equal_stores(*stores)
    assert_same(stores[0].field("mask").read(range(60)), masks)


def test_the_array_is_not_gathered_and_a_killed_worker_is_retried(new_store, client, tmp_path):
    store, marker = new_store(), tmp_path / "died"
    array = da.random.default_rng(0).integers(256, size=(64, 1000, 900), dtype="u1", chunks=(8, -1, -1))
    new_store("imports are done").append(array[:1, :9, :9])
    with on_workers(client, "sync", lambda _: die(marker)), holding_less_than(array.nbytes // 16):
        store.append(array)
    assert marker.exists() and (store.to_dask() == array).all().compute()


@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
def test_all_that_comes_from_one_random_task_agrees(new_store, scheduler, request):
    def draw():
        return np.frombuffer(os.urandom(4 * 9 * 8), "u1").reshape(4, 9, 8)

    if scheduler == "cluster":
        request.getfixturevalue("client")
    images = da.concatenate([da.from_delayed(dask.delayed(draw)(), (4, 9, 8), "u1") for _ in range(3)])
    store, ids = new_store(), images[:, 1, 1] + 256 * da.arange(12, chunks=4)
    ids = store.append(images // 2, ids, columns={"corner": images[:, 0, :2], "n": 1}, fields={"mask": images > 127})
    stored = store.read(ids)
    np.testing.assert_array_equal(store.field("mask").read(ids), stored > 63)
    np.testing.assert_array_equal(store.column("corner") // 2, stored[:, 0, :2])
    np.testing.assert_array_equal(ids % 256 // 2, stored[:, 1, 1])


def test_what_would_be_computed_apart_from_the_images_is_refused(new_store):
    store, images = new_store(), da.ones((4, 9, 8), dtype="u1")
    with refused(TypeError, "Column 'label' is a Dask Delayed"):
        store.append(images, columns={"label": dask.delayed(np.arange)(4)})
    with refused(TypeError, "dask.array.stack"):
        store.append(list(images))
    with refused(TypeError, r"ids\.compute"):
        store.append(images, da.arange(4), fields={"mask": dict(enumerate(images.compute()))})


def test_a_dask_series_is_refused(new_store):
    pytest.importorskip("pandas")
    series = da.arange(4).to_dask_dataframe()
    with refused(TypeError, "ids is a Dask Series"):
        new_store().append(da.ones((4, 9, 8)), series)


def test_lazy_columns_beside_numpy_images(new_store):
    store, images = new_store(), random_images(3)
    store.append(images, 2 * da.arange(3), columns={"most": da.arange(9).max()})
    assert store.index.to_pydict() == {"id": [0, 2, 4], "most": [8, 8, 8]}
    assert_same(store.read(store.ids), images)


def test_one_array_for_two_fields_that_are_stored_differently(new_store):
    store, images = new_store(tile=8), random_images(3)
    with dask.config.set(delayed_pure=True):
        store.append(array := da.from_array(images), fields={"raw": array})
    assert_same(store.read(store.ids), images)
    assert_same(store.field("raw").read(store.ids), images)


def append_twice(path):
    with ImageStore.create(path) as store:
        return [store.append(da.ones((4, 9, 8), chunks=2)).tolist() for _ in range(2)]


def test_tasks_can_append_while_they_take_every_thread(client, tmp_path):
    tasks = [client.submit(append_twice, tmp_path / name) for name in "ab"]
    assert [task.result(60) for task in tasks] == [[[0, 1, 2, 3], [4, 5, 6, 7]]] * 2


@pytest.mark.slow
def test_a_commit_wakes_a_cluster_that_has_shrunk_to_nothing(new_store):
    distributed = pytest.importorskip("distributed")
    store, images = new_store(), random_images(3)
    with distributed.LocalCluster(n_workers=0, **ON_LOOPBACK) as cluster, cluster.get_client() as client:
        cluster.adapt(minimum=0, maximum=1, interval="100ms")
        with store.transaction():
            store.append(da.from_array(images))
            until(lambda: not client.nthreads())
    assert_same(store.read(store.ids), images)


def test_a_store_can_take_its_own_images(new_store):
    store, images = new_store(), random_images(5)
    store.append(images)
    assert_same(store.read(store.append(store.to_dask()[:, ::-1])), images[:, ::-1])


def fail_at(last, block, block_id=None):
    if block_id[0] == last:
        raise ZeroDivisionError("the user's own")
    return block


def test_a_failure_commits_nothing(new_store, client):
    store, images = new_store(), random_images(12)
    array = da.from_array(images, (3, -1, -1))
    with pytest.raises(ZeroDivisionError):
        store.append(array.map_blocks(partial(fail_at, 3), meta=images[:0]))
    with refused(ValueError, r"is float64 \(3, 20, 24\), but the array says uint8"):
        store.append(array.map_blocks(lambda block: block / 2, meta=images[:0]))
    with refused(ValueError, r"is uint8 \(2, 20, 24\), but the array says uint8 \(3, 20, 24\)"):
        store.append(array.map_blocks(lambda block: block[1:], meta=images[:0]))
    with refused(ValueError, "masked pixels"):
        store.append(da.ma.masked_greater(array, 100))
    with refused(ValueError, "compute_chunk_sizes"):
        store.append(array[array[:, 0, 0] > 100])
    with refused(ValueError, "may be a single image"):
        store.append(array[:, :, :3])
    assert (len(store), leftovers(store._location)) == (0, [])
    with store.transaction():
        with pytest.raises(ZeroDivisionError), store.transaction():  # noqa: PT012
            store.append(array)
            raise ZeroDivisionError
        store.append(images[::-1])
    assert_same(store.read(store.ids), images[::-1])


@pytest.mark.imports
def test_nothing_else_imports_dask(tmp_path):
    script = (
        "import sys, numpy, imagestore; store = imagestore.migrate(numpy.ones((9, 8, 8), 'u1'), sys.argv[1]);"
        "store.crop(store.append(store.read([0])), numpy.s_[:2, :2]);"
        "assert not {'dask', 'distributed', 'fsspec'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "store"], check=True)
