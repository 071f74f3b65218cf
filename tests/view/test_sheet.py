"""Contact sheets, judged by their pixels."""

import io
import pickle

import numpy as np
import pytest
from PIL import Image

from imagestore import ImageStoreError, Region
from imagestore._format.field import DTYPES
from imagestore._read.mapped import MappedSegments
from imagestore._view import fonts, masks, sheet, subsample
from tests.export.support import invoke, run
from tests.kinds import random_images, with_file_kinds
from tests.samples import SAMPLES, needs_samples

YELLOW = (0xFF, 0xD2, 0x3F)


def thumbnail(shown, number=0, size=128):
    """One thumbnail from the first row of a sheet of square images."""
    left = sheet._MARGIN + number * (size + sheet._GAP)
    return np.asarray(shown)[sheet._MARGIN :, left:][:size, :size]


def colours(pixels):
    return {tuple(colour) for colour in np.unique(pixels.reshape(-1, 3), axis=0).tolist()}


@pytest.fixture
def store_with(new_store):
    def make(*images, **options):
        store = new_store()
        store.append(list(images), layout="HW" if images[0].ndim == 2 else "HWC", **options)
        return store

    return make


@pytest.fixture
def drawn_texts(monkeypatch):
    """The texts that get drawn."""
    texts, draw_text = [], fonts.draw_text
    monkeypatch.setattr(fonts, "draw_text", lambda *given: texts.append(given[3]) or draw_text(*given))
    return texts


@with_file_kinds
def test_images_and_crops_appear_pixel_for_pixel_in_the_order_asked(new_store, kind):
    images = random_images(3, (32, 32, 3))
    store = new_store(**kind.options((3,)))
    store.append(images)
    shown = store.show([2, 0, 2], size=32)
    assert np.array_equal([thumbnail(shown, number, 32) for number in range(3)], images[[2, 0, 2]])
    crops = store.show([1, 2], Region(top=[3, 9], left=[16, 0], height=16, width=16), crop=True, size=16)
    assert np.array_equal(thumbnail(crops, 0, 16), images[1, 3:19, 16:])
    assert np.array_equal(thumbnail(crops, 1, 16), images[2, 9:25, :16])


def test_small_images_are_enlarged_without_blur(store_with):
    image = random_images(1, (8, 8, 3))[0]
    assert np.array_equal(thumbnail(store_with(image).show()), image.repeat(16, 0).repeat(16, 1))


def test_the_box_is_drawn_where_the_crop_lies(store_with):
    shown = store_with(np.full((256, 256), 90, np.uint8)).show(region=np.s_[20:100, -120:-60])
    ys, xs = np.nonzero((thumbnail(shown) == YELLOW).all(axis=2))
    assert (ys.min(), ys.max(), xs.min(), xs.max()) == (10, 49, 68, 97)


def test_a_crop_past_the_edge_shows_a_checkerboard_there(store_with):
    store = store_with(np.full((64, 64), 200, np.uint8))
    shown = store.show(0, Region(top=[-32, 500], left=0, height=64, width=64), crop=True, size=64)
    assert colours(thumbnail(shown, 0, 64)[32:]) == {(200,) * 3}
    assert colours(thumbnail(shown, 0, 64)[:32]) == colours(thumbnail(shown, 1, 64)) == {(88,) * 3, (112,) * 3}


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name != "bool"])
def test_a_ramp_of_any_dtype_runs_from_black_to_white(store_with, dtype):
    info = np.iinfo(dtype) if np.dtype(dtype).kind in "iu" else np.finfo(dtype)
    low, high = 0 if "complex" in dtype else float(info.min), float(info.max)
    fraction = np.linspace(0.001, 0.999, 128)
    ramp = np.tile(low * (1 - fraction) + high * fraction, (128, 1)).astype(dtype)
    assert np.abs(thumbnail(store_with(ramp).show())[5, :, 0] - np.linspace(0, 255, 128)).max() <= 3


def test_a_hot_pixel_does_not_darken_12_bit_data(store_with):
    image = np.tile(np.linspace(1000, 3000, 128), (128, 1)).astype(np.uint16)
    image[0, 0] = 65535
    assert thumbnail(store_with(image).show())[64, [0, 64, 127], 0].tolist() == pytest.approx([0, 128, 255], abs=3)


def test_contrast_is_per_image_shared_or_given(store_with):
    ramp = np.tile(np.linspace(0, 1000, 128), (128, 1)).astype(np.uint16)
    store = store_with(ramp, ramp * 4)
    for contrast, brightest in [("auto", [255, 255]), ("shared", [64, 255]), ((0, 8000), [32, 128])]:
        shown = store.show(contrast=contrast)
        assert [thumbnail(shown, 0).max(), thumbnail(shown, 1).max()] == pytest.approx(brightest, abs=2)


def test_floats_from_0_to_1_keep_their_brightness(store_with):
    shown = store_with(np.full((4, 4, 3), 0.2, np.float32), np.full((4, 4, 3), 0.8, np.float32)).show()
    assert (colours(thumbnail(shown, 0)), colours(thumbnail(shown, 1))) == ({(51,) * 3}, {(204,) * 3})


def test_nan_and_infinities_get_colours_and_a_legend(store_with, drawn_texts):
    image = np.array([[np.nan, np.inf, -np.inf, 5]] + [[-7, 3, 3, 3]] * 3)
    shown = store_with(image, np.full((4, 4), np.nan)).show()
    assert thumbnail(shown)[0, ::32].tolist() == [[224, 64, 192], [232, 131, 58], [58, 123, 232], [255] * 3]
    assert colours(thumbnail(shown, 1)) == {(224, 64, 192)}
    assert drawn_texts[1:5] == ["values -7 to 5, each image stretched", "NaN", "+inf", "-inf"]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "float32"])
@pytest.mark.parametrize("value", [0, 1])
def test_flat_images_are_black_only_if_zero(store_with, dtype, value):
    assert thumbnail(store_with(np.full((4, 4), value, dtype)).show()).any() == bool(value)


def test_small_integers_get_a_colour_each_but_dim_photographs_stay_grey(new_store):
    labels = np.arange(12, dtype=np.uint8).repeat(1366)[: 128 * 128].reshape(1, 128, 128)
    dim = random_images(1, (128, 128)) % 17
    store = new_store()
    store.append(labels, fields={"dim": dim})
    assert np.array_equal(thumbnail(store.show()), masks.label_colours(labels[0]))
    assert len(colours(thumbnail(store.show()))) == 12
    assert np.array_equal(thumbnail(store.field("dim").show())[..., 1], np.floor(dim[0] / 16 * 255 + 0.5))


def stripes(*values, dtype=np.uint8):
    """An image of 128x128 with a horizontal stripe of each value."""
    return np.array(values, dtype)[np.arange(128) * len(values) // 128, None].repeat(128, 1)


def test_a_mask_looks_the_same_beside_anything_and_when_cropped(store_with, drawn_texts):
    mask, photograph = stripes(0, 1, 3, 67), random_images(1, (128, 128))[0]
    store = store_with(mask, photograph, stripes(*range(100, 116)))
    for ids in ([0], [0, 1], [0, 1, 2]):
        assert np.array_equal(thumbnail(store.show(ids)), masks.label_colours(mask))
    assert np.array_equal(thumbnail(store.show([0, 1]), 1)[..., 0], photograph)
    assert {"0", "1", "3", "67", *map(str, range(100, 116))} <= set(drawn_texts)
    one_class = store.show(0, np.s_[100:116, :16], crop=True)
    assert colours(thumbnail(one_class)) == colours(masks.label_colours(np.array([67])))


def test_a_field_of_one_class_gets_its_colour(store_with):
    store = store_with(stripes(67), fields={"mask": stripes(67)[None]})
    assert colours(thumbnail(store.show())) == {(67,) * 3}
    assert colours(thumbnail(store.field("mask").show())) == colours(masks.label_colours(np.array([67])))


@pytest.mark.parametrize(
    ("image", "legend"),
    [
        (np.full((4, 4), np.nan), ["NaN"]),
        (np.full((4, 4), 5.0), ["all values are 5"]),
        (stripes(5, np.nan, dtype=float), ["all finite values are 5", "NaN"]),
        (np.full((999, 999), 5.0), ["all sampled values are 5"]),
        (np.tile(stripes(-7, 900, dtype=float), (3, 3)), ["sampled values -7 to 900, each image stretched"]),
    ],
)
def test_a_legend_claims_only_what_is_known(store_with, drawn_texts, image, legend):
    store_with(image).show()
    assert drawn_texts[1:-1] == legend


def box(top, left, height, width, label="cat"):
    return {"top": top, "left": left, "height": height, "width": width, "label": label}


def test_the_boxes_of_a_column_are_drawn_where_they_lie(store_with, drawn_texts):
    objects = [[box(40.0, 100.0, 120.0, 20.0)], [], [box(0.0, 0.0, 200.0, 200.0, "dog")]]
    grey = np.full((3, 256, 256, 3), 90, np.uint8)
    store = store_with(*grey, columns={"objects": objects}, fields={"half": grey[:, ::2, ::2]})

    def outlined(shown, number=0):
        ys, xs = np.nonzero((thumbnail(shown, number) != 90).any(axis=2))
        return (ys.min(), ys.max(), xs.min(), xs.max()) if len(ys) else None

    shown = store.show(boxes="objects", caption=[])
    assert [outlined(shown, number) for number in range(3)] == [(20, 79, 50, 59), None, (0, 99, 0, 99)]
    assert drawn_texts.count("cat") == 1 and drawn_texts.count("dog") == 2  # The wide box has its label on it too.
    assert outlined(store.field("half").show(boxes="objects")) == (20, 79, 50, 59)
    assert outlined(store.show(0, np.s_[36:164, 64:192], crop=True, boxes="objects")) == (4, 123, 36, 55)
    assert outlined(store.show(0, np.s_[:128, 128:], crop=True, boxes="objects")) is None


def test_odd_and_countless_boxes_do_not_stop_a_sheet(store_with, drawn_texts):
    odd = [box(np.nan, 0.0, 5.0, 5.0), box(-1e300, 2.0, np.inf, 3.0), box(9.0, 9.0, -4.0, 0.0, None)]
    store = store_with(*random_images(2), columns={"objects": [odd, [box(1.0, 1.0, 2.0, 2.0)] * 310]})
    store.show(boxes="objects")
    assert "boxes not drawn: 10" in drawn_texts


def test_every_byte_has_a_label_colour_of_its_own(store_with):
    image = np.arange(256, dtype=np.uint8).reshape(16, 16)
    assert len(colours(thumbnail(store_with(image).show(contrast="labels")))) == 256


def test_nan_among_labels_is_not_the_background(store_with, drawn_texts):
    image = np.array([[3, np.nan]], np.float32).repeat(16, 0).repeat(8, 1)
    drawn = thumbnail(store_with(image).show(contrast="labels"))
    assert drawn_texts == ["1 image", "3", "NaN", "0"]  # The last is the id.
    assert drawn[0, -1].tolist() == [0xE0, 0x40, 0xC0]


@pytest.mark.parametrize(("count", "channels", "shown"), [(2, None, 0), (3, None, 0), (3, (2, 1), 2)])
def test_the_legend_names_the_one_channel_that_is_shown_as_labels(store_with, drawn_texts, count, channels, shown):
    store_with(np.tile(np.arange(count, dtype=np.uint8), (16, 16, 1))).show(contrast="labels", channels=channels)
    assert drawn_texts == ["1 image", f"channel {shown} of {count}", str(shown), "0"]


@pytest.mark.parametrize(("count", "shown"), [(1, [0, 0, 0]), (2, [0, 1, 0]), (3, [0, 1, 2]), (13, [0, 1, 2])])
def test_any_number_of_channels(store_with, count, shown):
    image = random_images(1, (128, 128, count))[0]
    store = store_with(image)
    assert np.array_equal(thumbnail(store.show()), image[..., shown])
    assert np.array_equal(thumbnail(store.show(channels=[count - 1, 0, 0])), image[..., [-1, 0, 0]])


def test_alpha_shows_the_checkerboard(store_with):
    image = np.full((2, 2, 4), 255, np.uint8)
    image[0, :, 3] = 0
    shown = thumbnail(store_with(image).show())
    assert (colours(shown[:64]), colours(shown[64:])) == ({(88,) * 3, (112,) * 3}, {(255,) * 3})


@pytest.mark.parametrize("shape", [(1, 1), (1, 9000), (9000, 1), (40, 900)])
def test_any_aspect_ratio_is_visible_on_a_sheet_of_modest_size(store_with, shape):
    pixels = np.asarray(store_with(np.full((*shape, 3), (250, 0, 0), np.uint8)).show())
    assert (pixels == (250, 0, 0)).all(axis=2).sum() >= 8 * 128
    assert max(pixels.shape) < 500


@pytest.mark.parametrize(("dtype", "side"), [("bool", 128), ("uint8", 32), ("float32", 256)])
def test_a_mask_of_any_size_tints_only_what_it_covers(store_with, dtype, side):
    mask = np.zeros((1, side, side), dtype)
    mask[:, : side // 2, side // 4 :] = 1
    store = store_with(np.full((128, 128), 99, np.uint8), fields={"mask": mask})
    covered = np.zeros((128, 128), bool)
    covered[:64, 32:] = True
    assert np.array_equal((thumbnail(store.show(mask="mask")) != 99).any(axis=2), covered)
    crop = store.show(0, np.s_[32:96, :64], crop=True, mask="mask", size=64)
    assert np.array_equal((thumbnail(crop, 0, 64) != 99).any(axis=2), covered[32:96, :64])


def test_captions_come_from_any_column(store_with, drawn_texts):
    columns = {
        "label": ["猫 é\n", None],
        "score": np.array([0.1, 2e-9], np.float32),
        "box": [[1, 2], [3, 4]],
        "when": np.array(["2024-05-31T14:00", "2024-06-01"], "M8[s]"),
        "raw": [b"\xff", b""],
    }
    store = store_with(*random_images(2), ids=[2**63 - 1, -5], columns=columns)
    store.show()
    assert drawn_texts == ["2 images", "9223372036854775807", "猫 é\\n", "-5", "label", "-"]
    store.show(caption=list(columns))
    assert {"0.1", "2e-09", "[3, 4]", "2024-05-31 14:00", "2024-06-01", "b'\\xff'"} <= set(drawn_texts)


def test_without_ids_a_large_store_shows_its_start_and_says_so(store_with, drawn_texts):
    store = store_with(*random_images(101))
    store.show(region=Region(top=np.arange(101), left=0, height=4, width=4))
    store.select(range(100)).show(size=16)
    store.select([]).show()
    assert [text for text in drawn_texts if "image" in text] == ["first 32 of 101 images", "100 images", "0 images"]


@pytest.mark.parametrize("shape", [(3000, 3000), (64, 400_000), (200_000, 64)])
@pytest.mark.parametrize("tiles", [None, 64])
def test_a_huge_image_is_read_only_in_part(new_store, monkeypatch, shape, tiles):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    store = new_store(tile=tiles)
    store.append(image[None])
    ys, xs = subsample.evenly_spaced(5, shape[0] - 5, 50), subsample.evenly_spaced(7, shape[1] - 7, 60)
    monkeypatch.setattr(subsample, "_BYTES_PER_READ", 2000)
    assert np.array_equal(subsample.read_grid(store._selection, 0, ys, xs, (0,))[..., 0], image[np.ix_(ys, xs)])
    monkeypatch.undo()
    read, run = [], MappedSegments.run

    def count_and_run(segments, work, copies, *others):
        read.append(copies.total(copies.lines * copies.width))
        run(segments, work, copies, *others)

    monkeypatch.setattr(MappedSegments, "run", count_and_run)
    for look in (store.show, store._repr_html_):
        read.clear()
        look()
        assert 0 < sum(read) < image.nbytes / 8


def test_save_writes_what_the_notebook_shows(store_with, tmp_path):
    shown = store_with(*random_images(2)).show()
    shown.save(tmp_path / "sheet.png")
    assert (tmp_path / "sheet.png").read_bytes() == shown._repr_png_()
    assert np.array_equal(Image.open(io.BytesIO(shown._repr_png_())), shown)
    with pytest.raises(ValueError, match=r"end in \.png"):
        shown.save(tmp_path / "images.npy")
    with pytest.raises(ImageStoreError, match="its folder exists"):
        shown.save(tmp_path / "nowhere" / "sheet.png")


def test_a_sheet_pickles_under_the_names_of_release_0_1(store_with):
    shown = store_with(*random_images(2)).show()
    assert (type(shown).__module__, type(shown).__name__) == ("imagestore._view.sheet", "ContactSheet")
    assert set(vars(shown)) == {"_picture", "_count"}
    assert pickle.loads(pickle.dumps(shown))._repr_png_() == shown._repr_png_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": [9]}, "id 9 is not in"),
        ({"ids": [0] * 5000}, "do not fit on one sheet"),
        ({"crop": True}, "no region"),
        ({"region": (0, 0, 5, 5)}, "different box"),
        ({"region": Region(top=[1, 2, 3], left=0, height=1, width=1)}, "3 boxes for 2 ids"),
        ({"caption": "lable"}, "no column 'lable'"),
        ({"mask": "mask"}, "no field 'mask'"),
        ({"mask": np.zeros(3)}, "name of a field"),
        ({"boxes": "objects"}, "objects"),
        ({"boxes": [1]}, "name of a box column"),
        ({"channels": 1}, "at most 0, not 1"),
        ({"channels": [0] * 4}, "one to three"),
        ({"contrast": "high"}, "not offered"),
        ({"contrast": (3, 3)}, "not offered"),
        ({"size": 1.5}, "size must be an int, not 1.5"),
        ({"per_row": 0}, "per_row must be at least 1, not 0"),
    ],
)
def test_bad_options_are_explained(store_with, options, message):
    with pytest.raises(ImageStoreError, match=message):
        store_with(*random_images(2)).show(**options)


def test_sample_is_a_seeded_view_without_repeats(store_with):
    store = store_with(*random_images(50), ids=np.arange(50) * 3)
    view = store.select(store.ids[10:])
    drawn = view.sample(30, seed=1)
    assert drawn.ids.tolist() == view.sample(30, seed=1).ids.tolist() != view.sample(30, seed=2).ids.tolist()
    assert len(set(drawn)) == 30 and set(drawn) <= set(view)
    assert np.array_equal(drawn.read(drawn.ids), store.read(drawn.ids))
    assert len(view.sample(0)) == 0
    with pytest.raises(ValueError, match="40 or fewer"):
        view.sample(41)


def test_the_command_draws_the_same_sheet_and_overwrites_nothing_unasked(store_with, tmp_path, monkeypatch):
    store = store_with(*random_images(9, (20, 24, 3)), columns={"a": range(9), "b": "x"})
    for home in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(home, str(tmp_path))
    command = ["show", tmp_path / "store", "~/out.png"]  # Shells on Windows do not expand the tilde.

    options = "--ids 5,1:3 --region 2:12,-9: --crop --caption b --channels 2,1,0 --contrast 0:99 --size 40 --per-row 2"
    run(*command, *options.split())
    options = {"crop": True, "caption": "b", "channels": (2, 1, 0), "contrast": (0, 99), "size": 40, "per_row": 2}
    wanted = store.show([5, 1, 2], np.s_[2:12, -9:], **options)._repr_png_()
    with pytest.raises(ImageStoreError, match="--overwrite"):
        run(*command)
    assert "needs --sample" in invoke(*command, "--seed", "7", "--overwrite").output
    assert (tmp_path / "out.png").read_bytes() == wanted
    run(*command, "--sample", "4", "--seed", "7", "--overwrite")
    assert (tmp_path / "out.png").read_bytes() == store.sample(4, seed=7).show()._repr_png_()


@needs_samples
@pytest.mark.parametrize("name", ["formats/16bit.cropped.tif", "paired/motorcycle_disp.npz"])
def test_real_deep_images_span_the_greys(store_with, name):
    path = SAMPLES / "real" / name
    with np.load(path) if path.suffix == ".npz" else Image.open(path) as file:
        image = file["arr_0"] if path.suffix == ".npz" else np.asarray(file)
    side = min(image.shape)
    green = thumbnail(store_with(image[:side, :side]).show())[..., 1]
    assert green.min() < 30 and green.max() > 225
