"""onnxruntime-web. On WebAssembly its kernels are ONNX Runtime's, and add products in 32 bits."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from calib.graph.packed import pack_products
from calib.graph.walk import attribute
from calib.targets import cpu
from calib.targets.forms import Form
from calib.targets.target import QLINEAR_OPS, RUNTIME_RANGE_OPS, Accepted, types

# WebGPU has no kernel for these, so each would go to the CPU and back.
_INTEGER_PRODUCTS = RUNTIME_RANGE_OPS | QLINEAR_OPS | {"MatMulIntegerToFloat", "DynamicQuantizeMatMul"}


def _notes(model: ir.Model) -> Iterator[str]:
    if any(node.op_type == "MatMulNBits" and attribute(node, "bits", 4) != 4 for node in model.graph.all_nodes()):
        yield "It needs transformers.js 4 or newer, since version 3 has MatMulNBits only for 4 bits."


WEB = replace(
    cpu.CPU,
    name="web",
    # The build of the runtime that transformers.js 4 loads in a browser lacks this op.
    accepts=Accepted(
        types("uint8 int8"), cpu.CPU.accepts.weights, forbidden_ops=frozenset({"GatherBlockQuantized"}), notes=_notes
    ),
    schemes=("qasymmu8",),
    aims_at_speed=False,
    architecture=None,
    blocks_channels=False,
    pair_limit=None,
    cpu_settings=cpu.NO_SATURATION,
)

WEBGPU = replace(
    WEB,
    name="webgpu",
    accepts=replace(WEB.accepts, forbidden_ops=_INTEGER_PRODUCTS),
    forms=frozenset({Form.WEIGHTS, Form.FLOAT}),
    integer_kinds=frozenset(),
    has_runtime_ops=False,
    # There the runtime makes no MatMulNBits of its own, and would dequantize the weights in every run.
    work_around=pack_products,
    warnings=("Load it with transformers.js 4 or newer. Its speeds here are a CPU's, and say nothing of WebGPU.",),
)
"""Only weights are quantized, so that every product runs on the GPU."""
