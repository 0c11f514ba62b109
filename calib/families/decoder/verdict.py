"""A language model's figures and checks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from calib.families.decoder.measure import Scores, Series
from calib.families.decoder.speed import Speed
from calib.objective.check import Check, Claim, Limit, finding, with_limits
from calib.objective.intervals import KEPT, PLAIN, Scale, estimate
from calib.objective.results import KL, TaskFigure
from calib.objective.tasks.classes import KL_LIMIT
from calib.objective.tasks.words import CONTINUATION_LIMITS, broken_figure
from calib.objective.thresholds import Thresholds
from calib.objective.units import numbered, pooled

TASK = "language model"
DECODING_KL, SAME_TOP, PERPLEXITY, RISE = "KL in decoding", "Same top token", "Perplexity", "Perplexity rise"
_LARGEST_LOSS = 700
_RISE_SCALE = Scale("%", "higher", lambda loss: 100 * math.expm1(min(loss, _LARGEST_LOSS)))


@dataclass(frozen=True)
class Quality:
    tokens: int
    invalid: list[str]
    """The passages in which the quantized model gave NaN or infinity."""
    figures: dict[str, TaskFigure]


def assess(results: Sequence[Scores]) -> Quality:
    """A passage's tokens go together, so each passage is one sample."""

    def mean(name: str, scale: Scale, series: Sequence[Series], **assumed: float) -> TaskFigure:
        sums = pooled(numbered(one.unit for one in results), [(values.sum(), len(values)) for values in series])
        return estimate(name, scale, *sums.T, **assumed)

    invalid = [one.name for one in results if np.isnan(one.loss.sum() + one.divergence.sum() + one.stepped.sum())]
    before, after = _perplexity([one.float_loss for one in results]), _perplexity([one.loss for one in results])
    continued = [(one.unit, one.continuations) for one in results if one.continuations]
    figures = [
        mean(KL, PLAIN, [np.maximum(one.divergence, 0) for one in results]),
        mean(SAME_TOP, KEPT, [1 - one.same_top for one in results], unseen=1, most=1),
        TaskFigure(PERPLEXITY, None if invalid else after, float_value=before, worse="higher"),
        broken_figure([texts for _, texts in continued], numbered(unit for unit, _ in continued)),
        mean(RISE, _RISE_SCALE, [one.loss - one.float_loss for one in results]),
    ]
    if any(len(one.stepped) for one in results):
        figures.append(mean(DECODING_KL, PLAIN, [np.maximum(one.stepped, 0) for one in results]))
    return Quality(sum(len(one.loss) for one in results), invalid, {figure.name: figure for figure in figures})


def figures(quality: Quality, prompt: Speed, decoding: Speed) -> tuple[TaskFigure, ...]:
    divergence, same_top, perplexity, *others = quality.figures.values()
    prompt_speed = TaskFigure("Prompt speed", prompt.rate, " tokens/s", prompt.float_rate)
    decoding_speed = TaskFigure("Decoding speed", decoding.rate, " tokens/s", decoding.float_rate)
    return divergence, same_top, perplexity, prompt_speed, decoding_speed, *others


def check_quality(quality: Quality, asked: Thresholds) -> Iterator[Check]:
    detail = f"no NaN or infinity in the logits of {quality.tokens:,} tokens"
    if quality.invalid:
        detail = f"NaN or infinity in the logits of {len(quality.invalid):,} passages, first {quality.invalid[0]}"
    yield finding("validity", None, not quality.invalid, detail)
    most = KL_LIMIT.value if asked.max_kl is None else asked.max_kl
    limits = [Limit("kl", KL, most), Limit("kl in decoding", DECODING_KL, most), *CONTINUATION_LIMITS]
    if asked.max_perplexity_rise is not None:
        limits.append(Limit("perplexity rise", RISE, asked.max_perplexity_rise))
    if asked.min_agreement is not None:
        limits.append(Limit("same top token", SAME_TOP, asked.min_agreement))
    found = quality.figures
    claims = [Claim(one, None, found[one.figure], "the logits are not valid") for one in limits if one.figure in found]
    yield from (claim.check() for claim in with_limits(claims, asked.limits))


def _perplexity(losses: list[Series]) -> float:
    return math.exp(min(float(np.nan_to_num(np.concatenate(losses), nan=_LARGEST_LOSS).mean()), _LARGEST_LOSS))
