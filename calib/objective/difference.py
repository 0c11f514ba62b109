"""How one output differs in one sample: small enough to send back from a worker."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.numerics.schemes import MASK_MAGNITUDE
from calib.objective.decisions import Choice, Decisions
from calib.objective.output_info import LARGEST_FRACTION
from calib.objective.slices import Floats, SliceTally, tally_slices
from calib.runtime.values import as_array

_POINTS = 40
_GOLDEN_RATIO = 0.6180339887498949


@dataclass(frozen=True)
class Difference:
    dtype: str
    shape: tuple[int, ...]
    discrete: bool
    fault: tuple[str, str] | None = None
    """Its kind and its detail."""
    values: int = 0
    """The numbers that were compared."""
    signal: float = 0.0
    error: float = 0.0
    quantized_energy: float = 0.0
    max_error: float = 0.0
    fractions: bool = True
    """Whether the float values all lie from 0 to 1."""
    decisions: Decisions = field(default_factory=Decisions)
    slices: SliceTally | None = None
    points: list[tuple[float, float]] = field(default_factory=list)


def find_difference(float_value: Any, quantized_value: Any, choice: Choice | None) -> Difference:
    (wanted, wanted_layout), (got, got_layout) = as_array(float_value), as_array(quantized_value)
    found = Difference(wanted.dtype.name, wanted.shape, discrete=wanted.dtype.kind != "f")
    if wanted_layout != got_layout:
        return replace(found, fault=("shape", f"{got_layout} where the float model gives {wanted_layout}"[:200]))
    if not wanted.size:
        return found
    if found.discrete:
        found = replace(found, decisions=Decisions(wanted.size, int(np.sum(wanted != got))))
    if not {wanted.dtype.kind, got.dtype.kind} <= set("fiub"):
        return found
    wanted, got = (np.atleast_1d(array).astype(np.float64) for array in (wanted, got))
    if choice and not found.discrete:
        found = replace(found, decisions=choice.compare(wanted, got))
    return _with_errors(found, wanted, got)


def set_aside_non_finite(wanted: NDArray[Any], got: NDArray[Any]) -> tuple[Floats, Floats, int, int]:
    """Both with zeros for what is not a plain number; how many values remain; and how many differ in being so."""
    finite = np.isfinite(wanted) & np.isfinite(got)
    same = (wanted == got) | (np.isnan(wanted) & np.isnan(got))
    kept = finite & ~(same & (np.abs(wanted) > MASK_MAGNITUDE))
    return np.where(kept, wanted, 0.0), np.where(kept, got, 0.0), int(kept.sum()), int(np.sum(~finite & ~same))


def _with_errors(found: Difference, wanted: Floats, got: Floats) -> Difference:
    values, low, high = wanted.size, wanted.min(), wanted.max()
    with np.errstate(invalid="ignore", over="ignore"):
        if not (low > -MASK_MAGNITUDE and high < MASK_MAGNITUDE and np.isfinite(got.sum())):
            wanted, got, values, invalid = set_aside_non_finite(wanted, got)
            low, high = wanted.min(), wanted.max()
            if invalid:
                detail = f"{invalid:,} of {wanted.size:,} values are NaN or infinite in only one of the models"
                found = replace(found, fault=("non-finite", detail))
        signal, error = np.square(wanted), np.square(wanted - got)
        worst = int(error.argmax())
        return replace(
            found,
            values=values,
            signal=float(signal.sum()),
            error=float(error.sum()),
            quantized_energy=float(np.einsum("i,i", got.ravel(), got.ravel())),
            max_error=float(abs(wanted.flat[worst] - got.flat[worst])),
            fractions=bool(low >= 0 and high <= LARGEST_FRACTION),
            slices=None if found.discrete else tally_slices(signal, error, float(max(-low, high))),
            points=[(float(wanted.flat[i]), float(got.flat[i])) for i in _plotted(signal, worst)],
        )


def _plotted(signal: Floats, worst: int) -> list[int]:
    """Places spread over every axis, and as many again where the energy is, which in a sparse output is elsewhere."""
    if signal.size <= _POINTS:
        return list(range(signal.size))
    fractions = np.arange(1, _POINTS // 2) * _GOLDEN_RATIO % 1
    stride = 1 + signal.size // 2**16 * 2
    energy = np.cumsum(signal.ravel()[::stride])
    strong = np.minimum(np.searchsorted(energy, fractions * energy[-1]), len(energy) - 1) * stride
    return sorted({worst, int(signal.argmax()), *(fractions * signal.size).astype(int).tolist(), *strong.tolist()})
