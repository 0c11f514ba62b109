"""The report as one page that needs no network."""

import json
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from calib.record import QuantizationRecord, TensorRecord
from calib.report import wording
from calib.report.json_file import plain_data
from calib.report.report import Report

# These keep the page under 3 MB for any model. The JSON report has no such limits.
_PLOTTED_OUTPUTS, _LAYERS, _TENSORS, _BATCH_POINTS = 8, 1500, 500, 60_000


def to_html(report: Report) -> str:
    comparison, record = report.comparison, report.quantization
    outputs = wording.outputs_by_concern(report)
    by_harm = sorted(enumerate(comparison.layers, 1), key=lambda entry: (not entry[1].rank, entry[1].rank))
    layers = sorted(by_harm[:_LAYERS], key=lambda entry: entry[0])
    tensors = _shown_tensors(record.tensors) if record else []
    charts = {
        "outputs": [[_rounded(point) for point in output.points] for output in outputs[:_PLOTTED_OUTPUTS]],
        "layers": [
            [wording.printable(layer.name), *_rounded([layer.own_sqnr_db, layer.accumulated_sqnr_db]), layer.rank]
            for _, layer in layers
            if layer.own_sqnr_db is not None
        ],
        "tensors": [_tensor_chart(tensor, record, _BATCH_POINTS // len(tensors)) for tensor in tensors if record],
        "firstTensor": max(range(len(tensors)), key=lambda index: _interest(tensors[index]), default=0),
        "batches": {batch: wording.printable(name) for batch, name in record.batch_names.items()} if record else {},
    }
    pages = Environment(
        loader=PackageLoader("calib.report", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else wording.printable(value),
    )
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return pages.get_template("report.html").render(
        report=report,
        comparison=comparison,
        record=record,
        title=PurePath(comparison.quantized_model.path).name,
        other_outputs=[wording.output_row(output) for output in outputs[_PLOTTED_OUTPUTS:]],
        plotted=outputs[:_PLOTTED_OUTPUTS],
        layers=layers,
        tensors=tensors,
        charts=plain_data(charts),
        settings=_settings(report),
        words=wording,
    )


def _shown_tensors(tensors: tuple[TensorRecord, ...]) -> list[TensorRecord]:
    """In the model's order. Of too many, the quantized ones on which static parameters cost most."""
    kept = sorted(range(len(tensors)), key=lambda index: _interest(tensors[index]), reverse=True)
    return [tensors[index] for index in sorted(kept[:_TENSORS])]


def _interest(tensor: TensorRecord) -> tuple[bool, float]:
    return tensor.quantized, tensor.static_cost_db


def _tensor_chart(tensor: TensorRecord, record: QuantizationRecord, most: int) -> dict[str, Any]:
    batches, step = tensor.batches, -(-len(tensor.batches.batch) // most) or 1
    parameters = f"{tensor.dtype}, scale {tensor.scale:.6g}, zero point {tensor.zero_point}"
    if not tensor.quantized:
        parameters += ", if it were quantized with fixed parameters"
    elif tensor.balanced:
        parameters += ", before its channels were rescaled"
    return {
        "name": wording.printable(tensor.name),
        "parameters": f"Range by {record.method}: {parameters}.",
        "range": _rounded(tensor.range),
        "observed": _rounded(tensor.observed),
        "histogram": tensor.histogram,
        "batch": batches.batch[::step],
        "min": _rounded(batches.min[::step]),
        "max": _rounded(batches.max[::step]),
    }


def _rounded(values: Iterable[float | None]) -> list[float | None]:
    return [None if value is None else float(f"{value:.4g}") for value in values]


def _settings(report: Report) -> dict[str, str]:
    """What was set, without the options that were left empty."""
    found: dict[str, str] = {}

    def gather(table: dict[str, Any]) -> None:
        for name, value in table.items():
            if isinstance(value, dict) and name != "outputs":
                gather(value)
            elif value is not None and value is not False and value not in ([], {}):
                found[name.replace("_", " ")] = (
                    value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                )

    for part in (report.settings, report.thresholds, report.options):
        gather(plain_data(part))
    return found
