"""Reads PGM and PPM samples as they are stored. Pillow would rescale them, and cut colour to 8 bits."""

import math
import re
from collections.abc import Iterator

import numpy as np

from imagestore._base.errors import SourceError
from imagestore._migrate.common.inventory import COMMENTS
from imagestore._migrate.decode.pictures.encoded import EncodedFile
from imagestore._migrate.decode.pictures.picture import Picture
from imagestore._migrate.decode.pictures.pillow import open_with_pillow, read_with_pillow

_NUMBER = rb"(?:\s|#[^\n]*\n)+(\d{1,9})"
_COMMENT = re.compile(rb"P\d[\s\d]{1,32}#")
_HEADER = re.compile(rb"\s*P([2356])" + _NUMBER * 3 + rb"\s")


def read_pnm(file: EncodedFile) -> Iterator[Picture]:
    data = file.stream.read()
    file.extent.claim_all()
    if _COMMENT.match(data):
        file.findings.excepted.add(COMMENTS)
    if data[:2] in (b"P1", b"P4"):
        image = open_with_pillow(file, "Ppm")
        _, _, offset, _ = image.tile[0]
        if data[:2] == b"P4":
            rest = data[offset + -(-image.width // 8) * image.height :].strip()
        else:
            rest = re.sub(rb"\s|#[^\n]*", b"", data[offset:])[image.width * image.height :]
        if rest:
            raise SourceError("is a PBM file with more after its first image.", "Split it, as with pamsplit.")
        yield from read_with_pillow(file, "Ppm")
        return
    position, end = 0, len(data.rstrip())
    while position < end:
        header = _HEADER.match(data, position)
        if not header or not all(map(int, header.groups())) or int(header[4]) > 65535:
            raise SourceError(f"is a PNM image with a damaged header at byte {position}.")
        kind, width, height, max_value = map(int, header.groups())
        file.check_pixels(height, width)
        shape = (height, width, 3) if kind in (3, 6) else (height, width)
        stored, count = np.dtype(">u2" if max_value > 255 else "u1"), math.prod(shape)
        if kind in (2, 3):
            samples, position = np.array(data[header.end() :].split()).astype(np.int64), end
        else:
            position = header.end() + count * stored.itemsize
            whole = position <= len(data)
            samples = np.frombuffer(data, stored, count if whole else 0, header.end())
        if len(samples) != count or samples.min() < 0 or samples.max() > max_value:
            raise SourceError(f"is a truncated or damaged PNM image: it should have {count:,} samples.")
        yield Picture(samples.astype(stored.newbyteorder("=")).reshape(shape))
