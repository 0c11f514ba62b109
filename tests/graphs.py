"""Small models written as text, and ways to quantize and run them."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from onnx import numpy_helper

import calib
from calib.targets.table import marked_target

ONE_THREAD = calib.Machine(threads=1)


def normal(rng, *shape):
    return rng.standard_normal(shape, dtype=np.float32)


def filters(rng, *shape):
    return normal(rng, *shape) / np.float32(np.sqrt(np.prod(shape[1:])))


def matrix(rng, *shape):
    return normal(rng, *shape) / np.float32(np.sqrt(shape[-2]))


def noise(rng, *shape, count=24):
    return [{"x": normal(rng, *shape)} for _ in range(count)]


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def all_initializers(graph):
    graphs = [graph, *(a.g for node in all_nodes(graph) for a in node.attribute if a.HasField("g"))]
    return {tensor.name: numpy_helper.to_array(tensor) for inner in graphs for tensor in inner.initializer}


def parse(text, opset=17, imports="", **weights):
    """Each node is named after its first output, with `_node` behind it."""
    ir_version = 3 if opset < 8 else 10 if opset > 19 else 8
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}{imports}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    for node in all_nodes(model.graph):
        node.name = f"{node.output[0]}_node"
    return model


def residual_cnn(rng, width=8, size=8):
    text = f"""g (float[N,3,{size},{size}] x) => (float[N,10] y) {{
        c1 = Conv<pads=[1,1,1,1]>(x, w1, b1)
        r1 = Relu(c1)
        c2 = Conv<pads=[1,1,1,1]>(r1, w2, b2)
        r2 = Relu(c2)
        c3 = Conv<pads=[1,1,1,1]>(r2, w3)
        joined = Add(c3, r1)
        r3 = Relu(joined)
        pooled = MaxPool<kernel_shape=[{size // 2},{size // 2}], strides=[{size // 2},{size // 2}]>(r3)
        flat = Flatten(pooled)
        y = Gemm<transB=1>(flat, w4, b4)
    }}"""
    weights = {"w1": filters(rng, width, 3, 3, 3), "w2": filters(rng, width, width, 3, 3)}
    weights |= {"w3": filters(rng, width, width, 3, 3), "w4": filters(rng, 10, 4 * width)}
    return parse(text, **weights, b1=normal(rng, width) / 4, b2=normal(rng, width) / 4, b4=normal(rng, 10))


def mlp(rng, width=32, dims="N,T"):
    text = f"""g (float[{dims},{width}] x) => (float[{dims},12] y) {{
        first = MatMul(x, w1)
        shifted = Add(first, b1)
        active = Relu(shifted)
        second = MatMul(active, w2)
        y = Add(b2, second)
    }}"""
    return parse(
        text,
        w1=matrix(rng, width, 2 * width),
        b1=normal(rng, 2 * width),
        w2=matrix(rng, 2 * width, 12),
        b2=normal(rng, 12),
    )


def is_for_another_target(model):
    """Its weights then have their full range, at which x86 without VNNI would saturate."""
    proto = model if isinstance(model, onnx.ModelProto) else onnx.load(model, load_external_data=False)
    return marked_target({entry.key: entry.value for entry in proto.metadata_props}) is not None


def session(model, optimize=True, keep=None):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if keep:
        options.optimized_model_filepath = str(keep)
    if is_for_another_target(model):
        options.add_session_config_entry("session.x64quantprecision", "1")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def outputs(model, feeds, optimize=True):
    """For each output, all its values in all feeds."""
    runner = session(model, optimize)
    results = [runner.run(None, feed) for feed in feeds]
    return [np.concatenate([np.ravel(array) for array in arrays]) for arrays in zip(*results, strict=True)]


def sqnr(wanted, got):
    """Of the worst output."""
    pairs = [(np.asarray(a, np.float64), np.asarray(b, np.float64)) for a, b in zip(wanted, got, strict=True)]
    return np.min([10 * np.log10((np.sum(a**2) + 1e-30) / (np.sum((a - b) ** 2) + 1e-50)) for a, b in pairs])


def kernels(model):
    """What ONNX Runtime runs, after its fusions."""
    with tempfile.TemporaryDirectory() as folder:
        session(model, keep=Path(folder, "optimized.onnx"))
        optimized = onnx.load(Path(folder, "optimized.onnx"), load_external_data=False)
    return Counter(node.op_type for node in all_nodes(optimized.graph))


def interface(model):
    runner = session(model)
    return [[(value.name, value.type) for value in side] for side in (runner.get_inputs(), runner.get_outputs())]


def save(model, folder, name="model.onnx"):
    onnx.save(model, folder / name)
    return folder / name


def save_feeds(feeds, folder):
    folder.mkdir()
    for index, feed in enumerate(feeds):
        np.savez(folder / f"{index:04}.npz", **feed)
    return folder


@dataclass
class Result:
    source: Path
    path: Path
    feeds: list
    report: calib.Report = None

    @property
    def model(self):
        return onnx.load(self.path)

    @property
    def forms(self):
        return {layer.name.removesuffix("_node"): layer.form for layer in self.report.quantization.layers}

    @property
    def reasons(self):
        return {layer.name.removesuffix("_node"): layer.reason for layer in self.report.quantization.layers}

    @property
    def tensors(self):
        return {tensor.name: tensor for tensor in self.report.quantization.tensors}

    @property
    def kernels(self):
        return kernels(self.path)

    def sqnr(self, feeds=None):
        return sqnr(outputs(self.source, feeds or self.feeds), outputs(self.path, feeds or self.feeds))

    def assert_sound(self, least_db=25):
        onnx.checker.check_model(self.path, full_check=True)
        assert interface(self.path) == interface(self.source)
        assert self.sqnr() > least_db
        assert sqnr(outputs(self.path, self.feeds, optimize=False), outputs(self.path, self.feeds)) > least_db


def unseen(feeds):
    """As many other feeds of the same kind: each value is drawn from the same place in a feed of the same shapes."""
    rng, alike = np.random.default_rng(0), {}
    for feed in feeds:
        alike.setdefault(tuple((name, np.shape(array)) for name, array in feed.items()), []).append(feed)
    for group in alike.values():
        stacks = {name: rng.permuted(np.stack([feed[name] for feed in group]), axis=0) for name in group[0]}
        yield from ({name: stack[index, ...] for name, stack in stacks.items()} for index in range(len(group)))


def quantized(folder, model, feeds, *, thresholds=None, run_options=None, name="out.onnx", **options):
    """Through `calib.run`, calibrated on all the feeds and gated on others."""
    source = model if isinstance(model, Path) else save(model, folder)
    arguments = {"evaluation": [*unseen(feeds)], "compare_options": calib.CompareOptions(layers="off")}
    arguments |= {"machine": ONE_THREAD}
    arguments |= run_options or {}
    report = calib.run(
        source, feeds, folder / name, options=calib.Options(**options), thresholds=thresholds, **arguments
    )
    return Result(source, folder / name, feeds, report)
