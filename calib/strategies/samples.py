"""Which samples calibrate, and which the gate measures on."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from calib.collect.outliers import GAP
from calib.data.dataset import Dataset, Sample
from calib.data.open import DataSource, split_source
from calib.options import DEFAULT_LIMIT
from calib.plan.observed import ObservedTensors

LEAST_SAMPLES = 16
"""With fewer, all are needed for calibration."""
# The gate starts on a fifth, as usual. With fewer than eight it can pass little, and 256 decide most models.
_FIRST_SHARE, _LEAST_HELD, _MOST_HELD = 1 / 5, 8, 256
# If it is undecided, it has a third in all, or up to half where that leaves all that the search can use.
_HELD_SHARES, _AMPLE_CALIBRATION = (1 / 3, 1 / 2), 64


@dataclass(frozen=True)
class Samples:
    calibration: Dataset
    gated: Dataset
    measured_on: str
    mistakes: list[str]
    may_thin: bool = False
    """Whether the user left open how many to calibrate on."""
    as_fed: Callable[[Dataset], Dataset] = lambda samples: samples
    """For a model of several graphs: from samples as the gate takes them, to samples as calibration does."""
    left_out: Dataset | None = None
    """Those that calibration has no time for."""

    @property
    def provable_on(self) -> int:
        """How many samples the search may count on. A gate that had to draw very many more would be slow."""
        return len(self.gated) + min(len(self.gated.spare or ()), len(self.gated))

    def thinned(self, kept: Sequence[int], left: Sequence[int]) -> "Samples":
        """The gate may draw on the samples that calibration leaves."""
        rest, gated = self.calibration.subset(left), self.gated
        if self.measured_on == "held-back":
            gated = replace(gated, spare=rest + gated.spare if gated.spare else rest)
        return replace(self, calibration=self.calibration.subset(kept), gated=gated, left_out=rest)

    def unseen_outliers(self, observed: ObservedTensors) -> Dataset:
        """Samples of the data that are far louder than any calibrated on. No plan may depend on where one lands."""
        unseen = self.left_out or self.gated.subset([])
        if self.measured_on == "held-back":
            spare = self.gated.spare or self.gated.subset([])
            unseen = self.gated + spare.subset(range(min(len(spare), DEFAULT_LIMIT)))
        inputs = {value.name: span for value in observed.topology.model.graph.inputs if (span := observed.seen(value))}
        limits = {name: GAP * peak for name, span in inputs.items() if (peak := max(-span.low, span.high))}

        def is_far(sample: Sample) -> bool:
            arrays = ((array, limits[name]) for name, array in sample.feed.items() if name in limits)
            return any(np.abs(array).max(initial=0, where=np.isfinite(array)) >= limit for array, limit in arrays)

        # Pixels have a fixed range, and pictures are slow to read.
        signals = takewhile(lambda sample: sample.picture is None, unseen if limits else ())
        return split_off(unseen, {sample.name for sample in signals if is_far(sample)})[0]

    def also_gating(self, loud: Dataset) -> "Samples":
        if self.measured_on != "held-back":
            return self
        spare = self.gated.spare and split_off(self.gated.spare, loud.names)[1]
        return replace(self, gated=replace(self.gated + split_off(loud, self.gated.names)[1], spare=spare))


def gated_part(data: DataSource) -> DataSource:
    """The part that a data set keeps for validation, or else all of it."""
    whole, gated = split_source(data)
    return whole if gated is None else gated


def hold_back(samples: Dataset) -> tuple[Dataset, Dataset | None]:
    """Those to calibrate on, and those that only the gate sees. The choice depends on their number alone."""
    if len(samples) < LEAST_SAMPLES:
        return samples, None
    least, most = (share * len(samples) for share in _HELD_SHARES)
    wanted = _FIRST_SHARE * len(samples), max(least, min(most, len(samples) - _AMPLE_CALIBRATION))
    counts = [min(max(int(count), _LEAST_HELD), _MOST_HELD) for count in wanted]
    parts = np.split(np.random.default_rng(0).permutation(len(samples)), counts)
    gated, spare, calibration = (samples.subset(np.sort(part).tolist()) for part in parts)
    return calibration, replace(gated, spare=spare + samples.spare if samples.spare else spare)


def split_off(samples: Dataset, names: Collection[str]) -> tuple[Dataset, Dataset]:
    """Those with these names, and the others."""
    is_named = np.array([name in names for name in samples.names], bool)
    return samples.subset(np.flatnonzero(is_named).tolist()), samples.subset(np.flatnonzero(~is_named).tolist())
