"""What to try when a language model fails its gate."""

import math
from collections.abc import Iterator

from calib.options import Options
from calib.report import forecast, offers
from calib.report.offers import price
from calib.report.report import NextStep, Report
from calib.report.trades import expected_accuracy, fits

_SMALLEST_BLOCK = 16
# The KL divergence at 4 bits over that at 8: tenfold for a mix of both, and up to a hundredfold for 4 bits alone.
_LEAST_BITS_DB, _MOST_BITS_DB = 10.0, 20.0
# Blocks of 16 lose a quarter less than blocks of 32. Blocks in the place of whole rows are trusted to halve the loss.
_SMALLER_BLOCKS_DB, _BLOCKS_DB = 1.25, 3.0
# Decoding reads every weight once, so half the bytes can at most double its speed.
_MOST_SPEED_FROM_4_BITS = 2.0


def advise_run(report: Report, options: Options, least_bits: int) -> tuple[NextStep, ...]:
    return offers.with_more_samples(report, _other_models(report, options, least_bits), "passages")


def advise_compare(report: Report) -> tuple[NextStep, ...]:
    rough, steps = _rough(report), []
    if "kl in decoding" in rough and "kl" not in rough:
        steps.append(NextStep("It does worse in decoding than in a prompt, so look at how it handles its cache."))
    if rough:
        steps.append(offers.own_model(report))
    return offers.with_more_samples(report, steps, "passages")


def _other_models(report: Report, options: Options, least_bits: int) -> Iterator[NextStep]:
    need, size, weights = forecast.tightest(report), report.comparison.quantized_model.bytes, report.comparison.weights
    needed, count = need[1] if need else -math.inf, weights.total * weights.quantized_share if weights else 0
    # A stored plan takes no calibration, and overrules every flag.
    is_planned, is_rough = not (report.quantization and report.quantization.calibration_samples), bool(_rough(report))
    if is_rough and least_bits == 4 and needed <= _MOST_BITS_DB:
        wide = max(size, report.comparison.float_model.bytes - 3 * count, count)
        text = "Give every weight 8 bits" + ", and give up your --max-size" * (report.thresholds.max_size is not None)
        cost = price("a tenth of the KL divergence or less", wide, "slower decoding, but faster prompts")
        yield NextStep(f"{text}. {cost}", without=("--weights", "--max-size", "--block-size", "--plan"))
    if is_rough and not is_planned and report.thresholds.max_size is None:
        # A block's scale takes a byte.
        if least_bits == 4 and options.block_size != _SMALLEST_BLOCK and needed <= _SMALLER_BLOCKS_DB:
            cost = price(expected_accuracy(report, _SMALLER_BLOCKS_DB), size + count / 32, "slower decoding")
            yield NextStep(f"Use smaller blocks. {cost}", ("--block-size", "16"))
        elif least_bits == 8 and options.block_size is None and needed <= _BLOCKS_DB:
            cost = price("somewhat less error", size + count / 32, "prompts that may be slower than float's")
            yield NextStep(f"Give each block of weights its own scale. {cost}", ("--block-size", "32"))
    is_slow = any(check.kind == "speed-up" for check in report.failures)
    may_suffice = fits(report, size, _MOST_SPEED_FROM_4_BITS * report.comparison.speedup) and needed <= -_LEAST_BITS_DB
    if is_slow and least_bits == 8 and may_suffice and not is_planned:
        speed = "somewhat faster decoding, but prompts that may be slower than float's"
        cost = price("ten times the KL divergence or more", size - count / 2, speed)
        yield NextStep(f"Use 4 bits. {cost}", ("--weights", "int4"))
    if looser := offers.looser_limits(report, report.failures):
        yield looser


def _rough(report: Report) -> set[str]:
    """The kinds of check that a more accurate model could pass."""
    return {check.kind for check in forecast.accuracy_checks(report) if not check.passed}
