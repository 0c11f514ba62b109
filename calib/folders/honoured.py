"""Refusing the options that would have no effect on a kind of model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from calib.errors import InputError, flag_of
from calib.options import Options, Rule

_FLAGS = {"ranges": "--range", "inputs": "--input", "tasks": "--task", "outputs": "a limit for one output"}


@dataclass(frozen=True)
class Honoured:
    """What is not listed is refused, so that a new option is never ignored."""

    model: str
    """As in "it has no meaning for a language model"."""
    names: Mapping[str, Collection[str]]
    """The fields that have an effect, by the name of their class."""
    instead: Mapping[str, str] = field(default_factory=dict)
    """A fix for a refused field, by the same."""

    def check(self, *settings: Any) -> None:
        for given in settings:
            kind, is_rule = type(given).__name__, isinstance(given, Rule)
            blank = Rule(given.match) if is_rule else type(given)()
            for name in (item.name for item in fields(given) if item.name not in self.names[kind]):
                value, usual = getattr(given, name), getattr(blank, name)
                if value != usual and (usual is None or value or usual):
                    subject = f"{name} in the rule for {given.match!r}" if is_rule else _FLAGS.get(name, flag_of(name))
                    raise InputError(
                        subject, f"it has no meaning for {self.model}", self.instead.get(kind, "Leave it out.")
                    )
            if isinstance(given, Options):
                self.check(*given.rules)
