"""Tiny encoder-decoders, as optimum exports them. All layouts of one seed compute the same thing."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper

from decoders import WIDTH, WORDS, _causal_mask, _Graph, words, write_tokenizer

START, END, LONGEST, SIDE = 1, 2, 6, 8
HEADS, HEAD = 4, WIDTH // 4
_CACHES = [f"0.{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]
_HIDDEN = ["batch_size", "encoder_sequence_length", WIDTH]


def _weights(name, rows, columns):
    generator = np.random.default_rng(list(name.encode()))
    return (generator.standard_normal((rows, columns)) / np.sqrt(rows)).astype(np.float32)


def _gains(name):
    """Uneven enough that channels are evened out before they are quantized."""
    return np.exp(0.7 * _weights(name, 1, WIDTH)[0])


def _linear(graph, value, name):
    product = graph.op("MatMul", value, _weights(name, WIDTH, WIDTH), name=name)
    return graph.op("Add", product, 0.1 * _weights(f"{name}/bias", 1, WIDTH)[0])


def _heads(graph, value, output=None):
    split = graph.op("Reshape", value, [0, 0, HEADS, HEAD])
    return graph.op("Transpose", split, perm=[0, 2, 1, 3], outputs=output and [output])


def _attention(graph, name, normed, keys, values, allowed):
    queries = _heads(graph, _linear(graph, normed, f"{name}/query"))
    scores = graph.op("MatMul", queries, graph.op("Transpose", keys, perm=[0, 1, 3, 2]))
    scores = graph.op("Where", allowed, graph.op("Mul", scores, np.float32(0.1)), np.float32(-1e9))
    mixed = graph.op("Transpose", graph.op("MatMul", graph.op("Softmax", scores), values), perm=[0, 2, 1, 3])
    return _linear(graph, graph.op("Reshape", mixed, [0, 0, WIDTH]), f"{name}/o")


def _model(graph, outputs):
    body = helper.make_graph(graph.nodes, "graph", graph.inputs, outputs, graph.constants)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def _port(name, shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def encoder(pictures=False):
    graph = _Graph()
    if pictures:
        pixels = graph.input("pixel_values", TensorProto.FLOAT, ["batch_size", 3, SIDE, SIDE])
        kernels = _weights("patches", 48, WIDTH).T.reshape(WIDTH, 3, 4, 4).copy()
        patches = graph.op("Conv", pixels, kernels, strides=[4, 4], name="patches")
        stream = graph.op("Transpose", graph.op("Reshape", patches, [0, WIDTH, -1]), perm=[0, 2, 1])
    else:
        tokens = graph.input("input_ids", TensorProto.INT64, _HIDDEN[:2])
        graph.input("attention_mask", TensorProto.INT64, _HIDDEN[:2])
        stream = graph.op("Gather", 8 * _weights("source", len(WORDS), WIDTH), tokens, name="embed")
    inner = graph.op("Relu", _linear(graph, graph.norm(stream, _gains("in")), "encoder/up"))
    stream = graph.op("Add", stream, _linear(graph, inner, "encoder/down"))
    graph.op("Identity", graph.norm(stream, _gains("out")), outputs=["last_hidden_state"])
    return _model(graph, [_port("last_hidden_state", _HIDDEN)])


def decoder(*, cached, masked=True, looks_ahead=False):
    """The first step, or with `cached` a later one. The table is written again for the head, transposed."""
    graph, table = _Graph(), 3 * _weights("table", len(WORDS), WIDTH)
    tokens = graph.input("input_ids", TensorProto.INT64, ["batch_size", "decoder_sequence_length"])
    if masked:
        graph.input("encoder_attention_mask", TensorProto.INT64, _HIDDEN[:2])
    if cached:
        pasts = [
            graph.input(f"past_key_values.{c}", 1, ["batch_size", HEADS, f"{c[2:9]}_length", HEAD]) for c in _CACHES
        ]
        keys, values = pasts[2:]
    else:
        hidden = graph.input("encoder_hidden_states", TensorProto.FLOAT, _HIDDEN)
        keys, values = (_heads(graph, _linear(graph, hidden, f"cross/{c[10:]}"), f"present.{c}") for c in _CACHES[2:])
        shape = graph.op("Concat", graph.size(tokens, 0), [HEADS, 0, HEAD], axis=0)
        pasts = [graph.op("ConstantOfShape", shape)] * 2
    length = graph.op("Add", graph.size(pasts[0], 2), graph.size(tokens, 1))
    everything = graph.op("ConstantOfShape", graph.op("Concat", graph.size(tokens, 0), length, axis=0))
    allowed = np.array(True) if looks_ahead else _causal_mask(graph, graph.op("Exp", everything))
    positions = graph.op("Slice", 8 * _weights("positions", 64, WIDTH), graph.size(pasts[0], 2), length)
    stream = graph.op("Add", graph.op("Gather", table, tokens, name="embed"), positions)
    normed = graph.norm(stream, _gains("self"))
    own = [
        graph.op("Concat", past, _heads(graph, _linear(graph, normed, name)), axis=2, outputs=[f"present.{cache}"])
        for past, cache, name in zip(pasts, _CACHES, ("self/key", "self/value"), strict=False)
    ]
    stream = graph.op("Add", stream, _attention(graph, "self", normed, *own, allowed))
    seen = masked and graph.op("Cast", graph.op("Unsqueeze", "encoder_attention_mask", [1, 2]), to=TensorProto.BOOL)
    normed = graph.norm(stream, _gains("cross"))
    stream = graph.op("Add", stream, _attention(graph, "cross", normed, keys, values, seen or np.array(True)))
    graph.op("MatMul", graph.norm(stream, _gains("last")), table.T.copy(), name="head", outputs=["logits"])
    presents = [_port(f"present.{cache}", ["batch_size", HEADS, None, HEAD]) for cache in _CACHES[: 2 if cached else 4]]
    return _model(graph, [_port("logits", ["batch_size", "decoder_sequence_length", len(WORDS)]), *presents])


def merged(first, cached):
    """Both behind one If, with equal weights stored once. The cached branch gives dummies for the encoder's caches."""
    constants, branches = {}, {}
    for dummy in first.graph.output[3:]:
        empty = onnx.numpy_helper.from_array(np.zeros((0, HEADS, 1, HEAD), np.float32))
        cached.graph.node.append(helper.make_node("Constant", [], [dummy.name], value=empty))
        cached.graph.output.append(dummy)
    for name, graph in (("else_branch", first.graph), ("then_branch", cached.graph)):
        renamed = {}
        for tensor in graph.initializer:
            own, tensor.name = tensor.name, f"{name}/{tensor.name}"
            renamed[own] = constants.setdefault((tensor.raw_data, tensor.data_type, *tensor.dims), tensor).name
        for node in graph.node:
            node.input[:] = [renamed.get(value, value) for value in node.input]
        branches[name] = helper.make_graph(graph.node, name, [], graph.output)
    inputs = {value.name: value for value in (*first.graph.input, *cached.graph.input)}
    inputs["use_cache_branch"] = helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])
    switch = helper.make_node("If", ["use_cache_branch"], [value.name for value in first.graph.output], **branches)
    body = helper.make_graph([switch], "merged", list(inputs.values()), first.graph.output, list(constants.values()))
    return helper.make_model(body, opset_imports=first.opset_import, ir_version=9)


def write_folder(root, layout="merged", pictures=False, **traits):
    """`layout` is merged, separate or uncached."""
    root.mkdir(parents=True)
    first, cached = (decoder(cached=cached, masked=not pictures, **traits) for cached in (False, True))
    graphs = {"decoder_model": first} | ({"decoder_with_past_model": cached} if layout == "separate" else {})
    if layout == "uncached":
        del first.graph.output[1:]
    graphs = {"decoder_model_merged": merged(first, cached)} if layout == "merged" else graphs
    for name, model in {"encoder_model": encoder(pictures), **graphs}.items():
        onnx.save(model, root / f"{name}.onnx")
    write_tokenizer(root)
    (root / "config.json").write_text(json.dumps({"is_encoder_decoder": True}))
    generation = {"decoder_start_token_id": START, "eos_token_id": END, "max_new_tokens": LONGEST}
    (root / "generation_config.json").write_text(json.dumps(generation))
    if pictures:
        steps = {"image_processor_type": "ViTImageProcessor", "size": {"height": SIDE, "width": SIDE}}
        steps |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (root / "preprocessor_config.json").write_text(json.dumps(steps))
    return root


def write_prompts(path, count=80, seed=0):
    path.write_text("".join(f"{words(3 + index % 4, seed + index)}\n" for index in range(count)))
    return path
