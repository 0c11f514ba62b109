"""The options that an encoder-decoder cannot honour."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from calib.data.options import DataOptions
from calib.errors import InputError
from calib.folders.honoured import Honoured
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.options import Options, Rule, Serving
from calib.plan.model import Plan

# The others need static shapes, or have no integer form that follows each token's range.
_TARGETS = ("cpu", "arm", "web", "webgpu")
_ON_TEXT = "It is judged by its text: gate it with --min-agreement, --max-drop, --max-kl or --metric."


def _all_but(settings: Any, *refused: str) -> list[str]:
    return [item.name for item in fields(settings) if item.name not in refused]


_HONOURED = Honoured(
    "an encoder-decoder",
    {
        "Options": _all_but(Options, "io", "integer_only"),
        "Rule": _all_but(Rule),
        "Thresholds": _all_but(Thresholds, "min_sqnr", "min_cosine", "outputs", "max_perplexity_rise"),
        "CompareOptions": ("metric", "layers", "batches", *_all_but(Serving)),
        "DataOptions": _all_but(DataOptions, "state"),
    },
    {"Thresholds": _ON_TEXT, "CompareOptions": _ON_TEXT},
)


def check_honoured(*settings: Options | Thresholds | CompareOptions | DataOptions) -> None:
    _HONOURED.check(*settings)
    for given in settings:
        if isinstance(given, Options):
            _check_target("--target", given.target)
            if "float16" in (given.float_type, given.weights):
                flag = "--float-type" if given.float_type == "float16" else "--weights"
                raise InputError(flag, "calib cannot write an encoder-decoder in float16", "Leave it out.")


def check_plan_honoured(plan: Plan, path: Path) -> None:
    """For a plan that someone may have edited."""
    _check_target(path, plan.target)
    if plan.quantized_io or plan.integer_only or plan.float_type != Plan.float_type:
        cause = "an encoder-decoder can have neither integer inputs and outputs nor float16"
        raise InputError(path, cause, "Undo that change to the plan.")


def _check_target(subject: object, target: str) -> None:
    if target not in _TARGETS:
        raise InputError(
            subject, f"calib cannot write an encoder-decoder for {target}", f"Choose from {', '.join(_TARGETS)}."
        )
