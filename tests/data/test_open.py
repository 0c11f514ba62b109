import gc
import itertools
import tempfile

import numpy as np
import pytest

from calib.data import open as opening
from calib.data.checks import likely_mistakes
from calib.errors import InputError


def values(dataset, name="x"):
    return [sample.feed[name].item() for sample in dataset]


def test_a_limit_takes_the_same_spread_sample_from_a_file_a_list_and_a_generator(model, put, load):
    path, x = model("float[N,1] x"), np.arange(3000).reshape(-1, 1)
    sources = put("all.npy", x), [{"x": row} for row in x], ({"x": row} for row in x)

    datasets = [load(source, path, limit=50) for source in sources]

    chosen = values(datasets[0])
    assert len(chosen) == 50 and chosen == sorted(set(chosen))
    assert {value // 600 for value in chosen} == {0, 1, 2, 3, 4}
    for dataset in datasets:
        assert values(dataset) == chosen
        assert "50 of the 3,000 samples" in dataset.warnings[0]
    assert len(load(sources[0], path, limit=0)) == 3000


def test_a_generator_may_reuse_its_buffer_and_its_spool_is_removed(model, load, folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder))

    def feeds():
        buffer = np.zeros((1, 1), np.float32)
        for value in range(3):
            buffer[:] = value
            yield {"x": buffer, "s": [f"é{value}"], "flag": value > 0}

    dataset = load(feeds(), model("float[1,1] x, string[1] s, bool flag")).subset([2, 0])

    assert (values(dataset), values(dataset, "s"), values(dataset, "flag")) == ([2, 0], ["é2", "é0"], [True, False])
    assert dataset.read(0).feed["flag"].shape == ()
    del dataset
    gc.collect()
    assert not list(folder.iterdir())


def test_an_endless_generator_is_stopped_and_reported(model, load, monkeypatch):
    monkeypatch.setattr(opening, "MAX_STREAM_SAMPLES", 40)
    path = model("float[1] x")

    assert "has not ended after 40" in load(itertools.repeat({"x": [1]}), path, limit=5).warnings[0]
    with pytest.raises(InputError, match="has not ended after 40"):
        load(itertools.repeat({"x": [1]}), path)


@pytest.mark.parametrize(
    ("source", "message"),
    [([], "no samples"), (iter([]), "no samples"), (None, "--data"), ({"x": [1]}, "is a dict"), ([3], "is a int")],
)
def test_sources_that_are_not_feeds(source, message, model, load):
    with pytest.raises(InputError, match=message):
        load(source, model("float[1] x"))


def test_unusual_inputs(model, load):
    assert [sample.feed for sample in load(None, model(""))] == [{}]
    with pytest.raises(InputError, match="'x' is a sequence"):
        load([{}], model("seq(float[1]) x"))


def test_a_loader_gets_the_path_and_may_yield_labels(model, put, folder, load):
    put("numbers", "4 5")
    code = (
        "def feeds(path):\n    for word in (path / 'numbers').read_text().split():\n        yield {'x': [int(word)]}, 2"
    )

    dataset = load(folder, model("float[1] x"), loader=f"{put('mine.py', code)}:feeds")

    assert values(dataset) == [4, 5]
    assert dataset.labelled and [sample.label for sample in dataset] == [2, 2]


@pytest.mark.parametrize(
    ("code", "function", "message"),
    [
        ("def feeds():\n    yield {'x': [1]}\n    1 / 0", "feeds", r"mine\.py:3: the loader raised ZeroDivisionError"),
        ("def feeds(): pass", "feed", "Did you mean 'feeds'"),
        ("def feeds(): pass", "feeds", "returned NoneType"),
        ("def feeds(path): pass", "feeds", "cannot be called with no path"),
        ("def feeds(:", "feeds", "SyntaxError"),
        ("", "", "names no function"),
    ],
)
def test_a_broken_loader(code, function, message, model, put, load):
    with pytest.raises(InputError, match=message):
        load(None, model("float[1] x"), loader=f"{put('mine.py', code)}:{function}")


def test_fixed_inputs(model, put, load):
    path = model("float[N,T] x, int64 rate, bool[N,T] mask, float[2] pair, float[1,2] stored")
    fixed = ("rate", "16000"), ("mask", "True"), ("pair", "[1,2.5]"), ("stored", str(put("s.npy", np.array([3, 4]))))

    feed = load([{"x": np.ones(3), "rate": 1}], path, inputs=fixed).read(0).feed

    assert {name: array.tolist() for name, array in feed.items()} == {
        "x": [[1, 1, 1]],
        "rate": 16000,
        "mask": [[True, True, True]],
        "pair": [1, 2.5],
        "stored": [[3, 4]],
    }
    assert isinstance(feed["rate"], np.ndarray) and feed["rate"].dtype == np.int64


@pytest.mark.parametrize(
    ("pair", "message"),
    [(("rat", "1"), "Did you mean 'rate'"), (("rate", "1.5"), "1.5"), (("rate", "hi"), "not a value")],
)
def test_a_bad_fixed_input(pair, message, model, load):
    with pytest.raises(InputError, match=message):
        load([{}], model("int64 rate"), inputs=(pair,))


def test_caches_are_empty_unless_the_data_has_them(model, load):
    path = model("int64[B,S] ids, float[B,2,P,4] past_key, float[2,B,2,P,4] past_0, bool[1] use_cache_branch")

    empty, given = load([{"ids": [[1, 2]] * 3}, {"ids": [1], "past_key": np.ones((1, 2, 5, 4))}], path)

    assert [array.shape for array in empty.feed.values()] == [(3, 2), (3, 2, 0, 4), (2, 3, 2, 0, 4), (1,)]
    assert not empty.feed["use_cache_branch"].any()
    assert given.feed["past_key"].shape == (1, 2, 5, 4)


def test_likely_mistakes(model, load, rng):
    path, x = model("float[1,4] x"), rng.random((40, 4))

    def mistakes(calibration, evaluation=None):
        return likely_mistakes(load(list(calibration), path), evaluation and load(evaluation, path))

    assert mistakes(x[:20], list(x[20:])) == []
    (few,) = mistakes(x[:3])
    assert few.startswith("Only 3 calibration samples")
    (repeated,) = mistakes([*x, x[1]])
    assert "1 of 41" in repeated and "feed[40], which is identical to feed[1]" in repeated
    (constant,) = mistakes([*x, np.zeros(4)])
    assert "constant, such as feed[40]" in constant
    (shared,) = mistakes(x[:20], list(x[18:]))
    assert shared.startswith("2 of 22 evaluation samples are also in the calibration set")


def test_a_loader_may_be_a_function(model, folder, load):
    def feeds(path):
        yield {"x": [len(path.name)]}

    def broken():
        yield {"x": [1 / 0]}

    assert values(load(folder, model("float[1] x"), loader=feeds)) == [4]
    with pytest.raises(InputError, match=r"test_open\.py:\d+: the loader raised ZeroDivisionError"):
        load(None, model("float[1] x"), loader=broken)
    with pytest.raises(InputError, match=r"^feeds: cannot be called with no path"):
        load(None, model("float[1] x"), loader=feeds)
