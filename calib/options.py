"""What the user asks of a quantization. Whatever is set binds the search."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from calib.errors import InputError, flag_of, suggest
from calib.levels import LEVELS

CHOICES: dict[str, tuple[str, ...]] = {
    "method": ("minmax", "percentile", "entropy", "mse", "cautious"),
    "effort": ("fast", "default", "max"),
    "optimize": ("speed", "size", "coverage"),
    "activations": ("auto", "static", "dynamic", "per-sample", "per-row", "rotated"),
    "scheme": ("qasymmu8", "qasymms8", "qsymms8", "qsymm16", "qasymmu16"),
    "weights": ("int8", "int4", "float16", *LEVELS),
    "float_type": ("float32", "float16"),
    "file_names": ("same", "transformers.js"),
    "io": ("float", "quantized"),
    "target": ("cpu", "arm", "openvino", "tensorrt", "qnn", "web", "webgpu"),
}
DEFAULT_LIMIT = 512
"""The samples that `run` takes from its data unless told otherwise."""
BLOCK_SIZES = (16, 32, 64, 128, 256)
"""Those that ONNX Runtime's MatMulNBits has kernels for."""


def _check(settings: Any, subject: str = "") -> None:
    """Refuse a value that is not on offer, and bring choices to lower case."""
    for item in fields(settings):
        value, flag = getattr(settings, item.name), subject or flag_of(item.name)
        if value is not None and item.name in CHOICES:
            if str(value).lower() not in CHOICES[item.name]:
                raise InputError(
                    flag, f"{item.name} cannot be {value!r}", f"Choose from {', '.join(CHOICES[item.name])}."
                )
            object.__setattr__(settings, item.name, value.lower())
        elif value is not None and item.name == "block_size" and not (isinstance(value, int) and value in BLOCK_SIZES):
            raise InputError(flag, f"a block cannot hold {value!r} weights", f"Choose from {BLOCK_SIZES}.")


@dataclass(frozen=True)
class Rule:
    """Settings for the layers that `match` names. For each setting, the last rule that has it wins."""

    match: str
    """A node name, a pattern with * and ?, or an op type."""
    exclude: bool | None = None
    method: str | None = None
    activations: str | None = None
    scheme: str | None = None
    weights: str | None = None
    block_size: int | None = None
    per_tensor: bool | None = None

    def __post_init__(self) -> None:
        _check(self, f"the rule for {self.match!r}")

    @classmethod
    def from_table(cls, table: Mapping[str, Any], source: object) -> "Rule":
        """From a `[[rules]]` table of a settings file."""
        values = {key.replace("-", "_"): value for key, value in table.items()}
        known = [item.name for item in fields(cls)]
        for key in sorted(values.keys() - known):
            raise InputError(source, f"a rule has the unknown key {key!r}", suggest(key, known))
        if not isinstance(values.get("match"), str):
            raise InputError(source, "a rule says nothing of its layers", 'Give it `match = "PATTERN or op type"`.')
        for key in ("exclude", "per_tensor"):
            if not isinstance(values.get(key, False), bool):
                raise InputError(source, f"a rule's {key} is {values[key]!r}", "Set it to true or false.")
        try:
            return cls(**values)
        except InputError as error:
            raise InputError(source, f"in {error.subject}, {error.cause}", error.fix) from error


@dataclass(frozen=True, kw_only=True)
class Serving:
    """Where and how the model will run. Plans and timings are made for that."""

    profile: str | None = None
    """A file that `calib profile` wrote, or the name of a profile that ships with calib."""
    serve_threads: int = 1
    serve_batch: int = 1
    """How many samples go into one call."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "profile", None if self.profile is None else str(self.profile))
        for name in ("serve_threads", "serve_batch"):
            if not isinstance(count := getattr(self, name), int) or count < 1:
                raise InputError(flag_of(name), f"{count!r} is not a count", "Give a whole number, 1 or more.")

    def stated(self) -> dict[str, Any]:
        """The fields of this class that are not at their defaults."""
        return {item.name: value for item in fields(Serving) if (value := getattr(self, item.name)) != item.default}


@dataclass(frozen=True)
class Options(Serving):
    method: str | None = None
    """How ranges are chosen. By default the search picks."""
    exclude: Sequence[str] = ()
    """Node names, patterns or op types to keep in float."""
    effort: str = "default"
    optimize: str | None = None
    """By default `speed`, or `coverage` where the target or the format makes a CPU's speed beside the point."""
    activations: str = "auto"
    scheme: str | None = None
    """By default the target's first."""
    weights: str = "int8"
    block_size: int | None = None
    """For int4. The default is 32."""
    per_tensor: bool = False
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict, hash=False)
    io: str = "float"
    target: str = "cpu"
    rules: Sequence[Rule] = ()
    file_names: str = "same"
    """For a model folder."""
    float_type: str | None = None
    """Of all that is not integer. By default float32, or float16 with float16 weights."""
    integer_only: bool = False
    """Quantize every node, for an NPU that has no float at all."""
    aim: float | None = None
    """The fidelity that the search must reach, in decibels. By default it follows from the thresholds."""
    portable: bool = False
    """Keep weights safe on x86 without VNNI, even if the profile is of a CPU that has it."""
    standard_ops: bool = False
    """Write only ops of the ONNX standard, even where one of ONNX Runtime's own is faster."""
    cache: str | None = None
    """A folder in which `run` keeps what it measures, for later runs on the same model and data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "cache", None if self.cache is None else str(self.cache))
        _check(self)
        if self.aim is not None and not math.isfinite(self.aim):
            raise InputError("--aim", f"{self.aim} is not a finite number", "Give decibels, as in --aim 30.")
        if self.aim is not None and self.effort == "fast":
            raise InputError("--aim", "--effort fast makes no search that could aim", "Leave one of them out.")
        if isinstance(self.exclude, str):
            object.__setattr__(self, "exclude", (self.exclude,))
        for name, (low, high) in self.ranges.items():
            if not (low <= high and math.isfinite(low) and math.isfinite(high) and max(-low, high) < 3.4e38):
                raise InputError("--range", f"{low:g} to {high:g} for {name!r} is not a range", "Give finite MIN:MAX.")
