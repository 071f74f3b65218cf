"""A store of image files gives them back as they were, and Hugging Face's library loads what is written for it."""

import importlib.util
import io
import json
import os
import re
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import imagestore
from imagestore import DamagedStoreError, Field, ImageStore, ImageStoreError
from imagestore._ops.export.file_names import FileNames
from tests.export.support import FORMATS, contents, csv_rows, dest_of, read_back, run
from tests.kinds import assert_same, random_images
from tests.migrate.helpers import encode, tar, write
from tests.migrate.test_original import photo

pytestmark = pytest.mark.usefixtures("small_batches")

IMAGES = random_images(3, (16, 24, 3))
JPEG, PNG, WEBP = encode(IMAGES[0], "JPEG"), encode(IMAGES[1]), encode(IMAGES[2], "WEBP")


def files_in(folder):
    found = {path.relative_to(folder).as_posix(): data for path, data in contents(folder).items() if data}
    return {name: data for name, data in found.items() if name not in ("index.csv", ".imagestore-export")}


def test_a_migrated_tree_comes_back_with_its_names():
    files = {"cat/My cat (1).JPEG": photo(orientation=6), "cat/a.png": PNG, "cat/a.webp": WEBP, "dog/é+.jpg": PNG}
    for name, data in files.items():
        write(Path("in", name), data)
    imagestore.migrate("in", "store", compression="original").close()
    run("export", "store", "out")
    assert files_in("out") == files
    assert [(row["file"], row["label"]) for row in csv_rows("out/index.csv")] == [
        (row["source"], row["source"][:3]) for row in csv_rows("out/index.csv")
    ]


def test_members_keep_their_names_and_masks_take_their_stems():
    mask = encode(IMAGES[0, ..., 0])
    write(Path("in/1.tar"), tar({"7.jpg": JPEG, "7.mask.png": mask, "8.webp": WEBP, "8.mask.png": mask}))
    write(Path("in/2.tar"), tar({"7.jpg": PNG, "7.mask.png": mask}))
    imagestore.migrate("in", "store", compression="original", fields={"mask": "mask"}).close()
    run("export", "store", "out")
    images = {"image/7+0.jpg": JPEG, "image/8.webp": WEBP, "image/7+2.jpg": PNG}
    assert files_in("out") == images | dict.fromkeys(["mask/7+0.png", "mask/8.png", "mask/7+2.png"], mask)


def test_nameless_files_get_their_id_and_the_suffix_of_their_format(new_store):
    store = new_store(compression="original", fields={"mask": Field(compression="zstd")})
    store.append([JPEG, PNG, WEBP], fields={"mask": IMAGES[..., 0]})
    run("export", "store", "out")
    found = files_in("out")
    assert [found.pop(f"image/{name}") for name in ("0.jpg", "1.png", "2.webp")] == [JPEG, PNG, WEBP]
    assert sorted(found) == ["mask/0.png", "mask/1.png", "mask/2.png"]


@pytest.mark.parametrize(("compression", "suffix"), [("png", ".png"), ("jpeg:80", ".jpg")])
def test_files_that_the_store_made_are_not_named_after_their_sources(compression, suffix):
    write(Path("in/a.webp"), WEBP)
    with imagestore.migrate("in", "store", compression=compression) as store:
        run("export", "store", "out")
        assert files_in("out") == {f"0{suffix}": store.encoded([0])[0].as_py()}


def test_names_from_a_store_stay_inside_the_folder(new_store, tmp_path):
    names = ["../up.jpg", "/etc/abs.jpg", "C:\\x\\win.jpg", "./a/./b.jpg", "nul/con.jpg", ".x./a?.jpg", "n+1.jpg", "7"]
    new_store(compression="original").append([JPEG] * len(names), columns={"source": names})
    run("export", "store", "out")
    expected = ["up.jpg", "abs.jpg", "win.jpg", "a/b.jpg", "_nul/_con.jpg", "_x_/a_.jpg", "n+1+6.jpg", "7.jpg"]
    assert files_in("out") == dict.fromkeys(expected, JPEG)
    assert {path.name for path in tmp_path.iterdir()} == {"store", "out"}


PIECES = st.sampled_from(["a", "A", "0", ".", " ", "/", "\\", ":", "nul", "+1", "é", "e\u0301", "x" * 150])
NAMES = st.tuples(st.lists(PIECES, max_size=4).map("".join), st.sampled_from(["", ".jpg", ".JPG", ".png"])).map("".join)


@given(st.lists(NAMES))
def test_original_names_are_valid_and_distinct_on_windows_and_macos(sources):
    table = pa.table({"id": np.arange(len(sources)), "source": pa.array(sources, pa.large_string())})
    names = list(FileNames([table], "", ["source"]).for_rows(table, 0, [JPEG] * len(sources)))
    assert len({unicodedata.normalize("NFD", name).casefold() for name in names}) == len(sources)
    for part in (part for name in names for part in name.split("/")):
        assert not re.search(r'[<>:"\\|?*]|^\.|[. ]$|^$|^nul *(\.|$)', part) and len(part.encode()) <= 255


@pytest.mark.parametrize("name", FORMATS)
def test_other_formats_get_the_pixels(name, new_store):
    store = new_store(compression="original")
    store.append([JPEG, PNG, WEBP])
    run("export", "store", *dest_of(name))
    assert_same(read_back(name)[1], store.read(store.ids))


def test_crops_are_png_files(new_store):
    store = new_store(compression="original")
    store.append([JPEG], ["a.jpg"])
    run("crop", "store", "out", "--region", "2:9,3:7")
    assert_same(read_back("png")[1], store.crop(["a.jpg"], np.s_[2:9, 3:7]))


@pytest.mark.parametrize("dest", [["out"], ["out.parquet", "--format", "huggingface"]])
def test_a_damaged_file_stops_the_export_and_leaves_no_draft(dest, new_store):
    with new_store(compression="original") as store:
        store.append([PNG] * 20 + [JPEG])
    ((segment, data),) = [(path, data) for path, data in contents("store").items() if data and JPEG in data]
    segment.write_bytes(data.replace(JPEG, JPEG[:-9] + bytes(9)))
    before = contents()
    with pytest.raises(DamagedStoreError, match="id 20"):
        run("export", "store", *dest)
    assert contents() == before


def test_the_hugging_face_table_migrates_back_with_the_files_and_their_names():
    files = {"cat/1.jpg": JPEG, "dog/2.png": PNG}
    for name, data in files.items():
        write(Path("in", name), data)
    imagestore.migrate("in", "store", compression="original").close()
    run("export", "store", "out.parquet", "--format", "huggingface")
    assert pq.read_table("out.parquet")["image"].to_pylist() == [{"bytes": v, "path": k} for k, v in files.items()]
    imagestore.migrate("out.parquet", "back", compression="original").close()
    run("export", "back", "out")
    assert files_in("out") == files


def test_what_an_image_column_cannot_hold_is_refused_with_a_format_that_can(new_store):
    images = random_images(2, (5, 6, 3), "float32")
    new_store().append(images)
    with pytest.raises(ImageStoreError, match="Pass --format parquet"):
        run("export", "store", "out.parquet", "--format", "huggingface")
    run("export", "store", "out.parquet", "--format", "parquet")
    assert_same(read_back("parquet")[1], images)


LOAD = """
import json, sys
import datasets, numpy as np

for name in sys.argv[1:]:
    data = datasets.load_dataset("parquet", data_files=f"{name}.parquet", split="train")
    fields = [column for column, feature in data.features.items() if isinstance(feature, datasets.Image)]
    np.savez(f"{name}.npz", **{f"{field}{n}": np.asarray(row[field]) for field in fields for n, row in enumerate(data)})
    print(json.dumps(data.remove_columns(fields).to_dict()))
"""


@pytest.mark.slow
def test_datasets_loads_the_images_and_their_labels(new_store, tmp_path):
    if importlib.util.find_spec("datasets") is None:
        pytest.skip("datasets is not installed")
    columns = {"label": ["cat", "dog", None], "score": [1, 2, 3], "place": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]}
    fields = {dtype: random_images(3, (16, 24), dtype) for dtype in ("uint8", "uint16", "int32", "float32", "bool")}
    new_store("raw").append(IMAGES, columns=columns, fields=fields)
    files = [photo(orientation=6), encode(IMAGES[0, ..., 0], "JPEG"), WEBP]
    new_store("original", compression="original").append(files, columns=columns)
    for name in ("raw", "original"):
        run("export", name, f"{name}.parquet", "--format", "huggingface")
    switches = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_IMPLICIT_TOKEN")
    settings = {"HF_ENDPOINT": "http://127.0.0.1:9", "HF_HOME": str(tmp_path / "cache"), "HF_TOKEN": "dummy"}
    settings |= {"HF_DATASETS_CACHE": str(tmp_path / "cache"), "HF_UPDATE_DOWNLOAD_COUNTS": "0", "USE_TORCH": "0"}
    environment = os.environ | settings | dict.fromkeys(switches, "1")
    command = [sys.executable, "-c", LOAD, "raw", "original"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert list(map(json.loads, result.stdout.splitlines())) == [{"id": [0, 1, 2], **columns}] * 2
    for name, field_names in {"raw": ["image", *fields], "original": ["image"]}.items():
        with ImageStore.open(name) as store, np.load(io.BytesIO(Path(f"{name}.npz").read_bytes())) as loaded:
            for field in field_names:
                for id_ in range(3):
                    np.testing.assert_array_equal(loaded[f"{field}{id_}"], store.field(field)[id_])
