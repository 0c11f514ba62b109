import shutil
from dataclasses import replace

import pytest

from calib.report.files import write_report
from report.examples import CULPRIT, LAYERS, OUTPUT, TENSOR, example_report


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Whatever the test then does must cause no console message, dialog or request."""
    path, trouble, pages = tmp_path / "report.html", [], []

    def open_report(report=None, **screen):
        write_report(report or example_report(), path)
        pages.append(page := browser.new_page(offline=True, **screen))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: trouble.append(what))
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_report
    for page in pages:
        page.close()
    assert trouble == []


def layer_names(page):
    return page.locator("#layers tbody tr:visible th span").all_inner_texts()


def test_the_page_shows_the_verdict_the_charts_and_names_as_written(show):
    page, comparison = show(), example_report().comparison

    assert page.inner_text("h1") == "model.int8.onnx failed"
    assert page.inner_text("h2 code") == OUTPUT
    assert set(LAYERS.values()) <= set(layer_names(page))
    assert page.locator("[data-output] circle").count() == len(comparison.outputs[0].points) == 60
    assert page.locator("#depth-chart circle").count() == len(comparison.layers)
    assert page.locator("#histogram .top").count() == 16  # the quarter of the bins above the range
    assert page.locator("img").count() == 0


def test_layers_are_sorted_searched_and_stepped_through_by_keyboard(show):
    page = show()

    page.locator("#layers").get_by_role("button", name="Harm").press("Enter")
    assert layer_names(page) == [layer.name for layer in example_report().comparison.ranked_layers]
    page.keyboard.press("Enter")
    assert layer_names(page)[-1] == CULPRIT
    page.get_by_label("Search the layers").press_sequentially("[RED")
    assert layer_names(page) == ["[red]"]
    for _ in range(2):
        page.locator("#depth-chart").press("ArrowRight")
    assert page.inner_text("#depth-readout").startswith(f"{CULPRIT}: own -")


def test_choosing_a_tensor_draws_its_batches(show):
    page = show()
    assert page.locator("#batches .kept").count() == 20

    page.get_by_role("button", name=TENSOR).press("Space")

    assert page.inner_text("#tensor-name") == TENSOR
    assert (page.locator("#batches .kept").count(), page.locator("#batches .top").count()) == (5, 2)


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_it_fits_a_phone_in_both_themes(show, scheme, is_dark):
    page = show(viewport={"width": 360, "height": 740}, color_scheme=scheme)

    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    paper, ink = page.evaluate(
        "['backgroundColor', 'color'].map(c => +getComputedStyle(document.body)[c].match(/\\d+/)[0])"
    )
    assert (ink - paper if is_dark else paper - ink) > 180


def test_a_bare_report_with_flat_data_still_draws(show):
    report = example_report(broken=False)
    flat = replace(report.comparison.outputs[0], points=((0.0, 0.0),))
    page = show(replace(report, quantization=None, comparison=replace(report.comparison, layers=(), outputs=(flat,))))

    assert page.inner_text("h1") == "model.int8.onnx passed"
    assert page.locator("[data-output] circle").count() == 1
