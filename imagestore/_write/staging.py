"""The files that a transaction has written and must make durable before it commits."""

from pathlib import Path

from imagestore import _files
from imagestore._files import Output
from imagestore._folder import LocalFolder

_MOST_OPEN = 16


class Staging:
    """Keeps each file open until it is synced: a write error is only reported to an open descriptor."""

    def __init__(self, folder: LocalFolder) -> None:
        self.folder = folder
        self._open: dict[str, Output] = {}
        self._folders: set[Path] = set()

    def create(self, name: str) -> Output:
        """A new, empty file, in place of any leftover of this name."""
        if name in self._open:
            self._open.pop(name).close()
        path = self.folder.path(name)
        _files.make_folder(path.parent)
        # The root too: a killed writer may have made the folder and never synced its name.
        self._folders |= {path.parent, self.folder.root}
        return self._keep(name, Output(path, new=True))

    def reopen(self, name: str) -> Output:
        """An existing file."""
        return self._open.get(name) or self._keep(name, Output(self.folder.path(name), new=False))

    def _keep(self, name: str, output: Output) -> Output:
        self._open[name] = output
        if len(self._open) > _MOST_OPEN:
            self._finish(next(iter(self._open)))
        return output

    def _finish(self, name: str) -> None:
        self._open[name].sync()
        self._open.pop(name).close()

    def sync(self) -> None:
        """Make everything written so far durable, contents and names."""
        for name in list(self._open):
            self._finish(name)
        for path in sorted(self._folders):
            _files.sync_folder(path)
        self._folders.clear()

    def close(self) -> None:
        """Close what is still open, without syncing it."""
        while self._open:
            self._open.popitem()[1].close()
