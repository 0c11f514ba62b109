"""How each layer's inputs correlate, for error-compensated rounding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calib.data.dataset import Dataset, Sample
from calib.graph.layers import Kind, Layer
from calib.graph.rows import conv_columns, taps
from calib.graph.topology import Topology
from calib.graph.walk import attribute, name_of
from calib.numerics.compensation import band_width, banded_hessian
from calib.numerics.weights import Floats
from calib.runtime.stages import StagedModel
from calib.runtime.workers import map_threads

_ROWS_WANTED = 4096
# With fewer rows than this for each column of a band, the rounding would fit the samples and nothing else.
_LEAST_ROWS_PER_COLUMN = 2
_ROWS_PER_PRODUCT = 100


def can_compensate(topology: Topology, layer: Layer) -> bool:
    if layer.kind not in (Kind.CONV, Kind.LINEAR) or layer.obstacle or layer.groups > 1:
        return False
    return layer.node.graph is topology.model.graph and len(topology.sharers[layer.weights[0].source]) == 1


def measure_hessians(staged: StagedModel, layers: Sequence[Layer], samples: Dataset, threads: int) -> dict[str, Floats]:
    """`staged` must hook the layers' inputs. Layers that read one tensor in the same way share a result."""
    alike: dict[object, list[Layer]] = {}
    for layer in layers:
        alike.setdefault(layer if layer.kind is Kind.CONV else layer.inputs[0], []).append(layer)
    tallies = {group[0]: _Tally(group[0]) for group in alike.values()}
    readers: dict[str, list[Layer]] = {}
    for layer in tallies:
        readers.setdefault(name_of(layer.inputs[0]), []).append(layer)

    most = -(-_ROWS_WANTED // len(samples))

    def rows_of(sample: Sample) -> dict[Layer, Floats]:
        rows = {
            layer: _input_rows(layer, array, most)
            for name, array in sample.feed.items()
            for layer in readers.get(name, ())
        }
        for stage, values in staged.steps(sample.feed):
            rows |= {
                layer: _input_rows(layer, values[name], most) for name in stage.hooks for layer in readers.get(name, ())
            }
        return rows

    for rows in map_threads(rows_of, samples, threads):
        for layer, inputs in rows.items():
            tallies[layer].add(inputs)
    results = ((group, tallies[group[0]].result()) for group in alike.values())
    return {layer.name: hessian for group, hessian in results if hessian is not None for layer in group}


class _Tally:
    def __init__(self, layer: Layer) -> None:
        self._width = band_width(layer.input_channels * taps(layer), 2 * taps(layer))
        self._waiting: list[Floats] = []
        self._hessian: Floats | None = None
        self._rows = 0

    def add(self, rows: Floats) -> None:
        self._waiting.append(rows)
        self._rows += len(rows)
        if sum(map(len, self._waiting)) >= _ROWS_PER_PRODUCT:
            self._flush()

    def result(self) -> Floats | None:
        self._flush()
        enough = self._rows >= _LEAST_ROWS_PER_COLUMN * self._width
        if not enough or self._hessian is None or not np.isfinite(self._hessian).all():
            return None
        # The fewer the rows, the more of each correlation is chance, and the less it is trusted.
        np.einsum("bii->bi", self._hessian)[...] *= 1 + self._width / self._rows
        return self._hessian

    def _flush(self) -> None:
        if any(len(rows) for rows in self._waiting):
            with np.errstate(all="ignore"):
                hessian = banded_hessian(np.concatenate(self._waiting), self._width)
                self._hessian = hessian if self._hessian is None else np.add(self._hessian, hessian, out=hessian)
        self._waiting = []


def _input_rows(layer: Layer, values: Floats, most: int) -> Floats:
    """Some of the vectors that the layer multiplies its weights with."""
    if layer.kind is Kind.LINEAR or not values.size:
        rows = values.reshape(-1, layer.input_channels * taps(layer))
        return rows[_some(len(rows), most)]
    kernel = np.array(layer.weights[0].shape[2:])
    reach = (kernel - 1) * np.array(attribute(layer.node, "dilations", 1))
    # Strides only thin the patches out, and where exactly the padding lies hardly changes how they correlate.
    is_padded = any(attribute(layer.node, "pads", ())) or attribute(layer.node, "auto_pad", "").startswith("SAME")
    if is_padded:
        values = np.pad(values, [(0, 0), (0, 0), *((size // 2, size - size // 2) for size in reach.tolist())])
    spatial = tuple(range(2, values.ndim))
    patches: Any = np.lib.stride_tricks.sliding_window_view(values, tuple((reach + 1).tolist()), spatial)
    places = (len(values), *patches.shape[2 : values.ndim])
    item, *position = np.unravel_index(_some(int(np.prod(places)), most), places)
    steps = (slice(None, None, max(1, size // max(1, count - 1))) for size, count in zip(reach, kernel, strict=True))
    return conv_columns(patches[..., *steps][item, :, *position])


def _some(count: int, most: int) -> np.typing.NDArray[np.int64]:
    return np.sort(np.random.default_rng(count).choice(count, min(count, most), replace=False))
