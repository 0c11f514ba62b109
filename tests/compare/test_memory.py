import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from calib.graph.held import held_bytes

BODIES = {
    "plain": ("y = MatMul(x, w)", 4),
    "float16 in the file": ("wide = Cast<to=1>(half)  y = MatMul(x, wide)", 4),
    "expanded at load": (
        """low = BitwiseAnd(packed, mask)  high = BitShift<direction="RIGHT">(packed, four)
        both = Concat<axis=0>(low, high)  codes = Cast<to=3>(both)  weights = Reshape(codes, shape)
        q, s, z = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, weights, z)  y = Cast<to=1>(sums)""",
        1,
    ),
    "dequantized on each run": ("wide = DequantizeLinear(narrow, scale)  y = Gather(wide, rows)", 1),
    "tied": ("turned = Transpose(w)  a = MatMul(x, w)  y = MatMul(a, turned)", 8),
}


@pytest.mark.parametrize(("body", "bytes_a_weight"), BODIES.values(), ids=BODIES)
def test_memory_is_what_the_runtime_holds_after_folding(body, bytes_a_weight, rng, tmp_path):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        g (float[1,256] x, int64[2] rows) => (float[a,b] y)
        <uint8 mask = {{15}}, uint8 four = {{4}}, int64[2] shape = {{256, 128}}, float scale = {{0.1}}>
        {{ {body} }}
    """)
    w = rng.standard_normal((256, 128), dtype=np.float32)
    packed = rng.integers(0, 256, 256 * 64, np.uint8)
    arrays = {"w": w, "half": w.astype(np.float16), "narrow": w.astype(np.int8), "packed": packed}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC, 4
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    ort.InferenceSession(model.SerializeToString(), options)
    loaded = sum(value.const_value.nbytes for value in ir.load(tmp_path / "loaded.onnx").graph.initializers.values())

    assert held_bytes(ir.from_proto(model)) == loaded == pytest.approx(w.size * bytes_a_weight, abs=8)
