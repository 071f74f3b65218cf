"""Pixels in the cells of Parquet and CSV tables, and the limit on what a Parquet file expands to."""

import gzip
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from imagestore import ImageStoreError
from imagestore._migrate.common import limits
from imagestore._migrate.decode.containers import pixel_csv
from tests.migrate.helpers import Y, assert_holds, column, encode, pixels, run, write

IMAGES = pixels(6, 4, 5)
ROWS = IMAGES.reshape(6, 20)
NAMES = [f"pixel{number}" for number in range(20)]


def csv(header, rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in [*([header] if header else []), *rows])


WIDE = csv(["label", *NAMES], [[y, *row] for y, row in zip(Y, ROWS, strict=True)])
CSVS = {
    "wide": WIDE.encode(),
    "compressed": gzip.compress(WIDE.encode()),
    "as Excel saves it": ("sep=;\nDigits\n\n" + WIDE.replace(",", ";")).replace("\n", ";\r\n").encode("utf-8-sig"),
    "utf-16": WIDE.replace(",", "\t").encode("utf-16"),
    "spaces": WIDE.replace(",", "  ").encode(),
    "numbered by pandas": csv([*range(20), "label"], np.c_[ROWS, Y]).encode(),
    "rows by columns": csv(["label", *(f"{y}x{x}" for y in range(4) for x in range(5))], np.c_[Y, ROWS]).encode(),
    "one cell": csv(["label", "pixels"], [[y, " ".join(map(str, r))] for y, r in zip(Y, ROWS, strict=True)]).encode(),
    "a list": csv(["label", "x"], [[y, f'"{r.tolist()}"'] for y, r in zip(Y, IMAGES, strict=True)]).encode(),
}


@pytest.mark.parametrize("name", CSVS)
def test_pixels_in_a_csv(name, migrate, tmp_path, monkeypatch):
    monkeypatch.setattr(pixel_csv, "_CHARACTERS_PER_READ", 400)
    store = migrate(write(tmp_path / "f", CSVS[name]), shape="4x5")
    assert_holds(store, IMAGES)
    assert (store.index.column_names[3:], column(store, "label"), column(store, "key")) == (["label"], Y, [*range(6)])
    assert run("verify", tmp_path / "store.zarr", "--against", tmp_path / "f", "--strict")[0] == 0


@pytest.mark.parametrize(("last", "dtype"), [(255, "u1"), (256, "u2"), (-1, "i8"), (0.1, "f8")])
def test_the_whole_csv_decides_the_types(last, dtype, migrate, tmp_path, monkeypatch):
    monkeypatch.setattr(pixel_csv, "_CHARACTERS_PER_READ", 1)
    text = csv(["a", "b", "name"], [[1, 2, "x"], [3, 4, "7"], [5, last, "007"]])
    store = migrate(write(tmp_path / "f", text.encode()), shape="1x2")
    assert_holds(store, np.array([[[1, 2]], [[3, 4]], [[5, last]]], dtype))
    assert column(store, "name") == ["x", "7", "007"]


@pytest.mark.parametrize(("cell", "delimiter"), [('"1,200"', ","), ("1,200", "\t"), ("1.200", ";")])
def test_a_pixel_that_may_have_a_thousands_separator_is_refused(cell, delimiter, migrate, tmp_path):
    text = csv(["a", "b"], [[1, 2], [999, cell]], delimiter)
    with pytest.raises(ImageStoreError, match="could be a decimal or a thousand"):
        migrate(write(tmp_path / "f", text.encode()), shape="1x2")
    store = migrate(write(tmp_path / "g", text.replace("200", "25").encode()), "other", shape="1x2")
    assert_holds(store, np.array([[[1, 2]], [[999, 1.25]]]))


@pytest.mark.parametrize(("table", "advice", "label"), [(np.c_[Y, ROWS], "follow", 1), (np.c_[ROWS, Y], "before", 21)])
def test_without_a_header_the_user_says_where_the_pixels_are(table, advice, label, migrate, tmp_path):
    path = write(tmp_path / "f", csv(None, table).encode())
    with pytest.raises(ImageStoreError, match="--shape"):
        migrate(path)
    with pytest.raises(ImageStoreError, match=r"21 numeric columns.*a wrong choice shifts") as error:
        migrate(path, shape="4x5")
    (images,) = re.findall(f"{advice} 'column_{label}', pass --images \"(.*?)\"", str(error.value))
    store = migrate(path, shape="4x5", images=images)
    assert_holds(store, IMAGES)
    assert column(store, f"column_{label}") == Y


def test_each_series_that_could_be_the_pixels_is_offered(migrate):
    table = pa.table({"mask0": [0], "mask1": [1], "pixel0": [7], "pixel1": [8]})
    with pytest.raises(ImageStoreError, match='--images "mask0:mask1" or --images "pixel0:pixel1"'):
        migrate(table, shape="1x2")


@pytest.mark.parametrize(
    ("line", "message"),
    [("1," * 20, "19 pixel values in line 8"), ("1," * 20 + "x", "'x' in line 8"), ("1," * 22, "22 cells in line 8")],
)
def test_a_bad_row_is_named(line, message, migrate, tmp_path):
    with pytest.raises(ImageStoreError, match=message):
        migrate(write(tmp_path / "f", (WIDE + line).encode()), shape="4x5")


@pytest.mark.parametrize("names", [NAMES, sorted(NAMES)])
@pytest.mark.parametrize("options", [{}, {"images": "pixel*"}])
@pytest.mark.parametrize("rows_per_group", [1, 6])
def test_pixel_columns_in_parquet(names, options, rows_per_group, migrate, tmp_path):
    table = pa.table({"label": Y, **{name: ROWS[:, NAMES.index(name)] for name in names}, "weight": [0.5] * 6})
    pq.write_table(table, tmp_path / "f", row_group_size=rows_per_group)
    with pytest.raises(ImageStoreError, match="--shape"):
        migrate(tmp_path / "f")
    store = migrate(tmp_path / "f", shape="4x5", **options)
    assert_holds(store, IMAGES)
    assert (column(store, "label"), column(store, "weight")) == (Y, [0.5] * 6)


def test_a_header_that_could_be_an_image_is_reported(migrate, tmp_path, caplog):
    assert_holds(migrate(write(tmp_path / "f", csv(range(20), ROWS).encode()), shape="4x5"), IMAGES)
    assert "taken for a header" in caplog.text


@pytest.mark.parametrize("delimiter", [",", " "])
def test_a_word_among_the_labels_does_not_make_a_header(delimiter, migrate, tmp_path):
    images = IMAGES // 32
    rows = [[label, delimiter.join(map(str, image.flat))] for label, image in zip("A7B123", images, strict=True)]
    store = migrate(write(tmp_path / "f", csv(None, rows).encode()), shape="4x5")
    assert_holds(store, images)
    assert column(store, "column_1") == list("A7B123")


@pytest.mark.parametrize(("names", "is_reported"), [(range(1, 21), False), (range(400, 600, 10), True)])
def test_a_header_of_numbers_is_reported_unless_it_counts(names, is_reported, migrate, tmp_path, caplog):
    labels = Y if is_reported else list("abcdef")
    rows = [[label, *row] for label, row in zip(labels, ROWS, strict=True)]
    store = migrate(write(tmp_path / "f", csv(["label", *names], rows).encode()), shape="4x5")
    assert_holds(store, IMAGES)
    assert (column(store, "label"), "taken for a header" in caplog.text) == (labels, is_reported)


def test_a_header_may_count_each_channel_from_0(migrate, tmp_path, caplog):
    text = csv(["label", *range(10), *range(10)], np.c_[Y, ROWS])
    store = migrate(write(tmp_path / "f", text.encode()), shape="4x5")
    assert_holds(store, IMAGES)
    assert column(store, "label") == Y and "taken for a header" in caplog.text


def test_cells_that_become_one_number_are_reported(migrate, tmp_path, caplog):
    text = csv(["p0", "p1", "code"], [[1, 2, "250.1"], [3, 4, "250.10"]])
    migrate(write(tmp_path / "f", text.encode()), shape="1x2")
    assert "the spelling of cells such as '250.1' and '250.10'" in caplog.text


def test_a_label_does_not_stand_in_for_a_missing_pixel(migrate, tmp_path):
    write(tmp_path / "f", csv(["label", *NAMES[:19]], np.c_[Y, ROWS[:, :19]]).encode())
    with pytest.raises(ImageStoreError, match=r'19 numeric columns from .*--images "label:pixel18"'):
        migrate(tmp_path / "f", shape="4x5")
    assert migrate(tmp_path / "f", shape="4x5", images="label:pixel18")[0][0, 0] == Y[0]
    table = pa.table({"label": [1, 2], "p0": [3, 4], "p1": [5, 6], "p2": [7, None]})
    pq.write_table(table, tmp_path / "g", row_group_size=1)
    _, said = run("migrate", tmp_path / "g", tmp_path / "gap", "--shape", "1x3")
    assert "2 numeric columns from 'p0' to 'p1'" in said and "Everything was taken" not in said


def test_any_numeric_table_gives_rows(migrate):
    table = pa.table({"id": [7, 8], "length": [0.5, 1.5], "legs": [4, 2], "kind": ["cat", "hen"], "target": [0, 1]})
    store = migrate(table, shape="1x2")
    assert_holds(store, np.array([[[0.5, 4]], [[1.5, 2]]]))
    assert (column(store, "key"), column(store, "kind"), column(store, "target")) == ([7, 8], ["cat", "hen"], [0, 1])
    with pytest.raises(ImageStoreError, match="--shape 1x2"):
        migrate(table, "other", shape="3x3")
    with pytest.raises(ImageStoreError, match="missing value in its column 'b'"):
        migrate(pa.table({"a": [1, 2], "b": [3, None]}), "gap", shape="1x2")


def test_one_row_of_a_column_of_images_is_a_row(migrate):
    store = migrate(pa.table({"x": ROWS[:1].tolist(), "name": ["a"]}), shape="1x20")
    assert (store[0].tolist(), column(store, "name")) == (ROWS[:1].tolist(), ["a"])


def test_a_shape_leaves_other_tables_as_they_are(migrate, tmp_path):
    write(tmp_path / "in" / "README.md", b"# Digits\n\nThere are 6, of 4 by 5.\n")
    pq.write_table(pa.table({"x": ROWS.tolist(), "n": Y}), tmp_path / "in" / "X.parquet")
    pq.write_table(pa.table({"label": Y}), tmp_path / "in" / "y.parquet")
    store = migrate(tmp_path / "in", shape="4x5")
    assert (store[5].tolist(), column(store, "label")) == (IMAGES[5].tolist(), Y)


BLANK = encode(np.zeros((250, 400), "u1"), "BMP")
BOMBS = {
    "repeated files": (lambda: [BLANK] * 1000, {}),
    "repeated files in a struct": (lambda: [{"bytes": BLANK, "path": None}] * 1000, {}),
    "compressed files": (lambda: [BLANK] * 100, {"use_dictionary": False}),
    "runs of numbers": (lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((30, 250, 400), "u1")), {}),
}


@pytest.mark.parametrize("name", BOMBS)
@pytest.mark.slow
def test_the_limit_on_expansion_holds_for_parquet(name, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_MIN_EXPANDED_BYTES", 1 << 20)
    values, options = BOMBS[name]
    pq.write_table(pa.table({"image": values()}), tmp_path / "f", compression="zstd", **options)
    with pytest.raises(ImageStoreError, match=r"expands to more.*size\. Pass --trust"):
        run("migrate", tmp_path / "f", tmp_path / "store")
    assert not (tmp_path / "store").exists()
    assert run("migrate", tmp_path / "f", tmp_path / "store", "--trust", "--dry-run")[0] == 0
