"""`--compression original` keeps files byte for byte, `png` and `jpeg:Q` encode pixels, and the summary says so."""

import io
import pickle
import re
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

from imagestore import ImageStore, ImageStoreError
from imagestore._migrate.commit import committer
from tests.migrate.helpers import A, Y, assert_holds, column, dump, encode, pixels, png, succeeds, tar, write
from tests.migrate.test_accounting import merged_palette, run, tiff
from tests.migrate.test_containers import saved

ORIGINAL = ("--compression", "original")


@pytest.fixture(autouse=True)
def _in_the_tests_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def photo(seed=0, orientation=1, size=(16, 24), mode="RGB"):
    """A smooth JPEG with EXIF tags, a colour profile and a comment."""
    image = Image.fromarray(pixels(2, 3, 3, seed=seed)).resize(size[::-1], Image.Resampling.BILINEAR).convert(mode)
    exif = Image.Exif()
    exif.update({0x0112: orientation, 0x010F: "A camera"})
    return encode(image, "JPEG", exif=exif, icc_profile=b"a profile", comment=b"a comment")


def decode(data, mode="RGB"):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode))


def folder(files, name="in"):
    for number, data in enumerate(files):
        write(Path(name, str(number)), data)
    return name


def stored_files(path="store", field="image"):
    with ImageStore.open(path) as store:
        return store.field(field).encoded(store.ids).to_pylist()


def assert_reads_as(images, path="store", field="image"):
    with ImageStore.open(path) as store:
        assert_holds(store.field(field), images)


FILES = [photo(0), photo(1, orientation=6) + b"trailing bytes", encode(A[0]), encode(A[1], "WEBP"), photo(2, mode="L")]
NAMED = dict(zip(["0.jpg", "1.jpg", "2.png", "3.webp", "4.jpg"], FILES, strict=True))
LABELS = Y[:5]
TABLE = pa.table({"image": [{"bytes": data, "path": name} for name, data in NAMED.items()], "label": LABELS})
SHARD = {
    k: v for n, (name, data) in enumerate(NAMED.items()) for k, v in {name: data, f"{n}.cls": b"%d" % Y[n]}.items()
}
CONTAINERS = {
    "tar": tar(NAMED),
    "shard": tar(SHARD),
    "parquet": saved(lambda file: pq.write_table(TABLE, file)),
    "pickle": pickle.dumps({"image": FILES, "label": LABELS}),
    "arrays of bytes": pickle.dumps([(np.frombuffer(data, np.uint8), y) for data, y in zip(FILES, Y, strict=False)]),
}


@pytest.mark.parametrize("store", ["store", "store.h5"])
def test_a_folder_is_kept_byte_for_byte_and_the_summary_says_so(store):
    said = succeeds("migrate", folder(FILES), store, *ORIGINAL, "--strict")
    assert "byte for byte, with any EXIF tags" in said and "Everything was taken.\n" in said
    assert stored_files(store) == FILES
    assert_reads_as([decode(data) for data in FILES], store)
    said = succeeds("verify", store, "--strict", "--against", "in")
    assert "Equal in every byte: 5 images" in said and said.endswith("Everything was taken.\n")


@pytest.mark.parametrize("name", CONTAINERS)
def test_files_inside_containers_are_kept_with_their_labels(name):
    succeeds("migrate", write(Path("source"), CONTAINERS[name]), "store", *ORIGINAL, "--strict")
    assert stored_files() == FILES
    with ImageStore.open("store") as store:
        assert name == "tar" or column(store, "label") == LABELS
    succeeds("verify", "store", "--strict", "--against", "source")


def test_bytes_in_memory_and_a_file_of_labels(migrate):
    assert migrate(FILES, compression="original").encoded([4, 0]).to_pylist() == [FILES[4], FILES[0]]
    for name, data in NAMED.items():
        write(Path("in", name), data)
    Path("labels.csv").write_text("file,kind\n" + "".join(f"{name},k{name[0]}\n" for name in reversed(NAMED)))
    store = migrate("in", "labelled", compression="original", labels="labels.csv")
    assert column(store, "kind") == ["k0", "k1", "k2", "k3", "k4"]


KINDS = {
    "grey": photo(mode="L"),
    "CMYK": photo(mode="CMYK"),
    "opaque RGBA": encode(Image.fromarray(A[0]).convert("RGBA")),
    "LA": encode(pixels(5, 6, 2)),
    "WebP with alpha": encode(pixels(5, 6, 4), "WEBP", lossless=True),
    "palette": encode(merged_palette(), transparency=0),
    "one bit": encode(A[0, ..., 0] > 99),
    "two bits": png([b"\x1b"] * 3, 4, 2, 0),
    "16 bits": encode(pixels(5, 6, dtype="u2")),
    "16-bit colour": png([bytes(range(24))] * 3, 4, 16, 2),
}


@pytest.mark.parametrize("mode", [None, "L", "RGB8", "RGBA16", "P"])
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.slow
def test_a_kept_file_reads_as_its_pixels_would(name, mode, migrate):
    source = write(Path("a"), KINDS[name])
    if mode == "P" and name in ("CMYK", "opaque RGBA", "LA", "WebP with alpha", "16-bit colour"):
        with pytest.raises(ImageStoreError, match="no indices to keep"):
            migrate(source, mode=mode, compression="original")
        return
    store = migrate(source, mode=mode, compression="original")
    assert_holds(store, [migrate(source, "raw", mode=mode)[0]])


def test_what_a_mode_hides_is_noted_and_not_lost():
    said = succeeds("migrate", folder([photo()]), "store", *ORIGINAL, "--mode", "L", "--strict")
    assert "reads without its colour, which the stored file keeps" in said


def test_grey_files_read_as_colour_whichever_comes_first():
    files = [photo(mode="L"), photo(1), photo(2, mode="L")]
    assert "all read as RGB" in succeeds("migrate", folder(files), "store", *ORIGINAL)
    assert_reads_as([decode(data) for data in files])


def test_colour_after_a_store_has_become_grey_gets_advice_that_works():
    succeeds("migrate", folder([photo(mode="L")]), "store", *ORIGINAL)
    code, said = run("migrate", folder([photo(1)], "more"), "store")
    assert code == 1 and "--mode RGB and a new store, or --mode L to go on" in said
    succeeds("migrate", "in", "more", "new", *ORIGINAL, "--mode", "RGB")
    succeeds("migrate", "more", "store", "--mode", "L")
    assert stored_files() == stored_files("new") == [photo(mode="L"), photo(1)]


FRAMES = [Image.fromarray(image) for image in A[:2]]
NOT_KEPT = {
    "stack": (pickle.dumps(A), A, "holds pixels"),
    "list": (pickle.dumps(list(A[:2])), A[:2], "holds pixels"),
    "Pillow": (pickle.dumps(FRAMES), A[:2], "holds pixels"),
    "floats": (pickle.dumps(A.astype("f4")), A.astype("f4"), "holds pixels"),
    "RGBA": (pickle.dumps(pixels(2, 9, 9, 4)), pixels(2, 9, 9, 4), "holds pixels"),
    "TIFF": (tiff(A[0]), A[:1], "format TIFF"),
    "deep TIFF": (tiff(A[0].astype("u2")), A[:1].astype("u2"), "format TIFF"),
    "BMP": (encode(A[0], "BMP"), A[:1], "format BMP"),
    "GIF": (encode(A[0], "GIF"), [decode(encode(A[0], "GIF"))], "format GIF"),
    "animation": (encode(FRAMES[0], save_all=True, append_images=FRAMES[1:]), A[:2], "is an animation"),
}


@pytest.mark.parametrize("name", NOT_KEPT)
def test_what_cannot_be_kept_gets_choices_that_work(name):
    data, images, problem = NOT_KEPT[name]
    code, said = run("migrate", write(Path("source"), data), "store", *ORIGINAL)
    assert (code, problem in said, "without --compression" in said, Path("store").exists()) == (1, True, True, False)
    choices = re.findall(r"--compression (png|zstd|jpeg:90)", said)
    assert choices
    for number, choice in enumerate(choices):
        succeeds("migrate", "source", number, "--compression", choice)
        if choice != "jpeg:90":
            assert_reads_as(images, str(number))


@pytest.mark.parametrize("flag", ["--resize 8x8", "--max-side 8", "--min-side 8"])
def test_resizing_flags_are_refused_with_choices_that_work(flag):
    code, said = run("migrate", folder(FILES[:2]), "store", *ORIGINAL, *flag.split())
    assert code == 1 and f"Leave {flag} out" in said
    for name, choice in zip("ab", re.findall(r"--compression (png|jpeg:90)", said), strict=True):
        succeeds("migrate", "in", name, "--compression", choice, *flag.split())
        assert "Equal" in succeeds("verify", name, "--against", "in")


def test_a_damaged_file_is_named_and_can_be_skipped():
    code, said = run("migrate", folder([FILES[0], FILES[0][:-60], FILES[2][:60], FILES[1]]), "store", *ORIGINAL)
    assert code == 1 and "1: is truncated" in said and "without --compression" not in said
    assert "NOT everything" in succeeds("migrate", "in", "store", "--skip-errors")
    assert stored_files() == FILES[:2]


def test_verify_sees_a_change_that_leaves_the_pixels_alone():
    succeeds("migrate", folder(FILES), "store", *ORIGINAL)
    write(Path("in/0"), FILES[0].replace(b"A camera", b"B camera") + b"!")
    code, said = run("verify", "store", "--against", "in")
    assert code == 1 and "differs in 1 image (id 0)" in said


def test_a_raw_copy_is_not_said_to_have_the_tags(migrate):
    migrate(folder(FILES[:1]), compression="original").copy("raw", compression=None).close()
    assert "Everything was taken, except" in succeeds("verify", "raw", "--against", "in")


@pytest.mark.parametrize("compression", ["original", "png", "jpeg:80"])
def test_a_source_resumes_part_way_without_the_flag(compression, monkeypatch):
    monkeypatch.setattr(committer, "COMMIT_BYTES", 1)
    files = {f"{number}.jpg": photo(number) for number in range(5)}
    write(Path("a.tar"), tar(files | {"3.jpg": files["3.jpg"][:-60]}))
    assert run("migrate", "a.tar", "store", "--compression", compression)[0] == 1
    assert 0 < len(stored_files()) < 4
    write(Path("a.tar"), tar(files))
    succeeds("migrate", "a.tar", "store")
    succeeds("migrate", "a.tar", "whole", "--compression", compression)
    assert stored_files() == stored_files("whole")


def test_a_dry_run_gives_the_size_and_writes_nothing():
    files = [encode(pixels(99, 99, 3, seed=seed), "JPEG") for seed in range(3)]
    said = succeeds("migrate", folder(files), "store", *ORIGINAL, "--dry-run")
    size = 1000 * float(re.search(r"Size on disk: about ([\d.]+) kB\.", said)[1])
    assert 1 <= size / sum(map(len, files)) < 1.2 and not Path("store").exists()


LARGE = [photo(seed, size=(200, 200)) for seed in range(2)]


@pytest.mark.parametrize("flags", [(), ("--dry-run",)])
def test_a_raw_store_of_over_twice_its_files_draws_advice(flags):
    said = succeeds("migrate", folder(LARGE), "store", *flags)
    match = re.search(r"about 240[.\d]* kB.*(--compression original) would keep their files in about ([\d.]+) kB", said)
    assert 1 <= 1000 * float(match[2]) / sum(map(len, LARGE)) < 1.2
    succeeds("migrate", "in", "new", *match[1].split())


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        ([encode(pixels(99, 99, 3))], ""),
        ([*LARGE, encode(A[0], "BMP")], ""),
        ([*LARGE, pickle.dumps(A)], ""),
        ([*LARGE, NOT_KEPT["animation"][0]], ""),
        (LARGE, "--min-side 199"),
        (LARGE, "--compression zstd"),
    ],
    ids=["incompressible", "BMP", "arrays", "animation", "resized", "compressed"],
)
def test_no_advice_where_the_flag_would_not_work_or_help(files, flags):
    assert "original" not in succeeds("migrate", folder(files), "store", *flags.split())


def test_png_keeps_the_pixels_and_not_the_tags():
    said = succeeds("migrate", folder(FILES[:1]), "store", "--compression", "png", "--strict")
    assert "except colour profiles; comments in image files; EXIF tags" in said and "byte for byte" not in said
    assert_reads_as([decode(FILES[0])])
    assert "Equal in every pixel" in succeeds("verify", "store", "--strict", "--against", "in")


@pytest.mark.parametrize(
    "files", [FILES[:1], [pickle.dumps(A)], [pickle.dumps(A[0])] * 9], ids=["file", "stack", "small"]
)
@pytest.mark.slow
def test_jpeg_is_never_said_to_have_taken_everything(files):
    for _ in range(2):
        code, said = run("migrate", folder(files), "store", "--compression", "jpeg:90", "--strict")
        assert code == 1 and "jpeg:90 is lossy" in said and "NOT everything was taken" in said
    said = succeeds("verify", "store", "--against", "in")
    assert "lossy" in said and "Everything was taken" not in said and "every pixel" not in said
    assert run("verify", "store", "--strict", "--against", "in")[0] == 1


def test_verify_sees_another_image_behind_a_lossy_one():
    succeeds("migrate", dump(Path("a.pkl"), A), "store", "--compression", "jpeg:50")
    dump(Path("a.pkl"), A[[0, 1, 2, 3, 5, 5]])
    assert "differs in 1 image (id 4)" in run("verify", "store", "--against", "a.pkl")[1]


@pytest.mark.parametrize(
    ("compression", "images", "count"),
    [("jpeg:90", pixels(2, 9, 9, 4), 2), ("png", A.astype("u2"), 2), ("png", A.astype("f4"), 1)],
    ids=["RGBA", "deep", "floats"],
)
def test_pixels_that_a_format_cannot_hold_get_choices_that_work(compression, images, count):
    code, said = run("migrate", dump(Path("a.pkl"), images), "store", "--compression", compression, "--dry-run")
    choices = re.findall(r"(?:with|pass) (--compression \w+|--mode \w+)", said)
    assert code == 1 and len(choices) == count
    for number, choice in enumerate(choices):
        succeeds("migrate", "a.pkl", number, "--compression", compression, *shlex.split(choice))


@pytest.mark.parametrize(
    ("flags", "code", "advice"),
    [("jpeg:90 --mode P", 1, "Pass --compression png"), ("jpeg", 2, "as in jpeg:90"), ("png --tile 8", 1, "tile out")],
)
def test_flags_that_do_not_go_together(flags, code, advice):
    result = run("migrate", folder(FILES), "store", "--compression", *flags.split())
    assert result[0] == code and advice in result[1]


def palette_mask(values, **options):
    image = Image.fromarray(values).convert("P")
    image.putpalette(pixels(768).tobytes())
    return encode(image, **options)


MASK = pixels(16, 24) % 5


def write_pairs():
    """Images with a mask each, and the masks' upright pixels. The first two mask files can be kept."""
    pairs = [
        (photo(0), palette_mask(MASK), MASK),
        (photo(1, orientation=6), palette_mask(np.rot90(MASK, -1)), np.rot90(MASK, -1)),
        (photo(2, orientation=6), palette_mask(MASK), np.rot90(MASK, -1)),
        (photo(3, orientation=3), palette_mask(MASK), MASK[::-1, ::-1]),
        (photo(4, mode="L"), tiff(MASK), MASK),
    ]
    for number, (image, mask, _) in enumerate(pairs):
        write(Path(f"images/{number}.jpg"), image)
        write(Path(f"masks/{number}.png"), mask)
    return zip(*pairs, strict=True)


@pytest.mark.parametrize("compression", ["original", "png", "jpeg:30"])
@pytest.mark.slow
def test_masks_stay_exact_and_aligned(compression):
    images, files, masks = write_pairs()
    said = succeeds(
        "migrate", "images", "store", "--field", "mask=masks", "--compression", compression, "--mode", "RGB"
    )
    assert_reads_as(masks, field="mask")
    succeeds("verify", "store", "--against", "images", "masks")
    if compression == "original":
        assert stored_files() == list(images) and stored_files(field="mask")[:2] == list(files[:2])
        assert "2.jpg and 2 more: the field 'mask' is stored as its exact pixels" in said
        assert re.search("Everything was taken, except .*palette colours", said)
    write(Path("masks/2.png"), palette_mask(MASK[::-1]))
    assert "differs in 1 image (id 2)" in run("verify", "store", "--against", "images")[1]


def test_a_turned_mask_reports_what_its_file_had():
    for name, orientation in {"kept": 1, "turned": 6}.items():
        write(Path(name, "images/a.jpg"), photo(orientation=orientation))
        write(Path(name, "masks/a.png"), encode(MASK) + b"more than padding")
        said = succeeds("migrate", f"{name}/images", f"{name}/store", "--field", f"mask={name}/masks", *ORIGINAL)
        assert ("bytes that follow the image" in said) == (name == "turned")


@pytest.mark.parametrize("store", ["store", "store.h5"])
def test_fields_of_arrays_may_have_any_dtype(store):
    fields = {"mask": MASK, "deep": MASK.astype(">u2"), "depth": MASK.astype("f4")}
    dump(Path("a.pkl"), [{"image": photo(seed), **fields} for seed in range(2)])
    flags = [word for name in fields for word in ("--field", f"{name}={name}")]
    succeeds("migrate", "a.pkl", store, *ORIGINAL, *flags, "--strict")
    for name, values in fields.items():
        assert_reads_as([values] * 2, store, name)
    succeeds("verify", store, "--strict", "--against", "a.pkl")


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["original", "jpeg:80"])
def test_workers_write_what_one_process_does(compression, monkeypatch):
    monkeypatch.setattr(committer, "COMMIT_BYTES", 5000)
    monkeypatch.setattr("imagestore._migrate.parallel.JOB_FILES", 1)
    write_pairs()
    for name, data in {"images/-1.jpg": photo(mode="L"), "masks/-1.png": encode(MASK)}.items():
        write(Path(name), data)
    flags = ["--field", "mask=masks", "--compression", compression, *["--mode", "RGB"] * (compression != "original")]
    said = succeeds("migrate", "images", "store", *flags, "--workers", "1")
    assert said.replace("store", "alone") == succeeds("migrate", "images", "alone", *flags).replace("store", "alone")
    for field in ("image", "mask"):
        assert stored_files("store", field) == stored_files("alone", field)
    succeeds("verify", "store", "--against", "images")


@pytest.mark.parametrize("options", [(), ORIGINAL])
def test_intact_pixels_are_taken_although_their_exif_tags_cannot_be_read(options):
    image = Image.fromarray(pixels(16, 24, 3))
    files = [
        encode(image, file_format, exif=b"Exif\0\0" + tags, dpi=(72, 72))
        for file_format in ("JPEG", "PNG", "WEBP")
        for tags in (b"not a TIFF header", b"II*\0")
    ]
    succeeds("migrate", folder(files), "store", *options)
    assert_reads_as([np.asarray(Image.open(io.BytesIO(data))) for data in files])
