"""The error that is the caller's to fix, and the parts of its messages that recur."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType


class InputError(ValueError):
    """A bad file, option or sample. Its message names the subject, the cause and the fix."""

    def __init__(self, subject: object, cause: str, fix: str) -> None:
        super().__init__(str(subject), cause, fix)
        self.subject, self.cause, self.fix = str(subject), cause, fix

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause.rstrip('.')}. {self.fix}"


def unreadable(path: object, error: OSError, fix: str) -> InputError:
    return InputError(path, f"cannot be read ({error.strerror})", fix)


def check_exists(path: Path, fix: str = "Check the path.") -> None:
    if not path.exists():
        raise InputError(path, "no such file or folder", fix)


def flag_of(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def some_of(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence for an error's fix: the nearest choice, or the first few if none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    if nearest:
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    return f"Choose from {some_of([*by_lower.values()], 12)}." if by_lower else "Remove it."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        fix = f'Install it with `pip install {package}`, or `pip install ".[{extra}]"` in calib\'s folder.'
        raise InputError(module, "this library is not installed", fix) from error


class ProgramError(InputError):
    """`error_output` is the end of what it wrote there, which may hold the user's data."""

    def __init__(self, subject: object, cause: str, fix: str, error_output: str = "") -> None:
        super().__init__(subject, cause, fix)
        self.error_output = error_output
