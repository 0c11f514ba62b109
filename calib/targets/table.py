"""The targets, as data."""

from dataclasses import dataclass

from calib.graph.layers import Kind
from calib.plan.model import Form

_MULTIPLYING = frozenset({Kind.CONV, Kind.CONV_TRANSPOSE, Kind.LINEAR, Kind.PRODUCT})
_INTEGER_OPS = frozenset({"ConvInteger", "MatMulInteger", "DynamicQuantizeLinear"})


@dataclass(frozen=True)
class Target:
    name: str
    schemes: tuple[str, ...]
    """The first is the default."""
    forms: frozenset[Form]
    weights: tuple[str, ...] = ("int8",)
    wide_scheme: str | None = None
    """16-bit activations that have integer kernels, which the search may give to sensitive layers."""
    integer_kinds: frozenset[Kind] = _MULTIPLYING
    quantized_outputs: frozenset[Kind] = frozenset({Kind.CONV})
    """The layers whose kernel needs a quantizer behind it."""
    joins_regions: bool = True
    """Whether Add, pooling and the like run on integers between layers."""
    integer_bias: bool = True
    per_channel_matmul: bool = True
    quantized_skip: bool = False
    """Whether a float Add should read the quantized copy of its skip input."""
    least_range: float = 0.0
    sixteen_bit_sigmoid: bool = False
    """Whether a 16-bit Sigmoid must have a scale of 1/65536."""
    forbidden_ops: frozenset[str] = frozenset()
    is_onnxruntime: bool = False
    """Whether its kernels are ONNX Runtime's own, whose fusions must be steered."""
    vendor_ops: bool = True
    """Whether ONNX Runtime's own op domain is understood."""
    static_shapes: bool = False


TARGETS = {
    target.name: target
    for target in (
        Target(
            "cpu",
            schemes=("qasymmu8", "qasymms8", "qsymms8", "qsymm16", "qasymmu16"),
            forms=frozenset(Form),
            weights=("int8", "int4"),
            is_onnxruntime=True,
            integer_kinds=_MULTIPLYING - {Kind.CONV_TRANSPOSE},
        ),
        Target(
            "arm",
            schemes=("qasymms8", "qasymmu8", "qsymms8"),
            forms=frozenset(Form),
            weights=("int8", "int4"),
            is_onnxruntime=True,
            integer_kinds=_MULTIPLYING - {Kind.CONV_TRANSPOSE},
        ),
        Target(
            "openvino",
            schemes=("qasymmu8", "qasymms8", "qsymms8"),
            forms=frozenset({Form.STATIC, Form.WEIGHTS, Form.FLOAT}),
            forbidden_ops=_INTEGER_OPS,
        ),
        Target(
            "tensorrt",
            schemes=("qsymms8",),
            forms=frozenset({Form.STATIC, Form.FLOAT}),
            quantized_outputs=frozenset(),
            joins_regions=False,
            integer_bias=False,
            quantized_skip=True,
            forbidden_ops=_INTEGER_OPS | {"QLinearConv", "QLinearMatMul"},
            vendor_ops=False,
        ),
        Target(
            "qnn",
            schemes=("qasymmu8", "qasymmu16"),
            forms=frozenset({Form.STATIC, Form.FLOAT}),
            wide_scheme="qasymmu16",
            quantized_outputs=_MULTIPLYING,
            per_channel_matmul=False,
            least_range=1e-4,
            sixteen_bit_sigmoid=True,
            forbidden_ops=_INTEGER_OPS | {"QLinearConv", "QLinearMatMul", "If", "Loop", "Scan"},
            static_shapes=True,
        ),
    )
}
