"""The command that made a report, so that advice can give it back with a change."""

import os
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

PLACEHOLDER = "DIR"
"""Stands in advice for samples that only the user can name."""

Flag = tuple[str, ...]
"""A flag's name, and its value if it takes one."""

_PER_OUTPUT = ("--set-limit", "--min-sqnr", "--min-cosine", "--min-agreement")
# Advice that changes only these is for the same two files. Any other needs a new model.
_GATE_FLAGS = {
    *_PER_OUTPUT,
    "--data",
    "--max-drop",
    "--max-kl",
    "--max-memory",
    "--max-perplexity-rise",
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
    program: tuple[str, ...] = ()
    """The user's own command, which follows `--`."""

    @property
    def pieces(self) -> list[str]:
        """Quoted for a shell, which may break the line between any two."""
        program = [("--", *self.program)] * bool(self.program)
        return [shlex.join(words) for words in (("calib", self.name, *self.arguments), *self.flags, *program)]

    @property
    def line(self) -> str:
        return " ".join(self.pieces)

    @property
    def float_model(self) -> str:
        return self.arguments[0]

    @property
    def is_complete(self) -> bool:
        """Whether it can be run as it stands."""
        return not any(flag in (("--data", PLACEHOLDER), ("--eval", PLACEHOLDER)) for flag in self.flags)

    def changed(self, words: Sequence[str], without: Collection[str] = (), model: str | None = None) -> "Invocation":
        """With the flags in `words` in place of those that they overrule. `model` is the one for `run`."""
        added = in_pairs(words)
        is_kept = self.name == "run" or all(flag[0] in _GATE_FLAGS for flag in added)
        base = self if is_kept else self._as_run(model or self.float_model)
        overruled = set(map(_subject, added))
        kept = (flag for flag in base.flags if flag[0] not in without and _subject(flag) not in overruled)
        return replace(base, flags=(*kept, *added))

    def _as_run(self, model: str) -> "Invocation":
        """The samples that were compared on stay the gate's, and so must not be calibrated on."""
        flags = (("--eval", *flag[1:]) if flag[0] == "--data" else flag for flag in self.flags)
        return Invocation("run", (model,), (("--data", PLACEHOLDER), *flags, ("-o", free_output(model))), self.program)


def in_pairs(words: Sequence[str]) -> list[Flag]:
    """A flag that takes no value must come last."""
    return [tuple(words[start : start + 2]) for start in range(0, len(words), 2)]


def free_output(model: str) -> str:
    """A new file or folder for calib's own model. The default one may be the very one that another tool wrote."""
    if re.match("hf:/", model):
        path = Path(Path(model).name.partition("@")[0])
    else:
        path = Path(model) if Path(model).name not in ("", "..") else Path(model).resolve()
    is_file = path.suffix.lower() == ".onnx" and not path.is_dir()
    numbers = ("" if number == 1 else str(number) for number in count(1))
    names = (path.with_suffix(f".calib{number}.onnx") if is_file else f"{path}-calib{number}" for number in numbers)
    return next(str(name) for name in names if not os.path.lexists(name))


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
