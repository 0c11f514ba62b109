"""Against a real scheduler and worker processes on loopback."""

import socket
import subprocess
import sys

import pytest
from distributed import Client

import calib
from calib.collect import collector
from graphs import noise, residual_cnn, save, save_feeds

pytestmark = pytest.mark.slow


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def cluster(tmp_path):
    address = free_address()
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = ["worker", address, "--nthreads", "1", "--no-nanny", "--local-directory", str(tmp_path)]
    lines = [["scheduler", "--port", address.rpartition(":")[2]], worker, worker]
    processes = [
        subprocess.Popen([sys.executable, "-m", "dask", *line, *local], stderr=subprocess.DEVNULL) for line in lines
    ]
    try:
        with Client(address, timeout=90, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=90)
        yield calib.Machine(scheduler=address), *processes[:2]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def killing(process, at):
    def progress(stage, done, total):
        if stage == collector.STAGE and done == at:
            process.kill()

    return progress


def test_a_cluster_gives_the_local_result_whatever_becomes_of_its_parts(cluster, tmp_path, rng, monkeypatch):
    monkeypatch.setattr(collector, "_TASK_BATCHES", 2)
    machine, scheduler, worker = cluster
    job = save(residual_cnn(rng), tmp_path), save_feeds(noise(rng, 1, 3, 8, 8, count=60), tmp_path / "data")
    calib.collect_statistics(*job, tmp_path / "local")
    # The fastest plan misses this aim, so the workers also measure each layer.
    options, stages = calib.Options(aim=38), set()
    calib.run(*job, tmp_path / "local.onnx", options=options, progress=lambda stage, *_: stages.add(stage))

    assert "Measuring each layer's sensitivity" in stages
    assert calib.run(*job, tmp_path / "spread.onnx", options=options, machine=machine).passed
    calib.collect_statistics(*job, tmp_path / "survived", machine=machine, progress=killing(worker, 30))

    assert worker.poll() is not None
    assert (tmp_path / "spread.onnx").read_bytes() == (tmp_path / "local.onnx").read_bytes()
    assert (tmp_path / "survived").read_bytes() == (tmp_path / "local").read_bytes()
    with pytest.raises(calib.InputError, match="stopped answering"):
        calib.collect_statistics(*job, tmp_path / "lost", machine=machine, progress=killing(scheduler, 30))


def test_workers_load_the_kernels_early_and_the_scheduler_loads_no_runtime(cluster, tmp_path, rng):
    machine = cluster[0]

    def heavy_modules():
        return {"numba", "onnxruntime"} & set(sys.modules)

    with Client(machine.scheduler, set_as_default=False) as client:
        assert list(client.run(heavy_modules).values()) == [set(), set()]
        collector.warm_up(machine)
        assert list(client.run(heavy_modules).values()) == [{"numba", "onnxruntime"}] * 2
        model = save(residual_cnn(rng), tmp_path)
        calib.collect_statistics(model, noise(rng, 1, 3, 8, 8), tmp_path / "stats", machine=machine)
        assert client.run_on_scheduler(heavy_modules) == set()


def test_an_unreachable_scheduler_is_a_clear_error(tmp_path, rng, monkeypatch):
    monkeypatch.setattr("calib.runtime.cluster._CONNECT_SECONDS", 1)
    machine = calib.Machine(scheduler=free_address())

    model, stages = save(residual_cnn(rng), tmp_path), []
    job = {"data": noise(rng, 1, 3, 8, 8), "machine": machine, "progress": lambda stage, *_: stages.append(stage)}

    with pytest.raises(calib.InputError, match="no Dask scheduler answers"):
        calib.run(model, **job)
    with pytest.raises(calib.InputError, match="no Dask scheduler answers"):
        calib.compare_files(model, model, **job)
    assert stages == []
