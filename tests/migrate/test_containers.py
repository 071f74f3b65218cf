"""Each container, under a name that gives no hint of it."""

import bz2
import gzip
import io
import lzma
import pickle
import random
import sys
import zlib

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from imagestore import ImageStore, ImageStoreError
from imagestore._migrate.common import limits
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Findings
from imagestore._migrate.decode.source import decode_source
from imagestore._migrate.find.sources import find_sources
from tests.kinds import zarr_3
from tests.memory import traced
from tests.migrate.helpers import A, Y, assert_holds, column, dump, encode, idx, pixels, run, tar, write, zip_


def saved(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def hdf5(datasets, **options):
    def save(buffer):
        with h5py.File(buffer, "w", **options) as file:
            for name, values in datasets.items():
                file[name] = values

    return saved(save)


def parquet(columns, **options):
    return saved(lambda buffer: pq.write_table(pa.table(columns), buffer, **options))


def object_array(items):
    array = np.empty(len(items), object)
    array[:] = items
    return array


PICKLE = pickle.dumps({"x": A, "y": Y})
PNGS = {f"{number}.png": encode(image) for number, image in enumerate(A)}
NESTED = pa.list_(pa.list_(pa.list_(pa.uint8())))
CONTAINERS = {
    "protocol 0": pickle.dumps(A, 0),
    "gzip": gzip.compress(PICKLE),
    "bz2": bz2.compress(PICKLE),
    "xz": lzma.compress(PICKLE),
    "zlib": zlib.compress(PICKLE),
    "dumps": b"".join(pickle.dumps((image, 1)) for image in A),
    "npy": saved(lambda f: np.save(f, A)),
    "npy, Fortran order": saved(lambda f: np.save(f, np.asfortranarray(A))),
    "npy of objects": saved(lambda f: np.save(f, object_array(list(A)))),
    "npy of a dict": saved(lambda f: np.save(f, {"x": A, "y": Y})),
    "npy of records": saved(
        lambda f: np.save(f, np.array([*zip(A, Y, strict=True)], [("x", "u1", A.shape[1:]), ("y", "i4")]))
    ),
    "npy, saved twice": saved(lambda f: (np.save(f, A[:2]), np.save(f, A[2:]))),
    "npz": saved(lambda f: np.savez_compressed(f, A, Y)),
    "npz of images": saved(lambda f: np.savez(f, *A)),
    "idx": gzip.compress(idx(A)),
    "hdf5": hdf5({"deep/er/x": A, "deep/er/y": Y}),
    "hdf5 with a user block": hdf5({"x": A}, userblock_size=512),
    "hdf5, a dataset an image": hdf5({str(2 * number): image for number, image in enumerate(A)}),
    "hdf5, a group a sample": hdf5({f"s{n}/{k}": v for n in range(6) for k, v in (("image", A[n]), ("label", n))}),
    "hdf5, encoded": hdf5({"x": np.array(list(PNGS.values()), "S")}),
    "parquet structs": parquet({"image": [{"bytes": v, "path": k} for k, v in PNGS.items()]}, row_group_size=4),
    "parquet binary": parquet({"png": list(PNGS.values()), "y": Y}, row_group_size=5),
    "parquet lists": parquet({"x": pa.array(A.tolist(), NESTED), "y": Y}, row_group_size=5),
    "parquet tensors": parquet({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(A)}),
    "parquet npy": parquet({"x": [saved(lambda f, image=image: np.save(f, image)) for image in A]}),
    "tar": tar(PNGS),
    "webdataset": tar({k: v for name, png in PNGS.items() for k, v in ((f"{name[0]}.cls", b"1"), (name, png))}),
    "tar.gz": gzip.compress(tar(PNGS)),
    "zip": zip_({"__MACOSX/._0.png": b"junk", "Thumbs.db": b"junk", **dict(reversed(PNGS.items()))}),
    "pickles in a tar in a zip": zip_({"in.tar": tar({"a": pickle.dumps(A[:2]), "b": pickle.dumps(A[2:])})}),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_container(name, migrate, tmp_path):
    path = write(tmp_path / "misleading.txt", CONTAINERS[name])
    assert_holds(migrate(path), A)
    assert run("verify", tmp_path / "store.zarr", "--against", path)[0] == 0
    assert path.read_bytes() == CONTAINERS[name]


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.slow
def test_damage_gives_a_refusal_and_a_cut_never_fewer_images(name, tmp_path):
    whole, rng = CONTAINERS[name], random.Random(name)
    for trial in range(30):
        data = bytearray(whole)
        if is_cut := trial % 2:
            del data[rng.randrange(len(data)) :]
        else:
            for _ in range(rng.randint(1, 4)):
                data[rng.randrange(min(len(data), rng.choice([200, 10**6])))] = rng.randrange(256)
        if not is_cut and name.startswith("hdf5"):
            continue  # libhdf5 is not ours to fuzz, and may crash.
        (source,) = find_sources([write(tmp_path / "file", data)], store="none")()
        try:
            count = sum(map(len, decode_source(source, Options(), Findings())))
        except ImageStoreError as error:
            assert str(error).startswith(source.path)  # noqa: PT017
        else:
            assert count == len(A) or not is_cut


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.slow
def test_zarr_folders(version, migrate, tmp_path):
    zarr = zarr_3()
    group = zarr.open_group(tmp_path / "in" / "group", mode="w", zarr_format=version)
    group.create_array("x", data=A[:4], chunks=(3, 5, 5, 3))
    group.create_array("y", data=np.array(Y[:4]))
    zarr.create_array(tmp_path / "in" / "lone", data=A[4:], zarr_format=version)
    for _ in range(2):
        store = migrate(tmp_path / "in")
    assert_holds(store, A)
    assert column(store, "y") == [*Y[:4], None, None]


def test_torch_and_joblib_files(migrate, tmp_path):
    torch, joblib = pytest.importorskip("torch"), pytest.importorskip("joblib")
    (tmp_path / "in").mkdir()
    torch.save((torch.from_numpy(A[:2]), torch.tensor(Y[:2])), tmp_path / "in" / "1")
    torch.save((torch.from_numpy(A[2:4]), Y[2:4]), tmp_path / "in" / "2", _use_new_zipfile_serialization=False)
    joblib.dump((A[4:], Y[4:]), tmp_path / "in" / "3", compress=3)
    store = migrate(tmp_path / "in")
    assert_holds(store, A)
    assert column(store, "label") == Y


def test_parquet_with_ragged_lists_class_names_and_a_missing_image(migrate, tmp_path):
    images = [A[0], A[1, :5], A[2, :, :7]]
    rows = pa.array([images[0].tolist(), None, images[1].tolist(), images[2].tolist()], NESTED)
    features = '{"info": {"features": {"label": {"names": ["cat", "dog"]}}}}'
    table = pa.table({"x": rows, "label": [1, 1, -1, 0]}, metadata={"huggingface": features})
    pq.write_table(table, tmp_path / "file")
    with pytest.raises(ImageStoreError, match="image 1: is missing"):
        migrate(tmp_path / "file")
    store = migrate(tmp_path / "file", skip_errors=True)
    assert_holds(store, images)
    assert (column(store, "key"), column(store, "label_name")) == ([0, 2, 3], ["dog", None, "cat"])


def test_an_images_path_does_not_replace_a_column(migrate, tmp_path):
    data = parquet({"image_path": ["mine"], "image": [{"bytes": PNGS["0.png"], "path": "0.png"}]})
    store = migrate(write(tmp_path / "file", data))
    assert (column(store, "image_path"), column(store, "image.path")) == (["mine"], ["0.png"])


def test_npy_bytes_have_their_channels_last_unless_they_could_be_planar(migrate):
    bands = pixels(300, 400, 9)
    assert_holds(migrate([saved(lambda f: np.save(f, bands))], "bands"), [bands])
    planar = [saved(lambda f: np.save(f, A[0].transpose(2, 0, 1)))]
    with pytest.raises(ImageStoreError, match="--layout CHW"):
        migrate(planar)
    assert_holds(migrate(planar, layout="CHW"), A[:1])


@pytest.mark.parametrize("pack", [zip_, lambda members: gzip.compress(tar(members))])
def test_webdataset_labels_become_columns(pack, migrate, tmp_path):
    members = {"0.cls": b"7\n", "0.png": PNGS["0.png"], "0.txt": "a Möwe".encode(), "1.png": PNGS["1.png"]}
    members |= {"2.png": PNGS["2.png"], "2.json": b'{"n": 1}', "2.cls": b"8"}
    store = migrate(path := write(tmp_path / "shard", pack(members)))
    assert_holds(store, A[:3])
    assert store.index.drop_columns(["id", "source"]).to_pydict() == {
        "key": ["0.png", "1.png", "2.png"],
        "label": [7, None, 8],
        "txt": ["a Möwe", None, None],
        "json": [None, None, '{"n": 1}'],
    }
    assert run("verify", tmp_path / "store.zarr", "--against", path)[0] == 0


PNG = PNGS["0.png"]


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        (
            {"s/0.cls": b"3", "s/0.png": PNG, "s/1.png": PNG, "s/2.CLS": b"\xef\xbb\xbf4", "s/2.PNG": PNG},
            {"label": [3, None, 4], "folder": ["s", "s", "s"]},
        ),
        (
            {"0/a.png": PNG, "0/a.txt": "hé".encode("utf-16"), "1/b.png": PNG, "1/b.txt": "hé".encode("utf-8-sig")},
            {"label": ["0", "1"], "txt": ["hé", "hé"]},
        ),
        ({"0.bmp": encode(A[0], "BMP"), "0.cls": b"3", "0.png": PNG}, {"label": [3, 3]}),
    ],
)
def test_webdataset_labels_beside_folders_and_twins(members, expected, migrate, tmp_path):
    store = migrate(path := write(tmp_path / "shard", tar(members)))
    assert store.index.drop_columns(["id", "source", "key"]).to_pydict() == expected
    assert run("verify", tmp_path / "store.zarr", "--against", path)[0] == 0


def test_an_odd_member_of_a_sample_costs_no_label(tmp_path):
    members = {"0.png": PNG, "1.cls": b"3", "1.png": PNG, "1.xml": b"<a/>"}
    _, output = run("migrate", write(tmp_path / "shard", tar(members)), tmp_path / "store", "--skip-errors")
    assert "1.xml: is a text file" in output and "before the first .cls" in output
    with ImageStore.open(tmp_path / "store") as store:
        assert column(store, "label") == [None, 3]


@pytest.mark.parametrize("pack", [zip_, lambda members: gzip.compress(tar(members))])
def test_archives_give_classes_splits_and_sibling_labels(pack, migrate, tmp_path):
    names = ["set/test/cat/1.png", "set/train/cat/1.png", "set/train/dog/1.png"]
    store = migrate(write(tmp_path / "photos", pack({n: encode(a) for n, a in zip(names, A, strict=False)})))
    assert column(store, "key") == names
    assert (column(store, "label"), column(store, "split")) == (["cat", "cat", "dog"], ["test", "train", "train"])
    members = {"m/t10k-images-idx3-ubyte": idx(A[..., 0]), "m/t10k-labels-idx1-ubyte": idx(np.array(Y))}
    store = migrate(write(tmp_path / "mnist", pack(members)), "mnist.zarr")
    assert_holds(store, A[..., 0])
    assert column(store, "label") == Y


@pytest.mark.parametrize(
    "kind", ["npy", "npz", "idx", "hdf5", *(pytest.param(k, marks=pytest.mark.slow) for k in ("parquet", "tar"))]
)
@pytest.mark.slow
def test_large_sources_are_streamed(kind, tmp_path, monkeypatch):
    for module in ("decode.structures.batches", "decode.containers.parquet"):
        monkeypatch.setattr(f"imagestore._migrate.{module}.STREAMED_BYTES", 200_000)
    images = pixels(400, 200, 200)
    data = {
        "npy": lambda: saved(lambda f: np.save(f, images)),
        "npz": lambda: saved(lambda f: np.savez(f, x=images)),
        "idx": lambda: idx(images),
        "hdf5": lambda: hdf5({"x": images}),
        "parquet": lambda: parquet({"x": [encode(image, "BMP") for image in images]}),
        "tar": lambda: tar({f"{n}.bmp": encode(image, "BMP") for n, image in enumerate(images)}),
    }[kind]()
    (source,) = find_sources([write(tmp_path / "file", data)], store="none")()
    done = 0
    with traced() as memory:
        for batch in decode_source(source, Options(), Findings()):
            assert np.array_equal(batch.images, images[done : done + len(batch)])
            done += len(batch)
    assert done == len(images)
    assert memory.peak < images.nbytes * (0.5 if kind != "parquet" else 1.5)  # Parquet is read by pages.


REFUSALS = {
    "empty": (b"", "is empty"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
    "text": (b"name,label\na.png,1\n", "text file"),
    "web page": (b"<!DOCTYPE html><title>404</title>", "failed download"),
    "unknown": (bytes(range(1, 200)), "no format"),
    "cut pickle": (PICKLE[:-20], "truncated"),
    "cut gzip": (CONTAINERS["gzip"][:-4], "truncated"),
    "cut npy": (CONTAINERS["npy"][:-1], "truncated"),
    "cut hdf5": (CONTAINERS["hdf5"][:3000], "truncated"),
    "cut png": (PNGS["0.png"][:-30], "truncated"),
    "tar cut between members": (CONTAINERS["tar"][:1024], "truncated"),
    "joined tars": (CONTAINERS["tar"] * 2, "joined tar archives"),
    "a class without an image": (tar({"0.png": PNGS["0.png"], "1.cls": b"cat"}), "1.cls: is a text file"),
    "twin columns": (saved(lambda f: pq.write_table(pa.table([Y, Y], ["y", "y"]), f)), "columns of one name"),
    "labels": (pickle.dumps(Y), "no images.*list of 6"),
    "table": (parquet({"price": [1.5], "town": ["Ely"]}), "no images.*'price', 'town'"),
    "paths": (
        parquet({"image": pa.array([{"path": "a"}], pa.struct({"bytes": pa.binary(), "path": pa.string()}))}),
        "only paths",
    ),
    "bad member": (zip_({**PNGS, "notes.txt": b"hello"}), "notes.txt: is a text file"),
    "nested": (zip_({"a": zip_({"b": zip_({"c": zip_({"d": zip_(PNGS)})})})}), "more than 4 deep"),
    "huge header": (b"\0\0\x08\x03" + b"\xff" * 12 + bytes(99), "truncated"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_the_file_and_the_cause(name, migrate, tmp_path):
    data, cause = REFUSALS[name]
    with pytest.raises(ImageStoreError, match=f"file.pkl: .*{cause}"):
        migrate(write(tmp_path / "file.pkl", data))
    assert not (tmp_path / "store.zarr").exists()


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, zlib.compress, lambda data: zip_({"a": data})])
@pytest.mark.slow
def test_the_limit_on_expanded_size(pack, migrate, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_MIN_EXPANDED_BYTES", 1 << 20)
    path = write(tmp_path / "bomb", pack(pickle.dumps(np.zeros((8, 1000, 500), "u1"))))
    with pytest.raises(ImageStoreError, match=r"expands to more than.*--trust"):
        migrate(path)
    assert len(migrate(path, trust=True)) == 8


def test_hdf5_values_in_other_files_are_not_read_as_zeros(migrate, tmp_path):
    layout = h5py.VirtualLayout(A.shape, A.dtype)
    layout[:] = h5py.VirtualSource("gone.h5", "x", A.shape)
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(ImageStoreError, match="other files"):
        migrate(tmp_path / "virtual.h5")


def test_hdf5_references_and_the_names_of_an_enum_are_reported(migrate, tmp_path, caplog):
    with h5py.File(tmp_path / "file", "w") as file:
        file["x"] = A
        file.create_dataset("y", data=[0, 1] * 3, dtype=h5py.enum_dtype({"cat": 0, "dog": 1}))
        file.create_dataset("links", data=[file["x"].ref] * 6, dtype=h5py.ref_dtype)
    store = migrate(tmp_path / "file")
    assert (store.index.column_names[3:], column(store, "y")) == (["y"], [0, 1] * 3)
    assert "enum gives the numbers of 'y'" in caplog.text and "links" in caplog.text


@pytest.mark.parametrize("shards", [None, (4, *A.shape[1:])])
def test_a_missing_file_of_a_zarr_array_is_noted(shards, tmp_path):
    zarr_3().create_array(tmp_path / "in", data=A, chunks=(2, *A.shape[1:]), shards=shards)
    assert "fill value" not in run("migrate", tmp_path / "in", tmp_path / "store", "--dry-run")[1]
    (tmp_path / "in" / "c/1/0/0/0").unlink()
    assert "fill value" in run("migrate", tmp_path / "in", tmp_path / "store", "--dry-run")[1]


def test_the_names_of_records_may_be_any_text(migrate, tmp_path):
    with pytest.warns(UserWarning, match="format 3.0"):
        np.save(tmp_path / "a.npy", np.array([*zip(A, Y, strict=True)], [("x", "u1", A.shape[1:]), ("é标签", "i4")]))
    store = migrate(tmp_path / "a.npy")
    assert_holds(store, A)
    assert column(store, "é标签") == Y


def test_a_npy_file_may_have_hundreds_of_fields(migrate, tmp_path):
    names = [f"the expression of gene {number}" for number in range(300)]
    records = np.zeros(len(A), [("image", "u1", A.shape[1:]), *((name, "i4") for name in names)])
    records["image"], records[names[-1]] = A, Y
    np.save(tmp_path / "wide.npy", records)
    store = migrate(tmp_path / "wide.npy")
    assert_holds(store, A)
    assert column(store, names[-1]) == Y


def test_a_npy_header_that_is_too_long_to_parse_is_named(migrate, tmp_path):
    with pytest.warns(UserWarning, match="format 2.0"):
        np.save(tmp_path / "wide.npy", np.zeros(1, [("x" * 300_000, "u1")]))
    with pytest.raises(ImageStoreError, match="too many fields"):
        migrate(tmp_path / "wide.npy")


@pytest.mark.parametrize(
    ("index", "rows", "is_reported"),
    [(range(6), 6, False), (range(1, 7), 6, True), (range(0, 12, 2), 6, True), (range(1, 7), 3, False)],
)
def test_a_range_that_pandas_keeps_in_parquet_metadata_is_reported(index, rows, is_reported, tmp_path):
    pandas = pytest.importorskip("pandas")
    table = pa.Table.from_pandas(pandas.DataFrame({"image": [*map(encode, A)]}, index))
    pq.write_table(table[:rows], tmp_path / "f")  # A slice has the whole table's metadata, which pandas then ignores.
    code, output = run("migrate", tmp_path / "f", tmp_path / "store", "--strict")
    assert (code, f"pandas index, {index}" in output) == (int(is_reported), is_reported)


def test_zip_names_without_an_encoding_are_pointed_out(migrate, tmp_path, caplog):
    assert column(migrate(write(tmp_path / "a", zip_({"é.png": PNG})), "declared"), "key") == ["é.png"]
    assert "cp437" not in caplog.text
    migrate(write(tmp_path / "b", zip_({"NAME.png": PNG}).replace(b"NAME", "éé".encode())))
    assert "cp437 was assumed" in caplog.text


def test_backslashes_in_a_zip_are_folders_or_are_pointed_out(migrate, tmp_path, caplog):
    packed = zip_({"cat#1.png": PNG, "dog#2.png": PNG}).replace(b"cat#", b"cat\\").replace(b"dog#", b"dog\\")
    store = migrate(write(tmp_path / "a.zip", packed))
    if sys.platform == "win32":
        assert column(store, "label") == ["cat", "dog"]
    else:
        assert column(store, "key") == ["cat\\1.png", "dog\\2.png"]
        assert "not read as folders" in caplog.text


def test_decoding_needs_no_store_and_pickles(tmp_path):
    (source,) = find_sources([dump(tmp_path / "file", {"x": A, "y": Y})], store="none")()
    decode, *arguments = pickle.loads(pickle.dumps((decode_source, source, Options(), Findings())))
    (batch,) = pickle.loads(pickle.dumps(list(decode(*arguments))))
    assert np.array_equal(batch.images, A)
    assert batch.columns == {"y": Y}
