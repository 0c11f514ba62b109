"""The edits with which a target meets its runtime's quirks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from calib.graph.edit import Editor
from calib.graph.layers import Layer
from calib.numerics.schemes import Parameters, Range, Scheme


@dataclass(frozen=True)
class Lowering:
    """A model whose quantizers and weights are written, and what the plan said of its nodes."""

    editor: Editor
    static_layers: Mapping[Layer, Scheme]
    float_layers: Sequence[Layer]
    float_nodes: Sequence[ir.Node]
    """Those of `float_layers`, and the others that must not become integer kernels."""
    half_nodes: Sequence[ir.Node]


@dataclass(frozen=True)
class Passes:
    """In the order in which they run."""

    opset: Callable[[ir.Model], int] = lambda model: 0
    """The least that `on_float` needs."""
    on_float: tuple[Callable[[ir.Model], None], ...] = ()
    parameters: Callable[[ir.Value, ir.Node | None, Range, Scheme], Parameters] = lambda value, reader, span, scheme: (
        scheme.parameters(span)
    )
    """A tensor's scale and zero point: as it is written, or as one node reads it."""
    on_quantized: tuple[Callable[[Lowering], None], ...] = ()
    on_finished: tuple[Callable[[ir.Model], None], ...] = ()
    """After nodes are put in float16."""
