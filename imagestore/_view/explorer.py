"""The explorer widget. Python holds all its state; the browser sends requests and draws one page."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from imagestore._base.arrays import Ints
from imagestore._base.errors import BadValueError, ImageStoreError, MissingExtraError, UnknownKeyError
from imagestore._index.ids import parse_ids, to_arrow
from imagestore._index.table import NOT_FOUND
from imagestore._read.region import AnyRegion, Region, box_count, resolve_region
from imagestore._read.selection import Selection
from imagestore._read.snapshot import SnapshotRef
from imagestore._view import pages, query
from imagestore._view.pages import Settings
from imagestore._view.style import Style, check_contrast
from imagestore._view.text import printable

try:
    import anywidget
    import traitlets
except ModuleNotFoundError as error:
    raise MissingExtraError(
        f"explore() needs the notebook extra, and {error.name} is missing. "
        'Run pip install ".[notebook]" in the clone, restart Jupyter and reload the page. show() needs no extra.'
    ) from error

_HERE = Path(__file__).parent


class _Request(TypedDict):
    """A message from the browser. `action` names an `_on_` method, and the reply repeats the `ticket`."""

    ticket: str
    action: str
    arguments: list[object]


class Explorer(anywidget.AnyWidget):
    """The widget that `ImageStore.explore` returns. Its two attributes can be read, set and observed.

    Attributes:
        selected: The ids of the ticked images, as a list in the order of ticking.
        region: The box that was dragged, or None.

    Example:
        explorer = store.explore()
        explorer                                          # tick some images, drag a box, and then:
        crops = store.crop(explorer.selected, explorer.region)
        store.update(explorer.selected, {"label": 3})
        explorer.selected = []                            # so that the next update leaves these alone
    """

    # The browser gets the module as one text, so its files cannot import each other.
    _esm = "\n".join((_HERE / name).read_text("utf-8") for name in ("elements.js", "pictures.js", "explorer.js"))
    _css = (_HERE / "explorer.css").read_text("utf-8")

    # A trait is a descriptor on the class and a plain value on an instance, so these have no narrower type.
    selected: Any = traitlets.Any()
    region: Any = traitlets.Any()

    _page: Any = traitlets.Dict().tag(sync=True)
    _enlarged: Any = traitlets.Dict(None, allow_none=True).tag(sync=True)
    _ticks: Any = traitlets.Dict().tag(sync=True)

    def __init__(
        self, get_selection: Callable[[], Selection], style: Style, region: AnyRegion | None, page_size: int
    ) -> None:
        # The store's selection is fetched on each use and never kept, so that closing the store frees its files.
        self._get_selection = get_selection
        self._initial_style, self._initial_field = style, get_selection().field
        self._settings = Settings(style, self._initial_field, page_size, region=_check_one_box(get_selection(), region))
        self._snapshot_ref: SnapshotRef | None = None
        self._shown_positions: Ints | None = None
        self._selected_and_passing: set[int | str] = set()
        self._ready = False
        super().__init__(selected=[], region=region)
        self._ready = True
        self.refresh()
        self.on_msg(self._handle_request)

    def refresh(self) -> None:
        """Show what the store holds now. Moving the pointer onto the explorer does this too.

        Example:
            store.delete(explorer.selected)
            explorer.refresh()
        """
        self._change()

    def __repr__(self) -> str:
        return f"<Explorer of {self._page.get('title')}, {len(self.selected or ()):,} selected>"

    @traitlets.validate("selected")
    def _validate_selected(self, proposal: traitlets.Bunch) -> list[int | str]:
        ids = parse_ids(proposal["value"])
        if len(ids):
            self._get_selection().locate(ids)
        return list(dict.fromkeys(to_arrow(ids).to_pylist()))

    @traitlets.validate("region")
    def _validate_region(self, proposal: traitlets.Bunch) -> AnyRegion | None:
        return _check_one_box(self._get_selection(), proposal["value"])

    @traitlets.observe("region")
    def _show_region(self, _: object) -> None:
        if self._ready and self.region is not self._settings.region:
            self._change(region=self.region, crop=self._settings.crop and self.region is not None)

    @traitlets.observe("selected")
    def _show_ticks(self, _: object = None) -> None:
        self._selected_and_passing = query.passing_ids(self._get_selection(), self.selected, self._settings.filters)
        visible = {card["id"] for card in self._page.get("cards", ())}
        self._ticks = {"count": len(self.selected), "ids": sorted(visible.intersection(map(str, self.selected)))}

    def _change(self, enlarge: int | None = None, **changes: Any) -> None:
        """Draw the page with these settings changed, and the image at ordinal `enlarge`. A failure changes nothing."""
        whole, positions = self._get_selection(), self._shown_positions
        old = self._settings.limited_to(whole)
        new = replace(old, **changes)
        store_changed = whole.snapshot.ref != self._snapshot_ref
        if store_changed or (new.filters, new.sort, new.descending) != (old.filters, old.sort, old.descending):
            positions = query.filter_and_sort(whole, new.filters, new.sort, new.descending)
        shown = Selection(whole.snapshot, positions, new.field)
        last_page = (len(shown) - 1) // new.page_size
        new = replace(new, page=max(min(new.page, last_page), 0))
        page = self._page if new == old and not store_changed else pages.render_page(whole, shown, new)
        enlarged = None if enlarge is None or enlarge >= len(shown) else pages.render_enlarged(shown, enlarge, new)
        self._settings, self._shown_positions, self._snapshot_ref = new, positions, whole.snapshot.ref
        with self.hold_sync():
            self._page, self._enlarged, self.region = page, enlarged, new.region
            if store_changed and self.selected:
                self._untick_what_left(whole, old.filters)
            self._show_ticks()

    def _untick_what_left(self, whole: Selection, filters: tuple[query.Filter, ...]) -> None:
        """Untick the images that an edit deleted or took out of the filters, as the next edit would hit them unseen."""
        left = self._selected_and_passing - query.passing_ids(whole, self.selected, filters)
        kept = query.passing_ids(whole, self.selected, ()) - left
        self.selected = [id_ for id_ in self.selected if id_ in kept]

    def _handle_request(self, _: object, request: _Request, buffers: object = None) -> None:
        """Carry out one request from the browser, and reply with its result or with why it failed."""
        reply: pages.JsonObject = {"ticket": request["ticket"]}
        try:
            reply["result"] = getattr(self, f"_on_{request['action']}")(*request["arguments"])
        except Exception as error:  # An error raised from here would go to a log that few users know of.
            is_ours = isinstance(error, ImageStoreError)
            reply["error"] = printable(str(error) if is_ours else f"{type(error).__name__}: {error}")
        self.send(reply)

    def _on_sync(self) -> None:
        if self._get_selection().snapshot.ref != self._snapshot_ref:
            self._change()

    def _on_page(self, number: int) -> None:
        self._change(page=number)

    def _on_move_page(self, offset: int) -> None:
        self._change(page=self._settings.page + offset)

    def _on_filter(self, filters: list[list[str]]) -> None:
        self._change(filters=tuple(query.Filter(*parts) for parts in filters), page=0)

    def _on_sort(self, column: str | None, descending: bool) -> None:
        self._change(sort=column, descending=descending and column is not None, page=0)

    def _on_caption(self, columns: list[str]) -> None:
        self._change(style=replace(self._settings.style, captions=tuple(columns)))

    def _on_layer(self, field: str, mask: str | None) -> None:
        # The channels and the contrast were chosen for the field that the explorer opened with.
        style = self._initial_style if field == self._initial_field else Style(self._initial_style.size)
        current = self._settings.style
        self._change(field=field, style=replace(style, captions=current.captions, boxes=current.boxes, mask=mask))

    def _on_boxes(self, column: str | None) -> None:
        self._change(self._enlarged_ordinal, style=replace(self._settings.style, boxes=column))

    def _on_contrast(self, contrast: str | list[float]) -> None:
        self._change(self._enlarged_ordinal, style=replace(self._settings.style, contrast=check_contrast(contrast)))

    def _on_pixel(self, text: str, y: int, x: int) -> str:
        selection = self._get_selection().with_field(self._settings.field)
        (position,) = selection.locate([self._parse_id(text)])
        return pages.describe_pixel(selection, position, y, x, self._settings.style.mask)

    def _on_key(self, key: str) -> None:
        """Keys are interpreted here, because the browser may not yet show what the key before did."""
        offset = {"ArrowLeft": -1, "ArrowRight": 1}.get(key)
        if not self._enlarged:
            if offset:
                self._on_move_page(offset)
        elif offset:
            self._on_move_enlarged(offset)
        elif key == "Escape":
            self._change()
        elif key == "x":
            self._on_toggle(self._enlarged["id"], [self._enlarged["id"]])

    @property
    def _enlarged_ordinal(self) -> int | None:
        return self._enlarged["ordinal"] if self._enlarged else None

    def _on_box(self, box: list[int] | None) -> None:
        region = None if box is None else Region(top=box[0], left=box[1], height=box[2], width=box[3])
        self._change(self._enlarged_ordinal, region=region, crop=box is not None)

    def _on_crop(self, crop: bool) -> None:
        self._change(crop=crop)

    def _on_enlarge(self, text: str | None) -> None:
        if text is None:
            self._change()
        else:
            self._enlarge(self._ordinal_of(self._parse_id(text)))

    def _on_move_enlarged(self, offset: int) -> None:
        if self._enlarged:
            self._enlarge(min(max(self._enlarged["ordinal"] + offset, 0), self._page["count"] - 1))

    def _enlarge(self, ordinal: int) -> None:
        self._change(enlarge=ordinal, page=ordinal // self._settings.page_size)

    def _on_jump(self, text: str) -> str:
        id_, whole = self._parse_id(text), self._get_selection()
        if isinstance(id_, str) and whole.find(parse_ids(id_))[0] == NOT_FOUND:
            id_ = query.text_shown_as(id_, whole.column("id"))
        self._change(page=self._ordinal_of(id_) // self._settings.page_size)
        return str(id_)

    def _ordinal_of(self, id_: int | str) -> int:
        """How many of the filtered and sorted images come before this one."""
        self._on_sync()
        ordinal = position = int(self._get_selection().index.find(parse_ids(id_))[0])
        if position != NOT_FOUND and self._shown_positions is not None:
            ordinal = next(iter(np.flatnonzero(self._shown_positions == position).tolist()), NOT_FOUND)
        if ordinal == NOT_FOUND:
            hidden = position != NOT_FOUND and self._settings.filters
            raise UnknownKeyError(f"The id {id_!r} {'does not pass the filters' if hidden else 'is not here'}.")
        return ordinal

    def _on_select(self, texts: list[str], ticked: bool) -> None:
        self._on_sync()  # This drops selected ids that have been deleted, which would fail validation.
        ids = dict.fromkeys(map(self._parse_id, texts))
        self.selected = [*self.selected, *ids] if ticked else [id_ for id_ in self.selected if id_ not in ids]

    def _on_toggle(self, text: str, run: list[str]) -> None:
        """Tick or untick an image, and do the same to a `run` of images that includes it."""
        self._on_sync()
        self._on_select(run, self._parse_id(text) not in self.selected)

    def _on_untick_hidden(self) -> None:
        self._on_sync()
        self.selected = [id_ for id_ in self.selected if str(id_) in self._ticks["ids"]]

    def _on_select_none(self) -> None:
        self.selected = []

    def _on_selected_code(self) -> str:
        return repr(self.selected)

    def _parse_id(self, text: str) -> int | str:
        if self._get_selection().index.has_string_ids:
            return text
        try:
            return int(text)
        except ValueError:
            raise BadValueError(f"{text!r:.60} is not an id here. The ids are whole numbers.") from None


def _check_one_box(selection: Selection, region: AnyRegion | None) -> AnyRegion | None:
    if region is not None:
        if box_count(region) is not None:
            raise BadValueError("The explorer takes one box for all images. For a box per id, use show(ids, region).")
        # Resolving the region checks it. Where sizes vary, a very large image stands in for them all.
        shape = selection.entry.shape or (None, None)
        resolve_region(region, shape[0] or 2**30, shape[1] or 2**30)
    return region
