"""Reading images in order to write them again, as `copy`, `map`, `extend` and `add_field` do."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from imagestore._backends import BACKENDS
from imagestore._base.arrays import Array, Ints
from imagestore._base.errors import BadValueError
from imagestore._codecs import codec_for
from imagestore._codecs.decoding import check_file
from imagestore._format.compression import ORIGINAL, Compression, holds_files, is_lossy
from imagestore._format.field import MAIN_FIELD, Field
from imagestore._format.manifest import FieldEntry
from imagestore._native.threads import parallel_map
from imagestore._ops.checked import read_checked, read_image_files
from imagestore._read.selection import Selection
from imagestore._write.batch import Appendable, ImageBatch, is_from_dask
from imagestore._write.files import FileBatch, fit_files

ImageTransform: TypeAlias = Callable[[Any], Any]
"""The user's function in `map` or `add_field`. It takes a batch of images, and returns anything that `append` takes."""


def fields_of(source: Selection) -> dict[str, Selection]:
    """Each field to write, by its name there. A view of an extra field stands for a store of just those images."""
    if source.field != MAIN_FIELD:
        return {MAIN_FIELD: source}
    return {name: source.with_field(name) for name in source.snapshot.manifest.fields}


def inherited_options(entry: FieldEntry, backend: str, *, cropped: bool) -> dict[str, Any]:
    """The arguments of `Field` that store a copy as its source is stored, as far as the backend and a crop allow."""
    keeps_codec = BACKENDS[backend].supports(codec_for(entry))
    compression = compression_of_new_pixels(entry.compression) if cropped else entry.compression
    return {
        "shape": None if cropped else entry.shape,
        "dtype": entry.dtype,
        "tile": entry.tile if keeps_codec and not cropped else None,
        "compression": compression if keeps_codec else None,
    }


def compression_of_new_pixels(inherited: Compression | None) -> Compression | None:
    """Crops and a function's results have no original files, and are encoded lossily only if the user asks."""
    return None if inherited == ORIGINAL or is_lossy(inherited) else inherited


def _layout_of(selection: Selection) -> str:
    return "HWC" if selection.reader.geometry.channels else "HW"


def as_appendable(selection: Selection, images: Array | list[Array]) -> ImageBatch:
    """Pixels that were read from a field, whose axes `append` then has no need to guess."""
    return ImageBatch(images, _layout_of(selection), None)


def read_unchanged(selection: Selection, positions: Ints, dest: Field) -> Appendable:
    """Whole images for the field `dest`. Files stay byte for byte unless they are to be encoded in another way."""
    entry = selection.entry
    if dest.compression == ORIGINAL and not holds_files(entry.compression):
        raise no_files_error(f"The field {selection.field!r} of {selection.location} holds pixels, which")
    if not (holds_files(entry.compression) and dest.compression in (entry.compression, ORIGINAL)):
        return as_appendable(selection, read_checked(selection, positions))
    geometry = selection.reader.geometry
    channels = geometry.channels if dest.shape is None else dest.shape[2:]
    is_shown_alike = channels == geometry.channels and dest.dtype in (None, entry.dtype)
    files = read_image_files(selection, positions)
    if is_shown_alike or dest.compression != ORIGINAL:
        return FileBatch(files, geometry.channels, geometry.dtype.name)
    # Only decoding the files again shows what other channels or another dtype would hide.
    is_grey = channels in ((), (1,))
    files = parallel_map(lambda file: check_file(file.data, as_indices=file.as_indices and is_grey, trust=True), files)
    shown = Field(shape=(None, None, *channels), dtype=dest.dtype or entry.dtype)
    return fit_files(
        files, shown, lambda at: f"Id {selection.id_of(positions[at])!r} of {selection.location}", "the copy"
    )


def no_files_error(subject: str) -> BadValueError:
    return BadValueError(
        f"{subject} have no original files to keep.", "Use compression='png', 'zstd' or the lossy 'jpeg:90'."
    )


def batch_positions(field: Selection, *others: Selection) -> Iterator[Ints]:
    """The positions in batches that are small in every field, since an extra field may be the largest."""
    for positions in field.iter_batches():
        if others:
            yield from batch_positions(*(other.with_positions(positions) for other in others))
        else:
            yield positions


def read_transformed(selection: Selection, positions: Ints, transform: ImageTransform) -> tuple[Any, str | None]:
    """What the user's function makes of these images, and its layout where that is beyond doubt."""
    images = read_checked(selection, positions)
    count, shape = len(images), images[0].shape
    result = transform(images if selection.reader.geometry.is_fixed_size else list(images))
    if is_from_dask(result):  # Its pixels would reach a segment only at the commit, which is too late for an upload.
        result = result.compute()
    is_batch = hasattr(result, "__len__") and getattr(result, "ndim", None) != 0 and not isinstance(result, Mapping)
    if not is_batch or len(result) != count:
        raise BadValueError(
            f"The function got {count} images and must return an array or a list of as many, not {result!r:.60}."
        )
    returned = tuple(getattr(next(iter(result)), "shape", ()))
    if len(returned) == 2:
        return result, "HW"
    return result, _layout_of(selection) if returned == shape else None
