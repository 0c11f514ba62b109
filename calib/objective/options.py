"""What to measure in a comparison."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from calib.errors import InputError, suggest
from calib.options import Serving

LAYER_DEPTHS = ("off", "quick", "default", "thorough")
TASK_CLASSES = {
    "transcript": "transcript.Transcript",
    "spans": "spans.Spans",
    "detection": "detection.Detection",
    "boxes": "boxes.Boxes",
    "segmentation": "segmentation.Segmentation",
    "image": "image.Pictures",
    "audio": "audio.Audio",
    "embeddings": "embeddings.Embeddings",
    "yes-no": "yes_no.YesNo",
    "ranking": "ranking.Ranking",
    "tokens": "classes.Tokens",
    "classes": "classes.Classes",
    "regression": "regression.Regression",
    "shortlist": "shortlist.Shortlist",
    "discrete": "discrete.Discrete",
    "tensor": "tensor.Tensor",
}
"""Each task that an output can be given, and its class under `tasks/`, which is too slow to import for a --help.

They are asked in this order: those with the most telling signs first, and the two that take anything last.
"""
TASK_NAMES = tuple(TASK_CLASSES)


@dataclass(frozen=True)
class CompareOptions(Serving):
    argmax_axis: int = -1
    """The axis of the classes. At -1 it is the last, or for a segmentation, the one that calib finds."""
    argmin: bool = False
    """The lowest value wins, as with distances."""
    label_output: str | None = None
    """The output that labels are checked against. The default is the first with one answer for a sample."""
    metric: str | Callable[..., float] | None = None
    """A function from an iterator of `Prediction` to a number, or its name as `file.py:function`."""
    layers: str | None = None
    """How much work the per-layer analysis gets: one of LAYER_DEPTHS. None leaves that to the command."""
    tasks: Mapping[str, str] = field(default_factory=dict, hash=False)
    """One of TASK_NAMES for each output's name or pattern. Any other output's task is inferred."""
    batches: bool = True
    """Whether a model whose batch size is open is also tried on several samples at once."""
    confidence: float = 0.25
    """The score from which a detection counts. This is the one at which Ultralytics shows a box."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "tasks", {name: str(task).lower() for name, task in self.tasks.items()})
        for task in set(self.tasks.values()) - set(TASK_NAMES):
            raise InputError("--task", f"{task!r} is not a task", suggest(task, TASK_NAMES))
        if (
            isinstance(self.confidence, bool)
            or not isinstance(self.confidence, int | float)
            or not 0 < self.confidence < 1
        ):
            raise InputError("--confidence", f"{self.confidence!r} is not a score", "Give a number between 0 and 1.")
        if self.layers is not None and self.layers not in LAYER_DEPTHS:
            raise InputError("--layers", f"{self.layers!r} is not a depth", f"Choose from {', '.join(LAYER_DEPTHS)}.")
