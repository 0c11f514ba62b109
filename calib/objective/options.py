"""What to measure in a comparison."""

from dataclasses import dataclass

from calib.errors import InputError

LAYER_DEPTHS = ("off", "quick", "default", "thorough")


@dataclass(frozen=True)
class CompareOptions:
    argmax_axis: int = -1
    argmin: bool = False
    """The lowest value wins, as with distances."""
    label_output: str | None = None
    """The output that labels are checked against. The default is the first with one answer for a sample."""
    metric: str | None = None
    """`file.py:function`, a function from an iterator of `Prediction` to a number."""
    layers: str | None = None
    """How much work the per-layer analysis gets: one of LAYER_DEPTHS. None leaves that to the command."""

    def __post_init__(self) -> None:
        if self.layers is not None and self.layers not in LAYER_DEPTHS:
            raise InputError("--layers", f"{self.layers!r} is not a depth", f"Choose from {', '.join(LAYER_DEPTHS)}.")
