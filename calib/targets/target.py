"""What calib knows of a runtime that a model ships on."""

from collections.abc import Callable
from dataclasses import dataclass

from calib.graph.edit import Editor
from calib.graph.layers import Kind, Layer
from calib.numerics.schemes import Scheme
from calib.targets.forms import Form

MULTIPLYING = frozenset({Kind.CONV, Kind.CONV_TRANSPOSE, Kind.LINEAR, Kind.PRODUCT})
RUNTIME_RANGE_OPS = frozenset({"ConvInteger", "MatMulInteger", "DynamicQuantizeLinear"})
QLINEAR_OPS = frozenset({"QLinearConv", "QLinearMatMul"})


@dataclass(frozen=True)
class KernelRates:
    per_product: float
    per_output: float
    per_weight: float


@dataclass(frozen=True)
class Rates:
    """In nanoseconds."""

    float_dense: KernelRates
    integer_dense: KernelRates
    float_depthwise: KernelRates
    integer_depthwise: KernelRates
    has_fast_kernel: Callable[[Layer], bool]
    """An integer layer without one multiplies no faster than float."""
    per_node: float
    # The rest are for one element.
    quantize: float
    dequantize: float
    find_range: float
    elementwise: float
    relayout: float
    """Between the memory layouts of float and integer convolutions."""

    def time(self, kernel: KernelRates, products: float, outputs: float, weights: float) -> float:
        return self.per_node + products * kernel.per_product + outputs * kernel.per_output + weights * kernel.per_weight


@dataclass(frozen=True)
class Target:
    name: str
    schemes: tuple[str, ...]
    """The first is the default."""
    forms: frozenset[Form]
    rates: Rates
    weights: tuple[str, ...] = ("int8",)
    aims_at_speed: bool = False
    """Whether `rates` are its own, so that a layer that is slower in integers can be left in float."""
    wide_scheme: str | None = None
    """16-bit activations that have integer kernels, which the search may give to sensitive layers."""
    integer_kinds: frozenset[Kind] = MULTIPLYING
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
    pair_limit: int | None = None
    """The most that two neighbouring int8 weights may add up to before a kernel saturates."""
    takes_unsigned_weights: Callable[[Layer, Form, Scheme], bool] = lambda layer, form, scheme: False
    integer_barrier: Callable[[Layer, Scheme], Callable[[Editor], None]] | None = None
    """Reads a static layer before the graph is edited, and gives the edit that keeps fusions from spoiling it."""
    forbidden_ops: frozenset[str] = frozenset()
    vendor_ops: bool = True
    """Whether ONNX Runtime's own op domain is understood."""
    static_shapes: bool = False
