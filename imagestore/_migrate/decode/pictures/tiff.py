"""Reads TIFF pages at their own depth, with tifffile where it can, and with Pillow where that loses nothing."""

import importlib.util
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from imagestore._base.errors import SourceError, missing_extra_error
from imagestore._migrate.common.inventory import Inventory
from imagestore._migrate.common.types import Array
from imagestore._migrate.decode.pictures.encoded import EncodedFile
from imagestore._migrate.decode.pictures.picture import Picture, indexed_picture, upright
from imagestore._migrate.decode.pictures.pillow import from_pillow, open_with_pillow, report_merged_indices
from imagestore._migrate.decode.pictures.tiff_stacks import count_planes, group_planes
from imagestore._migrate.decode.pictures.tiff_tags import account_for_tags, claim_page_bytes

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE = range(4)
_NOT_ALPHA, _UNASSOCIATED_ALPHA = 0, 2
_BUILT_IN_COMPRESSIONS = (1, 8, 32946, 32773, 34925)  # Without imagecodecs, tifffile reads deflate, PackBits and LZMA.
_MAX_BYTES_PER_PIXEL = 8  # A wider pixel counts as several against the limit.


def read_tiff(file: EncodedFile) -> Iterator[Picture]:
    import tifffile

    # With `_multifile`, tifffile would open the other files that OME metadata names.
    with tifffile.TiffFile(file.stream, name="image.tif", _multifile=False) as tiff:
        _check_complete(tiff)
        planes = _list_planes(tiff, file)
        page: Any = None
        for group in group_planes(tiff, len(planes), file):
            pictures = []
            for number, plane in (planes[each] for each in group):
                page = page if plane and page and page.index == number else tiff.pages.get(number, aspage=True)
                pictures.append(_read_page(page, plane, file))
            if len(pictures) > 1:
                axis = 2 if file.options.layout == "CHW" else 0
                pictures = [pictures[0]._replace(pixels=np.stack([p.pixels for p in pictures], axis), has_alpha=False)]
            yield pictures.pop()


def _list_planes(tiff: Any, file: EncodedFile) -> list[tuple[int, int]]:
    """Check and account for every page before any is decoded. A plane is a page's number and a number within it."""
    planes: list[tuple[int, int]] = []
    total = largest = 0
    file.extent.claim(0, 16 if tiff.is_bigtiff else 8)
    with Inventory(file.findings, "previews or pyramid levels in the TIFF pages", range(len(tiff.pages))) as pages:
        for number in range(len(tiff.pages)):
            page = tiff.pages.get(number, aspage=True)
            claim_page_bytes(page, file)
            _account_for_levels(page, file)
            if page.is_reduced and number:
                continue
            count = count_planes(page)
            _check_page(page, count, file)
            total, largest = total + count * page.nbytes, max(largest, page.nbytes)
            file.reserve(total, largest)
            account_for_tags(page, file)
            planes += [(number, plane) for plane in range(count)]
            pages.claim(number)
    return planes


def _account_for_levels(page: Any, file: EncodedFile) -> None:
    for inner in page.pages if page.subifds else ():
        if not inner.is_reduced:
            raise SourceError(
                "keeps its full image below a preview, as a camera's raw file does.", "Export it as a plain TIFF."
            )
        claim_page_bytes(inner, file)
        file.findings.leave_out("the previews or pyramid levels below its TIFF pages")


def _check_page(page: Any, planes: int, file: EncodedFile) -> None:
    pixel_bytes = page.samplesperpixel * (page.dtype.itemsize if page.dtype else 1)
    weight = max(-(-page.samplesperpixel // 4), -(-pixel_bytes // _MAX_BYTES_PER_PIXEL))
    file.check_pixels(page.imagelength * page.imagedepth, page.imagewidth * weight)
    file.check_pixels(page.tilelength * page.tiledepth, page.tilewidth * weight)
    ends = [offset + count for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True)]
    if planes > 1:
        if not page.is_final:
            raise SourceError(
                f"is a stack of {planes} images in one compressed or tiled TIFF page.", "Save it with a page for each."
            )
        ends.append(page.dataoffsets[0] + planes * page.nbytes)
        file.extent.claim(page.dataoffsets[0], ends[-1])
    if max(ends, default=0) > page.parent.filehandle.size:
        raise SourceError(f"is a truncated TIFF: page {page.index} reaches past its end.")


def _check_complete(tiff: Any) -> None:
    """Raise if the chain of pages is broken. tifffile only logs that, and returns the pages that it reached."""
    pages = len(tiff.pages)
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    link = tiff.filehandle.read(tiff.tiff.offsetsize)
    if not pages or len(link) < tiff.tiff.offsetsize or struct.unpack(tiff.tiff.offsetformat, link)[0]:
        raise SourceError(f"is a truncated or damaged TIFF: it breaks off after {pages} pages.")
    if (
        pages > 1
        and tiff.is_imagej
        and (images := tiff.imagej_metadata.get("images", 1)) > pages * tiff.pages[0].samplesperpixel
    ):
        raise SourceError(f"is an ImageJ stack of {images} images in {pages} pages.", "Save it again, or as .npy.")


def _read_page(page: Any, plane: int, file: EncodedFile) -> Picture:
    bits = int(np.max(page.bitspersample))
    as_stored = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE)
    if not as_stored and bits > 8:
        raise SourceError(f"is a {bits}-bit TIFF that is neither grey nor RGB; converting it would cut bits.")
    if page.imagedepth > 1:
        raise SourceError("is a TIFF volume.", "Save its slices as pages or as .npy.")
    if not as_stored and plane:
        raise SourceError("is a stack in one TIFF page that is neither grey nor RGB.", "Save it with a page for each.")
    if not as_stored:
        return _read_page_with_pillow(page, file)
    is_inverted = page.photometric == _WHITE_IS_ZERO and bits <= 8 and page.dtype.kind in "bu"
    if is_inverted:
        # tifffile marks every bool array so, and gives it back as it was.
        file.findings.warn("its values were inverted, since the TIFF says that 0 is white; if it is a mask, look at it")
    elif page.photometric == _WHITE_IS_ZERO:
        file.findings.leave_out("the TIFF tag that says to show low values as white")
    try:
        pixels = _read_samples(page, plane)
    except (ValueError, NotImplementedError, ImportError) as error:
        if not _lacks_codec(page, bits):
            raise
        if _pillow_is_exact(page, bits):
            return _read_page_with_pillow(page, file)
        raise missing_extra_error(
            "codecs", f"is a compressed {bits}-bit TIFF; to keep every bit, reading it"
        ) from error
    pixels = np.moveaxis(pixels[:, 0], 0, 2).reshape(page.imagelength, page.imagewidth, -1)
    pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    pixels = pixels.astype(np.uint8) if bits == 1 else pixels
    orientation = page.tags.valueof("Orientation")
    if page.photometric == _PALETTE and pixels.ndim == 2:
        colours = page.colormap.T
        colours = colours >> 8 if colours.max() > 255 else colours  # Some writers store 8-bit entries.
        used = np.unique(pixels)
        if file.options.keeps_indices:
            return upright(indexed_picture(pixels, used.tolist(), colours[used]), orientation)
        report_merged_indices(colours[used], file.findings)
        return upright(Picture(colours.astype(np.uint8)[pixels]), orientation)
    if is_inverted:
        pixels = pixels.copy()
        grey = pixels if pixels.ndim == 2 else pixels[..., 0]  # Any other samples, such as alpha, are not shades.
        np.subtract(np.uint8(2**bits - 1), grey, out=grey)
    has_alpha = page.extrasamples[-1] != _NOT_ALPHA if page.extrasamples else None
    return upright(Picture(pixels, bits if bits in (1, 2, 4) else None, has_alpha=has_alpha), orientation)


def _read_samples(page: Any, plane: int) -> Array:
    """The samples, with the axes (separate samples, depth, H, W, interleaved samples)."""
    if not plane:
        return np.asarray(page.asarray(squeeze=False, maxworkers=1))
    handle = page.parent.filehandle
    handle.seek(page.dataoffsets[0] + plane * page.nbytes)
    stored = np.frombuffer(handle.read(page.nbytes), page.dtype.newbyteorder(page.parent.byteorder))
    return stored.astype(page.dtype).reshape(page.shaped)


def _lacks_codec(page: Any, bits: int) -> bool:
    """Whether the page needs imagecodecs, and that is not installed."""
    is_plain = page.compression in _BUILT_IN_COMPRESSIONS and page.predictor in (1, 2) and bits in (1, 8, 16, 32, 64)
    return not is_plain and importlib.util.find_spec("imagecodecs") is None


def _pillow_is_exact(page: Any, bits: int) -> bool:
    """Whether Pillow reads this page exactly. In others it swaps bytes, drops a sign or a channel, or scales."""
    is_unsigned = page.dtype.kind in "bu"
    if page.samplesperpixel > 1:
        has_rgb_or_rgba = (page.samplesperpixel, *page.extrasamples) in ((3,), (4, _UNASSOCIATED_ALPHA))
        return bits == 8 and is_unsigned and page.photometric == _RGB and has_rgb_or_rgba
    if bits in (1, 8):
        return is_unsigned
    if page.photometric != _BLACK_IS_ZERO or (bits, page.dtype.kind) == (16, "f"):
        return False
    return (bits == 16 and is_unsigned) or (bits in (16, 32) and page.parent.byteorder == "<")


def _read_page_with_pillow(page: Any, file: EncodedFile) -> Picture:
    image = open_with_pillow(file, "Tiff")
    image.seek(page.index)
    picture = from_pillow(image, file.options, file.findings)
    if (orientation := page.tags.valueof("Orientation")) in range(2, 9):  # Pillow turns a TIFF as it loads it.
        picture = picture._replace(origin=picture.origin._replace(orientation=int(orientation)))
    if page.dtype.itemsize > 1:  # Pillow holds every integer of over 8 bits, except uint16, as int32.
        return picture._replace(pixels=picture.pixels.astype(page.dtype.newbyteorder("=")))
    return picture
