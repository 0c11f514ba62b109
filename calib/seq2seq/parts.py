"""The graphs in normal form, with a merged decoder taken apart: an encoder, a first step and a cached step."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.graph.branches import keep_branch
from calib.graph.edit import Editor, tidy
from calib.graph.layers import Kind, find_layers
from calib.graph.walk import graph_of, name_of
from calib.language.interface import BRANCH
from calib.prepare.normalize import normalize
from calib.prepare.prepared import Prepared, at_opset, prepare
from calib.seq2seq.graphs import Graphs


@dataclass(frozen=True)
class Parts:
    encoder: Prepared
    first: Prepared
    cached: Prepared | None
    """None if the decoder has no cache, and reads its whole text again for each token."""

    @property
    def is_merged(self) -> bool:
        return self.cached is not None and self.cached.path == self.first.path


def prepare_parts(graphs: Graphs, models: Mapping[Path, ir.Model]) -> Parts:
    """The decoders among `models` are edited."""
    steps: list[tuple[Path, ir.Model]] = []
    for path in graphs.paths[1:]:
        model = models[path]
        model.graph.sort()
        normalize(model)
        _tie_tables(model)
        is_merged = BRANCH in map(name_of, model.graph.inputs)
        steps += [(path, _branch(model, taken=taken)) for taken in (False, True)] if is_merged else [(path, model)]
    chosen = [(graphs.encoder, models[graphs.encoder]), steps[0], *steps[1:][-1:]]
    opset = max(model.opset_imports.get("", 0) for _, model in chosen)
    encoder, first, *cached = (prepare(path, at_opset(path, model, opset)) for path, model in chosen)
    return Parts(encoder, first, cached[0] if cached else None)


def _branch(merged: ir.Model, *, taken: bool) -> ir.Model:
    model = merged.clone()
    keep_branch(model, BRANCH, taken=taken)
    return model


def _tie_tables(model: ir.Model) -> None:
    """Exporters write a table that is also the last layer's weights a second time, transposed."""
    layers, editor = find_layers(model), Editor(model)
    tables = {layer.weights[0].source: layer.weights[0] for layer in layers if layer.kind is Kind.TABLE}
    for layer in (layer for layer in layers if layer.kind is Kind.LINEAR and not layer.weights[0].transposed):
        weight = layer.weights[0]
        for table in tables.values():
            if table.shape == weight.shape[::-1] and np.array_equal(table.array, weight.array.T):
                turned = editor.op(graph_of(layer.node), "Transpose", table.source, perm=[1, 0])
                layer.node.replace_input_with(weight.index, turned)
                break
    tidy(model)
