"""Starting a command without SymPy, which ONNX IR imports and uses only for arithmetic on open dimensions.

That takes a third of the time to start. The command may do this since the process is its own. The library may not.
"""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import click

_PUT_OFF = ("sympy", "onnx_ir._symbolic_shapes")


class _ImportedOnUse(ModuleType):
    def __getattr__(self, attribute: str) -> object:
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), attribute)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


def start_quickly(group: click.Group) -> None:
    """Not before a command has its flags, so that `--help` and a mistyped flag load no runtime at all."""

    def preceded(callback: Callable[..., Any]) -> Callable[..., Any]:
        def run(**flags: Any) -> Any:
            import_onnx_ir()
            return callback(**flags)

        return run

    for command in group.commands.values():
        command.callback = command.callback and preceded(command.callback)


def import_onnx_ir() -> None:
    """Only ONNX IR ever sees the stand-ins. A loader that imports SymPy gets the real one."""
    stand_ins = [_ImportedOnUse(name) for name in _PUT_OFF]
    for stand_in in stand_ins:
        sys.modules.setdefault(stand_in.__name__, stand_in)
    try:
        importlib.import_module("onnx_ir")
    finally:
        for stand_in in stand_ins:
            stand_in.withdraw()
