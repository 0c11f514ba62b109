"""Advice on the formats of weights, for what no candidate of the search can show."""

from collections.abc import Iterator

from calib.report import forecast
from calib.report.offers import MAY_BE_SLOWER, price
from calib.report.report import NextStep, Report
from calib.report.trades import expected_accuracy, fits
from calib.targets.table import TARGETS

_SMALLEST_BLOCK = 16
# Blocks of 16 lose a quarter less than blocks of 32. Blocks in the place of whole rows are trusted to halve the loss.
_SMALLER_BLOCKS_DB, _BLOCKS_DB = 1.25, 3.0
# A block's scale takes a byte for every 32 weights more, and 4 bits save half a byte less a float scale.
_BYTES_FOR_BLOCKS, _BYTES_SAVED_AT_4_BITS = 1 / 32, 0.5 - 4 / 32
# 4 bits have at least ten times the error's energy of 8.
_COST_OF_4_BITS_DB = 10.0
# Decoding reads every weight once for each token, so half the bytes can at most double its speed.
_MOST_SPEED_FROM_4_BITS = 2.0
# A further bit for each weight divides the error's energy by about 3.5: a little less than rounding alone would give.
_DB_FOR_A_BIT = 5.4


def more_bits(report: Report) -> Iterator[NextStep]:
    """For a model whose weights a limit on size has narrowed."""
    need, weights, size = forecast.tightest(report), report.comparison.weights, report.comparison.quantized_model.bytes
    if need is None or weights is None or report.thresholds.max_size is None:
        return
    gain, count = need[1] + forecast.margin_db(need[0]), weights.total * weights.quantized_share
    # At a byte for each weight, there are no more bits to give.
    if (larger := size + count * gain / _DB_FOR_A_BIT / 8) < count:
        limit = forecast.typed("--max-size", larger)
        text = f"Loosen the limit on size to {limit}, which gives the weights more bits."
        yield NextStep(f"{text} {price(expected_accuracy(report, gain), larger, MAY_BE_SLOWER)}", ("--max-size", limit))


def finer_blocks(report: Report) -> Iterator[NextStep]:
    """For a model that misses its accuracy by little."""
    need, weights, block = forecast.tightest(report), report.option("weights"), report.option("block_size")
    size = report.comparison.quantized_model.bytes + _BYTES_FOR_BLOCKS * _matrix_weights(report)
    if need is None or not _matrix_weights(report) or not fits(report, size):
        return
    is_default = report.thresholds.max_kl is None  # a limit of the user's buys such blocks by itself
    if weights == "int4" and block != _SMALLEST_BLOCK and need[1] <= _SMALLER_BLOCKS_DB:
        cost = price(expected_accuracy(report, _SMALLER_BLOCKS_DB), size, MAY_BE_SLOWER)
        yield NextStep(f"Use smaller blocks. {cost}", ("--block-size", str(_SMALLEST_BLOCK)))
    elif weights == "int8" and block is None and need[1] <= _BLOCKS_DB and decodes(report) and is_default:
        cost = price("somewhat less error", size, "prompts that may be slower than float's")
        yield NextStep(f"Give each block of weights its own scale. {cost}", ("--block-size", "32"))


def fewer_bits(report: Report, missed: set[str]) -> Iterator[NextStep]:
    """For a model that is accurate enough, and misses these kinds of check on its costs."""
    comparison, need = report.comparison, forecast.tightest(report)
    size = comparison.quantized_model.bytes - _BYTES_SAVED_AT_4_BITS * _matrix_weights(report)
    speedup = comparison.speedup * (_MOST_SPEED_FROM_4_BITS if decodes(report) else 1)
    is_offered = report.option("weights") == "int8" and "int4" in TARGETS[report.option("target") or "cpu"].weights
    has_room = "speed-up" not in missed or need is None or need[1] <= -_COST_OF_4_BITS_DB
    if is_offered and has_room and fits(report, size, speedup):
        speed = "faster decoding, but prompts that may be slower than float's" if decodes(report) else MAY_BE_SLOWER
        cost = price("much more error, which the gate may not pass", size, speed)
        yield NextStep(f"Store matrices in 4 bits, which calib did not try. {cost}", ("--weights", "int4"))


def decodes(report: Report) -> bool:
    """Whether each call is for one token, so that its time goes into reading the weights."""
    return report.comparison.timed_work == "token"


def _matrix_weights(report: Report) -> float:
    """Where layers were not counted one by one, all that is quantized is taken for matrices."""
    layers, weights = report.comparison.layers, report.comparison.weights
    if weights and all(layer.weights is None for layer in layers):
        return weights.total * weights.quantized_share
    return sum(one.weights or 0 for one in layers if one.op_type in ("MatMul", "Gemm") and one.form != "float")
