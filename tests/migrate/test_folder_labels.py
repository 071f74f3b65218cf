"""Labels and splits from folders, which the whole tree decides."""

import shutil

import pytest

from imagestore import ImageStore
from imagestore._migrate import compare_with_sources
from imagestore._migrate.commit import folder_labels
from imagestore._migrate.common.folder_rule import FolderRule
from tests.migrate.helpers import A, column, dump, encode, pixels, run, tar, write, zip_

# Each tree maps a folder to its label and its split.
TREES = {
    "a class named train": {"bus": ("bus", None), "car": ("car", None), "train": ("train", None)},
    "valid and invalid": {"invalid": ("invalid", None), "valid": ("valid", None)},
    "train in the split train": {
        "train/bus": ("bus", "train"),
        "train/train": ("train", "train"),
        "val/train": ("train", "val"),
    },
    "classes with a folder of images": {"bus/images": ("bus", None), "train/images": ("train", None)},
    "trains of several kinds": {"bullet_train": ("bullet_train", None), "train_station": ("train_station", None)},
    "nested": {"greek/a": ("greek/a", None), "latin/a": ("latin/a", None), "latin/c": ("latin/c", None)},
    "nested in splits": {
        "set/test/greek/a": ("greek/a", "test"),
        "set/train/greek/a": ("greek/a", "train"),
        "set/train/latin/a": ("latin/a", "train"),
    },
    "nested with distinct names": {"animal/cat": ("cat", None), "vehicle/car": ("car", None)},
    "splits in classes": {"cat/test": ("cat", "test"), "cat/train": ("cat", "train"), "dog/train": ("dog", "train")},
    "splits between classes": {"bottle/train/good": ("bottle/good", "train"), "nut/test/good": ("nut/good", "test")},
    "numbered splits": {
        "train2017": (None, "train2017"),
        "unlabeled2017": (None, "unlabeled2017"),
        "val2017": (None, "val2017"),
    },
    "doubled splits": {
        "seg_test/seg_test/sea": ("sea", "seg_test"),
        "seg_train/seg_train/sea": ("sea", "seg_train"),
    },
    "unlabelled test images": {"pets/test": (None, "test"), "pets/train/cat": ("cat", "train")},
    "beside a split": {"misc/cat": ("cat", None), "train/cat": ("cat", "train")},
    "parts": {"day1/cat": ("cat", None), "day2/cat": ("cat", None), "day2/dog": ("dog", None)},
}


def files_in(names, prefix=""):
    return {f"{name}/{prefix}{number}.png": encode(pixels(6, 5, seed=number)) for number, name in enumerate(names)}


def make(root, names, prefix=""):
    for name, data in files_in(names, prefix).items():
        write(root / name, data)
    return root


def by_folder(path):
    """Each folder's label and split, which all its images must share."""
    with ImageStore.open(path) as store:
        rows = store.index.to_pylist()
    found = {}
    for row in rows:
        folder = (row["key"] if isinstance(row["key"], str) else row["source"]).rpartition("/")[0]
        assert found.setdefault(folder, (row.get("label"), row.get("split"))) == (row.get("label"), row.get("split"))
    return found


@pytest.mark.parametrize("form", ["folders", "zip", "one tar.gz a folder"])
@pytest.mark.parametrize("name", TREES)
@pytest.mark.slow
def test_the_tree_decides(name, form, tmp_path):
    root, store, files = tmp_path / "in", tmp_path / "store", files_in(TREES[name])
    if form == "folders":
        make(root, TREES[name])
    elif form == "zip":
        write(root / "all.zip", zip_(files))
    else:
        for number, (member, data) in enumerate(files.items()):
            write(root / f"{number}.tgz", tar({member: data}, "w:gz"))
    for _ in range(2):
        assert run("migrate", root, store, "--strict")[0] == 0
        assert by_folder(store) == TREES[name]
    assert run("verify", store, "--against", root, "--strict")[0] == 0
    with ImageStore.open(store) as opened:
        for number, each in enumerate(("label", "split")):
            assert (each in opened.index.column_names) == any(pair[number] for pair in TREES[name].values())


def test_an_archive_of_class_archives(migrate, tmp_path):
    inner = {"n01.tar": tar({"1.png": encode(A[0])}), "n02.zip": zip_({"2.png": encode(A[1])})}
    assert column(migrate(write(tmp_path / "all.tar", tar(inner))), "label") == ["n01", "n02"]


@pytest.mark.slow
def test_small_files_and_workers_follow_the_tree(migrate, tmp_path):
    for folder in ("greek/a", "latin/a"):
        for number in range(9):
            dump(tmp_path / "in" / folder / f"{number}.pkl", A[0])
    assert column(migrate(tmp_path / "in", workers=1), "label") == ["greek/a"] * 9 + ["latin/a"] * 9


def test_folders_that_are_named_one_by_one_hold_the_same_classes(tmp_path):
    root = make(tmp_path / "in", ["monday/cat", "tuesday/cat"])
    assert "taken for one class" in run("migrate", root / "monday", root / "tuesday", tmp_path / "store")[1]
    assert by_folder(tmp_path / "store") == {"monday/cat": ("cat", None), "tuesday/cat": ("cat", None)}


def test_a_class_keeps_its_label_when_the_tree_grows_or_shrinks(tmp_path):
    root, store = make(tmp_path / "in", ["train/greek/a", "train/greek/b"]), tmp_path / "store"
    run("migrate", root, store)
    make(root, ["train/greek/a", "train/latin/a", "val/greek/a"], "new")
    assert run("migrate", root, store, "--strict")[0] == 0
    assert run("verify", store, "--against", root, "--strict")[0] == 0
    shutil.rmtree(root)
    run("migrate", make(root, ["val/latin/a"], "last"), store)
    assert {folder: label for folder, (label, _) in by_folder(store).items()} == {
        **dict.fromkeys(["train/greek/a", "val/greek/a"], "a"),
        **dict.fromkeys(["train/latin/a", "val/latin/a"], "latin/a"),
        "train/greek/b": "b",
    }


def test_the_class_train_stays_a_class_after_its_neighbours_are_deleted(tmp_path):
    root, store = make(tmp_path / "in", ["bus", "train"]), tmp_path / "store"
    run("migrate", root, store)
    shutil.rmtree(root)
    run("migrate", make(root, ["train"], "new"), store)
    assert by_folder(store) == {"bus": ("bus", None), "train": ("train", None)}


@pytest.mark.parametrize("name", TREES)
@pytest.mark.slow
def test_a_store_that_was_begun_by_names_alone_goes_on_so(name, tmp_path, monkeypatch):
    root, store = make(tmp_path / "in", TREES[name]), tmp_path / "store"
    with monkeypatch.context() as patch:
        patch.setattr(folder_labels, "rule_for_tree", lambda *_: FolderRule())
        run("migrate", root, store)
    before = by_folder(store)
    code, output = run("migrate", make(root, TREES[name], "new"), store)
    assert (code, by_folder(store)) == (0, before)
    labels, right = ([label for label, _ in tree.values()] for tree in (before, TREES[name]))
    is_lossy = len(set(labels) - {None}) < len(set(right) - {None})
    assert ("NOT everything" in output) == is_lossy
    result = compare_with_sources(store, [root])
    assert (result.ok, result.is_complete) == (True, not is_lossy)


@pytest.mark.parametrize("part", ["", "train", "train/latin", "train/latin/a", "train/latin/a/1.png", ".."])
def test_verify_may_be_given_any_part_of_the_tree(part, tmp_path):
    root = make(tmp_path / "test" / "in", ["train/greek/a", "train/latin/a", "val/latin/a"])
    run("migrate", root, tmp_path / "store")
    assert compare_with_sources(tmp_path / "store", [root / part]).is_complete


@pytest.mark.parametrize("is_pruned", [False, True])
@pytest.mark.parametrize(("old", "new"), [("cat/0.png", "dog/0.png"), ("cat", "kitten")])
@pytest.mark.slow
def test_verify_fails_for_a_changed_class_folder_despite_an_update(old, new, is_pruned, migrate, tmp_path):
    root = make(tmp_path / "in", ["cat", "dog"])
    store = migrate(root)
    store.update([0], {"seen": [True]})
    store.update([1], {"label": ["puppy"]})
    if is_pruned:
        store.prune()
    result = compare_with_sources(tmp_path / "store.zarr", [root])
    assert result.ok and "its values of 'label'" in str(result)
    (root / old).rename(root / new)
    code, output = run("verify", tmp_path / "store.zarr", "--against", root)
    assert code == 1 and "0.png: differs in the column 'label'" in output


def test_verify_does_not_take_a_folder_of_masks_for_a_class(tmp_path):
    for folder in ("train", "outlines"):
        write(tmp_path / "in" / folder / "1.png", encode(A[0]))
    run("migrate", tmp_path / "in" / "train", tmp_path / "store", "--field", f"mask={tmp_path / 'in' / 'outlines'}")
    assert by_folder(tmp_path / "store") == {"": (None, None)}
    assert compare_with_sources(tmp_path / "store", [tmp_path / "in"]).is_complete
