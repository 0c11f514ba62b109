"""Fetching the files that calib needs of a repository, all from one commit, into the hub's usual cache."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from calib.errors import InputError, import_extra, suggest
from calib.folders.layout import CONFIG, GENAI_CONFIG, WEB_GRAPHS, graphs_among, part_of
from calib.folders.side_files import MODULES, may_be_side_file
from calib.graph.external import stored_tensors
from calib.hub.export import WEIGHTS, check_exporter, export, export_command, has_weights
from calib.hub_name import HubName
from calib.progress import Progress

# A larger graph holds its own weights, and reading it only to learn that takes seconds.
_MOST_BARE_GRAPH_BYTES = 2**27
_LOG_IN = "log in with `hf auth login`"
_CONNECT = "Check the name, the network and the free disk space, and that HF_HUB_OFFLINE is not set."
# By the class of huggingface_hub's error: the cause and the fix.
_REFUSALS = {
    "GatedRepoError": ("its owner must grant access", f"Ask for it on the model's page, and {_LOG_IN}."),
    "RepositoryNotFoundError": ("the hub has no such model", f"Check the name. For a private one, {_LOG_IN}."),
    "RevisionNotFoundError": ("the model has no such revision", "Give a branch, a tag or a whole commit."),
}


class Snapshot:
    """One commit of a repository. Without a network, what the cache has of it."""

    def __init__(self, name: HubName, progress: Progress) -> None:
        self._hub, self._asked, self._progress = import_extra("huggingface_hub", "hub"), name, progress
        progress(f"Downloading {name.repository}", 0, None)
        with self._talking():
            self._root = Path(
                self._hub.snapshot_download(name.repository, revision=name.revision, allow_patterns=CONFIG)
            )
        self.name = replace(name, revision=self._root.name)
        """With the commit."""
        self._files = [file.relative_to(self._root) for file in self._root.rglob("*") if file.is_file()]
        self.is_listed = False
        with suppress(InputError), self._talking():
            self._files = [*map(Path, self._hub.list_repo_files(name.repository, revision=self.name.revision))]
            self.is_listed = True

    def float_model(self) -> Path:
        """The graph that was named, or else a folder with the float graphs, which are exported if there are none."""
        names = [file.as_posix() for file in self._files]
        if (graph := self._asked.graph) is not None:
            if graph not in names:
                fix = suggest(graph, (name for name in names if name.endswith(".onnx")))
                raise InputError(self._asked, "the model has no such file", fix)
            self._fetch_with_settings([Path(graph)])
            return self._root / graph
        if graphs := self._float_graphs():
            self._fetch_with_settings(graphs)
            return self._root
        if has_weights(names):
            return self._exported()
        raise self._nothing_to_run(names)

    def quantized_model(self) -> Path:
        """Nothing is guessed: a float graph would pass any gate."""
        graphs = [file for file in self._files if file.suffix == ".onnx"]
        if self._asked.graph is not None:
            return self.float_model()
        if not graphs or len(graphs) > len({part_of(file) for file in graphs}):
            example = next((file for file in graphs if file.stem != part_of(file)), Path("GRAPH.onnx"))
            fix = f"Name the quantized graph, as in {replace(self._asked, graph=example.as_posix())}."
            raise InputError(self._asked, f"it has {'several variants of a' if graphs else 'no ONNX'} graph", fix)
        self._fetch_with_settings(graphs)
        return self._root

    def _float_graphs(self) -> list[Path]:
        """Those of one whole model, where `open_folder` will look for them."""
        graphs = [file for file in self._files if file.suffix == ".onnx"]
        if Path(GENAI_CONFIG) in self._files:
            return [file for file in graphs if file.parent == Path()]
        places = (graphs_among(file for file in graphs if file.parent == place) for place in (Path(), Path(WEB_GRAPHS)))
        parts = next(filter(None, places), {})
        is_whole = len(parts) == 1 or "encoder_model" in parts
        plain = [files[0] for part, files in parts.items() if files[0].stem == part]
        return plain if is_whole and len(plain) == len(parts) else []

    def _exported(self) -> Path:
        """Kept in the cache, so that statistics and plans of one command fit the graph of the next."""
        repository, commit = self.name.repository, self.name.revision
        self._fetch_with_settings([])
        folder = Path(self._hub.cached_assets_path("calib", repository, commit)) / repository.partition("/")[2]
        if not folder.is_dir():
            command = export_command(self._root, repository, folder.name)
            check_exporter(self._root, self._asked, command)
            self._fetch_with_settings([file for file in self._files if WEIGHTS.fullmatch(file.as_posix())])
            self._progress("Exporting it to ONNX", 0, None)
            export(self._root, folder, self._asked, command, offline=False)
        return folder

    def _fetch_with_settings(self, weights: list[Path]) -> None:
        self._fetch(file for file in self._files if file == Path(MODULES))
        places = [file.parent for file in weights]
        self._fetch([*(file for file in self._files if may_be_side_file(file, self._root, places)), *weights])
        self._fetch(data for file in weights if file.suffix == ".onnx" for data in self._external_data(file))

    def _external_data(self, graph: Path) -> set[Path]:
        found = {file for file in self._files if file.as_posix().startswith(graph.as_posix()) and file != graph}
        if (self._root / graph).stat().st_size <= _MOST_BARE_GRAPH_BYTES:
            with suppress(Exception):  # a damaged graph is named when it is loaded
                tensors = (tensor for tensor, _ in stored_tensors(ir.load(self._root / graph)))
                places = {tensor.location for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}
                return {Path(os.path.normpath(graph.parent / place)) for place in places}.intersection(self._files)
        return found

    def _fetch(self, files: Iterable[Path]) -> None:
        for file in files:
            if not (self._root / file).is_file():
                with self._talking():
                    self._hub.hf_hub_download(self.name.repository, file.as_posix(), revision=self.name.revision)

    def _nothing_to_run(self, names: list[str]) -> InputError:
        if not self.is_listed:
            return InputError(self._asked, "the hub cannot be reached, and the cache has no weights", _CONNECT)
        if graphs := [name for name in names if name.endswith(".onnx")]:
            fix = f"Name one of its graphs, as in {replace(self._asked, graph=graphs[0])}. {suggest('', graphs)}"
            return InputError(self._asked, "it is not clear which of its graphs is the float model", fix)
        if CONFIG not in names:
            return InputError(self._asked, f"it has no ONNX graph and no {CONFIG}", "Export it with its own library.")
        command = export_command(self._root, self.name.repository, self.name.repository.partition("/")[2])
        fix = f"If you trust its weights, which may be pickled code, run `{command}` and give calib that folder."
        return InputError(self._asked, "it has neither an ONNX graph nor safetensors", fix)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """With none of the library's own progress bars, and with its errors put plainly."""
        bars = import_extra("huggingface_hub.utils", "hub")
        was_quiet = bars.are_progress_bars_disabled()
        if not was_quiet:
            bars.disable_progress_bars()
        try:
            yield
        except Exception as error:  # each release raises those of another HTTP client
            said = " ".join(str(error.__cause__ or error).split())[:200]
            known = (_REFUSALS[kind.__name__] for kind in type(error).__mro__ if kind.__name__ in _REFUSALS)
            raise InputError(self._asked, *next(known, (f"it cannot be downloaded ({said})", _CONNECT))) from error
        finally:
            if not was_quiet:
                bars.enable_progress_bars()
