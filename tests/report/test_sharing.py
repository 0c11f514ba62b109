import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from calib.objective.results import Example
from calib.report.files import ReportFiles
from calib_cli.group import cli
from compare.pairs import checks
from graphs import mlp
from report.examples import example_report

PRIVATE = ("myprompt", "floatanswer", "quantizedanswer", "FLOATJPEG", "QUANTIZEDJPEG")


@pytest.mark.parametrize("examples", [True, False])
def test_only_the_page_shows_examples_and_it_says_so(examples, tmp_path):
    report = example_report()
    task = replace(report.comparison.tasks[0], examples=(Example(*PRIVATE),))
    report = replace(report, comparison=replace(report.comparison, tasks=(task,)))
    files = ReportFiles.of((tmp_path / f"r.{kind}" for kind in ("html", "json", "md", "xml")), examples=examples)

    files.write(report, lambda path: path)

    page, *shared = (path.read_text(encoding="utf-8") for path in files.paths)
    assert {text in page for text in (*PRIVATE, "holds some of your data")} == {examples}
    assert not any(text in content for text in PRIVATE for content in shared)
    assert report.comparison.outputs[0].points and not json.loads(shared[0])["comparison"]["outputs"][0]["points"]


@pytest.mark.parametrize("command", ["run model.onnx --effort fast", "compare model.onnx model.onnx"])
def test_a_skipped_sample_is_named_but_not_quoted(command, tmp_path, rng, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(rng, width=2, dims="N"), "model.onnx")
    rows = [f"{one:.2f},{other:.2f}" for one, other in rng.random((20, 2))]
    (tmp_path / "rows.csv").write_text("\n".join(["a,b", *rows, "1,Ann's diagnosis"]))
    flags = "--data rows.csv --skip-bad --no-examples" + "".join(
        f" --report r.{kind}" for kind in ("html", "json", "md", "xml")
    )

    result = CliRunner().invoke(cli, f"{command} {flags}")

    reports = [path.read_text(encoding="utf-8") for path in tmp_path.glob("r.*")]
    assert result.exit_code in (0, 1) and len(reports) == 4
    assert all(":22:" in text and "diagnosis" not in text for text in reports)


def test_a_label_that_is_no_class_is_not_quoted():
    wanted = [np.eye(3)[None, 0]] * 6
    found = checks(wanted, wanted, info={"labels": ["Ann's diagnosis"] * 6, "tasks": {"y": "classes"}})
    assert found["top-1 drop"].detail.endswith("For s0, its label is not a class")
