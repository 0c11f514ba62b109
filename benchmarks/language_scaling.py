"""How the time and memory of `calib run` grow with a language model's size.

    python benchmarks/language_scaling.py TOKENIZER.json TEXT.txt [SIZE ...] [-- FLAG ...]

The models have Llama's layers in onnxruntime-genai's layout, with random weights. SIZE is 1 or 10.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from measure import CALIB, measured, print_header, print_row

# Width, inner width and layers: 135 million weights, and 1,350 million.
SIZES = {"1": (576, 1536, 30), "10": (1920, 5120, 32)}
VOCABULARY, HEAD, GROUP = 49152, 64, 3
RUNTIME_OPS = "com.microsoft"


def random_weights(rows: int, columns: int, seed: int) -> ir.Tensor:
    uniform = np.random.default_rng(seed).random((rows, columns), np.float32)
    return ir.Tensor((uniform - 0.5) * np.float32(rows**-0.5))


def build(width: int, inner: int, layers: int) -> ir.Model:
    tape, heads, sizes = ir.tape.Tape(), width // HEAD, ["batch", "sequence"]

    def constant(tensor: ir.TensorProtocol) -> ir.Value:
        return tape.initializer(tensor, name=f"constant{len(tape.initializers)}")

    def matrix(rows: int, columns: int) -> ir.Value:
        make = partial(random_weights, rows, columns, len(tape.initializers))
        return constant(ir.LazyTensor(make, ir.DataType.FLOAT, ir.Shape([rows, columns])))

    def norm(value: ir.Value) -> ir.Value:
        return tape.op("RMSNormalization", [value, constant(ir.tensor(np.ones(width, np.float32)))])

    inputs = [ir.val(name, ir.DataType.INT64, sizes) for name in ("input_ids", "attention_mask")]
    inputs[1].shape, one = ir.Shape(["batch", "total"]), constant(ir.tensor([1]))
    last = tape.op("Sub", [tape.op("ReduceSum", [inputs[1], one]), one])
    total = tape.op("Squeeze", [tape.op("Shape", [inputs[1]], {"start": 1})])
    lengths = [tape.op("Cast", [length], {"to": ir.DataType.INT32}) for length in (last, total)]
    head, outputs = matrix(width, VOCABULARY), []
    stream = tape.op("Gather", [tape.op("Transpose", [head]), inputs[0]])
    for layer in range(layers):
        shape = ["batch", heads // GROUP, "past", HEAD]
        caches = [ir.val(f"past_key_values.{layer}.{kind}", ir.DataType.FLOAT, shape) for kind in ("key", "value")]
        packed = tape.op("MatMul", [norm(stream), matrix(width, width + 2 * width // GROUP)])
        settings = {"num_heads": heads, "kv_num_heads": heads // GROUP}
        attended, *presents = tape.op_multi_out(
            "GroupQueryAttention", [packed, None, None, *caches, *lengths], settings, num_outputs=3, domain=RUNTIME_OPS
        )
        for past, present in zip(caches, presents, strict=True):
            present.name, present.type = past.name.replace("past_key_values", "present"), past.type
        inputs, outputs = inputs + caches, outputs + presents
        stream = tape.op("Add", [stream, tape.op("MatMul", [attended, matrix(width, width)])])
        normed = norm(stream)
        gate, up = (tape.op("MatMul", [normed, matrix(width, inner)]) for _ in range(2))
        gated = tape.op("Mul", [tape.op("Mul", [gate, tape.op("Sigmoid", [gate])]), up])
        stream = tape.op("Add", [stream, tape.op("MatMul", [gated, matrix(inner, width)])])
    logits = tape.op("MatMul", [norm(stream), head], output=ir.val("logits", ir.DataType.FLOAT, [*sizes, VOCABULARY]))
    opsets = {"": 23, RUNTIME_OPS: 1}
    graph = ir.Graph(inputs, [logits, *outputs], nodes=tape.nodes, initializers=tape.initializers, opset_imports=opsets)
    graph.name = "decoder"
    return ir.Model(graph, ir_version=11)


def main(tokenizer: str, text: str, sizes: list[str], flags: list[str]) -> None:
    print_header(["Size", "Float MB", "Seconds", "Peak MB", "Peak over float"])
    for size in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, "model")).mkdir()
            ir.save(build(*SIZES[size]), folder / "model.onnx", external_data="model.onnx.data")
            (folder / "genai_config.json").write_text(json.dumps({"model": {"decoder": {"filename": "model.onnx"}}}))
            shutil.copy(tokenizer, folder / "tokenizer.json")
            usage = measured(CALIB, "run", folder, "--data", text, *flags)
            float_mb, peak_mb = (folder / "model.onnx.data").stat().st_size / 1e6, usage.peak_mib * 2**20 / 1e6
            print_row(size, round(float_mb), round(usage.seconds), round(peak_mb), peak_mb / float_mb)


if __name__ == "__main__":
    end = [*sys.argv, "--"].index("--")
    main(sys.argv[1], sys.argv[2], sys.argv[3:end] or list(SIZES), sys.argv[end + 1 :])
