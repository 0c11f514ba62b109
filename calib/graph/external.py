"""Which files a model may keep its weights in. A model from a stranger must not make calib read just any file."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import onnx_ir as ir

from calib.errors import InputError

Replace = Callable[[ir.TensorProtocol], object]


class VettedTensor(ir.ExternalTensor):
    """One that has passed `vet`. ONNX IR's own check, which refuses all links, is off for a tensor with no base."""

    __slots__ = ("_root", "named")

    def __init__(self, tensor: ir.ExternalTensor, named: Path, root: Path, location: Path) -> None:
        super().__init__(
            location.as_posix(),
            tensor.offset,
            tensor.length,
            tensor.dtype,
            shape=tensor.shape,
            name=tensor.name,
            doc_string=tensor.doc_string,
            metadata_props=tensor.metadata_props,
        )
        self._root, self.named = root, named

    @property  # type: ignore[misc]
    def base_dir(self) -> Path:
        return self._root

    @property
    def path(self) -> str:
        return str(self._root / self.location)


def stored_tensors(model: ir.Model) -> Iterator[tuple[ir.TensorProtocol, Replace]]:
    """Every tensor in the graph, its subgraphs and its functions, with a way to put another in its place."""
    holders = [function.attributes for function in model.functions.values()]
    for top in (model.graph, *(function.graph for function in model.functions.values())):
        holders += [node.attributes for node in top.all_nodes()]
        for graph in (top, *top.subgraphs()):
            for value in graph.initializers.values():
                if value.const_value is not None:
                    yield value.const_value, partial(setattr, value, "const_value")
    for holder in holders:
        for name, attribute in list(holder.items()):
            if attribute.type == ir.AttributeType.TENSOR and attribute.value is not None:
                yield attribute.value, partial(_set_attribute, holder.__setitem__, name)


def _set_attribute(put: Callable[[str, ir.Attr], None], name: str, tensor: ir.TensorProtocol) -> None:
    put(name, ir.AttrTensor(name, tensor))


def vet(model: ir.Model, path: Path) -> None:
    """Check each file of external data, and point its tensors past any link, which ONNX Runtime would not follow."""
    external = [(tensor, put) for tensor, put in stored_tensors(model) if isinstance(tensor, ir.ExternalTensor)]
    ends: dict[Path, int] = {}
    for tensor, _ in external:
        file = path.parent / tensor.location
        ends[file] = max(ends.get(file, 0), (tensor.offset or 0) + max(tensor.nbytes, tensor.length or 0))
    if not ends:
        return
    real = {file: _real_file(path, file, end) for file, end in ends.items()}
    # ONNX Runtime takes one folder for all of a model's data.
    root = Path(os.path.commonpath([path.parent.resolve(), *real.values()]))
    for tensor, put in external:
        file = path.parent / tensor.location
        put(VettedTensor(tensor, file, root, real[file].relative_to(root)))


def blob_folders(model: Path) -> list[Path]:
    """In a Hugging Face cache, REPO/snapshots/REVISION/ holds links into REPO/blobs/, or into blobs/ beside REPO."""
    above = model.parent.resolve().parents
    repositories = [folder.parent for folder in above if folder.name == "snapshots"]
    shared = [repository.parent for repository in repositories if repository.name.startswith("models--")]
    return [folder / "blobs" for folder in (*repositories, *shared)]


def _real_file(model: Path, file: Path, end: int) -> Path:
    try:
        real = Path(os.path.realpath(file))
        is_beside = real.is_relative_to(model.parent.resolve())
        is_linked = file.is_symlink() and file.parent.resolve().is_relative_to(model.parent.resolve())
        # The blob folders are not resolved, so one that is itself a link to elsewhere matches nothing.
        if not is_beside and not (is_linked and any(map(real.is_relative_to, blob_folders(model)))):
            cause = f"{model.name} keeps its weights here, but this leads out of its folder"
            raise InputError(file, cause, "If you trust the model, copy it and its data into one folder with `cp -L`.")
        size = real.stat().st_size if real.is_file() else None
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(file, f"cannot be read ({error})", "Check the path and its permissions.") from error
    if size is None:
        raise InputError(file, f"{model.name} keeps its weights here, but there is no such file", "Copy it there.")
    if size < end:
        raise InputError(file, f"truncated: {model.name} needs {end:,} bytes of it", "Copy or export it again.")
    return real
