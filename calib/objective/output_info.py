"""What the graph, the data and a `config.json` say about an output's task."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.graph.walk import input_of, op_of
from calib.objective.expected import Array, Expected
from calib.objective.labels import as_class
from calib.objective.options import CompareOptions
from calib.runtime.values import as_array

# These change how an output is packed, and not what it means.
_PACKING = {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "ai.onnx.ml.ZipMap"}
LARGEST_FRACTION = 1.001
"""A sigmoid may round to just over 1, and at which inputs depends on the CPU."""


@dataclass(frozen=True)
class OutputInfo:
    name: str
    expected: Sequence[Expected]
    options: CompareOptions
    op: str
    """The last op that gave the output its meaning."""
    config: Mapping[str, Any]
    selected: Mapping[str, frozenset[str]]
    """The outputs that depend on a choice of rows, each with the ops that choose."""
    folder: Path | None = None
    """Where the model's configs and vocabulary are."""
    metadata: Mapping[str, str] = field(default_factory=dict)

    def of(self, name: str) -> "OutputInfo":
        """The same for another output, whose last op is left unknown."""
        return replace(self, name=name, op="")

    @cached_property
    def arrays(self) -> list[Array]:
        """The output in each sample that has any. For numeric outputs only."""
        return [array for one in self.expected if (array := one.numbers(self.name)).size]

    @cached_property
    def kind(self) -> str:
        """NumPy's letter for its type."""
        return str(as_array(self.expected[0].outputs[self.name])[0].dtype.kind)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """In the first sample. Empty unless the output holds numbers, with as many axes in every sample."""
        is_regular = self.kind in "fiub" and len({array.ndim for array in self.arrays}) == 1
        return self.arrays[0].shape if is_regular else ()

    @property
    def is_real(self) -> bool:
        return self.kind == "f" and bool(self.shape)

    def is_fixed(self, axis: int) -> bool:
        return len({array.shape[axis] for array in self.arrays}) == 1

    @cached_property
    def row_width(self) -> int:
        """How many values it has for each item of a batch, if they form one row of fixed length. Otherwise 0."""
        if not self.shape or len({array.shape[1:] for array in self.arrays}) > 1:
            return 0
        if len(self.shape) == 1:
            return 1 if self.is_fixed(0) and self.shape[0] in (1, *self._batch_sizes) else 0
        return int(np.prod(self.shape[1:])) if sum(size > 1 for size in self.shape[1:]) <= 1 else 0

    @cached_property
    def bounds(self) -> tuple[float, float]:
        return float(min(array.min() for array in self.arrays)), float(max(array.max() for array in self.arrays))

    @property
    def is_fraction(self) -> bool:
        return self.bounds[0] >= 0 and self.bounds[1] <= LARGEST_FRACTION

    @property
    def labels(self) -> list[Any]:
        """Those of the samples, if this output may be the one that they are for."""
        is_other = self.options.label_output not in (None, self.name)
        labels = [as_class(one.sample.label) for one in self.expected if one.sample.label is not None]
        return [] if is_other else labels

    def is_named(self, pattern: str) -> bool:
        return re.search(pattern, self.name, re.IGNORECASE) is not None

    def is_architecture(self, pattern: str) -> bool:
        """Whether config.json names such a class of Hugging Face's."""
        return re.search(pattern, str(self.config.get("architectures", ""))) is not None

    @property
    def _batch_sizes(self) -> set[int]:
        return {len(array) for array in self.expected[0].sample.feed.values() if array.ndim > 1}


def last_op(value: ir.Value) -> str:
    node = value.producer()
    while node is not None and op_of(node) in _PACKING and (source := input_of(node, 0)) is not None:
        node = source.producer()
    return op_of(node)


def class_names(config: Mapping[str, Any], metadata: Mapping[str, str]) -> dict[int, str]:
    """From Ultralytics' metadata or from config.json. They are only shown, so any that cannot be read are left out."""
    try:
        names = ast.literal_eval(metadata["names"]) if "names" in metadata else config.get("id2label", {})
        return {int(index): str(name) for index, name in names.items()}
    except (AttributeError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return {}


def config_folder(model: Path) -> Path:
    """transformers.js keeps its graphs in a folder of their own."""
    folder = model.absolute().parent
    return folder.parent if folder.name == "onnx" and not (folder / "config.json").exists() else folder


def read_config(folder: Path) -> Mapping[str, Any]:
    """Hugging Face's description of a model. It is only a hint, so a file that is something else is passed over."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}
