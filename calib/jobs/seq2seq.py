"""Each command, for an encoder-decoder."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from calib.collect.collector import gather, warm_up
from calib.collect.file import load_statistics, save_statistics
from calib.collect.summary import Summary, summarize
from calib.collect.validation import check_fits
from calib.compare.reference import Reference
from calib.compare.runner import Runner
from calib.compare.timing import speedup
from calib.data.dataset import Dataset
from calib.data.open import DataSource, open_dataset
from calib.data.options import DataOptions
from calib.errors import InputError
from calib.families.encoder_decoder.generation import read_generation
from calib.families.encoder_decoder.graphs import find_graphs
from calib.families.encoder_decoder.loss import TextRequest
from calib.families.encoder_decoder.measure import SystemPair
from calib.families.encoder_decoder.refusals import check_honoured, check_plan_honoured
from calib.families.encoder_decoder.rewrite import Rewriter
from calib.families.encoder_decoder.search import SystemEvaluator, SystemPlanner
from calib.files import total_size
from calib.folders.layout import ModelFolder, open_folder
from calib.folders.output import FolderWriter
from calib.folders.tokenizer import Tokenizer
from calib.graph.topology import Topology
from calib.jobs.calibration import Calibration
from calib.jobs.first_command import given_flags
from calib.jobs.float_model import FloatModel
from calib.jobs.output import PLAN_WINS, check_quantizes
from calib.jobs.overview import Overview, overview
from calib.jobs.quantize import Quantized
from calib.jobs.samples import Samples, open_samples
from calib.jobs.seq2seq_model import Seq2SeqModel, check_origin, teacher_forced, write_folder
from calib.jobs.seq2seq_verify import TIMED_SAMPLES, TextGate
from calib.objective.options import CompareOptions
from calib.objective.thresholds import Thresholds
from calib.options import Options
from calib.plan.file import load_plan, save_plan
from calib.plan.model import Plan
from calib.plan.observed import ObservedTensors
from calib.plan.settings import Settings, check_for_target
from calib.plan.validation import check_plan
from calib.progress import Progress
from calib.record import QuantizationRecord
from calib.report.advice import with_advice
from calib.report.json_file import plain_data
from calib.report.report import Report
from calib.runtime.cluster import check_reachable
from calib.runtime.machine import Machine
from calib.runtime.session import pack
from calib.runtime.workers import map_threads

# Each sample gives every layer dozens of tokens, and takes as many runs of the decoder.
_DEFAULT_LIMIT = 160


def open_gate(
    source: Seq2SeqModel,
    thresholds: Thresholds,
    options: CompareOptions,
    data_options: DataOptions,
    machine: Machine,
    progress: Progress,
) -> TextGate:
    check_honoured(thresholds, options, data_options)
    tokenizer = Tokenizer(source.folder, data_options.tokenizer)
    generation = read_generation(source.folder, data_options)
    return TextGate(source, generation, tokenizer, thresholds, options, machine, progress)


@dataclass(frozen=True)
class Run:
    gate: TextGate
    writer: FolderWriter
    options: Options
    data_options: DataOptions
    batch_size: int
    notes: Sequence[str]

    def run(
        self, data: DataSource, evaluation: DataSource, plan: Path | None, draft: Path, save: Path | None
    ) -> Report:
        gate, source = self.gate, self.gate.source
        _check_options(self.options)
        given = None if plan is None else (load_plan(plan), plan)
        limit = _DEFAULT_LIMIT if self.data_options.limit is None else self.data_options.limit
        reading = replace(source.completed(self.data_options, data), limit=limit)
        samples = open_samples(FloatModel(source.graphs.encoder), data, evaluation, reading, gate.progress)
        gate.preflight(samples.gated)
        warm_up(gate.machine)

        gate.progress("Preparing the model", 0, None)
        rewriter, chosen, record, samples = self._plan(samples, given)
        gate.progress("Writing the model", 0, None)
        written = write_folder(rewriter, chosen, self.writer, draft)
        if save is not None:
            save_plan(chosen, save)
        del rewriter, chosen
        notes = [*self.notes, *samples.mistakes, *samples.calibration.warnings]
        quantized = Seq2SeqModel(source.folder, written)
        report = gate.verify(quantized, samples.gated, record, samples.measured_on, notes, self.writer.path)
        paths = [path if isinstance(path, str | Path) else None for path in (data, evaluation)]
        settings: dict[str, object] = {"data": paths[0], "eval": paths[1], "plan": plan}
        settings |= {"batch_size": self.batch_size, "options": self.options, "data_options": self.data_options}
        return with_advice(replace(report, settings=plain_data(settings)))

    def _plan(
        self, samples: Samples, given: tuple[Plan, Path] | None
    ) -> tuple[Rewriter, Plan, QuantizationRecord, Samples]:
        gate, machine = self.gate, self.gate.machine
        rewriter, origin = gate.source.prepared()
        if given:
            check_origin(given[0].origin, origin, given[1])
            check_plan_honoured(*given)
        prepared, system = rewriter.joined.prepared, gate.source.system(gate.generation, machine.provider)
        forced = teacher_forced(samples.calibration, system, rewriter.joined)
        for done, _ in enumerate(map_threads(forced.read, range(len(forced)), machine.threads), 1):
            gate.progress("Running the float model", done, len(forced))
        system.close()
        reference = Reference(Runner(pack(prepared.model), prepared.path, machine.provider), (), ())
        places = {name: place for place, name in enumerate(forced.names)}

        def as_fed(some: Dataset) -> Dataset:
            if places.keys() >= set(some.names):
                return forced.subset(places[name] for name in some.names)
            return teacher_forced(some, system, rewriter.joined)

        options, joined_samples = replace(self.options, file_names="same"), replace(samples, as_fed=as_fed)
        job = Calibration(prepared, reference, origin, options, joined_samples, machine, self.batch_size, gate.progress)
        if given:
            chosen, record = job.follow(*given)
        else:
            evaluator = partial(SystemEvaluator, rewriter, partial(self._speedup, samples.calibration))
            chosen, record = job.search(
                TextRequest.for_text(gate.thresholds), partial(SystemPlanner, rewriter), evaluator
            )
        record = replace(record, notes=(*record.notes, *rewriter.notes))
        return rewriter, chosen, record, replace(samples, gated=job.samples.gated)

    def _speedup(self, samples: Dataset, graphs: dict[Path, ir.Model]) -> float:
        system = partial(self.gate.source.system, self.gate.generation, self.gate.machine.provider)
        pair = SystemPair(system(), system({path: pack(model) for path, model in graphs.items()}))
        return speedup(*pair.times(list(samples.spread(TIMED_SAMPLES)), self.gate.options))


def quantized_folder(path: Path) -> tuple[ModelFolder, Path]:
    """The folder that `path` means, and its first graph."""
    if not path.is_dir():
        cause = "there is no such folder, and the float model is a folder with an encoder and a decoder"
        raise InputError(path, cause, "Give the quantized folder.")
    folder = open_folder(path)
    return folder, find_graphs(folder, quantized=True).encoder


def compare(
    gate: TextGate, folder: ModelFolder, data: DataSource, options: DataOptions, notes: Sequence[str]
) -> Report:
    source, candidate = gate.source, Seq2SeqModel(folder, find_graphs(folder, quantized=True))
    samples = open_dataset(data, source.graphs.encoder, source.completed(options, data), progress=gate.progress)
    gate.preflight(samples)
    report = gate.verify(candidate, samples, None, "evaluation", notes, folder.root)
    path = data if isinstance(data, str | Path) else None
    return replace(report, settings=plain_data({"data": path, "data_options": options}))


def collect(
    source: Seq2SeqModel,
    data: DataSource,
    output: Path,
    options: DataOptions,
    machine: Machine,
    batch_size: int,
    shard: tuple[int, int],
    resume: bool,
    progress: Progress,
) -> Summary:
    check_honoured(options)
    if resume:
        raise InputError("--resume", "no checkpoint is kept for an encoder-decoder", "Collect in shards instead.")
    system = source.system(read_generation(source.folder, options), machine.provider)
    samples = open_dataset(
        data, source.graphs.encoder, source.completed(options, data), labels=False, progress=progress
    )
    check_reachable(machine)
    progress("Preparing the model", 0, None)
    rewriter, origin = source.prepared()
    topology, forced = Topology(rewriter.joined.prepared.model), teacher_forced(samples, system, rewriter.joined)
    statistics = gather(topology, origin, forced, machine, batch_size=batch_size, shard=shard, progress=progress)
    save_statistics(statistics, output)
    summary = summarize(statistics)
    return replace(summary, warnings=(*samples.warnings, *summary.warnings))


def quantize(
    source: Seq2SeqModel,
    writer: FolderWriter,
    options: Options,
    statistics: str | Path | None,
    plan: str | Path | None,
    draft: Path,
    save: Path | None,
) -> Quantized:
    _check_options(options)
    options = replace(options, file_names="same")
    rewriter, origin = source.prepared()
    topology = Topology(rewriter.joined.prepared.model)
    if plan is not None:
        chosen, notes = load_plan(Path(plan)), [] if options == Options() else [PLAN_WINS]
        check_origin(chosen.origin, origin, Path(plan))
        check_plan_honoured(chosen, Path(plan))
        check_plan(Path(plan), chosen, topology)
    elif statistics is not None:
        collected = load_statistics(Path(statistics))
        check_origin(collected.origin, origin, Path(statistics))
        check_fits(Path(statistics), collected, topology)
        planner = SystemPlanner(rewriter, Settings(topology, options), ObservedTensors(topology, collected))
        chosen, notes = planner.from_statistics(), [*summarize(collected).warnings, *planner.notes]
        notes += planner.settings.server.named
    else:
        raise InputError("quantize", "it needs statistics or a plan", "Give --stats FILE or --plan FILE.")
    check_quantizes(source.folder.root, chosen)
    written = Seq2SeqModel(source.folder, write_folder(rewriter, chosen, writer, draft))
    if save is not None:
        save_plan(chosen, save)
    sizes = total_size(written.files), total_size(source.files)
    return Quantized(writer.path, *sizes, chosen.layers, (*notes, *rewriter.notes, *chosen.rules.warnings))


def overview_of(source: Seq2SeqModel, data: Path | None, options: DataOptions) -> Overview:
    """The encoder's inputs, the logits, and the layers of all graphs."""
    check_honoured(options)
    read_generation(source.folder, options)
    inputs = source.take()[source.graphs.encoder].graph.inputs
    found = overview(source.graphs.encoder, data, source.completed(options, data))
    decoders = [overview(path) for path in source.graphs.paths[1:]]
    ops = sum((Counter(one.op_counts) for one in (found, *decoders)), Counter[str]())
    kind = {"input_ids": "PROMPTS.txt", "pixel_values": "IMAGES"}.get(inputs[0].name or "", "RECORDINGS")
    flags = given_flags(data, options) if data or options.loader else ["--data", kind]
    return replace(
        found,
        file_bytes=total_size(source.files),
        outputs=tuple(port for port in decoders[0].outputs if port.name == source.wirings[0].interface.logits),
        op_counts=dict(ops.most_common()),
        layers=tuple(dict.fromkeys(layer for one in (found, *decoders) for layer in one.layers)),
        command=shlex.join(["calib", "run", str(source.folder.root), *flags]),
    )


def _check_options(options: Options) -> None:
    check_honoured(options)
    check_for_target(replace(options, file_names="same"))
