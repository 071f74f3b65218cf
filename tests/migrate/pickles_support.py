"""Loading from bytes, and a strict comparison of what comes back."""

import io
import pickle

import numpy as np

from imagestore._migrate.common.types import Findings
from imagestore._migrate.decode.containers.document import StreamContext
from imagestore._migrate.decode.pickles import load_pickles

A = (np.arange(360) * 7 % 256).astype("u1").reshape(4, 6, 5, 3)
PROTOCOLS = range(6)


def objects(*items):
    return np.fromiter(items, object, len(items))


def caller(trust=False):
    return StreamContext(Findings(), trust)


def load_all(data, **options):
    return list(load_pickles(io.BytesIO(data), caller(**options)))


def load(data, **options):
    (value,) = load_all(data, **options)
    return value


def round_trip(value, protocol=4, **options):
    return load(pickle.dumps(value, protocol), **options)


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert got.shape == expected.shape
        assert got.dtype == expected.dtype or got.dtype == expected.dtype.newbyteorder()
        if expected.dtype.hasobject:
            assert_same(got.tolist(), expected.tolist())
        else:
            assert got.astype(expected.dtype).tobytes() == expected.tobytes()
    else:
        assert got == expected or (got != got and expected != expected)
