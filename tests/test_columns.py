import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from imagestore import ImageStore
from tests.kinds import assert_same, random_images, refused

IMAGES = random_images(3)
NOON = datetime.datetime(2020, 1, 2, 12)
NOON_UTC = NOON.replace(tzinfo=datetime.UTC)


@pytest.mark.parametrize(
    "values",
    [
        np.array([1, 2, 255], np.uint8),
        np.array([1.5, np.inf, -0.0], np.float16),
        np.array([True, False, True]),
        np.arange(6, dtype=np.float32).reshape(3, 2),
        np.arange(12).reshape(3, 2, 2),
        np.array(["2020-01-01", "2021-02-03", "1969-01-01"], "M8[ms]"),
    ],
)
def test_a_column_keeps_its_dtype(new_store, values):
    store = new_store()
    store.append(IMAGES, columns={"x": values})
    store.append(IMAGES[:1], columns={"x": list(values[:1])} if values.ndim > 1 else {"x": values[:1]})
    assert_same([store.column("x")], [values[[0, 1, 2, 0]]])
    assert_same([store.select([3, 2]).column("x")], [values[[0, 2]]])


def test_missing_values_are_never_filled(new_store):
    store = new_store()
    first = {"n": [1, None, 3], "s": ["a", None, ""], "v": [[1, 2], None, [5, 6]], "later": None}
    store.append(IMAGES, columns=first)
    store.append(IMAGES[:1], columns={"later": [0.5], "new": "text", "n": np.ma.masked_all(1, int)})
    assert store.column("n").tolist() == [1, None, 3, None]
    assert store.column("s").tolist() == ["a", None, "", None]
    assert store.column("v").tolist() == [[1, 2], [None, None], [5, 6], [None, None]]
    assert store.column("later").tolist() == [None, None, None, 0.5]
    assert store.index["new"].to_pylist() == [None, None, None, "text"]
    assert store.where(store.column("n") > 0).ids.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        (list(np.ma.masked_equal([1, 2, 3], 2)), [1, None, 3]),
        (list(np.ma.masked_equal([[1, 2], [3, 4], [5, 6]], 2)), [[1, None], [3, 4], [5, 6]]),
        ([np.ma.masked_equal([1, 2], 2), None, [5, 6]], [[1, None], None, [5, 6]]),
        ([np.float16(1.5), 2, None], [1.5, 2, None]),
        ([np.uint64(2**40), 0.5, None], [2**40, 0.5, None]),
        ([NOON_UTC, None, NOON_UTC], [NOON_UTC, None, NOON_UTC]),
        ([NOON, np.datetime64(NOON), None], [NOON, NOON, None]),
        (np.ma.array(np.array(["NaT", 1, 2], "M8[D]"), mask=[0, 1, 0]), [None, None, datetime.datetime(1970, 1, 3)]),
        (np.ma.array(np.array(["NaT", 1, 2], "m8[s]"), mask=[0, 1, 0]), [None, None, datetime.timedelta(seconds=2)]),
    ],
)
def test_a_list_keeps_its_values(new_store, values, wanted):
    store = new_store()
    store.append(IMAGES, columns={"x": values})
    assert store.index["x"].to_pylist() == wanted


def test_a_day_beyond_32_bits_is_kept(new_store):
    store, days = new_store(), np.array([0, 1, 2**32 + 5], "M8[D]")
    store.append(IMAGES, columns={"x": days})
    assert np.array_equal(store.column("x"), days)


def test_what_pandas_holds_is_kept_or_refused(new_store):
    pd = pytest.importorskip("pandas")
    store, large = new_store(), [2**60 + 1, None, 3]
    columns = {"int": pd.array(large, "Int64"), "float": pd.Series([0.5, None, 3], dtype="Float64")}
    store.append(
        IMAGES, columns=columns | {"kind": pd.Categorical(large), "text": pd.Series(["a", np.nan, "c"], dtype="O")}
    )
    wanted = {"int": large, "float": [0.5, None, 3], "kind": large, "text": ["a", None, "c"]}
    assert store.index.drop_columns("id").to_pydict() == wanted
    for values in ([pd.Timestamp(1, unit="ns")] * 3, [NOON, pd.NaT, NOON], pd.Series(["a", b"b", "c"])):
        with refused(ValueError, "Column 'x' cannot be stored"):
            store.append(IMAGES, columns={"x": values})


def test_a_dataframe_gives_columns(new_store):
    pd = pytest.importorskip("pandas")
    store, day = new_store(), datetime.datetime(2020, 1, 2)
    frame = pd.DataFrame({"s": ["a", None, "c"], "n": pd.array([1, None, 3], "Int64"), "day": day, "f": 0.5})
    store.append(IMAGES, columns=frame.assign(kind=pd.Categorical(["x", "y", "x"])))
    assert store.index.to_pylist()[1] == {"id": 1, "s": None, "n": None, "day": day, "f": 0.5, "kind": "y"}


@pytest.mark.parametrize(
    ("first", "fits", "unfit"),
    [
        (np.zeros(3, np.uint8), 255, 256),
        (np.zeros(3, np.int64), 2.0, 2.5),
        (np.zeros(3, np.float32), 0.5, 0.1),
        (np.zeros(3, np.float64), 3, 2**53 + 1),
        (np.zeros(3, bool), True, 2),
        (["a", "b", "c"], "7", 7),
        ([NOON] * 3, NOON, NOON_UTC),
        ([NOON] * 3, NOON, np.datetime64(2**60, "s")),
        (np.zeros((3, 2), np.int8), [1, 2], [1, 2, 3]),
    ],
)
def test_later_values_must_fit_exactly(new_store, first, fits, unfit):
    store = new_store()
    store.append(IMAGES, columns={"x": first})
    store.update([1], {"x": [fits]})
    with refused(TypeError, "Column 'x' holds"):
        store.update([1], {"x": [unfit]})
    assert store.column("x").tolist()[1] == fits


@pytest.mark.parametrize(
    "columns",
    [
        {"id": [1, 2, 3]},
        {3: [1, 2, 3]},
        {"imagestore:key": [1, 2, 3]},
        {"x": [1, "2", 3]},
        {"x": ["a", b"b", "c"]},
        {"x": [True, 2.5, 3]},
        {"x": [NOON.date(), NOON, None]},
        {"x": [NOON, NOON_UTC, None]},
        {"x": [NOON, 5, None]},
        {"x": [np.datetime64(NOON), np.float32("nan"), None]},
        {"x": [np.uint64(2**64 - 1), np.nan, None]},
        {"x": [[np.float32(0.5), np.uint64(2**64 - 1)]] * 3},
        {"x": [1, np.complex64(1 + 1j), None]},
        {"x": [1, np.longdouble(0.5), None]},
        {"x": [NOON - NOON, 5, None]},
        {"x": [{1, 2}] * 3},
        pa.table([[1, 2, 3], [4, 5, 6]], ["x", "x"]),
        {"x": [[1], 2, [3]]},
        {"x": [{"a": 1}] * 3},
        {"x": [object()] * 3},
        {"x": {0: 1, 1: 1, 2: 1}},
        [1, 2, 3],
    ],
)
def test_doubtful_columns_are_refused(new_store, columns):
    with refused(ValueError, "(?i)column"):
        new_store().append(IMAGES, columns=columns)


@pytest.fixture
def labelled(new_store):
    store = new_store()
    for first, count in ((0, 7), (7, 3)):  # two parts
        ids = np.arange(first, first + count, dtype=np.int64)
        store.append(random_images(10)[ids], ids * 10, columns={"label": ids % 3})
    return store


def test_where_takes_masks_and_expressions(labelled):
    for condition in (labelled.column("label") == 1, pc.field("label") == 1, pc.equal(labelled.index["label"], 1)):
        assert labelled.where(condition).ids.tolist() == [10, 40, 70]
    assert labelled.select([90, 0, 10, 30]).where(pc.field("label") == 0).ids.tolist() == [90, 0, 30]
    assert labelled.select([]).where(pc.field("label") == 0).index.column_names == ["id", "label"]


@pytest.mark.parametrize(
    ("condition", "message"),
    [([1, 0] * 5, "select"), ([True], "10 rows"), (pc.field("lable") == 1, r"label \(int64\)"), ("x > 1", "mask")],
)
def test_a_wrong_condition_is_refused(labelled, condition, message):
    with refused(ValueError, message):
        labelled.where(condition)


def test_a_view_holds_only_its_ids_and_keeps_its_snapshot(labelled):
    view = labelled.select([80, 20])
    labelled.update([20, 90], {"label": [7, 8], "note": "checked"})
    labelled.delete([80])
    labelled.prune()
    assert view.index == pa.table({"id": [80, 20], "label": [2, 2]})
    assert_same(view.read([20, 80]), random_images(10)[[2, 8]])
    assert 30 not in view
    with refused(KeyError, "30 is not in this view"):
        view[30]
    with refused(PermissionError, "Views are read-only"):
        view.delete([20])
    with refused(ValueError, "20 is repeated"):
        labelled.select([20, 20])
    assert labelled.where(pc.field("note").is_valid()).index["label"].to_pylist() == [7, 8]


def test_deleting_everything_keeps_the_columns(labelled, tmp_path):
    labelled.delete(labelled.ids)
    with ImageStore.open(tmp_path / "store") as empty:
        assert empty.index.column_names == ["id", "label"]
        assert len(empty.column("label")) == len(empty) == 0
        with refused(KeyError, r"no column 'x'.*\['id', 'label'\]"):
            empty.column("x")
