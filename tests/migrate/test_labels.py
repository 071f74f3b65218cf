"""Labels from a sibling file or a CSV."""

import gzip
import lzma
import random

import numpy as np
import pytest

from imagestore import ImageStoreError
from imagestore._migrate.common.text import decode_text
from imagestore._migrate.common.types import Findings
from imagestore._migrate.label.spreadsheet import read_rows
from tests.migrate.helpers import A, Y, column, dump, encode, idx, run, write

CLEAN = "file,label,weight\n2.png,Möwe,2.5\n1.png,cat,0.5\n03.png,dog,\n"
CSVS = {
    "clean": CLEAN.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "european": CLEAN.replace(",", ";").replace(".5", ",5").encode("cp1252"),
    "declared": ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    "blank rows": ("\n,,\n" + CLEAN.replace("\n", "\n\n,,\n")).encode(),
    "blank columns": CLEAN.replace("\n", ",,\n").encode(),
    "title": ("Birds of 2020,,\n\n" + CLEAN).encode(),
    "grouped header": ("Image,,Measured\n" + CLEAN).encode(),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()).encode(),
    "stems": CLEAN.replace("03.png", "3").replace(".png", "").encode(),
    "windows paths": CLEAN.replace("\n2", "\nC:\\in\\2").replace("\n1", "\n.\\1").encode(),
    "repeated row": (CLEAN + "1.png,cat,0.5\n").encode(),
}


@pytest.fixture
def photos(tmp_path):
    for name, image in zip(["1.png", "2.png", "03.png"], A, strict=False):
        write(tmp_path / "in" / name, encode(image))
    return tmp_path / "in"


@pytest.mark.parametrize("name", CSVS)
def test_a_csv_as_spreadsheets_save_it_reads_like_a_clean_one(name, photos, migrate):
    store = migrate(photos, labels=write(photos / "labels.csv", CSVS[name]))
    assert store.index.column_names == ["id", "source", "key", "label", "weight"]
    assert (column(store, "label"), column(store, "weight")) == (["cat", "Möwe", "dog"], [0.5, 2.5, None])


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_a_compressed_csv(compress, photos, migrate):
    labels = write(photos / "labels.csv.z", compress(CLEAN.encode()))
    assert column(migrate(photos, labels=labels), "label") == ["cat", "Möwe", "dog"]
    assert run("verify", photos.parent / "store.zarr", "--against", photos)[0] == 0


@pytest.mark.parametrize(
    "text", ["2.png,7\n03.png,8\n1.png,6\n", "2.png 7\n03.png 8\n1.png 6", "6\n7\n8", "label\n6\n7\n8"]
)
def test_without_a_header_or_without_names(text, photos, migrate, tmp_path):
    assert column(migrate(photos, labels=write(tmp_path / "l.txt", text.encode())), "label") == [6, 7, 8]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label\n1\n2\n", "2 labels for 3 images"),
        ("6\n7\n8\n9\n", "4 labels for 3 images"),
        ("file,label\na.png,1\nb.png,2\nc.png,3\n", "no image has that name"),
        ("id,label\nP2,1\nP1,2\nP3,3\n", "'P2' in its column 'id'.*such as '1.png'"),
        ("image_id,label\n1002,1\n1001,2\n1007,3\n", "1002 in its column 'image_id'.*such as '1.png'"),
        ("P2,1\nP1,2\nP3,3\n", "'P2' in its column 'column_1'"),
        ("file,label\n1.png,1\n1.png,2\n", "two different rows for 1.png"),
        ("file,label\n1.png,a\n2.png,b,c\n03.png,d\n", "line 3"),
        ('file,label\n1.png,"a\n2.png,b\n', "never closed"),
        ("file;n\n1.png;1,234\n", "decimal or a thousand"),
        ("file;n\n1.png;1.200\n2.png;7\n", "'1.200' under 'n'.*decimal or a thousand"),
    ],
)
def test_labels_that_do_not_line_up_are_refused(text, message, photos, migrate, tmp_path):
    with pytest.raises(ImageStoreError, match=f"l.csv: .*{message}"):
        migrate(photos, labels=write(tmp_path / "l.csv", text.encode()))
    assert column(migrate(photos, labels=[4, 5, 6]), "label") == [4, 5, 6]


@pytest.mark.parametrize(("keys", "example"), [("abc", "'a'"), ([7, 5, 6], "7"), ([0.5, 1.5, 2.5], "0.5")])
def test_ids_that_are_not_the_images_keys_are_refused(keys, example, migrate):
    with pytest.raises(ImageStoreError, match=f"'P2' in its column 'id'.*such as {example}"):
        migrate(dict(zip(keys, A, strict=False)), labels={"id": ["P2", "P1", "P3"], "label": [4, 5, 6]})


def test_order_decides_where_only_one_side_has_names(photos, migrate, tmp_path):
    arrays = [dump(tmp_path / "1.pkl", A[:2]), dump(tmp_path / "2.pkl", [A[2]])]
    assert column(migrate(arrays, "arrays", labels={"id": ["P2", "P1", "P3"], "label": Y[:3]}), "label") == Y[:3]
    for other in ({"id": [11, 12, 13]}, {"patient": ["P2", "P1", "P3"]}, {"class_name": ["cat", "dog", "cat"]}):
        assert column(migrate(photos, next(iter(other)), labels=other | {"label": Y[:3]}), "label") == Y[:3]


def test_rows_and_images_without_a_partner_are_reported(photos, tmp_path):
    labels = write(photos / "labels.csv", b"file,label\n1.png,007\n9.png,8\n")
    _, output = run("migrate", photos, tmp_path / "store", "--labels", labels)
    assert "no row for 2 images" in output
    assert "1 row naming no migrated image" in output
    assert run("verify", tmp_path / "store", "--against", photos)[0] == 0


def test_a_column_that_is_nearly_numbers_stays_text_and_says_why(photos, tmp_path):
    labels = write(tmp_path / "l.csv", b"file,size\n1.png,5\n2.png,(6)\n03.png,7\n")
    assert "'size' was kept as text, since '(6)'" in run("migrate", photos, tmp_path / "store", "--labels", labels)[1]


def test_a_bare_file_name_does_not_label_twins_in_other_folders(migrate, tmp_path):
    for name in ["a/1.png", "b/1.png"]:
        write(tmp_path / "in" / name, encode(A[0]))
    with pytest.raises(ImageStoreError, match="no image has that name"):
        migrate(tmp_path / "in", labels=write(tmp_path / "l.csv", b"file,label\n1.png,5\n"))
    store = migrate(tmp_path / "in", labels=write(tmp_path / "l.csv", b"file,label\nx/b/1.png,5\nx/a/1.png,4\n"))
    assert (column(store, "label"), column(store, "folder")) == ([4, 5], ["a", "b"])


def test_labels_by_key_and_in_order_across_files_and_runs(migrate, tmp_path):
    files = [dump(tmp_path / "1.pkl", {7: A[0], 5: A[1]}), dump(tmp_path / "2.pkl", {6: A[2]})]
    by_key = write(tmp_path / "l.csv", b"id,grade\n5,a\n6,b\n7,c\n")
    assert column(migrate(files, labels=by_key), "grade") == ["c", "a", "b"]
    np.save(tmp_path / "l.npy", [30, 10, 20])
    assert column(migrate(files, labels=tmp_path / "l.npy"), "label") == [30, 10, 20]


@pytest.mark.parametrize("names", [("X.pickle", "y.pickle"), ("train_images.bin", "train_labels.bin")])
def test_siblings_pair_up_by_name(names, migrate, tmp_path, caplog):
    dump(tmp_path / "in" / names[0], A)
    write(tmp_path / "in" / names[1], idx(np.array(Y)))
    assert column(migrate(tmp_path / "in"), "label") == Y
    dump(tmp_path / "in" / names[1], Y[:5])
    assert "label" not in migrate(tmp_path / "in", "short").index.column_names
    assert "5 labels do not line up with 6 images" in caplog.text


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (dict(zip("abc", A, strict=False)), {"c": 6, "a": 4, "b": 5}),
        (A[:3], {2: 6, 0: 4, 1: 5}),
        ({"images": A[:3], "id": np.array([7, 8, 9])}, {"id": [9, 7, 8], "label": [6, 4, 5]}),
        (A[:3], {"id": [2, 0, 1], "label": [4, 5, 6]}),
    ],
)
def test_a_sibling_is_matched_by_its_keys(images, labels, migrate, tmp_path):
    dump(tmp_path / "in" / "X.pkl", images)
    dump(tmp_path / "in" / "y.pkl", labels)
    assert column(migrate(tmp_path / "in"), "label") == [4, 5, 6]
    assert run("verify", tmp_path / "store.zarr", "--against", tmp_path / "in")[0] == 0


def test_a_sibling_does_not_label_other_images(migrate, tmp_path, caplog):
    dump(tmp_path / "y.pkl", {"a": 1, "z": 2})
    other_keys = migrate(dump(tmp_path / "X.pkl", {"a": A[0], "b": A[1]}), "keys")
    assert "label" not in other_keys.index.column_names
    assert "do not line up" in caplog.text
    dump(tmp_path / "y.pkl", [1, 2])
    assert column(migrate(dump(tmp_path / "X.pkl", A[:2], A[2:4])), "label") == [1, 2, None, None]


@pytest.mark.parametrize("labels", [[("b", 5), ("a", 4)], [{"key": "b", "label": 5}, {"key": "a", "label": 4}]])
def test_rows_of_labels_in_python_are_matched_by_key(labels, migrate):
    assert column(migrate({"a": A[0], "b": A[1]}, labels=labels), "label") == [4, 5]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"key": [0, 1, 2, 0], "weight": [0.5, 1.0, 2.0, 9.0]}, "two different rows for 0"),
        ({2: "c", 0: "a", 7: "b"}, "neither the images' keys"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"ids": "keys"}, {"dry_run": True}])
def test_labels_in_python_that_do_not_line_up_are_refused(labels, message, options, migrate):
    with pytest.raises(ImageStoreError, match=message):
        migrate(A[:3], labels=labels, **options)


def test_a_file_of_labels_that_no_image_got_is_reported(tmp_path):
    dump(tmp_path / "in" / "x_1.pkl", A)
    assert "Everything was taken" in run("migrate", tmp_path / "in", tmp_path / "store")[1]
    dump(tmp_path / "in" / "y_1.pkl", Y)
    assert "y_1.pkl, which no images were given" in run("migrate", tmp_path / "in", tmp_path / "store")[1]
    run("migrate", tmp_path / "in" / "x_1.pkl", tmp_path / "paired")
    assert "Everything was taken" in run("migrate", tmp_path / "in", tmp_path / "paired")[1]


@pytest.mark.own_code
@pytest.mark.parametrize(
    "files",
    [
        {"X.pkl": A, "y.pkl": Y},
        {"train": {"images": A, "labels": [0, 1] * 3}, "meta": {"label_names": ["cat", "dog"]}},
    ],
)
def test_verify_does_not_vouch_for_a_sibling_without_its_images(files, tmp_path):
    images, labels = (dump(tmp_path / "in" / name, value) for name, value in files.items())
    other = dump(tmp_path / "other.pkl", A)
    assert run("migrate", images, labels, other, tmp_path / "s", "--strict")[0] == 0
    code, output = run("verify", tmp_path / "s", "--strict", "--against", labels, other)
    assert code == 1 and "also names the images beside it" in output and "Everything was taken" not in output
    assert run("verify", tmp_path / "s", "--strict", "--against", labels, images)[0] == 0


def test_fuzzed_csv_gives_even_rows_or_a_refusal():
    rng = random.Random(0)
    for _ in range(1500):
        data = bytearray(rng.choice(list(CSVS.values())))
        for _ in range(rng.randint(1, 6)):
            data[rng.randrange(len(data))] = rng.choice(b'",;\t\r\n\0\xff\x81 #1')
        try:
            rows = read_rows(decode_text(bytes(data[: rng.randint(0, 2 * len(data))]), None, Findings()))
        except ImageStoreError:
            continue
        assert len(set(map(len, rows))) == 1
