"""A plan of matrices as a job takes it, with what the report says of it."""

import math
from collections import Counter
from functools import partial

from calib.graph.experts import weights_beside
from calib.graph.matrices import Matrix, MatrixGraph
from calib.numerics.rounding import Format
from calib.numerics.schemes import DYNAMIC_SCHEME
from calib.plan.matrix_formats import name_of_format
from calib.plan.matrix_plan import MatrixPlan, save_plan
from calib.plan.model import Form, LayerPlan
from calib.record import CandidateRecord, LayerRecord, QuantizationRecord
from calib.rewrite.matrices import with_matrices
from calib.search.greedy import GreedyFit
from calib.search.steering import TriedPlan
from calib.strategies.samples import Samples
from calib.strategies.strategy import Planned

_METHOD = "gptq"


def planned(graph: MatrixGraph, plan: MatrixPlan, used: int, samples: Samples | None = None) -> Planned:
    """The first `used` samples were calibrated on, and the gate may draw on the others."""
    layers, records, formats = {}, [], plan.formats
    for matrix in graph.matrices:
        name, number = matrix.name, formats.get(matrix.name)
        block = number.block if number and number.scales_blocks else None
        layers[name] = LayerPlan(
            _form(matrix, number), DYNAMIC_SCHEME, name_of_format(number), block, reason=plan.reasons[name]
        )
        words = str(number or ""), "multiplied in float16" * (name in plan.in_half), plan.reasons[name]
        records.append(
            LayerRecord(name, matrix.nodes[0].op_type, layers[name].form.value, "; ".join(filter(None, words)))
        )
    notes = (*plan.notes, *plan.target.warnings, _shares(plan, graph.matrices))
    record = QuantizationRecord(tuple(records), (), used, used, {}, (), _METHOD, None, notes)
    gated = samples.thinned(range(used), range(used, len(samples.calibration))).gated if samples else None
    return Planned(
        lambda: {graph.path: with_matrices(graph, plan)}, partial(save_plan, plan), layers, notes, record, gated
    )


def candidate_record(fit: GreedyFit, tried: TriedPlan, *, chosen: bool) -> CandidateRecord:
    formats = tried.plan.formats
    forms = Counter(_form(matrix, formats.get(matrix.name)).value for matrix in fit.graph.matrices)
    size, time_share = fit.foretold_costs(formats)
    return CandidateRecord(tried.fidelity_db, time_share, size, dict(forms.most_common()), _METHOD, chosen)


def _form(matrix: Matrix, number: Format | None) -> Form:
    """The nearest of the forms that the layers of other models have."""
    if number is None:
        return Form.FLOAT
    return Form.WEIGHTS if number.scales_blocks or matrix.picker else Form.DYNAMIC


def _shares(plan: MatrixPlan, matrices: list[Matrix]) -> str:
    counts = Counter({"in float": weights_beside(matrices)})
    for matrix in matrices:
        rounded = plan.rounded.get(matrix.name)
        counts[f"at {rounded.format}" if rounded else "in float"] += math.prod(matrix.shape)
    parts = ((words, count / counts.total()) for words, count in counts.most_common())
    shares = ", ".join(f"{share:.0%} {words}" for words, share in parts if round(100 * share))
    if plan.standard_ops:
        return f"Weights: {shares}."
    formats = plan.formats.values()
    ops = dict.fromkeys("MatMulNBits" if form.scales_blocks else "MatMulIntegerToFloat" for form in formats)
    least = "4" if any(form.scales_blocks and form.bits == 8 for form in formats) else "3, and on WebGPU 4"
    return (
        f"Weights: {shares}. They run on ONNX Runtime's own {' and '.join(ops)}, which other runtimes may lack. "
        f"In a browser they need at least transformers.js {least}."
    )
