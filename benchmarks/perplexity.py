"""calib's int4 weights beside those of ONNX Runtime's 4-bit quantizer, on a causal language model.

    python benchmarks/perplexity.py FOLDER [BLOCK_SIZE ...]

FOLDER holds model.onnx, from input_ids to logits, with data/*.npz to calibrate on and eval/*.npz to measure on.
"""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from measure import CALIB, measured, print_header, print_row
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer


def perplexity(model: Path, folder: Path) -> float:
    session, losses = ort.InferenceSession(model), []
    for file in sorted((folder / "eval").glob("*.npz")):
        feed = dict(np.load(file))
        logits, tokens = session.run(None, feed)[0][0, :-1], feed["input_ids"][0, 1:]
        logits -= logits.max(-1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(tokens)), tokens])
    return float(np.exp(np.concatenate(losses).mean()))


def with_matmuls(model: onnx.ModelProto) -> onnx.ModelProto:
    """The peer leaves a Gemm in float. As MatMul and Add, both tools quantize the same layers."""
    nodes = []
    for node in model.graph.node:
        if node.op_type == "Gemm" and all(a.f == 1 or a.name.startswith("trans") > a.i for a in node.attribute):
            product = f"{node.output[0]}_product"
            nodes.append(onnx.helper.make_node("MatMul", node.input[:2], [product], node.name))
            nodes.append(onnx.helper.make_node("Add", [product, node.input[2]], node.output))
        else:
            nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def packed_layers(path: Path, scratch: Path) -> tuple[int, float]:
    """How many layers run as MatMulNBits, and the bytes of their weights, scales and zero points against float."""
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(scratch / "optimized.onnx"), 3
    ort.InferenceSession(path, options)
    graph = onnx.load(options.optimized_model_filepath).graph
    sizes = {tensor.name: len(tensor.raw_data) for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type == "MatMulNBits"]
    floats = sum(4 * np.prod([a.i for a in node.attribute if a.name in ("K", "N")]) for node in nodes)
    return len(nodes), float(floats / sum(sizes.get(name, 0) for node in nodes for name in node.input[1:4]))


def main(folder: Path, block_sizes: list[int]) -> None:
    logging.disable(logging.INFO)
    source = folder / "model.onnx"
    print_header(["Tool", "Block", "Perplexity", "MatMulNBits layers", "Their shrink"])
    print_row("float", "", perplexity(source, folder), "", "")
    for block in block_sizes:
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs = Path(scratch, "calib.onnx"), Path(scratch, "peer.onnx")
            measured(
                CALIB, "run", source, "--data", folder / "data", "--weights", "int4", "--block-size", block, "-o", ours
            )
            peer = MatMulNBitsQuantizer(with_matmuls(onnx.load(source)), block_size=block, is_symmetric=False)
            peer.process()
            onnx.save(peer.model.model, theirs)
            for tool, path in (("calib", ours), ("ONNX Runtime", theirs)):
                print_row(tool, block, perplexity(path, folder), *packed_layers(path, Path(scratch)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), [*map(int, sys.argv[2:])] or [32])
