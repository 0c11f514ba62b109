"""What calib knows of a runtime that a model ships on."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from calib.graph.layers import Kind, Layer
from calib.graph.rows import has_plain_patches
from calib.numerics.schemes import Scheme
from calib.targets.forms import Form
from calib.targets.passes import Passes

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
    integer_bias: bool = True
    half_scales: bool = False
    """Whether quantizers take and give float16, with no Cast around them."""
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
    wide_scheme: str | None = None
    """16-bit activations that have integer kernels, which the search may give to sensitive layers."""
    integer_kinds: frozenset[Kind] = MULTIPLYING
    quantized_outputs: frozenset[Kind] = frozenset({Kind.CONV})
    """The layers whose kernel needs a quantizer behind it."""
    folds_constants: bool = True
    """Whether Cast, Mul and the like of constants are computed once, at load. If not, DequantizeLinear reads them."""
    has_runtime_ops: bool = False
    """Whether ONNX Runtime's own kernels run it, so that ops outside the ONNX standard may be written."""
    multiplies_patches: bool = True
    """Whether a dynamic convolution is written as a matrix product, which is five times as fast as ConvInteger."""
    pair_limit: int | None = None
    """The most that two neighbouring int8 weights may add up to before a kernel saturates."""
    knows_pairs: Callable[[Layer], bool] = lambda layer: layer.kind is not Kind.CONV_TRANSPOSE
    """Whether a layer's kernel adds the columns 2i and 2i + 1 of `graph/rows.py`."""
    aims_at_speed: bool = False
    """Whether the default profile is of its kernels, so that a layer that is slower in integers can stay in float."""
    architecture: str | None = None
    """Of the CPUs whose profiles tell its speed, if any do."""
    passes: Passes = field(default_factory=Passes)
    cpu_settings: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Session settings under which ONNX Runtime on x86 computes what the target would."""
    warnings: tuple[str, ...] = ()
    """For every report on a model that was made for it."""
    provider: str | None = None
    """The `--provider` that runs it on any machine, once its extra is installed."""

    @property
    def is_native(self) -> bool:
        """Whether ONNX Runtime on any x86 CPU runs its models as they are. The others name their target."""
        return self.architecture == "x86" and not self.cpu_settings

    @property
    def stored_kinds(self) -> frozenset[Kind]:
        """The layers that can take the weights form. A table restores only the rows that it looks up."""
        return frozenset(Kind if self.folds_constants else {Kind.TABLE})

    def takes_unsigned_weights(self, layer: Layer, form: Form, scheme: Scheme) -> bool:
        """Where there is a uint8 kernel and no int8 one. Products of two uint8 never saturate."""
        if form is not Form.STATIC:
            return form.is_integer and layer.kind is Kind.CONV
        return layer.kind is Kind.PRODUCT and scheme.lowest == 0

    def as_product(self, layer: Layer, form: Form) -> bool:
        return self.multiplies_patches and form.shares_ranges and has_plain_patches(layer)


def types(names: str) -> frozenset[ir.DataType]:
    return frozenset(ir.DataType[name.upper()] for name in names.split())
