from collections import Counter

import numpy as np
import onnx
import pytest

from calib.collect.cache import Cache
from calib.collect.hessians import collect_hessians
from calib.decoding.passages import Passage
from calib.decoding.runs import text_runs
from calib.families.table import open_family
from calib.graph.files import load_model
from calib.job import Job
from calib.progress import silent
from calib.runtime.machine import Machine
from calib.runtime.session import Session
from decoders import HEAD, HEADS, WIDTH, WORDS, decoder, write_folder


def ops(model):
    return Counter(node.op_type for node in model.graph)


def prepared_from(folder):
    return open_family(folder, Job()).prepared().graph


def feed_of(interface, rng, batch, count, before):
    feed = interface.feed(rng.integers(len(WORDS), size=(batch, count)), before)
    feed["attention_mask"][0, : before // 2] = 0
    return feed | {c.past: rng.standard_normal((batch, HEADS, before, HEAD), np.float32) for c in interface.caches}


@pytest.mark.parametrize("sizes", [(1, 1, 0), (4, 6, 3), (2, 1, 300)], ids=str)
def test_a_trace_loses_its_repeated_work_and_computes_the_same(sizes, tmp_path, rng):
    prepared = prepared_from(write_folder(tmp_path / "model"))
    feed = feed_of(prepared.interface, rng, *sizes)

    expected, actual = Session(prepared.path).run(feed), Session(prepared.model).run(feed)

    left = ops(prepared.model)
    assert left["Shape"] <= 4 < 20 <= ops(load_model(prepared.path))["Shape"] and left["Expand"] == left["Neg"] == 0
    assert all(np.allclose(actual[name], expected[name], atol=1e-4) for name in expected)


def test_a_sliding_window_is_not_taken_for_the_whole_cache(tmp_path, rng):
    model = decoder()
    cache = next(node for node in model.graph.node if node.output[0] == "present.1.key")
    cache.output[0] = "whole"
    for name, number in (("from", -40), ("to", 2**63 - 1), ("axis", 2)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([number]), name))
    window = onnx.helper.make_node("Slice", ["whole", "from", "to", "axis"], ["present.1.key"])
    model.graph.node.insert(list(model.graph.node).index(cache) + 1, window)

    prepared = prepared_from(write_folder(tmp_path / "model", model=model))

    assert ops(prepared.model)["Shape"] == ops(load_model(prepared.path))["Shape"]


@pytest.mark.parametrize("layout", ["optimum", "genai"])
def test_hessians_over_a_prompt_and_steps_are_those_of_the_whole_passage(layout, tmp_path, rng):
    fused, passages = layout == "genai", [Passage.of("", rng.integers(len(WORDS), size=count), 1) for count in (9, 20)]
    prepared = prepared_from(write_folder(tmp_path / "model", layout, decoder(fused=fused, last_only=True)))

    runs = text_runs(prepared, [passage.feed for passage in passages], 1)
    hessians = collect_hessians(runs, Cache(tmp_path), Machine(1), silent)

    plain, interface = decoder(fused=fused), prepared.interface
    source = plain.graph.node[-1].input[0]
    plain.graph.output.append(onnx.helper.make_tensor_value_info(source, 1, None))
    onnx.save(plain, tmp_path / "plain.onnx")
    feeds = (interface.feed(passage.tokens[None]) | interface.blank_caches() for passage in passages)
    rows = np.concatenate([Session(tmp_path / "plain.onnx").run(feed)[source].reshape(-1, WIDTH) for feed in feeds])
    assert np.allclose(hessians.of(prepared.matrices[-1].source), rows.T @ rows, atol=1e-2)
