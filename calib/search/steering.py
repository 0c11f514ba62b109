"""From a greedy fit to a plan that meets a limit on its KL divergence."""

from collections.abc import Callable
from dataclasses import replace

from calib.collect.hessian_file import MatrixSensitivity
from calib.collect.hessians import SourceHessians
from calib.encode.matrices import encode_matrices
from calib.graph.matrices import Matrix
from calib.job import Job
from calib.numerics.weights import FLOAT16, GridSpec
from calib.objective.intervals import decibels
from calib.objective.tasks.task import AIM_DB
from calib.plan.matrix_plan import MatrixPlan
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


def first_plan(
    fit: GreedyFit, hessians: SourceHessians, measure: Callable[[list[Matrix]], MatrixSensitivity]
) -> MatrixPlan:
    """As foretold. Sensitivities take long to `measure`, so that is done only if there is a choice to make."""
    if (aim := _aim(fit.job)) is None and not fit.must_mix:
        return _encoded(fit, fit.usual, hessians, MatrixSensitivity(1, {}))
    sensitivity = measure(fit.undecided)
    return _encoded(fit, fit.choose(sensitivity, aim), hessians, sensitivity)


def steered(fit: GreedyFit, measured: Measurements) -> MatrixPlan:
    """A plan that has a limit on its divergence is run, and chosen again if the foretold one was too low."""
    plan = first_plan(fit, measured.hessians, measured.sensitivity)
    if (limit := _aim(fit.job)) is None:
        if fit.job.thresholds.max_kl is None:
            return _finished(fit, measured, plan)
        limit = _SHARE_OF_LIMIT * fit.job.thresholds.max_kl
    divergence = measured.divergence(plan)
    for _ in range(_CORRECTIONS):
        if divergence <= limit or not fit.undecided:
            break
        sensitivity = measured.sensitivity(fit.undecided)
        foretold = fit.divergence(plan.formats, sensitivity)
        if (closer := fit.choose(sensitivity, foretold * _CORRECTED_SHARE * limit / divergence)) == plan.formats:
            break
        plan = _encoded(fit, closer, measured.hessians, sensitivity)
        divergence = measured.divergence(plan)
    fidelity = decibels(_DIVERGENCE_AT_0_DB, divergence)
    note = (
        f"On a little of the calibration text, its KL divergence is {divergence:.2g}: a fidelity of {fidelity:.1f} dB."
    )
    return _finished(fit, measured, plan.noting(note))


def _finished(fit: GreedyFit, measured: Measurements, plan: MatrixPlan) -> MatrixPlan:
    if fit.job.options.float_type != FLOAT16.name:
        return plan
    in_half = measured.fitting_half(plan)
    note = f"{len(in_half)} of {len(fit.graph.ranks)} products fit float16. All else stays in float32."
    return replace(plan, in_half=in_half).noting(note)


def _aim(job: Job) -> float | None:
    """The divergence to go up to for speed or size, if the options ask for that."""
    options, most_kl = job.options, job.thresholds.max_kl
    if options.aim is None and options.optimize != "size":
        return None
    if options.aim is None and most_kl is not None:
        return _SHARE_OF_LIMIT * most_kl
    aim_db = AIM_DB if options.aim is None else min(max(options.aim, -100), 200)
    return float(_DIVERGENCE_AT_0_DB * 10 ** (-aim_db / 10))


def _encoded(fit: GreedyFit, formats: Formats, hessians: SourceHessians, sensitivity: MatrixSensitivity) -> MatrixPlan:
    reasons, spec = dict(fit.empty.reasons), GridSpec(pair_limit=fit.empty.target.pair_limit)
    for name in (matrix.name for matrix in fit.undecided):
        if name in sensitivity.divergences:
            reasons[name] = f"at 4 bits, it alone adds {sensitivity.of(name):.2g} to the KL divergence"
    few = f"Calibrated on only {hessians.rows:,} tokens. Give {_ENOUGH_ROWS:,} or more for few bits to do well."
    notes = (few,) if hessians.rows < _ENOUGH_ROWS and any(form.bits < 8 for form in formats.values()) else ()
    rounded, rotations = encode_matrices(
        fit.graph.matrices, formats, hessians, spec, fit.job.machine.threads, fit.job.progress
    )
    return replace(fit.empty, rounded=rounded, rotations=rotations, reasons=reasons, notes=notes)
