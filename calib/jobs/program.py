"""`run`, `compare` and `inspect` for the graphs that a program runs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path

from calib.collect.collector import warm_up
from calib.data.dataset import Dataset
from calib.data.open import DataSource
from calib.data.options import DataOptions
from calib.errors import InputError
from calib.files import Outputs, check_outputs, total_size
from calib.folders.honoured import Honoured
from calib.graph.files import model_files
from calib.hub.name import hub_name
from calib.jobs.float_model import given_paths
from calib.jobs.program_gate import ProgramGate
from calib.jobs.program_graphs import GraphQuantizer, joined_record
from calib.jobs.program_output import open_output
from calib.jobs.samples import _hold_back
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.options import DEFAULT_LIMIT, Options, Rule
from calib.plan.settings import check_for_target
from calib.programs.calls import start_up_graphs
from calib.programs.files import open_files, path_of
from calib.programs.graphs import Graphs
from calib.programs.prices import Share, shares
from calib.programs.process import Workplace
from calib.programs.program import Program
from calib.programs.recording import Recorder
from calib.progress import Progress
from calib.record import QuantizationRecord
from calib.report.advice import with_advice
from calib.report.files import ReportFiles
from calib.report.json_file import plain_data
from calib.report.report import Report
from calib.report.wording import some_of
from calib.runtime.cluster import check_reachable
from calib.runtime.machine import Machine


def _all_but(kind: type, *refused: str) -> list[str]:
    return [item.name for item in fields(kind) if item.name not in refused]


_HONOURED = Honoured(
    "a program",
    {
        "Options": _all_but(Options, "io", "file_names", "serve_batch", "ranges"),
        "Rule": _all_but(Rule),
        "Thresholds": _all_but(Thresholds, "max_perplexity_rise"),
        "CompareOptions": _all_but(CompareOptions, "serve_batch", "layers", "batches"),
        "DataOptions": ("limit", "labels", "label_column"),
    },
    {"DataOptions": "Leave it out: the program reads the files itself."},
)


@dataclass(frozen=True)
class ProgramJob:
    """What all commands are given."""

    program: Program
    graphs: Graphs
    data_options: DataOptions
    progress: Progress

    @classmethod
    def of(cls, program: Program, model: object, data_options: DataOptions, progress: Progress) -> "ProgramJob":
        _HONOURED.check(data_options)
        return cls(program, Graphs.under(local_path(model)), data_options, progress)

    def files(self, data: DataSource, others: Sequence[Path], *, labelled: bool, limit: int | None) -> Dataset:
        others = [*others, *given_paths(self.data_options.labels)]
        return open_files(data, replace(self.data_options, limit=limit), others, labelled=labelled)

    @contextmanager
    def recorder(self) -> Iterator[Recorder]:
        with Workplace() as workplace:
            yield Recorder(self.program, self.graphs, workplace, self.progress)


def local_path(model: object) -> Path:
    if not isinstance(model, str | Path) or hub_name(model):
        raise InputError("MODEL", "a program opens its graphs from files", "Give the folder in which it finds them.")
    return Path(model)


def run_program(
    job: ProgramJob,
    data: DataSource,
    output: str | Path | None,
    *,
    evaluation: DataSource,
    options: Options,
    thresholds: Thresholds,
    compare_options: CompareOptions,
    machine: Machine,
    reports: ReportFiles,
    notes: Sequence[str],
) -> Report:
    _HONOURED.check(options, thresholds, compare_options)
    check_for_target(options)
    check_reachable(machine)
    limit = DEFAULT_LIMIT if job.data_options.limit is None else job.data_options.limit
    apart = [*reports.paths, *given_paths(output, thresholds.baseline, options.cache)]
    files = job.files(data, [*apart, *given_paths(evaluation)], labelled=evaluation is None, limit=limit)
    if evaluation is None:
        calibration, held = _hold_back(files)
        gated, measured_on = held or files, "held-back" if held else "calibration"
    else:
        calibration, gated, measured_on = files, job.files(evaluation, apart, labelled=True, limit=None), "evaluation"
    sources = [*given_paths(data, evaluation, job.data_options.labels, thresholds.baseline, options.profile)]
    private = [*sources, *apart, *map(path_of, (*files, *gated))]
    target = open_output(job.graphs, output, private)
    target.check(sources, reports.paths)
    with job.recorder() as recorder, Outputs() as outputs:
        gate = ProgramGate(recorder, gated, thresholds, compare_options, machine)
        recording = gate.first if calibration is gated else recorder.record(list(calibration), "Recording its calls")
        recorder.check_called(recording)
        warm_up(machine)
        provable_on = len(gated) + min(len(gated.spare or ()), len(gated))
        quantizer = GraphQuantizer(recording, options, thresholds, compare_options, provable_on, machine, job.progress)
        quantizer.check_patterns()
        target.begin(outputs)
        written, records, kept = dict[str, Path](), dict[str, QuantizationRecord](), dict[str, InputError]()
        each_time = job.program.starts_for_each_file
        left = shares(recording, () if each_time else start_up_graphs([gate.first, recording]))
        for graph, share in list(left.items()):
            room = _room(thresholds.max_size, share, left, [*written.values(), *(job.graphs.paths[n] for n in kept)])
            del left[graph]
            try:
                result = quantizer.quantize(graph, share, room)
            except InputError as error:
                kept[graph] = error
                continue
            written[graph], records[graph] = target.write(graph, result), result.record
            del result
        if not written:
            raise next(iter(kept.values()))
        copies = target.finish(kept)
        idle = [graph for graph in job.graphs.paths if graph not in recording.called]
        remarks = [f"Copied in float, since calibration never ran them: {some_of(idle, 10)}."] * bool(idle)
        remarks += [f"{graph} was copied as it is: {error.cause.rstrip('.')}." for graph, error in kept.items()]
        record = joined_record(records, len(calibration), [])
        report = gate.verify(written | copies, target.path, record, measured_on, [*remarks, *notes], [recording])
        paths = [path if isinstance(path, str | Path) else None for path in (data, evaluation)]
        settings = {"data": paths[0], "eval": paths[1], "options": options, "data_options": job.data_options}
        warnings = tuple(dict.fromkeys([*report.warnings, *files.warnings]))
        report = with_advice(replace(report, settings=plain_data(settings), warnings=warnings))
        reports.write(report, target.draft_of)
        target.close()
    return report


def _room(most: int | None, share: Share, left: Mapping[str, Share], done: Sequence[Path]) -> int | None:
    """A graph's part of the bytes that --max-size still allows."""
    if most is None:
        return None
    free = most - total_size(file for path in done for file in model_files(path))
    return max(int(free * share.size / sum(one.size for one in left.values())), 0)


def compare_program(
    job: ProgramJob,
    quantized: object,
    data: DataSource,
    *,
    thresholds: Thresholds,
    options: CompareOptions,
    machine: Machine,
    reports: ReportFiles,
    notes: Sequence[str],
) -> Report:
    _HONOURED.check(thresholds, options)
    check_reachable(machine)
    theirs = local_path(quantized)
    twins = job.graphs.counterparts(theirs)
    others = [*given_paths(data, thresholds.baseline, job.data_options.labels, options.profile)]
    check_outputs(reports.paths, [*job.graphs.paths.values(), *twins.values(), *others])
    apart = [*reports.paths, *given_paths(thresholds.baseline)]
    files = job.files(data, apart, labelled=True, limit=job.data_options.limit)
    with job.recorder() as recorder:
        gate = ProgramGate(recorder, files, thresholds, options, machine)
        twins = job.graphs.counterparts(theirs, gate.first.opened)
        report = gate.verify(
            {name: twins[name] for name in twins if name in gate.first.opened}, theirs, None, "evaluation", notes
        )
    path = data if isinstance(data, str | Path) else None
    report = replace(report, settings=plain_data({"data": path, "data_options": job.data_options}))
    with Outputs() as outputs:
        reports.write(report, outputs.file)
    return report
