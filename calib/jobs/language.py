"""`run`, `compare` and `inspect` for a language model."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import onnxruntime as ort

from calib.data.open import DataSource
from calib.data.options import DataOptions
from calib.decoding.passages import Passage, PassageReader, shuffled, spread, within
from calib.errors import InputError, flag_of
from calib.families.decoder.advice import advise_compare, advise_run
from calib.files import total_size
from calib.folders.layout import ModelFolder
from calib.folders.output import FolderWriter
from calib.jobs.folder_model import FolderModel
from calib.jobs.language_statistics import LanguageOutput, gather
from calib.jobs.language_verify import Gate, Text
from calib.jobs.output import PLAN_WINS
from calib.jobs.overview import SHOWN_SAMPLES, ArraySummary, DataOverview, Overview, SampleSummary, overview
from calib.language.plan import Plan, load_plan
from calib.language.planner import Planner, describe
from calib.language.recipe import EFFORTS, check_honoured
from calib.objective.check import LEAST_SAMPLES
from calib.options import Options
from calib.record import LayerRecord, QuantizationRecord
from calib.report.json_file import plain_data
from calib.report.report import Report
from calib.scratch import Scratch

# Sixteen chunks of the usual context give the KL divergence to about a tenth of itself. They take this many bytes of
# weights some ten seconds, so a smaller model reads more in that time, and is less likely to miss a part of the text.
_GATED_TOKENS, _AT_BYTES, _MOST_GATED_TOKENS = 8192, 500_000_000, 131_072
_HELD_SHARE = 0.2
_SHOWN_TOKENS = 6


@dataclass(frozen=True)
class Run:
    source: FolderModel
    writer: FolderWriter
    options: Options
    data_options: DataOptions
    gate: Gate
    batch_size: int

    def run(
        self, data: DataSource, evaluation: DataSource, plan: Path | None, draft: Path, save: Path | None
    ) -> Report:
        check_honoured(self.options, self.data_options)
        self.gate.preflight()
        reader = PassageReader(self.source.folder, self.data_options)
        passages = shuffled(reader.read(data, least=2 if evaluation is None else 1))
        if evaluation is None:
            count = max(int(_HELD_SHARE * len(passages)), min(LEAST_SAMPLES, len(passages) // 2))
            held = within(passages[:count], _gated_tokens(self.source), None)
            text, passages = Text(reader, held, "held-back"), passages[len(held) :]
        else:
            text = _evaluation_text(self.source, reader, evaluation, None)
        file, record, bits = self._write(passages, plan, draft, save)
        if evaluation is None:
            text = replace(text, spare=passages[record.calibration_samples :])
        paths = [path if isinstance(path, str | Path) else None for path in (data, evaluation)]
        settings = {"data": paths[0], "eval": paths[1], "plan": plan, "options": self.options}
        report = self.gate.verify(
            self.source, self.source.folder, file, text, record, self.writer.path / file.relative_to(draft)
        )
        report = replace(report, next_steps=tuple(advise_run(report, self.options, bits)))
        warnings = (*report.warnings, *unused(batch_size=self.batch_size > 1))
        return replace(report, warnings=warnings, settings=plain_data(settings | {"data_options": self.data_options}))

    def _write(
        self, passages: list[Passage], given: Path | None, draft: Path, save: Path | None
    ) -> tuple[Path, QuantizationRecord, int]:
        machine, progress = self.gate.machine, self.gate.progress
        progress("Preparing the model", 0, None)
        output, identity = LanguageOutput(self.source.prepared(), self.writer, draft), self.source.identity()
        matrices = output.decoder.matrices
        if given is not None:
            plan, passages = load_plan(given, identity, matrices), []
            is_overruled = replace(self.options, file_names="same") != Options()
            plan = replace(plan, notes=(*plan.notes, *[PLAN_WINS] * is_overruled))
        else:
            planner = Planner(matrices, self.options, self.gate.thresholds.max_size, output.size_with)
            _check_runtime(planner)
            effort = EFFORTS[self.options.effort]
            tokens = effort.calibration_tokens // (1 if planner.may_use_4_bits else 2)
            passages = within(passages, tokens, self.data_options.limit)
            with Scratch(draft) as scratch:
                blocked, probed = planner.blocked, planner.undecided
                observed = gather(output.decoder, passages, blocked, probed, effort, scratch, machine, progress)
                plan = planner.plan(identity, observed, machine.threads, progress)
        progress("Writing the model", 0, None)
        file = output.write(plan, save)
        return (
            file,
            layer_records(plan, {m.name: m.nodes[0].op_type for m in matrices}, len(passages)),
            plan.weights.least_bits,
        )


def compare(
    source: FolderModel, folder: ModelFolder, graph: Path, data: DataSource, options: DataOptions, gate: Gate
) -> Report:
    check_honoured(options)
    gate.preflight()
    text = _evaluation_text(source, PassageReader(source.folder, options), data, options.limit)
    report = gate.verify(source, folder, graph, text, None, graph)
    report = replace(report, next_steps=tuple(advise_compare(report)))
    return replace(report, settings=plain_data({"data": data, "data_options": options}))


def overview_of(source: FolderModel, data: Path | None, options: DataOptions) -> Overview:
    """The caches are state, so one line stands for them all."""
    check_honoured(options)
    found, caches = overview(source.path), source.interface.caches
    hidden = {name for cache in caches[1:] for name in (cache.past, cache.present)}
    inputs, outputs = (
        tuple(
            replace(port, name=f"{port.name}, and {len(caches) - 1} more caches")
            if hidden and port.name in (caches[0].past, caches[0].present)
            else port
            for port in ports
            if port.name not in hidden
        )
        for ports in (found.inputs, found.outputs)
    )
    command = shlex.join(["calib", "run", str(source.folder.root), "--data", str(data or "TEXT.txt")])
    shown = None
    if data is not None:
        reader = PassageReader(source.folder, options)
        passages = reader.read(data)
        samples = tuple(_sample(reader, source.interface.tokens, passage) for passage in passages[:SHOWN_SAMPLES])
        shown = DataOverview(len(passages), samples, tuple(reader.warnings))
    return replace(found, inputs=inputs, outputs=outputs, command=command, data=shown)


def unused(**given: bool) -> list[str]:
    return [f"{flag_of(name)} has no effect on a language model." for name, is_given in given.items() if is_given]


def _check_runtime(planner: Planner) -> None:
    """The gate would only find out after all the work."""
    if planner.needs_newer_kernels and tuple(map(int, ort.__version__.split(".")[:2])) < (1, 23):
        cause = f"version {ort.__version__} cannot run 8-bit weights in blocks"
        raise InputError("onnxruntime", cause, "Install 1.23 or newer, or leave out --max-size and --block-size.")


def _gated_tokens(source: FolderModel) -> int:
    return min(_GATED_TOKENS * max(_AT_BYTES // total_size(source.files), 1), _MOST_GATED_TOKENS)


def _evaluation_text(source: FolderModel, reader: PassageReader, data: DataSource, limit: int | None) -> Text:
    passages = reader.read(data)
    count = max(len(within(passages, _gated_tokens(source), limit)), LEAST_SAMPLES * (limit is None))
    chosen, others = spread(passages, count)
    return Text(reader, chosen, "evaluation", others if limit is None else ())


def layer_records(plan: Plan, op_types: dict[str, str], passages: int) -> QuantizationRecord:
    layers = []
    for name, choice in plan.layers.items():
        rounded = plan.weights.rounded.get(name)
        reason = "; ".join(filter(None, [str(rounded.format) if rounded else "", choice.reason]))
        layers.append(LayerRecord(name, op_types[name], choice.form.value, reason))
    return QuantizationRecord(
        layers=tuple(layers),
        tensors=(),
        calibration_samples=passages,
        batch_count=passages,
        batch_names={},
        outliers=(),
        method="gptq",
        failure=None,
        notes=(*plan.notes, *describe(plan)),
    )


def _sample(reader: PassageReader, name: str, passage: Passage) -> SampleSummary:
    tokens = passage.tokens
    first = tuple(repr(reader.tokenizer.decode([token])) for token in tokens[:_SHOWN_TOKENS].tolist())
    span = float(tokens.min()), float(tokens.max())
    return SampleSummary(
        passage.name, None, (ArraySummary(name, f"int64 [1, {len(tokens)}]", span, float(tokens.mean()), first),)
    )
