"""List columns and box columns."""

import csv
import datetime
import json
import math
import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from imagestore import ImageStore
from imagestore._view.query import operators_for
from imagestore._view.text import format_values
from tests.kinds import random_images, refused
from tests.migrate.helpers import run

IMAGES = random_images(3)
NOON = datetime.datetime(2020, 1, 2, 12)


def box(top, **members):
    return {"top": top, "left": 2, "height": 3, "width": 4, **members}


OBJECTS = [[box(1, label="dog"), box(1.5, label="cat")], [], [box(7, label=None)]]
LISTS = {
    "ints": [[1], [2**60 + 1, None], None],
    "floats": [[0.1], [], [2.5, -1.0]],
    "words": [["a", 'b"\\\n\0'], ["é", None], ["=c", ""]],
    "flags": [[True], None, [False, True]],
    "polygons": [[[1, 2], [3]], [None], [[]]],
    "parts": [[{"name": "x", "at": [1, 2]}], [None], [{"name": None, "at": None}]],
    "objects": OBJECTS,
}


def values_of(store, name="x"):
    return store.index[name].to_pylist()


@pytest.fixture
def store(new_store):
    store = new_store()
    store.append(IMAGES, columns=LISTS)
    return store


@pytest.mark.parametrize("form", ["python", "arrow", "sliced", "pandas", "arrow in pandas"])
def test_lists_keep_their_values(new_store, tmp_path, form):
    columns = LISTS if form == "python" else pa.table(LISTS)
    if form == "sliced":
        columns = pa.concat_tables([columns, columns]).combine_chunks()[3:]
    elif "pandas" in form:
        pd = pytest.importorskip("pandas")
        columns = pd.DataFrame(LISTS) if form == "pandas" else columns.to_pandas(types_mapper=pd.ArrowDtype)
    store = new_store()
    for _ in range(2):
        store.append(IMAGES, columns=columns)
    with ImageStore.open(tmp_path / "store") as opened:
        opened.verify()
        for name, values in LISTS.items():
            assert values_of(opened, name) == values * 2
            assert opened.select([5, 0]).column(name).tolist() == [values[2], values[0]]


def test_what_to_pandas_gives_can_be_stored_again(store):
    pytest.importorskip("pandas")
    frame = store.index.drop_columns(["id", "ints"]).to_pandas()  # pandas would round the large int.
    store.append(IMAGES, columns=frame)
    for name in frame:
        assert values_of(store, name) == LISTS[name] * 2


@pytest.mark.parametrize(
    ("values", "item_type"),
    [
        ([np.array([1, 2], np.int16), np.array([]), None], pa.int16()),
        (
            [np.ones((2, 4), np.float32), np.ones((0, 4), np.float32), np.ones((1, 4), np.float32)],
            pa.list_(pa.float32(), 4),
        ),
        ([np.array(["a"]), np.array(["b"]), np.array(["c"])], pa.large_string()),
        ([(b"\xff",), (), None], pa.large_binary()),
        ([[NOON], [], [NOON, NOON]], pa.timestamp("us")),
        (np.zeros((3, 0), np.uint8), pa.uint8()),
    ],
)
def test_items_keep_their_type(new_store, values, item_type):
    store = new_store()
    store.append(IMAGES, columns={"x": values})
    assert store.index["x"].type == pa.large_list(item_type)
    assert values_of(store) == [None if row is None else np.asarray(row).tolist() for row in values]


def test_lists_of_one_length_are_vectors_unless_declared(new_store, tmp_path):
    declared, plain = new_store("declared", columns={"x": pa.list_(pa.int8()), "y": pa.string()}), new_store()
    assert declared.index.schema == pa.schema({"id": pa.int64(), "x": pa.large_list(pa.int8()), "y": pa.large_string()})
    for store in (declared, plain):
        store.append(IMAGES, columns={"x": [[1], [2], [3]]})
    declared.append(IMAGES[:2], columns={"x": np.ones((2, 2), np.int64)})
    assert values_of(declared) == [[1], [2], [3], [1, 1], [1, 1]]
    assert plain.column("x").shape == (3, 1)
    for values in ([[1, 2], []], [[1, 2], [3, 4]]):
        with refused(TypeError, "For lists of any length, declare"):
            plain.update([0, 1], {"x": values})
    with plain.copy(tmp_path / "copy", columns={"x": pa.list_(pa.int64())}) as copied:
        copied.update([0, 1], {"x": [[1, 2], []]})
        assert values_of(copied) == [[1, 2], [], [3]]
    with refused(TypeError, "Column 'x' holds"):
        plain.copy(tmp_path / "copy", columns={"x": pa.string()}, overwrite=True)
    with ImageStore.open(tmp_path / "copy") as copied:
        assert len(copied) == 3


@pytest.mark.parametrize(
    "columns",
    [
        ["x"],
        {"x": int},
        {"id": pa.int64()},
        {"x": pa.struct({"a": pa.int8()})},
        {"x": pa.map_(pa.string(), pa.int8())},
        {"x": pa.list_(pa.struct(dict.fromkeys(box(0, id=1), pa.float32())))},
    ],
)
def test_a_wrong_declaration_makes_no_store(tmp_path, columns):
    with refused(ValueError, "(?i)column"):
        ImageStore.create(tmp_path / "store", columns=columns)
    assert not (tmp_path / "store").exists()


def test_later_batches_settle_what_the_first_left_open(new_store, tmp_path):
    store = new_store()
    store.append(random_images(20), columns={"x": [[]] * 20})
    store.append(random_images(5), columns={"x": [[box(1, label=None)]] * 5})
    store.append(IMAGES[:1], columns={"x": [[box(0.5, score=0.25, label="cat")]]})
    store.update([0], {"x": [[box(9)]]})
    blank = {"label": None, "score": None}
    wanted = [[box(9, **blank)]] + [[]] * 19 + [[box(1, **blank)]] * 5 + [[box(0.5, label="cat", score=0.25)]]
    with ImageStore.open(tmp_path / "store") as opened:
        opened.verify()
        assert values_of(opened) == wanted
    store.append(random_images(40))
    assert values_of(store)[:26] == wanted


endless = []
endless.append(endless)


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        (None, [["a", 1]], "mixes int and str"),
        (None, [["a", b"b"]], "mixes bytes and str"),
        (None, [[{"a": True}, {"a": 2.5}]], "mixes bool and float"),
        (None, [[{1: 2}]], "key 1"),
        (None, [[{}]], "no members"),
        (None, [[None]], "only missing items"),
        (None, [[{"a": None}]], "only missing items"),
        (None, [endless], "cannot be stored"),
        (None, [[box(1, id=5)]], "called 'id'"),
        (None, [[box(1), None]], "a box has no top"),
        ([[box(1)]], [[{"top": 1, "left": 2, "height": 3}]], "a box has no width"),
        ([[{"top": 1.0}]], [[box(1)]], "holds"),
        ([[box(1, label=1)]], [[box(1, label="cat")]], "such as 'cat'"),
        ([[box(1, label=1)]], [[box(1, label=1.5)]], "such as 1.5"),
        ([["a"]], ["a"], "holds"),
        ([["a"]], [[["a"]]], "holds"),
    ],
)
def test_doubtful_lists_are_refused(new_store, first, later, message):
    store = new_store()
    store.append(IMAGES[:1], columns={"x": first})
    for write in (lambda: store.append(IMAGES[:1], columns={"x": later}), lambda: store.update([0], {"x": later})):
        with refused(TypeError, f"Column 'x'.*{message}"):
            write()
    assert values_of(store) == (first or [None])


def test_boxes_have_a_row_each(store, new_store):
    assert store.boxes("objects").to_pylist() == [{"id": id_, **each} for id_ in range(3) for each in OBJECTS[id_]]
    assert store.select([2, 1, 0]).boxes("objects")["id"].to_pylist() == [2, 0, 0]
    assert store.select([]).boxes("objects").column_names == ["id", "top", "left", "height", "width", "label"]
    named = new_store("named")
    named.append(IMAGES, ["a", "b", "c"], columns={"objects": [None, [box(1)], [box(2)]]})
    assert named.boxes("objects").select(["id", "top"]) == pa.table(
        {"id": pa.array("bc", "large_string"), "top": [1.0, 2]}
    )
    with refused(KeyError, r"no column 'object'.*\['objects'\]"):
        store.boxes("object")
    with refused(TypeError, r"'parts'.*top, left, height and width"):
        store.boxes("parts")


def test_boxes_need_no_python_object_each(new_store):
    count, store = 300_000, new_store()
    boxes = pa.StructArray.from_arrays(
        [np.ones(count, np.float32)] * 4 + [pa.array(["cat"] * count)], list(box(0, label=0))
    )
    column = pa.ListArray.from_arrays([0, 1, 1, count], boxes)
    tracemalloc.start()
    try:
        store.append(IMAGES, columns={"objects": column})
        assert len(store.boxes("objects")) == count
        assert store.classes("objects") == ["cat"]
        assert tracemalloc.get_traced_memory()[1] < 40 * count
    finally:
        tracemalloc.stop()


def test_classes_are_sorted_values(store):
    store.update(
        store.ids, {"label": ["b", None, "a"], "score": [-0.0, math.nan, 0.0], "pair": [[2, 1]] * 3, "no": None}
    )
    wanted = {"label": ["a", "b"], "score": [0], "pair": [1, 2], "no": [], "objects": ["cat", "dog"]}
    assert {name: store.classes(name) for name in wanted} == wanted
    assert store.select([0]).classes("ints") == [1]
    with refused(TypeError, "no single 'label'"):
        store.classes("parts")
    with refused(KeyError, "no column 'x'"):
        store.classes("x")


def test_classes_of_a_member_of_boxes_point_to_the_right_call(store):
    with refused(KeyError, r"Use store\.classes\('objects'\)"):
        store.classes("label")
    with refused(KeyError, r"Use store\.boxes\('objects'\)\['top'\]\.unique\(\)"):
        store.classes("top")


def test_lists_are_edited_filtered_and_copied(store, tmp_path):
    before = pickle.dumps(store)
    store.update([1], {"objects": [[box(5, label="owl")]], "ints": [[]]})
    store.delete([2])
    assert store.boxes("objects")["label"].to_pylist() == ["dog", "cat", "owl"]
    assert store.where(pc.list_value_length(pc.field("objects")) > 1).ids.tolist() == [0]
    with pickle.loads(before) as old:
        assert values_of(old, "objects") == OBJECTS
    view = store.select([0])  # Alone, its lists have one length.
    with view.copy(tmp_path / "copy") as copied, view.map(np.negative, tmp_path / "mapped") as mapped:
        assert copied.index == mapped.index == view.index
    assert sum(len(part.boxes("objects")) for part in store.split([0.5, 0.5])) == 3
    with refused(TypeError, "holds lists"):
        store.split([0.5, 0.5], by="words")


def test_a_copy_of_another_size_warns_that_its_boxes_stay(store, tmp_path):
    message = r"boxes in \['objects'\] are copied as they are"
    with pytest.warns(UserWarning, match=message):
        store.copy(tmp_path / "corners", region=np.s_[2:, 2:]).close()
    with pytest.warns(UserWarning, match=message):
        store.map(lambda images: images[:, ::2], tmp_path / "halves").close()


def test_lists_come_with_images_that_workers_compute(new_store):
    da = pytest.importorskip("dask.array")
    store, words = new_store(), np.fromiter(LISTS["words"], object, 3)
    store.append(da.from_array(IMAGES, (1, -1, -1)), columns={"objects": OBJECTS, "x": da.from_array(words, 2)})
    assert (values_of(store, "objects"), values_of(store)) == (OBJECTS, LISTS["words"])


def test_only_a_store_with_lists_needs_the_feature(new_store, store, tmp_path):
    new_store("vectors", columns={"x": pa.list_(pa.int8(), 2)}).append(IMAGES, columns={"y": [[1, 2]] * 3})
    new_store("declared", columns={"x": pa.list_(pa.int8())})
    for name, features in {"store": ["list-columns"], "declared": ["list-columns"], "vectors": []}.items():
        assert json.loads((tmp_path / name / "imagestore.json").read_bytes())["features"] == features


def test_lists_are_shown_briefly(store, tmp_path):
    store.update([1], {"floats": [[0.5] * 100]})
    texts = {name: format_values(store.index[name].combine_chunks()) for name in LISTS}
    assert texts["objects"] == ["dog, cat", "0 boxes", "1 box"]
    assert texts["floats"] == ["[0.1]", f"[{'0.5, ' * 8}...]", "[2.5, -1]"]
    assert (texts["parts"][0], texts["flags"][1]) == ("[{name: x, at: [1, 2]}]", "-")
    assert operators_for(store.index["words"].type) == ["has", "has no", "is missing", "is present"]
    assert "words (list<item: string>)" in run("info", tmp_path / "store")[1]
    store.show(caption=list(LISTS)).save(tmp_path / "sheet.png")


@pytest.mark.parametrize("name", ["out.parquet", "out.npy", "out.h5"])
def test_lists_are_exported(store, tmp_path, name):
    others = {"odd": [[math.inf], [], [-math.inf]], "bytes": [[b"\xff"], [], None], "times": [[NOON], [], None]}
    store.update(store.ids, others | {"corners": [np.ones((2, 2), np.int8), None, np.ones((1, 2), np.int8)]})
    wanted = store.index.drop_columns("id").to_pydict()
    assert run("export", tmp_path / "store", tmp_path / name)[0] == 0
    if name == "out.parquet":
        assert pq.read_table(tmp_path / name, columns=list(wanted)).to_pydict() == wanted
        return
    if name == "out.h5":
        with pytest.importorskip("h5py").File(tmp_path / name) as file:
            texts = {column: file[column].asstr()[:] for column in wanted}
            assert file["ints"].attrs["type"] == "list<item: int64> as JSON"
    else:
        with next(tmp_path.glob("out*.csv")).open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        texts = {column: [row[column] for row in rows] for column in wanted}
    wanted |= {"bytes": [["ff"], [], None], "times": [["2020-01-02 12:00:00.000000"], [], None]}
    assert {column: [json.loads(text or "null") for text in texts[column]] for column in wanted} == wanted
