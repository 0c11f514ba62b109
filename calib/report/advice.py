"""What to do about a failed gate, from what the search and the gate measured. The surest step comes first."""

import math
from collections.abc import Iterator
from dataclasses import replace

from calib.errors import flag_of
from calib.objective.check import LEAST_SAMPLES, Check
from calib.objective.checks import SKILL_LIMIT
from calib.report import forecast, harm, wording
from calib.report.invocation import beside
from calib.report.report import PLACEHOLDER, NextStep, Report
from calib.report.trades import Trade, aim_flags, best_trades
from calib.targets.forms import Form
from calib.targets.table import TARGETS

_COSTS = ("speed-up", "size", "baseline size")
_NOT_ACCURACY = (*_COSTS, "weights", "batches")
_RUNS_ON = "runs on "
_HEAVY_CLIPPING = 0.01
# Closer than this, a search would most likely end at the plan that was run.
_WORTH_A_PLAN_BETWEEN_DB = 1.0
# Options that cost accuracy and that the search may not overrule, each with its flag and its default.
_BINDING = {
    "weights": ("--weights", "int8"),
    "per_tensor": ("--per-tensor", False),
    "integer_only": ("--integer-only", False),
    "ranges": ("--range", {}),
    "activations": ("--activations", "auto"),
    "scheme": ("--scheme", None),
    "method": ("--method", None),
}
_FOR_INTEGERS = ("--aim", "--activations", "--scheme", "--block-size", "--io", "--integer-only", "--export-encodings")


def with_advice(report: Report) -> Report:
    return replace(report, next_steps=tuple(_steps(report)))


def _steps(report: Report) -> Iterator[NextStep]:
    if needed := wording.samples_needed(report):
        flag = "--eval" if report.quantization else "--data"
        yield NextStep(f"Gate it on about {needed:,} samples.", (flag, PLACEHOLDER))
    if any(check.kind == SKILL_LIMIT.kind for check in report.failures):
        yield NextStep("The float model does hardly better than guessing. Check the labels' order and numbering.")
    # No other plan would make a figure computable, or make up for too few samples.
    failures = [check for check in report.failures if _may_pass_with_another_plan(check)]
    accuracy = [check for check in failures if check.kind not in _NOT_ACCURACY and not check.kind.startswith(_RUNS_ON)]
    costs = [check for check in failures if check.kind in _COSTS]
    trades = best_trades(report)
    if trades and accuracy:
        yield from _for_accuracy(report, trades, accuracy, costs)
    elif trades and costs:
        yield from _for_costs(report, trades, costs)
    elif accuracy or costs:
        yield from _without_a_search(report, costs)
    if report.comparison.machine_was_busy and any(check.kind == "speed-up" for check in costs):
        yield NextStep("The machine was busy while the models were timed. Time them again on a quiet one.")
    if accuracy:
        yield from _binding_options(report)
        yield from () if trades else _exclusion(report)
        yield from _clipping(report)
    if costs and report.quantization:
        yield from _other_formats(report, costs)
    if any(check.kind == "batches" for check in failures):
        if _accepts(report, Form.PER_SAMPLE):
            yield NextStep("Give each sample of a batch a range of its own.", ("--activations", "per-sample"))
        yield NextStep("If the model will only ever get one sample at a time, say so.", ("--no-batches",))
    if any(check.kind == "weights" for check in failures):
        size = f"{math.ceil(report.comparison.quantized_model.bytes / 1000)}kB"
        text = "Export the model with plain MatMul and Conv layers, before any optimizer. Or accept its size."
        yield NextStep(text, ("--max-size", size))
    for check in failures:
        if check.kind.startswith(_RUNS_ON) and check.measured is not None:
            text = "On a few samples, it does much worse on its runtime than on the CPU. Run the whole gate there."
            yield NextStep(text, ("--provider", check.kind.removeprefix(_RUNS_ON)))
    if report.measured_on == "calibration":
        yield NextStep("Measure on samples that calibration did not see.", ("--eval", PLACEHOLDER))


def _may_pass_with_another_plan(check: Check) -> bool:
    is_too_few = check.samples_needed == LEAST_SAMPLES and not check.misses
    return not check.is_uncomputable and not is_too_few and check.kind != SKILL_LIMIT.kind


def _for_accuracy(report: Report, trades: list[Trade], accuracy: list[Check], costs: list[Check]) -> Iterator[NextStep]:
    assert report.quantization is not None
    samples, limits = report.comparison.samples, report.thresholds
    worst = max(accuracy, key=lambda check: forecast.shortfall_db(check, samples))
    needed = forecast.shortfall_db(worst, samples)
    wanted = needed + forecast.margin_db(worst)
    written = next(trade for trade in trades if trade.candidate.chosen).candidate.fidelity_db
    binding = [flag_of(name) for name in ("max_size", "min_speedup") if getattr(limits, name) is not None]
    if enough := [trade for trade in trades if trade.gain_db >= needed and _fits(report, trade)]:
        trade = next((trade for trade in enough if trade.gain_db >= wanted), enough[-1])
        yield NextStep(_promise(worst, trade), aim_flags(trade.candidate.fidelity_db))
        if not binding and trade.gain_db > wanted + _WORTH_A_PLAN_BETWEEN_DB:
            text = "Or look for a plan between the two. It may be faster or smaller, but is less sure to pass."
            yield NextStep(text, aim_flags(written + wanted))
    elif not binding and report.quantization.failure is None:
        text = "The search met its aim, but the gate's samples proved harder. It ran no plan that is accurate enough."
        yield NextStep(f"{text} Send it after one, which will be slower or larger.", aim_flags(written + wanted))
    else:
        # Under a limit on size or speed the search takes the most accurate plan, whatever the limits on accuracy.
        yield from _out_of_reach(report, accuracy + costs, () if binding else aim_flags(written))
        if binding:
            text = f"To learn what that accuracy costs, leave out {' and '.join(binding)}."
            yield NextStep(text, without=tuple(binding))


def _for_costs(report: Report, trades: list[Trade], costs: list[Check]) -> Iterator[NextStep]:
    if fitting := [trade for trade in trades if _fits(report, trade)]:
        trade = fitting[-1]
        text = f"The search ran a plan of about {wording.size(trade.bytes)}, at {trade.speedup:.1f}x the float model's"
        text += f" speed. Its fidelity is {abs(trade.gain_db):.1f} dB {'lower' if trade.gain_db < 0 else 'higher'}."
        yield NextStep(text, aim_flags(trade.candidate.fidelity_db))
    else:
        yield from _out_of_reach(report, costs)


def _fits(report: Report, trade: Trade) -> bool:
    """Whether it is within the limits on size and speed."""
    limits = {check.kind: check.limit for check in report.checks if check.kind in _COSTS and check.limit is not None}
    return trade.speedup >= limits.pop("speed-up", 0) and trade.bytes <= min(limits.values(), default=math.inf)


def _promise(check: Check, trade: Trade) -> str:
    figure = forecast.expected_figure(check, trade.gain_db)
    accuracy = f"{wording.check_name(check)} near {figure}" if figure else f"{trade.gain_db:.0f} dB less error"
    speed = f"{trade.speedup:.1f}x the float model's speed"
    return f"The search ran a plan that should pass. Expect {accuracy}, about {wording.size(trade.bytes)}, and {speed}."


def _out_of_reach(report: Report, checks: list[Check], aim: tuple[str, ...] = ()) -> Iterator[NextStep]:
    names = wording.some_of(list(dict.fromkeys(map(wording.check_name, checks))))
    text = f"The limit on {names} is out of reach: no plan that the search ran meets the whole gate."
    if flags := forecast.limits_within_reach(report, checks):
        yield NextStep(f"{text} These looser limits accept a model like the one just written.", (*aim, *flags))
    elif _may_try_float16(report) and all(check.kind not in _COSTS for check in checks):
        text += " Keep the float model, or try float16, which halves its size and is no faster on a CPU."
        yield NextStep(text, ("--weights", "float16"), _FOR_INTEGERS)
    else:
        yield NextStep(text)


def _without_a_search(report: Report, costs: list[Check]) -> Iterator[NextStep]:
    if report.quantization is None:
        text = "Quantize the float model with calib, whose search aims at this gate."
        yield NextStep(text, ("-o", beside(report.comparison.quantized_model.path)))
    elif report.settings.get("plan"):
        yield NextStep("The stored plan does not suit this gate. Search for a new one.", without=("--plan",))
    elif report.option("effort") == "fast":
        yield NextStep("--effort fast runs no plan. Let calib search for one that passes.", ("--effort", "default"))
    elif costs:
        yield from _out_of_reach(report, costs)


def _exclusion(report: Report) -> Iterator[NextStep]:
    comparison = report.comparison
    harmful = harm.culprits(comparison)
    if not report.settings.get("plan") and (names := harm.to_exclude(comparison, harmful)):
        share = sum(harm.harm_shares(comparison)[layer.name] for layer in harmful)
        which = "the layer that causes" if len(names) == 1 else f"the {len(names)} layers that cause"
        flags = tuple(word for name in names for word in ("--exclude", name))
        yield NextStep(f"Keep {which} {wording.percent(share)} of the traced error in float.", flags)


def _binding_options(report: Report) -> Iterator[NextStep]:
    if report.quantization and not report.settings.get("plan"):
        given = {name: flag for name, (flag, usual) in _BINDING.items() if report.option(name) not in (None, usual)}
        if report.option("weights") == "float16":
            del given["weights"]
        if flags := tuple(given.values()):
            text = f"The search may not overrule {' or '.join(flags)}. Let it choose, if your runtime allows."
            yield NextStep(text, without=(*flags, *["--block-size"] * ("weights" in given)))


def _clipping(report: Report) -> Iterator[NextStep]:
    clipped = max((layer.clipped_share or 0 for layer in harm.culprits(report.comparison)), default=0)
    if clipped > _HEAVY_CLIPPING:
        text = f"{clipped:.0%} of the values at a harmful layer fall outside its range."
        yield NextStep(f"{text} Calibrate on samples more like the gate's.")


def _other_formats(report: Report, costs: list[Check]) -> Iterator[NextStep]:
    """Ways past a limit that the search does not try by itself."""
    if report.settings.get("plan"):
        return
    target, kinds = TARGETS[report.option("target") or "cpu"], {check.kind for check in costs}
    is_plain = report.option("activations") in ("auto", "static") and not report.option("scheme")
    usual = "speed" if target.aims_at_speed and is_plain else "coverage"
    if "speed-up" in kinds and (report.option("optimize") or usual) != "speed":
        yield NextStep("Or choose each layer's form for speed alone.", ("--optimize", "speed"))
    has_matrices = any(layer.op_type in ("MatMul", "Gemm") for layer in report.comparison.layers)
    if "size" in kinds and has_matrices and "int4" in target.weights and report.option("weights") == "int8":
        text = "Or store matrices in 4 bits. The search did not try that, and it costs accuracy and speed."
        yield NextStep(text, ("--weights", "int4"))


def _may_try_float16(report: Report) -> bool:
    """An encoder-decoder, whose report has a text in place of outputs, cannot be written so."""
    return bool(report.comparison.outputs) and report.option("weights") != "float16"


def _accepts(report: Report, form: Form) -> bool:
    return form in TARGETS[report.option("target") or "cpu"].forms
