import numpy as np
import onnx_ir as ir
import pytest

from calib.graph.edit import Editor, tidy
from calib.numerics.rotation import choose_rotation
from calib.numerics.rounding import Format, round_matrix
from calib.numerics.weights import GridSpec
from calib.rewrite.matrices import MatrixWriter
from graphs import normal, outputs, parse, sqnr


@pytest.mark.parametrize("form", [Format(8, None), Format(4, 32), Format(5, 32, expanded=True)], ids=str)
def test_a_tied_table_in_a_branch_needs_no_ranks_and_no_whole_blocks(form, rng):
    table = normal(rng, 20, 48)
    text = """g (int64[N,T] ids, bool on) => (float[N,T,20] y) {
        y = If(on) <then_branch = a () => (float[N,T,20] z) { rows = Gather(table, ids)  z = MatMul(rows, head) },
                    else_branch = b () => (float[N,T,20] u) { u = Gather(square, ids) }>
    }"""
    model = ir.from_proto(parse(text, table=table, head=table.T.copy(), square=normal(rng, 20, 20)))
    rotation = choose_rotation([table], np.ones(48, np.float32))
    rounded = round_matrix(table, form, None, rotation.of_weights, GridSpec(pair_limit=128))
    writer, nodes = MatrixWriter(Editor(model)), {node.name: node for node in model.graph.all_nodes()}
    ids = rng.integers(20, size=(2, 5))

    writer.look_up(nodes["rows_node"], rounded, rotation)
    writer.multiply(nodes["z_node"], rounded, rotation)
    tidy(model)

    held = rotation.undone(rounded.decoded())
    (actual,) = outputs(ir.to_proto(model), [{"ids": ids, "on": np.array(True)}])
    assert sqnr([np.ravel(held[ids] @ held.T)], [actual]) > 35
    assert sum(name.startswith("codes") for name in model.graph.initializers) == 1
