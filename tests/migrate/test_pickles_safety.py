"""Damaged and hostile pickles are refused with their cause, and none of their code runs."""

import datetime
import io
import os
import pickle
import random
import struct

import numpy as np
import pytest
from PIL import Image

from imagestore._base.errors import SourceError
from imagestore._migrate.decode.pickles import load_pickles, looks_like_pickle
from imagestore._migrate.decode.pickles.tensors import LEGACY_MAGIC
from tests.migrate.helpers import pixels
from tests.migrate.pickles_support import PROTOCOLS, A, assert_same, caller, load, load_all, objects, round_trip

pytestmark = pytest.mark.own_code

RECONSTRUCT, _, _ = A.__reduce__()
FROM_BUFFER = A.__reduce_ex__(5)[0]


class Call:
    """Pickles as `function(*arguments)`, and then sets the state if there is one."""

    def __init__(self, function, *arguments, state=None):
        self.parts = (function, arguments, state)

    def __reduce__(self):
        return self.parts


def array(*state):
    return Call(RECONSTRUCT, np.ndarray, (0,), b"b", state=(1, *state))


def dtype(code, flags=0):
    return Call(np.dtype, code, False, True, state=(3, "|", None, None, None, -1, -1, flags))


def doubled(kind, times):
    value = kind()
    for _ in range(times):
        value = kind((value, value))
    return value


def test_no_code_runs_without_trust(tmp_path):
    folder = tmp_path / "made"
    call = pickle.dumps(Call(os.mkdir, str(folder)), 2)
    legacy = b"".join(pickle.dumps(part, 2) for part in (LEGACY_MAGIC, 1001, {})) + call
    path = pickle.dumps(str(folder), 2)[2:-1]
    for data in (
        call,
        b"(" + path + b"ios\nmkdir\n.",
        b"(cos\nmkdir\n" + path + b"o.",
        legacy,
        *(b"ctorch.storage\n_load_from_bytes\n" + pickle.dumps((inner,), 3)[2:-1] + b"R." for inner in (call, legacy)),
    ):
        with pytest.raises(SourceError, match=r"mkdir.*--trust"):
            load(data)
    assert not folder.exists()
    load(call, trust=True)
    assert folder.exists()


HOSTILE = {
    "eval": (b"cbuiltins\neval\n(V1\ntR.", "builtins.eval"),
    "getattr": (b"cbuiltins\ngetattr\n(cnumpy\nndarray\nVtofile\ntR.", "builtins.getattr"),
    "dotted name": (b"\x80\x04\x8c\x05numpy\x8c\x0cndarray.dump\x93.", "numpy.ndarray.dump"),
    "other pandas function": (b"cpandas\nread_pickle\n(Vx\ntR.", "pandas.read_pickle"),
    "ndarray on a buffer": (Call(np.ndarray, (1,), "O", b"A" * 8), "numpy.ndarray"),
    "memmap of a path": (Call(np.memmap, "x", "u1", "w+"), "numpy.memmap"),
    "objects from bytes": (array((1,), dtype("O8"), False, b"A" * 8), "where a list belongs"),
    "objects from a buffer": (
        Call(FROM_BUFFER, b"A" * 8, dtype("O8"), (1,), "C"),
        "cannot be read from bytes",
    ),
    "too few objects": (array((9,), dtype("O8", 63), False, [1]), "has 1 items"),
    "too few bytes": (array((10**6, 10**6), dtype("u1"), False, b"A"), "has 1 bytes"),
    "negative shape": (array((-1,), dtype("u1"), False, b"A"), "no valid shape"),
    "endless empty rows": (array((10**15, 0), dtype("u1"), False, b""), "expand"),
    "endless empty strings": (array((10**15,), dtype("S0"), False, b""), "expand"),
    "state twice": (pickle.dumps(A, 2)[:-1] + b"Nb.", "tries to alter"),
    "state on a function": (b"c_codecs\nencode\n}b.", "tries to alter"),
    "items in an array": (pickle.dumps(A, 2)[:-1] + b"K\0K\0s.", "as if it were a dict"),
    "array without state": (Call(RECONSTRUCT, np.ndarray, (10**12,), b"b"), "never gets its contents"),
    "another codec": (b"c_codecs\nencode\n(Vx\nVbz2\ntR.", "codec"),
    "bytearray of a size": (Call(bytearray, 10**11), "bytes from a int"),
    "huge range": (range(10**12), "expand"),
    "impossible date": (Call(datetime.date, b"\x07\xe4\x02\x63"), "day"),
    "huge image": (
        Call(Image.Image, state=[{}, "RGB", (10**5, 10**5), None, b"abc"]),
        "do not match its size",
    ),
    "huge block": (b"\x80\x04\x8e" + struct.pack("<Q", 1 << 62) + b"x.", "does not fit in memory"),
    "huge integer": (b"\x80\x02\x8b\xff\xff\xff\x7f.", "integer of"),
    "deep list": (b"]" * 50_000 + b"a" * 49_999 + b".", "levels deep"),
    "deep key": (b"})" + b"\x85" * 200_000 + b"Ns.", "key of over"),
    "doubling key": (b"})" + b"2\x86" * 90 + b"Ns.", "key of over"),
    "doubling set member": (Call(set, [doubled(tuple, 90)]), "key of over"),
    "doubling list": (doubled(list, 90), "expand"),
    "doubling dtype code": (Call(np.dtype, doubled(tuple, 90)), "where a str belongs"),
    "one array a million times": (
        b"(" + pickle.dumps(pixels(10**6), 3)[2:-1] + b"2" * 10**4 + b"l.",
        "expand",
    ),
    "list within itself": (b"]2a.", "contains itself"),
    "undefined object": (b"h\x05.", "never defines"),
    "outside data": (b"NQ.", "kept outside"),
    "out-of-band buffer": (b"\x80\x05\x97.", "out-of-band"),
    "future protocol": (b"\x80\x09N.", "unknown protocol 9"),
    "empty": (b"", "empty"),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_hostile_pickles_are_refused(kind):
    value, cause = HOSTILE[kind]
    with pytest.raises(SourceError, match=cause):
        load(value if isinstance(value, bytes) else pickle.dumps(value, 4))


def test_a_dtypes_flags_are_not_believed():
    assert_same(round_trip(array((2,), dtype("u1", 63), False, b"ab")), np.array([97, 98], "u1"))


def test_a_huge_memo_index_costs_nothing():
    assert load(b"K\x07r\xff\xff\xff\xff0j\xff\xff\xff\xff.") == 7


def test_a_deep_chain_of_object_arrays_is_refused():
    opening = b"h\x01h\x02)N\x87R(K\x01K\x01\x85h\x03\x89]"
    names = b"cnumpy.core.multiarray\n_reconstruct\nq\x010cnumpy\nndarray\nq\x020"
    kind = b"cnumpy\ndtype\n(VO8\ntR(K\x03V|\nNNNK\0K\0K\0tbq\x030"
    assert load(names + kind + opening * 2 + b"K\x07" + b"atb" * 2 + b".")[0][0] == 7
    with pytest.raises(SourceError, match="levels deep"):
        load(names + kind + opening * 5_000 + b"N" + b"atb" * 5_000 + b".")


def test_what_people_really_share_and_nest_is_within_the_limits():
    image, nested = pixels(300, 300), []
    for _ in range(90):
        nested = [nested]
    assert len(round_trip([[image] * 5_000, nested])[0]) == 5_000


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.slow
def test_truncation_is_never_taken_for_the_end(protocol):
    first = pickle.dumps(A[0], protocol)
    data = pickle.dumps({"é": [pixels(17, 17), pixels(17, 17)], "n": [1, 2, 300, 70_000, 0.5]}, protocol)
    for end in range(1, len(data)):
        dumps = load_pickles(io.BytesIO(first + data[:end]), caller())
        assert_same(next(dumps), A[0])
        with pytest.raises(SourceError, match="truncated"):
            next(dumps)


@pytest.mark.parametrize("tail", [b"\0" * 9, b"garbage", b"\n\n\nx"])
def test_trailing_garbage(tail):
    with pytest.raises(SourceError, match="followed at byte"):
        load_all(pickle.dumps(A) + tail)


def mutated(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 5])):
        at, other = generator.randrange(len(data)), generator.randrange(len(data))
        change = generator.randrange(4)
        if change == 0:
            data[at] = generator.randrange(256)
        elif change == 1:
            data[at] = (data[at] + generator.choice([1, -1])) % 256
        elif change == 2:
            data[at:at] = data[other : other + generator.randrange(12)]
        else:
            del data[at + 1 : at + generator.randrange(12)]
    return bytes(data)


@pytest.mark.slow
def test_fuzzed_pickles_load_or_are_refused():
    value = {
        "arrays": [A[0, 0], A[0, 0].T, objects(A[0, 0, 0], "a"), np.float32(1)],
        "records": np.array([(1, "a")], [("a", "M8[s]"), ("b", "O")]),
        "other": [Image.new("P", (2, 2)), {1, (2, 3)}, datetime.datetime(2020, 1, 1), bytearray(b"a")],
    }
    seeds, generator = [pickle.dumps(value, protocol) * 2 for protocol in PROTOCOLS], random.Random(0)
    refused = 0
    for _ in range(3_000):
        data = mutated(generator.choice(seeds), generator)
        looks_like_pickle(data[:512])
        try:
            load_all(data)
        except SourceError:
            refused += 1
    assert 1_500 < refused < 3_000
