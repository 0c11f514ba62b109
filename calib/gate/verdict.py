"""The whole gate: the objective's checks, and those of the file itself."""

from collections.abc import Iterator, Sequence

from calib.compare.results import BatchComparison, Comparison, WeightCount
from calib.errors import some_of
from calib.gate.baseline import Baseline, check_baseline
from calib.objective.check import Check, bounded, finding, uncomputable
from calib.objective.thresholds import Thresholds

# With more than this out of calib's reach, a model cannot even shrink by two fifths.
_MOST_UNSUPPORTED = 0.5


def run_gate(
    comparison: Comparison, accuracy: Sequence[Check], thresholds: Thresholds, baseline: Baseline | None = None
) -> tuple[Check, ...]:
    """Every check. `accuracy` are the objective's."""
    checks = list(accuracy)
    if comparison.batches:
        checks.append(_batches(comparison.batches))
    if thresholds.min_speedup is not None:
        checks.append(bounded("speed-up", None, comparison.speedup, thresholds.min_speedup, "x", digits=2))
    if thresholds.max_size is not None:
        size = comparison.quantized_model.bytes
        checks.append(bounded("size", None, size, thresholds.max_size, " bytes", digits=0, upper=True))
    if (most := thresholds.max_memory) is not None:
        memory = comparison.quantized_model.memory_bytes
        checks.append(
            uncomputable("memory", None, most, "its graphs were not loaded")
            if memory is None
            else bounded("memory", None, memory, most, " bytes", digits=0, upper=True)
        )
    # Whoever states a size or a speed has said what is good enough.
    if comparison.weights and not thresholds.cost_flags:
        checks += _weights(comparison.weights)
    if baseline:
        checks += check_baseline(comparison, baseline, thresholds)
    return tuple(checks)


def _batches(found: BatchComparison) -> Check:
    sizes = f"in batches of up to {found.largest}"
    detail = f"{sizes}, {'; '.join(found.failures)}" if found.failures else f"it holds {sizes}"
    return finding("batches", None, not found.failures, detail, found.batched_db)


def _weights(weights: WeightCount) -> Iterator[Check]:
    """A model with no quantized weight claims nothing, as when a float model is compared with itself."""
    unsupported = [held for held in weights.in_float if held.unsupported]
    if not unsupported or not weights.quantized_share:
        return
    share = sum(held.count for held in unsupported) / weights.total
    nodes = some_of([held.node for held in unsupported])
    ops = ", ".join(dict.fromkeys(held.op_type for held in unsupported))
    detail = f"{share:.0%} stay in float, inside {ops} ({nodes}); at most half may"
    yield finding("weights", None, share <= _MOST_UNSUPPORTED, detail, 100 * share, 100 * _MOST_UNSUPPORTED)
