"""Intel's OpenVINO on x86, whose kernels saturate without VNNI as ONNX Runtime's do."""

from calib.graph.layers import Kind, Layer
from calib.targets import cpu
from calib.targets.forms import Form
from calib.targets.ort_fusions import keep_in_float
from calib.targets.passes import Passes
from calib.targets.target import RUNTIME_RANGE_OPS, Accepted, Target, types


def _knows_pairs(layer: Layer) -> bool:
    """With an odd number of input channels, as in a picture's first layer, it pairs other weights than ONNX Runtime."""
    return cpu.TARGET.knows_pairs(layer) and not (layer.kind is Kind.CONV and layer.weights[0].shape[1] % 2)


TARGET = Target(
    "openvino",
    Accepted(types("uint8 int8"), types("uint8 int8 uint4 int4"), forbidden_ops=RUNTIME_RANGE_OPS),
    schemes=("qasymmu8", "qasymms8", "qsymms8"),
    forms=frozenset({Form.STATIC, Form.WEIGHTS, Form.FLOAT}),
    pair_limit=cpu.PAIR_LIMIT,
    knows_pairs=_knows_pairs,
    passes=Passes(on_quantized=(keep_in_float,)),
    provider="openvino",
)
