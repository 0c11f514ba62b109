"""Putting rounded matrices in the place of a graph's products and lookups."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.graph.edit import Editor, tidy
from calib.graph.matrices import MatrixGraph
from calib.graph.walk import graph_of, input_of, operand
from calib.numerics.rotation import Rotation
from calib.numerics.rounding import Rounded
from calib.plan.matrix_plan import MatrixPlan
from calib.prepare.normalize import forget_inner_shapes
from calib.rewrite.expansion import Expander
from calib.targets.target import METADATA_KEY

# MatMulNBits then rounds each block of its input to 8 bits, and multiplies integers.
_INT8_ACCURACY = 4
_TOKEN_STEP, _TOKEN_ZERO = np.float32(1 / 127), np.uint8(128)


def with_matrices(graph: MatrixGraph, plan: MatrixPlan) -> ir.Model:
    model = graph.model.clone()
    writer, nodes = (
        MatrixWriter(Editor(model), standard_ops=plan.standard_ops),
        {node.name: node for node in model.graph},
    )
    for matrix in (matrix for matrix in graph.matrices if matrix.name in plan.rounded):
        rounded, rotation = plan.rounded[matrix.name], plan.rotations.get(matrix.source)
        if matrix.picker:
            writer.restore(operand(nodes[matrix.name], matrix.weight.index), rounded, matrix.weight.shape)
        if matrix.lookup:
            writer.look_up(nodes[matrix.lookup.name], rounded, rotation)
        if matrix.product:
            in_half = matrix.name in plan.in_half
            writer.multiply(nodes[matrix.name], rounded, rotation, graph.ranks.get(matrix.name), in_half=in_half)
    if not plan.target.is_native:
        model.metadata_props[METADATA_KEY] = plan.target.name
    tidy(model)
    forget_inner_shapes(model)
    return model


class MatrixWriter:
    """A `Rounded` that serves several nodes of a graph is stored once. Afterwards the graph needs tidying.

    Where the rank of a rotated tensor is given, no node has to ask for its shape at run time.
    """

    def __init__(self, editor: Editor, *, standard_ops: bool = False) -> None:
        self._editor, self._expander, self._standard_ops = editor, Expander(editor), standard_ops
        self._stored: dict[tuple[ir.Graph, Rounded], tuple[ir.Value, ir.Value]] = {}
        self._rotated: dict[tuple[ir.Graph, ir.Value, Rotation], ir.Value] = {}
        self._integers: dict[tuple[ir.Graph, ir.Value], tuple[ir.Value, ir.Value]] = {}
        self._mixers: dict[tuple[ir.Graph, int], ir.Value] = {}

    def look_up(self, node: ir.Node, rounded: Rounded, rotation: Rotation | None = None) -> None:
        """Replace a Gather of rows. If it shares them with a product, call this first."""
        graph, indices, op = graph_of(node), operand(node, 1), self._editor.op
        codes, scales = self._store(graph, rounded)
        if rounded.format.scales_blocks:
            rows = self._look_up_blocks(graph, indices, rounded, codes, scales)
        else:
            factors = op(graph, "Gather", op(graph, "Reshape", scales, self._editor.index(-1, 1)), indices)
            rows = op(
                graph, "Mul", op(graph, "Cast", op(graph, "Gather", codes, indices), to=ir.DataType.FLOAT), factors
            )
        if rotation:
            rows = op(graph, "Mul", self._mixed(graph, rows, rotation, None), self._gains(graph, rotation))
        self._replace(node, rows, rows)

    def multiply(
        self,
        node: ir.Node,
        rounded: Rounded,
        rotation: Rotation | None = None,
        rank: int | None = None,
        *,
        in_half: bool = False,
    ) -> None:
        """Replace a MatMul, or a Gemm with no factors and no transA. Only blocks can be multiplied `in_half`."""
        graph, source = graph_of(node), operand(node, 0)
        source = self.rotated(graph, source, rotation, rank) if rotation else source
        if rounded.format.scales_blocks:
            kernel, result = self._multiply_blocks(graph, source, rounded, in_half)
        else:
            kernel, result = self._multiply_rows(graph, source, rounded)
        if (bias := input_of(node, 2)) is not None:
            result = self._editor.op(graph, "Add", result, bias)
        self._replace(node, result, kernel)

    def restore(self, weight: ir.Value, rounded: Rounded, shape: tuple[int, ...]) -> None:
        """Replace a float weight by nodes that the runtime folds into one. Blocks must be expanded ones."""
        graph, op = self._editor.model.graph, self._editor.op
        codes, scales = self._store(graph, rounded)
        floats, factors = (
            op(graph, "Cast", codes, to=ir.DataType.FLOAT),
            op(graph, "Reshape", scales, self._editor.index(-1, 1)),
        )
        weight.replace_all_uses_with(
            op(graph, "Reshape", op(graph, "Mul", floats, factors), self._editor.index(*shape))
        )

    def rotated(self, graph: ir.Graph, value: ir.Value, rotation: Rotation, rank: int | None = None) -> ir.Value:
        if (key := (graph, value, rotation)) not in self._rotated:
            scaled = self._editor.op(graph, "Mul", value, self._gains(graph, rotation))
            self._rotated[key] = self._mixed(graph, scaled, rotation, rank)
        return self._rotated[key]

    def _replace(self, node: ir.Node, result: ir.Value, kernel: ir.Value) -> None:
        """The node that does the work keeps the layer's name."""
        name, worker = node.name, kernel.producer()
        self._editor.replace(node, result)
        assert worker is not None
        worker.name = name

    def _store(self, graph: ir.Graph, rounded: Rounded) -> tuple[ir.Value, ir.Value]:
        """The integers and the scales, with a row for each of the matrix's rows."""
        if (graph, rounded) not in self._stored:
            editor, form = self._editor, rounded.format
            scales = editor.constant("scales", rounded.scales)
            if form.scales_blocks:  # the runtime looks the scales up once, when it loads the model
                picks = editor.op(graph, "Cast", editor.constant("picks", rounded.picks), to=ir.DataType.INT32)
                codes, scales = editor.constant("codes", _packed(rounded)), editor.op(graph, "Gather", scales, picks)
            else:
                codes = (
                    self._expander.rows(graph, rounded) if form.expanded else editor.constant("codes", rounded.codes)
                )
            self._stored[graph, rounded] = codes, scales
        return self._stored[graph, rounded]

    def _multiply_rows(self, graph: ir.Graph, source: ir.Value, rounded: Rounded) -> tuple[ir.Value, ir.Value]:
        """Each token has a scale of its own, so that a loud one costs the others nothing."""
        editor = self._editor
        if rounded.format.expanded or (graph, rounded) in self._stored:
            rows, scales = self._store(graph, rounded)
            codes = editor.op(graph, "Transpose", rows)
        else:
            codes = editor.constant("codes", np.ascontiguousarray(rounded.codes.T))
            scales = editor.constant("scales", rounded.scales)
        step, zero = editor.scalar("step", _TOKEN_STEP), editor.scalar("zero", _TOKEN_ZERO)
        if (graph, source) not in self._integers:
            peaks = editor.reduce(graph, "ReduceMax", editor.op(graph, "Abs", source), [-1])
            integers = editor.op(graph, "QuantizeLinear", editor.op(graph, "Div", source, peaks), step, zero)
            self._integers[graph, source] = integers, peaks
        integers, peaks = self._integers[graph, source]
        if self._standard_ops:
            kernel = editor.op(graph, "MatMulInteger", integers, codes, zero)
            sums, factors = (
                editor.op(graph, "Cast", kernel, to=ir.DataType.FLOAT),
                editor.op(graph, "Mul", scales, step),
            )
            return kernel, editor.op(graph, "Mul", editor.op(graph, "Mul", sums, factors), peaks)
        kernel = editor.runtime_node(graph, "MatMulIntegerToFloat", [integers, codes, step, scales, zero]).outputs[0]
        return kernel, editor.op(graph, "Mul", kernel, peaks)

    def _multiply_blocks(
        self, graph: ir.Graph, source: ir.Value, rounded: Rounded, in_half: bool
    ) -> tuple[ir.Value, ir.Value]:
        editor, (rows, columns), form = self._editor, rounded.codes.shape, rounded.format
        codes, scales = self._store(graph, rounded)
        if in_half:
            source, scales = (editor.op(graph, "Cast", value, to=ir.DataType.FLOAT16) for value in (source, scales))
        sizes: dict[str, Any] = {"N": rows, "K": columns, "bits": form.bits, "block_size": form.block}
        node = editor.runtime_node(
            graph, "MatMulNBits", [source, codes, scales], accuracy_level=_INT8_ACCURACY, **sizes
        )
        kernel = node.outputs[0]
        return kernel, editor.op(graph, "Cast", kernel, to=ir.DataType.FLOAT) if in_half else kernel

    def _look_up_blocks(
        self, graph: ir.Graph, indices: ir.Value, rounded: Rounded, codes: ir.Value, scales: ir.Value
    ) -> ir.Value:
        """In standard ops: browsers lack GatherBlockQuantized, and its providers differ on the default zero point."""
        op, bits, columns = self._editor.op, rounded.format.bits, rounded.codes.shape[1]
        padded = rounded.picks.shape[1] * (rounded.format.block or 0)
        # What each byte holds: one code, or two with the first in its low half.
        held = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits - 2 ** (bits - 1)
        packed = op(graph, "Cast", op(graph, "Gather", codes, indices), to=ir.DataType.INT32)
        numbers = op(graph, "Gather", self._editor.shared(held.astype(np.float32)), packed)
        factors = op(graph, "Unsqueeze", op(graph, "Gather", scales, indices), self._editor.index(-2, -1))
        shape = op(graph, "Concat", op(graph, "Shape", indices), self._editor.index(padded), axis=0)
        rows = op(graph, "Reshape", op(graph, "Mul", numbers, factors), shape)
        return rows if padded == columns else op(graph, "Slice", rows, *map(self._editor.index, (0, columns, -1)))

    def _mixed(self, graph: ir.Graph, value: ir.Value, rotation: Rotation, rank: int | None) -> ir.Value:
        op, channels, group = self._editor.op, len(rotation.gains), len(rotation.mixer)
        if rank is None:
            split, whole = self._editor.index(-1, group), op(graph, "Shape", value)
        else:
            kept = [0] * (rank - 1)
            split, whole = self._editor.index(*kept, channels // group, group), self._editor.index(*kept, channels)
        mixed = op(graph, "MatMul", op(graph, "Reshape", value, split), self._mixer(graph, rotation))
        return op(graph, "Reshape", mixed, whole)

    def _mixer(self, graph: ir.Graph, rotation: Rotation) -> ir.Value:
        """Its numbers differ only in sign, so each is stored in a byte."""
        mixer, editor = rotation.mixer, self._editor
        if (graph, len(mixer)) not in self._mixers:
            signs = editor.op(graph, "Cast", self._editor.shared(np.sign(mixer).astype(np.int8)), to=ir.DataType.FLOAT)
            self._mixers[graph, len(mixer)] = editor.op(graph, "Mul", signs, editor.scalar("mixer", mixer[0, 0]))
        return self._mixers[graph, len(mixer)]

    def _gains(self, graph: ir.Graph, rotation: Rotation) -> ir.Value:
        return self._editor.op(
            graph, "Cast", self._editor.shared(rotation.gains.astype(np.float16)), to=ir.DataType.FLOAT
        )


def _packed(rounded: Rounded) -> NDArray[np.uint8]:
    """[row, block, byte], as MatMulNBits takes them: unsigned, and the first of two 4-bit codes in the low half."""
    bits, block = rounded.format.bits, rounded.format.block or 1
    codes = np.pad(rounded.codes, [(0, 0), (0, -rounded.codes.shape[1] % block)]).view(np.uint8)
    codes += np.uint8(2 ** (bits - 1))
    packed: NDArray[Any] = codes if bits == 8 else codes[:, 0::2] | (codes[:, 1::2] << 4)
    return packed.reshape(*rounded.picks.shape, -1)
