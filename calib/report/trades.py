"""The search's candidates as trades of accuracy for speed and size, in the terms of the model that was measured."""

import math
from dataclasses import dataclass

from calib.record import CandidateRecord
from calib.report.report import Report

# A measured saving says something about the predictions only if a fair one was predicted.
_LEAST_SAVING = 0.05


@dataclass(frozen=True)
class Trade:
    candidate: CandidateRecord
    gain_db: float
    """How much less error it had than the written plan."""
    speedup: float
    bytes: int

    def beats(self, other: "Trade") -> bool:
        """Whether it is as good in all three ways, and better in one."""
        own, others = ((trade.gain_db, trade.speedup, -trade.bytes) for trade in (self, other))
        return own != others and all(mine >= theirs for mine, theirs in zip(own, others, strict=True))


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

    rest = comparison.quantized_model.bytes - chosen.weight_bytes
    return [
        Trade(one, one.fidelity_db - chosen.fidelity_db, speedup(one), max(1, rest + one.weight_bytes))
        for one in candidates
    ]


def best_trades(report: Report) -> list[Trade]:
    """The written plan and those that no other beats, from the least accurate to the most.

    Plans with another method of choosing ranges are left out: `--aim` would settle on the same method again.
    """
    trades = all_trades(report)
    method = next((trade.candidate.method for trade in trades if trade.candidate.chosen), None)
    alike = [trade for trade in trades if trade.candidate.method == method]
    best = (trade for trade in alike if trade.candidate.chosen or not any(other.beats(trade) for other in alike))
    return sorted(best, key=lambda trade: trade.gain_db)


def aim_flags(fidelity_db: float) -> tuple[str, str]:
    """Rounded down, so that the plan which had this fidelity meets it."""
    return "--aim", f"{math.floor(fidelity_db * 10) / 10:g}"
