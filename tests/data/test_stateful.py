"""The steps of a graph with state, as its family feeds them."""

import numpy as np
import pytest
import soundfile

from calib.data.options import DataOptions
from calib.errors import InputError
from calib.families.table import open_family
from calib.job import Job
from calib.runtime.session import Session


@pytest.fixture
def load():
    return lambda data, model, **options: open_family(
        model, Job(data=data, data_options=DataOptions(**options))
    ).dataset(gated=True)


def values(dataset, name):
    return [sample.feed[name].item() for sample in dataset]


def test_a_file_of_steps_is_no_batch_under_state(model, put, folder, load):
    path = model("float[N,1] x, float[N,1] total", "float[N,1] sum", "sum = Add(x, total)")
    put("a.npy", np.arange(1, 5).reshape(4, 1))
    put("b.npy", np.arange(10, 40, 10).reshape(3, 1))
    assert values(load(folder, path, state=(("sum", "total"),)), "total") == [0, 1, 3, 6, 0, 10, 30]


def test_state_is_carried_within_a_file_and_through_steps_that_the_limit_leaves_out(model, put, folder, load):
    path = model("float[1,1] x, float[N,1] total", "float[1,1] sum", "sum = Add(x, total)")
    put("a.npy", np.arange(1, 5).reshape(4, 1))
    put("b.npy", np.arange(10, 40, 10).reshape(3, 1))
    state = (("sum", "total"),)

    every, some = load(folder, path, state=state), load(folder, path, state=state, limit=3)

    assert values(every, "total") == [0, 1, 3, 6, 0, 10, 30]
    by_name = dict(zip(every.names, values(every, "total"), strict=True))
    assert len(some) == 3 and values(some, "total") == [by_name[name] for name in some.names]
    assert Session(path).run(every.read(6).feed)["sum"].item() == 60
    assert values(load(iter([{"x": [1]}] * 3), path, state=state, inputs=(("total", "5"),)), "total") == [5, 6, 7]
    with pytest.raises(InputError, match="Did you mean 'sum'"):
        load(folder, path, state=(("summ", "total"),))


def test_state_starts_again_with_each_recording(model, folder, load):
    for name in ("a.wav", "b.wav"):
        soundfile.write(folder / name, np.full(6, 0.25), 8000)
    path = model("float[1,2] x, float[1,2] h", "float[1,2] hn", "hn = Add(x, h)")

    dataset = load(folder, path, sample_rate=8000, state=(("hn", "h"),))

    assert [sample.feed["h"][0, 0] for sample in dataset] == [0, 0.25, 0.5] * 2
