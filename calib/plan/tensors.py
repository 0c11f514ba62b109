"""Each tensor's range, equalization and means."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from calib.graph.layers import Layer
from calib.graph.topology import input_layout
from calib.graph.walk import name_of
from calib.numerics.estimators import ESTIMATORS
from calib.numerics.schemes import Range, Scheme
from calib.plan.equalization import NoiseModel, choose_equalization
from calib.plan.masks import without_mask
from calib.plan.model import TensorPlan
from calib.plan.observed import ObservedTensors
from calib.plan.placement import can_absorb_gains, can_emit_gains, pooled_family
from calib.plan.settings import Settings

DEFAULT_METHOD = "cautious"
# Gains are fitted to the samples, so a small predicted saving may be none. A Mul of their own also costs time.
_LEAST_DB_FOR_FOLDED_GAINS, _LEAST_DB_FOR_A_MUL = 1.5, 3.0


class TensorPlanner:
    def __init__(self, observed: ObservedTensors, settings: Settings) -> None:
        self._observed, self._settings, self._topology = observed, settings, observed.topology
        self.method = settings.options.method or DEFAULT_METHOD
        self._known: dict[tuple[ir.Value, str, Scheme], TensorPlan] = {}
        self._noise_models: dict[Layer, NoiseModel] = {}

    def plan(self, value: ir.Value, method: str, scheme: Scheme) -> TensorPlan:
        """Gains depend on no choice of the search's, so that weights are rounded once whichever method it tries."""
        key = value, method, scheme
        if key in self._known:
            return self._known[key]
        if method == self.method:
            found = self._plan(value, self._range(value, method, scheme), scheme)
        else:
            found = replace(self.plan(value, self.method, scheme), range=self._range(value, method, scheme))
        return self._known.setdefault(key, found)

    def noise_model(self, layer: Layer) -> NoiseModel:
        if layer not in self._noise_models:
            self._noise_models[layer] = NoiseModel.of(layer)
        return self._noise_models[layer]

    def _asked_method(self, value: ir.Value) -> str | None:
        neighbours = filter(None, [*self._topology.readers.get(value, []), self._topology.writers.get(value)])
        methods = (self._settings.layers[layer].method for layer in neighbours)
        return next(filter(None, methods), self._settings.options.method)

    def _is_exact(self, value: ir.Value) -> bool:
        """Whoever gives a range, or asks for minmax, gets exactly the parameters of that range."""
        return name_of(value) in self._settings.options.ranges or self._asked_method(value) == "minmax"

    def _range(self, value: ir.Value, method: str, scheme: Scheme) -> Range:
        seen, useful = self._observed.seen(value), self._observed.useful_range(value)
        assert seen is not None
        if self._is_exact(value):
            return Range(*self._settings.options.ranges.get(name_of(value), seen))
        if (
            self._settings.options.integer_only
            and value not in self._topology.readers
            and value not in self._topology.writers
        ):
            return without_mask(value, seen)  # it gets 16 bits, which leave nothing to gain by clipping
        bounded = Range(min(max(seen.low, useful.low), seen.high), max(min(seen.high, useful.high), seen.low))
        bins = self._observed.bins(value).within(bounded)
        return ESTIMATORS[self._asked_method(value) or method](bins, bounded, scheme) if len(bins.counts) else bounded

    def _plan(self, value: ir.Value, span: Range, scheme: Scheme) -> TensorPlan:
        tensor, readers = self._observed.channels(value), self._topology.readers.get(value, [])
        served = [layer for member in pooled_family(value) for layer in self._topology.readers.get(member, [])]
        if tensor is None or tensor.channels is None or not self._observed.has_rows(value):
            return TensorPlan(span)
        means, squares = tensor.means_and_mean_squares()
        equalization = None
        if scheme.bits == 8 and self._may_equalize(value, served):
            lows = np.clip(np.nan_to_num(tensor.channels.lows).astype(np.float64), min(span.low, 0), 0)
            highs = np.clip(np.nan_to_num(tensor.channels.highs).astype(np.float64), 0, max(span.high, 0))
            is_corrected = all(layer.takes_bias for layer in served)
            energies = np.maximum(squares - is_corrected * means**2, 0)
            per_tensor = any(map(self._settings.per_tensor, served))
            is_free = bool(served) and can_emit_gains(self._topology, value)
            least_db = _LEAST_DB_FOR_FOLDED_GAINS if is_free else _LEAST_DB_FOR_A_MUL
            equalization = choose_equalization(
                lows, highs, energies, [*map(self.noise_model, served)], scheme, per_tensor, least_db
            )
        is_wanted = any(layer.takes_bias or self._settings.layers[layer].weight_format.is_blocked for layer in readers)
        wants_means = is_wanted and np.abs(means).max() < np.finfo(np.float16).max
        axis = self._topology.channels[value].axis
        return TensorPlan(span, axis, equalization, means.astype(np.float16) if wants_means else None)

    def _may_equalize(self, value: ir.Value, readers: list[Layer]) -> bool:
        writer = self._topology.writers.get(value)
        # Gains that no weight takes in would be a Mul in float.
        if (
            self._settings.options.integer_only
            or self._is_exact(value)
            or (writer and self._settings.per_tensor(writer))
        ):
            return False
        layout = self._topology.channels[value]
        return all(can_absorb_gains(self._topology, layer) and input_layout(layer) == layout for layer in readers)
