"""From a greedy fit to a plan that meets a limit on its KL divergence."""

from dataclasses import replace

from calib.collect.hessian_file import (
    MatrixSensitivity,
)
from calib.collect.hessians import SourceHessians
from calib.encode.matrices import encode_matrices
from calib.graph.matrices import MatrixGraph
from calib.job import Job
from calib.numerics.weights import GridSpec
from calib.objective.intervals import decibels
from calib.objective.tasks.task import AIM_DB
from calib.options import Options
from calib.plan.matrix_plan import MatrixPlan
from calib.search.divergence import Probes
from calib.search.greedy import Formats, GreedyFit
from calib.search.measurements import Measurements

# Fewer leave the widest layers' Hessians mostly guessed.
_ENOUGH_ROWS = 4096
# The KL divergence at a fidelity of 0 dB, so that the usual aim of 20 dB is 0.02, as for any model that gives tokens.
_DIVERGENCE_AT_0_DB = 2.0
# The gate has other text than the probes, and must show that its whole interval is under the limit.
_SHARE_OF_LIMIT = 0.7
# Each rounds all the weights again, so there are few, and each aims a little inside the limit.
_CORRECTIONS, _CORRECTED_SHARE = 2, 0.9


def steered(fit: GreedyFit, measured: Measurements, probes: Probes, job: Job) -> MatrixPlan:
    """A plan that has a limit on its divergence is run, and chosen again if the foretold one was too low."""
    most_kl, graph, hessians = job.thresholds.max_kl, measured.graph, measured.hessians
    aim = aim_of(job.options, most_kl)
    limit = _SHARE_OF_LIMIT * most_kl if aim is None and most_kl is not None else aim
    sensitivity = measured.sensitivity(fit.undecided) if fit.must_mix or aim is not None else None
    formats = fit.choose(sensitivity, aim) if sensitivity else fit.usual
    plan = encoded(fit, graph, formats, hessians, sensitivity, job)
    if limit is None:
        return plan
    divergence = probes.divergence(plan)
    for _ in range(_CORRECTIONS):
        if divergence <= limit or not fit.undecided:
            break
        sensitivity = sensitivity or measured.sensitivity(fit.undecided)
        foretold = fit.divergence(formats, sensitivity)
        if (closer := fit.choose(sensitivity, foretold * _CORRECTED_SHARE * limit / divergence)) == formats:
            break
        formats, plan = closer, encoded(fit, graph, closer, hessians, sensitivity, job)
        divergence = probes.divergence(plan)
    fidelity = decibels(_DIVERGENCE_AT_0_DB, divergence)
    note = (
        f"On a little of the calibration text, its KL divergence is {divergence:.2g}: a fidelity of {fidelity:.1f} dB."
    )
    return replace(plan, notes=(*plan.notes, note))


def aim_of(options: Options, most_kl: float | None = None) -> float | None:
    """The divergence to go up to for speed or size, if the options ask for that."""
    if options.aim is None and options.optimize != "size":
        return None
    if options.aim is None and most_kl is not None:
        return _SHARE_OF_LIMIT * most_kl
    aim_db = AIM_DB if options.aim is None else min(max(options.aim, -100), 200)
    return float(_DIVERGENCE_AT_0_DB * 10 ** (-aim_db / 10))


def encoded(
    fit: GreedyFit,
    graph: MatrixGraph,
    formats: Formats,
    hessians: SourceHessians,
    sensitivity: MatrixSensitivity | None,
    job: Job,
) -> MatrixPlan:
    reasons, spec = dict(fit.empty.reasons), GridSpec(pair_limit=fit.empty.target.pair_limit)
    for name in (matrix.name for matrix in fit.undecided):
        if sensitivity and name in sensitivity.divergences:
            reasons[name] = f"at 4 bits, it alone adds {sensitivity.of(name):.2g} to the KL divergence"
    few = f"Calibrated on only {hessians.rows:,} tokens. Give {_ENOUGH_ROWS:,} or more for few bits to do well."
    notes = (few,) if hessians.rows < _ENOUGH_ROWS and any(form.bits < 8 for form in formats.values()) else ()
    rounded, rotations = encode_matrices(graph.matrices, formats, hessians, spec, job.machine.threads, job.progress)
    return replace(fit.empty, rounded=rounded, rotations=rotations, reasons=reasons, notes=notes)
