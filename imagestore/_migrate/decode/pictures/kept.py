"""Checks an image file for `--compression original`, which stores its bytes rather than its pixels.

Every byte reaches the store, so there is nothing to account for. The image reads as its pixels would have been stored.
"""

from typing import NamedTuple

import numpy as np

from imagestore._codecs.decoding import BadFileError, check_file
from imagestore._codecs.encoded import EncodedCodec
from imagestore._codecs.records import FileFormat, ImageFile
from imagestore._format.compression import can_hold
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Array, Findings, KeptFile, Origin, Pixels
from imagestore._migrate.decode.pictures.convert import no_indices_error, note_scaling, split_mode
from imagestore._migrate.decode.pictures.encoded import EncodedFile
from imagestore._migrate.decode.pictures.picture import MODE_NAMES
from imagestore._migrate.decode.pictures.pillow import open_with_pillow, palette_origin
from imagestore._write.files import hidden_by

_PNG_DEPTH, _PNG_COLOUR_TYPE = 24, 25  # A PNG file has these two numbers at these bytes.
_PNG_GREY, _PNG_PALETTE = b"\0", b"\3"
_CHANNELS_BY_PNG_COLOUR_TYPE = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}


class KeptPicture(NamedTuple):
    """What takes the place of a `Picture`. `--mode` has been applied to it."""

    pixels: KeptFile
    mode: str
    origin: Origin


def keep_file(encoded: EncodedFile) -> KeptPicture:
    """Check the file, and raise `BadFileError` if it cannot be kept."""
    options, data = encoded.options, encoded.stream.read()
    is_png = data.startswith(b"\x89PNG")
    colour_type = data[_PNG_COLOUR_TYPE : _PNG_COLOUR_TYPE + 1] if is_png else b""
    grey_bits = data[_PNG_DEPTH] if colour_type == _PNG_GREY else None
    low_bits = grey_bits if grey_bits in (1, 2, 4) and not options.mode else None
    file = check_file(data, as_indices=options.keeps_indices or bool(low_bits), trust=options.trust)
    origin = Origin()
    if file.as_indices and colour_type == _PNG_PALETTE:
        origin = palette_origin(open_with_pillow(encoded, "Png"))
    pixels = _as_shown(file, options)
    if options.is_field and not fits_png(pixels):
        raise BadFileError("is of a kind whose field is stored as pixels.")
    size = file.height * file.width * file.channels * pixels.dtype.itemsize
    encoded.reserve(size, size)
    _note_hidden(pixels, encoded.findings)
    note_scaling(grey_bits or 8 * np.dtype(file.dtype).itemsize, 8 * pixels.dtype.itemsize, options, encoded.findings)
    if options.mode == "P" or origin.colours:
        mode = "P"
    else:
        mode = MODE_NAMES[(*pixels.shape, 1)[2]] + str(16 if pixels.dtype == np.uint16 else low_bits or "")
    return KeptPicture(pixels, mode, origin._replace(orientation=file.orientation, file_bytes=len(data)))


def fits_png(pixels: Pixels) -> bool:
    """A field is kept as files only if this is true, since any of its images may have to be encoded anew."""
    return can_hold("png", pixels.shape, pixels.dtype.name)


def as_png_file(pixels: Array) -> KeptFile:
    """A file for a field's pixels that came as an array or in another format, or that had to be turned."""
    native = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("="))
    return KeptFile(EncodedCodec(compression="png").encode_file(native), native.shape, native.dtype, is_original=False)


def _as_shown(file: ImageFile, options: Options) -> KeptFile:
    channels, dtype = _own_channels(file), file.dtype
    if options.mode == "P":
        if channels > 1:
            raise no_indices_error(channels)
    elif options.mode:
        letters, bits = split_mode(options.mode)
        channels, dtype = len(letters), f"uint{bits}" if bits else dtype
    size = (file.height, file.width)
    return KeptFile(file, size if channels == 1 else (*size, channels), np.dtype(dtype))


def _own_channels(file: ImageFile) -> int:
    """CMYK and palettes read as RGB, and a transparent colour makes no alpha channel."""
    if file.as_indices:
        return 1
    if file.format == FileFormat.PNG:
        return _CHANNELS_BY_PNG_COLOUR_TYPE[file.data[_PNG_COLOUR_TYPE]]
    return min(file.channels, 3) if file.format == FileFormat.JPEG else file.channels


def _note_hidden(pixels: KeptFile, findings: Findings) -> None:
    if hidden := hidden_by(pixels.file, pixels.shape[2:], pixels.dtype.name):
        findings.note(f"reads without its {' and '.join(hidden)}, which the stored file keeps")
