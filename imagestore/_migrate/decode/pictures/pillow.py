"""Decodes images with Pillow, and restores the samples that Pillow would truncate or rescale."""

import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from imagestore._base.errors import SourceError
from imagestore._codecs import png_depth
from imagestore._codecs.decoding import read_orientation
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Array, Findings, Origin
from imagestore._migrate.decode.pictures.encoded import EncodedFile
from imagestore._migrate.decode.pictures.picture import Picture, indexed_origin, upright


def open_with_pillow(file: EncodedFile, plugin: str) -> Any:
    """Open an image with one plugin's own class, which skips Pillow's global size limit. Ours applies instead."""
    if plugin == "Avif" and not _has_avif():
        raise SourceError("is an AVIF image, which this Pillow cannot read.", 'Run: pip install "pillow>=11.3"')
    file.stream.seek(0)
    image = getattr(importlib.import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")(file.stream)
    file.check_pixels(image.height, image.width)
    return image


def _has_avif() -> bool:
    from PIL import features

    return "avif" in features.get_supported_modules()


def read_with_pillow(file: EncodedFile, plugin: str) -> Iterator[Picture]:
    if plugin == "Png":
        open_with_pillow(file, plugin).verify()  # Decoding alone ignores the checksums of the pixel data.
    image = open_with_pillow(file, plugin)
    raw_mode = png_depth.raw_mode_of(image) if plugin == "Png" else ""
    frames = getattr(image, "n_frames", 1)
    if raw_mode in png_depth.MODES_OF_16_BITS:
        if frames > 1:
            raise SourceError("is an animated 16-bit PNG, which cannot be read at full depth.")
        file.reserve(_decoded_bytes(image) * 2, _decoded_bytes(image) * 2)
        pixels = png_depth.read_16_bit_png(lambda: open_with_pillow(file, plugin), raw_mode)
        yield upright(Picture(pixels), read_orientation(image))
        return
    for frame in range(frames):
        image.seek(frame)
        file.check_pixels(image.height, image.width)  # A GIF's frames can grow.
        file.reserve(frames * _decoded_bytes(image), _decoded_bytes(image))
        picture = from_pillow(image, file.options, file.findings)
        if (bits := png_depth.BITS_OF_STRETCHED_MODES.get(raw_mode)) and picture.pixels.ndim == 2:
            picture = picture._replace(pixels=picture.pixels // np.uint8(255 // (2**bits - 1)), bits=bits)
        yield picture


def _decoded_bytes(image: Any) -> int:
    bytes_per_pixel = 3 if image.mode == "P" else len(image.getbands())
    return int(image.height * image.width * (2 if image.mode.startswith("I") else bytes_per_pixel))


def report_merged_indices(used_colours: Array, findings: Findings) -> None:
    """Report a palette that gives several of the indices in use one colour. There is a row for each such index."""
    if len(np.unique(used_colours, axis=0)) < len(used_colours):
        findings.leave_out("the palette indices, some of which share a colour (--mode P keeps them)")


def _used_colours(image: Any) -> Array:
    """The colour and alpha of each index that a palette image uses."""
    used = [index for _, index in image.getcolors()]
    swatch = image.crop((0, 0, len(used), 1))  # This has the image's palette and transparency.
    swatch.putdata(used)
    return np.asarray(swatch.convert("RGBA")).reshape(-1, 4)


def palette_origin(image: Any) -> Origin:
    """The colours of the indices that a palette image uses."""
    return indexed_origin([index for _, index in image.getcolors()], _used_colours(image)[:, :3])


def from_pillow(image: Any, options: Options, findings: Findings) -> Picture:
    keep_alpha = "A" in (options.mode or "")  # A transparent colour then becomes alpha.
    image.load()
    orientation = read_orientation(image)
    if image.mode == "P" and options.keeps_indices:
        return upright(Picture(np.asarray(image), origin=palette_origin(image)), orientation)
    if image.mode == "P":
        report_merged_indices(_used_colours(image), findings)
    if image.mode in ("CMYK", "LAB"):
        findings.leave_out(f"the {image.mode} values, which became RGB")
    # Later frames of a GIF come as RGBA where the first has a transparent palette entry.
    has_transparency = "transparency" in image.info or (image.format == "GIF" and image.mode == "RGBA")
    has_transparency = has_transparency or (
        image.mode == "P" and image.palette is not None and image.palette.mode == "RGBA"
    )
    if has_transparency and image.mode in ("P", "L", "RGB", "RGBA"):
        rgba = np.asarray(image.convert("RGBA"))
        if not keep_alpha and rgba[..., 3].min() < 255:
            fix = "" if options.is_field else " (--mode RGBA keeps that, in a new store)"
            findings.leave_out(f"which colours are transparent{fix}")
        if keep_alpha:
            pixels = rgba
        elif image.mode == "L":
            pixels = rgba[..., 0]
        else:
            pixels = rgba[..., :3]
    elif image.mode in ("P", "CMYK", "YCbCr", "HSV", "LAB", "RGBX"):
        pixels = np.asarray(image.convert("RGB"))
    elif image.mode in ("PA", "RGBa"):
        pixels = np.asarray(image.convert("RGBA"))
    elif image.mode == "1":
        return upright(Picture(np.asarray(image.convert("L")) // np.uint8(255), bits=1), orientation)
    else:
        pixels = np.asarray(image)
    return upright(Picture(pixels), orientation)
