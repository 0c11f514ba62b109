"""NVIDIA's TensorRT, by its documented rules for explicit quantization."""

from calib.graph.walk import op_of, operand
from calib.targets import cpu
from calib.targets.forms import Form
from calib.targets.ort_fusions import keep_in_float
from calib.targets.passes import Lowering, Passes
from calib.targets.target import QLINEAR_OPS, RUNTIME_RANGE_OPS, Accepted, Target, types


def _quantize_skips(lowering: Lowering) -> None:
    """A residual Add joins the kernel of its convolution only if it reads the quantized copy of its other input."""
    convs = {layer.node for layer in lowering.static_layers if op_of(layer.node) == "Conv"}
    for copy in (value for layer in lowering.static_layers for value in layer.inputs):
        restore = copy.producer()
        quantize = operand(restore, 0).producer() if restore else None
        for reader, index in tuple(operand(quantize, 0).uses()) if quantize else ():
            if op_of(reader) == "Add" and reader.graph is copy.graph and operand(reader, 1 - index).producer() in convs:
                reader.replace_input_with(index, copy)


TARGET = Target(
    "tensorrt",
    Accepted(
        activations=types("int8 float8e4m3fn float4e2m1"),
        weights=types("int8 int4 float8e4m3fn float4e2m1"),
        symmetric_only=True,
        forbidden_ops=RUNTIME_RANGE_OPS | QLINEAR_OPS,
        vendor_ops=False,
        integer_bias=False,
        half_scales=True,
    ),
    schemes=("qsymms8",),
    forms=frozenset({Form.STATIC, Form.WEIGHTS, Form.FLOAT}),
    quantized_outputs=frozenset(),
    folds_constants=False,
    passes=Passes(on_quantized=(_quantize_skips, keep_in_float)),
    cpu_settings=cpu.NO_SATURATION | cpu.EXACT_ACTIVATIONS,
)
