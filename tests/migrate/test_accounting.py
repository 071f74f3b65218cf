"""Whatever lies under a source is either in the store or in the report."""

import bz2
import gzip
import io
import logging
import lzma
import pickle
import random
import struct
import zipfile
import zlib

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tifffile
import zarr
from PIL import Image, PngImagePlugin, features

from imagestore import ImageStore, ImageStoreError
from imagestore._format.manifest import MANIFEST
from imagestore._migrate.common.inventory import ByteInventory, Inventory
from imagestore._migrate.common.types import Findings
from imagestore._migrate.decode.containers import formats
from imagestore._migrate.decode.sibling_labels import UsedLabelFiles
from imagestore._migrate.decode.structures.table import ImageTable
from imagestore._write.transaction import Transaction
from tests.links import make_link
from tests.migrate import helpers
from tests.migrate.helpers import A, assert_holds, column, dump, encode, idx, pixels, tar, write, zip_
from tests.migrate.test_containers import CONTAINERS, hdf5, parquet, saved

EXTRA = pixels(10, 12, 3, seed=7)
HAS_AVIF = "avif" in features.get_supported_modules()


def frames(format, **options):
    first, *rest = map(Image.fromarray, A[:3])
    return encode(first, format, save_all=True, append_images=rest, **options)


def tiff(array, **options):
    return saved(lambda file: tifffile.imwrite(file, array, **options))


def objects(images):
    array = np.empty(len(images), object)
    array[:] = list(images)
    return saved(lambda file: np.save(file, array))


PNG, PICKLE = encode(A[0]), pickle.dumps(A)
FILES = {
    **CONTAINERS,
    **{format: encode(A[0], format) for format in ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "PPM")},
    **{f"frames of {format}": frames(format) for format in ("PNG", "GIF", "WEBP", "TIFF")},
    **({"AVIF": encode(A[0], "AVIF")} if HAS_AVIF else {}),
    "progressive JPEG": encode(pixels(64, 64, 3), "JPEG", progressive=True),
    "palette BMP": encode(Image.fromarray(A[0]).quantize(9), "BMP"),
    "text PBM": b"P1\n2 2\n0 1 1 0\n",
    "tifffile": tiff(A),
    "tiled TIFF": tiff(pixels(40, 40, 3), tile=(16, 16), compression="zlib", bigtiff=True),
    "one-page stack": tiff(A, truncate=True),
    "idx": idx(A),
    "objects": objects(A),
    "bz2 pickle": bz2.compress(PICKLE),
    "xz pickle": lzma.compress(PICKLE),
    "lzma pickle": lzma.compress(PICKLE, lzma.FORMAT_ALONE),
    "zlib pickle": zlib.compress(PICKLE),
}
# Each wrapper holds the bytes of a file, so that an image can be added at any depth.
WRAPPERS = {
    "gzip": gzip.compress,
    "xz": lzma.compress,
    "tar": lambda data: tar({"a": data}),
    "zip": lambda data: zip_({"a": data}),
}
EXTRAS = {
    "png": encode(EXTRA),
    "jpeg": encode(EXTRA, "JPEG"),
    "tiff": tiff(EXTRA),
    "npy": saved(lambda file: np.save(file, EXTRA)),
    "pickle": pickle.dumps(EXTRA),
    "raw": EXTRA.tobytes(),
}
PLACES = [".cache/x.png", ".git/objects/x", "__MACOSX/x.png", "Thumbs.db", "._x.png", "README", "a/__pycache__/x", "0"]


def run(*arguments):
    """The command's exit code and output, where a refusal is an exit code of 1 and its message."""
    try:
        return helpers.run(*arguments)
    except ImageStoreError as error:
        return 1, str(error)


def migrate_strictly(source, store):
    """How many images were migrated if everything is said to be taken, and None otherwise. `verify` must agree."""
    code, said = run("migrate", source, store, "--strict")
    assert (code == 0) == ("Everything was taken" in said), said
    if not (store / MANIFEST).exists() and code:
        return None
    verified, said = run("verify", store, "--strict", "--against", source)
    assert (verified == 0) == (code == 0) == ("Everything was taken" in said), said
    with ImageStore.open(store) as opened:
        return None if code else len(opened)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
def test_an_image_added_to_a_file_is_in_the_store_or_in_the_report(name, tmp_path):
    data, rng = FILES[name], random.Random(name)
    before = migrate_strictly(write(tmp_path / "plain", data), tmp_path / "store")
    assert before
    trials = {"twice": (data + data, 2 * before)}
    for kind, extra in rng.sample(sorted(EXTRAS.items()), 3):
        trials[f"{kind} after it"] = (data + bytes(rng.choice([0, 0, 1, 600])) + extra, before + 1)
    for wrapper, wrap in rng.sample(sorted(WRAPPERS.items()), 2):
        trials[f"within {wrapper}"] = (wrap(data + rng.choice(sorted(EXTRAS.values()))), before + 1)
    trials["before it"] = (EXTRAS["png"] + data, before + 1)
    for trial, (changed, count) in trials.items():
        assert migrate_strictly(write(tmp_path / trial, changed), tmp_path / f"{trial}.zarr") in (None, count), trial


@pytest.mark.parametrize("holder", ["folder", "zip", "tar", "npz", "torch", "zarr group", "zarr array"])
@pytest.mark.slow
def test_an_image_added_as_a_file_or_member_is_in_the_store_or_in_the_report(holder, tmp_path):
    def build(path, more):
        if holder in ("zip", "tar"):
            return write(path, (zip_ if holder == "zip" else tar)({"a/1.png": PNG, **more}))
        if holder in ("npz", "torch"):
            if holder == "torch":
                torch = pytest.importorskip("torch")
                write(path, saved(lambda file: torch.save(torch.from_numpy(A), file)))
            else:
                write(path, saved(lambda file: np.savez(file, x=A)))
            with zipfile.ZipFile(path, "a") as archive:
                for name, data in more.items():
                    archive.writestr(name, data)
            return path
        if holder == "folder":
            write(path / "a" / "1.png", PNG)
        elif holder == "zarr group":
            zarr.open_group(str(path), mode="w")["a"] = A
        else:
            zarr.save_array(str(path), A)
        for name, data in more.items():
            write(path / name, data)
        return path

    before = migrate_strictly(build(tmp_path / "plain", {}), tmp_path / "store")
    assert before
    for number, place in enumerate(PLACES):
        source = build(tmp_path / str(number), {place: EXTRAS["png"]})
        assert migrate_strictly(source, tmp_path / f"{number}.zarr") in (None, before + 1), place


def with_png_chunk(kind, data):
    chunk = struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
    return PNG[:-12] + chunk + PNG[-12:]


def with_jpeg_segment(marker, data):
    jpeg = FILES["JPEG"]
    return jpeg[:2] + bytes([0xFF, marker]) + struct.pack(">H", len(data) + 2) + data + jpeg[2:]


def with_webp_chunk(kind, data):
    body = FILES["WEBP"][8:] + kind + struct.pack("<I", len(data)) + data + bytes(len(data) % 2)
    return b"RIFF" + struct.pack("<I", len(body)) + body


def with_page(**options):
    def save(file):
        with tifffile.TiffWriter(file) as writer:
            writer.write(A[0], subifds=options.pop("subifds", None), metadata=None)
            writer.write(EXTRA, metadata=None, **options)

    return saved(save)


def with_user_block(data):
    def save(file):
        with h5py.File(file, "w", userblock_size=1024) as opened:
            opened["x"] = A

    return data + saved(save)[len(data) :]


def npz_of(*members):
    def save(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in members:
                archive.filelist, kept = [], archive.filelist
                archive.NameToInfo.clear()  # zipfile would warn of a repeated name.
                archive.writestr(name, data)
                archive.filelist = kept + archive.filelist

    return saved(save)


def with_text(key):
    info = PngImagePlugin.PngInfo()
    info.add_text(key, "a red fox")
    return encode(A[0], pnginfo=info)


def merged_palette():
    image = Image.fromarray(np.array([[0, 1, 2]] * 3, "u1"))
    image.putpalette([0, 0, 0, 9, 9, 9, 9, 9, 9])
    return image


GREY, NPY = A[0, ..., 0], saved(lambda file: np.save(file, A))
UNTAKEN = {
    "PNG chunks (prVt)": with_png_chunk(b"prVt", EXTRAS["png"]),
    "PNG chunks (text parameters)": with_text("parameters"),
    "PNG chunks (pixel size)": encode(A[0], dpi=(50800, 50800)),
    "JPEG segments (APP1 FLIR)": with_jpeg_segment(0xE1, b"FLIR\0" + EXTRAS["png"]),
    "JPEG segments (a file in a comment)": with_jpeg_segment(0xFE, EXTRAS["png"]),
    "WebP chunks (DPTH)": with_webp_chunk(b"DPTH", EXTRAS["png"]),
    "GIF extensions (DEPTHMAP)": FILES["GIF"][:-1] + b"!\xff\x0bDEPTHMAP1.0\x03abc\0;",
    "the info of Pillow images (parameters)": pickle.dumps([Image.open(io.BytesIO(with_text("parameters")))]),
    "on the axes Q, Q": tiff(pixels(2, 5, 10, 12)),
    "the CMYK values": encode(Image.fromarray(A[0]).convert("CMYK"), "JPEG"),
    "the palette indices": encode(merged_palette()),
    "the fourth byte": encode(pixels(10, 12, 4), "BMP"),
    "bytes that follow the image": PNG + b"more",
    "bytes that follow the array": npz_of(("x.npy", NPY + EXTRAS["npy"])),
    "bytes that follow the compressed data": gzip.compress(PICKLE) + PNG,
    "bytes that lie before or between the parts of the zip archive": CONTAINERS["npz"] * 2,
    "bytes that lie before or between the parts of the data": with_user_block(b"notes on the experiment"),
    "members of the zip archive (x.npy#1)": npz_of(("x.npy", EXTRAS["npy"]), ("x.npy", NPY)),
    "TIFF pages (1)": with_page(subfiletype=1),
    "levels below its TIFF pages": with_page(subfiletype=1, subifds=1),
    "TIFF tags (ModelPixelScaleTag, GDAL_NODATA)": tiff(
        GREY, extratags=[(33550, "d", 3, (10, 10, 0)), (42113, "s", 0, "0")]
    ),
    "TIFF tags (XResolution, YResolution)": tiff(GREY, resolution=(15384, 15384), resolutionunit="CENTIMETER"),
    "TIFF tags (ImageDescription)": tiff(GREY, description="stained with DAPI"),
    "TIFF metadata (exposure)": tiff(GREY, metadata={"exposure": 20}),
    "ImageJ metadata (spacing, unit)": tiff(
        A[..., 0], imagej=True, metadata={"axes": "ZYX", "spacing": 2, "unit": "um"}
    ),
    "OME metadata (Pixels.PhysicalSizeX, Channel.Name)": tiff(
        GREY, ome=True, metadata={"PhysicalSizeX": 0.5, "Channel": {"Name": ["DAPI"]}}
    ),
    "which pages are the channels": tiff(A[:5, ..., 0], ome=True, metadata={"axes": "CYX"}),
    "where each page lies on the axes T, Z": tiff(pixels(2, 5, 10, 12), imagej=True, metadata={"axes": "TZYX"}),
}


@pytest.mark.parametrize("expected", UNTAKEN)
@pytest.mark.slow
def test_what_is_not_taken_is_named_now_and_later(expected, tmp_path):
    source, store = write(tmp_path / "file", UNTAKEN[expected]), tmp_path / "store"
    for command in [("migrate", source, store), ("migrate", source, store), ("verify", store, "--against", source)]:
        code, said = run(*command)
        assert (code, expected in said, "Everything was taken" in said) == (0, True, False), said
        assert run(*command, "--strict")[0] == 1


def test_the_verdict_names_its_exceptions(tmp_path):
    exif = Image.Exif()
    exif[0x010F] = "Camera"
    exif.get_ifd(0x8769)[0x9003] = "2020:01:01 00:00:00"
    for format in ("JPEG", "PNG", "WEBP", "TIFF"):
        data = encode(A[0], format, exif=exif.tobytes(), icc_profile=b"profile" * 9, dpi=(300, 300))
        write(tmp_path / "in" / format, data + bytes(5))
    write(tmp_path / "in" / "plotted.png", with_text("Software"))
    write(tmp_path / "in" / ".DS_Store", b"\0\0\0\1Bud1")
    write(tmp_path / "in" / "a.zip", zip_({"1.png": PNG, "__MACOSX/._1.png": b"\0\5\x16\7"}))
    verdict = (
        "Everything was taken, except colour profiles; EXIF tags; print resolutions; "
        "system files (.DS_Store, __MACOSX).\n"
    )
    for _ in range(2):
        code, said = run("migrate", tmp_path / "in", tmp_path / "store", "--strict")
        assert code == 0 and verdict in said, said
    assert verdict in run("verify", tmp_path / "store", "--strict", "--against", tmp_path / "in")[1]
    said = run("migrate", dump(tmp_path / "a.pkl", A), tmp_path / "plain")[1]
    assert "Everything was taken.\n" in said and said.endswith(" --strict --against SOURCE...\n")


@pytest.mark.parametrize("zone", [None, "UTC"])
@pytest.mark.parametrize("container", ["pickle", "npz"])
@pytest.mark.parametrize("place", ["column", "arrow column", "index", "objects"])
def test_the_verdict_names_a_time_zone_that_is_not_kept(tmp_path, place, container, zone):
    times = pd.date_range("2024-01-01", periods=len(A), tz=zone)
    frame = pd.DataFrame({"image": list(A)}, index=times if place == "index" else None)
    if place != "index":
        dtype = {"arrow column": pd.ArrowDtype(pa.timestamp("ns", zone)), "objects": object}.get(place)
        frame["time"] = pd.Series(times, dtype=dtype)
    if container == "pickle":
        source = dump(tmp_path / "frame.pkl", frame)
    else:
        holder = np.empty((), object)
        holder[()] = frame
        np.savez(source := tmp_path / "frame.npz", frame=holder)
    said = run("migrate", source, tmp_path / "store")[1]
    assert "Everything was taken" in said and ("except time zones" in said) == bool(zone), said


@pytest.mark.parametrize("is_sibling", [True, False])
@pytest.mark.parametrize(
    ("has_keys", "name", "verdict"),
    [
        (False, None, "Everything was taken, except the row numbers of a pandas Series"),
        (False, "patient", "y.pickle: the index of a pandas Series"),
        (True, None, "matched by order rather than by key"),
    ],
)
def test_the_index_of_a_series_of_labels_is_not_dropped_in_silence(tmp_path, has_keys, name, verdict, is_sibling):
    ids = [30, 10, 20, 60, 50, 40]
    dump(tmp_path / "in" / "X.pickle", dict(zip(ids, A, strict=True)) if has_keys else A)
    labels = tmp_path / ("in/y.pickle" if is_sibling else "y.pickle")
    dump(labels, pd.Series(range(6), pd.Index(sorted(ids), name=name)))
    flags = [] if is_sibling else ["--labels", labels]
    code, said = run("migrate", tmp_path / "in", tmp_path / "store", "--strict", *flags)
    assert verdict in said and code == int(has_keys or bool(name)), said


def test_a_reader_that_claims_nothing_has_its_file_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_read_values", lambda *_: iter([A]))
    assert "a.new: bytes that follow the data" in run("migrate", write(tmp_path / "a.new", b"NEW"), tmp_path / "s")[1]


def test_an_inventory_reports_the_rest_briefly_and_nothing_after_an_error():
    findings = Findings()
    with Inventory(findings, "pages", range(12)) as pages:
        pages.claim(0, 99)
        pages.excuse("covers", 1)
        pages.excuse("absent", 99)
    with pytest.raises(KeyError), Inventory(findings, "keys", "ab"), ByteInventory(findings, io.BytesIO(b"a")):
        raise KeyError
    assert (findings.left_out, findings.excepted) == (["pages (2, 3, 4, 5, 6, 7, 8, 9 and 2 more)"], {"covers"})


@pytest.mark.parametrize("pattern", ["", "*"])
def test_ignored_folders_and_documents_are_listed(pattern, tmp_path):
    for name in ("cat/1.png", "dog/2.png", "lost+found/3.png", "lost+found/deep/4.png"):
        write(tmp_path / "in" / name, PNG)
    write(tmp_path / "in" / "README.md", b"# Pets\n")
    write(tmp_path / "in" / "LICENSE", b"")
    code, said = run("migrate", tmp_path / "in" / pattern, tmp_path / "store")
    assert code == 0
    for part in ("folder lost+found, with 2 files", "document README.md", "document LICENSE", "NOT everything"):
        assert part in said
    assert "Migrated 2 images" in said


def test_a_folder_that_a_pattern_reaches_into_is_not_called_ignored(tmp_path):
    write(tmp_path / "in" / "lost+found" / "1.png", PNG)
    assert migrate_strictly(tmp_path / "in" / "**", tmp_path / "store") == 1


def test_a_document_in_an_archive_is_listed_and_an_image_of_that_name_is_taken(tmp_path):
    source = write(tmp_path / "a.tar", tar({"set/README.dataset.txt": b"Hello", "set/license.png": PNG}))
    said = run("migrate", source, tmp_path / "store")[1]
    assert "Migrated 1 image" in said and "a.tar: the document set/README.dataset.txt" in said


def test_a_folder_keeps_its_own_name_and_its_links_are_reported(migrate, tmp_path, caplog):
    for name in ("in/cat/1.png", "in/zebra/2.png", "outside/3.png"):
        write(tmp_path / name, PNG)
    make_link("zebra", tmp_path / "in" / "latest")
    make_link(tmp_path / "in", tmp_path / "in" / "loop")
    make_link(tmp_path / "outside", tmp_path / "in" / "owl")
    make_link(tmp_path / "outside", tmp_path / "in" / "owl2")
    assert column(migrate(tmp_path / "in"), "label") == ["cat", "owl", "zebra"]
    for line in ("latest: a link to the folder zebra", "loop: a link", "owl2: a link"):
        assert line in caplog.text


def test_a_class_that_the_store_knows_by_its_link_keeps_that_name(migrate, tmp_path, caplog):
    write(tmp_path / "in" / "cat" / "1.png", PNG)
    write(tmp_path / "in" / "latest" / "2.png", PNG)
    migrate(tmp_path / "in")
    (tmp_path / "in" / "latest").rename(tmp_path / "in" / "zebra")
    make_link("zebra", tmp_path / "in" / "latest")
    write(tmp_path / "in" / "zebra" / "3.png", PNG)
    assert column(migrate(tmp_path / "in"), "label") == ["cat", "latest", "latest"]
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "zebra: its files were taken through the link latest" in caplog.text


def migrate_as_released(source, store, monkeypatch):
    with monkeypatch.context() as patch:
        record = Transaction.record_sources

        def record_as_released(self, names, columns):
            record(self, names, {name: values for name, values in columns.items() if name != "excepted"})

        patch.setattr(Transaction, "record_sources", record_as_released)
        run("migrate", source, store)


@pytest.mark.parametrize(
    ("stored", "verdict"),
    [
        ({"tags": '{"seen": ["dog", "cat"]}'}, "Everything was taken"),
        ({}, "'tags', which the store lacks"),
        ({"tags": '{"seen": ["dog", "cow"]}'}, "differs in the column 'tags'"),
        ({"tags": "cat"}, "differs in the column 'tags'"),
    ],
)
@pytest.mark.parametrize("is_released", [True, False])
def test_verify_allows_for_how_release_0_1_read_labels(stored, verdict, is_released, tmp_path, monkeypatch):
    source, store = dump(tmp_path / "a.pkl", [{"image": A[0], "tags": {"seen": {"cat", "dog"}}}]), tmp_path / "store"
    with monkeypatch.context() as patch:
        patch.setattr(ImageTable, "add", lambda table, *_: table.columns.update({k: [v] for k, v in stored.items()}))
        migrate_as_released(source, store, monkeypatch) if is_released else run("migrate", source, store)
    code, said = run("verify", store, "--against", source)
    verdict = verdict if is_released else "differs in the column 'tags'"
    assert verdict in said and code == ("differs" in verdict), said


@pytest.mark.parametrize("is_cifar", [True, False])
def test_verify_finds_class_names_that_release_0_1_gave_to_no_image(is_cifar, tmp_path, monkeypatch):
    batch = {"data": A.reshape(6, -1)[:, :192], "labels": [0] * 6, "batch_label": ""}
    dump(tmp_path / "in" / "part.pkl", batch if is_cifar else A)
    dump(tmp_path / "in" / "batches.meta", {"label_names": ["cat"]})
    with monkeypatch.context() as patch:
        patch.setattr(UsedLabelFiles, "has", lambda *_: True)
        migrate_as_released(tmp_path / "in", tmp_path / "store", monkeypatch)
    code, said = run("verify", tmp_path / "store", "--against", tmp_path / "in", "--strict")
    assert (code == 0, "batches.meta: its labels" not in said) == (is_cifar, is_cifar), said


def test_the_verdict_does_not_vouch_for_what_release_0_1_migrated(tmp_path, monkeypatch):
    source = dump(tmp_path / "a.pkl", A)
    migrate_as_released(source, tmp_path / "store", monkeypatch)
    assert run("migrate", source, tmp_path / "store")[0] == 0
    code, said = run("migrate", source, tmp_path / "store", "--strict")
    assert code == 1 and "Everything was taken" not in said and "--strict --against SOURCE" in said
    code, said = run("verify", tmp_path / "store", "--strict", "--against", source)
    assert code == 0 and "Everything was taken.\n" in said


def test_verify_fails_when_it_compared_nothing(migrate, tmp_path):
    migrate(dump(tmp_path / "a.pkl", A))
    (tmp_path / "empty").mkdir()
    code, said = run("verify", tmp_path / "store.zarr", "--against", tmp_path / "empty")
    assert (code, "NOTHING was compared" in said) == (1, True)
    assert run("verify", tmp_path / "store.zarr", "--strict")[0] == 2


def test_strict_fails_after_skipping_and_in_a_dry_run(tmp_path):
    dump(tmp_path / "in" / "a.pkl", A)
    write(tmp_path / "in" / "b.pkl", b"")
    for more in (["--dry-run"], []):
        command = ("migrate", tmp_path / "in", tmp_path / "store", "--skip-errors", *more)
        assert (run(*command)[0], run(*command, "--strict")[0]) == (0, 1)


@pytest.mark.slow
def test_workers_report_the_same(tmp_path):
    write(tmp_path / "in" / "1.png", PNG + b"more")
    write(tmp_path / "in" / ".cache" / "2.png", PNG)
    said = run("migrate", tmp_path / "in", tmp_path / "store", "--workers", "1")[1]
    assert "1.png: bytes that follow the image" in said and ".cache, with 1 file" in said


def test_joined_files_are_read_whole_or_refused(migrate, tmp_path):
    assert_holds(migrate(write(tmp_path / "a", objects(A[:2]) + objects(A[2:]))), A)
    for number, pack in enumerate([gzip.compress, bz2.compress, lzma.compress]):
        data = pack(PICKLE[:99]) + bytes(4) + pack(PICKLE[99:])
        assert_holds(migrate(write(tmp_path / "b", data), str(number)), A)
    joined = b"".join(parquet({"x": [encode(image, "BMP")]}) for image in A[:2])
    assert "several Parquet files" in run("migrate", write(tmp_path / "c", joined), tmp_path / "c.zarr")[1]


def test_a_dataframes_attrs_are_reported(migrate, tmp_path, caplog):
    frame = pytest.importorskip("pandas").DataFrame({"image": list(A)})
    frame.attrs["mean"] = EXTRA
    for name, source in {"live": frame, "pickled": dump(tmp_path / "a.pkl", frame)}.items():
        caplog.clear()
        assert_holds(migrate(source, name), A)
        assert "the DataFrame's attrs (mean)" in caplog.text


def test_a_dangling_hdf5_link_is_reported(tmp_path):
    source = write(tmp_path / "a.h5", hdf5({"x": A, "y": h5py.SoftLink("/gone")}))
    assert "lead to no group or dataset (y)" in run("migrate", source, tmp_path / "store")[1]
