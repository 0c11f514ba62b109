"""The jobs as callers see them. A model is a file, a folder, an hf:// name or in memory; this finds its job.

The jobs for folders are imported only when one is given, since they load the language models' code.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from calib.collect.summary import Summary
from calib.data.open import DataSource
from calib.data.options import DataOptions
from calib.data.source import settings_folders
from calib.errors import InputError
from calib.hub.name import hub_name
from calib.jobs import collect as collecting
from calib.jobs import compare as comparing
from calib.jobs import quantize as quantizing
from calib.jobs import run as running
from calib.jobs.given_model import ModelSource, check_has_output, opened
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.options import Options
from calib.progress import Progress, silent
from calib.report.files import ReportFiles
from calib.report.report import Report
from calib.runtime.machine import Machine

if TYPE_CHECKING:
    from calib.families.program.job import ProgramJob
    from calib.families.program.overview import ProgramOverview
    from calib.families.program.program import ProgramSource


def run(
    model: ModelSource,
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
    notes: Sequence[str] = (),
    examples: bool = True,
    export_encodings: str | Path | None = None,
    program: "ProgramSource | None" = None,
    timeout: float | None = None,
) -> Report:
    """Quantize a model, write it to `output` (by default MODEL.int8.onnx), compare it with float and gate it.

    `data` and `evaluation` are paths, or any iterables of feeds. `notes` are sentences for the report.
    With a `program`, they are its files, and the model is the graphs that it opens.
    Without `examples`, an HTML report holds none of the data. No other format ever does.
    Bad input raises `InputError` and writes nothing. A failed gate raises nothing: see `Report.passed`.
    """
    check_has_output(model, output)
    options = options or Options()
    compare_options = replace(compare_options or CompareOptions(), **options.stated())
    files = ReportFiles.of(reports, examples=examples)
    if (driver := _program_job(program, timeout, model, data_options, progress)) is not None:
        from calib.families.program.job import run_program

        if export_encodings is not None:
            raise InputError("--export-encodings", "calib writes none for a program", "Leave it out.")
        if batch_size != 1:
            raise InputError("--batch-size", "a program makes its own batches", "Leave it out.")
        return run_program(
            driver,
            data,
            output,
            evaluation=evaluation,
            options=options,
            thresholds=thresholds or Thresholds(),
            compare_options=compare_options,
            machine=machine or Machine(),
            plan=None if plan is None else Path(plan),
            save_plan=None if save_plan is None else Path(save_plan),
            reports=files,
            notes=notes,
        )
    _check_before_download(model, [data, evaluation], data_options)
    with opened(model, progress) as given:
        job: Callable[..., Report] = partial(running.run, export_encodings=export_encodings)
        if given.path.is_dir():
            _check_no_encodings(export_encodings)
            from calib.jobs.folder import run_folder

            job = partial(run_folder, origin=given.origin)
        return job(
            given.path,
            data,
            given.output(output),
            evaluation=evaluation,
            options=options,
            thresholds=thresholds or Thresholds(),
            compare_options=compare_options,
            data_options=data_options or DataOptions(),
            machine=machine or Machine(),
            batch_size=batch_size,
            plan=plan,
            save_plan=save_plan,
            reports=files,
            progress=progress,
            notes=(*notes, *given.notes),
        )


def compare_files(
    float_model: ModelSource,
    quantized: ModelSource,
    data: DataSource,
    *,
    thresholds: Thresholds | None = None,
    options: CompareOptions | None = None,
    data_options: DataOptions | None = None,
    machine: Machine | None = None,
    reports: Iterable[str | Path] = (),
    progress: Progress = silent,
    notes: Sequence[str] = (),
    examples: bool = True,
    program: "ProgramSource | None" = None,
    timeout: float | None = None,
) -> Report:
    """Compare a quantized model from any tool with its float model, gate it, and write the `reports`.

    `data` is a path, or any iterable of feeds. A failed gate raises nothing: see `Report.passed`.
    """
    if (driver := _program_job(program, timeout, float_model, data_options, progress)) is not None:
        from calib.families.program.job import compare_program

        return compare_program(
            driver,
            quantized,
            data,
            thresholds=thresholds or Thresholds(),
            options=options or CompareOptions(),
            machine=machine or Machine(),
            reports=ReportFiles.of(reports, examples=examples),
            notes=notes,
        )
    _check_before_download(float_model, [data], data_options)
    with opened(quantized, progress, is_float=False) as candidate, opened(float_model, progress) as given:
        job: Callable[..., Report] = comparing.compare_files
        if given.path.is_dir() or candidate.path.is_dir() or _predicts_text(given.path, data, data_options):
            from calib.jobs.folder import compare_folders as job
        return job(
            given.path,
            candidate.path,
            data,
            thresholds=thresholds or Thresholds(),
            options=options or CompareOptions(),
            data_options=data_options or DataOptions(),
            machine=machine or Machine(),
            reports=ReportFiles.of(reports, examples=examples),
            progress=progress,
            notes=(*notes, *given.notes, *candidate.notes),
        )


def collect_statistics(
    model: ModelSource,
    data: DataSource,
    output: str | Path,
    *,
    data_options: DataOptions | None = None,
    machine: Machine | None = None,
    batch_size: int = 1,
    shard: tuple[int, int] = (0, 1),
    resume: bool = False,
    progress: Progress = silent,
) -> Summary:
    """Run the samples, or shard I of N of them, and write their statistics to `output`.

    A long pass keeps OUTPUT.checkpoint up to date, and `resume` continues from it if it is there.
    """
    if not 0 <= shard[0] < shard[1]:
        raise InputError("--shard", f"there is no shard {shard[0]} of {shard[1]}", "Give I/N, with I from 0 to N - 1.")
    _check_before_download(model, [data], data_options)
    with opened(model, progress) as given:
        job: Callable[..., Summary] = collecting.collect_statistics
        if given.path.is_dir():
            from calib.jobs.folder import collect_folder as job
        return job(
            given.path,
            data,
            Path(output),
            data_options=data_options or DataOptions(),
            machine=machine or Machine(),
            batch_size=batch_size,
            shard=shard,
            resume=resume,
            progress=progress,
        )


def quantize(
    model: ModelSource,
    statistics: str | Path | None = None,
    output: str | Path | None = None,
    *,
    options: Options | None = None,
    plan: str | Path | None = None,
    save_plan: str | Path | None = None,
    max_size: int | None = None,
    export_encodings: str | Path | None = None,
) -> quantizing.Quantized:
    """Write the model that a `statistics` file or a `plan` leads to. Nothing is run, so nothing is gated.

    `max_size` is the bytes that a language model may take.
    """
    check_has_output(model, output)
    options = options or Options()
    with opened(model) as given:
        path, output = given.path, given.output(output)
        if path.is_dir():
            _check_no_encodings(export_encodings)
            from calib.jobs.folder import quantize_folder

            return quantize_folder(
                path, statistics, output, options=options, plan=plan, save_plan=save_plan, max_size=max_size
            )
        if max_size is not None:
            fix = "Leave it out, or use `calib run`, which fits any model to a size."
            raise InputError("--max-size", "only a language model's folder can be fitted to a size here", fix)
        return quantizing.quantize(
            path, statistics, output, options=options, plan=plan, save_plan=save_plan, export_encodings=export_encodings
        )


def inspect_program(
    model: str | Path,
    data: DataSource,
    program: "ProgramSource",
    *,
    timeout: float | None = None,
    data_options: DataOptions | None = None,
    progress: Progress = silent,
) -> "ProgramOverview":
    """Run a program on a few files, and tell which graphs it calls, how often, and what its answers hold."""
    from calib.families.program.overview import program_overview

    job = _program_job(program, timeout, model, data_options, progress)
    assert job is not None
    return program_overview(job, data)


def _program_job(
    program: "ProgramSource | None",
    timeout: float | None,
    model: ModelSource,
    options: DataOptions | None,
    progress: Progress,
) -> "ProgramJob | None":
    if program is None:
        return None
    from calib.families.program.job import ProgramJob
    from calib.families.program.program import open_program

    return ProgramJob.of(open_program(program, timeout), model, options or DataOptions(), progress)


def _check_before_download(model: ModelSource, sources: Iterable[DataSource], options: DataOptions | None) -> None:
    if hub_name(model) and not (options and options.loader):
        for source in (source for source in sources if isinstance(source, str | Path) and not Path(source).exists()):
            raise InputError(source, "no such file or folder", "Check the path.")


def _predicts_text(graph: Path, data: DataSource, options: DataOptions | None) -> bool:
    """Whether a graph is to be judged as the language model of its folder. With --tokenizer, lines stay samples."""
    if not isinstance(data, str | Path) or (options and (options.tokenizer or options.loader)):
        return False
    if not any((folder / "tokenizer.json").is_file() for folder in settings_folders(graph)):
        return False
    from calib.jobs.folder_model import is_text_for_its_folder

    return is_text_for_its_folder(graph, Path(data))


def _check_no_encodings(path: str | Path | None) -> None:
    if path is not None:
        raise InputError(
            "--export-encodings", "encodings are for one graph, and this is a folder", "Give its .onnx file."
        )
