"""Quantize a model with another tool, as its own documentation advises.

    python benchmarks/peers.py PEER FOLDER OUTPUT

FOLDER holds model.onnx and data/*.npz. The peers need `pip install nncf sympy`.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

PEERS = ("ort-minmax", "ort-dynamic", "nncf")


def feeds(folder: Path) -> Iterator[dict[str, Any]]:
    for file in sorted((folder / "data").glob("*.npz")):
        yield dict(np.load(file))


def load_for_per_channel(folder: Path) -> onnx.ModelProto:
    model = onnx.load(folder / "model.onnx")
    opset = next(entry.version for entry in model.opset_import if entry.domain == "")
    return model if opset >= 13 else onnx.version_converter.convert_version(model, 13)


def file_for_per_channel(folder: Path, scratch: Path) -> Path:
    """ONNX Runtime's preprocessing skips its optimizer on some models unless they come as a file."""
    model = onnx.load(folder / "model.onnx")
    if next(entry.version for entry in model.opset_import if entry.domain == "") >= 13:
        return folder / "model.onnx"
    onnx.save(onnx.version_converter.convert_version(model, 13), scratch / "upgraded.onnx")
    return scratch / "upgraded.onnx"


def run_nncf(folder: Path, output: Path) -> None:
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import nncf

    model = load_for_per_channel(folder)
    ops = [node.op_type for node in model.graph.node]
    model_type = nncf.ModelType.TRANSFORMER if ops.count("MatMul") > ops.count("Conv") else None
    files = sorted((folder / "data").glob("*.npz"))
    samples = nncf.Dataset(files, lambda file: dict(np.load(file)))
    onnx.save(nncf.quantize(model, samples, subset_size=len(files), model_type=model_type), output)


def run_onnxruntime(method: str, folder: Path, output: Path) -> None:
    from onnxruntime import quantization

    stream = feeds(folder)

    class Samples(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Any] | None:
            return next(stream, None)

    with tempfile.TemporaryDirectory() as scratch:
        optimized = Path(scratch, "optimized.onnx")
        model = file_for_per_channel(folder, Path(scratch))
        quantization.quant_pre_process(model, optimized, skip_symbolic_shape=True)
        weights = {"per_channel": True, "weight_type": quantization.QuantType.QInt8}
        if method == "dynamic":
            return quantization.quantize_dynamic(optimized, output, **weights)
        calibration = quantization.CalibrationMethod["MinMax" if method == "minmax" else method.title()]
        activations = {"activation_type": quantization.QuantType.QUInt8, "calibrate_method": calibration}
        return quantization.quantize_static(optimized, output, Samples(), **activations, **weights)


if __name__ == "__main__":
    peer, source, target = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    if peer == "nncf":
        run_nncf(source, target)
    else:
        run_onnxruntime(peer.removeprefix("ort-"), source, target)
