"""Inputs that do not come from the data: fixed values, empty caches and the first state."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.data.conform import UNNAMED, cast, conform
from calib.data.dataset import Feed
from calib.data.files.arrays import open_arrays
from calib.data.options import DataOptions
from calib.data.signature import TensorSpec
from calib.errors import InputError, suggest

_CACHE = re.compile(r"past_key_values|past_(key|value)|past[._]?\d|past$|(key|value|k|v|kv)_cache", re.IGNORECASE)
_CACHE_SWITCH = "use_cache_branch"


def is_cache(spec: TensorSpec) -> bool:
    """Whether this is part of a decoder's key/value cache, whose empty form follows from its shape."""
    open_axes = sum(isinstance(size, str) for size in spec.shape or ())
    return spec.name == _CACHE_SWITCH or (
        bool(_CACHE.match(spec.name)) and len(spec.shape or ()) > 2 and open_axes <= 2
    )


@dataclass(frozen=True)
class Supplied:
    inputs: tuple[TensorSpec, ...]
    fixed: Mapping[str, NDArray[Any]]
    """A single value stands for a whole tensor of it."""
    states: frozenset[str]

    @classmethod
    def parse(cls, inputs: tuple[TensorSpec, ...], options: DataOptions) -> "Supplied":
        specs = {spec.name: spec for spec in inputs}
        states = [name for _, name in options.state]
        for flag, names in (("--input", [name for name, _ in options.inputs]), ("--state", states)):
            for name in names:
                if name not in specs:
                    raise InputError(flag, f"the model has no input {name!r}", suggest(name, specs))
                if names.count(name) > 1:
                    raise InputError(flag, f"{name} is set twice", "Remove one.")
        fixed = {name: _value(text, specs[name]) for name, text in options.inputs}
        for name in states:
            if specs[name].shape is None and name not in fixed:
                fix = f"Give its first value with --input {name}=FILE.npy."
                raise InputError("--state", f"the model does not state the shape of {name}", fix)
        return cls(inputs, fixed, frozenset(states))

    @property
    def wanted(self) -> tuple[TensorSpec, ...]:
        """The inputs that are left for the data."""
        return tuple(spec for spec in self.taken if not is_cache(spec))

    @property
    def taken(self) -> tuple[TensorSpec, ...]:
        """The inputs that the data may fill: the wanted ones, and caches."""
        return tuple(spec for spec in self.inputs if spec.name not in self.fixed and spec.name not in self.states)

    def complete(self, feed: Feed) -> Feed:
        """The feed with every input, in the model's order."""
        return {spec.name: feed[spec.name] if spec.name in feed else self._fill(spec, feed) for spec in self.inputs}

    def _fill(self, spec: TensorSpec, feed: Feed) -> NDArray[Any]:
        value = self.fixed.get(spec.name)
        if value is not None and (value.ndim or spec.shape is None):
            return value
        named: dict[int | str, int] = {}
        for other in self.inputs:
            if other.name in feed and other.shape:
                named.update(zip(other.shape, feed[other.name].shape, strict=True))
        named.pop("?", None)
        shape = [size if isinstance(size, int) else named.get(size, 1) for size in spec.shape or ()]
        if value is None and is_cache(spec) and spec.name != _CACHE_SWITCH:
            axes = [axis for axis, size in enumerate(spec.shape or ()) if isinstance(size, str)]
            if len(axes) == 2:
                shape[axes[0]] = next((len(array) for array in feed.values() if array.ndim), 1)
            if axes and axes[-1] > 0 and "batch" not in str((spec.shape or ())[axes[-1]]):
                shape[axes[-1]] = 0
        return np.zeros(shape, spec.dtype) if value is None else np.full(shape, value, spec.dtype)


def _value(text: str, spec: TensorSpec) -> NDArray[Any]:
    subject = f"--input {spec.name}"
    if text.lower().endswith(".npy"):
        array = open_arrays(Path(text))[UNNAMED].whole()
    elif spec.dtype.kind == "O":
        array = np.array(text)
    else:
        try:
            array = np.array(json.loads(f"[{text.lower()}]"))
        except (ValueError, RecursionError) as error:
            fix = "Give a number, true or false, a list such as [1,2], or a .npy file."
            raise InputError(subject, f"{text!r} is not a value", fix) from error
        array = array[0, ...] if len(array) == 1 else array
    return conform(array, spec, subject) if array.ndim else cast(array, spec, subject)
