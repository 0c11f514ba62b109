import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import calib
from graphs import mlp, noise, outputs, quantized, residual_cnn, sqnr


def with_quantizers(path, encodings):
    """The float graph, with a pair of quantizers behind each tensor that has an encoding in the 2.0.0 layout."""
    model = onnx.load(path)
    graph, model.opset_import[0].version, model.ir_version = model.graph, 21, 10
    for entry in encodings:
        name, scale = entry["name"], np.float32(entry["y_scale"])
        dtype = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(entry["output_dtype"].upper()))
        zero = np.broadcast_to(entry.get("y_zero_point", 0), scale.shape).astype(dtype)
        graph.initializer.extend(numpy_helper.from_array(a, f"{name}.{k}") for k, a in (("s", scale), ("z", zero)))
        for node in graph.node:
            node.input[:] = [f"{name}.d" if read == name else read for read in node.input]
        for output in graph.output:
            output.name = f"{name}.d" if output.name == name else output.name
        layout = {key: entry[key] for key in ("axis", "block_size") if key in entry}
        for op_type, source, result in (("QuantizeLinear", "", ".q"), ("DequantizeLinear", ".q", ".d")):
            graph.node.append(
                helper.make_node(op_type, [name + source, f"{name}.s", f"{name}.z"], [name + result], **layout)
            )
    return model


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (residual_cnn, {"target": "qnn"}),
        (residual_cnn, {"target": "qnn", "exclude": ["c2_node"], "rules": [calib.Rule("c3*", scheme="qasymmu16")]}),
        (residual_cnn, {"target": "arm", "activations": "static"}),
        (mlp, {"weights": "int4", "block_size": 16}),
    ],
    ids=["qnn", "mixed", "signed", "int4"],
)
def test_the_encodings_and_their_graph_compute_what_the_model_does(tmp_path, rng, make, options):
    feeds = noise(rng, *((1, 3, 8, 8) if make is residual_cnn else (1, 4, 32)))
    exported = {"export_encodings": tmp_path / "model.encodings"}

    result = quantized(tmp_path, make(rng), feeds, effort="fast", run_options=exported, **options)

    newer, older = (json.loads((tmp_path / name).read_text()) for name in ("model.encodings", "model.1.0.0.encodings"))
    graph = tmp_path / "model.float.onnx"
    onnx.checker.check_model(graph, full_check=True)
    assert not any("Linear" in node.op_type for node in onnx.load(graph).graph.node)
    grids = {entry["name"]: (entry["output_dtype"], entry["y_scale"]) for entry in newer["encodings"]}
    for node in onnx.load(graph).graph.node:  # aimet-onnx refuses a new encoding behind these
        if node.op_type in ("Identity", "Flatten", "Reshape") and node.output[0] in grids:
            assert grids[node.output[0]] == grids.get(node.input[0])
    rebuilt = with_quantizers(graph, newer["encodings"])
    assert sqnr(outputs(result.path, feeds, optimize=False), outputs(rebuilt, feeds, optimize=False)) > 70
    by_name = {entry["name"]: entry for entry in older["activation_encodings"] + older["param_encodings"]}
    assert len(by_name) == len(newer["encodings"])
    for entry in newer["encodings"]:
        other, scale = by_name[entry["name"]], np.array(entry["y_scale"])
        lowest = 0 if entry["output_dtype"].startswith("u") else -(2 ** (other["bw"] - 1))
        least = (lowest - np.array(entry.get("y_zero_point", 0))) * scale
        np.testing.assert_array_equal(np.multiply(other["offset"], other["scale"]), least.T.ravel())


def test_ranges_that_are_found_at_run_time_cannot_be_exported(tmp_path, rng):
    exported = {"export_encodings": tmp_path / "model.encodings"}

    with pytest.raises(calib.InputError, match="only fixed ones"):
        quantized(tmp_path, mlp(rng), noise(rng, 1, 4, 32), activations="dynamic", effort="fast", run_options=exported)

    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
