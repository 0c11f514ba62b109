"""The float model that a job starts from."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from calib.collect.statistics import Origin
from calib.data.dataset import Dataset
from calib.errors import InputError
from calib.files import sha256
from calib.graph.files import load_model, model_files
from calib.graph.topology import Topology
from calib.prepare.prepared import Prepared, prepare, prepare_checked
from calib.runtime.workers import start


class FloatModel:
    def __init__(self, path: Path, threads: int = 1) -> None:
        self.path, self.graph = path, load_model(path)
        self.files = model_files(path, self.graph)
        self._threads = threads

    def prepared_for(self, samples: Dataset) -> tuple[Prepared, Origin]:
        first = next(iter(samples), None)
        if first is None:
            raise InputError("--data", "no sample could be read", "Run without --skip-bad to see why.")
        digest = start(partial(sha256, self.files), self._threads)
        prepared = prepare_checked(self.path, self.graph, first)
        steps = prepared.simplified, prepared.keeps_doubles, prepared.unfused, prepared.trimmed
        return prepared, Origin(self.path.name, digest(), *steps)

    def prepared_as(self, origin: Origin, stored_in: Path) -> Prepared:
        """In the form that a statistics file or a plan was made for."""
        if sha256(self.files) != origin.sha256:
            cause = f"it was made for another model ({origin.file}), or another version of {self.path.name}"
            raise InputError(stored_in, cause, "Make it again from this model.")
        return prepare(
            self.path,
            self.graph,
            simplify=origin.simplified,
            keep_doubles=origin.keeps_doubles,
            unfuse=origin.unfused,
            trim=origin.trimmed,
        )


def check_has_layers(path: Path, topology: Topology) -> None:
    if any(layer.obstacle is None for layer in topology.layers):
        return
    cause = "it has no convolution, matrix product, recurrent layer or embedding table"
    if topology.layers:
        cause = f"none of its layers can be quantized (for {topology.layers[0].name}, {topology.layers[0].obstacle})"
    raise InputError(path, cause, "Give a float model with such layers, or ship this one as it is.")


def given_paths(*candidates: object) -> Iterable[Path]:
    return (Path(item) for item in candidates if isinstance(item, str | Path))
