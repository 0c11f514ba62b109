"""Quantizing one of a program's graphs as a language model is: rotated, with a scale for each token."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from calib.collect.hessians import Runs
from calib.data.dataset import Feed
from calib.data.options import DataOptions
from calib.decoding.interface import has_cache
from calib.decoding.prepared import checked, prepare_decoder
from calib.decoding.runs import recorded_runs
from calib.errors import InputError
from calib.folders.layout import Layout, ModelFolder
from calib.graph.edit import Editor
from calib.graph.files import weight_bytes
from calib.graph.matrices import MatrixGraph, find_matrices
from calib.graph.walk import name_of, operand
from calib.job import Job
from calib.objective.output_info import config_folder, read_config
from calib.prepare.prepared import prepare
from calib.runtime.session import RuntimeRefusal, Session, pack, session_options
from calib.strategies.float_model import FloatModel
from calib.strategies.stagewise import Runnable, Stagewise

# All other weights stay in float, and with more of them the graph would not shrink to a third.
_LEAST_SHARE = 0.88
# The Hessian of a wider one takes over 256 MB, and a few calls cannot fill it.
_WIDEST = 8192


def as_matrices(source: FloatModel, call: Feed, job: Job) -> Stagewise:
    """It reads all its samples, and raises InputError unless the graph is a decoder or nearly all products."""
    job = replace(job, data_options=DataOptions(limit=0))
    if has_cache(source.graph.graph):
        return Stagewise(source, partial(_decoder, source), job, _packed_size)
    options = replace(job.options, aim=None, optimize=None)  # with no logits, there is no divergence to aim for
    return Stagewise(source, partial(_products, source, call), replace(job, options=options), _packed_size)


def _decoder(source: FloatModel) -> Runnable:
    folder = ModelFolder(source.path.parent, Layout.OPTIMUM, {}, read_config(config_folder(source.path)), {})
    decoder = checked(prepare_decoder(folder, source.path, source.take(), is_recorded=True))
    return Runnable(decoder, decoder.interface.token_count, partial(recorded_runs, decoder))


def _packed_size(models: Mapping[Path, ir.Model]) -> int:
    packed = [pack(model) for model in models.values()]
    return sum(len(one.graph) + sum(array.nbytes for array in one.weights.values()) for one in packed)


def _products(source: FloatModel, feed: Feed) -> Runnable:
    """Each call is taken to bring the rows that most matrices multiply in this one."""
    path = source.path
    model = prepare(path, source.take(), simplify=False).model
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
    graph = MatrixGraph(path, model, matrices, {name: len(shape) for name, shape in shapes.items()}, "")

    def runs(calls: Sequence[Feed], probed_rows: int) -> Runs:
        return Runs(graph, [[dict(call)] for call in calls], rows * len(calls), [dict(calls[0])])

    return Runnable(graph, lambda call: rows, runs)
