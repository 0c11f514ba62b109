"""Watches ONNX Runtime's sessions from inside a program, and opens other graphs in the place of some.

This file is copied into the program's own Python, which has no calib and may be as old as 3.8. It imports NumPy only
once ONNX Runtime has.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.machinery
import importlib.util
import json
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"
SETTINGS, EVENTS, STDOUT = "settings.json", "events.jsonl", "stdout"
# NumPy's names for ONNX's element types, by their number and by their name where that differs.
_TYPES = dict(enumerate(["", "f4", "u1", "i1", "u2", "i2", "i4", "i8", "U", "?", "f2", "f8", "u4", "u8"]))
_TYPE_NAMES = {"float": "f4", "double": "f8", "string": "U"}
# Of the results that are kept for later runs of the program.
_MOST_RESULTS, _MOST_RESULT_BYTES = 32, 16 << 20
_last_read: dict[str, float] = {}
"""When Python last opened each graph's file."""
_watches: list[Watch] = []


class Watch:
    """It reads its settings, which `Recorder` writes, and adds a line to the file of events for all that it sees."""

    def __init__(self, folder: Path, position: Callable[[], int], *, is_temporary: bool = False) -> None:
        """`position` tells how far the answers have got. A temporary watch leaves each session as it found it."""
        self._settings = json.loads((folder / SETTINGS).read_text(encoding="utf-8"))
        self._events, self._position, self._is_temporary = folder / EVENTS, position, is_temporary
        self._graphs: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self._bound: weakref.WeakKeyDictionary[Any, tuple[dict[str, Any], set[str]]] = weakref.WeakKeyDictionary()
        self._said: set[str] = set()
        self._evicted: dict[Path, str] = {}
        self._undo: list[Callable[[], object]] = []
        self._adopting = threading.RLock()
        _listen_for_files()
        _watches.append(self)
        self._undo.append(lambda: _watches.remove(self))

    def install(self, module: Any) -> None:
        self._open, binding = module.InferenceSession.__init__, module.IOBinding
        self._wrap(module.InferenceSession, "__init__", self._init)
        for name in ("run", "run_async", "run_with_ort_values"):
            self._wrap(module.Session, name, self._run)
        self._wrap(module.Session, "run_with_ortvaluevector", self._run_vector)
        self._wrap(module.Session, "run_with_iobinding", self._run_bound)
        self._wrap(module.Session, "io_binding", self._before_binding)
        for name in ("cpu_input", "ortvalue_input", "input", "output", "ortvalue_output"):
            self._wrap(binding, "bind_" + name, self._bind)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def note_file(self, path: Path, is_written: bool) -> None:
        """One that Python is about to open. Only those of the model's folder count."""
        if path.parent.name == "__pycache__":
            path = path.parent.with_name(path.name.partition(".")[0] + ".py")
        root, environment = Path(self._settings["root"]), Path(sys.prefix)
        for file, folder in ((path, root), (path.parent.resolve() / path.name, root.resolve())):
            is_installed = folder in environment.parents and environment in file.parents
            if folder in file.parents and not is_installed:
                return self._say({"wrote" if is_written else "read": file.relative_to(folder).as_posix()})

    def _wrap(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        original = getattr(owner, name, None)
        if original is None:  # an older release
            return

        @functools.wraps(original)
        def watched(*args: Any, **named: Any) -> Any:
            return handler(original, *args, **named)

        setattr(owner, name, watched)
        self._undo.append(lambda: setattr(owner, name, original))

    def _init(self, original: Any, session: Any, path_or_bytes: Any, *args: Any, **named: Any) -> None:
        if self._is_temporary:
            original(session, path_or_bytes, *args, **named)
            self._graph_of(session)
            return
        graph = self._graphs[session] = self._identify(path_or_bytes)
        swap = self._settings["swaps"].get(graph)
        with _not_saving(swap and (args[0] if args else named.get("sess_options"))):
            original(session, swap or path_or_bytes, *args, **named)

    def _graph_of(self, session: Any) -> str | None:
        """A caller's session may be older than the watch, and outlives it."""
        if session not in self._graphs:
            with self._adopting:
                if session not in self._graphs:
                    self._graphs[session] = self._adopt(session)
        return self._graphs[session]

    def _adopt(self, session: Any) -> str | None:
        graph = self._identify(getattr(session, "_model_path", None) or getattr(session, "_model_bytes", None))
        swap = self._settings["swaps"].get(graph)
        if swap:
            before, options = dict(vars(session)), session._sess_options_initial
            self._undo.append(lambda: vars(session).update(before))
            with _not_saving(options):
                self._open(session, swap, options, session.get_providers())
        return graph

    def _identify(self, source: Any) -> str | None:
        graphs = {name: Path(path) for name, path in self._settings["graphs"].items()}
        if isinstance(source, bytes):
            shown = "a model in memory"
            names = [n for n, path in graphs.items() if path.stat().st_size == len(source)]
            # Of two copies, the program means the one that it read last.
            names.sort(key=lambda name: -_last_read.get(str(graphs[name].resolve()), 0))
            before = dict(_last_read)
            names = [name for name in names if graphs[name].read_bytes() == source]
            _last_read.update({path: before.get(path, 0) for path in list(_last_read)})
        elif isinstance(source, (str, os.PathLike)):
            given = Path(os.fsdecode(source)).absolute()
            shown, names = str(given), [name for name, path in graphs.items() if path.resolve() == given.resolve()]
            names.sort(key=lambda name: graphs[name].name != given.name)  # two links may lead to one file
        else:
            return None
        self._say({"opened": names[0]} if names else {"foreign": shown})
        return str(names[0]) if names else None

    def _run(self, original: Any, session: Any, *args: Any, **named: Any) -> Any:
        outputs = args[0] if args else named.get("output_names")
        feed = args[1] if len(args) > 1 else named.get("input_feed", named.get("input_dict_ort_values"))
        run = functools.partial(original, session, *args, **named)
        return self._call(session, lambda: feed, outputs, run, gives_arrays=original.__name__ == "run")

    def _run_vector(self, original: Any, session: Any, *args: Any, **named: Any) -> Any:
        given = _arguments(("run_options", "feed_names", "feeds", "fetch_names"), args, named)

        def feed() -> dict[str, Any]:
            return {name: given["feeds"][index] for index, name in enumerate(given["feed_names"])}

        return self._call(session, feed, given.get("fetch_names"), lambda: original(session, *args, **named))

    def _before_binding(self, original: Any, session: Any) -> Any:
        self._graph_of(session)
        binding = original(session)
        self._bound[binding] = {}, set()
        return binding

    def _bind(self, original: Any, binding: Any, *args: Any, **named: Any) -> Any:
        result = original(binding, *args, **named)
        inputs, outputs = self._bound.setdefault(binding, ({}, set()))
        if original.__name__ == "bind_input":
            given = _arguments(("name", "device_type", "device_id", "element_type", "shape", "buffer_ptr"), args, named)
            inputs[given["name"]] = functools.partial(_at_address, given)
        elif original.__name__.endswith("input"):
            given = _arguments(("name", "value"), args, named)
            name = given.pop("name")
            inputs[name] = next(iter(given.values()))
        else:
            outputs.add(args[0] if args else named["name"])
        return result

    def _run_bound(self, original: Any, session: Any, iobinding: Any, *args: Any, **named: Any) -> Any:
        inputs, outputs = self._bound.get(iobinding, ({}, set()))

        def feed() -> dict[str, Any]:
            if any(one.name not in inputs and not one.type.startswith("optional") for one in session.get_inputs()):
                raise ValueError("its inputs were bound before calib watched")
            return {name: value() if callable(value) else value for name, value in inputs.items()}

        return self._call(session, feed, sorted(outputs), lambda: original(session, iobinding, *args, **named))

    def _call(
        self, session: Any, feed: Callable[[], Any], outputs: Any, run: Callable[[], Any], *, gives_arrays: bool = False
    ) -> Any:
        start, began, graph = time.time(), time.perf_counter(), self._graph_of(session)
        if graph is None:
            return run()
        position, digest, draft = self._position(), "", None
        try:
            types = {one.name: one.type for one in (*session.get_inputs(), *session.get_overridable_initializers())}
            arrays = {name: _array(value, types[name]) for name, value in feed().items() if value is not None}
            digest = _digest(arrays)
            draft = self._write(graph, digest, arrays)
        except Exception as error:  # whatever goes wrong here, the program goes on
            self._say({"unrecorded": graph, "why": str(error)})
        try:
            is_early = gives_arrays and digest and not position
            result, seconds = self._once(graph, repr((digest, outputs)), run) if is_early else _timed(run)
            if draft:
                self._keep(draft, digest)
        finally:
            if draft:
                with suppress(OSError):
                    draft.unlink()
        threads = session.get_session_options().intra_op_num_threads
        self._say({"asked": graph, "outputs": list(outputs or (one.name for one in session.get_outputs()))})
        self._say({"threads": threads})
        self._log({"call": [graph, digest, position, start, seconds, time.perf_counter() - began - seconds]})
        return result

    def _once(self, graph: str, call: str, run: Callable[[], Any]) -> tuple[Any, float]:
        """A program may embed all its labels whenever it starts. The time is that of the run that computed them."""
        import numpy as np

        opened = os.path.realpath(self._settings["swaps"].get(graph, self._settings["graphs"][graph]))
        file = Path(self._settings["results"], hashlib.sha256(os.fsencode(opened + call)).hexdigest() + ".npz")
        if graph in self._settings["reused"]:
            with suppress(OSError), np.load(file) as kept:
                return [kept[f"arr_{index}"] for index in range(len(kept.files) - 1)], float(kept["seconds"])
        result, seconds = _timed(run)
        are_numbers = all(isinstance(one, np.ndarray) and one.dtype.kind in "fiub" for one in result)
        if seconds > self._settings["slow"] and are_numbers and sum(one.nbytes for one in result) <= _MOST_RESULT_BYTES:
            with suppress(OSError):
                if len(list(file.parent.iterdir())) < _MOST_RESULTS:
                    draft = file.with_name(f"{os.getpid()}-{threading.get_ident()}.npz")
                    np.savez(draft, *result, seconds=seconds)
                    draft.replace(file)
        return result, seconds

    def _write(self, graph: str, digest: str, arrays: dict[str, Any]) -> Path | None:
        """Before the call, which may overwrite its inputs. Calls with an empty cache are few, so they go apart."""
        import numpy as np

        if not self._settings["calls"]:
            return None
        is_first = any(not array.size for array in arrays.values())
        folder = Path(self._settings["calls"], f"{list(self._settings['graphs']).index(graph)}-{int(is_first)}")
        if digest >= self._evicted.get(folder, "z") or (folder / f"{digest}.npz").exists():
            return None
        if sum(array.nbytes for array in arrays.values()) > self._settings["most_bytes"] * 0.99:
            raise ValueError(f"one call is fed over {self._settings['most_bytes'] >> 20} MB")
        folder.mkdir(exist_ok=True)
        draft = folder / f"{os.getpid()}-{threading.get_ident()}.draft"
        with draft.open("wb") as file:
            np.savez(file, *arrays.values(), names=np.array(list(arrays), str))
        return draft

    def _keep(self, draft: Path, digest: str) -> None:
        """The calls with the lowest digests stay, which is a fair sample that all threads and processes agree on."""
        folder, total = draft.parent, 0
        with suppress(OSError):
            draft.replace(folder / f"{digest}.npz")
        for count, file in enumerate(sorted(folder.glob("*.npz")), 1):
            with suppress(OSError):  # another process may be at the same work
                total += file.stat().st_size
                if total > self._settings["most_bytes"] or count > self._settings["most_calls"]:
                    self._evicted[folder] = min(file.stem, self._evicted.get(folder, "z"))
                    file.unlink()

    def _say(self, event: dict[str, Any]) -> None:
        """Once for each process."""
        if repr(event) not in self._said:
            self._said.add(repr(event))
            self._log(event)

    def _log(self, event: dict[str, Any]) -> None:
        # One unbuffered write at the file's end, so that threads and processes do not mix their lines.
        # The folder is gone for a worker that a caller's function forked, and that lives on.
        with suppress(FileNotFoundError), self._events.open("ab", buffering=0) as file:
            file.write(json.dumps(event).encode() + b"\n")


@functools.lru_cache(None)
def _listen_for_files() -> None:
    """From now on, for good: Python cannot remove such a hook. It does not hear what native code opens."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not _watches or isinstance(arguments[0], int):
            return
        with suppress(Exception):  # whatever goes wrong here, the program goes on
            path = Path(os.path.abspath(os.fsdecode(arguments[0])))  # noqa: PTH100 (it must not follow links)
            if path.suffix.lower() == ".onnx":
                _last_read[os.path.realpath(path)] = time.perf_counter()
            for watch in _watches:
                watch.note_file(path, bool(arguments[2] & (os.O_WRONLY | os.O_CREAT)))

    sys.addaudithook(note)


def _timed(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def _arguments(names: tuple[str, ...], args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    return {**{name: args[index] for index, name in enumerate(names[: len(args)])}, **named}


@contextmanager
def _not_saving(options: Any) -> Iterator[None]:
    """A program that keeps an optimized copy of its graph must not be left with a quantized one."""
    path = options.optimized_model_filepath if options else ""
    if path:
        options.optimized_model_filepath = ""
    try:
        yield
    finally:
        if path:
            options.optimized_model_filepath = path


def _array(value: Any, kind: str) -> Any:
    import numpy as np

    if not kind.startswith("tensor(") and not kind.startswith("optional(tensor("):
        raise ValueError(f"it takes a {kind}, which is no tensor")
    element = kind.rstrip(")").rpartition("(")[2]
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value, _TYPE_NAMES.get(element, element), order="C")


def _at_address(bound: dict[str, Any]) -> Any:
    import numpy as np

    if bound["device_type"] != "cpu":
        raise ValueError(f"an input is bound to an address on the device {bound['device_type']}")
    kind, shape = bound["element_type"], tuple(bound["shape"])
    dtype = np.dtype(_TYPES[kind] if isinstance(kind, int) else kind)
    size = dtype.itemsize * int(np.prod(shape))
    return np.frombuffer(ctypes.string_at(bound["buffer_ptr"], size) if size else b"", dtype).reshape(shape)


def _digest(arrays: dict[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(repr((name, array.dtype.str, array.shape)).encode())
        digest.update(array.reshape(-1).view("u1").data)
    return digest.hexdigest()[:24]


class _Finder:
    """Installs the watch as soon as the program has imported ONNX Runtime's sessions."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == SESSIONS else None
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_watch(module: Any) -> None:
                load(module)
                self._watch.install(module)

            spec.loader.exec_module = load_and_watch
        return spec


def _start_up() -> None:
    """As `sitecustomize`, which hides the environment's own module of that name."""
    folder = Path(__file__).parent
    sys.meta_path.insert(0, _Finder(Watch(folder, lambda: (folder / STDOUT).stat().st_size)))
    others = [entry for entry in sys.path if Path(entry) != folder]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    _start_up()
