"""The write lock. The system frees it if its holder dies, and a forked child does not inherit it."""

import errno
import io
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from imagestore._base import fileio
from imagestore._base.errors import DamagedStoreError, DiskError, LockTimeoutError
from imagestore._base.interrupts import interrupt_safe_contextmanager
from imagestore._storage.local import LocalFolder

WRITE_LOCK = "write.lock"
QUEUE_LOCK = "queue.lock"
TIMEOUT = 120.0
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.001, 0.05
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)

_LOCK_FILES: "weakref.WeakValueDictionary[int, LockFile]" = weakref.WeakValueDictionary()


def _open_or_create(name: str, flags: int) -> int:
    return fileio.retry_while_locked(lambda: os.open(name, flags | os.O_CREAT, 0o666))


class LockFile(io.FileIO):
    """Closing it frees its lock. A file's `with` runs no Python code, so Ctrl-C cannot keep that from happening."""

    holder: int | None = None  # This is the id of the thread that holds the lock.

    def __init__(self, path: Path) -> None:
        super().__init__(path, "r+", opener=_open_or_create)
        self.path = path
        _LOCK_FILES[id(self)] = self

    def take(self, deadline: float) -> bool:
        """Wait for the lock until `deadline` on the monotonic clock, and return whether it was taken."""
        started = time.monotonic()
        while not self._try_to_take():
            now = time.monotonic()
            if now >= deadline:
                return False
            time.sleep(min(max((now - started) / 50, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))
        self.holder = threading.get_ident()
        return True

    def _try_to_take(self) -> bool:
        import filelock

        try:
            return filelock.lock_descriptor(self.fileno(), blocking=False)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise DiskError(
                f"The file system of {self.path.parent} has no file locks (flock: {error.strerror}), so writers "
                "could not take turns. Write the store on a local disk and copy its folder here, or mount this one "
                "with locks. Reading needs none."
            ) from error

    def release(self) -> None:
        """Free the lock at once. After a mere close, Windows or a child that is just starting may keep it a while."""
        import filelock

        if self.holder and not self.closed:
            self.holder = None
            filelock.unlock_descriptor(self.fileno())


def _open_files() -> list[LockFile]:
    # `valuerefs` makes a copy, since other threads may add files meanwhile.
    files = (reference() for reference in _LOCK_FILES.valuerefs())
    return [file for file in files if file and not file.closed]


def _close_in_child() -> None:
    for file in _open_files():
        file.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_in_child)


class WriteLock(LockFile):
    """The lock of a store. See `locked`."""

    def __init__(self, folder: LocalFolder) -> None:
        with fileio.translate_os_errors(folder.root):
            super().__init__(folder.path(WRITE_LOCK))
        self.folder = folder

    def wait(self, timeout: float) -> None:
        """Take the lock, after the writer that was already waiting for it."""
        root, deadline = self.folder.root, time.monotonic() + timeout
        held = [file for file in _open_files() if file.holder == threading.get_ident() and file.path == self.path]
        if any(os.path.sameopenfile(file.fileno(), self.fileno()) for file in held):
            raise LockTimeoutError(
                f"This thread has a transaction open on {root} through another handle, so waiting would never "
                "end. Write through that handle, or after its block."
            )
        # Without the queue, a writer in a loop would take the lock again while the others sleep.
        with fileio.translate_os_errors(root), LockFile(self.folder.path(QUEUE_LOCK)) as queue:
            try:
                taken = queue.take(deadline) and self.take(deadline)
            finally:
                queue.release()
        if not taken:
            raise LockTimeoutError(
                f"Another writer has held {root} for {timeout:g} s. Let it finish, or wait longer with "
                "ImageStore.open(path, 'a', timeout=seconds)."
            )

    def check_held(self) -> None:
        """Refuse to go on if the folder now at our path is not the one that we locked."""
        if sys.platform == "win32":  # Windows lets no one move or delete an open file.
            return
        if not (self.path.exists() and os.path.samestat(os.fstat(self.fileno()), self.path.stat())):
            raise DamagedStoreError(
                f"{self.folder.root} or its {WRITE_LOCK} was moved or deleted during a write, so nothing was "
                "committed. Open the store again and repeat the write."
            )


@interrupt_safe_contextmanager
def locked(folder: LocalFolder, timeout: float = TIMEOUT) -> Iterator[WriteLock]:
    """Hold a store's write lock for the length of a `with` block."""
    with WriteLock(folder) as lock:
        try:
            lock.wait(timeout)
            yield lock
        finally:
            lock.release()
