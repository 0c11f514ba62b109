"""Adding and removing nodes without ever reusing a name."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from calib.graph.walk import all_values, graph_of, name_of

RUNTIME_DOMAIN = "com.microsoft"


class Names:
    """Hands out names that are not taken."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._repeats: Counter[str] = Counter()

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._taken:
            self._repeats[hint] += 1
            name = f"{hint}_{self._repeats[hint]}"
        self._taken.add(name)
        return name


class Editor:
    """Edits one model. New nodes go to the end of their graph, so call `tidy` when done."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.names = Names([*map(name_of, all_values(model)), *map(name_of, model.graph.all_nodes())])
        self._shared: dict[tuple[object, ...], ir.Value] = {}

    def constant(self, hint: str, values: ArrayLike | ir.TensorProtocol) -> ir.Value:
        tensor = values if isinstance(values, ir.Tensor) else ir.Tensor(np.asarray(values))
        value = ir.val(self.names.fresh(hint), const_value=tensor)
        self.model.graph.register_initializer(value)
        return value

    def shared(self, array: NDArray[Any] | np.generic, hint: str = "shared") -> ir.Value:
        """A small constant that all who ask for the same numbers share."""
        key = array.dtype.str, array.shape, array.tobytes()
        if key not in self._shared:
            self._shared[key] = self.constant(hint, array)
        return self._shared[key]

    def scalar(self, hint: str, number: np.generic) -> ir.Value:
        return self.shared(number, hint)

    def index(self, *numbers: int) -> ir.Value:
        """Whole numbers, as Slice, Reshape and Expand take them."""
        return self.shared(np.array(numbers, np.int64), "index")

    def node(
        self, graph: ir.Graph, op_type: str, inputs: Sequence[ir.Value | None], outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        # Short names: in a small model, long ones outweigh the weights.
        hint = "".join(filter(str.isupper, op_type)).lower()
        node = ir.node(op_type, inputs, attributes, num_outputs=outputs)
        for value in node.outputs:
            value.name = self.names.fresh(hint)
        node.name = node.outputs[0].name
        graph.append(node)
        return node

    def runtime_node(
        self, graph: ir.Graph, op_type: str, inputs: Sequence[ir.Value | None], outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        """One of ONNX Runtime's own ops."""
        node = self.node(graph, op_type, inputs, outputs, **attributes)
        node.domain = RUNTIME_DOMAIN
        self.model.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
        return node

    def op(self, graph: ir.Graph, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(graph, op_type, inputs, **attributes).outputs[0]

    def reduce(self, graph: ir.Graph, op_type: str, value: ir.Value, axes: list[int]) -> ir.Value:
        """A ReduceMin or ReduceMax that keeps the rank. Its axes became an input at opset 18."""
        if self.model.opset_imports[""] < 18:
            return self.op(graph, op_type, value, axes=axes)
        return self.op(graph, op_type, value, self.constant("axes", np.array(axes, np.int64)))

    def hand_over(self, old: ir.Value, new: ir.Value, keep: Iterable[ir.Node] = ()) -> None:
        """`new` takes the name and the readers of `old`, apart from those in `keep`."""
        kept = set(keep)
        for reader, index in tuple(old.uses()):
            if reader not in kept:
                reader.replace_input_with(index, new)
        if old.is_graph_output():
            outputs = graph_of(old).outputs
            for index in [index for index, value in enumerate(outputs) if value is old]:
                outputs[index] = new
        new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        old.name, new.name = self.names.fresh("t"), old.name

    def replace(self, node: ir.Node, result: ir.Value) -> None:
        """Remove a node, whose output `result` becomes."""
        self.hand_over(node.outputs[0], result)
        remove(node)


def remove(node: ir.Node) -> None:
    graph_of(node).remove(node, safe=True)


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    if index >= len(node.inputs):
        node.resize_inputs(index + 1)
    node.replace_input_with(index, value)


def tidy(model: ir.Model) -> None:
    """Put the nodes in order, and drop those and the constants that nothing reads."""
    model.graph.sort()
    for node in reversed(list(model.graph.all_nodes())):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            remove(node)
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]
