"""What pandas, PyTorch and joblib write is read without them."""

import collections
import io
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from imagestore._base.errors import SourceError
from imagestore._migrate.decode.pickles import ColumnDict, load_torch_zip, torch_folder
from tests.migrate.helpers import pixels
from tests.migrate.pickles_support import A, assert_same, caller, load, objects, round_trip


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_table_columns(pd, protocol, trust):
    days = np.array(["2020-01-01", "NaT", "2020-01-03"], "M8[us]")
    columns = {
        "image": (objects(A[0], A[1, :2], None),) * 2,
        "a": (np.array([1, 2, 3]),) * 2,
        "b": (np.array([1.0, np.nan, 3.0]),) * 2,
        "c": (np.array([4, 5, 6]),) * 2,
        "arrow text": (pd.array(["x", "a", None, "é"], "string[pyarrow]")[1:], objects("a", None, "é")),
        "python text": (pd.array(["a", None, "é"], "string[python]"), objects("a", None, "é")),
        "arrow bytes": (pd.array([b"a", None, b""], "binary[pyarrow]"), objects(b"a", None, b"")),
        "arrow int": (pd.array([1, 2, 3], "int16[pyarrow]"), np.array([1, 2, 3], "i2")),
        "arrow time": (pd.array(days, "timestamp[us][pyarrow]"), days),
        "category": (pd.Categorical(["b", None, "a"]), objects("b", None, "a")),
        "bins": (pd.cut([1, 5, 2], [0, 2, 9]), objects("(0, 2]", "(2, 9]", "(0, 2]")),
        "whole": (pd.array([1, 2, 3], "UInt8"), np.array([1, 2, 3], "u1")),
        "gaps": (pd.array([2**60 + 1, None, 3], "Int64"), objects(2**60 + 1, None, 3)),
        "flags": (pd.array([True, None, False], "boolean"), objects(True, None, False)),
        "floats": (pd.array([1, None, 3], "Float32"), np.array([1, np.nan, 3], "f4")),
        "time": (days, days),
        "zoned": (pd.DatetimeIndex(days, tz="UTC").tz_convert("Europe/Paris"), days),
        "stamps": (
            pd.Series([pd.Timestamp(days[0]), pd.NaT, pd.NA], dtype=object),
            objects(days[0], None, None),
        ),
    }
    table = pd.DataFrame({name: given for name, (given, _) in columns.items()})
    assert_same(round_trip(table, protocol, trust=trust), ColumnDict({name: got for name, (_, got) in columns.items()}))


def test_an_index_that_says_something_becomes_a_column(pd):
    a, b = np.array([7, 8, 9], np.int64), objects("x", "y", "z")
    table = pd.DataFrame({"a": a, "b": b})
    assert_same(round_trip(table.iloc[1:]), ColumnDict(a=a[1:], b=b[1:], index=np.array([1, 2], np.int64)))
    assert_same(round_trip(table.set_index("b")), ColumnDict(a=a, b=b))
    assert_same(round_trip(table.set_index(["b", "a"])), ColumnDict(b=b, a=a))
    assert_same(round_trip(table.set_index("b", drop=False)), ColumnDict(a=a, b=b, b_index=b))
    days = pd.date_range("2020-01-01", periods=3)
    assert_same(round_trip(table.set_index(days)), ColumnDict(a=a, b=b, index=days.to_numpy()))
    assert_same(round_trip([table["b"], pd.Index(a)]), [b, a])


def test_tables_that_are_refused(pd):
    with pytest.raises(SourceError, match="several columns named 'a'"):
        round_trip(pd.DataFrame([[1, 2]], columns=["a", "a"]))
    with pytest.raises(SourceError, match=r"period.*astype"):
        round_trip(pd.DataFrame({"a": pd.period_range("2020-01", periods=2, freq="M")}))


def saved(torch, value, form):
    if isinstance(form, int):
        return pickle.dumps(value, form)
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=form == "zip")
    return file.getvalue()


def load_saved(data):
    if not data.startswith(b"PK"):
        return load(data)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return load_torch_zip(archive, torch_folder(archive), caller(), claim=lambda name: None)


FORMS = ["zip", "legacy", 2, 4]


@pytest.mark.parametrize("form", FORMS)
def test_tensors(torch, form):
    large = pixels(3, 300, 300)
    base, marked = torch.from_numpy(A), torch.ones(2)
    marked.note = "an attribute"
    pairs = [
        (torch.from_numpy(large), large),
        (base[1:3, ::2].permute(0, 3, 1, 2), A[1:3, ::2].transpose(0, 3, 1, 2)),
        (base[0, 0, 0].expand(2, 3), np.stack([A[0, 0, 0]] * 2)),
        (base[:0], A[:0]),
        (torch.tensor(5), np.array(5)),
        (marked, np.ones(2, "f4")),
        (torch.nn.Parameter(base.float()), A.astype("f4")),
        *((torch.from_numpy(A.astype(code)), A.astype(code)) for code in ("?", "i2", "u2", "f2", "f8", "c8")),
        (torch.utils.data.TensorDataset(base, base[:, 0, 0, 0]), (A, A[:, 0, 0, 0])),
        (collections.OrderedDict(numpy=A, shape=base.shape), {"numpy": A, "shape": A.shape}),
    ]
    assert_same(load_saved(saved(torch, [given for given, _ in pairs], form)), [got for _, got in pairs])


@pytest.mark.parametrize("form", FORMS)
def test_tensors_that_are_refused(torch, form):
    with pytest.raises(SourceError, match=r"bfloat16.*float\(\)"):
        load_saved(saved(torch, torch.ones(2, dtype=torch.bfloat16), form))
    with pytest.raises(SourceError, match="conjugated"):
        load_saved(saved(torch, torch.ones(2, dtype=torch.complex64).conj(), form))
    with pytest.raises(SourceError, match=r"Linear|whole PyTorch model"):
        load_saved(saved(torch, torch.nn.Linear(1, 1), form))


def test_a_short_torch_file_is_truncated(torch):
    data = saved(torch, torch.from_numpy(A), "legacy")
    for end in range(1, len(data)):
        with pytest.raises(SourceError, match="truncated"):
            load(data[:end])


def rezipped(data, change):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            if (content := change(name.partition("/")[2], old.read(name))) is not None:
                new.writestr(name, content)
    return file.getvalue()


def test_the_members_of_a_torch_archive_are_checked(torch):
    data = saved(torch, torch.arange(6, dtype=torch.int16), "zip")
    with pytest.raises(SourceError, match="lacks the storage"):
        load_saved(rezipped(data, lambda name, content: None if name == "data/0" else content))
    with pytest.raises(SourceError, match="has 2 bytes instead of 12"):
        load_saved(rezipped(data, lambda name, content: content[:2] if name == "data/0" else content))
    for old, new in [
        (b"K\x06\x85", b"K\x07\x85"),
        (b"K\x01\x85", b"K\x02\x85"),
        (b"QK\x00", b"QJ\xff\xff\xff\xff"),
    ]:
        with pytest.raises(SourceError, match="outside its storage"):
            load_saved(rezipped(data, lambda name, content, old=old, new=new: content.replace(old, new)))
    swapped = load_saved(rezipped(data, lambda name, content: b"big" if name == "byteorder" else content))
    assert swapped.tolist() == [256 * i for i in range(6)]


def test_an_npz_is_no_torch_archive():
    file = io.BytesIO()
    np.savez(file, a=A)
    with zipfile.ZipFile(file) as archive:
        assert not torch_folder(archive)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_joblib(protocol):
    joblib, file = pytest.importorskip("joblib"), io.BytesIO()
    shared = pixels(3, 300, 300)
    value = {
        "a": shared,
        "f": np.asfortranarray(A),
        "r": objects(A[0], A[1, :2]),
        "b": A.astype(">u2"),
        "n": 3,
    }
    joblib.dump(value, file, protocol=protocol)
    assert_same(load(file.getvalue()), value)
    with pytest.raises(SourceError, match="truncated"):
        load(file.getvalue()[:200_000])


@pytest.mark.imports
def test_none_of_the_libraries_is_imported(pd, torch, tmp_path):
    table = pd.DataFrame({"a": pd.array(["x"], "string[pyarrow]"), "b": pd.array([1], "int8[pyarrow]")})
    (tmp_path / "a").write_bytes(pickle.dumps([table, torch.ones(1)]))
    program = (
        "import sys, types; from imagestore._migrate.decode.pickles import load_pickles\n"
        "caller = types.SimpleNamespace(trust=False, findings=None)\n"
        "print(len(next(load_pickles(open(sys.argv[1], 'rb'), caller))), {'pandas', 'torch'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", program, tmp_path / "a"], capture_output=True, text=True)
    assert result.stdout.strip() == "2 set()", result.stderr
