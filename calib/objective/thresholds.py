"""What a quantized model must reach."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from calib.errors import InputError, flag_of, suggest

_BOUNDS = {
    "min_sqnr": (-math.inf, math.inf),
    "min_cosine": (-1, 1),
    "min_agreement": (0, 100),
    "max_drop": (-100, 100),
    "min_speedup": (0, math.inf),
    "max_size": (0, math.inf),
    "max_memory": (0, math.inf),
    "metric_bound": (-math.inf, math.inf),
    "max_metric_loss": (-math.inf, math.inf),
    "max_kl": (0, math.inf),
    "max_perplexity_rise": (-100, math.inf),
}


def _check_bounds(limits: Any) -> None:
    for name, (low, high) in _BOUNDS.items():
        value = getattr(limits, name, None)
        if value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise InputError(flag_of(name), f"{value!r} is not a finite number", "Give one.")
        if not low <= value <= high:
            wanted = f"from {low} to {high}" if high < math.inf else f"of {low} or more"
            raise InputError(flag_of(name), f"{value:g} is out of range", f"Give a number {wanted}.")


@dataclass(frozen=True)
class OutputThresholds:
    """For one output. A field left as None takes its value from `Thresholds`."""

    min_sqnr: float | None = None
    min_cosine: float | None = None
    min_agreement: float | None = None
    ignore: bool = False
    """Measure and report this output, but keep it out of the gate."""

    def __post_init__(self) -> None:
        _check_bounds(self)

    @classmethod
    def from_table(cls, name: str, table: Mapping[str, Any]) -> "OutputThresholds":
        """From an `[outputs.NAME]` table of the settings file."""
        known = [item.name for item in fields(cls)]
        values = {key.replace("-", "_"): value for key, value in table.items()}
        for key in values.keys() - known:
            fix = suggest(key, (item.replace("_", "-") for item in known))
            raise InputError(f"[outputs.{name}]", f"unknown setting {key.replace('_', '-')!r}", fix)
        if not isinstance(values.get("ignore", False), bool):
            raise InputError(f"[outputs.{name}]", f"ignore is {values['ignore']!r}", "Set it to true or false.")
        return cls(**values)


@dataclass(frozen=True)
class Thresholds:
    """A limit replaces the default on the figure that it names. All other default checks stay."""

    min_sqnr: float | None = None
    """In decibels."""
    min_cosine: float | None = None
    min_agreement: float | None = None
    """In per cent."""
    max_drop: float | None = None
    """In points of the task's score, such as top-1 accuracy. It needs labels."""
    outputs: Mapping[str, OutputThresholds] = field(default_factory=dict, hash=False)
    """By an output's name, or a pattern with * and ?."""
    min_speedup: float | None = None
    max_size: int | None = None
    """In bytes, external data included."""
    baseline: Path | None = None
    """An earlier JSON report that this one must not fall behind."""
    metric_bound: float | None = None
    """The worst value that the quantized model's metric may have."""
    max_metric_loss: float | None = None
    """How much worse than the float model's it may be. With no limit given, 1% of the float model's value."""
    metric_lower_is_better: bool = False
    max_kl: float | None = None
    """The most KL divergence from the float model, in nats for each class or token that is chosen."""
    max_perplexity_rise: float | None = None
    """In per cent, for a language model."""
    limits: Mapping[str, float] = field(default_factory=dict, hash=False)
    """In place of default ones, by a check's kind, such as "margin shift", or by its whole name."""
    max_memory: int | None = None
    """In bytes, of the constants that the runtime holds once it has loaded the model and folded what it can."""

    def __post_init__(self) -> None:
        _check_bounds(self)
        for name, limit in self.limits.items():
            if isinstance(limit, bool) or not isinstance(limit, int | float) or not math.isfinite(limit):
                raise InputError("--set-limit", f"{limit!r}, for {name}, is not a finite number", "Give one.")

    @property
    def cost_flags(self) -> tuple[str, ...]:
        """The flags of the limits on size, memory and speed that are given."""
        costs = ("max_size", "max_memory", "min_speedup")
        return tuple(flag_of(name) for name in costs if getattr(self, name) is not None)
