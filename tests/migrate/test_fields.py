"""`--field` and `--mode P`: each image gets its own mask, with the exact numbers and on the same pixels."""

import logging
import os
import re
import shlex
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image, ImageOps

import imagestore
from imagestore import Field, ImageStore, ImageStoreError
from imagestore._migrate.commit import committer
from tests.links import make_link
from tests.migrate.helpers import assert_holds, column, dump, encode, fails, npy, pixels, run, succeeds, tar, write
from tests.samples import SAMPLES, needs_samples

X = pixels(5, 10, 12, 3)
M = np.random.default_rng(1).choice(np.array([0, 3, 20, 255], "u1"), (5, 10, 12))
PALETTE = pixels(256, 3, seed=2)


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def indexed(mask, palette=PALETTE):
    image = Image.fromarray(mask)
    image.putpalette(palette.tobytes())
    return image


def write_pairs(folder, image="images/{}.png", mask="masks/{}.png", names="abcde"):
    for name, x, m in zip(names, X, M, strict=False):
        write(folder / image.format(name), encode(x))
        write(folder / mask.format(name), encode(indexed(m)))


def assert_pairs(store, images=X, masks=M, field="mask"):
    assert_holds(store, images)
    assert_holds(store.field(field), masks)


def assert_store(path="s.zarr", images=X, masks=M):
    with ImageStore.open(path) as store:
        assert_pairs(store, images, masks)


# Folders


@pytest.mark.parametrize(
    ("image", "mask", "source", "field"),
    [
        ("images/{}.png", "masks/{}.png", "images", "masks"),
        ("images/{}.JPG", "masks/{}.tif", "images", "masks/"),
        ("images/{}.png", "masks/{}_mask.gif", "images", "masks"),
        ("images/{}.jpg", "masks/{}.jpg.png", "images", "masks"),
        ("images/v1.{}.png", "masks/v1.{}-seg.png", "images", "masks"),
        ("images/{}7.png", "masks/{}7x2.png", "images", "masks"),
        ("images/{}", "masks/{}", "images", "masks"),
        ("images/{}/1.png", "masks/{}/1.png", "images", "masks"),
        ("left/{}_leftImg8bit.png", "gt/{}_gtFine_labelIds.png", "left", "gt"),
        ("d/images/{}.png", "d/masks/{}.png", "d", "d/masks"),
        ("d/{}.png", "d/masks/{}.png", "d", "d/masks"),
        ("d/{}.png", "d/{}_mask.png", "d", "d"),
        ("d/{}_sat.jpg", "d/{}_mask.png", "d", "d"),
        ("d/{}.jpg", "d/{}.png", "d", "d/*.png"),
        ("d/{}/images/1.png", "d/{}/masks/1.png", "d/*/images", "d/*/masks"),
        ("d/{}/images/1.png", "d/{}/masks/1.png", "d", "d/*/masks"),
    ],
)
@pytest.mark.slow
def test_files_are_paired_by_relative_name(tmp_path, image, mask, source, field):
    write_pairs(tmp_path, image, mask)
    succeeds("migrate", source, "s.zarr", "--field", f"mask={field}", "--strict")
    assert_store()
    succeeds("verify", "s.zarr", "--strict", "--against", source)
    assert "Migrated 0 images" in succeeds("migrate", source, "s.zarr", "--field", f"mask={field}", "--strict")


def test_names_that_extend_one_another_keep_their_own_masks(tmp_path, migrate):
    write_pairs(tmp_path, mask="masks/{}_1.png", names=["1", "1_1", "1_1_1", "10", "11"])
    store = migrate("images", fields={"mask": tmp_path / "masks"})
    order = [["1.png", "1_1.png", "1_1_1.png", "10.png", "11.png"].index(name) for name in column(store, "source")]
    assert_pairs(store, X[order], M[order])


def test_several_fields_keep_their_own_formats_and_the_classes_stay(tmp_path, migrate):
    write_pairs(tmp_path, names=["cat/1", "cat/2", "dog/1", "dog/2", "dog/3"])
    depths = pixels(5, 10, 12, dtype="u2")
    for name, depth in zip(["cat/1", "cat/2", "dog/1", "dog/2", "dog/3"], depths, strict=True):
        write(tmp_path / f"depth/{name}.npy", npy(depth))
    store = migrate("images", fields={"mask": "masks", "depth": "depth"}, mode="L", compression="zstd", tile=4)
    assert_holds(store.field("mask"), M)
    assert_holds(store.field("depth"), depths)
    assert (store.shape, column(store, "label")) == ((10, 12), ["cat", "cat", "dog", "dog", "dog"])


@pytest.mark.parametrize("gone", ["images/c.png", "masks/c.png"])
def test_a_file_without_its_partner_is_named_before_anything_is_written(tmp_path, gone):
    write_pairs(tmp_path)
    os.remove(gone)
    (orphan,) = tmp_path.glob("*/c.png")
    output = fails("migrate", "images", "s.zarr", "--field", "mask=masks")
    assert str(orphan) in output and "--skip-errors" in output and not os.path.exists("s.zarr")
    output = succeeds("migrate", "images", "s.zarr", "--field", "mask=masks", "--skip-errors")
    assert str(orphan) in output and "NOT everything" in output
    assert_store(images=X[[0, 1, 3, 4]], masks=M[[0, 1, 3, 4]])
    assert str(orphan) in fails("verify", "s.zarr", "--against", "images", "masks")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}1.png", "masks/{}10.png"),
        ("images/train/{}.png", "masks/val/{}.png"),
        ("images/train/{}.png", "masks/{}.png"),
        ("images/{}_1.png", "masks/{}_2.png"),
    ],
)
def test_names_that_only_look_alike_are_not_paired(tmp_path, image, mask):
    write_pairs(tmp_path, image, mask)
    assert "10 files cannot be paired" in fails("migrate", "images", "s.zarr", "--field", "mask=masks", "--skip-errors")


def test_a_choice_of_partners_is_never_guessed(tmp_path):
    write_pairs(tmp_path)
    write(tmp_path / "masks/b.tif", encode(M[0]))
    assert "b.png, b.png, b.tif" in fails("migrate", "images", "s.zarr", "--field", "mask=masks")
    write_pairs(tmp_path, mask="gt/{}_ids.png")
    for name in "abcde":
        write(tmp_path / f"gt/{name}_color.png", encode(X[0]))
    output = fails("migrate", "images", "s.zarr", "--field", "mask=gt", "--skip-errors")
    succeeds("migrate", "images", "s.zarr", *shlex.split(output.split("as in ")[1].strip()[:-1].replace("\\", "/")))
    assert_store()


def test_other_files_among_the_masks_are_not_taken(tmp_path):
    write_pairs(tmp_path)
    write(tmp_path / "masks/a.json", b"{}")
    write(tmp_path / "masks/.cache/f.png", encode(M[0]))
    output = fails("migrate", "images", "s.zarr", "--field", "mask=masks", "--strict")
    assert "a.json" in output and ".cache" in output
    assert_store()


def test_what_a_mask_file_holds_besides_is_reported(tmp_path):
    write_pairs(tmp_path)
    write(tmp_path / "masks/b.png", encode(indexed(M[1])) + encode(X[0]))
    assert "in its field 'mask', bytes" in fails("migrate", "images", "s.zarr", "--field", "mask=masks", "--strict")
    fails("verify", "s.zarr", "--strict", "--against", "images")


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (encode(M[2, :9]), "is 10x12 pixels, and its field 'mask' is 9x12"),
        (encode(M[2].T), "would not line up"),
        (encode(X[2]), "has RGB images for the field 'mask'"),
        (encode(M[2] > 3), "has L1 images for the field 'mask'"),
        (encode(M[2])[:50], "damaged"),
        (encode(M[2], "TIFF", save_all=True, append_images=[Image.fromarray(M[3])]), "fewer images than its partner"),
    ],
    ids=["cropped", "transposed", "colour", "one bit", "truncated", "two pages"],
)
@pytest.mark.slow
def test_a_mask_that_does_not_fit_stops_the_run_or_is_skipped_with_its_image(tmp_path, mask, words):
    write_pairs(tmp_path)
    bad = write(tmp_path / "masks/c.png", mask)
    output = fails("migrate", "images", "s.zarr", "--field", "mask=masks")
    assert words in output and str(bad) in output
    succeeds("migrate", "images", "s.zarr", "--field", "mask=masks", "--skip-errors")
    assert_store(images=X[[0, 1, 3, 4]], masks=M[[0, 1, 3, 4]])


def test_a_field_may_be_a_multiple_of_its_image_and_else_needs_one_size(tmp_path):
    write(tmp_path / "low/1.png", encode(X[0]))
    high = write(tmp_path / "high/1.png", encode(pixels(20, 24)))
    succeeds("migrate", "low", "s.zarr", "--field", "mask=high")
    assert_store(images=X[:1], masks=[pixels(20, 24)])
    succeeds("migrate", "low", "half.zarr", "--field", "mask=high", "--max-side", "6")
    with ImageStore.open("half.zarr") as store:
        assert (store.shape, store.field("mask").shape) == ((5, 6, 3), (10, 12))
    write(high, encode(pixels(15, 18)))
    assert "Pass --resize 10x12" in fails("migrate", "low", "t.zarr", "--field", "mask=high")
    succeeds("migrate", "low", "t.zarr", "--field", "mask=high", "--resize", "10x12")
    assert_store("t.zarr", X[:1], [np.asarray(Image.open(high).resize((12, 10), Image.Resampling.NEAREST))])


@pytest.mark.parametrize("count", [3, 5])
@pytest.mark.parametrize("layout", [None, "CHW"])
def test_stacks_pair_by_order(tmp_path, migrate, count, layout):
    np.save("X.npy", np.moveaxis(X[:count], 3, 1) if layout else X[:count])
    np.save("y.npy", M[:count])
    assert_pairs(migrate("X.npy", fields={"mask": "y.npy"}, layout=layout), X[:count], M[:count])
    np.save("y.npy", M[: count - 1])
    with pytest.raises(ImageStoreError, match="more images than its partner"):
        migrate("X.npy", "short.zarr", fields={"mask": "y.npy"}, layout=layout)


def test_files_with_keys_pair_only_where_the_keys_agree(tmp_path, migrate):
    write(tmp_path / "x.tar", tar({f"images/{n}.png": encode(X[n]) for n in range(5)}))
    write(tmp_path / "y.tar", tar({f"masks/{n}_m.png": encode(indexed(M[n])) for n in range(5)}))
    assert_pairs(migrate("x.tar", fields={"mask": "y.tar"}))
    write(tmp_path / "y.tar", tar({f"masks/{n}.png": encode(M[n]) for n in (0, 2, 1, 3, 4)}))
    with pytest.raises(ImageStoreError, match=r"images/1.png where its partner.*masks/2.png"):
        migrate("x.tar", "b.zarr", fields={"mask": "y.tar"})
    write(tmp_path / "x.tar", tar({"cat/1.png": encode(X[0]), "dog/1.png": encode(X[1])}))
    write(tmp_path / "y.tar", tar({"dog/1.png": encode(M[1]), "cat/1.png": encode(M[0])}))
    with pytest.raises(ImageStoreError, match="where its partner"):
        migrate("x.tar", "c.zarr", fields={"mask": "y.tar"})


def test_pages_pair_when_their_keys_are_the_ids(migrate):
    tifffile.imwrite("x.tif", X, photometric="rgb")
    tifffile.imwrite("y.tif", M, photometric="minisblack")
    assert_pairs(migrate("x.tif", fields={"mask": "y.tif"}, ids="keys"))


# Pixels


@pytest.mark.parametrize("size", [(5, 6), (7, 5), (23, 31)])
@pytest.mark.slow
def test_fields_are_resized_by_nearest_neighbour(tmp_path, migrate, size):
    write_pairs(tmp_path)
    nearest = [np.asarray(Image.fromarray(m).resize(size[::-1], Image.Resampling.NEAREST)) for m in M]
    blended = [np.asarray(Image.fromarray(x).resize(size[::-1], Image.Resampling.LANCZOS)) for x in X]
    assert_pairs(migrate("images", fields={"mask": "masks"}, resize=size), blended, nearest)
    assert_pairs(migrate({"x": X, "y": M}, "keys.zarr", fields={"mask": "y"}, resize=size), blended, nearest)
    assert_holds(migrate("masks", "p.zarr", mode="P", resize=size), nearest)
    succeeds("verify", "store.zarr", "--against", "images")


def with_orientation(array, orientation, kind="PNG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode(array, kind, exif=exif)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("width", [10, 12])
@pytest.mark.parametrize("mask_has_tag", [False, True])
@pytest.mark.slow
def test_a_mask_turns_with_its_image(tmp_path, migrate, caplog, orientation, width, mask_has_tag):
    raw = M[0, :, :width]
    image = write(tmp_path / "images/a.png", with_orientation(raw, orientation))
    mask = with_orientation(indexed(raw), orientation) if mask_has_tag else encode(indexed(raw))
    write(tmp_path / "masks/a.png", mask)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(image)))
    with caplog.at_level(logging.WARNING, "imagestore"):
        assert_pairs(migrate("images", fields={"mask": "masks"}), [upright], [upright])
    is_assumed = not mask_has_tag and orientation > 1 and upright.shape == raw.shape
    assert ("was turned as its image was" in caplog.text) == is_assumed
    store = migrate([{"image": image.read_bytes(), "m": mask}], "keys.zarr", fields={"mask": "m"}, max_side=6)
    assert store.field("mask").shape == store.shape


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_a_mask_that_is_already_upright_is_left_so(tmp_path, migrate, kind):
    write(tmp_path / "images/a.jpg", with_orientation(X[0], 6, kind))
    write(tmp_path / "images/b.jpg", with_orientation(X[0], 6, kind))
    write(tmp_path / "masks/a.png", encode(np.rot90(M[0], -1)))
    write(tmp_path / "masks/b.png", encode(M[0]))
    assert_holds(migrate("images", fields={"mask": "masks"}).field("mask"), [np.rot90(M[0], -1)] * 2)


def test_mode_p_keeps_indices_of_any_depth_and_refuses_colours(tmp_path, migrate):
    write(tmp_path / "masks/a.png", encode(indexed(M[0]), transparency=0))
    write(tmp_path / "masks/b.png", encode(M[1]))
    write(tmp_path / "masks/c.png", encode(indexed(M[2] % 4), bits=2))
    write(tmp_path / "masks/d.tif", encode(indexed(M[3]), "TIFF"))
    write(tmp_path / "masks/e.bmp", encode(indexed(M[4]), "BMP"))
    assert "except palette colours" in succeeds("migrate", "masks", "s.zarr", "--mode", "P", "--strict").replace(
        "EXIF tags; ", ""
    )
    succeeds("verify", "s.zarr", "--strict", "--against", "masks")
    with ImageStore.open("s.zarr") as store:
        assert_holds(store, [M[0], M[1], M[2] % 4, M[3], M[4]])
    write(tmp_path / "masks/f.png", encode(X[0]))
    assert "f.png: has 3 channels and no palette" in fails("migrate", "masks", "s.zarr")
    values, colours = np.arange(4096, dtype="u2").reshape(64, 64), np.zeros((3, 65536), "u2")
    tifffile.imwrite("deep.tif", values, photometric="palette", colormap=colours)
    assert_holds(migrate("deep.tif", mode="P"), [values])


def test_palettes_that_number_their_colours_anew_are_reported(tmp_path):
    write_pairs(tmp_path)
    write(tmp_path / "masks/c.png", encode(indexed(M[2], PALETTE[::-1])))
    for _ in range(2):
        output = fails("migrate", "images", "s.zarr", "--field", "mask=masks", "--strict")
        assert "c.png: the palette of the field 'mask'" in output


def test_palettes_are_compared_with_those_of_earlier_runs(tmp_path):
    command = ["migrate", "images", "s.zarr", "--field", "mask=masks", "--strict"]
    for names in ("a", "b"):
        write_pairs(tmp_path, names=names)
        assert "palette and grey" not in succeeds(*command)
    write_pairs(tmp_path, names="c")
    write(tmp_path / "masks/c.png", encode(M[0]))
    assert "c.png: the field 'mask' mixes palette and grey" in succeeds(*command)
    write_pairs(tmp_path, names="d")
    write(tmp_path / "masks/d.png", encode(indexed(M[0], PALETTE[::-1])))
    assert "d.png: the palette of the field 'mask'" in fails(*command)


def test_palette_and_grey_masks_in_one_field_keep_their_numbers_with_a_warning(tmp_path, migrate, caplog):
    write_pairs(tmp_path)
    write(tmp_path / "masks/c.png", encode(M[2]))
    assert_pairs(migrate("images", fields={"mask": "masks"}))
    assert "c.png: the field 'mask' mixes palette and grey" in caplog.text


# Keys, columns and members

VALUES = {
    "stacks": lambda: ({"images": X, "masks": M}, "masks"),
    "planar stacks": lambda: ({"a": np.moveaxis(X, 3, 1), "b": M}, "b"),
    "lists": lambda: ({"image": list(X), "seg": [indexed(m) for m in M]}, "seg"),
    "encoded": lambda: ({"image": [*map(encode, X)], "seg": [encode(indexed(m)) for m in M]}, "seg"),
    "records": lambda: ([{"image": x, "seg": m, "label": 1} for x, m in zip(X, M, strict=True)], "seg"),
    "bare records": lambda: ([{"left": x, "right": m} for x, m in zip(X, M, strict=True)], "right"),
    "records by id": lambda: ({n: {"image": X[n], "mask": M[n]} for n in range(5)}, "mask"),
    "two dicts": lambda: ({"images": dict(enumerate(X)), "masks": {n: M[n] for n in (4, 2, 0, 1, 3)}}, "masks"),
    "tuple": lambda: ((X, M), 1),
    "masks first": lambda: ((M, X), 0),
    "tuples": lambda: (list(zip(X, M, strict=True)), 1),
    "triples": lambda: (list(zip(X, M, range(5), strict=True)), 1),
    "splits": lambda: ({"x_train": X[:3], "y_train": M[:3], "x_test": X[3:], "y_test": M[3:]}, "y"),
    "nested splits": lambda: ({"train": {"x": X[:3], "y": M[:3]}, "test": {"x": X[3:], "y": M[3:]}}, "y"),
    "inner key": lambda: ({"images": X, "truth": {"masks": M}}, "truth/masks"),
}


@pytest.mark.parametrize("name", VALUES)
@pytest.mark.slow
def test_a_key_or_position_names_a_field(tmp_path, migrate, name):
    value, key = VALUES[name]()
    assert_pairs(migrate(value, fields={"mask": key}))
    dump(tmp_path / "a.pkl", value)
    succeeds("migrate", "a.pkl", "s.zarr", "--field", f"mask={key}", "--strict")
    assert_store()
    succeeds("verify", "s.zarr", "--strict", "--against", "a.pkl")


def test_the_advice_for_two_stacks_works(tmp_path):
    with h5py.File("a.h5", "w") as file:
        file["images"], file["masks"], file["score"] = X, M, np.arange(5)
    output = fails("migrate", "a.h5", "s.zarr")
    succeeds("migrate", "a.h5", "s.zarr", *output.split("masks, pass ")[1].split(".")[0].split(), "--strict")
    assert_store()


def test_many_files_of_one_sample_and_a_folder_with_the_name_of_the_key(tmp_path, migrate):
    write(tmp_path / "mask/other.png", encode(M[0]))
    for n in range(20):
        dump(tmp_path / f"src/{n}.pkl", {"image": X[n % 5], "mask": M[n % 5], "label": n})
    store = migrate("src", fields={"mask": "mask"})
    assert_pairs(store, [*X] * 4, [*M] * 4)
    assert column(store, "label") == list(range(20))


def test_flat_rows_take_the_shape_of_their_image(migrate):
    value = {"x": X.reshape(5, -1), "y": M.reshape(5, -1)}
    assert_pairs(migrate(value, fields={"mask": "y"}, shape=(10, 12, 3)))


@pytest.mark.parametrize("form", ["lists", "tensors"])
def test_a_parquet_column_of_numbers_is_a_field(migrate, form):
    as_lists = pa.array(M.tolist(), pa.list_(pa.list_(pa.uint8())))
    masks = as_lists if form == "lists" else pa.FixedShapeTensorArray.from_numpy_ndarray(M)
    pq.write_table(pa.table({"image": [*map(encode, X)], "label": masks}), "a.parquet", row_group_size=2)
    assert_pairs(migrate("a.parquet", fields={"mask": "label"}))


def test_groups_of_datasets_pair_by_their_names(migrate):
    with h5py.File("a.h5", "w") as file:
        for n in range(5):
            file[f"scans/case{n}"], file[f"truth/case{n}"] = X[n], M[n]
    assert_pairs(migrate("a.h5", fields={"mask": "truth"}))


@pytest.mark.parametrize("orientation", [3, 6])
def test_a_turned_mask_is_resized_onto_its_image(tmp_path, migrate, orientation):
    raw = np.kron(M[0, :4, :6], np.ones((16, 16), "u1"))
    write(tmp_path / "images/a.jpg", with_orientation(raw, orientation, "JPEG"))
    write(tmp_path / "masks/a.png", encode(indexed(raw)))
    store = migrate("images", fields={"mask": "masks"}, max_side=48)
    centres = np.s_[4::8, 4::8]
    np.testing.assert_allclose(store[0][centres].astype(int), store.field("mask")[0][centres], atol=6)


def test_a_parquet_column_is_a_field_and_a_gap_in_it_shifts_nothing(tmp_path):
    masks = [{"bytes": encode(indexed(m)), "path": None} for m in M]
    images = [encode(x) for x in X]
    pq.write_table(pa.table({"image": images, "annotation": masks, "n": range(5)}), "a.parquet", row_group_size=3)
    succeeds("migrate", "a.parquet", "s.zarr", "--field", "mask=annotation", "--strict")
    assert_store()
    masks[2], images[1] = None, images[1][:40]
    pq.write_table(pa.table({"image": [*map(encode, X)], "annotation": masks}), "b.parquet")
    assert "image 2: has no partner named" in fails("migrate", "b.parquet", "t.zarr", "--field", "mask=annotation")
    pq.write_table(pa.table({"image": images, "annotation": masks, "n": range(5)}), "b.parquet")
    succeeds("migrate", "b.parquet", "t.zarr", "--field", "mask=annotation", "--skip-errors")
    with ImageStore.open("t.zarr") as store:
        assert_pairs(store, X[[0, 3, 4]], M[[0, 3, 4]])
        assert column(store, "n") == [0, 3, 4]


def test_what_export_writes_comes_back_with_its_field(new_pairs_store):
    succeeds("export", new_pairs_store, "out.parquet")
    succeeds("migrate", "out.parquet", "s.zarr", "--field", "mask=mask")
    assert_store()


@pytest.fixture
def new_pairs_store():
    with ImageStore.create("pairs.zarr") as store:
        store.append(X, fields={"mask": M})
    return "pairs.zarr"


@pytest.mark.parametrize(
    ("value", "key", "words"),
    [
        ({"x": X, "y": M[:4]}, "y", "has 5 images, and 'y' is an array"),
        ({"x": X}, "y", "has nothing named 'y' for --field mask"),
        ({"x": X, "y": np.arange(5)}, "y", "not an image"),
        ({"x": dict(enumerate(X[:4])), "y": dict(enumerate(M))}, "y", "has 4 under 'y', and no image"),
        ({"x": X}, M, "Put arrays in the sources"),
        ({"x": X}, "masks/", "no file names to pair"),
    ],
)
def test_a_bad_key_is_refused(migrate, value, key, words):
    with pytest.raises(ImageStoreError, match=words):
        migrate(value, fields={"mask": key})


@pytest.mark.parametrize(
    ("image", "mask", "flags"),
    [
        ("{}.png", "{}.mask.png", ["--field", "mask=mask"]),
        ("{}.png", "{}.mask.png", ["--field", "mask=mask.png"]),
        ("{}.jpg", "{}.png", ["--field", "mask=png"]),
        ("v1.0/cat.{}.jpg", "v1.0/cat.{}.a.npy", ["--field", "mask=a"]),
        ("{}.image.npy", "{}.seg.png", ["--field", "mask=seg"]),
        ("{}.left.png", "{}.right.png", ["--images", "left", "--field", "mask=right"]),
    ],
)
@pytest.mark.slow
def test_a_webdataset_member_is_a_field(tmp_path, image, mask, flags):
    members = {}
    for n in range(5):
        members[mask.format(n)] = npy(M[n]) if mask.endswith("npy") else encode(indexed(M[n]))
        members[image.format(n)] = npy(X[n]) if image.endswith("npy") else encode(X[n])
    write(tmp_path / "a.tar", tar(members))
    succeeds("migrate", "a.tar", "s.zarr", *flags, "--strict")
    assert_store()
    succeeds("verify", "s.zarr", "--strict", "--against", "a.tar")
    for number, (gone, kept) in enumerate([(mask, image), (image, mask)]):
        write(tmp_path / "b.tar", tar({name: data for name, data in members.items() if name != gone.format(2)}))
        assert kept.format(2) in fails("migrate", "b.tar", f"{number}.zarr", *flags)
        assert kept.format(2) in succeeds("migrate", "b.tar", f"{number}.zarr", *flags, "--skip-errors")
        assert_store(f"{number}.zarr", X[[0, 1, 3, 4]], M[[0, 1, 3, 4]])


def test_a_webdataset_sample_keeps_its_class_and_never_shares_a_mask(tmp_path, migrate):
    parts = [{f"{n}.cls": b"%d" % n, f"{n}.mask.png": encode(M[n]), f"{n}.png": encode(X[n])} for n in range(5)]
    write(tmp_path / "a.tar", tar({name: data for part in parts for name, data in part.items()}))
    store = migrate("a.tar", fields={"mask": "mask"})
    assert_pairs(store)
    assert column(store, "label") == list(range(5))
    write(tmp_path / "b.tar", tar({f"0.{name}.png": encode(M[0]) for name in ("left", "mask", "right")}))
    assert "--images" in fails("migrate", "b.tar", "s.zarr", "--field", "mask=mask")
    output = succeeds("migrate", "b.tar", "s.zarr", "--field", "mask=mask", "--images", "left")
    assert "NOT everything" in output and "right" in output


def test_webdataset_members_are_grouped_at_the_first_dot(tmp_path):
    members = {}
    for n in range(5):
        members |= {f"{n}.left.png": encode(X[n]), f"{n}.left.txt": b"own", f"{n}.right.png": encode(X[4 - n])}
        members |= {f"{n}.cls": b"%d" % n, f"{n}.txt": b"shared"}
    write(tmp_path / "a.tar", tar(members))
    output = succeeds("migrate", "a.tar", "both.zarr", "--strict")
    with ImageStore.open("both.zarr") as store:
        assert column(store, "label") == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
        assert column(store, "txt") == ["own", "shared"] * 5
    flags = re.search(r"--images \S+ --field \S+", output)[0].split()
    assert "txt, which no image" in succeeds("migrate", "a.tar", "s.zarr", *flags)
    with ImageStore.open("s.zarr") as store:
        assert_pairs(store, X, X[::-1], field="right")
        assert column(store, "label") == list(range(5))
    assert "right.png" in fails("migrate", "a.tar", "left.zarr", "--images", "left", "--strict")
    with ImageStore.open("left.zarr") as store:
        assert_holds(store, X)


# Later runs


def test_a_run_resumes_with_new_pairs_of_other_sizes(tmp_path):
    write_pairs(tmp_path)
    succeeds("migrate", "images", "s.h5", "--field", "mask=masks")
    write(tmp_path / "images/f.png", encode(X[0, :7]))
    write(tmp_path / "masks/f.png", encode(M[1, :7]))
    assert "Migrated 1 image" in succeeds("migrate", "images", "s.h5", "--field", "mask=masks")
    assert_store("s.h5", [*X, X[0, :7]], [*M, M[1, :7]])
    succeeds("verify", "s.h5", "--strict", "--against", "images", "masks")


@pytest.mark.parametrize("changed", [False, True])
def test_a_large_pair_resumes_part_way_unless_its_masks_differ(tmp_path, monkeypatch, changed):
    monkeypatch.setattr(committer, "COMMIT_BYTES", 1)
    tifffile.imwrite("x.tif", X, photometric="rgb")
    tifffile.imwrite("y.tif", M[:4], photometric="minisblack")
    fails("migrate", "x.tif", "s.zarr", "--field", "mask=y.tif")
    with ImageStore.open("s.zarr") as store:
        assert 0 < len(store) < 5
    tifffile.imwrite("y.tif", M[::-1] if changed else M, photometric="minisblack")
    assert run("migrate", "x.tif", "s.zarr", "--field", "mask=y.tif")[0] == changed
    if not changed:
        assert_store()


def test_a_changed_mask_is_found_and_a_touched_one_is_not(tmp_path):
    write_pairs(tmp_path)
    command = ("migrate", "images", "s.zarr", "--field", "mask=masks", "--strict")
    succeeds(*command)
    assert "no file or folder 'typo'" in fails("migrate", "images", "s.zarr", "--field", "mask=typo")
    os.utime("masks/b.png", (1, 1))
    succeeds(*command)
    mask = write(tmp_path / "masks/b.png", encode(indexed(M[0])))
    assert str(mask) in fails(*command)
    assert str(mask) in fails("verify", "s.zarr", "--against", "images")
    mask.unlink()
    assert str(mask) in fails("verify", "s.zarr", "--against", "images")
    assert_store()


@pytest.mark.slow
def test_verify_finds_the_masks_after_a_move(tmp_path):
    write_pairs(tmp_path / "old")
    succeeds("migrate", "old/images", "s.zarr", "--field", "mask=old/masks")
    assert "name that too" in fails("verify", "s.zarr", "--against", "old/masks")
    shutil.move("old", "new")
    succeeds("verify", "s.zarr", "--strict", "--against", "new")
    assert "Migrated 0 images" in succeeds("migrate", "new/images", "s.zarr", "--field", "mask=new/masks")
    shutil.move("new/images", "alone")
    succeeds("verify", "s.zarr", "--strict", "--against", "alone")
    shutil.move("new/masks", "elsewhere")
    assert "--field" in fails("verify", "s.zarr", "--against", "alone")
    succeeds("migrate", "alone", "s.zarr", "--field", "mask=elsewhere")
    succeeds("verify", "s.zarr", "--strict", "--against", "alone", "elsewhere")


def test_two_runs_with_the_same_names_verify_against_their_own_masks(tmp_path):
    for split, rows in (("train", [0, 1]), ("val", [2, 3])):
        for name, row in enumerate(rows):
            write(tmp_path / f"{split}/images/{name}.png", encode(X[row]))
            write(tmp_path / f"{split}/masks/{name}.png", encode(M[row]))
        succeeds("migrate", f"{split}/images", "s.zarr", "--field", f"mask={split}/masks")
    assert_store(images=X[:4], masks=M[:4])
    succeeds("verify", "s.zarr", "--strict", "--against", "train/images", "val/images")
    assert "the split that the folders give" in succeeds("verify", "s.zarr", "--against", "train", "val")


@pytest.mark.parametrize("source", ["d", "d/photos"])
@pytest.mark.parametrize("against", [["d"], ["d/photos"], ["d/photos", "d/truth"]])
def test_the_folders_of_masks_are_no_classes_to_verify(tmp_path, source, against):
    write_pairs(tmp_path / "d", "photos/{}.png", "truth/{}.png", names=["cat/1", "cat/2", "dog/1", "dog/2", "dog/3"])
    succeeds("migrate", source, "s.zarr", "--field", "mask=d/truth", "--strict")
    succeeds("verify", "s.zarr", "--strict", "--against", *against)


@pytest.mark.parametrize(
    ("image", "mask", "label"),
    [
        ("JPEGImages/{}.png", "masks/{}.png", None),
        ("voc/photos/{}.png", "voc/masks/{}.png", None),
        ("photos/cat/{}.png", "masks/cat/{}.png", "cat"),
    ],
)
def test_the_folder_that_sets_images_apart_from_their_masks_is_no_class(tmp_path, image, mask, label):
    write_pairs(tmp_path / "root", image, mask)
    for _ in range(2):
        succeeds("migrate", "root", "s.zarr", "--strict", "--field", f"mask=root/{mask.partition('masks')[0]}masks")
    succeeds("verify", "s.zarr", "--strict", "--against", "root")
    with ImageStore.open("s.zarr") as store:
        assert {row.get("label") for row in store.index.to_pylist()} == {label}


def test_a_linked_folder_of_masks_inside_the_source_is_the_field(tmp_path):
    write_pairs(tmp_path, "d/images/{}.png", "elsewhere/{}.png")
    make_link(tmp_path / "elsewhere", tmp_path / "d/masks")
    succeeds("migrate", "d", "s.zarr", "--field", "mask=d/masks", "--strict")
    assert_store()
    succeeds("verify", "s.zarr", "--strict", "--against", "d")


def test_an_added_field_is_asked_for_only_by_new_images(tmp_path):
    write_pairs(tmp_path)
    command = ["migrate", "images", "s.zarr", "--field", "mask=masks", "--strict"]
    succeeds(*command)
    with ImageStore.open("s.zarr", "a") as store:
        store.add_field("red", lambda batch: batch[..., 0])
    os.utime("images/a.png", (1e9, 1e9))  # The next run then has a row to commit, though no image.
    succeeds(*command)
    succeeds(*command, "--labels", write(tmp_path / "l.csv", b"file,age\na.png,7\n"))
    succeeds("verify", "s.zarr", "--strict", "--against", "images", "masks", "l.csv")
    assert "Pass --field mask=..., with" in fails("migrate", "images", "s.zarr")
    write_pairs(tmp_path, names="f")
    for flags in ([], ["--skip-errors"], ["--dry-run"]):
        assert "Pass --field red=" in fails(*command, *flags)
    with ImageStore.open("s.zarr") as store:
        assert column(store, "age") == [7, None, None, None, None]
        assert_pairs(store, masks=X[..., 0], field="red")


def test_the_fields_must_be_those_of_the_store(tmp_path, new_pairs_store):
    write_pairs(tmp_path)
    assert "Pass --field mask=" in fails("migrate", "images", new_pairs_store)
    succeeds("migrate", "images", new_pairs_store, "--field", "mask=masks")
    assert_store(new_pairs_store, [*X] * 2, [*M] * 2)
    succeeds("migrate", "images", "plain.zarr")
    assert "have no field 'mask'" in fails("migrate", "images", "plain.zarr", "--field", "mask=masks")
    ImageStore.create("s.zarr", fields={"mask": Field(compression="zstd")}).close()
    succeeds("migrate", "images", "s.zarr", "--field", "mask=masks")
    assert_store()


@pytest.mark.parametrize("flags", [[], ["--workers", "2"]])
@pytest.mark.slow
def test_a_dry_run_counts_the_field_and_writes_nothing(tmp_path, flags):
    write(tmp_path / "images/a.png", encode(np.zeros((500, 1000, 3), "u1")))
    write(tmp_path / "masks/a.png", encode(np.zeros((500, 1000), "u1")))
    output = succeeds("migrate", "images", "s.zarr", "--field", "mask=masks", "--dry-run", *flags)
    assert "the field 'mask' is 500x1000 uint8" in output and "about 2 MB" in output
    assert not os.path.exists("s.zarr")


@pytest.mark.parametrize("field", ["mask=", "masks", "Mask=masks", "image=masks", "mask=nowhere/", "mask=nowhere"])
def test_a_bad_field_is_one_plain_error(tmp_path, field):
    write_pairs(tmp_path)
    if field in ("mask=", "masks"):
        assert run("migrate", "images", "s.zarr", "--field", field)[0] == 2
    else:
        assert any(
            word and word in fails("migrate", "images", "s.zarr", "--field", field) for word in re.split("[=/]", field)
        )
    assert not os.path.exists("s.zarr")


# The stop for a folder of masks


def printed_commands(output):
    lines = [line.strip() for line in output.splitlines() if line.startswith("  imagestore migrate")]
    return [[word.strip('"') for word in shlex.split(line, posix=os.name != "nt")[1:]] for line in lines]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("images/{}.npy", "masks/{}.npy"),
        ("my data/JPEGImages/{}.jpg", "my data/SegmentationClass/{}.png"),
        ("images/train2017/{}.jpg", "masks/train2017/{}.png"),
        ("images/{}.jpg", "annotations/trimaps/{}.png"),
        ("train/{}.jpg", "train_masks/{}_mask.gif"),
        ("train/{}.png", "trainannot/{}.png"),
        ("{}/images/1.png", "{}/labels/1.png"),
        ("leftImg8bit/train/{}_leftImg8bit.png", "gtFine/train/{}_gtFine_labelIds.png"),
        ("{}.png", "masks/{}.png"),
        ("case/{}.tif", "case/{}_mask.tif"),
        ("{}_sat.jpg", "{}_mask.png"),
    ],
)
def test_a_tree_with_masks_stops_and_its_command_works(tmp_path, image, mask):
    write_pairs(tmp_path / "src", image, mask)
    (command,) = printed_commands(fails("migrate", "src", "s.zarr", "--compression", "zstd"))
    assert not os.path.exists("s.zarr") and "zstd" in command
    succeeds(*command, "--strict")
    assert_store()
    succeeds("verify", "s.zarr", "--strict", "--against", "src")
    succeeds("migrate", "src", "all.zarr", "--images", "*", "--mode", "RGB")
    with ImageStore.open("all.zarr") as store:
        assert len(store) == 10


@pytest.mark.parametrize(
    ("image", "masks"), [("{}.png", ["{}_mask.png"]), ("images/{}.png", ["masks/{}_a.png", "masks/{}_b.png"])]
)
def test_the_command_works_in_a_folder_with_brackets(tmp_path, image, masks):
    for mask in masks:
        write_pairs(tmp_path / "set [1]", image, mask)
    (command,) = printed_commands(fails("migrate", "set [1]", "s.zarr"))
    succeeds(*command, "--strict")
    assert_store()


@pytest.mark.parametrize("unlabelled", ["test/images/{}.png", "train/test_images/{}.png"])
def test_the_command_never_gives_test_images_the_training_masks(tmp_path, unlabelled):
    write_pairs(tmp_path / "src", "train/images/{}.png", "train/masks/{}.png")
    for name in "abcde":
        write(tmp_path / "src" / unlabelled.format(name), encode(X[0]))
    (command,) = printed_commands(fails("migrate", "src", "s.zarr"))
    succeeds(*command)
    assert_store()


def test_the_commands_cover_every_kind_of_mask_and_images_without_one(tmp_path):
    write_pairs(tmp_path / "voc", "JPEGImages/{}.jpg", "SegmentationClass/{}.png")
    write_pairs(tmp_path / "voc", "JPEGImages/{}.jpg", "SegmentationObject/{}.png")
    write(tmp_path / "voc/JPEGImages/f.jpg", encode(X[0]))
    (command,) = printed_commands(fails("migrate", "voc", "s.zarr"))
    assert "f.jpg" in succeeds(*command)
    with ImageStore.open("s.zarr") as store:
        assert_pairs(store, field="mask_2")
    write_pairs(tmp_path / "city", "leftImg8bit/{}_leftImg8bit.png", "gtFine/{}_gtFine_labelIds.png")
    write_pairs(tmp_path / "city", "leftImg8bit/{}_leftImg8bit.png", "gtFine/{}_gtFine_color.png")
    (command,) = printed_commands(fails("migrate", "city", "city.zarr"))
    succeeds(*command, "--strict")
    assert_store("city.zarr")


@pytest.mark.parametrize(
    "classes",
    [
        ("cat", "dog"),
        ("with_mask", "without_mask"),
        ("mask", "no_mask"),
        ("cat", "mask"),
        ("mask_images", "no_mask_images"),
        ("cat", "mask", "photo"),
    ],
)
@pytest.mark.parametrize("above", ["src", "src/images", "src/train"])
def test_classes_with_the_same_file_names_are_still_classes(tmp_path, migrate, classes, above):
    for name, image in zip(classes, X, strict=False):
        write(tmp_path / f"{above}/{name}/1.png", encode(image))
    assert column(migrate("src"), "label") == list(classes)


def test_a_store_that_was_begun_with_masks_as_images_goes_on(tmp_path, migrate, caplog):
    for name in ("images/a", "masks/a"):
        write(tmp_path / f"src/{name}.png", encode(X[0]))
    migrate("src", images="*").close()
    for name in ("images/b", "masks/b"):
        write(tmp_path / f"src/{name}.png", encode(X[1]))
    assert len(migrate("src")) == 4 and "may be a mask" in caplog.text
    migrate("src/images", "images.zarr").close()
    assert printed_commands(fails("migrate", "src", "images.zarr"))


@pytest.mark.parametrize(
    ("image", "mask", "fix"),
    [("d/images/{}.png", "d/masks/{}.png", "unpack it"), ("{}.png", "{}.mask.png", "pass --field mask=mask")],
)
def test_masks_that_become_images_from_an_archive_are_reported(tmp_path, image, mask, fix):
    write(tmp_path / "a.tar", tar({name.format(n): encode(X[n]) for n in range(5) for name in (image, mask)}))
    assert fix in fails("migrate", "a.tar", "s.zarr", "--strict")


@needs_samples
@pytest.mark.parametrize(
    ("name", "images", "masks"), [("voc", "JPEGImages", "SegmentationClass"), ("yolo", "images", "masks")]
)
@pytest.mark.slow
def test_published_masks_keep_their_exact_class_numbers(name, images, masks):
    root = SAMPLES / "annotated" / name
    (command,) = printed_commands(fails("migrate", root, "s.zarr"))
    succeeds(*command)
    files = sorted((root / images).rglob("*.jpg"))
    numbers = [np.asarray(Image.open((root / masks / f.relative_to(root / images)).with_suffix(".png"))) for f in files]
    assert max(each.max() for each in numbers) >= 196
    assert_store(images=[np.asarray(Image.open(file)) for file in files], masks=numbers)
    succeeds("verify", "s.zarr", "--against", root / images, root / masks)
    with imagestore.migrate(root / masks, "p.zarr", mode="P") as store:
        assert_holds(store, numbers)
