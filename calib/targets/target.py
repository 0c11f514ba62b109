"""What calib knows of a runtime that a model ships on."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from calib.graph.edit import Editor
from calib.graph.layers import Kind, Layer
from calib.graph.rows import has_plain_patches
from calib.numerics.schemes import Range, Scheme
from calib.targets.forms import Form
from calib.targets.ort_fusions import one_input_sum

METADATA_KEY = "calib.target"
"""Names the target in a model that is meant for another runtime than the one that calib runs on."""
MULTIPLYING = frozenset({Kind.CONV, Kind.CONV_TRANSPOSE, Kind.LINEAR, Kind.PRODUCT})
RUNTIME_RANGE_OPS = frozenset({"ConvInteger", "MatMulInteger", "DynamicQuantizeLinear"})
QLINEAR_OPS = frozenset({"QLinearConv", "QLinearMatMul"})


@dataclass(frozen=True)
class Accepted:
    """What a runtime takes from any tool, which is more than calib writes for it."""

    activations: frozenset[ir.DataType]
    weights: frozenset[ir.DataType]
    symmetric_only: bool = False
    blocked_weights: bool = True
    forbidden_ops: frozenset[str] = frozenset()
    vendor_ops: bool = True
    """Whether ONNX Runtime's own op domain is understood."""
    static_shapes: bool = False
    node_rules: Callable[[ir.Node], Iterable[str]] = lambda node: ()
    """Gives the rules of its own that a node breaks."""
    notes: Callable[[ir.Model], Iterable[str]] = lambda model: ()


@dataclass(frozen=True)
class Target:
    name: str
    accepts: Accepted
    schemes: tuple[str, ...]
    """The first is the default."""
    forms: frozenset[Form]
    weights: tuple[str, ...] = ("int8",)
    aims_at_speed: bool = False
    """Whether the default profile is of its kernels, so that a layer that is slower in integers can stay in float."""
    architecture: str | None = None
    """Of the CPUs whose profiles tell its speed, if any do."""
    has_runtime_ops: bool = False
    """Whether ONNX Runtime's own CPU kernels run it, so that ops outside the ONNX standard may be written."""
    multiplies_patches: bool = False
    """Whether a dynamic convolution is written as a matrix product, which is five times as fast as ConvInteger."""
    blocks_channels: bool = False
    """Whether float convolutions run in a memory layout of their own, which is worth staying in."""
    stored_kinds: frozenset[Kind] = frozenset(Kind)
    """The layers that can take the weights form."""
    casts_integers: bool = True
    """Whether stored integers may be read by Cast. If not, only DequantizeLinear reads them."""
    wide_scheme: str | None = None
    """16-bit activations that have integer kernels, which the search may give to sensitive layers."""
    integer_kinds: frozenset[Kind] = MULTIPLYING
    quantized_outputs: frozenset[Kind] = frozenset({Kind.CONV})
    """The layers whose kernel needs a quantizer behind it."""
    joins_regions: bool = True
    """Whether Add, pooling and the like run on integers between layers."""
    integer_bias: bool = True
    quantized_skip: bool = False
    """Whether a float Add should read the quantized copy of its skip input."""
    half_quantizers: bool = False
    """Whether a float16 model's quantizers take and give float16, with no Cast around them."""
    has_erf: bool = True
    """If not, a spelled-out GELU is joined into one op."""
    least_range: float = 0.0
    sixteen_bit_sigmoid: bool = False
    """Whether a 16-bit Sigmoid must have a scale of 1/65536."""
    gate_input_range: Range | None = None
    """If set, the 16-bit Sigmoid in `x * Sigmoid(x)` reads a copy of x that is quantized over this range."""
    pair_limit: int | None = None
    """The most that two neighbouring int8 weights may add up to before a kernel saturates."""
    knows_pairs: Callable[[Layer], bool] = lambda layer: layer.kind is not Kind.CONV_TRANSPOSE
    """Whether a layer's kernel adds the columns 2i and 2i + 1 of `graph/rows.py`."""
    takes_unsigned_weights: Callable[[Layer, Form, Scheme], bool] = lambda layer, form, scheme: False
    float_barrier: Callable[[Editor, ir.Graph, ir.Value], ir.Value] = one_input_sum
    """A no-op that keeps ONNX Runtime from quantizing the float node behind it."""
    integer_barrier: Callable[[Layer, Scheme], Callable[[Editor], None]] | None = None
    """Reads a static layer before the graph is edited, and gives the edit that keeps fusions from spoiling it."""
    work_around: Callable[[ir.Model], None] = lambda model: None
    """A last edit that steers clear of the runtime's defects, and changes no result."""
    cpu_settings: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Session settings under which ONNX Runtime on x86 computes what the target would."""
    warnings: tuple[str, ...] = ()
    """For every report on a model that was made for it."""
    provider: str | None = None
    """The `--provider` that runs it on any machine, once its extra is installed."""

    def as_product(self, layer: Layer, form: Form) -> bool:
        return self.multiplies_patches and form.shares_ranges and has_plain_patches(layer)


def types(names: str) -> frozenset[ir.DataType]:
    return frozenset(ir.DataType[name.upper()] for name in names.split())
