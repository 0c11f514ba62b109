"""What `calib inspect` shows for a model."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from calib.data.options import PRESETS, DataOptions
from calib.hub_name import hub_name
from calib.report.wording import size
from calib_cli.terminal import plain

if TYPE_CHECKING:
    from calib.overview.model import DataOverview, Overview

_SHOWN_LAYERS = 100


def show_model(console: Console, model: Path, data: Path | None, data_options: DataOptions) -> None:
    from calib.jobs.inspect_any import overview_of

    found = overview_of(model, data, data_options)
    name = hub_name(model) or model
    summary = f"{name}: {size(found.file_bytes)}, opset {found.opset}, {sum(found.op_counts.values()):,} nodes"
    console.print(plain(summary, "bold"), soft_wrap=True)
    _table(console, ["Input", "Type"], ([port.name, port.type] for port in found.inputs))
    _table(console, ["Output", "Type"], ([port.name, port.type] for port in found.outputs))
    if found.layers:
        _show_layers(console, found)
    console.print()
    console.print(plain("Nodes: " + ", ".join(f"{count} {op}" for op, count in found.op_counts.items())))
    if found.data is not None:
        _show_data(console, found.data)
    console.print()
    console.print(plain("Start from:", "bold"))
    console.print(plain(f"  {found.command}"), soft_wrap=True)
    if "--preprocess PRESET" in found.command:
        console.print(plain(f"PRESET is {', '.join(PRESETS)} or a preprocessor_config.json. Arrays need none."))


def _show_layers(console: Console, found: "Overview") -> None:
    """The name comes last and is never folded, so that it can be copied into --exclude."""
    shown = found.layers[:_SHOWN_LAYERS]
    width = max(len(layer.op_type) for layer in shown)
    console.print()
    console.print(plain(f"{'Op':{width}}  {'Weights':>11}  Layer", "bold"))
    for layer in shown:
        line = f"{layer.op_type:{width}}  {layer.weights:11,}  {layer.name or '(no name)'}"
        console.print(plain(line), soft_wrap=True)
    if more := len(found.layers) - len(shown):
        console.print(plain(f"and {more:,} more"))


def _show_data(console: Console, data: "DataOverview") -> None:
    console.print()
    console.print(plain(f"{data.count:,} sample{'' if data.count == 1 else 's'}", "bold"))
    for sample in data.first_samples:
        console.print(plain(sample.name + ("" if sample.label is None else f" (label {sample.label})")), soft_wrap=True)
        for array in sample.arrays:
            facts = [f"  {array.name} {array.type}"]
            if array.range is not None:
                facts.append(f"{array.range[0]:.6g} to {array.range[1]:.6g}, mean {array.mean:.4g}")
            if array.first_values:
                facts.append(f"starts {' '.join(value[:80] for value in array.first_values)}")
            console.print(plain(", ".join(facts)), soft_wrap=True)
    for warning in data.warnings:
        console.print(plain(f"Warning: {warning}", "yellow"), soft_wrap=True)


def _table(console: Console, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    console.print()
    console.print(table)
