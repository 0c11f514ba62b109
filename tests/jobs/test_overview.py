import shlex
from pathlib import Path

import onnx
import onnx.parser
import pytest

import calib
from calib.data.options import DataOptions
from calib.jobs.inspect_any import overview_of
from calib.overview.model import Port, overview
from decoders import write_folder, write_text

CNN = Path(__file__).parents[2] / "sample_models" / "cnn"


def test_the_sample_cnn_and_its_data():
    found = overview_of(CNN / "model.onnx", CNN / "data", DataOptions(limit=20, labels=CNN / "labels.csv"))

    assert found.inputs == (Port("image", "float32[batch, 3, 32, 32]"),)
    assert [layer.op_type for layer in found.layers] == ["Conv"] * 4 + ["Gemm"]
    assert found.layers[0].weights == 32 * 3 * 3 * 3 + 32
    assert found.data.count == 20 and found.data.first_samples[0].label in range(5)
    (image,) = found.data.first_samples[0].arrays
    assert image.type == "float32[1, 3, 32, 32]" and 0 <= image.range[0] < image.mean < image.range[1] <= 1
    assert shlex.split(found.command)[3:] == f"--data|{CNN / 'data'}|--limit|20|--labels|{CNN / 'labels.csv'}".split(
        "|"
    )


@pytest.mark.parametrize(
    ("inputs", "flags"),
    [
        ("float[N,3,8,8] x", "--data IMAGES --preprocess PRESET"),
        ("uint8[N,H,W,3] x", "--data IMAGES --size HEIGHTxWIDTH"),
        ("int64[N,S] input_ids, float[N,2,P,4] past_key", "--data TEXTS.txt --tokenizer TOKENIZER.json"),
        ("int64[1,S] input_ids, float[1,256] style, float[1] speed", "--data DATA"),
        (
            "float[N,T] x, float[2,N,8] state, int64 sr",
            "--data RECORDINGS --sample-rate HZ --window SAMPLES --input sr=VALUE --state stateN=state",
        ),
        ("float[N,9] x", "--data DATA"),
        ("seq(float[1]) x", "--data DATA"),
    ],
)
def test_the_command_to_start_from(inputs, flags, tmp_path):
    graph = f"g ({inputs}) => (float stateN) {{ stateN = Constant<value_float=0.0>() }}"
    text = f'<ir_version: 10, opset_import: ["": 21]> {graph}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "my model.onnx")

    command = overview(tmp_path / "my model.onnx").command

    assert shlex.split(command) == ["calib", "run", str(tmp_path / "my model.onnx"), *flags.split()]


def test_a_quantized_model_is_to_be_compared_and_a_missing_tokenizer_to_be_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calib.run(write_folder(Path("lm")), write_text(Path("text.txt")), "out", options=calib.Options(effort="fast"))
    Path("lm/tokenizer.json").unlink()

    assert [overview_of(Path(name), None, DataOptions()).command for name in ("out", "lm")] == [
        "calib compare FLOAT_MODEL out --data TEXT.txt",
        "calib run lm --data TEXT.txt --tokenizer TOKENIZER.json",
    ]
