"""Preparing a model, and checking that it still computes the same thing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.data.dataset import Sample
from calib.errors import InputError
from calib.graph.edit import Editor, tidy
from calib.graph.files import loadable, model_files
from calib.graph.opset import PER_CHANNEL_OPSET, OpsetError, raise_opset
from calib.graph.types import infer_types
from calib.prepare.affine import fold_affine
from calib.prepare.constants import fold_constants, is_random
from calib.prepare.needed_rows import keep_needed_rows
from calib.prepare.normalize import forget_inner_shapes, normalize
from calib.prepare.patterns import join_hard_sigmoids, plain_attributes, unwrap_softmaxes
from calib.prepare.precision import compute_in_float32, compute_layers_in_float32, other_precisions
from calib.prepare.unfuse import unfuse_layers
from calib.runtime.session import RuntimeRefusal, Session, session_options
from calib.runtime.values import as_array

# Far above float32 rounding, and far below what a wrong rewrite or 8 bits would cost.
_SAME_DB = 60
_SAME_DB_AT_HALF_PRECISION = 35


@dataclass(frozen=True)
class Prepared:
    """A float model in normal form. Later stages clone `model` before they edit it."""

    path: Path
    model: ir.Model
    simplified: bool
    has_external_data: bool
    changed_precision: bool
    keeps_doubles: bool
    """Whether it has double precision layers, around which the arithmetic was left as it is."""
    unfused: bool = False
    """Whether layers were taken out of Einsum or fused ops."""
    trimmed: bool = False
    """Whether work that no output needs was taken out."""


def prepare(
    path: Path,
    loaded: ir.Model,
    *,
    simplify: bool = True,
    keep_doubles: bool = True,
    unfuse: bool = True,
    trim: bool = False,
) -> Prepared:
    """Bring the model into normal form. `loaded` is only put in order."""
    loaded.graph.sort()
    model = loaded.clone()
    normalize(model)
    if model.opset_imports[""] < PER_CHANNEL_OPSET:
        model = at_opset(path, model, PER_CHANNEL_OPSET)
    editor = Editor(model)
    fold_constants(editor)
    unfused = unfuse and unfuse_layers(editor)
    precisions = other_precisions(model)
    keeps_doubles = keep_doubles and precisions == {ir.DataType.DOUBLE}
    if keeps_doubles:
        compute_layers_in_float32(editor)
    elif precisions:
        compute_in_float32(editor, precisions)
    plain_attributes(editor)
    tidy(model)
    forget_inner_shapes(model)
    trimmed = trim and any([unwrap_softmaxes(editor), keep_needed_rows(editor)])
    tidy(model)
    infer_types(model)
    if simplify:
        join_hard_sigmoids(editor)
        fold_affine(editor)
        tidy(model)
    has_external_data = len(model_files(path, loaded)) > 1
    return Prepared(path, model, simplify, has_external_data, bool(precisions), keeps_doubles, unfused, trimmed)


def prepare_checked(path: Path, loaded: ir.Model, sample: Sample) -> Prepared:
    """Prepare, as far as leaves the outputs for `sample` unchanged."""
    expected = _float_outputs(path, sample)
    # Fewer liberties are taken at each attempt.
    for liberties in (3, 2, 1, 0):
        prepared = prepare(path, loaded, simplify=liberties > 0, unfuse=liberties > 1, trim=liberties > 2)
        least_db = _SAME_DB_AT_HALF_PRECISION if prepared.changed_precision else _SAME_DB
        try:
            actual = Session(prepared.model, _one_run_options()).run(sample.feed)
        except RuntimeRefusal as refusal:
            problem = f"it no longer runs: {refusal}"
            continue
        changed = [name for name in expected if not same_values(expected[name], actual[name], least_db)]
        if not changed or any(map(is_random, prepared.model.graph.all_nodes())):
            return prepared
        problem = f"its output {changed[0]!r} changes"
    fix = f"Export it again at opset {PER_CHANNEL_OPSET} or later, in float32."
    raise InputError(path, f"when the model is brought into a form that can be quantized, {problem}", fix)


def at_opset(path: Path, model: ir.Model, version: int) -> ir.Model:
    """The model in normal form at `version` or later."""
    try:
        raised = raise_opset(model, version)
    except OpsetError as error:
        cause = f"quantizing it needs opset {version}, and it cannot be converted ({error})"
        raise InputError(path, cause, f"Export it again at opset {version} or later.") from error
    if raised is not model:
        normalize(raised)
    return raised


def _one_run_options() -> Any:
    options = session_options(optimize=False)
    options.add_session_config_entry("session.disable_prepacking", "1")
    return options


def _float_outputs(path: Path, sample: Sample) -> dict[str, Any]:
    try:
        session = Session(loadable(path), _one_run_options())
    except RuntimeRefusal as refusal:
        raise refusal.of_model(path) from refusal
    try:
        return session.run(sample.feed)
    except RuntimeRefusal as refusal:
        raise refusal.of_sample(sample.name) from refusal


def same_values(before: Any, after: Any, least_db: float = _SAME_DB) -> bool:
    (expected, layout), (actual, new_layout) = as_array(before), as_array(after)
    if layout != new_layout:
        return False
    if expected.dtype.kind != "f":
        # Rounding may move a near tie in a mask or a list of indices.
        return bool(np.count_nonzero(expected != actual) <= expected.size // 100)
    finite = np.isfinite(expected)
    signal = expected[finite].astype(np.float64)
    noise = np.sum((signal - actual[finite]) ** 2)
    is_close = noise <= max(np.sum(signal**2) * 10 ** (-least_db / 10), signal.size * 1e-14)
    return bool(is_close) and np.array_equal(expected[~finite], actual[~finite], equal_nan=True)
