"""A report in words, the same in every format."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from calib.compare.results import Comparison, IntegerEncoding, LayerComparison
from calib.errors import some_of
from calib.objective.check import LEAST_SAMPLES, Check, Outcome
from calib.objective.results import EXACT_DB, OutputComparison, Rate
from calib.record import QuantizationRecord
from calib.report.blame import tried_layers
from calib.report.report import NextStep, Report

_OUTLIERS = 10
# Past this share, the weights that stay in float are listed in the reports only.
_WELL_COVERED = 0.95
_INTEGER_FORMS = ("static", "dynamic", "per-sample", "per-row", "rotated")
MISSING = "-"
OUTPUT_COLUMNS = ("Output", "SQNR", "Cosine", "Max error", "Agreement (95% CI)")
LAYER_COLUMNS = ("Most harmful layers", "Form", "Kernel", "Share of error")
OFF_KERNEL_COLUMNS = ("Layers off integer kernels", "Count", "Why")
FLOAT_WEIGHT_COLUMNS = ("Left in float", "Op", "Share of weights", "Why")

Rows = Sequence[Sequence[str]]


def printable(text: object) -> str:
    """Control characters as escapes: no format may pass them on, and XML cannot hold them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def verdict(report: Report) -> str:
    return report.outcome.upper()


def model_name(comparison: Comparison) -> str:
    """Its folder, if it is one. A file has the folder that it lies in only if the float model's has the same name."""
    if comparison.quantized_model.folder:
        return f"{PurePath(comparison.quantized_model.folder).name or comparison.quantized_model.folder}/"
    source, path = PurePath(comparison.float_model.path), PurePath(comparison.quantized_model.path)
    return str(PurePath(*path.parts[-2:])) if path.name == source.name else path.name


def model_place(comparison: Comparison) -> str:
    """What to load or to ship: the whole folder, if it is one."""
    model = comparison.quantized_model
    if model.folder is None:
        return model.path
    path = PurePath(model.path)
    is_inside = path != PurePath(model.folder) and path.is_relative_to(model.folder)
    return f"{model.folder}/" + (f" (its graph is {path.relative_to(model.folder)})" if is_inside else "")


def basis(report: Report) -> str:
    """What became of how many checks, and on which samples, as in "failed 1 of 6 checks, on 25 samples"."""
    count, total = report.comparison.samples, len(report.checks)
    alike = sum(check.outcome is report.outcome for check in report.checks)
    checks = "its one check" if total == 1 else f"all {total} checks" if report.passed else f"{alike} of {total} checks"
    verb = "is undecided on" if report.outcome is Outcome.UNDECIDED else report.outcome
    return f"{verb} {checks}, on {count:,} {report.measured_on} sample{'s' * (count != 1)}"


def samples_needed(report: Report) -> int | None:
    """None unless more samples are all that the gate lacks."""
    needed = [check.samples_needed for check in report.failures]
    if report.outcome is not Outcome.UNDECIDED or None in needed or _are_too_alike(report):
        return None
    return max(report.comparison.samples + 1, *filter(None, needed))


def _are_too_alike(report: Report) -> bool:
    is_too_few = any(check.samples_needed == LEAST_SAMPLES for check in report.failures)
    return is_too_few and report.comparison.samples >= LEAST_SAMPLES


def doubt(report: Report) -> str:
    if report.outcome is not Outcome.UNDECIDED:
        return ""
    if any(check.is_uncomputable for check in report.failures):
        return "A check could not be computed, and that is no pass. More samples of the same kind would not settle it."
    if _are_too_alike(report):
        return (
            f"Fewer than {LEAST_SAMPLES} of the samples show anything, and that is no pass. The others are copies, or "
            "hold nothing that the model finds. Check them with `calib inspect`."
        )
    cure = "A figure lies right at its limit, so no number of samples would settle it."
    if needed := samples_needed(report):
        cure = f"About {needed:,} different samples would settle it: {needed - report.comparison.samples:,} more."
    return f"The samples cannot tell whether the model is good enough, and that is no pass. {cure}"


def command(report: Report, step: NextStep) -> str:
    """The whole command if there is one, or else the flags to add."""
    whole = report.template_for(step)
    return whole.line if whole else step.command


def kind_name(check: Check) -> str:
    return re.sub(r"\bkl\b", "KL divergence", check.kind.replace("sqnr", "SQNR"))


def check_name(check: Check) -> str:
    return kind_name(check) if check.output is None else f"{kind_name(check)} of {check.output}"


def task_choices(report: Report) -> list[str]:
    """What each output was taken for, and why."""
    outputs: dict[tuple[str, str], list[str]] = {}
    for task in report.comparison.tasks:
        outputs.setdefault((task.task, task.reason), []).extend(task.outputs)
    return [f"Task of {some_of(names)}: {task}, because {reason}." for (task, reason), names in outputs.items()]


def runtime_needed(comparison: Comparison) -> str:
    return f"The model needs ONNX Runtime {version} or later." if (version := comparison.oldest_runtime) else ""


def float_weight_rows(report: Report) -> list[tuple[str, ...]]:
    weights = report.comparison.weights
    if weights is None or not weights.total:
        return []
    return [
        (held.node, held.op_type, share(held.count / weights.total), held.reason)
        for held in weights.in_float
        if held.count
    ]


def filled(columns: Sequence[str], rows: Rows) -> tuple[list[str], list[list[str]]]:
    """A table without the columns that are empty in every row."""
    kept = [index for index in range(len(columns)) if any(row[index] not in ("", MISSING) for row in rows)]
    return [columns[index] for index in kept], [[row[index] for index in kept] for row in rows]


def output_row(output: OutputComparison) -> tuple[str, ...]:
    cosine = MISSING if output.cosine is None else f"{output.cosine:.5f}"
    return output.name, decibels(output.sqnr_db), cosine, significant(output.max_error), rate(output.agreement)


def layer_rows(comparison: Comparison, most: int) -> list[tuple[str, ...]]:
    layers = tried_layers(comparison)[:most]
    return [(layer.name, layer.form, layer.kernel or MISSING, percent(layer.error_share)) for layer in layers]


def _why_off_kernel(layer: LayerComparison) -> str:
    if layer.form not in _INTEGER_FORMS or layer.op_type == "Gather":
        return layer.reason
    if layer.kernel is None:
        return "no kernel ran under its name, so it was fused with another layer or not reached"
    return "the runtime ran its quantized form in float"


def off_kernel_rows(comparison: Comparison) -> list[tuple[str, ...]]:
    """The layers that did not run on an integer kernel, by reason. The commonest is first."""
    reasons: defaultdict[str, list[str]] = defaultdict(list)
    for layer in comparison.layers if comparison.knows_kernels else ():
        if not layer.integer:
            reasons[_why_off_kernel(layer)].append(layer.name)
    ordered = sorted(reasons.items(), key=lambda entry: -len(entry[1]))
    return [(some_of(names), str(len(names)), reason) for reason, names in ordered]


def outputs_by_concern(report: Report) -> list[OutputComparison]:
    failed = {check.output for check in report.failures}
    return sorted(report.comparison.outputs, key=lambda output: output.name not in failed)


def remarks(report: Report) -> list[str]:
    """Warnings, then what the quantizer noted."""
    notes = quantizer_notes(report.quantization) if report.quantization else []
    return [*report.warnings, *notes, *float_weights_note(report)]


def float_weights_note(report: Report) -> list[str]:
    weights = report.comparison.weights
    if weights is None or not weights.in_float or weights.quantized_share > _WELL_COVERED:
        return []
    if not weights.quantized_share:
        return ["No weight of this model is quantized."]
    counts = Counter[str]()
    for held in weights.in_float:
        counts[held.reason] += held.count
    reason = max(counts, key=counts.__getitem__)
    nodes = some_of([held.node for held in weights.in_float if held.reason == reason])
    return [f"{1 - weights.quantized_share:.0%} of the weights stay in float, above all in {nodes}: {reason}."]


def quantizer_notes(record: QuantizationRecord) -> list[str]:
    outliers = f"Far louder than the other samples: {some_of(record.outliers, _OUTLIERS)}."
    outliers += " If that is a fault in the data, remove it, and the model can be faster."
    return [*[outliers] * bool(record.outliers), *record.notes, *filter(None, [record.failure])]


def encoding(found: IntegerEncoding) -> str:
    if len(found.scale) > 1:
        return f"{found.dtype}, {len(found.scale)} scales along axis {found.axis}"
    return f"{found.dtype}, scale {found.scale[0]:.9g}, zero point {found.zero_point[0]}"


def decibels(value: float | None) -> str:
    if value is None:
        return MISSING
    return "exact" if value >= EXACT_DB else "no signal" if value <= -EXACT_DB else f"{value:z.1f} dB"


def rate(found: Rate | None) -> str:
    return MISSING if found is None else f"{found.percent:.1f}% ({found.low:.1f}-{found.high:.1f})"


def share(fraction: float | None) -> str:
    if fraction is None:
        return MISSING
    return "<0.01%" if 0 < fraction < 1e-4 else f"{fraction:.2%}"


def percent(fraction: float | None) -> str:
    if fraction is None:
        return MISSING
    return "<1%" if fraction < 0.005 else ">99%" if 0.995 <= fraction < 1 - 1e-9 else f"{fraction:.0%}"


def significant(value: float | None, digits: int = 3) -> str:
    if value is None:
        return MISSING
    return f"{value:,.0f}" if 10**digits - 0.5 <= abs(value) < 1e7 else f"{value:.{digits}g}"


def ratio(value: float, more: str, less: str) -> str:
    return f"{value:.2f}x {more}" if round(value, 2) >= 1 else f"{1 / value:.2f}x {less}"


def speed(speedup: float, digits: int = 2) -> str:
    if round(speedup, digits) >= 1:
        return f"{speedup:.{digits}f}x the float model's speed"
    return f"{1 / speedup:.{digits}f}x slower than float"


def size(count: int) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= unit:
            return f"{significant(count / unit)} {name}"
    return f"{count} bytes"
