"""Files whose own description says how their planes make up images."""

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from imagestore import ImageStoreError
from tests.migrate.helpers import A, Y, assert_holds, column, dump, encode, pixels, run, tar, write
from tests.migrate.test_accounting import HAS_AVIF, tiff
from tests.migrate.test_containers import hdf5

STACK = pixels(20, 10, 12, dtype="u2")


@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"imagej": True, "metadata": {"axes": "ZYX"}}])
def test_a_stack_in_one_tiff_page(options, migrate, tmp_path):
    data = tiff(STACK, truncate=True, **options)
    assert_holds(migrate(write(tmp_path / "a.tif", data)), STACK)
    assert run("verify", tmp_path / "store.zarr", "--strict", "--against", tmp_path / "a.tif")[0] == 0
    with pytest.raises(ImageStoreError, match="truncated"):
        migrate(write(tmp_path / "cut.tif", data[:-500]), "cut")


def test_several_stacks_of_one_page_each(migrate, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(A[:2], truncate=True)
        file.write(A[2:], truncate=True)
    assert_holds(migrate(tmp_path / "a.tif"), A)


@pytest.mark.parametrize(
    ("axes", "options"),
    [("TCYX", {"ome": True}), ("CZYX", {"ome": True}), ("ZCYX", {"imagej": True}), ("TCYX", {"truncate": True})],
)
@pytest.mark.slow
def test_layout_chw_keeps_a_tiffs_channels_together(axes, options, migrate, tmp_path):
    array = pixels(2, 5, 10, 12)
    path = write(tmp_path / "a.tif", tiff(array, metadata={"axes": axes}, **options))
    assert_holds(migrate(path, layout="CHW"), np.moveaxis(array, axes.index("C"), -1))
    assert run("verify", tmp_path / "store.zarr", "--strict", "--against", path)[0] == 0
    assert len(migrate(path, "pages")) == 10


def test_a_layout_says_what_the_unnamed_axes_of_a_tiff_are(migrate, tmp_path):
    array = pixels(7, 10, 12)
    path = write(tmp_path / "a.tif", tiff(array))
    assert_holds(migrate(path, "chw", layout="CHW"), [np.moveaxis(array, 0, 2)])
    assert_holds(migrate(path, "hwc", layout="HWC"), [array])
    assert_holds(migrate(write(tmp_path / "z.tif", tiff(array, metadata={"axes": "ZYX"})), layout="CHW"), array)


@pytest.mark.parametrize("nest", [lambda value: value, lambda value: {"ome": value}])
def test_only_the_full_level_of_a_pyramid_is_taken(nest, migrate, tmp_path, caplog):
    group = zarr.open_group(str(tmp_path / "a.zarr"), mode="w")
    levels = [pixels(64 >> level, 64 >> level) for level in range(3)]
    for level, image in enumerate(levels):
        group[str(level)] = image
    group.attrs.update(nest({"multiscales": [{"datasets": [{"path": str(level)} for level in range(3)]}]}))
    assert_holds(migrate(tmp_path / "a.zarr"), levels[:1])
    assert "levels of a pyramid, which --images can name (1, 2)" in caplog.text
    assert_holds(migrate(tmp_path / "a.zarr", "second", images="1"), levels[1:2])


def matlab(path, **variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            is_text = isinstance(value, str)
            file[name] = np.array([list(map(ord, value))], "u2").T if is_text else value.T
            file[name].attrs["MATLAB_class"] = np.bytes_("char" if is_text else value.dtype.name)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return path


@pytest.mark.parametrize("images", [A, A[..., 0]])
@pytest.mark.parametrize("labels", [np.array([Y]), np.array([Y]).T])
def test_matlab_images_stand_as_matlab_shows_them(images, labels, migrate, tmp_path):
    path = matlab(tmp_path / "a.mat", images=np.moveaxis(images, 0, -1), labels=labels)
    store = migrate(path)
    assert_holds(store, images)
    assert column(store, "labels") == Y
    assert run("verify", tmp_path / "store.zarr", "--strict", "--against", path)[0] == 0


@pytest.mark.parametrize("image", [pixels(12, 12), pixels(10, 12)])
@pytest.mark.parametrize("border", [np.ones((1, 12)), np.ones((12, 1))])
def test_a_vector_as_long_as_a_side_does_not_turn_a_matlab_image(image, border, migrate, tmp_path):
    path = matlab(tmp_path / "a.mat", image=image, border=border, label=np.array([[2.0]]), patient="Zoë 7")
    store = migrate(path, layout="HW", images="image")
    assert_holds(store, [image])
    assert (column(store, "label"), column(store, "patient")) == ([2.0], ["Zoë 7"])


@pytest.mark.parametrize("is_turned", [False, True])
def test_flat_matlab_images_may_be_rows_or_columns(is_turned, migrate, tmp_path):
    rows = A.reshape(len(A), -1)
    store = migrate(matlab(tmp_path / "a.mat", x=rows.T if is_turned else rows, y=np.array([Y]).T), shape=A.shape[1:])
    assert_holds(store, A)
    assert column(store, "y") == Y


def test_one_grey_matlab_image(migrate, tmp_path):
    assert_holds(migrate(matlab(tmp_path / "a.mat", image=A[0, ..., 0])), A[:1, ..., 0])


@pytest.mark.skipif(not HAS_AVIF, reason="This Pillow reads no AVIF.")
def test_avif(migrate, tmp_path):
    path = write(tmp_path / "a.avif", encode(pixels(10, 12, 4), "AVIF"))
    with Image.open(path) as image:
        assert_holds(migrate(path), [np.asarray(image)])
    assert run("verify", tmp_path / "store.zarr", "--strict", "--against", path)[0] == 0


@pytest.mark.skipif(not HAS_AVIF, reason="This Pillow reads no AVIF.")
def test_a_deep_avif_is_not_cut_to_8_bits(migrate, tmp_path):
    data = pytest.importorskip("imagecodecs").avif_encode(pixels(16, 16, 3, dtype="u2") >> 6, bitspersample=10)
    with pytest.raises(ImageStoreError, match="over 8 bits"):
        migrate(write(tmp_path / "a.avif", data))


FILES = [np.frombuffer(encode(image, "BMP"), "u1") for image in A]
PADDED = np.array([np.frombuffer(encode(image).ljust(900, b"\0"), "u1") for image in A])


@pytest.mark.parametrize(
    "value",
    [
        [file.reshape(-1, 1) for file in FILES],
        [(file.reshape(-1, 1), 1) for file in FILES],
        {str(number): file.reshape(-1, 1) for number, file in enumerate(FILES)},
        [file.reshape(1, -1) for file in FILES],
        {"x": np.array(FILES)[..., None], "y": Y},
        PADDED,
    ],
    ids=["columns", "records", "by id", "rows", "stack", "padded"],
)
def test_image_files_in_arrays_of_bytes_are_decoded(value, migrate, tmp_path):
    assert_holds(migrate(dump(tmp_path / "a.pkl", value)), A)


def test_image_files_in_small_files_and_in_hdf5_are_decoded(migrate, tmp_path):
    for number in range(12):
        dump(tmp_path / "in" / f"{number}.pkl", FILES[number % 6].reshape(-1, 1))
    assert_holds(migrate(tmp_path / "in"), [*A, *A])
    assert_holds(migrate(write(tmp_path / "a.h5", hdf5({"x": PADDED})), "padded"), A)


def test_members_that_agree_up_to_their_last_dot_keep_their_own_labels(migrate, tmp_path):
    members = {}
    for n in range(70):
        members |= {f"photo.rf.a{n}.cls": b"%d" % n, f"photo.rf.a{n}.png": encode(A[0])}
    assert column(migrate(write(tmp_path / "a.tar", tar(members))), "label") == list(range(70))
