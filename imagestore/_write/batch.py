"""Images as users give them, checked and handed on in the form that is written."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from imagestore._base.arrays import Array, Bytes, Ints, as_numpy
from imagestore._base.errors import BadTypeError, BadValueError
from imagestore._base.warn import warn
from imagestore._codecs.base import Codec, EncodedImages
from imagestore._format.field import LONGEST_SIDE, dtype_name
from imagestore._format.geometry import Shape
from imagestore._native.threads import thread_limit

if TYPE_CHECKING:
    import dask.array

_BYTES_PER_STACK = 2 << 20  # A stack this small is still in the cache when it is checksummed and written.
_USUAL_CHANNELS = (1, 3, 4)
_PLAIN_PIL_MODES = ("1", "L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")


def _to_array(image: Any) -> Array:
    if hasattr(image, "getbands") and image.mode not in _PLAIN_PIL_MODES:
        raise BadValueError(
            f"The numbers in a PIL image of mode {image.mode} are not its colours. "
            "Pass image.convert('RGB') for those, or np.asarray(image) for the numbers."
        )
    if is_from_dask(image):
        raise BadTypeError(
            f"This {type(image).__name__} of Dask's would be computed by itself, so it could disagree with the rest of "
            "the batch. Pass one Dask array of all the images, as dask.array.stack makes, or use dask.compute first."
        )
    if isinstance(image, bytes | bytearray | memoryview):
        raise _bytes_error()
    if np.ma.is_masked(image):
        raise BadValueError("An image has masked pixels, and the mask would be lost. Pass image.filled(value).")
    if not (hasattr(image, "__array__") or hasattr(image, "__array_interface__")):
        raise BadTypeError(
            f"An image must be an array, a tensor or a PIL image, not {type(image).__name__} {image!r:.40}. "
            "Convert it with np.asarray(image, dtype); for files, use imagestore.migrate."
        )
    try:
        return as_numpy(image)
    except BadTypeError:
        raise
    except (TypeError, RuntimeError) as error:
        raise BadTypeError(f"Cannot take this {type(image).__name__} as a NumPy array: {error}") from None


def _bytes_error() -> BadTypeError:
    return BadTypeError(
        "An image must be an array, a tensor or a PIL image, not bytes.",
        "To keep files as they are, create the store or the field with compression='original'. "
        "To decode them, use imagestore.migrate.",
    )


def is_from_dask(values: Any) -> bool:
    return hasattr(type(values), "__dask_graph__") and values.__dask_graph__() is not None


def is_dask_array(images: object) -> bool:
    """Whether this is a Dask array, or something such as a DataArray around one."""
    return is_from_dask(images) and hasattr(type(images), "chunks")


def as_dask_array(images: "dask.array.Array") -> "dask.array.Array":
    """Turn what `is_dask_array` accepts into a Dask array of known shape."""
    import dask.array

    if np.isnan(images.shape).any():
        raise BadValueError(f"The Dask array has the shape {images.shape}. Call its compute_chunk_sizes() first.")
    return dask.array.asanyarray(images)


def shape_matches(shape: tuple[int, ...], field_shape: Shape | None) -> bool:
    """Whether an image of this shape belongs in a field of `field_shape`."""
    if field_shape is None or len(shape) != len(field_shape):
        return False
    return all(side is None or side == given for given, side in zip(shape, field_shape, strict=True))


class Appendable(Protocol):
    """Checked images, wherever their pixels are."""

    shapes: list[tuple[int, ...]]  # Each shape that occurs is listed once.
    dtypes: list[str]  # There is exactly one, unless there are no images.

    def __len__(self) -> int: ...

    def sizes(self) -> Ints:
        """The height and width of each image."""

    def encoded(self, codec: Codec) -> Iterator[EncodedImages[Any]]:
        """The images in order."""


class ImageBatch:
    """A stack or a list of images of one dtype and channel count, as (H, W) or (H, W, C).

    `field_shape` is None until the field has a shape. An extra field passes the main one's `count`,
    which shows that a 3-D array is a batch; its images may be grey whatever the `layout`.
    """

    def __init__(self, images: object, layout: str | None, field_shape: Shape | None, count: int | None = None) -> None:
        if layout not in (None, "HW", "HWC", "CHW"):
            raise BadValueError(f"layout={layout!r} is not offered. Use 'HW', 'HWC' or 'CHW'.")
        self.images = _stack_or_list(images, layout if count is None else "HW", field_shape)
        if count is not None and len(self):
            if self.images[0].ndim == 2:
                layout = "HW"
            elif layout == "HW":
                layout = None
        stacked = not isinstance(self.images, list)
        if stacked:
            shapes, dtypes = [self.images.shape[1:]] if len(self) else [], {self.images.dtype}
        else:
            shapes = list(dict.fromkeys(image.shape for image in self.images))
            dtypes = {image.dtype for image in self.images}
        for shape in shapes:
            _check_axes(shape, layout, field_shape)
        if layout is None and field_shape is None and shapes and all(map(_looks_planar, shapes)):
            warn(
                f"Images of shape {shapes[0]} look as if their channels come first, but are stored {shapes[0][0]} "
                f"pixels high with {shapes[0][2]} channels. Pass layout='CHW' to move the channels last, or "
                "layout='HWC' if this is right."
            )
        if layout == "CHW" and shapes:
            self.images = np.moveaxis(self.images, 1, 3) if stacked else [np.moveaxis(i, 0, 2) for i in self.images]
            shapes = [(*shape[1:], shape[0]) for shape in shapes]
        self.shapes: list[tuple[int, ...]] = shapes
        self.dtypes = sorted({dtype_name(dtype) for dtype in dtypes})
        if len(self.dtypes) > 1:
            raise BadTypeError(f"The batch mixes the dtypes {self.dtypes}. Convert the images to one.")
        if different := [shape for shape in shapes if shape[2:] != shapes[0][2:]]:
            raise BadValueError(
                f"The batch mixes the shapes {shapes[0]} and {different[0]}. Give all the same channels."
            )

    def __len__(self) -> int:
        return len(self.images)

    def sizes(self) -> Ints:
        if len(self.shapes) == 1:
            return np.tile(np.array(self.shapes[0][:2], np.int64), (len(self), 1))
        return np.array([image.shape[:2] for image in self.images], np.int64)

    def encoded(self, codec: Codec) -> Iterator[EncodedImages[Bytes]]:
        return (codec.encode(stack, thread_limit()) for stack in self.stacks())

    def stacks(self) -> Iterator[Array]:
        """The images in order, as small stacks that are C-contiguous and little-endian."""
        dtype = np.dtype(self.dtypes[0]).newbyteorder("<")
        runs: Iterable[Any] = [self.images]
        if len(self.shapes) > 1:
            runs = (list(run) for _, run in groupby(self.images, lambda image: image.shape))
        for run in runs:
            per_stack = max(_BYTES_PER_STACK // run[0].nbytes, 1)
            for first in range(0, len(run), per_stack):
                images = run[first : first + per_stack]
                stack = np.ascontiguousarray(images[0][None] if len(images) == 1 else images, dtype)
                # PIL's True is the byte 255, which other libraries need not take for True.
                yield stack.view(np.uint8) != 0 if dtype.kind == "b" else stack


def _stack_or_list(images: Any, layout: str | None, field_shape: Shape | None) -> Any:
    advice = "append takes a batch. For one image, pass [image]"
    if hasattr(images, "getbands"):
        raise BadValueError(f"This is a single PIL image, and {advice}.")
    if hasattr(images, "__array__"):
        stack = as_dask_array(images) if is_dask_array(images) else _to_array(images)
        if stack.ndim == 1 and (stack.dtype == object or not stack.size):
            return [_to_array(image) for image in stack]
        if stack.ndim not in (3, 4):
            raise BadValueError(f"An array of shape {stack.shape} is not (N, H, W) or (N, H, W, C); {advice}.")
        is_known_grey = layout == "HW" or (
            shape_matches(stack.shape[1:], field_shape) and field_shape and field_shape[0]
        )
        if stack.ndim == 3 and not is_known_grey and (layout or stack.shape[2] in _USUAL_CHANNELS):
            raise BadValueError(
                f"An array of shape {stack.shape} may be a single image, and {advice}; "
                f"for {len(stack)} grey images, pass layout='HW'."
            )
        return stack
    if isinstance(images, str | bytes | set | Mapping) or not isinstance(images, Iterable):
        raise BadTypeError(
            f"{images!r:.60} is not a batch of images. Pass an array or a list of arrays; "
            "for files, use imagestore.migrate."
        )
    return [_to_array(image) for image in images]


def _looks_planar(shape: tuple[int, ...]) -> bool:
    """Whether the last two axes look more like a height and a width than the first two, as in (13, 128, 128)."""
    if len(shape) != 3 or shape[2] <= max(_USUAL_CHANNELS) or shape[0] == shape[1]:
        return False
    return shape[1] == shape[2] or 2 * shape[0] <= min(shape[1:])


def _check_axes(shape: tuple[int, ...], layout: str | None, field_shape: Shape | None) -> None:
    if len(shape) not in ((len(layout),) if layout else (2, 3)):
        raise BadValueError(f"An image has shape {shape}, which is not {layout or '(H, W) or (H, W, C)'}. Reshape it.")
    if not 0 < min(shape) <= max(shape) <= LONGEST_SIDE:
        raise BadValueError(f"An image has shape {shape}. Each side must be from 1 to {LONGEST_SIDE}.")
    if (
        len(shape) == 3
        and not layout
        and not shape_matches(shape, field_shape)
        and shape[0] in _USUAL_CHANNELS
        and shape[2] > 4
    ):
        raise BadValueError(
            f"Images of shape {shape} look planar, with channels first. Move those last, as append does with "
            f"layout='CHW'. If they really have {shape[2]} channels, give append layout='HWC', or the store that shape."
        )
