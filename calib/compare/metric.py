"""A team's own measure of quality."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from calib.compare.runner import Runner
from calib.data.dataset import Dataset, Feed, Sample
from calib.errors import InputError
from calib.objective.results import MetricResult
from calib.progress import Progress
from calib.user_code import load_function


@dataclass(frozen=True)
class Prediction:
    """One sample, and what the model being scored gave for it."""

    name: str
    inputs: Feed
    label: int | None
    outputs: dict[str, Any]
    _reference: Runner | None = field(repr=False)

    @cached_property
    def float_outputs(self) -> dict[str, Any]:
        """What the float model gives, for a measure that needs no labels."""
        return self._reference(Sample(self.name, self.inputs)) if self._reference else self.outputs


def load_metric(spec: str) -> Callable[[Iterator[Prediction]], Any]:
    return load_function(spec, "metric")


def measure_metric(
    spec: str, reference: Runner, candidate: Runner, samples: Dataset, progress: Progress
) -> MetricResult:
    """The function is called once for each model. It draws predictions one by one, so none need be kept."""
    function = load_metric(spec)

    def predictions(runner: Runner, stage: str) -> Iterator[Prediction]:
        for done, sample in enumerate(samples, 1):
            other = None if runner is reference else reference
            yield Prediction(sample.name, sample.feed, sample.label, runner(sample), other)
            progress(stage, done, len(samples))

    def score(runner: Runner, stage: str) -> float | None:
        try:
            value = float(function(predictions(runner, stage)))
        except InputError:
            raise
        except (Exception, SystemExit) as error:  # the caller's own code may raise anything
            fix = "Make it a function that takes an iterator of predictions and returns a number."
            raise InputError(spec, f"the metric failed with {error!r}", fix) from error
        if runner.frugal:
            runner.close()
        return value if math.isfinite(value) else None

    before = score(reference, "Scoring the float model")
    return MetricResult(spec.rpartition(":")[2], before, score(candidate, "Scoring the quantized model"))
