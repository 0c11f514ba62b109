"""The error that is the caller's to fix."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """A bad file, option or sample. Its message names the subject, the cause and the fix."""

    def __init__(self, subject: object, cause: str, fix: str) -> None:
        super().__init__(str(subject), cause, fix)
        self.subject, self.cause, self.fix = str(subject), cause, fix

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause.rstrip('.')}. {self.fix}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        fix = f'Install it with `pip install {package}`, or `pip install ".[{extra}]"` in calib\'s folder.'
        raise InputError(module, "this library is not installed", fix) from error
