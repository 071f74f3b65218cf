"""The changes to pixels that a user can ask for: `--mode`, `--resize`, `--max-side` and `--min-side`."""

import numpy as np

from imagestore._base.errors import SourceError
from imagestore._codecs.modes import with_channels, with_depth
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Array, Findings
from imagestore._migrate.decode.pictures.picture import Picture


def convert_picture(picture: Picture, options: Options) -> Picture:
    if options.mode == "P":
        picture = picture._replace(pixels=_as_indices(picture.pixels), bits=None)
    elif options.mode:
        picture = picture._replace(pixels=_convert_mode(picture, options.mode), bits=None)
    height, width = picture.pixels.shape[:2]
    size = new_size(height, width, options)
    if size != (height, width):
        pixels = resize_nearest(picture.pixels, *size) if options.mode == "P" else _resize(picture, *size)
        picture = picture._replace(pixels=pixels, origin=picture.origin._replace(size=(height, width)))
    return picture


def split_mode(mode: str) -> tuple[str, int | None]:
    """Split "RGB16" into ("RGB", 16). The bits are None if the mode names no depth."""
    channels = mode.rstrip("0123456789")
    return channels, int(mode[len(channels) :]) if mode != channels else None


def drops_detail(before: Array, after: Array) -> bool:
    """Whether a conversion took away colour, alpha or bits. LA loses its alpha to RGB, which has more channels."""
    old, new = before[0, 0].size, after[0, 0].size
    return new < old or (old, new) == (2, 3) or after.itemsize < before.itemsize


def may_have_alpha(pixels: Array) -> bool:
    """Pillow takes these for LA or RGBA, and weighs each pixel by its last channel when it blends them."""
    return pixels.dtype == np.uint8 and pixels.shape[2:] in ((2,), (4,))


def is_rounded_in_resizing(pixels: Array) -> bool:
    """Whether the values need more digits than float32 has. It holds every integer up to 2**24."""
    if pixels.dtype.kind == "f":
        return pixels.itemsize > 4
    return pixels.itemsize >= 4 and max(-int(pixels.min()), int(pixels.max())) > 2**24


def note_scaling(old_bits: int, new_bits: int, options: Options, findings: Findings) -> None:
    """Say so if `--mode` stretched values to a greater depth, since they may be class numbers or measurements."""
    if options.mode not in (None, "P") and new_bits > old_bits:
        factor = (2**new_bits - 1) // (2**old_bits - 1)
        findings.note(
            f"its {old_bits}-bit values were multiplied by {factor}, to fill the range of --mode {options.mode}"
        )


def new_size(height: int, width: int, options: Options) -> tuple[int, ...]:
    for limit, side in ((options.max_side, max(height, width)), (options.min_side, min(height, width))):
        if limit and side > limit:
            return max(1, round(height * limit / side)), max(1, round(width * limit / side))
    return options.resize or (height, width)


def resize_nearest(pixels: Array, height: int, width: int) -> Array:
    """Resize without blending, to the same pixels as Pillow picks, for any dtype and any number of channels."""
    from PIL import Image

    def picks(old: int, new: int) -> Array:
        positions = Image.fromarray(np.arange(old, dtype=np.int32)[None])
        return np.asarray(positions.resize((new, 1), Image.Resampling.NEAREST)).ravel()

    return pixels.take(picks(pixels.shape[0], height), axis=0).take(picks(pixels.shape[1], width), axis=1)


def no_indices_error(channels: int) -> SourceError:
    return SourceError(
        f"has {channels} channels and no palette, so --mode P has no indices to keep.",
        "Leave --mode out to keep its colours.",
        flag="--mode",
    )


def _as_indices(pixels: Array) -> Array:
    """Grey values are class numbers as they stand. Colours without a palette have no numbers."""
    if pixels.shape[2:] not in ((), (1,)):
        raise no_indices_error(pixels.shape[2])
    return pixels.reshape(pixels.shape[:2])


def _convert_mode(picture: Picture, mode: str) -> Array:
    pixels = picture.pixels
    if picture.bits or pixels.dtype == np.bool_:
        pixels = pixels.astype(np.uint8) * np.uint8(255 // (2 ** (picture.bits or 1) - 1))
    channels, bits = split_mode(mode)
    pixels = _with_channels(pixels, channels)
    return _with_depth(pixels, bits) if bits else pixels


def _with_channels(pixels: Array, channels: str) -> Array:
    planes = pixels.reshape(*pixels.shape[:2], -1)
    if planes.shape[2] > 4:
        raise SourceError(
            f"has images of {planes.shape[2]} channels, which --mode cannot make {channels}.", flag="--mode"
        )
    gains_alpha = channels.endswith("A") and planes.shape[2] in (1, 3)
    if gains_alpha and pixels.dtype.kind != "u":
        raise SourceError(
            f"has {pixels.dtype} images, for which --mode {channels} knows no opaque value.", flag="--mode"
        )
    planes = with_channels(planes, len(channels))
    return planes[..., 0] if channels == "L" else planes


def _with_depth(pixels: Array, bits: int) -> Array:
    if pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise SourceError(
            f"has {pixels.dtype} images, whose range is unknown, so --mode cannot make them {bits}-bit.",
            "Migrate them into a store of their own.",
            flag="--mode",
        )
    return with_depth(pixels, bits)


def _resize(picture: Picture, height: int, width: int) -> Array:
    from PIL import Image

    pixels = picture.pixels
    if pixels.dtype == np.bool_ or picture.bits:  # These have too few levels to blend.
        rows = ((np.arange(height) + 0.5) * pixels.shape[0] / height).astype(np.intp)
        columns = ((np.arange(width) + 0.5) * pixels.shape[1] / width).astype(np.intp)
        return np.asarray(pixels[rows[:, None], columns])
    if pixels.dtype.kind == "c":
        raise SourceError(f"has {pixels.dtype} images, which cannot be resized.")
    if pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (2,), (3,), (4,)):
        image = Image.fromarray(pixels)
        if picture.has_alpha is False and may_have_alpha(pixels):
            bands = [band.resize((width, height), Image.Resampling.LANCZOS) for band in image.split()]
            return np.asarray(Image.merge(image.mode, bands))
        return np.asarray(image.resize((width, height), Image.Resampling.LANCZOS))
    # Pillow blends other depths only as float32 planes. A bilinear filter stays within the values' range.
    planes = _as_float32(np.moveaxis(pixels.reshape(*pixels.shape[:2], -1), 2, 0))
    small = [Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR) for plane in planes]
    result = np.stack([np.asarray(plane) for plane in small], axis=2).reshape(height, width, *pixels.shape[2:])
    if pixels.dtype.kind != "f":
        # As floats, the largest 64-bit integers round up to a number that their dtype cannot hold.
        highest = min(float(pixels.max()), np.nextafter(np.iinfo(pixels.dtype).max + 1.0, 0))
        result = np.clip(np.rint(result.astype(np.float64)), pixels.min(), highest)
    return result.astype(pixels.dtype)


def _as_float32(pixels: Array) -> Array:
    try:
        with np.errstate(over="raise"):
            return pixels.astype(np.float32)
    except FloatingPointError:
        raise SourceError(
            f"has {pixels.dtype.name} values beyond 3.4e38, which cannot be resized.",
            "Migrate the images at their own size. If such values mark missing data, you can replace them with NaN.",
        ) from None
