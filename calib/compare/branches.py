"""Finding the branches that no sample reached, about which a comparison says nothing."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.data.dataset import Sample
from calib.graph.edit import Editor
from calib.graph.flow import every_node, multiplies
from calib.graph.opset import PER_CHANNEL_OPSET
from calib.graph.walk import name_of, op_of, subgraphs
from calib.prepare.noise import feed_for
from calib.prepare.normalize import normalize
from calib.prepare.prepared import at_opset
from calib.runtime.session import Session

_PARTS = {"then_branch": "the then branch", "else_branch": "the else branch", "body": "the body"}


def has_branches(model: ir.Model) -> bool:
    return any(op_of(node) in ("If", "Loop") for node in every_node(model))


def unreached_branches(path: Path, model: ir.Model, samples: Iterable[Sample], provider: str) -> list[str]:
    """A warning for each. `model` is used up. The samples are run only until every branch has been seen."""
    normalize(model)
    model = at_opset(path, model, PER_CHANNEL_OPSET)
    counter = _VisitCounter(model)
    if not counter.branches:
        return []
    model.graph.outputs.append(total := counter.visits(model.graph))
    session, visits = Session(model, provider=provider), np.zeros(len(counter.branches))
    for sample in samples:
        visits += session.run(feed_for(model, sample), [name_of(total)])[name_of(total)]
        if visits.all():
            break
    missed = [branch for branch, count in zip(counter.branches, visits, strict=True) if not count]
    inner = {node for _, _, body in missed for node in body.all_nodes()}
    return [
        f"No sample reached {_PARTS[part]} of {name_of(node)}, so the verdict does not cover its {_layers(body)} "
        f"layer{'s' * (_layers(body) > 1)}. Add samples that take it."
        for node, part, body in missed
        if node not in inner
    ]


def _layers(graph: ir.Graph) -> int:
    return sum(multiplies(node.op_type) for node in graph.all_nodes())


class _VisitCounter:
    """Each graph gains an output that counts, for every branch with layers, how often it ran."""

    def __init__(self, model: ir.Model) -> None:
        self._editor = Editor(model)
        self.branches = list(self._find(model.graph))

    def _find(self, graph: ir.Graph) -> Iterable[tuple[ir.Node, str, ir.Graph]]:
        for node in graph:
            for part in [part for part in _PARTS if part in node.attributes] if _is_countable(node) else ():
                if _layers(body := node.attributes[part].value):
                    yield node, part, body
                    yield from self._find(body)

    def visits(self, graph: ir.Graph) -> ir.Value:
        editor, holders = self._editor, {node for node, _, _ in self.branches}
        counts = [editor.constant("visits", np.array([body is graph for _, _, body in self.branches], np.float32))]
        for node in [node for node in graph if node in holders]:
            for body in subgraphs(node):
                body.outputs.append(self.visits(body))
            node.resize_outputs(len(node.outputs) + 1)
            count = node.outputs[-1]
            count.name = editor.names.fresh("visits")
            if op_of(node) != "If":  # a row for each iteration
                count = editor.op(graph, "ReduceSum", count, editor.constant("axes", np.array([0])), keepdims=0)
            counts.append(count)
        total = editor.op(graph, "Sum", *counts)
        total.type, total.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([len(self.branches)])
        return total


def _is_countable(node: ir.Node) -> bool:
    """A Scan that lists its outputs' axes or directions has no room for another."""
    return op_of(node) in ("If", "Loop", "Scan") and not any(key.startswith("scan_output") for key in node.attributes)
