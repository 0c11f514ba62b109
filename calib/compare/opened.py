"""What two models' files show before anything runs, and the comparison that all measurements end in."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from calib.compare.accuracy import Measurement
from calib.compare.layers.matching import RANGE_FINDERS
from calib.compare.results import Comparison, ModelSummary, WeightCount
from calib.compare.serving import Latency, serving_notes, timed_threads
from calib.compare.timing import KernelRun, kernel_uses
from calib.compare.weights import count_weights
from calib.files import sha256, total_size
from calib.graph.files import model_files
from calib.graph.held import held_bytes
from calib.options import Serving
from calib.runtime.versions import oldest_runtime
from calib.targets.table import marked_target

Graphs = Mapping[Path, ir.Model]


@dataclass(frozen=True)
class ModelFiles:
    shown_path: Path
    by_graph: list[list[Path]]
    memory: int

    @classmethod
    def of(cls, shown_path: Path, graphs: Graphs) -> "ModelFiles":
        return cls(shown_path, [model_files(*one) for one in graphs.items()], sum(map(held_bytes, graphs.values())))

    @property
    def files(self) -> list[Path]:
        return [file for files in self.by_graph for file in files]


@dataclass(frozen=True)
class OpenedModels:
    before: ModelFiles
    after: ModelFiles
    weights: WeightCount | None
    """None if the two are split into graphs in different ways."""
    shares_ranges: bool
    """Whether the quantized one finds ranges at run time, which the samples of a batch may then share."""
    oldest_runtime: str | None
    warnings: tuple[str, ...]

    @classmethod
    def of(cls, float_path: Path, before: Graphs, shown_path: Path, after: Graphs) -> "OpenedModels":
        """The paths name the two models in reports. Nothing of the graphs is kept."""
        counts = list(map(count_weights, before.values(), after.values())) if len(before) == len(after) else []
        in_float = sorted((held for count in counts for held in count.in_float), key=lambda held: -held.count)
        ops = {node.op_type for model in after.values() for node in model.graph.all_nodes()}
        releases = [oldest_runtime(model) or "" for model in after.values()]
        targets = filter(None, (marked_target(model.metadata_props) for model in after.values()))
        return cls(
            ModelFiles.of(float_path, before),
            ModelFiles.of(shown_path, after),
            WeightCount(sum(count.total for count in counts), tuple(in_float)) if counts else None,
            any("Dynamic" in op or op in RANGE_FINDERS for op in ops),
            max(releases, key=lambda release: [*map(int, release.split("."))]) if all(releases) else None,
            tuple(warning for target in targets for warning in target.warnings),
        )

    def comparison(
        self,
        latency: Latency,
        found: Measurement,
        kernels: Sequence[KernelRun],
        serving: Serving,
        warnings: Iterable[str],
        **others: Any,
    ) -> Comparison:
        """`others` are the fields that are left: those of the layers, and any with a default."""
        before, after, assessment = self.before, self.after, found.assessment
        # The ratio of turns taken side by side is steadier than either median, so the second latency follows from it.
        latencies = latency.float_ms, latency.float_ms / latency.speedup
        float_model, quantized_model = (
            summary_of(one.shown_path, one.files, ms, one.memory, load_ms)
            for one, ms, load_ms in zip((before, after), latencies, latency.load_ms, strict=True)
        )
        is_folder = len(after.by_graph) > 1
        return Comparison(
            float_model=float_model,
            quantized_model=replace(quantized_model, folder=str(after.shown_path) if is_folder else None),
            speedup=latency.speedup,
            samples=found.samples,
            samples_sha256=found.samples_sha256,
            outputs=assessment.outputs,
            accuracy=assessment.accuracy,
            metric=assessment.metric,
            kernels=kernel_uses(kernels),
            warnings=(*self.warnings, *warnings, *serving_notes(serving)),
            oldest_runtime=self.oldest_runtime,
            weights=self.weights,
            batches=found.batches,
            machine_was_busy=latency.was_busy,
            timed_threads=timed_threads(serving),
            timed_batch=serving.serve_batch,
            **{"tasks": assessment.tasks, "ports": (), **others},
        )


def summary_of(
    path: Path, files: list[Path], latency_ms: float, memory: int | None = None, load_ms: float | None = None
) -> ModelSummary:
    return ModelSummary(str(path), sha256(files), total_size(files), latency_ms, None, memory, load_ms)
