"""Layouts, and folders whose one graph is no language model."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper

import calib
from calib.families.decoder.family import DecoderFamily
from calib.families.table import open_family
from calib.folders.layout import open_folder
from calib.job import Job
from calib.jobs.inspect_any import overview_of
from decoders import WORDS, decoder, words, write_folder, write_tokenizer


@pytest.mark.parametrize(
    ("names", "found"),
    [
        (["model.onnx", "model_quantized.onnx", "model_qint8_avx512.onnx"], "model.onnx"),
        (["onnx/model_fp16.onnx", "onnx/model.onnx", "onnx/decoder_model_merged.onnx"], "onnx/model.onnx"),
        (
            ["decoder_model.onnx", "decoder_with_past_model.onnx", "decoder_model_merged.onnx"],
            "decoder_model_merged.onnx",
        ),
        (["net.onnx", "._net.onnx"], "net.onnx"),
    ],
)
def test_the_float_graph_is_found_among_its_variants(names, found, tmp_path):
    (tmp_path / "onnx").mkdir()
    for name in names:
        (tmp_path / name).touch()

    assert open_folder(tmp_path).only_graph() == tmp_path / found


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.onnx", "b.onnx"], "several graphs"),
        (["model_q4.onnx", "model_int8.onnx"], "but not the float one"),
        (["decoder_model.onnx", "decoder_with_past_model.onnx"], "in two files"),
    ],
)
def test_no_graph_is_picked_by_chance(names, message, tmp_path):
    for name in names:
        (tmp_path / name).touch()

    with pytest.raises(calib.InputError, match=message):
        open_folder(tmp_path).only_graph()


def encoder(rng):
    shapes = {"table": (len(WORDS), 64), "weights": (64, 64)}
    constants = [
        numpy_helper.from_array(rng.standard_normal(shape, np.float32), name) for name, shape in shapes.items()
    ]
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["rows"]),
        helper.make_node("MatMul", ["rows", "weights"], ["hidden"]),
    ]
    tokens = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "length"])
    hidden = helper.make_tensor_value_info("hidden", TensorProto.FLOAT, ["batch", "length", 64])
    graph = helper.make_graph(nodes, "encoder", [tokens], [hidden], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


@pytest.mark.parametrize(("graph", "data"), [("model.onnx", None), ("onnx/model.onnx", "model.onnx_data")])
def test_an_encoder_is_read_with_its_tokenizer_and_comes_out_as_a_folder(graph, data, tmp_path, rng):
    source, output, text = tmp_path / "model", tmp_path / "out", tmp_path / "lines.txt"
    for name in ("onnx", "1_Pooling"):
        (source / name).mkdir(parents=True)
    write_tokenizer(source)
    (source / "1_Pooling/config.json").write_text("{}")
    (source / "model.safetensors").write_bytes(b"the same weights again")
    onnx.save(encoder(rng), source / graph, save_as_external_data=bool(data), location=data)
    text.write_text("\n".join(words(6, seed) for seed in range(20)))

    report = calib.run(source, text, output, reports=[output / "report.json"])

    written = {path.relative_to(output).as_posix() for path in output.rglob("*") if path.is_file()}
    others = {"tokenizer.json", "tokenizer_config.json", "1_Pooling/config.json", "report.json", ".calib-files.json"}
    assert report.passed and written == {graph, *others, *([f"onnx/{data}"] if data else [])}
    stored = json.loads((output / "report.json").read_text())["comparison"]["quantized_model"]
    assert stored["path"] == str(output / graph)
    assert ort.InferenceSession(output / graph).run(None, {"input_ids": np.array([[5, 6]])})[0].shape == (1, 2, 64)
    assert calib.compare_files(source, output, text).passed
    assert "--tokenizer" not in overview_of(source, text, calib.DataOptions()).command


@pytest.mark.parametrize(
    ("architecture", "output", "decodes"),
    [
        ("TinyForCausalLM", "logits", True),
        ("TinyForCausalLM", "last_hidden_state", False),
        ("TinyForSequenceClassification", "logits", False),
    ],
)
def test_a_cache_does_not_make_a_language_model(architecture, output, decodes, tmp_path):
    model = decoder()
    model.graph.node[-1].output[0] = model.graph.output[0].name = output
    root = write_folder(tmp_path / "model", model=model)
    (root / "config.json").write_text(json.dumps({"architectures": [architecture]}))

    assert isinstance(open_family(root, Job()), DecoderFamily) == decodes
