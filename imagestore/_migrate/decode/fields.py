"""Gives each decoded image its extra fields: as their files store them, and turned and resized with the image."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from imagestore._base.errors import SourceError
from imagestore._codecs.modes import apply_orientation
from imagestore._format.compression import ORIGINAL
from imagestore._migrate.common.errors import prefix_errors, prefixed_error
from imagestore._migrate.common.options import Options, format_option
from imagestore._migrate.common.types import Array, Column, DecodedBatch, Findings, KeptFile, Origin, Pixels
from imagestore._migrate.decode.pictures.convert import resize_nearest
from imagestore._migrate.decode.pictures.finish import finish_picture
from imagestore._migrate.decode.pictures.formats import decode_pictures
from imagestore._migrate.decode.pictures.kept import as_png_file, fits_png
from imagestore._migrate.decode.pictures.picture import Picture
from imagestore._migrate.decode.structures.axes import image_axes
from imagestore._migrate.decode.structures.batches import batches_of
from imagestore._migrate.decode.structures.normalise import normalise
from imagestore._migrate.decode.structures.table import ImageTable
from imagestore._migrate.decode.structures.values import as_array, encoded_bytes, numeric_shape

_TRANSPOSING = (5, 6, 7, 8)  # These EXIF orientations swap an image's height and width.


class DecodedImage(NamedTuple):
    pixels: Pixels
    mode: str | None
    origin: Origin

    @property
    def original_size(self) -> tuple[int, ...]:
        return self.origin.size or self.pixels.shape[:2]


def images_of(batch: DecodedBatch) -> list[DecodedImage]:
    origins = batch.origins or [Origin()] * len(batch)
    return [DecodedImage(pixels, batch.mode, origin) for pixels, origin in zip(batch.arrays, origins, strict=True)]


def field_options(options: Options, name: str) -> Options:
    """The options for decoding a field. Those that pick, read or convert the main images do not apply to it."""
    for_any_image = replace(options, ids=None, images=None, shape=None, layout=None, fields=(), sibling_labels=False)
    unconverted = replace(for_any_image, mode=None, resize=None, max_side=None, min_side=None)
    compression = dict(options.field_compressions).get(name)
    return replace(unconverted, compression=compression, skip_errors=False, is_field=True)


def decode_fields(batches: Iterable[DecodedBatch], options: Options, findings: Findings) -> Iterator[DecodedBatch]:
    """Decode the fields that came with the images, under a key or in a column or a member."""
    for batch in batches:
        if options.fields:
            fields = {name: _decode_values(name, key, batch, options, findings) for name, key in options.fields}
            yield from attach_fields(replace(batch, field_values={}), fields, options, findings)
        else:
            yield batch
        del batch


def attach_fields(
    batch: DecodedBatch,
    fields: Mapping[str, Sequence[DecodedImage | SourceError]],
    options: Options,
    findings: Findings,
) -> Iterator[DecodedBatch]:
    """The batch with these fields. It is cut where a field's format changes, and where an image is skipped."""
    rows: list[dict[str, DecodedImage] | None] = []
    for row, image in enumerate(images_of(batch)):
        try:
            rows.append({name: _align(name, values[row], image, options, findings) for name, values in fields.items()})
        except SourceError as error:
            key = batch.keys[row]
            failure = error if len(batch) == 1 and not isinstance(key, str) else prefixed_error(f"image {key}", error)
            if not options.skip_errors:
                raise failure from None
            findings.skipped.append(str(failure))
            rows.append(None)
    stop = 0
    for formats, run in groupby(rows, _formats):
        members = list(run)
        start, stop = stop, stop + len(members)
        if formats:
            part = batch.slice(start, stop)
            added = {name: _as_batch([member[name] for member in members if member]) for name in fields}
            yield replace(part, fields=part.fields | added)


def _formats(row: dict[str, DecodedImage] | None) -> list[object]:
    return [(image.mode, image.pixels.dtype, image.pixels.shape[2:]) for image in (row or {}).values()]


def _as_batch(images: list[DecodedImage]) -> DecodedBatch:
    pixels, origins = [image.pixels for image in images], [image.origin for image in images]
    return DecodedBatch(images=pixels, columns={}, mode=images[0].mode, origins=origins)


def _decode_values(
    name: str, key: str, batch: DecodedBatch, options: Options, findings: Findings
) -> list[DecodedImage | SourceError]:
    """One image, or the reason why there is none, for each row of the batch."""
    if key not in batch.field_values:
        raise SourceError(
            f"has nothing named {key!r} for --field {name}, and no folder has that name.",
            "Name a folder, or a key, column or member that lies beside the images. Unpack an archive of folders.",
            flag="--field",
        )
    own_options = field_options(options, name)

    def decode(values: Column, images: list[DecodedImage]) -> list[DecodedImage]:
        items = [_with_axes(value, image, options) for value, image in zip(values, images, strict=True)]
        table = ImageTable(items, keys=[key] * len(items))
        return [image for part in batches_of(table, own_options, findings) for image in images_of(part)]

    def decode_alone(value: object, image: DecodedImage) -> DecodedImage | SourceError:
        try:
            if value is None:
                raise SourceError(f"has no partner named {key!r}, for --field {name}.")
            with prefix_errors(f"its field {name!r}"):
                return decode([value], [image])[0]
        except SourceError as error:
            return error

    values, images = batch.field_values[key], images_of(batch)
    try:
        return [*decode(values, images)]
    except SourceError:  # Decode them separately, so that each error belongs to its own row.
        return [*map(decode_alone, values, images)]


def _with_axes(value: object, image: DecodedImage, options: Options) -> object:
    """Put an array's channels last. The image's size tells which axes are which, and `options` settle a tie."""
    value = normalise(value)
    if encoded_bytes(value):
        return value
    if isinstance(value, bytes) and options.shape:
        value = np.frombuffer(value, np.uint8)
    if numeric_shape(value) is None:
        return value
    array, size = as_array(value), image.original_size
    if array.ndim == 1 and array.size == size[0] * size[1]:
        return Picture(array.reshape(size))
    is_last, is_first = array.shape[:2] == size, array.shape[1:] == size
    if array.ndim == 2 or (array.ndim == 3 and is_last != is_first):
        options = replace(options, shape=None, layout="HW" if array.ndim == 2 else "HWC" if is_last else "CHW")
    return Picture(image_axes(array.shape, options).channels_last_view(array))


def _align(
    name: str, value: DecodedImage | SourceError, image: DecodedImage, options: Options, findings: Findings
) -> DecodedImage:
    """Turn and resize a field as its image was turned and resized."""
    if isinstance(value, SourceError):
        raise value
    pixels, size, orientation = value.pixels, image.original_size, image.origin.orientation
    if orientation != 1 and value.origin.orientation == 1:
        if _needs_turning(name, pixels.shape[:2], size, orientation, findings):
            pixels = apply_orientation(_as_array(name, pixels, options, findings), orientation)
    elif orientation != value.origin.orientation:
        findings.warn(f"the field {name!r} and its image have different EXIF orientations, and each was given its own")
    own_size = pixels.shape[:2]
    if own_size != size:
        _check_size(name, own_size, size, options)
        findings.note(f"the field {name!r} has the proportions of its image, in another size")
    height, width = options.resize or (
        max(1, round(new * own / old)) for new, own, old in zip(image.pixels.shape, own_size, size, strict=False)
    )
    if (height, width) != own_size:
        findings.leave_out(f"the field {name!r} at its own size, since it was resized")
        pixels = resize_nearest(_as_array(name, pixels, options, findings), height, width)
    if dict(options.field_compressions).get(name) == ORIGINAL and not isinstance(pixels, KeptFile):
        if fits_png(pixels):
            pixels = as_png_file(pixels)
        findings.note(f"the field {name!r} is stored as its exact pixels, and not as a file that it came in")
    return value._replace(pixels=pixels)


def _as_array(name: str, pixels: Pixels, options: Options, findings: Findings) -> Array:
    """The pixels of a field that must be changed. Its file is then not kept, so the rest of that is reported."""
    if not isinstance(pixels, KeptFile):
        return pixels
    own, own_options = Findings(), field_options(options, name)
    (picture,) = decode_pictures(io.BytesIO(pixels.file.data), own_options, own)
    finish_picture(picture, own_options, own)
    findings.include(own, f"in its field {name!r}, ")
    return picture.pixels


def _needs_turning(
    name: str, own_size: tuple[int, ...], size: tuple[int, ...], orientation: int, findings: Findings
) -> bool:
    """A field without an EXIF orientation gets its image's, unless its shape shows that it is upright."""
    if orientation not in _TRANSPOSING or size[0] == size[1]:
        findings.warn(
            f"the field {name!r} has no EXIF orientation, so it was turned as its image was, as is right if it was "
            "drawn on the pixels as the image's file stores them; look at this pair"
        )
        return True
    return not _have_same_proportions(own_size, size)


def _have_same_proportions(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    return first[0] * second[1] == first[1] * second[0]


def _check_size(name: str, own_size: tuple[int, ...], size: tuple[int, ...], options: Options) -> None:
    """Allow a whole multiple, as in super-resolution. Another size is the sign of a wrong or a cropped partner."""
    problem = f"is {format_option(size)} pixels, and its field {name!r} is {format_option(own_size)}."
    if not _have_same_proportions(own_size, size):
        raise SourceError(problem, "They would not line up.")
    if not options.resize and max(own_size[0], size[0]) % min(own_size[0], size[0]):
        raise SourceError(problem, f"Pass --resize {format_option(size)} to give both one size.", flag="--resize")
