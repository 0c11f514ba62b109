"""Whether this CPU's 8-bit products overflow."""

from functools import cache

import numpy as np
import onnx
import onnxruntime as ort

from calib.runtime.machine import CPU_PROVIDER

_PRODUCT = """<ir_version: 8, opset_import: ["": 17]> overflow (uint8[16,64] values) => (int32[16,16] sums) {
    sums = MatMulInteger(values, weights)
}"""


@cache
def saturates() -> bool:
    """True on x86 without VNNI. A CPU's flags do not say which kernels run, so one is tried."""
    model, options = onnx.parser.parse_model(_PRODUCT), ort.SessionOptions()
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((64, 16), 127, np.int8), "weights"))
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options, providers=[CPU_PROVIDER])
    sums = session.run(None, {"values": np.full((16, 64), 255, np.uint8)})[0]
    return bool((sums != 64 * 255 * 127).any())
