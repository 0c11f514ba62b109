"""Running float16 as a GPU does. ONNX Runtime's CPU computes it in float32, which hides rounding and overflow."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass

from calib.graph.edit import Editor, tidy
from calib.graph.types import infer_types, tensor_type
from calib.graph.walk import all_values, attribute, graph_of, stored, subgraphs
from calib.runtime.session import Session

_HALF = ir.DataType.FLOAT16
# Their result's type is not that of their data, or is set by an attribute.
_CONVERTING = ("Cast", "QuantizeLinear", "EyeLike", "RandomNormalLike", "RandomUniformLike", "Bernoulli")


def has_half(model: ir.Model) -> bool:
    """Whether anything is computed in float16. Constants may only be stored in it."""
    casts = (node for node in model.graph.all_nodes() if node.op_type == "Cast")
    computed = (value for value in all_values(model) if stored(value) is None)
    return any(attribute(node, "to") == _HALF for node in casts) or _HALF in map(tensor_type, computed)


class HalfSimulation:
    """Each float16 node computes in float32, and its result is rounded to float16."""

    notes = ("float16 was simulated: the result of each float16 node was rounded, and could overflow, as on a GPU.",)

    def __init__(self, model: ir.Model) -> None:
        self._session = Session(with_rounding(model))

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        return self._session.run(feed)


def with_rounding(model: ir.Model) -> ir.Model:
    model = model.clone()
    InlinePass()(model)
    NameFixPass()(model)
    infer_types(model)
    editor = Editor(model)
    for node in [node for node in model.graph.all_nodes() if _computes_in_half(node)]:
        graph = graph_of(node)
        for index, value in enumerate(node.inputs):
            if tensor_type(value) == _HALF:
                node.replace_input_with(index, editor.op(graph, "Cast", value, to=ir.DataType.FLOAT))
        for value in [value for value in node.outputs if tensor_type(value) == _HALF]:
            rounding = editor.node(graph, "Cast", [value], to=_HALF)
            editor.hand_over(value, rounding.outputs[0], keep=[rounding])
            value.type = ir.TensorType(ir.DataType.FLOAT)
    tidy(model)
    return model


def _computes_in_half(node: ir.Node) -> bool:
    if node.op_type in _CONVERTING or any(True for _ in subgraphs(node)):
        return False
    inputs, outputs = (
        [tensor_type(v) for v in side if v is not None and v.name] for side in (node.inputs, node.outputs)
    )
    return _HALF in inputs and _HALF in outputs and None not in inputs + outputs
