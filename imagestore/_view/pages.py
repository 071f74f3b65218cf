"""What the explorer shows, as values that JSON can hold. This module knows nothing of widgets.

Ids are sent as strings, because JavaScript's numbers would round those beyond 2**53.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from PIL import Image

from imagestore._base.arrays import Ints
from imagestore._base.text import format_count
from imagestore._index.boxes import is_box_type
from imagestore._read.crop import crop_positions
from imagestore._read.region import AnyRegion, Region
from imagestore._read.selection import Selection
from imagestore._view import query
from imagestore._view.legend import LegendEntry
from imagestore._view.outlines import Outline, make_outlines
from imagestore._view.style import Style
from imagestore._view.text import format_image_type, format_value, format_values, printable
from imagestore._view.thumbnails import (
    Excerpt,
    Slot,
    choose_slot,
    data_url,
    make_excerpts,
    make_thumbnails,
    size_in_slot,
)

JsonObject: TypeAlias = dict[str, object]

_ENLARGED_SLOT = (1400, 1000)


@dataclass(frozen=True)
class Settings:
    """All that the user has chosen."""

    style: Style
    field: str
    page_size: int
    page: int = 0
    filters: tuple[query.Filter, ...] = ()
    sort: str | None = None
    descending: bool = False
    region: AnyRegion | None = None
    crop: bool = False

    def limited_to(self, selection: Selection) -> "Settings":
        """These settings without any choice of a column or a field that has since been renamed or dropped."""
        columns, fields, style = selection.index.schema.names, selection.snapshot.manifest.fields, self.style
        style = replace(
            style,
            captions=tuple(name for name in style.captions if name in columns),
            mask=style.mask if style.mask in fields else None,
            boxes=style.boxes if style.boxes in columns else None,
        )
        return replace(
            self,
            style=style,
            field=self.field if self.field in fields else selection.field,
            filters=tuple(filter_ for filter_ in self.filters if filter_.column in columns),
            sort=self.sort if self.sort in columns else None,
            descending=self.descending and self.sort in columns,
        )


def render_page(whole: Selection, shown: Selection, settings: Settings) -> JsonObject:
    """The controls and the thumbnails of one page of `shown`, which is `whole` filtered and sorted."""
    style, first = settings.style, settings.page * settings.page_size
    field = shown.entry
    total = format_count(len(whole))
    controls: JsonObject = {
        "title": total if len(shown) == len(whole) else f"{len(shown):,} of {total}",
        "image_type": format_image_type(field.shape, field.dtype),
        "columns": [
            {
                "name": column.name,
                "operators": query.operators_for(column.type),
                "sortable": query.is_sortable(column.type),
            }
            for column in whole.index.schema
        ],
        "fields": list(whole.snapshot.readers),
        "field": settings.field,
        "mask": style.mask,
        "box_columns": [column.name for column in whole.index.schema if is_box_type(column.type)],
        "boxes": style.boxes,
        "contrast": style.contrast if isinstance(style.contrast, str) else list(style.contrast),
        "captions": list(style.captions),
        "filters": [list(filter_) for filter_ in settings.filters],
        "sort": settings.sort,
        "descending": settings.descending,
        "region": None if settings.region is None else _region_code(settings.region),
        "crop": settings.crop,
        "count": len(shown),
        "page": settings.page,
        "page_size": settings.page_size,
    }
    positions = shown.positions_at(np.arange(first, min(first + settings.page_size, len(shown)), dtype=np.int64))
    if not len(positions):
        return controls | {"slot": [style.size, style.size], "cards": [], "legend": []}
    excerpts = make_excerpts(shown, positions, settings.region, settings.crop)
    slot = choose_slot(excerpts, style.size)
    # The browser stretches the slots to fill its width, so the thumbnails get more pixels than a slot has.
    stretched = (slot[0] * 3 // 2, slot[1] * 3 // 2)
    thumbnails, legend = make_thumbnails(shown, excerpts, style, stretched, return_errors=True)
    outlines, outline_legend = make_outlines(shown, excerpts, style.boxes)
    captions = _captions(shown, positions, style.captions)
    cards = [_card(*parts, slot) for parts in zip(excerpts, thumbnails, outlines, captions, strict=True)]
    return controls | {"slot": list(slot), "cards": cards, "legend": _as_lists(legend + outline_legend)}


def render_enlarged(shown: Selection, ordinal: int, settings: Settings) -> JsonObject:
    """One whole image, large, with all its columns."""
    positions = shown.positions_at(np.array([ordinal], np.int64))
    (excerpt,) = make_excerpts(shown, positions, settings.region)
    (thumbnail,), legend = make_thumbnails(shown, [excerpt], settings.style, _ENLARGED_SLOT, return_errors=True)
    (outlines,), outline_legend = make_outlines(shown, [excerpt], settings.style.boxes)
    (caption,) = _captions(shown, positions, shown.index.schema.names[1:])
    geometry = shown.reader.geometry
    return _card(excerpt, thumbnail, outlines, caption, _ENLARGED_SLOT) | {
        "ordinal": ordinal,
        "image_type": format_image_type((excerpt.height, excerpt.width, *geometry.channels), geometry.dtype.name),
        "legend": _as_lists(legend + outline_legend),
    }


def describe_pixel(selection: Selection, position: int, y: int, x: int, mask: str | None) -> str:
    """Where a pixel is and its stored value, with that of the mask which lies over it."""
    positions = np.array([position], np.int64)

    def read(field: Selection, top: int, left: int) -> str:
        return format_value(crop_positions(field, positions, Region(top=top, left=left, height=1, width=1))[0, 0, 0])

    text = f"y {y}, x {x}: {read(selection, y, x)}"
    if mask is None:
        return text
    mask_field = selection.with_field(mask)
    (image,), (whole_mask,) = make_excerpts(selection, positions), make_excerpts(mask_field, positions)
    value = read(mask_field, y * whole_mask.height // image.height, x * whole_mask.width // image.width)
    return f"{text}, {printable(mask)} {value}"


def _as_lists(records: Sequence[LegendEntry | Outline]) -> list[list[object]]:
    return [list(record) for record in records]


def _captions(selection: Selection, positions: Ints, names: Sequence[str]) -> list[JsonObject]:
    """Each image's id, exactly and as it is shown, and its values in the columns `names`."""
    ids = map(str, selection.column("id", positions).to_pylist())
    columns = [(name, format_values(selection.column(name, positions))) for name in names]
    return [
        {"id": id_, "name": printable(id_), "values": [[name, values[number]] for name, values in columns]}
        for number, id_ in enumerate(ids)
    ]


def _card(
    excerpt: Excerpt, thumbnail: Image.Image | str, outlines: list[Outline], caption: JsonObject, slot: Slot
) -> JsonObject:
    card = caption | {
        "size": [excerpt.height, excerpt.width],
        "window": list(excerpt.window),
        "box": None if excerpt.box is None else list(excerpt.box),
        "outlines": _as_lists(outlines),
        "drawn": list(size_in_slot(excerpt.window, slot)),
    }
    if isinstance(thumbnail, str):
        return card | {"error": printable(thumbnail)}
    # An image shown pixel for pixel is there to be inspected, so it gets no JPEG artefacts.
    lossless = slot == _ENLARGED_SLOT and thumbnail.size == (excerpt.width, excerpt.height)
    return card | {"src": data_url(thumbnail, lossless=lossless)}


def _region_code(region: AnyRegion) -> str:
    """A region as Python code that the user can copy."""
    if isinstance(region, Region):
        return repr(region)
    spans = (":".join("" if end is None else str(end) for end in (span.start, span.stop)) for span in region)
    return f"np.s_[{', '.join(spans)}]"
