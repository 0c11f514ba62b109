"""What the compare stage does for any model that writes a token at a time."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import calib
import decoders
import translators
from profiles import write_profile

# The graph to damage, and one of its layers.
LAYERS = {"decoder": ("model.onnx", "1/up"), "encoder-decoder": ("decoder_model.onnx", "cross/o")}


@pytest.fixture(scope="module", params=LAYERS)
def case(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("sequences")
    if request.param == "decoder":
        made = decoders.write_folder(root / "model"), decoders.write_text(root / "data.txt", 8 * decoders.CONTEXT)
    else:
        made = translators.write_folder(root / "model", "uncached"), translators.write_prompts(root / "data.txt", 8)
    return *made, *LAYERS[request.param]


def changed(case, tmp_path, change):
    model, _, file, layer = case
    copy = shutil.copytree(model, tmp_path / "copy")
    loaded = onnx.load(copy / file)
    change(loaded.graph, next(node for node in loaded.graph.node if node.name == layer))
    onnx.save(loaded, copy / file)
    return copy


def compared(case, other, **options):
    return calib.compare_files(case[0], other, case[1], options=calib.CompareOptions(**options))


def test_the_damaged_layer_gets_the_error_when_layers_are_traced(case, tmp_path):
    def halve(graph, node):
        weights = next(one for one in graph.initializer if one.name == node.input[1])
        weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights) / 2, weights.name))

    worst = compared(case, changed(case, tmp_path, halve), layers="default").comparison.ranked_layers[0]

    assert (worst.name.removeprefix("decoder/"), worst.error_share) == (case[3], pytest.approx(1, abs=0.01))


def test_a_layer_whose_rows_spoil_each_other_fails_only_in_batches(case, tmp_path):
    def share(graph, node):
        """Each text's input gains the spread among all texts, which is zero for one."""
        given, place = node.input[0], list(graph.node).index(node)
        ends = [helper.make_node(f"Reduce{end}", [given, "across"], [end]) for end in ("Max", "Min")]
        if next(one.version for one in onnx.load(case[0] / case[2]).opset_import if not one.domain) < 18:
            ends = [helper.make_node(f"Reduce{end}", [given], [end], axes=[0]) for end in ("Max", "Min")]
        graph.initializer.append(numpy_helper.from_array(np.array([0]), "across"))
        mixing = helper.make_node("Sub", ["Max", "Min"], ["spread"]), helper.make_node("Add", [given, "spread"], ["in"])
        node.input[0] = "in"
        for added in reversed([*ends, *mixing]):
            graph.node.insert(place, added)

    other = changed(case, tmp_path, share)
    alone, together = (compared(case, other, batches=tried) for tried in (False, True))

    assert alone.comparison.batches is None
    assert {check.kind for check in together.failures} - {check.kind for check in alone.failures} == {"batches"}


def test_a_profile_predicts_the_served_batch_and_memory_is_gated(case, tmp_path):
    profile = write_profile(tmp_path / "server.json")
    single, served = (compared(case, case[0], profile=profile, serve_batch=size).comparison for size in (1, 4))
    limits = calib.Thresholds(max_memory=single.float_model.memory_bytes - 1)

    assert (served.timed_batch, served.profile.speedup) == (4, pytest.approx(1))
    assert served.profile.float_ms > single.profile.float_ms
    assert 0 < single.quantized_model.load_ms < 1e4
    assert calib.compare_files(case[0], case[0], case[1], thresholds=limits).failures[0].kind == "memory"
