"""Taking apart, and putting together, a graph that is two models behind one If."""

import hashlib
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from calib.graph.edit import Editor, Names, remove, tidy
from calib.graph.packed import is_blocked, pack_products
from calib.graph.walk import all_values, attribute, constant, name_of, op_of, operand

# Some of ONNX Runtime's fusions see only the constants of their own graph, so small ones stay in each branch.
_LEAST_SHARED = 1024


def keep_branch(model: ir.Model, condition: str, *, taken: bool) -> None:
    """Put one branch in the place of each If on this input. The model must hold all its constants at the top."""
    graph, editor = model.graph, Editor(model)
    kept, dropped = ("then_branch", "else_branch") if taken else ("else_branch", "then_branch")
    for switch in [node for node in graph if op_of(node) == "If" and operand(node, 0).name == condition]:
        branch = attribute(switch, kept)
        nodes, results = list(branch), list(branch.outputs)
        branch.outputs.clear()
        branch.remove(nodes)
        graph.insert_before(switch, nodes)
        for old, new in zip(switch.outputs, results, strict=True):
            editor.hand_over(old, editor.op(graph, "Identity", new))
        for node in attribute(switch, dropped).all_nodes():
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)
        remove(switch)
    tidy(model)


def merge_branches(condition: str, taken: ir.Model, other: ir.Model) -> ir.Model:
    """One model from two with the same inputs and outputs, which are used up. Equal matrices are stored once."""
    for model in (taken, other):
        pack_products(model)
    names = Names(name_of(value) for model in (taken, other) for value in all_values(model))
    inputs = {name_of(value): _like(value) for value in other.graph.inputs}
    outputs = [_like(value) for value in other.graph.outputs]
    shared: dict[Hashable, ir.Value] = {}
    in_both = set.intersection(*(set(_matrices(model.graph).values()) for model in (taken, other)))
    for graph in (taken.graph, other.graph):
        for value in graph.inputs:
            value.replace_all_uses_with(inputs[name_of(value)])
        graph.inputs.clear()
        for value, key in _matrices(graph).items():
            if key in in_both:
                if key not in shared:
                    shared[key] = ir.val(names.fresh(name_of(value)), const_value=value.const_value)
                value.replace_all_uses_with(shared[key])
                del graph.initializers[name_of(value)]
        for value in graph.outputs:
            value.shape = None
    branches = {"then_branch": taken.graph, "else_branch": other.graph}
    switch = ir.node("If", [inputs[condition]], branches, outputs=outputs, name=names.fresh("If"))
    graph = ir.Graph(
        list(inputs.values()),
        outputs,
        nodes=[switch],
        initializers=list(shared.values()),
        opset_imports=taken.opset_imports | other.opset_imports,
        name=other.graph.name,
    )
    taken.graph.name, other.graph.name = branches
    return ir.Model(graph, ir_version=max(taken.ir_version, other.ir_version), metadata_props=other.metadata_props)


def fingerprint(value: ir.Value) -> Hashable:
    """Equal for two constants that hold the same."""
    array = np.ascontiguousarray(constant(value))
    return array.dtype, array.shape, hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()


def _matrices(graph: ir.Graph) -> dict[ir.Value, Hashable]:
    free = (v for v in graph.initializers.values() if not (v.is_graph_output() or any(map(is_blocked, v.consumers()))))
    tensors = ((value, value.const_value) for value in free)
    return {v: fingerprint(v) for v, t in tensors if t is not None and len(t.shape) > 1 and t.size >= _LEAST_SHARED}


def _like(value: ir.Value) -> ir.Value:
    return ir.Value(name=value.name, type=value.type, shape=value.shape)
