"""The habits of public data sets: their lists of labels, their folders of masks, and the advice that they get."""

import json
import shlex
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from imagestore import ImageStore, ImageStoreError
from tests.migrate.helpers import A, Y, assert_holds, column, dump, encode, run, write


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def photos(tmp_path):
    def call(*names, images=A):
        for name, image in zip(names, images, strict=False):
            write(tmp_path / name, encode(image))

    return call


def stored(name, path="s"):
    with ImageStore.open(path) as store:
        return column(store, name)


def label(tmp_path, text, name="l.csv", source="in"):
    """The exit code under --strict, and the summary."""
    return run("migrate", source, "s", "--strict", "--labels", write(tmp_path / name, text.encode()))


@pytest.mark.parametrize(
    ("names", "text", "name", "expected"),
    [
        (["a_1", "a_2"], "a_2 -1\na_1  1\n", "label", [1, -1]),
        (["a_1", "a_2"], "a_2 red fox\na_1 old cat\n", "label", ["old cat", "red fox"]),
        (["a_1", "a_2"], "a_2 7 8\na_1 5 6\n", "column_3", [6, 8]),
        (["a_1", "a_2"], "5.17007 a_2.png\n0.5 a_1.png\n", "label", [0.5, 5.17007]),
        (["pie/1", "tart/1"], "tart/1 8\npie/1 6\n", "label", [6, 8]),
        (["0123", "000123"], "code,n\n0123,1\n000123,2\n", "n", [2, 1]),
    ],
)
@pytest.mark.slow
def test_names_without_an_extension_are_not_matched_by_order(names, text, name, expected, photos, tmp_path):
    photos(*(f"in/{each}.png" for each in names))
    assert label(tmp_path, text)[0] == 0
    assert stored(name) == expected
    assert run("verify", "s", "--strict", "--against", "in")[0] == 0


def test_a_list_of_names_alone_does_not_label_other_images(photos, tmp_path):
    photos("in/pie/9.png", "in/pie/10.png")
    assert "gave no column" in label(tmp_path, "pie/10\npie/9\n")[1]
    with ImageStore.open("s") as store:
        assert "label" not in store.index.column_names


def test_labels_with_spaces_are_not_split_where_a_word_names_an_image(photos, tmp_path):
    photos("in/fox.png", "in/red.png")
    label(tmp_path, "red fox\nred deer\n")
    assert stored("label") == ["red fox", "red deer"]


@pytest.mark.parametrize("source", ["in", "all.zip", "stacks"])
@pytest.mark.slow
def test_an_order_that_cannot_be_checked_is_not_everything_taken(source, photos, tmp_path):
    photos("in/a.png", "in/b.png")
    shutil.make_archive("all", "zip", "in")
    for name in "ab":
        dump(tmp_path / f"stacks/{name}.pkl", A[:1])
    code, said = label(tmp_path, "age,sex\n10,f\n20,m\n", source=source)
    assert code == 1 and "which image each row is for" in said and stored("age") == [10, 20]
    assert run("verify", "s", "--strict", "--against", source)[0] == 1


def test_rows_that_evidently_describe_other_images_are_refused(photos, tmp_path):
    photos("in/p_004_x_200.png", "in/p_004_x_3328.png")
    with pytest.raises(ImageStoreError, match="3328 in its column 'x'"):
        label(tmp_path, "patient,x,tumor\n4,3328,0\n4,200,1\n")
    assert label(tmp_path, "file,tumor\np_004_x_3328.png,0\np_004_x_200.png,1\n")[0] == 0


def test_file_names_win_over_row_numbers_that_fit_as_well(photos, tmp_path):
    photos("in/0.png", "in/1.png")
    assert label(tmp_path, ",file,n\n0,1.png,5\n1,0.png,6\n")[0] == 0
    assert stored("n") == [6, 5]


def test_the_images_ids_win_over_other_ids_that_fit_as_well(photos, tmp_path):
    photos("in/train_images/1.png", "in/train_images/2.png", "in/test_images/1.png")
    assert label(tmp_path, "patient_id,image_id,n\n1,2,5\n2,1,6\n", "in/train.csv")[0] == 0
    assert stored("n") == [None, 6, 5]


def test_a_shuffled_count_beside_a_stack_is_reported(tmp_path):
    dump(tmp_path / "in/stack.pkl", A[:3])
    code, said = label(tmp_path, "image_id,n\n3,7\n1,5\n2,6\n")
    assert code == 1 and "shuffled count" in said


@pytest.mark.parametrize(("names", "code"), [(["c", "a", "b"], 1), (["im0", "im1", "im2"], 0)])
def test_a_list_beside_images_that_were_sorted_by_name_is_reported(names, code):
    with h5py.File("a.h5", "w") as file:
        file.update({f"images/{name}": image for name, image in zip(names, A, strict=False)} | {"labels": Y[:3]})
    assert run("migrate", "a.h5", "s", "--strict")[0] == run("verify", "s", "--strict", "--against", "a.h5")[0] == code


def test_json_with_two_labels_for_one_name_is_refused(photos, tmp_path):
    photos("in/a.png")
    with pytest.raises(ImageStoreError, match="two different values"):
        label(tmp_path, '{"a.png": "cat", "a.png": "dog"}')


def test_names_are_kept_if_their_folders_say_more(photos, tmp_path):
    photos("in/a.png", "in/b.png")
    assert label(tmp_path, "path,n\ncat/a.png,5\ndog/b.png,6\n")[0] == 0
    assert stored("path") == ["cat/a.png", "dog/b.png"]


@pytest.mark.parametrize("row", ["{0}.png {1}\n", "{0} {1}\n", "{0}.png\n", "{0}\n"])
@pytest.mark.slow
def test_the_names_of_label_files_give_the_split(row, photos, tmp_path):
    photos("in/001.png", "in/002.png", "in/003.png")
    write(tmp_path / "x_train.txt", (row.format("003", "Cessna 172") + row.format("001", "A300")).encode())
    write(tmp_path / "x_test.txt", row.format("002", "DC-8").encode())
    for _ in range(2):
        code, said = run("migrate", "in", "s", "--strict", "--labels", "x_*.txt")
        assert code == 0 and "no row" not in said
        assert stored("split") == ["train", "test", "train"]
        assert stored("listed_in") == ["x_train.txt", "x_test.txt", "x_train.txt"]
    assert run("verify", "s", "--strict", "--against", "in")[0] == 0
    write(tmp_path / "x_test.txt", row.format("001", "DC-8").encode())
    assert run("verify", "s", "--against", "in")[0] == 1


def test_folds_that_overlap_give_no_split(photos, tmp_path):
    photos("in/a.png", "in/b.png")
    for name, listed in {"train1": "a", "test1": "b", "train2": "b", "test2": "a"}.items():
        write(tmp_path / f"{name}.txt", f"{listed}.png\n".encode())
    assert run("migrate", "in", "s", "--strict", "--labels", "*.txt")[0] == 0
    with ImageStore.open("s") as store:
        assert column(store, "listed_in") == ["test2.txt, train1.txt", "test1.txt, train2.txt"]
        assert "split" not in store.index.column_names


def test_each_stack_takes_the_labels_that_are_named_for_it(tmp_path):
    for split, rows in (("train", slice(3)), ("test", slice(3, 6))):
        dump(tmp_path / f"in/{split}_set.pkl", A[rows])
        write(tmp_path / f"y_{split}.csv", "\n".join(map(str, Y[rows])).encode())
    assert run("migrate", "in", "s", "--strict", "--labels", "y_*.csv")[0] == 0
    assert stored("label") == Y[3:] + Y[:3]
    assert run("verify", "s", "--strict", "--against", "in")[0] == 0


def test_rows_of_labels_are_no_image_and_one_row_may_be_a_column(migrate, tmp_path):
    dump(tmp_path / "in/images.pkl", A[..., 0])
    dump(tmp_path / "in/labels.pkl", A[:, 0, :, 0])
    assert column(migrate("in"), "label") == A[:, 0, :, 0].tolist()
    assert column(migrate(A, "row", labels=np.array([Y])), "label") == Y


@pytest.mark.parametrize("name", ["masks.pkl", "labels.pkl"])
def test_a_stack_of_masks_is_reported_until_it_is_paired(name, tmp_path):
    dump(tmp_path / "in/images.pkl", A)
    dump(tmp_path / "in" / name, A)
    assert run("migrate", "in", "plain", "--strict")[0] == run("verify", "plain", "--strict", "--against", "in")[0] == 1
    assert run("migrate", "in/images.pkl", "s", "--strict", "--field", f"mask=in/{name}")[0] == 0


def test_a_run_with_labels_finishes_one_that_stopped_at_their_file(photos, tmp_path):
    photos("in/cat/1.png", "in/zebra/2.png")
    write(tmp_path / "in/list.txt", b"cat/1.png 0\nzebra/2.png 1\n")
    with pytest.raises(ImageStoreError, match="--labels"):
        run("migrate", "in", "s")
    for _ in range(2):
        assert run("migrate", "in", "s", "--strict", "--labels", "in/list.txt")[0] == 0
        assert (stored("label"), stored("folder")) == ([0, 1], ["cat", "zebra"])
    assert run("verify", "s", "--strict", "--against", "in")[0] == 0


def test_the_verdict_names_empty_columns_and_trimmed_spaces(photos, tmp_path):
    photos("in/a.png", "in/b.png")
    (tmp_path / "in/unused_class").mkdir()
    said = label(tmp_path, "file,note,n\na.png,, 1\nb.png,,2\n")[1]
    assert "Everything was taken, except empty folders; spaces around CSV cells; the empty column 'note'." in said


def test_a_folder_that_only_wraps_the_images_is_no_class(photos, migrate):
    photos("in/data/images/1.png")
    assert "label" not in migrate("in").index.column_names


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1234567890123456789", ""], [1234567890123456789, None]),
        (["9223372036854775808", "7"], ["9223372036854775808", "7"]),
        (["9007199254740993", "0,5"], ["9007199254740993", "0,5"]),
        (['"Hello" he said', '"so"'], ['"Hello" he said', '"so"']),
        (["12.50", "3.10"], [12.5, 3.1]),
    ],
)
def test_cells_keep_their_values(cells, expected, photos, tmp_path):
    photos("in/a.png", "in/b.png")
    assert label(tmp_path, "file\tv\tw\na.png\t{}\t1\nb.png\t{}\t2\n".format(*cells))[0] == 0
    assert stored("v") == expected


@pytest.mark.parametrize(
    ("title", "cells", "words"),
    [
        ("", ["250.1", "250.10"], "'250.1' and '250.10'"),
        ("", ['"12.50"', '"+44"'], "'+44' and '12.50'"),
        ("", ['" a"', "b"], "the spaces around"),
        ("", ['"Hello" he said', "b"], "the quotes in"),
        ("", ['"3,5"', "7"], "'3,5'"),
        ("", ["12e45", "7"], "'12e45'"),
        ("Lengths in mm\n", ["1", "2"], "'Lengths in mm'"),
    ],
)
@pytest.mark.slow
def test_what_a_csv_loses_is_reported_and_json_lines_keeps_it(title, cells, words, photos, tmp_path):
    photos("in/a.png", "in/b.png")
    code, said = label(tmp_path, title + "file,v\na.png,{}\nb.png,{}\n".format(*cells))
    assert code == 1 and words in said
    assert run("verify", "s", "--strict", "--against", "in")[0] == 1
    rows = [{"file": f"{name}.png", "text": cell} for name, cell in zip("ab", cells, strict=True)]
    label(tmp_path, "\n".join(map(json.dumps, rows)), "l.jsonl")
    assert stored("text") == cells


def test_values_that_another_file_replaces_are_reported_on_every_run(photos, tmp_path):
    photos("in/a.png", "in/b.png")
    assert label(tmp_path, "a.png 0\nb.png 1\n", "first.txt")[0] == 0
    assert label(tmp_path, "a.png 0\nb.png 2\n", "first.txt")[0] == 0  # A file may correct its own values.
    for _ in range(2):
        code, said = label(tmp_path, "a.png 7\nb.png 8\n", "second.txt")
        assert code == 1 and "the earlier values of the column 'label'" in said


def test_metadata_that_replaces_the_folders_split_is_reported(photos, tmp_path):
    photos("in/train/a.png")
    write(tmp_path / "in/train/metadata.csv", b"file_name,split\na.png,fold1\n")
    assert [run("migrate", "in", "s", "--strict")[0] for _ in range(2)] == [1, 1]


def test_a_label_file_is_for_the_folder_of_its_name(photos, tmp_path):
    photos("train/1.png", "test/1.png")
    for split in ("train", "test"):
        assert label(tmp_path, f"file,label\n1.png,{split}\n", f"{split}.csv", split)[0] == 0
    assert run("verify", "s", "--strict", "--against", "train", "test")[0] == 1  # The store lacks the split.
    assert "given others" not in run("verify", "s", "--against", "train", "test")[1]
    run("migrate", "train", "test", "both", "--labels", "test.csv")
    assert stored("label", "both") == [None, "test"]


@pytest.mark.parametrize(("folders", "name"), [(["train", "val"], "split"), (["cat", "dog"], "label")])
def test_verify_lists_what_only_a_higher_folder_says(folders, name, photos):
    photos(*(f"in/{folder}/{folder}1.png" for folder in folders))
    for folder in folders:
        run("migrate", f"in/{folder}", "s")
    code, said = run("verify", "s", "--strict", "--against", "in")
    assert code == 1 and f"the {name} that the folders give" in said


@pytest.mark.parametrize(
    ("image", "mask"),
    [("{0}/{1}.png", "{0}annot/{1}.png"), ("{0}/images/{1}_{0}.png", "{0}/1st_manual/{1}_manual1.png")],
)
def test_one_command_pairs_the_masks_of_every_split(image, mask, photos):
    samples = [("test", 1), ("test", 2), ("train", 1), ("train", 2)]
    photos(*(f"in/{image}".format(*each) for each in samples))
    photos(*(f"in/{mask}".format(*each) for each in samples), images=A[..., 0])
    with pytest.raises(ImageStoreError) as stop:
        run("migrate", "in", "s")
    (command,) = (line for line in str(stop.value).splitlines() if line.startswith("  imagestore"))
    assert run(*shlex.split(command.replace("\\", "/"))[1:], "--strict")[0] == 0
    with ImageStore.open("s") as store:
        assert_holds(store.field("mask"), A[:4, ..., 0])
        assert column(store, "split") == [split for split, _ in samples]
    code, said = run("verify", "s", "--strict", "--against", "in")
    assert code == 0 and "Not compared" not in said and "were not named" not in said


def test_verify_says_that_it_did_not_list_the_folder_of_masks(photos):
    photos("images/1.png", "masks/1.png")
    run("migrate", "images", "s", "--field", "mask=masks")
    assert "their folders were not named" in run("verify", "s", "--against", "images")[1]
    assert run("verify", "s", "--strict", "--against", "images")[0] == 0
    photos("masks/more/2.png")
    code, said = run("verify", "s", "--strict", "--against", "images")
    assert code == 1 and "2.png: this file" in said


@pytest.mark.parametrize(
    ("names", "is_doubtful"),
    [
        (["ground_truth/bent/0_mask.png", "test/bent/0.png", "test/good/0.png"], True),
        (["eye.jpg", "eye_1stHO.png"], True),
        (["hr/0001.png", "small/0001x2.png"], True),
        (["rgb/1.png", "depth/7.png"], True),
        (["facade.jpg", "facade.png"], True),
        (["frame-0.color.png", "frame-0.depth.png"], True),
        (["mask/1.png", "no_mask/1.png"], False),
        (["seg_test/sea/1.png", "seg_train/sea/2.png"], False),
        (["eye.jpg", "eye_2.png", "eye_left.jpg"], False),
    ],
)
@pytest.mark.slow
def test_files_that_may_be_masks_are_reported_until_the_user_says_otherwise(names, is_doubtful, photos):
    photos(*(f"in/{name}" for name in names))
    for command in (("migrate", "in", "s"), ("verify", "s", "--against", "in")):
        code, said = run(*command, "--strict")
        assert ("may be a mask" in said) == is_doubtful == bool(code)
    assert run("migrate", "in", "all", "--strict", "--images", "*")[0] == 0
    assert run("verify", "all", "--strict", "--against", "in")[0] == 0


@pytest.mark.parametrize("archives", [{"all": "in"}, {"images": "in/rgb", "annotations": "in/depth"}])
def test_archives_that_may_hold_masks_are_reported(archives, photos):
    photos("in/rgb/1.png", "in/depth/1.png")
    for name, folder in archives.items():
        shutil.make_archive(f"packed/{name}", "tar", folder)
    for command in (("migrate", "packed", "s"), ("verify", "s", "--against", "packed")):
        code, said = run(*command, "--strict")
        assert code == 1 and "may be a mask" in said


def test_one_class_among_many_may_be_named_like_masks(photos):
    photos("in/ski_mask/1.png", *(f"in/cat/{number}.png" for number in range(20)), images=[A[0]] * 21)
    assert run("migrate", "in", "s", "--strict")[0] == 0


@pytest.mark.parametrize(
    ("names", "rows"),
    [(["test/1.png"], "train/1.png,5\n"), (["a/1.png", "b/2.png"], "a/1.png,5\na/2.png,6\n")],
)
def test_a_row_for_another_folder_is_reported(names, rows, photos, tmp_path):
    photos(*(f"in/{name}" for name in names))
    code, said = label(tmp_path, "path,n\n" + rows)
    assert code == 1 and "went to images of the same names" in said


def test_metadata_that_names_a_second_image_is_reported_and_field_pairs_it(photos, tmp_path):
    photos("in/images/1.png", "in/edges/1.png")
    write(tmp_path / "in/metadata.csv", b"file_name,edge_file_name\nimages/1.png,edges/1.png\n")
    assert "'edge_file_name' are not paired" in run("migrate", "in", "plain")[1]
    code, said = run("migrate", "in", "s", "--strict", "--field", "edge=in/edges")
    assert code == 0 and "not paired" not in said
    with ImageStore.open("s") as store:
        assert_holds(store.field("edge"), A[1:2])


def test_labels_with_axes_of_length_one_are_no_images(tmp_path):
    (tmp_path / "in").mkdir()
    for name, values in (("x", A), ("y", np.array(Y, "u1").reshape(-1, 1, 1, 1))):
        with h5py.File(f"in/train_{name}.h5", "w") as file:
            file[name] = values
    assert run("migrate", "in", "s", "--strict")[0] == 0
    assert run("migrate", "in/train_x.h5", "named", "--labels", "in/train_y.h5")[0] == 0
    assert stored("y") == stored("y", "named") == Y


def test_all_images_leaves_the_other_columns_as_columns(migrate):
    pq.write_table(pa.table({"a": [encode(A[0])], "name": ["x"], "b": [encode(A[1])]}), "t.parquet")
    store = migrate("t.parquet", images="*")
    assert_holds(store, A[:2])
    assert column(store, "name") == ["x", "x"]


def test_the_advice_for_several_stacks_goes_by_their_names(migrate, tmp_path):
    with pytest.raises(ImageStoreError, match="--images images --field mask=labels"):
        migrate(dump(tmp_path / "f", {"depths": A[..., 0], "images": A, "labels": A[..., 1]}))


@pytest.mark.parametrize("folder", ["ManualMask/leftMask", "lungmasks", "sceneDepth"])
def test_masks_are_noticed_in_a_name_without_separators(folder, photos):
    photos("in/CXR/a.png", "in/CXR/b.png", f"in/{folder}/a.png", f"in/{folder}/b.png")
    code, output = run("migrate", "in", "s", "--strict")
    assert code == 1 and f"{folder}/a.png: which image it and any like it belong to" in output


@pytest.mark.parametrize(("image", "field"), [("_B02", "_B03"), ("_t1", "")])
def test_a_constant_suffix_may_be_a_code(image, field, photos):
    photos(f"in/p_1{image}.png", f"in/p_2{image}.png", f"other/p_2{field}.png", f"other/p_1{field}.png")
    assert run("migrate", "in", "s", "--strict", "--field", "band=other")[0] == 0
    with ImageStore.open("s") as store:
        assert_holds(store.field("band"), A[[3, 2]])


def test_a_folder_of_files_that_are_not_read_is_no_class(photos, tmp_path):
    photos("in/objects/cat/1.png", "in/objects/dog/1.png")
    write(tmp_path / "in/outlines/cat/1.mat", b"MATLAB 5.0 MAT-file".ljust(200, b"\0"))
    assert run("migrate", "in", "s", "--skip-errors")[0] == 0
    assert stored("label") == ["cat", "dog"]


@pytest.mark.parametrize("is_lines", [False, True])
def test_json_is_not_read_as_a_table_of_pixels(is_lines, migrate, tmp_path):
    rows = [{"band": image.ravel().tolist(), "y": y} for image, y in zip(A, Y, strict=True)]
    path = write(tmp_path / "a.json", ("\n".join(map(json.dumps, rows)) if is_lines else json.dumps(rows)).encode())
    for images in (None, "column_3:column_362"):
        with pytest.raises(ImageStoreError, match=r"is not CSV.*json\.load"):
            migrate(path, shape=A.shape[1:], images=images)
    assert_holds(migrate(rows, shape=A.shape[1:]), A.astype(np.array([0]).dtype))


def episodes(path):
    with h5py.File(path, "w") as file:
        for number, rows in enumerate([slice(0, 2), slice(2, 6)]):
            file[f"data/demo_{number}/actions"] = np.arange(42.0).reshape(6, 7)[rows]
            for moment in ("before", "then"):
                file[f"data/demo_{number}/{moment}/front"] = A[rows]
                file[f"data/demo_{number}/{moment}/hand"] = ~A[rows]
    return path


def test_advice_leads_down_to_images_in_nested_groups(migrate, tmp_path):
    path, images = episodes(tmp_path / "a.h5"), None
    for advised, count in [("demo_0", 24), ("demo_0/before", 0), ("demo_0/before/front", 4)]:
        with pytest.raises(ImageStoreError, match=f"as with --images {advised}[,.]") as caught:
            migrate(path, images=images)
        message, images = str(caught.value), advised
        assert ("--field mask=hand" in message) if count == 4 else ("--field" not in message)
        stars = message.split('"')[1::2]
        assert sum(len(migrate(path, f"all_{count}", images=star)) for star in stars) == count
    store = migrate(path, images=images, fields={"mask": "hand"})
    assert_holds(store, A[:2])
    assert_holds(store.field("mask"), ~A[:2])
    assert column(store, "actions")[1] == list(range(7, 14))


def refusal(source, *flags):
    with pytest.raises(ImageStoreError) as caught:
        run("migrate", source, "refused", *flags)
    return str(caught.value)


@pytest.mark.parametrize("suffix", ["", ".png"])
@pytest.mark.parametrize(
    "values",
    [
        ["ok A", "ok ,", "ok to be", "ok stop"],
        ["ok A", "ok yes, or no,", "ok to be", "ok stop"],
        ["ok A", 'ok "', "ok to be", 'ok "'],
        ["ok A", 'say "hi"', "ok to  be", "ok stop"],
    ],
)
def test_words_after_a_name_keep_their_punctuation(values, suffix, photos, tmp_path):
    photos(*(f"in/a-{number}.png" for number in range(4)))
    code, said = label(tmp_path, "".join(f"a-{n}{suffix} {value}\n" for n, value in enumerate(values)), "words.txt")
    assert (code, stored("label")) == (0, values), said


def test_comments_above_a_list_are_reported(photos, tmp_path):
    photos("in/a-1.png", "in/a-2.png")
    code, said = label(tmp_path, "#--- words.txt ---#\n#\n# name, word\na-2 fox\na-1 cat\n", "words.txt")
    assert (code, stored("label")) == (1, ["cat", "fox"])
    assert "the text above its rows" in said


@pytest.mark.parametrize(("image", "mask"), [("image_", "mask_"), ("t00", "man_seg00"), ("city_", "gt_city_")])
def test_a_prefix_that_names_masks_pairs(image, mask, photos):
    photos(*(f"in/images/{image}{number}.png" for number in (1, 2, 10)))
    photos(*(f"in/masks/{mask}{number}.png" for number in (1, 2, 10)), images=~A)
    assert "--field" in refusal("in")
    code, said = run("migrate", "in/images", "s", "--field", "mask=in/masks", "--strict")
    assert code == 0 and f"{mask[:3]}" in said and "NAME became the field" in said, said
    with ImageStore.open("s") as store:
        assert_holds(store, A[:3])
        assert_holds(store.field("mask"), ~A[:3])
    assert run("verify", "s", "--strict", "--against", "in/images")[0] == 0


@pytest.mark.parametrize(("image", "mask"), [("cat_", "dog_"), ("cat_", "mask_dog_"), ("test_", "mask_")])
def test_other_prefixes_do_not_pair(image, mask, photos):
    photos(f"in/{image}1.png", f"in/{image}2.png", f"other/{mask}1.png", f"other/{mask}2.png")
    assert "cannot be paired" in refusal("in", "--field", "mask=other")


@pytest.mark.parametrize("line", ["cam0=[4161 0 1445; 0 4161 984; 0 0 1]", "684,8,273,116,0,0,0,0", "1 20 30 40 50"])
def test_other_lines_of_numbers_are_not_called_boxes(line, photos, tmp_path):
    photos("in/1.png")
    write(tmp_path / "in/1.txt", line.encode())
    said = refusal("in")
    assert "is a text file" in said and "--annotations" not in said


@pytest.mark.parametrize("value", ["0.25", np.arange(136.0)])
def test_numbers_in_npy_files_are_not_called_masks(value, photos, tmp_path):
    photos("in/images/0.png", "in/images/1.png")
    (tmp_path / "in/annotations").mkdir()
    for number in range(2):
        np.save(f"in/annotations/{number}_aro.npy", value)
    assert "0_aro.npy: holds no images" in refusal("in")


def test_arrays_that_cannot_go_together_are_not_advised_to(tmp_path):
    source = dump(tmp_path / "a.pkl", {"kspace": np.ones((6, 40, 28), "c8"), "rss": np.ones((6, 20, 20), "f4")})
    said = refusal(source)
    assert "--images kspace" in said and "--field" not in said and '"*"' not in said


def test_the_note_on_a_column_of_objects_says_that_it_was_renamed():
    row = {
        "image": {"bytes": encode(A[0]), "path": "1.png"},
        "objects": {"bbox": [[1.0, 1.0, 2.0, 2.0]], "category": [0]},
    }
    pq.write_table(pa.Table.from_pylist([row]), "a.parquet")
    code, said = run("migrate", "a.parquet", "s", "--annotations", "objects:xywh", "--strict")
    assert code == 0 and "was renamed 'objects_text'" in said and "do not fit" not in said


@pytest.mark.parametrize("folder", ["in", "captions"])
@pytest.mark.parametrize(
    "captions",
    [
        ["A cat, sitting", "Red; size 10, new", '"Sunset" by the sea', "1 bedroom house"],
        ["first line\nsecond line", "7", "3.50", "0.png"],
        [3, 0, 12, 1],
    ],
)
def test_a_text_file_with_the_name_of_an_image_is_its_label_as_a_whole(captions, folder, photos, tmp_path):
    photos(*(f"in/{number}.png" for number in range(4)))
    for number, caption in enumerate(captions):
        write(tmp_path / folder / f"{number}.txt", f"{caption}\n".encode())
    code, said = run("migrate", "in", "s", "--strict", "--labels", f"{folder}/*.txt")
    assert code == 0, said
    assert stored("label") == captions
    code, said = run("verify", "s", "--strict", "--against", "in")
    assert code == 0, said
    write(tmp_path / folder / "1.txt", b"5")
    assert run("verify", "s", "--against", "in")[0] == 1


def test_a_list_of_labels_may_have_the_name_of_an_image(photos, tmp_path):
    photos("in/bus.png", "in/train.png")
    assert label(tmp_path, "train 2\nbus 1\n", name="in/train.txt")[0] == 0
    assert stored("label") == [1, 2]


@pytest.mark.parametrize(("values", "dtype", "code"), [(2, "u1", 1), (20, "u2", 1), (256, "u1", 0)])
def test_masks_are_told_by_their_pixels_whatever_their_folder_is_called(values, dtype, code, photos):
    generator = np.random.default_rng(0)
    for folder, most in (("clean", 256), ("hidden", values)):
        names = [f"in/{folder}/{scene}/{frame}.png" for scene in ("alley", "cave") for frame in range(2)]
        photos(*names, images=generator.integers(most, size=(4, 20, 24)).astype(dtype))
    for command in (("migrate", "in", "s"), ("verify", "s", "--against", "in")):
        found, said = run(*command, "--strict")
        assert found == code and ("may be a mask" in said) == bool(code), said
    assert run("migrate", "in", "all", "--strict", "--images", "*")[0] == 0
