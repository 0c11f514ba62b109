"""How accurate a model is, as plain data. The JSON report is these fields, so renaming one changes its format."""

from dataclasses import dataclass
from typing import Literal

Direction = Literal["higher", "lower"]
Change = Literal["lost", "new", "moved"]
KL = "KL divergence"
"""The name of the figure that `--max-kl` limits."""
POINTS_LOST = "Points lost"
"""The name of the figure that `--max-drop` limits."""
AGREEMENT = "Agreement"
"""The name of the figure that `--min-agreement` limits."""
ESTIMATED_DROP = "Estimated drop"
SKILL = "Float above chance"
"""The name of the figure that says how much of the way from guessing to the labels the float model gets."""
DEFAULT_DROP = 2.0
"""In points of a task's score: halfway between what any team accepts and what none does."""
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
    """The samples that they are from. Those in one sample tend to go together."""

    @classmethod
    def of(cls, figure: "TaskFigure", count: int) -> "Rate | None":
        if figure.value is None or figure.low is None or figure.high is None:
            return None
        return cls(figure.value, figure.low, figure.high, count, figure.samples or 0)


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
    """Whether the error drowns it."""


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
class TaskFigure:
    name: str
    value: float | None
    """For the quantized model. None if it could not be computed."""
    unit: str = ""
    """As it is written after a number: "%" or " dB"."""
    float_value: float | None = None
    """For a figure that the float model has too, such as a score against labels."""
    low: float | None = None
    high: float | None = None
    """With `low`, the 95% confidence interval."""
    worse: Direction | None = None
    """Which way damage moves it. None for a figure that says nothing of accuracy, such as a speed."""
    samples: int | None = None
    """How many samples the interval rests on. Copies of one sample count once, and one with nothing in it never."""
    unseen_share: float = 0.0
    """How much of the interval's bad side is room for a sample that was not drawn."""


@dataclass(frozen=True)
class Mark:
    """Some characters of an example's text."""

    start: int
    end: int
    kind: Change


@dataclass(frozen=True)
class Example:
    """What both models make of one input."""

    title: str
    float_text: str
    quantized_text: str
    float_picture: str | None = None
    """A JPEG in base64, with the model's boxes drawn on it."""
    quantized_picture: str | None = None
    float_marks: tuple[Mark, ...] = ()
    """The parts of its text that the other model's lacks, in order."""
    quantized_marks: tuple[Mark, ...] = ()


@dataclass(frozen=True)
class TaskResult:
    task: str
    outputs: tuple[str, ...]
    reason: str
    """Why the outputs were taken for this task."""
    figures: tuple[TaskFigure, ...]
    """The one that says most comes first."""
    examples: tuple[Example, ...] = ()
