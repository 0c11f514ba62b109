"""What to do about a failed gate, from what the search and the gate measured. The surest step comes first."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from calib.objective.check import Check
from calib.objective.checks import SKILL_LIMIT
from calib.report import blame, forecast, formats, offers, wording
from calib.report.forecast import COSTS, RUNS_ON
from calib.report.invocation import PLACEHOLDER
from calib.report.offers import MAY_BE_SLOWER, NOT_RUN, price
from calib.report.report import NextStep, Report
from calib.report.trades import Trade, best_trades, expected_accuracy, fits, is_likely_to_pass
from calib.targets.forms import Form
from calib.targets.table import TARGETS

_HEAVY_CLIPPING = 0.01
# A layer with less of the error than this is not worth telling another quantizer about.
_TELLING_GAIN_DB = 3.0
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
    """Of the search's candidates, it offers only those whose plans are saved."""
    return replace(report, next_steps=offers.with_more_samples(report, _steps(report)))


def with_saved_plans(report: Report, save: Callable[[int], str | None]) -> Report:
    """Have `save` write each candidate that is worth offering, by its place among them, and note where it went."""
    if (record := report.quantization) is None or report.passed:
        return report

    def named(path_of: Callable[[int], str | None]) -> Report:
        candidates = tuple(replace(one, plan=path_of(index)) for index, one in enumerate(record.candidates))
        return replace(report, quantization=replace(record, candidates=candidates))

    # A dry run of the advice shows which plans it would name.
    draft = named(str)
    wanted = {step.flags[1] for step in _steps(draft) if step.flags[:1] == ("--plan",)}
    likely = (one.candidate for one in best_trades(draft) if wanted and is_likely_to_pass(draft, one))
    wanted.update(str(candidate.plan) for candidate in likely if not candidate.chosen)
    return named(lambda index: save(index) if str(index) in wanted else None)


def _steps(report: Report) -> Iterator[NextStep]:
    failures = [check for check in report.failures if not check.is_uncomputable]
    if any(check.kind == SKILL_LIMIT.kind for check in report.failures):
        yield NextStep("The float model does hardly better than guessing. Check the labels' order and numbering.")
    accuracy = [check for check in forecast.accuracy_checks(report) if not check.passed]
    costs = [check for check in failures if check.kind in COSTS]
    if "kl in decoding" in (rough := {check.kind for check in accuracy}) and "kl" not in rough:
        yield NextStep("It does worse in decoding than in a prompt, so look at how it handles its cache.")
    trades = [trade for trade in best_trades(report) if trade.candidate.chosen or trade.candidate.plan]
    is_free = report.quantization is not None and not report.settings.get("plan")
    yield from formats.more_bits(report) if accuracy and is_free and not costs else ()
    if trades and accuracy:
        yield from _for_accuracy(report, trades, accuracy, costs)
    elif trades and costs:
        yield from _for_costs(report, trades, costs)
    elif accuracy or costs:
        yield from _without_a_search(report, is_rough=bool(accuracy))
    if report.comparison.machine_was_busy and any(check.kind == "speed-up" for check in costs):
        yield NextStep("The machine was busy while the models were timed. Time them again on a quiet one.")
    if accuracy:
        yield from (*_binding_options(report), *formats.finer_blocks(report)) if is_free else ()
        yield from () if trades else _exclusion(report)
        yield from _clipping(report)
    elif costs and is_free:
        yield from (*_for_speed_alone(report, costs), *formats.fewer_bits(report, {c.kind for c in costs}))
    if not trades and report.quantization and (looser := offers.looser_limits(report, accuracy + costs)):
        yield looser
    size = report.comparison.quantized_model.bytes
    if any(check.kind == "batches" for check in failures):
        forms = TARGETS[report.option("target") or "cpu"].forms
        if Form.PER_SAMPLE in forms and not report.settings.get("plan") and not formats.decodes(report):
            text = "Give each sample of a batch a range of its own."
            text += f" {price('the accuracy that it has on single samples', size, MAY_BE_SLOWER)}"
            yield NextStep(text, ("--activations", "per-sample"))
        text = "If the model will only ever get one sample at a time, drop that check."
        yield offers.as_it_is(report, text, "--no-batches")
    if any(check.kind == "weights" for check in failures):
        text = "Export the model with plain MatMul and Conv layers, before any optimizer."
        text += " Or put a limit on size in the place of that check."
        yield offers.as_it_is(report, text, "--max-size", f"{math.ceil(size / 1000)}kB")
    for check in failures:
        if check.kind.startswith(RUNS_ON) and check.measured is not None:
            text = "On a few samples, it does much worse on its runtime than on the CPU. Run the whole gate there."
            yield NextStep(text, ("--provider", check.kind.removeprefix(RUNS_ON)))
    if report.measured_on == "calibration" and not wording.samples_needed(report):
        text = f"Measure on samples that calibration did not see. Replace {PLACEHOLDER} with their path."
        yield NextStep(text, ("--eval", PLACEHOLDER))


def _for_accuracy(report: Report, trades: list[Trade], accuracy: list[Check], costs: list[Check]) -> Iterator[NextStep]:
    need = forecast.tightest(report)
    assert report.quantization is not None and need is not None
    worst, needed = need
    wanted = needed + forecast.margin_db(worst)
    written = next(trade for trade in trades if trade.candidate.chosen).candidate.fidelity_db
    binding = report.thresholds.cost_flags

    def surest(enough: list[Trade]) -> Trade:
        return next((trade for trade in enough if trade.gain_db >= wanted), enough[-1])

    trades = [trade for trade in trades if not trade.candidate.chosen]
    if enough := [trade for trade in trades if is_likely_to_pass(report, trade)]:
        yield _offer(report, "The search ran a plan that should pass.", surest(enough))
    elif not binding and report.quantization.failure is None:
        is_given = report.option("aim") is not None
        text = "--aim is too low for this gate. " * is_given + "Search again, for a more accurate plan."
        text += f" It aims at {expected_accuracy(report, wanted)}, and may fall short."
        text += f" Expect {wording.size(report.comparison.quantized_model.bytes)} or more, and {MAY_BE_SLOWER}."
        yield NextStep(text, ("--aim", f"{written + wanted:.1f}"))
    else:
        yield from _out_of_reach(report, accuracy + costs)
        text = f"Give up your {' and '.join(binding)}."
        if binding and (enough := [trade for trade in trades if trade.gain_db >= needed]):
            yield replace(_offer(report, text, surest(enough)), without=("--aim", *binding))
        elif binding and report.quantization.failure is None:
            yield NextStep(f"{text} {NOT_RUN}", without=binding)


def _for_costs(report: Report, trades: list[Trade], costs: list[Check]) -> Iterator[NextStep]:
    if fitting := [trade for trade in trades if not trade.candidate.chosen and is_likely_to_pass(report, trade)]:
        yield _offer(report, "The search ran a plan that should pass.", fitting[-1])
    else:
        yield from _out_of_reach(report, costs)


def _offer(report: Report, text: str, trade: Trade) -> NextStep:
    cost = price(expected_accuracy(report, trade.gain_db), trade.bytes, trade.speed)
    return offers.following(trade.candidate, f"{text} {cost}")


def _out_of_reach(report: Report, checks: list[Check]) -> Iterator[NextStep]:
    text = "No plan that the search ran meets every limit."
    if looser := offers.looser_limits(report, checks):
        yield replace(looser, text=f"{text} {looser.text}")
    elif (
        report.option("weights") != "float16"
        and not formats.decodes(report)
        and all(check.kind not in COSTS for check in checks)
    ):
        cost = price("nearly float's accuracy", report.comparison.float_model.bytes / 2, "no more speed than float's")
        yield NextStep(f"{text} Keep the float model, or try float16. {cost}", ("--weights", "float16"), _FOR_INTEGERS)
    else:
        yield NextStep(text)


def _without_a_search(report: Report, *, is_rough: bool) -> Iterator[NextStep]:
    if report.quantization is None:
        yield offers.own_model(report)
    elif report.settings.get("plan"):
        text = "The stored plan does not suit this gate. Search for a new one."
        yield NextStep(f"{text} {NOT_RUN}", without=("--plan",))
    elif report.option("effort") == "fast":
        text = "--effort fast skips the search. Let calib search for a plan that passes."
        yield NextStep(f"{text} {NOT_RUN}", ("--effort", "default"))
    elif is_rough and (binding := report.thresholds.cost_flags):
        yield NextStep(f"Give up your {' and '.join(binding)}. {NOT_RUN}", without=binding)


def _exclusion(report: Report) -> Iterator[NextStep]:
    """For calib's own model only where it may be enough. For another tool's, it is also a finding."""
    comparison, need = report.comparison, forecast.tightest(report)
    assert need is not None
    harmful = blame.culprits(comparison, need[1])
    least = need[1] - forecast.margin_db(need[0]) if report.quantization else _TELLING_GAIN_DB
    names, gain = blame.to_exclude(comparison, harmful), blame.gain_db(harmful)
    if not names or report.settings.get("plan") or gain < least:
        return
    before, after, weights = comparison.float_model.bytes, comparison.quantized_model.bytes, comparison.weights
    held = sum(layer.weights or 0 for layer in comparison.layers if layer.name in names)
    quantized = weights.total * weights.quantized_share if weights else 0
    size = after + max(before - after, 0) * min(held / quantized, 1) if quantized else after
    if report.quantization and not fits(report, size):
        return
    which = "layer" if len(names) == 1 else f"{len(names)} layers"
    text = f"Keep the {which} with {wording.percent(1 - blame.error_left(harmful))} of the error in float."
    cost = price(expected_accuracy(report, gain), size, MAY_BE_SLOWER)
    if report.quantization is None:
        text += " Tell your own quantizer so, or calib."
    yield NextStep(f"{text} {cost}", tuple(word for name in names for word in ("--exclude", name)))


def _binding_options(report: Report) -> Iterator[NextStep]:
    given = {name: flag for name, (flag, usual) in _BINDING.items() if report.option(name) not in (None, usual)}
    if report.option("weights") == "float16":
        del given["weights"]
    if flags := tuple(given.values()):
        text = f"Leave out {' and '.join(flags)}, if your runtime allows, and let calib choose."
        yield NextStep(f"{text} {NOT_RUN}", without=(*flags, *["--block-size"] * ("weights" in given)))


def _clipping(report: Report) -> Iterator[NextStep]:
    clipped = max((layer.clipped_share or 0 for layer in blame.culprits(report.comparison, math.inf)), default=0)
    if clipped > _HEAVY_CLIPPING:
        text = f"{clipped:.0%} of the values at a harmful layer fall outside its range."
        yield NextStep(f"{text} Calibrate on samples more like the gate's.")


def _for_speed_alone(report: Report, costs: list[Check]) -> Iterator[NextStep]:
    is_plain = report.option("activations") in ("auto", "static") and not report.option("scheme")
    usual = "speed" if TARGETS[report.option("target") or "cpu"].aims_at_speed and is_plain else "coverage"
    is_slow = any(check.kind == "speed-up" for check in costs)
    if is_slow and (report.option("optimize") or usual) != "speed" and not formats.decodes(report):
        yield NextStep(f"Choose each layer's form for speed alone. {NOT_RUN}", ("--optimize", "speed"))
