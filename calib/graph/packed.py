"""Writing a product with 4-bit weights as the one node that ONNX Runtime would make of it.

The runtime joins a blocked DequantizeLinear with its product only where the weights are in the node's own graph, and
refuses to load the model where they are outside it. The joined node may read them from anywhere.
"""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.graph.edit import Editor, tidy
from calib.graph.walk import attribute, constant, graph_of, input_of, op_of, operand

# What the runtime gives the node that it makes: each block of the input is rounded to 8 bits.
_INT8_ACCURACY = 4


def is_blocked(node: ir.Node) -> bool:
    return op_of(node) == "DequantizeLinear" and bool(attribute(node, "block_size", 0))


def pack_products(model: ir.Model) -> None:
    """For weights as calib writes them: uint4 [inputs, outputs], with a zero point for each block."""
    editor = Editor(model)
    packed: dict[ir.Value, list[ir.Value]] = {}
    for node in [node for node in model.graph.all_nodes() if _is_plain_product(node)]:
        weights, graph = operand(node, 1).producer(), graph_of(node)
        if weights is None or not is_blocked(weights):
            continue
        codes, scales, zeros = (np.asarray(constant(value)).T for value in weights.inputs)
        (outputs, inputs), block = codes.shape, attribute(weights, "block_size")
        if (stored := operand(weights, 0)) not in packed:
            blocks = _in_pairs(codes, block).reshape(outputs, -1, block // 2)
            packed[stored] = [editor.constant("codes", blocks), editor.constant("zero", _in_pairs(zeros, 2))]
        sizes = {"K": inputs, "N": outputs, "bits": 4, "block_size": block, "accuracy_level": _INT8_ACCURACY}
        operands = operand(node, 0), packed[stored][0], editor.constant("scale", scales.copy()), packed[stored][1]
        kernel, name, bias = editor.runtime_node(graph, "MatMulNBits", operands, **sizes), node.name, input_of(node, 2)
        editor.replace(node, kernel.outputs[0] if bias is None else editor.op(graph, "Add", kernel.outputs[0], bias))
        kernel.name = name
    tidy(model)


def _is_plain_product(node: ir.Node) -> bool:
    usual = {"transA": 0, "transB": 0, "alpha": 1, "beta": 1}
    return op_of(node) in ("MatMul", "Gemm") and all(attribute(node, key, one) == one for key, one in usual.items())


def _in_pairs(codes: NDArray[np.generic], multiple: int) -> NDArray[np.uint8]:
    """Two to a byte, the first in its low half, with each row padded to a multiple of so many."""
    padded = np.pad(codes.astype(np.uint8), ((0, 0), (0, -codes.shape[1] % multiple)))
    return np.ascontiguousarray(padded[:, 0::2] | (padded[:, 1::2] << 4))
