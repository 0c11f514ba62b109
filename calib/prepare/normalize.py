"""One packaging for every model: no functions, constants at the top, and a name of its own on everything."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from calib.graph.edit import Names, tidy
from calib.graph.walk import all_values, name_of, subgraphs


def normalize(model: ir.Model) -> None:
    model.ir_version = max(model.ir_version, 4)  # before 4, initializers had to be inputs
    if model.functions:
        passes.InlinePass()(model)
        _drop_unused_domains(model)
    model.opset_imports.setdefault("", 13)
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)
    _name_everything(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.IdentityEliminationPass()(model)
    tidy(model)
    for value in model.graph.initializers.values():
        # Protobuf would copy a weight out at every read.
        if isinstance(tensor := value.const_value, ir.serde.TensorProtoTensor) and tensor.dtype == ir.DataType.FLOAT:
            value.const_value = ir.Tensor(tensor.numpy(), name=value.name)
    _name_everything(model)


def forget_inner_shapes(model: ir.Model) -> None:
    """Declared shapes of inner values go stale, and take room. Runtimes infer their own."""
    for value in all_values(model):
        if not (value.is_graph_input() or value.is_graph_output()):
            value.shape = None
            value.type = None


def _drop_unused_domains(model: ir.Model) -> None:
    used = {"", *(node.domain for node in model.graph.all_nodes())}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]


def _name_everything(model: ir.Model) -> None:
    """Plans and statistics refer to names, so even two branches of one If may not share one."""
    nodes = list(model.graph.all_nodes())
    values = list(dict.fromkeys([*model.graph.inputs, *model.graph.outputs, *all_values(model)]))
    names = Names([*map(name_of, nodes), *map(name_of, values)])
    seen: set[str] = set()
    for value in values:
        # An output without a name is an optional one that the node does not compute.
        if value.name and value.name in seen:
            value.name = names.fresh(value.name)
        seen.add(name_of(value))
    seen.clear()
    for node in nodes:
        if not node.name or node.name in seen:
            node.name = names.fresh(node.name or node.op_type)
        seen.add(node.name)
        for graph in subgraphs(node):
            graph.name = graph.name or "body"
    model.graph.name = model.graph.name or "main"
