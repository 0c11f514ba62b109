"""Turning a layer's weights into integers."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.graph.layers import Kind, Layer, Weight
from calib.graph.rows import as_rows, by_column, scale_columns
from calib.graph.walk import name_of
from calib.numerics.compensation import into_bands, round_compensated
from calib.numerics.weights import PAIR_LIMIT, Floats, Grid, chunks, int4_grid, int8_grid
from calib.plan.model import Balance, Form, Rounding
from calib.plan.placement import Placement


@dataclass(frozen=True)
class Recipe:
    """All that a weight's integers depend on."""

    block_size: int | None = None
    """Set for int4."""
    per_tensor: bool = False
    paired: bool = False
    limit: int = 127
    balance: Balance | None = None


@dataclass(frozen=True, eq=False)
class Codes:
    rows: NDArray[np.int8]
    grid: Grid
    drift: Floats | None
    """The mean error that rounding adds to each output channel."""
    rounding: Rounding | None


def takes_unsigned_weights(placement: Placement, layer: Layer) -> bool:
    """Where ONNX Runtime has a uint8 kernel and no int8 one. Products of two uint8 never saturate."""
    if placement.form(layer) is not Form.STATIC:
        return placement.form(layer).is_integer and layer.kind is Kind.CONV
    return layer.kind is Kind.PRODUCT and placement.scheme(layer).lowest == 0


def _can_saturate(placement: Placement, layer: Layer) -> bool:
    return placement.scheme(layer).bits == 8 and not layer.is_depthwise and not takes_unsigned_weights(placement, layer)


def recipe_for(placement: Placement, layer: Layer, weight: Weight) -> Recipe:
    """The same for all the layers that share the weight, so that it is stored once."""
    sharers = [other for other in placement.topology.sharers[weight.source] if placement.form(other) is not Form.FLOAT]
    decided = [placement.plan.layers[other.name] for other in sharers]
    axes = {used.axis for other in sharers for used in other.weights if used.source is weight.source}
    one_layout = len(axes) == 1 and len({other.kind is Kind.CONV for other in sharers}) == 1
    if len(decided) == 1 and decided[0].weights == "int4":
        return Recipe(block_size=decided[0].block_size)
    integer = [other for other in sharers if other in placement.integer_layers]
    at_risk = [other for other in integer if _can_saturate(placement, other)]
    irregular = not one_layout or any(other.kind is Kind.PRODUCT for other in integer)
    per_tensor = irregular or any(one.per_tensor for one in decided)
    # Where the kernel's pairs are not known, half the range is safe for any two.
    if at_risk and (irregular or layer.kind is Kind.CONV_TRANSPOSE):
        return Recipe(per_tensor=per_tensor, limit=PAIR_LIMIT // 2)
    balance = placement.balances.get(layer.inputs[0]) if layer in integer else None
    return Recipe(per_tensor=per_tensor, paired=bool(at_risk), balance=balance)


class Coder:
    """Remembers its results, since a search asks for the same ones again and again.

    With the second `moments` of a layer's inputs it compensates rounding errors. With a plan's `roundings` it repeats
    what was found that way.
    """

    def __init__(
        self, moments: Mapping[str, Floats] | None = None, roundings: Mapping[str, Rounding] | None = None
    ) -> None:
        self._moments, self._roundings = moments or {}, roundings or {}
        self._known: dict[tuple[str, str, Recipe], Codes] = {}

    def codes(self, layer: Layer, weight: Weight, recipe: Recipe, means: NDArray[Any] | None) -> Codes:
        key = layer.name, name_of(weight.source), recipe
        if key not in self._known:
            self._known[key] = self._code(layer, weight, recipe, means)
        return self._known[key]

    def keep_only(self, used: set[Codes]) -> None:
        self._known = {key: codes for key, codes in self._known.items() if codes in used}

    def _code(self, layer: Layer, weight: Weight, recipe: Recipe, means: NDArray[Any] | None) -> Codes:
        rows = as_rows(layer, weight, weight.array)
        gains = None if recipe.balance is None else recipe.balance.gains
        if gains is not None:
            rows = scale_columns(layer, rows, gains)
        if recipe.block_size:
            grid = int4_grid(rows, recipe.block_size)
        else:
            grid = int8_grid(rows, per_tensor=recipe.per_tensor, paired=recipe.paired, limit=recipe.limit)
        codes = grid.nearest(rows)
        rounding = self._rounding(layer, rows, grid, gains, codes)
        if rounding is not None:
            codes = codes + rounding.offsets
        if means is None:
            return Codes(codes, grid, None, rounding)
        inputs = by_column(layer, means.astype(np.float32) / (1 if gains is None else gains))
        return Codes(codes, grid, _drift(rows, grid, codes, inputs), rounding)

    def _rounding(
        self, layer: Layer, rows: Floats, grid: Grid, gains: Floats | None, nearest: NDArray[np.int8]
    ) -> Rounding | None:
        known, moments = self._roundings.get(layer.name), self._moments.get(layer.name)
        if known is None and moments is None:
            return None
        checksum = zlib.crc32(np.ascontiguousarray(nearest).data)
        if moments is None:
            return known if known and known.checksum == checksum and known.offsets.shape == rows.shape else None
        if gains is not None:
            banded = into_bands(by_column(layer, gains), moments.shape[1], fill=1)
            moments = moments / banded / banded.transpose(0, 2, 1)
        return Rounding(round_compensated(rows, grid, moments) - nearest, checksum)


def _drift(rows: Floats, grid: Grid, codes: NDArray[np.int8], inputs: Floats) -> Floats:
    groups = np.arange(len(rows)) // (len(rows) // len(inputs))
    drift = np.empty(len(rows), np.float32)
    for part in chunks(rows):
        errors = grid.decode(codes, part)
        errors -= rows[part]
        errors *= inputs if len(inputs) == 1 else inputs[groups[part]]
        drift[part] = errors.sum(1)
    return drift


def widened(codes: Codes, least_scales: Floats) -> Codes:
    """The same weights on a grid that is no finer than `least_scales`, row by row."""
    old = codes.grid.scales
    if (old[:, 0] >= least_scales).all():
        return codes
    # At least doubling a scale keeps every pair inside its limit, however it rounds.
    scales = np.where(old < least_scales[:, None], np.maximum(least_scales[:, None], 2 * old), old)
    return replace(
        codes, rows=np.rint(codes.rows * (old / scales)).astype(np.int8), grid=replace(codes.grid, scales=scales)
    )
