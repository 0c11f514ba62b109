"""A model that the caller holds in memory, or names by its path or by its name on the hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from calib.errors import InputError, check_exists
from calib.families.family import Family
from calib.families.table import open_family
from calib.graph.files import save_model
from calib.graph.map_types import hide_map_types
from calib.hub_name import HubName, check_not_meant_for_hub, hub_name
from calib.job import Job, given_paths
from calib.progress import Progress, silent
from calib.scratch import Scratch

ModelSource = str | Path | onnx.ModelProto | ir.Model | bytes


@dataclass(frozen=True)
class Given:
    path: Path
    """An .onnx file, or a folder with some."""
    stands_for: Path | None = None
    """Where the user sees the model, if `path` is in a cache or a temporary folder."""
    origin: HubName | None = None
    """With the commit."""
    notes: tuple[str, ...] = ()

    def output(self, asked: Path | None) -> Path | None:
        if self.stands_for is None:
            return asked
        if asked is None:
            is_folder = self.path.is_dir()
            return self.stands_for.with_name(self.stands_for.name + ("-int8" if is_folder else ".int8.onnx"))
        if self.origin is None and asked.resolve().is_relative_to(self.stands_for.resolve()):
            raise InputError(asked, "this is in the float model's folder", "Choose a folder outside it.")
        return asked


@contextmanager
def family_of(model: ModelSource, job: Job, against: Given | None = None) -> Iterator[Family]:
    """`against` is the model that it is compared with."""
    check_before_download(model, job)
    with opened(model, job) as given:
        notes = (*job.notes, *given.notes, *(against.notes if against else ()))
        job = replace(job, output=given.output(job.output), origin=given.origin, notes=notes)
        with open_family(given.path, job, against.path if against else None) as family:
            yield family


def check_before_download(model: ModelSource, job: Job) -> None:
    if hub_name(model) and not job.data_options.loader:
        for path in given_paths(job.data, job.evaluation):
            check_exists(path)


@contextmanager
def opened(model: ModelSource, job: Job, *, is_float: bool = True) -> Iterator[Given]:
    """A model in memory is written to a temporary file, since the gate believes only what a runtime loads.

    Only the float model is ever exported: as the quantized one, an export would pass any gate.
    """
    progress = job.progress
    if job.program is not None:
        if not isinstance(model, str | Path) or hub_name(model):
            raise InputError(
                "MODEL", "a program opens its graphs from files", "Give the folder in which it finds them."
            )
        yield Given(Path(model))
    elif isinstance(model, onnx.ModelProto | ir.Model | bytes):
        with Scratch() as folder:
            file = folder / ("model.onnx" if is_float else "quantized.onnx")
            if isinstance(model, bytes):
                file.write_bytes(model)
            else:
                save_model(_copy(model), file, external=False)
            yield Given(file)
    elif name := hub_name(model):
        yield downloaded(name, progress, is_float=is_float)
    elif is_float and Path(model).is_dir():
        with _with_graphs(Path(model), progress) as given:
            yield given
    else:
        check_not_meant_for_hub(Path(model))
        yield Given(Path(model))


def downloaded(name: HubName, progress: Progress = silent, *, is_float: bool = True) -> Given:
    from calib.hub.download import Snapshot

    snapshot = Snapshot(name, progress)
    path = snapshot.float_model() if is_float else snapshot.quantized_model()
    notes = [f"The {'float' if is_float else 'quantized'} model is {snapshot.name}."]
    notes += ["The hub could not be reached, so that commit is the one in the cache."] * (not snapshot.is_listed)
    return Given(path, Path(name.repository.partition("/")[2]), snapshot.name, tuple(notes))


@contextmanager
def _with_graphs(folder: Path, progress: Progress) -> Iterator[Given]:
    from calib.hub.export import check_exporter, export, export_command, needs_export

    if not needs_export(folder):
        yield Given(folder)
        return
    named = folder if folder.name not in ("", "..") else folder.resolve()
    command = export_command(folder, folder, str(named))
    check_exporter(folder, folder, command)
    progress("Exporting it to ONNX", 0, None)
    with Scratch() as scratch:
        export(folder, scratch / named.name, folder, command, offline=True)
        note = f"{folder} was exported to ONNX for this command alone. `{command}` keeps an export."
        yield Given(scratch / named.name, named, notes=(note,))


def check_has_output(model: ModelSource, output: object) -> None:
    if output is None and isinstance(model, onnx.ModelProto | ir.Model | bytes):
        raise InputError("output", "a model in memory has no folder to write beside", "Give the path to write to.")


def _copy(model: onnx.ModelProto | ir.Model) -> ir.Model:
    """Saving edits a model, and this one is the caller's."""
    if isinstance(model, ir.Model):
        return model.clone()
    proto = onnx.ModelProto()
    proto.CopyFrom(model)
    hide_map_types(proto)
    return ir.from_proto(proto)
