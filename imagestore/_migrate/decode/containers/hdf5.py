"""Reads an HDF5 file as nested dicts of arrays that stay on disk."""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from imagestore._base.errors import SourceError
from imagestore._migrate.common.inventory import ByteInventory, Inventory
from imagestore._migrate.common.limits import check_group_depth
from imagestore._migrate.common.types import Array, Findings, LazyArray, Unusable
from imagestore._migrate.decode.containers import matlab
from imagestore._migrate.decode.containers.document import StreamContext
from imagestore._migrate.find.names import natural_key

if TYPE_CHECKING:
    import h5py

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SIGNATURE_OFFSETS = (0, 512, 1024, 2048, 4096)


def is_hdf5(head: bytes) -> bool:
    return any(head.startswith(_SIGNATURE, offset) for offset in _SIGNATURE_OFFSETS)


def read_hdf5(stream: BinaryIO, head: bytes, context: StreamContext, extent: ByteInventory) -> Iterator[object]:
    import h5py

    with h5py.File(stream, "r") as file:
        _account_for_attributes(file.attrs, context.findings)
        yield _hdf5_tree(file, context, 0)
    start = next(offset for offset in _SIGNATURE_OFFSETS if head.startswith(_SIGNATURE, offset))
    # What comes before the start is the user's own, except for MATLAB's header.
    extent.claim(0 if head.startswith(b"MATLAB") else start, _hdf5_end(stream, start))


def _hdf5_end(stream: BinaryIO, start: int) -> int:
    """Where the HDF5 data ends, by the superblock at `start`."""
    stream.seek(start)
    block = stream.read(128)
    version = block[8]
    size, first = (block[13], 24 + 4 * version) if version < 2 else (block[9], 12)
    base, _, end = (int.from_bytes(block[first + n * size :][:size], "little") for n in range(3))
    return start + end - base


def _hdf5_tree(group: "h5py.Group", context: StreamContext, depth: int) -> dict[str, object]:
    import h5py

    check_group_depth(depth)
    values: dict[str, object] = {}
    matlab_classes = {}
    with Inventory(context.findings, "HDF5 links that lead to no group or dataset", group) as links:
        for name in sorted(group, key=natural_key):
            if isinstance(group.get(name, getlink=True), h5py.ExternalLink):
                values[name] = Unusable("a link to another file")
            elif isinstance(node := group.get(name), h5py.Group | h5py.Dataset):
                _account_for_attributes(node.attrs, context.findings)
                if isinstance(node, h5py.Group):
                    values[name] = _hdf5_tree(node, context, depth + 1)
                else:
                    values[name] = _hdf5_dataset(group, name, node, context.findings)
                matlab_classes[name] = node.attrs.get(matlab.CLASS)
        links.claim(*values)
    return values | matlab.as_shown(values, matlab_classes, context)


def _hdf5_dataset(group: "h5py.Group", name: str, node: "h5py.Dataset", findings: Findings) -> object:
    import h5py

    dtype = node.dtype
    if h5py.check_ref_dtype(dtype):
        return Unusable("references to other datasets, as in a MATLAB cell array")
    if h5py.check_enum_dtype(dtype):
        findings.leave_out(f"the names that an HDF5 enum gives the numbers of {name!r}")
    if node.is_virtual or node.external:
        # libhdf5 reads a file that it cannot find as zeros.
        return Unusable("a dataset whose values lie in other files; migrate those")
    if not node.shape:
        return node[()] if node.shape is not None else None

    # This holds the name and not the open dataset, since a file may have a million datasets.
    def read(start: int, stop: int) -> Array:
        try:
            return np.asarray(group[name][start:stop])
        except OSError:
            if not _load_filters(group[name]):
                raise
        return np.asarray(group[name][start:stop])

    return LazyArray(node.shape, dtype, read, (node.chunks or (1,))[0])


def _load_filters(node: "h5py.Dataset") -> bool:
    """Load hdf5plugin if the dataset needs a filter that h5py lacks, and return whether it did."""
    import h5py

    def missing() -> list[str]:
        properties = node.id.get_create_plist()
        filters = map(properties.get_filter, range(properties.get_nfilters()))
        return [
            f"{number} {title.decode('latin1')[:20]}".strip()
            for number, _, _, title in filters
            if not h5py.h5z.filter_avail(number)
        ]

    if not missing():
        return False
    with contextlib.suppress(ImportError):
        importlib.import_module("hdf5plugin")  # Importing it registers its filters.
    if lacking := missing():
        raise SourceError(
            f"compresses {node.name} with the HDF5 filter {lacking[0]}, which is not installed.",
            "For Blosc, LZ4, Zstandard and other common filters, run: pip install hdf5plugin",
        )
    return True


def _account_for_attributes(attributes: Mapping[str, object], findings: Findings) -> None:
    with Inventory(findings, "HDF5 attributes", attributes) as names:
        names.claim(*matlab.ATTRIBUTES)
