import json
import shlex
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt

from calib.compare.results import FloatWeights, WeightCount
from calib.gate.baseline import read_baseline
from calib.gate.verdict import run_gate
from calib.report.files import write_report
from calib.report.wording import float_weights_note, ratio
from report.examples import CULPRIT, LAYERS, OUTPUT, TENSOR, example_report, tensor_record, with_every_share
from report.make_schema import PUBLISHED, make_schema


def written(tmp_path, name, report=None):
    write_report(report or example_report(), tmp_path / name)
    return (tmp_path / name).read_text(encoding="utf-8")


def test_the_published_schema_is_that_of_the_dataclasses():
    assert json.loads(PUBLISHED.read_text()) == make_schema(), "Run tests/report/make_schema.py."
    jsonschema.Draft202012Validator.check_schema(make_schema())


def test_json_is_strict_and_follows_the_schema(tmp_path):
    document = json.loads(written(tmp_path, "r.json"), parse_constant=pytest.fail)

    jsonschema.validate(document, make_schema())
    assert (document["format"], document["version"], document["passed"]) == ("calib-report", 1, False)
    tensor = document["quantization"]["tensors"][1]
    assert (tensor["name"], tensor["static_cost_db"], tensor["batches"]["max"]) == (TENSOR, None, [2, 3, 4, 5, 6])
    assert [layer["reason"] for layer in document["comparison"]["layers"] if layer["rank"] == 1] == ["it pays"]
    del document["comparison"]["outputs"][0]["sqnr_db"]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, make_schema())


def test_a_version_1_report_still_serves_as_a_baseline():
    baseline = read_baseline(Path(__file__).with_name("version_1.json"))
    for broken in (False, True):
        report = example_report(broken=broken)
        checks = {check.name: check.passed for check in run_gate(report.comparison, (), report.thresholds, baseline)}
        assert checks[f"baseline sqnr of {OUTPUT}"] is not broken


def test_junit_has_a_case_for_each_check(tmp_path):
    report, suite = example_report(), ElementTree.fromstring(written(tmp_path, "r.XML")).find("testsuite")

    cases = {case.get("name"): case.find("failure") is None for case in suite.iter("testcase")}
    assert cases == {check.name: check.passed for check in report.checks}
    assert (cases[f"validity of {OUTPUT}"], cases[f"sqnr of {OUTPUT}"]) == (True, False)
    assert (int(suite.get("tests")), int(suite.get("failures"))) == (len(cases), [*cases.values()].count(False))


def test_markdown_shows_names_as_written(tmp_path):
    text = written(tmp_path, "r.md", with_every_share(example_report()))
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)

    inline = [part for token in tokens for part in token.children or []]
    assert {part.type for part in inline} == {"text", "code_inline"}
    assert {OUTPUT, *LAYERS.values()} <= {part.content for part in inline}
    assert ["--exclude", CULPRIT] in [shlex.split(part.content) for part in inline if part.type == "code_inline"]


def test_reports_stay_small_for_a_large_model(tmp_path):
    report = example_report()
    layers = [replace(report.comparison.layers[0], name=f"/encoder/block.{i}/attention/MatMul") for i in range(5000)]
    tensors = [replace(tensor_record("x", 256), name=f"/encoder/block.{i}/attention/output") for i in range(1000)]
    large = replace(
        report,
        checks=report.checks * 100,
        comparison=replace(report.comparison, layers=tuple(layers), outputs=report.comparison.outputs * 100),
        quantization=replace(report.quantization, tensors=tuple(tensors)),
    )
    assert len(written(tmp_path, "r.md", large)) < 5000
    assert len(written(tmp_path, "r.html", large).encode()) < 3_000_000


def test_weights_in_float_are_put_down_to_the_reason_that_holds_most():
    report, small = example_report(), [FloatWeights(f"n{index}", "Conv", 10, "exact") for index in range(3)]
    weights = WeightCount(100, (FloatWeights("large", "Conv", 20, "noisy"), *small))

    notes = float_weights_note(replace(report, comparison=replace(report.comparison, weights=weights)))

    assert notes == ["50% of the weights stay in float, above all in n0, n1, n2: exact."]


def test_a_difference_too_small_to_print_is_not_called_a_loss():
    assert [ratio(value, "faster", "slower") for value in (0.999, 0.5)] == ["1.00x faster", "2.00x slower"]
