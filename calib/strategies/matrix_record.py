"""What the report says of a plan of matrices."""

import math
from collections import Counter

from calib.graph.experts import weights_beside
from calib.graph.matrices import Matrix
from calib.plan.matrix_formats import name_of_format
from calib.plan.matrix_plan import MatrixPlan
from calib.plan.model import Form, LayerPlan
from calib.record import LayerRecord, QuantizationRecord


def layer_plan(plan: MatrixPlan, matrix: Matrix) -> LayerPlan:
    """In the nearest of the forms that the layers of other models have."""
    if (name := matrix.name) not in plan.rounded:
        return LayerPlan(Form.FLOAT, "qasymmu8", "float", reason=plan.reasons[name])
    number = plan.rounded[name].format
    form = Form.WEIGHTS if number.scales_blocks or matrix.picker else Form.DYNAMIC
    return LayerPlan(
        form,
        "qasymmu8",
        name_of_format(number),
        number.block if number.scales_blocks else None,
        reason=plan.reasons[name],
    )


def record_of(plan: MatrixPlan, matrices: list[Matrix], samples: int) -> QuantizationRecord:
    layers = []
    for matrix in matrices:
        rounded, layer = plan.rounded.get(matrix.name), layer_plan(plan, matrix)
        half = "multiplied in float16" * (matrix.name in plan.in_half)
        reason = "; ".join(filter(None, [str(rounded.format) if rounded else "", half, layer.reason]))
        layers.append(LayerRecord(matrix.name, matrix.nodes[0].op_type, layer.form.value, reason))
    notes = (*plan.notes, *plan.target.warnings, _shares(plan, matrices))
    return QuantizationRecord(tuple(layers), (), samples, samples, {}, (), "gptq", None, notes)


def _shares(plan: MatrixPlan, matrices: list[Matrix]) -> str:
    counts = Counter({"in float": weights_beside(matrices)})
    for matrix in matrices:
        rounded = plan.rounded.get(matrix.name)
        counts[f"at {rounded.format}" if rounded else "in float"] += math.prod(matrix.shape)
    parts = ((words, count / counts.total()) for words, count in counts.most_common())
    shares = ", ".join(f"{share:.0%} {words}" for words, share in parts if round(100 * share))
    if plan.standard_ops:
        return f"Weights: {shares}."
    formats = [rounded.format for rounded in plan.rounded.values()]
    ops = dict.fromkeys("MatMulNBits" if form.scales_blocks else "MatMulIntegerToFloat" for form in formats)
    least = "4" if any(form.scales_blocks and form.bits == 8 for form in formats) else "3, and on WebGPU 4"
    return (
        f"Weights: {shares}. They run on ONNX Runtime's own {' and '.join(ops)}, which other runtimes may lack. "
        f"In a browser they need at least transformers.js {least}."
    )
