"""Each flag or command that a message suggests does what it says, and a healthy file is never called damaged."""

import ast
import gzip
import importlib.util
import pickle
import re
import shlex
import shutil
import string
import struct
import subprocess
import warnings
import zlib
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pytest

import imagestore
from imagestore import ImageStore, ImageStoreError
from imagestore._cli import commands
from tests.migrate.helpers import A, Y, assert_holds, column, dump, encode, pixels, tar, write
from tests.migrate.test_accounting import merged_palette, run, tiff
from tests.migrate.test_containers import saved


@pytest.mark.slow
def test_every_flag_in_a_message_exists():
    flags = {flag for name in ("migrate", "verify") for each in commands.commands[name].params for flag in each.opts}
    for path in (Path(imagestore.__file__).parent / "_migrate").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and "`tar " not in node.value:
                assert set(re.findall(r"--[a-z][a-z-]+", node.value)) <= flags, path


PLANES, ROWS, BANDS = pixels(3, 20, 24), pixels(6, 784), pixels(20, 20, 7)
RGB8, RGB16 = encode(A[0]), tiff(A[1].astype("u2") * 257)
SEE_THROUGH = encode(merged_palette().crop((0, 0, 2, 3)), transparency=0)
# Each case has the files, and for each piece of advice that they draw, the images that it must give.
ADVICE = {
    "planes": ([PLANES], {"--layout CHW": [np.moveaxis(PLANES, 0, 2)], "--layout HW": PLANES}),
    "bands": ([BANDS], {"--layout HWC": [BANDS], "--layout HW": BANDS}),
    "either end": ([[BANDS] * 2], {"--layout HWC": [BANDS] * 2, "--layout HW": [*BANDS] * 2}),
    "rows": ([ROWS], {"--shape 28x28": ROWS.reshape(6, 28, 28), "--layout HW": [ROWS]}),
    "two stacks": ([{"a": A, "b": A[:2]}], {"--images a": A, '--images "*"': [*A, *A[:2]]}),
    "modes": ([RGB8, encode(A[1, ..., 0])], {"--mode RGB": [A[0], A[1, ..., :1].repeat(3, 2)]}),
    "depths": ([RGB8, RGB16], {"--mode RGB16": A[:2].astype("u2") * 257}),
    "transparency": ([SEE_THROUGH], {"--mode RGBA": np.array([[[[0, 0, 0, 0], [9, 9, 9, 255]]] * 3], "u1")}),
    "palette": ([encode(merged_palette())], {"--mode P": [np.asarray(merged_palette())]}),
    "channels": (
        [tiff(BANDS, ome=True, metadata={"axes": "CYX"})],
        {"--layout CHW": [np.moveaxis(BANDS, 0, 2)]},
    ),
    "a class": ([{"x": A, "settings": string.Template("a")}], {"--trust": A}),
    "a bad file": ([RGB8, RGB8[:60]], {"--skip-errors": A[:1]}),
}


@pytest.mark.parametrize("name", ADVICE)
def test_a_suggested_flag_gives_the_images(name, tmp_path):
    files, results = ADVICE[name]
    for number, content in enumerate(files):
        write(tmp_path / "in" / str(number), content if isinstance(content, bytes) else pickle.dumps(content))
    said = run("migrate", tmp_path / "in", tmp_path / "first")[1]
    for number, (advice, images) in enumerate(results.items()):
        assert re.search(re.escape(advice) + r"(?!\w)", said), said
        store = tmp_path / f"{number}.zarr"
        code, output = run("migrate", tmp_path / "in", store, *shlex.split(advice))
        assert code == 0, output
        with ImageStore.open(store) as opened:
            assert_holds(opened, images)


def test_a_first_source_that_needs_trust_is_not_advised_to_skip(tmp_path):
    said = run("migrate", dump(tmp_path / "a.pkl", string.Template("a")), tmp_path / "store")[1]
    assert "--trust" in said and "--skip-errors" not in said


def test_a_text_file_works_as_labels(tmp_path):
    write(tmp_path / "in" / "1.png", RGB8)
    labels = write(tmp_path / "in" / "truth.csv", b"file,kind\n1.png,fox\n")
    assert "pass it as --labels" in run("migrate", tmp_path / "in", tmp_path / "store")[1]
    assert run("migrate", tmp_path / "in", tmp_path / "store", "--labels", labels, "--strict")[0] == 0
    with ImageStore.open(tmp_path / "store") as store:
        assert column(store, "kind") == ["fox"]


def test_the_suggested_verify_command_runs(tmp_path):
    source = dump(tmp_path / "a.pkl", (A, Y))
    line = run("migrate", source, tmp_path / "my store")[1].splitlines()[-1]
    program, *arguments = (word.strip('"') for word in shlex.split(line, posix=False))
    assert (program, run(*arguments[:-1], source)[0]) == ("imagestore", 0)


def test_a_changed_file_is_added_under_a_new_name(migrate, tmp_path):
    migrate(dump(tmp_path / "in" / "a.pkl", A[:2]).parent)
    changed = dump(tmp_path / "in" / "a.pkl", A[2:])
    assert "give one a new name" in run("migrate", tmp_path / "in", tmp_path / "store.zarr")[1]
    changed.rename(tmp_path / "in" / "b.pkl")
    assert_holds(migrate(tmp_path / "in"), A)


def test_moving_the_last_axis_gives_the_images(migrate):
    counted_last = np.moveaxis(pixels(9, 20, 20), 0, -1)
    with pytest.raises(ImageStoreError, match=re.escape("np.moveaxis(array, -1, 0)")):
        migrate(counted_last)
    assert_holds(migrate(np.moveaxis(counted_last, -1, 0)), pixels(9, 20, 20))


@pytest.mark.skipif(not shutil.which("tar"), reason="There is no tar.")
def test_the_suggested_tar_command_unpacks_joined_archives(migrate, tmp_path):
    source = write(tmp_path / "a.tar", tar({"0.png": encode(A[0])}) + tar({"1.png": encode(A[1])}))
    command = re.search("`(tar .*)`", run("migrate", source, tmp_path / "first")[1])[1]
    (tmp_path / "out").mkdir()
    subprocess.run([*command.split(), "../a.tar"], cwd=tmp_path / "out", check=True)
    assert_holds(migrate(tmp_path / "out"), A[:2])


def arrow_table(open_writer):
    def save(file):
        table = pa.table({"y": Y})
        with open_writer(file, table.schema) as writer:
            writer.write_table(table)

    return saved(save)


NIFTI = struct.pack("<i", 348).ljust(344, b"\0") + b"n+1\0" + bytes(99)
UNREAD = {
    "DICOM": ("a DICOM file", bytes(128) + b"DICM\2\0\0\0UL\4\0"),
    "DICOM without a preamble": ("a DICOM file", b"\x08\0\5\0\x0a\0\0\0ISO_IR 100"),
    "NIfTI": ("a NIfTI volume", NIFTI),
    "compressed NIfTI": ("a NIfTI volume", gzip.compress(NIFTI)),
    "MP4": ("a video", b"\0\0\0\x20ftypisom\0\0\2\0isomiso2avc1mp41"),
    "AVI": ("a video", b"RIFF\0\1\0\0AVI LIST"),
    "Matroska": ("a video", b"\x1a\x45\xdf\xa3\x9f\x42\x86\x81"),
    "HEIC": ("a HEIF image", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"),
    "FITS": ("a FITS file", b"SIMPLE  =                    T".ljust(2880)),
    "NRRD": ("an NRRD volume", b"NRRD0004\ntype: uint8\n"),
    "old joblib": ("a compressed dump of joblib", b"ZF" + b"0x2d".ljust(19) + zlib.compress(pickle.dumps(Y))),
    "Feather": ("an Arrow or Feather table", arrow_table(pa.ipc.new_file)),
    "Arrow stream": ("an Arrow or Feather table", arrow_table(pa.ipc.new_stream)),
    "safetensors": ("a safetensors file", struct.pack("<Q", 0x280) + b'{"x":{"dtype":"U8"'),
}


@pytest.mark.parametrize("name", UNREAD)
def test_a_healthy_file_that_is_not_read_is_named(name, tmp_path):
    kind, data = UNREAD[name]
    code, said = run("migrate", write(tmp_path / "file", data), tmp_path / "store")
    assert (code, f"file: is {kind}" in said, "damaged" in said) == (1, True, False), said


@pytest.mark.skipif(importlib.util.find_spec("hdf5plugin") is not None, reason="The filter is installed.")
@pytest.mark.parametrize("name", ["x", "y"])
def test_hdf5_that_needs_a_plugin_says_so(name, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for key, value in {"x": A, "y": np.array(Y)}.items():
            if key != name:
                file[key] = value
                continue
            options = {"chunks": value.shape, "compression": 32001, "allow_unknown_filter": True}
            file.create_dataset(key, value.shape, value.dtype, **options).id.write_direct_chunk((0,) * value.ndim, b"?")
    code, said = run("migrate", tmp_path / "a.h5", tmp_path / "store")
    assert (code, "pip install hdf5plugin" in said, "damaged" in said) == (1, True, False), said


@pytest.mark.slow
def test_torch_save_without_checksums_is_named_and_its_advice_works(migrate, tmp_path):
    torch = pytest.importorskip("torch")
    if not hasattr(torch.serialization, "set_crc32_options"):
        pytest.skip("This PyTorch always writes checksums.")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.from_numpy(A), tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    said = run("migrate", tmp_path / "a.pt", tmp_path / "first")[1]
    assert "without checksums" in said and "damaged" not in said
    assert_holds(migrate(torch.load(tmp_path / "a.pt")), A)


@pytest.mark.parametrize("shape", [(13, 128, 128), (2, 48, 64), (200, 30, 30)])
@pytest.mark.slow
def test_append_warns_of_a_first_batch_that_looks_channels_first(shape, tmp_path):
    images = pixels(2, *shape)
    with ImageStore.create(tmp_path / "plain") as store:
        with pytest.warns(UserWarning, match="layout='CHW'.*layout='HWC'") as caught:
            store.append(images)
        store.append(images)
        assert (store.shape, caught[0].filename) == (shape, __file__)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for layout, stored in {"CHW": (*shape[1:], shape[0]), "HWC": shape}.items():
            with ImageStore.create(tmp_path / layout) as store:
                store.append(images, layout=layout)
                assert store.shape == stored
        with ImageStore.create(tmp_path / "bands") as store:
            store.append(pixels(2, 20, 24, 30))
