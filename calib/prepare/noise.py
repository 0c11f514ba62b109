"""Giving two models the same noise, so that what is left between their outputs is quantization.

A seed would not do: ONNX Runtime's generators carry on from run to run, so their noise depends on the order of the
samples. Each random op is instead made to read a fixed table, from a place that an extra input gives.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calib.data.dataset import Dataset, Feed, Sample
from calib.graph.edit import Editor, remove, tidy
from calib.graph.files import MAKER_KEY
from calib.graph.flow import every_node
from calib.graph.opset import PER_CHANNEL_OPSET
from calib.graph.types import infer_types
from calib.graph.walk import attribute, graph_of, input_of, name_of, op_of, operand
from calib.prepare.constants import is_random
from calib.prepare.durations import DURATIONS_INPUT, force_durations
from calib.prepare.normalize import normalize
from calib.prepare.prepared import at_opset

NOISE_INPUT = "calib noise"
# A prime, so that the table's repeats line up with no tensor's rows.
_TABLE_SIZE = 262_139
# Successive ops start at the golden ratio of the table from each other, which keeps any number of them far apart.
_OP_STRIDE = 162_011


def random_nodes(model: ir.Model) -> list[ir.Node]:
    return list(filter(is_random, every_node(model)))


def with_pinned_noise(path: Path, model: ir.Model, names: Sequence[str], *, with_durations: bool = False) -> ir.Model:
    """A copy whose noise follows from NOISE_INPUT. `names` are those of the random nodes in the model it must match."""
    model.graph.sort()
    pinned = model.clone()
    normalize(pinned)
    pinned = at_opset(path, pinned, PER_CHANNEL_OPSET)
    _type_sources(pinned)
    nodes, editor = random_nodes(pinned), Editor(pinned)
    start = ir.val(NOISE_INPUT, ir.DataType.INT64, ir.Shape([]))
    durations = ir.val(DURATIONS_INPUT, ir.DataType.INT64, ir.Shape([None]))
    pinned.graph.inputs.extend((start, durations))
    if with_durations:
        force_durations(editor, durations)
    # A quantizer may reorder nodes, or rename them, but hardly does both.
    by_name = sorted(map(name_of, nodes)) == sorted(names)
    for place, node in enumerate(nodes):
        _Noise(editor, node, start, names.index(name_of(node)) if by_name else place).write()
    tidy(pinned)
    return pinned


def _type_sources(model: ir.Model) -> None:
    """Noise that is like a value of no stated type needs a CastLike, on which Qualcomm's provider fails."""
    sources = [input_of(node, 0) for node in random_nodes(model)]
    if any(value and value.dtype is None for value in sources):
        infer_types(typed := model.clone())
        for value, twin in zip(sources, random_nodes(typed), strict=True):
            if value and value.dtype is None:
                value.type = operand(twin, 0).type


def seeded(sample: Sample) -> Sample:
    """With noise of its own, which is the same whenever and wherever the sample is run."""
    if NOISE_INPUT in sample.feed:
        return sample
    start = zlib.crc32(sample.sha256() + ascii(sample.name).encode()) % _TABLE_SIZE
    pins = {NOISE_INPUT: np.array(start, np.int64), DURATIONS_INPUT: np.zeros(0, np.int64)}
    return replace(sample, feed=sample.feed | pins)


def unpinned(sample: Sample) -> Sample:
    """As the user gave it."""
    feed = {name: array for name, array in sample.feed.items() if name not in (NOISE_INPUT, DURATIONS_INPUT)}
    return sample if len(feed) == len(sample.feed) else replace(sample, feed=feed)


def feed_for(model: ir.Model, sample: Sample) -> Feed:
    is_pinned = any(value.name == NOISE_INPUT for value in model.graph.inputs)
    return dict((seeded(sample) if is_pinned else unpinned(sample)).feed)


def all_seeded(samples: Dataset) -> Dataset:
    return replace(samples, read=lambda index: (sample := samples.read(index)) and seeded(sample))


@cache
def _table(is_normal: bool) -> NDArray[np.float32]:
    rng = np.random.default_rng(0)
    return rng.standard_normal(_TABLE_SIZE, np.float32) if is_normal else rng.random(_TABLE_SIZE, np.float32)


class _Noise:
    def __init__(self, editor: Editor, node: ir.Node, start: ir.Value, place: int) -> None:
        self._editor, self._node, self._start, self._place = editor, node, start, place

    def write(self) -> None:
        node, op = self._node, op_of(self._node)
        source = input_of(node, 0)
        shape = self._op("Shape", source) if source else self._integers(attribute(node, "shape"))
        if op == "Dropout":
            results = self._dropout(shape)
        elif op == "Multinomial":
            results = [self._op("Cast", self._multinomial(shape), to=attribute(node, "dtype", ir.DataType.INT32))]
        elif op == "Bernoulli":
            results = [
                self._typed(self._op("Less", self._draw(_table(False), shape), self._as_float(operand(node, 0))))
            ]
        elif op.startswith("RandomNormal"):
            table = _table(True) * attribute(node, "scale", 1.0) + attribute(node, "mean", 0.0)
            results = [self._typed(self._draw(table, shape))]
        else:
            low, high = attribute(node, "low", 0.0), attribute(node, "high", 1.0)
            results = [self._typed(self._draw(_table(False) * (high - low) + low, shape))]
        for old, new in zip(node.outputs, results, strict=False):
            self._editor.hand_over(old, new)
        remove(node)

    def _draw(self, table: NDArray[np.floating], shape: ir.Value) -> ir.Value:
        first = self._op("Add", self._start, self._integers(self._place * _OP_STRIDE))
        end = self._op("Add", first, self._op("ReduceProd", shape, keepdims=0))
        places = self._op("Mod", self._op("Range", first, end, self._integers(1)), self._integers(_TABLE_SIZE))
        values = self._op("Gather", self._editor.constant("noise", table.astype(np.float32)), places)
        keeps_zero = {"allowzero": 1} if self._editor.model.opset_imports[""] > PER_CHANNEL_OPSET else {}
        return self._op("Reshape", values, shape, **keeps_zero)

    def _dropout(self, shape: ir.Value) -> list[ir.Value]:
        node = self._node
        given = input_of(node, 1) or self._editor.constant("ratio", np.float32(0.5))
        ratio = self._op("Mul", self._as_float(given), self._as_float(operand(node, 2)))
        kept = self._op("GreaterOrEqual", self._draw(_table(False), shape), ratio)
        gains = self._op(
            "Div", self._as_float(kept), self._op("Sub", self._editor.constant("one", np.float32(1)), ratio)
        )
        return [self._op("Mul", operand(node, 0), self._typed(gains)), kept]

    def _multinomial(self, shape: ir.Value) -> ir.Value:
        """The largest logit after Gumbel noise is added is a draw from their softmax."""
        gumbel = -np.log(-np.log(np.maximum(_table(False), 1e-9)))
        stacked = self._op("Concat", self._integers([attribute(self._node, "sample_size", 1)]), shape, axis=0)
        noisy = self._op("Add", self._draw(gumbel, stacked), self._as_float(operand(self._node, 0)))
        return self._op("Transpose", self._op("ArgMax", noisy, axis=2, keepdims=0))

    def _typed(self, value: ir.Value) -> ir.Value:
        source = input_of(self._node, 0)
        dtype = attribute(self._node, "dtype") or (source and source.dtype)
        if not dtype and source and self._editor.model.opset_imports[""] >= 15:
            return self._op("CastLike", value, source)
        return self._op("Cast", value, to=dtype or ir.DataType.FLOAT)

    def _as_float(self, value: ir.Value) -> ir.Value:
        return self._op("Cast", value, to=ir.DataType.FLOAT)

    def _integers(self, values: int | Sequence[int]) -> ir.Value:
        return self._editor.constant("noise_place", np.array(values, np.int64))

    def _op(self, op_type: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        value = self._editor.op(graph_of(self._node), op_type, *inputs, **attributes)
        if (node := value.producer()) is not None:
            node.metadata_props[MAKER_KEY] = "noise"  # so that no report takes it for one of the model's own
        return value
