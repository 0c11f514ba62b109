"""From a greedy fit to a plan that meets a limit on its KL divergence."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from calib.collect.hessian_file import UNMEASURED, MatrixSensitivity
from calib.collect.hessians import SourceHessians
from calib.encode.matrices import encode_matrices
from calib.graph.matrices import Matrix
from calib.job import Job
from calib.numerics.weights import FLOAT16, GridSpec
from calib.objective.intervals import decibels
from calib.objective.tasks.task import AIM_DB
from calib.objective.thresholds import Thresholds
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


_Measure = Callable[[list[Matrix]], MatrixSensitivity]


@dataclass(frozen=True)
class TriedPlan:
    plan: MatrixPlan
    divergence: float
    """On the probes."""

    @property
    def fidelity_db(self) -> float:
        return decibels(_DIVERGENCE_AT_0_DB, self.divergence)


def first_plan(fit: GreedyFit, hessians: SourceHessians, measure: _Measure) -> MatrixPlan:
    """As foretold. Sensitivities take long to `measure`, so that is done only if there is a choice to make."""
    if (aim := _aim(fit.job)) is None and not fit.must_mix:
        return _encoded(fit, fit.usual, hessians, UNMEASURED)
    sensitivity = measure(fit.undecided)
    return _encoded(fit, fit.choose(sensitivity, aim), hessians, sensitivity)


def steered(fit: GreedyFit, measured: Measurements) -> MatrixPlan:
    """A plan that has a limit on its divergence is run, and chosen again if the foretold one was too low."""
    plan = _in_half(fit, measured, first_plan(fit, measured.hessians, measured.sensitivity))
    if (limit := _aim(fit.job)) is None:
        if fit.job.thresholds.max_kl is None:
            return plan
        limit = _SHARE_OF_LIMIT * fit.job.thresholds.max_kl
    tried = TriedPlan(plan, measured.divergence(plan))
    for closer in _corrections(fit, measured, tried, limit, measured.sensitivity):
        tried = closer
    note = f"On a little of the calibration text, its KL divergence is {tried.divergence:.2g}"
    return tried.plan.noting(f"{note}: a fidelity of {tried.fidelity_db:.1f} dB.")


def alternatives(
    fit: GreedyFit, measured: Measurements, gain_db: float | None, speed_factor: float | None
) -> Iterator[TriedPlan]:
    """The plan that `steered` gives, and then others that are so much more accurate, or so many times as fast.

    Only --effort max measures sensitivities for these, since that can take several times as long as the run did.
    """
    job, measure = fit.job, partial(measured.sensitivity, if_known=fit.job.options.effort != "max")
    plan = steered(fit, measured)
    yield (written := TriedPlan(plan, measured.divergence(plan)))
    if gain_db is not None:
        limit = written.divergence * 10 ** (-gain_db / 10)
        fits = [fit]
        if job.thresholds.cost_flags:  # whoever must give up a limit on size still wants the smallest that passes
            wants = "size" if job.thresholds.cost_flags != ("--min-speedup",) else None
            options = replace(job.options, optimize=job.options.optimize or wants)
            fits.append(fit.under(replace(job, options=options, thresholds=Thresholds())))
        for one in fits:
            for tried in _corrections(one, measured, written, limit, measure):
                yield tried
                if tried.divergence <= limit:
                    return
    elif speed_factor is not None:
        speedup = speed_factor / fit.foretold_costs(plan.formats)[1]
        faster = fit.under(replace(job, thresholds=replace(job.thresholds, min_speedup=speedup)))
        sensitivity = measure(faster.undecided)
        if faster.must_mix and (formats := faster.choose(sensitivity, _aim(job))) != plan.formats:
            yield _tried(faster, measured, formats, sensitivity)


def _corrections(
    fit: GreedyFit, measured: Measurements, tried: TriedPlan, limit: float, measure: _Measure
) -> Iterator[TriedPlan]:
    """Each is chosen by how far the divergence of the one before was from the foretold one."""
    for _ in range(_CORRECTIONS):
        if tried.divergence <= limit or not fit.undecided:
            return
        sensitivity, formats = measure(fit.undecided), tried.plan.formats
        aim = fit.divergence(formats, sensitivity) * _CORRECTED_SHARE * limit / tried.divergence
        if (closer := fit.choose(sensitivity, aim)) == formats:
            return
        yield (tried := _tried(fit, measured, closer, sensitivity))


def _tried(fit: GreedyFit, measured: Measurements, formats: Formats, sensitivity: MatrixSensitivity) -> TriedPlan:
    plan = _in_half(fit, measured, _encoded(fit, formats, measured.hessians, sensitivity))
    return TriedPlan(plan, measured.divergence(plan))


def _in_half(fit: GreedyFit, measured: Measurements, plan: MatrixPlan) -> MatrixPlan:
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
