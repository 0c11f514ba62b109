"""Each command, for a model folder. Language models and encoder-decoders have jobs of their own."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from calib.collect.summary import Summary
from calib.data.open import DataSource
from calib.data.options import DataOptions
from calib.errors import InputError
from calib.families.encoder_decoder.graphs import is_seq2seq
from calib.files import Outputs, check_outputs, not_ours
from calib.folders.layout import open_folder, quantized_graph
from calib.folders.output import FolderWriter, draft_of, is_in_new
from calib.folders.tokenizer import TOKENIZER
from calib.hub.card import with_section
from calib.hub.name import HubName
from calib.jobs import language, language_statistics, seq2seq
from calib.jobs.collect import collect_statistics
from calib.jobs.compare import compare_files
from calib.jobs.float_model import given_paths
from calib.jobs.folder_model import FolderModel
from calib.jobs.language_verify import Gate
from calib.jobs.output import foreign_rounding, plan_files
from calib.jobs.overview import Overview, overview
from calib.jobs.quantize import Quantized, quantize
from calib.jobs.run import run
from calib.jobs.seq2seq_model import Seq2SeqModel
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.options import Options
from calib.progress import Progress
from calib.report.files import ReportFiles
from calib.report.report import Report
from calib.report.sharing import without_data
from calib.runtime.machine import Machine

_NO_CARD = "The README.md in the new folder is yours, so the gate's figures were not added to it."


def run_folder(
    model: Path,
    data: DataSource,
    output: str | Path | None,
    *,
    evaluation: DataSource,
    options: Options,
    thresholds: Thresholds,
    compare_options: CompareOptions,
    data_options: DataOptions,
    machine: Machine,
    batch_size: int,
    plan: str | Path | None,
    save_plan: str | Path | None,
    reports: ReportFiles,
    progress: Progress,
    notes: Sequence[str],
    origin: HubName | None = None,
) -> Report:
    """`origin` is where the folder came from, if that is the hub."""
    source = _open(model)
    writer = source.writer(output, options)
    inputs = [*given_paths(data, evaluation, plan, thresholds.baseline, data_options.labels, data_options.tokenizer)]
    inputs += given_paths(options.profile)
    _check(source, writer, inputs, save_plan, reports.paths)
    with Outputs() as outputs:
        draft = outputs.folder(writer.path)
        plan_draft = None if save_plan is None else draft_of(Path(save_plan), writer.path, draft, outputs)
        if isinstance(source, Seq2SeqModel):
            texts = seq2seq.open_gate(source, thresholds, compare_options, data_options, machine, progress)
            system = seq2seq.Run(texts, writer, options, data_options, batch_size, notes)
            report = system.run(data, evaluation, None if plan is None else Path(plan), draft, plan_draft)
        elif source.is_decoder:
            gate = Gate(thresholds, compare_options, machine, progress, notes)
            job = language.Run(source, writer, options, data_options, gate, batch_size)
            report = job.run(data, evaluation, None if plan is None else Path(plan), draft, plan_draft)
        else:
            report = run(
                source.path,
                data,
                file := source.draft_file(writer, draft),
                evaluation=evaluation,
                options=replace(options, file_names="same"),
                thresholds=thresholds,
                compare_options=compare_options,
                data_options=source.completed(data_options, data),
                machine=machine,
                batch_size=batch_size,
                plan=plan,
                save_plan=plan_draft,
                progress=progress,
                notes=notes,
            )
            name = source.complete_folder(writer, draft, file)
            written = replace(report.comparison.quantized_model, path=str(writer.path / name))
            report = replace(report, comparison=replace(report.comparison, quantized_model=written))
        written = replace(report.comparison.quantized_model, folder=str(writer.path))
        report = replace(report, comparison=replace(report.comparison, quantized_model=written))
        section = partial(with_section, report=without_data(report), origin=origin)
        if (origin or writer.card) and not writer.edit_card(section, draft, [*plan_files(save_plan), *reports.paths]):
            report = replace(report, warnings=(*report.warnings, _NO_CARD))
        settings = {**report.settings, **({"source": str(origin)} if origin else {})}
        report = replace(report, warnings=(*report.warnings, *writer.notes), settings=settings)
        reports.write(report, partial(draft_of, folder=writer.path, folder_draft=draft, outputs=outputs))
        writer.supersede(outputs)
    return report


def compare_folders(
    float_model: Path,
    quantized: Path,
    data: DataSource,
    *,
    thresholds: Thresholds,
    options: CompareOptions,
    data_options: DataOptions,
    machine: Machine,
    reports: ReportFiles,
    progress: Progress,
    notes: Sequence[str],
) -> Report:
    """Either may also be the .onnx file of a graph in its folder."""
    source = _open(float_model)
    folder, graph = (
        seq2seq.quantized_folder(quantized) if isinstance(source, Seq2SeqModel) else quantized_graph(quantized)
    )
    inputs = given_paths(data, thresholds.baseline, data_options.labels, data_options.tokenizer, options.profile)
    check_outputs(reports.paths, [*source.all_files(), *folder.own_files(), *inputs])
    if isinstance(source, Seq2SeqModel):
        texts = seq2seq.open_gate(source, thresholds, options, data_options, machine, progress)
        report = seq2seq.compare(texts, folder, data, data_options, notes)
    elif source.is_decoder:
        report = language.compare(
            source, folder, graph, data, data_options, Gate(thresholds, options, machine, progress, notes)
        )
    else:
        source.unload()
        report = compare_files(
            source.path,
            graph,
            data,
            thresholds=thresholds,
            options=options,
            data_options=source.completed(data_options, data),
            machine=machine,
            progress=progress,
            notes=notes,
        )
    with Outputs() as outputs:
        reports.write(report, outputs.file)
    return report


def collect_folder(
    model: Path,
    data: DataSource,
    output: Path,
    *,
    data_options: DataOptions,
    machine: Machine,
    batch_size: int,
    shard: tuple[int, int],
    resume: bool,
    progress: Progress,
) -> Summary:
    source = _open(model)
    check_outputs([output], [*source.all_files(), *given_paths(data, data_options.tokenizer)])
    if isinstance(source, Seq2SeqModel):
        return seq2seq.collect(source, data, output, data_options, machine, batch_size, shard, resume, progress)
    if source.is_decoder:
        notes = language.unused(batch_size=batch_size > 1, resume=resume)
        return language_statistics.collect(source, data, output, data_options, machine, shard, notes, progress)
    source.unload()
    return collect_statistics(
        source.path,
        data,
        output,
        data_options=source.completed(data_options, data),
        machine=machine,
        batch_size=batch_size,
        shard=shard,
        resume=resume,
        progress=progress,
    )


def quantize_folder(
    model: Path,
    statistics: str | Path | None,
    output: str | Path | None,
    *,
    options: Options,
    plan: str | Path | None,
    save_plan: str | Path | None,
    max_size: int | None,
) -> Quantized:
    source = _open(model)
    writer, inputs = source.writer(output, options), [*given_paths(statistics, plan, options.profile)]
    _check(source, writer, inputs, save_plan)
    with Outputs() as outputs:
        draft = outputs.folder(writer.path)
        plan_draft = None if save_plan is None else draft_of(Path(save_plan), writer.path, draft, outputs)
        if isinstance(source, FolderModel) and source.is_decoder:
            result = language_statistics.quantize(
                source, writer, options, max_size, statistics, plan, draft, plan_draft
            )
        elif max_size is not None:
            raise InputError("--max-size", "only a language model can be fitted to a size here", "Leave it out.")
        elif isinstance(source, Seq2SeqModel):
            result = seq2seq.quantize(source, writer, options, statistics, plan, draft, plan_draft)
        else:
            file, options = source.draft_file(writer, draft), replace(options, file_names="same")
            result = quantize(source.path, statistics, file, options=options, plan=plan, save_plan=plan_draft)
            source.complete_folder(writer, draft, file)
        writer.supersede(outputs)
    return replace(result, path=writer.path, notes=(*result.notes, *writer.notes))


def folder_overview(model: Path, data: Path | None, options: DataOptions) -> Overview:
    source = _open(model)
    if isinstance(source, Seq2SeqModel):
        found = seq2seq.overview_of(source, data, options)
    else:
        source.unload()
        if not source.is_decoder:
            found = overview(source.path, data, options)
            return replace(found, command=source.command(found.command))
        found = language.overview_of(source, data, options)
    if source.folder.file(TOKENIZER) or " --tokenizer " in found.command:
        return found
    tokenizer = shlex.quote(str(options.tokenizer or "TOKENIZER.json"))
    return replace(found, command=f"{found.command} --tokenizer {tokenizer}")


def _open(model: Path) -> FolderModel | Seq2SeqModel:
    return Seq2SeqModel(folder) if model.is_dir() and is_seq2seq(folder := open_folder(model)) else FolderModel(model)


def _check(
    source: FolderModel | Seq2SeqModel,
    writer: FolderWriter,
    inputs: list[Path],
    plan: str | Path | None,
    reports: Sequence[Path] = (),
) -> None:
    files = [*plan_files(plan), *reports]
    writer.check(inputs, files)
    check_outputs([file for file in files if not is_in_new(file, writer.path)], [*source.all_files(), *inputs])
    if foreign := foreign_rounding(plan):
        raise not_ours(foreign)
