"""The repr, the sheet and the explorer, used with a mouse and keys in JupyterLab."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from imagestore import ImageStore
from tests.kinds import random_images

for name in ("anywidget", "jupyterlab", "playwright"):
    pytest.importorskip(name)

from playwright.sync_api import expect  # noqa: E402

from tests.view import lab  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not lab.chromium(), reason="Chromium is not on PATH")]

FIRST = 2**62 + 1  # As JavaScript numbers, all these ids would round to the same value.
IMAGES = random_images(100, (40, 60, 3))
OPEN_PHOTOS = "from imagestore import ImageStore; photos = ImageStore.open('photos')"
MARKUP = ["<img src=x onerror=\"document.title='run'\">", "$x^2$ and \\(y\\)", "<b>bold</b> &amp;", "IPY_MODEL_x"]


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with ImageStore.create(folder / "photos") as store:
        columns = {"label": ["cat", "dog"] * 50, "score": np.arange(100) / 100}
        store.append(IMAGES, FIRST + np.arange(100), columns=columns)
    with ImageStore.create(folder / "objects") as store:
        masks = np.zeros((2, 20, 30), np.uint8)
        masks[:, :10], masks[:, 15:] = 67, 3
        objects = [[{"top": 10.0, "left": 15.0, "height": 20.0, "width": 30.0, "label": MARKUP[2]}], []]
        store.append(IMAGES[:2].astype(np.uint16) * 16, columns={"objects": objects}, fields={"mask": masks})
    with ImageStore.create(folder / "markup") as store:
        store.append(IMAGES[:4], MARKUP, columns={MARKUP[0]: MARKUP[::-1]})
    with lab.notebook_in(folder) as notebook:
        notebook.run(OPEN_PHOTOS)
        yield notebook
        assert notebook.errors == []


@pytest.fixture
def explorer(notebook):
    output = notebook.run("store = photos.copy('copy', overwrite=True); explorer = store.explore(); explorer")
    expect_rows(output, range(24))
    return output


def expect_rows(explorer, rows):
    expect(explorer.locator(".ims-name")).to_have_text([str(FIRST + row) for row in rows])


def control(explorer, label):
    return explorer.get_by_label(label, exact=True)


def enter(explorer, label, text):
    """Replace a text box's contents with real key presses, which `fill` would bypass, and submit them."""
    box = control(explorer, label)
    box.click()
    box.press("ControlOrMeta+a")
    box.press("Backspace")
    expect(box).to_have_value("")
    box.press_sequentially(text)
    expect(box).to_have_value(text)
    box.press("Enter")


def pixels(image):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(image.get_attribute("src").split(",")[1]))))


def test_paging_and_jumping(notebook, explorer):
    control(explorer, "Next page").dblclick()
    expect_rows(explorer, range(48, 72))
    notebook.page.keyboard.press("ArrowLeft")
    expect_rows(explorer, range(24, 48))
    control(explorer, "Last page").click()
    expect_rows(explorer, range(96, 100))
    enter(explorer, "Page", "1")
    expect_rows(explorer, range(24))
    enter(explorer, "Go to id", str(FIRST + 77))
    expect(explorer.locator(".ims-found .ims-name")).to_have_text(str(FIRST + 77))
    assert np.array_equal(pixels(explorer.locator(".ims-found img")), IMAGES[77])
    enter(explorer, "Go to id", "5")
    expect(explorer.get_by_role("alert")).to_have_text("The id 5 is not here.")


def test_filtering_and_sorting(explorer):
    control(explorer, "Filter").click()
    enter(explorer, "Value", "dog")
    expect_rows(explorer, range(1, 48, 2))
    expect(control(explorer, "Value")).to_have_count(0)
    control(explorer, "Filter").click()
    control(explorer, "Column").select_option("score")
    control(explorer, "Test").select_option("<")
    enter(explorer, "Value", "low")
    expect(explorer.get_by_role("alert")).to_contain_text("Type a number")
    enter(explorer, "Value", "0.1")
    expect_rows(explorer, [1, 3, 5, 7, 9])
    control(explorer, "Sort").select_option("score")
    control(explorer, "Reverse the order").click()
    expect_rows(explorer, [9, 7, 5, 3, 1])
    control(explorer, "Remove filter").first.click()
    expect_rows(explorer, range(9, -1, -1))
    control(explorer, "Caption").select_option("score")
    expect(explorer.locator(".ims-value").first).to_have_text("score 0.09")


def test_a_dragged_box_crops_the_page_and_can_be_copied(notebook, explorer):
    notebook.drag(explorer.locator(".ims-picture").nth(2), (45.5 / 60, 29.5 / 40), (12.5 / 60, 10.5 / 40))
    code = "Region(top=10, left=12, height=20, width=34)"
    expect(explorer.locator(".ims-code")).to_have_text(code)
    assert np.array_equal([pixels(image) for image in explorer.locator("img").all()], IMAGES[:24, 10:30, 12:46])
    control(explorer, "Copy the region").click()
    assert notebook.page.evaluate("navigator.clipboard.readText()") == code == notebook.value("explorer.region")
    notebook.drag(explorer.locator(".ims-picture").first, (2.5 / 34, 3.5 / 20), (1.2, 1.2))  # This starts on the tick.
    expect(explorer.locator(".ims-code")).to_have_text("Region(top=13, left=14, height=17, width=32)")
    explorer.get_by_text("Boxes").click()
    expect(explorer.locator(".ims-box:visible")).to_have_count(24)
    box, picture = (explorer.locator(name).last.bounding_box() for name in (".ims-box", ".ims-picture"))
    assert (box["x"] - picture["x"]) / picture["width"] * 60 == pytest.approx(14, abs=0.5)


def test_enlarging(notebook, explorer):
    explorer.locator(".ims-picture").nth(23).click()
    large = explorer.locator(".ims-large")
    expect(large.locator("dd")).to_have_text(["dog", "0.23"])
    for key in ("ArrowRight", "ArrowRight"):
        notebook.page.keyboard.press(key)
    expect(large.locator(".ims-title")).to_have_text(str(FIRST + 25))
    assert (
        np.array_equal(pixels(large.locator("img")), IMAGES[25]) and large.locator("img").bounding_box()["width"] > 500
    )
    for key in ("x", "Escape"):  # JupyterLab's own shortcut for x would cut the cell.
        notebook.page.keyboard.press(key)
    expect(large).to_be_hidden()
    expect_rows(explorer, range(24, 48))
    assert notebook.value("explorer.selected") == str([FIRST + 25])


@pytest.mark.parametrize("how", ["Enter", "click"])
def test_keys_pressed_before_python_answers_act_in_turn(notebook, explorer, how):
    notebook.run("import time; explorer.observe(lambda _: time.sleep(0.2), '_enlarged')", cell=1)
    name = explorer.locator(".ims-name").nth(4)
    name.press("Enter") if how == "Enter" else name.click()
    for key in ("ArrowRight", "x", "ArrowRight", "x", "x", "ArrowRight"):
        notebook.page.keyboard.press(key)
    expect(explorer.locator(".ims-large .ims-title")).to_have_text(str(FIRST + 7))
    notebook.page.keyboard.press("x")
    expect(explorer.get_by_text("2 selected")).to_be_visible()
    assert notebook.value("explorer.selected") == str([FIRST + 5, FIRST + 7])


def test_on_a_tall_page_the_enlarged_image_is_in_sight(notebook):
    explorer = notebook.run("photos.explore(page_size=200, size=300)")
    for number in (0, 99):
        explorer.locator(".ims-picture").nth(number).click()
        expect(explorer.locator(".ims-large img")).to_be_in_viewport(ratio=0.99)
        notebook.page.keyboard.press("Escape")
        expect(explorer.locator(".ims-grid .ims-picture").nth(number)).to_be_in_viewport(ratio=0.99)


def test_turning_a_tall_page_shows_the_start_of_the_next(notebook):
    explorer = notebook.run("photos.explore(page_size=40, size=400)")
    for first in (40, 80):
        control(explorer, "Next page").click()
        expect_rows(explorer, range(first, min(first + 40, 100)))
        expect(explorer.locator(".ims-picture").first).to_be_in_viewport(ratio=0.9)


@pytest.mark.parametrize("label", ["Contrast", "Sort", "Next image", "Filter"])
def test_no_control_lets_keys_through_to_the_notebook(notebook, explorer, label):
    explorer.locator(".ims-picture").nth(2).click()
    expect(explorer.locator(".ims-large .ims-title")).to_have_text(str(FIRST + 2))
    control(explorer, label).focus()
    for key in ("d", "d", "m", "b", "x"):
        notebook.page.keyboard.press(key)
    expect(explorer.get_by_text("1 selected")).to_be_visible()
    expect(notebook.page.locator(".jp-Notebook .jp-CodeCell")).to_have_count(2)


def test_pasting_into_a_text_box(notebook, explorer):
    notebook.page.evaluate("text => navigator.clipboard.writeText(text)", str(FIRST + 50))
    control(explorer, "Go to id").click()
    for key in ("ControlOrMeta+v", "Enter"):
        notebook.page.keyboard.press(key)
    expect(explorer.locator(".ims-found .ims-name")).to_have_text(str(FIRST + 50))


def test_relabelling_under_a_filter_is_safe_and_hidden_ticks_are_shown(notebook, explorer):
    control(explorer, "Filter").click()
    enter(explorer, "Value", "cat")
    expect_rows(explorer, range(0, 48, 2))
    for row, label in [(0, "fox"), (2, "owl")]:
        control(explorer, f"Select {FIRST + row}").click()
        expect(explorer.get_by_text("1 selected")).to_be_visible()
        notebook.value(f"store.update(explorer.selected, dict(label={label!r}))")
        explorer.locator(".ims-title").hover()
        expect_rows(explorer, range(row + 2, row + 50, 2))
    assert notebook.value("*store.column('label')[:3]") == "fox dog owl"
    control(explorer, f"Select {FIRST + 4}").click()
    control(explorer, "Next page").click()
    control(explorer, f"Select {FIRST + 60}").click()
    expect(explorer.get_by_text("1 of them not on this page")).to_be_visible()
    control(explorer, "Untick those not on this page").click()
    expect(explorer.get_by_text("1 selected")).to_be_visible()
    assert notebook.value("explorer.selected") == str([FIRST + 60])


def test_boxes_contrast_and_the_value_under_the_pointer(notebook):
    explorer = notebook.run("ImageStore.open('objects').explore(boxes='objects', mask='mask')")
    picture, outline = explorer.locator(".ims-picture").first, explorer.locator(".ims-grid .ims-outline")
    expect(outline).to_have_text([MARKUP[2]])
    inner, outer = outline.bounding_box(), picture.bounding_box()
    assert (inner["x"] - outer["x"]) / outer["width"] == pytest.approx(0.25, abs=0.02)
    assert inner["height"] / outer["height"] == pytest.approx(0.5, abs=0.02)

    picture.hover(position={"x": outer["width"] * 40.5 / 60, "y": outer["height"] * 12.5 / 40})
    value = (IMAGES[0, 12, 40].astype(int) * 16).tolist()
    expect(explorer.locator(".ims-readout")).to_have_text(f"y 12, x 40: {value}, mask 67")
    assert 0 < outer["y"] + outer["height"] * 12.5 / 40 - explorer.locator(".ims-readout").bounding_box()["y"] < 50

    control(explorer, "Box column").select_option("none")
    expect(outline).to_have_count(0)
    control(explorer, "Show").select_option("image")
    expect(explorer.locator(".ims-key")).not_to_contain_text("mask")
    control(explorer, "Contrast").select_option("range")
    enter(explorer, "White", "x")
    expect(explorer.get_by_role("alert")).to_contain_text("two different numbers")
    enter(explorer, "White", "4080")
    expect(explorer.locator(".ims-key")).to_have_text("black 0, white 4080")
    assert np.array_equal(pixels(picture.locator("img")), IMAGES[0])
    picture.click()
    expect(explorer.locator(".ims-legend:visible")).to_have_count(1)  # The page's legend is not under this image.


def test_selected_ids_reach_python_and_edits_reach_the_page(notebook, explorer):
    explorer.locator(".ims-tick").nth(1).click()
    explorer.locator(".ims-tick").nth(3).click(modifiers=["Shift"])
    control(explorer, "Next page").click()
    control(explorer, f"Select {FIRST + 24}").press("Space")
    expect(explorer.get_by_text("4 selected")).to_be_visible()
    wanted = str([FIRST + row for row in (1, 2, 3, 24)])
    control(explorer, "Copy the selected ids").click()
    assert notebook.value("explorer.selected") == wanted == notebook.page.evaluate("navigator.clipboard.readText()")
    notebook.value("store.update(explorer.selected, {'label': 'fox'})")
    explorer.locator(".ims-title").hover()
    expect(explorer.locator(".ims-value").first).to_have_text("fox")
    notebook.value("store.delete(explorer.selected), explorer.refresh()")
    expect(explorer.locator(".ims-title")).to_have_text("96 images")
    expect(explorer.get_by_text("4 selected")).to_have_count(0)


def test_text_is_never_markup(notebook):
    output = notebook.run("store = ImageStore.open('markup'); display(store, store.explore(), store.show())")
    expect(output.locator(".ims-name")).to_have_text(MARKUP)
    expect(output.locator(".ims-value")).to_have_text(MARKUP[::-1])
    output.locator(".ims-name").first.click()
    expect(output.locator("dt")).to_have_text(MARKUP[0])
    # Real mathematics in the next cell shows that the typesetter has had its turn.
    typeset = notebook.run("from IPython.display import HTML; HTML('$z$')", cell=1)
    expect(typeset.locator("mjx-container")).to_have_count(1)
    for text in MARKUP:
        expect(output.locator(".imagestore-summary")).to_contain_text(text)
    assert output.locator("mjx-container, b:not(.ims-title), img:not([src^='data:'])").count() == 0
    assert output.locator(".jp-RenderedImage img").count() == 1 and notebook.page.title() != "run"


@pytest.mark.parametrize("theme", ["dark", "light"])
def test_it_follows_the_theme(notebook, explorer, theme):
    notebook.use_theme(theme)
    style = "element => [getComputedStyle(element).color, getComputedStyle(element).backgroundColor]"
    text, background = (
        int(re.search(r"\d+", colour)[0]) for colour in explorer.locator(".ims-explorer").evaluate(style)
    )
    assert (text - background if theme == "dark" else background - text) > 180


def test_after_a_restart_it_says_to_run_the_cell_again(notebook, explorer):
    notebook.restart()
    control(explorer, "Next page").click()
    expect(explorer.get_by_role("alert")).to_contain_text("run this cell again")
    expect(explorer.locator(".ims-explorer")).to_have_attribute("aria-busy", "false")
    notebook.run(OPEN_PHOTOS)
