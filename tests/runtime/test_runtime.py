import os

import numpy as np
import onnx_ir as ir
import pytest

from calib.runtime.machine import Machine, usable_cores
from calib.runtime.stages import StagedModel, run_stagewise
from graphs import matrix, noise, outputs, parse, residual_cnn

HOOKS = ["r1", "r2", "c3", "r3", "flat"]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({}, 64),
    ],
)
def test_threads_respect_a_containers_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    assert usable_cores(tmp_path) == cores


def test_stages_compute_the_model_and_hold_only_what_is_still_needed(rng):
    model, feeds = residual_cnn(rng), noise(rng, 2, 3, 8, 8, count=1)
    staged = StagedModel(ir.from_proto(model), HOOKS, hooks_per_stage=1)

    alive = [sorted(stage.carry(values)) for stage, values in staged.steps(feeds[0])]

    assert alive == [["r1"], ["r1", "r2"], ["c3", "r1"], ["r3"], ["flat"], ["y"]]
    for result in (staged.finish(feeds[0]), *run_stagewise(ir.from_proto(model), HOOKS, feeds, Machine(1))):
        np.testing.assert_allclose(result["y"].ravel(), outputs(model, feeds)[0], atol=1e-5)


def test_no_cut_is_made_through_a_sequence(rng):
    text = """g (float[2,4] x) => (float[2,4] y) {
        parts = SplitToSequence(x)
        a = MatMul(x, w)
        joined = ConcatFromSequence<axis=0>(parts)
        b = Add(a, joined)
        y = MatMul(b, w)
    }"""

    staged = StagedModel(ir.from_proto(parse(text, w=matrix(rng, 4, 4))), ["a", "b"], hooks_per_stage=1)

    assert [stage.hooks for stage in staged.stages] == [("a", "b"), ()]
