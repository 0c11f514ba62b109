"""Standard nodes that turn narrow codes into int8 weights. The runtime folds them once, when it loads the model.

While it folds, it keeps what every node makes. So there are few nodes, and only one gives more than a byte a weight.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.encode.encoding import EncodedWeight
from calib.graph.edit import Editor
from calib.graph.layers import Kind, Layer, Weight
from calib.graph.rows import taps
from calib.graph.walk import name_of
from calib.levels import Levels
from calib.numerics.palettes import MULTIPLIERS
from calib.numerics.rounding import Rounded

# Unsigned factors with this zero point, since products of two uint8 saturate on no CPU.
_FACTOR_ZERO = 128


class Expander:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._palettes: dict[tuple[ir.Graph, Levels], ir.Value] = {}

    def rows(self, graph: ir.Graph, rounded: Rounded, name: str = "codes") -> ir.Value:
        """What folds to `rounded.integers()`, [row, column]."""
        editor, bits, (count, blocks) = self._editor, rounded.format.bits, rounded.picks.shape
        width, columns = rounded.format.block or 0, rounded.codes.shape[1]
        codes = self._unpacked(graph, editor.constant(name, _packed(rounded)), bits, width)
        picks = editor.op(graph, "Cast", editor.constant("picks", rounded.picks), to=ir.DataType.INT32)
        palettes = editor.op(graph, "Gather", self._palette_table(graph, rounded.format.levels), picks)
        rows = self._reshaped(
            graph, editor.op(graph, "GatherElements", palettes, codes, axis=2), (count, blocks * width)
        )
        if blocks * width == columns:
            return rows
        return editor.op(graph, "Slice", rows, *map(editor.index, (0, columns, 1)))

    def weight(self, graph: ir.Graph, encoded: EncodedWeight) -> ir.Value:
        """The same in the shape of a layer's weight."""
        editor, layer, weight, quantized = self._editor, encoded.layer, encoded.weight, encoded.quantized
        assert quantized.rounded is not None and quantized.rounding is not None
        rounded, frequent = quantized.rounded, quantized.rounding.frequent
        value, shape = self.rows(graph, rounded, f"{name_of(weight.source)}_q"), rounded.codes.shape
        if frequent is not None:
            places = editor.constant("rows", frequent[:, None].astype(np.int64))
            value = editor.op(graph, "ScatterND", value, places, editor.constant("frequent", quantized.rows[frequent]))
        split, order = _row_layout(layer, weight)
        moved = [axis for axis in order if split[axis] > 1]
        if moved != sorted(moved):
            value = value if split == shape else self._reshaped(graph, value, split)
            value, shape = editor.op(graph, "Transpose", value, perm=order), tuple(split[axis] for axis in order)
        return value if shape == weight.shape else self._reshaped(graph, value, weight.shape)

    def _reshaped(self, graph: ir.Graph, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self._editor.op(graph, "Reshape", value, self._editor.index(*shape))

    def _unpacked(self, graph: ir.Graph, packed: ir.Value, bits: int, width: int) -> ir.Value:
        """[row, block, byte] to int32 [row, block, code]."""
        editor, (sources, shifts, factors) = self._editor, map(self._editor.shared, _unpacking(bits, width))
        shifted = editor.op(
            graph, "BitShift", editor.op(graph, "Gather", packed, sources, axis=2), shifts, direction="RIGHT"
        )
        zeros = (editor.scalar("zero", np.uint8(zero)) for zero in (0, _FACTOR_ZERO))
        return editor.op(graph, "MatMulInteger", shifted, factors, *zeros)

    def _palette_table(self, graph: ir.Graph, levels: Levels) -> ir.Value:
        """[multiplier's byte, code]"""
        if (graph, levels) not in self._palettes:
            op = self._editor.op
            multipliers = op(graph, "Cast", self._editor.shared(MULTIPLIERS), to=ir.DataType.FLOAT)
            rounded = op(
                graph, "Round", op(graph, "Mul", multipliers, self._editor.shared(np.array(levels, np.float32)))
            )
            self._palettes[graph, levels] = op(graph, "Cast", rounded, to=ir.DataType.INT8)
        return self._palettes[graph, levels]


def _row_layout(layer: Layer, weight: Weight) -> tuple[tuple[int, ...], list[int]]:
    """The shape that splits the rows' axes, and the order in which the weight has those."""
    shape = weight.shape
    if layer.kind is Kind.CONV:
        run = shape[1] if shape[1] % 2 else 2
        return (shape[0], shape[1] // run, taps(layer), run), [0, 1, 3, 2]
    axis = 0 if weight.axis is None or weight.is_stack else weight.axis
    return (shape[axis], *shape[:axis], *shape[axis + 1 :]), [*range(1, axis + 1), 0, *range(axis + 1, len(shape))]


def _packed(rounded: Rounded) -> NDArray[np.uint8]:
    """[row, block, byte]. A block's codes follow each other from the lowest bit on."""
    bits, (count, blocks) = rounded.format.bits, rounded.picks.shape
    padding = blocks * (rounded.format.block or 0) - rounded.codes.shape[1]
    eights = np.pad(rounded.codes.view(np.uint8), [(0, 0), (0, padding)]).reshape(-1, 8).view("<u8")
    # Close the gaps between neighbouring codes, then between pairs, then between fours.
    for lane, mask in ((8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0x00000000FFFFFFFF)):
        eights = (eights & np.uint64(mask)) | (eights & ~np.uint64(mask)) >> np.uint64(lane - lane * bits // 8)
    return np.ascontiguousarray(eights.astype("<u8", copy=False).view(np.uint8)[:, :bits]).reshape(count, blocks, -1)


@cache
def _unpacking(bits: int, width: int) -> list[NDArray[Any]]:
    """The n bits of a byte from bit s on are `(byte >> s) - 2**n * (byte >> s + n)`, so one product gives all codes.

    A piece is the part of a code that lies in one byte. This gives each piece's byte, its shift, and its factors.
    """
    starts = np.union1d(np.arange(0, bits * width, bits), np.arange(0, bits * width, 8))
    factors = np.zeros((len(starts), width), np.int64)
    for piece, (start, end) in enumerate(zip(starts, [*starts[1:], bits * width], strict=True)):
        code, place = divmod(start, bits)
        factors[piece, code] += 2**place
        if end % 8:
            factors[piece + 1, code] -= 2 ** (place + end - start)
    return [(starts // 8).astype(np.int32), (starts % 8).astype(np.uint8), (factors + _FACTOR_ZERO).astype(np.uint8)]
