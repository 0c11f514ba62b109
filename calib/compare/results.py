"""What a comparison found, as plain data. The JSON report is these fields, so renaming one changes its format."""

from dataclasses import dataclass

EXACT_DB = 200.0
"""Stands for infinity: the SQNR of identical values, and negated, of noise where there was no signal."""


@dataclass(frozen=True)
class Rate:
    """A share in per cent, with its 95% confidence interval."""

    percent: float
    low: float
    high: float
    count: int
    """The decisions or values that were counted."""
    independent: float
    """How many independent trials they amount to. Those in one sample tend to go together."""


@dataclass(frozen=True)
class SliceComparison:
    index: str
    """As NumPy would write it: `[:, 4:10, :]`."""
    sqnr_db: float
    peak: float
    """The largest magnitude in the float model's slice."""
    lost: bool
    """Whether the error drowns it, beyond what chance explains."""


@dataclass(frozen=True)
class SampleComparison:
    name: str
    sqnr_db: float
    lost: bool
    """Whether the error drowns it, beyond what chance explains."""


@dataclass(frozen=True)
class Fault:
    """Samples whose output is invalid in one way."""

    kind: str
    """shape or non-finite."""
    samples: int
    first_sample: str
    detail: str


@dataclass(frozen=True)
class OutputComparison:
    name: str
    dtype: str
    shape: tuple[int, ...]
    """In the first sample."""
    discrete: bool
    """Integers, booleans or strings, for which agreement is the share of equal values."""
    samples: int
    values: int
    sqnr_db: float | None
    cosine: float | None
    max_error: float | None
    agreement: Rate | None
    scores: str | None
    """Whether the values look like "probabilities" or "logits" of classes."""
    estimated_drop: Rate | None
    """For such scores, the points of top-1 accuracy that the changed answers cost, by the float model's confidence."""
    faults: tuple[Fault, ...]
    slices: tuple[SliceComparison, ...]
    """The weakest, lost ones first."""
    worst_samples: tuple[SampleComparison, ...]
    lost_samples: int
    points: tuple[tuple[float, float], ...]
    """Some float values, each with its quantized one."""


@dataclass(frozen=True)
class Accuracy:
    output: str
    float_top1: Rate
    quantized_top1: Rate
    float_top5: Rate | None
    quantized_top5: Rate | None
    drop: float
    """Points of top-1 lost. The interval is for the paired difference."""
    drop_low: float
    drop_high: float
    changed: int
    """The samples that only one of the models got right."""


@dataclass(frozen=True)
class MetricResult:
    name: str
    float_value: float | None
    """None if the function gave NaN or infinity."""
    quantized_value: float | None


@dataclass(frozen=True)
class ModelSummary:
    path: str
    sha256: str
    bytes: int
    latency_ms: float
    """The median for one sample on one thread."""


@dataclass(frozen=True)
class Encoding:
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
    encoding: Encoding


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
    """The outputs' SQNR if this layer alone erred."""
    rank: int | None = None
    """1 does the most harm."""
    measured_with: str | None = None
    """A later layer whose figures include this one's error, if this one's result is rescaled or cannot be read."""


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

    @property
    def shrink(self) -> float:
        return self.float_model.bytes / self.quantized_model.bytes

    @property
    def integer_layers(self) -> tuple[int, int]:
        """The convolutions and matrix products that ran in integers, and all that ran."""
        products = [use for use in self.kernels if use.multiplies]
        return sum(use.nodes for use in products if use.integer), sum(use.nodes for use in products)

    @property
    def ranked_layers(self) -> list[LayerComparison]:
        return sorted((layer for layer in self.layers if layer.rank), key=lambda layer: layer.rank or 0)
