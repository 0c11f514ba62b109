import base64
import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from calib.objective.check import bounded
from calib.objective.detections.drawing import box_example
from calib.objective.detections.rows import Rows
from calib.objective.tasks.words import text_example
from calib.record import CandidateRecord
from calib.report.invocation import Invocation
from report.examples import CULPRIT, LAYERS, OUTPUT, TENSOR, example_report, tensor_record, with_every_share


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
    page = show(with_every_share(example_report()))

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
        CandidateRecord(19.0, 0.6, 1000, {"static": 4}, "mse"),
        CandidateRecord(31.29, 1.0, 1000, {"weights": 4}, "mse", plan="offer.json"),
    )
    typed = Invocation("run", ("my_model.onnx",), (("--aim", "20"),))
    comparison = replace(report.comparison, speedup=2.0)
    record = replace(report.quantization, candidates=candidates)
    checks = bounded("sqnr", "y", 20, 25, " dB"), bounded("size", None, 5000, 1e6, " bytes", upper=True)
    page = show(replace(report, invocation=typed, comparison=comparison, quantization=record, checks=checks))

    for axis, limits in (("Speed", ["limit on SQNR"]), ("Size", ["limit on SQNR", "limit on size"])):
        page.get_by_role("button", name=axis, exact=True).click()
        shapes = "rect.float", "circle.kept", "line.limit[x1='52']", "circle.top", "circle.own"
        heights = [page.locator(f"#trade-chart {shape}").bounding_box()["y"] for shape in shapes]
        assert heights == sorted(heights)
        assert page.locator("#trade-chart text.limit").all_text_contents() == limits
    assert page.locator("#plans code").all_inner_texts() == ["calib run my_model.onnx --plan offer.json"]
    assert page.inner_text("#run .flags code") == "calib run my_model.onnx --aim 20"


def test_a_given_range_is_credited_to_the_flag_and_shown_by_its_own_name(show):
    page = show(replace(example_report(), settings={"options": {"ranges": {"pixel_values": [-2.0, 4.0]}}}))

    assert page.inner_text("#tensor-parameters").startswith("Range given with --range")
    assert "pixel_values" in page.inner_text("#run")
    assert page.locator("#batch-figures li").first.text_content() == "0.npz-1 to 2"


def with_examples(*examples):
    report = example_report()
    task = replace(report.comparison.tasks[0], examples=examples)
    return replace(report, comparison=replace(report.comparison, tasks=(task,)))


def test_lost_new_and_moved_boxes_are_marked_in_pictures_side_by_side(show, tmp_path):
    Image.new("RGB", (400, 100)).save(path := tmp_path / "street.png")

    def found(*lefts):
        boxes = np.array([[left, 20, left + 60, 80] for left in lefts], float)
        return Rows.of_boxes(boxes, np.full(len(lefts), 0.5), np.zeros(len(lefts)))

    example = box_example("street.png", path, found(10, 110, 210), found(10, 120, 310), {0: "car"})
    page = show(with_examples(example))

    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [400, 400]
    marks = "figures => figures.map(figure => [...figure.querySelectorAll('mark')].map(mark => mark.className))"
    assert page.eval_on_selector_all(".pictures figure", marks) == [["moved", "lost"], ["moved", "new"]]
    before, after = (
        Image.open(io.BytesIO(base64.b64decode(one))) for one in (example.float_picture, example.quantized_picture)
    )
    assert (np.argmax(before.getpixel((240, 80))), np.argmax(after.getpixel((340, 80)))) == (0, 2)  # red, and blue


def test_changed_words_are_marked_and_stay_text(show):
    page = show(with_examples(text_example("a.wav", "The <b>cat sat, 今日 down.", "the <b>hat sat 今月 down here")))

    assert page.locator("#examples .lost").all_inner_texts() == ["<b>cat", "日"]
    assert page.locator("#examples .new").all_inner_texts() == ["<b>hat", "月", "here"]
    assert page.locator("#examples td").all_inner_texts()[1] == "The <b>cat sat, 今日 down."


def test_a_print_says_what_the_filter_hides_and_opens_every_section(show):
    page = show(example_report(broken=False))
    page.get_by_label("Search the layers").fill("[red]")
    page.emulate_media(media="print")

    assert page.inner_text("#depth .hidden-rows") == "The filter on “[red]” hides 3 of 4 rows."
    assert page.locator("#batch-figures li").first.is_visible()
    assert page.locator("#layers thead th").nth(1).inner_text() == "Layer"
    assert page.locator("thead button:visible").count() == 0  # Chromium would leave them out of a repeated heading


def test_after_back_the_filter_and_its_rows_agree(show):
    page = show()
    page.get_by_label("Search the layers").fill("[red]")

    page.goto("about:blank")
    page.go_back()

    page.wait_for_function("() => document.querySelector('#depth .hidden-rows').value")
    assert (page.get_by_label("Search the layers").input_value(), layer_names(page)) == ("[red]", ["[red]"])


def test_copied_goes_back_to_copy(show):
    page = show(permissions=["clipboard-read", "clipboard-write"])
    page.clock.install()
    button = page.locator(".copy").first

    button.click()
    page.get_by_text("Copied", exact=True).wait_for()
    page.clock.fast_forward(5000)

    assert button.inner_text() == "Copy"
