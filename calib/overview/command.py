"""The command that a model, or the data given for it, points to."""

import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calib.data.options import DataOptions
from calib.data.preprocess.config_file import config_in
from calib.data.preprocess.sound import find_extractor
from calib.data.preprocess.tokens import text_role
from calib.data.signature import (
    ATTENTION_MASK,
    PIXEL_MASK,
    TensorSpec,
    fed_inputs,
    image_layout,
    is_from_ultralytics,
    tensor_spec,
)
from calib.data.source import settings_folders
from calib.data.supplied import is_cache
from calib.errors import InputError, flag_of

_AUDIO_INPUTS = ("input_values", "input_features")
_INTEGER_OPS = re.compile("Dequantize|DynamicQuantize|QLinear|Integer|NBits|Bnb4")


def run_command(model: Path, flags: Iterable[str]) -> str:
    return shlex.join(["calib", "run", str(model), *flags])


def for_its_ops(command: str, op_types: Iterable[str]) -> str:
    """A model that is quantized already can only be compared."""
    is_quantized = any(map(_INTEGER_OPS.search, op_types))
    return command.replace("calib run", "calib compare FLOAT_MODEL", 1) if is_quantized else command


def likely_flags(model: Path, graph: ir.Model) -> list[str]:
    """Flags for the kind of data that the inputs' names and shapes point to. Words in capitals are for the user."""
    specs = [spec for value in fed_inputs(graph) if (spec := tensor_spec(value)) and not is_cache(spec)]
    outputs = [spec for value in graph.graph.outputs if (spec := tensor_spec(value))]
    states = {spec.name: output for spec in specs[1:] if (output := _next_state(spec, outputs))}
    scalars = [spec.name for spec in specs[1:] if spec.shape == () and spec.name not in states]
    fed = [spec for spec in specs if spec.name not in states and spec.name not in scalars]
    if any(spec.name in ("pixel_values", *_AUDIO_INPUTS) for spec in fed):
        fed = [spec for spec in fed if spec.name not in (PIXEL_MASK, ATTENTION_MASK)]
    flags, folders = ["--data", "DATA"], settings_folders(model)
    config = next(filter(None, map(config_in, folders)), None)
    if any(re.search("ids|token", spec.name) and spec.dtype.kind == "i" for spec in fed):
        # Beside its tokens a model may take what no text gives, such as the voice of a speech synthesizer.
        if len(fed) == 1 or all(map(text_role, fed)):
            has_own = any((folder / "tokenizer.json").is_file() for folder in folders)
            flags = ["--data", "TEXTS.txt", *["--tokenizer", "TOKENIZER.json"] * (not has_own)]
    elif len(fed) == 1 and fed[0].name in ("pixel_values", *_AUDIO_INPUTS) and config:
        is_audio = fed[0].name in _AUDIO_INPUTS
        flags = ["--data", "RECORDINGS" if is_audio else "IMAGES"]
        flags += [] if _is_followed(config, is_audio=is_audio) else ["--loader", "FILE.py:FUNCTION"]
    elif len(fed) == 1 and is_from_ultralytics(graph.metadata_props):
        flags = ["--data", "IMAGES"]
    elif len(fed) == 1 and len(fed[0].shape or ()) == 4 and (layout := image_layout(fed[0])):
        flags = ["--data", "IMAGES"] + ([] if fed[0].dtype == np.uint8 else ["--preprocess", "PRESET"])
        flags += [] if layout.height and layout.width else ["--size", "HEIGHTxWIDTH"]
    elif len(fed) == 1 and re.search(r"audio|wav|speech|input_values|\bsr\b", " ".join([fed[0].name, *scalars])):
        flags = ["--data", "RECORDINGS", "--sample-rate", "HZ"]
        flags += ["--window", "SAMPLES"] if states and fed[0].fixed(-1) is None else []
    flags += [word for name in scalars for word in ("--input", f"{name}=VALUE")]
    return flags + [word for name, output in states.items() for word in ("--state", f"{output}={name}")]


def _is_followed(config: Path, *, is_audio: bool) -> bool:
    from calib.data.preprocess.image_config import from_config  # Pillow is slow to import

    try:
        return bool(find_extractor(DataOptions(preprocess=config)) if is_audio else from_config(config))
    except InputError:
        return False


def _next_state(spec: TensorSpec, outputs: Sequence[TensorSpec]) -> str | None:
    """The output that is named like this input, as stateN is like state, or h_out like h_in."""
    stem = re.escape(spec.name.removesuffix("_in").removeprefix("in_").removesuffix("0"))
    pattern = re.compile(rf"(new_|next_|out_)?{stem}_?(n|out|next|new)?", re.IGNORECASE)
    return next((output.name for output in outputs if pattern.fullmatch(output.name)), None)


def given_flags(data: Path | None, options: DataOptions) -> list[str]:
    """The flags that repeat these options."""
    words = [] if data is None else ["--data", str(data)]
    for field, value in vars(options).items():
        flag = flag_of(field)
        if value is True:
            words.append(flag)
        elif field in ("inputs", "state"):
            words += [word for pair in value for word in (flag.removesuffix("s"), "=".join(pair))]
        elif field in ("columns", "text_columns"):
            words += [word for column in value for word in (flag.removesuffix("s"), column)]
        elif isinstance(value, tuple):
            words += [flag, ("x" if field == "size" else ",").join(map(str, value))]
        elif value is not None and value is not False:
            words += [flag, str(value)]
    return words
