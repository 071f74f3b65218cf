"""The explorer's Python half, driven by the requests that its front end sends."""

import json
import sys

import numpy as np
import psutil
import pyarrow as pa
import pytest

from imagestore import ImageStore, ImageStoreError, Region
from tests.kinds import random_images
from tests.memory import traced

pytest.importorskip("anywidget")


def ask(explorer, name, *values):
    """Send a request as the browser does, and return the reply."""
    replies = []
    explorer.send = replies.append
    explorer._handle_custom_msg(json.loads(json.dumps({"ticket": "t", "action": name, "arguments": values})), [])
    json.dumps(explorer.get_state(), allow_nan=False, ensure_ascii=False).encode()
    (reply,) = replies
    return reply


def ids_on(explorer):
    return [int(card["id"]) for card in explorer._page["cards"]]


@pytest.fixture
def store(new_store):
    store = new_store()
    columns = {
        "label": ["cat", "dog", "Bobcat", None, "dog", "cat"],
        "score": np.array([0.1, 0.9, np.nan, 0.5, 0.3, 0.7], np.float32),
        "half": np.array([0.1, 1, 2, 3, 4, 5], np.float16),
        "small": np.arange(6, dtype=np.uint8),
        "big": np.arange(6) + 2**62,
        "good": [True, False] * 3,
        "day": np.arange("2024-05-01", "2024-05-07", dtype="M8[D]").astype("M8[s]"),
        "took": np.arange(6).astype("m8[ms]"),
        "box": np.zeros((6, 2)),
        "unset": [None] * 6,
    }
    store.append(random_images(6), columns=columns, fields={"mask": random_images(6, dtype="bool")})
    return store


def test_only_one_page_is_in_the_widget(store):
    explorer = store.explore(page_size=4)
    assert ids_on(explorer) == [0, 1, 2, 3]
    ask(explorer, "page", 99)
    assert (ids_on(explorer), explorer._page["page"]) == ([4, 5], 1)
    assert json.dumps(explorer.get_state()).count("data:image") == 2


@pytest.mark.parametrize(
    ("filter_", "ids"),
    [
        (["label", "=", "cat"], [0, 5]),
        (["label", "≠", "cat"], [1, 2, 4]),
        (["label", "contains", "CAT"], [0, 2, 5]),
        (["label", "contains", ".*"], []),
        (["label", "is missing", ""], [3]),
        (["score", "is present", ""], [0, 1, 3, 4, 5]),
        (["score", "=", " 0.1 "], [0]),
        (["score", ">", "0.5"], [1, 5]),
        (["score", "≠", "0.1"], [1, 3, 4, 5]),
        (["half", "≤", "0.1"], [0]),
        (["small", "<", "300"], [0, 1, 2, 3, 4, 5]),
        (["big", "=", str(2**62 + 1)], [1]),
        (["good", "=", "False"], [1, 3, 5]),
        (["day", "≥", "2024-05-05"], [4, 5]),
        (["took", "<", "2"], [0, 1]),
        (["box", "is missing", ""], []),
        (["unset", "is present", ""], []),
        (["id", ">", "3"], [4, 5]),
    ],
)
def test_filters(store, filter_, ids):
    explorer = store.explore()
    assert "error" not in ask(explorer, "filter", [filter_])
    assert ids_on(explorer) == ids


def test_filters_and_sorting_combine_within_a_view(store):
    explorer = store.select([5, 4, 3, 2, 1]).explore(page_size=2)
    ask(explorer, "sort", "score", True)
    ask(explorer, "filter", [["label", "is present", ""], ["id", "≠", "5"]])
    assert (ids_on(explorer), explorer._page["title"]) == ([1, 4], "3 of 5 images")
    assert ask(explorer, "jump", " 2")["result"] == "2" and ids_on(explorer) == [2]
    sortable = [column["name"] for column in explorer._page["columns"] if column["sortable"]]
    assert len(sortable) == 9 and not any("error" in ask(explorer, "sort", name, False) for name in sortable)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (["filter", [["score", "<", "__import__('os')"]]], "Type a number"),
        (["filter", [["small", "=", "1.5"]]], "a whole number"),
        (["filter", [["day", "=", "yesterday"]]], "2024-05-31"),
        (["jump", "x"], "not an id"),
        (["jump", "77"], "77 is not here"),
        (["jump", "1"], "does not pass the filters"),
        (["jump", "9" * 30], "does not fit"),
    ],
)
def test_a_bad_request_is_explained_and_changes_nothing(store, request_, message):
    explorer = store.explore()
    ask(explorer, "filter", [["label", "=", "cat"]])
    before = explorer.get_state()
    assert message in ask(explorer, *request_)["error"]
    assert explorer.get_state() == before


@pytest.mark.parametrize("ids", [[2**63 - 1, 2**53 + 1, -(2**63)], ["007", "a\n" * 400, ""]])
def test_selected_ids_come_back_exactly(new_store, ids):
    store = new_store()
    store.append(random_images(3), ids)
    explorer = store.explore()
    first, second, third = (card["id"] for card in explorer._page["cards"])
    ask(explorer, "select", [third, first, second], True)
    ask(explorer, "select", [first], True)
    assert explorer.selected == [ids[2], ids[0], ids[1]]
    ask(explorer, "select", [third], False)
    store.delete(explorer.selected)
    assert list(store) == ids[2:]


def test_it_follows_edits_to_the_store(store):
    explorer = store.explore()
    ask(explorer, "filter", [["label", "=", "dog"]])
    explorer.selected = np.array([1, 4, 5])
    assert explorer._ticks == {"count": 3, "ids": ["1", "4"]}
    store.update([0], {"label": "dog"})
    store.delete([1])
    ask(explorer, "sync")
    assert (ids_on(explorer), explorer.selected) == ([0, 4], [4, 5])
    with pytest.raises(KeyError):
        explorer.selected = [1]


def test_an_image_that_an_edit_takes_out_of_the_filter_is_unticked(store):
    explorer = store.explore()
    ask(explorer, "filter", [["label", "=", "cat"]])
    ask(explorer, "toggle", "0", ["0"])
    store.update(explorer.selected, {"label": "fox"})
    ask(explorer, "toggle", "5", ["5"])
    store.update(explorer.selected, {"label": "owl"})
    assert store.column("label")[[0, 5]].tolist() == ["fox", "owl"]


@pytest.mark.parametrize("text", ["a\nb", "C:\\new\tfolder", "\u202e猫", "x" * 400, "a\\nb..."])
def test_a_text_is_found_as_it_is_shown(new_store, text):
    store = new_store()
    store.append(random_images(3), ["a", "x", text], columns={"note": ["a", None, text]})
    explorer = store.explore()
    shown = explorer._page["cards"][2]["name"]
    assert ask(explorer, "jump", shown)["result"] == text
    ask(explorer, "filter", [["note", "=", shown]])
    assert [card["id"] for card in explorer._page["cards"]] == [text]


def test_a_request_acts_on_the_image_that_was_clicked_even_after_a_delete(store):
    explorer = store.explore()
    store.delete([0])
    ask(explorer, "enlarge", "3")
    assert explorer._enlarged["id"] == "3"
    ask(explorer, "move_enlarged", 1)
    assert explorer._enlarged["id"] == "4"


def test_the_region_goes_both_ways(store):
    explorer, seen = store.explore(), []
    explorer.observe(lambda change: seen.append(change["new"]), "region")
    ask(explorer, "box", [2, 3, 10, 12])
    assert seen == [Region(top=2, left=3, height=10, width=12)] == [eval(explorer._page["region"])]
    assert explorer._page["cards"][0]["window"] == [2, 3, 10, 12]
    explorer.region = np.s_[-5:, :4]
    ask(explorer, "crop", False)
    assert (explorer._page["region"], explorer._page["cards"][0]["box"]) == ("np.s_[-5:, :4]", [15, 0, 5, 4])
    for bad in [(0, 0, 5, 5), Region(top=[1, 2], left=0, height=1, width=1)]:
        with pytest.raises(ImageStoreError):
            explorer.region = bad
    ask(explorer, "box", None)
    assert explorer.region is None


def test_layers_captions_and_the_enlarged_image(store):
    explorer = store.explore(contrast=(0, 99))
    pictures = set()
    for layer in (["image", None], ["image", "mask"], ["mask", None]):
        ask(explorer, "layer", *layer)
        pictures.add(explorer._page["cards"][0]["src"])
    assert len(pictures) == 3
    ask(explorer, "caption", ["score"])
    assert explorer._page["cards"][1]["values"] == [["score", "0.9"]]
    ask(explorer, "enlarge", "1")
    assert dict(explorer._enlarged["values"])["big"] == str(2**62 + 1)


def test_an_empty_store_fills_in(new_store):
    store = new_store()
    explorer = store.explore(region=np.s_[:5, :5])
    assert ids_on(explorer) == [] and "not here" in ask(explorer, "jump", "0")["error"]
    store.append(random_images(2))
    explorer.refresh()
    assert ids_on(explorer) == [0, 1]


def test_unreadable_images_can_still_be_selected(store, tmp_path):
    store.close()
    next((tmp_path / "store").glob("image/c.*")).unlink()
    with ImageStore.open(tmp_path / "store") as damaged:
        explorer = damaged.explore()
        assert all("c.0" in card["error"] for card in explorer._page["cards"])
        ask(explorer, "select", ["2"], True)
        assert explorer.selected == [2]


@pytest.mark.skipif(sys.platform == "darwin", reason="psutil lists no mappings there")
def test_closing_the_store_frees_its_files(store, tmp_path):
    explorer = store.explore()
    ask(explorer, "sort", "id", True)
    store.close()
    assert not [mapping for mapping in psutil.Process().memory_maps() if str(tmp_path) in mapping.path]
    assert "is closed" in ask(explorer, "page", 1)["error"]


@pytest.mark.skipif(not hasattr(pa.MemoryPool, "total_bytes_allocated"), reason="this pyarrow does not count them")
def test_no_request_allocates_for_every_row(new_store):
    count = 500_000
    store = new_store()
    store.append(np.zeros((count, 1, 1), np.uint8), np.arange(count) * 2, columns={"label": 1}, layout="HW")
    explorer = store.explore()
    usual = pa.default_memory_pool()
    before = usual.total_bytes_allocated()
    with traced() as memory:
        store._repr_html_()
        store.sample(5)
        for request in (["page", 9000], ["jump", "777776"], ["select", ["4"], True], ["enlarge", "777776"]):
            assert "error" not in ask(explorer, *request)
    assert memory.peak < count and usual.total_bytes_allocated() - before < count


def test_the_missing_extra_is_named(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "anywidget", None)
    monkeypatch.delitem(sys.modules, "imagestore._view.explorer", raising=False)
    with pytest.raises(ImportError, match="notebook extra"):
        store.explore()


def test_lists_and_boxes_are_filtered_by_what_they_hold(new_store):
    store, sides = new_store(), {"top": 0.0, "left": 0.0, "height": 2.0, "width": 2.0}
    labels = [["cat", "dog", "dog"], [], None, [None, "cat"], ["bobcat"]]
    objects = [row and [sides | {"label": label} for label in row] for row in labels]
    store.append(random_images(5), columns={"objects": objects, "tags": [[1], [2, 1], [], None, [3]]})
    explorer = store.explore(caption="objects")
    assert explorer._page["cards"][0]["values"][0][1] == "dog (2), cat"
    for filter_, ids in [
        (["objects", "has", "cat"], [0, 3]),
        (["objects", "has no", "cat"], [1, 4]),
        (["objects", "has", "emu"], []),
        (["tags", "has", "1"], [0, 1]),
    ]:
        ask(explorer, "filter", [filter_])
        assert ids_on(explorer) == ids
    ask(explorer, "filter", [["tags", "has", "9"], ["objects", "has", "cat"]])
    assert ids_on(explorer) == []
    assert "Type a whole number" in ask(explorer, "filter", [["tags", "has", "one"]])["error"]


def test_a_dozen_labels_on_one_page_all_have_different_colours(new_store):
    store, sides = new_store(), {"top": 0.0, "left": 0.0, "height": 2.0, "width": 2.0}
    objects = [[sides | {"label": f"class {number}"} for number in range(count)] for count in (12, 30)]
    store.append(random_images(2), columns={"objects": objects})
    common, _ = store.explore(boxes="objects")._page["cards"]
    assert len({colour for *_, colour in common["outlines"]}) == 12


@pytest.mark.parametrize("layer", [("image", "mask"), ("mask", None)])
def test_choices_of_what_was_renamed_or_dropped_are_forgotten(store, layer):
    explorer = store.explore(caption=["label", "small"])
    ask(explorer, "layer", *layer)
    ask(explorer, "sort", "score", True)
    ask(explorer, "filter", [["label", "=", "cat"], ["small", ">", "2"]])
    explorer.selected = [5]
    store.rename({"label": "name"})
    store.drop(["score", "mask"])
    assert "error" not in ask(explorer, "sync")
    page = explorer._page
    assert (page["captions"], page["filters"], page["sort"]) == (["small"], [["small", ">", "2"]], None)
    assert (page["field"], page["mask"], ids_on(explorer), explorer.selected) == ("image", None, [3, 4, 5], [5])
