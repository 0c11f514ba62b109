"""The jobs as callers see them. A model is a file, a folder, an hf:// name or in memory."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from calib.collect.summary import Summary
from calib.data.open import DataSource
from calib.data.options import DataOptions
from calib.errors import InputError
from calib.job import Job
from calib.jobs import quantize as quantizing
from calib.jobs import run as running
from calib.jobs.collect import collect
from calib.jobs.compare import compare
from calib.jobs.given_model import ModelSource, check_before_download, check_has_output, family_of, opened
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.options import Options
from calib.progress import Progress, silent
from calib.report.files import ReportFiles
from calib.report.report import Report
from calib.runtime.machine import Machine

if TYPE_CHECKING:
    from calib.families.program.overview import ProgramOverview
    from calib.families.program.program import ProgramSource

_LAYER_ANALYSIS = {"fast": "quick", "default": "default", "max": "thorough"}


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
    options, files = options or Options(), ReportFiles.of(reports, examples=examples)
    job = Job(
        data=data,
        evaluation=evaluation,
        plan=_path(plan),
        output=_path(output),
        save_plan=_path(save_plan),
        export_encodings=_path(export_encodings),
        reports=files.paths,
        options=options,
        thresholds=thresholds or Thresholds(),
        compare_options=replace(compare_options or CompareOptions(), **options.stated()),
        data_options=data_options or DataOptions(),
        machine=machine or Machine(),
        batch_size=batch_size,
        program=program,
        timeout=timeout,
        notes=notes,
        usual_layers=_LAYER_ANALYSIS[options.effort],
        progress=progress,
    )
    with family_of(model, job) as family:
        return running.run(family, files)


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
    files = ReportFiles.of(reports, examples=examples)
    job = Job(
        data=data,
        reports=files.paths,
        thresholds=thresholds or Thresholds(),
        compare_options=options or CompareOptions(),
        data_options=data_options or DataOptions(),
        machine=machine or Machine(),
        program=program,
        timeout=timeout,
        notes=notes,
        progress=progress,
    )
    check_before_download(float_model, job)
    with opened(quantized, job, is_float=False) as candidate, family_of(float_model, job, candidate) as family:
        return compare(family, candidate.path, files)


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
    reading, machine = data_options or DataOptions(), machine or Machine()
    job = Job(data=data, data_options=reading, machine=machine, batch_size=batch_size, resume=resume, progress=progress)
    with family_of(model, job) as family:
        return collect(family, Path(output), shard)


def quantize(
    model: ModelSource,
    statistics: str | Path | None = None,
    output: str | Path | None = None,
    *,
    options: Options | None = None,
    plan: str | Path | None = None,
    save_plan: str | Path | None = None,
    max_size: int | None = None,
    max_memory: int | None = None,
    export_encodings: str | Path | None = None,
) -> quantizing.Quantized:
    """Write the model that a `statistics` file or a `plan` leads to. Nothing is run, so nothing is gated.

    `max_size` and `max_memory` are the bytes that a language model may take on disk, and once it is loaded.
    """
    check_has_output(model, output)
    job = Job(
        statistics=_path(statistics),
        plan=_path(plan),
        output=_path(output),
        save_plan=_path(save_plan),
        export_encodings=_path(export_encodings),
        options=options or Options(),
        thresholds=Thresholds(max_size=max_size, max_memory=max_memory),
    )
    with family_of(model, job) as family:
        return quantizing.quantize(family)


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
    from calib.families.program.family import ProgramFamily
    from calib.families.program.overview import program_overview

    job = Job(
        data=data, data_options=data_options or DataOptions(), program=program, timeout=timeout, progress=progress
    )
    with family_of(model, job) as family:
        assert isinstance(family, ProgramFamily)
        return program_overview(family)


def _path(given: str | Path | None) -> Path | None:
    return None if given is None else Path(given)
