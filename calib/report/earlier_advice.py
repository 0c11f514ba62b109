"""What to try next, from what was measured."""

import math
from collections.abc import Iterator, Sequence

from calib.compare.results import Comparison, LayerComparison
from calib.objective.check import Check
from calib.record import QuantizationRecord
from calib.report.report import NextStep

_MOST_CULPRITS, _MOST_EXCLUDED = 3, 8
_SHARE_OF_HARM = 0.7
_HARMLESS_DB = 60.0
_HEAVY_CLIPPING = 0.01
_NOT_FIDELITY = {"speed-up", "size", "baseline size", "weights", "batches"}


def advise(
    comparison: Comparison, checks: Sequence[Check], record: QuantizationRecord | None, measured_on: str
) -> tuple[NextStep, ...]:
    failed = {check.kind for check in checks if not check.passed}
    steps: list[NextStep] = []
    if failed - _NOT_FIDELITY:
        steps += _for_accuracy(comparison, record)
        who = "Let calib search longer" if record else "Quantize with calib run, which searches"
        steps.append(NextStep(f"{who} for a plan that fits the gate.", ("--effort", "max")))
    if "batches" in failed:
        steps.append(NextStep("Give each sample of a batch a range of its own.", ("--activations", "per-sample")))
        steps.append(NextStep("Or, if the model will only ever get one sample at a time, say so.", ("--no-batches",)))
    if "weights" in failed:
        size = f"{math.ceil(comparison.quantized_model.bytes / 1000)}kB"
        text = "Export the model with plain MatMul and Conv layers, before any optimizer. Or accept its size."
        steps.append(NextStep(text, ("--max-size", size)))
    if "speed-up" in failed:
        steps.append(NextStep("Choose each layer's form for speed.", ("--optimize", "speed")))
    if failed & {"size", "baseline size"}:
        steps.append(NextStep("Choose each layer's form for size.", ("--optimize", "size")))
    if measured_on == "calibration":
        steps.append(NextStep("Measure on samples that calibration did not see.", ("--eval", "DIR")))
    elif needed := max((check.samples_needed or 0 for check in checks if _is_close(check)), default=0):
        flags = ("--eval", "DIR") if record else ()
        steps.append(NextStep(f"Measure on about {needed:,} samples, to be sure of the verdict.", flags))
    if not failed and (culprits := _culprits(comparison)):
        steps.append(_exclusion("For more accuracy, keep", culprits, comparison))
    return tuple(steps)


def _is_close(check: Check) -> bool:
    """With few samples the default estimate is always in some doubt, which a note tells well enough."""
    return check.kind != "estimated drop" or (check.measured or 0) > (check.limit or 0)


def _for_accuracy(comparison: Comparison, record: QuantizationRecord | None) -> Iterator[NextStep]:
    culprits = _culprits(comparison)
    if culprits:
        yield _exclusion("Keep", culprits, comparison)
    clipped = max((layer.clipped_share or 0 for layer in culprits), default=0)
    if clipped > _HEAVY_CLIPPING:
        text = f"Up to {clipped:.0%} of the values there are clipped."
        if record and record.method == "minmax":
            yield NextStep(f"{text} Calibrate on samples more like these.")
        else:
            yield NextStep(f"{text} Use the whole observed range.", ("--method", "minmax"))
    if any(layer.form == "static" and layer.op_type != "Conv" for layer in culprits) and any(
        layer.form == "static" and layer.op_type in ("MatMul", "Gemm") for layer in comparison.ranked_layers[:10]
    ):
        yield NextStep("Compute the ranges at run time, for each batch.", ("--activations", "dynamic"))


def _culprits(comparison: Comparison) -> list[LayerComparison]:
    """The few layers that do most of the measured harm. Independent errors add as energies."""
    ranked = [(layer, layer.harm_sqnr_db or 0) for layer in comparison.ranked_layers]
    energies = [10 ** (-sqnr / 10) for _, sqnr in ranked]
    most = [entry for place, entry in enumerate(ranked) if sum(energies[:place]) < _SHARE_OF_HARM * sum(energies)]
    return [layer for layer, sqnr in most[:_MOST_CULPRITS] if sqnr < _HARMLESS_DB]


def _exclusion(opening: str, culprits: Sequence[LayerComparison], comparison: Comparison) -> NextStep:
    names = [layer.name for layer in culprits]
    names += [layer.name for layer in comparison.layers if layer.measured_with in names and layer.form != "float"]
    names = list(dict.fromkeys(names))[:_MOST_EXCLUDED]
    which = "the layer that does" if len(names) == 1 else f"the {len(names)} layers that do"
    flags = tuple(word for name in names for word in ("--exclude", name))
    return NextStep(f"{opening} {which} the most harm in float.", flags)
