"""Putting off a slow import that a library makes and may never need."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class _StandIn(ModuleType):
    def __getattr__(self, attribute: str) -> object:
        _withdraw(self)
        return getattr(importlib.import_module(self.__name__), attribute)


def _withdraw(stand_in: _StandIn) -> None:
    if sys.modules.get(stand_in.__name__) is stand_in:
        del sys.modules[stand_in.__name__]


def import_quickly(name: str) -> ModuleType:
    """Import one of calib's modules."""
    # ONNX IR needs these only for arithmetic on open dimensions, and they take half of the time to start.
    with _deferring("sympy", "onnx_ir._symbolic_shapes"):
        return importlib.import_module(name)


@contextmanager
def _deferring(*names: str) -> Iterator[None]:
    """Whatever imports these modules inside the block loads them only when it first uses them."""
    stand_ins = [_StandIn(name) for name in names]
    for stand_in in stand_ins:
        sys.modules.setdefault(stand_in.__name__, stand_in)
    try:
        yield
    finally:
        for stand_in in stand_ins:
            _withdraw(stand_in)
