"""Checking and decoding image files: JPEG with simplejpeg, and the rest with Pillow.

Both decode JPEG with libjpeg-turbo, to the same pixels. So Pillow stands in where simplejpeg has no wheel.
"""

import contextlib
import functools
import importlib
import io
import math
import re
import struct
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from imagestore._base.arrays import Array
from imagestore._base.errors import BadValueError
from imagestore._codecs import png_depth
from imagestore._codecs.modes import apply_orientation, with_channels, with_depth
from imagestore._codecs.records import LONGEST_FILE, FileFormat, ImageFile
from imagestore._codecs.seek_index import is_intact_baseline, make_seek_index
from imagestore._format.geometry import Size

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile as PillowImage

_SIGNATURES = {
    FileFormat.JPEG: re.compile(rb"\xff\xd8\xff"),
    FileFormat.PNG: re.compile(rb"\x89PNG\r\n\x1a\n"),
    FileFormat.WEBP: re.compile(rb"RIFF....WEBP", re.DOTALL),
}
_PILLOW_PLUGINS = {FileFormat.JPEG: "Jpeg", FileFormat.PNG: "Png", FileFormat.WEBP: "WebP"}
_DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, IndexError, KeyError, RuntimeError, struct.error)
_HARMLESS_JPEG_WARNINGS = re.compile("extraneous bytes|unknown JFIF revision|Unknown Adobe color|Invalid SOS")
_EXIF_ORIENTATION = 0x0112

_MOST_PIXELS = 500_000_000
# Pillow refuses every image above this size. We take one if its file is as large as a photograph's would be.
_MOST_PIXELS_OF_SMALL_FILE = 178_956_970
_MOST_PIXELS_PER_BYTE = 100


class BadFileError(BadValueError):
    """A file cannot be kept as it is. `problem` has no subject, so that the caller can name the file."""


def file_format(data: bytes) -> FileFormat | None:
    """The format that a file's first bytes announce, if it is one that can be kept."""
    return next((known for known, signature in _SIGNATURES.items() if signature.match(data)), None)


def check_file(data: bytes, *, as_indices: bool = False, trust: bool = False) -> ImageFile:
    """Read all of a file once, so that one which cannot be read raises `BadFileError` now and not during training.

    With `as_indices`, a palette or grey file is marked as holding numbers. `trust` lifts the limits on its pixels.
    """
    format_ = file_format(data)
    if format_ is None:
        raise BadFileError(f"is not a JPEG, PNG or WebP file: it starts with {data[:12]!r}.", "Convert it to one.")
    if len(data) > LONGEST_FILE:
        raise BadFileError(f"has {len(data):,} bytes, past the limit of {LONGEST_FILE:,}.", "Store it in tiles.")
    with _translate_decoder_errors(format_):
        image = _open(data, format_)
        if not trust:
            _refuse_bomb(image.height, image.width, len(data))
        if (frames := getattr(image, "n_frames", 1)) > 1:
            raise BadFileError(
                f"is an animation, and only the first of its {frames} frames would be read.",
                "Store the frames as images of their own.",
            )
        as_indices = as_indices and image.mode in ("1", "L", "P", "I", "I;16")
        file = ImageFile(data, format_, image.height, image.width, len(image.getbands()), as_indices=as_indices)
        file = _check_jpeg(file, image) if format_ == FileFormat.JPEG else _check_with_pillow(file, image)
    return file._replace(height=file.width, width=file.height) if file.orientation >= 5 else file


def decode_file(file: ImageFile, channels: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A file's upright pixels, as a field with these channels and this dtype shows them."""
    return present(decode_upright(file, math.prod(channels)), file, channels, dtype)


def decode_upright(file: ImageFile, field_channels: int = 1) -> Array:
    """A file's upright pixels in its own depth, as (H, W, C). A damaged one raises `BadFileError`.

    They have the file's own channels, unless it is a JPEG and its decoder can add those of the field at no cost.
    """
    with _translate_decoder_errors(file.format):
        pixels = _try_simplejpeg(file, field_channels)
        if pixels is None:
            image = _open(file.data, file.format)
            _require_size(file, image.height, image.width)
            pixels = _decode_with_pillow(file, image)
    return apply_orientation(pixels, file.orientation)


def decode_window(data: bytes, size: Size, colour_space: str, has_usual_sampling: bool) -> Array:
    """The pixels of a small JPEG file that the kernel has cut, as (H, W, C). They are not turned upright."""
    simplejpeg = _load_simplejpeg()
    try:
        if simplejpeg and has_usual_sampling:
            pixels: Array = simplejpeg.decode_jpeg(data, colour_space)
            return pixels
        from PIL import Image

        # Opening it as a file would take longer than decoding it does.
        mode = "L" if colour_space == "GRAY" else "RGB"
        image = Image.frombytes(mode, size[::-1], data, "jpeg", mode, "")
        return np.frombuffer(image.tobytes(), np.uint8).reshape(*size, -1)
    except _DECODER_ERRORS as error:
        raise BadFileError(f"does not agree with its seek index ({error}).") from None


def choose_colour_space(file_channels: int, field_channels: int) -> str:
    """What to decode a JPEG to. libjpeg's grey for a colour file is not Pillow's, so it is never asked for that."""
    if field_channels == 4:
        return "RGBA"
    return "GRAY" if file_channels == 1 and field_channels < 3 else "RGB"


def present(pixels: Array, file: ImageFile, channels: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Some of what `decode_upright` gave, in the channels and dtype of a field."""
    pixels = with_channels(pixels, math.prod(channels))
    if file.as_indices and pixels.itemsize <= dtype.itemsize:
        pixels = pixels.astype(dtype, copy=False)
    else:
        pixels = with_depth(pixels, 8 * dtype.itemsize)
    return pixels if channels else pixels[..., 0]


def read_orientation(image: "PillowImage") -> int:
    """An open file's EXIF orientation, from 1 to 8. Tags that cannot be read turn nothing, as in any viewer.

    Pillow decodes a PNG file to find its tags. Decode it first, so that damage to its pixels is not passed over here.
    """
    try:
        tag = image.getexif().get(_EXIF_ORIENTATION)
    except (SyntaxError, ValueError, struct.error):
        return 1
    return next((number for number in range(2, 9) if number == tag), 1)


@contextlib.contextmanager
def _translate_decoder_errors(format_: FileFormat) -> Iterator[None]:
    try:
        yield
    except BadFileError:
        raise
    except _DECODER_ERRORS as error:
        raise BadFileError(
            f"is a truncated or corrupt {format_.name} file ({error}).", "Get an intact copy, or leave it out."
        ) from None


def _refuse_bomb(height: int, width: int, file_bytes: int) -> None:
    limit = min(_MOST_PIXELS, max(_MOST_PIXELS_OF_SMALL_FILE, _MOST_PIXELS_PER_BYTE * file_bytes))
    if height * width > limit:
        raise BadFileError(
            f"would decode to {height:,} x {width:,} pixels, past the limit of {limit:,} for a file of its size.",
            "If it is no decompression bomb, store its pixels in tiles, with compression='zstd'.",
            flag="--trust",
        )


def _require_size(file: ImageFile, height: int, width: int) -> None:
    """Refuse a file whose own size is not the one on record, before memory is set aside for it."""
    upright = (width, height) if file.orientation >= 5 else (height, width)
    if upright != (file.height, file.width):
        raise ValueError("it is not of the size that was recorded")


def _open(data: bytes, format_: FileFormat) -> "PillowImage":
    """Open a file with its plugin's own class, which skips Pillow's global size limit. Ours applies instead."""
    plugin = _PILLOW_PLUGINS[format_]
    opener = getattr(importlib.import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")
    image: PillowImage = opener(io.BytesIO(data))
    return image


@functools.cache
def _load_simplejpeg() -> ModuleType | None:
    try:
        return importlib.import_module("simplejpeg")
    except ImportError:
        return None


def _simplejpeg_size(data: bytes) -> tuple[int, int] | None:
    """A JPEG's height and width, or None if it is left to Pillow, as those with unusual subsampling are."""
    if simplejpeg := _load_simplejpeg():
        with contextlib.suppress(ValueError, KeyError):
            height, width, _, _ = simplejpeg.decode_jpeg_header(data, strict=False)
            return int(height), int(width)
    return None


def _try_simplejpeg(file: ImageFile, field_channels: int) -> Array | None:
    """None leaves a file to Pillow, which also takes those with harmless faults, such as bytes after the last block."""
    simplejpeg = _load_simplejpeg()
    is_grey_or_colour_jpeg = file.format == FileFormat.JPEG and file.channels in (1, 3)
    if simplejpeg and is_grey_or_colour_jpeg and (size := _simplejpeg_size(file.data)):
        _require_size(file, *size)
        with contextlib.suppress(ValueError):
            pixels: Array = simplejpeg.decode_jpeg(file.data, choose_colour_space(file.channels, field_channels))
            return pixels
    return None


def _check_jpeg(file: ImageFile, image: "PillowImage") -> ImageFile:
    """The kernel's walk through a baseline file proves that it decodes, and is faster than decoding it."""
    orientation = read_orientation(image)
    seek_index = make_seek_index(file.data, orientation)
    if not (seek_index or is_intact_baseline(file.data)):
        _require_decodable_jpeg(file, image)
    return file._replace(orientation=orientation, seek_index=seek_index, has_colour=file.channels > 1)


def _require_decodable_jpeg(file: ImageFile, image: "PillowImage") -> None:
    """simplejpeg stops at libjpeg's first warning, and Pillow at none. One that costs no pixels is left to Pillow."""
    if (simplejpeg := _load_simplejpeg()) and _simplejpeg_size(file.data):
        try:
            # The smallest scale still reads every bit.
            simplejpeg.decode_jpeg(file.data, "CMYK" if file.channels == 4 else "GRAY", min_height=1, min_width=1)
            return
        except ValueError as error:
            if not _HARMLESS_JPEG_WARNINGS.search(str(error)):
                raise
    from PIL import Image

    # Unlike `image.load`, this refuses a truncated file even where a program has set LOAD_TRUNCATED_IMAGES.
    Image.frombytes(image.mode, image.size, file.data, "jpeg", image.mode, "")


def _check_with_pillow(file: ImageFile, image: "PillowImage") -> ImageFile:
    if file.format == FileFormat.PNG:
        _open(file.data, file.format).verify()  # Decoding alone ignores the checksums of the pixel data.
    pixels = _decode_with_pillow(file, image)
    channels = pixels.shape[2]
    return file._replace(
        channels=channels,
        orientation=read_orientation(image),
        dtype=pixels.dtype.name,
        has_colour=channels >= 3 and any((pixels[..., 0] != pixels[..., other]).any() for other in (1, 2)),
        has_transparency=channels in (2, 4) and bool(pixels[..., -1].min() < np.iinfo(pixels.dtype).max),
    )


def _decode_with_pillow(file: ImageFile, image: "PillowImage") -> Array:
    """The pixels as the file has them, as (H, W, C)."""
    raw_mode = png_depth.raw_mode_of(image) if file.format == FileFormat.PNG else ""
    if raw_mode in png_depth.MODES_OF_16_BITS:
        return png_depth.read_16_bit_png(lambda: _open(file.data, file.format), raw_mode)
    image.load()
    if image.mode in ("I", "I;16"):
        pixels = np.asarray(image).astype(np.uint16)
    elif file.as_indices:
        bits = 1 if image.mode == "1" else png_depth.BITS_OF_STRETCHED_MODES.get(raw_mode, 8)
        pixels = np.asarray(image.convert("L") if image.mode == "1" else image) // np.uint8(255 // (2**bits - 1))
    else:
        mode = _plain_mode(image)
        pixels = np.asarray(image if mode == image.mode else image.convert(mode))
    return pixels.reshape(image.height, image.width, -1)


def _plain_mode(image: "PillowImage") -> str:
    """The mode in which an 8-bit image's numbers are its colours, and its transparency is alpha."""
    if "transparency" in image.info and image.mode in ("P", "L", "RGB"):
        return "LA" if image.mode == "L" else "RGBA"
    if image.mode in ("L", "LA", "RGB", "RGBA"):
        return image.mode
    return "L" if image.mode == "1" else "RGB"
