"""What a mixture of experts needs: its routers known, and the experts that stay in float counted."""

import onnx_ir as ir

from calib.graph.matrices import Matrix
from calib.graph.walk import graph_of, op_of, stored

# Between a router's scores and the choice of experts.
_ON_SCORES = ("Add", "Cast", "Flatten", "Identity", "Reshape", "Sigmoid", "Softmax", "Squeeze", "Unsqueeze")
_CHOOSING = {("TopK", 0), ("ArgMax", 0), ("MoE", 1)}
_MULTIPLYING = ("MatMul", "Gemm", "Einsum", "Conv", "MoE")
_PICKING = ("Gather", "Slice", "Split", "Transpose")


def is_router(matrix: Matrix) -> bool:
    """Whether its result picks experts. A slight error there swaps a token's whole expert, and it has few weights."""
    values, seen = list(matrix.product.outputs if matrix.product else ()), set[ir.Node]()
    while values:
        for node, index in values.pop().uses():
            if (node.op_type, index) in _CHOOSING:
                return True
            if op_of(node) in _ON_SCORES and node not in seen:
                seen.add(node)
                values += node.outputs
    return False


def weights_beside(matrices: list[Matrix]) -> int:
    """How many weights of its products are in no matrix, such as the experts inside an MoE node."""
    taken = {node for matrix in matrices for node in matrix.nodes}
    held, counts = {matrix.weight.source for matrix in matrices}, {}
    for node in graph_of(matrices[0].nodes[0]).all_nodes():
        least_rank = 2 if node.op_type in _MULTIPLYING else 3
        if node not in taken and node.op_type in _MULTIPLYING + _PICKING:
            for value in node.inputs:
                tensor = stored(value)
                # A stack has several matrices. A mask or a table of positions has leading axes of 1.
                if (
                    tensor
                    and value not in held
                    and tensor.dtype.is_floating_point()
                    and _long_axes(tensor) >= least_rank
                ):
                    counts[value] = tensor.size
    return sum(counts.values())


def _long_axes(tensor: ir.TensorProtocol) -> int:
    return sum(size > 1 for size in tensor.shape.numpy())
