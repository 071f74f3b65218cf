"""Tells from a JPEG file's header what decoding would do to its image."""

from imagestore._codecs.decoding import read_orientation
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Origin, Source
from imagestore._migrate.decode.pictures.convert import new_size


def jpeg_origin_and_size(source: Source, options: Options) -> tuple[Origin, tuple[int, ...]] | None:
    """The image's origin and its stored size, or None if the file is no JPEG."""
    from PIL.JpegImagePlugin import JpegImageFile

    try:
        with JpegImageFile(source.path) as image:
            size, orientation = (image.height, image.width), read_orientation(image)
    except (OSError, SyntaxError):
        return None
    height, width = size[::-1] if orientation > 4 else size
    return Origin(orientation=orientation, size=(height, width)), new_size(height, width, options)
