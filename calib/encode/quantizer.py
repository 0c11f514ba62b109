"""Turning a layer's weights into integers."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.graph.layers import Layer, Weight
from calib.graph.rows import as_rows, by_column, scale_columns
from calib.graph.walk import name_of
from calib.numerics.compensation import into_bands, round_compensated
from calib.numerics.weights import Floats, Grid, GridSpec, WeightFormat, chunks
from calib.plan.model import Equalization, Rounding

# Each holds a few float copies of the weight that it works on.
_MOST_THREADS = 4


@dataclass(frozen=True)
class WeightSpec:
    """All that a weight's integers depend on."""

    format: WeightFormat
    grid: GridSpec
    equalization: Equalization | None = None


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    rows: NDArray[np.int8]
    grid: Grid
    bias_correction: Floats | None
    """The mean error that rounding adds to each output channel."""
    rounding: Rounding | None


class WeightQuantizer:
    """Remembers its results, since a search asks for the same ones again and again.

    With the `hessians` of layers' inputs, by layer, it compensates rounding errors. With a plan's `roundings` it
    repeats what was found that way.
    """

    def __init__(
        self,
        hessians: Mapping[str, Floats] | None = None,
        roundings: Mapping[str, Rounding] | None = None,
        threads: int = 1,
    ) -> None:
        self.threads = min(threads, _MOST_THREADS)
        self._hessians, self._roundings = hessians or {}, roundings or {}
        self._known: dict[tuple[str, str, WeightSpec], QuantizedWeight] = {}

    def quantize(self, layer: Layer, weight: Weight, spec: WeightSpec, means: NDArray[Any] | None) -> QuantizedWeight:
        """`means` are those of the layer's input channels, for bias correction."""
        key = layer.name, name_of(weight.source), spec
        if key not in self._known:
            self._known[key] = self._quantize(layer, weight, spec, means)
        return self._known[key]

    def keep_only(self, used: Iterable[QuantizedWeight]) -> None:
        kept = set(used)
        self._known = {key: quantized for key, quantized in self._known.items() if quantized in kept}

    def _quantize(self, layer: Layer, weight: Weight, spec: WeightSpec, means: NDArray[Any] | None) -> QuantizedWeight:
        rows = as_rows(layer, weight, weight.array)
        gains = None if spec.equalization is None else spec.equalization.gains
        if gains is not None:
            rows = scale_columns(layer, rows, gains)
        assert spec.format.grid is not None
        grid = spec.format.grid(rows, spec.grid)
        codes = grid.nearest(rows)
        rounding = self._rounding(layer, rows, grid, gains, codes)
        if rounding is not None:
            codes = codes + rounding.offsets
        if means is None:
            return QuantizedWeight(codes, grid, None, rounding)
        inputs = by_column(layer, means.astype(np.float32) / (1 if gains is None else gains))
        return QuantizedWeight(codes, grid, _mean_errors(rows, grid, codes, inputs), rounding)

    def _rounding(
        self, layer: Layer, rows: Floats, grid: Grid, gains: Floats | None, nearest: NDArray[np.int8]
    ) -> Rounding | None:
        known, hessian = self._roundings.get(layer.name), self._hessians.get(layer.name)
        if known is None and hessian is None:
            return None
        checksum = zlib.crc32(np.ascontiguousarray(nearest).data)
        if hessian is None:
            return known if known and known.checksum == checksum and known.offsets.shape == rows.shape else None
        if gains is not None:
            banded = into_bands(by_column(layer, gains), hessian.shape[1], fill=1)
            hessian = hessian / banded / banded.transpose(0, 2, 1)
        return Rounding(round_compensated(rows, grid, hessian) - nearest, checksum)


def _mean_errors(rows: Floats, grid: Grid, codes: NDArray[np.int8], inputs: Floats) -> Floats:
    groups = np.arange(len(rows)) // (len(rows) // len(inputs))
    means = np.empty(len(rows), np.float32)
    for part in chunks(rows):
        errors = grid.decode(codes, part)
        errors -= rows[part]
        errors *= inputs if len(inputs) == 1 else inputs[groups[part]]
        means[part] = errors.sum(1)
    return means


def widened(weight: QuantizedWeight, least_scales: Floats) -> QuantizedWeight:
    """The same weights on a grid that is no finer than `least_scales`, row by row."""
    old = weight.grid.scales
    if (old[:, 0] >= least_scales).all():
        return weight
    # At least doubling a scale keeps every pair inside its limit, however it rounds.
    scales = np.where(old < least_scales[:, None], np.maximum(least_scales[:, None], 2 * old), old)
    rows = np.rint(weight.rows * (old / scales)).astype(np.int8)
    return replace(weight, rows=rows, grid=replace(weight.grid, scales=scales))
