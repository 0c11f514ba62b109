"""The encoder and the decoder as one ordinary model, which the usual stages can measure and plan.

Its decoder reads all of the float model's text at once. Attention only looks back, so each layer sees the very values
that it would see in the first step and in every cached one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.data.dataset import Sample
from calib.decoding.interface import BRANCH
from calib.errors import InputError
from calib.families.encoder_decoder.graphs import EXPORT
from calib.families.encoder_decoder.parts import Parts
from calib.families.encoder_decoder.system import System, Wiring
from calib.graph.branches import keep_branch
from calib.graph.edit import Editor, Names, tidy
from calib.graph.files import load_model
from calib.graph.flow import downstream
from calib.graph.types import infer_types
from calib.graph.walk import all_values, name_of
from calib.numerics.weights import Floats
from calib.prepare.normalize import forget_inner_shapes, normalize
from calib.prepare.prepared import Prepared, at_opset
from calib.runtime.session import RuntimeRefusal, Session, session_options

RIVALS, SCORES = "rival_tokens", "rival_scores"
"""An input with the float model's likeliest tokens at each step, and the one output: the logits of those tokens."""
CLASH_PREFIX = "decoder/"
"""Of a name in the decoder that the encoder has too."""
# Noise that lifts a less likely token than these to the top is far past any aim.
_RIVALS = 8
# An error's share of the spread of the scores: above what half precision changes, and far below a wrong mask.
_SAME_SCORES = 0.02


@dataclass(frozen=True)
class ForcedTokens:
    """What the float model wrote for one sample."""

    read: list[int]
    """The prompt, and all tokens but the last."""
    rivals: NDArray[np.int64]
    scores: Floats
    """Like `rivals`, a row for each step, with the winner first."""


def force_tokens(system: System, sample: Sample) -> ForcedTokens:
    rivals, scores, read = [], [], list[int]()
    for step in system.valid_steps(sample):
        likeliest = np.argpartition(-step.scores, min(_RIVALS, len(step.scores) - 1))[:_RIVALS]
        likeliest = np.where(np.isfinite(step.scores[likeliest]), likeliest, step.scores.argmax())
        rivals.append(likeliest[np.argsort(-step.scores[likeliest], kind="stable")])
        scores.append(step.scores[rivals[-1]])
        read = step.read
    return ForcedTokens(read, np.array(rivals, np.int64), np.array(scores))


@dataclass(frozen=True)
class JoinedGraph:
    model: ir.Model
    """The encoder's nodes and tensors keep their names in it. It gives the logits of all steps."""
    decoder_nodes: frozenset[str]
    wiring: Wiring
    inputs: Mapping[str, str]
    """The names here of the decoder's own inputs."""

    def fed(self, sample: Sample, read: list[int]) -> Sample:
        interface = self.wiring.interface
        own = interface.feed(np.array([read])) | interface.blank_caches()
        return Sample(sample.name, sample.feed | {joined: own[name] for name, joined in self.inputs.items()})

    @property
    def stepped(self) -> set[str]:
        """The decoder's nodes that follow from its tokens, and so really run once for each."""
        tokens = (value for value in self.model.graph.inputs if value.name in self.inputs.values())
        return {name_of(node) for value in downstream(tokens) for node in value.consumers()}


@dataclass(frozen=True)
class Joined(JoinedGraph):
    """For the search. It gives only the logits of each step's rivals."""

    prepared: Prepared

    def sample(self, sample: Sample, forced: ForcedTokens) -> Sample:
        return Sample(sample.name, self.fed(sample, forced.read).feed | {RIVALS: forced.rivals[None]})

    def check(self, sample: Sample, forced: ForcedTokens) -> None:
        """Refuse a decoder that gives other logits for a whole text than it gave step by step."""
        path, options = self.prepared.path, session_options(optimize=False)
        options.add_session_config_entry("session.disable_prepacking", "1")
        try:
            scores = Session(self.prepared.model, options).run(self.sample(sample, forced).feed)[SCORES][0]
        except RuntimeRefusal as refusal:
            raise InputError(path, f"its decoder cannot read several tokens at once ({refusal})", EXPORT) from refusal
        spread = np.linalg.norm(forced.scores - forced.scores.mean(1, keepdims=True))
        if not np.linalg.norm(scores - forced.scores) <= _SAME_SCORES * spread:
            raise InputError(path, "its decoder gives other logits with its cache than without it", EXPORT)


def join(parts: Parts, wiring: Wiring) -> Joined:
    """`wiring` is that of the first step."""
    graph = _join_graphs(parts.encoder.model.clone(), parts.first.model.clone(), wiring)
    _keep_rivals(graph.model)
    forget_inner_shapes(graph.model)
    infer_types(graph.model)
    return Joined(**vars(graph), prepared=replace(parts.first, path=parts.first.path.parent, model=graph.model))


def join_files(system: System) -> JoinedGraph:
    """The graphs as they are in a system's files, float or quantized."""
    models = []
    for source in (system.encoder.source, system.decoders[0].source):
        assert isinstance(source, Path)
        models.append(model := load_model(source))
        model.graph.sort()
        normalize(model)
        keep_branch(model, BRANCH, taken=False)
    opset = max(model.opset_imports.get("", 0) for model in models)
    encoder, decoder = (at_opset(system.encoder.shown_path, model, opset) for model in models)
    graph = _join_graphs(encoder, decoder, system.wirings[0])
    forget_inner_shapes(graph.model)
    return graph


def _join_graphs(encoder: ir.Model, decoder: ir.Model, wiring: Wiring) -> JoinedGraph:
    """Both are used up."""
    ports = {name_of(value): value for value in (*encoder.graph.inputs, *encoder.graph.outputs)}
    logits = next(value for value in decoder.graph.outputs if value.name == wiring.interface.logits)
    decoder.graph.outputs[:] = [logits]
    tidy(decoder)
    own = {name_of(v): v for v in decoder.graph.inputs if v.uses() and v.name not in wiring.from_encoder}
    for value in decoder.graph.inputs:
        if value.name in wiring.from_encoder:
            value.replace_all_uses_with(ports[wiring.from_encoder[name_of(value)]])
    _rename_clashes(encoder, decoder)
    view = ir.GraphView(
        [*encoder.graph.inputs, *own.values()],
        [logits],
        nodes=[*encoder.graph, *decoder.graph],
        initializers=[*encoder.graph.initializers.values(), *decoder.graph.initializers.values()],
        opset_imports=encoder.opset_imports | decoder.opset_imports,
        name="joined",
    )
    model = ir.Model(view.clone(), ir_version=max(encoder.ir_version, decoder.ir_version))
    # Two graphs may have one name for two sizes, which ONNX Runtime would then take to be equal.
    for value in model.graph.inputs[len(encoder.graph.inputs) :]:
        value.shape = value.shape and ir.Shape([size if isinstance(size, int) else None for size in value.shape])
    inputs = {name: name_of(value) for name, value in own.items()}
    return JoinedGraph(model, frozenset(map(name_of, decoder.graph.all_nodes())), wiring, inputs)


def _rename_clashes(encoder: ir.Model, decoder: ir.Model) -> None:
    taken = {*map(name_of, all_values(encoder)), *map(name_of, encoder.graph.all_nodes())} - {""}
    items: list[ir.Value | ir.Node] = [*all_values(decoder), *decoder.graph.all_nodes()]
    names = Names([*taken, *map(name_of, items)])
    for item in items:
        if item.name in taken:
            item.name = names.fresh(f"{CLASH_PREFIX}{item.name}")


def _keep_rivals(model: ir.Model) -> None:
    """All logits of a few texts would fill memory."""
    graph, editor = model.graph, Editor(model)
    rivals = ir.val(RIVALS, ir.DataType.INT64, [1, "steps", "rivals"])
    graph.inputs.append(rivals)
    steps = editor.op(graph, "Gather", editor.op(graph, "Shape", rivals), editor.constant("axis", np.array([1])))
    end, axis = (editor.constant("bound", np.array([bound], np.int64)) for bound in (2**31, 1))
    written = editor.op(graph, "Slice", graph.outputs[0], editor.op(graph, "Neg", steps), end, axis)
    scores = editor.op(graph, "GatherElements", editor.op(graph, "Cast", written, to=ir.DataType.FLOAT), rivals, axis=2)
    scores.name, scores.type = SCORES, ir.TensorType(ir.DataType.FLOAT)
    graph.outputs[:] = [scores]
