"""Image files: depth, orientation, modes and thumbnails."""

import io
import itertools
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from imagestore import ImageStore, ImageStoreError
from tests.migrate.helpers import A, assert_holds, column, encode, pixels, png, run, write

RGB, GREY = A[0], A[0, ..., 0]


def tiff(*pages, **options):
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as file:
        for page in pages:
            file.write(page, **options)
    return buffer.getvalue()


def wide_png(image):
    colour_type = {(): 0, (2,): 4, (3,): 2, (4,): 6}[image.shape[2:]]
    return png([row.astype(">u2").tobytes() for row in image], image.shape[1], 16, colour_type)


PALETTE = Image.fromarray(RGB).quantize(16)
CMYK = Image.fromarray(RGB).convert("CMYK")
WIDE = {channels: pixels(5, 7, *channels, dtype="u2") for channels in [(), (2,), (3,), (4,)]}
FILES = {
    "png": (encode(RGB), [RGB]),
    "bmp": (encode(RGB, "BMP"), [RGB]),
    "webp": (encode(RGB, "WEBP", lossless=True), [RGB]),
    "palette png": (encode(PALETTE), [np.asarray(PALETTE.convert("RGB"))]),
    "palette tiff": (encode(PALETTE, "TIFF"), [np.asarray(PALETTE.convert("RGB"))]),
    "gif": (
        encode(PALETTE, "GIF", save_all=True, append_images=[PALETTE.rotate(180)]),
        [np.asarray(frame.convert("RGB")) for frame in (PALETTE, PALETTE.rotate(180))],
    ),
    "cmyk tiff": (encode(CMYK, "TIFF"), [RGB]),
    "1-bit png": (encode(GREY > 99), [(GREY > 99).astype("u1")]),
    "2-bit png": (png([b"\x1b"], 4, 2, 0), [np.array([[0, 1, 2, 3]], "u1")]),
    **{f"16-bit png {channels}": (wide_png(image), [image]) for channels, image in WIDE.items()},
    "16-bit tiff": (tiff(WIDE[3,], compression="zlib"), [WIDE[3,]]),
    "planar tiff": (tiff(WIDE[3,].transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), [WIDE[3,]]),
    "pages": (tiff(GREY.astype("i2") - 99, GREY[:4].astype("i2")), [GREY.astype("i2") - 99, GREY[:4].astype("i2")]),
    "16-bit ppm": (b"P6 7 5 65535\n" + WIDE[3,].astype(">u2").tobytes(), [WIDE[3,]]),
    "plain pgm": (b"P2\n# hi\n2 2\n1000\n0 7\n999 1000\n", [np.array([[0, 7], [999, 1000]], "u2")]),
}


@pytest.mark.parametrize("name", FILES)
def test_file(name, migrate, tmp_path):
    data, images = FILES[name]
    assert_holds(migrate(write(tmp_path / "file.jpg", data)), images)


@pytest.mark.parametrize("name", FILES)
def test_a_cut_file_is_refused_or_whole(name, migrate, tmp_path):
    data, images = FILES[name]
    for length in (len(data) // 3, len(data) * 2 // 3, len(data) - 14):
        try:
            store = migrate(write(tmp_path / "file", data[:length]), f"{length}.zarr")
        except ImageStoreError:
            continue
        assert_holds(store, images)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_exif_orientation(format, migrate, tmp_path):
    expected = []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        path = write(tmp_path / "in" / f"{orientation}", encode(RGB, format, exif=exif))
        with Image.open(io.BytesIO(path.read_bytes())) as image:
            expected.append(np.asarray(ImageOps.exif_transpose(image)))
    assert expected[5].shape == (12, 10, 3)
    assert_holds(migrate(tmp_path / "in"), expected)


WITHOUT_IMAGECODECS = """
import io, pickle, sys
sys.modules["imagecodecs"] = None
from imagestore._migrate.common.types import Findings
from imagestore._migrate.common.options import Options
from imagestore._migrate.decode.pictures.formats import read_pictures

def read(data):
    try:
        return next(read_pictures(io.BytesIO(data), Options(), Findings())).pixels
    except ImportError as error:
        return str(error)

pickle.dump([read(data) for data in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
"""


@pytest.mark.slow
def test_without_imagecodecs_lzw_is_exact_or_names_the_extra():
    pytest.importorskip("imagecodecs")
    forms = {
        "grey": ((), {}),
        "two bands": ((2,), {"photometric": "minisblack", "planarconfig": "contig"}),
        "rgb": ((3,), {"photometric": "rgb"}),
        **{alpha: ((4,), {"photometric": "rgb", "extrasamples": [alpha]}) for alpha in (0, 1, 2)},
    }
    images, files = {}, []
    for form, dtype, order in itertools.product(forms, ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4"], "<>"):
        channels, options = forms[form]
        images[form, dtype, order] = image = pixels(5, 7, *channels, dtype="i2").astype(dtype)
        tifffile.imwrite(file := io.BytesIO(), image, byteorder=order, compression="lzw", **options)
        files.append(file.getvalue())
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_IMAGECODECS], input=pickle.dumps(files))
    for case, result in zip(images, pickle.loads(output), strict=True):
        if isinstance(result, str):
            assert "needs the codecs extra" in result
            assert case[:2] not in [("grey", "u1"), ("grey", "u2"), ("rgb", "u1"), (2, "u1")]
        else:
            np.testing.assert_array_equal(result, images[case], strict=True, err_msg=str(case))


def test_a_raw_files_preview_is_not_taken_for_its_image(migrate, tmp_path):
    for name, pages in {"raw": [(RGB[:4], 1), (RGB, 0)], "pyramid": [(RGB, 0), (RGB[:4], 1)]}.items():
        with tifffile.TiffWriter(tmp_path / name) as file:
            for subifds, (page, is_reduced) in zip([1, None], pages, strict=True):
                file.write(page, subfiletype=is_reduced, subifds=subifds)
    with pytest.raises(ImageStoreError, match="below a preview"):
        migrate(tmp_path / "raw")
    assert_holds(migrate(tmp_path / "pyramid"), [RGB])


def test_class_folders(migrate, tmp_path):
    for name in ["train/dog/10.png", "train/dog/2.png", "train/cat/1.png", "val/7/1.png"]:
        write(tmp_path / "in" / name, encode(RGB))
    for name in [".DS_Store", "train/Thumbs.db", "train/dog/._2.png", ".git/config"]:
        write(tmp_path / "in" / name, b"\0clutter")
    store = migrate(tmp_path / "in", ids="keys")
    assert store.ids.tolist() == ["train/cat/1.png", "train/dog/2.png", "train/dog/10.png", "val/7/1.png"]
    assert column(store, "label") == ["cat", "dog", "dog", "7"]
    assert column(store, "split") == ["train"] * 3 + ["val"]
    assert column(migrate([tmp_path / "in/train/dog", tmp_path / "in/val/7"], "two"), "label") == ["dog", "dog", "7"]


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_mixed_modes_stop_until_a_mode_is_given(mode, migrate, tmp_path):
    images = [Image.fromarray(image) for image in (GREY, RGB, pixels(10, 12, 4), pixels(10, 12, 2), GREY > 9)]
    for number, image in enumerate(images):
        write(tmp_path / "in" / f"{number}.png", encode(image))
    with pytest.raises(ImageStoreError, match=r"1.png.*RGB.* L\b.*--mode"):
        migrate(tmp_path / "in", skip_errors=True)
    assert_holds(migrate(tmp_path / "in", mode=mode), [np.asarray(image.convert(mode)) for image in images])


def test_a_mode_cuts_bits_only_when_it_says_so(migrate, tmp_path):
    write(tmp_path / "in" / "1.png", encode(RGB))
    write(tmp_path / "in" / "2.png", wide_png(WIDE[3,]))
    with pytest.raises(ImageStoreError, match="--mode RGB16"):
        migrate(tmp_path / "in", mode="RGB")
    assert_holds(migrate(tmp_path / "in", "16", mode="RGB16"), [RGB.astype("u2") * 257, WIDE[3,]])
    assert_holds(migrate(tmp_path / "in", "8", mode="RGB8"), [RGB, np.rint(WIDE[3,] / 257).astype("u1")])


def test_lost_transparency_is_reported(migrate, tmp_path, caplog):
    path = write(tmp_path / "file.png", encode(PALETTE, transparency=0))
    assert_holds(migrate(path), [np.asarray(PALETTE.convert("RGB"))])
    assert "--mode RGBA" in caplog.text
    assert np.array_equal(migrate(path, "alpha", mode="RGBA")[0][..., 3] == 0, np.asarray(PALETTE) == 0)


def test_thumbnails(migrate, tmp_path):
    large, small = pixels(40, 100, 3), pixels(8, 6, 3)
    write(tmp_path / "in" / "1.png", encode(large))
    write(tmp_path / "in" / "2.png", encode(small))
    shrunk = np.asarray(Image.fromarray(large).resize((20, 8), Image.Resampling.LANCZOS))
    assert_holds(migrate(tmp_path / "in", max_side=20), [shrunk, small])
    assert run("verify", tmp_path / "store.zarr", "--against", tmp_path / "in")[0] == 0
    assert migrate(tmp_path / "in", "exact", resize="8x20").shape == (8, 20, 3)
    ramp = np.tile(np.arange(0, 64000, 1000, dtype="u2"), (2, 16, 1))
    halved = migrate(ramp, "deep", resize=(8, 32))[0]
    assert (halved.dtype, halved[3, 10]) == (np.uint16, 20500)


def test_a_pixel_bomb_is_refused_from_its_header(migrate, tmp_path):
    with pytest.raises(ImageStoreError, match="40,000 x 40,000 pixels"):
        migrate(write(tmp_path / "bomb.png", png([bytes(40000)], 40000, 8, 0, height=40000)))


def test_further_pictures_in_a_file_are_never_dropped_in_silence(tmp_path):
    stereo = write(tmp_path / "a.jpg", encode(RGB, "MPO", save_all=True, append_images=[Image.fromarray(A[1])]))
    said = run("migrate", stereo, tmp_path / "store")[1]
    assert "a.jpg: the further pictures in a JPEG" in said and "NOT everything was taken" in said
    bitmap = encode(GREY > 127, "PPM")
    assert "Everything was taken" in run("migrate", write(tmp_path / "one.pbm", bitmap + b"\n"), tmp_path / "one")[1]
    with pytest.raises(ImageStoreError, match="more after its first image"):
        run("migrate", write(tmp_path / "two.pbm", bitmap * 2), tmp_path / "two")


def test_min_side_shrinks_to_the_shorter_side_and_is_kept_by_the_store(migrate, tmp_path):
    wide, tall, thin = pixels(30, 50, 3), pixels(45, 20, 3), pixels(8, 90, 3)
    write(tmp_path / "in" / "1.png", encode(wide))
    migrate(tmp_path / "in", min_side=10).close()
    write(tmp_path / "in" / "2.png", encode(tall))
    write(tmp_path / "in" / "3.png", encode(thin))
    shrunk = [
        np.asarray(Image.fromarray(image).resize(size, Image.Resampling.LANCZOS))
        for image, size in ((wide, (17, 10)), (tall, (10, 22)))
    ]
    assert_holds(migrate(tmp_path / "in"), [*shrunk, thin])
    with pytest.raises(ValueError, match="begun with --min-side 10"):
        migrate(tmp_path / "in", min_side=12)
    with pytest.raises(ValueError, match="one of --max-side and --min-side"):
        migrate(tmp_path / "in", "other.zarr", min_side=12, max_side=20)


@pytest.mark.parametrize("compression", ["zstd", "original"])
@pytest.mark.parametrize(
    ("image", "mode", "factor"),
    [(GREY, "L16", 257), (RGB, "RGB16", 257), (GREY > 99, "L", 255), (GREY > 99, "L16", 65535), (GREY, "L8", 1)],
)
def test_values_that_a_mode_scales_are_named_with_their_factor(tmp_path, compression, image, mode, factor):
    path = write(tmp_path / "1.png", encode(image))
    code, output = run("migrate", path, tmp_path / "out", "--strict", "--mode", mode, "--compression", compression)
    with ImageStore.open(tmp_path / "out") as store:
        assert np.array_equal(store[0], image.astype(np.int64) * factor)
    assert code == 0
    assert re.findall(r"multiplied by (\d+)", output) == ([str(factor)] if factor > 1 else [])


@pytest.mark.parametrize(("before", "after"), list(itertools.product(["L", "LA", "RGB", "RGBA"], repeat=2)))
def test_a_mode_that_drops_colour_or_alpha_spoils_the_verdict(tmp_path, before, after):
    path = write(tmp_path / "1.png", encode(Image.fromarray(np.dstack([RGB, GREY])).convert(before)))
    code, output = run("migrate", path, tmp_path / "out", "--strict", "--mode", after)
    drops = any(part in before and part not in after for part in ("RGB", "A"))
    assert (code, f"--mode {after} drops" in output) == (int(drops), drops)


WHITE_IS_ZERO = {
    "a bool array": (tiff(GREY > 99), (GREY <= 99).astype("u1"), "were inverted"),
    "with alpha": (
        tiff(RGB[..., :2], photometric="miniswhite", planarconfig="contig", extrasamples=["unassalpha"]),
        np.dstack([255 - GREY, RGB[..., 1]]),
        "were inverted",
    ),
    "16 bits": (tiff(WIDE[()], photometric="miniswhite"), WIDE[()], "low values as white"),
}


@pytest.mark.parametrize("name", WHITE_IS_ZERO)
def test_a_tiff_whose_zero_is_white_is_named(name, migrate, tmp_path, caplog):
    data, image, message = WHITE_IS_ZERO[name]
    assert_holds(migrate(write(tmp_path / "f", data)), [image])
    assert message in caplog.text


@pytest.mark.parametrize(("mode", "is_assumed"), [(None, True), ("RGBA", False)])
def test_resizing_says_that_it_takes_an_arrays_fourth_channel_for_alpha(mode, is_assumed, migrate, caplog):
    migrate(pixels(2, 10, 12, 4), resize=5, mode=mode)
    assert ("taken for alpha" in caplog.text) == is_assumed


def lanczos(image):
    return np.asarray(Image.fromarray(image).resize((5, 5), Image.Resampling.LANCZOS))


BANDS = np.dstack([RGB, GREY * (GREY > 200)])
NOT_ALPHA = {
    "infrared": (BANDS, tiff(BANDS, photometric="rgb", extrasamples=["unspecified"]), None),
    "two bands": (BANDS[..., 2:], tiff(BANDS[..., 2:], photometric="minisblack", planarconfig="contig"), None),
    "a page for each": (BANDS, tiff(np.moveaxis(BANDS, 2, 0), photometric="minisblack"), "CHW"),
}


@pytest.mark.parametrize("name", NOT_ALPHA)
def test_a_tiffs_band_that_is_not_alpha_is_resized_on_its_own(name, migrate, tmp_path, caplog):
    image, data, layout = NOT_ALPHA[name]
    store = migrate(write(tmp_path / "f", data), resize=5, layout=layout)
    assert_holds(store, [np.dstack([lanczos(band) for band in np.moveaxis(image, 2, 0)])])
    assert "taken for alpha" not in caplog.text


@pytest.mark.parametrize("has_tag", [True, False])
def test_a_tiffs_alpha_counts_in_resizing_and_is_named_if_assumed(has_tag, migrate, tmp_path, caplog):
    data = encode(BANDS, "TIFF")
    extra_samples, unknown_tag = b"\x52\x01\x03\0\x01\0\0\0", b"\xff\xff\x03\0\x01\0\0\0"
    path = write(tmp_path / "f", data if has_tag else data.replace(extra_samples, unknown_tag))
    assert_holds(migrate(path, resize=5), [lanczos(BANDS)])
    assert ("taken for alpha" in caplog.text) != has_tag


@pytest.mark.parametrize("kind", ["TIFF", "JPEG"])
def test_cmyk_becomes_rgb_before_it_is_resized(kind, migrate, tmp_path):
    data = encode(Image.frombytes("CMYK", (12, 10), BANDS.tobytes()), kind)
    expected = lanczos(np.asarray(Image.open(io.BytesIO(data)).convert("RGB")))
    assert_holds(migrate(write(tmp_path / "f", data), resize=5), [expected])


@pytest.mark.parametrize(
    ("dtype", "value", "is_rounded"),
    [
        ("i4", 2**24, False),
        ("i4", -(2**24) - 1, True),
        ("i8", 2**63 - 1, True),
        ("u8", 2**64 - 1, True),
        ("f4", 3e38, False),
        ("f8", 0.1, True),
        ("f8", np.inf, True),
    ],
)
def test_resizing_never_overflows_and_says_when_it_rounds(dtype, value, is_rounded, migrate, caplog):
    store = migrate(np.full((1, 10, 12), value, dtype), resize=5, layout="HW")
    np.testing.assert_allclose(store[0].astype(float), float(value), rtol=1e-7)
    assert ("resizing works in float32" in caplog.text) == is_rounded


def test_resizing_refuses_values_that_float32_cannot_hold(migrate):
    with pytest.raises(ImageStoreError, match=r"float64 values beyond 3\.4e38"):
        migrate(GREY[None] * -1e300, resize=5, layout="HW")
