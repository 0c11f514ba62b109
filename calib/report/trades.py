"""The search's candidates as trades of accuracy for speed and size, in the terms of the model that was measured."""

import math
from dataclasses import dataclass

from calib.record import CandidateRecord
from calib.report import forecast, wording
from calib.report.report import Report
from calib.targets.forms import Form

# A measured saving says something about the predictions only if a fair one was predicted.
_LEAST_SAVING = 0.05
# The nodes and parameters around an integer layer, which count in a small model.
_INTEGER_LAYER_BYTES = 350
# Plans that differ by less are the same trade: a tenth of the error's energy, or what two timings differ by.
_SAME_DB, _SAME_SPEED, _SAME_SIZE = 0.5, 1.03, 1.02


@dataclass(frozen=True)
class Trade:
    candidate: CandidateRecord
    gain_db: float
    """How much less error it had than the written plan."""
    speedup: float
    bytes: int

    def covers(self, other: "Trade") -> bool:
        """Whether it leaves no reason to ask for the other."""
        is_as_cheap = self.speedup * _SAME_SPEED >= other.speedup and self.bytes <= other.bytes * _SAME_SIZE
        return is_as_cheap and self.gain_db + _SAME_DB >= other.gain_db

    @property
    def speed(self) -> str:
        """A prediction has one decimal fewer than a measurement."""
        return wording.speed(self.speedup, 2 if self.candidate.chosen else 1)


def all_trades(report: Report) -> list[Trade]:
    """The written plan has its measured size and speed, and the others' predictions are corrected by it."""
    candidates = report.quantization.candidates if report.quantization else ()
    chosen = next((candidate for candidate in candidates if candidate.chosen), None)
    if chosen is None:
        return []
    comparison = report.comparison

    def speedup(candidate: CandidateRecord) -> float:
        if candidate.time_share == chosen.time_share:
            return comparison.speedup
        predicted, saved = 1 - chosen.time_share, 1 - 1 / comparison.speedup
        correction = saved / predicted if abs(predicted) >= _LEAST_SAVING else 1
        time_share = 1 - (1 - candidate.time_share) * correction
        # No plan can be far faster than both its own prediction and the plan that was timed.
        return 1 / max(time_share, min(candidate.time_share, 1 / comparison.speedup))

    def size(candidate: CandidateRecord) -> int:
        integer = sum(count for form, count in candidate.forms.items() if Form(form).is_integer)
        return candidate.weight_bytes + integer * _INTEGER_LAYER_BYTES

    rest = comparison.quantized_model.bytes - size(chosen)
    return [
        Trade(one, one.fidelity_db - chosen.fidelity_db, speedup(one), max(one.weight_bytes, rest + size(one), 1))
        for one in candidates
    ]


def best_trades(report: Report) -> list[Trade]:
    """The written plan and those that no other beats, from the least accurate to the most."""
    trades = all_trades(report)
    best = [trade for trade in trades if trade.candidate.chosen]
    for trade in sorted(trades, key=lambda trade: (-trade.gain_db, -trade.speedup, trade.bytes)):
        # The written plan stands for no other that would pass where it does not.
        is_better = is_likely_to_pass(report, trade) and not report.passed
        rivals = [kept for kept in best if not (kept.candidate.chosen and is_better)]
        if not trade.candidate.chosen and not any(kept.covers(trade) for kept in rivals):
            best = [*(kept for kept in best if kept.candidate.chosen or not _replaces(report, trade, kept)), trade]
    return sorted(best, key=lambda trade: trade.gain_db)


def _replaces(report: Report, trade: Trade, other: Trade) -> bool:
    return trade.covers(other) and is_likely_to_pass(report, trade) >= is_likely_to_pass(report, other)


def fits(report: Report, size: float, speedup: float = math.inf) -> bool:
    """Whether a model is within the limits on its costs. Its memory is taken to change by as much as its size."""
    limits = {one.kind: one.limit for one in report.checks if one.kind in forecast.COSTS and one.limit is not None}
    written = report.comparison.quantized_model
    memory = size + (written.memory_bytes or written.bytes) - written.bytes
    is_lean = speedup >= limits.pop("speed-up", 0) and memory <= limits.pop("memory", math.inf)
    return is_lean and size <= min(limits.values(), default=math.inf)


def is_likely_to_pass(report: Report, trade: Trade) -> bool:
    need = forecast.tightest(report)
    return (need is None or trade.gain_db >= need[1]) and fits(report, trade.bytes, trade.speedup)


def expected_accuracy(report: Report, gain_db: float) -> str:
    """With so much less error than the model that was measured: the figure that is nearest to its limit."""
    need = forecast.tightest(report)
    if need and (figure := forecast.expected_figure(need[0], gain_db)):
        return f"{wording.check_name(need[0])} near {figure}"
    return f"a fidelity {abs(gain_db):.1f} dB {'lower' if gain_db < 0 else 'higher'}"
