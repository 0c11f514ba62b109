"""`collect`, `merge` and `quantize` for a language model, and the steps that `run` shares with them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from calib.collect.summary import Summary
from calib.data.open import DataSource
from calib.data.options import DataOptions
from calib.decoding.passages import Passage, PassageReader, shuffled, within
from calib.errors import InputError
from calib.files import total_size
from calib.folders.output import FolderWriter, GraphFile
from calib.graph.files import model_files
from calib.jobs.folder_model import FolderModel
from calib.jobs.output import PLAN_WINS
from calib.jobs.quantize import Quantized
from calib.language.encode import Weights, worth_rotating
from calib.language.hessians import text_hessians
from calib.language.matrices import Matrix
from calib.language.plan import Plan, load_plan, save_plan
from calib.language.planner import Measurements, Planner, describe
from calib.language.prepared import PreparedDecoder
from calib.language.recipe import EFFORTS, USUAL_BLOCK, Effort, check_honoured, in_blocks
from calib.language.rewrite import rewrite
from calib.language.sensitivity import measure_sensitivity
from calib.language.statistics import (
    Statistics,
    digests,
    keep_hessians,
    load_statistics,
    merge_files,
    save_statistics,
    summarize,
)
from calib.options import Options
from calib.plan.model import LayerPlan
from calib.progress import Progress, silent
from calib.runtime.cluster import check_reachable
from calib.runtime.machine import Machine, usable_cores
from calib.scratch import Scratch


@dataclass(frozen=True)
class LanguageOutput:
    decoder: PreparedDecoder
    writer: FolderWriter
    draft: Path

    def write(self, plan: Plan, plan_file: Path | None) -> Path:
        """The whole folder, from the plan alone. The result is the graph's file."""
        place = self._write_graph(plan.weights, self.draft)
        self.writer.write_rest([place], plan.weights.least_bits, self.draft)
        if plan_file is not None:
            save_plan(plan, plan_file)
        return self.draft / place.path

    def size_with(self, weights: Weights) -> int:
        with Scratch(self.draft) as scratch:
            size = total_size((scratch / self._write_graph(weights, scratch).path).parent.iterdir())
        return size

    def _write_graph(self, weights: Weights, folder: Path) -> GraphFile:
        return self.writer.write_graph(rewrite(self.decoder, weights), self.decoder.path, weights.least_bits, folder)


def gather(
    decoder: PreparedDecoder,
    passages: Sequence[Passage],
    blocked: list[Matrix],
    probed: list[Matrix],
    effort: Effort,
    scratch: Path,
    machine: Machine,
    progress: Progress,
) -> Measurements:
    """`blocked` are the matrices to try a rotation for, and `probed` those to measure the sensitivity of."""
    tokens, sensitivity = sum(len(passage.tokens) for passage in passages), None
    with threadpool_limits(1):
        moments = keep_hessians(text_hessians(decoder, passages, machine, progress), tokens, scratch)
        worth = worth_rotating(blocked, moments, machine.threads, progress)
        if probed:
            formats, tokens = {m.name: in_blocks(m, 4, USUAL_BLOCK) for m in probed}, effort.probed_tokens
            sensitivity = measure_sensitivity(decoder, formats, worth, moments, passages, tokens, machine, progress)
    return Measurements(moments, worth, sensitivity)


def collect(
    source: FolderModel,
    data: DataSource,
    output: Path,
    options: DataOptions,
    machine: Machine,
    shard: tuple[int, int],
    notes: list[str],
    progress: Progress,
) -> Summary:
    check_honoured(options)
    check_reachable(machine)
    reader, effort, (index, count) = PassageReader(source.folder, options), EFFORTS["default"], shard
    passages = within(shuffled(reader.read(data)), effort.calibration_tokens, options.limit)
    if len(passages) < count:
        raise InputError("--shard", f"the data has only {len(passages):,} passages", "Use fewer shards.")
    passages, effort = passages[index::count], replace(effort, probed_tokens=effort.probed_tokens // count)
    progress("Preparing the model", 0, None)
    decoder = source.prepared()
    with Scratch(output.parent) as scratch:
        found = gather(decoder, passages, decoder.matrices, decoder.matrices, effort, scratch, machine, progress)
        assert found.sensitivity is not None
        statistics = Statistics(
            source.identity(), digests(passages), _widths(decoder), found.moments, found.sensitivity
        )
        save_statistics(statistics, output)
        return summarize(statistics, [*reader.warnings, *notes])


def merge(paths: Sequence[Path], output: Path) -> Summary:
    save_statistics(merge_files(paths), output)
    return summarize(load_statistics(output))


def quantize(
    source: FolderModel,
    writer: FolderWriter,
    options: Options,
    max_size: int | None,
    statistics: str | Path | None,
    given: str | Path | None,
    draft: Path,
    plan_file: Path | None,
) -> Quantized:
    check_honoured(options)
    identity = source.identity()
    if given is not None:
        output = LanguageOutput(source.prepared(), writer, draft)
        plan = load_plan(Path(given), identity, output.decoder.matrices)
        notes = [PLAN_WINS] if replace(options, file_names="same") != Options() or max_size else []
    elif statistics is not None:
        collected, notes = load_statistics(Path(statistics)), []
        collected.model.check(identity, Path(statistics))
        output = LanguageOutput(source.prepared(), writer, draft)
        if _widths(output.decoder) != collected.widths:
            raise InputError(
                statistics, "it lacks tensors that this model needs", "Make it again with `calib collect`."
            )
        planner = Planner(output.decoder.matrices, options, max_size, output.size_with)
        with threadpool_limits(1):
            worth = worth_rotating(planner.blocked, collected.moments, usable_cores(), silent)
        plan = planner.plan(
            identity, Measurements(collected.moments, worth, collected.sensitivity), usable_cores(), silent
        )
    else:
        raise InputError("quantize", "it needs statistics or a plan", "Give --stats FILE or --plan FILE.")
    file = output.write(plan, plan_file)
    size = total_size(model_files(file))
    if given is None and max_size is not None and size > max_size:
        cause = f"with these options the model takes at least {size:,} bytes"
        raise InputError("--max-size", cause, "Allow that much, or exclude fewer layers.")
    layers = {
        name: LayerPlan(choice.form, "qasymmu8", choice.weights, choice.block_size, reason=choice.reason)
        for name, choice in plan.layers.items()
    }
    return Quantized(writer.path, size, total_size(source.files), layers, (*notes, *plan.notes, *describe(plan)))


def _widths(decoder: PreparedDecoder) -> dict[str, int]:
    return {matrix.source: matrix.shape[1] for matrix in decoder.matrices if matrix.product}
