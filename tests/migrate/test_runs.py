"""Whole runs: the command, stopping and resuming, later runs, and `verify --against`."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from imagestore import ImageStore, ImageStoreError
from imagestore._migrate import compare_with_sources
from imagestore._migrate.commit import committer
from imagestore._migrate.commit.target import source_table_of
from tests.kinds import zarr_3
from tests.migrate.helpers import A, assert_holds, column, dump, encode, pixels, run, tar, write

IMAGES = pixels(12, 10, 12)


@pytest.fixture
def batches(tmp_path):
    """Three files whose keys repeat, named so that plain sorting would put them out of order."""
    for number, name in enumerate([1, 2, 10]):
        dump(tmp_path / "in" / f"batch_{name}.pkl", dict(enumerate(IMAGES[4 * number : 4 * number + 4])))
    return tmp_path / "in"


@pytest.fixture
def small_commits(monkeypatch):
    monkeypatch.setattr(committer, "COMMIT_BYTES", 1)


@pytest.mark.parametrize("store_name", ["store.zarr", "store.h5"])
@pytest.mark.parametrize("spelling", ["folder", "pattern", "shell", "twice"])
def test_the_command(spelling, store_name, batches, tmp_path):
    sources = {
        "folder": [batches],
        "pattern": [batches / "*.pkl"],
        "shell": sorted(batches.iterdir()),
        "twice": [batches, batches / "batch_2.pkl", batches],
    }[spelling]
    code, output = run("migrate", *sources, tmp_path / store_name)
    assert code == 0
    assert "12 images from 3 sources" in output
    assert "Everything was taken" in output
    with ImageStore.open(tmp_path / store_name) as store:
        assert_holds(store, IMAGES)
        assert store.ids.tolist() == list(range(12))
        assert column(store, "key") == [0, 1, 2, 3] * 3
        assert column(store, "source")[::4] == ["batch_1.pkl", "batch_2.pkl", "batch_10.pkl"]


def test_keys_as_ids_must_be_unique(batches, migrate, tmp_path):
    with pytest.raises(ImageStoreError, match=r"--ids keys.*id 0"):
        migrate(batches, ids="keys")
    assert len(migrate(batches)) == 12
    migrate(dump(tmp_path / "a.pkl", {70: A[0], 50: A[1]}), "keyed", ids="keys")
    assert migrate(dump(tmp_path / "b.pkl", {60: A[2]}), "keyed").ids.tolist() == [70, 50, 60]


@pytest.mark.parametrize("count", [2, 300])  # Long batches are appended one by one.
def test_a_dry_run_refuses_the_keys_that_the_run_would(count, migrate, tmp_path):
    first, second = (dump(tmp_path / name, pixels(count, 10, 12, 3)) for name in "ab")
    named = dump(tmp_path / "c", {"cat": A[0], "dog": A[1]})
    assert migrate([named, first], ids="keys", dry_run=True) is None
    with pytest.raises(ImageStoreError, match=r"--ids keys cannot use .* id 0 is"):
        migrate([first, second], ids="keys", dry_run=True)
    migrate(first, ids="keys")
    assert migrate(first, dry_run=True) is None
    with pytest.raises(ImageStoreError, match="id 0 is already in"):
        migrate(second, dry_run=True)


def test_a_dry_run_tells_all_and_writes_nothing(batches, tmp_path):
    write(batches / "notes.txt", b"hello")
    dump(batches / "more.pkl", {"images": IMAGES, "mean": IMAGES[0]})
    before = sorted(tmp_path.rglob("*"))
    _, output = run("migrate", batches, tmp_path / "new" / "store", "--dry-run", "--skip-errors")
    for part in ("Would migrate 24 images from 4 sources", "10x12 uint8", "notes.txt: is a text", "'mean'", "kB"):
        assert part in output
    assert sorted(tmp_path.rglob("*")) == before


def test_a_bad_file_stops_the_run_and_the_same_command_goes_on(batches, migrate, tmp_path):
    whole = (batches / "batch_2.pkl").read_bytes()
    write(batches / "batch_2.pkl", whole[:300])
    with pytest.raises(ImageStoreError, match=r"(?s)batch_2.pkl.*truncated.*4 images.*--skip-errors"):
        migrate(batches)
    with ImageStore.open(tmp_path / "store.zarr") as store:
        assert_holds(store, IMAGES[:4])
    write(batches / "batch_2.pkl", whole)
    assert_holds(migrate(batches), IMAGES)


def test_skipped_files_and_ignored_keys_are_listed_on_every_run(batches, tmp_path):
    write(batches / "empty.pkl", b"")
    write(batches / "in.tar", tar({"bad.png": encode(IMAGES[0])[:60], "good.png": encode(IMAGES[0])}))
    dump(batches / "more.pkl", {"images": IMAGES, "mean": IMAGES[0]})
    for _ in range(2):
        code, output = run("migrate", batches, tmp_path / "store", "--skip-errors")
        assert code == 0
        for part in ("empty.pkl: is empty", "bad.png: is truncated", "more.pkl: 'mean'", "25 images", "NOT every"):
            assert part in output
    result = compare_with_sources(tmp_path / "store", [batches])
    assert [("bad.png" in line, "empty.pkl" in line) for line in sorted(result.never_migrated)] == [(0, 1), (1, 0)]


def test_a_later_run_adds_new_files_and_reports_changed_ones(batches, migrate, tmp_path):
    migrate(batches)
    dump(batches / "batch_0.pkl", IMAGES[:2])
    dump(batches / "batch_2.pkl", dict(enumerate(IMAGES[:4])))  # It has the same size as before.
    os.utime(batches / "batch_1.pkl", (1, 1))
    _, output = run("migrate", batches, tmp_path / "store.zarr")
    assert "2 images from 1 source" in output
    assert "changed" in output
    assert "batch_2.pkl" in output
    assert "batch_1.pkl" not in output
    assert_holds(migrate(batches), [*IMAGES, *IMAGES[:2]])


def test_nothing_doubles_from_another_directory_or_after_a_move_or_a_copy(batches, migrate, tmp_path, monkeypatch):
    migrate(batches)
    monkeypatch.chdir(batches)
    assert len(migrate("batch_2.pkl")) == len(migrate("../in/*")) == len(migrate(".")) == 12
    monkeypatch.chdir(tmp_path)
    assert len(migrate(shutil.copytree("in", "copy", copy_function=shutil.copyfile))) == 12
    os.renames("in", "old/moved")
    dump(tmp_path / "old/moved/batch_1.pkl", IMAGES[:2])
    _, output = run("migrate", "old", "store.zarr")
    assert "0 images" in output
    assert "changed" in output


def test_other_files_of_the_same_name_are_new(batches, migrate, tmp_path):
    migrate(batches)
    shutil.rmtree(batches)
    dump(tmp_path / "day2" / "batch_1.pkl", dict(enumerate(IMAGES[8:])))
    for _ in range(2):
        store = migrate(tmp_path / "day2")
    assert_holds(store, [*IMAGES, *IMAGES[8:]])
    assert column(store, "source")[-1] == "day2/batch_1.pkl"
    assert compare_with_sources(tmp_path / "store.zarr", [tmp_path / "day2"]).ok


def test_a_twin_in_another_class_is_new(migrate, tmp_path):
    for label in ("cat", "dog"):
        write(tmp_path / "in" / label / "1.png", encode(A[0]))
        store = migrate(tmp_path / "in")
    assert column(store, "label") == ["cat", "dog"]


def test_a_store_inside_the_sources_is_no_source(batches, migrate):
    for sources in (batches, batches, batches / "*", batches / "**"):
        assert len(migrate(sources, "in/store")) == 12
    with pytest.raises(ImageStoreError, match="store itself"):
        migrate(batches / "store", "in/store")
    with pytest.raises(ImageStoreError, match="is an imagestore"):
        migrate(batches, "other")


def test_a_forgotten_store_argument_harms_no_source(batches, migrate):
    before = {path: path.read_bytes() for path in batches.iterdir()}
    for store in ("in/batch_2.pkl", "in"):
        with pytest.raises(ImageStoreError, match="The last argument is the store"):
            migrate(batches / "batch_1.pkl", store)
    assert {path: path.read_bytes() for path in batches.iterdir()} == before


@pytest.mark.usefixtures("small_commits")
def test_a_large_source_resumes_part_way(migrate, tmp_path):
    path = dump(tmp_path / "dumps.pkl", *IMAGES.reshape(6, 2, 10, 12))
    whole = path.read_bytes()
    write(path, whole[:-100])
    with pytest.raises(ImageStoreError, match="truncated"):
        migrate(path)
    with ImageStore.open(tmp_path / "store.zarr") as store:
        assert 0 < len(store) < 12
    assert not compare_with_sources(tmp_path / "store.zarr", [path]).ok
    dump(path, *IMAGES[::-1].reshape(6, 2, 10, 12))
    assert "changed" in run("migrate", path, tmp_path / "store.zarr")[1]
    write(path, whole)
    store = migrate(path)
    assert_holds(store, IMAGES)
    assert column(store, "key") == list(range(12))


@pytest.mark.usefixtures("small_commits")
@pytest.mark.parametrize("store_name", ["store.zarr", "store.h5"])
def test_a_late_odd_size_makes_the_store_variable(store_name, batches, migrate):
    dump(batches / "batch_11.pkl", [IMAGES[0, :3], IMAGES[1]])
    store = migrate(batches, store_name)
    assert store.shape == (None, None)
    assert_holds(store, [*IMAGES, IMAGES[0, :3], IMAGES[1]])


@pytest.mark.usefixtures("small_commits")
def test_the_record_is_not_merged_without_bound(batches, migrate, monkeypatch):
    monkeypatch.setattr("imagestore._index.edits.LARGEST_SOURCES_BYTES", 1)
    assert len(source_table_of(migrate(batches))._index.parts) == 3
    assert_holds(migrate(batches), IMAGES)


def test_later_runs_keep_the_thumbnail_size(batches, migrate):
    migrate(batches / "batch_1.pkl", resize=4)
    assert migrate(batches).shape == (4, 4)
    with pytest.raises(ImageStoreError, match="begun with --resize 4x4"):
        migrate(batches, resize=8)


def test_tiles_and_compression(migrate, tmp_path):
    zarr = zarr_3()
    large = pixels(2, 1000, 1030)
    assert_holds(migrate(large, "auto.zarr"), large)
    assert_holds(migrate(large, "plain.h5"), large)
    assert_holds(migrate(IMAGES, "asked.zarr", tile=4, compression="zstd"), IMAGES)
    assert zarr.open_array(tmp_path / "auto.zarr" / "image").chunks == (1, 64, 64)
    assert zarr.open_array(tmp_path / "asked.zarr" / "image").chunks == (1, 4, 4)
    with pytest.raises(ImageStoreError, match="--tile"):
        migrate(IMAGES, "asked.zarr", tile=8)
    with pytest.raises(ImageStoreError, match="HDF5"):
        migrate(IMAGES, "no.h5", compression="zstd", dry_run=True)


def test_verify_finds_each_kind_of_difference(batches, migrate, tmp_path):
    store = migrate(batches)
    code, output = run("verify", tmp_path / "store.zarr", "--against", *batches.iterdir())
    assert (code, "12 images from 3 sources" in output) == (0, True)
    assert compare_with_sources(tmp_path / "store.zarr", [batches / "batch_2.pkl"]).others == 2

    images, status = IMAGES[4:8].copy(), (batches / "batch_2.pkl").stat()
    images[3, 9, 11] ^= 1
    dump(batches / "batch_2.pkl", dict(enumerate(images)))
    os.utime(batches / "batch_2.pkl", ns=(status.st_atime_ns, status.st_mtime_ns))
    (batches / "batch_10.pkl").unlink()
    dump(batches / "batch_11.pkl", IMAGES)
    store.delete([0])
    result = compare_with_sources(tmp_path / "store.zarr", [batches])
    assert [line.partition("batch_")[2] for line in result.mismatching] == [
        "1.pkl: gave 4 images; the store has 3",
        "2.pkl: differs in 1 image (id 7)",
    ]
    assert [os.path.basename(path) for path in result.missing + result.never_migrated] == [
        "batch_10.pkl",
        "batch_11.pkl",
    ]
    assert run("verify", tmp_path / "store.zarr", "--against", batches)[0] == 1


@pytest.mark.parametrize("labels", [[3, 1], ["cat", "dog"], None])
def test_verify_misses_labels_in_a_store_that_has_no_history_of_them(labels, migrate, tmp_path):
    if labels:
        dump(tmp_path / "in" / "batch.pkl", {"images": A[:2], "label": labels})
    else:
        for name, image in zip(["cat", "dog"], A, strict=False):
            write(tmp_path / "in" / name / "1.png", encode(image))
    store = migrate(tmp_path / "in")
    store.drop(["label"])
    store.copy(tmp_path / "copy.zarr").close()
    code, output = run("verify", tmp_path / "copy.zarr", "--strict", "--against", tmp_path / "in")
    assert code == 1 and ("differs in the column 'label'" if labels else "the label that the folders give") in output


def test_verify_expands_a_tilde_that_the_shell_left(batches, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    assert run("migrate", "~/in", "~/in/store.zarr")[0] == 0
    assert run("verify", "~/in/store.zarr", "--strict", "--against", "~/in")[0] == 0
    (batches / "batch_2.pkl").unlink()
    code, output = run("verify", "~/in/store.zarr", "--against", "~/in")
    assert code == 1 and "are now missing" in output


@pytest.mark.parametrize("options", [{}, {"skip_errors": True}, {"skip_errors": True, "dry_run": True}])
def test_a_failed_commit_stops_the_run_and_is_not_skipped(options, migrate, tmp_path, monkeypatch):
    monkeypatch.setattr(committer, "_COMMIT_BATCHES", 2)
    for number in range(6):
        dump(tmp_path / "in" / f"{number}.pkl", [{"image": A[0], "v": np.zeros(3 if number else 1_000_001, "u1")}])
    with pytest.raises(ImageStoreError, match=r"0\.pkl to 1\.pkl, where a source gives one image a label of over"):
        migrate(tmp_path / "in", **options)
    if "dry_run" not in options:
        with ImageStore.open(tmp_path / "store.zarr") as store:
            assert len(store) == 0


def test_only_files_are_offered_a_comparison(batches, migrate, caplog):
    caplog.set_level("INFO", "imagestore")
    migrate(IMAGES, "objects.zarr")
    assert "Everything was taken" in caplog.text and "--against" not in caplog.text
    migrate(batches)
    assert "--against" in caplog.text


def test_verify_takes_nan_as_equal(migrate, tmp_path):
    path = dump(tmp_path / "nan.pkl", np.full((2, 9, 8), np.nan, ">f4"))
    migrate(path)
    assert compare_with_sources(tmp_path / "store.zarr", [path]).images == 2


def started(*arguments):
    """The command in a process of its own, committing after every batch."""
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # A background job has none.
    script += (
        "from imagestore._migrate.commit import committer; committer.COMMIT_BYTES = 1\n"
        "from imagestore._cli import main; main()"
    )
    return subprocess.Popen([sys.executable, "-c", script, *map(str, arguments)], stdout=subprocess.DEVNULL)


@pytest.fixture
def many(tmp_path):
    images = pixels(60, 2, 2, 9, 8)
    for number, dumps in enumerate(images):
        dump(tmp_path / "in" / f"{number}.pkl", *dumps)
    return images.reshape(-1, 9, 8)


def images_in(path):
    try:
        with ImageStore.open(path) as store:
            return len(store)
    except FileNotFoundError:
        return 0


@pytest.mark.slow
def test_after_kills_nothing_is_lost_or_doubled(many, migrate, tmp_path):
    for enough in (1, 50, 120):
        with started("migrate", tmp_path / "in", tmp_path / "store.zarr") as process:
            while process.poll() is None and images_in(tmp_path / "store.zarr") < enough:
                time.sleep(0.003)
            process.kill()
    assert images_in(tmp_path / "store.zarr") >= 120
    assert_holds(migrate(tmp_path / "in"), many)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Ctrl-C would reach the whole console")
def test_after_ctrl_c_nothing_is_lost_or_doubled(many, migrate, tmp_path):
    for enough, presses in ((1, 1), (50, 3), (120, 1)):
        with started("migrate", tmp_path / "in", tmp_path / "store.zarr") as process:
            while process.poll() is None and images_in(tmp_path / "store.zarr") < enough:
                time.sleep(0.003)
            for _ in range(presses):
                process.send_signal(signal.SIGINT)
                time.sleep(0.002)
        assert process.returncode == 130 or presses > 1
    assert_holds(migrate(tmp_path / "in"), many)


CTRL_C_IN_A_FINALISER = """
import signal, time
from imagestore._cli import main
from imagestore._migrate.commit.committer import Committer

class Interrupts:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def interrupt_and_work(*arguments):
    Interrupts()
    for _ in range(1000):
        time.sleep(0.01)

Committer._check_format = interrupt_and_work
main()
"""


def test_ctrl_c_within_a_finaliser_still_stops_the_command(tmp_path):
    arguments = ["migrate", dump(tmp_path / "a.pkl", A), tmp_path / "store.zarr"]
    done = subprocess.run([sys.executable, "-c", CTRL_C_IN_A_FINALISER, *arguments], capture_output=True, text=True)
    assert (done.returncode, "Exception ignored" in done.stderr) == (130, False)


@pytest.mark.usefixtures("small_commits")
@pytest.mark.parametrize("calls", [1, 2, 5, 6])
def test_an_interrupt_between_batches_resumes(calls, migrate, tmp_path, monkeypatch):
    for number, dumps in enumerate(IMAGES.reshape(2, 3, 2, 10, 12)):
        dump(tmp_path / "in" / f"{number}.pkl", *dumps)
    check_format, count = committer.Committer._check_format, itertools.count(1)

    def interrupting(*arguments):
        if next(count) == calls:
            raise KeyboardInterrupt
        check_format(*arguments)

    monkeypatch.setattr(committer.Committer, "_check_format", interrupting)
    code, output = run("migrate", tmp_path / "in", tmp_path / "store.zarr")
    assert (code, "the same command resumes" in output) == (130, True)
    assert_holds(migrate(tmp_path / "in"), IMAGES)


@pytest.mark.slow
def test_two_migrations_at_once(many, tmp_path):
    processes = [started("migrate", tmp_path / "in", tmp_path / "store.zarr") for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    with ImageStore.open(tmp_path / "store.zarr") as store:
        assert_holds(store, many)
