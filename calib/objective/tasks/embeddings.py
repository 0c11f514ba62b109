"""Vectors that are compared with each other: one for a sample, or one for each token, to be pooled."""

import numpy as np

from calib.objective.check import Limit
from calib.objective.expected import Array, Expected, Outputs, energy, plain, real
from calib.objective.intervals import KEPT, estimate
from calib.objective.output_info import OutputInfo
from calib.objective.pooling import Pooling, read_pooling
from calib.objective.results import TaskFigure
from calib.objective.tasks.classes import sign_of_scores
from calib.objective.tasks.task import Readings, SampleReading
from calib.objective.tasks.tensor import CORRECTION_LIMIT, VARIATION, Tensor

NEIGHBOURS, SIMILARITY = "Neighbours kept", "Mean cosine"
_NARROWEST = 32
# Search shows about ten results. With few samples there must still be three others for each neighbour.
_MOST_NEIGHBOURS, _SAMPLES_PER_NEIGHBOUR = 10, 4


class Embeddings(Tensor):
    name = "embeddings"
    limits = (
        # Two points of similarity, as for any score.
        Limit("similarity", SIMILARITY, 98.0),
        # Single tokens may err more than their text's vector does.
        Limit("variation", VARIATION, 8.0),
        CORRECTION_LIMIT,
    )
    most_notes = 2048  # every pair of them is compared

    @staticmethod
    def fits(info: OutputInfo) -> bool:
        return info.is_real and (info.row_width > 1 or (len(info.shape) <= 3 and info.is_fixed(-1)))

    @staticmethod
    def recognize(info: OutputInfo) -> str | None:
        width = info.row_width or info.shape[-1]
        if width < _NARROWEST:
            return None
        if info.is_named("embed|hidden_state|pooler|pooled"):
            return "its name says so"
        if info.op.endswith("LayerNormalization"):
            return "a LayerNormalization makes it"
        if "input_ids" in info.expected[0].sample.feed and not sign_of_scores(info):
            return "it is a long vector for a text, and no score"
        lengths = np.concatenate([np.linalg.norm(array.reshape(-1, width), axis=1) for array in info.arrays])
        return "its rows have length 1" if np.abs(lengths - 1).max() < 1e-3 else None

    def __init__(self, info: OutputInfo, reason: str) -> None:
        super().__init__(info, reason)
        self._width = info.row_width or info.shape[-1]
        has_tokens = len(info.shape) == 3
        self._pooling = read_pooling(info.folder, self._width) if has_tokens else Pooling()
        vectors = np.concatenate([self._vectors(one, one.outputs) for one in info.expected])
        # The direction that all vectors share says nothing of which is near which.
        is_varied = len(vectors) >= _SAMPLES_PER_NEIGHBOUR and np.ptp(vectors, axis=0).any()
        self._shared = vectors.mean(0) if is_varied else 0

    def observe(self, expected: Expected, got: Outputs) -> SampleReading:
        tallies = [np.nan if real(expected.outputs[self.output]).size else 0, 0]
        if (pair := self.note(expected, got)) is not None:
            tallies = [energy(_unit(pair[0] - self._shared) - _unit(pair[1] - self._shared)) / 2, len(pair[0])]
        return SampleReading(self.signals(expected), self.errors(expected, got), tallies, pair)

    def note(self, expected: Expected, got: Outputs) -> Array | None:
        """[model, item, channel]."""
        wanted, actual = real(expected.outputs[self.output]), real(got[self.output])
        if wanted.shape != actual.shape or not wanted.size or wanted.size % self._width:
            return None
        return np.array([self._vectors(expected, outputs) for outputs in (expected.outputs, got)], np.float32)

    def figures(self, readings: Readings) -> list[TaskFigure]:
        figures = [estimate(SIMILARITY, KEPT, *readings.tallies.T), *super().figures(readings)]
        if not readings.notes:
            return figures
        wanted, got = np.concatenate(readings.notes, axis=1)[:, : self.most_notes]
        if count := min(_MOST_NEIGHBOURS, len(wanted) // _SAMPLES_PER_NEIGHBOUR):
            before, after = _neighbours(wanted, count), _neighbours(got, count)
            lost = count - (before[:, :, None] == after[:, None, :]).sum((1, 2))
            figures.insert(0, estimate(NEIGHBOURS, KEPT, lost, count, unseen=1, most=1))
        return figures

    def _vectors(self, expected: Expected, outputs: Outputs) -> Array:
        array = plain(real(outputs[self.output]))
        if not array.size:
            return np.zeros((0, len(self._pooling(np.zeros((1, self._width))))))
        items = array.reshape(len(array) if array.ndim > 1 else 1, -1, self._width)
        mask = expected.sample.feed.get("attention_mask")
        if mask is None or mask.shape != items.shape[:2] or not mask.any(1).all():
            mask = np.ones(items.shape[:2])
        return np.array([self._pooling(tokens[kept != 0]) for tokens, kept in zip(items, mask, strict=True)])


def _unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30))


def _neighbours(vectors: Array, count: int) -> Array:
    cosines = _unit(vectors) @ _unit(vectors).T
    np.fill_diagonal(cosines, -np.inf)
    return np.argsort(-cosines, axis=1, kind="stable")[:, :count]
