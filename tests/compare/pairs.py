"""Small float models, and a plain QDQ quantizer that stands in for another tool."""

from itertools import chain, count, islice, repeat, starmap

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from calib import compare_files
from calib.data.dataset import Sample
from calib.objective.expected import Expected
from calib.objective.intervals import decibels
from calib.objective.loss import Loss
from calib.objective.options import CompareOptions
from calib.objective.resolve import Request
from calib.objective.thresholds import Thresholds
from calib.runtime.machine import Machine
from calib.runtime.session import PackedModel, Session


def parse(text, imports='"": 17', **constants):
    """Each node is named for its result: the one that gives `y` is `y_node`."""
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    return model


def weights(rng, **shapes):
    def fan_in(shape):
        return np.prod(shape[1:]) if len(shape) > 2 else shape[0]

    return {name: (rng.standard_normal(s) / fan_in(s) ** 0.5).astype(np.float32) for name, s in shapes.items()}


def noise(rng, count, *shape):
    return [{"x": rng.standard_normal(shape, dtype=np.float32)} for _ in range(count)]


def cnn(rng, count=16):
    text = """g (float[N,3,8,8] x) => (float[N,10] y) {
        c1 = Conv<pads=[1,1,1,1]>(x, w1)   r1 = Relu(c1)
        c2 = Conv<pads=[1,1,1,1]>(r1, w2)  r2 = Relu(c2)
        c3 = Conv<pads=[1,1,1,1]>(r2, w3)  joined = Add(c3, r1)  r3 = Relu(joined)
        flat = Flatten(r3)
        y = MatMul(flat, w4)
    }"""
    model = parse(text, **weights(rng, w1=(8, 3, 3, 3), w2=(8, 8, 3, 3), w3=(8, 8, 3, 3), w4=(512, 10)))
    return model, noise(rng, count, 1, 3, 8, 8)


def transformer(rng, count=16):
    text = """g (float[1,T,16] x) => (float[1,T,16] y) <float root = {4}> {
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        kt = Transpose<perm=[0,2,1]>(k)  products = MatMul(q, kt)  logits = Div(products, root)
        shares = Softmax(logits)  mixed = MatMul(shares, v)  o = MatMul(mixed, wo)
        first = Add(x, o)  normed = LayerNormalization(first, gain)
        up = MatMul(normed, wu)  bent = Tanh(up)  down = MatMul(bent, wd)
        second = Add(normed, down)  y = LayerNormalization(second, gain)
    }"""
    square = dict.fromkeys(("wq", "wk", "wv", "wo"), (16, 16))
    model = parse(text, gain=np.ones(16, np.float32), **weights(rng, **square, wu=(16, 32), wd=(32, 16)))
    return model, noise(rng, count, 1, 12, 16)


def detector(rng, count=8):
    text = """g (float[1,3,8,8] x) => (float[1,10,64] y) <float side = {640}, int64[3] rows = {1, -1, 64}> {
        box_map = Conv(x, wb)  box_rows = Reshape(box_map, rows)  unit = Sigmoid(box_rows)  boxes = Mul(unit, side)
        score_map = Conv(x, ws)  score_rows = Reshape(score_map, rows)  scores = Sigmoid(score_rows)
        y = Concat<axis=1>(boxes, scores)
    }"""
    return parse(text, **weights(rng, wb=(4, 3, 1, 1), ws=(6, 3, 1, 1))), noise(rng, count, 1, 3, 8, 8)


def run(model, feed):
    return Session(PackedModel(model.SerializeToString(), {})).run(feed)


def qdq(model, feeds, tensors, spoil=None):
    """Quantize `tensors` by min/max, and every layer's weight. `spoil` multiplies the named tensors' scales."""
    spoil, result, hooked = spoil or {}, copy(model), copy(model)
    graph = result.graph
    hooked.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors if name not in ("x", "y"))
    seen = [feed | run(hooked, feed) for feed in feeds]

    def parameters(name, scale, zero_point):
        graph.initializer.append(numpy_helper.from_array(np.float32(scale * spoil.get(name, 1)), f"{name}_scale"))
        graph.initializer.append(numpy_helper.from_array(zero_point, f"{name}_zero"))
        return [f"{name}_scale", f"{name}_zero"]

    def dequantized(name):
        return name if name == "y" else f"{name}_real"

    def pair(name, source):
        low = min(0, *(values[name].min() for values in seen))
        scale = (max(0, *(values[name].max() for values in seen)) - low) / 255
        both = parameters(name, scale, np.uint8(round(-low / scale)))
        yield helper.make_node("QuantizeLinear", [source, *both], [f"{name}_int"], f"{name}_q")
        yield helper.make_node("DequantizeLinear", [f"{name}_int", *both], [dequantized(name)], f"{name}_dq")

    nodes = list(pair("x", "x")) if "x" in tensors else []
    stored = [tensor for tensor in graph.initializer if tensor.name.startswith("w")]
    for tensor in stored:
        name, values = tensor.name, numpy_helper.to_array(tensor)
        scale = np.abs(values).max() / 63  # seven bits cannot saturate on any CPU
        tensor.CopyFrom(numpy_helper.from_array(np.rint(values / scale).astype(np.int8), name))
        nodes.append(
            helper.make_node("DequantizeLinear", [name, *parameters(name, scale, np.int8(0))], [f"{name}_real"])
        )
    quantized = {*tensors, *(tensor.name for tensor in stored)}
    for node in copy(model).graph.node:
        node.input[:] = [dequantized(name) if name in quantized else name for name in node.input]
        name = node.output[0]
        node.output[0] = "y_float" if name == "y" and name in tensors else name
        nodes += [node, *(pair(name, node.output[0]) if name in tensors else [])]
    graph.ClearField("node")
    graph.node.extend(nodes)
    return result


CNN_TENSORS = ("x", "r1", "r2", "c3", "r3", "flat")
TRANSFORMER_TENSORS = ("x", "mixed", "bent")


def copy(model):
    return onnx.load_from_string(model.SerializeToString())


def save(folder, float_model, quantized, feeds=()):
    """The paths of both models and of the data."""
    paths = folder / "float.onnx", folder / "quantized.onnx", folder / "data"
    onnx.save(float_model, paths[0])
    onnx.save(quantized, paths[1])
    paths[2].mkdir(exist_ok=True)
    for index, feed in enumerate(feeds):
        np.savez(paths[2] / f"{index:03d}.npz", **feed)
    return paths


def save_cnn(folder, rng, spoil=None):
    model, feeds = cnn(rng)
    return save(folder, model, qdq(model, feeds, CNN_TENSORS, spoil), feeds)


def report_on(folder, float_model, quantized, feeds, **settings):
    return compare_files(*save(folder, float_model, quantized, feeds), **{"machine": Machine(threads=2), **settings})


def assessed(wanted, got, *, thresholds=None, name="y", op="", feeds=None, labels=None, chosen_by=None, **options):
    """The objective for one output and what it finds, from that output's value in each sample."""
    feeds = feeds or ({"number": np.array(number)} for number in count())
    labels = repeat(None) if labels is None else labels
    pairs = (
        (Expected(Sample(f"s{i}", feed, label), {name: a}), {name: b})
        for i, (a, b, feed, label) in enumerate(zip(wanted, got, feeds, labels, strict=False))
    )
    first, selected = list(islice(pairs, 32)), {name: frozenset([chosen_by])} if chosen_by else {}
    request = Request(thresholds or Thresholds(), CompareOptions(**options), {name: op}, selected, {})
    objective = request.objective([expected for expected, _ in first])
    return objective, objective.assess(starmap(objective.observe, chain(first, pairs)))


def measured(wanted, got, **options):
    """The comparison of one output, with its agreement whatever its task."""
    (output,) = assessed(wanted, got, thresholds=Thresholds(min_agreement=0), **options)[1].outputs
    return output


def checks(wanted, got, *, info=None, **thresholds):
    objective, found = assessed(wanted, got, thresholds=Thresholds(**thresholds), **info or {})
    return {check.kind: check for check in objective.checks(found)}


def failures(wanted, got, **settings):
    return {kind for kind, check in checks(wanted, got, **settings).items() if not check.passed}


def loss_db(wanted, got, **settings):
    objective, _ = assessed(wanted, got, **settings)
    expected = [Expected(Sample("", {}), {"y": array}) for array in wanted]
    loss = Loss(objective, expected)
    return decibels(1, loss.worst([loss.errors(one, {"y": array}) for one, array in zip(expected, got, strict=True)]))


def noisy(rng, values, sqnr_db):
    values = np.asarray(values)
    return values + rng.standard_normal(values.shape) * np.sqrt(np.mean(values**2)) * 10 ** (-sqnr_db / 20)
