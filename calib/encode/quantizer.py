"""Turning a layer's weights into integers."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.encode.basis import Basis, is_worth_rotating
from calib.graph.layers import Kind, Layer, Weight
from calib.graph.rows import as_rows, by_column, scale_columns
from calib.graph.walk import name_of
from calib.numerics.compensation import into_bands
from calib.numerics.rotation import Rotation
from calib.numerics.rounding import Format, Rounded
from calib.numerics.weights import Floats, Grid, GridSpec, WeightFormat, chunks
from calib.plan.model import Equalization, Rounding

# Each holds a few float copies of the weight that it works on.
_MOST_THREADS = 4
# A table's frequent rows keep 8 bits, up to this share of all. But only if samples still meet new rows this often:
# otherwise, as in a table of positions, no measurement would see the error of the others.
_MOST_FREQUENT, _LEAST_NEW_SHARE = 1 / 32, 0.1


@dataclass(frozen=True)
class WeightSpec:
    """All that a weight's integers depend on."""

    format: WeightFormat
    grid: GridSpec
    equalization: Equalization | None = None
    searches_scales: bool = False
    """Whether blocks' scales are chosen while rounding. If not, the grid follows from the weights alone."""
    is_table: bool = False
    """Whether its rows are only looked up."""
    is_rotated: bool = False
    """Whether the layer's form asks for a rotation. Blocks get one wherever it pays."""

    @property
    def matrix_format(self) -> Format:
        return Format.of(self.format, self.grid.block_size)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    rows: NDArray[np.int8]
    """The integers that the layer's kernel takes."""
    grid: Grid
    rounding: Rounding | None
    rounded: Rounded | None = None
    """The same as codes and picks, where scales were searched."""
    rotation: Rotation | None = None
    bias_correction: Floats | None = None
    """The mean error that rounding adds to each output channel."""
    centre: Floats | None = None
    """What was taken out of every row of a table, and must be added to those that are looked up."""


class WeightQuantizer:
    """Remembers its results, since a search asks for the same ones again and again.

    With the damped `hessians` of layers' inputs, by layer, it compensates rounding errors. With a plan's `roundings`
    it repeats what was found that way. A table's inputs are one-hot, so its Hessian is how often each row was read.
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

    def _inputs(self, layer: Layer, weight: Weight, spec: WeightSpec) -> tuple[Floats, Basis]:
        rows = as_rows(layer, weight, weight.array)
        hessian = None if layer.kind is Kind.TABLE else self._hessians.get(layer.name)
        if spec.equalization is None:
            return rows, Basis(hessian)
        gains = spec.equalization.gains
        if hessian is not None:
            banded = into_bands(by_column(layer, gains)[0], hessian.shape[1])
            hessian = hessian / banded[:, :, None] / banded[:, None, :]
        return scale_columns(layer, rows, gains), Basis(hessian)

    def _quantize(self, layer: Layer, weight: Weight, spec: WeightSpec, means: NDArray[Any] | None) -> QuantizedWeight:
        if spec.searches_scales and spec.is_table:
            return _table(weight.array, spec, self._hessians.get(layer.name), self._roundings.get(layer.name))
        rows, basis = self._inputs(layer, weight, spec)
        quantized = (_rotated if spec.is_rotated else _unrotated)(rows, basis, spec, self._roundings.get(layer.name))
        if means is None:
            return quantized
        inputs = by_column(layer, means.astype(np.float32) / (spec.equalization.gains if spec.equalization else 1))
        if quantized.rotation:
            rows, inputs = quantized.rotation.of_weights(rows), quantized.rotation.of_inputs(inputs)
        return replace(quantized, bias_correction=_mean_errors(rows, quantized.grid, quantized.rows, inputs))


def _unrotated(rows: Floats, basis: Basis, spec: WeightSpec, known: Rounding | None) -> QuantizedWeight:
    return (_with_searched_scales if spec.searches_scales else _on_fixed_grid)(rows, basis, spec, known)


def _rotated(rows: Floats, basis: Basis, spec: WeightSpec, known: Rounding | None) -> QuantizedWeight:
    if known and known.gains is not None and _are_gains(known.gains, rows.shape[1]):
        basis = Basis(None, Rotation(known.gains))
    else:
        basis = basis.rotated([rows])
    assert basis.rotation is not None
    # Sums in double precision round to the same floats on any machine, so a stored rounding still fits them.
    turned = basis.rotation.of_weights(rows.astype(np.float64)).astype(np.float32)
    quantized = _unrotated(turned, Basis(basis.hessian), spec, known and replace(known, gains=None))
    rounding = quantized.rounding or Rounding(np.zeros_like(quantized.rows), _checksum(quantized.rows))
    return replace(quantized, rounding=replace(rounding, gains=basis.rotation.gains), rotation=basis.rotation)


def _on_fixed_grid(rows: Floats, basis: Basis, spec: WeightSpec, known: Rounding | None) -> QuantizedWeight:
    assert spec.format.grid is not None
    grid = spec.format.grid(rows, spec.grid)
    nearest = grid.nearest(rows)
    if basis.hessian is not None:
        codes = basis.round(rows, spec.matrix_format, spec.grid).codes
        return QuantizedWeight(codes, grid, Rounding(codes - nearest, _checksum(nearest)))
    if known and known.picks is None and known.offsets.shape == rows.shape and known.checksum == _checksum(nearest):
        return QuantizedWeight(nearest + known.offsets, grid, known)
    return QuantizedWeight(nearest, grid, None)


def _with_searched_scales(rows: Floats, basis: Basis, spec: WeightSpec, known: Rounding | None) -> QuantizedWeight:
    form, limits = spec.matrix_format, spec.grid
    asked = spec.format.name, form.block, limits.per_tensor, limits.pair_limit, limits.limit
    checksum = zlib.crc32(repr(asked).encode(), _checksum(rows))
    if not (known and known.checksum == checksum and _fits(known, Rounded.blank(form, *rows.shape))):
        is_whole = basis.hessian is not None and len(basis.hessian) == 1
        if form.scales_blocks and is_whole and is_worth_rotating(basis, [rows]):
            basis = basis.rotated([rows])
        new = basis.round(rows, form, limits)
        known = Rounding(new.codes, checksum, new.picks, new.scales, basis.rotation.gains if basis.rotation else None)
    assert known.picks is not None and known.scales is not None
    rounded = Rounded(form, known.offsets, known.scales, known.picks)
    return QuantizedWeight(*_on_grid(rounded), known, rounded, None if known.gains is None else Rotation(known.gains))


def _table(rows: Floats, spec: WeightSpec, reads: Floats | None, known: Rounding | None) -> QuantizedWeight:
    """Up to half of a table of tokens is a row that all share, and a few of its rows serve half of the lookups."""
    centre = rows.mean(0, dtype=np.float64).astype(np.float32)
    rows = rows - centre
    quantized = replace(_with_searched_scales(rows, Basis(None), spec, known), centre=centre)
    assert quantized.rounding is not None
    frequent = quantized.rounding.frequent if reads is None else _frequent_rows(reads)
    if frequent is None or not spec.format.is_expanded:
        return quantized
    exact = np.rint(rows[frequent] / quantized.grid.scales[frequent])
    quantized.rows[frequent] = exact.clip(-spec.grid.limit, spec.grid.limit)
    return replace(quantized, rounding=replace(quantized.rounding, frequent=frequent))


def _frequent_rows(reads: Floats) -> NDArray[np.int32] | None:
    # The share of lookups that met their row only once is how often new data will meet a new one (Good and Turing).
    if np.count_nonzero(reads == 1) < _LEAST_NEW_SHARE * reads.sum():
        return None
    most_read = np.argsort(-reads, kind="stable")[: min(np.count_nonzero(reads > 1), int(_MOST_FREQUENT * len(reads)))]
    return np.sort(most_read).astype(np.int32) if len(most_read) else None


def _checksum(array: NDArray[Any]) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


def _fits(known: Rounding, blank: Rounded) -> bool:
    """Whether a stored rounding, which may be damaged, can be decoded."""
    shapes = [np.shape(one) for one in (known.offsets, known.picks, known.scales)]  # type: ignore[arg-type]
    if shapes != [blank.codes.shape, blank.picks.shape, blank.scales.shape]:
        return False
    least = 0 if blank.format.expanded else -(2 ** (blank.format.bits - 1))
    has_codes = least <= known.offsets.min() and int(known.offsets.max()) < least + 2**blank.format.bits
    if known.frequent is not None and (
        known.frequent.ndim != 1 or not np.isin(known.frequent, range(len(blank.codes))).all()
    ):
        return False
    return bool(has_codes) and (known.gains is None or _are_gains(known.gains, blank.codes.shape[1]))


def _are_gains(gains: Floats, channels: int) -> bool:
    return gains.shape == (channels,) and bool(np.isfinite(gains).all() and gains.all())


def _on_grid(rounded: Rounded) -> tuple[NDArray[np.int8], Grid]:
    """As the standard quantizers have it: a negative scale becomes a positive one, with the codes mirrored."""
    form, columns = rounded.format, rounded.codes.shape[1]
    if not form.scales_blocks:
        scales = rounded.scales[:, None]
        return rounded.integers(), Grid(scales, np.zeros(scales.shape, np.int8), columns, -127, 127)
    scales, half = rounded.scales[rounded.picks], 2 ** (form.bits - 1)
    grid = Grid(np.abs(scales), (half - (scales < 0)).astype(np.int8), form.block or columns, 0, 2 * half - 1)
    signs = np.where(scales < 0, np.int8(-1), np.int8(1))
    return rounded.codes * grid.spread(signs, columns) + grid.spread(grid.zero_points, columns), grid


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
    weight = replace(weight, grid=replace(weight.grid, scales=scales))
    if weight.rounded is None:
        return replace(weight, rows=np.rint(weight.rows * (old / scales)).astype(np.int8))
    multipliers = np.rint(weight.rounded.picks.view(np.int8) * (old / scales)).astype(np.int8)
    rounded = replace(weight.rounded, scales=scales[:, 0], picks=multipliers.view(np.uint8))
    return replace(weight, rows=rounded.integers(), rounded=rounded)
