"""The report as one page that needs no network."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from calib.objective.results import Mark
from calib.record import TensorRecord
from calib.report import forecast, offers, wording
from calib.report.blame import tried_layers
from calib.report.figures import all_figures, headline
from calib.report.invocation import PLACEHOLDER
from calib.report.json_file import plain_data
from calib.report.report import Report
from calib.report.sharing import holds_data
from calib.report.trades import Trade, all_trades, best_trades, is_likely_to_pass

# These keep the page under 3 MB for any model. The JSON report has no such limits.
_PLOTTED_OUTPUTS, _LAYERS, _TENSORS, _BATCH_POINTS = 8, 1500, 500, 60_000
_TRIED = 5


def to_html(report: Report) -> str:
    comparison, record = report.comparison, report.quantization
    outputs = wording.outputs_by_concern(report)
    by_harm = sorted(enumerate(comparison.layers, 1), key=lambda entry: (not entry[1].rank, entry[1].rank))
    layers = sorted(by_harm[:_LAYERS], key=lambda entry: entry[0])
    tensors = _shown_tensors(record.tensors) if record else []
    trades = best_trades(report)
    charts = {
        "trades": _trade_chart(report, trades),
        "outputs": [[_rounded(point) for point in output.points] for output in outputs[:_PLOTTED_OUTPUTS]],
        "layers": [
            [wording.printable(layer.name), *_rounded([layer.own_sqnr_db, layer.accumulated_sqnr_db]), layer.rank]
            for _, layer in layers
            if layer.own_sqnr_db is not None
        ],
        "tensors": [_tensor_chart(tensor, report, _BATCH_POINTS // len(tensors)) for tensor in tensors],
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
        title=wording.model_name(comparison),
        other_outputs=[wording.output_row(output) for output in outputs[_PLOTTED_OUTPUTS:]],
        plotted=outputs[:_PLOTTED_OUTPUTS],
        headline=headline(report),
        figures=all_figures(report),
        trades=[(trade, *_offer(report, trade)) for trade in trades],
        tightest=need[0] if (need := forecast.tightest(report)) else None,
        examples=[example for task in comparison.tasks for example in task.examples],
        holds_data=holds_data(report),
        layers=layers,
        tried=tried_layers(comparison)[:_TRIED],
        has={field for _, layer in layers for field, value in vars(layer).items() if value is not None},
        # The profiler slows each kernel down, so its times are shown as shares. They would not add up to the latency.
        profiled_ms=sum(use.time_ms for use in comparison.kernels) or 1,
        marked=_marked,
        around_blank=_around_blank,
        tensors=tensors,
        charts=plain_data(charts),
        settings=_settings(report),
        words=wording,
    )


def _trade_chart(report: Report, offered: list[Trade]) -> dict[str, Any] | None:
    """The plans, float and the limits. The limit on accuracy is put in the plans' terms, by the one that was gated."""
    trades = all_trades(report)
    if len(trades) < 2:
        return None
    numbers = {id(trade.candidate): number for number, trade in enumerate(offered, 1)}
    written, need = next(trade for trade in trades if trade.candidate.chosen), forecast.tightest(report)
    limits = {check.kind: check.limit for check in report.checks}
    sizes = [limit for kind in ("size", "baseline size") if (limit := limits.get(kind)) is not None]
    plans = [
        {
            "fidelity": trade.candidate.fidelity_db,
            "speed": trade.speedup,
            "size": trade.bytes,
            "number": numbers.get(id(trade.candidate)),
            "chosen": trade.candidate.chosen,
        }
        for trade in trades
    ]
    return {
        "plans": plans,
        "float": {"speed": 1, "size": report.comparison.float_model.bytes},
        "limits": {
            "fidelity": need and written.candidate.fidelity_db + need[1],
            "name": need and wording.printable(wording.kind_name(need[0])),
            "speed": limits.get("speed-up"),
            "size": min(sizes, default=None),
        },
    }


def _offer(report: Report, trade: Trade) -> tuple[str | None, bool, str | None]:
    """A plan's figure for the check that is nearest to its limit, whether it should pass, and then any command."""
    need, is_likely, candidate = forecast.tightest(report), is_likely_to_pass(report, trade), trade.candidate
    line = wording.command(report, offers.following(candidate, "")) if is_likely and candidate.plan else None
    if need is None or (figure := forecast.expected_figure(need[0], trade.gain_db)) is None:
        return None, is_likely, line
    return need[0].detail.partition(", needs")[0] if candidate.chosen else f"near {figure}", is_likely, line


def _around_blank(command: str) -> tuple[str, str, str]:
    """What stands before the place that the user must fill in, that place, and what follows."""
    found = re.search(rf"(?:^| )--(?:data|eval) ({PLACEHOLDER})(?= |$)", command)
    return (command[: found.start(1)], PLACEHOLDER, command[found.end() :]) if found else (command, "", "")


def _marked(text: str, marks: Iterable[Mark]) -> Iterator[tuple[str, str | None]]:
    """The text in pieces, each with how it changed."""
    done = 0
    for mark in marks:
        yield from ((text[done : mark.start], None), (text[mark.start : mark.end], mark.kind))
        done = mark.end
    yield text[done:], None


def _shown_tensors(tensors: tuple[TensorRecord, ...]) -> list[TensorRecord]:
    """In the model's order. Of too many, the quantized ones on which static parameters cost most."""
    kept = sorted(range(len(tensors)), key=lambda index: _interest(tensors[index]), reverse=True)
    return [tensors[index] for index in sorted(kept[:_TENSORS])]


def _interest(tensor: TensorRecord) -> tuple[bool, float]:
    return tensor.quantized, tensor.static_cost_db


def _tensor_chart(tensor: TensorRecord, report: Report, most: int) -> dict[str, Any]:
    batches, step = tensor.batches, -(-len(tensor.batches.batch) // most) or 1
    parameters = f"{tensor.dtype}, scale {tensor.scale:.6g}, zero point {tensor.zero_point}"
    if not tensor.quantized:
        parameters += ", if it were quantized with fixed parameters"
    elif tensor.balanced:
        parameters += ", before its channels were rescaled"
    return {
        "name": wording.printable(tensor.name),
        "parameters": f"{_origin(tensor, report)}: {parameters}.",
        "range": _rounded(tensor.range),
        "observed": _rounded(tensor.observed),
        "histogram": tensor.histogram,
        "batch": batches.batch[::step],
        "min": _rounded(batches.min[::step]),
        "max": _rounded(batches.max[::step]),
    }


def _origin(tensor: TensorRecord, report: Report) -> str:
    """Who chose the range. One that was given also holds for the tensors that only move the same values."""
    assert report.quantization is not None
    if report.settings.get("plan"):
        return "Range from the plan"
    if list(tensor.range) in map(list, (report.option("ranges") or {}).values()):
        return "Range given with --range"
    is_ruled = any(rule["method"] for rule in report.option("rules") or ())
    return f"Range by the method {report.quantization.method}" + ", or by a rule's method where one matches" * is_ruled


def _rounded(values: Iterable[float | None]) -> list[float | None]:
    return [None if value is None else float(f"{value:.4g}") for value in values]


def _settings(report: Report) -> dict[str, str]:
    """What was set, without the options that were left empty."""
    found: dict[str, str] = {}

    def gather(table: dict[str, Any]) -> None:
        for name, value in table.items():
            if name in ("options", "data_options"):
                gather(value)
            elif value is not None and value is not False and value not in ([], {}):
                found[name] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    for part in (report.settings, report.thresholds, report.options):
        gather(plain_data(part))
    return found
