"""How a model's texts start and end, by its generation config."""

from dataclasses import dataclass
from typing import Any

import msgspec

from calib.errors import InputError
from calib.folders.layout import CONFIG, ModelFolder, read_json

GENERATION_CONFIG = "generation_config.json"
# More than half a minute of speech takes. It also ends a text that repeats itself for ever.
_MOST_TOKENS = 256
_NOT_GREEDY = {"num_beams": 1, "do_sample": False, "no_repeat_ngram_size": 0, "repetition_penalty": 1}


@dataclass(frozen=True)
class Generation:
    prompt: tuple[int | None, ...]
    """None stands for the token of the language, which the model picks for each sample."""
    languages: tuple[int, ...]
    stops: frozenset[int]
    banned: tuple[int, ...]
    banned_first: tuple[int, ...]
    most_tokens: int
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _Settings:
    decoder_start_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    forced_bos_token_id: int | None = None
    forced_decoder_ids: list[tuple[int, int | None]] | None = None
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    bad_words_ids: list[list[int]] | None = None
    max_new_tokens: int | None = None
    max_target_positions: int | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    lang_to_id: dict[str, int] | None = None
    task_to_id: dict[str, int] | None = None
    no_timestamps_token_id: int | None = None
    language: str | None = None
    task: str | None = None


def read_generation(folder: ModelFolder) -> Generation:
    """The generation config wins over config.json, and that over the table of its decoder."""
    path, inner = folder.file(GENERATION_CONFIG) or folder.root / CONFIG, folder.config.get("decoder")
    tables = inner if isinstance(inner, dict) else {}, folder.config, read_json(path)
    merged: dict[str, Any] = {key: value for table in tables for key, value in table.items() if value is not None}
    try:
        settings = msgspec.convert(merged, _Settings)
    except msgspec.ValidationError as error:
        raise InputError(path, f"a setting is malformed ({error})", "Correct it, or download it again.") from error
    start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    stops = [settings.eos_token_id] if isinstance(settings.eos_token_id, int) else settings.eos_token_id
    if start is None or not stops:
        missing = "decoder_start_token_id" if start is None else "eos_token_id"
        raise InputError(folder.root / GENERATION_CONFIG, f"no config gives {missing}", "Copy the model's file here.")
    prompt = (start, *_forced(settings))
    positions = settings.max_target_positions or settings.max_position_embeddings or settings.n_positions
    most = settings.max_new_tokens or _MOST_TOKENS
    unused = ", ".join(name for name, usual in _NOT_GREEDY.items() if merged.get(name, usual) != usual)
    return Generation(
        prompt=prompt,
        languages=tuple((settings.lang_to_id or {}).values()),
        stops=frozenset(stops),
        banned=(*(settings.suppress_tokens or ()), *(ids[0] for ids in settings.bad_words_ids or () if len(ids) == 1)),
        banned_first=tuple(settings.begin_suppress_tokens or ()),
        most_tokens=max(1, min(most, positions - len(prompt)) if positions else most),
        notes=(f"Both models always took the likeliest token, whatever {path.name} says of {unused}.",) * bool(unused),
    )


def _forced(settings: _Settings) -> list[int | None]:
    """The tokens of the prompt after the first."""
    forced = dict(settings.forced_decoder_ids or ())
    if settings.forced_bos_token_id is not None:
        forced[1] = settings.forced_bos_token_id
    if settings.lang_to_id:  # Whisper: a language, then a task
        asked = f"<|{(settings.language or '').strip('<|>')}|>"
        forced[1] = settings.lang_to_id.get(asked) if settings.language else forced.get(1)
        tasks = settings.task_to_id or {}
        forced[2] = tasks.get(settings.task or "", forced.get(2, tasks.get("transcribe")))
    tokens: list[int | None] = []
    while forced.get(len(tokens) + 1) is not None or (settings.lang_to_id and not tokens):
        tokens.append(forced[len(tokens) + 1])
    if settings.no_timestamps_token_id not in (None, *tokens):
        tokens.append(settings.no_timestamps_token_id)
    return tokens
