import base64
import io
import shutil
from dataclasses import replace

import pytest
from PIL import Image

from calib.objective.results import Example
from calib.record import CandidateRecord
from calib.report.files import write_report
from calib.report.invocation import Invocation
from report.examples import CULPRIT, LAYERS, OUTPUT, TENSOR, example_report, tensor_record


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
    assert page.locator("[data-output] circle").count() == len(comparison.outputs[0].points) == 400
    assert page.locator("#depth-chart circle").count() == len(comparison.layers)
    assert page.locator("#histogram .top").count() == 16  # the quarter of the bins above the range
    assert page.locator("img").count() == 0


def test_layers_are_sorted_searched_and_stepped_through_by_keyboard(show):
    page = show()

    page.locator("#layers").get_by_role("button", name="Share of error").press("Enter")
    assert layer_names(page)[-1] == CULPRIT
    page.keyboard.press("Enter")
    assert layer_names(page) == [layer.name for layer in example_report().comparison.ranked_layers]
    page.get_by_label("Search the layers").press_sequentially("[RED")
    assert layer_names(page) == ["[red]"]
    for _ in range(2):
        page.locator("#depth-chart").press("ArrowRight")
    assert page.inner_text("#depth-readout").startswith(f"{CULPRIT}: -")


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


def with_layers(report, *changes):
    layers = (replace(report.comparison.layers[0], rank=None, **change) for change in changes)
    return replace(report, comparison=replace(report.comparison, layers=tuple(layers)))


def test_a_form_is_found_in_the_form_column_and_not_in_a_reason(show):
    gave_way = {"name": "a", "form": "weights", "reason": "in the dynamic form, it adds error"}
    page = show(with_layers(example_report(), gave_way, {"name": "b", "form": "dynamic"}))

    page.get_by_label("Search the layers").fill("dynamic")
    assert layer_names(page) == ["b"]
    page.get_by_label("Search the layers").fill("")
    page.get_by_label("Filter by form").select_option("weights")
    assert layer_names(page) == ["a"]


@pytest.mark.parametrize(("media", "width"), [("screen", 1100), ("print", 720)])
def test_long_names_and_tables_leave_every_figure_in_view(show, media, width):
    report, long = example_report(), "/encoder/layer.11/attention/self/query/MatMul" * 5
    tensors = tuple(tensor_record(f"{long}{i}") for i in range(40))
    report = replace(with_layers(report, {"name": long}), quantization=replace(report.quantization, tensors=tensors))
    page = show(report, viewport={"width": width, "height": 800})
    page.emulate_media(media=media)

    for table in ("#layers", "#tensors"):
        box, holder = (page.locator(table + up).bounding_box() for up in ("", " >> .."))
        assert box["width"] <= holder["width"] + 1
        assert media == "screen" or box["height"] <= holder["height"] + 1


def test_the_depth_chart_says_where_it_is_capped(show):
    page = show(with_layers(example_report(), {"own_sqnr_db": 120.0}, {"own_sqnr_db": 30.0}))
    assert page.locator("#depth-chart .cap").all_text_contents() == ["70 dB or more"]


def test_candidates_are_drawn_and_those_worth_choosing_have_a_command(show):
    report = example_report()
    candidates = (
        CandidateRecord(20.06, 0.5, 1000, {"static": 4}, "mse", chosen=True),
        CandidateRecord(19.0, 0.6, 1000, {"static": 3, "weights": 1}, "mse"),
        CandidateRecord(31.29, 1.0, 1000, {"weights": 4}, "mse"),
    )
    typed = Invocation("run", ("my_model.onnx",), (("--aim", "20"),))
    comparison = replace(report.comparison, speedup=2.0)
    record = replace(report.quantization, candidates=candidates)
    page = show(replace(report, invocation=typed, comparison=comparison, quantization=record))

    for axis in ("speed", "size"):
        counts = [page.locator(f"[data-trade={axis}] circle.{kind}").count() for kind in ("top", "kept", "own")]
        assert counts == [1, 1, 1]
    assert page.locator("#plans code").all_inner_texts() == ["calib run my_model.onnx --aim 31.2"]
    assert page.inner_text("#run .flags code") == "calib run my_model.onnx --aim 20"


def test_a_given_range_is_credited_to_the_flag_and_shown_by_its_own_name(show):
    page = show(replace(example_report(), settings={"options": {"ranges": {"pixel_values": [-2.0, 4.0]}}}))

    assert page.inner_text("#tensor-parameters").startswith("Range given with --range")
    assert "pixel_values" in page.inner_text("#run")
    assert page.locator("#batch-figures li").first.text_content() == "0.npz-1 to 2"


def test_pictures_stand_side_by_side(show):
    Image.new("RGB", (40, 30)).save(jpeg := io.BytesIO(), "JPEG")
    picture, report = base64.b64encode(jpeg.getvalue()).decode(), example_report()
    task = replace(report.comparison.tasks[0], examples=(Example("cat.jpg", "2 boxes", "1 box", picture, picture),))
    page = show(replace(report, comparison=replace(report.comparison, tasks=(task,))))

    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [40, 40]
    assert page.locator(".pictures figcaption").all_inner_texts() == ["Float 2 boxes", "Quantized 1 box"]
