"""A team's own measure of quality."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from calib.data.dataset import Feed, Label, Sample
from calib.errors import InputError
from calib.objective.expected import Outputs
from calib.user_code import UserFunction, function_name, load_function


@dataclass(frozen=True)
class Prediction:
    """One sample, and what the model being scored gave for it."""

    name: str
    inputs: Feed
    label: Label | None
    outputs: dict[str, Any]
    _reference: Callable[[], Outputs] | None = field(repr=False)

    @classmethod
    def of(cls, sample: Sample, outputs: Outputs, reference: Callable[[], Outputs] | None = None) -> "Prediction":
        return cls(sample.name, sample.feed, sample.label, dict(outputs), reference)

    @cached_property
    def float_outputs(self) -> dict[str, Any]:
        """What the float model gives, for a measure that needs no labels."""
        return dict(self._reference()) if self._reference else self.outputs


class Metric:
    def __init__(self, given: UserFunction) -> None:
        self._function, self._subject = load_function(given, "metric"), function_name(given)
        self.name = self._subject.rpartition(":")[2]

    def score(self, predictions: Iterable[Prediction]) -> float | None:
        """The function draws predictions one by one, so none need be kept. None stands for NaN and infinity."""
        try:
            value = float(self._function(iter(predictions)))
        except InputError:
            raise
        except (Exception, SystemExit) as error:  # the caller's own code may raise anything
            fix = "Make it a function that takes an iterator of predictions and returns a number."
            raise InputError(self._subject, f"the metric failed with {error!r}", fix) from error
        return value if math.isfinite(value) else None
