"""How each layer's inputs correlate, for error-compensated rounding."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from calib.data.dataset import Dataset, Sample
from calib.graph.files import weight_bytes
from calib.graph.layers import Kind, Layer
from calib.graph.rows import conv_columns, taps
from calib.graph.topology import Topology
from calib.graph.walk import attribute, name_of, operand
from calib.numerics.compensation import USUAL_BLOCK, band_width, banded_hessian, damped
from calib.numerics.rotation import WIDEST_GROUP
from calib.numerics.weights import WEIGHT_FORMATS, Floats
from calib.objective.thresholds import Thresholds
from calib.options import BLOCK_SIZES, Options
from calib.runtime.machine import Machine
from calib.runtime.stages import StagedModel
from calib.runtime.workers import map_threads

# Bands of 32 channels of a 3x3 filter serve 8 bits, whose errors are small beside the activations'. They keep the cost
# linear in a layer's size. Fewer bits gain from all the correlations, and those need more rows.
_BAND = 288
# The rows that are sampled for a layer, for bands and for whole Hessians. The latter still gain a decibel from 5 to 12
# rows for each column.
_ROWS_FOR_BANDS, _ROWS_FOR_WHOLE = 4096, 16384
# Whole Hessians that would take more than this are cut into wide bands.
_MOST_BYTES = 1 << 30
# With fewer rows than this for each column of a band, the rounding would fit the samples and nothing else.
_LEAST_ROWS_PER_COLUMN = 2
# Sums over fewer rows take nearly as long.
_ROWS_PER_PRODUCT = 100


def needs_few_bits(topology: Topology, options: Options, thresholds: Thresholds) -> bool:
    """Whether weights of under 8 bits are asked for, or a byte for each would be too much."""
    asked = (WEIGHT_FORMATS[name] for name in (options.weights, *(rule.weights for rule in options.rules)) if name)
    limits = (limit for limit in (thresholds.max_size, thresholds.max_memory) if limit is not None)
    return any(one.bits < 8 for one in asked) or any(limit < weight_bytes(topology.model) / 4 for limit in limits)


def can_compensate(topology: Topology, layer: Layer) -> bool:
    if layer.kind not in (Kind.CONV, Kind.LINEAR, Kind.TABLE) or layer.obstacle or layer.groups > 1:
        return False
    return layer.node.graph is topology.model.graph and len(topology.sharers[layer.weights[0].source]) == 1


def measure_hessians(
    topology: Topology, layers: Sequence[Layer], samples: Dataset, machine: Machine, whole: bool
) -> dict[str, Floats]:
    """Damped, as [band, column, column]. With `whole`, also how often each row of a table was read.

    Layers that read one tensor in the same way share a result.
    """
    alike: dict[object, list[Layer]] = {}
    for layer in (layer for layer in layers if layer.kind is not Kind.TABLE):
        alike.setdefault(layer if layer.kind is Kind.CONV else layer.inputs[0], []).append(layer)
    columns = {group[0]: group[0].input_channels * taps(group[0]) for group in alike.values()}
    widths = _widest_affordable(columns) if whole else {layer: _band_of(layer) for layer in columns}
    most = -(-(_ROWS_FOR_WHOLE if whole else _ROWS_FOR_BANDS) // len(samples))
    tallies = {layer: _Tally(width) for layer, width in widths.items()}
    reads = {one: np.zeros(one.weights[0].shape[0], np.float32) for one in layers if whole and one.kind is Kind.TABLE}
    readers: dict[str, list[Layer]] = {}
    for layer in (*tallies, *reads):
        readers.setdefault(name_of(operand(layer.node, 1 if layer in reads else 0)), []).append(layer)
    staged = StagedModel(topology.model, readers, provider=machine.provider, may_cross=topology.may_cross)

    def rows_of(numbered: tuple[int, Sample]) -> dict[Layer, Any]:
        # Each sample gives other positions. Some, such as a class token's, are like no other.
        seed, sample = numbered
        hooked = ((name, values[name]) for stage, values in staged.steps(sample.feed) for name in stage.hooks)
        return {
            layer: np.array(array) if layer in reads else _input_rows(layer, array, most, seed)
            for name, array in chain(sample.feed.items(), hooked)
            for layer in readers.get(name, ())
        }

    for rows in map_threads(rows_of, enumerate(samples), machine.threads):
        for layer, inputs in rows.items():
            if layer in reads:
                np.add.at(reads[layer], inputs.ravel(), 1)
            else:
                tallies[layer].add(inputs)
    results = ((group, tallies[group[0]].result()) for group in alike.values())
    hessians = {layer.name: hessian for group, hessian in results if hessian is not None for layer in group}
    return hessians | {layer.name: counts for layer, counts in reads.items()}


def _band_of(layer: Layer) -> int:
    """A layer that may be rotated has bands of whole groups."""
    return band_width(layer.input_channels * taps(layer), _BAND, WIDEST_GROUP if taps(layer) == 1 else USUAL_BLOCK)


def _widest_affordable(columns: Mapping[Layer, int]) -> dict[Layer, int]:
    widest = max(columns.values(), default=0)
    while widest > _BAND and sum(4 * count * min(count, widest) for count in columns.values()) > _MOST_BYTES:
        widest //= 2
    return {layer: band_width(count, max(widest, _BAND), max(BLOCK_SIZES)) for layer, count in columns.items()}


class _Tally:
    def __init__(self, width: int) -> None:
        self._width = width
        self._waiting: list[Floats] = []
        self._hessian: Floats | None = None
        self._rows = 0

    def add(self, rows: Floats) -> None:
        self._waiting.append(rows)
        self._rows += len(rows)
        if sum(map(len, self._waiting)) >= max(_ROWS_PER_PRODUCT, self._width // 4):
            self._flush()

    def result(self) -> Floats | None:
        self._flush()
        if self._hessian is None or self._rows < _LEAST_ROWS_PER_COLUMN * min(self._width, _BAND):
            return None
        with np.errstate(all="ignore"):
            hessian, self._hessian = damped(self._hessian, self._rows), None
        return hessian if np.isfinite(hessian).all() else None

    def _flush(self) -> None:
        if any(len(rows) for rows in self._waiting):
            with np.errstate(all="ignore"):
                hessian = banded_hessian(np.concatenate(self._waiting), self._width)
                self._hessian = hessian if self._hessian is None else np.add(self._hessian, hessian, out=hessian)
        self._waiting = []


def _input_rows(layer: Layer, values: Floats, most: int, seed: int) -> Floats:
    """Some of the vectors that the layer multiplies its weights with."""
    if layer.kind is Kind.LINEAR or not values.size:
        rows = values.reshape(-1, layer.input_channels * taps(layer))
        return rows[_some(len(rows), most, seed)]
    kernel = np.array(layer.weights[0].shape[2:])
    reach = (kernel - 1) * np.array(attribute(layer.node, "dilations", 1))
    # Strides only thin the patches out, and where exactly the padding lies hardly changes how they correlate.
    is_padded = any(attribute(layer.node, "pads", ())) or attribute(layer.node, "auto_pad", "").startswith("SAME")
    if is_padded:
        values = np.pad(values, [(0, 0), (0, 0), *((size // 2, size - size // 2) for size in reach.tolist())])
    spatial = tuple(range(2, values.ndim))
    patches: Any = np.lib.stride_tricks.sliding_window_view(values, tuple((reach + 1).tolist()), spatial)
    places = (len(values), *patches.shape[2 : values.ndim])
    item, *position = np.unravel_index(_some(int(np.prod(places)), most, seed), places)
    steps = (slice(None, None, max(1, size // max(1, count - 1))) for size, count in zip(reach, kernel, strict=True))
    return conv_columns(patches[..., *steps][item, :, *position])


def _some(count: int, most: int, seed: int) -> np.typing.NDArray[np.int64]:
    return np.sort(np.random.default_rng(seed).choice(count, min(count, most), replace=False))
