"""The weights of a decoder that can be quantized."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from calib.graph.walk import attribute, constant, input_of, name_of, op_of, operand, stored
from calib.numerics.weights import Floats, chunks

# Anything narrower is a gate or a router: it holds few weights, and decides much.
_LEAST_SIDE = 16
_SAME_TOKENS = ("Reshape", "Cast", "Flatten", "Squeeze", "Unsqueeze")


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight with a row for each output of its product, or for each token of its lookup. A tied table has both."""

    weight: ir.Value
    transposed: bool
    product: ir.Node | None = None
    lookup: ir.Node | None = None

    @property
    def nodes(self) -> list[ir.Node]:
        return [node for node in (self.product, self.lookup) if node]

    @property
    def name(self) -> str:
        return name_of(self.nodes[0])

    @property
    def source(self) -> str:
        """The tensor that it multiplies. Matrices with one source share its rotation. A mere table has its own name."""
        return name_of(operand(self.product, 0)) if self.product else self.name

    @property
    def shape(self) -> tuple[int, int]:
        tensor = stored(self.weight)
        assert tensor is not None
        rows, columns = tensor.shape.numpy()[:: -1 if self.transposed else 1]
        return rows, columns

    def rows(self) -> Floats:
        array = constant(self.weight)
        assert array is not None
        return array.T if self.transposed else array


def find_matrices(graph: ir.Graph, tokens: str) -> list[Matrix]:
    """In the order of their products, after any tables that are not tied to one."""
    products = [matrix for node in graph if (matrix := _product(node))]
    tables = []
    for table in (matrix for node in graph if (matrix := _table(node, tokens))):
        tied = next((i for i, head in enumerate(products) if not head.lookup and _same_rows(head, table)), None)
        if tied is None:
            tables.append(table)
        else:
            products[tied] = replace(table, product=products[tied].product)
    return [*tables, *products]


def by_source(matrices: list[Matrix]) -> dict[str, list[Matrix]]:
    groups: dict[str, list[Matrix]] = {}
    for matrix in matrices:
        groups.setdefault(matrix.source, []).append(matrix)
    return groups


def _product(node: ir.Node) -> Matrix | None:
    is_plain_gemm = op_of(node) == "Gemm" and not attribute(node, "transA", 0)
    is_plain_gemm = is_plain_gemm and attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    if not (op_of(node) == "MatMul" or is_plain_gemm) or stored(node.inputs[0]) is not None:
        return None
    matrix = _matrix(operand(node, 1), transposed=not attribute(node, "transB", 0))
    return matrix and replace(matrix, product=node)


def _table(node: ir.Node, tokens: str) -> Matrix | None:
    if op_of(node) != "Gather" or attribute(node, "axis", 0) != 0:
        return None
    indices = operand(node, 1)
    while (producer := indices.producer()) is not None and op_of(producer) in _SAME_TOKENS:
        indices = operand(producer, 0)
    matrix = _matrix(operand(node, 0), transposed=False) if indices.name == tokens else None
    return matrix and replace(matrix, lookup=node)


def _matrix(value: ir.Value, *, transposed: bool) -> Matrix | None:
    producer = value.producer()
    if producer and op_of(producer) == "Transpose" and tuple(attribute(producer, "perm", (1, 0))) == (1, 0):
        value, transposed = input_of(producer, 0) or value, not transposed
    tensor = stored(value)
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or len(tensor.shape) != 2:
        return None
    matrix = Matrix(value, transposed)
    return matrix if min(matrix.shape) >= _LEAST_SIDE and matrix.shape[1] % 2 == 0 else None


def _same_rows(first: Matrix, second: Matrix) -> bool:
    if first.shape != second.shape:
        return False
    if first.weight is second.weight:
        return first.transposed == second.transposed
    ours, theirs = first.rows(), second.rows()
    return all(np.array_equal(ours[part], theirs[part]) for part in chunks(ours))
