"""Checking a model file against a target's rules."""

from pathlib import Path

from calib.graph.files import load_model
from calib.graph.types import infer_types
from calib.options import Options
from calib.prepare.normalize import normalize
from calib.targets.check import TargetVerdict, check_rules
from calib.targets.table import TARGETS


def check_target(model: str | Path, target: str) -> TargetVerdict:
    """Name each node of a model that the target would refuse, get wrong, or run in float against expectation."""
    rules, graph = TARGETS[Options(target=target).target], load_model(Path(model))
    normalize(graph)
    infer_types(graph)
    return check_rules(graph, rules)
