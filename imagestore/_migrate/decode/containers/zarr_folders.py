"""Reads a Zarr folder as nested dicts of arrays that stay on disk."""

import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from imagestore._base.optional import require_zarr
from imagestore._migrate.common.inventory import Inventory, list_names
from imagestore._migrate.common.limits import check_group_depth
from imagestore._migrate.common.types import Findings, LazyArray, Unusable
from imagestore._migrate.find.ignored import IgnoredFiles
from imagestore._migrate.find.names import is_clutter, natural_key

_NODE_FILES = ("zarr.json", ".zarray", ".zgroup")
_METADATA = (*_NODE_FILES, ".zattrs", ".zmetadata")
_CHUNK_KEY = re.compile(r"(c[./])?(\d+([./]\d+)*)")


def read_zarr(path: str, findings: Findings, *, all_levels: bool = False) -> object:
    """The folder's arrays. Of a pyramid, only the full-size level is given, unless `all_levels` is set."""
    root = Path(path)
    with Inventory(findings, "files beside the Zarr arrays", _files_in(root, findings)) as files:
        return _ZarrReader(root, findings, files, all_levels).read(root, 0)


def _files_in(root: Path, findings: Findings | None = None) -> Iterator[str]:
    """The files and links under a folder, by relative name. Those that are ignored are accounted for in `findings`."""
    ignored = IgnoredFiles(findings or Findings())
    for top, folders, files in os.walk(root):
        prefix = Path(top).relative_to(root).as_posix() if top != str(root) else ""
        links = [folder for folder in folders if os.path.islink(os.path.join(top, folder))]
        for name in filter(is_clutter, {*files, *folders}):
            ignored.add_path(os.path.join(top, name))
        for name in sorted(files + links):
            if not is_clutter(name):
                yield f"{prefix}/{name}" if prefix else name
        folders[:] = sorted(folder for folder in folders if not is_clutter(folder))
    ignored.report()


class _ZarrReader:
    def __init__(self, root: Path, findings: Findings, files: Inventory, all_levels: bool) -> None:
        self._root, self._findings, self._files, self._all_levels = root, findings, files, all_levels

    def read(self, folder: Path, depth: int) -> object:
        check_group_depth(depth)
        own = folder.relative_to(self._root).as_posix()
        prefix = f"{own}/" if depth else ""
        self._files.claim(own, *(prefix + name for name in _METADATA))
        if _has_pickled_chunks(folder):
            return Unusable("a Zarr array of pickled objects, which could run any code when read")
        zarr_format = 3 if (folder / "zarr.json").exists() else 2
        require_zarr(zarr_format, f"Reading a folder in Zarr format {zarr_format}")
        import zarr

        node = zarr.open(str(folder), mode="r")
        if node.attrs:
            self._findings.leave_out(f"Zarr attributes ({list_names(node.attrs, len(node.attrs))})")
        if isinstance(node, zarr.Group):
            # Members are opened by their paths, so that each is checked before zarr reads its metadata.
            names = [c.name for c in folder.iterdir() if any((c / file).exists() for file in _NODE_FILES)]
            members = {name: self.read(folder / name, depth + 1) for name in sorted(names, key=natural_key)}
            return members if self._all_levels else self._without_lower_levels(members, dict(node.attrs))
        file_shape = getattr(node, "shards", None) or node.chunks
        grid = [math.ceil(side / max(1, length)) for side, length in zip(node.shape, file_shape, strict=True)]
        chunks = [prefix + name for name in _files_in(folder) if _is_chunk(name, grid)]
        self._files.claim(*chunks)
        if not node.shape:
            return node[()]
        if len(chunks) < math.prod(grid):
            self._findings.note("chunks that a Zarr array lacks were read as its fill value, as zarr reads them")
        dtype = np.dtype(node.dtype)
        return LazyArray(node.shape, dtype, lambda start, stop: np.asarray(node[start:stop]), node.chunks[0])

    def _without_lower_levels(self, members: dict[str, object], attributes: dict[str, object]) -> dict[str, object]:
        lower = _lower_levels(attributes) & members.keys()
        with Inventory(self._findings, "the smaller levels of a pyramid, which --images can name", members) as levels:
            kept = {name: value for name, value in members.items() if name not in lower}
            levels.claim(*kept)
        return kept


def _is_chunk(name: str, grid: list[int]) -> bool:
    """Whether the file is a chunk or a shard of an array that has this many along each axis."""
    if not grid:
        return name in ("0", "c")
    key = _CHUNK_KEY.fullmatch(name)
    indices = re.split("[./]", key[2]) if key else []
    return len(indices) == len(grid) and all(int(index) < count for index, count in zip(indices, grid, strict=True))


def _lower_levels(attributes: dict[str, Any]) -> set[str]:
    """The members that OME-Zarr's `multiscales` lists after the full-size one."""
    inner = attributes.get("ome")
    try:
        pyramids = (inner if isinstance(inner, dict) else attributes)["multiscales"]
        paths = [[level["path"].partition("/")[0] for level in each["datasets"]] for each in pyramids]
        return {path for levels in paths for path in levels} - {levels[0] for levels in paths}
    except (LookupError, TypeError, AttributeError):
        return set()


def _has_pickled_chunks(folder: Path) -> bool:
    """Format 2 lets an array name pickle as a codec, and zarr would unpickle its chunks with no check."""
    if not (folder / ".zarray").exists():
        return False
    metadata = json.loads((folder / ".zarray").read_bytes())
    codecs = [*(metadata.get("filters") or ()), metadata.get("compressor")]
    return any(codec and codec.get("id") == "pickle" for codec in codecs)
