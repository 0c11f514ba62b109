"""Quantizing a program's decoder as a language model, on its recorded calls."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from calib.data.options import DataOptions
from calib.decoding.interface import has_cache
from calib.decoding.prepared import checked, prepare_decoder
from calib.decoding.runs import recorded_runs
from calib.folders.layout import Layout, ModelFolder
from calib.graph.matrices import MatrixGraph, find_matrices
from calib.job import Job
from calib.objective.output_info import config_folder, read_config
from calib.plan.matrix_plan import load_plan
from calib.prepare.prepared import prepare
from calib.runtime.session import pack
from calib.strategies.float_model import FloatModel
from calib.strategies.matrix_record import planned
from calib.strategies.stagewise import Runnable, Stagewise
from calib.strategies.strategy import Planned

# A stored plan for a graph that is no decoder names no product with more inputs than this.
_WIDEST = 8192


def as_decoder(source: FloatModel, job: Job) -> Stagewise:
    """It reads all its samples."""
    return Stagewise(source, partial(_decoder, source), replace(job, data_options=DataOptions(limit=0)), _packed_size)


def follow_matrix_plan(source: FloatModel, plan: Path) -> Planned:
    """A stored plan may also be for the products of a graph that is no decoder."""
    if has_cache(source.graph.graph):
        graph = _decoder(source).graph
    else:
        model = prepare(source.path, source.take(), simplify=False).model
        matrices = [one for one in find_matrices(model, "") if one.product and one.shape[1] <= _WIDEST]
        graph = MatrixGraph(source.path, model, matrices, {}, "")
    return planned(graph, load_plan(plan, graph.matrices, partial(source.check_origin, stored_in=plan)), 0)


def _decoder(source: FloatModel) -> Runnable:
    folder = ModelFolder(source.path.parent, Layout.OPTIMUM, {}, read_config(config_folder(source.path)), {})
    decoder = checked(prepare_decoder(folder, source.path, source.take(), is_recorded=True))
    return Runnable(decoder, decoder.interface.token_count, partial(recorded_runs, decoder))


def _packed_size(models: Mapping[Path, ir.Model]) -> int:
    packed = [pack(model) for model in models.values()]
    return sum(len(one.graph) + sum(array.nbytes for array in one.weights.values()) for one in packed)
