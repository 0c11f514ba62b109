import numpy as np
import onnx
import onnx.parser

from calib.data.options import DataOptions
from calib_cli.model_view import show_model
from calib_cli.terminal import make_console


def test_the_view_shows_names_as_written_and_what_samples_became(tmp_path, capsys):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        g (float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }
    """)
    model.graph.node[0].name = "[bold]head\x1b[2J"
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "rows.npy", [[1, 3], [2, 6]])

    show_model(make_console(), tmp_path / "model.onnx", tmp_path / "rows.npy", DataOptions())

    shown = capsys.readouterr().out
    assert r"[bold]head\x1b[2J" in shown and "\x1b" not in shown
    assert "rows.npy[1]\n  x float32[1, 2], 2 to 6, mean 4, starts 2 6" in shown
    assert "Warning: Only 2 calibration samples" in shown
    assert "calib run" in shown
