"""The tokens by which translation models such as NLLB, M2M100 and mBART are told a text's language."""

import re
from collections.abc import Mapping
from typing import Any

from calib.errors import InputError, suggest

_LANGUAGE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2}|__[a-z]{2,3}__")
# By the tokenizer's class: the language that transformers assumes, and whether its token leads the text or ends it.
_SOURCES = {"nllb": ("eng_Latn", True), "mbart50": ("en_XX", True), "mbart": ("en_XX", False), "m2m100": ("en", True)}
_END = "</s>"


def language_tokens(tokenizer: Mapping[str, Any]) -> dict[str, int]:
    """From a tokenizer.json, by the codes that transformers takes."""
    return {token.strip("_"): number for token, number in _vocabulary(tokenizer).items() if _LANGUAGE.fullmatch(token)}


def language_token(language: str, tokens: Mapping[str, int], subject: object) -> int:
    found = {code.lower(): number for code, number in tokens.items()}.get(language.strip("_").lower())
    if found is None:
        raise InputError(subject, f"the model has no language {language!r}", suggest(language, tokens))
    return found


def marked_source(tokenizer: Mapping[str, Any], config: Mapping[str, Any], language: str | None) -> dict[str, Any]:
    """What to change in a tokenizer.json for it to mark texts as transformers does, which ignores the saved marks."""
    kind = re.sub("tokenizer(fast)?$", "", str(config.get("tokenizer_class")).lower())
    tokens = language_tokens(tokenizer) if kind in _SOURCES else {}
    if not tokens:
        if language is not None:
            raise InputError("--source-language", "this model's tokenizer marks no language", "Leave it out.")
        return {}
    usual, leads = _SOURCES[kind]
    code = language or config.get("src_lang") or usual
    number = language_token(code, tokens, "--source-language" if language else "src_lang in tokenizer_config.json")
    marks = {code: number, _END: _vocabulary(tokenizer)[_END]}
    mark, end = ({"SpecialToken": {"id": name, "type_id": 0}} for name in marks)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    before, after = ([mark], [end]) if leads and not config.get("legacy_behaviour") else ([], [end, mark])
    return {
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [*before, first, *after],
            "pair": [*before, first, second, *after],
            "special_tokens": {name: {"id": name, "ids": [one], "tokens": [name]} for name, one in marks.items()},
        }
    }


def _vocabulary(tokenizer: Mapping[str, Any]) -> dict[str, int]:
    pieces = tokenizer["model"].get("vocab") or {}
    numbered = pieces if isinstance(pieces, dict) else {piece: number for number, (piece, _) in enumerate(pieces)}
    return numbered | {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}
