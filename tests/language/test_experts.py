import json

import numpy as np
import pytest

import calib
from decoders import WIDTH, decoder, write_folder, write_text

EXPERTS = 32


def with_experts(graph, stream):
    """A router, an expert that no token reaches, and a stack of experts in one tensor."""
    generator = np.random.default_rng(1)

    def weights(*shape):
        return (0.02 * generator.standard_normal(shape)).astype(np.float32)

    rows = graph.op("Reshape", stream, [-1, WIDTH])
    chances = graph.op("Softmax", graph.op("MatMul", rows, weights(WIDTH, EXPERTS), name="router"))
    graph.op("TopK", chances, [1], outputs=["best", "chosen"])
    picked = graph.op("Gather", weights(EXPERTS, WIDTH, WIDTH), graph.op("Reshape", "chosen", [-1]))
    result = graph.op("Squeeze", graph.op("MatMul", graph.op("Unsqueeze", rows, [1]), picked), [1])
    nobody = graph.op("Compress", rows, graph.op("Equal", graph.op("Reshape", "chosen", [-1]), [EXPERTS]), axis=0)
    idle = graph.op("MatMul", nobody, weights(WIDTH, WIDTH), name="idle")
    result = graph.op("Add", graph.op("Mul", result, "best"), graph.op("ReduceSum", idle, [0]))
    return graph.op("Add", stream, graph.op("Reshape", result, graph.op("Shape", stream)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_router_stays_in_float_and_stacked_experts_are_rounded(weights, tmp_path):
    model = write_folder(tmp_path / "model", model=decoder(last_layer=with_experts))
    options = calib.Options(weights=weights, effort="fast")

    report = calib.run(model, write_text(tmp_path / "text.txt"), options=options, save_plan=tmp_path / "plan.json")

    assert [layer.name for layer in report.quantization.layers if layer.form == "float"] == ["router"]
    assert report.passed and report.comparison.shrink > {"int8": 3, "int4": 4.3}[weights]


def test_a_plan_from_before_stacks_were_rounded_keeps_them_in_float(tmp_path):
    model, plan = write_folder(tmp_path / "model", model=decoder(last_layer=with_experts)), tmp_path / "plan.json"
    calib.collect_statistics(model, write_text(tmp_path / "text.txt"), tmp_path / "model.stats")
    stack, *_ = calib.quantize(model, tmp_path / "model.stats", tmp_path / "new", save_plan=plan).layers
    document = json.loads(plan.read_text()) | {"version": 1}
    del document["layers"][stack]
    plan.write_text(json.dumps(document))

    result = calib.quantize(model, output=tmp_path / "old", plan=plan)

    assert result.notes[-1].startswith("Weights: 66% in float, ")
