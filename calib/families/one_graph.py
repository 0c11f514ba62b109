"""What the families share whose model is one graph, which is run once for each sample."""

from dataclasses import replace
from functools import cached_property

from calib.compare.models import compare_models
from calib.compare.reference import Reference
from calib.compare.runner import Runner
from calib.compare.serving import check_takes_batch, in_batch
from calib.compare.timing import GraphCall
from calib.data.dataset import Dataset
from calib.errors import InputError
from calib.families.family import Family, Measured, Source
from calib.gate.preflight import check_gate
from calib.graph.walk import name_of
from calib.job import Job, because
from calib.objective.resolve import Request
from calib.output.destination import QuantizedModel
from calib.record import QuantizationRecord
from calib.rewrite.authorship import is_own
from calib.runtime.machine import CPU_PROVIDER
from calib.strategies.searched import Searched
from calib.strategies.strategy import Strategy

# A figure that is only shown may be rough. One that decides the verdict is timed for longer.
_TIMING_SECONDS, _GATED_TIMING_SECONDS = 0.25, 2.0


class OneGraphFamily(Family):
    refusals = because(
        "perplexity is measured only for a language model's folder",
        "max_perplexity_rise",
        fix="Give the model's folder, with its tokenizer, or gate with --max-kl.",
    )

    def __init__(self, source: Source, job: Job) -> None:
        options = replace(job.compare_options, layers=job.compare_options.layers or job.usual_layers)
        super().__init__(source, replace(job, compare_options=options))
        self._model, self.files = source.graph, source.graph.files

    @cached_property
    def request(self) -> Request:
        """For the search and for the gate."""
        return Request.of(self._model.path, self._model.graph, self.job.thresholds, self.job.compare_options)

    def strategy(self) -> Strategy:
        return Searched(self._model, self.job, lambda: self.request)

    def preflight(self, gated: Dataset) -> None:
        path, graph, options = self._model.path, self._model.graph, self.request.options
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
                self.request,
                self.job.machine,
                self.job.progress,
                shown_path=quantized.shown_path,
                timing_seconds=_TIMING_SECONDS if self.job.thresholds.min_speedup is None else _GATED_TIMING_SECONDS,
                is_own=record is not None or is_own(quantized.graph),
            )
        )
