"""Tiny language models, in each exporter's layout."""

import json

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

WIDTH, QUERY_HEADS, HEADS, HEAD, INNER, LAYERS, CONTEXT = 64, 4, 2, 16, 128, 2, 32
WORDS = ["<unk>", "<s>", "</s>", "<user>", "<assistant>", *(f"w{number}" for number in range(91))]
TEMPLATE = (
    "{{ bos_token }} {% for message in messages %}"
    "{% if message.role not in ('user', 'assistant') %}{{ raise_exception('no such role') }}{% endif %}"
    "<{{ message.role }}> {{ message.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


class _Graph:
    def __init__(self):
        self.nodes, self.constants, self.inputs, self.outputs = [], [], [], []

    def constant(self, values):
        self.constants.append(numpy_helper.from_array(np.asarray(values), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def op(self, op_type, *inputs, name=None, outputs=None, **attributes):
        name = name or f"n{len(self.nodes)}"
        inputs = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(op_type, inputs, outputs or [f"{name}_out"], name, **attributes))
        return self.nodes[-1].output[0]

    def input(self, name, dtype, shape):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def size(self, value, axis):
        """As a trace has it: asked for anew at every use."""
        return self.op("Unsqueeze", self.op("Gather", self.op("Shape", value), np.int64(axis)), [0])

    def norm(self, value, gains):
        mean = self.op("ReduceMean", self.op("Pow", value, np.float32(2)), [-1])
        inverse = self.op("Div", np.float32(1), self.op("Sqrt", self.op("Add", mean, np.float32(1e-5))))
        return self.op("Mul", gains, self.op("Mul", value, inverse))


def _rotary(graph, value, angles):
    half = graph.op("Div", graph.size(value, 3), [2])
    front, back = graph.op("Slice", value, [0], half, [3]), graph.op("Slice", value, half, [2**63 - 1], [3])
    swapped = graph.op("Concat", graph.op("Neg", back), front, axis=-1)
    return graph.op("Add", graph.op("Mul", value, angles[0]), graph.op("Mul", swapped, angles[1]))


def _repeated(graph, value):
    batch, length = graph.size(value, 0), graph.size(value, 2)
    copies = graph.op("Concat", batch, [HEADS, QUERY_HEADS // HEADS], length, [HEAD], axis=0)
    expanded = graph.op("Expand", graph.op("Unsqueeze", value, [2]), copies)
    return graph.op("Reshape", expanded, graph.op("Concat", batch, [QUERY_HEADS], length, [HEAD], axis=0))


def _traced_attention(graph, layer, normed, qkv, caches, allowed, angles):
    parts = []
    for part, weights in zip("qkv", np.split(qkv, [WIDTH, WIDTH + HEADS * HEAD], 1), strict=True):
        shape = graph.op("Concat", graph.size(normed, 0), graph.size(normed, 1), [-1, HEAD], axis=0)
        product = graph.op("MatMul", normed, weights.copy(), name=f"{layer}/{part}")
        heads = graph.op("Transpose", graph.op("Reshape", product, shape), perm=[0, 2, 1, 3])
        parts.append(heads if part == "v" else _rotary(graph, heads, angles))
    for index, (past, present) in enumerate(caches, 1):
        parts[index] = graph.op("Concat", past, parts[index], axis=2, outputs=[present])
    parts[1:] = (_repeated(graph, part) for part in parts[1:])
    scores = graph.op("MatMul", parts[0], graph.op("Transpose", parts[1], perm=[0, 1, 3, 2]))
    scores = graph.op("Where", allowed, graph.op("Mul", scores, np.float32(HEAD**-0.5)), np.float32(-1e9))
    mixed = graph.op("Transpose", graph.op("MatMul", graph.op("Softmax", scores), parts[2]), perm=[0, 2, 1, 3])
    return graph.op("Reshape", mixed, graph.op("Concat", graph.size(normed, 0), graph.size(normed, 1), [-1], axis=0))


def _causal_mask(graph, mask):
    total = graph.op("Squeeze", graph.size(mask, 1))
    first = graph.op("Sub", total, graph.op("Squeeze", graph.size("input_ids", 1)))
    rows, columns = (graph.op("Range", start, total, np.int64(1)) for start in (first, np.int64(0)))
    unpadded = graph.op("Cast", graph.op("Unsqueeze", mask, [1, 2]), to=TensorProto.BOOL)
    return graph.op("And", graph.op("LessOrEqual", columns, graph.op("Unsqueeze", rows, [1])), unpadded)


def decoder(
    *, fused=False, cached=True, tied=True, last_only=False, window=None, loud_layer=None, seed=0, last_layer=None
):
    """`loud_layer` names a layer whose result outweighs the others'. A fused one's caches may hold only a `window`."""
    generator, graph = np.random.default_rng(seed), _Graph()

    def weights(rows, columns, name=None):
        size = (8 if name and name == loud_layer else 0.7) / np.sqrt(rows)
        return (size * generator.standard_normal((rows, columns))).astype(np.float32)

    def gains():
        return np.exp(0.5 * generator.standard_normal(WIDTH)).astype(np.float32)

    tokens = graph.input("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"])
    mask = graph.input("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"])
    table = 3 * weights(len(WORDS), WIDTH)
    head = graph.constant(table.T.copy() if tied else 3 * weights(len(WORDS), WIDTH).T)
    stream = graph.op("Gather", graph.op("Transpose", head) if fused and tied else table, tokens, name="embed")
    if fused:
        last = graph.op("Cast", graph.op("Sub", graph.op("ReduceSum", mask, [1]), [1]), to=TensorProto.INT32)
        lengths = last, graph.op("Cast", graph.op("Squeeze", graph.size(mask, 1)), to=TensorProto.INT32)
    else:
        positions = graph.input("position_ids", TensorProto.INT64, ["batch_size", "sequence_length"])
        positions = graph.op("Cast", graph.op("Unsqueeze", positions, [1, 3]), to=TensorProto.FLOAT)
        turns = graph.op("Mul", positions, np.tile(np.geomspace(1, 0.01, HEAD // 2, dtype=np.float32), 2))
        angles = graph.op("Cos", turns), graph.op("Sin", turns)
        allowed = _causal_mask(graph, mask)
    for layer in range(LAYERS):
        caches = [(f"past_key_values.{layer}.{kind}", f"present.{layer}.{kind}") for kind in ("key", "value") if cached]
        for past, present in caches:
            size = "kv_cache_dim" if fused else HEAD
            graph.input(past, TensorProto.FLOAT, ["batch_size", HEADS, "past_sequence_length", size])
            graph.outputs.append(helper.make_tensor_value_info(present, 1, ["batch_size", HEADS, "total", size]))
        normed, qkv = graph.norm(stream, gains()), weights(WIDTH, WIDTH + 2 * HEADS * HEAD)
        if fused:
            packed = graph.op("MatMul", normed, qkv, name=f"{layer}/qkv")
            inputs = packed, "", "", caches[0][0], caches[1][0], *lengths
            outputs = [f"attended{layer}", caches[0][1], caches[1][1]]
            sizes = {"num_heads": QUERY_HEADS, "kv_num_heads": HEADS}
            sizes |= {"local_window_size": window, "sliding_window_cache": 1} if window else {}
            mixed = graph.op("GroupQueryAttention", *inputs, outputs=outputs, domain="com.microsoft", **sizes)
        else:
            mixed = _traced_attention(graph, layer, normed, qkv, caches, allowed, angles)
        stream = graph.op("Add", stream, graph.op("MatMul", mixed, weights(WIDTH, WIDTH), name=f"{layer}/o"))
        rows = graph.op("Reshape", graph.norm(stream, gains()), [-1, WIDTH])
        inner = graph.op("Gemm", rows, weights(WIDTH, INNER), weights(1, INNER)[0], name=f"{layer}/up")
        down = weights(INNER, WIDTH, f"{layer}/down").T.copy()
        result = graph.op("Gemm", graph.op("Relu", inner), down, name=f"{layer}/down", transB=1)
        stream = graph.op("Add", stream, graph.op("Reshape", result, graph.op("Shape", stream)))
    normed = graph.norm(last_layer(graph, stream) if last_layer else stream, gains())
    if last_only:
        normed = graph.op("Unsqueeze", graph.op("Gather", normed, np.int64(-1), axis=1), [1])
    graph.op("MatMul", normed, head, name="head", outputs=["logits"])
    logits = helper.make_tensor_value_info(
        "logits", 1, ["batch_size", 1 if last_only else "sequence_length", len(WORDS)]
    )
    body = helper.make_graph(graph.nodes, "decoder", graph.inputs, [logits, *graph.outputs], graph.constants)
    opsets = [helper.make_opsetid("", 18), *[helper.make_opsetid("com.microsoft", 1)] * fused]
    return helper.make_model(body, opset_imports=opsets, ir_version=9)


def merged(model):
    """As older exports have it: the whole model in both branches of an If."""
    graph, branches = model.graph, {}
    for name in ("then_branch", "else_branch"):
        own = {output for node in graph.node for output in node.output}
        branch = helper.make_graph(graph.node, name, [], graph.output)
        for node in branch.node:
            node.input[:], node.output[:] = (
                [f"{name}/{v}" if v in own else v for v in vs] for vs in (node.input, node.output)
            )
        for output in branch.output:
            output.name = f"{name}/{output.name}"
        branches[name] = branch
    del graph.node[:]
    graph.node.append(helper.make_node("If", ["use_cache_branch"], [value.name for value in graph.output], **branches))
    graph.input.append(helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]))
    return model


def write_tokenizer(root):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    marks = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    tokenizer = {
        "version": "1.0",
        "truncation": {"max_length": 8, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, second],
            "special_tokens": marks,
        },
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    (root / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE}
    (root / "tokenizer_config.json").write_text(json.dumps(settings))


def write_folder(root, layout="optimum", model=None):
    (root / "onnx" if layout == "transformers.js" else root).mkdir(parents=True)
    write_tokenizer(root)
    model = model or decoder(fused=layout == "genai")
    if layout == "genai":
        names = {"past_key_names": "past_key_values.%d.key", "past_value_names": "past_key_values.%d.value"}
        outputs = {"present_key_names": "present.%d.key", "present_value_names": "present.%d.value"}
        table = {"filename": "model.onnx", "head_size": HEAD, "inputs": names, "outputs": outputs}
        config = {"model": {"context_length": CONTEXT, "eos_token_id": 2, "decoder": table}}
        (root / "genai_config.json").write_text(json.dumps(config))
        onnx.save(model, root / "model.onnx", save_as_external_data=True, location="model.onnx.data")
        return root
    config = {"architectures": ["TinyForCausalLM"], "max_position_embeddings": CONTEXT, "eos_token_id": 2}
    if layout == "transformers.js":
        config["transformers.js_config"] = {"use_external_data_format": {"model.onnx": 1}}
        onnx.save(model, root / "onnx/model.onnx", save_as_external_data=True, location="model.onnx_data")
        (root / "onnx/model_q4.onnx").write_bytes(b"another tool's")
    else:
        onnx.save(model, root / ("decoder_model_merged.onnx" if layout == "merged" else "model.onnx"))
    (root / "config.json").write_text(json.dumps(config))
    return root


def words(count, seed=0):
    """Some are far commoner than others, as in real text."""
    return " ".join(WORDS[5 + (rank - 1) % 91] for rank in np.random.default_rng(seed).zipf(1.3, count))


def write_text(path, count=20 * CONTEXT, seed=0):
    path.write_text(words(count, seed))
    return path


def logits(graph, tokens, mask=None):
    """With nothing of calib's."""
    session = ort.InferenceSession(graph)
    feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens) if mask is None else mask}
    feed |= {"position_ids": feed["attention_mask"].cumsum(1) - 1, "use_cache_branch": np.array([False])}
    head = session.get_inputs()[-1].shape[-1]
    empty = np.zeros((len(tokens), HEADS, 0, head if isinstance(head, int) and head > 1 else HEAD), np.float32)
    return session.run(["logits"], {found.name: feed.get(found.name, empty) for found in session.get_inputs()})[0]
