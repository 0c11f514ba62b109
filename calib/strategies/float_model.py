"""The float model that a job starts from."""

from functools import partial
from pathlib import Path

import onnx_ir as ir

from calib.collect.statistics import Origin
from calib.data.dataset import Dataset
from calib.errors import InputError
from calib.files import sha256
from calib.graph.files import load_model, model_files
from calib.graph.topology import Topology
from calib.plan.model import Plan
from calib.prepare.prepared import Prepared, prepare, prepare_checked
from calib.runtime.workers import start
from calib.targets.forms import Form


class FloatModel:
    def __init__(self, path: Path, threads: int = 1) -> None:
        self.path, self._threads = path, threads
        self._loaded: ir.Model | None = None
        self.files = model_files(path, self.graph)

    @property
    def graph(self) -> ir.Model:
        self._loaded = self._loaded or load_model(self.path)
        return self._loaded

    def take(self) -> ir.Model:
        """The graph, which this then no longer keeps in memory."""
        graph, self._loaded = self.graph, None
        return graph

    def unload(self) -> None:
        self._loaded = None

    def prepared_for(self, samples: Dataset) -> tuple[Prepared, Origin]:
        first = next(iter(samples), None)
        if first is None:
            raise InputError("--data", "no sample could be read", "Run without --skip-bad to see why.")
        digest = start(partial(sha256, self.files), self._threads)
        prepared = prepare_checked(self.path, self.graph, first)
        steps = prepared.simplified, prepared.keeps_doubles, prepared.unfused, prepared.trimmed
        return prepared, Origin(self.path.name, digest(), *steps)

    def check_origin(self, origin: Origin, stored_in: Path) -> None:
        check_origin(origin, Origin(self.path.name, sha256(self.files), True), stored_in)

    def prepared_as(self, origin: Origin, stored_in: Path) -> Prepared:
        """In the form that a statistics file or a plan was made for."""
        self.check_origin(origin, stored_in)
        return prepare(
            self.path,
            self.graph,
            simplify=origin.simplified,
            keep_doubles=origin.keeps_doubles,
            unfuse=origin.unfused,
            trim=origin.trimmed,
        )


def check_origin(stored: Origin, own: Origin, path: Path) -> None:
    if stored.sha256 != own.sha256:
        cause = f"it was made for another model ({stored.file}), or another version of {own.file}"
        raise InputError(path, cause, "Make it again from this model.")


def check_quantizes(path: Path, plan: Plan) -> None:
    """A float model is never passed off as a result."""
    if all(layer.form is Form.FLOAT for layer in plan.layers.values()):
        name, layer = next(iter(plan.layers.items()))
        cause = f"every layer would stay in float (for {name}, {layer.reason or 'the plan says so'})"
        raise InputError(path, cause, "Exclude fewer layers, or use --optimize coverage.")


def check_has_layers(path: Path, topology: Topology) -> None:
    if any(layer.obstacle is None for layer in topology.layers):
        return
    cause = "it has no convolution, matrix product, recurrent layer or embedding table"
    if topology.layers:
        cause = f"none of its layers can be quantized (for {topology.layers[0].name}, {topology.layers[0].obstacle})"
    raise InputError(path, cause, "Give a float model with such layers, or ship this one as it is.")
