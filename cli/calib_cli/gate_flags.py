"""The flags of the comparison, the gate and the reports."""

import functools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from calib.objective.options import LAYER_DEPTHS, TASK_NAMES, CompareOptions
from calib.objective.thresholds import OutputThresholds, Thresholds
from calib_cli.flags import PATH, Command, Flag, pop_fields, with_flags

_PER_OUTPUT = ("min_sqnr", "min_cosine", "min_agreement")


class NamedLimit(click.ParamType):  # type: ignore[type-arg]  # not generic in click 8.2
    name = "limit"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str | None, float]:
        # The last equals sign, since a name may hold others.
        output, equals, number = str(value).rpartition("=")
        try:
            return (output if equals else None), float(number.removesuffix("%"))
        except ValueError:
            self.fail(f"{value!r} is neither a number nor OUTPUT=NUMBER.", param, ctx)


class ByteCount(click.ParamType):  # type: ignore[type-arg]  # not generic in click 8.2
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmg])(i?))?b?", str(value).lower())
        if match is None:
            self.fail(f"{value!r} is not a size such as 500000, 12MB or 1.5GiB.", param, ctx)
        return round(float(match[1]) * int((1024 if match[3] else 1000) ** " kmg".index(match[2] or " ")))


def _limit(flag: str, unit: str, text: str) -> Flag:
    return click.option(flag, type=NamedLimit(), multiple=True, metavar=f"[OUTPUT=]{unit}", help=text)


_FLAGS = [
    click.option(
        "--report", type=PATH, multiple=True, metavar="FILE", help="Write a .html, .json, .md or .xml report."
    ),
    click.option(
        "--examples/--no-examples", default=True, help="Show some of your data in the HTML report. [default: on]"
    ),
    click.option(
        "--task",
        multiple=True,
        metavar="[OUTPUT=]NAME",
        help=f"What the outputs are for: {', '.join(TASK_NAMES)}. [default: inferred]",
    ),
    _limit("--min-sqnr", "DB", "Gate: the least signal-to-noise ratio, for all outputs or one."),
    _limit("--min-cosine", "X", "Gate: the least cosine similarity."),
    _limit("--min-agreement", "PERCENT", "Gate: the least share of decisions that match the float model's."),
    click.option("--max-drop", type=float, metavar="POINTS", help="Gate: the most points of the task's score to lose."),
    click.option("--max-kl", type=float, metavar="NATS", help="Gate: the most KL divergence of classes or tokens."),
    click.option("--max-perplexity-rise", type=float, metavar="PERCENT", help="Gate: for a language model."),
    click.option(
        "--set-limit",
        type=NamedLimit(),
        multiple=True,
        metavar="CHECK=X",
        help="Gate: another limit for a default check.",
    ),
    click.option(
        "--confidence",
        type=float,
        default=CompareOptions.confidence,
        metavar="X",
        help="The score from which a detection counts. [default: 0.25]",
    ),
    click.option("--min-speedup", type=float, metavar="X", help="Gate and search: how many times faster than float."),
    click.option(
        "--max-size", type=ByteCount(), metavar="SIZE", help="Gate and search: the largest model, as in 12MB."
    ),
    click.option(
        "--max-memory", type=ByteCount(), metavar="SIZE", help="Gate and search: the most that its loaded weights take."
    ),
    click.option("--baseline", type=PATH, metavar="FILE", help="Gate: fail on a regression from this JSON report."),
    click.option("--ignore-output", multiple=True, metavar="PATTERN", help="Keep these outputs out of the gate."),
    click.option("--metric", metavar="FILE.py:FUNCTION", help="Gate on a measure of your own."),
    click.option("--metric-bound", type=float, metavar="X", help="Gate: the worst value that the metric may have."),
    click.option("--max-metric-loss", type=float, metavar="X", help="Gate: its most loss. [default: 1% of float's]"),
    click.option("--metric-lower-is-better", is_flag=True, help="The metric counts errors."),
    click.option("--argmax-axis", type=int, default=-1, metavar="N", help="The axis of the classes. [default: -1]"),
    click.option("--argmin", is_flag=True, help="The lowest value wins, as with distances."),
    click.option("--label-output", metavar="OUTPUT", help="The output that labels are checked against."),
    click.option("--batches/--no-batches", default=True, help="Also try several samples at once. [default: on]"),
    click.option("--layers", type=click.Choice(LAYER_DEPTHS), help="How much work goes into tracing the error."),
]


def gate_flags(command: Command) -> Command:
    """Add the flags, and hand the command `thresholds`, `compare_options`, `reports` and `examples`.

    Flags on serving go into `compare_options` too, unless `plan_flags` has taken them.
    """

    @functools.wraps(command)
    def gathered(*args: Any, report: tuple[Path, ...], **flags: Any) -> Any:
        thresholds = _thresholds(click.get_current_context(), flags)
        tasks = {output or "*": task for output, _, task in (word.rpartition("=") for word in flags.pop("task"))}
        options = CompareOptions(**pop_fields(CompareOptions, flags), tasks=tasks)
        return command(*args, thresholds=thresholds, compare_options=options, reports=report, **flags)

    return with_flags(_FLAGS, gathered)


def _thresholds(ctx: click.Context, flags: dict[str, Any]) -> Thresholds:
    tables = ctx.meta.get("calib.outputs") or {}
    outputs = {name: OutputThresholds.from_table(name, table) for name, table in tables.items()}
    shared = pop_fields(Thresholds, flags)
    for field in _PER_OUTPUT:
        limits = dict(shared[field])
        shared[field] = limits.pop(None, None)
        if shared[field] is not None and ctx.get_parameter_source(field) is ParameterSource.COMMANDLINE:
            # A flag wins over the settings file, also over its tables.
            outputs = {name: replace(own, **{field: None}) for name, own in outputs.items()}  # type: ignore[arg-type]
        for name, limit in limits.items():
            outputs[name] = replace(outputs.get(name, OutputThresholds()), **{field: limit})
    for name in flags.pop("ignore_output"):
        outputs[name] = OutputThresholds(ignore=True)
    limits = dict(flags.pop("set_limit"))
    if None in limits:
        raise click.BadParameter('name the check, as in "margin shift=20".', ctx, param_hint="--set-limit")
    return Thresholds(**shared, outputs=outputs, limits=limits)
