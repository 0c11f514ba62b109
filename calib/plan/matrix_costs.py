"""What each format of a matrix costs in bytes and in time, by a profile's rates."""

from collections.abc import Iterator
from typing import NamedTuple

from calib.graph.matrices import Matrix, MatrixGraph
from calib.numerics.rounding import Format
from calib.profile.rates import Kernel, Rates, Work
from calib.profile.work import linear_work, plain_work

# A usual request reads about four tokens for each that it writes.
_PROMPT_ROWS, _STEPS = 128, 32
# The nodes that unpack a format, and a share of their constants. The true size is measured afterwards.
_BLOCK_NODE_BYTES, _EXPANSION_NODE_BYTES = 150, 1200


class MatrixCost(NamedTuple):
    bytes: float
    memory: float
    """Once the runtime has loaded it."""
    step: float
    """The nanoseconds of a call with one row."""
    request: float
    """Those of a prompt and the steps that follow it."""


def matrix_cost(matrix: Matrix, form: Format | None, rates: Rates) -> MatrixCost:
    rows, columns = matrix.shape
    # A product and a lookup share their blocks, but each holds whole rows in an order of its own.
    copies = len(matrix.nodes)
    if form is None:
        size = memory = 4 * rows * columns * copies
    elif matrix.picker:  # it becomes float again at load
        size, memory = form.bytes(rows, columns), 4 * rows * columns
    elif form.scales_blocks:
        size = form.bytes(rows, columns) + _BLOCK_NODE_BYTES
        memory = rows * (columns * form.bits // 8 + 4 * form.blocks(columns))
    else:
        size, memory = form.bytes(rows, columns) + _EXPANSION_NODE_BYTES * form.expanded, rows * (columns + 4) * copies
    step, prompt = (rates.time(_work(matrix, form, count)) if matrix.product else 0 for count in (1, _PROMPT_ROWS))
    return MatrixCost(size, memory, step, prompt + _STEPS * step)


def time_beside(graph: MatrixGraph, rates: Rates) -> float:
    """Of the other nodes in a call with one row, where starting each is nearly all of its time."""
    return rates.time(plain_work(node.op_type, 0, 0) for node in graph.model.graph)


def _work(matrix: Matrix, form: Format | None, count: int) -> Iterator[Work]:
    rows, columns = matrix.shape
    product = linear_work(count, columns, rows, integer=form is not None)
    if form is None:
        yield product
    elif form.scales_blocks:  # the profile is of 4 bits
        yield product._replace(kernel=Kernel.BLOCKED_LINEAR, weights=product.weights * form.bits / 4)
    else:
        yield product
        yield from (plain_work(op, product.inputs, product.inputs) for op in ("Abs", "Div", "QuantizeLinear"))
        yield plain_work("Mul", product.outputs, product.outputs)
