"""The targets by name. Each is the `TARGET` of the file of that name, and `options.CHOICES` lists them."""

from collections.abc import Mapping
from importlib import import_module

from calib.options import CHOICES
from calib.targets.cpu import WITH_VNNI
from calib.targets.target import METADATA_KEY, Target

TARGETS: dict[str, Target] = {name: import_module(f"calib.targets.{name}").TARGET for name in CHOICES["target"]}
_MARKED = TARGETS | {WITH_VNNI.name: WITH_VNNI}


def target_named(name: str, *, has_vnni: bool) -> Target:
    return WITH_VNNI if has_vnni and TARGETS[name].is_native else TARGETS[name]


def marked_target(metadata: Mapping[str, str]) -> Target | None:
    """The target that a model's metadata says it was made for."""
    return _MARKED.get(metadata.get(METADATA_KEY, ""))
