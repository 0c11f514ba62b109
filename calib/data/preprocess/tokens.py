"""From text to the inputs of a language model, by a Hugging Face tokenizer.json."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calib.data.dataset import Feed
from calib.data.options import DataOptions
from calib.data.preprocess.languages import marked_source
from calib.data.preprocess.sentence_model import default_prompt, reading_in
from calib.data.signature import TensorSpec
from calib.data.source import ReadRequest, decoding, read_text
from calib.errors import InputError, import_extra

DEFAULT_MAX_LENGTH = 512
MAX_PADDED_LENGTH = 2**20

# In the order in which they are tried: token_type_ids and position_ids also match the last.
_ROLES = {"mask": "mask", "types": "type|segment", "positions": "position|^pos_", "ids": "ids|token|^input(?!s_embeds)"}
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>")


def text_encoder(path: Path, request: ReadRequest) -> Callable[[Sequence[str]], Feed]:
    """A function from one text, or a pair, to the inputs."""
    roles = {spec.name: _role(spec, request) for spec in request.wanted}
    fixed_length = next((spec.fixed(-1) for spec in request.wanted if spec.fixed(-1)), None)
    if fixed_length and request.options.max_length and request.options.max_length > fixed_length:
        raise InputError("--max-length", f"the model takes exactly {fixed_length} tokens", "Leave the flag out.")
    if fixed_length and fixed_length > MAX_PADDED_LENGTH:
        cause = f"the model takes exactly {fixed_length:,} tokens, and calib pads to at most {MAX_PADDED_LENGTH:,}"
        raise InputError("--tokenizer", cause, "Export the model with an open or shorter length.")
    file = path / "tokenizer.json" if path.is_dir() else path
    tokenizer, prompt = _load(file, request.options, fixed_length), default_prompt(file.parent)

    def encode(texts: Sequence[str]) -> Feed:
        with decoding(file, f"a tokenizer that can encode {texts[0][:40]!r}"):
            (encoding,) = tokenizer.encode_batch(
                [prompt + texts[0] if len(texts) == 1 else (prompt + texts[0], texts[1])]
            )
        mask = np.array(encoding.attention_mask, np.int64)
        left_padding = int(mask.argmax()) if mask.size else 0
        arrays = {
            "ids": np.array(encoding.ids, np.int64),
            "mask": mask,
            "types": np.array(encoding.type_ids, np.int64),
            "positions": np.maximum(np.arange(mask.size) - left_padding, 0),
        }
        return {spec.name: arrays[roles[spec.name]][None if spec.shape is None else ...] for spec in request.wanted}

    return encode


def text_role(spec: TensorSpec) -> str | None:
    """What a tokenizer gives this input, if anything."""
    role = next((role for role, pattern in _ROLES.items() if re.search(pattern, spec.name.lower())), None)
    return None if "decoder" in spec.name or (role == "ids" and spec.dtype.kind not in "iu") else role


def _role(spec: TensorSpec, request: ReadRequest) -> str:
    if len(request.wanted) == 1 and spec.dtype.kind in "iu":
        return "ids"
    if (role := text_role(spec)) is None:
        cause = f"{spec} is not token ids, a mask, type ids or positions"
        raise InputError("--tokenizer", cause, f"Pass --input {spec.name}=VALUE, or use --loader.")
    return role


def _load(path: Path, options: DataOptions, fixed_length: int | None) -> Any:
    library = import_extra("tokenizers", "text")
    text, config, reading = read_text(path), _config(path.with_name("tokenizer_config.json")), reading_in(path.parent)
    stated = _stated_truncation(config)
    max_length = options.max_length or min(filter(None, (reading.max_seq_length, fixed_length)), default=None)
    try:
        # Settings go in through the JSON, which is the same before and after the library's 1.0.
        settings = json.loads(text)
        truncation = (
            {"direction": "Right", "max_length": DEFAULT_MAX_LENGTH} | (settings.get("truncation") or {}) | stated
        )
        truncation |= {"max_length": max_length or truncation["max_length"], "strategy": "LongestFirst", "stride": 0}
        settings |= {"truncation": truncation, "padding": _padding(settings, fixed_length) if fixed_length else None}
        settings |= marked_source(settings, config, options.source_language)
        if reading.do_lower_case:
            steps = [{"type": "Lowercase"}, *filter(None, [settings.get("normalizer")])]
            settings["normalizer"] = {"type": "Sequence", "normalizers": steps}
        tokenizer = library.Tokenizer.from_str(json.dumps(settings))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except InputError:
        raise
    except Exception as error:  # the library raises a bare Exception
        fix = "Give the tokenizer.json that `AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)` writes."
        raise InputError(path, f"is not a tokenizer.json ({str(error)[:120]})", fix) from error


def _config(path: Path) -> dict[str, Any]:
    with decoding(path, "a tokenizer_config.json"):
        return dict(json.loads(read_text(path))) if path.is_file() else {}


def _stated_truncation(config: dict[str, Any]) -> dict[str, Any]:
    """The model's own limit. What tokenizer.json holds is only left over from its last use."""
    length, side = config.get("model_max_length", config.get("max_len")), config.get("truncation_side")
    stated: dict[str, Any] = {"direction": side.title()} if side in ("left", "right") else {}
    # transformers writes 1e30 for no limit.
    return stated | ({"max_length": int(length)} if isinstance(length, int | float) and 1 <= length < 2**31 else {})


def _padding(settings: dict[str, Any], length: int) -> dict[str, Any]:
    ids = {token["content"]: token["id"] for token in settings.get("added_tokens") or []}
    token = next((token for token in _PAD_TOKENS if token in ids), _PAD_TOKENS[0])
    padding = {"direction": "Right", "pad_id": ids.get(token, 0), "pad_type_id": 0, "pad_token": token}
    return padding | (settings.get("padding") or {}) | {"strategy": {"Fixed": length}, "pad_to_multiple_of": None}
