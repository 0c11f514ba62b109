"""Run a quantized classifier in OpenVINO: the precision of its layers, and its top-1 against float's in ONNX Runtime.

    python benchmarks/openvino_check.py FOLDER QUANTIZED

FOLDER holds model.onnx, eval/*.npz, and task.json with a list of `labels`. It needs `pip install openvino`.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime as ort


def main(folder: Path, quantized: Path) -> None:
    sys.modules["openvino.tools.ovc"] = None  # its import reports usage over the network
    import openvino

    compiled = openvino.Core().compile_model(quantized, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    facts = (op.get_rt_info() for op in compiled.get_runtime_model().get_ops())
    layers = Counter((info["layerType"].astype(str), info["runtimePrecision"].astype(str)) for info in facts)
    print({key: count for key, count in layers.items() if key[0] in ("Convolution", "FullyConnected", "MatMul")})
    labels, reference = (
        json.loads((folder / "task.json").read_text())["labels"],
        ort.InferenceSession(folder / "model.onnx"),
    )
    feeds = (dict(np.load(file)) for file in sorted((folder / "eval").glob("*.npz")))
    wanted, got = np.transpose([(reference.run(None, feed)[0].argmax(), compiled(feed)[0].argmax()) for feed in feeds])
    print(f"top-1 {np.mean(wanted == labels):.2%} in float, {np.mean(got == labels):.2%} in OpenVINO")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
