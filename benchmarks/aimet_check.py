"""Load exported encodings in AIMET's simulator, and print its error beside that of the model that calib wrote.

    python benchmarks/aimet_check.py FILE.encodings QUANTIZED DATA

Both are SQNRs against the exported float graph, and should be about equal. DATA holds one .npz for each sample.
It needs `pip install aimet-onnx`, and not calib.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from aimet_onnx.quantsim import QuantizationSimModel, load_encodings_to_sim


def sqnr(wanted, session, feeds):
    signal, got = (np.concatenate([one.run(None, feed)[0].ravel() for feed in feeds]) for one in (wanted, session))
    return 10 * np.log10(np.sum(signal**2) / np.sum((signal - got) ** 2))


def main(encodings: Path, quantized: Path, data: Path) -> None:
    feeds = [dict(np.load(file)) for file in sorted(data.glob("*.npz"))[:16]]
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    written, graph = ort.InferenceSession(quantized, options), encodings.with_suffix(".float.onnx")
    plain = ort.InferenceSession(graph)
    print(f"{quantized.name}: {sqnr(plain, written, feeds):.1f} dB")
    for file in (encodings, encodings.with_suffix(f".1.0.0{encodings.suffix}")):
        simulator = QuantizationSimModel(onnx.load(graph), dummy_input=feeds[0])
        load_encodings_to_sim(simulator, str(file), strict=False)
        print(f"{file.name}: {sqnr(plain, simulator.session, feeds):.1f} dB")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
