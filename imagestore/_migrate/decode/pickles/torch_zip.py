"""The zip archive that `torch.save` writes: one pickle, and a member for each storage."""

import zipfile
from collections.abc import Callable
from typing import BinaryIO, cast

from imagestore._base.errors import SourceError
from imagestore._migrate.decode.pickles.allowlist import find_global
from imagestore._migrate.decode.pickles.context import Caller, LoadContext
from imagestore._migrate.decode.pickles.errors import as_source_error, damaged_error
from imagestore._migrate.decode.pickles.finalize import finalize
from imagestore._migrate.decode.pickles.machine import Machine
from imagestore._migrate.decode.pickles.reader import ByteReader, allocate
from imagestore._migrate.decode.pickles.tensors import StorageResolver, Uint8Array

_METADATA = "data.pkl version byteorder .format_version .storage_alignment .data/version .data/serialization_id"


def torch_folder(archive: zipfile.ZipFile) -> str | None:
    """The folder that holds every member, if `torch.save` wrote this archive."""
    names = archive.namelist()
    folder = names[0].partition("/")[0] + "/" if names else ""
    has_version = f"{folder}version" in names or f"{folder}.data/version" in names
    return folder if has_version and f"{folder}data.pkl" in names else None


def load_torch_zip(archive: zipfile.ZipFile, folder: str, caller: Caller, claim: Callable[[str], None]) -> object:
    """The saved object, with NumPy arrays for tensors. See `load_pickles` for what may be in it.

    `claim` is called with the name of each member that goes into the object.
    """
    if not any(member.CRC for member in archive.infolist()):
        raise SourceError(
            "was written by torch.save without checksums, which migrate needs to read it.",
            "Load it with torch.load and pass the result to imagestore.migrate, or save it again after "
            "torch.serialization.set_crc32_options(True).",
        )
    for name in _METADATA.split():
        claim(folder + name)

    def fetch(key: str, size: int) -> Uint8Array:
        try:
            member = archive.getinfo(f"{folder}data/{key}")
        except KeyError:
            raise damaged_error(f"the archive lacks the storage {key[:50]!r}") from None
        if member.file_size != size:
            raise damaged_error(f"the storage {key[:50]!r} has {member.file_size:,} bytes instead of {size:,}")
        claim(member.filename)
        context.other_input_bytes += member.compress_size
        context.reserve(size)
        data = allocate(size)
        with archive.open(member) as stream:
            ByteReader(cast(BinaryIO, stream)).read_into(data)
        return data

    try:
        big_endian = False
        if f"{folder}byteorder" in archive.namelist():
            with archive.open(f"{folder}byteorder") as stream:
                big_endian = stream.read(3) == b"big"
        with archive.open(f"{folder}data.pkl") as stream:
            context = LoadContext(ByteReader(cast(BinaryIO, stream)), find_global, caller)
            context.load_persistent = StorageResolver(fetch, ">" if big_endian else "<")
            try:
                value = Machine(context, {}).run()
            finally:
                context.load_persistent = None  # This breaks a reference cycle that holds the pixels.
            if not context.reader.at_end():
                raise damaged_error("data.pkl goes on after its end")
            return finalize(context, value)
    except SourceError:
        raise
    except Exception as error:
        raise as_source_error(error) from error
