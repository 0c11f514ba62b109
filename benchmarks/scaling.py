"""Generated models: a long chain against a short one, and one of over 2 GB.

python benchmarks/scaling.py
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from measure import run_calib
from onnx import TensorProto, helper, numpy_helper


def _save(folder: Path, nodes: list[onnx.NodeProto], weights: list[TensorProto], width: int, samples: int) -> None:
    ports = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", width]) for name in ("t0", nodes[-1].output[0])
    )
    graph = helper.make_graph(nodes, "generated", [next(ports)], [next(ports)], weights)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), folder / "model.onnx"
    )
    (folder / "data").mkdir(exist_ok=True)
    rng = np.random.default_rng(1)
    for index in range(samples):
        np.save(folder / "data" / f"{index:04}.npy", rng.standard_normal((4, width), np.float32))


def wide_model(folder: Path, layers: int, width: int) -> None:
    """Square matrices in an external file."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    with (folder / "weights.bin").open("wb") as file:
        for index in range(layers):
            weight = TensorProto(name=f"w{index}", data_type=TensorProto.FLOAT, dims=[width, width])
            weight.data_location = TensorProto.EXTERNAL
            for key, value in {"location": "weights.bin", "offset": file.tell(), "length": 4 * width**2}.items():
                weight.external_data.add(key=key, value=str(value))
            (rng.standard_normal((width, width), np.float32) / np.float32(width**0.5)).tofile(file)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"t{index}", weight.name], [f"p{index}"]))
            nodes.append(helper.make_node("Tanh", [f"p{index}"], [f"t{index + 1}"]))
    _save(folder, nodes, weights, width, samples=20)


def chain_model(folder: Path, length: int, width: int = 32) -> None:
    """Residual blocks of four nodes each."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for index in range(length // 4):
        weight = rng.standard_normal((width, width), np.float32) / np.float32(width * length) ** 0.5
        weights += [numpy_helper.from_array(weight, f"w{index}"), numpy_helper.from_array(weight[0], f"b{index}")]
        nodes += [
            helper.make_node("MatMul", [f"t{index}", f"w{index}"], [f"p{index}"]),
            helper.make_node("Add", [f"p{index}", f"b{index}"], [f"s{index}"]),
            helper.make_node("Tanh", [f"s{index}"], [f"a{index}"]),
            helper.make_node("Add", [f"a{index}", f"t{index}"], [f"t{index + 1}"]),
        ]
    _save(folder, nodes, weights, width, samples=20)


if __name__ == "__main__":
    times = []
    for nodes in (1_000, 10_000):
        with tempfile.TemporaryDirectory() as scratch:
            chain_model(Path(scratch), nodes)
            times.append(run_calib(Path(scratch), "--effort", "fast").seconds)
    print(f"1,000 nodes: {times[0]:.1f} s. 10,000 nodes: {times[1]:.1f} s, {times[1] / times[0]:.1f} times as long.")
    with tempfile.TemporaryDirectory() as scratch:
        wide_model(Path(scratch), layers=34, width=4096)
        size = Path(scratch, "weights.bin").stat().st_size / 2**20
        # A strict threshold leaves the weights form, which takes the most memory to load.
        for flags in ((), ("--min-sqnr", "25")):
            usage = run_calib(Path(scratch), *flags)
            peak = f"peak {usage.peak_mib / size:.2f} times its size"
            print(f"{size:.0f} MiB {flags}: exit {usage.exit_code}, {usage.seconds:.0f} s, {peak}.")
