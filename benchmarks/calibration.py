"""What calibration costs, against plain inference and against the peers.

    python benchmarks/calibration.py overhead|commands|memory|kernel|cluster ZOO [NAME ...]

ZOO has a folder for each model, with model.onnx and data/*.npz.
"""

import argparse
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import onnxruntime as ort
from measure import CALIB, Usage, measured, print_header, print_row, run_peer

from calib.collect.accumulator import Accumulator
from calib.collect.collector import observe_all
from calib.collect.observer import Observer
from calib.data.dataset import Dataset
from calib.data.open import open_dataset
from calib.graph.topology import Topology
from calib.runtime.machine import CPU_PROVIDER, Machine
from calib.strategies.float_model import FloatModel

TURNS = 5


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def hooked(folder: Path) -> tuple[Observer, Dataset]:
    samples = open_dataset(folder / "data", folder / "model.onnx")
    prepared, origin = FloatModel(folder / "model.onnx").prepared_for(samples)
    return Observer(Topology(prepared.model), origin, CPU_PROVIDER), samples


def overhead_of(folder: Path, observer: Observer, samples: Dataset, threads: int) -> float:
    """Both sides read the files. Start-up is in neither."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(folder / "model.onnx", options)

    def plain(chosen: Dataset) -> None:
        for sample in chosen:
            session.run(None, sample.feed)

    each = min(seconds(partial(plain, samples.subset([0]))) for _ in range(2))
    chosen = samples.subset(index % len(samples) for index in range(max(8, round(2 / each))))
    collect = partial(observe_all, observer, machine=Machine(threads))
    collect(samples.subset([0, 1]))
    return median(seconds(partial(collect, chosen)) / seconds(partial(plain, chosen)) for _ in range(TURNS))


def overhead(folders: list[Path], _: argparse.Namespace) -> None:
    counts, rows = sorted({1, Machine().threads}), []
    print_header(["Model", *(f"{count} thread{'s' * (count > 1)}" for count in counts)])
    for folder in folders:
        observer, samples = hooked(folder)
        rows.append([overhead_of(folder, observer, samples, threads) for threads in counts])
        print_row(folder.name, *rows[-1])
    print_row("Geometric mean", *map(geometric_mean, zip(*rows, strict=True)))


def collect_and_quantize(folder: Path, output: Path) -> Usage:
    """The time of both, and the memory of `collect`."""
    model, stats = folder / "model.onnx", output.with_suffix(".stats")
    collect = measured(CALIB, "collect", model, "--data", folder / "data", "-o", stats)
    quantize = measured(CALIB, "quantize", model, "--stats", stats, "-o", output)
    return collect._replace(seconds=collect.seconds + quantize.seconds)


def commands(folders: list[Path], given: argparse.Namespace) -> None:
    """calib runs before and after each peer, since a shared machine's speed drifts."""
    print_header(["Model", "Peer", "calib, s", "Peer, s", "Peer / calib", "collect, MiB", "Peer, MiB"])
    for folder in folders:
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch, "out.onnx")
            before = collect_and_quantize(folder, output)
            for peer in given.peers.split(","):
                theirs = run_peer(given.peer_python, peer, folder, output)
                if theirs is None:
                    print_row(folder.name, peer, "", "fails", "", "", "")
                    continue
                after = collect_and_quantize(folder, output)
                ours, before = (before.seconds + after.seconds) / 2, after
                peaks = round(after.peak_mib), round(theirs.peak_mib)
                print_row(folder.name, peer, ours, theirs.seconds, theirs.seconds / ours, *peaks)


def repeated(folder: Path, scratch: str, times: int) -> Path:
    data = Path(scratch, f"data{times}")
    data.mkdir()
    for turn in range(times):
        for file in (folder / "data").iterdir():
            (data / f"{turn}-{file.name}").symlink_to(file.resolve())
    return data


def memory(folders: list[Path], _: argparse.Namespace) -> None:
    print_header(["Model", "Command", "MiB", "MiB at ten times the samples"])
    for folder in folders:
        with tempfile.TemporaryDirectory() as scratch:
            sets, output = [repeated(folder, scratch, times) for times in (1, 10)], Path(scratch, "out")
            for command in ("collect", "run"):
                runs = (
                    measured(CALIB, command, folder / "model.onnx", "--data", data, "--limit", 0, "-o", output)
                    for data in sets
                )
                print_row(folder.name, command, *(round(usage.peak_mib) for usage in runs))


def kernel(folders: list[Path], _: argparse.Namespace) -> None:
    print_header(["Model", "numpy.histogram / calib"])
    for folder in folders:
        observer, samples = hooked(folder)
        steps = observer.staged().steps(next(iter(samples)).feed)
        tensors = {name: values[name].copy() for stage, values in steps for name in stage.hooks}
        accumulator = Accumulator(dict.fromkeys(tensors))
        ratios = [
            sum(seconds(partial(np.histogram, array, 2048)) for array in tensors.values())
            / seconds(partial(accumulator.add, tuple(tensors), tensors, 0))
            for _ in range(TURNS + 2)
        ]
        print_row(folder.name, median(ratios))


@contextmanager
def dask_cluster(workers: int) -> Iterator[tuple[str, list[subprocess.Popen[bytes]]]]:
    from distributed import Client

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, dask = f"tcp://127.0.0.1:{port}", [str(CALIB.with_name("dask"))]
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    lines = [["scheduler", "--port", str(port)], *[["worker", address, "--nthreads", "1", "--no-nanny"]] * workers]
    processes = [subprocess.Popen([*dask, *line, *local], stderr=subprocess.DEVNULL) for line in lines]
    try:
        with Client(address, timeout=60) as client:
            client.wait_for_workers(workers, timeout=60)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def cluster(folders: list[Path], _: argparse.Namespace) -> None:
    print_header(["Model", "Samples", "Workers", "Seconds", "Against one", "Same statistics"])
    for folder, copies in product(folders, (1, 4)):
        with tempfile.TemporaryDirectory() as scratch:
            data, times = repeated(folder, scratch, copies), []
            for index, (label, workers) in enumerate([("1", 1), ("2", 2), ("2, one killed", 2)]):
                with dask_cluster(workers) as (address, processes):
                    if index == 2:
                        threading.Timer(times[1] / 2, processes[0].kill).start()
                    arguments = "--data", data, "--scheduler", address, "-o", Path(scratch, str(index))
                    times.append(measured(CALIB, "collect", folder / "model.onnx", *arguments).seconds)
                same = Path(scratch, str(index)).read_bytes() == Path(scratch, "0").read_bytes()
                print_row(folder.name, len(list(data.iterdir())), label, times[-1], times[0] / times[-1], same)


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (overhead, commands, memory, kernel, cluster)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--peers", default="ort-minmax,nncf", help="ort-percentile needs many GB on most models")
    given = parser.parse_args()
    benchmarks[given.benchmark]([given.zoo / name for name in given.names] or sorted(given.zoo.iterdir()), given)
