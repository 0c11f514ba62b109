"""A graph as the matrices that it multiplies by, and the tables of tokens that it reads."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.graph.edit import tidy
from calib.graph.layers import Kind, Weight, find_layers, weight_at
from calib.graph.walk import attribute, name_of, op_of, operand, stored
from calib.numerics.weights import Floats, chunks

# Anything narrower is a gate or a router: it holds few weights, and decides much.
_LEAST_SIDE = 16
_SAME_TOKENS = ("Reshape", "Cast", "Flatten", "Squeeze", "Unsqueeze")


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight with a row for each output of its product, or for each token of its lookup. A tied table has both."""

    weight: Weight
    product: ir.Node | None = None
    lookup: ir.Node | None = None
    picker: ir.Node | None = None
    """For a stack of experts, which has neither: the first node that picks from it. Its rows are all of theirs."""

    @property
    def nodes(self) -> list[ir.Node]:
        return [node for node in (self.product, self.lookup, self.picker) if node]

    @property
    def name(self) -> str:
        return name_of(self.nodes[0])

    @property
    def source(self) -> str:
        """The tensor that it multiplies. Matrices with one source share its rotation. Any other has its own name."""
        return name_of(operand(self.product, 0)) if self.product else self.name

    @property
    def shape(self) -> tuple[int, int]:
        if self.picker:
            return math.prod(self.weight.shape[:-1]), self.weight.shape[-1]
        rows, columns = self.weight.shape[:: -1 if self.weight.axis else 1]
        return rows, columns

    def rows(self) -> Floats:
        if self.picker:
            return self.weight.array.reshape(self.shape)
        return self.weight.array.T if self.weight.axis else self.weight.array


@dataclass(frozen=True)
class MatrixGraph:
    """A float graph in normal form."""

    path: Path
    model: ir.Model
    matrices: list[Matrix]
    ranks: dict[str, int]
    """Of the tensor that each product multiplies, by the product's name."""
    tokens: str
    """The input whose numbers pick the tables' rows, if there is one."""

    @property
    def widths(self) -> dict[str, int]:
        """The channels of each tensor that a matrix multiplies."""
        return {matrix.source: matrix.shape[1] for matrix in self.matrices if matrix.product}

    def giving(self, outputs: Collection[str | None]) -> "MatrixGraph":
        """A copy with only these of its outputs, and the nodes that they need."""
        model = self.model.clone()
        for value in [value for value in model.graph.outputs if value.name not in outputs]:
            model.graph.outputs.remove(value)
        tidy(model)
        return replace(self, model=model)


def find_matrices(model: ir.Model, tokens: str) -> list[Matrix]:
    """In the order of their products, after any stacks, and any tables that are not tied to one."""
    graph, stacks = model.graph, dict[ir.Value, Matrix]()
    for layer in find_layers(model):
        if layer.kind is Kind.STACK and layer.node.graph is graph:
            stacks.setdefault(layer.weights[0].source, Matrix(layer.weights[0], picker=layer.node))
    products = [matrix for node in graph if (matrix := _product(node))]
    tables = []
    for table in (matrix for node in graph if (matrix := _table(node, tokens))):
        tied = next((i for i, head in enumerate(products) if not head.lookup and _same_rows(head, table)), None)
        if tied is None:
            tables.append(table)
        else:
            products[tied] = replace(table, product=products[tied].product)
    return [*stacks.values(), *tables, *products]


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
    matrix = _matrix(weight_at(node, 1))
    return matrix and replace(matrix, product=node)


def _table(node: ir.Node, tokens: str) -> Matrix | None:
    if op_of(node) != "Gather" or attribute(node, "axis", 0) != 0:
        return None
    indices = operand(node, 1)
    while (producer := indices.producer()) is not None and op_of(producer) in _SAME_TOKENS:
        indices = operand(producer, 0)
    matrix = _matrix(weight_at(node, 0)) if indices.name == tokens else None
    return matrix and replace(matrix, lookup=node)


def _matrix(weight: Weight | None) -> Matrix | None:
    if weight is None or weight.dtype != ir.DataType.FLOAT or len(weight.shape) != 2:
        return None
    matrix = Matrix(weight)
    return matrix if min(matrix.shape) >= _LEAST_SIDE and matrix.shape[1] % 2 == 0 else None


def _same_rows(first: Matrix, second: Matrix) -> bool:
    if first.shape != second.shape:
        return False
    if first.weight.source is second.weight.source:
        return first.weight.axis == second.weight.axis
    ours, theirs = first.rows(), second.rows()
    return all(np.array_equal(ours[part], theirs[part]) for part in chunks(ours))
