"""The image formats that `migrate` reads. A new one is a row in `_FORMATS`, and its signature."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO

from imagestore._codecs.decoding import BadFileError, file_format
from imagestore._migrate.common.compressions import not_kept_error
from imagestore._migrate.common.inventory import ByteInventory
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.signatures import SIGNATURE_BYTES, image_format
from imagestore._migrate.common.types import Findings
from imagestore._migrate.decode.pictures import chunks
from imagestore._migrate.decode.pictures.encoded import EncodedFile
from imagestore._migrate.decode.pictures.kept import KeptPicture, keep_file
from imagestore._migrate.decode.pictures.picture import Picture
from imagestore._migrate.decode.pictures.pillow import read_with_pillow
from imagestore._migrate.decode.pictures.pnm import read_pnm
from imagestore._migrate.decode.pictures.tiff import read_tiff


def _read_and_account(
    plugin: str, account: Callable[[bytes, EncodedFile], None], file: EncodedFile
) -> Iterator[Picture]:
    pictures = read_with_pillow(file, plugin)
    first = next(pictures)  # Pillow checks the file first, and has the better messages for a damaged one.
    position = file.stream.tell()
    file.stream.seek(0)
    data = file.stream.read()
    account(data, file)
    file.stream.seek(position)
    if file_format(data) is not None:
        first = first._replace(origin=first.origin._replace(file_bytes=len(data)))
    del data
    yield first
    del first
    yield from pictures


_FORMATS: dict[str, Callable[[EncodedFile], Iterator[Picture]]] = {
    "Png": partial(_read_and_account, "Png", chunks.account_for_png),
    "Jpeg": partial(_read_and_account, "Jpeg", chunks.account_for_jpeg),
    "Gif": partial(_read_and_account, "Gif", chunks.account_for_gif),
    "WebP": partial(_read_and_account, "WebP", chunks.account_for_webp),
    "Avif": partial(_read_and_account, "Avif", chunks.account_for_avif),
    "Bmp": partial(_read_and_account, "Bmp", chunks.account_for_bmp),
    "Tiff": read_tiff,
    "Pnm": read_pnm,
}


def read_pictures(stream: BinaryIO, options: Options, findings: Findings) -> Iterator[Picture | KeptPicture]:
    """Every page or frame of an encoded image, or the file itself if it is kept."""
    if options.keeps_files:
        try:
            kept = keep_file(EncodedFile(stream, options, findings, ByteInventory(findings, stream)))
        except BadFileError as error:
            if not options.is_field:
                raise _refusal(stream, options, error) from None
        else:
            yield kept
            return
    yield from decode_pictures(stream, options, findings)


def decode_pictures(stream: BinaryIO, options: Options, findings: Findings) -> Iterator[Picture]:
    """The pixels of every page or frame. Once they end, `findings` has whatever else the file holds."""
    name = _format_name(stream)
    with ByteInventory(findings, stream, "image") as extent:
        yield from _FORMATS[name](EncodedFile(stream, options, findings, extent))


def _format_name(stream: BinaryIO) -> str:
    stream.seek(0)
    name = image_format(stream.read(SIGNATURE_BYTES)) or "Png"
    stream.seek(0)
    return name


def _refusal(stream: BinaryIO, options: Options, error: BadFileError) -> Exception:
    """The error for a file that cannot be kept. One that cannot be decoded either raises its own, with other advice."""
    pixels = next(decode_pictures(stream, options, Findings())).pixels
    stream.seek(0)
    is_other_format = file_format(stream.read(SIGNATURE_BYTES)) is None
    problem = f"is an image in the format {_format_name(stream).upper()}" if is_other_format else error.problem
    return not_kept_error(problem, pixels.shape[2:], pixels.dtype)
