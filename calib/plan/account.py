"""A plan and its statistics, as the report shows them."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.graph.walk import name_of
from calib.numerics.rounding import Format
from calib.numerics.schemes import SCHEMES, Scheme
from calib.plan.model import Plan
from calib.plan.observed import ObservedTensors
from calib.plan.placement import Placement
from calib.record import BatchParameters, LayerRecord, QuantizationRecord, TensorRecord

_HISTOGRAM_BINS = 64
# These keep a report to a few megabytes.
_MOST_BATCHES, _MOST_ENTRIES = 256, 64_000


def account(observed: ObservedTensors, plan: Plan, failure: str | None, notes: list[str]) -> QuantizationRecord:
    placement, statistics = Placement(observed.topology, plan), observed.statistics
    quantized = placement.quantized()
    values = [
        v for v in observed.tensors if name_of(v) in plan.tensors and (v in quantized or v in observed.topology.readers)
    ]
    count = len(statistics.batches)
    shown = min(count, _MOST_BATCHES, max(2, _MOST_ENTRIES // max(len(values), 1)))
    listed = np.union1d(np.arange(shown) * count // shown, np.flatnonzero(observed.outliers)[:shown])
    columns = {name: column for column, name in enumerate(statistics.tensors)}
    tensors = tuple(
        _tensor(
            observed,
            placement,
            value,
            quantized.get(value),
            statistics.batch_ranges[:, columns[observed.key(value)]],
            listed,
        )
        for value in values
    )
    layers = tuple(
        LayerRecord(layer.name, layer.node.op_type, decided.form.value, decided.reason)
        for layer in observed.topology.layers
        if (decided := plan.layers.get(layer.name))
    )
    return QuantizationRecord(
        layers=layers,
        tensors=tensors,
        calibration_samples=statistics.sample_count,
        batch_count=count,
        batch_names={index: statistics.batches[index].name for index in listed.tolist()},
        outliers=tuple(statistics.batches[index].name for index in np.flatnonzero(observed.outliers).tolist()),
        method=plan.method,
        failure=failure,
        notes=(*notes, *_widths(placement)),
    )


def _widths(placement: Placement) -> Iterator[str]:
    """What share of the weights has each format, if any has under 8 bits."""
    counts: Counter[tuple[int, str]] = Counter()
    for layer in placement.topology.layers:
        words = 32, "in float"
        if placement.has_integer_weights(layer):
            decided = placement.plan.layers[layer.name]
            words = decided.weight_format.bits, f"at {Format.of(decided.weight_format, decided.block_size)}"
        counts[words] += sum(one.size // len(placement.topology.sharers[one.source]) for one in layer.weights)
    if any(bits < 8 for bits, _ in +counts):
        shares = ((count / counts.total(), words) for (_, words), count in sorted(counts.items()))
        yield f"Weights: {', '.join(f'{share:.0%} {words}' for share, words in shares if round(100 * share))}."


def batch_parameters(ranges: NDArray[np.float32], scheme: Scheme, listed: NDArray[np.int64]) -> BatchParameters:
    """For those of the listed batches in which the tensor had a finite value."""
    listed = listed[~np.isnan(ranges[listed, 0])]
    lows, highs = ranges[listed].T
    scales, zero_points = scheme.encode(lows, highs)
    return BatchParameters(*(tuple(column.tolist()) for column in (listed, lows, highs, scales, zero_points)))


def _tensor(
    observed: ObservedTensors,
    placement: Placement,
    value: ir.Value,
    used: Scheme | None,
    ranges: NDArray[np.float32],
    listed: NDArray[np.int64],
) -> TensorRecord:
    plan, bins, seen = placement.plan, observed.bins(value), observed.seen(value)
    assert seen is not None
    scheme, equalized = used or SCHEMES[plan.scheme], value in placement.equalizations
    span = plan.tensors[name_of(placement.source(value))].range
    parameters = scheme.parameters(span) if equalized else placement.parameters(value, scheme)
    low, high = parameters.representable
    under, inside = bins.below(np.array([low - parameters.scale / 2, high + parameters.scale / 2]))
    ordinary = ranges[~observed.outliers & (np.abs(ranges).max(1) > 0)]
    scales = scheme.encode(*ordinary.T)[0].astype(np.float64) if len(ordinary) else np.array([parameters.scale])
    return TensorRecord(
        name=name_of(value),
        quantized=used is not None,
        dtype=scheme.dtype.name,
        scale=parameters.scale,
        zero_point=parameters.zero_point,
        range=(span.low, span.high),
        observed=(seen.low, seen.high),
        balanced=equalized,
        clipped_share=max(0.0, float(1 - (inside - under) / bins.counts.sum())) if len(bins.counts) else 0.0,
        histogram=tuple(bins.linear(seen, _HISTOGRAM_BINS).tolist()),
        batches=batch_parameters(ranges, scheme, listed),
        scale_spread=float(scales.max() / scales.min()),
        static_cost_db=float(10 * np.log10(parameters.scale**2 / np.mean(scales**2))),
    )
