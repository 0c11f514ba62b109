"""How the library tells its caller that work is moving."""

from typing import Protocol

STEPS = {
    "prepare": ("Preparing the model",),
    "calibrate": ("Running the float model", "Collecting statistics", "Collecting", "Recording its calls"),
    "choose a plan": (
        "Searching for the best plan",
        "Measuring each layer's sensitivity",
        "Rounding the weights",
    ),
    "write": ("Writing the model",),
    "time": ("Timing both models",),
    "compare": ("Comparing", "Running it with the quantized graphs"),
}
"""The steps that every kind of model goes through, each with the stages that begin it. Others stay in the last step."""
STEPS_OF_JOBS = {"run": tuple(STEPS), "compare": ("prepare", "time", "compare"), "collect": ("prepare", "calibrate")}
EVEN_STAGES = (
    "Carrying state",
    "Running the float model",
    "Collecting statistics",
    "Comparing",
    "Scoring the float model",
    "Scoring the quantized model",
)
"""These count samples, so their pace foretells their end. Layers and plans differ too much in their cost."""


class Progress(Protocol):
    """Called with a stage's name, the steps done and the steps in all (None where that is not known)."""

    def __call__(self, stage: str, done: int, total: int | None) -> None: ...


def silent(stage: str, done: int, total: int | None) -> None:
    """The default: report nothing."""
