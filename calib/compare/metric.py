"""A team's own measure of quality."""

import math
import runpy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from calib.compare.results import MetricResult
from calib.compare.runner import Runner
from calib.config import suggest
from calib.data.dataset import Dataset, Feed, Sample
from calib.errors import InputError
from calib.progress import Progress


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
    file, _, name = spec.rpartition(":")
    if not name.isidentifier() or not Path(file).is_file():
        raise InputError("--metric", f"{spec!r} names no Python file and function", "Write it as file.py:function.")
    if (folder := str(Path(file).resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        defined = runpy.run_path(file, run_name="calib_metric")
    except (Exception, SystemExit) as error:  # the caller's own code may raise anything
        raise InputError(file, f"importing it raised {error!r}", "Correct it there.") from error
    functions: dict[str, Callable[..., Any]] = {key: value for key, value in defined.items() if callable(value)}
    if name not in functions:
        raise InputError(file, f"has no function {name!r}", suggest(name, functions) if functions else "Define it.")
    return functions[name]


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
