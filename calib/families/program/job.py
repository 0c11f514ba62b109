"""`run`, `compare` and `inspect` for the graphs that a program runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path

from calib.collect.collector import warm_up
from calib.data.dataset import Dataset
from calib.data.open import DataSource
from calib.data.options import DataOptions
from calib.errors import InputError
from calib.families.program.files import open_files, path_of
from calib.families.program.gate import ProgramGate
from calib.families.program.graphs import Graphs
from calib.families.program.output import open_output
from calib.families.program.plans import save_plans, unpack_plans
from calib.families.program.process import Workplace
from calib.families.program.program import Program
from calib.families.program.quantizer import GraphQuantizer, joined_record
from calib.families.program.recording import Recorder
from calib.families.program.search import ProgramSearch
from calib.files import Outputs, check_outputs, not_ours
from calib.folders.honoured import Honoured
from calib.hub.name import hub_name
from calib.jobs.float_model import given_paths
from calib.jobs.output import foreign_rounding, plan_files
from calib.jobs.samples import hold_back
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.options import DEFAULT_LIMIT, Options, Rule
from calib.plan.settings import check_for_target
from calib.progress import Progress
from calib.report.advice import with_advice
from calib.report.files import ReportFiles
from calib.report.json_file import plain_data
from calib.report.report import NextStep, Report
from calib.report.trades import aim_flags
from calib.report.wording import some_of
from calib.runtime.cluster import check_reachable
from calib.runtime.machine import Machine

# Half the error's amplitude.
_MORE_DB = 6.0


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
    plan: Path | None,
    save_plan: Path | None,
    reports: ReportFiles,
    notes: Sequence[str],
) -> Report:
    _HONOURED.check(options, thresholds, compare_options)
    check_for_target(options)
    check_reachable(machine)
    limit = DEFAULT_LIMIT if job.data_options.limit is None else job.data_options.limit
    apart = [
        *reports.paths,
        *plan_files(plan),
        *plan_files(save_plan),
        *given_paths(output, thresholds.baseline, options.cache),
    ]
    files = job.files(data, [*apart, *given_paths(evaluation)], labelled=evaluation is None, limit=limit)
    if evaluation is None:
        calibration, held = hold_back(files)
        gated, measured_on = held or files, "held-back" if held else "calibration"
    else:
        calibration, gated, measured_on = files, job.files(evaluation, apart, labelled=True, limit=None), "evaluation"
    sources = [*given_paths(data, evaluation, job.data_options.labels, thresholds.baseline, options.profile, plan)]
    private = [*sources, *apart, *map(path_of, (*files, *gated))]
    target = open_output(job.graphs, output, private)
    target.check(sources, [*reports.paths, *plan_files(save_plan)])
    if foreign := foreign_rounding(save_plan):
        raise not_ours(foreign)
    with job.recorder() as recorder, Outputs() as outputs:
        plans = {} if plan is None else unpack_plans(plan, recorder.workplace.new_folder())
        gate = ProgramGate(recorder, gated, thresholds, compare_options, machine)
        recording = gate.first if calibration is gated else recorder.record(list(calibration), "Recording its calls")
        recorder.check_called(recording)
        warm_up(machine)
        provable_on = len(gated) + min(len(gated.spare or ()), len(gated))
        quantizer = GraphQuantizer(
            recording,
            options,
            thresholds,
            compare_options,
            provable_on,
            job.data_options.limit is None,
            machine,
            job.progress,
        )
        search = ProgramSearch(quantizer, recorder, gate)
        found = search.run() if plan is None else search.follow(plans, plan)
        job.progress("Writing the model", 0, None)
        target.begin(outputs)
        written = {graph: target.write(graph, result) for graph, result in found.graphs.items()}
        kept, records = found.kept, {graph: result.record for graph, result in found.graphs.items()}
        copies = target.finish(kept)
        if save_plan is not None:
            save_plans({graph: result.save_plan for graph, result in found.graphs.items()}, target.draft_of(save_plan))
        fidelities = [graph.fidelity for graph in found.graphs.values() if graph.fidelity is not None]
        found.graphs.clear()
        del search
        idle = [graph for graph in job.graphs.paths if graph not in recording.called]
        remarks = [f"Copied in float, since calibration never ran them: {some_of(idle, 10)}."] * bool(idle)
        remarks += [f"{graph} was copied as it is: {error.cause.rstrip('.')}." for graph, error in kept.items()]
        record = joined_record(records, len(calibration), found.notes)
        report = gate.verify(written | copies, target.path, record, measured_on, [*remarks, *notes], [recording])
        paths = [path if isinstance(path, str | Path) else None for path in (data, evaluation)]
        settings = {
            "data": paths[0],
            "eval": paths[1],
            "plan": plan,
            "options": options,
            "data_options": job.data_options,
        }
        warnings = tuple(dict.fromkeys([*report.warnings, *files.warnings]))
        report = _with_steps(replace(report, settings=plain_data(settings), warnings=warnings), fidelities)
        reports.write(report, target.draft_of)
        target.close()
    return report


def _with_steps(report: Report, fidelities: Sequence[float]) -> Report:
    """The usual advice reads one model's candidates, and a program has some for each graph."""
    report = with_advice(report)
    if fidelities and any(check.misses and check.output and not check.is_uncomputable for check in report.checks):
        aim = NextStep("Ask more of each graph, which will be slower.", aim_flags(min(fidelities) + _MORE_DB))
        keep = NextStep("Or keep the graph at fault in float, by giving its file name to --exclude.")
        return replace(report, next_steps=(*report.next_steps, aim, keep))
    return report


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
