"""What a decoder takes and gives, and how to feed it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.errors import InputError
from calib.folders.layout import ModelFolder
from calib.folders.tokenizer import Tokens
from calib.graph.walk import attribute, name_of

Values = dict[str, Any]

BRANCH, _EMBEDDINGS = "use_cache_branch", "inputs_embeds"
_ROLES = {
    "input_ids": "tokens",
    _EMBEDDINGS: "tokens",
    "attention_mask": "mask",
    "position_ids": "positions",
    "cache_position": "positions",
    "num_logits_to_keep": "kept",
    "logits_to_keep": "kept",
    BRANCH: "branch",
}
_PAST = re.compile(r"^past(_key_values)?(?=[._])")
_VECTORS = re.compile("hidden_state|embed|pooler")
_CLASSIFIER = re.compile(r"For\w*Classification|ForQuestionAnswering")
_LENGTH_WORDS = re.compile("seq|past|len", re.IGNORECASE)
_EXPORT = "Export it with `optimum-cli export onnx --task text-generation-with-past`, or with onnxruntime-genai."


@dataclass(frozen=True)
class Input:
    name: str
    role: str
    dtype: np.dtype[Any]
    rank: int
    width: int | None = None
    """For tokens that the caller has looked up already: the length of each one's vector."""

    def filled(self, rows: Any) -> Any:
        """Made-up vectors stand for tokens, in trials that only test how the decoder is wired."""
        if self.width is None:
            return np.array(rows[(0,) * (2 - self.rank)], self.dtype)
        return np.sin((rows[..., None] + 1) * np.arange(1, self.width + 1) ** 1.5).astype(self.dtype)


@dataclass(frozen=True)
class KeyValueCache:
    """State that one step hands to the next."""

    past: str
    present: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    """After the batch axis. None is the axis that grows by one with each token."""

    def zeros(self, batch: int, length: int) -> Any:
        return np.zeros((batch, *(length if size is None else size for size in self.shape)), self.dtype)


@dataclass(frozen=True)
class Interface:
    inputs: tuple[Input, ...]
    caches: tuple[KeyValueCache, ...]
    logits: str

    @property
    def tokens(self) -> str:
        return next(found.name for found in self.inputs if found.role == "tokens")

    def token_count(self, call: Mapping[str, Any]) -> int:
        return len(call[self.tokens]) * int(call[self.tokens].shape[1])

    def feed(self, tokens: Tokens, before: int = 0) -> Values:
        """All but the caches, for rows of tokens that come after `before` others."""
        batch, count = tokens.shape
        arrays = {
            "tokens": tokens,
            "mask": np.ones((batch, before + count)),
            "positions": np.tile(np.arange(before, before + count), (batch, 1)),
            "kept": np.full((1, 1), count),
            "branch": np.full((1, 1), before > 0),
        }
        return {i.name: i.filled(arrays[i.role]) for i in self.inputs}

    def blank_caches(self, batch: int = 1, length: int = 0) -> Values:
        shared = {(cache.shape, cache.dtype): cache.zeros(batch, length) for cache in self.caches}
        return {cache.past: shared[cache.shape, cache.dtype] for cache in self.caches}

    def filled_caches(self, outputs: Mapping[str, Any]) -> Values:
        return {cache.past: outputs[cache.present] for cache in self.caches if cache.present in outputs}


def is_decoder(folder: ModelFolder, graph: ir.Graph) -> bool:
    """Whether it predicts the next token. Embedders and classifiers are made from decoders, and keep their caches."""
    outputs, kinds = [name_of(value) for value in graph.outputs], folder.config.get("architectures") or ()
    has_logits = _logits_name(folder) in outputs
    if any(_CLASSIFIER.search(str(kind)) for kind in kinds) or (not has_logits and any(map(_VECTORS.search, outputs))):
        return False
    return has_cache(graph) or bool(folder.genai) or (folder.is_language_model and has_logits)


def has_cache(graph: ir.Graph) -> bool:
    return any(is_cache(name_of(value)) for value in graph.inputs)


def is_cache(input_name: str) -> bool:
    return _PAST.match(input_name) is not None


def _logits_name(folder: ModelFolder) -> str:
    return str((folder.setting("outputs") or {}).get("logits", "logits"))


def read_interface(folder: ModelFolder, path: Path, graph: ir.Graph, *, is_recorded: bool = False) -> Interface:
    """Only a program's recorded calls can feed a decoder that takes embeddings."""
    named, outputs = folder.setting("inputs") or {}, [name_of(value) for value in graph.outputs]
    roles = _ROLES | {str(named[usual]): role for usual, role in _ROLES.items() if usual in named}
    inputs, caches = [], []
    for value in (value for value in graph.inputs if not value.is_initializer()):
        name = name_of(value)
        if name == _EMBEDDINGS and not is_recorded:
            fix = "Give the program that feeds it, as in `-- python app.py {files}`."
            raise InputError(path, f"it takes {name}, which calib cannot make from text", fix)
        if name in roles and value.dtype is not None:
            inputs.append(_input(path, value, roles[name]))
        elif (present := _present_name(folder, name)) is not None:
            caches.append(_cache(folder, path, value, present, outputs))
        else:
            cause = f"its input {name!r} is not tokens, a mask, positions or a cache in a layout that calib knows"
            raise InputError(path, cause, _EXPORT)
    logits = _logits_name(folder)
    if logits not in outputs or all(found.role != "tokens" for found in inputs):
        raise InputError(path, "it does not lead from input_ids to logits", _EXPORT)
    if caches and all(None not in cache.shape for cache in caches) and not any(map(_window, graph.inputs)):
        raise _unknown_cache(path, caches[0].past, "it has a fixed length")
    return Interface(tuple(inputs), tuple(caches), logits)


def _input(path: Path, value: ir.Value, role: str) -> Input:
    assert value.dtype is not None
    rank = 2 if value.shape is None else len(value.shape)
    if value.name == _EMBEDDINGS:
        sizes = list(value.shape or ())
        if len(sizes) != 3 or isinstance(sizes[1], int) or not isinstance(sizes[2], int):
            raise InputError(path, f"its input {value.name!r} is not [batch, any length, a stated width]", _EXPORT)
        return Input(_EMBEDDINGS, role, value.dtype.numpy(), rank, sizes[2])
    if rank > 2 or (role == "tokens" and value.shape is not None and (rank < 2 or isinstance(value.shape[1], int))):
        cause = f"its input {value.name!r} has the shape {value.shape}, where calib feeds [batch, any length]"
        raise InputError(path, cause, _EXPORT)
    return Input(name_of(value), role, value.dtype.numpy(), rank)


def _present_name(folder: ModelFolder, past: str) -> str | None:
    """The output that fills this input at the next step, if it is a cache."""
    inputs, outputs = folder.setting("inputs") or {}, folder.setting("outputs") or {}
    for key, pattern in inputs.items():
        match = re.fullmatch(re.escape(str(pattern)).replace("%d", r"(\d+)"), past)
        if match and match.groups() and (present := outputs.get(key.replace("past", "present"))):
            return str(present).replace("%d", match[1])
    return _PAST.sub("present", past) if _PAST.match(past) else None


def _cache(folder: ModelFolder, path: Path, value: ir.Value, present: str, outputs: list[str]) -> KeyValueCache:
    name = name_of(value)
    if present not in outputs:
        raise _unknown_cache(path, name, f"there is no output {present!r} to fill it")
    if value.shape is None or value.dtype is None or len(value.shape) < 3:
        raise _unknown_cache(path, name, f"its shape is {value.shape or 'not stated'}")
    dims = list(value.shape)[1:]
    shape = [size if isinstance(size, int) else None for size in dims]
    if shape.count(None) > 1 and shape[-1] is None and not _LENGTH_WORDS.search(str(dims[-1])):
        shape[-1] = _head_size(folder)
    if shape.count(None) > 1:
        raise _unknown_cache(path, name, f"neither its shape {value.shape} nor the config gives its sizes")
    return KeyValueCache(name, present, value.dtype.numpy(), tuple(size or _window(value) for size in shape))


def _window(cache: ir.Value) -> int | None:
    """The length of a cache whose attention keeps only the latest tokens in it."""
    readers = (use.node for use in cache.uses() if attribute(use.node, "sliding_window_cache", 0))
    return next((int(attribute(node, "local_window_size")) for node in readers), None)


def _head_size(folder: ModelFolder) -> int | None:
    size = folder.setting("head_size", "head_dim")
    width, heads = folder.setting("hidden_size", "n_embd"), folder.setting("num_attention_heads", "n_head")
    if size is None and isinstance(width, int) and isinstance(heads, int) and heads:
        size = width // heads
    return size if isinstance(size, int) and size > 0 else None


def _unknown_cache(path: Path, name: str, why: str) -> InputError:
    return InputError(path, f"the cache {name!r} is in a layout that calib does not know: {why}", _EXPORT)
