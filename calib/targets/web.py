"""onnxruntime-web. On WebAssembly its kernels are ONNX Runtime's, and add products in 32 bits."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from calib.graph.walk import attribute
from calib.targets import cpu
from calib.targets.passes import Passes
from calib.targets.target import Accepted, types


def _notes(model: ir.Model) -> Iterator[str]:
    if any(node.op_type == "MatMulNBits" and attribute(node, "bits", 4) != 4 for node in model.graph.all_nodes()):
        yield "It needs transformers.js 4 or newer, since version 3 has MatMulNBits only for 4 bits."


TARGET = replace(
    cpu.TARGET,
    name="web",
    # The build of the runtime that transformers.js 4 loads in a browser lacks this op.
    accepts=Accepted(
        types("uint8 int8"), cpu.TARGET.accepts.weights, forbidden_ops=frozenset({"GatherBlockQuantized"}), notes=_notes
    ),
    schemes=("qasymmu8",),
    aims_at_speed=False,
    architecture=None,
    passes=Passes(on_quantized=cpu.FUSION_PASSES),
    pair_limit=None,
    cpu_settings=cpu.NO_SATURATION,
)
