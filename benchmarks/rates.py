"""Measure this CPU's kernels, in the units of `calib/targets/cpu.py`, and print them beside the rates in use.

python benchmarks/rates.py
"""

import json
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from measure import print_header, print_row
from onnx import helper, numpy_helper

import calib
from calib.targets.cpu import RATES

# Channels, side and kernel size.
DENSE = [(32, 56, 1), (64, 56, 3), (128, 28, 1), (256, 14, 3), (480, 20, 1), (512, 7, 3), (512, 2, 1), (1024, 1, 1)]
DEPTHWISE = [(32, 64, 3), (128, 40, 3), (128, 40, 5), (240, 30, 5), (480, 20, 3)]


def kernel_times(model: Path, feed: dict[str, np.ndarray]) -> dict[str, float]:
    """The best time of each op type in nanoseconds, less what profiling adds to the quickest node."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling, options.profile_file_prefix = 1, True, str(model)
    session = ort.InferenceSession(model, options)
    for _ in range(30):
        session.run(None, feed)
    times = defaultdict(list)
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["cat"] == "Node":
            times[event["args"]["op_name"]].append(1000 * max(event["dur"] - 3, 0.5))
    return {name: min(values) for name, values in times.items()}


def time_conv(folder: Path, channels: int, side: int, size: int, groups: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    feed = {"x": rng.random((1, channels, side, side), np.float32)}
    weight = numpy_helper.from_array(rng.standard_normal((channels, channels // groups, size, size), np.float32), "w")
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, feed["x"].shape) for name in "xy")
    node = helper.make_node("Conv", ["x", "w"], ["y"], group=groups, pads=[size // 2] * 4)
    graph = helper.make_graph([node], "conv", [x], [y], [weight])
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), folder / "f.onnx")
    calib.run(
        folder / "f.onnx",
        [feed],
        folder / "q.onnx",
        options=calib.Options(optimize="coverage"),
        thresholds=calib.Thresholds(min_sqnr=0),
    )
    return kernel_times(folder / "f.onnx", feed) | kernel_times(folder / "q.onnx", feed)


def main() -> None:
    print_header(["Kernel", "Channels, side, size", "Measured, µs", "Predicted, µs"])
    conversions = defaultdict(list)
    for shapes, depthwise in ((DENSE, False), (DEPTHWISE, True)):
        for channels, side, size in shapes:
            with tempfile.TemporaryDirectory() as folder:
                times = time_conv(Path(folder), channels, side, size, channels if depthwise else 1)
            outputs, weights = channels * side**2, channels * size**2 * (1 if depthwise else channels)
            rates = (
                (RATES.float_depthwise, RATES.integer_depthwise)
                if depthwise
                else (RATES.float_dense, RATES.integer_dense)
            )
            for op_type, rate in zip(("Conv", "QLinearConv"), rates, strict=True):
                predicted = RATES.time(rate, weights * side**2, outputs, weights)
                print_row(
                    op_type + " depthwise" * depthwise, (channels, side, size), times[op_type] / 1e3, predicted / 1e3
                )
            if outputs > 50_000:
                conversions["quantize"].append(times["QuantizeLinear"] / outputs)
                conversions["dequantize"].append(times["DequantizeLinear"] / outputs)
                conversions["relayout"].append((times["Transpose"] + times.get("ReorderOutput", 0)) / outputs)
    for name, values in conversions.items():
        print(f"{name}: {np.median(values):.2f} ns an element, and {getattr(RATES, name)} in use")


if __name__ == "__main__":
    main()
