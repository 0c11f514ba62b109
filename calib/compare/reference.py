"""The user's float model, as the one reference for the search and the gate."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.compare.runner import Runner, detached
from calib.data.dataset import Dataset, Sample
from calib.data.signature import fed_inputs, tensor_spec
from calib.errors import InputError
from calib.graph.edit import Editor
from calib.graph.flow import downstream, duration_rounding, holds_layers, multiplies
from calib.graph.walk import name_of, stored
from calib.objective.expected import Expected
from calib.prepare.constants import fold_constants
from calib.prepare.durations import DURATIONS_INPUT, DURATIONS_OUTPUT
from calib.prepare.noise import all_seeded, random_nodes, seeded, with_pinned_noise
from calib.prepare.normalize import normalize
from calib.runtime.session import pack
from calib.runtime.workers import map_threads

# The samples and the float model's outputs for them are the only data that a measurement holds.
_HELD_BYTES = 96 << 20
_LEAST_HELD = 4


@dataclass(frozen=True)
class Reference:
    runner: Runner
    noise_names: tuple[str, ...]
    """Its random nodes, whose noise is pinned."""
    batched_inputs: tuple[str, ...]
    """The inputs whose first axis is open."""
    weightless: Runner | None = None
    bypassed: tuple[str, ...] = ()
    """The outputs that an input reaches past every layer."""
    forces_durations: bool = False
    """Whether other models are given the durations that this one predicts."""

    @classmethod
    def of(cls, runner: Runner, model: ir.Model) -> "Reference":
        """`runner` runs the file that `model` was read from."""
        specs = filter(None, map(tensor_spec, fed_inputs(model)))
        batched = tuple(spec.name for spec in specs if spec.shape != () and spec.fixed(0) is None)
        names, bypassed = tuple(map(name_of, random_nodes(model))), () if runner.frugal else _bypassed(model)
        forces = duration_rounding(model) is not None
        if names or forces:
            model = with_pinned_noise(runner.shown_path, model, names, with_durations=forces)
            runner = replace(runner, source=pack(model), is_pinned=True)
        weightless = replace(runner, source=pack(_without_weights(model))) if bypassed else None
        return cls(runner, names, batched, weightless, bypassed, forces)

    def matched(self, runner: Runner, model: ir.Model) -> Runner:
        """A runner of another model that draws the same noise as this one."""
        if not (random_nodes(model) or self.forces_durations):
            return runner
        return replace(runner, source=pack(self.pinned(runner.shown_path, model)), is_pinned=True)

    def pinned(self, path: Path, model: ir.Model) -> ir.Model:
        if not (random_nodes(model) or self.forces_durations):
            return model
        return with_pinned_noise(path, model, self.noise_names, with_durations=self.forces_durations)

    def pinned_samples(self, samples: Dataset) -> Dataset:
        """With this model's noise and durations in each feed."""
        if self.forces_durations:
            return replace(samples, read=lambda index: (sample := samples.read(index)) and self(sample).sample)
        return all_seeded(samples) if self.noise_names else samples

    def __call__(self, sample: Sample) -> Expected:
        bypass = {}
        with suppress(InputError):  # without its weights, a model may well make no sense
            bypass = self.weightless(sample) if self.weightless else {}
        kept = {name: bypass[name] for name in self.bypassed if name in bypass}
        outputs = detached(self.runner(sample))
        if self.forces_durations:
            durations = np.nan_to_num(outputs[DURATIONS_OUTPUT][1]).astype(np.int64)
            sample = replace(sample, feed=seeded(sample).feed | {DURATIONS_INPUT: durations})
        return Expected(sample, outputs, detached(kept))

    def hold(self, samples: Dataset, positions: Sequence[int], threads: int) -> dict[int, Expected]:
        """For the first of these positions, as many as fit in memory."""
        held: dict[int, Expected] = {}
        size = 0

        def read(position: int) -> Expected | None:
            return self(sample) if (sample := samples.read(position)) else None

        for position, expected in zip(positions, map_threads(read, positions, threads), strict=True):
            if expected is not None:
                size += expected.nbytes
                if size > _HELD_BYTES and len(held) >= _LEAST_HELD:
                    break
                held[position] = expected
        return held

    def close(self) -> None:
        self.runner.close()
        if self.weightless:
            self.weightless.close()


def _bypassed(model: ir.Model) -> tuple[str, ...]:
    graph = model.graph
    if any(node.op_type == "Loop" for node in graph.all_nodes()):
        return ()  # without its weights, it might never end
    signals = [
        v for v in fed_inputs(model) if v.dtype and (v.dtype.is_floating_point() or v.dtype == ir.DataType.UINT8)
    ]
    signals += [node.outputs[0] for node in random_nodes(model)]
    passed = downstream(signals, lambda node: not holds_layers(node) and node.op_identifier() not in model.functions)
    computed = downstream(value for node in graph if holds_layers(node) for value in node.outputs)
    return tuple(name_of(value) for value in graph.outputs if value in passed and value in computed)


def _without_weights(model: ir.Model) -> ir.Model:
    model.graph.sort()
    emptied = model.clone()
    normalize(emptied)
    fold_constants(Editor(emptied))
    for node in emptied.graph.all_nodes():
        for value in node.inputs if multiplies(node.op_type) else ():
            if value is not None and (tensor := stored(value)) is not None and len(tensor.shape) > 1:
                value.const_value = ir.Tensor(np.zeros(tensor.shape.numpy(), tensor.dtype.numpy()), name=value.name)
    return emptied
