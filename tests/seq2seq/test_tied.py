import numpy as np
import onnx_ir as ir
from onnx import helper, numpy_helper

from calib.families.encoder_decoder.tied import tie_tables
from calib.numerics.weights import int8_grid
from calib.runtime.session import Session


def test_a_tied_table_is_stored_once_computes_the_same_and_rounds_better(rng):
    spreads = np.where(np.arange(32) < 2, 0.05, 1)
    table = (rng.standard_normal((64, 32)) * spreads + 5 * rng.standard_normal(32)).astype(np.float32)
    table[:, 5] = 1
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("Gather", ["copy", "ids"], ["same_rows"]),
        helper.make_node("MatMul", ["x", "head"], ["logits"]),
    ]
    arrays = {"table": table, "copy": table, "head": table.T.copy()}
    inputs = [helper.make_tensor_value_info("ids", 7, [3]), helper.make_tensor_value_info("x", 1, [1, 9, 32])]
    outputs = [helper.make_tensor_value_info(node.output[0], 1, None) for node in nodes]
    graph = helper.make_graph(nodes, "g", inputs, outputs, list(map(numpy_helper.from_array, arrays.values(), arrays)))
    model = ir.from_proto(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9))
    feed = {"ids": np.array([0, 7, 63]), "x": (rng.standard_normal((1, 9, 32)) / spreads).astype(np.float32)}

    tie_tables(model)

    (stored,) = (value for value in model.graph.initializers.values() if len(value.const_value.shape) == 2)
    found, logits = Session(model).run(feed), feed["x"] @ table.T
    for name, expected in {"rows": table[feed["ids"]], "same_rows": table[feed["ids"]], "logits": logits}.items():
        np.testing.assert_allclose(found[name], expected, atol=1e-3)

    def rounded(rows):
        return int8_grid(rows).decode(int8_grid(rows).nearest(rows))

    stored.const_value = ir.Tensor(rounded(stored.const_value.numpy()))
    assert np.std(Session(model).run(feed)["logits"] - logits) < 0.1 * np.std(feed["x"] @ rounded(table).T - logits)
