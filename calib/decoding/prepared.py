"""A float decoder in normal form, shown to decode as it should."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.compare.runner import Runner
from calib.decoding.driver import Decoder
from calib.decoding.interface import BRANCH, Interface, Values, read_interface
from calib.errors import InputError
from calib.folders.layout import Layout, ModelFolder
from calib.graph.branches import keep_branch
from calib.graph.edit import Editor, tidy
from calib.graph.external import stored_tensors
from calib.graph.files import weight_bytes
from calib.graph.matrices import MatrixGraph, find_matrices
from calib.graph.walk import graph_of, name_of, operand
from calib.numerics.weights import Floats
from calib.prepare.attention import shapes_needed, simplify_attention
from calib.prepare.prepared import prepare
from calib.prepare.shapes import merge_sizes, size_values
from calib.runtime.memory import LARGE_BYTES
from calib.runtime.session import RuntimeRefusal, Session, session_options
from calib.scratch import Scratch

# Batch size, new tokens and cached tokens. No two of their sums or products agree in all three.
_PROBES = ((2, 5, 7), (3, 1, 13), (1, 11, 0))
_TRIAL_TOKENS = np.array([5, 3, 8, 2, 7, 4])
# An error's share of the logits' size: above what half precision changes, and far below a wrongly fed cache.
_SAME_LOGITS = 0.01
_UNCHANGED = 1e-4
_SMALL_BYTES = 2**17
_QUANTIZED_OPS = ("MatMulNBits", "MatMulInteger", "DynamicQuantize", "DequantizeLinear", "MatMulBnb4")


@dataclass(frozen=True)
class PreparedDecoder(MatrixGraph):
    interface: Interface
    weights_folder: Scratch | None = None
    """Where the model's weights are, if its own file held them. It lasts as long as this does."""


def prepare_decoder(folder: ModelFolder, path: Path, loaded: ir.Model, *, is_recorded: bool = False) -> PreparedDecoder:
    interface = read_interface(folder, path, loaded.graph, is_recorded=is_recorded)
    if found := next((node for node in loaded.graph.all_nodes() if node.op_type.startswith(_QUANTIZED_OPS)), None):
        raise InputError(path, f"it is quantized already (it has {found.op_type})", "Give the float model.")
    _read_small_constants(loaded)
    prepared = prepare(path, loaded, simplify=False)
    if prepared.changed_precision and folder.layout is Layout.GENAI:
        raise InputError(path, "its weights are not float32", "Build it again with `-p fp32 -e cpu`.")
    model = prepared.model
    _read_small_constants(model)
    # A merged decoder holds the model twice. The branch that reads the cache also serves for an empty one.
    keep_branch(model, BRANCH, taken=True)
    weights_folder = _move_weights_to_disk(model)
    matrices = find_matrices(model, interface.tokens)
    if not any(matrix.product for matrix in matrices):
        raise InputError(path, "it has no matrix product with float weights", "Give a float model with such layers.")
    for matrix in matrices:
        if not np.isfinite(matrix.rows().sum()):
            raise InputError(path, f"the weights of {matrix.name} hold NaN or infinity", "Export the model again.")
    return PreparedDecoder(path, model, matrices, {}, interface.tokens, interface, weights_folder)


def checked(decoder: PreparedDecoder) -> PreparedDecoder:
    """Run it, and simplify it by what the runs show. Drop the loaded model first, to save memory."""
    model, interface = decoder.model, decoder.interface
    sizes, editor = size_values(model.graph), Editor(model)
    ends = {name_of(m.product): operand(m.product, 0) for m in decoder.matrices if m.product}
    measured = dict.fromkeys([*ends.values(), *shapes_needed(model.graph)])
    askers = {name_of(value): editor.op(model.graph, "Shape", value) for value in measured}
    with _exposing(model, [*sizes, *askers.values()]):
        runner = _trial_decoder(decoder)
    tidy(model)
    expected = _decoded_alike(runner)
    first = runner.run(_probe_feed(interface, 1, len(_TRIAL_TOKENS), 0))
    runs = _probed(runner, [name_of(value) for value in sizes])
    del runner
    shapes = {name: tuple(first[name_of(asker)].tolist()) for name, asker in askers.items()}
    decoder = replace(decoder, ranks={node: len(shapes[name_of(value)]) for node, value in ends.items()})
    if not runs:
        return decoder
    simpler = model.clone()
    merge_sizes(simpler, [name_of(value) for value in sizes], runs)
    simplify_attention(simpler, shapes)
    if not _gives(replace(decoder, model=simpler), expected):
        return decoder
    names = {matrix.name for matrix in decoder.matrices}
    matrices = [matrix for matrix in find_matrices(simpler, interface.tokens) if matrix.name in names]
    return replace(decoder, model=simpler, matrices=matrices)


def _read_small_constants(model: ir.Model) -> None:
    """Copy them out of the model's file, since each would keep all of it in memory, or mapped."""
    for tensor, put in list(stored_tensors(model)):
        is_external = isinstance(tensor, ir.ExternalTensor)
        if tensor.nbytes <= _SMALL_BYTES or not (is_external or tensor.dtype.is_floating_point()):
            put(ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name))
            if isinstance(tensor, ir.ExternalTensor):
                tensor.release()


def _move_weights_to_disk(model: ir.Model) -> Scratch | None:
    """Then only the layers at work are in memory. ONNX Runtime takes one folder for all of a model's data."""
    if weight_bytes(model) < LARGE_BYTES or any(isinstance(t, ir.ExternalTensor) for t, _ in stored_tensors(model)):
        return None
    folder = Scratch()
    with suppress(OSError):  # with no room there, they stay where they are
        ir.external_data.unload_from_model(model, folder.path, "weights", size_threshold_bytes=_SMALL_BYTES)
        return folder
    return None


@contextmanager
def _exposing(model: ir.Model, values: list[ir.Value]) -> Iterator[None]:
    added = [value for value in values if not value.is_graph_output()]
    model.graph.outputs.extend(added)
    try:
        yield
    finally:
        for value in added:
            graph_of(value).outputs.remove(value)


def _trial_decoder(decoder: PreparedDecoder) -> Decoder:
    options = session_options(optimize=False)
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        return Decoder(Runner.holding(Session(decoder.model, options), decoder.path), decoder.interface)
    except RuntimeRefusal as refusal:
        raise refusal.of_model(decoder.path) from refusal


def _decoded_alike(runner: Decoder) -> Floats:
    """The last logits of a short prompt, which must be the same when its last tokens are decoding steps."""
    last = len(_TRIAL_TOKENS) - 1
    at_once, in_steps = runner.scores(_TRIAL_TOKENS, last), runner.stepped_scores(_TRIAL_TOKENS, last - 2)[-1:]
    if not np.isfinite(at_once).all():
        raise InputError(runner.shown_path, "its logits hold NaN or infinity", "Export the model again, in float32.")
    allowed = _SAME_LOGITS * np.linalg.norm(at_once - at_once.mean())
    if not np.linalg.norm(in_steps - at_once) <= allowed:
        cause = "its cache is in a layout that calib does not know: decoding steps give other logits than a prompt does"
        raise InputError(runner.shown_path, cause, "Export it again with optimum or onnxruntime-genai.")
    return at_once


def _gives(decoder: PreparedDecoder, expected: Floats) -> bool:
    try:
        return bool(
            np.linalg.norm(_decoded_alike(_trial_decoder(decoder)) - expected) <= _UNCHANGED * np.linalg.norm(expected)
        )
    except InputError:
        return False


def _probe_feed(interface: Interface, batch: int, count: int, before: int) -> Values:
    before = before if interface.caches else 0
    return interface.feed(np.ones((batch, count), np.int64), before) | interface.blank_caches(batch, before)


def _probed(runner: Decoder, names: list[str]) -> list[Values]:
    """Nothing if the model refuses one of the shapes: too few runs would make open sizes look fixed."""
    try:
        return (
            [runner.runner.session().run(_probe_feed(runner.interface, *probe), names) for probe in _PROBES]
            if names
            else []
        )
    except RuntimeRefusal:
        return []
