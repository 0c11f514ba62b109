"""The command that made a report, so that advice can give it back with a change."""

import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import PurePath

Flag = tuple[str, ...]
"""A flag's name, and its value if it takes one."""

_PER_OUTPUT = ("--set-limit", "--min-sqnr", "--min-cosine", "--min-agreement")
# Advice that changes only these is for the same two files. Any other needs a new model.
_GATE_FLAGS = {
    *_PER_OUTPUT,
    "--data",
    "--max-drop",
    "--max-kl",
    "--max-size",
    "--min-speedup",
    "--no-batches",
    "--provider",
}


@dataclass(frozen=True)
class Invocation:
    """A command, as it was typed."""

    name: str
    """run or compare."""
    arguments: tuple[str, ...]
    flags: tuple[tuple[str, ...], ...]
    """Each with its value, if it takes one."""

    @property
    def pieces(self) -> list[str]:
        """Quoted for a shell, which may break the line between any two."""
        return [shlex.join(words) for words in (("calib", self.name, *self.arguments), *self.flags)]

    @property
    def line(self) -> str:
        return " ".join(self.pieces)

    def changed(self, words: Sequence[str], without: Collection[str] = ()) -> "Invocation":
        """With the flags in `words` in place of those that they overrule."""
        added = in_pairs(words)
        base = self if self.name == "run" or all(flag[0] in _GATE_FLAGS for flag in added) else self._as_run()
        overruled = set(map(_subject, added))
        kept = (flag for flag in base.flags if flag[0] not in without and _subject(flag) not in overruled)
        return replace(base, flags=(*kept, *added))

    def _as_run(self) -> "Invocation":
        float_model, quantized = self.arguments
        return Invocation("run", (float_model,), (*self.flags, ("-o", beside(quantized))))


def in_pairs(words: Sequence[str]) -> list[Flag]:
    """A flag that takes no value must come last."""
    return [tuple(words[start : start + 2]) for start in range(0, len(words), 2)]


def beside(quantized: str) -> str:
    """A path for calib's own model. The default one may be the very file that another tool wrote."""
    path = PurePath(quantized)
    return str(path.with_suffix(".calib.onnx")) if path.suffix == ".onnx" else f"{path}-calib"


def _subject(flag: Flag) -> tuple[str, str]:
    """What a flag sets. Of two with the same subject, the later wins."""
    if flag[0] in _PER_OUTPUT:
        return flag[0], flag[1].rpartition("=")[0]
    return flag[0], flag[1] if flag[0] == "--exclude" else ""


_CURRENT: ContextVar[Invocation | None] = ContextVar("invocation", default=None)


@contextmanager
def invoked_as(invocation: Invocation) -> Iterator[None]:
    """Reports that are made inside know their command, whichever job makes them."""
    token = _CURRENT.set(invocation)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def current_invocation() -> Invocation | None:
    return _CURRENT.get()
