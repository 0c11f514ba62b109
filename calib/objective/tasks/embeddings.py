"""Vectors that are compared with each other: one for a sample, or one for each token, to be averaged."""

import numpy as np

from calib.objective.clues import Clues
from calib.objective.expected import Array, Expected, Outputs, plain, real
from calib.objective.results import TaskFigure
from calib.objective.slices import DROWNED_DB
from calib.objective.tasks.classes import sign_of_scores
from calib.objective.tasks.task import Readings, Standard, share_figure
from calib.objective.tasks.tensor import CORRECTION_STANDARD, VARIATION, Tensor

NEIGHBOURS, SIMILARITY = "Neighbours kept", "Mean cosine"
_NARROWEST = 32
# Search shows about ten results. With few samples there must still be three others for each neighbour.
_MOST_NEIGHBOURS, _SAMPLES_PER_NEIGHBOUR = 10, 4


class Embeddings(Tensor):
    name = "embeddings"
    standards = (
        Standard("similarity", SIMILARITY, limit=98.0, healthy=99.0, broken=70.0),
        # Single tokens may err more than their mean does.
        Standard("variation", VARIATION, limit=8.0, healthy=11.0, broken=DROWNED_DB),
        CORRECTION_STANDARD,
    )
    most_notes = 2048  # every pair of them is compared

    @staticmethod
    def fits(clues: Clues) -> bool:
        return clues.is_real and (clues.row_width > 1 or (len(clues.shape) <= 3 and clues.is_fixed(-1)))

    @staticmethod
    def recognize(clues: Clues) -> str | None:
        width = clues.row_width or clues.shape[-1]
        if width < _NARROWEST:
            return None
        if clues.is_named("embed|hidden_state|pooler|pooled"):
            return "its name says so"
        if clues.op.endswith("LayerNormalization"):
            return "a LayerNormalization makes it"
        if "input_ids" in clues.expected[0].sample.feed and not sign_of_scores(clues):
            return "it is a long vector for a text, and no score"
        lengths = np.concatenate([np.linalg.norm(array.reshape(-1, width), axis=1) for array in clues.arrays])
        return "its rows have length 1" if np.abs(lengths - 1).max() < 1e-3 else None

    def __init__(self, clues: Clues, reason: str) -> None:
        super().__init__(clues, reason)
        self._width = clues.row_width or clues.shape[-1]

    def note(self, expected: Expected, got: Outputs) -> Array | None:
        """[model, item, channel]."""
        wanted, actual = real(expected.outputs[self.output]), real(got[self.output])
        if wanted.shape != actual.shape or not wanted.size or wanted.size % self._width:
            return None
        items = len(wanted) if wanted.ndim > 1 else 1
        tokens = plain(np.array([wanted, actual], np.float32)).reshape(2, items, -1, self._width)
        mask = expected.sample.feed.get("attention_mask")
        if mask is not None and mask.shape == tokens.shape[1:3] and mask.any(1).all():
            return np.asarray(tokens.mean(2, where=mask[..., None] != 0))
        return np.asarray(tokens.mean(2))

    def figures(self, readings: Readings) -> list[TaskFigure]:
        figures = super().figures(readings)
        if not readings.notes:
            return figures
        wanted, got = np.concatenate(readings.notes, axis=1)[:, : self.most_notes]
        count = min(_MOST_NEIGHBOURS, len(wanted) // _SAMPLES_PER_NEIGHBOUR)
        # The direction that all vectors share says nothing of which is near which.
        shared = wanted.mean(0) if count and np.ptp(wanted, axis=0).any() else 0
        distances = np.square(_unit(wanted - shared) - _unit(got - shared)).sum(1) / 2
        figures.insert(0, share_figure(SIMILARITY, distances, np.ones(len(wanted)), rest=True))
        if count:
            before, after = _neighbours(wanted, count), _neighbours(got, count)
            lost = count - (before[:, :, None] == after[:, None, :]).sum((1, 2))
            figures.insert(0, share_figure(NEIGHBOURS, lost, np.full(len(lost), count), rest=True))
        return figures


def _unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30))


def _neighbours(vectors: Array, count: int) -> Array:
    cosines = _unit(vectors) @ _unit(vectors).T
    np.fill_diagonal(cosines, -np.inf)
    return np.argsort(-cosines, axis=1, kind="stable")[:, :count]
