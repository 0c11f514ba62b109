"""What a comparison found, as plain data. The JSON report is these fields, so renaming one changes its format."""

from dataclasses import dataclass

from calib.objective.results import Accuracy, MetricResult, OutputComparison, TaskResult


@dataclass(frozen=True)
class ModelSummary:
    path: str
    sha256: str
    bytes: int
    latency_ms: float
    """The median for one call. The two models' are in the ratio of `speedup`."""
    folder: str | None = None
    """The model's folder, where `path` is only a graph in it."""
    memory_bytes: int | None = None
    """Its constants once the runtime has folded them. No activation or cache is counted."""
    load_ms: float | None = None
    """What the runtime took to load it, from files that were just read."""


@dataclass(frozen=True)
class IntegerEncoding:
    """How integers stand for real values: real = (integer - zero_point) * scale."""

    dtype: str
    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int
    """Where there are several scales, the axis that they run along."""


@dataclass(frozen=True)
class QuantizedPort:
    """An input or output that is float in one model and integer in the other."""

    name: str
    direction: str
    encoding: IntegerEncoding


@dataclass(frozen=True)
class KernelUse:
    op_type: str
    multiplies: bool
    """A convolution or a matrix product."""
    integer: bool
    nodes: int
    time_ms: float


@dataclass(frozen=True)
class LayerComparison:
    name: str
    op_type: str
    form: str
    reason: str
    kernel: str | None = None
    integer: bool = False
    """Whether that kernel computes in integers."""
    time_ms: float | None = None
    own_sqnr_db: float | None = None
    """Its result against the float layer's, on the same inputs."""
    accumulated_sqnr_db: float | None = None
    clipped_share: float | None = None
    harm_sqnr_db: float | None = None
    """The objective's loss if this layer alone erred, as an SQNR."""
    rank: int | None = None
    """1 is the first to leave in float."""
    measured_with: str | None = None
    """A later layer whose figures include this one's error, if this one's result is rescaled or cannot be read."""
    error_share: float | None = None
    """How much of the model's error went when this layer was computed in float. None if not tried, or within chance."""
    weights: int | None = None
    """The number of values in its weights."""


@dataclass(frozen=True)
class FloatWeights:
    """The weights of one node that the quantized model still holds at full width."""

    node: str
    op_type: str
    count: int
    reason: str
    unsupported: bool = False
    """Whether it is a layer of a kind that calib cannot quantize."""


@dataclass(frozen=True)
class WeightCount:
    total: int
    """The values in all of the float model's matrices, kernels and tables."""
    in_float: tuple[FloatWeights, ...]
    """The largest first."""

    @property
    def quantized_share(self) -> float:
        return max(0.0, 1 - sum(held.count for held in self.in_float) / self.total) if self.total else 0.0


@dataclass(frozen=True)
class BatchComparison:
    """Some samples, run one at a time and then together."""

    samples: int
    largest: int
    """The most samples in one batch."""
    single_db: float
    """The loss, one at a time."""
    batched_db: float | None
    """None if the quantized model cannot run a batch."""
    failures: tuple[str, ...]
    """The checks that pass one at a time and fail together."""


@dataclass(frozen=True)
class ProfileUse:
    """The profile of a CPU that was planned with, and the latencies that it predicts there if it was asked for."""

    name: str
    cpu: str
    float_ms: float | None = None
    quantized_ms: float | None = None

    @property
    def speedup(self) -> float | None:
        return self.float_ms / self.quantized_ms if self.float_ms and self.quantized_ms else None


@dataclass(frozen=True)
class Comparison:
    float_model: ModelSummary
    quantized_model: ModelSummary
    speedup: float
    samples: int
    samples_sha256: str
    outputs: tuple[OutputComparison, ...]
    accuracy: Accuracy | None
    metric: MetricResult | None
    ports: tuple[QuantizedPort, ...]
    kernels: tuple[KernelUse, ...]
    layers: tuple[LayerComparison, ...]
    layers_note: str
    """What the layers' errors were measured on, or why they were not."""
    warnings: tuple[str, ...]
    tasks: tuple[TaskResult, ...] = ()
    weights: WeightCount | None = None
    batches: BatchComparison | None = None
    oldest_runtime: str | None = None
    """The first release of ONNX Runtime that loads the quantized model, where that is known."""
    machine_was_busy: bool = False
    """Whether other work took the core during the timing, which makes the latencies unreliable."""
    timed_threads: int = 1
    timed_batch: int = 1
    """The samples in each timed call."""
    profile: ProfileUse | None = None
    timed_work: str = "sample"
    """What a latency is for: a sample, a token or a text."""

    @property
    def shrink(self) -> float:
        return self.float_model.bytes / self.quantized_model.bytes

    @property
    def integer_layers(self) -> tuple[int, int]:
        """The layers that ran on an integer kernel, and all layers. One layer may take several kernels."""
        return sum(layer.integer for layer in self.layers), len(self.layers)

    @property
    def knows_kernels(self) -> bool:
        """Whether the kernels that ran were matched with the layers."""
        return any(layer.kernel for layer in self.layers)

    @property
    def ranked_layers(self) -> list[LayerComparison]:
        return sorted((layer for layer in self.layers if layer.rank), key=lambda layer: layer.rank or 0)
