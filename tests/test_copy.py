import io
import pickle
import warnings

import numpy as np
import pytest
from PIL import Image

from imagestore import Field, ImageStore, ImageStoreError, Region, migrate
from imagestore._read.selection import Selection
from tests.kinds import assert_same, random_images, refused, stock_array

IMAGES, MASKS = random_images(4, (20, 24, 3)), random_images(4, dtype="bool")


@pytest.fixture(autouse=True)
def several_steps(monkeypatch):
    monkeypatch.setattr("imagestore._read.selection._ROWS_PER_STEP", 3)


@pytest.fixture
def store(new_store):
    store = new_store(tile=8, compression="zstd")
    store.append(IMAGES, list("abcd"), columns={"label": [1, None, 3, 4]}, fields={"mask": MASKS})
    return store


def test_a_copy_is_compact_and_keeps_everything(store, tmp_path):
    store.delete("a")
    with store.copy(tmp_path / "copy.h5") as copy:
        assert copy.index == store.index
    assert_same(stock_array(tmp_path / "copy.h5"), IMAGES[1:])
    assert_same(stock_array(tmp_path / "copy.h5", "mask"), MASKS[1:])


def test_a_region_makes_thumbnails_of_every_field(store, tmp_path):
    with store.copy(tmp_path / "thumbs", region=Region(top=[0, 1, 2, 3], left=1, height=5, width=3)) as thumbs:
        assert_same(thumbs.read(store.ids), [IMAGES[i, i : i + 5, 1:4] for i in range(4)])
        assert_same(thumbs.field("mask").read(store.ids), [MASKS[i, i : i + 5, 1:4] for i in range(4)])


def test_crops_of_an_extra_field_keep_its_axes(new_store, tmp_path):
    store, bands = new_store("grey"), random_images(4, (20, 24, 7))
    store.append(IMAGES[..., 0], fields={"bands": bands})
    with store.copy(tmp_path / "crops", region=np.s_[:3, :4]) as crops:
        assert_same(crops.field("bands").read(crops.ids), bands[:, :3, :4])


def test_tiles_give_way_to_a_compression_that_keeps_files(store, tmp_path):
    with store.copy(tmp_path / "copy", compression="png") as copy:
        assert_same(copy.read(store.ids), IMAGES)
        assert copy.encoded(["a"])[0].as_py().startswith(b"\x89PNG")
    with refused(ValueError, "Leave tile out"):
        store.copy(tmp_path / "tiled", compression="png", tile=8)


def test_a_field_is_copied_alone(store, tmp_path):
    with store.field("mask").copy(tmp_path / "masks") as masks:
        assert_same(masks.read(store.ids), MASKS)


def test_an_empty_view_keeps_its_shape_and_columns(store, tmp_path):
    with store.select([]).copy(tmp_path / "none") as none:
        assert (len(none), none.shape, none.index.schema) == (0, (20, 24, 3), store.index.schema)


def test_map_changes_shape_and_dtype(store, tmp_path):
    with store.map(lambda batch: batch[:, ::2].mean(axis=3, dtype="float32"), tmp_path / "grey") as grey:
        assert_same(grey.read(store.ids), IMAGES[:, ::2].mean(axis=3, dtype="float32"))
        assert_same(grey.field("mask").read(store.ids), MASKS)
        assert grey.index == store.index


def test_map_calls_a_function_that_has_no_length(store, tmp_path):
    class CachedInversion(dict):
        def __call__(self, batch):
            return ~batch

    with store.map(CachedInversion(), tmp_path / "inverted") as inverted:
        assert_same(inverted.read(store.ids), ~IMAGES)


def test_map_stores_raw_what_png_cannot_hold(new_store, tmp_path):
    store, floats = new_store("png", compression="png"), IMAGES[..., 0].astype("float32")
    store.append(IMAGES[..., 0])
    with store.map(lambda batch: [Image.fromarray(each).convert("F") for each in batch], tmp_path / "raw") as raw:
        assert_same(raw.read(raw.ids), floats)
    with pytest.raises(ImageStoreError):
        store.map(lambda batch: list(batch[:, 0]), tmp_path / "lines")


def test_map_warns_of_boxes_if_any_image_changes_size_and_only_then(new_store, tmp_path):
    store, box = new_store("boxed"), {"top": 1.0, "left": 1.0, "height": 2.0, "width": 2.0}
    store.append([*IMAGES[:3, :10], IMAGES[3]], columns={"objects": [[box]] * 4})
    with pytest.warns(UserWarning, match="will not lie on their objects"):  # Only the second batch changes.
        store.map(lambda batch: [image[:10] for image in batch], tmp_path / "cut").close()

    def as_png(image):
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        store.map(lambda batch: list(map(as_png, batch)), tmp_path / "files", compression="original").close()


def test_map_over_sizes_that_only_differ_late(new_store, tmp_path):
    store, images = new_store(), [*IMAGES[:3], IMAGES[3, :7]]
    store.append(images)
    with store.map(lambda batch: [image[::-1] for image in batch], tmp_path / "flipped") as flipped:
        assert_same(flipped.read(store.ids), [image[::-1] for image in images])
    with store.map(lambda batch: [image[:5] for image in batch], tmp_path / "alike") as alike:
        assert alike.shape == (5, 24, 3)


def test_a_large_extra_field_makes_the_batches_small(new_store, tmp_path, monkeypatch):
    iter_batches, scans, sizes = Selection.iter_batches, random_images(4, (100, 100)), []
    monkeypatch.setattr(Selection, "iter_batches", lambda self: iter_batches(self, 10_000))
    store = new_store("scanned")
    store.append(IMAGES, fields={"scan": scans})
    with store.map(lambda batch: sizes.append(len(batch)) or batch, tmp_path / "copy") as copy:
        assert_same(copy.field("scan").read(copy.ids), scans)
    assert sizes == [1] * 4


def test_a_failed_copy_leaves_nothing(store, tmp_path):
    with refused(ValueError, "got 1 images"):  # The second batch fails.
        store.map(lambda batch: IMAGES[:3], tmp_path / "copy")
    with refused(IndexError, "id 'a'"):
        store.copy(tmp_path / "copy", region=np.s_[:50, :50])
    with refused(TypeError, "'tiles' is not an option"):
        store.copy(tmp_path / "copy", tiles=8)
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"fn": lambda batch: np.array(3)}, "got 3 images"),
        ({"fn": lambda batch: dict(enumerate(batch))}, "got 3 images"),
        ({"fn": np.flip, "layout": "CHW"}, "channels last"),
        ({"region": np.s_[:50, :50]}, "reaches outside"),
        ({"fields": {"masks": Field()}}, r"some of \['mask'\]"),
        ({"fields": ["mask"]}, r"some of \['mask'\]"),
    ],
)
def test_a_plain_mistake_spares_the_store_to_be_overwritten(store, tmp_path, mistake, message):
    with store.copy(tmp_path / "old") as old:
        with pytest.raises(ImageStoreError, match=message):
            (store.map if "fn" in mistake else store.copy)(dest=tmp_path / "old", overwrite=True, **mistake)
        old.verify()


def test_a_shape_settles_the_axes_of_what_map_returns(store, tmp_path):
    with store.map(lambda batch: batch.swapaxes(1, 3), tmp_path / "copy", shape=(3, 24, 20)) as swapped:
        assert_same(swapped.read(store.ids), IMAGES.swapaxes(1, 3))


def test_one_box_does_not_cut_fields_that_differ_in_size(new_store, tmp_path):
    store = new_store("halved")
    store.append(IMAGES, fields={"mask": MASKS[:, ::2, ::2]})
    with refused(ValueError, "Id 0 .* 10x12 'mask' for a 20x24 'image'"):
        store.copy(tmp_path / "copy", region=np.s_[:5, :5])


def test_a_store_is_never_copied_onto_itself(store, tmp_path):
    with refused(ValueError, "onto itself"):
        store.copy(tmp_path / "x" / ".." / "store", overwrite=True)
    with ImageStore.open(tmp_path / "store") as again:
        assert_same(again.read(store.ids), IMAGES)


def test_a_copy_remembers_only_the_sources_that_it_has(tmp_path):
    np.save(tmp_path / "a.npy", IMAGES[:2])
    with migrate(tmp_path / "*.npy", tmp_path / "store") as early:
        early.copy(tmp_path / "whole").close()
        pinned = pickle.dumps(early)
    np.save(tmp_path / "b.npy", IMAGES[2:])
    migrate(tmp_path / "*.npy", tmp_path / "store").close()
    with pickle.loads(pinned) as early, pytest.warns(UserWarning, match="no record"):
        early.copy(tmp_path / "stale").close()
    with migrate(tmp_path / "*.npy", tmp_path / "whole") as whole:
        assert_same(whole.read(whole.ids), IMAGES)


@pytest.mark.parametrize("no", ["False", "no", "0"])
def test_text_that_says_no_gives_no_permission(tmp_path, no):
    path = tmp_path / "kept"
    with ImageStore.create(path) as kept, ImageStore.create(tmp_path / "other") as other:
        kept.append(IMAGES)
        for call in (
            lambda: ImageStore.create(path, overwrite=no),
            lambda: other.copy(path, overwrite=no),
            lambda: other.map(np.negative, path, overwrite=no),
        ):
            with pytest.raises(ImageStoreError, match="overwrite=True"):
                call()
        kept.refresh()
        assert_same(kept.read(kept.ids), IMAGES)
    with ImageStore.create(path, overwrite=1) as replaced:
        assert len(replaced) == 0
    (tmp_path / "code.pkl").write_bytes(pickle.dumps({"x": IMAGES, "function": print}))
    with pytest.raises(ImageStoreError, match="trust"):
        migrate(tmp_path / "code.pkl", tmp_path / "new", trust=no, skip_errors=no)
