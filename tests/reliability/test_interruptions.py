"""A full disk, short writes, a read-only folder and Ctrl-C: a clear error, old data whole, the handle usable."""

import contextlib
import errno
import gc
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import imagestore
from imagestore import ImageStore
from imagestore._base import fileio
from tests.kinds import refused
from tests.reliability.disk import tree_of, watching
from tests.reliability.scenarios import add, check_no_leftovers, check_stock, contents, rows

SIXTY = rows(range(60))


def check_usable(store, path, state):
    assert contents(store) == state
    add(store, [900])
    with ImageStore.open(path) as other:
        assert contents(other) == contents(store) == state | rows([900])
        other.verify()
    check_stock(path, store, whole=True)
    check_no_leftovers(path)


@contextlib.contextmanager
def disk_that_fills(path, room):
    """After `room` bytes, nothing that needs space succeeds."""

    def count(operation):
        nonlocal room
        room -= len(operation.detail[1]) if operation.kind == "write" else 0
        if room < 0 and operation.kind in ("create", "write", "make folder"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with watching(path, count):
        yield


@pytest.mark.parametrize("room", [-1, 5000, 30_000])
def test_a_full_disk(store, path, room):
    before = {name: len(data or b"") for name, data in tree_of(path).items()}
    with disk_that_fills(path, room), refused(OSError, "The disk is full"):
        add(store, range(60, 260))
    assert {name: len(data or b"") for name, data in tree_of(path).items()} == before
    check_usable(store, path, SIXTY)


def test_a_rollback_frees_space_even_if_the_metadata_cannot_be_written(store, path):
    for file in [*path.glob("image/zarr.json"), *path.glob("store.h5")]:
        file.unlink()
    before = tree_of(path).keys()
    with disk_that_fills(path, 30_000), refused(OSError, "The disk is full"):
        add(store, range(60, 260))
    assert tree_of(path).keys() == before


def test_prune_makes_room_on_a_full_disk_and_keeps_tagged_versions(store, path):
    store.tag("v1")
    store.delete([1])
    store.delete([2])

    def used():
        return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())

    def refuse(operation):
        if operation.kind == "write" and used() + len(operation.detail[1]) > capacity:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    capacity = used()
    with watching(path, refuse):
        with refused(OSError, "The disk is full"):
            store.delete([3])
        store.prune()
    assert used() < capacity
    store.verify()
    with ImageStore.open(path, version="v1") as tagged:
        assert contents(tagged) == SIXTY | {"tags": ["v1"]}
    assert contents(store) == rows({*range(60)} - {1, 2}) | {"tags": ["v1"]}


def test_a_transaction_cannot_go_on_after_a_failed_write(store, path):
    with refused(OSError, "rolled back"), store.transaction():
        add(store, [60])
        with disk_that_fills(path, 0), contextlib.suppress(OSError):
            add(store, [61])
    check_usable(store, path, SIXTY)


REALLY_FULL = """
import contextlib, os, shutil, sys, warnings, numpy as np
from click.testing import CliRunner
from imagestore import ImageStore, ImageStoreError
from imagestore._cli import commands
warnings.simplefilter("ignore")
for number, options in enumerate([{"backend": "hdf5"}, {}, {"compression": "zstd"}]):
    path = f"{sys.argv[1]}/{number}"
    with open(path + ".spare", "wb") as spare:
        spare.write(bytes(1 << 20))
    store, count = ImageStore.create(path, **options), 0
    images = np.random.default_rng(0).integers(256, size=(2000, 100, 100), dtype="uint8")
    try:
        while True:
            count += len(store.append(images[count : count + 9]))
    except ImageStoreError as error:
        assert "The disk is full" in str(error), error
    assert count == len(store) == len(ImageStore.open(path)) > 100
    os.remove(path + ".spare")
    store.update([0], {"label": 1})
    with contextlib.suppress(OSError), open(path + ".spare", "wb", buffering=0) as spare:
        while spare.write(bytes(4096)):
            pass
    assert not shutil.disk_usage(path).free
    store.prune()
    assert shutil.disk_usage(path).free and os.path.exists(path + "/imagestore.json.spare")
    for dest in ("out.h5", "out.zarr", "out.npy", "out.parquet", "out"):
        done = CliRunner().invoke(commands, ["export", path, f"{sys.argv[1]}/{dest}", "--ids", "0:50"])
        assert "Free some space" in str(done.exception), done
    assert sorted(os.listdir(sys.argv[1])) == [f"{number}", f"{number}.spare"]
    os.remove(path + ".spare")
    store.append(images[count : count + 1])
    store.verify()
    assert np.array_equal(store.read(store.ids), images[: count + 1])
    store.close()
    shutil.rmtree(path)
"""


def test_a_disk_that_is_really_full(tmp_path):
    def on_a_small_disk(*command):
        mount = 'mount -t tmpfs -o size=5m small "$0" && exec "$@"'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path, *command]
        return subprocess.run(command, capture_output=True, text=True)

    if sys.platform != "linux" or not shutil.which("unshare") or on_a_small_disk("true").returncode:
        pytest.skip("no small disk can be mounted here")
    result = on_a_small_disk(sys.executable, "-c", REALLY_FULL, tmp_path)
    assert not result.returncode, result.stderr


def test_short_writes_are_completed(store, path, monkeypatch):
    write, lengths = os.write, itertools.cycle([1, 7, 500])
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[: next(lengths)]))
        add(store, range(60, 90))
    check_usable(store, path, rows(range(90)))


def test_a_write_of_nothing_is_an_error(store, path, monkeypatch):
    with monkeypatch.context() as patch, refused(OSError, "The disk is full"):
        patch.setattr(fileio.os, "write", lambda descriptor, data: 0)
        add(store, [60])
    check_usable(store, path, SIXTY)


@contextlib.contextmanager
def read_only(top):
    modes = {path: path.stat().st_mode for path in [top, *top.rglob("*")]}
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # No permission stops root.
    try:
        for path, mode in modes.items():
            path.chmod(mode & ~0o222 | (0o555 if path.is_dir() else 0o444))
        if is_root:
            os.seteuid(65534)
        yield
    finally:
        if is_root:
            os.seteuid(0)
        for path, mode in modes.items():
            path.chmod(mode)


def test_a_read_only_folder(options):
    # Not in pytest's folder, which no other user may enter.
    with tempfile.TemporaryDirectory() as top, ImageStore.create(path := Path(top, "store"), **options) as store:
        add(store, range(60))
        assert contents(store) == SIXTY  # This also imports all that reading needs.
        store.verify()
        before = tree_of(path)
        with read_only(path.parent):
            with contextlib.suppress(PermissionError), open(path / "write.lock", "r+b"):
                pytest.skip("permissions do not bind here, as under Wine for root")
            for write in (lambda: add(store, [60]), store.prune, lambda: ImageStore.create(path, overwrite=True)):
                with refused(PermissionError, "Make the folder writable"):
                    write()
            with ImageStore.open(path) as reader:
                assert contents(reader) == SIXTY
                reader.verify()
        assert tree_of(path) == before
        check_usable(store, path, SIXTY)


_OUR_CODE = (str(Path(imagestore.__file__).parent), contextlib.__file__)


def _append(store, id_):
    add(store, [id_])


def _transaction(store, id_):
    with store.transaction():
        add(store, [id_])


def _interrupted(write, store, id_, moment):
    """Write until Ctrl-C comes. Returns the interruption, if there was one, and the places that the write passed."""
    seen = []

    def count(frame, event, _):
        # Python raises KeyboardInterrupt on entering a function and after a call into C, and so does this.
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(_OUR_CODE):
            seen.append((frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti))
            if len(seen) - 1 == moment:
                raise KeyboardInterrupt

    try:
        sys.setprofile(count)
        write(store, id_)
    except KeyboardInterrupt as interruption:
        return interruption, seen
    finally:
        sys.setprofile(None)
    return None, seen


def _is_protocol(place):
    return any(Path(code.co_filename).stem in ("writer", "lock", "interrupts") for code in place[::2])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning")
@pytest.mark.parametrize(("write", "backend"), [(_append, "hdf5"), (_transaction, "zarr")])
def test_ctrl_c_at_any_point(new_store, path, write, backend, some):
    new_store(backend=backend).close()
    with ImageStore.open(path, "a", timeout=0) as store:
        add(store, range(2))
        write(store, 2)
        first_times = {place: moment for moment, place in [*enumerate(_interrupted(write, store, 3, None)[1])][::-1]}
    protocol = sorted(moment for place, moment in first_times.items() if _is_protocol(place))
    committed = set()
    for moment in {*some(protocol, 30), *some(sorted(first_times.values()), 10)}:
        with ImageStore.create(path, backend=backend, overwrite=True), ImageStore.open(path, "a", timeout=0) as store:
            add(store, range(2))
            write(store, 2)
            # A notebook keeps the traceback, and with it all that was half done.
            kept = _interrupted(write, store, 3, moment)[0]
            if sys.platform == "win32" and moment not in protocol:
                kept = gc.collect()  # There, a file that the traceback keeps open cannot be replaced.
            state = contents(store)
            assert state in (rows(range(3)), rows(range(4)))
            committed.add(3 in state)
            add(store, [4])
            with ImageStore.open(path) as other:
                assert contents(other) == state | rows([4]), kept
    assert committed == {False, True}
    gc.collect()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning")
def test_ctrl_c_that_is_caught_within_a_transaction(new_store, path, some):
    add(store := new_store(), [0])
    with store.transaction():
        moments, kept = some(range(len(_interrupted(_append, store, 1, None)[1])), 40), []
        for moment in moments:
            kept.append(_interrupted(_append, store, 1000 + moment, moment))
            add(store, [10_000 + moment])
        kept.clear()  # Collecting what was half done must not undo later writes.
        gc.collect()
    assert contents(store).keys() >= {0, 1, *(10_000 + moment for moment in moments)}
    store.verify()


def test_ctrl_c_on_the_way_out_of_a_transaction(store, path):
    """Before any line of `__exit__` has run. The transaction must not stay open and swallow later appends."""

    def interrupt(frame, event, _):
        if event == "call":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as kept, store.transaction():  # noqa: PT012
        add(store, [60])
        sys.setprofile(interrupt)
    check_usable(store, path, SIXTY)
    assert kept.traceback


def test_a_transaction_works_in_an_exit_stack(store, path):
    with contextlib.ExitStack() as stack:
        transaction = store.transaction()
        assert hasattr(transaction, "__exit__")
        stack.enter_context(transaction)
        add(store, [60])
        assert hasattr(transaction, "__exit__")  # A debugger might look it up like this.
        add(store, [61])
        assert len(store) == 60
    check_usable(store, path, rows(range(62)))


def test_a_handle_shows_its_commit_even_if_nothing_can_be_read_after_it(store, path):
    def fail(operation):
        if operation.kind in ("read", "list") and any(earlier.kind == "rename" for earlier in done):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    with pytest.warns(UserWarning, match="The commit is safe") as caught, watching(path, fail) as done:
        add(store, [60])
    assert caught[0].filename == add.__code__.co_filename
    check_usable(store, path, rows(range(61)))
