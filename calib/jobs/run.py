"""The whole job: from a float model and data to a quantized model and a verdict."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from calib.collect.collector import gather
from calib.collect.outliers import outlier_batches
from calib.collect.statistics import Origin, Statistics
from calib.compare.options import CompareOptions
from calib.data.checks import likely_mistakes
from calib.data.dataset import Dataset
from calib.data.open import DataSource, open_dataset
from calib.data.options import DataOptions
from calib.files import check_outputs, staged
from calib.gate.thresholds import Thresholds
from calib.graph.files import weight_bytes
from calib.graph.topology import Topology
from calib.jobs.holdout import held_outliers, hold_back, without
from calib.jobs.output import PLAN_WINS, check_quantizes, output_path, write_model, written_files
from calib.jobs.source import Source, check_has_layers, given_paths
from calib.options import DEFAULT_LIMIT, Options
from calib.plan.account import account
from calib.plan.evidence import Evidence
from calib.plan.file import load_plan
from calib.plan.file import save_plan as write_plan
from calib.plan.model import Plan
from calib.plan.planner import Planner
from calib.plan.settings import Settings, check_for_target
from calib.plan.validation import check_plan
from calib.prepare.prepared import Prepared
from calib.progress import Progress, silent
from calib.record import QuantizationRecord
from calib.report.files import check_report_paths, write_report
from calib.report.json_file import plain_data
from calib.report.report import Report
from calib.runtime.cluster import check_reachable
from calib.runtime.machine import Machine
from calib.runtime.memory import release_memory
from calib.search.budget import Budget
from calib.search.search import Found, Search
from calib.verify import preflight, verify

_LAYER_ANALYSIS = {"fast": "quick", "default": "default", "max": "thorough"}


def run(
    model: str | Path,
    data: DataSource,
    output: str | Path | None = None,
    *,
    evaluation: DataSource = None,
    options: Options | None = None,
    thresholds: Thresholds | None = None,
    compare_options: CompareOptions | None = None,
    data_options: DataOptions | None = None,
    machine: Machine | None = None,
    batch_size: int = 1,
    plan: str | Path | None = None,
    save_plan: str | Path | None = None,
    reports: Iterable[str | Path] = (),
    progress: Progress = silent,
) -> Report:
    """Quantize a model, write it to `output` (by default MODEL.int8.onnx), compare it with float and gate it.

    `data` and `evaluation` are paths, or any iterables of feeds. Bad input raises `InputError` and writes nothing.
    A failed gate raises nothing: see `Report.passed`.
    """
    options, thresholds, machine = options or Options(), thresholds or Thresholds(), machine or Machine()
    data_options, compare_options = data_options or DataOptions(), compare_options or CompareOptions()
    compare_options = replace(compare_options, layers=compare_options.layers or _LAYER_ANALYSIS[options.effort])
    model, report_paths = Path(model), [Path(path) for path in reports]
    check_for_target(options)
    check_report_paths(report_paths)
    source = Source(model)
    target = output_path(model, output)
    others = data, evaluation, plan, thresholds.baseline, data_options.labels, data_options.tokenizer
    check_outputs([*written_files(target, save_plan), *report_paths], [*source.files, *given_paths(*others)])
    given = None if plan is None else load_plan(Path(plan))
    samples = _open_samples(source, data, evaluation, data_options, progress)
    preflight(source.graph, samples.gated, thresholds, compare_options)
    check_reachable(machine)

    progress("Preparing the model", 0, None)
    if given is None or plan is None:
        prepared, origin = source.prepared_for(samples.calibration)
    else:
        prepared, origin = source.prepared_as(given.origin, Path(plan)), given.origin
    size = sum(file.stat().st_size for file in source.files)
    del source
    release_memory(size)
    job = _Job(prepared, origin, options, samples, machine, batch_size, progress)
    if given is None or plan is None:
        chosen, record = job.search(Budget(thresholds, compare_options))
    else:
        chosen, record = job.follow(given, Path(plan))
    samples = job.samples
    del job
    release_memory(size)

    paths = [path if isinstance(path, str | Path) else None for path in (data, evaluation)]
    settings = {"data": paths[0], "eval": paths[1], "plan": plan, "batch_size": batch_size, "options": options}
    with staged(target) as draft:
        progress("Writing the model", 0, None)
        write_model(prepared, chosen, draft)
        del prepared
        release_memory(size)
        report = verify(
            model,
            draft,
            samples.gated,
            thresholds=thresholds,
            options=compare_options,
            machine=machine,
            progress=progress,
            record=record,
            measured_on=samples.measured_on,
            settings=plain_data(settings | {"data_options": data_options}),
            warnings=[*samples.mistakes, *samples.calibration.warnings],
            shown_path=target,
        )
        if save_plan is not None:
            write_plan(chosen, Path(save_plan))
    for path in report_paths:
        write_report(report, path)
    return report


@dataclass(frozen=True)
class _Samples:
    calibration: Dataset
    gated: Dataset
    measured_on: str
    mistakes: list[str]


def _open_samples(
    source: Source, data: DataSource, evaluation: DataSource, options: DataOptions, progress: Progress
) -> _Samples:
    limited = replace(options, limit=DEFAULT_LIMIT if options.limit is None else options.limit)
    samples = open_dataset(data, source.path, limited, graph=source.graph, labels=evaluation is None, progress=progress)
    if evaluation is not None:
        gated = open_dataset(
            evaluation, source.path, replace(options, limit=None), graph=source.graph, progress=progress
        )
        return _Samples(samples, gated, "evaluation", likely_mistakes(samples, gated))
    calibration, held = hold_back(samples)
    return _Samples(calibration, held or samples, "held-back" if held else "calibration", likely_mistakes(samples))


class _Job:
    def __init__(
        self,
        prepared: Prepared,
        origin: Origin,
        options: Options,
        samples: _Samples,
        machine: Machine,
        batch_size: int,
        progress: Progress,
    ) -> None:
        self._prepared, self._origin, self._options, self.samples = prepared, origin, options, samples
        self._machine, self._batch_size, self._progress = machine, batch_size, progress
        self._topology = Topology(prepared.model)
        self._outliers: list[str] = []
        check_has_layers(prepared.path, self._topology)

    def search(self, budget: Budget) -> tuple[Plan, QuantizationRecord]:
        settings = Settings(self._topology, self._options)
        planner = Planner(settings, self._collect())
        check_quantizes(
            self._prepared.path, planner.explained(planner.plan(planner.fastest, planner.method), planner.fastest, {})
        )
        if self._options.effort == "fast":
            found = Found(planner.from_statistics())
            check_quantizes(self._prepared.path, found.plan)
        else:
            # The search has threads of its own, and one BLAS thread gives the same sums on any number of cores.
            with threadpool_limits(1):
                found = Search(
                    self._prepared, planner, self.samples.calibration, budget, self._machine, self._progress
                ).run()
        return found.plan, self._account(planner.evidence, found, planner.notes)

    def follow(self, plan: Plan, path: Path) -> tuple[Plan, QuantizationRecord]:
        check_plan(path, plan, self._topology)
        check_quantizes(path, plan)
        return plan, self._account(self._collect(), Found(plan), [] if self._options == Options() else [PLAN_WINS])

    def _collect(self) -> Evidence:
        statistics = self._gather()
        for index in np.flatnonzero(outlier_batches(statistics)).tolist():
            self._outliers += statistics.batches[index].samples
        if self._outliers:
            # Their share of the channels' totals cannot be taken out again.
            self.samples = replace(self.samples, calibration=without(self.samples.calibration, self._outliers))
            statistics = self._gather()
        release_memory(weight_bytes(self._prepared.model))
        evidence = Evidence(self._topology, statistics)
        if self.samples.measured_on == "held-back":
            self._outliers += held_outliers(self.samples.gated, evidence)
        if self.samples.measured_on != "evaluation":
            self.samples = replace(self.samples, gated=without(self.samples.gated, self._outliers))
        return evidence

    def _gather(self) -> Statistics:
        samples, size = self.samples.calibration, self._batch_size
        return gather(self._topology, self._origin, samples, self._machine, batch_size=size, progress=self._progress)

    def _account(self, evidence: Evidence, found: Found, notes: list[str]) -> QuantizationRecord:
        record = account(evidence, found.plan, found.failure, notes)
        return replace(record, outliers=(*self._outliers, *record.outliers))
