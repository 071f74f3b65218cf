"""`split`, `stats` and `duplicates`."""

import statistics
import sys
from fractions import Fraction

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from imagestore import ImageStore, ImageStoreError
from imagestore._format.field import DTYPES
from tests.kinds import random_images


def dots(count):
    return np.zeros((count, 1, 5), np.uint8)


def ids_of(parts):
    return [part.ids.tolist() for part in parts]


@pytest.mark.parametrize("name", [int, "scan-{:06}.png".format], ids=["ints", "strings"])
def test_a_row_keeps_its_part_whatever_happens_to_the_others(name, new_store, monkeypatch):
    monkeypatch.setattr("imagestore._ops.split._ROWS_PER_BATCH", 999)
    ids, fractions = list(map(name, range(20_000))), [0.7, 0.2, 0.1]
    store = new_store()
    store.append(dots(10_000), ids[:10_000])
    before = store.split(fractions)
    assert sorted(id_ for part in before for id_ in part) == ids[:10_000]
    assert [len(part) / 10_000 for part in before] == pytest.approx(fractions, abs=0.015)
    store.append(dots(10_000), ids[10_000:])
    store.delete(ids[:100])
    kept = set(ids[100:10_000])
    for old, new, backwards in zip(
        *map(ids_of, (before, store.split(fractions), store.select(ids[:99:-1]).split(fractions))), strict=True
    ):
        assert set(old) & kept == set(new) & kept
        assert backwards == new[::-1]


def test_the_hash_never_changes(new_store):
    store = new_store()
    store.append(dots(12), columns={"name": list("abcdefghijkl")})
    assert ids_of(store.split([0.5, 0.5]))[0] == [1, 4, 5, 6, 7, 11]
    assert ids_of(store.split([0.5, 0.5], by="name", seed=2**64 - 1))[0] == [1, 2, 4, 7, 9, 10]


def test_seeds_split_independently(new_store):
    store = new_store()
    store.append(dots(10_000))
    first, second = (set(store.split([0.5, 0.5], seed=seed)[0]) for seed in (0, 1))
    assert len(first & second) == pytest.approx(2500, abs=150)


def test_groups_stay_together_whatever_their_type(new_store):
    groups = np.arange(3000) % 300 - 150
    columns = {
        "int64": groups,
        "int16": groups.astype(np.int16),
        "float": np.where(np.arange(3000) == 150, -0.0, groups).astype(np.float32),
        "time": groups.astype("datetime64[s]"),
        "fraction": groups / 7,
        "text": list(map(str, groups)),
        "bytes": [str(group).encode() for group in groups],
    }
    store = new_store()
    store.append(dots(3000), columns=columns)
    parts = {name: ids_of(store.split([0.5, 0.5], by=name)) for name in columns}
    for left, right in parts.values():
        assert not set(groups[left]) & set(groups[right]) and 1200 < len(left) < 1800
    assert parts["int64"] == parts["int16"] == parts["float"] and parts["text"] == parts["bytes"]


def test_splitting_a_part_again_needs_another_seed(new_store):
    store = new_store()
    store.append(dots(5000), columns={"site": np.arange(5000) % 2 == 0})
    for part in store.split([0.8, 0.2]):
        with pytest.raises(ImageStoreError, match="another seed"):
            part.split([0.5, 0.5])
        assert len(part.split([0.5, 0.5], seed=1)[0]) / len(part) == pytest.approx(0.5, abs=0.05)
    assert sum(map(len, store.split([0.5, 0.5], by="site"))) == 5000  # Two groups may lie close by chance.


def test_split_explains_what_it_cannot_do(new_store):
    store = new_store()
    assert ids_of(store.split([0.5, 0.5])) == [[], []]
    store.append(dots(2), columns={"gap": [1, None], "nan": [np.nan, 1], "box": [[1, 2], [3, 4]]})
    assert ids_of(store.split([0, 1, 0])) == [[], [0, 1], []]
    for fractions in (0.8, [80, 20], [0.5, 0.4], [1.5, -0.5], [], [np.nan, 1], {"a": 1}, ["1"], [[1], 0]):
        with pytest.raises(ImageStoreError, match="add up to 1"):
            store.split(fractions)
    for options, message in [
        ({"by": "gap"}, "Id 1 .* no value in 'gap'"),
        ({"by": "nan"}, "Id 0 .* no value in 'nan'"),
        ({"by": "box"}, "holds vectors"),
        ({"by": "other"}, "no column 'other'"),
        ({"by": ["gap", "nan"]}, r"no column \['gap', 'nan'\]"),
        *(({"seed": seed}, "seed must be") for seed in (-1, 1.0, None, True, 2**64)),
    ]:
        with pytest.raises(ImageStoreError, match=message):
            store.split([0.5, 0.5], **options)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("imagestore._ops.stats._PIXELS_PER_BLOCK", 50)


def assert_stats_are_exact(stats, pixels):
    """Against exact arithmetic, which NumPy's own mean and std are not."""
    for channel, values in enumerate(pixels.T):
        finite = [Fraction(value) for value in values[np.isfinite(values)].tolist()]
        std = statistics.pstdev(finite)
        assert stats.std[channel] == pytest.approx(std, rel=1e-12, abs=0)
        assert stats.mean[channel] == pytest.approx(float(statistics.mean(finite)), rel=1e-15, abs=1e-13 * std)
        assert (stats.min[channel].item(), stats.max[channel].item()) == (min(finite), max(finite))
        assert (stats.count[channel], stats.nonfinite[channel]) == (len(finite), len(values) - len(finite))


def test_stats_of_every_kind_and_of_views(kind, new_store):
    images = kind.images(4, (2,))
    store = new_store(**kind.options((2,)))
    store.append(images, fields={"mask": [image[..., 0] > 9 for image in images]})
    view, pixels = store.select([3, 1]), np.concatenate([images[row].reshape(-1, 2) for row in (3, 1)])
    assert_stats_are_exact(view.stats(), pixels)
    assert_stats_are_exact(view.field("mask").stats(), pixels[:, :1] > 9)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("dtype", DTYPES)
def test_stats_of_every_dtype(dtype, new_store):
    images = random_images(3, (7, 8, 3), dtype)
    store = new_store()
    store.append(images)
    if images.dtype.kind == "c":
        with pytest.raises(ImageStoreError, match=r"np\.abs"):
            store.stats()
    else:
        assert_stats_are_exact(store.stats(), images.reshape(-1, 3))
        assert store.stats().min.dtype == dtype


NOISE = np.random.default_rng(0).normal(size=300)
HARD = {
    "a large offset": 1e12 + NOISE,
    "a large offset in float32": (1e6 + NOISE).astype(np.float32),
    "a large offset in int64": 2**62 + np.arange(300) % 7,
    "squares that overflow": np.sign(NOISE) * sys.float_info.max,
    "squares that vanish": NOISE * 1e-300,
    "subnormal": np.arange(300) % 2 * 1e-320,
    "the ends of float16": (np.sign(NOISE) * 65504).astype(np.float16),
    "constant": np.full(300, 0.1),
    "scales far apart": NOISE * np.repeat([1e-200, 1, 1e200], 100),
    "inf and NaN": np.concatenate([[np.nan] * 60, NOISE[:100], [np.inf, -np.inf], NOISE[:137], [np.inf]]),
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("values", HARD.values(), ids=HARD)
def test_stats_where_plain_sums_go_wrong(values, new_store):
    store = new_store()
    store.append(values.reshape(3, 10, 10))
    assert_stats_are_exact(store.stats(), values[:, None])


def test_stats_of_no_values_are_nan(new_store):
    store = new_store()
    store.append(np.broadcast_to([np.nan, 2.0], (1, 5, 5, 2)), fields={"mask": dots(1)})
    stats = store.stats()
    np.testing.assert_equal([stats.mean, stats.min, stats.max], [[np.nan, 2]] * 3)
    np.testing.assert_equal([stats.std, stats.count, stats.nonfinite], [[np.nan, 0], [0, 25], [25, 0]])
    stats = store.field("mask").select([]).stats()
    np.testing.assert_equal([stats.mean, stats.max, stats.count], [[np.nan], [np.nan], [0]])


def pairs(table):
    return list(zip(table["id"].to_pylist(), table["same_as"].to_pylist(), strict=True))


def test_duplicates_name_the_first_of_each_and_can_be_deleted(kind, new_store):
    images = kind.images(4, (3,))
    store = new_store(**kind.options((3,)))
    assert pairs(store.duplicates()) == []
    store.append([images[row] for row in (0, 1, 2, 1, 3, 0, 1)], list("abcdefg"))
    assert pairs(store.duplicates()) == [("d", "b"), ("f", "a"), ("g", "b")]
    assert pairs(store.select(list("gacb")).duplicates()) == [("b", "g")]
    store.delete(store.duplicates()["id"])
    assert list(store) == list("abce")
    assert store.duplicates().schema.types == [pa.large_string()] * 2 and not len(store.duplicates())


def test_a_shared_checksum_is_not_enough(new_store):
    # Bytes followed by their own CRC32C always have the same CRC32C.
    data = [bytes([number]) * 12 for number in (1, 2, 3, 2, 3, 1)]
    images = np.array([np.frombuffer(each + google_crc32c.value(each).to_bytes(4, "little"), "u1") for each in data])
    assert len(set(map(google_crc32c.value, images))) == 1
    store = new_store()
    store.append(images.reshape(6, 2, 8))
    assert pairs(store.duplicates()) == [(3, 1), (4, 2), (5, 0)]


def test_duplicates_go_by_size_and_bytes_in_the_field_shown(new_store):
    wide, nan = np.zeros((2, 6)), np.full((2, 6), np.nan)
    store = new_store()
    store.append([wide, wide.T, -wide, nan, nan], fields={"mask": dots(5)}, columns={"keep": [0, 1, 1, 0, 0]})
    assert pairs(store.duplicates()) == [(4, 3)]
    assert pairs(store.where(pc.field("keep") == 1).field("mask").duplicates()) == [(2, 1)]


def test_a_plain_file_is_curated_in_place(tmp_path):
    images = random_images(3)[[0, 1, 0, 2]]
    np.save(tmp_path / "plain.npy", images)
    with ImageStore.open(tmp_path / "plain.npy") as store:
        assert pairs(store.duplicates()) == [(2, 0)]
        assert_stats_are_exact(store.stats(), images.reshape(-1, 1))
        assert sum(map(len, store.split([0.5, 0.5]))) == 4


@pytest.mark.parametrize("call", ["split", "stats", "duplicates"])
def test_no_python_call_is_made_per_image(call, new_store):
    store = new_store()
    store.append(dots(20_000), list(map(str, range(20_000))))
    arguments, calls = [[0.5, 0.5]] if call == "split" else [], []
    getattr(store, call)(*arguments)  # This imports what it needs.
    sys.setprofile(lambda *_: calls.append(None))
    try:
        getattr(store, call)(*arguments)
    finally:
        sys.setprofile(None)
    assert 0 < len(calls) < len(store)  # A call for each image would be two events for each.
