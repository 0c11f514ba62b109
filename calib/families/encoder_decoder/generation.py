"""How a model's texts start and end, by its generation config."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from calib.data.options import DataOptions
from calib.data.preprocess.config_file import config_in
from calib.data.preprocess.languages import language_token, language_tokens
from calib.data.source import decoding
from calib.errors import InputError, suggest
from calib.families.encoder_decoder import whisper_languages
from calib.folders.layout import CONFIG, ModelFolder, read_json
from calib.folders.tokenizer import tokenizer_file

GENERATION_CONFIG = "generation_config.json"
# More than half a minute of speech takes. It also ends a text that repeats itself for ever.
_MOST_TOKENS = 256
_NOT_GREEDY = {"num_beams": 1, "do_sample": False, "no_repeat_ngram_size": 0, "repetition_penalty": 1}
_LENGTHS = ("min_length", "max_length")
_TRANSLATORS = re.compile("m2m_?100|mbart|nllb", re.IGNORECASE)
_NO_OPTIONS, _LEAVE_OUT = DataOptions(), "Leave it out."

Prompt = tuple[int | None, ...]


@dataclass(frozen=True)
class Generation:
    prompt: Prompt
    """None stands for the token of the language, which the model picks for each sample."""
    languages: tuple[int, ...]
    stops: frozenset[int]
    banned: tuple[int, ...]
    banned_first: tuple[int, ...]
    least_tokens: int
    most_tokens: int
    """Both count from the end of the prompt."""
    notes: tuple[str, ...]

    def banned_after(self, count: int) -> list[int]:
        """The tokens that may not follow when so many have been written."""
        return [*self.banned, *(() if count else self.banned_first), *(self.stops if count < self.least_tokens else ())]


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
    forced_eos_token_id: int | list[int] | None = None
    min_length: int | None = None
    min_new_tokens: int | None = None
    max_length: int | None = None
    max_new_tokens: int | None = None
    max_target_positions: int | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    lang_to_id: dict[str, int] | None = None
    task_to_id: dict[str, int] | None = None
    no_timestamps_token_id: int | None = None
    language: str | None = None
    task: str | None = None


def read_generation(folder: ModelFolder, options: DataOptions = _NO_OPTIONS) -> Generation:
    """The generation config wins over config.json, and that over the table of its decoder."""
    path, inner = folder.file(GENERATION_CONFIG) or folder.root / CONFIG, folder.config.get("decoder")
    tables = inner if isinstance(inner, dict) else {}, folder.config, read_json(path)
    merged: dict[str, Any] = {key: value for table in tables for key, value in table.items() if value is not None}
    # transformers takes lengths from that file alone. Beside it, config.json may hold a max_length that nobody chose.
    merged |= {name: tables[-1].get(name) for name in _LENGTHS}
    try:
        settings = msgspec.convert(merged, _Settings)
    except msgspec.ValidationError as error:
        raise InputError(path, f"a setting is malformed ({error})", "Correct it, or download it again.") from error
    start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    stops = [settings.eos_token_id] if isinstance(settings.eos_token_id, int) else settings.eos_token_id
    if start is None or not stops:
        missing = "decoder_start_token_id" if start is None else "eos_token_id"
        raise InputError(folder.root / GENERATION_CONFIG, f"no config gives {missing}", "Copy the model's file here.")
    prompt = _in_target_language((start, *_forced(settings, _spoken(folder, settings, options))), folder, options)
    positions = settings.max_target_positions or settings.max_position_embeddings or settings.n_positions
    least, most = _lengths(settings, prompt)
    unused = ", ".join(name for name, usual in _NOT_GREEDY.items() if merged.get(name, usual) != usual)
    return Generation(
        prompt=prompt,
        languages=tuple((settings.lang_to_id or {}).values()),
        stops=frozenset(stops),
        banned=(*(settings.suppress_tokens or ()), *(ids[0] for ids in settings.bad_words_ids or () if len(ids) == 1)),
        banned_first=tuple(settings.begin_suppress_tokens or ()),
        least_tokens=least,
        most_tokens=max(1, min(most, positions - len(prompt)) if positions else most),
        notes=(f"Both models always took the likeliest token, whatever {path.name} says of {unused}.",) * bool(unused),
    )


def _lengths(settings: _Settings, prompt: Prompt) -> tuple[int, int]:
    """The fewest and the most tokens after the prompt, as transformers counts them."""
    # Whisper is handed its whole prompt, which its max_length leaves out. Other models write all but the first token.
    is_whisper = bool(settings.lang_to_id) or settings.no_timestamps_token_id is not None
    forced = 0 if is_whisper else len(prompt) - 1
    least = (settings.min_length or 0) - len(prompt)
    if settings.min_new_tokens is not None:
        least = settings.min_new_tokens - forced
    ends = settings.forced_eos_token_id is not None  # the last token is then no choice of the model's
    if settings.max_new_tokens:
        return least, settings.max_new_tokens - forced - ends
    if settings.max_length:
        return least, settings.max_length - (0 if is_whisper else len(prompt)) - ends
    return least, max(least, _MOST_TOKENS)


def _spoken(folder: ModelFolder, settings: _Settings, options: DataOptions) -> int | None:
    """The token of the language that Whisper is told it hears, which may be given as a name or as a code."""
    language = options.source_language or settings.language
    if not settings.lang_to_id or not language:
        if options.source_language and config_in(folder.root):
            raise InputError("--source-language", f"this model's {GENERATION_CONFIG} lists no languages", _LEAVE_OUT)
        return None
    codes = {token.strip("<|>"): number for token, number in settings.lang_to_id.items()}
    names = {name: codes[code] for name, code in whisper_languages.CODES.items() if code in codes}
    subject = "--source-language" if options.source_language else folder.root / GENERATION_CONFIG
    return language_token(language.strip("<|>"), codes | names, subject)


def _in_target_language(prompt: Prompt, folder: ModelFolder, options: DataOptions) -> Prompt:
    """Without that token, a translator writes any language at all, and both models might agree on nonsense."""
    config = read_json(folder.root / "tokenizer_config.json")
    kinds = f"{folder.config.get('model_type')} {config.get('tokenizer_class')}"
    path = tokenizer_file(folder, options.tokenizer)
    with decoding(path, "a tokenizer.json"):
        tokens = language_tokens(read_json(path)) if _TRANSLATORS.search(kinds) and path.is_file() else {}
    if not tokens:
        if options.target_language:
            raise InputError("--target-language", "this model has no tokens that name a language to write", _LEAVE_OUT)
        return prompt
    stated = next((index for index, token in enumerate(prompt) if token in tokens.values()), None)
    language = options.target_language or (config.get("tgt_lang") if stated is None else None)
    if language is None and stated is None:
        fix = f"Pass --target-language. {suggest('', tokens)}"
        raise InputError(folder.root, "this model must be told which language to write, and no config says", fix)
    if language is None:
        return prompt
    token = language_token(str(language), tokens, "--target-language")
    # The first mBART starts from the language's token. The others write it after their own first.
    starts = stated == 0 or str(config.get("tokenizer_class")).removesuffix("Fast") == "MBartTokenizer"
    return (token,) if starts else (prompt[0], token)


def _forced(settings: _Settings, spoken: int | None) -> list[int | None]:
    """The tokens of the prompt after the first."""
    # As in transformers, a language or a task replaces all of the older list.
    is_replaced = settings.lang_to_id and (spoken is not None or settings.task)
    forced = {} if is_replaced else dict(settings.forced_decoder_ids or ())
    if settings.forced_bos_token_id is not None:
        forced[1] = settings.forced_bos_token_id
    if settings.lang_to_id:  # Whisper: a language, then a task
        forced[1] = forced.get(1) if spoken is None else spoken
        tasks = settings.task_to_id or {}
        forced[2] = tasks.get(settings.task or "", forced.get(2, tasks.get("transcribe")))
    tokens: list[int | None] = []
    while forced.get(len(tokens) + 1) is not None or (settings.lang_to_id and not tokens):
        tokens.append(forced[len(tokens) + 1])
    if settings.no_timestamps_token_id not in (None, *tokens):
        tokens.append(settings.no_timestamps_token_id)
    return tokens
