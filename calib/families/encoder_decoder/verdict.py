"""The figures and the checks of two systems' texts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from calib.families.encoder_decoder.measure import Written
from calib.objective.check import Check, Claim, Limit, finding, with_limits
from calib.objective.checks import label_claims
from calib.objective.intervals import PLAIN, estimate
from calib.objective.results import DEFAULT_DROP, KL, POINTS_LOST, TaskFigure, TaskResult
from calib.objective.tasks.words import CHANGED, DECODER_LIMITS, Texts, text_examples, text_figures
from calib.objective.thresholds import Thresholds
from calib.objective.units import numbered, pooled

TEXT = "text"
"""What reports and metrics call the system's one output."""
# A model that transcribes is sure of most tokens, so its divergence is about the share of chance that moves to wrong
# ones. On clear recordings that changes few words, and on hard ones many, so it is held to the points a score may lose.
KL_LIMIT = Limit("kl", KL, DEFAULT_DROP / 100)


def assess(written: Sequence[Written], texts: Sequence[Texts]) -> TaskResult:
    units = numbered(one.unit for one in written)
    divergence = estimate(KL, PLAIN, *pooled(units, [(one.divergence, len(one.float_tokens)) for one in written]).T)
    changed, *others = text_figures(texts, units)
    reason = "an encoder and a decoder write it together"
    return TaskResult("transcript", (TEXT,), reason, (changed, divergence, *others), tuple(text_examples(texts)))


def check_texts(written: Sequence[Written], result: TaskResult, asked: Thresholds) -> Iterator[Check]:
    invalid = [one.sample for one in written if not one.is_valid]
    fault = f"{len(invalid):,} of {len(written):,} samples, first {invalid[0]}" if invalid else None
    detail = f"{fault}: its logits hold NaN or infinity, or have another shape" if fault else "no NaN or infinity"
    yield finding("validity", TEXT, not invalid, detail)
    figures = {figure.name: figure for figure in result.figures}
    limits = [*DECODER_LIMITS, KL_LIMIT if asked.max_kl is None else replace(KL_LIMIT, value=asked.max_kl)]
    claims = {limit.figure: Claim(limit, TEXT, figures[limit.figure], "the logits are not valid") for limit in limits}
    if asked.min_agreement is not None:
        claims[CHANGED] = Claim(Limit("agreement", CHANGED, asked.min_agreement), TEXT, _kept(figures[CHANGED]))
    is_scored = POINTS_LOST in figures or asked.max_drop is not None
    scores = label_claims("score drop", TEXT, figures, asked.max_drop, "the labels hold no words") if is_scored else ()
    yield from (claim.check() for claim in with_limits([*claims.values(), *scores], asked.limits))


def _kept(changed: TaskFigure) -> TaskFigure:
    value, low, high = (None if share is None else 100 - share for share in (changed.value, changed.high, changed.low))
    return replace(changed, value=value, low=low, high=high, worse="lower")
