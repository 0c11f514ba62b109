"""The graphs in normal form, with a merged decoder taken apart: an encoder, a first step and a cached step."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from calib.decoding.interface import BRANCH
from calib.families.encoder_decoder.graphs import Graphs
from calib.families.encoder_decoder.tied import tie_tables
from calib.graph.branches import keep_branch
from calib.graph.walk import name_of
from calib.prepare.normalize import normalize
from calib.prepare.prepared import Prepared, at_opset, prepare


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
        tie_tables(model)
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
