"""Which layers the outputs' error comes from."""

import math
from collections.abc import Sequence

from calib.compare.results import Comparison, LayerComparison

_MOST_EXCLUDED = 8
# Shares that were measured one at a time may add up to more than all. Together they are trusted this much further.
_JOINT_GAIN = 0.1
_CONTROL_FLOW = ("If", "Loop", "Scan")


def tried_layers(comparison: Comparison) -> list[LayerComparison]:
    """Those that have a share of the error, the largest first."""
    return [layer for layer in comparison.ranked_layers if layer.error_share is not None]


def culprits(comparison: Comparison, needed_db: float) -> list[LayerComparison]:
    """The fewest layers that take so much off the error if they are left in float, or else all that take any."""
    found: list[LayerComparison] = []
    for layer in tried_layers(comparison):
        if not found or gain_db(found) < needed_db:
            found.append(layer)
    return found


def error_left(layers: Sequence[LayerComparison]) -> float:
    """The share of the error that stays with all of these in float."""
    shares = [layer.error_share or 0 for layer in layers]
    return max(1 - sum(shares), _JOINT_GAIN * math.prod(1 - share for share in shares))


def gain_db(layers: Sequence[LayerComparison]) -> float:
    return -10 * math.log10(max(error_left(layers), 1e-10))


def to_exclude(comparison: Comparison, harmful: list[LayerComparison]) -> list[str]:
    """The names that keep these layers in float, or none if that would leave nothing quantized.

    An If or a Loop stands for the layers inside, which are not told apart. Excluding it would exclude them all.
    """
    blamed = {name for layer in harmful for name in (layer.name, layer.measured_with) if name}
    quantized = [layer for layer in comparison.layers if layer.form != "float" and layer.op_type not in _CONTROL_FLOW]
    names = [layer.name for layer in harmful if layer.op_type not in _CONTROL_FLOW]
    names += [layer.name for layer in quantized if layer.name in blamed or layer.measured_with in blamed]
    names = list(dict.fromkeys(names))
    return names if len(names) <= _MOST_EXCLUDED and any(layer.name not in names for layer in quantized) else []
