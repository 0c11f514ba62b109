"""Seeded random models, grown from the op table. Run this file with a range of seeds to try more than CI does."""

import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import onnx

import calib
from calib.graph.ops import OPS
from graphs import filters, interface, matrix, normal, outputs, parse, quantized, sqnr

BATCH = 2
OPTIONS = [
    {},
    {},
    {"effort": "fast"},
    {"activations": "dynamic"},
    {"activations": "per-sample"},
    {"per_tensor": True},
    {"method": "minmax", "optimize": "size"},
    {"scheme": "qasymms8"},
    {"scheme": "qsymms8"},
    {"scheme": "qasymmu16"},
    {"target": "tensorrt"},
    {"target": "qnn"},
    {"target": "openvino"},
]


class Grower:
    """Every tensor is [BATCH, channels, height, width]. Each step is named after the op that it exercises."""

    def __init__(self, rng):
        self.rng, self.lines, self.weights = rng, [], {}
        self.shapes = {"x": (int(rng.integers(2, 9)), 6, 6)}
        self.count = 0

    def store(self, array):
        same = [name for name, known in self.weights.items() if known.shape == array.shape and known.ndim > 1]
        if same and self.rng.random() < 0.2:
            return same[0]
        self.weights[f"w{len(self.weights)}"] = array
        return f"w{len(self.weights) - 1}"

    def ints(self, *numbers):
        return self.store(np.array(numbers, np.int64))

    def emit(self, text, results=1):
        self.count += 1
        names = [f"t{self.count}_{index}" for index in range(results)]
        self.lines.append(f"{', '.join(names)} = {text}")
        return names[-1]

    def bias(self, size):
        return f", {self.store(normal(self.rng, size) / 3)}" if self.rng.random() < 0.6 else ""

    def restore(self, name, *shape):
        return self.emit(f"Reshape({name}, {self.ints(BATCH, *shape)})"), shape

    def partner(self, shape):
        return self.rng.choice([name for name, other in self.shapes.items() if other == shape])

    def step(self, op, x):
        rng, (c, h, w) = self.rng, self.shapes[x]
        size = int(rng.integers(2, 10))
        match op:
            case "Conv":
                groups, k = int(rng.choice([g for g in (1, 1, 2, c) if c % g == 0])), int(rng.choice([1, 3]))
                out = c if rng.random() < 0.5 else groups * (size // groups + 1)
                weight = self.store(filters(rng, out, c // groups, k, k))
                return self.emit(f"Conv<group={groups}, pads={[k // 2] * 4}>({x}, {weight}{self.bias(out)})"), (
                    out,
                    h,
                    w,
                )
            case "ConvTranspose":
                weight = self.store(filters(rng, c, size, 1, 1))
                return self.emit(f"ConvTranspose({x}, {weight}{self.bias(size)})"), (size, h, w)
            case "Gemm":
                turned, weight = int(rng.integers(2)), matrix(rng, c * h * w, size * 4)
                flat, stored = self.emit(f"Flatten({x})"), self.store(weight.T.copy() if turned else weight)
                alpha = rng.choice([1.0, 0.7])
                return self.restore(
                    self.emit(f"Gemm<transB={turned}, alpha={alpha}>({flat}, {stored}{self.bias(size * 4)})"),
                    size,
                    2,
                    2,
                )
            case "MatMul" if rng.random() < 0.25:
                turned = self.emit(f"Transpose<perm=[0,1,3,2]>({self.emit(f'Tanh({self.partner((c, h, w))})')})")
                return self.emit(f"MatMul({x}, {turned})"), (c, h, h)
            case "MatMul":
                result = self.emit(f"MatMul({x}, {self.store(matrix(rng, w, size))})")
                return (self.emit(f"Add({result}{bias})") if (bias := self.bias(size)) else result), (c, h, size)
            case "Gather":
                rows = self.emit(f"Gather({self.store(normal(rng, 130, 8))}, {self.ints(*rng.integers(130, size=w))})")
                return self.emit(f"MatMul({x}, {rows})"), (c, h, 8)
            case "LSTM" | "GRU" | "RNN":
                gates = {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * size
                steps = self.emit(f"Reshape({x}, {self.ints(BATCH, c * h, w)})")
                inputs = ", ".join([steps, *(self.store(filters(rng, gates, n)[None]) for n in (w, size))])
                return self.restore(self.emit(f"{op}<hidden_size={size}>({inputs})"), c, h, size)
            case "Add" | "Mul" if rng.random() < 0.3:
                return self.emit(f"{op}({x}, {self.store(1 + normal(rng, c, 1, 1) / 4)})"), (c, h, w)
            case "Add":
                return self.emit(f"Add({x}, {self.partner((c, h, w))})"), (c, h, w)
            case "Mul":
                gate = self.emit(f"{rng.choice(['Sigmoid', 'HardSigmoid'])}({self.partner((c, h, w))})")
                return self.emit(f"Mul({x}, {gate})"), (c, h, w)
            case "Concat":
                return self.emit(f"Concat<axis=1>({x}, {self.partner((c, h, w))})"), (2 * c, h, w)
            case "AveragePool" | "MaxPool":
                return self.emit(f"{op}<kernel_shape=[2,2], pads=[0,0,1,1]>({x})"), (c, h, w)
            case "GlobalAveragePool":
                return self.emit(f"Add({x}, {self.emit(f'{op}({x})')})"), (c, h, w)
            case "Resize":
                mode = rng.choice(["nearest", "linear"])
                return self.emit(f'Resize<mode="{mode}">({x}, "", "", {self.ints(BATCH, c, size, size)})'), (
                    c,
                    size,
                    size,
                )
            case "DepthToSpace":
                wide = self.emit(f"Conv({x}, {self.store(filters(rng, 8, c, 1, 1))})")
                return self.emit(f"DepthToSpace<blocksize=2>({wide})"), (2, 2 * h, 2 * w)
            case "Flatten" | "Reshape":
                return self.restore(self.emit(f"Flatten({x})") if op == "Flatten" else x, w, c, h)
            case "Slice":
                return self.emit(f"Slice({x}, {self.ints(0)}, {self.ints(size)}, {self.ints(1)})"), (min(c, size), h, w)
            case "Split":
                return self.emit(f"Split<axis=1>({x}, {self.ints(c // 2, c - c // 2)})", 2), (c - c // 2, h, w)
            case "Squeeze" | "Unsqueeze":
                return self.emit(f"Squeeze({self.emit(f'Unsqueeze({x}, {self.ints(2)})')}, {self.ints(2)})"), (c, h, w)
            case "Transpose":
                return self.emit(f"Transpose<perm=[0,3,1,2]>({x})"), (w, c, h)
            case "Clip":
                bounds = (self.store(np.float32(bound)) for bound in (rng.choice([0, -1.3]), rng.choice([1, 6])))
                return self.emit(f"Clip({x}, {', '.join(bounds)})"), (c, h, w)
            case "Relu" | "LeakyRelu" | "Sigmoid" | "Tanh" | "Softmax":
                return self.emit(f"{op}({x})"), (c, h, w)
        raise AssertionError(f"the op table has a row, {op}, that no random graph exercises")


def random_model(rng):
    grower = Grower(rng)
    ops = [*OPS, "Tanh", "Softmax", *["Conv"] * 12, *["Relu", "Add", "MatMul"] * 3]
    for op in ["Conv", *rng.choice(ops, rng.integers(2, 9))]:
        names = list(grower.shapes)
        name, shape = grower.step(op, names[-1] if rng.random() < 0.8 else rng.choice(names))
        grower.shapes[name] = shape
    names = list(grower.shapes)
    results = dict.fromkeys([names[-1], names[1] if rng.random() < 0.5 else names[-2], rng.choice(names[1:])])
    batch = rng.choice(["N", str(BATCH)])
    declared = [f"float[{batch},{','.join(map(str, grower.shapes[name]))}] {name}" for name in ("x", *results)]
    text = f"g ({declared[0]}) => ({', '.join(declared[1:])}) {{\n" + "\n".join(grower.lines) + "\n}"
    return parse(text, int(rng.choice([13, 17, 19])), **grower.weights), (BATCH, *grower.shapes["x"])


def check_seed(seed, folder):
    rng = np.random.default_rng(seed)
    model, shape = random_model(rng)
    feeds = [{"x": normal(rng, *shape)} for _ in range(16)]
    options = OPTIONS[rng.integers(len(OPTIONS))]
    excluded = [model.graph.node[rng.integers(len(model.graph.node))].name] if rng.random() < 0.2 else []
    try:
        result = quantized(folder, model, feeds, exclude=excluded, **options)
    except calib.InputError as error:
        is_barred = "every layer would stay in float" in error.cause and (excluded or "target" in options)
        # The outputs may happen to depend on no layer.
        assert is_barred or "it has no convolution" in error.cause, error
        return
    onnx.checker.check_model(result.path, full_check=True)
    assert interface(result.path) == interface(result.source)
    fused = outputs(result.path, feeds)
    assert sqnr(outputs(result.path, feeds, optimize=False), fused) > 25
    assert sqnr(outputs(result.source, feeds), fused) > 19
    assert not calib.check_target(result.path, options.get("target", "cpu")).breaches


if __name__ == "__main__":
    seeds, failed = range(int(sys.argv[1]), int(sys.argv[2])), 0
    for seed in seeds:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                check_seed(seed, Path(scratch))
            except Exception as error:
                failed += 1
                sys.stdout.write(f"seed {seed}: {traceback.format_exception(error, limit=-1)[-2:]}\n")
    sys.exit(f"{failed} of {len(seeds)} seeds failed" if failed else 0)
