import itertools
import json

import numpy as np
import onnx
import pytest

import calib
from calib.collect import collector
from calib.collect.file import load_statistics
from graphs import matrix, mlp, noise, normal, outputs, parse, residual_cnn, save, save_feeds


@pytest.fixture
def job(tmp_path, rng):
    feeds = noise(rng, 1, 3, 8, 8, count=21)
    model, data = save(residual_cnn(rng), tmp_path), save_feeds(feeds, tmp_path / "data")

    def collect(name, **arguments):
        calib.collect_statistics(model, data, tmp_path / name, **arguments)
        return tmp_path / name

    collect.model, collect.data, collect.feeds = model, data, feeds
    return collect


def test_ranges_and_counts_are_those_of_the_activations(job):
    exposed = onnx.load(job.model)
    exposed.graph.output.add(name="r2")
    wanted = outputs(exposed, job.feeds)[1].reshape(21, 8, 64)

    statistics = load_statistics(job("all"))

    table = statistics.batch_ranges[:, list(statistics.tensors).index("r2")]
    np.testing.assert_allclose(table, np.stack([wanted.min((1, 2)), wanted.max((1, 2))], 1), rtol=1e-5)
    assert statistics.tensors["r2"].histogram.counts.sum() == wanted.size
    np.testing.assert_allclose(statistics.tensors["r2"].means_and_mean_squares()[0], wanted.mean((0, 2)), rtol=1e-4)
    assert [batch.name for batch in statistics.batches] == [f"{index:04}.npz" for index in range(21)]


@pytest.mark.parametrize("batch_size", [1, 4])
def test_shards_merge_to_the_bytes_of_one_pass_in_any_order(job, tmp_path, batch_size):
    whole = job("all", batch_size=batch_size, machine=calib.Machine(threads=3)).read_bytes()
    shards = [job(f"shard{i}", shard=(i, 3), batch_size=batch_size, machine=calib.Machine(threads=1)) for i in range(3)]

    for order in itertools.permutations(shards):
        calib.merge_statistics(order, tmp_path / "merged")
        assert (tmp_path / "merged").read_bytes() == whole


def test_a_shard_with_no_samples_merges(job, tmp_path):
    calib.merge_statistics([job("none", shard=(25, 30)), job("all")], tmp_path / "merged")

    assert (tmp_path / "merged").read_bytes() == (tmp_path / "all").read_bytes()


def test_merging_refuses_a_sample_counted_twice(job, tmp_path):
    with pytest.raises(calib.InputError, match=r"0000\.npz is also in .*halves"):
        calib.merge_statistics([job("halves", shard=(0, 2)), job("thirds", shard=(0, 3))], tmp_path / "merged")


def test_other_data_under_the_same_names_merges(job, tmp_path, rng):
    other = save_feeds(noise(rng, 1, 3, 8, 8, count=5), tmp_path / "other")
    calib.collect_statistics(job.model, other, tmp_path / "second")

    assert calib.merge_statistics([job("first"), tmp_path / "second"], tmp_path / "merged").samples == 26


def test_another_models_statistics_are_refused(job, tmp_path, rng):
    other = save(residual_cnn(rng), tmp_path, "other.onnx")
    calib.collect_statistics(other, job.data, tmp_path / "second", shard=(1, 2))

    with pytest.raises(calib.InputError, match="another model"):
        calib.merge_statistics([job("first", shard=(0, 2)), tmp_path / "second"], tmp_path / "merged")
    with pytest.raises(calib.InputError, match="another model"):
        calib.quantize(other, tmp_path / "first")


def interrupt_at(step):
    def progress(stage, done, total):
        if stage == collector.STAGE and done == step:
            raise KeyboardInterrupt

    return progress


@pytest.fixture
def interrupted(job, monkeypatch, tmp_path):
    monkeypatch.setattr(collector, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(collector, "_next_interval", lambda _: 0)
    with pytest.raises(KeyboardInterrupt):
        job("resumed", progress=interrupt_at(9))
    assert not (tmp_path / "resumed").exists()
    return job


def test_a_resumed_pass_runs_only_the_rest_and_gives_the_same_bytes(interrupted, tmp_path):
    totals = set()

    resumed = interrupted("resumed", resume=True, progress=lambda stage, done, total: totals.add(total))

    assert totals == {None, 12}
    assert resumed.read_bytes() == interrupted("all").read_bytes()
    assert not list(tmp_path.glob("*.checkpoint"))


def test_a_checkpoint_of_other_data_is_refused(interrupted, rng):
    with pytest.raises(calib.InputError, match="another shard"):
        interrupted("resumed", resume=True, shard=(0, 2))
    np.savez(interrupted.data / "0000.npz", x=normal(rng, 1, 3, 8, 8))
    with pytest.raises(calib.InputError, match="have changed"):
        interrupted("resumed", resume=True)


def test_only_samples_of_equal_shape_are_stacked(tmp_path, rng):
    feeds = [{"x": normal(rng, 1, length, 32)} for length in (2, 3, 2, 2, 5, 5)]

    calib.collect_statistics(save(mlp(rng), tmp_path), feeds, tmp_path / "stats", batch_size=4)

    assert [len(batch.samples) for batch in load_statistics(tmp_path / "stats").batches] == [3, 1, 2]


@pytest.mark.parametrize("batch", ["1", "N"])
def test_a_model_that_fixes_its_batch_is_fed_one_sample_at_a_time(tmp_path, rng, batch):
    text = f"g (float[{batch},8] x) => (float[1,8] y) {{ r = Reshape(x, row)  y = MatMul(r, w) }}"
    model = save(parse(text, w=matrix(rng, 8, 8), row=[1, 8]), tmp_path)

    summary = calib.collect_statistics(model, noise(rng, 1, 8, count=6), tmp_path / "stats", batch_size=4)

    assert summary.batches == 6
    assert "--batch-size has no effect" in summary.warnings[0]


def test_an_outlier_sets_no_range_without_a_second_pass(job, tmp_path):
    np.savez(job.data / "0007.npz", x=job.feeds[7]["x"] * 500)

    result = calib.quantize(job.model, job("all"), save_plan=tmp_path / "plan.json")

    assert "0007.npz" in result.notes[0]
    assert np.abs(list(json.loads((tmp_path / "plan.json").read_text())["ranges"].values())).max() < 20


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-40], lambda data: b"", lambda data: data[:300] + bytes(50) + data[350:]]
)
def test_a_damaged_file_is_refused(job, damage):
    path = job("all")
    path.write_bytes(damage(path.read_bytes()))

    with pytest.raises(calib.InputError, match="damaged"):
        load_statistics(path)


def test_a_newer_or_pickled_file_is_refused(tmp_path):
    header = json.dumps({"format": "calib-statistics", "version": 99}).encode()
    np.savez(tmp_path / "newer.npz", header=np.frombuffer(header, np.uint8))
    np.savez(tmp_path / "pickled.npz", header=np.array([{}]))

    with pytest.raises(calib.InputError, match="Upgrade calib"):
        load_statistics(tmp_path / "newer.npz")
    with pytest.raises(calib.InputError, match="not a statistics file"):
        load_statistics(tmp_path / "pickled.npz")


def test_a_model_in_memory_gives_statistics_that_serve_it(tmp_path, rng):
    model = mlp(rng)

    summary = calib.collect_statistics(model, noise(rng, 4, 64, 32), tmp_path / "stats")

    assert summary.ranges["x"].low < 0 < summary.ranges["x"].high
    assert calib.quantize(model, tmp_path / "stats", tmp_path / "out.onnx").path.is_file()
