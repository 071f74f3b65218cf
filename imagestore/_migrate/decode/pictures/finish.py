"""Applies the user's options to a decoded picture, and reports what they change or lose."""

import numpy as np

from imagestore._format.compression import is_lossy
from imagestore._migrate.common.compressions import not_kept_error
from imagestore._migrate.common.inventory import PALETTES
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Array, Findings
from imagestore._migrate.decode.pictures.convert import (
    convert_picture,
    drops_detail,
    is_rounded_in_resizing,
    may_have_alpha,
    note_scaling,
)
from imagestore._migrate.decode.pictures.kept import KeptPicture
from imagestore._migrate.decode.pictures.picture import Picture, mode_of


def finish_picture(
    picture: Picture | KeptPicture, options: Options, findings: Findings
) -> tuple[Picture | KeptPicture, str]:
    """Apply the options to a decoded image, report what was lost, and return it with its mode."""
    if isinstance(picture, KeptPicture):
        return picture, picture.mode
    if picture.origin.colours:
        findings.note("palette indices were kept, rather than colours")
        findings.excepted.add(PALETTES)
    picture = _convert_and_report(picture, options, findings)
    return picture, "P" if options.mode == "P" else mode_of(picture)


def finish_array(picture: Picture, options: Options, findings: Findings) -> Picture:
    """The same for pixels that came as an array, and so have no mode that says what their channels mean."""
    return _convert_and_report(picture._replace(has_alpha=None), options, findings)


def _convert_and_report(picture: Picture, options: Options, findings: Findings) -> Picture:
    require_file(picture.pixels, options)
    result = convert_picture(picture, options)
    before, after = picture.pixels, result.pixels
    if is_lossy(options.compression):
        findings.leave_out(f"the exact pixels, since --compression {options.compression} is lossy")
    if before.shape[:2] != after.shape[:2]:
        findings.leave_out("the images at their own size, since they were resized")
        _report_blending(picture, options, findings)
    if drops_detail(before, after):
        findings.leave_out(f"the channels or bits that --mode {options.mode} drops")
    bits = 1 if before.dtype == np.bool_ else picture.bits or 8 * before.itemsize
    note_scaling(bits, 8 * after.itemsize, options, findings)
    return result


def _report_blending(picture: Picture, options: Options, findings: Findings) -> None:
    if picture.has_alpha is None and not options.mode and may_have_alpha(picture.pixels):
        findings.warn(
            "the last channel was taken for alpha in resizing, which changes the other channels where it is low; "
            "if it is a measurement, migrate the images at their own size"
        )
    if options.mode != "P" and is_rounded_in_resizing(picture.pixels):
        findings.leave_out(
            f"the precision of its {picture.pixels.dtype.name} values, since resizing works in float32, "
            "which keeps about 7 digits and nothing below 1e-45"
        )


def require_file(pixels: Array, options: Options) -> None:
    """Refuse pixels where the store keeps original files. Those of a field are encoded instead."""
    if options.keeps_files and not options.is_field:
        raise not_kept_error("holds pixels rather than image files", pixels.shape[2:], pixels.dtype)
