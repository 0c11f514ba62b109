import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np

from calib.collect import cache
from calib.collect.fingerprint import fingerprint
from graphs import mlp, noise, quantized


def test_a_fingerprint_tells_apart_what_prints_alike():
    class Task:
        def __init__(self, held):
            self._held, self.method = held, lambda: held

    long = np.zeros(5000)
    values = [
        long,
        np.where(np.arange(5000) == 2500, 1.0, long),
        1,
        "1",
        [[1], 2],
        [[1, 2]],
        SimpleNamespace(a=Task(1)),
    ]
    values += [SimpleNamespace(a=Task(2)), Task(1).method, Task(2).method]

    assert len({fingerprint(Task(value)) for value in values}) == len(values)
    assert fingerprint(Task(long)) == fingerprint(Task(long.copy()))


def test_a_fingerprint_is_the_same_in_another_process():
    code = "from calib.collect.fingerprint import fingerprint; print(fingerprint([set('abcdef'), object()]))"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, env=os.environ | {"PYTHONHASHSEED": "7"})

    assert printed.strip() == fingerprint([set("abcdef"), object()])


def test_labels_configs_and_code_are_measured_again_and_another_aim_is_not(tmp_path, rng, monkeypatch):
    model, feeds = mlp(rng, width=64, dims="N"), noise(rng, 1, 64)
    model.graph.output[0].name = model.graph.node[-1].output[0] = "logits"

    def measures(data, aim=60):
        stages = []
        watched = {"evaluation": None, "progress": lambda stage, *_: stages.append(stage.split()[0])}
        quantized(tmp_path, model, data, run_options=watched, cache=tmp_path / "cache", aim=aim, optimize="coverage")
        return "Measuring" in stages

    assert [measures(feeds), measures(feeds), measures(feeds, aim=60.01)] == [True, False, False]
    assert measures([feed | {"label": index % 12} for index, feed in enumerate(feeds)])
    (tmp_path / "config.json").write_text('{"problem_type": "regression"}')
    assert measures(feeds)
    monkeypatch.setattr(cache, "code_fingerprint", lambda: "edited")
    assert measures(feeds)
