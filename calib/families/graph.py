"""One graph that takes a sample and gives its outputs. With --state, the samples are steps of recordings."""

import shlex
from dataclasses import replace
from pathlib import Path

from calib.compare.models import compare_models
from calib.compare.reference import Reference
from calib.compare.runner import Runner
from calib.compare.serving import check_takes_batch, in_batch
from calib.compare.timing import GraphCall
from calib.data.dataset import Dataset
from calib.data.open import open_dataset
from calib.errors import InputError
from calib.families.family import Family, Measured, Source
from calib.folders.layout import quantized_graph
from calib.gate.preflight import check_gate
from calib.graph.walk import name_of
from calib.job import Job, because
from calib.objective.resolve import Request
from calib.output.destination import Destination, QuantizedModel
from calib.output.file import FileDestination
from calib.output.folder import FolderDestination
from calib.overview.model import Overview, overview
from calib.record import QuantizationRecord
from calib.rewrite.authorship import is_own
from calib.runtime.machine import CPU_PROVIDER
from calib.strategies.samples import Samples, gated_part, open_samples
from calib.strategies.searched import Searched
from calib.strategies.strategy import Strategy

# A figure that is only shown may be rough. One that decides the verdict is timed for longer.
_TIMING_SECONDS, _GATED_TIMING_SECONDS = 0.25, 2.0


def recognize(source: Source, job: Job) -> Family:
    """Any graph that is nothing else."""
    return GraphFamily(source, job)


class GraphFamily(Family):
    refusals = because(
        "perplexity is measured only for a language model's folder",
        "max_perplexity_rise",
        fix="Give the model's folder, with its tokenizer, or gate with --max-kl.",
    )

    def __init__(self, source: Source, job: Job) -> None:
        options = replace(job.compare_options, layers=job.compare_options.layers or job.usual_layers)
        super().__init__(source, replace(job, compare_options=options, data_options=source.completed(job)))
        self._reading = job.data_options
        self._model, self.files = source.graph, source.graph.files

    def samples(self) -> Samples:
        return open_samples(self._model, self.job, self.job.data_options)

    def dataset(self, *, gated: bool) -> Dataset:
        job, model = self.job, self._model
        data = gated_part(job.data) if gated else job.data
        return open_dataset(data, model.path, job.data_options, graph=model.graph, labels=gated, progress=job.progress)

    def strategy(self) -> Strategy:
        return Searched(self._model, self.job)

    def destination(self) -> Destination:
        if self.source.folder is None:
            return FileDestination(self._model, self.job)
        return FolderDestination(self.source.folder, {self._model.path: self.files}, self.job)

    def counterpart(self, path: Path) -> QuantizedModel:
        folder, graph = quantized_graph(path) if self.source.folder else (None, path)
        return QuantizedModel({self._model.path: graph}, graph, folder)

    def preflight(self, gated: Dataset) -> None:
        path, graph, options = self._model.path, self._model.graph, self.job.compare_options
        states = gated.state_outputs
        if states:
            self.job.refuse(because("each step needs the state of the one before, so no batch is tried", "batches"))
        self._request = Request.of(path, graph, self.job.thresholds, options, states)
        axis, shapes = options.argmax_axis, {name_of(value): value.shape for value in graph.graph.outputs}
        if axis != -1 and all(shape is not None and not -len(shape) <= axis < len(shape) for shape in shapes.values()):
            shown = ", ".join(f"{name} is {shape}" for name, shape in shapes.items())
            raise InputError(
                "--argmax-axis", f"no output has an axis {axis} ({shown})", "Give the axis of the classes."
            )
        check_gate(gated, self.job.thresholds, options)
        if options.serve_batch > 1:
            reference = Reference.of(Runner(path, path, CPU_PROVIDER, frugal=True), graph)
            for sample in gated.spread(1):
                reference.runner(sample)
                batch = in_batch(sample, reference.batched_inputs, options.serve_batch)
                check_takes_batch([GraphCall(reference.runner, batch)])

    def measure(self, quantized: QuantizedModel, gated: Dataset, record: QuantizationRecord | None) -> Measured:
        self._model.unload()
        return Measured(
            *compare_models(
                self._model.path,
                quantized.graph,
                gated,
                self._request,
                self.job.machine,
                self.job.progress,
                shown_path=quantized.shown_path,
                timing_seconds=_TIMING_SECONDS if self.job.thresholds.min_speedup is None else _GATED_TIMING_SECONDS,
                is_own=record is not None or is_own(quantized.graph),
            )
        )

    def overview(self) -> Overview:
        self._model.unload()
        found = overview(self._model.path, self.job.data_path, self._reading)
        for_graph, as_named = (shlex.quote(str(path)) for path in (self._model.path, self.source.path))
        return replace(found, command=found.command.replace(for_graph, as_named, 1))
