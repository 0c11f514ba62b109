"""Putting rounded matrices into a decoder's graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.graph.edit import Editor, tidy
from calib.graph.walk import input_of, name_of, operand
from calib.language.encode import Weights
from calib.language.prepared import PreparedDecoder
from calib.language.rotation import Rotation
from calib.language.rounding import Rounded
from calib.prepare.normalize import forget_inner_shapes

_RUNTIME_OPS = "com.microsoft"
# MatMulNBits then rounds each block of its input to 8 bits, and multiplies integers.
_INT8_ACCURACY = 4
_TOKEN_STEP, _TOKEN_ZERO = np.float32(1 / 127), np.uint8(128)


def rewrite(decoder: PreparedDecoder, weights: Weights) -> ir.Model:
    model = decoder.model.clone()
    model.opset_imports.setdefault(_RUNTIME_OPS, 1)
    writer, nodes = _Writer(model, decoder.ranks), {node.name: node for node in model.graph}
    for matrix in decoder.matrices:
        if rounded := weights.rounded.get(matrix.name):
            product, lookup = (node and nodes[node.name] for node in (matrix.product, matrix.lookup))
            writer.write(product, lookup, rounded, weights.rotations.get(matrix.source))
    tidy(model)
    forget_inner_shapes(model)
    return model


class _Writer:
    def __init__(self, model: ir.Model, ranks: Mapping[str, int]) -> None:
        self._editor, self._graph, self._ranks = Editor(model), model.graph, ranks
        self._rotated: dict[ir.Value, ir.Value] = {}
        self._integers: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
        self._shared: dict[tuple[tuple[int, ...], bytes], ir.Value] = {}

    def write(
        self, product: ir.Node | None, lookup: ir.Node | None, rounded: Rounded, rotation: Rotation | None
    ) -> None:
        has_blocks = rounded.format.block is not None
        stored = self._blocks(rounded) if has_blocks else self._rows(rounded, as_table=lookup is not None)
        if lookup:
            tokens, rank = operand(lookup, 1), self._ranks[name_of(lookup)]
            if has_blocks:
                rows = self._look_up_blocks(tokens, rank, rounded, *stored)
            else:
                rows = self._look_up_rows(tokens, *stored)
            if rotation:
                rows = self._op("Mul", self._mixed(rows, rotation, rank), self._gains(rotation))
            self._replace(lookup, rows, rows)
        if product:
            source = self._source(operand(product, 0), rotation, self._ranks[name_of(product)])
            if has_blocks:
                result = kernel = self._multiply_blocks(source, rounded, *stored)
            else:
                codes = self._op("Transpose", stored[0]) if lookup else stored[0]
                kernel, result = self._multiply_rows(source, codes, stored[1])
            if (bias := input_of(product, 2)) is not None:
                result = self._op("Add", result, bias)
            self._replace(product, result, kernel)

    def _replace(self, node: ir.Node, result: ir.Value, kernel: ir.Value) -> None:
        """The node that does the work keeps the layer's name."""
        name, worker = node.name, kernel.producer()
        self._editor.replace(node, result)
        assert worker is not None
        worker.name = name

    def _rows(self, rounded: Rounded, *, as_table: bool) -> tuple[ir.Value, ir.Value]:
        codes = rounded.codes if as_table else np.ascontiguousarray(rounded.codes.T)
        return self._editor.constant("codes", codes), self._editor.constant("scales", rounded.scales)

    def _look_up_rows(self, tokens: ir.Value, codes: ir.Value, scales: ir.Value) -> ir.Value:
        rows = self._op("Cast", self._op("Gather", codes, tokens), to=ir.DataType.FLOAT)
        return self._op("Mul", rows, self._op("Gather", self._op("Reshape", scales, self._ints(-1, 1)), tokens))

    def _multiply_rows(self, source: ir.Value, codes: ir.Value, scales: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Each token has a scale of its own, so that a loud one costs the others nothing."""
        step, zero = self._editor.scalar("step", _TOKEN_STEP), self._editor.scalar("zero", _TOKEN_ZERO)
        if source not in self._integers:
            peaks = self._editor.reduce(self._graph, "ReduceMax", self._op("Abs", source), [-1])
            self._integers[source] = self._op("QuantizeLinear", self._op("Div", source, peaks), step, zero), peaks
        integers, peaks = self._integers[source]
        kernel = self._runtime_op("MatMulIntegerToFloat", integers, codes, step, scales, zero)
        return kernel, self._op("Mul", kernel, peaks)

    def _blocks(self, rounded: Rounded) -> tuple[ir.Value, ir.Value]:
        """The runtime looks the scales up once, when it loads the model."""
        bits = rounded.format.bits
        codes = rounded.codes.view(np.uint8) + np.uint8(2 ** (bits - 1))
        packed = codes if bits == 8 else codes[:, 0::2] | (codes[:, 1::2] << 4)
        picks = self._op("Cast", self._editor.constant("picks", rounded.picks), to=ir.DataType.INT32)
        scales = self._op("Gather", self._editor.constant("scales", rounded.scales), picks)
        return self._editor.constant("codes", packed.reshape(*rounded.picks.shape, -1)), scales

    def _look_up_blocks(
        self, tokens: ir.Value, rank: int, rounded: Rounded, codes: ir.Value, scales: ir.Value
    ) -> ir.Value:
        """In standard ops: browsers lack GatherBlockQuantized, and its providers differ on the default zero point."""
        bits, kept = rounded.format.bits, [0] * (rank - 1)
        # What each byte holds: one code, or two with the first in its low half.
        held = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits - 2 ** (bits - 1)
        packed = self._op("Cast", self._op("Gather", codes, tokens), to=ir.DataType.INT32)
        numbers = self._op("Gather", self._once(held.astype(np.float32)), packed)
        factors = self._op("Reshape", self._op("Gather", scales, tokens), self._ints(*kept, 0, 1, 1))
        return self._op("Reshape", self._op("Mul", numbers, factors), self._ints(*kept, rounded.codes.shape[1]))

    def _multiply_blocks(self, source: ir.Value, rounded: Rounded, codes: ir.Value, scales: ir.Value) -> ir.Value:
        (rows, columns), form = rounded.codes.shape, rounded.format
        sizes = {"N": rows, "K": columns, "bits": form.bits, "block_size": form.block}
        return self._runtime_op("MatMulNBits", source, codes, scales, accuracy_level=_INT8_ACCURACY, **sizes)

    def _source(self, value: ir.Value, rotation: Rotation | None, rank: int) -> ir.Value:
        if rotation and value not in self._rotated:
            self._rotated[value] = self._mixed(self._op("Mul", value, self._gains(rotation)), rotation, rank)
        return self._rotated[value] if rotation else value

    def _mixed(self, value: ir.Value, rotation: Rotation, rank: int) -> ir.Value:
        kept, channels, group = [0] * (rank - 1), len(rotation.gains), len(rotation.mixer)
        groups = self._op("Reshape", value, self._ints(*kept, channels // group, group))
        return self._op("Reshape", self._op("MatMul", groups, self._once(rotation.mixer)), self._ints(*kept, channels))

    def _gains(self, rotation: Rotation) -> ir.Value:
        return self._op("Cast", self._once(rotation.gains.astype(np.float16)), to=ir.DataType.FLOAT)

    def _ints(self, *numbers: int) -> ir.Value:
        return self._once(np.array(numbers, np.int64))

    def _once(self, array: NDArray[Any]) -> ir.Value:
        key = array.shape, array.tobytes()
        if key not in self._shared:
            self._shared[key] = self._editor.constant("shared", array)
        return self._shared[key]

    def _op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self._editor.op(self._graph, op_type, *inputs, **attributes)

    def _runtime_op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = self._editor.node(self._graph, op_type, inputs, **attributes)
        node.domain = _RUNTIME_OPS
        return node.outputs[0]
