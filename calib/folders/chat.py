"""Conversations as the text that a chat model was trained on."""

import json
import re
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from calib.data.source import read_text
from calib.errors import InputError
from calib.folders.layout import read_json

# Some templates write today's date. A fixed one gives the same tokens on any day.
_TODAY = date(2025, 1, 1)
# Far above any conversation, and far below what would exhaust memory.
_MOST_CHARACTERS = 50_000_000
_MOST_POWER = 64
# These tags only mark the assistant's words for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template comes with a downloaded model, so it may reach no Python object and build nothing huge."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(side) if isinstance(side, str | list | tuple) else abs(side) for side in (left, right)]
        if sizes[0] * sizes[1] > _MOST_CHARACTERS or (operator == "**" and sizes[1] > _MOST_POWER):
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


class ChatTemplate:
    """The template in a folder, run with the functions and variables that transformers gives it."""

    def __init__(self, root: Path) -> None:
        settings = read_json(root / "tokenizer_config.json")
        self._path, source = _find(root, settings)
        marks = read_json(root / "special_tokens_map.json") | settings
        marks = {name: mark.get("content") if isinstance(mark, dict) else mark for name, mark in marks.items()}
        self._marks = {name: mark for name, mark in marks.items() if name.endswith("_token") and isinstance(mark, str)}
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        sandbox.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False} | style)
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda pattern: _TODAY.strftime(pattern)}
        try:
            self._template = sandbox.from_string(_GENERATION_TAG.sub(r"\1with\2", source))
        except jinja2.TemplateError as error:
            raise InputError(self._path, f"the chat template is damaged ({error})", "Download it again.") from error

    def render(self, name: str, messages: list[dict[str, Any]], tools: Any = None, *, open_turn: bool = False) -> str:
        """With `open_turn`, the text ends where the assistant is to speak."""
        pieces, length = [], 0
        variables = {"messages": messages, "tools": tools, "add_generation_prompt": open_turn}
        try:
            for piece in self._template.generate(self._marks | variables):
                pieces.append(piece)
                if (length := length + len(piece)) > _MOST_CHARACTERS:
                    raise SecurityError("it writes too much")
        except (SecurityError, OverflowError, RecursionError) as error:
            cause = f"the chat template does something that no template may ({error})"
            raise InputError(self._path, cause, "Replace it, or give running text.") from error
        except Exception as error:  # a template can fail in any way that Python can
            cause = f"the model's chat template refuses this conversation ({error})"
            raise InputError(name, cause, "Correct it, or go on without it with --skip-bad.") from error
        return "".join(pieces)


def _find(root: Path, settings: Mapping[str, Any]) -> tuple[Path, str]:
    if (path := root / "chat_template.jinja").is_file():
        return path, read_text(path)
    for name, table in (("tokenizer_config.json", settings), ("chat_template.json", None)):
        source = (read_json(root / name) if table is None else table).get("chat_template")
        if isinstance(source, list):
            named = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
            source = named.get("default")
        if isinstance(source, str):
            return root / name, source
    fix = "Add the model's chat_template.jinja, or give running text."
    raise InputError(root, "the data holds conversations, but the model has no chat template", fix)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
