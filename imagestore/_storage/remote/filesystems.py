"""Requests to any other fsspec file system."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from imagestore._storage.remote.transports import (
    MAX_CONCURRENT_REQUESTS,
    Reply,
    Span,
    arguments,
    check_length,
    relative_names,
)
from imagestore._storage.remote.url import Url

if TYPE_CHECKING:
    import fsspec


class FsspecTransport:
    """Any other file system. It does not tell which version of an object a range came from.

    Many synchronous file systems read a range through one of fsspec's buffered files, which asks for the file's size
    and then reads megabytes ahead. Such a file holds no connection, so we keep it open, without its buffer.
    """

    def __init__(self, url: Url, options: Mapping[str, Any]) -> None:
        import fsspec

        if url.scheme not in {*fsspec.available_protocols(), *fsspec.registry}:
            raise ImportError  # `translate_error` then says which packages to install.
        self._fs, self._root = fsspec.url_to_fs(url.with_user, **{**options, "skip_instance_cache": True})
        # A synchronous file system, such as FTP, may have only one connection.
        self._slots = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS if self._fs.async_impl else 1)
        self._may_buffer = not self._fs.async_impl
        self._files: dict[str, fsspec.spec.AbstractBufferedFile] = {}

    async def get(self, name: str, span: Span | None) -> Reply:
        if not span:
            return Reply(await self.call("cat_file", name))
        async with self._slots:
            return Reply(await asyncio.to_thread(self._read_range, f"{self._root}/{name}", span))

    def _read_range(self, path: str, span: Span) -> bytes:
        start, end = span
        # The file is taken out while in use, so a failure drops it and a cancelled read cannot move it under the next.
        file = self._files.pop(path, None) or self._open_unbuffered(path)
        if file is None:
            return check_length(self._fs.cat_file(path, start=start, end=end), span)
        file.seek(start)
        data = check_length(file.read(end - start), span)
        self._files[path] = file
        return data

    def _open_unbuffered(self, path: str) -> "fsspec.spec.AbstractBufferedFile | None":
        """The file, or None if this file system's files are of another kind."""
        import fsspec

        if not self._may_buffer:
            return None
        self._fs.invalidate_cache()
        file = self._fs.open(path, "rb")
        if isinstance(file, fsspec.spec.AbstractBufferedFile):
            # Some file systems, such as FTP, ignore `cache_type="none"`.
            file.cache = fsspec.caching.BaseCache(file.blocksize, file._fetch_range, file.size)
            return file
        with file:
            self._may_buffer = False
        return None

    async def call(
        self, method: str, name: str, *, local: str | None = None, data: bytes | None = None, **options: Any
    ) -> Any:
        path = f"{self._root}/{name}"
        async with self._slots:
            self._fs.invalidate_cache()
            self._files.clear()  # After a new manifest or an upload, their sizes may be out of date.
            if method == "cp_file":
                target = f"{self._root}/{options['to']}"
                await asyncio.to_thread(self._fs.makedirs, target.rpartition("/")[0], exist_ok=True)
                return await asyncio.to_thread(self._fs.cp_file, path, target)
            if method in ("put_file", "pipe_file"):
                await asyncio.to_thread(self._fs.makedirs, path.rpartition("/")[0], exist_ok=True)
            result = await asyncio.to_thread(getattr(self._fs, method), *arguments(path, local, data), **options)
        return relative_names(result, path) if method == "find" else result

    async def close(self) -> None:
        pass
