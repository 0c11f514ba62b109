"""Which values decide which: what reaches an output past the layers, and what picks its rows or sets its length."""

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from calib.graph.walk import input_of, name_of, op_of, subgraphs, values_read

# These read a tensor's size and not its values.
_SIZE_READERS = {"Shape", "Size", "RandomNormalLike", "RandomUniformLike", "EyeLike"}
_ROW_CHOOSERS = {"NonMaxSuppression", "TopK", "NonZero", "Compress"}
# What passes one of these is a decision. If it changes, rows come and go, and the rest stay as they are.
_DECIDERS = _ROW_CHOOSERS | {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "ArgMax", "ArgMin"}
# The inputs whose values become the size of a result.
_LENGTH_INPUTS = {
    "Range": (0, 1, 2),
    "ConstantOfShape": (0,),
    "Loop": (0,),
    "Resize": (2, 3),
    "Slice": (1, 2),
    **dict.fromkeys(("Expand", "Reshape", "Tile", "Pad", "Split", "SplitToSequence", "OneHot"), (1,)),
}
_ROUNDINGS = ("Round", "Ceil", "Floor")
_MULTIPLYING = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")


def multiplies(op_type: str) -> bool:
    """Whether an op of any vendor or form is a convolution, a matrix product or made of them."""
    return any(word in op_type for word in _MULTIPLYING)


def every_node(model: ir.Model) -> Iterator[ir.Node]:
    """At any depth, and in local functions too."""
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def holds_layers(node: ir.Node) -> bool:
    return multiplies(node.op_type) or any(multiplies(n.op_type) for body in subgraphs(node) for n in body.all_nodes())


def downstream(sources: Iterable[ir.Value], passes: Callable[[ir.Node], bool] = lambda _: True) -> set[ir.Value]:
    """The sources, and each value that they flow into through nodes that let them pass."""
    reached = set(sources)
    pending = list(reached)
    while pending:
        value = pending.pop()
        for node in value.consumers():
            if op_of(node) not in _SIZE_READERS and passes(node):
                fresh = [result for result in node.outputs if result not in reached]
                reached.update(fresh)
                pending += fresh
    return reached


def upstream(targets: Iterable[ir.Value], passes: Callable[[ir.Node], bool] = lambda _: True) -> set[ir.Node]:
    """The nodes whose results flow into the targets, up to those that do not let them pass."""
    reached: set[ir.Node] = set()
    pending = list(targets)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in reached and op_of(node) not in _SIZE_READERS and passes(node):
            reached.add(node)
            pending += values_read(node)
    return reached


def row_choosers(model: ir.Model) -> dict[str, frozenset[str]]:
    """The outputs behind an op that picks rows by what the layers found, each with the types of those ops."""
    graph = model.graph
    found = downstream(value for node in graph if holds_layers(node) for value in node.outputs)
    choosers: dict[str, frozenset[str]] = {}
    for op in sorted(_ROW_CHOOSERS):
        nodes = (node for node in graph if op in _ops_in(node) and not found.isdisjoint(values_read(node)))
        # Rows that are picked and then worked on, as by a mixture of experts, come out in their own order.
        picked = downstream(
            (value for node in nodes for value in node.outputs),
            lambda node, op=op: op in ("NonMaxSuppression", "TopK") or not multiplies(node.op_type),  # type: ignore[misc]
        )
        for name in (name_of(value) for value in graph.outputs if value in picked):
            choosers[name] = choosers.get(name, frozenset()) | {op}
    return choosers


def length_deciders(model: ir.Model) -> set[ir.Node]:
    """The nodes whose values are rounded to a length, as a speech model's durations are."""
    nodes = upstream(_lengths(model), lambda node: op_of(node) not in _DECIDERS)
    return nodes | {inner for node in nodes for body in subgraphs(node) for inner in body.all_nodes()}


def duration_rounding(model: ir.Model) -> ir.Node | None:
    """The one node that rounds what layers predict to whole steps, which are then added up to a length."""

    def is_arithmetic(node: ir.Node) -> bool:
        return op_of(node) not in _DECIDERS and op_of(node) not in _ROUNDINGS and not holds_layers(node)

    sums = (node for node in upstream(_lengths(model), is_arithmetic) if op_of(node) in ("CumSum", "ReduceSum"))
    summing = upstream((node.outputs[0] for node in sums), is_arithmetic)
    sources = {value.producer() for node in summing for value in values_read(node)}
    roundings = [node for node in model.graph if node in sources and op_of(node) in _ROUNDINGS]
    predicted = [node for node in roundings if any(map(holds_layers, upstream(node.outputs)))]
    return predicted[0] if len(predicted) == 1 else None


def _lengths(model: ir.Model) -> Iterator[ir.Value]:
    if all(value.shape is not None and value.shape.is_static() for value in model.graph.outputs):
        return
    for node in model.graph.all_nodes():
        yield from filter(None, (input_of(node, index) for index in _LENGTH_INPUTS.get(op_of(node), ())))


def _ops_in(node: ir.Node) -> Iterator[str]:
    yield op_of(node)
    yield from (op_of(inner) for body in subgraphs(node) for inner in body.all_nodes())
