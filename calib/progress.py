"""How the library tells its caller that work is moving."""

from typing import Protocol


class Progress(Protocol):
    """Called with a stage's name, the steps done and the steps in all (None where that is not known)."""

    def __call__(self, stage: str, done: int, total: int | None) -> None: ...


def silent(stage: str, done: int, total: int | None) -> None:
    """The default: report nothing."""
