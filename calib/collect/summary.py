"""What statistics saw, in brief."""

from dataclasses import dataclass

import numpy as np

from calib.collect.outliers import GAP, outlier_batches
from calib.collect.statistics import Statistics
from calib.numerics.schemes import Range


@dataclass(frozen=True)
class Summary:
    model: str
    samples: int
    batches: int
    ranges: dict[str, Range | None]
    """None for a tensor that the samples never reached."""
    warnings: tuple[str, ...]


def summarize(statistics: Statistics) -> Summary:
    seen = statistics.ranges()
    warnings = [
        f"{statistics.batches[index].name} is over {GAP} times the size of the other samples. Is it corrupt?"
        for index in np.flatnonzero(outlier_batches(statistics)).tolist()
    ]
    ranges = {name: seen.get(name) for name in statistics.tensors}
    return Summary(statistics.origin.file, statistics.sample_count, len(statistics.batches), ranges, tuple(warnings))
