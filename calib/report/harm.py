"""Which layers the outputs' error comes from."""

from calib.compare.results import Comparison, LayerComparison

_MOST_CULPRITS, _MOST_EXCLUDED = 3, 8
# Keeping these in float would take the error down by 5 dB.
_SHARE_OF_HARM = 0.7
_CONTROL_FLOW = ("If", "Loop", "Scan")


def harm_shares(comparison: Comparison) -> dict[str, float]:
    """Each ranked layer's share of the harm that was measured. Independent errors add as energies.

    A layer that is blamed for its partner's harm takes that share from it.
    """
    ranked = comparison.ranked_layers
    blamed = {layer.measured_with for layer in ranked}
    energies = {layer.name: 10 ** (-(layer.harm_sqnr_db or 0) / 10) for layer in ranked if layer.name not in blamed}
    return {name: energy / sum(energies.values()) for name, energy in energies.items()}


def culprits(comparison: Comparison) -> list[LayerComparison]:
    """The few layers that do most of the harm."""
    shares, found = harm_shares(comparison), list[LayerComparison]()
    for layer in comparison.ranked_layers:
        if layer.name in shares and sum(shares[known.name] for known in found) < _SHARE_OF_HARM:
            found.append(layer)
    return found[:_MOST_CULPRITS]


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
