"""Matching the classes of a detection data set with the model's."""

import ast
import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from calib.data.source import ReadRequest, decoding, read_text
from calib.errors import InputError, suggest

_PLACEHOLDER = re.compile(r"(label|class)?[_ ]?\d+", re.IGNORECASE)
# Darknet's list of COCO's classes, which many models carry, has these from Pascal VOC.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


@dataclass(frozen=True)
class ClassMap:
    names: Mapping[int, str]
    """The data set's, by its own numbers."""
    indices: Mapping[int, int]
    """The model's index for each of those that it has."""
    model_names: Mapping[int, str]

    @property
    def known(self) -> frozenset[int]:
        return frozenset(self.indices.values())

    def index(self, number: int, where: object) -> int:
        if number not in self.names:
            raise InputError(where, f"the data set lists no class {number}", "Correct it, or add the class.")
        if number not in self.indices:
            name = self.names[number]
            fix = suggest(name, self.model_names.values())
            raise InputError(where, f"the model has no class {name!r} (number {number} in the data set)", fix)
        return self.indices[number]


def match_classes(names: Mapping[int, str], guess: Mapping[int, int], path: Path, request: ReadRequest) -> ClassMap:
    """By name where both sides have real names. Otherwise as `guess` numbers them."""
    own = _model_names(request)
    if _are_real(own) and _are_real(names):
        by_name = {_plain(name): index for index, name in sorted(own.items(), reverse=True)}
        # Two classes of one name cannot be told apart, unless they stand in the same places.
        matched = {n: n if own.get(n) == name else by_name.get(_plain(name)) for n, name in names.items()}
        return ClassMap(names, {number: index for number, index in matched.items() if index is not None}, own)
    if _are_real(names):
        first = min(names)
        request.warn(
            f"The model does not name its classes, so those of {path} are matched by number: "
            f"{names[first]!r} is taken to be its class {guess[first]}."
        )
    return ClassMap(names, {number: index for number, index in guess.items() if not own or index in own}, own)


def _model_names(request: ReadRequest) -> dict[int, str]:
    if "names" in request.metadata:  # Ultralytics writes a Python dict
        with decoding(request.model, "a model whose `names` metadata lists its classes"):
            return _numbered(ast.literal_eval(request.metadata["names"]))
    config = request.beside_model("config.json")
    if config is None:
        return {}
    with decoding(config, "a Hugging Face config.json"):
        return _numbered(json.loads(read_text(config)).get("id2label") or {})


def _numbered(names: Mapping[int | str, object] | list[object]) -> dict[int, str]:
    pairs = enumerate(names) if isinstance(names, list) else names.items()
    return {int(index): str(name) for index, name in pairs}


def _are_real(names: Mapping[int, str]) -> bool:
    return not all(map(_PLACEHOLDER.fullmatch, names.values()))


def _plain(name: str) -> str:
    squeezed = re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())
    return _SYNONYMS.get(squeezed, squeezed)
