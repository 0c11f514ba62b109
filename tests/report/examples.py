"""A report with something in every part, and names that each format could mistake for its own syntax."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from calib.data.dataset import Dataset, Sample
from calib.families.table import open_family
from calib.job import Job
from calib.jobs.verify import verify
from calib.objective.thresholds import Thresholds
from calib.output.destination import QuantizedModel
from calib.record import BatchParameters, LayerRecord, QuantizationRecord, TensorRecord
from calib.runtime.machine import Machine
from compare.pairs import CNN_TENSORS, cnn, qdq, run, save

LENIENT = Thresholds(max_drop=30, limits={"margin shift": 30})
OUTPUT = "a|b"
LAYERS = {"c1_node": "[red]", "c2_node": "</script><script>", "c3_node": "=1+1", "y_node": "*x* `y` &amp; _z_"}
CULPRIT = LAYERS["c2_node"]
TENSOR = "<img src=x onerror=alert(1)>"


def tensor_record(name, batches=20):
    lows, highs = np.linspace(-1, -2, batches), np.linspace(2, 6, batches)
    columns = range(batches), lows.tolist(), highs.tolist(), ((highs - lows) / 255).tolist(), [70] * batches
    return TensorRecord(
        name=name,
        quantized=True,
        dtype="uint8",
        scale=6 / 255,
        zero_point=85,
        range=(-2.0, 4.0),
        observed=(-2.0, 6.0),
        balanced=False,
        clipped_share=0.001,
        histogram=tuple(int(1e6 * 0.8 ** abs(i - 16)) for i in range(64)),
        batches=BatchParameters(*map(tuple, columns)),
        scale_spread=8 / 3,
        static_cost_db=float("inf"),
    )


def with_every_share(report):
    """As if leaving any layer in float gained more than chance."""
    layers = tuple(replace(one, error_share=one.rank and 0.5**one.rank) for one in report.comparison.layers)
    return replace(report, comparison=replace(report.comparison, layers=layers))


@functools.cache
def example_report(*, broken=True):
    model, feeds = cnn(np.random.default_rng(0), 40)
    quantized = qdq(model, feeds, CNN_TENSORS, {"w2": 3} if broken else None)
    for graph in (model.graph, quantized.graph):
        graph.output[0].name = graph.node[-1].output[0] = OUTPUT
        for node in graph.node:
            node.name = LAYERS.get(node.name, node.name)
    labels = [int(run(model, feed)[OUTPUT].argmax()) for feed in feeds]
    samples = [Sample(f"bell\a{index}.npz", feed, labels[index]) for index, feed in enumerate(feeds)]
    record = QuantizationRecord(
        layers=(LayerRecord(CULPRIT, "Conv", "static", "it pays"),),
        tensors=(tensor_record("x"), tensor_record(TENSOR, 5)),
        calibration_samples=20,
        batch_count=20,
        batch_names={index: f"{index}.npz" for index in range(20)},
        outliers=("loud.npz",),
        method="percentile",
        failure=None,
        notes=("A rule matched nothing.",),
    )
    with tempfile.TemporaryDirectory() as folder:
        paths = save(Path(folder), model, quantized)[:2]
        job = Job(thresholds=Thresholds() if broken else LENIENT, machine=Machine(threads=1))
        family = open_family(paths[0], job)
        family.preflight(gated := Dataset([sample.name for sample in samples], samples.__getitem__, labelled=True))
        return verify(
            family,
            QuantizedModel({paths[0]: paths[1]}, Path("model.int8.onnx")),
            gated,
            record=record,
            measured_on="held-back",
            settings={"method": "percentile"},
            warnings=["Two samples are identical."],
        )
