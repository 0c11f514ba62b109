"""Following a sample through both models, layer by layer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.compare.encodings import MOVERS, count_clipped, count_saturated, dequantize, quantize, written_encoding
from calib.compare.layers.matching import Match, Probe
from calib.compare.results import IntegerEncoding
from calib.graph.walk import input_of, name_of, values_read
from calib.objective.difference import set_aside_non_finite
from calib.objective.intervals import decibels
from calib.runtime.stages import StagedModel, Values

Array = NDArray[Any]
Real = Callable[[Values], Values]
"""Turns a model's quantized outputs into real values."""

# Four times the noise is no chance, and a sound 8-bit layer keeps over 25 dB of its own result.
_TELLING_DB, _SOUND_DB = 6.0, 25.0
_VALUES_TO_FIT = 8


@dataclass
class Energies:
    """Sums over samples for one probe."""

    signal: float = 0.0
    accumulated_error: float = 0.0
    own_error: float = 0.0
    clipped: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each tensor that the layer reads or writes: the values clipped, and all values."""

    @property
    def own_sqnr(self) -> float:
        return decibels(self.signal, self.own_error)

    @property
    def accumulated_sqnr(self) -> float:
        return decibels(self.signal, self.accumulated_error)

    def __add__(self, other: "Energies") -> "Energies":
        counts = dict(self.clipped)
        for name, (clipped, total) in other.clipped.items():
            before = counts.get(name, (0, 0))
            counts[name] = before[0] + clipped, before[1] + total
        errors = self.accumulated_error + other.accumulated_error, self.own_error + other.own_error
        return Energies(self.signal + other.signal, *errors, counts)


@dataclass(frozen=True)
class TraceStep:
    """The state at one probe."""

    index: int
    energies: Energies
    resume: Callable[[], Values] | None
    """Gives the float model's outputs with this layer's own error, and no other, added."""
    held_bytes: int
    """What keeping `resume` keeps alive."""


class Tracer:
    """Four runs go side by side, so that only the tensors in use are alive.

    Two are the models as they are. In the other two every probed result is put back to its float value, as far as
    its encoding can hold it. Both then see the same healthy inputs at each layer, so their difference is that layer's.
    """

    def __init__(self, reference: ir.Model, candidate: ir.Model, matches: Sequence[Match], provider: str) -> None:
        self._probes = [match.probe for match in matches if match.probe]
        self._channel_axes = [1 if "Conv" in match.node.op_type else -1 for match in matches if match.probe]
        self.rescaled = {index for index, probe in enumerate(self._probes) if probe.renamed}
        """Probes whose channels are fitted to the float ones. Their error also counts in the next layer's."""
        self._watched = [_quantized_tensors(match) for match in matches if match.probe]
        self._rounded_inputs = {
            name_of(node.outputs[0]): name_of(value)
            for value in candidate.graph.inputs
            for node, position in value.uses()
            if node.op_type == "QuantizeLinear" and position == 0
        }
        hooks = {name_of(probe.got) for probe in self._probes}.union(*self._watched)
        _keep_groups_together(candidate.graph, [probe.got for probe in self._probes])
        self._reference = StagedModel(
            reference, {name_of(probe.wanted) for probe in self._probes}, hooks_per_stage=1, provider=provider
        )
        self._candidate = StagedModel(
            candidate, hooks, hooks_per_stage=1, provider=provider, may_cross=_not_dequantized
        )

    def float_outputs(self, feed: Mapping[str, Any]) -> tuple[Values, list[int]]:
        """The outputs, and the number of values at each probe."""
        run = _Run(self._reference, feed)
        sizes = [np.size(run.advance_to(name_of(probe.wanted))) for probe in self._probes]
        return run.outputs(), sizes

    def find_rescaled(self, found: Mapping[int, Energies]) -> bool:
        """Look for tensors that were rescaled under their old name. True if there were any.

        The sign is a later layer that does worse on such a tensor's float value than on the quantized model's own.
        """
        places = {self._probes[index].wanted: index for index in found.keys() - self.rescaled}
        impostors = {
            source
            for value, index in places.items()
            if found[index].own_sqnr < min(found[index].accumulated_sqnr - _TELLING_DB, _SOUND_DB)
            for source in _sources(value, places)
            if found[source].accumulated_sqnr < found[index].accumulated_sqnr - _TELLING_DB
        }
        self.rescaled |= impostors
        return bool(impostors)

    def steps(self, feed: Mapping[str, Any], quantized_feed: Mapping[str, Any]) -> Iterator[TraceStep]:
        clean, forced = _Run(self._reference, feed), _Run(self._candidate, quantized_feed)
        rounded = _Run(self._reference, feed) if any(probe.encoding for probe in self._probes) else clean
        drifting = _Run(self._candidate, quantized_feed)
        for index, (probe, watched) in enumerate(zip(self._probes, self._watched, strict=True)):
            wanted_name, got_name = name_of(probe.wanted), name_of(probe.got)
            wanted, expected = clean.advance_to(wanted_name), rounded.advance_to(wanted_name)
            raw, drifted = forced.advance_to(got_name, watched), drifting.advance_to(got_name)
            if not _comparable(probe, wanted, expected, raw, drifted):
                continue
            got, drifted = (dequantize(x, probe.encoding) if probe.encoding else x for x in (raw, drifted))
            if index in self.rescaled:
                axis = self._channel_axes[index]
                if wanted.ndim < 2 or wanted.size < _VALUES_TO_FIT * wanted.shape[axis]:
                    continue
                got, drifted = _fitted(got, expected, axis), _fitted(drifted, wanted, axis)
            elif probe.encoding:
                forced.clipped[got_name] = count_clipped(wanted, probe.encoding), wanted.size
            for name in watched.keys() & self._rounded_inputs.keys():
                real = quantized_feed[self._rounded_inputs[name]]
                forced.clipped[name] = count_clipped(real, watched[name]), real.size
            counts = {name: forced.clipped[name] for name in watched if name in forced.clipped}
            energies = Energies(*_energies(wanted, drifted), _energies(expected, got)[1], counts)
            if index in self.rescaled:
                yield TraceStep(index, energies, None, 0)
                continue
            yield TraceStep(
                index, energies, clean.resumer(wanted_name, got, expected), clean.live_bytes() + 2 * got.nbytes
            )
            if probe.encoding:
                integers = quantize(wanted, probe.encoding)
                forced.replace(got_name, integers)
                rounded.replace(wanted_name, dequantize(integers, probe.encoding).astype(wanted.dtype, copy=False))
            else:
                forced.replace(got_name, wanted.astype(raw.dtype, copy=False))
                rounded.replace(wanted_name, wanted)

    def with_each_in_float(
        self, suspects: Mapping[int, bool], feed: Mapping[str, Any], quantized_feed: Mapping[str, Any], real: Real
    ) -> tuple[Values, dict[int, Values]]:
        """The quantized model's outputs, and those that it gives when one suspect at a time is computed in float.

        The float model follows on the quantized one's results. Each suspect says whether its result is still rounded.
        """
        drifting, following, found = _Run(self._candidate, quantized_feed), _Run(self._reference, feed), {}
        for index, probe in enumerate(self._probes[: max(suspects) + 1]):
            wanted_name, got_name = name_of(probe.wanted), name_of(probe.got)
            exact, raw = following.advance_to(wanted_name), drifting.advance_to(got_name)
            if index in self.rescaled or not _comparable(probe, exact, raw):
                continue
            if index in suspects:
                mended = quantize(exact, probe.encoding) if probe.encoding else exact.astype(raw.dtype)
                found[index] = real(drifting.outputs_with(got_name, mended))
                if probe.encoding and not suspects[index]:
                    # The rest of the quantized model takes only integers, so the float one shows what rounding adds.
                    rounded = dequantize(mended, probe.encoding).astype(exact.dtype)
                    ends = (following.outputs_with(wanted_name, value) for value in (rounded, exact))
                    found[index] = _moved(found[index], *ends)
            drifted = dequantize(raw, probe.encoding) if probe.encoding else raw
            following.replace(wanted_name, drifted.astype(exact.dtype, copy=False))
        return real(drifting.outputs()), found


class _Run:
    """One pass through a staged model, which stops wherever it is asked to."""

    def __init__(self, model: StagedModel, feed: Mapping[str, Any]) -> None:
        self._model, self._values, self._done = model, dict(feed), 0
        self._stage_of = {name: index for index, stage in enumerate(model.stages) for name in stage.hooks}
        self.clipped: dict[str, tuple[int, int]] = {}

    def advance_to(self, name: str, watched: Mapping[str, IntegerEncoding] | None = None) -> Any:
        """The tensor, or None if the run is already past it."""
        while self._done <= self._stage_of.get(name, -1):
            stage = self._model.stages[self._done]
            self._values = stage.run(self._live())
            self._done += 1
            for hook in stage.hooks:
                if watched and hook in watched:
                    self.clipped[hook] = count_saturated(self._values[hook], watched[hook]), self._values[hook].size
        return self._values.get(name)

    def replace(self, name: str, value: Array) -> None:
        self._values[name] = value

    def outputs(self) -> Values:
        return self._model.finish(self._live(), self._done)

    def outputs_with(self, name: str, value: Array) -> Values:
        return self._model.finish({**self._live(), name: value}, self._done)

    def resumer(self, name: str, got: Array, expected: Array) -> Callable[[], Values] | None:
        live, done = self._live(), self._done
        if name not in live:
            return None

        def resume() -> Values:
            with np.errstate(invalid="ignore", over="ignore"):
                error = np.where(np.isfinite(expected), got - expected, 0)
                return self._model.finish({**live, name: np.asarray(live[name] + error, live[name].dtype)}, done)

        return resume

    def live_bytes(self) -> int:
        return sum(getattr(value, "nbytes", 0) for value in self._live().values())

    def _live(self) -> Values:
        return self._model.stages[self._done - 1].carry(self._values) if self._done else self._values


def _moved(outputs: Values, start: Values, end: Values) -> Values:
    """By as much as `end` is from `start`. Outputs that are not real numbers of one shape cannot be added."""
    alike = [name for name in outputs.keys() & start.keys() if np.asarray(outputs[name]).dtype.kind == "f"]
    if any(len({np.shape(one[name]) for one in (outputs, start, end)}) > 1 for name in alike):
        return outputs
    with np.errstate(invalid="ignore", over="ignore"):
        return {**outputs, **{name: outputs[name] + np.nan_to_num(end[name] - start[name]) for name in alike}}


def _sources(value: ir.Value, places: Mapping[ir.Value, int]) -> Iterator[int]:
    """The nearest probes upstream."""
    pending, seen = [value], {value}
    while pending:
        node = pending.pop().producer()
        for source in {*values_read(node)} - seen if node else ():
            seen.add(source)
            if source in places:
                yield places[source]
            else:
                pending.append(source)


def _fitted(got: Array, wanted: Array, axis: int) -> Array:
    """`got`, with each channel at the gain that brings it nearest to `wanted`."""
    others, real = tuple(set(range(got.ndim)) - {axis % got.ndim}), got.astype(np.float32, copy=False)
    with np.errstate(all="ignore"):
        gains = np.sum(real * wanted, others, keepdims=True) / np.sum(real * real, others, keepdims=True)
        return np.asarray(real * np.nan_to_num(gains))


def _comparable(probe: Probe, wanted: Any, *others: Any) -> bool:
    """A name can survive in a quantized graph with another meaning."""
    if not all(isinstance(array, np.ndarray) and array.shape == np.shape(wanted) for array in (wanted, *others)):
        return False
    return bool(wanted.size and wanted.dtype.kind == "f" and (others[-1].dtype.kind == "f") == (probe.encoding is None))


def _energies(wanted: Array, got: Array) -> tuple[float, float]:
    def sums(wanted: Array, got: Array, dtype: type) -> tuple[float, float]:
        signal: Array = wanted.astype(dtype, copy=False).ravel()
        error = signal - got.ravel()
        return float(np.einsum("i,i", signal, signal)), float(np.einsum("i,i", error, error))

    with np.errstate(invalid="ignore", over="ignore"):
        quick = sums(wanted, got, np.float32)
        if np.isfinite(quick).all():
            return quick
        # What the float model left undefined is dropped later, so anything may stand in its place.
        spoiled = bool(np.any(np.isfinite(wanted) & ~np.isfinite(got)))
        signal, error = sums(*set_aside_non_finite(wanted, got)[:2], np.float64)
    return signal, (np.inf if spoiled else error)


def _quantized_tensors(match: Match) -> dict[str, IntegerEncoding]:
    """The activations that a layer reads or writes with fixed parameters."""
    assert match.probe is not None
    found = {name_of(match.probe.got): match.probe.encoding} if match.probe.encoding else {}
    for value in match.twin.inputs if match.twin else ():
        while value and (node := value.producer()) and node.op_type in MOVERS | {"DequantizeLinear"}:
            value = input_of(node, 0)
        node = value.producer() if value else None
        is_activation = node is not None and node.op_type == "QuantizeLinear" and not _reads_constant(node)
        if value and is_activation and (encoding := written_encoding(value)):
            found[name_of(value)] = encoding
    return found


def _reads_constant(node: ir.Node) -> bool:
    source = input_of(node, 0)
    return source is not None and source.is_initializer()


def _not_dequantized(value: ir.Value) -> bool:
    node = value.producer()
    return node is None or node.op_type != "DequantizeLinear" or value.is_graph_output() or not value.uses()


def _keep_groups_together(graph: ir.Graph, results: Sequence[ir.Value]) -> None:
    """Reorder so that no cut parts a layer from its DequantizeLinear, which would swap its integer kernel for float."""
    for node in [node for node in graph if node.op_type == "DequantizeLinear"]:
        shared = node.outputs[0]
        uses = [use for use in shared.uses() if use.node.graph is graph]
        for count, (reader, position) in enumerate(uses if shared.is_graph_output() else uses[1:]):
            copy = ir.Node(node.domain, node.op_type, node.inputs, node.attributes.values())
            copy.outputs[0].name = f"{shared.name} (reader {count})"
            graph.insert_after(node, copy)
            reader.replace_input_with(position, copy.outputs[0])
    ordered: dict[ir.Node, None] = {}
    for last in [*(value.producer() for value in results), *graph]:
        pending = [last] if last else []
        while pending:
            node = pending[-1]
            sources = (value.producer() for value in values_read(node)) if node not in ordered else ()
            if waiting := [source for source in sources if source and source not in ordered]:
                pending += reversed(waiting)
            else:
                ordered[pending.pop()] = None
    graph.extend(ordered)
