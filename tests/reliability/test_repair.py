"""`imagestore repair` makes a damaged store sound, says what is lost, and destroys nothing."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import imagestore
from imagestore import DamagedStoreError, ImageStore
from imagestore._cli import commands
from imagestore._format.manifest import with_checksum
from tests.deltas import as_if_large
from tests.golden import HERE
from tests.kinds import KINDS, assert_same, refused
from tests.reliability.disk import Disk, plant, tree_of, watching
from tests.reliability.scenarios import OPTIONS, SPARE, add, contents, manifest_of, pixels, rows
from tests.reliability.test_damage import damaged_ids, flip, part, segment

MANIFEST = "imagestore.json"
SIXTY = rows(range(60))


@pytest.fixture(params=["zarr", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("hdf5", "zstd", "png"))])
def options(request):
    return OPTIONS[request.param]


@pytest.fixture
def closed(store):
    store.close()


def run(*arguments):
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def repair(path):
    """Repair a store and return what was said, once it is clear that it was said beforehand and nothing is gone."""
    before = tree_of(path)
    plan = run("repair", path, "--dry-run")
    assert tree_of(path) == before
    said = run("repair", path)
    assert said.startswith(plan.removesuffix("Nothing was changed.\n"))
    after = [data for data in tree_of(path).values() if data]
    for name, data in before.items():
        if data and not name.endswith(("zarr.json", "store.h5")):
            assert any(kept.startswith(data.rstrip(b"\0")) for kept in after), name
    assert "needs no repair" in run("repair", path)
    with ImageStore.open(path) as store:
        store.verify()
    return said


def check_usable(path, state):
    with ImageStore.open(path, "a") as store:
        assert contents(store) == state
        add(store, range(900, 930))
        store.verify()
        assert contents(store) == state | rows(range(900, 930))


def without(ids):
    return rows({*range(60)} - {*ids})


def test_a_sound_store_is_left_alone_but_for_gaining_a_spare(closed, path):
    before = tree_of(path)
    (path / SPARE).unlink()
    assert run("repair", path) == f"{path} needs no repair. It has 60 images.\n"
    assert tree_of(path) == before


@pytest.mark.parametrize("harm", [os.unlink, lambda file: flip(file, 300), lambda file: os.truncate(file, 0)])
def test_the_manifest_comes_back_with_all_of_the_last_commit(new_store, path, harm):
    with as_if_large(), new_store() as store:
        add(store, range(9))
        store.tag("v1")
        store.add_field("guess", lambda images: ~images)
        store.rename({"guess": "mask"})
        store.attrs["about"] = "cats"
        store.update([1], {"label": -1})
        store.delete([2])
        state = pickle.dumps(store)
    before = tree_of(path)
    harm(path / MANIFEST)
    with refused(OSError, "imagestore repair"):
        ImageStore.open(path)
    assert f"Restore it from {SPARE}.\nNo image is lost." in repair(path)
    assert tree_of(path).items() >= before.items()
    with pickle.loads(state) as store:
        assert contents(store) == rows({*range(9)} - {2}) | {1: -1, "attrs": {"about": "cats"}, "tags": ["v1"]}


def test_a_damaged_spare_is_found_and_made_anew(closed, path):
    flip(path / SPARE, 300)
    with ImageStore.open(path) as store, refused(DamagedStoreError, "cannot stand in"):
        store.verify()
    assert f"{SPARE} has changed" in run("repair", path)
    assert (path / SPARE).read_bytes() == (path / MANIFEST).read_bytes()


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(HERE / "format-1.tar.xz", folder, filter="data")
    return folder


@pytest.mark.parametrize("name", [*(kind.name for kind in KINDS), "migrated-zarr", "migrated-hdf5"])
def test_the_manifest_of_a_released_store_is_rebuilt_from_its_files(released, path, name):
    shutil.copytree(released / name, path)
    (path / MANIFEST).unlink()
    with refused(FileNotFoundError, "imagestore repair"):
        ImageStore.open(path)
    for write in (ImageStore.create, lambda path: imagestore.migrate(released / "sources", path)):
        with refused(FileExistsError, "imagestore repair"):
            write(path)
    assert "Rebuild it from the other files" in repair(path)
    with ImageStore.open(released / name) as old, ImageStore.open(path, "a") as new:
        assert new.index.equals(old.index)
        images, fields = new.read(new.ids), manifest_of(released / name)["fields"].keys() - {"image"}
        assert_same(images, old.read(old.ids))
        extra = {field: old.field(field).read(old.ids[:1]) for field in fields}
        new.append(images[:1], [77 if isinstance(old.ids.tolist()[0], int) else "new"], fields=extra)
        new.verify()
        for field in fields:
            assert_same(new.field(field).read(old.ids), old.field(field).read(old.ids))


def test_a_rebuilt_store_knows_its_sources(released, path, tmp_path):
    shutil.copytree(released / "migrated-zarr", path)
    (path / MANIFEST).unlink()
    repair(path)
    with imagestore.migrate(released / "sources", path) as store:
        assert len(store) == 4
    run("verify", path, "--against", released / "sources")


@pytest.mark.parametrize("kind", ["zarr", "hdf5", "zstd"])
@pytest.mark.parametrize("edit", [False, True])
def test_a_spare_that_an_earlier_release_left_behind_is_not_trusted(new_store, path, kind, edit):
    with new_store(**OPTIONS[kind]) as store:
        add(store, range(40))
        stale = (path / SPARE).read_bytes()
        add(store, range(40, 50))
        if edit:
            store.delete([45, 3])
            store.update([7], {"label": -1})
        add(store, range(50, 60))
    (path / SPARE).write_bytes(stale)
    (path / MANIFEST).unlink()
    assert "no spare of the last commit" in repair(path)
    check_usable(path, without([3, 45]) | {7: -1} if edit else SIXTY)


@pytest.mark.parametrize(("kind", "cause"), [("zarr", "kept as deltas"), ("png", "kept as files")])
def test_what_cannot_be_rebuilt_is_left_as_it_is(new_store, path, kind, cause):
    with as_if_large(), new_store(**OPTIONS[kind]) as store:
        add(store, range(9))
        store.delete([2] if kind == "zarr" else [])
    (path / SPARE).unlink()
    (path / MANIFEST).unlink()
    before = tree_of(path)
    with refused(DamagedStoreError, f"{cause}.*Nothing was changed"):
        run("repair", path)
    assert tree_of(path) == before


def test_other_folders_and_newer_stores_are_refused(new_store, path, tmp_path):
    new_store().close()
    with refused(FileNotFoundError, "no store at"):
        run("repair", tmp_path)
    assert os.listdir(tmp_path) == ["store"]
    (path / MANIFEST).write_bytes(with_checksum((path / MANIFEST).read_bytes().replace(b'"version":1', b'"version":2')))
    with refused(DamagedStoreError, "upgrade imagestore"):
        run("repair", path)


@pytest.mark.parametrize("number", [1, -1])
@pytest.mark.parametrize("harm", ["cut", "flip", "delete", "zeros"])
def test_only_the_damaged_images_are_lost(closed, path, number, harm):
    file, entry, ids = segment(path, number)
    {
        "cut": lambda: os.truncate(file, entry["end"] - 1),
        "flip": lambda: flip(file, entry["end"] - 20),
        "delete": file.unlink,
        "zeros": lambda: file.write_bytes(b"\1" * entry["size"]),
    }[harm]()
    lost = ids[-1:] if harm in ("cut", "flip") else ids
    assert f"with the ids {lost[:20]}" in repair(path)
    assert json.loads((path / "repair-1/lost-ids.json").read_bytes()) == lost
    check_usable(path, without(lost))


def test_no_earlier_snapshot_reads_the_padding(new_store, path):
    with new_store() as store:
        add(store, range(3))
        store.tag("whole")
        add(store, range(3, 6))
        store.tag("cut")
        state = pickle.dumps(store)
    file, entry, _ = segment(path, 0)
    os.truncate(file, entry["end"] - 1)
    assert "The version 'cut' needs a damaged file" in repair(path)
    with ImageStore.open(path) as store, ImageStore.open(path, version="whole") as whole:
        assert contents(whole) == rows(range(3)) | {"tags": ["whole"]} and len(store) == 5
    with refused(OSError, "Open it again"):
        pickle.loads(state)


def test_a_repair_can_be_undone_when_a_sound_file_turns_up(closed, path):
    file, _, _ = segment(path, -1)
    data = file.read_bytes()
    file.unlink()
    repair(path)
    shutil.copytree(path / "repair-1", path, dirs_exist_ok=True)
    file.write_bytes(data)
    run("repair", path)
    check_usable(path, SIXTY)


@pytest.mark.parametrize("harm", [os.unlink, lambda file: flip(file, 900), lambda file: os.truncate(file, 99)])
def test_ids_that_count_up_outlive_their_index_file(closed, path, options, harm):
    harm(part(path, -1))
    said = repair(path)
    if options.get("compression") == "png":
        assert "with the ids [55, 56, 57, 58, 59]" in said
        check_usable(path, rows(range(55)))
    else:
        assert "Their columns are lost" in said and "No image is lost" in said
        check_usable(path, SIXTY | dict.fromkeys(range(55, 60)))


def test_other_ids_are_lost_with_their_index_file(new_store, path):
    with new_store() as store:
        store.append(pixels(range(5)), list("abcde"))
        store.append(pixels([5]), ["f"])
    part(path, 0).unlink()
    assert "Lost: 5 images whose ids are not known." in repair(path)
    with ImageStore.open(path) as store:
        assert_same(store.read(["f"]), pixels([5]))
        assert len(store) == 1


def test_a_damaged_delta_loses_only_its_edits(new_store, path):
    with as_if_large(), new_store() as store:
        add(store, range(20))
        store.update([1], {"label": -1})
        store.delete([2, 3])
        store.append(pixels([3]), [3], columns={"label": -3})
    entry = manifest_of(path)["index"]["parts"][0]
    for delta in (*entry["deleted"], *entry["updates"]["label"]):
        flip(path / "index" / delta["name"], 300)
    said = repair(path)
    assert "brings back up to 2 deleted rows" in said and "In up to 1 row, 'label' goes back" in said
    check_usable(path, rows(range(20)) | {3: -3})


def with_added_field(new_store, path, *, early=(), late=(), **options):
    """Twenty rows, of which some were deleted before `mask` was added and some after. Returns their part's entry."""
    with as_if_large(), new_store() as store:
        add(store, range(20))
        store.delete(list(early))
        store.add_field("mask", lambda images: ~images, **options)
        store.delete(list(late))
    return manifest_of(path)["index"]["parts"][0]


def check_contents(path, state, fields):
    with ImageStore.open(path, "a") as store:
        assert contents(store) == state and list(manifest_of(path)["fields"]) == fields
        store.prune()
        store.verify()


@pytest.mark.parametrize(
    ("early", "lost"), [([], []), ([0, 5, 6, 18], [18, 19]), ([0, 5, 6, 17], []), ([18, 19], [17, 18, 19])]
)
def test_damaged_deletions_bring_back_only_rows_that_have_every_field(new_store, path, early, lost):
    for delta in with_added_field(new_store, path, early=early, late=[7, 10])["deleted"]:
        os.truncate(path / "index" / delta["name"], 99)
    assert (f"with the ids {lost}" if lost else "No image is lost") in repair(path)
    check_contents(path, rows({*range(20)} - {*early, *lost}), ["image", "mask"])


@pytest.mark.parametrize(
    ("column", "early", "options", "is_kept"),
    [
        ("row", [], {}, True),
        ("crc32c", [3], {}, True),
        ("crc32c", [3], {"shape": (None, None, *pixels([0]).shape[3:])}, True),
        ("row", [3], {}, False),
        ("size", [], {"shape": (None, None, *pixels([0]).shape[3:])}, False),
        ("crc32c", [], {"compression": "png"}, False),
    ],
)
def test_no_row_is_lost_with_the_index_of_an_added_field(new_store, path, column, early, options, is_kept):
    (delta,) = with_added_field(new_store, path, early=early, **options)["updates"][f"imagestore:mask:{column}"]
    flip(path / "index" / delta["name"], 300)
    assert damaged_ids(path, r"repair`\.\nUntil it is mended, the \d+ images .* cannot be checked") == []
    masks = tree_of(path / "mask")
    assert ("No image is lost" if is_kept else "Lost: the field 'mask'") in repair(path)
    assert all(data == masks[name] for name, data in tree_of(path / "mask").items())
    check_contents(path, rows({*range(20)} - {*early}), ["image", "mask"] if is_kept else ["image"])


def test_a_dropped_field_comes_back_when_its_index_turns_up(new_store, path):
    (delta,) = with_added_field(new_store, path, early=[3])["updates"]["imagestore:mask:row"]
    data = (file := path / "index" / delta["name"]).read_bytes()
    file.unlink()
    assert "Lost: the field 'mask'" in run("repair", path)
    shutil.copytree(path / "repair-1", path, dirs_exist_ok=True)
    file.write_bytes(data)
    run("repair", path)
    check_contents(path, rows({*range(20)} - {3}), ["image", "mask"])


def test_rows_that_only_an_extra_field_would_cost_can_be_kept(new_store, path):
    with_added_field(new_store, path)
    entry = manifest_of(path)["fields"]["mask"]["segments"][-1]
    os.truncate(path / "mask" / entry["name"], entry["end"] - 1)
    assert "To keep 1 row whose main image is sound, call store.drop(['mask'])" in run("repair", path, "--dry-run")
    with ImageStore.open(path, "a") as store:
        store.drop(["mask"])
    run("repair", path)
    check_contents(path, rows(range(20)), ["image"])


def test_a_missing_segment_that_only_a_version_needs_is_noticed(new_store, path):
    with new_store() as store:
        add(store, range(3), masks=True)
        store.tag("masked")
        store.drop("mask")
        store.tag("plain")
    shutil.rmtree(path / "mask")
    with ImageStore.open(path) as store, refused(DamagedStoreError, "The version 'masked' needs this file"):
        store.verify()
    assert "The version 'masked' needs a damaged file" in repair(path)
    check_contents(path, rows(range(3)) | {"tags": ["plain"]}, ["image"])


@pytest.mark.parametrize("is_whole", [False, True])
def test_an_old_manifest_gives_way_to_the_spare_unless_its_files_came_back_too(new_store, path, is_whole):
    with new_store() as store:
        add(store, range(3))
        old = {file: file.read_bytes() for file in (path / MANIFEST, *path.glob("index/*" if is_whole else MANIFEST))}
        add(store, range(3, 9))
    for file, data in old.items():
        file.write_bytes(data)
    assert ("needs no repair" if is_whole else "is older than the other files") in run("repair", path)
    check_usable(path, rows(range(3 if is_whole else 9)))


def test_a_damaged_history_or_record_of_sources_loses_no_image(path, tmp_path):
    np.save(tmp_path / "source.npy", pixels(range(5)))
    with imagestore.migrate(tmp_path / "source.npy", path) as store:
        store.delete([4])
    for pattern, remedy in [("*.json", "only earlier snapshots"), ("*-sources-*", "Forget that 1 source")]:
        next(path.glob(f"index/{pattern}")).unlink()
        assert remedy in repair(path)
    with ImageStore.open(path) as store:
        assert contents(store) == rows(range(4))


def test_a_repair_that_would_leave_nothing_is_refused(new_store, path):
    with new_store() as store:
        add(store, range(3), masks=True)
    shutil.rmtree(path / "mask")
    with refused(DamagedStoreError, r"(?s)nothing was changed.*store\.drop"):
        run("repair", path)
    with ImageStore.open(path, "a") as store:
        store.drop("mask")
        store.prune()
        store.verify()


def test_a_store_whose_only_record_of_ids_is_lost_is_left_for_other_libraries(new_store, path):
    with new_store() as store:
        store.append(pixels(range(5)), list("abcde"))
    part(path, 0).unlink()
    with refused(DamagedStoreError, r"(?s)nothing was changed.*from a copy\. Failing that, zarr or h5py"):
        run("repair", path)


def test_a_repair_that_is_cut_short_can_be_run_again(new_store, path, tmp_path_factory, some):
    with new_store() as store:
        add(store, range(50))
        store.delete([1])
        add(store, range(50, 60))
    file, entry, ids = segment(path, 1)
    os.truncate(file, entry["end"] - 1)
    (path / MANIFEST).unlink()
    start = tree_of(path.parent)
    with watching(path.parent) as operations:
        run("repair", path)
    disk = Disk(start, operations)
    cuts = {frozenset(tree.items()): tree for at in range(len(operations) + 1) for tree in disk.after_power_cuts(at)}
    for tree in some(list(cuts.values())[::2], 4):
        copy = plant(tree, tmp_path_factory.mktemp("cut") / "top") / "store"
        run("repair", copy)
        check_usable(copy, without([1, ids[-1]]))
        shutil.rmtree(copy)
