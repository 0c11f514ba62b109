"""Each tensor's range, balance and means."""

import numpy as np
import onnx_ir as ir

from calib.graph.layers import Layer
from calib.graph.walk import name_of
from calib.numerics.estimators import ESTIMATORS
from calib.numerics.schemes import Range, Scheme
from calib.plan.balance import NoiseModel, choose_balance
from calib.plan.evidence import Evidence, useful_range
from calib.plan.model import TensorPlan
from calib.plan.placement import can_absorb_gains
from calib.plan.settings import Settings

# Fewer values than this in a channel say too little of its range and its mean.
_LEAST_ROWS = 48


class TensorPlanner:
    def __init__(self, evidence: Evidence, settings: Settings) -> None:
        self._evidence, self._settings, self._topology = evidence, settings, evidence.topology
        self._known: dict[tuple[ir.Value, str, Scheme], TensorPlan] = {}
        self._noise_models: dict[Layer, NoiseModel] = {}

    def plan(self, value: ir.Value, method: str, scheme: Scheme) -> TensorPlan:
        key = value, method, scheme
        if key not in self._known:
            self._known[key] = self._plan(value, method, scheme)
        return self._known[key]

    def noise_model(self, layer: Layer) -> NoiseModel:
        if layer not in self._noise_models:
            self._noise_models[layer] = NoiseModel.of(layer)
        return self._noise_models[layer]

    def _plan(self, value: ir.Value, method: str, scheme: Scheme) -> TensorPlan:
        evidence, given = self._evidence, self._settings.options.ranges.get(name_of(value))
        readers = self._topology.readers.get(value, [])
        neighbours = [*readers, *filter(None, [self._topology.writers.get(value)])]
        asked = next(filter(None, (self._settings.layers[layer].method for layer in neighbours)), None)
        # Whoever asks for minmax gets exactly the parameters of what was seen.
        exact = given is not None or (asked or self._settings.options.method) == "minmax"
        seen = evidence.seen(value)
        assert seen is not None
        span = Range(*given) if given else seen
        if not exact:
            useful = useful_range(value)
            bounded = Range(min(max(seen.low, useful.low), seen.high), max(min(seen.high, useful.high), seen.low))
            bins = evidence.bins(value).within(bounded)
            span = ESTIMATORS[asked or method](bins, bounded, scheme) if len(bins.counts) else bounded
        tensor = evidence.channels(value)
        if tensor is None or tensor.channels is None:
            return TensorPlan(span)
        if evidence.bins(value).counts.sum() < _LEAST_ROWS * tensor.channels.lows.shape[1]:
            return TensorPlan(span)
        means, squares = tensor.moments()
        balance = None
        if not exact and scheme.bits == 8 and all(can_absorb_gains(self._topology, layer) for layer in readers):
            lows = np.clip(np.nan_to_num(tensor.channels.lows).astype(np.float64), min(span.low, 0), 0)
            highs = np.clip(np.nan_to_num(tensor.channels.highs).astype(np.float64), 0, max(span.high, 0))
            corrected = all(layer.takes_bias for layer in readers)
            energies = np.maximum(squares - corrected * means**2, 0)
            per_tensor = any(self._settings.per_tensor(layer) for layer in readers)
            balance = choose_balance(lows, highs, energies, [*map(self.noise_model, readers)], scheme, per_tensor)
            if any(self._settings.per_tensor(layer) for layer in neighbours[len(readers) :]):
                balance = None  # the writer would need a scale for each channel
        wants_means = any(layer.takes_bias for layer in readers) and np.abs(means).max() < np.finfo(np.float16).max
        return TensorPlan(
            span, self._topology.channels[value].axis, balance, means.astype(np.float16) if wants_means else None
        )
