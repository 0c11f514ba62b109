"""onnxruntime-web on WebGPU. Only weights are quantized, so that every product runs on the GPU."""

from dataclasses import replace

from calib.graph.packed import pack_products
from calib.targets import web
from calib.targets.forms import Form
from calib.targets.target import QLINEAR_OPS, RUNTIME_RANGE_OPS

# WebGPU has no kernel for these, so each would go to the CPU and back.
_INTEGER_PRODUCTS = RUNTIME_RANGE_OPS | QLINEAR_OPS | {"MatMulIntegerToFloat", "DynamicQuantizeMatMul"}

TARGET = replace(
    web.TARGET,
    name="webgpu",
    accepts=replace(web.TARGET.accepts, forbidden_ops=_INTEGER_PRODUCTS),
    forms=frozenset({Form.WEIGHTS, Form.FLOAT}),
    integer_kinds=frozenset(),
    # There the runtime makes no MatMulNBits of its own, and would dequantize the weights in every run.
    passes=replace(web.TARGET.passes, on_finished=(pack_products,)),
    warnings=("Load it with transformers.js 4 or newer. Its speeds here are a CPU's, and say nothing of WebGPU.",),
)
