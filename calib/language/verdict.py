"""A language model's figures, its checks, and what to try when one fails."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calib.language.measure import Scores, Series
from calib.language.speed import Speed
from calib.objective.check import Check, bounded, named, uncomputable
from calib.objective.results import KL, TaskFigure
from calib.objective.thresholds import Thresholds

TASK = "language model"
DECODING_KL, SAME_TOP, PERPLEXITY = "KL in decoding", "Same top token", "Perplexity"
PERPLEXITY_RISE, SAME_TOP_CHECK = "perplexity rise", "same top token"
# Between llama.cpp's careful 4-bit formats, which people ship, and rounding with no data, which they notice.
DEFAULT_KL = 0.1
_Z = 1.959964  # two-sided 95%
_LARGEST_LOSS = 700


@dataclass(frozen=True)
class Estimate:
    value: float
    spread: float | None
    """Half of the 95% interval."""

    def scaled(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.spread and self.spread * factor)


@dataclass(frozen=True)
class Quality:
    """The estimates are None if any logits were invalid."""

    tokens: int
    invalid: list[str]
    """The passages in which the quantized model gave NaN or infinity."""
    float_perplexity: float
    perplexity: float | None
    divergence: Estimate | None
    decoding_divergence: float | None
    same_top: Estimate | None


def assess(results: Sequence[Scores]) -> Quality:
    tokens = sum(len(scores.loss) for scores in results)
    float_perplexity = _perplexity([scores.float_loss for scores in results])
    invalid = [s.name for s in results if np.isnan(s.loss.sum() + s.divergence.sum() + s.stepped.sum())]
    if invalid:
        return Quality(tokens, invalid, float_perplexity, None, None, None, None)
    divergence = _mean([scores.divergence for scores in results])
    # So few steps say little by themselves, but much about how they differ from the same tokens in a prompt.
    gaps = np.concatenate([scores.stepped - scores.divergence[: len(scores.stepped)] for scores in results])
    decoding = max(0.0, divergence.value + float(gaps.mean())) if len(gaps) else None
    perplexity, same_top = _perplexity([s.loss for s in results]), _mean([s.same_top for s in results]).scaled(100)
    return Quality(tokens, [], float_perplexity, perplexity, divergence, decoding, same_top)


def figures(quality: Quality, prompt: Speed, decoding: Speed) -> tuple[TaskFigure, ...]:
    return (
        _figure(KL, quality.divergence, "", math.inf),
        _figure(SAME_TOP, quality.same_top, "%", 100),
        TaskFigure(PERPLEXITY, quality.perplexity, float_value=quality.float_perplexity),
        TaskFigure("Prompt speed", prompt.rate, " tokens/s", prompt.float_rate),
        TaskFigure("Decoding speed", decoding.rate, " tokens/s", decoding.float_rate),
    )


def check_quality(quality: Quality, thresholds: Thresholds) -> Iterator[Check]:
    most = DEFAULT_KL if thresholds.max_kl is None else thresholds.max_kl
    if quality.divergence is None or quality.perplexity is None or quality.same_top is None:
        detail = f"NaN or infinity in the logits of {len(quality.invalid):,} passages, first {quality.invalid[0]}"
        yield Check(*named("validity"), False, detail)
        yield uncomputable(KL, None, most, "the logits are not valid")
        return
    yield Check(*named("validity"), True, f"no NaN or infinity in the logits of {quality.tokens:,} tokens")
    yield _doubted(bounded(KL, None, quality.divergence.value, most, "", digits=4, upper=True), quality.divergence)
    if quality.decoding_divergence is not None:
        yield bounded(DECODING_KL, None, quality.decoding_divergence, most, "", digits=4, upper=True)
    if thresholds.max_perplexity_rise is not None:
        rise = 100 * (quality.perplexity / quality.float_perplexity - 1)
        yield bounded(PERPLEXITY_RISE, None, rise, thresholds.max_perplexity_rise, "%", digits=2, upper=True)
    if thresholds.min_agreement is not None:
        check = bounded(SAME_TOP_CHECK, None, quality.same_top.value, thresholds.min_agreement, "%")
        yield _doubted(check, quality.same_top)


def _perplexity(losses: list[Series]) -> float:
    return math.exp(min(float(np.nan_to_num(np.concatenate(losses), nan=_LARGEST_LOSS).mean()), _LARGEST_LOSS))


def _mean(groups: list[Series]) -> Estimate:
    """A passage's tokens go together, so the interval is from how the passages differ."""
    values = np.concatenate(groups)
    mean, count = float(values.mean()), len(groups)
    if count < 2:
        return Estimate(max(mean, 0.0), None)
    scatter = sum(float(group.sum() - mean * len(group)) ** 2 for group in groups) * count / (count - 1)
    return Estimate(max(mean, 0.0), _Z * math.sqrt(scatter) / len(values))


def _figure(name: str, estimate: Estimate | None, unit: str, most: float) -> TaskFigure:
    if estimate is None or estimate.spread is None:
        return TaskFigure(name, estimate.value if estimate else None, unit)
    low, high = max(0.0, estimate.value - estimate.spread), min(most, estimate.value + estimate.spread)
    return TaskFigure(name, estimate.value, unit, low=low, high=high)


def _doubted(check: Check, estimate: Estimate) -> Check:
    assert check.limit is not None
    if estimate.spread is None or abs(estimate.value - check.limit) >= estimate.spread:
        return check
    interval = f"{estimate.value - estimate.spread:.3g} to {estimate.value + estimate.spread:.3g}"
    return replace(check, caveat=f"the 95% interval is {interval}; more text would settle it.")
