"""Pickles of builtins, NumPy and Pillow come back as they were written."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import gc
import gzip
import io
import pathlib
import pickle
import types
import uuid
import weakref

import numpy as np
import pytest
from PIL import Image

from imagestore._base.errors import SourceError
from imagestore._migrate.decode.pickles import load_pickles, looks_like_pickle
from tests.kinds import TEXT
from tests.memory import traced
from tests.migrate.helpers import pixels
from tests.migrate.pickles_support import PROTOCOLS, A, assert_same, caller, load, load_all, objects, round_trip

UNCHANGED = {
    "numbers": [0, 1, 255, 256, -1, 2**31, -(2**70), 1.5, float("inf"), 1 + 2j, True, False, None],
    "runs of small numbers": list(range(256)) * 700,
    "strings": ["", "é\n\\'\"\r", "\ud800", "x" * 300, b"", b"\xff\n", b"\xfe" * 200_000, bytearray(b"\xff")],
    "containers": {(1, (2, "a")): [{1, 2}, frozenset({3})], "": ((), [], {}, (1, 2, 3, 4))},
    "dates": [
        datetime.datetime(2020, 12, 30, 1, 2, 3, 4),
        datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone(datetime.timedelta(hours=2))),
        datetime.date(2020, 1, 2),
        datetime.time(1, 2),
        datetime.timedelta(-1, 2),
        decimal.Decimal("1.50"),
    ],
    "orders": [A, np.asfortranarray(A), A.transpose(0, 3, 1, 2), A[::2, ::-1], A[:0], np.array(3)],
    "dtypes": [A.astype(code) for code in ("?", "i1", ">u2", "<u2", "i8", "f2", ">f4", "f8", "c8")],
    "text and time": [
        np.array(["a", "éb"]),
        np.array([b"a", b"bc"]),
        np.array(["a", "bé"], TEXT),
        np.array(["2020-01-01", "NaT"], "M8[5s]"),
        np.array([1], "m8[ns]"),
    ],
    "structured": [
        np.array([(1, A[0, 0], (2.0,))], [("a", ">i2"), ("b", "u1", (5, 3)), ("c", [("d", "f4")])]),
        np.array([(A[0], 1, A[0, 0, 0]), ("x", 2, 0)], [("a", "O"), ("b", "i4"), ("c", "u1", 3)]),
    ],
    "objects": [objects(A[0], A[1, :2], None, [1], objects("a")), objects(*"abcdef").reshape(2, 3).T],
    "scalars": [np.uint8(98), np.float32(1.5), np.True_, np.str_("é"), np.str_(""), np.datetime64("2020")],
    "shared": [A, A, {"again": A}],
    "many arrays": {i: pixels(20 + i % 3, 300, seed=i) for i in range(300)},
    "large arrays": [pixels(300, 300, seed=i) for i in range(4)] + [pixels(2, 3, 50, 300).astype("f4")] * 2,
    "later arrays in other orders": [pixels(30, 40), pixels(30, 40).T, pixels(9, 8, 7).transpose(1, 0, 2)],
}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("kind", UNCHANGED)
def test_values_come_back_unchanged(kind, protocol):
    data = pickle.dumps(UNCHANGED[kind], protocol)
    assert looks_like_pickle(data[:512])
    assert_same(load(data), UNCHANGED[kind])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_other_classes_become_plain(protocol, tmp_path):
    mapped = np.memmap(tmp_path / "a", "u1", "w+", shape=3)
    pairs = [
        (collections.OrderedDict(a=1), {"a": 1}),
        (collections.defaultdict(list, a=[1]), {"a": [1]}),
        (collections.Counter("aa"), {"a": 2}),
        (collections.deque([1, 2], 5), [1, 2]),
        (range(3), [0, 1, 2]),
        (argparse.Namespace(a=A), {"a": A}),
        (argparse.Namespace(), {}),
        (types.SimpleNamespace(a=1), {"a": 1}),
        (pathlib.PurePosixPath("/a/b.png"), "/a/b.png"),
        (pathlib.PureWindowsPath("c:/a/b.png"), "c:\\a\\b.png"),
        (uuid.UUID(int=5), str(uuid.UUID(int=5))),
        ((np.dtype("u1"), np.float32), ("uint8", "numpy.float32")),
        (A[0, 0].view(np.matrix), A[0, 0]),
        (mapped, np.zeros(3, "u1")),
        (np.rec.array([(1, 2.0)], "i4,f4"), np.array([(1, 2.0)], "i4,f4")),
    ]
    assert_same(round_trip([given for given, _ in pairs], protocol), [plain for _, plain in pairs])


def test_strings_of_numpy_2_load_on_any_numpy():
    data = (
        b"cnumpy._core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntVb\ntR(I1\n(I2\nt"
        b"cnumpy._core._internal\n_convert_to_stringdtype_kwargs\n(I1\ntRI00\n(Va\nVbc\nltb."
    )
    assert_same(load(data), np.array(["a", "bc"], TEXT))


def test_a_zone_that_is_pickled_by_name_keeps_its_offset():
    def noon(zone):
        return b"\x80\x03cdatetime\ndatetime\nC\n\x07\xe4\1\1\x0c\0\0\0\0\0cpytz\n_p\nV%s\n\x85R\x86R." % zone

    assert load(noon(b"Etc/GMT+5")).isoformat() == "2020-01-01T12:00:00-05:00"
    with pytest.raises(SourceError, match=r"'Mars/Olympus'.*tzdata"):
        load(noon(b"Mars/Olympus"))


def test_python_2_strings_are_latin1_also_with_crlf():
    data = b"(dp1\nS'png'\np2\nS'\\x89PNG\\r\\n'\np3\nsVn\np4\n(lp5\nI01\naL7L\nas."
    for variant in (data, data + b"\n", data.replace(b"\n", b"\r\n")):
        assert looks_like_pickle(variant)
        assert_same(load(variant), {"png": "\x89PNG\r\n", "n": [True, 7]})
    assert load(b"\x80\x02T\x00\x02\x00\x00" + b"\xff" * 512 + b".") == "\xff" * 512


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGB", "RGBA", "CMYK", "I", "I;16", "F"])
def test_pillow_modes(mode, protocol):
    image = Image.fromarray(pixels(21, 19, 3)).convert("L" if mode == "I;16" else "RGB").convert(mode)
    got = round_trip(image, protocol)
    assert (got.mode, got.size, got.getpalette()) == (mode, image.size, image.getpalette())
    assert got.tobytes() == image.tobytes()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "GIF", "BMP"])
def test_opened_pillow_images_keep_pixels_and_orientation(kind):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(A[0]).save(file, kind, dpi=(72, 72), **({"exif": exif} if kind == "JPEG" else {}))
    with Image.open(file) as image:
        got = round_trip(image)
        assert type(got) is Image.Image
        assert got.convert("RGB").tobytes() == image.convert("RGB").tobytes()
    assert got.getexif().get(0x0112) == (6 if kind == "JPEG" else None)


@dataclasses.dataclass
class Sample:
    image: object
    kind: type = np.float32


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_class_off_the_allowlist_needs_trust(protocol):
    with pytest.raises(SourceError, match=r"test_pickles\.Sample.*--trust"):
        round_trip([Sample(A)], protocol)
    masked = np.ma.masked_less(A, 9)
    sample, got = round_trip([Sample(collections.OrderedDict(a=A)), masked], protocol, trust=True)
    assert_same(vars(sample), {"image": {"a": A}, "kind": np.float32})
    assert_same([got.data, got.mask], [masked.data, masked.mask])


def test_a_trusted_class_that_is_missing_is_named():
    with pytest.raises(SourceError, match=r"no_such_module\.Thing.*cannot be imported"):
        load(b"cno_such_module\nThing\n)R.", trust=True)


def write(*picklers, protocol):
    """Each argument is the dumps of one Pickler."""
    file = io.BytesIO()
    for dumps in picklers:
        pickler = pickle.Pickler(file, protocol)
        for value in dumps:
            pickler.dump(value)
    return file.getvalue()


NAMES = ["cat", "dog", "bird"]
SEQUENCES = {
    "dicts": [{"image": pixels(6, 5, seed=i), "label": NAMES[i % 3]} for i in range(7)],
    "large": [(pixels(300, 300, seed=i), np.int64(i)) for i in range(4)],
    "no classes": [(bytes([i]) * 300, NAMES[i % 3]) for i in range(7)],
    "batches": [[{"png": bytes([i, j]), "label": NAMES[j]} for j in range(i)] for i in (1, 3, 2, 3)],
    "header": ["header", [A[0], A[1]], {"count": 2}, [A[2], A[3]]],
    "late sign": [["cat", "x"], ["dog", "y", "cat"], ("cat", "dog", "y")],
    "new dtypes": [A.astype(code) for code in ("u1", "f4", "u1", "f4", "i2")],
}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("kind", SEQUENCES)
def test_several_dumps_from_fresh_and_reused_picklers(kind, protocol):
    values = SEQUENCES[kind]
    for data in (write(*([value] for value in values), protocol=protocol), write(values, protocol=protocol)):
        assert_same(load_all(data), values)
        with gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(b"skip" + data, 1))) as stream:
            stream.read(4)
            assert_same(list(load_pickles(stream, caller())), values)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_picklers_that_take_turns(protocol):
    values = SEQUENCES["dicts"]
    picklers = [[{"count": 7}], values[:3], values[3:4], values[4:]]
    assert_same(load_all(write(*picklers, protocol=protocol)), [{"count": 7}, *values])
    dumps = ["header", {"count": 3}, *values[:3]]
    assert_same(load_all(write(dumps, dumps, protocol=protocol)), dumps * 2)


@pytest.mark.parametrize("protocol", [4, 5])
def test_ambiguous_dumps_are_refused(protocol):
    first, fresh, reused = ("cat", b"a"), ("dog", b"b", "dog"), ("dog", b"b", "cat")
    data = write([first, reused], protocol=protocol)
    assert data == write([first], [fresh], protocol=protocol)
    with pytest.raises(SourceError, match="one Pickler"):
        load_all(data)
    # A later dump settles it, either way.
    assert load_all(write([first], [fresh], [fresh], protocol=protocol)) == [first, fresh, fresh]
    assert load_all(write([first, reused, ("dog",)], protocol=protocol)) == [first, reused, ("dog",)]


@pytest.mark.parametrize(
    "values",
    [
        [[(bytes([i, j]), NAMES[(i + j) % 2]) for j in range(5)] for i in range(3)],
        [{"png": bytes([i, i]), "label": name, "folder": name} for i, name in enumerate(NAMES)],
        [A, ["cat", "dog", "cat", "dog"]],
    ],
)
def test_words_that_repeat_within_fresh_dumps_are_not_ambiguous(values):
    assert_same(load_all(write(*([value] for value in values), protocol=4)), values)


def peak_memory(data):
    with traced() as memory:
        collections.deque(load_pickles(io.BytesIO(data), caller()), maxlen=0)
    return memory.peak


@pytest.mark.parametrize("make", [lambda: pixels(300, 300), lambda: [{"png": bytes(45_000)} for _ in "ab"]])
@pytest.mark.slow
def test_fresh_dumps_do_not_pile_up(make):
    data = b"".join(pickle.dumps(make(), 4) for _ in range(100))
    assert peak_memory(data) < len(data) / 10


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.slow
def test_pixels_are_held_once(protocol):
    arrays = {i: pixels(300, 300) for i in range(50)}
    assert peak_memory(pickle.dumps(arrays, protocol)) < 1.2 * 50 * 300 * 300
    # Pillow's own memory is not traced, so this shows that the file's copy of the pixels is let go.
    images = [Image.fromarray(array) for array in arrays.values()]
    assert peak_memory(pickle.dumps(images, protocol)) < 0.2 * 50 * 300 * 300


def test_no_cycle_holds_the_pixels():
    gc.disable()
    try:
        dumps = load_pickles(io.BytesIO(pickle.dumps([pixels(300, 300), pixels(300, 300)]) * 2), caller())
        for _ in range(2):
            references = [weakref.ref(array) for array in next(dumps)]
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def one_sample(i):
    name = NAMES[i % 3] * (i % 5)
    return {
        "id": i**3 - 50,
        "name": name,
        "again": name if i % 2 else "other",
        "image": pixels(8, 9, 3, seed=i).transpose(2, 0, 1) if i % 7 else pixels(9, 8, 3),
        "extra": [np.uint8(i), np.float32(i), (i / 3, None if i % 4 else True)],
    }


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_files_of_one_sample_load_as_the_standard_library_loads_them(protocol):
    for i in range(120):
        data = pickle.dumps(one_sample(i), protocol)
        assert_same(load(data), pickle.loads(data))


@pytest.mark.parametrize(
    "head",
    [
        b"",
        b"\x80",
        b"id,label\n1,cat\n",
        b"cat,dog\n1,2\n",
        b"class\nname\nvalue\n",
        b"Image,Label\n" * 60,
        b"The quick brown fox. " * 30,
        b"Version 1\npath\n",
        b"(a note)\n",
        b"No. of images: 3",
        b"N.B. see above\n",
        b"Size\n1\n",
        b'{"a": 1}',
        b"version https://git-lfs.github.com/spec/v1\n",
        b"\x89PNG\r\n\x1a\n",
        b"GIF89a" + bytes(600),
        b"II*\0" + bytes(600),
        b"MM\0*" + bytes(600),
    ],
)
def test_other_files_do_not_look_like_pickles(head):
    assert not looks_like_pickle(head[:512])
