"""Makes the box column: each object's box in the pixels of its stored image, turned and resized as that was."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imagestore._base.errors import SourceError
from imagestore._base.text import format_count
from imagestore._index import lists
from imagestore._index.boxes import BOX_SIDES
from imagestore._index.table import NOT_FOUND
from imagestore._migrate.annotations.sizes import ImageSizes
from imagestore._migrate.annotations.table import SLACK_PIXELS, Annotations, Objects, concat_objects
from imagestore._migrate.common.options import format_option
from imagestore._migrate.common.types import Array, Findings


class Joined(NamedTuple):
    """Annotations whose entries have been matched with the images."""

    annotations: Annotations
    entries: Array  # Each image has this entry, or `NOT_FOUND`.
    findings: Findings


class BoxColumn(NamedTuple):
    values: pa.Array  # An image's list is missing if its annotations could not be used.
    is_annotated: Array  # The other images have empty lists.
    is_measured: Array  # The sizes of these images were known.


def box_column(joins: Sequence[Joined], sizes: ImageSizes, names: list[str]) -> BoxColumn:
    """The boxes of the images, which messages call by `names`."""
    has_entry = np.array([join.entries != NOT_FOUND for join in joins])
    if (is_repeated := has_entry.sum(axis=0) > 1).any():
        image = is_repeated.argmax()
        first, second, *_ = (joins[number].annotations.path for number in np.flatnonzero(has_entry[:, image]).tolist())
        raise SourceError(
            f"{first} and {second} both annotate {names[image]}.",
            "Give --annotations only the files that are meant, each by its name or with a pattern.",
            flag="--annotations",
        )
    parts, are_usable = zip(*(_stored_objects(join, sizes, names) for join in joins), strict=True)
    objects = concat_objects(parts)
    objects = objects.take(np.argsort(objects.entries, kind="stable"))
    members = dict(zip(BOX_SIDES, map(pa.array, np.ascontiguousarray(objects.boxes.T)), strict=True)) | objects.members
    items = pa.StructArray.from_arrays(list(members.values()), list(members))
    is_annotated = np.asarray(has_entry.any(axis=0))
    is_missing = is_annotated & ~np.any(are_usable, axis=0)
    values = lists.from_lengths(items, np.bincount(objects.entries, minlength=len(names)), is_missing)
    return BoxColumn(values=values, is_annotated=is_annotated, is_measured=sizes.orientations > 0)


def _stored_objects(join: Joined, sizes: ImageSizes, names: list[str]) -> tuple[Objects, Array]:
    """The objects, with their images' numbers as `entries`; and whether each image's annotations could be used."""
    annotations, findings = join.annotations, join.findings
    is_usable, is_unturned = _compare_sizes(join, sizes, names)
    image_of_entry = np.full(len(annotations.names), NOT_FOUND, np.int64)
    image_of_entry[join.entries[is_usable]] = np.flatnonzero(is_usable)
    images, boxes = image_of_entry[annotations.objects.entries], annotations.objects.boxes
    is_box = np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] >= 0).all(axis=1)
    if len(lost := images[(images != NOT_FOUND) & ~is_box]):
        count = format_count(len(lost), "object")
        findings.leave_out(f"{count} without a box, or with one of negative size, as in {names[lost[0]]}")
    kept = np.flatnonzero((images != NOT_FOUND) & is_box)
    objects = annotations.objects.take(kept)
    objects.entries = images = images[kept]
    original, stored = sizes.original[images], sizes.stored[images]
    # Fractions are turned before they become pixels, since they are parts of the sides that they were drawn on.
    whole = np.ones_like(original) if annotations.are_fractions else original
    boxes, turned = objects.boxes, is_unturned[images]
    boxes[turned] = _turn(boxes[turned], sizes.orientations[images[turned]], whole[turned])
    boxes = boxes * np.tile(original / whole, 2)
    is_outside = (boxes[:, :2] < -SLACK_PIXELS) | (boxes[:, :2] + boxes[:, 2:] > original + SLACK_PIXELS)
    if len(outside := images[is_outside.any(axis=1)]):
        count = format_count(len(outside), "object")
        findings.warn(f"{count} reached outside the image, as in {names[outside[0]]}; such boxes were kept whole")
    scales = stored / original
    objects.boxes = boxes * np.tile(scales, 2)
    area = objects.members.get("area")
    if area is not None and (pa.types.is_integer(area.type) or pa.types.is_floating(area.type)):
        objects.members["area"] = pc.multiply(area.cast(pa.float64()), scales.prod(axis=1))
    return objects, is_usable


def _compare_sizes(join: Joined, sizes: ImageSizes, names: list[str]) -> tuple[Array, Array]:
    """Which images can take their entry's boxes, and which were annotated before their EXIF orientation applied."""
    annotations, findings = join.annotations, join.findings
    is_usable = (join.entries != NOT_FOUND) & ~np.isin(join.entries, annotations.broken) & (sizes.orientations > 0)
    stated = np.zeros_like(sizes.original)
    stated[is_usable] = np.array(annotations.sizes, np.int64).reshape(-1, 2)[join.entries[is_usable]]
    is_stated = stated.all(axis=1)
    size_tells = is_stated & (sizes.orientations > 4) & (sizes.original[:, 0] != sizes.original[:, 1])
    is_sideways = size_tells & (stated[:, ::-1] == sizes.original).all(axis=1)
    contradicts = is_stated & ~is_sideways & (stated != sizes.original).any(axis=1)
    if contradicts.any():
        image = contradicts.argmax()
        actual, other = (format_option(tuple(each[image].tolist())) for each in (sizes.original, stated))
        findings.leave_out(
            f"the boxes of {format_count(int(contradicts.sum()))} of another size than it states: {names[image]} is "
            f"{actual} pixels, and not {other}"
        )
    is_usable &= ~contradicts
    if is_sideways.any():
        findings.note("boxes were turned with their images, where the stated size is that before the EXIF orientation")
    in_doubt = is_usable & (sizes.orientations > 1) & ~size_tells
    # One tool drew all of these boxes, so the images whose sizes tell speak for the others, provided that they agree.
    ignores_exif = is_sideways.any() and not (is_usable & size_tells & ~is_sideways).any()
    if (doubted := in_doubt & np.isin(join.entries, annotations.objects.entries)).any():
        drawn = "before it applied, as the others were" if ignores_exif else "on the upright image"
        findings.warn(
            f"the boxes of {format_count(int(doubted.sum()))} with an EXIF orientation were taken to be drawn {drawn}; "
            f"look at {names[doubted.argmax()]}"
        )
    return is_usable, is_sideways | (in_doubt & ignores_exif)


def _turn(boxes: Array, orientations: Array, upright_sizes: Array) -> Array:
    """Apply EXIF orientations. Those from 5 swap the axes, and then any may flip each."""
    boxes = np.where(orientations[:, None] > 4, boxes[:, [1, 0, 3, 2]], boxes)
    corners, extents = boxes[:, :2], boxes[:, 2:]
    is_flipped = np.stack([np.isin(orientations, (3, 4, 7, 8)), np.isin(orientations, (2, 3, 6, 7))], axis=1)
    return np.hstack([np.where(is_flipped, upright_sizes - corners - extents, corners), extents])
