"""From a vector for each token to the one for its text, as a sentence-transformers folder says."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from calib.errors import InputError, import_extra
from calib.objective.expected import Array

_FIX = "Download the model's folder again."


def _weighted(tokens: Array) -> Array:
    return np.asarray(np.average(tokens, 0, np.arange(1, len(tokens) + 1)))


# In the order in which sentence-transformers joins them. Each has its name in older configs, and in newer ones.
_MODES: dict[tuple[str, str], Callable[[Array], Array]] = {
    ("cls_token", "cls"): lambda tokens: tokens[0],
    ("max_tokens", "max"): lambda tokens: tokens.max(0),
    ("mean_tokens", "mean"): lambda tokens: tokens.mean(0),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    ("weightedmean_tokens", "weightedmean"): _weighted,
    ("lasttoken", "lasttoken"): lambda tokens: tokens[-1],
}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "ReLU": lambda values: np.maximum(values, 0),
}


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Array
    bias: Array | float
    activation: str


@dataclass(frozen=True)
class Pooling:
    modes: tuple[tuple[str, str], ...] = (("mean_tokens", "mean"),)
    layers: tuple[Dense, ...] = ()

    def __call__(self, tokens: Array) -> Array:
        """`tokens` has a row for each token that is not padding."""
        vector = np.concatenate([_MODES[mode](tokens) for mode in self.modes])
        for layer in self.layers:
            vector = _ACTIVATIONS[layer.activation](layer.weight @ vector + layer.bias)
        return vector


def read_pooling(folder: Path | None, width: int) -> Pooling:
    """The mean, unless modules.json names another way. Normalize changes no cosine, so it is passed over."""
    if folder is None or not (folder / "modules.json").is_file():
        return Pooling()
    modes, layers = Pooling().modes, list[Dense]()
    for module in _read(folder / "modules.json", list[dict[str, Any]]):
        kind, place = str(module.get("type")).rpartition(".")[2], folder / str(module.get("path", ""))
        if kind == "Pooling":
            modes = _modes(place / "config.json")
        elif kind == "Dense" and (layer := _dense(place, len(layers[-1].weight) if layers else width * len(modes))):
            layers.append(layer)
        elif kind == "Dense":
            break
    return Pooling(modes, tuple(layers))


def _modes(path: Path) -> tuple[tuple[str, str], ...]:
    config = _read(path, dict[str, Any])
    named = np.ravel(config.get("pooling_mode") or []).tolist()
    modes = tuple(mode for name in named for mode in _MODES if name == mode[1])
    modes = modes or tuple(mode for mode in _MODES if config.get(f"pooling_mode_{mode[0]}"))
    if not modes:
        raise InputError(path, "it names no way of pooling that calib knows", _FIX)
    return modes


def _dense(place: Path, width: int) -> Dense | None:
    """None for one that calib cannot apply, such as a pickled one. The vector is then judged before it."""
    activation = str(_read(place / "config.json", dict[str, Any]).get("activation_function", "Tanh")).rpartition(".")[2]
    path = place / "model.safetensors"
    if activation not in _ACTIVATIONS or not path.is_file():
        return None
    library = import_extra("safetensors.numpy", "safetensors")
    try:
        tensors: Mapping[str, Array] = library.load_file(path)
    except Exception as error:  # the library's own error has no public base
        raise InputError(path, f"it cannot be read ({error})", _FIX) from error
    weight = tensors.get("linear.weight")
    fits = weight is not None and weight.shape[1:] == (width,)
    return Dense(weight, tensors.get("linear.bias", 0.0), activation) if weight is not None and fits else None


def _read(path: Path, shape: Any) -> Any:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=shape)
    except (OSError, ValueError) as error:
        raise InputError(path, f"it cannot be read ({error})", _FIX) from error
