"""CSV, JSON Lines, metadata and sibling files: their one join, their encodings, and their comparison by `verify`."""

import json
import shutil
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from imagestore import ImageStore, ImageStoreError
from imagestore._migrate import compare_with_sources
from imagestore._store import transaction_on
from tests.migrate.helpers import A, Y, column, dump, encode, run, write


def photos(root, *names):
    for name, image in zip(names, A, strict=False):
        write(root / name, encode(image))
    return root


def json_lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def columns_of(store):
    return store.index.drop_columns(["id", "source", "key"]).to_pydict()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("b.png\tn02\t0\t9\na.png\tn01\t2\t8\n", {"column_2": ["n01", "n02"], "column_3": [2, 0], "column_4": [8, 9]}),
        ("7,b.png\n6,a.png\n", {"label": [6, 7]}),
        ("5,9\n3,8\n", {"column_1": [5, 3], "column_2": [9, 8]}),
        ("0.5 9\n0.25 8\n", {"column_1": [0.5, 0.25], "column_2": [9, 8]}),
        ("0,cat\n1,dog\n", {"column_1": [0, 1], "label": ["cat", "dog"]}),
        ("2\nBald Smiling \nb.png -1  1\na.png  1 -1\n", {"Bald": [1, -1], "Smiling": [-1, 1]}),
        ("2\r\nimage_id x y\r\nb.png   5  6\r\na.png 7 8\r\n", {"x": [7, 5], "y": [8, 6]}),
        ("x\ty\nb.png\t5\t6\na.png\t7\t8\n", {"x": [7, 5], "y": [8, 6]}),
        ("sea lion\nred fox\n", {"label": ["sea lion", "red fox"]}),
        ('{"file": "b.png", "n": 2}\n\n{"file": "a.png", "t": "x\u2028y"}', {"n": [None, 2], "t": ["x\u2028y", None]}),
        ('[{"file": "b.png", "tags": [1]}, {"file": "a.png", "tags": [2, 3]}]', {"tags": ["[2, 3]", "[1]"]}),
        ('{"b.png": "dog", "a.png": "cat"}', {"label": ["cat", "dog"]}),
    ],
)
def test_forms_of_a_label_file(text, expected, migrate, tmp_path):
    labels = write(tmp_path / "labels", text.encode())
    assert columns_of(migrate(photos(tmp_path / "in", "a.png", "b.png"), labels=labels)) == expected
    result = compare_with_sources(tmp_path / "store.zarr", [tmp_path / "in"])
    assert (result.ok, result.is_complete) == (True, ".png" in text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 0\n2 1\n", "numbers from 1"),
        ("1 sea lion\n2 fox\n", "numbers from 1"),
        ('{"file": "a.png"}\n{"file": \n', "line 2"),
        ('// Birds\n{"file": "a.png"}\n{"file": "b.png"}\n', "line 1"),
        ('{"images": [{"id": 1}], "annotations": [{"id": 1}]}', "not a list of rows"),
    ],
)
def test_doubtful_label_files_are_refused(text, message, migrate, tmp_path):
    with pytest.raises(ImageStoreError, match=message):
        migrate(photos(tmp_path / "in", "a.png", "b.png"), labels=write(tmp_path / "labels", text.encode()))


def test_numbers_from_one_may_name_the_files_or_get_a_header(migrate, tmp_path):
    labels = write(tmp_path / "l.txt", b"2 red fox\n1 cat\n")
    assert columns_of(migrate(photos(tmp_path / "in", "1.png", "2.png"), labels=labels)) == {
        "label": ["cat", "red fox"]
    }
    for text in (b"row,label\n1,5\n2,6\n", b"row label\n1 5\n2 6\n"):
        store = migrate(photos(tmp_path / "named", "a.png", "b.png"), f"s{text[3]}", labels=write(labels, text))
        assert column(store, "label") == [5, 6]


@pytest.mark.parametrize("names", [("../val/1.png", "1.png"), ("..\\val\\1", "./1")])
def test_names_are_relative_to_the_label_file(names, migrate, tmp_path):
    root = photos(tmp_path / "in", "train/1.png", "val/1.png")
    labels = write(root / "train" / "l.csv", "file,n\n{},5\n{},6\n".format(*names).encode())
    assert column(migrate(root, labels=labels), "n") == [6, 5]


@pytest.fixture
def hub(tmp_path):
    root = photos(tmp_path / "in", "test/1.png", "train/1.png", "train/more/1.png", "val/1.png")
    write(root / "test/metadata.csv", b"file_name,text,label\n1.png,one,1\n")
    rows = [{"text": "three", "file_name": "more/1.png", "label": 0.5}, {"file_name": "1.png", "text": "1.png"}]
    write(root / "train/metadata.jsonl", json_lines(*rows))
    pq.write_table(pa.table({"file_name": ["1.png"], "text": ["four"]}), root / "val/metadata.parquet")
    return root


@pytest.mark.slow
def test_metadata_files_label_the_images_beside_them(hub, tmp_path):
    path = tmp_path / "store"
    assert "text, label" in run("migrate", hub, path, "--dry-run")[1]
    assert run("migrate", hub, path, "--strict")[0] == 0
    assert run("verify", path, "--against", hub, "--strict")[0] == 0
    assert run("verify", path, "--against", hub / "val", "--strict")[0] == 0
    with ImageStore.open(path, "a") as store:
        assert columns_of(store) == {
            "split": ["test", "train", "train", "val"],
            "folder": [None, None, "more", None],
            "text": ["one", "1.png", "three", "four"],
            "label": [1.0, None, 0.5, None],
        }
        store.update([0], {"text": ["mended"]})
        run("migrate", hub, path)
        store.refresh()
        assert column(store, "text")[0] == "mended"


@pytest.mark.slow
def test_verify_compares_metadata_that_was_moved_and_changed(hub, tmp_path):
    run("migrate", hub, tmp_path / "store")
    moved = shutil.move(hub, tmp_path / "moved")
    assert run("verify", tmp_path / "store", "--against", moved, "--strict")[0] == 0
    write(moved / "test/metadata.csv", b"file_name,text,label\n1.png,other,1\n")
    assert "metadata.csv: differs in the column 'text'" in run("verify", tmp_path / "store", "--against", moved)[1]
    run("migrate", moved, tmp_path / "store")
    assert run("verify", tmp_path / "store", "--against", moved, "--strict")[0] == 0


def test_a_metadata_file_that_names_no_image_is_not_passed_over(tmp_path):
    root = photos(tmp_path / "in", "1.png")
    write(root / "metadata.csv", b"camera,lens\nx,y\n")
    with pytest.raises(ImageStoreError, match=r"metadata\.csv.*--labels"):
        run("migrate", root, tmp_path / "store")


@pytest.mark.parametrize("folder", ["in", "elsewhere"])
@pytest.mark.parametrize("text", ["file,label\nb.png,{}\na.png,cat\n", "class_name\ncat\n{}\n"])
@pytest.mark.slow
def test_verify_compares_the_label_file_wherever_it_is(text, folder, migrate, tmp_path):
    root, path = photos(tmp_path / "in", "a.png", "b.png"), tmp_path / "store.zarr"
    labels = write(tmp_path / folder / "l.csv", text.format("dog").encode())
    migrate(root, labels=labels).update([0], {"seen": [1]})
    for part in (root, root / "b.png"):
        result = compare_with_sources(path, [part])
        assert (result.ok, result.is_complete) == (True, ".png" in text)
    write(labels, text.format("fox").encode())
    code, output = run("verify", path, "--against", root)
    assert code == 1 and "l.csv: differs in the column" in output
    labels.unlink()
    assert "Not compared: the labels in" in str(compare_with_sources(path, [root]))


def test_verify_lists_rows_that_the_store_lacks_or_has_replaced(migrate, tmp_path):
    root = photos(tmp_path / "in", "a.png")
    migrate(root, labels=write(root / "l.csv", b"file,label\na.png,1\nz.png,2\n")).update([0], {"label": [7]})
    code, output = run("verify", tmp_path / "store.zarr", "--against", root)
    assert (code, "1 row naming no" in output, "its values of 'label'" in output) == (0, True, True)


@pytest.mark.parametrize("is_pruned", [False, True])
def test_an_unrelated_update_does_not_excuse_a_changed_sibling(is_pruned, migrate, tmp_path):
    dump(tmp_path / "y.pkl", Y)
    store = migrate(images := dump(tmp_path / "X.pkl", A))
    store.update([0], {"seen": [1]})
    if is_pruned:
        store.prune()
    dump(tmp_path / "y.pkl", Y[::-1])
    assert "differs in the column 'label'" in run("verify", tmp_path / "store.zarr", "--against", images)[1]


def test_a_sibling_is_matched_by_a_column_of_names(migrate, tmp_path):
    dump(tmp_path / "y.pkl", {"filename": ["b", "a"], "label": [2, 1]})
    assert column(migrate(dump(tmp_path / "X.pkl", {"images": A[:2], "filename": ["a", "b"]})), "label") == [1, 2]


@pytest.mark.parametrize("licence", ["", "Creative Commons Attribution 4.0 International"])
@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis"])
@pytest.mark.slow
def test_the_encoding_is_named_and_never_detected(encoding, licence, tmp_path):
    words = ["кот", "пес"] if encoding == "cp1251" else ["猫", "犬"]
    root, path = photos(tmp_path / "in", "a.png", "b.png"), tmp_path / "store"
    labels = write(root / "l.csv", f"f;label;l\na.png;{words[0]};{licence}\nb.png;{words[1]};x\n".encode(encoding))
    try:
        _, output = run("migrate", root, path, "--labels", labels)
    except ImageStoreError as error:  # Text with few Latin letters is refused.
        output = str(error)
    assert "--encoding" in output and "Everything was taken" not in output
    if licence and encoding == "cp1251":
        assert "'êîò'" in output and "cp1252 was assumed" in output
        assert not compare_with_sources(path, [root]).is_complete
    assert run("migrate", root, path, "--labels", labels, "--encoding", encoding, "--strict")[0] == 0
    assert run("verify", path, "--against", root, "--strict")[0] == 0
    with ImageStore.open(path) as store:
        assert column(store, "label") == words


@pytest.mark.parametrize(("encoding", "message"), [("klingon", "such as utf-8"), ("ascii", "is not ascii text")])
def test_a_wrong_encoding_is_refused(encoding, message, migrate, tmp_path):
    with pytest.raises(ImageStoreError, match=message):
        migrate(A[:1], labels=write(tmp_path / "l.csv", "label\né\n".encode()), encoding=encoding)


def test_a_store_that_has_the_last_column_as_its_label_goes_on_so(migrate, tmp_path):
    root, labels = photos(tmp_path / "in", "a.png"), write(tmp_path / "l.txt", b"a.png x 1\nb.png y 2\n")
    with transaction_on(migrate(root, labels={"column_2": ["x"], "label": [1]})) as transaction:
        transaction.migration["labels:0"] = "l.txt"  # Release 0.1 recorded no more than this.
    for _ in range(2):
        store = migrate(photos(root, "a.png", "b.png"), labels=labels)
        assert columns_of(store) == {"column_2": ["x", "y"], "label": [1, 2]}


def test_the_encoding_applies_to_captions_in_an_archive(migrate, tmp_path, caplog):
    with zipfile.ZipFile(tmp_path / "f", "w") as archive:
        archive.writestr("0.png", encode(A[0]))
        archive.writestr("0.txt", "кот".encode("cp1251"))
    assert column(migrate(tmp_path / "f", "named", encoding="cp1251"), "txt") == ["кот"]
    assert not caplog.text
    assert column(migrate(tmp_path / "f"), "txt") == ["êîò"]
    assert "latin-1 was assumed" in caplog.text


def test_a_pattern_names_a_file_of_labels_for_each_split(tmp_path):
    root, path = photos(tmp_path / "in", "train/1.png", "train/2.png", "val/1.png"), tmp_path / "store"
    write(root / "of_train.csv", b"file,age\ntrain/2.png,20\ntrain/1.png,10\n")
    write(root / "of_val.csv", b"file,age\nval/1.png,0.5\n")
    with pytest.raises(ImageStoreError, match="a pattern in quotes"):
        run("migrate", root, path, "--labels", root / "of_train.csv")
    for _ in range(2):
        assert run("migrate", root, path, "--labels", root / "*.csv", "--strict")[0] == 0
    assert run("verify", path, "--strict", "--against", root)[0] == 0
    with ImageStore.open(path) as store:
        assert columns_of(store) == {
            "split": ["train", "train", "val"],
            "age": [10, 20, 0.5],
            "listed_in": ["of_train.csv", "of_train.csv", "of_val.csv"],
        }


def test_every_file_counts_when_the_flag_is_repeated(tmp_path):
    root, path = photos(tmp_path / "in", "train/1.png", "val/2.png"), tmp_path / "store"
    train, val = write(tmp_path / "a.csv", b"file,age\n1.png,10\n"), write(tmp_path / "b.csv", b"file,age\n2.png,20\n")
    assert run("migrate", root, path, "--labels", train, "--labels", val, "--strict")[0] == 0
    with ImageStore.open(path) as store:
        assert store.column("age").tolist() == [10, 20]


def test_files_of_one_pattern_that_disagree_are_reported(tmp_path):
    root = photos(tmp_path / "in", "1.png")
    for rater in (1, 2):
        write(root / f"rater{rater}.csv", f"file,grade\n1.png,{rater}\n".encode())
    for _ in range(2):
        code, said = run("migrate", root, tmp_path / "store", "--labels", root / "*.csv", "--strict")
        assert code == 1 and "the earlier values of the column 'grade'" in said
    assert run("verify", tmp_path / "store", "--strict", "--against", root)[0] == 1


def test_a_file_of_labels_may_have_brackets_in_its_name(migrate, tmp_path):
    write(tmp_path / "y1.csv", b"file,grade\n1.png,1\n")
    labels = write(tmp_path / "y[1].csv", b"file,grade\n1.png,2\n")
    assert column(migrate(photos(tmp_path / "in", "1.png"), labels=labels), "grade") == [2]


def test_names_may_start_with_the_folder_of_the_label_file(migrate, tmp_path):
    root = photos(tmp_path / "chest", "p1/study1/view.png", "p2/study1/view.png")
    labels = write(root / "train.csv", b"Path,age\nchest/p2/study1/view.png,20\nchest/p1/study1/view.png,10\n")
    assert column(migrate(root, labels=labels), "age") == [10, 20]


@pytest.mark.parametrize("text", ['{\n"a.png": 1,\n"b.png" 2\n}', '[{"key": 0},\n{"key": 1},\n{"key" 2}]'])
def test_broken_json_is_refused_with_the_line_at_fault(text, migrate, tmp_path):
    with pytest.raises(ImageStoreError, match="not valid JSON in line 3"):
        migrate(A, labels=write(tmp_path / "labels.json", text.encode()))
