"""Running a graph as a chain of small sessions.

One session that returns every hooked tensor holds them all at once. A chain holds a few, reuses their memory while
it is still in cache, and can be resumed from the middle with one value or one stage replaced.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from calib.graph.files import weight_bytes
from calib.graph.walk import name_of, values_read
from calib.runtime.machine import CPU_PROVIDER, Machine
from calib.runtime.memory import LARGE_BYTES, release_memory, with_shared_arena
from calib.runtime.session import PackedModel, Session, pack, session_options, unpack
from calib.runtime.workers import map_threads

Values = dict[str, Any]

# A stage holds all of its hooked tensors at once. In a large model, that costs more than calling further sessions.
USUAL_HOOKS, _FEW_HOOKS = 8, 2
_NUMPY_TYPES = {"FLOAT", "FLOAT16", "DOUBLE", "BOOL"} | {f"{u}INT{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)}
_CROSSING_TYPES = {f"tensor({name.lower()})": ir.DataType[name] for name in _NUMPY_TYPES}


@dataclass(frozen=True)
class Stage:
    model: ir.Model
    session: Session
    inputs: tuple[str, ...]
    hooks: tuple[str, ...]
    """The hooked tensors that this stage computes."""
    carried: frozenset[str]
    """What later stages read, and the model's outputs so far."""
    provider: str

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster's worker loads a session of its own."""
        return _loaded_stage, (pack(self.model), self.inputs, self.hooks, self.carried, self.provider)

    def run(self, live: Mapping[str, Any], session: Session | None = None) -> Values:
        """`live` and what this stage adds to it. `session` may stand in for the stage's own."""
        feed = {name: live[name] for name in self.inputs if name in live}
        return {**live, **(session or self.session).run(feed)}

    def carry(self, values: Mapping[str, Any]) -> Values:
        return {name: values[name] for name in self.carried if name in values}


def _loaded_stage(packed: PackedModel, inputs: Any, hooks: Any, carried: frozenset[str], provider: str) -> Stage:
    return Stage(model := unpack(packed), stage_session(model, provider), inputs, hooks, carried, provider)


class StagedModel:
    """A topologically sorted model, cut after every `hooks_per_stage` of its hooked top-level tensors.

    `may_cross` can forbid a cut while a given value is live. Without `returns_hooks`, they only place the cuts.
    Methods may be called from several threads.
    """

    def __init__(
        self,
        model: ir.Model,
        hooks: Collection[str],
        *,
        hooks_per_stage: int | None = None,
        returns_hooks: bool = True,
        provider: str = CPU_PROVIDER,
        may_cross: Callable[[ir.Value], bool] = lambda _: True,
    ) -> None:
        self.outputs = [name_of(value) for value in model.graph.outputs]
        release_memory(size := weight_bytes(model))
        count = hooks_per_stage or (_FEW_HOOKS if size >= LARGE_BYTES else USUAL_HOOKS)
        self.stages = list(_Cutter(model, set(hooks), provider, returns_hooks).stages(count, may_cross))

    def steps(self, live: Mapping[str, Any], start: int = 0) -> Iterator[tuple[Stage, Values]]:
        """Each stage from `start` on, with the values that exist right after it. At 0, `live` is the feed."""
        for stage in self.stages[start:]:
            values = stage.run(live)
            yield stage, values
            live = stage.carry(values)
            values.clear()

    def finish(self, live: Mapping[str, Any], start: int = 0) -> Values:
        """The model's outputs, from the values that exist before stage `start`."""
        for stage in self.stages[start:]:
            live = stage.carry(stage.run(live))
        return {name: live[name] for name in self.outputs}


def stages_of(
    model: ir.Model, hooks: Collection[str], hooks_per_stage: int, provider: str = CPU_PROVIDER
) -> Iterator[Stage]:
    """The stages one after another, each loaded only when it is asked for."""
    return _Cutter(model, set(hooks), provider).stages(hooks_per_stage, lambda _: True)


def run_stagewise(model: ir.Model, cuts: Collection[str], feeds: Sequence[Values], machine: Machine) -> list[Values]:
    """The outputs for all feeds, with one stage loaded at a time: for a model that memory holds only about once."""
    states = list(feeds)
    for stage in stages_of(model, cuts, 2, machine.provider):
        states = [stage.carry(values) for values in map_threads(stage.run, states, machine.threads)]
        del stage
    return states


def stage_session(model: ir.Model | PackedModel, provider: str = CPU_PROVIDER) -> Session:
    """A one-thread session that shares its working memory with all others made here."""
    return Session(model, sharing_options(), provider)


def sharing_options(threads: int = 1) -> ort.SessionOptions:
    return with_shared_arena(session_options(threads))


class _Cutter:
    def __init__(self, model: ir.Model, hooks: set[str], provider: str, returns_hooks: bool = True) -> None:
        self._model, self._hooks, self._provider = model, hooks, provider
        self._returned = hooks if returns_hooks else set()
        self._nodes = list(model.graph)
        self._reads = [list(values_read(node)) for node in self._nodes]
        self._last_read = {value: index for index, reads in enumerate(self._reads) for value in reads}
        self._last_read |= dict.fromkeys(model.graph.outputs, len(self._nodes))
        self._types: dict[str, tuple[ir.DataType, ir.Shape | None]] = {}

    def stages(self, hooks_per_stage: int, may_cross: Callable[[ir.Value], bool]) -> Iterator[Stage]:
        live = {value for value in self._model.graph.inputs if value in self._last_read}
        start = hooked = 0
        for index, node in enumerate(self._nodes[:-1]):
            live.difference_update(value for value in self._reads[index] if self._last_read[value] == index)
            live.update(value for value in node.outputs if value in self._last_read)
            fresh = sum(value.name in self._hooks for value in node.outputs)
            hooked += fresh
            if fresh and hooked >= hooks_per_stage and all(map(may_cross, live)):
                hooked = 0
                if stage := self._stage(start, index + 1, live):
                    yield stage
                    start = index + 1
                    del stage
        last = self._stage(start, len(self._nodes), set(self._model.graph.outputs))
        assert last is not None
        yield last

    def _stage(self, start: int, end: int, live: set[ir.Value]) -> Stage | None:
        """The nodes from `start` to `end`, or None if something that is not a plain array would have to leave."""
        is_last = end == len(self._nodes)
        made = [value for node in self._nodes[start:end] for value in node.outputs]
        outputs = [value for value in made if value in live or value.name in self._returned]
        reads = [value for reads in self._reads[start:end] for value in reads]
        if is_last:
            stored = [value for value in self._model.graph.outputs if value.producer() is None]
            outputs = outputs + stored or list(self._model.graph.outputs)
            reads += outputs
        own = set(made)
        part = self._extract(self._nodes[start:end], [v for v in dict.fromkeys(reads) if v not in own], outputs)
        session = stage_session(part, self._provider)
        crossing = {value.name for value in outputs if value in live}
        for output in [] if is_last else session.native.get_outputs():
            if output.type in _CROSSING_TYPES:
                self._types[output.name] = _CROSSING_TYPES[output.type], _channels_only(output.shape)
            elif output.name in crossing:
                return None
        hooks = tuple(name_of(value) for value in made if value.name in self._returned)
        inputs, carried = tuple(map(name_of, part.graph.inputs)), frozenset(map(name_of, live))
        return Stage(part, session, inputs, hooks, carried, self._provider)

    def _extract(self, nodes: list[ir.Node], reads: list[ir.Value], outputs: list[ir.Value]) -> ir.Model:
        view = ir.GraphView(
            [value for value in reads if value.is_graph_input() or not value.is_initializer()],
            outputs,
            nodes=nodes,
            initializers=[value for value in reads if value.is_initializer()],
            opset_imports=self._model.opset_imports,
            name="stage",
        )
        graph = view.clone()
        for value in graph.inputs:
            if value.name in self._types:
                dtype, value.shape = self._types[value.name]
                value.type = ir.TensorType(dtype)
        for value in (value for node in graph for value in node.outputs):
            # A declared shape can be stale, and ONNX Runtime infers its own.
            value.shape = None
        functions = [function.clone() for function in self._model.functions.values()]
        metadata = dict(self._model.metadata_props)
        return ir.Model(graph, ir_version=max(self._model.ir_version, 4), functions=functions, metadata_props=metadata)


def _channels_only(dims: Sequence[object]) -> ir.Shape | None:
    """Fusions need the rank and the channel count. Any other size would only be a way to refuse a valid feed."""
    if not dims:  # a scalar and an unknown rank look alike
        return None
    channel = 1 if len(dims) > 3 else len(dims) - 1
    sizes = [size if axis == channel > 0 and isinstance(size, int) else None for axis, size in enumerate(dims)]
    return ir.Shape(sizes)
