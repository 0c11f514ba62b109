"""What a job asks of a strategy, and what it gets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import onnx_ir as ir

from calib.collect.summary import Summary
from calib.data.dataset import Dataset
from calib.plan.model import LayerPlan
from calib.record import QuantizationRecord
from calib.strategies.samples import Samples

SavePlan = Callable[[Path], None]


@dataclass(frozen=True)
class Miss:
    """What a model lacked at the gate."""

    gain_db: float | None
    """How much less error it should have. None if it is accurate enough."""
    speed_factor: float | None
    """How many times as fast it should be. None if it is fast enough."""


Retry = Callable[[QuantizationRecord, Miss], tuple[QuantizationRecord, Sequence[SavePlan]]]


@dataclass(frozen=True)
class Planned:
    build: Callable[[], Mapping[Path, ir.Model]]
    """From the plan alone, so that a saved plan gives the same bytes. By the float graph that each replaces."""
    save: SavePlan
    layers: Mapping[str, LayerPlan]
    notes: tuple[str, ...] = ()
    """For a plan that was made with no samples. Otherwise they are in the `record`."""
    record: QuantizationRecord | None = None
    gated: Dataset | None = None
    """The gate's samples, with any outliers and any samples that calibration left over."""
    with_fixed_ranges: Callable[[], ir.Model] | None = None
    """The graph to read encodings from."""
    candidates: Sequence[SavePlan] = ()
    """For each of the record's, what saves its plan. These outlive the rest, so they must hold no float weights."""
    retry: Retry | None = None
    """Where candidates cost too much for every run: it gives the record with some, once the gate has failed."""


class Strategy(Protocol):
    def search(self, samples: Samples) -> Planned: ...

    def follow(self, plan: Path, samples: Samples | None) -> Planned:
        """The samples only serve the report."""

    def from_statistics(self, path: Path) -> Planned: ...

    def collect(self, samples: Dataset, output: Path, shard: tuple[int, int]) -> Summary: ...
