"""Quantizing one of a program's graphs as a language model is: rotated, with a scale for each token."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir
from threadpoolctl import threadpool_limits

from calib.data.dataset import Feed
from calib.decoding.interface import Interface, has_cache
from calib.errors import InputError
from calib.files import sha256
from calib.folders.layout import Layout, ModelFolder
from calib.graph.edit import Editor
from calib.graph.files import weight_bytes
from calib.graph.walk import name_of, operand
from calib.job import Job
from calib.language.encode import worth_rotating
from calib.language.hessians import recorded_hessians
from calib.language.matrices import find_matrices
from calib.language.plan import FORMAT, Plan, load_plan
from calib.language.planner import Measurements, Planner
from calib.language.prepared import PreparedDecoder, checked, prepare_decoder
from calib.language.recipe import check_honoured
from calib.language.statistics import Source, keep_hessians
from calib.objective.output_info import config_folder, read_config
from calib.options import Options
from calib.prepare.prepared import prepare
from calib.progress import Progress
from calib.runtime.machine import Machine
from calib.runtime.session import RuntimeRefusal, Session, session_options
from calib.scratch import Scratch
from calib.strategies.float_model import FloatModel
from calib.strategies.stagewise import REFUSALS, _planned
from calib.strategies.strategy import Planned

# All other weights stay in float, and with more of them the graph would not shrink to a third.
_LEAST_SHARE = 0.88
# The second moments of a wider one take over 256 MB, and a few calls cannot fill them.
_WIDEST = 8192


@dataclass(frozen=True)
class Matrices:
    prepared: PreparedDecoder
    identity: Source
    has_external_data: bool
    rows: Callable[[Feed], int]
    """How many tokens a call brings, at least."""

    @classmethod
    def of(cls, path: Path, feed: Feed) -> "Matrices":
        """It raises InputError unless the graph is a decoder, or nearly all matrix products."""
        source = FloatModel(path)
        facts = Source(path.name, sha256(source.files)), len(source.files) > 1
        if not has_cache(source.graph.graph):
            prepared, rows = _products(path, source.graph, feed)
            return cls(prepared, *facts, lambda _: rows)
        folder = ModelFolder(path.parent, Layout.OPTIMUM, {}, read_config(config_folder(path)), {})
        decoder = prepare_decoder(folder, path, source.graph, is_recorded=True)
        del source
        tokens = decoder.interface.tokens
        return cls(checked(decoder), *facts, lambda call: len(call[tokens]) * call[tokens].shape[1])

    def plan(self, feeds: Sequence[Feed], options: Options, machine: Machine, progress: Progress) -> Plan:
        planner = Planner(self.prepared.matrices, honoured(options), None, lambda weights: 0)
        with Scratch() as scratch, threadpool_limits(1):
            found = recorded_hessians(self.prepared, feeds, machine, progress)
            moments = keep_hessians(found, sum(map(self.rows, feeds)), scratch)
            worth = worth_rotating(planner.blocked, moments, machine.threads, progress)
            return planner.plan(self.identity, Measurements(moments, worth, None), machine.threads, progress)

    def stored_plan(self, path: Path) -> Plan:
        return load_plan(path, self.identity, self.prepared.matrices)

    def planned(self, plan: Plan, calls: int) -> Planned:
        return _planned(self.prepared, plan, None, calls)


def is_matrix_plan(path: Path) -> bool:
    return bool(json.loads(path.read_bytes()).get("format") == FORMAT)


def honoured(options: Options) -> Options:
    """It raises InputError for options that only the usual search can follow."""
    Job(options=(options := replace(options, cache=None, aim=None))).refuse(REFUSALS)
    check_honoured(options)
    return options


def _products(path: Path, loaded: ir.Model, feed: Feed) -> tuple[PreparedDecoder, int]:
    """With the rows that most of them multiply in this call."""
    model = prepare(path, loaded, simplify=False).model
    matrices = [matrix for matrix in find_matrices(model.graph, "") if matrix.shape[1] <= _WIDEST]
    held = sum(matrix.rows().nbytes for matrix in {matrix.weight: matrix for matrix in matrices}.values())
    if not matrices or held < _LEAST_SHARE * weight_bytes(model):
        raise InputError(path, "it is not mostly matrix products", "Make the plan again.")
    asking = model.clone()
    editor, nodes = Editor(asking), {name_of(node): node for node in asking.graph}
    askers = {one.name: editor.op(asking.graph, "Shape", operand(nodes[one.name], 0)) for one in matrices}
    asking.graph.outputs.extend(askers.values())
    try:
        found = Session(asking, session_options(optimize=False)).run(feed)
    except RuntimeRefusal as refusal:
        raise refusal.of_model(path) from refusal
    shapes = {name: found[name_of(asker)] for name, asker in askers.items()}
    rows = sorted(int(shape[:-1].prod()) for shape in shapes.values())
    ranks = {name: len(shape) for name, shape in shapes.items()}
    return PreparedDecoder(path, model, Interface((), (), ""), matrices, ranks), rows[len(rows) // 2]
