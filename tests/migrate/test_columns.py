"""Text or bytes, and lists of one item, are decided for a column. What no column can hold is reported."""

import datetime
import hashlib
import json
from collections import namedtuple
from decimal import Decimal
from pathlib import PurePosixPath

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from imagestore import ImageStore
from imagestore._store import transaction_on
from tests.migrate.helpers import A, column, dump, encode, pixels, run, succeeds

DIGESTS = [b"ascii", *(hashlib.md5(bytes([n])).digest() for n in range(3)), b"\xc3\xa9", b"\xe9"]
FILES = [encode(image) for image in A]


def save(path, form, values):
    if form == "parquet":
        pq.write_table(pa.table({"image": FILES[: len(values)], "z": values}), path, row_group_size=1)
    elif form == "hdf5":
        with h5py.File(path, "w") as file:
            file.update({"images": A[: len(values)], "z": np.array(values)})
    elif form == "records":
        dump(path, [{"image": image, "z": value} for image, value in zip(FILES, values, strict=False)])
    else:
        dump(path, *({"image": image, "z": value} for image, value in zip(A, values, strict=False)))
    return path


@pytest.mark.parametrize("form", ["parquet", "hdf5", "records", "dumps"])
@pytest.mark.parametrize(("values", "expected"), [(DIGESTS, DIGESTS), ([b"a", b"\xc3\xa9"], ["a", "é"])])
def test_bytes_are_text_only_if_all_are_utf8(form, values, expected, migrate, tmp_path):
    assert column(migrate(save(tmp_path / "f", form, values)), "z") == expected
    assert run("verify", tmp_path / "store.zarr", "--against", tmp_path / "f", "--strict")[0] == 0


@pytest.mark.parametrize("parts", [([b"\xc3\xa9", None], [b"\xe9"]), ([b"\xe9"], [b"\xc3\xa9", None])])
@pytest.mark.slow
def test_a_later_file_does_not_split_a_column_of_bytes(parts, migrate, tmp_path):
    files = [save(tmp_path / str(number), "records", part) for number, part in enumerate(parts)]
    migrate(files[0])
    store = migrate(files)
    assert (store.index.column_names[3:], column(store, "z")) == (["z"], [*parts[0], *parts[1]])
    store.verify()
    assert run("verify", tmp_path / "store.zarr", "--against", *files, "--strict")[0] == 0


def test_a_store_that_began_with_bytes_as_text_goes_on_so_and_says_it(migrate, tmp_path):
    files = [save(tmp_path / "0", "records", ["é"]), save(tmp_path / "1", "records", [b"\xe8"])]
    with transaction_on(migrate(files[0])) as transaction:
        del transaction.migration["exact_bytes"]
    assert "the exact bytes of the column 'z'" in run("migrate", *files, tmp_path / "store.zarr")[1]
    assert "the exact bytes" in run("verify", tmp_path / "store.zarr", "--against", *files)[1]
    assert column(migrate(files), "z") == ["é", "è"]


class Box:
    def __init__(self, left):
        self.left = left


def test_a_set_of_words_has_one_order_in_every_process(migrate):
    store = migrate([{"image": A[0], "tags": set("hgfedcba")}])
    assert json.loads(column(store, "tags")[0]) == list("abcdefgh")


def test_an_object_with_no_text_of_its_own_gives_its_attributes(migrate):
    store = migrate([{"image": A[0], "box": Box(3), "boxes": [Box(4), Box(5)]}])
    assert column(store, "box") + column(store, "boxes") == ['{"left": 3}', '[{"left": 4}, {"left": 5}]']


def test_keys_may_be_bytes(migrate):
    images = dict(zip(DIGESTS[:3], A, strict=False))
    store = migrate(images, labels=dict(zip(DIGESTS[2::-1], "cba", strict=True)))
    assert (column(store, "key"), column(store, "label")) == (DIGESTS[:3], ["a", "b", "c"])
    assert len(migrate(images, "ids", ids="keys")) == 3


@pytest.mark.parametrize("form", ["parquet", "records", "dumps"])
@pytest.mark.parametrize(
    ("values", "expected"),
    [([[3], [4], None], [3, 4, None]), ([[4], [5, 6], [], [7]], ["[4]", "[5, 6]", "[]", "[7]"])],
)
def test_lists_of_one_are_unwrapped_only_if_all_are(form, values, expected, tmp_path):
    code, output = run("migrate", save(tmp_path / "f", form, values), tmp_path / "store", "--strict")
    assert (code, "unwrapped" in output) == (0, expected[0] == 3)
    assert run("verify", tmp_path / "store", "--against", tmp_path / "f", "--strict")[0] == 0
    with ImageStore.open(tmp_path / "store") as store:
        assert column(store, "z") == expected


@pytest.mark.slow
def test_lists_that_differ_only_in_a_later_file(migrate, tmp_path):
    for number, lists in enumerate([[[3]] * 300, [[4], [5, 6], []] * 100]):
        dump(tmp_path / "in" / str(number), [{"image": A[0], "tags": tags} for tags in lists])
    for command in (
        ["migrate", tmp_path / "in", tmp_path / "s"],
        ["verify", tmp_path / "s", "--against", tmp_path / "in"],
    ):
        code, output = run(*command, "--strict")
        assert code == 1 and "were unwrapped, and later values are in 'tags_text'" in output
    assert column(migrate(tmp_path / "in", "s"), "tags_text")[299:303] == [None, "[4]", "[5, 6]", "[]"]
    migrate(tmp_path / "in" / "1", "reversed")
    assert column(migrate(tmp_path / "in", "reversed"), "tags")[299:301] == ["[]", "[3]"]


@pytest.mark.parametrize("mask", [Image.fromarray(A[0]), A[0], FILES[0], {"deep": [Image.fromarray(A[0])]}])
def test_a_second_image_that_the_first_row_lacks_is_reported(mask, migrate, caplog):
    store = migrate([{"image": A[0], "mask": None}, {"image": A[1], "mask": mask}], images="image")
    assert "mask" not in store.index.column_names and "'mask'" in caplog.text


def test_paths_beside_encoded_images_are_kept(migrate):
    store = migrate([{"image": {"bytes": FILES[n], "path": f"{n}.png"}, "n": n} for n in range(2)])
    assert column(store, "image_path") == ["0.png", "1.png"]


def test_parquet_metadata_and_nested_class_names_are_reported(tmp_path):
    features = {"tags": {"feature": {"names": ["cat", "dog"]}}, "label": {"names": ["a", "b"]}}
    metadata = {"geo": "{}", "huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"image": FILES[:1], "tags": [[0, 1]], "label": [1]}, metadata=metadata)
    pq.write_table(table, tmp_path / "f")
    output = run("migrate", tmp_path / "f", tmp_path / "store")[1]
    assert "Parquet metadata (geo)" in output and "class names of the columns (tags)" in output


def test_further_keys_in_cifars_meta_file_are_reported(tmp_path):
    dump(tmp_path / "in" / "batch", {"data": pixels(2, 3072), "labels": [0, 1], "batch_label": "x"})
    dump(tmp_path / "in" / "batches.meta", {"label_names": ["a", "b"], "num_vis": 3072, "data_mean": [0.5]})
    assert "keys (data_mean)" in run("migrate", tmp_path / "in", tmp_path / "store")[1]


class Outline:
    def __init__(self, points):
        self.points = points


class BriefOutline(Outline):
    def __repr__(self):
        return f"{len(self.points)} points"


Point = namedtuple("Point", "x y")
POINTS = np.array([(1, 2.5), (3, 4.5)], [("x", "i4"), ("y", "f4")])
LOSSY_LABELS = [
    (POINTS, "[[1, 2.5], [3, 4.5]]", "the field names of a structured array"),
    (Outline(POINTS[0]), '{"points": [1, 2.5]}', "the field names of a structured array"),
    (Point(1, 2), "[1, 2]", "the field names of a named tuple"),
    ({1: "a", "1": "b"}, '{"1": "b"}', "all but one value of keys"),
    (BriefOutline([1, 2, 3]), '"3 points"', "whatever a BriefOutline holds"),
]


@pytest.mark.parametrize(("label", "text", "loss"), LOSSY_LABELS)
def test_what_a_label_loses_as_text_is_reported(label, text, loss, migrate, caplog):
    store = migrate({"images": A[:2], "z": [["a"], ["a", label]]})
    assert column(store, "z")[1] == f'["a", {text}]' and f"in the column 'z', {loss}" in caplog.text


@pytest.mark.parametrize("place", ["record", "column", "sibling", "--labels"])
def test_losses_as_text_are_reported_wherever_the_labels_lie(place, tmp_path):
    labels = [[POINTS, "a"]] * len(A)
    value = {"record": {"image": A[0], "z": labels[0]}, "column": {"images": A, "z": labels}}.get(place, A)
    dump(tmp_path / "in/X.pkl", value)
    if place == "sibling":
        dump(tmp_path / "in/y.pkl", labels)
    flags = [place, dump(tmp_path / "tags.pkl", labels)] if place == "--labels" else []
    for command in (
        ["migrate", tmp_path / "in", tmp_path / "s", *flags],
        ["verify", tmp_path / "s", "--against", tmp_path / "in"],
    ):
        code, output = run(*command, "--strict")
        assert code == 1 and "the field names of a structured array" in output
    succeeds("verify", tmp_path / "s", "--against", tmp_path / "in")


def test_labels_whose_text_is_exact_are_not_reported(migrate, caplog):
    label = [Outline([1]), {1: "a", 2: None}, Decimal("1.5"), datetime.date(2020, 1, 2), PurePosixPath("a"), A[0, 0]]
    assert column(migrate({"images": A[:2], "z": [["a"], label]}), "z")[1].startswith('[{"points": [1]}, {"1": "a"')
    assert "not taken" not in caplog.text
