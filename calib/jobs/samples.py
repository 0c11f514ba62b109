"""Which samples calibrate, and which the gate measures on."""

from dataclasses import dataclass, replace

import numpy as np

from calib.collect.outliers import GAP, MOST_SHARE
from calib.data.checks import likely_mistakes
from calib.data.dataset import Dataset, Sample
from calib.data.open import DataSource, open_dataset, split_source
from calib.data.options import DataOptions
from calib.jobs.float_model import FloatModel
from calib.options import DEFAULT_LIMIT
from calib.plan.evidence import Evidence
from calib.progress import Progress

LEAST_SAMPLES = 16
"""With fewer, all are needed for calibration."""
# A fifth, as usual. Four still show a broken model, and 256 show a loss of two points.
_SHARE, _LEAST_HELD, _MOST_HELD = 0.2, 4, 256


@dataclass(frozen=True)
class Samples:
    calibration: Dataset
    gated: Dataset
    measured_on: str
    mistakes: list[str]
    may_thin: bool = False
    """Whether the user left open how many to calibrate on."""


def open_samples(
    source: FloatModel, data: DataSource, evaluation: DataSource, options: DataOptions, progress: Progress
) -> Samples:
    data, set_aside = split_source(data)
    evaluation = set_aside if evaluation is None else gated_part(evaluation)
    limited = replace(options, limit=DEFAULT_LIMIT if options.limit is None else options.limit)
    samples = open_dataset(data, source.path, limited, graph=source.graph, labels=evaluation is None, progress=progress)
    if evaluation is not None:
        gated = open_dataset(
            evaluation, source.path, replace(options, limit=None), graph=source.graph, progress=progress
        )
        return Samples(samples, gated, "evaluation", likely_mistakes(samples, gated), options.limit is None)
    calibration, held = _hold_back(samples)
    measured_on = "held-back" if held else "calibration"
    return Samples(calibration, held or samples, measured_on, likely_mistakes(samples), options.limit is None)


def gated_part(data: DataSource) -> DataSource:
    """The part that a data set keeps for validation, or else all of it."""
    whole, gated = split_source(data)
    return whole if gated is None else gated


def _hold_back(samples: Dataset) -> tuple[Dataset, Dataset | None]:
    """Those to calibrate on, and those that only the gate sees. The choice depends on their number alone."""
    if len(samples) < LEAST_SAMPLES:
        return samples, None
    count = min(max(int(len(samples) * _SHARE), _LEAST_HELD), _MOST_HELD)
    held = np.zeros(len(samples), bool)
    held[np.random.default_rng(0).permutation(len(samples))[:count]] = True
    return samples.subset(np.flatnonzero(~held).tolist()), samples.subset(np.flatnonzero(held).tolist())


def held_outliers(held: Dataset, evidence: Evidence) -> list[str]:
    """Held-back samples that calibration would have left out. The verdict must not depend on where one lands."""
    inputs = {value.name: span for value in evidence.topology.model.graph.inputs if (span := evidence.seen(value))}
    limits = {name: GAP * peak for name, span in inputs.items() if (peak := max(-span.low, span.high))}

    def is_far(sample: Sample) -> bool:
        arrays = ((sample.feed[name], limit) for name, limit in limits.items() if name)
        return any(np.abs(array).max(initial=0, where=np.isfinite(array)) >= limit for array, limit in arrays)

    far = [sample.name for sample in held if is_far(sample)] if limits else []
    return far if len(far) <= max(1, MOST_SHARE * (len(held) + evidence.statistics.sample_count)) < len(held) else []


def without(samples: Dataset, names: list[str]) -> Dataset:
    dropped = set(names)
    return samples.subset(index for index, name in enumerate(samples.names) if name not in dropped)
