"""Each way of arranging images and labels, pickled and as live Python objects."""

import pickle
from pathlib import PureWindowsPath

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from imagestore import ImageStoreError
from tests.migrate.helpers import A, Y, assert_holds, column, dump, encode, pixels, succeeds, tar, write

GREY = A[..., 0]
PLANAR = A.transpose(0, 3, 1, 2)
PAIRS = list(zip(A, Y, strict=True))

LAYOUTS = {
    "stack": (A, {}),
    "planar stack": (PLANAR, {}),
    "list": (list(A), {}),
    "planar list": (list(PLANAR), {}),
    "list of stacks": ([A[:2], A[2:]], {}),
    "by id": ({10 * i: image for i, image in enumerate(A)}, {"key": [0, 10, 20, 30, 40, 50]}),
    "by name": ({f"im{i}": image for i, image in enumerate(A)}, {"key": [f"im{i}" for i in range(6)]}),
    "by mixed keys": (dict(zip([0, 1, 2, 3, 4, "truth"], A, strict=True)), {"key": [*"01234", "truth"]}),
    "records by id": ({i + 1: pair for i, pair in enumerate(PAIRS)}, {"key": [1, 2, 3, 4, 5, 6], "label": Y}),
    "columns": ({"pics": A, "grade": Y, "site": "north"}, {"grade": Y, "site": ["north"] * 6}),
    "bytes keys": ({b"images": A, b"labels": np.array(Y, "u1")[:, None]}, {"labels": Y}),
    "id column": ({"images": A, "id": list("abcdef"), "source": Y}, {"key": list("abcdef"), "original_source": Y}),
    "labels by id": (
        {"images": dict(enumerate(A)), "labels": dict(reversed(list(enumerate(Y))))},
        {"labels": Y},
    ),
    "labels by position": ({"images": A, "labels": dict(reversed(list(enumerate(Y))))}, {"labels": Y}),
    "labels for some ids": ({"images": dict(enumerate(A)), "y": {5: 9, 1: 1}}, {"y": [None, 1, None, None, None, 9]}),
    "awkward values": (
        {"x": A, "path": [PureWindowsPath("a/b")] * 6, "pair": [[2**60 + 1, 0.5]] * 6},
        {"path": ["a\\b"] * 6, "pair": [f"[{2**60 + 1}, 0.5]"] * 6},
    ),
    "pairs": (PAIRS, {"label": Y}),
    "label first": ([[label, image] for image, label in PAIRS], {"label": Y}),
    "object rows": (np.array([[image, label] for image, label in PAIRS], object), {"label": Y}),
    "dicts": ([{"img": image, "y": label} for image, label in PAIRS], {"y": Y}),
    "dicts with boxes": (
        [{"img": image, "boxes": np.ones((i % 2 + 1, 4), int)} for i, image in enumerate(A)],
        {"boxes": ["[[1, 1, 1, 1]]", "[[1, 1, 1, 1], [1, 1, 1, 1]]"] * 3},
    ),
    "X, y": ((A, np.array(Y)), {"label": Y}),
    "list of X, y": ([(A[:3], Y[:3]), (A[3:], Y[3:])], {"label": Y}),
    "pillow": ([Image.fromarray(image) for image in A], {}),
    "encoded": ([encode(image) for image in A], {}),
    "encoded by Python 2": ([encode(image).decode("latin1") for image in A], {}),
    "encoded pairs": ([(encode(image), label) for image, label in PAIRS], {"label": Y}),
    "flat splits": (
        {"x_train": A[:4], "y_train": Y[:4], "x_test": A[4:], "y_test": Y[4:]},
        {"y": Y, "split": ["train"] * 4 + ["test"] * 2},
    ),
    "nested splits": (
        {"train": {"images": A[:4], "labels": Y[:4]}, "val": {"images": A[4:], "labels": Y[4:]}},
        {"labels": Y, "split": ["train"] * 4 + ["val"] * 2},
    ),
    "splits of pairs": ({"train": PAIRS[:4], "test": PAIRS[4:]}, {"label": Y, "split": ["train"] * 4 + ["test"] * 2}),
    "tuple of splits": (((A[:4], Y[:4]), (A[4:], Y[4:])), {"label": Y, "split": ["train"] * 4 + ["test"] * 2}),
    "vectors": ({"x": A, "scores": np.eye(6, 5, dtype="f4")}, {"scores": np.eye(6, 5).tolist()}),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("pickled", [True, False], ids=["pickled", "live"])
def test_layout(name, pickled, migrate, tmp_path):
    value, columns = LAYOUTS[name]
    store = migrate(dump(tmp_path / "file", value) if pickled else value)
    assert_holds(store, A)
    assert store.ids.tolist() == list(range(6))
    assert {name: column(store, name) for name in columns} == columns
    assert set(store.index.column_names) == {"id", "source", "key", *columns}


def test_an_iterator_of_samples_and_of_batches(migrate):
    store = migrate(iter([PAIRS[0], PAIRS[1], (A[2:4], Y[2:4]), PAIRS[4:]]))
    assert_holds(store, A)
    assert column(store, "label") == Y


def test_a_dataframe_and_tensors(migrate, tmp_path):
    pandas, torch = pytest.importorskip("pandas"), pytest.importorskip("torch")
    frame = pandas.DataFrame({"map": list(GREY), "kind": ["a", None, *"bcde"], "size": Y})
    for number, sources in enumerate([frame, dump(tmp_path / "frame.pkl", frame)]):
        store = migrate(sources, f"frame{number}")
        assert_holds(store, GREY)
        assert (column(store, "kind"), column(store, "size")) == (["a", None, *"bcde"], Y)
    store = migrate(torch.utils.data.TensorDataset(torch.from_numpy(PLANAR), torch.tensor(Y)), "tensors")
    assert_holds(store, A)
    assert column(store, "label") == Y


@pytest.mark.parametrize("pickled", [True, False], ids=["pickled", "live"])
def test_gaps_in_a_dataframe_stay_gaps(pickled, migrate, tmp_path):
    pandas = pytest.importorskip("pandas")
    columns = {"string": ["a", None], "boolean": [True, None], "Int64": [2**60 + 1, None], "category": ["b", None]}
    frame = pandas.DataFrame({"img": list(A[:2])} | {k: pandas.array(v, k) for k, v in columns.items()})
    store = migrate(dump(tmp_path / "file", frame) if pickled else frame)
    assert {name: column(store, name) for name in columns} == columns


def test_one_sample_a_file_is_one_image(migrate, tmp_path):
    images = np.random.default_rng(0).random((12, 64, 64, 3))
    for number, image in enumerate(images):
        dump(tmp_path / "in" / f"{number // 5:03}" / f"{number}.pkl", image)
    store = migrate(tmp_path / "in")
    assert_holds(store, images)
    assert store.index.column_names == ["id", "source", "key"]


def cifar_rows(images):
    return images.transpose(0, 3, 1, 2).reshape(len(images), -1)


def test_cifar_100_with_its_meta(migrate, tmp_path):
    images = pixels(3, 32, 32, 3)
    batch = {b"data": cifar_rows(images), b"fine_labels": [2, 0, 1], b"coarse_labels": [1, 1, 0]}
    dump(tmp_path / "in" / "train", batch)
    dump(tmp_path / "in" / "meta", {b"fine_label_names": [b"ant", b"bee", b"cow"], b"coarse_label_names": "xy"})
    store = migrate(tmp_path / "in")
    assert_holds(store, images)
    assert column(store, "fine_label_name") == ["cow", "ant", "bee"]
    assert column(store, "coarse_label_name") == ["y", "y", "x"]


def test_downsampled_imagenet_keeps_its_label_base_and_owns_up_to_the_mean(migrate, caplog):
    images = pixels(3, 16, 16, 3)
    store = migrate({"data": cifar_rows(images), "labels": [1, 1000, 7], "mean": np.zeros(768)})
    assert_holds(store, images)
    assert column(store, "labels") == [1, 1000, 7]
    assert "'mean', an array of float64" in caplog.text


SMOOTH_RGB = np.broadcast_to(np.array([10, 120, 240], "u1"), (5, 32, 32, 3))
AMBIGUOUS = {
    "two stacks": ({"x": A, "masks": GREY}, "--images x", {"images": "masks"}, GREY),
    "two in each record": ([{"image": a, "mask": a[..., 0]} for a in A], "--images", {"images": "mask"}, GREY),
    "two in each pair": ([(a, a[..., 0]) for a in A], "--images 0", {"images": 1}, GREY),
    "two in one sample": ({"image": A[0], "mask": GREY[0]}, "--images", {"images": "image"}, A[:1]),
    "two in each split": (
        {"train_a": A[:4], "train_b": GREY[:4], "test_a": A[4:], "test_b": GREY[4:]},
        "--images a",
        {"images": "a"},
        A,
    ),
    "a stack a class": ({"cats": A[:2], "dogs": A[2:]}, '--images "\\*"', {"images": "*"}, A),
    "a nested choice": ({"a": {"x": A, "m": GREY}, "b": A}, "--images", {"images": "a/m"}, GREY),
    "three planes": (PLANAR[0], "--layout CHW.*--layout HW", {"layout": "CHW"}, A[:1]),
    "three greys": (GREY[:3], "--layout HW", {"layout": "HW"}, GREY[:3]),
    "many channels": (pixels(2, 9, 8, 7), "--layout HWC", {"layout": "NHWC"}, pixels(2, 9, 8, 7)),
    "flat rows": (pixels(500, 784), "--shape 28x28", {"shape": "28x28"}, pixels(500, 784).reshape(-1, 28, 28)),
    "flat planar rows": ((cifar_rows(A), Y), "--shape", {"shape": (10, 12, 3), "layout": "CHW"}, A),
    "interleaved rows": (
        {"data": SMOOTH_RGB.reshape(5, -1), "labels": Y[:5]},
        "--shape 32x32x3",
        {"shape": (32, 32, 3)},
        SMOOTH_RGB,
    ),
    "a table": (pixels(900, 3), "table.*not images", {"layout": "HW"}, pixels(1, 900, 3)),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_where_a_guess_could_be_wrong_the_flag_is_named(name, migrate, tmp_path):
    value, message, options, images = AMBIGUOUS[name]
    path = dump(tmp_path / "file.pkl", value)
    with pytest.raises(ImageStoreError, match=f"file.pkl: .*{message}"):
        migrate(path)
    assert not (tmp_path / "store.zarr").exists()
    assert_holds(migrate(path, **options), images)


def test_a_wrong_images_key_lists_the_right_ones(migrate):
    with pytest.raises(ImageStoreError, match=r"nothing named 'pix'.*'x' \(6, 10, 12, 3\)"):
        migrate({"x": A, "y": Y}, images="pix")


def test_dtype_and_range_stay_and_a_second_dtype_is_refused(migrate, tmp_path):
    images = A.astype("f4") * 3 - 7
    store = migrate(dump(tmp_path / "1.pkl", images))
    assert_holds(store, images)
    with pytest.raises(ImageStoreError, match=r"2.pkl.*float64.*float32"):
        migrate(dump(tmp_path / "2.pkl", images.astype("f8")))


def test_labels_of_another_type_in_a_later_file_are_kept_beside_the_first(migrate, tmp_path):
    migrate(dump(tmp_path / "1.pkl", (A[:2], [1, 2])))
    migrate(dump(tmp_path / "2.pkl", (A[2:4], [0.5, 2.0])))
    store = migrate(dump(tmp_path / "3.pkl", (A[4:], ["a", "b"])))
    assert column(store, "label") == [1, 2, None, None, None, None]
    assert column(store, "label_float") == [None, None, 0.5, 2.0, None, None]
    assert column(store, "label_text") == [None] * 4 + ["a", "b"]


@pytest.mark.slow
def test_values_that_nest_without_end_are_refused(migrate):
    loop = []
    loop.append(loop)
    wide = ["x"]
    for _ in range(7):
        wide = [wide] * 16
    for value in (loop, {"x": loop}, wide, {"image": A[0], "note": wide}):
        with pytest.raises(ImageStoreError, match=r"nests|no images|parts"):
            migrate(iter([value]))


@pytest.mark.parametrize("ids", [list, np.array])
@pytest.mark.parametrize("order", [1, -1], ids=["ids first", "ids last"])
def test_a_dict_of_labels_is_matched_by_the_ids_beside_it(ids, order, migrate):
    entries = [("id", ids([5, 4, 3, 2, 1, 0])), ("images", A), ("labels", dict(enumerate(Y)))]
    assert column(migrate(dict(entries[::order])), "labels") == Y[::-1]


@pytest.mark.parametrize("ids", [np.arange(1, 7), list("abcdef")])
@pytest.mark.parametrize("order", [1, -1], ids=["ids first", "ids last"])
def test_a_dict_of_labels_that_does_not_fit_the_ids_is_matched_by_position(ids, order, migrate):
    entries = [("id", ids), ("images", A), ("labels", dict(enumerate(Y)))]
    assert column(migrate(dict(entries[::order])), "labels") == Y


def test_keys_that_read_alike_never_replace_one_another(migrate, caplog):
    with pytest.raises(ImageStoreError, match="differ only in their type"):
        migrate({1: A[:2], "1": A[2:]})
    migrate({"x": A, "notes": {1: "a", "1": "b"}})
    assert "'notes', a dict with the keys 1, '1'" in caplog.text


def test_vectors_of_labels_by_file_name_are_not_taken_for_columns(migrate, tmp_path):
    dump(tmp_path / "in" / "X.pkl", {"a.jpg": A[0], "b.jpg": A[1]})
    dump(tmp_path / "in" / "y.pkl", {"b.jpg": [3, 4], "a.jpg": [1, 2]})
    assert column(migrate(tmp_path / "in"), "label") == [[1, 2], [3, 4]]


def test_paths_are_kept_when_the_first_image_is_missing(migrate):
    images = [None, *({"bytes": encode(image), "path": "a.png"} for image in A[1:])]
    assert column(migrate({"image": images, "label": Y}, skip_errors=True), "image_path") == ["a.png"] * 5


@pytest.mark.parametrize("form", ["stack", "list", "small files"])
@pytest.mark.parametrize(("images", "is_scrambled"), [(PLANAR, True), (A.reshape(6, 120, 3), False)])
def test_a_shape_that_scrambles_the_axes_is_warned_of(form, images, is_scrambled, migrate, tmp_path, caplog):
    for number, value in enumerate({"stack": [images], "list": [list(images)], "small files": [*images] * 2}[form]):
        dump(tmp_path / "in" / f"{number}.pkl", value)
    migrate(tmp_path / "in", shape="10x12x3")
    assert ("if they look scrambled" in caplog.text) == is_scrambled


@pytest.mark.parametrize(
    ("name", "batch", "names"),
    [
        ("data_batch_1", {"data": A[:2], "labels": [1, 0]}, ["b", "a"]),
        ("data_batch_1", {"data": A[:2], "labels": [1, -1]}, ["b", None]),
        ("data_batch_1", {"data": pixels(2, 192), "labels": [1, 2], "batch_label": ""}, None),
        ("data_batch_1", {"data": A[:2], "y": [1, 0]}, None),
        ("images.pkl", A[:2], None),
    ],
)
def test_the_class_names_in_a_meta_file_are_stored_or_reported(name, batch, names, migrate, tmp_path, caplog):
    dump(tmp_path / "in" / name, batch)
    dump(tmp_path / "in" / "batches.meta", {"label_names": ["a", "b"]})
    assert migrate(tmp_path / "in").index.to_pydict().get("label_name") == names
    assert ("NOT everything was taken" in caplog.text) == (names is None)


CIFAR_10 = {b"data": pixels(2, 3072), b"labels": [1, 0], b"batch_label": b"1 of 5", b"filenames": [b"a.png", b"b.png"]}
CIFAR_100 = {key.replace(b"labels", b"fine_labels"): v for key, v in CIFAR_10.items()} | {b"coarse_labels": [0, 0]}
META_10 = {b"label_names": [b"cat", b"dog"], b"num_cases_per_batch": 2, b"num_vis": 3072}
META_100 = {b"fine_label_names": [b"cat", b"dog"], b"coarse_label_names": [b"pet"]}
CIFAR_LAYOUTS = {
    "cifar-10-batches-py": {"batches.meta": META_10, "data_batch_1": CIFAR_10, "test_batch": CIFAR_10},
    "cifar-100-python": {"meta": META_100, "test": CIFAR_100, "train": CIFAR_100},
    "own-names": {"batches.meta": META_10, "part1.pkl": CIFAR_10, "part2.pkl": CIFAR_10},
}


@pytest.mark.parametrize("form", ["folder", "pattern", "tar.gz"])
@pytest.mark.parametrize("name", CIFAR_LAYOUTS)
def test_cifar_with_its_class_names_is_taken_whole(name, form, tmp_path):
    files = {f"{name}/{file}": pickle.dumps(value, 2) for file, value in CIFAR_LAYOUTS[name].items()}
    files |= {f"{name}/readme.html": b'<meta HTTP-EQUIV="REFRESH" content="0">\n', f"{name}/file.txt~": b""}
    for path, data in files.items():
        write(tmp_path / path, data)
    archive = write(tmp_path / "cifar.tar.gz", tar(files, "w:gz"))
    source = {"folder": tmp_path / name, "pattern": tmp_path / name / "*", "tar.gz": archive}[form]
    assert "label_name" in succeeds("migrate", source, tmp_path / "store", "--strict")
    succeeds("verify", tmp_path / "store", "--against", source, "--strict")


def test_another_file_named_meta_does_not_stop_a_batch(migrate, tmp_path):
    dump(tmp_path / "in" / "train", {"data": pixels(2, 192), "fine_labels": [1, 0]})
    write(tmp_path / "in" / "meta", b"Taken in May.\n")
    assert len(migrate(tmp_path / "in", skip_errors=True)) == 2


def test_a_table_of_labels_may_have_any_number_of_columns(migrate):
    labels = pa.table({f"gene{number}": Y for number in range(300)})
    assert column(migrate(A, labels=labels), "gene299") == Y
