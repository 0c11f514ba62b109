"""Quantize a model with another tool.

    python benchmarks/peers.py PEER FOLDER OUTPUT

FOLDER holds model.onnx and data/*.npz. The peers need `pip install nncf sympy`.
ort-expert is ONNX Runtime's quantizer at its best. ort-minmax and ort-dynamic are its two methods with plain settings.
"""

import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

PEERS = ("ort-expert", "nncf", "ort-minmax", "ort-dynamic")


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


def is_transformer(model: onnx.ModelProto) -> bool:
    ops = [node.op_type for node in model.graph.node]
    return ops.count("MatMul") > ops.count("Conv")


def can_saturate() -> bool:
    """x86 without VNNI adds two 8-bit products in 16 bits. Where the flags cannot be read, take the safe side."""
    flags = Path("/proc/cpuinfo")
    return platform.machine().lower() in ("x86_64", "amd64") and not (flags.exists() and "vnni" in flags.read_text())


def run_nncf(folder: Path, output: Path) -> None:
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import nncf

    model = load_for_per_channel(folder)
    model_type = nncf.ModelType.TRANSFORMER if is_transformer(model) else None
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
        if method == "expert":
            # Its documentation advises dynamic ranges for transformers, and 7-bit weights where products saturate.
            weights["reduce_range"], method = can_saturate(), "minmax"
            if is_transformer(onnx.load(model, load_external_data=False)):
                return quantization.quantize_dynamic(optimized, output, ["MatMul", "Gather"], **weights)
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
