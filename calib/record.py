"""What calib did to a model, as plain data for the report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerRecord:
    name: str
    """The node's name in the written model, which `--exclude` accepts."""
    op_type: str
    form: str
    """static, dynamic, per-sample, per-row, rotated, weights or float."""
    reason: str


@dataclass(frozen=True)
class BatchParameters:
    """One entry for each listed batch. A batch in which the tensor had no finite value is left out."""

    batch: tuple[int, ...]
    min: tuple[float, ...]
    max: tuple[float, ...]
    scale: tuple[float, ...]
    zero_point: tuple[int, ...]


@dataclass(frozen=True)
class TensorRecord:
    name: str
    quantized: bool
    """Whether the written model holds this tensor with the static parameters below."""
    dtype: str
    scale: float
    zero_point: int
    range: tuple[float, float]
    """The chosen range."""
    observed: tuple[float, float]
    balanced: bool
    """Whether its channels are rescaled first, so that the scale in the model differs from the one here."""
    clipped_share: float
    histogram: tuple[int, ...]
    """Counts in equal bins across `observed`."""
    batches: BatchParameters
    scale_spread: float
    """The largest per-batch scale over the smallest."""
    static_cost_db: float
    """The rounding noise that one scale for all batches adds, against a scale for each."""


@dataclass(frozen=True)
class CandidateRecord:
    """A plan that the search ran on calibration samples."""

    fidelity_db: float
    """How far its error is under the part of the outputs that their tasks need. `--aim` is in these terms."""
    time_share: float
    """Its predicted time over the float model's."""
    weight_bytes: int
    forms: dict[str, int]
    """How many layers take each form."""
    method: str
    chosen: bool = False
    plan: str | None = None
    """The file that it was saved to, if advice offers it."""


@dataclass(frozen=True)
class QuantizationRecord:
    layers: tuple[LayerRecord, ...]
    tensors: tuple[TensorRecord, ...]
    calibration_samples: int
    batch_count: int
    batch_names: dict[int, str]
    """The batches that the tensors list: all of them, or an even sample of a long run."""
    outliers: tuple[str, ...]
    """Samples far louder than the others. They set no fixed range, and the layers that they pass take none."""
    method: str
    failure: str | None
    """If the gate failed and the search saw it coming: the layers at fault."""
    notes: tuple[str, ...]
    candidates: tuple[CandidateRecord, ...] = ()
    """In the order tried. There are none if no search was made."""
    left_out_of_gate: tuple[str, ...] = ()
    """Always empty: the gate measures on outliers too. The report's format has the field."""
    profile: str | None = None
    """The profile that the plan was made with. None if it was given, or is for a runtime that has no profile."""
