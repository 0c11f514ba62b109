"""Quantizing one of a program's graphs as a language model is: rotated, with a scale for each token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from calib.collect.hessians import Runs
from calib.collect.statistics import Origin
from calib.data.dataset import Feed
from calib.decoding.interface import has_cache
from calib.decoding.prepared import PreparedDecoder, checked, prepare_decoder
from calib.decoding.runs import recorded_runs
from calib.errors import InputError
from calib.folders.layout import Layout, ModelFolder
from calib.graph.edit import Editor
from calib.graph.files import weight_bytes
from calib.graph.matrices import MatrixGraph, find_matrices
from calib.graph.walk import name_of, operand
from calib.job import Job
from calib.objective.output_info import config_folder, read_config
from calib.objective.thresholds import Thresholds
from calib.options import Options
from calib.plan.matrix_plan import MatrixPlan, load_plan
from calib.prepare.prepared import prepare
from calib.progress import Progress
from calib.runtime.machine import Machine
from calib.runtime.session import RuntimeRefusal, Session, pack, session_options
from calib.search.greedy import GreedyFit
from calib.strategies.float_model import FloatModel, check_origin
from calib.strategies.stagewise import Runnable, check_honoured, fitted, origin_of, planned
from calib.strategies.strategy import Planned

# All other weights stay in float, and with more of them the graph would not shrink to a third.
_LEAST_SHARE = 0.88
# The Hessian of a wider one takes over 256 MB, and a few calls cannot fill it.
_WIDEST = 8192


@dataclass(frozen=True)
class Matrices:
    runnable: Runnable
    origin: Origin
    has_external_data: bool

    @classmethod
    def of(cls, path: Path, feed: Feed) -> "Matrices":
        """It raises InputError unless the graph is a decoder, or nearly all matrix products."""
        source = FloatModel(path)
        facts = origin_of(source), len(source.files) > 1
        if not has_cache(source.graph.graph):
            return cls(_products(path, source.take(), feed), *facts)
        folder = ModelFolder(path.parent, Layout.OPTIMUM, {}, read_config(config_folder(path)), {})
        decoder = checked(prepare_decoder(folder, path, source.take(), is_recorded=True))
        return cls(Runnable(decoder, decoder.interface.token_count, partial(recorded_runs, decoder)), *facts)

    def plan(
        self,
        feeds: Sequence[Feed],
        options: Options,
        machine: Machine,
        progress: Progress,
        max_size: int | None = None,
        max_memory: int | None = None,
    ) -> MatrixPlan:
        if not isinstance(self.runnable.graph, PreparedDecoder):  # with no logits, there is no divergence to aim for
            options = replace(options, aim=None, optimize=None)
        limits = Thresholds(max_size=max_size, max_memory=max_memory)
        job = Job(options=honoured(options), thresholds=limits, machine=machine, progress=progress)
        fit = GreedyFit(self.runnable.graph, self.origin, options, limits, _packed_size)
        return fitted(fit, self.runnable, feeds, job)

    def stored_plan(self, path: Path) -> MatrixPlan:
        return load_plan(path, self.runnable.graph.matrices, partial(check_origin, own=self.origin, path=path))

    def planned(self, plan: MatrixPlan, calls: int) -> Planned:
        return planned(self.runnable.graph, plan, calls)


def honoured(options: Options) -> Options:
    """It raises InputError for options that only the usual search can follow."""
    check_honoured(Job(options=options))
    return options


def _packed_size(models: Mapping[Path, ir.Model]) -> int:
    packed = [pack(model) for model in models.values()]
    return sum(len(one.graph) + sum(array.nbytes for array in one.weights.values()) for one in packed)


def _products(path: Path, loaded: ir.Model, feed: Feed) -> Runnable:
    """Each call is taken to bring the rows that most matrices multiply in this one."""
    model = prepare(path, loaded, simplify=False).model
    matrices = [matrix for matrix in find_matrices(model, "") if matrix.product and matrix.shape[1] <= _WIDEST]
    held = sum(matrix.rows().nbytes for matrix in {matrix.weight.source: matrix for matrix in matrices}.values())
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
    rows = sorted(int(shape[:-1].prod()) for shape in shapes.values())[len(shapes) // 2]

    def runs(calls: Sequence[Feed], probed_rows: int) -> Runs:
        return Runs(model, [[dict(call)] for call in calls], rows * len(calls), [dict(calls[0])])

    ranks = {name: len(shape) for name, shape in shapes.items()}
    return Runnable(MatrixGraph(path, model, matrices, ranks, ""), lambda call: rows, runs)
